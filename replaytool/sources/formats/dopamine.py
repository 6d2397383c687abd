"""Dopamine's replay checkpoints and the logs of DQN Replay: one ring, saved again and again."""

import gzip
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import PurePosixPath

import numpy as np

from replaytool.fields import Array
from replaytool.sources.base import End, Event, Format, Found, Note, Options, Steps, Task
from replaytool.sources.decoders import pickles
from replaytool.sources.decoders.npy import NpyRows
from replaytool.sources.decoders.rows import blocks, cut, lengths_text
from replaytool.sources.errors import MalformedError, bad, blaming, expecting
from replaytool.sources.files import File
from replaytool.versions import not_equal
from replaytool.wording import list_some

_NAME = re.compile(r"(\$store\$_\w+|add_count|invalid_range|episode_end_indices)_ckpt\.(\d+)\.gz")
_STORE = "$store$_"
_TERMINAL = f"{_STORE}terminal"
_FIELDS = {f"{_STORE}{name}": name for name in ("observation", "action", "reward")}

Checkpoint = Mapping[str, File]


def _field(key: str) -> str:
    return _FIELDS.get(key) or f"info/{key.removeprefix(_STORE)}"


def glean(files: Sequence[File], options: Options) -> Found:
    """A task for each folder, since episodes run on from one checkpoint into the next."""
    folders: dict[PurePosixPath, dict[int, dict[str, File]]] = defaultdict(
        lambda: defaultdict(dict)
    )
    for file in files:
        if match := _NAME.fullmatch(file.location.name):
            folders[file.folder][int(match[2])][match[1]] = file
    for folder, numbered in folders.items():
        stored = {key for own in numbered.values() for key in own if key.startswith(_STORE)}
        keys = sorted(
            k for k in (stored | _FIELDS.keys()) - {_TERMINAL} if options.needs(_field(k))
        )
        whole = []
        for number, own in sorted(numbered.items()):
            needed = (*keys, _TERMINAL, "add_count", "invalid_range")
            if missing := [f"'{key}_ckpt.{number}.gz'" for key in needed if key not in own]:
                remedy = "Finish the download, or do without them with --fields"
                error = bad(folder, f"checkpoint {number} lacks {list_some(missing)}", remedy)
                yield Task.broken(list(own.values()), error)
            else:
                whole.append(own)
        if every := [file for own in whole for file in own.values()]:
            prefix = every[0].name.rpartition("/")[0] or folder.name
            yield Task(prefix, every, partial(read, prefix, whole, keys or [*_FIELDS][1:]))


@contextmanager
def _opened(file: File) -> Iterator[NpyRows]:
    with blaming(file), file.open() as packed, gzip.open(packed) as stream:
        yield (rows := NpyRows(stream, None))  # type: ignore[arg-type]
        rows.drain()


@dataclass
class _Ring:
    """`count` is the rows ever written. `padding` rows of zeros come before each episode."""

    count: int
    padding: int
    terminals: Array
    last: Array
    actions: Array | None

    @classmethod
    def of(cls, checkpoint: Checkpoint) -> "_Ring":
        with _opened(checkpoint[_TERMINAL]) as rows, expecting("a column of flags"):
            terminals = not_equal(rows.load().reshape(rows.shape[0]), 0)
        with _opened(checkpoint["add_count"]) as rows, expecting("a count"):
            count = int(rows.load().item())
        with _opened(checkpoint["invalid_range"]) as rows, expecting("a range of positions"):
            invalid = rows.load()
            padding = len(invalid) - (count - int(invalid[0])) % len(terminals) - 1
            if count < 0 or padding < 0:
                raise MalformedError(f"does not lie around the count of rows, {count}")
        last, actions = terminals.copy(), None
        if file := checkpoint.get("episode_end_indices"):
            with blaming(file), expecting("a set of positions"), file.open() as packed:
                last[[int(row) for row in pickles.load(gzip.GzipFile(fileobj=packed))]] = True  # type: ignore[arg-type]
        if file := checkpoint.get(f"{_STORE}action"):
            with _opened(file) as rows:
                actions = rows.load()
        return cls(count, padding, terminals, last, actions)

    def repeats(self, earlier: "_Ring") -> bool:
        """Whether the rows that this ring has not reached again are those of the earlier one."""
        rows = slice(self.count, -1)
        pairs = (self.terminals, earlier.terminals), (self.actions, earlier.actions)
        return all(a is None or b is None or np.array_equal(a[rows], b[rows]) for a, b in pairs)


class _Cutter:
    """Takes rows in time order, and leaves out the padding before each episode."""

    def __init__(self, prefix: str) -> None:
        self._prefix, self._number, self._is_open = prefix, 0, False
        self._to_drop, self._is_certain = 0, False
        self.dropped = 0

    @property
    def _episode(self) -> str:
        return f"{self._prefix}/episode_{self._number}"

    def end(self, terminated: bool = False, truncated: bool = False) -> Iterator[End]:
        if self._is_open:
            yield End(self._episode, terminated, truncated)
            self._number, self._is_open = self._number + 1, False

    def expect(self, padding: int, is_certain: bool) -> None:
        self._to_drop, self._is_certain = padding, is_certain

    def feed(self, block: Mapping[str, Array], ring: _Ring, rows: slice) -> Iterator[Event]:
        last, terminals = ring.last[rows], ring.terminals[rows]
        start = 0
        while start < len(last):
            if self._to_drop:
                is_zero = not last[start] and not any(v[start].any() for v in block.values())
                if self._is_certain and not is_zero:
                    raise MalformedError(
                        f"row {rows.start + start} should be padding, and is not zero"
                    )
                self._to_drop = self._to_drop - 1 if is_zero else 0
                start, self.dropped = start + is_zero, self.dropped + is_zero
                continue
            stop = start + int(last[start:].argmax()) + 1 if last[start:].any() else len(last)
            self._is_open = True
            yield Steps(self._episode, cut(block, slice(start, stop)))
            if last[stop - 1]:
                yield from self.end(terminals[stop - 1], not terminals[stop - 1])
                self.expect(ring.padding, is_certain=True)
            start = stop


def read(prefix: str, checkpoints: Sequence[Checkpoint], keys: Sequence[str]) -> Iterator[Event]:
    cutter, earlier, done = _Cutter(prefix), None, None
    for checkpoint in checkpoints:
        ring = _Ring.of(checkpoint)
        count, capacity = ring.count, len(ring.last)
        if earlier is not None and done is not None and count < done:
            # The last log of a run has the cursor in place of the count.
            is_log = done % capacity == capacity - 1 and count < capacity
            count, done = (
                (count + done + 1, done) if is_log and ring.repeats(earlier) else (count, -1)
            )
        if (first := max(0, count - capacity, done or 0)) != done:
            yield from cutter.end()
            yield Note(
                "Gaps between checkpoints, where an episode is left unfinished",
                int(done is not None),
                True,
            )
            cutter.expect(ring.padding, is_certain=False)
        with ExitStack() as stack:
            columns = {_field(key): stack.enter_context(_opened(checkpoint[key])) for key in keys}
            if any(
                rows.shape[:1] != (capacity,) or rows.dtype.kind not in "biuf"
                for rows in columns.values()
            ):
                raise MalformedError(
                    f"its arrays need {capacity} rows of numbers, but {lengths_text(columns)}"
                )
            start = first % capacity
            stop = start + count - first
            for span in ((start, min(stop, capacity)), (0, stop - capacity)):
                for rows in blocks(columns, *span):
                    block = {}
                    for key, (name, column) in zip(keys, columns.items(), strict=True):
                        with blaming(checkpoint[key]):
                            block[name] = column[rows]
                    yield from cutter.feed(block, ring, rows)
        earlier, done = ring, count
    yield from cutter.end()
    yield Note("Rows of zeros dropped, which Dopamine puts before each episode", cutter.dropped)
    yield Note("Observations are single frames, not stacks, and there are no final observations")


FORMAT = Format("dopamine", lambda files, options: (), glean=glean)
