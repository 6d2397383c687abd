"""`export`: a store's episodes in a trainer's own format."""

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
    """`notes` and `warnings` say what the format cannot hold."""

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
    """Write one file, whole or not at all: `output` if its suffix fits, or else one in it."""
    if (exporter := EXPORTERS.get(format)) is None:
        raise ArgumentError(f"{format!r} cannot be written. Choose one of: {', '.join(EXPORTERS)}.")
    store = _chosen(store if isinstance(store, Store) else open_store(store, mmap=False), include)
    target = as_path(output).resolve()
    if (suffix := target.suffix.lower()) != exporter.suffix:
        if any(suffix == other.suffix for other in EXPORTERS.values()):
            raise ArgumentError(f"{target}: {format} files end in {exporter.suffix}. Rename it.")
        target /= f"episodes{exporter.suffix}"
    if target.is_relative_to(store.path):
        raise ArgumentError(f"{target}: is inside the store. Choose another output.")
    if target.exists() and not overwrite:
        raise ExistsError(f"{target}: exists. Pass --overwrite, or choose another output.")
    notes, episodes, steps = Notes(), 0, 0
    if "reward" not in store.fields:
        notes.add(Note("The store has no reward, so every reward is 0", warning=True))
    nearest = next(folder for folder in target.parents if folder.exists())
    partial = nearest / f".{target.name}.{os.getpid()}.partial"
    try:
        with disk.writing(target), open(partial, "wb") as stream:
            for item in exporter.write(store, stream):
                interrupts.check()
                if isinstance(item, Note):
                    notes.add(item)
                else:
                    episodes, steps = episodes + 1, steps + item
                    on_progress(episodes / store.num_episodes)
            stream.flush()
            system.sync(stream.fileno())
        if not steps:
            raise ReplayError(f"{store.path}: no step has a known outcome. Export other episodes.")
        disk.rename(partial, target)
        disk.sync_folders(target.parent)
    finally:
        disk.remove(partial)
    return Exported(
        target, episodes, steps, notes.lines(False), notes.lines(True), notes.messages()
    )


def _chosen(store: Store, include: Names | None) -> Store:
    for group in ("observation", "action"):
        if not any(is_under(name, group) for name in store.fields):
            raise ArgumentError(
                f"{store.path}: has no {group}. Convert it with --map {group}=FIELD."
            )
    globs, index = selection("include", include), index_of(store)
    wanted = {
        episode_id: position
        for position, episode_id in enumerate(index.ids)
        if not globs or any(matches(episode_id, glob) for glob in globs)
    }
    if not wanted:
        raise ArgumentError(
            f"{store.path}: no episode id fits --include. `stats --episodes` lists them."
        )
    return store.select(list(wanted.values()))
