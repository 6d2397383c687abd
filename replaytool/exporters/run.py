"""The public `export` function, which writes a store's episodes in a training library's format.

This module checks the arguments, selects the episodes and publishes the file atomically. The
`Exporter` of the chosen format writes the content.
"""

import os
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from replaytool import interrupts, system
from replaytool.arguments import Names, as_path, matches
from replaytool.conversion.report import HasOutput, Message, Notes
from replaytool.conversion.request import selection
from replaytool.errors import ArgumentError, ExistsError, ReplayError, reporting_path_errors
from replaytool.exporters import mlagents, rllib
from replaytool.fields import is_under
from replaytool.reader.index import index_of
from replaytool.reader.store import Store, open_store
from replaytool.sources.base import Note
from replaytool.store import disk

EXPORTERS = {"rllib": rllib.EXPORTER, "mlagents": mlagents.EXPORTER}


@dataclass
class Exported(HasOutput):
    """The result of `export`.

    Attributes:
        output: The path of the file that was written.
        num_episodes: The number of episodes in the file.
        num_steps: The number of steps in the file.
        notes: Sentences that say how the data was changed to suit the format, and what was left
            out.
        warnings: Sentences about things that you may need to act on.
        messages: The same notes and warnings, each with a stable code for programs to check.
    """

    output: Path
    num_episodes: int
    num_steps: int
    notes: list[str]
    warnings: list[str]
    messages: tuple[Message, ...] = ()


@interrupts.catch_interrupts()
@reporting_path_errors()
def export(
    store: str | os.PathLike[str] | Store,
    output: str | os.PathLike[str],
    format: str,
    *,
    include: Names | None = None,
    overwrite: bool = False,
    on_progress: Callable[[float], None] = lambda fraction: None,
) -> Exported:
    """Write a store's episodes to one file that RLlib or ML-Agents can train from.

    The file appears only when it is complete. Both trainers need every episode to have an ending
    and a final observation. So an unfinished episode is written as truncated. If an episode has no
    final observation, it repeats its last observation if it terminated, and otherwise loses its
    last step.

    Args:
        store: An open `Store`, or the path of one.
        output: The file to write, if it ends in the format's extension. Otherwise it is a folder,
            in which `episodes.parquet` or `episodes.demo` is written.
        format: "rllib" for a `.parquet` file, or "mlagents" for a `.demo` file.
        include: A glob, or several. Only the episodes whose ids match one are written.
        overwrite: Whether to replace the file if it exists.
        on_progress: A function that is called after each episode with the fraction done, from 0 to
            1.

    Returns:
        The file's path, its counts, and notes on what the format could not hold.

    Raises:
        ArgumentError: The format is unknown, the output is inside the store or has the other
            format's extension, the store has no observations or no actions, or no id matches
            `include`.
        ExistsError: The file exists, and `overwrite` is false.
        MissingExtraError: A library that the format needs is not installed.
        ReplayError: The store cannot be read, its data does not suit the format, or the file cannot
            be written.
    """
    exporter = EXPORTERS.get(format)
    if exporter is None:
        raise ArgumentError(
            f"{format!r} is not a format that can be exported",
            remedy=f"Choose one of: {', '.join(EXPORTERS)}",
        )
    if not isinstance(store, Store):
        store = open_store(store, mmap=False)
    _check_required_fields(store)
    store = _select_episodes(store, include)
    target = as_path(output).resolve()
    suffix = target.suffix.lower()
    if suffix != exporter.suffix:
        by_suffix = {other.suffix: name for name, other in EXPORTERS.items()}
        if suffix in by_suffix:
            raise ArgumentError(
                f"{target}: {format} files end in {exporter.suffix}, not {suffix}",
                remedy=f"Change the output's extension, or pass --format {by_suffix[suffix]}",
            )
        target /= f"episodes{exporter.suffix}"
    if target.is_relative_to(store.path):
        raise ArgumentError(
            f"{target}: the output is inside the store", remedy="Choose a path outside it"
        )
    if target.exists() and not overwrite:
        raise ExistsError(
            f"{target}: the file already exists",
            remedy="Pass --overwrite to replace it, or choose another output",
        )
    notes = Notes()
    num_episodes = 0
    num_steps = 0
    if "reward" not in store.fields:
        text = (
            "The store has no 'reward' field, so every reward was written as 0. "
            "Use the file only for training that ignores rewards, such as behaviour cloning"
        )
        notes.add(Note(text, warning=True, code="export-no-reward"))
    # The target's folder may not exist yet, and a failed export should not create it.
    existing_folder = next(folder for folder in target.parents if folder.exists())
    partial = existing_folder / f".{target.name}.{os.getpid()}.partial"
    try:
        with disk.writing(target), open(partial, "wb") as stream:
            for item in exporter.write(store, stream):
                interrupts.check()
                if isinstance(item, Note):
                    notes.add(item)
                else:
                    num_episodes += 1
                    num_steps += item
                    on_progress(num_episodes / store.num_episodes)
            stream.flush()
            system.sync(stream.fileno())
        if not num_steps:
            raise ReplayError(
                f"{store.path}: there is nothing to export, because no step of the chosen episodes "
                "has a next observation",
                remedy="Export episodes that have more than one step, or a final observation",
            )
        disk.rename(partial, target)
        disk.sync_folders(target.parent)
    finally:
        disk.remove(partial)
    return Exported(
        target, num_episodes, num_steps, notes.lines(False), notes.lines(True), notes.messages()
    )


def _check_required_fields(store: Store) -> None:
    for group in ("observation", "action"):
        if not any(is_under(name, group) for name in store.fields):
            raise ArgumentError(
                f"{store.path}: the store has no {group} field, which a trainer needs",
                remedy=f"If another field holds the {group}s, convert the store with "
                f"--map {group}=FIELD, and export the result",
            )


def _select_episodes(store: Store, include: Names | None) -> Store:
    """Return a view of the episodes whose ids match `include`, with each id only once."""
    globs = selection("include", include)
    index = index_of(store)
    wanted = {
        episode_id: position
        for position, episode_id in enumerate(index.ids)
        if not globs or any(matches(episode_id, glob) for glob in globs)
    }
    if not wanted:
        raise ArgumentError(
            f"{store.path}: no episode id matches --include",
            remedy="To list the ids, run `replaytool stats --episodes` on the store",
        )
    return store.select(list(wanted.values()))
