"""Whole episodes, one at a time."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, overload

import numpy as np

from replaytool.errors import ArgumentTypeError, UnknownNameError, nearest, position, span
from replaytool.fields import Array, Sample
from replaytool.layout.manifest import ENDING_NAMES, TERMINATED, TRUNCATED
from replaytool.reader.gather import Gather, Picks, available_fields, usable_lengths

if TYPE_CHECKING:
    from replaytool.reader.store import Store


class Episode:
    """One episode of a store. `episode[field]` gives all its rows, read-only."""

    def __init__(self, store: "Store", index: int) -> None:
        self.index = index
        self._store = store
        self._snapshot = store._index.snapshot
        self._number = int(store._index.numbers[index])

    @property
    def id(self) -> str:
        return self._snapshot.ids[self._number]

    @property
    def total_reward(self) -> float | None:
        """The sum of `reward`, or None in a store without that field."""
        has_reward = "reward" in self._snapshot.steps
        return float(self._snapshot.returns[self._number]) if has_reward else None

    @property
    def terminated(self) -> bool:
        return bool(self._snapshot.endings[self._number] == TERMINATED)

    @property
    def truncated(self) -> bool:
        return bool(self._snapshot.endings[self._number] == TRUNCATED)

    @property
    def _ending(self) -> str:
        return ENDING_NAMES.get(int(self._snapshot.endings[self._number]), "unfinished")

    @property
    def metadata(self) -> dict[str, Any]:
        return self._snapshot.metadata(self._number)

    @property
    def final_observation(self) -> Sample | None:
        """The observation after the last action, if the source recorded it."""
        number = self._number
        if not self._snapshot.has_final[number]:
            return None
        finals = self._snapshot.finals
        return {name: column.read(number, number + 1)[0, ...] for name, column in finals.items()}

    def __len__(self) -> int:
        return int(self._snapshot.lengths[self._number])

    def __contains__(self, name: object) -> bool:
        return name in available_fields(self._store._index)

    def __getitem__(self, name: str) -> Array:
        index = self._store._index
        if not isinstance(name, str):
            raise ArgumentTypeError(
                f'An episode is indexed by field, not by {name!r}. Try episode["action"][{name!r}].'
            )
        if name in self._snapshot.steps:
            return self._rows(name, 0, len(self))
        if name not in self:
            raise UnknownNameError(
                f"There is no field {name!r}. {nearest(name, available_fields(index))}"
            )
        length = usable_lengths(index, [name])[self.index]
        rows = index.starts[self.index] + np.arange(len(self))
        values = Gather(index, [name])(Picks(rows, np.array([self.index])))[name][:length]
        values.flags.writeable = False
        return values

    def _rows(self, name: str, start: int, stop: int) -> Array:
        first = int(self._store._index.starts[self.index])
        return self._snapshot.steps[name].read(first + start, first + stop)

    def __reduce__(self) -> tuple[Any, ...]:
        return Episode, (self._store, self.index)

    def __repr__(self) -> str:
        ending = f", {self._ending}" if self.terminated or self.truncated else ""
        return f"<Episode {self.id!r}: {len(self):,} steps{ending}>"


class Episodes(Sequence[Episode]):
    """A store's episodes, by number or by id."""

    def __init__(self, store: "Store") -> None:
        self._store = store

    def __len__(self) -> int:
        return len(self._store._index)

    @overload
    def __getitem__(self, key: int | str) -> Episode: ...
    @overload
    def __getitem__(self, key: slice) -> list[Episode]: ...
    def __getitem__(self, key: int | str | slice) -> Episode | list[Episode]:
        if isinstance(key, slice):
            return [Episode(self._store, index) for index in span("episode", key, len(self))]
        return Episode(self._store, self._position(key))

    def __contains__(self, key: object) -> bool:
        return (key.id if isinstance(key, Episode) else key) in self._store._index.positions

    def _position(self, key: Any) -> int:
        if isinstance(key, Episode):
            key = key.id
        if not isinstance(key, str):
            return position("episode", key, len(self))
        positions = self._store._index.positions
        if key not in positions:
            raise UnknownNameError(f"There is no episode {key!r}. {nearest(key, positions)}")
        return positions[key]

    def __repr__(self) -> str:
        return f"<Episodes: {len(self):,}>"
