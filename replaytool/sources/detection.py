"""Telling which format a source is in."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from replaytool import interrupts, system
from replaytool.errors import ReaderError, ReplayError
from replaytool.sources.base import Format, Note, Options, Task
from replaytool.sources.errors import reader_failed
from replaytool.sources.files import File
from replaytool.sources.plain.outline import outlines
from replaytool.sources.scan import scan
from replaytool.version_errors import is_version_error
from replaytool.wording import list_some

# Files that might be replays, so that passing over one deserves a warning.
_DATA_FILE = re.compile(
    r".*\.(np[yz]|hdf5|h5|parquet|arrow|mp4|demo|msh|pkl|pickle|jsonl|t?gz|bz2|xz|zst|zip|tar)",
    re.I,
)
_OUTLINED = 3
_UNKNOWN = Format("unknown", lambda files, options: ())


@dataclass
class Detected:
    format: Format
    tasks: list[Task] = field(default_factory=list)
    notes: list[Note] = field(default_factory=list)
    files: list[File] = field(default_factory=list)

    @property
    def is_valid(self) -> bool:
        return not self.tasks or any(not task.problem for task in self.tasks)


def detect(
    source: Path, options: Options, formats: Mapping[str, Format], output: Path | None
) -> Detected:
    """The one format that a source is in, with its work."""
    listing = scan(source, output, formats.values())
    files, notes = listing.files, listing.notes
    found, rest = _sort_by_format(source, files, options, formats)
    if not found and not options.format:
        # Where none recognises a file, the likeliest can at least say what is wrong.
        meant = next((name for name, format in formats.items() if format.fallback(files)), None)
        if meant:
            found, rest = _sort_by_format(source, files, replace(options, format=meant), formats)
    for each in list(found):
        is_the_source = any(file.path.parent == source for file in each.files)
        if len(found) > 1 and each.format.is_derived and not is_the_source:
            found.remove(each)
            names = list(dict.fromkeys(task.files[0].folder.name for task in each.tasks))
            notes.append(Note(f"Passed over what was converted here before: {list_some(names)}"))
    # A file too damaged to recognise does not make the folder a mixture.
    sound = [each for each in found if each.is_valid]
    if len(sound) > 1:
        held = "; ".join(
            f"{e.format.name} ({list_some([f.name for f in e.files], 1)})" for e in sound
        )
        raise ReplayError(
            f"{source}: holds replays in several formats: {held}. Choose one with --format."
        )
    if not found and not listing.broken:
        raise _nothing_found(source, files, options, formats, notes)
    chosen = next(iter(sound or found), Detected(formats.get(options.format or "", _UNKNOWN)))
    chosen.tasks += [task for each in found if each is not chosen for task in each.tasks]
    chosen.tasks += listing.broken
    chosen.notes += notes
    if unread := [file.name for file in rest if _DATA_FILE.fullmatch(file.location.name)]:
        text = f"Ignored files that are not {chosen.format.name} replays: {list_some(unread)}"
        chosen.notes.append(Note(text, warning=True))
    return chosen


def _sort_by_format(
    source: Path, files: list[File], options: Options, formats: Mapping[str, Format]
) -> tuple[list[Detected], list[File]]:
    """What each format finds, and the files that none wants.

    Formats glean only where none has found a sound replay. One that the user names is asked again
    with `options.format` set, which tells it to drop its doubts. It gets the files that look like
    its own or, if it finds and gleans none, all files.
    """
    unforced = replace(options, format=None)
    found, rest = [], files
    for name, format in formats.items():
        try:
            detected, rest = _run(source, format, rest, unforced)
        except ReplayError as error:
            is_mismatch = isinstance(error, ReaderError) and is_version_error(error.__cause__)
            if options.format in (None, name) or is_mismatch:
                raise
            continue  # an extra is missing, for a format that is not wanted anyway
        if detected.files and options.format in (None, name):
            found.append(detected)
        if options.format == name:
            break
    if options.format is None:
        if not any(each.is_valid for each in found):
            for format in formats.values():
                detected, rest = _run(source, format, rest, options, gleans=True)
                found += [detected] * bool(detected.files)
        return found, rest
    format = formats[options.format]
    if found:
        detected, _ = _run(source, format, found[0].files, options)
    else:
        detected, _ = _run(source, format, files, unforced, gleans=True)
        if not detected.files:
            detected, _ = _run(source, format, files, options)
    taken = set(map(id, detected.files))
    return [detected] if taken else [], [file for file in files if id(file) not in taken]


def _run(
    source: Path, format: Format, files: list[File], options: Options, gleans: bool = False
) -> tuple[Detected, list[File]]:
    detected, claimed = Detected(format), set[int]()
    try:
        for item in (format.glean if gleans else format)(files, options):
            interrupts.check()
            if isinstance(item, Note):
                detected.notes.append(item)
            elif isinstance(item, Task) and item.files:
                detected.tasks.append(item)
                claimed.update(map(id, item.files))
            elif isinstance(item, File):
                claimed.add(id(item))
            else:
                raise TypeError("find must yield Notes, Files, and Tasks that name their files")
    except ReplayError:
        raise
    except Exception as error:
        raise reader_failed(f"{source}, as {format.name}", error) from error
    detected.files = [file for file in files if id(file) in claimed]
    return detected, [file for file in files if id(file) not in claimed]


def _nothing_found(
    source: Path,
    files: Sequence[File],
    options: Options,
    formats: Mapping[str, Format],
    notes: Sequence[Note],
) -> ReplayError:
    for file in files:
        if (len(files) == 1 or file.size) and (impostor := file.impostor()):
            return ReplayError(f"{file}: {impostor[0]}", remedy=impostor[1])
    told = "".join(f". {note.text}" for note in notes if note.warning)
    state = f"holds no {options.format or 'known'} replays" if files or told else "is empty"
    if options.format and formats[options.format].glean is Format.glean and files:
        remedy = f"Leave --format out, or see what it holds with: {_inspect_command(source)}"
        return ReplayError(f"{source}: {state}{told}", remedy=remedy)
    if not (held := outlines(files, options, _OUTLINED)):
        there = f". It has {list_some([file.name for file in files])}" * bool(files)
        remedy = f"Give a folder, archive or file in one of the known formats: {', '.join(formats)}"
        return ReplayError(f"{source}: {state}{told}{there}", remedy=remedy)
    if len(files) == 1 and held[0].problem and not held[0].arrays:
        return ReplayError(held[0].problem)
    lines = [f"{source}: {state}{told}.", *(f"  {outline}" for outline in held)]
    if meant := next((outline for outline in held if outline.flags), None):
        lines += ["To say what its arrays are, start from:", f"  {meant.command(source)}"]
    return ReplayError("\n".join([*lines, f"For more, run: {_inspect_command(source)}"]))


def _inspect_command(source: Path) -> str:
    return system.command_line(["replaytool", "inspect", str(source)])
