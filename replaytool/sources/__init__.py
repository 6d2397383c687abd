"""The replay formats, and telling which one a source is in. See `base` for what a format is."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from replaytool.errors import ArgumentError, ReplayError, nearest
from replaytool.sources import (
    d4rl,
    diffusion_policy,
    dreamer,
    lerobot,
    minari,
    minerl,
    mlagents,
    mushroom,
    npz,
    own,
    rllib,
    robomimic,
    vpt,
)
from replaytool.sources.base import Found, Note, Options, Task
from replaytool.sources.files import File
from replaytool.sources.npz import dialects as npz_dialects
from replaytool.sources.scan import scan
from replaytool.units import some_of

# Each format sees the files that those before it left, so the more particular come first.
FORMATS: dict[str, Callable[[Sequence[File], Options], Found]] = {
    "replaytool": own.find,
    "lerobot": lerobot.find,
    "diffusion-policy": diffusion_policy.find,
    "vpt": vpt.find,
    "minerl": minerl.find,
    "minari": minari.find,
    "robomimic": robomimic.find,
    "d4rl": d4rl.find,
    "dreamer-v3": dreamer.find_chunks,
    "dreamer-v2": dreamer.find_episodes,
    "ogbench": npz_dialects.find_ogbench,
    "stable-baselines": npz_dialects.find_stable_baselines,
    "imitation": npz_dialects.find_imitation,
    "npz": npz.find,
    "mlagents": mlagents.find,
    "rllib": rllib.find,
    "mushroom": mushroom.find,
}
# Files that might be replays, so that passing over one deserves a warning.
_DATA_FILE = re.compile(
    r"(?!params\.pkl).*\.(np[yz]|hdf5|h5|parquet|arrow|mp4|demo|msh|pkl|pickle|jsonl|t?gz)", re.I
)


@dataclass
class Detected:
    format: str
    tasks: list[Task] = field(default_factory=list)
    notes: list[Note] = field(default_factory=list)
    files: list[File] = field(default_factory=list)


def detect(source: Path, options: Options, output: Path | None = None) -> Detected:
    """The one format that a source is in, with its work."""
    if options.format is not None and options.format not in FORMATS:
        raise ArgumentError(
            f"There is no format {options.format!r}. {nearest(str(options.format), FORMATS)} "
            f"The formats are: {', '.join(FORMATS)}."
        )
    files, broken_archives = scan(source, output)
    found, rest = _sort_by_format(files, options)
    if not found and not options.format and (meant := _likely_meant(files)):
        found, rest = _sort_by_format(files, replace(options, format=meant))
    if len(found) > 1 and found[0].format == "replaytool" and not (source / "zarr.json").exists():
        del found[0]  # stores that were converted here before, and are not more replays
    # A file too damaged to recognise does not make the folder a mixture.
    sound = [each for each in found if not each.tasks or any(not t.problem for t in each.tasks)]
    if len(sound) > 1:
        listing = "; ".join(f"{e.format} ({some_of([f.name for f in e.files], 1)})" for e in sound)
        raise ReplayError(
            f"{source}: holds replays in several formats: {listing}. Choose one with --format."
        )
    if not found and not broken_archives:
        raise _nothing_found(source, files, options)
    chosen = next(iter(sound or found), Detected(options.format or "unknown"))
    chosen.tasks += [task for each in found if each is not chosen for task in each.tasks]
    chosen.tasks += broken_archives
    if unread := [file.name for file in rest if _DATA_FILE.fullmatch(file.location.name)]:
        text = f"Ignored files that are not {chosen.format} replays: {some_of(unread)}"
        chosen.notes.append(Note(text, warning=True))
    return chosen


def _likely_meant(files: Sequence[File]) -> str | None:
    """The format to try where none recognises a file. It can at least say what is wrong."""
    if any(file.suffix == ".npz" for file in files):
        return "npz"
    if any(file.location.name == "recording.mp4" for file in files):
        return "minerl"
    return "mushroom" if len(files) == 1 and files[0].suffix in mushroom.PICKLE_SUFFIXES else None


def _sort_by_format(files: list[File], options: Options) -> tuple[list[Detected], list[File]]:
    """What each format finds, and the files that none wants.

    A format that the user names is then asked again with `options.format` set, which tells it
    to drop its doubts. It gets the files that look like its own or, if none does, all files.
    """
    unforced = replace(options, format=None)
    found, rest = [], files
    for name in FORMATS:
        try:
            detected, rest = _run(name, rest, unforced)
        except ReplayError:
            if options.format in (None, name):
                raise
            continue  # an extra is missing, for a format that is not wanted anyway
        if detected.files and options.format in (None, name):
            found.append(detected)
        if options.format == name:
            break
    if options.format is None:
        return found, rest
    claimed = {id(file) for each in found for file in each.files}
    offered = [file for file in files if id(file) in claimed] if found else files
    detected, _ = _run(options.format, offered, options)
    taken = set(map(id, detected.files))
    return [detected] if taken else [], [file for file in files if id(file) not in taken]


def _run(name: str, files: list[File], options: Options) -> tuple[Detected, list[File]]:
    detected, claimed = Detected(name), set[int]()
    for item in FORMATS[name](files, options):
        if isinstance(item, Note):
            detected.notes.append(item)
        elif isinstance(item, Task):
            detected.tasks.append(item)
            claimed.update(map(id, item.files))
        else:
            claimed.add(id(item))
    detected.files = [file for file in files if id(file) in claimed]
    return detected, [file for file in files if id(file) not in claimed]


def _nothing_found(source: Path, files: Sequence[File], options: Options) -> ReplayError:
    for file in files:
        if (len(files) == 1 or file.size) and (impostor := file.impostor()):
            return ReplayError(f"{file}: {impostor[0]}. {impostor[1]}.")
    state = f"holds no {options.format or 'known'} replays" if files else "is empty"
    return ReplayError(
        f"{source}: {state}. Give a folder, archive or file in one of the known formats: "
        f"{', '.join(FORMATS)}."
    )
