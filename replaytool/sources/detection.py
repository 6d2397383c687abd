"""Detecting the format of a source, and collecting the tasks that will read it.

`detect` offers the source's files to each format in turn, and a format *claims* those that it can
read. One source must be in one format, so it is an error if several formats claim valid replays, or
if none claims any. Planning a conversion starts here.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

from replaytool import interrupts, system
from replaytool.errors import ReaderError, ReplayError
from replaytool.sources.base import Format, Note, Options, Task
from replaytool.sources.containers import CONTAINERS, CSV, JSON
from replaytool.sources.errors import reader_failed, shortened
from replaytool.sources.files import File
from replaytool.sources.infer.preview import outlines
from replaytool.sources.lookalikes import MIN_FILES, judging_by_samples
from replaytool.sources.scan import scan
from replaytool.urls import Location
from replaytool.version_errors import is_version_error
from replaytool.wording import list_some

# Files that might be replays, so that ignoring one deserves a warning.
# CSV and JSON files are not among them, because most are logs and settings.
_DATA_SUFFIXES = (
    *(suffix for each in CONTAINERS if each not in (CSV, JSON) for suffix in each.suffixes),
    *(".mp4", ".demo", ".msh", ".jsonl", ".ndjson"),
    *(".gz", ".tgz", ".bz2", ".xz", ".zst", ".zip", ".tar"),
)
_MAX_OUTLINES = 3  # how many files are described when no format recognises any
# Recordings that have no steps of their own, by their first bytes.
_UNSUPPORTED = {b"#ROSBAG": "a ROS bag", b"\x89MCAP": "an MCAP recording"}
_WRITE_IT = (
    "To convert any other data, read it in Python and pass its episodes to create_store, as in "
    "docs/files.md under 'When no recipe fits', or write a Format"
)
_UNKNOWN = Format("unknown", lambda files, options: ())


@dataclass
class Detected:
    """What one format found in a source: its tasks, its notes, and the files that it claimed."""

    format: Format
    tasks: list[Task] = field(default_factory=list)
    notes: list[Note] = field(default_factory=list)
    files: list[File] = field(default_factory=list)

    @property
    def is_valid(self) -> bool:
        """False if there are tasks, and every one of them is already known to fail."""
        return not self.tasks or any(not task.problem for task in self.tasks)


def detect(
    source: Location, options: Options, formats: Mapping[str, Format], output: Location | None
) -> Detected:
    """Return the one format that a source is in, with its tasks and notes.

    `output` is the store being written, which is not searched if it is inside the source.
    """
    listing = scan(source, output, formats.values())
    files, notes = listing.files, listing.notes
    with judging_by_samples(files):
        found, unclaimed = _find_formats(source, files, options, formats)
    # A sample may decide how files are read, but not that they are left out.
    doubtful = {id(file) for file in unclaimed if file.remote and file.suffix in _DATA_SUFFIXES}
    if len(doubtful) >= MIN_FILES:
        with judging_by_samples([file for file in files if id(file) not in doubtful]):
            found, unclaimed = _find_formats(source, files, options, formats)
    for candidate in list(found):
        is_the_source = any(file.path.parent == source for file in candidate.files)
        if len(found) > 1 and candidate.format.is_derived and not is_the_source:
            found.remove(candidate)
            notes.append(_earlier_output_note(candidate))
    # A file that is too damaged to recognise does not make the folder a mixture of formats.
    valid = [candidate for candidate in found if candidate.is_valid]
    if len(valid) > 1:
        examples = "; ".join(
            f"{candidate.format.name} ({_list_files(candidate.files, 1)})" for candidate in valid
        )
        raise ReplayError(
            f"{source}: the source holds replays in several formats: {examples}",
            remedy="Choose one with --format",
        )
    if not found and not listing.broken:
        raise _nothing_found(source, files, options, formats, notes)
    if found:
        chosen = valid[0] if valid else found[0]
    else:
        chosen = Detected(formats.get(options.format or "", _UNKNOWN))
    chosen.tasks += [task for other in found if other is not chosen for task in other.tasks]
    chosen.tasks += listing.broken
    chosen.notes += notes
    if ignored := [file for file in unclaimed if file.suffix in _DATA_SUFFIXES]:
        chosen.notes.append(_ignored_files_note(ignored, chosen.format))
    return chosen


def _find_formats(
    source: Location, files: list[File], options: Options, formats: Mapping[str, Format]
) -> tuple[list[Detected], list[File]]:
    """Return what `_sort_by_format` does, for the likeliest format if none recognises a file.

    That format can at least say what is wrong.
    """
    found, unclaimed = _sort_by_format(source, files, options, formats)
    if not found and not options.format:
        likely = next((name for name, format in formats.items() if format.fallback(files)), None)
        if likely:
            return _sort_by_format(source, files, replace(options, format=likely), formats)
    return found, unclaimed


def _list_files(files: Sequence[File], limit: int = 4) -> str:
    return list_some([shortened(file.name) for file in files], limit)


def _earlier_output_note(skipped: Detected) -> Note:
    folders = list(dict.fromkeys(task.files[0].folder.name for task in skipped.tasks))
    text = f"The output of earlier conversions was skipped: {list_some(folders)}"
    return Note(text, code="earlier-output-skipped")


def _ignored_files_note(ignored: Sequence[File], format: Format) -> Note:
    kind = "known" if format is _UNKNOWN else format.name
    names = _list_files(ignored)
    return Note.counted(
        "ignored-files",
        len(ignored),
        f"file was ignored, because it is not among the {kind} replays: {names}. "
        "If it holds episodes, convert it separately",
        f"files were ignored, because they are not among the {kind} replays: {names}. "
        "If they hold episodes, convert them separately",
        warning=True,
    )


def _sort_by_format(
    source: Location, files: list[File], options: Options, formats: Mapping[str, Format]
) -> tuple[list[Detected], list[File]]:
    """Return what each format finds, and the files that no format claims.

    Each format's `glean` is tried only if no `find` has found a valid replay.

    A format that the user named is called a second time with `options.format` set, which tells it
    to skip its own detection. It is then given the files that it claimed the first time. If it
    claimed none, and gleans none, it is given all the files.
    """
    unforced = replace(options, format=None)
    found = []
    unclaimed = files
    for name, format in formats.items():
        try:
            detected, unclaimed = _offer_files(source, format, unclaimed, unforced)
        except ReplayError as error:
            is_mismatch = isinstance(error, ReaderError) and is_version_error(error.__cause__)
            if options.format in (None, name) or is_mismatch:
                raise
            continue  # an optional dependency is missing, for a format that is not wanted anyway
        if detected.files and options.format in (None, name):
            found.append(detected)
        if options.format == name:
            break
    if options.format is None:
        if not any(candidate.is_valid for candidate in found):
            for format in formats.values():
                detected, unclaimed = _offer_files(
                    source, format, unclaimed, options, use_glean=True
                )
                if detected.files:
                    found.append(detected)
        return found, unclaimed
    format = formats[options.format]
    if found:
        detected, _ = _offer_files(source, format, found[0].files, options)
    else:
        detected, _ = _offer_files(source, format, files, unforced, use_glean=True)
        if not detected.files:
            detected, _ = _offer_files(source, format, files, options)
    claimed = set(map(id, detected.files))
    unclaimed = [file for file in files if id(file) not in claimed]
    found = [detected] if claimed else []
    return found, unclaimed


def _offer_files(
    source: Location, format: Format, files: list[File], options: Options, use_glean: bool = False
) -> tuple[Detected, list[File]]:
    """Call one format's `find` or `glean`. Return what it found, and the files that it left."""
    detected = Detected(format)
    claimed: set[int] = set()
    find = format.glean if use_glean else format
    try:
        for item in find(files, options):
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
    source: Location,
    files: Sequence[File],
    options: Options,
    formats: Mapping[str, Format],
    notes: Sequence[Note],
) -> ReplayError:
    """Return the most specific error possible for a source in which no format found a replay."""
    for file in files:
        # An empty file among others is unlikely to be the replay that the user meant.
        if len(files) > 1 and not file.size:
            continue
        if impostor := file.impostor():
            cause, remedy = impostor
            return ReplayError(f"{file}: {cause}", remedy=remedy)
        for mark, kind in _UNSUPPORTED.items():
            if file.head.startswith(mark):
                cause = f"{file}: this is {kind}, which is not supported"
                return ReplayError(cause, remedy=_WRITE_IT)
    warnings = "".join(f". {note.sentence().removesuffix('.')}" for note in notes if note.warning)
    if not files and not warnings:
        remedy = "Pass a folder, archive or file that holds replays"
        return ReplayError(f"{source}: the source is empty", remedy=remedy)
    cause = f"{source}: the source holds no {options.format or 'known'} replays{warnings}"
    if options.format and formats[options.format].glean is Format.glean and files:
        remedy = (
            "Omit --format to have the format detected, "
            f"or see what the source holds with: {_inspect_command(source)}"
        )
        return ReplayError(cause, remedy=remedy)
    described = outlines(files, options, _MAX_OUTLINES)
    if not described:
        if files:
            cause += f". It has {_list_files(files)}"
        remedy = f"Pass a folder, archive or file in one of the known formats: {', '.join(formats)}"
        remedy += f". For a file with another suffix, name its type with --format. {_WRITE_IT}"
        return ReplayError(cause, remedy=remedy)
    if len(files) == 1 and described[0].problem and not described[0].arrays:
        return ReplayError(described[0].problem)
    last_names = {entry.name.rpartition("/")[2] for entry in described[0].arrays}
    if last_names >= {"role", "content"}:
        cause += ". It seems to be a chat log, which does not say what its steps are"
        return ReplayError(cause, remedy=_WRITE_IT)
    lines = [f"{cause}.", *(f"  {outline}" for outline in described)]
    if mappable := next((outline for outline in described if outline.flags), None):
        lines.append("To say which array is which, start from this command (fill in any capitals):")
        lines.append(f"  {mappable.command(source)}")
    lines.append(f"For more details, run: {_inspect_command(source)}")
    return ReplayError("\n".join(lines))


def _inspect_command(source: Location) -> str:
    return system.command_line(["replaytool", "inspect", str(source)])
