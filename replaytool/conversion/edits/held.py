"""Holding an episode's blocks until it ends, and showing it to the user's `steps` function."""

import json
import math
import pickle
import tempfile
from collections.abc import Iterator
from contextlib import AbstractContextManager
from pathlib import Path
from typing import IO, Any, NamedTuple

import numpy as np

from replaytool.conversion.edits.stream import Block, decoded, joined, take_rows
from replaytool.errors import ArgumentError, ArgumentTypeError
from replaytool.fields import Array, Coded, Sample, select_fields
from replaytool.layout.manifest import ENDING_NAMES, TERMINATED, TRUNCATED, ending_of
from replaytool.schema import Values
from replaytool.sources.base import End
from replaytool.store import disk
from replaytool.store.spool import metadata_text
from replaytool.wording import counted, short_repr

_MEMORY_BYTES = 16 << 20


class _Saved(NamedTuple):
    """Where one field of a block is in a `HoldingFile`. Blocks share their `categories`."""

    offset: int
    categories: tuple[str, ...] | None


class HoldingFile:
    """A temporary file for the open episodes of one task, which stays in memory while it is small.

    It is in `folder`, or in the system's temporary folder if that is None.
    """

    def __init__(self, folder: Path | None) -> None:
        self._folder = folder
        self._file: IO[bytes] = tempfile.SpooledTemporaryFile(  # noqa: SIM115
            _MEMORY_BYTES, dir=str(folder) if folder else None
        )
        self._size = 0

    def save(self, values: Values) -> _Saved:
        saved = _Saved(self._size, values.categories if isinstance(values, Coded) else None)
        with self._reporting_errors():
            self._file.seek(self._size)
            pickle.dump(values.codes if isinstance(values, Coded) else values, self._file, 5)
            self._file.flush()
            self._size = self._file.tell()
        return saved

    def load(self, saved: _Saved) -> Values:
        with self._reporting_errors():
            self._file.seek(saved.offset)
            values: Any = pickle.load(self._file)  # only `save` has written to this file
        return values if saved.categories is None else Coded(values, saved.categories)

    def clear(self) -> None:
        """Let the next episodes reuse the file's space."""
        self._size = 0

    def close(self) -> None:
        with self._reporting_errors():
            self._file.close()

    def _reporting_errors(self) -> AbstractContextManager[None]:
        return disk.writing(self._folder or Path(tempfile.gettempdir()))


class HeldSteps:
    """The steps of one episode, in a `HoldingFile`.

    Attributes:
        length: The number of steps.
        shapes: The shape of one step, for each field that every step has.
    """

    def __init__(self, file: HoldingFile) -> None:
        self.length = 0
        self.shapes: dict[str, tuple[int, ...]] = {}
        self._file = file
        self._blocks: list[tuple[range, dict[str, _Saved]]] = []

    def add(self, block: Block, count: int) -> None:
        saved = {name: self._file.save(values) for name, values in block.items()}
        self.shapes = {
            name: (values.codes if isinstance(values, Coded) else values).shape[1:]
            for name, values in block.items()
            if name in self.shapes or not self.length
        }
        self._blocks.append((range(self.length, self.length + count), saved))
        self.length += count

    def column(self, name: str) -> Array:
        """Return one field of all the steps."""
        return joined(name, [decoded(self._file.load(saved[name])) for _, saved in self._blocks])

    def blocks(self, start: int, stop: int) -> Iterator[dict[str, Values]]:
        """Yield the steps from `start` to `stop`, in the blocks in which they arrived."""
        for steps, saved in self._blocks:
            if steps.start < stop and start < steps.stop:
                block = {name: self._file.load(place) for name, place in saved.items()}
                yield take_rows(block, slice(max(start - steps.start, 0), stop - steps.start))

    def vectors(self, max_elements: int) -> list[str]:
        """Return the fields that have a number, or a vector of limited length, for each step."""
        return [
            name
            for name, shape in self.shapes.items()
            if len(shape) <= 1 and 0 < math.prod(shape) <= max_elements
        ]


class SourceEpisode:
    """An episode that is being converted, as the `steps` function of `convert` sees it.

    It is like a store's `Episode`, but it has no `index` and no computed fields, and text comes as
    strings. A field is read only when it is asked for, and only while the function runs.

    Attributes:
        id: The episode's id in its source.
        terminated: Whether the episode reached a terminal state.
        truncated: Whether a limit ended the episode. It is never true if `terminated` is.
        ending: "terminated", "truncated" or "unfinished".
    """

    def __init__(self, steps: HeldSteps, end: End) -> None:
        ending = ending_of(end.terminated, end.truncated)
        self.id = end.episode
        self.terminated = ending == TERMINATED
        self.truncated = ending == TRUNCATED
        self.ending = ENDING_NAMES[ending]
        self._steps = steps
        self._end = end
        self._columns: dict[str, Array] = {}
        self._is_closed = False

    @property
    def metadata(self) -> dict[str, Any]:
        """A copy of the values that were recorded for the whole episode."""
        return dict(json.loads(metadata_text(self._end.metadata)))

    @property
    def total_reward(self) -> float | None:
        """The sum of `reward`, or None if there is no field of that name."""
        return float(self["reward"].sum(dtype=np.float64)) if "reward" in self else None

    @property
    def final_observation(self) -> Sample | None:
        """A copy of the observation after the last action, or None if it was not recorded."""
        final = self._end.final or {}
        return {name: decoded(values)[0, ...].copy() for name, values in final.items()} or None

    def __len__(self) -> int:
        return self._steps.length

    def __contains__(self, name: object) -> bool:
        return name in self._steps.shapes

    def __getitem__(self, name: str | tuple[str, Any]) -> Array:
        """Return a field with a row for each step, or with `[name, steps]` only those rows."""
        if isinstance(name, tuple):
            field, steps = name
            return np.asarray(self[field][steps])
        if name not in self:
            members = select_fields([name], self._steps.shapes)
            raise ArgumentTypeError(
                f"{short_repr(name)} is a group of fields",
                remedy=f"Ask for one of them, such as {short_repr(members[0])}",
            )
        if name not in self._columns:
            if self._is_closed:
                raise ArgumentError(
                    f"{short_repr(name)} can no longer be read",
                    remedy="Read an episode's fields while the steps function is running",
                )
            self._columns[name] = self._steps.column(name)
        return self._columns[name]

    def close(self) -> None:
        """Refuse further reads, because other episodes are about to reuse the file."""
        self._is_closed = True
        self._columns = {}

    def __repr__(self) -> str:
        return f"<SourceEpisode {self.id!r}: {counted(len(self), 'step')}, {self.ending}>"
