"""What a conversion tells: before it starts, as it goes, and when it is done."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from replaytool.errors import ReplayError
from replaytool.jpeg import psnr
from replaytool.schema import Schema
from replaytool.sources.base import Note, Options
from replaytool.store.frames import FrameStats
from replaytool.store.spooled import Admitted
from replaytool.wording import counted


@dataclass(frozen=True)
class Message:
    """A note or a warning, in a form that a program can act on.

    Attributes:
        code: The kind of message, which stays the same when its text is reworded. docs/messages.md
            lists the codes. It is None only for a note from a format of your own that sets none.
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
    """Notes in order of first appearance, with equal texts merged."""

    def __init__(self, notes: Iterable[Note] = ()) -> None:
        self._by_text: dict[str, Note] = {}
        for note in notes:
            self.add(note)

    def add(self, note: Note) -> None:
        if note.amount is not None:
            earlier = self._by_text.get(note.text, Note(note.text)).amount or 0
            note = note._replace(amount=int(note.amount) + earlier, warning=bool(note.warning))
        if note.amount != 0:
            self._by_text[note.text] = note

    def __iter__(self) -> Iterator[Note]:
        return iter(self._by_text.values())

    def lines(self, warnings: bool) -> list[str]:
        return [note.sentence() for note in self if note.warning == warnings]

    def messages(self) -> tuple[Message, ...]:
        return tuple(
            Message(note.code, note.sentence(), note.amount, bool(note.warning), note.detail)
            for note in self
        )


class Estimate(NamedTuple):
    """The size of a store to be. The compressed size comes from a sample."""

    num_episodes: int | None
    num_steps: int
    fields: Schema
    raw_bytes: int
    compressed_bytes: int | None


class Progress(NamedTuple):
    steps: int
    fraction: float


class HasOutput:
    """A result whose `output` path is pickled as text, which any Python on any system can load."""

    output: Path

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "output": str(self.output)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, output=Path(state["output"]))


@dataclass
class Report(HasOutput):
    """The counts are of what this conversion added, or with `dry_run` would add.

    `psnr` has the decibels of each field that was encoded with a loss. A dry run has
    `codec_bytes`: the store's size under each codec, and as "chosen" under those asked for.
    """

    output: Path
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
    """A conversion so far. It is saved at every checkpoint, and ends as the store's account."""

    per_source: list[int]
    tasks_done: int = 0
    num_steps: int = 0
    unfinished: int = 0
    already_present: int = 0
    skipped: list[str] = field(default_factory=list)
    failed_tasks: list[int] = field(default_factory=list)
    notes: Notes = field(default_factory=Notes)
    matched: list[str] = field(default_factory=list)  # the globs that have fitted an id
    frames: dict[str, FrameStats] = field(default_factory=dict)
    complete: bool = False

    @property
    def num_episodes(self) -> int:
        return sum(self.per_source)

    def count_frames(self, admitted: Admitted) -> None:
        for name in admitted.table.frames:
            self.frames[name] = self.frames.get(name, FrameStats()).join(admitted.frames(name))

    def to_json(self) -> dict[str, Any]:
        return {**vars(self), "notes": list(self.notes)}

    @classmethod
    def from_json(cls, saved: dict[str, Any]) -> "Tally":
        notes = Notes(Note(*note) for note in saved["notes"])
        frames = {name: FrameStats.from_json(each) for name, each in saved["frames"].items()}
        return cls(**{**saved, "notes": notes, "frames": frames})

    def report(self, output: Path, formats: Iterable[str]) -> Report:
        unfinished = Note(
            "Episodes left unfinished (cut off, or the source gives no ending)", self.unfinished
        )
        notes = Notes([*self.notes, unfinished, *self._frame_notes()])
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
        return {name: psnr(f.error / f.measured) for name, f in self.frames.items() if f.measured}

    def _frame_notes(self) -> Iterator[Note]:
        for name, decibels in self._psnr().items():
            frames = self.frames[name]
            yield Note(
                f"{name!r} is lossy JPEG, with a PSNR of {decibels:.1f} dB on {frames.measured:,} "
                f"of the {counted(frames.encoded, 'frame')} encoded"
            )
        for name, frames in self.frames.items():
            yield Note(f"Frames of {name!r} kept as the source's own JPEG files", frames.kept)


def warn_of_idle_globs(options: Options, tally: Tally) -> None:
    for flag, globs in (("--include", options.include), ("--exclude", options.exclude)):
        for glob in globs:
            if glob not in options.matched and glob not in tally.matched:
                tally.notes.add(Note(f"{flag} {glob!r} fits no episode's id", warning=True))


def nothing_to_store(sources: Sequence[Path], options: Options, tally: Tally) -> ReplayError:
    where = ", ".join(map(str, sources))
    if tally.skipped:
        return ReplayError(f"{where}: no replay is sound. The first: {tally.skipped[0]}")
    filtered = options.include or options.exclude or options.policy
    remedy = "Loosen --include, --exclude or --policy" if filtered else "Give other replays"
    told = tally.notes.lines(warnings=True)
    return ReplayError(" ".join([f"{where}: gives no episode.", *told, f"{remedy}."]))
