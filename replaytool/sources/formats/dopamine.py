"""The `dopamine` format: Dopamine's replay buffer checkpoints, and the Atari DQN Replay logs.

A checkpoint is a snapshot of a ring buffer, saved as one gzipped `.npy` file per array, such as
`$store$_observation_ckpt.<n>.gz`. Successive checkpoints may overlap, and an episode may continue
from one into the next, so a folder's checkpoints are read in order and each row is taken once.
Dopamine writes a few rows of zeros before each episode, to pad the first frame stack; those are
dropped. Observations are single frames, and there are no final observations.
"""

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
from replaytool.sources.decoders.rows import blocks, cut
from replaytool.sources.errors import MalformedError, bad, blaming, expecting
from replaytool.sources.files import File
from replaytool.versions import not_equal
from replaytool.wording import counted, list_some

_NAME = re.compile(r"(\$store\$_\w+|add_count|invalid_range|episode_end_indices)_ckpt\.(\d+)\.gz")
_STORE = "$store$_"  # starts the name of each array that has a row per step
_ACTION = f"{_STORE}action"
_REWARD = f"{_STORE}reward"
_TERMINAL = f"{_STORE}terminal"
_FIELDS = {f"{_STORE}observation": "observation", _ACTION: "action", _REWARD: "reward"}
_ALWAYS_NEEDED = (_TERMINAL, "add_count", "invalid_range")

# The files of one checkpoint, by the part of their names that comes before "_ckpt".
Checkpoint = Mapping[str, File]


def _field_name(key: str) -> str:
    return _FIELDS.get(key) or f"info/{key.removeprefix(_STORE)}"


def glean(files: Sequence[File], options: Options) -> Found:
    """Yield one task for each folder of checkpoints, because episodes run across checkpoints."""
    folders: dict[PurePosixPath, dict[int, dict[str, File]]] = defaultdict(
        lambda: defaultdict(dict)
    )
    for file in files:
        if match := _NAME.fullmatch(file.location.name):
            folders[file.folder][int(match[2])][match[1]] = file
    for folder, checkpoints in folders.items():
        stored = {key for keys in checkpoints.values() for key in keys if key.startswith(_STORE)}
        candidates = (stored | _FIELDS.keys()) - {_TERMINAL}
        keys = sorted(key for key in candidates if options.needs(_field_name(key)))
        complete = []
        for number, checkpoint in sorted(checkpoints.items()):
            if missing := [key for key in (*keys, *_ALWAYS_NEEDED) if key not in checkpoint]:
                error = _incomplete_checkpoint(folder, number, missing)
                yield Task.broken(list(checkpoint.values()), error)
            else:
                complete.append(checkpoint)
        if task_files := [file for checkpoint in complete for file in checkpoint.values()]:
            prefix = task_files[0].name.rpartition("/")[0] or folder.name
            read_all = partial(read, prefix, complete, keys or [_ACTION, _REWARD])
            yield Task(prefix, task_files, read_all)


def _incomplete_checkpoint(folder: PurePosixPath, number: int, keys: Sequence[str]) -> Exception:
    """Return the error for a checkpoint that has no files for these keys."""
    names = [f"'{key}_ckpt.{number}.gz'" for key in keys]
    remedy = "Finish the download"
    if not any(key in _ALWAYS_NEEDED for key in keys):
        fields = list_some([repr(_field_name(key)) for key in keys])
        remedy += f", or use --fields to leave out {fields}"
    return bad(folder, f"checkpoint {number} is missing {list_some(names)}", remedy)


@contextmanager
def _open_array(file: File) -> Iterator[NpyRows]:
    """Open a gzipped `.npy` file as a stream, because one can expand to gigabytes."""
    with blaming(file), file.open() as compressed, gzip.open(compressed) as stream:
        rows = NpyRows(stream, None)  # type: ignore[arg-type]
        yield rows
        rows.drain()  # gzip checks its checksum only at the end


@dataclass
class _Ring:
    """The state of the ring buffer in one checkpoint, without its large arrays.

    Attributes:
        count: The number of rows that were ever written, including padding.
        padding: The number of rows of zeros before each episode.
        terminals: For each position, whether an episode terminates there.
        last: For each position, whether an episode ends there, for any reason.
        actions: The actions, if the checkpoint has them. They help to compare checkpoints.
    """

    count: int
    padding: int
    terminals: Array
    last: Array
    actions: Array | None

    @classmethod
    def load(cls, checkpoint: Checkpoint) -> "_Ring":
        with _open_array(checkpoint[_TERMINAL]) as rows, expecting("a column of flags"):
            terminals = not_equal(rows.load().reshape(rows.shape[0]), 0)
        with _open_array(checkpoint["add_count"]) as rows, expecting("a count"):
            count = int(rows.load().item())
        with _open_array(checkpoint["invalid_range"]) as rows, expecting("a range of positions"):
            # The range starts `horizon` rows before the cursor, and has `horizon + stack` rows.
            invalid = rows.load()
            horizon = (count - int(invalid[0])) % len(terminals)
            padding = len(invalid) - horizon - 1
            if count < 0 or padding < 0:
                raise MalformedError(
                    f"this range of positions does not agree with add_count, which is {count:,}",
                    "Check that all the files of this checkpoint come from the same run",
                )
        last = terminals.copy()
        if file := checkpoint.get("episode_end_indices"):
            with blaming(file), expecting("a set of positions"), file.open() as compressed:
                positions = pickles.load(gzip.GzipFile(fileobj=compressed))  # type: ignore[arg-type]
                last[[int(position) for position in positions]] = True
        actions = None
        if file := checkpoint.get(_ACTION):
            with _open_array(file) as rows:
                actions = rows.load()
        return cls(count, padding, terminals, last, actions)

    def repeats(self, earlier: "_Ring") -> bool:
        """Return whether the rows after the cursor, not yet overwritten, are those of `earlier`."""
        rows = slice(self.count, -1)
        pairs = (self.terminals, earlier.terminals), (self.actions, earlier.actions)
        return all(a is None or b is None or np.array_equal(a[rows], b[rows]) for a, b in pairs)


class _EpisodeSplitter:
    """Splits rows, given in time order, into episodes, and drops the padding before each."""

    def __init__(self, prefix: str) -> None:
        self._prefix = prefix
        self._number = 0
        self._is_open = False
        self._padding_left = 0
        self._is_padding_certain = False
        self.num_dropped = 0

    @property
    def _episode(self) -> str:
        return f"{self._prefix}/episode_{self._number}"

    def end(self, terminated: bool = False, truncated: bool = False) -> Iterator[End]:
        """Yield the end of the current episode, if one has begun."""
        if self._is_open:
            yield End(self._episode, terminated, truncated)
            self._number += 1
            self._is_open = False

    def expect_padding(self, num_rows: int, is_certain: bool) -> None:
        """Drop up to `num_rows` of the next rows if they are zero. If `is_certain`, all must be."""
        self._padding_left = num_rows
        self._is_padding_certain = is_certain

    def feed(self, block: Mapping[str, Array], ring: _Ring, rows: slice) -> Iterator[Event]:
        """Yield the events of a block, which holds the positions `rows` of the ring."""
        last = ring.last[rows]
        terminals = ring.terminals[rows]
        start = 0
        while start < len(last):
            if self._padding_left:
                if not last[start] and not any(values[start].any() for values in block.values()):
                    self._padding_left -= 1
                    self.num_dropped += 1
                    start += 1
                elif self._is_padding_certain:
                    raise MalformedError(
                        f"row {rows.start + start:,} of a checkpoint follows the end of an "
                        "episode, so it should be padding, but it is not zero",
                        "Check that all the files in this folder come from the same run",
                    )
                else:
                    self._padding_left = 0
                continue
            stop = start + int(last[start:].argmax()) + 1 if last[start:].any() else len(last)
            self._is_open = True
            yield Steps(self._episode, cut(block, slice(start, stop)))
            if last[stop - 1]:
                yield from self.end(terminals[stop - 1], not terminals[stop - 1])
                self.expect_padding(ring.padding, is_certain=True)
            start = stop


def read(prefix: str, checkpoints: Sequence[Checkpoint], keys: Sequence[str]) -> Iterator[Event]:
    """Yield the events of a folder's checkpoints, with a field for each array in `keys`."""
    splitter = _EpisodeSplitter(prefix)
    # Rows are numbered from the start of the run, and row n is at position n % capacity.
    earlier = None
    next_row = None
    for checkpoint in checkpoints:
        ring = _Ring.load(checkpoint)
        count = ring.count
        capacity = len(ring.last)
        if earlier is not None and next_row is not None and count < next_row:
            # Logs are written one row short of a full lap, and the last log of a run has the
            # cursor in place of the count. Otherwise, a lower count means that rows were lost.
            is_last_log = next_row % capacity == capacity - 1 and count < capacity
            if is_last_log and ring.repeats(earlier):
                count += next_row + 1
            else:
                next_row = -1
        first = max(0, count - capacity, next_row or 0)
        if first != next_row:
            yield from splitter.end()
            if next_row is not None:
                yield _gap_note()
            # The rows may start in the middle of an episode, or of its padding.
            splitter.expect_padding(ring.padding, is_certain=False)
        yield from _read_rows(checkpoint, keys, ring, first, count, splitter)
        earlier = ring
        next_row = count
    yield from splitter.end()
    yield Note.counted(
        "dopamine-padding-dropped",
        splitter.num_dropped,
        "row of zeros was dropped, because it is padding that Dopamine puts before an episode",
        "rows of zeros were dropped, because they are padding that Dopamine puts before episodes",
    )
    yield Note(
        "Dopamine's observations are single frames, not frame stacks, and it saves no final "
        "observations",
        code="dopamine-single-frames",
        detail=True,
    )


def _read_rows(
    checkpoint: Checkpoint,
    keys: Sequence[str],
    ring: _Ring,
    first: int,
    count: int,
    splitter: _EpisodeSplitter,
) -> Iterator[Event]:
    """Yield the events of a checkpoint's rows, from row number `first` up to `count`."""
    capacity = len(ring.last)
    with ExitStack() as stack:
        columns = {
            _field_name(key): stack.enter_context(_open_array(checkpoint[key])) for key in keys
        }
        for name, column in columns.items():
            if column.shape[:1] != (capacity,) or column.dtype.kind not in "biuf":
                raise MalformedError(
                    f"{name!r} must have {counted(capacity, 'row')} of numbers, like the terminal "
                    f"flags, but it is {column.dtype!s:.100} of shape {column.shape}"
                )
        start = first % capacity
        stop = start + count - first
        # The second range is empty unless the rows wrap around the end of the ring.
        for range_start, range_stop in ((start, min(stop, capacity)), (0, stop - capacity)):
            for rows in blocks(columns, range_start, range_stop):
                block = {}
                for key, (name, column) in zip(keys, columns.items(), strict=True):
                    with blaming(checkpoint[key]):
                        block[name] = column[rows]
                yield from splitter.feed(block, ring, rows)


def _gap_note() -> Note:
    rest = (
        "found between checkpoints, where steps are missing. An episode that reaches a gap is "
        "left unfinished. Check whether any checkpoint files are missing"
    )
    return Note.counted(
        "dopamine-checkpoint-gaps", 1, f"gap was {rest}", f"gaps were {rest}", warning=True
    )


FORMAT = Format("dopamine", lambda files, options: (), glean=glean)
