"""The public `export` function, which writes a store's episodes in a training library's format.

This module checks the arguments, selects the episodes, and makes the output appear only when it is
complete. The exporter of the chosen format writes the content.
"""

import os
from collections.abc import Callable, Generator, Mapping
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path

from replaytool import interrupts, system
from replaytool.arguments import Names, as_path, integer, matches
from replaytool.conversion.report import HasOutput, Message, Notes
from replaytool.conversion.request import selection
from replaytool.errors import (
    ArgumentError,
    ExistsError,
    ReplayError,
    did_you_mean,
    reporting_path_errors,
)
from replaytool.exporters import lerobot, minari, mlagents, rllib
from replaytool.exporters.base import Exporter, FolderExporter, FolderRequest
from replaytool.fields import is_under
from replaytool.reader.index import index_of
from replaytool.reader.store import Store, open_store
from replaytool.sources.base import Note
from replaytool.store import disk
from replaytool.urls import StorageOptions, is_within
from replaytool.wording import short_repr

EXPORTERS: dict[str, Exporter | FolderExporter] = {
    "lerobot": lerobot.EXPORTER,
    "minari": minari.EXPORTER,
    "rllib": rllib.EXPORTER,
    "mlagents": mlagents.EXPORTER,
}
_RECEIPT = ".replaytool-export"  # lists an exported folder's files, so that only they are replaced


@dataclass
class Exported(HasOutput):
    """The result of `export`.

    Attributes:
        output: The path of the file or folder that was written.
        num_episodes: The number of episodes that were written.
        num_steps: The number of steps that were written.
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
    options: Mapping[str, object] | None = None,
    jobs: int | None = None,
    storage_options: StorageOptions = None,
) -> Exported:
    """Write a store's episodes in the format of LeRobot, Minari, RLlib or ML-Agents.

    The output appears only when it is complete. All but LeRobot need every episode to have an
    ending and a final observation. For them, an unfinished episode is written as truncated. If an
    episode has no final observation, it repeats its last observation if it terminated, and
    otherwise loses its last step.

    Args:
        store: An open `Store`, or its path or URL. An episode that it repeats is written once.
        output: For LeRobot and Minari, the dataset's folder. For the others, the file to write, if
            it ends in the format's extension, or else a folder in which `episodes.parquet` or
            `episodes.demo` is written.
        format: "lerobot", "minari", "rllib" (a `.parquet` file) or "mlagents" (a `.demo` file).
        include: A glob, or several. Only the episodes whose ids match one are written.
        overwrite: Whether to replace an existing file, or a folder with only an earlier export.
        on_progress: A function that is called after each episode with the fraction done, from 0 to
            1.
        options: The format's own options, such as `{"version": "2.1"}` or `{"data": "link"}` for
            LeRobot. docs/robots.md lists them.
        jobs: The number of threads that decode and encode. None means one for each core. They end
            before this function returns.
        storage_options: For a store's URL, the options of fsspec's file system.

    Returns:
        The output's path, its counts, and notes on what the format could not hold.

    Raises:
        ArgumentError: The format or an option is unknown, the output is inside the store or has
            another format's extension, the store has no observations or no actions, or no id
            matches `include`.
        ExistsError: The output exists, and `overwrite` is false or it is a folder of other files.
        MissingExtraError: A library that the format needs is not installed.
        ReplayError: The store cannot be read, its data does not suit the format, or the output
            cannot be written.
    """
    exporter = EXPORTERS.get(format)
    if exporter is None:
        raise ArgumentError(
            f"{format!r} is not a format that can be exported",
            remedy=f"Choose one of: {', '.join(EXPORTERS)}",
        )
    texts = _checked_options(format, exporter, options or {})
    jobs = system.usable_cores() if jobs is None else integer("jobs", jobs, 1)
    if not isinstance(store, Store):
        # LeRobot's exporter has threads of its own, each of which decodes for itself.
        threads = 1 if format == "lerobot" else jobs
        store = open_store(store, mmap=False, threads=threads, storage_options=storage_options)
    _check_required_fields(store)
    store, num_repeats = _select_episodes(store, include)
    target = _checked_target(store, format, exporter, as_path(output).resolve(), overwrite)
    notes = Notes()
    notes.add(
        Note.counted(
            "export-repeats-left-out",
            num_repeats,
            "repeat of an episode was left out, because an export has each episode once",
            "repeats of episodes were left out, because an export has each episode once",
        )
    )
    num_episodes = 0
    num_steps = 0
    if "reward" not in store.fields and format != "lerobot":
        text = (
            "The store has no 'reward' field, so every reward was written as 0. "
            "Use the export only for training that ignores rewards, such as behaviour cloning"
        )
        notes.add(Note(text, warning=True, code="export-no-reward"))
    # The target's folder may not exist yet, and a failed export should not create it.
    existing_folder = next(folder for folder in target.parents if folder.exists())
    partial = existing_folder / f".{target.name}.{os.urandom(4).hex()}.partial"
    if isinstance(exporter, FolderExporter):
        items = exporter.write(FolderRequest(store, partial, target, texts, jobs))
    else:
        items = _write_file(exporter, store, partial)
    try:
        with disk.writing(target), closing(items):
            for item in items:
                interrupts.check()
                if isinstance(item, Note):
                    notes.add(item)
                else:
                    num_episodes += 1
                    num_steps += item
                    on_progress(num_episodes / store.num_episodes)
        if not num_steps:
            raise ReplayError(
                f"{store.path}: there is nothing to export, because no step of the chosen episodes "
                "has a next observation",
                remedy="Export episodes that have more than one step, or a final observation",
            )
        _publish(partial, target)
    except UnicodeEncodeError as error:
        raise ReplayError(
            f"{target}: the text {short_repr(error.object)} is not valid Unicode, which the format "
            "needs",
            remedy="Correct the option that has it, or replace it in the store with `relabel`",
        ) from error
    finally:
        disk.remove(partial)
    return Exported(
        target, num_episodes, num_steps, notes.lines(False), notes.lines(True), notes.messages()
    )


def _write_file(exporter: Exporter, store: Store, path: Path) -> Generator[int | Note, None, None]:
    with open(path, "wb") as stream:
        yield from exporter.write(store, stream)


def _publish(partial: Path, target: Path) -> None:
    """Sync a finished export, and give it its name. An old one is left at `partial`, or removed."""
    with disk.writing(target):
        paths = [partial]
        if partial.is_dir():
            (partial / _RECEIPT).write_text("\n".join(_files_in(partial)), "utf-8")
            paths += partial.rglob("*")
        for path in paths:
            if path.is_dir():
                system.sync_folder(path)
            else:
                system.sync_file(path)
    if not target.is_dir():
        disk.rename(partial, target)
    elif not disk.exchange(partial, target):
        old = partial.with_suffix(".old")
        disk.rename(target, old)
        try:
            disk.rename(partial, target)
        except BaseException:
            disk.rename(old, target)
            raise
        disk.remove(old)
    disk.sync_folders(target.parent)


def _checked_options(
    format: str, exporter: Exporter | FolderExporter, options: Mapping[str, object]
) -> dict[str, str]:
    """Return the options as text, as the command line gives them, if the format allows them all."""
    allowed = exporter.options if isinstance(exporter, FolderExporter) else {}
    texts = {
        name: ",".join(map(str, value)) if isinstance(value, list | tuple) else str(value)
        for name, value in options.items()
    }
    for name, text in texts.items():
        if name not in allowed:
            listed = f"Its options are: {', '.join(allowed)}" if allowed else "It has no options"
            raise ArgumentError(
                f"The {format} export has no option {short_repr(name)}",
                remedy=f"{did_you_mean(name, allowed)} {listed}",
            )
        if allowed[name] and text not in allowed[name]:
            raise ArgumentError(
                f"--option {name} cannot be {short_repr(text)}",
                remedy=f"Choose one of: {', '.join(allowed[name])}",
            )
    return texts


def _checked_target(
    store: Store, format: str, exporter: Exporter | FolderExporter, target: Path, overwrite: bool
) -> Path:
    """Return the file or folder to write, after checking that it would destroy nothing."""
    if isinstance(exporter, Exporter) and target.suffix.lower() != exporter.suffix:
        for name, other in EXPORTERS.items():
            if isinstance(other, Exporter) and other.suffix == target.suffix.lower():
                raise ArgumentError(
                    f"{target}: {format} files end in {exporter.suffix}, not {other.suffix}",
                    remedy=f"Change the output's extension, or pass --format {name}",
                )
        target /= f"episodes{exporter.suffix}"
    if is_within(target, store.path):
        raise ArgumentError(
            f"{target}: the output is inside the store", remedy="Choose a path outside it"
        )
    is_folder = isinstance(exporter, FolderExporter)
    if not target.exists() or (is_folder and target.is_dir() and not any(target.iterdir())):
        return target
    if is_folder:
        _check_replaceable(target)
    elif target.is_dir():
        raise ExistsError(f"{target}: the output is a folder", remedy="Choose another output")
    if not overwrite:
        raise ExistsError(
            f"{target}: the {'dataset' if is_folder else 'file'} already exists",
            remedy="Pass --overwrite to replace it, or choose another output",
        )
    return target


def _files_in(folder: Path) -> list[str]:
    paths = (path for path in folder.rglob("*") if path.is_symlink() or not path.is_dir())
    return sorted(path.relative_to(folder).as_posix() for path in paths)


def _check_replaceable(target: Path) -> None:
    """Raise an error unless every file in a folder was written by an export."""
    if not (target / _RECEIPT).is_file():
        cause = "was not written by `replaytool export`"
    else:
        written = {_RECEIPT, *(target / _RECEIPT).read_text("utf-8", "replace").splitlines()}
        others = [name for name in _files_in(target) if name not in written]
        if not others:
            return
        cause = f"also holds {short_repr(others[0])}, which a new export would delete"
    raise ExistsError(
        f"{target}: the output already exists, and {cause}", remedy="Choose a new or empty folder"
    )


def _check_required_fields(store: Store) -> None:
    for group in ("observation", "action"):
        if not any(is_under(name, group) for name in store.fields):
            raise ArgumentError(
                f"{store.path}: the store has no {group} field, which a trainer needs",
                remedy=f"If another field holds the {group}s, convert the store with "
                f"--map {group}=FIELD, and export the result",
            )


def _select_episodes(store: Store, include: Names | None) -> tuple[Store, int]:
    """Return the episodes whose ids match `include`, each once, and the number of repeats."""
    globs = selection("include", include)
    index = index_of(store)
    matching = [
        (episode_id, position)
        for position, episode_id in enumerate(index.ids)
        if not globs or any(matches(episode_id, glob) for glob in globs)
    ]
    wanted = dict(matching)
    if not wanted:
        raise ArgumentError(
            f"{store.path}: no episode id matches --include",
            remedy="To list the ids, run `replaytool stats --episodes` on the store",
        )
    return store.select(list(wanted.values())), len(matching) - len(wanted)
