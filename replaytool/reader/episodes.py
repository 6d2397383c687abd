"""Access to whole episodes: `Episodes` is what `store.episodes` returns, and holds `Episode`s.

Both are light handles on an open store. No steps are read until a field is asked for.
"""

from collections.abc import Iterable, Sequence
from typing import Any, overload

import numpy as np

from replaytool.arguments import position, span
from replaytool.errors import ArgumentTypeError, UnknownNameError, did_you_mean
from replaytool.fields import Array, Sample
from replaytool.layout.manifest import ENDING_NAMES, TERMINATED, TRUNCATED, ending_of
from replaytool.reader.computed import available_fields, check_single_field, usable_lengths
from replaytool.reader.gather import Gather, RowSelection
from replaytool.reader.index import EpisodeIndex, Indexed, index_of
from replaytool.wording import counted, short_repr


class Episode:
    """One episode of a store, which you get from `store.episodes[number_or_id]`.

    `episode["reward"]` returns a field as a read-only array with a row for each step. Row t holds
    the observation, the action taken there, and the reward that the action earned. `len(episode)`
    is the number of steps, and `name in episode` says whether a field can be read.

    `episode[camera]` decodes every frame of a compressed field. To decode only some, name the steps
    in the same brackets, as in `episode[camera, 5]` or `episode[camera, ::10]`.

    Attributes:
        index: The episode's number in the store or subset that it came from.
    """

    def __init__(self, store: Indexed | EpisodeIndex, index: int) -> None:
        self.index = index
        self._selection = index_of(store)
        self._snapshot = self._selection.snapshot
        self._number = int(self._selection.numbers[index])

    @property
    def id(self) -> str:
        """The episode's name, which is unique in its store, and the same in every subset."""
        return self._snapshot.tables.ids[self._number]

    @property
    def total_reward(self) -> float | None:
        """The undiscounted sum of `reward`, or None if the store has no field of that name."""
        has_reward = "reward" in self._snapshot.steps
        return float(self._selection.returns[self.index]) if has_reward else None

    @property
    def terminated(self) -> bool:
        """Whether the episode reached a terminal state, as in Gymnasium."""
        return bool(self._selection.endings[self.index] == TERMINATED)

    @property
    def truncated(self) -> bool:
        """Whether a limit, such as a time limit, ended the episode. Never true if `terminated`."""
        return bool(self._selection.endings[self.index] == TRUNCATED)

    @property
    def ending(self) -> str:
        """How the episode ended: "terminated", "truncated" or "unfinished".

        An episode is unfinished if its recording was cut off, or does not say how it ended.
        """
        return ENDING_NAMES[ending_of(self.terminated, self.truncated)]

    @property
    def metadata(self) -> dict[str, Any]:
        """A copy of the JSON values that were recorded for the whole episode, such as its seed."""
        return self._snapshot.metadata(self._number)

    @property
    def final_observation(self) -> Sample | None:
        """The observation after the last action, or None if it was not recorded.

        It is a dict from the name of each observation field to a read-only array.
        """
        if not self._selection.has_final[self.index]:
            return None
        return {
            name: column.read(self._number, self._number + 1)[0, ...]
            for name, column in self._snapshot.finals.items()
        }

    def __len__(self) -> int:
        return int(self._selection.lengths[self.index])

    def __contains__(self, name: object) -> bool:
        return name in available_fields(self._selection)

    def __getitem__(self, name: str | tuple[str, int | slice | Iterable[int]]) -> Array:
        """Return one field of all the episode's steps, or of some of them.

        Args:
            name: The full name of a stored field, such as "observation/image", or of one of the
                computed fields that `Store` lists. "return_to_go" is not discounted here. It may
                be followed by a step's number, a slice or a list of numbers. Then
                `episode[name, steps]` equals `episode[name][steps]`, but reads only those steps.

        Returns:
            A read-only array with a row for each step, or one step's value for a single number.
            A next observation has one row fewer if the episode has no final observation and did
            not terminate.

        Raises:
            ReplayError: If there is no such field (it is also a `KeyError`), if there is no such
                step (it is also an `IndexError`), or if the field's name is not a string (it is
                also a `TypeError`).
        """
        index = self._selection
        if isinstance(name, str) and name in self._snapshot.steps:
            return index.rows(self.index, name, 0, len(self))
        field, steps = name if isinstance(name, tuple) and len(name) == 2 else (name, slice(None))
        if not isinstance(field, str):
            raise ArgumentTypeError(
                f"An episode is indexed by a field's name, not by {short_repr(name)}",
                remedy='Name the field first, as in episode["action"][3] or episode["action", 3]',
            )
        check_single_field(index, field)
        numbers = _step_numbers(steps, int(usable_lengths(index, [field])[self.index]))
        # With no steps, the first is read to find the shape and dtype.
        rows = index.starts[self.index] + (
            numbers.ravel() if numbers.size else np.zeros(1, np.int64)
        )
        selection = RowSelection(rows, np.array([self.index], np.int64))
        values = Gather(index, [field])(selection)[field][: numbers.size]
        values.flags.writeable = False
        return values.reshape(numbers.shape + values.shape[1:])

    def __reduce__(self) -> tuple[Any, ...]:
        return Episode, (self._selection, self.index)

    def __repr__(self) -> str:
        ending = f", {self.ending}" if self.terminated or self.truncated else ""
        return f"<Episode {self.id!r}: {counted(len(self), 'step')}{ending}>"


def _step_numbers(steps: Any, length: int) -> Array:
    """Return the steps that a number, a slice or a list selects. A number gives no axis."""
    if isinstance(steps, slice):
        chosen = span("step", steps, length)
        return np.arange(chosen.start, chosen.stop, chosen.step, dtype=np.int64)
    if hasattr(steps, "tolist"):
        steps = steps.tolist()  # an array or a tensor
    if isinstance(steps, Iterable) and not isinstance(steps, str):
        return np.array([position("step", step, length) for step in steps], np.int64)
    return np.array(position("step", steps, length), np.int64)


class Episodes(Sequence[Episode]):
    """The episodes of a store or subset, as a read-only list that can also be indexed by id."""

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
        """Return one episode, or a list of episodes.

        Args:
            key: An episode's number (negative ones count from the end), its id, or a slice.

        Returns:
            An `Episode`, or a list of them for a slice.

        Raises:
            ReplayError: If there is no such episode. It is also an `IndexError` for a number, and
                a `KeyError` for an id.
        """
        if isinstance(key, slice):
            return [Episode(self._index, index) for index in span("episode", key, len(self))]
        return Episode(self._index, self._position(key))

    def __contains__(self, key: object) -> bool:
        """Return whether this id, or the id of this `Episode`, is among the episodes."""
        episode_id = key.id if isinstance(key, Episode) else key
        return episode_id in self._index.positions

    def _position(self, key: Any) -> int:
        """Return the position of an episode that is given by number, by id, or as an `Episode`."""
        if isinstance(key, Episode):
            key = key.id
        if not isinstance(key, str):
            return position("episode", key, len(self))
        positions = self._index.positions
        if key not in positions:
            advice = did_you_mean(key, positions) or self._index.describe_ids()
            raise UnknownNameError(f"There is no episode with the id {short_repr(key)}. {advice}")
        return positions[key]

    def __repr__(self) -> str:
        return f"<Episodes: {len(self):,}>"
