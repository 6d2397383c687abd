"""Whole episodes, one at a time."""

from collections.abc import Sequence
from typing import Any, overload

import numpy as np

from replaytool.arguments import position, span
from replaytool.errors import ArgumentTypeError, UnknownNameError, did_you_mean
from replaytool.fields import Array, Sample
from replaytool.layout.manifest import ENDING_NAMES, TERMINATED, TRUNCATED, ending_of
from replaytool.reader.computed import available_fields, usable_lengths
from replaytool.reader.gather import Gather, RowSelection
from replaytool.reader.index import EpisodeIndex, Indexed, index_of


class Episode:
    """One episode of a store. `episode[field]` gives all its rows, read-only."""

    def __init__(self, store: Indexed | EpisodeIndex, index: int) -> None:
        self.index = index
        self._selection = index_of(store)
        self._snapshot = self._selection.snapshot
        self._number = int(self._selection.numbers[index])

    @property
    def id(self) -> str:
        return self._snapshot.tables.ids[self._number]

    @property
    def total_reward(self) -> float | None:
        """The sum of `reward`, or None in a store without that field."""
        has_reward = "reward" in self._snapshot.steps
        return float(self._selection.returns[self.index]) if has_reward else None

    @property
    def terminated(self) -> bool:
        return bool(self._selection.endings[self.index] == TERMINATED)

    @property
    def truncated(self) -> bool:
        return bool(self._selection.endings[self.index] == TRUNCATED)

    @property
    def ending(self) -> str:
        """One of "terminated", "truncated" and "unfinished"."""
        return ENDING_NAMES[ending_of(self.terminated, self.truncated)]

    @property
    def metadata(self) -> dict[str, Any]:
        return self._snapshot.metadata(self._number)

    @property
    def final_observation(self) -> Sample | None:
        """The observation after the last action, if the source recorded it."""
        if not self._selection.has_final[self.index]:
            return None
        number, finals = self._number, self._snapshot.finals
        return {name: column.read(number, number + 1)[0, ...] for name, column in finals.items()}

    def __len__(self) -> int:
        return int(self._selection.lengths[self.index])

    def __contains__(self, name: object) -> bool:
        return name in available_fields(self._selection)

    def __getitem__(self, name: str) -> Array:
        index = self._selection
        if not isinstance(name, str):
            raise ArgumentTypeError(
                f'An episode is indexed by field, not by {name!r}. Try episode["action"][{name!r}].'
            )
        if name in self._snapshot.steps:
            return index.rows(self.index, name, 0, len(self))
        if name not in self:
            raise UnknownNameError(
                f"There is no field {name!r}. {did_you_mean(name, available_fields(index))}"
            )
        length = usable_lengths(index, [name])[self.index]
        rows = index.starts[self.index] + np.arange(len(self), dtype=np.int64)
        values = Gather(index, [name])(RowSelection(rows, np.array([self.index], np.int64)))[name][
            :length
        ]
        values.flags.writeable = False
        return values

    def __reduce__(self) -> tuple[Any, ...]:
        return Episode, (self._selection, self.index)

    def __repr__(self) -> str:
        ending = f", {self.ending}" if self.terminated or self.truncated else ""
        return f"<Episode {self.id!r}: {len(self):,} steps{ending}>"


class Episodes(Sequence[Episode]):
    """A store's episodes, by number or by id."""

    def __init__(self, store: Indexed | EpisodeIndex) -> None:
        self._index = index_of(store)

    def __reduce__(self) -> tuple[Any, ...]:
        return Episodes, (self._index,)

    def __setstate__(self, state: dict[str, Any]) -> None:
        self._index = index_of(state["_store"])  # as release 0.1.0 pickled it

    def __len__(self) -> int:
        return len(self._index)

    @overload
    def __getitem__(self, key: int | str) -> Episode: ...
    @overload
    def __getitem__(self, key: slice) -> list[Episode]: ...
    def __getitem__(self, key: int | str | slice) -> Episode | list[Episode]:
        if isinstance(key, slice):
            return [Episode(self._index, index) for index in span("episode", key, len(self))]
        return Episode(self._index, self._position(key))

    def __contains__(self, key: object) -> bool:
        return (key.id if isinstance(key, Episode) else key) in self._index.positions

    def _position(self, key: Any) -> int:
        if isinstance(key, Episode):
            key = key.id
        if not isinstance(key, str):
            return position("episode", key, len(self))
        positions = self._index.positions
        if key not in positions:
            raise UnknownNameError(f"There is no episode {key!r}. {did_you_mean(key, positions)}")
        return positions[key]

    def __repr__(self) -> str:
        return f"<Episodes: {len(self):,}>"
