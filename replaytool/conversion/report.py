"""What a conversion tells: before it starts, as it goes, and when it is done."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from replaytool.errors import ReplayError
from replaytool.schema import Schema
from replaytool.sources.base import Note, Options


class Notes:
    """Notes in order of first appearance, with equal texts merged."""

    def __init__(self, notes: Iterable[Note] = ()) -> None:
        self._by_text: dict[str, Note] = {}
        for note in notes:
            self.add(note)

    def add(self, note: Note) -> None:
        if note.amount is not None:
            earlier = self._by_text.get(note.text, Note(note.text)).amount or 0
            note = Note(note.text, int(note.amount) + earlier, bool(note.warning))
        if note.amount != 0:
            self._by_text[note.text] = note

    def __iter__(self) -> Iterator[Note]:
        return iter(self._by_text.values())

    def lines(self, warnings: bool) -> list[str]:
        return [
            f"{note.text}." if note.amount is None else f"{note.text}: {note.amount:,}."
            for note in self
            if note.warning == warnings
        ]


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


@dataclass
class Report:
    """The counts are of what this conversion added, or with `dry_run` would add."""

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
    complete: bool = False

    @property
    def num_episodes(self) -> int:
        return sum(self.per_source)

    def to_json(self) -> dict[str, Any]:
        return {**vars(self), "notes": list(self.notes)}

    @classmethod
    def from_json(cls, saved: dict[str, Any]) -> "Tally":
        return cls(**{**saved, "notes": Notes(Note(*note) for note in saved["notes"])})

    def report(self, output: Path, formats: Iterable[str]) -> Report:
        unfinished = Note(
            "Episodes left unfinished (cut off, or the source gives no ending)", self.unfinished
        )
        notes = Notes([*self.notes, unfinished])
        return Report(
            output,
            list(dict.fromkeys(formats)),
            self.num_episodes,
            self.num_steps,
            notes.lines(warnings=False),
            notes.lines(warnings=True),
            self.skipped,
            self.already_present,
        )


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
