"""The results of a conversion: its size estimate, its progress, and its final report.

Users receive `Estimate`, `Progress`, `Report` and `Message`. Inside a conversion, `Notes` merges
the notes that formats produce, and `Tally` holds the running totals that a checkpoint saves.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from replaytool.errors import ReplayError
from replaytool.images import psnr
from replaytool.schema import Schema
from replaytool.sources.base import Note, Options
from replaytool.store.frames import FrameStats
from replaytool.store.spooled import Admitted
from replaytool.urls import Location, location_of
from replaytool.wording import counted, list_some, short_repr

_MAX_WARNINGS_IN_ERROR = 4


@dataclass(frozen=True)
class Message:
    """A note or a warning, in a form that a program can act on.

    Attributes:
        code: The kind of message, which stays the same when its text is reworded. docs/messages.md
            lists the codes. It is None only for a note from a format of your own that sets none,
            or from an unfinished run of release 0.2.0 that was resumed.
        text: The sentence that is shown to the user.
        count: How many things it is about, if it counts any.
        warning: Whether the user may need to act on it.
        detail: Whether `convert` leaves it out of its printed summary.
    """

    code: str | None
    text: str
    count: int | None = None
    warning: bool = False
    detail: bool = False


class Notes:
    """A collection of notes in order of first appearance, in which equal texts are merged."""

    def __init__(self, notes: Iterable[Note] = ()) -> None:
        self._by_text: dict[str, Note] = {}
        for note in notes:
            self.add(note)

    def add(self, note: Note) -> None:
        """Add a note, or add its amount to an earlier one. A note that counts 0 is dropped."""
        earlier = self._by_text.get(note.text)
        if earlier and earlier.source:
            note = note._replace(source=earlier.source)
        if note.amount is not None:
            # A format may give NumPy scalars, which cannot be saved as JSON.
            total = int(note.amount)
            if earlier:
                total += earlier.amount or 0
            note = note._replace(amount=total, warning=bool(note.warning))
        if note.amount != 0:
            self._by_text[note.text] = note

    def __iter__(self) -> Iterator[Note]:
        return iter(self._by_text.values())

    def lines(self, warnings: bool) -> list[str]:
        """Return the sentences of either the warnings or the plain notes."""
        return [note.sentence() for note in self if note.warning == warnings]

    def messages(self) -> tuple[Message, ...]:
        """Return every note and warning as a `Message`."""
        return tuple(
            Message(note.code, note.sentence(), note.amount, bool(note.warning), note.detail)
            for note in self
        )


def note_from_json(saved: Sequence[Any]) -> Note:
    """Return a note that a checkpoint or a job's outcome saved as a JSON list.

    Release 0.2.0 saved only the first three items, so the others keep their defaults.
    """
    return Note(*saved)


class Estimate(NamedTuple):
    """The expected size of what a conversion will write.

    Attributes:
        num_episodes: The number of episodes, or None if it is not known before reading.
        num_steps: The number of steps.
        fields: The dtype and per-step shape of each field.
        raw_bytes: The size without compression.
        compressed_bytes: The size with the chosen codecs, measured on a sample. If nothing is
            compressed, `on_estimate` gets None, and a dry run's report has the size with Zstd.
    """

    num_episodes: int | None
    num_steps: int
    fields: Schema
    raw_bytes: int
    compressed_bytes: int | None


class Progress(NamedTuple):
    """How far a conversion has got.

    Attributes:
        steps: The number of steps read so far, including those of a run that was resumed.
        fraction: The share of the work that is done, from 0 to 1.
    """

    steps: int
    fraction: float


class HasOutput:
    """A base for results that pickle their `output` path as text, so any system can load it."""

    output: Location

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "output": str(self.output)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, output=location_of(str(state["output"])))


@dataclass
class Report(HasOutput):
    """What a conversion added to the store, or what a dry run would add.

    Attributes:
        output: The path of the store. For a remote one, `str` of this is its URL.
        formats: The names of the sources' formats.
        num_episodes: The number of episodes added.
        num_steps: The number of steps added.
        notes: Sentences that say how the sources were read.
        warnings: Sentences about things that the user may need to act on.
        skipped: The reason for each file or episode that `skip_bad` skipped.
        already_present: The number of episodes not added because the store already has them.
            Unchanged files that do not list their episodes are counted in a note instead.
        resumed_episodes: The number of episodes that an interrupted run had already read.
        estimate: For a dry run, the expected size. Otherwise it is None.
        psnr: The peak signal-to-noise ratio, in decibels, of each field with a lossy codec.
        codec_bytes: For a dry run, the expected size under each codec, and under the key "chosen"
            the size with the codecs that were asked for.
        messages: The notes and warnings again, each with its code.
    """

    output: Location
    formats: list[str]
    num_episodes: int
    num_steps: int
    notes: list[str]
    warnings: list[str]
    skipped: list[str]
    already_present: int = 0
    resumed_episodes: int = 0
    estimate: Estimate | None = None
    psnr: dict[str, float] = field(default_factory=dict)
    codec_bytes: dict[str, int] = field(default_factory=dict)
    messages: tuple[Message, ...] = ()


@dataclass
class Tally:
    """The running totals of a conversion.

    Every checkpoint saves them as JSON under these attribute names, and at the end they become the
    report and the store's log entry.

    Attributes:
        per_source: The number of episodes added from each source.
        tasks_done: The number of tasks whose episodes have been filtered and counted.
        num_steps: The number of steps added.
        unfinished: The number of added episodes whose source gives them no ending.
        already_present: The number of duplicate episodes that were not added.
        skipped: The reason for each bad item that was skipped.
        failed_tasks: The positions of the tasks in which something was skipped.
        notes: The notes so far.
        matched: The `--include` and `--exclude` globs that have matched an episode id.
        frames: The counts and encoding error of each field that is encoded frame by frame.
        complete: Whether every task has been read.
        edited: The total of each note about edits, by its code.
    """

    per_source: list[int]
    tasks_done: int = 0
    num_steps: int = 0
    unfinished: int = 0
    already_present: int = 0
    skipped: list[str] = field(default_factory=list)
    failed_tasks: list[int] = field(default_factory=list)
    notes: Notes = field(default_factory=Notes)
    matched: list[str] = field(default_factory=list)
    frames: dict[str, FrameStats] = field(default_factory=dict)
    complete: bool = False
    edited: dict[str, int] = field(default_factory=dict)

    @property
    def num_episodes(self) -> int:
        return sum(self.per_source)

    def count_frames(self, admitted: Admitted) -> None:
        """Add the frame statistics of episodes that enter the store."""
        for name in admitted.table.frames:
            self.frames[name] = self.frames.get(name, FrameStats()).join(admitted.frames(name))

    def count_edits(self, counts: Mapping[str, int]) -> None:
        """Add what an edit did to one episode."""
        for key, count in counts.items():
            self.edited[key] = self.edited.get(key, 0) + count

    def to_json(self) -> dict[str, Any]:
        return {**vars(self), "notes": list(self.notes)}

    @classmethod
    def from_json(cls, saved: dict[str, Any]) -> "Tally":
        notes = Notes(map(note_from_json, saved["notes"]))
        frames = {name: FrameStats.from_json(stats) for name, stats in saved["frames"].items()}
        return cls(**{**saved, "notes": notes, "frames": frames})

    def all_notes(self) -> Notes:
        """Return a copy of the notes so far, followed by those that come from the totals."""
        unfinished = Note.counted(
            "unfinished-episodes",
            self.unfinished,
            "episode is stored as unfinished, because its source marks it as neither terminated "
            "nor truncated. Its steps can be used as usual",
            "episodes are stored as unfinished, because their source marks them as neither "
            "terminated nor truncated. Their steps can be used as usual",
            detail=True,
        )
        return Notes([*self.notes, unfinished, *self._frame_notes()])

    def report(self, output: Path, formats: Iterable[str], notes: Notes) -> Report:
        """Return a report of these totals, with the given notes."""
        return Report(
            output,
            list(dict.fromkeys(formats)),
            self.num_episodes,
            self.num_steps,
            notes.lines(warnings=False),
            notes.lines(warnings=True),
            self.skipped,
            self.already_present,
            psnr=self._psnr(),
            messages=notes.messages(),
        )

    def _psnr(self) -> dict[str, float]:
        return {
            name: psnr(stats.error / stats.measured)
            for name, stats in self.frames.items()
            if stats.measured
        }

    def _frame_notes(self) -> Iterator[Note]:
        """Yield notes on the quality of lossy fields, and on frames that were not encoded again."""
        for name, decibels in self._psnr().items():
            frames = self.frames[name]
            yield Note(
                f"{short_repr(name)} is stored with a lossy codec, at a PSNR of {decibels:.1f} dB, "
                f"measured on {frames.measured:,} of the {counted(frames.encoded, 'frame')} "
                "encoded",
                code="lossy-jpeg",
            )
        for name, frames in self.frames.items():
            yield Note.counted(
                "kept-jpeg-frames",
                frames.kept,
                f"frame of {short_repr(name)} was already in its codec, "
                "and was copied with no further loss",
                f"frames of {short_repr(name)} were already in their codec, "
                "and were copied with no further loss",
                detail=True,
            )
            yield Note.counted(
                "frames-encoded-again",
                frames.orphaned,
                f"frame of {short_repr(name)} was encoded again, because an edit dropped the key "
                "frame before it",
                f"frames of {short_repr(name)} were encoded again, because an edit dropped the "
                "key frames before them",
            )


def already_present_note(count: int) -> Note:
    """Return the note that counts duplicate episodes, for the log entry and the printed summary."""
    return Note.counted(
        "already-in-store",
        count,
        "episode was already in the store, so it was not added again",
        "episodes were already in the store, so they were not added again",
    )


def warn_of_unmatched_globs(options: Options, tally: Tally) -> None:
    """Add a warning for each `--include` or `--exclude` glob that matched no episode."""
    for flag, globs in (("--include", options.include), ("--exclude", options.exclude)):
        for glob in globs:
            if glob not in options.matched and glob not in tally.matched:
                text = (
                    f"{flag} {short_repr(glob)} matches no episode id. Compare it with the ids "
                    "that `replaytool inspect --json` shows for the source"
                )
                tally.notes.add(Note(text, warning=True, code="unmatched-glob"))


def nothing_to_store(sources: Sequence[Location], options: Options, tally: Tally) -> ReplayError:
    """Return the error for a conversion that found no episode to put in a new store."""
    where = list_some([str(source) for source in sources])
    if tally.skipped:
        return ReplayError(
            f"{where}: no valid episode is left after skipping the bad ones, so nothing was "
            f"written. The first problem was: {tally.skipped[0]}"
        )
    filters = {
        "--include": options.include,
        "--exclude": options.exclude,
        "--policy": options.policy,
        "the steps function": options.edits.steps,
    }
    given = [flag for flag, value in filters.items() if value]
    if given:
        remedy = f"Change or remove {' or '.join(given)}."
    else:
        remedy = "Give a source that has at least one episode with steps."
    warnings = tally.notes.lines(warnings=True)[:_MAX_WARNINGS_IN_ERROR]
    return ReplayError(" ".join([f"{where}: there is no episode to convert.", *warnings, remedy]))
