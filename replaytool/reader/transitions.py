"""`Transitions`, the dataset for Q-learning and similar methods that `Store.transitions` returns.

A transition is an observation, an action, a reward and the next observation, with the flags and
the discount that a bootstrapped target needs. This module works out n-step rewards and stacks of
frames. Neither ever crosses an episode boundary.
"""

from collections.abc import Iterator, Mapping
from functools import partial
from typing import Any

import numpy as np
import numpy.typing as npt

from replaytool.arguments import Names, as_names, fraction, integer, plain_text, position
from replaytool.errors import ArgumentError, ArgumentTypeError, UnknownNameError, did_you_mean
from replaytool.fields import Array, Sample, is_observation, is_under, select_fields
from replaytool.layout.manifest import TERMINATED, TRUNCATED
from replaytool.reader.batch_plan import Parts
from replaytool.reader.batches import Batches
from replaytool.reader.columns import Column
from replaytool.reader.computed import available_fields, check_has_observation, select_available
from replaytool.reader.gather import Gather, RowSelection
from replaytool.reader.goals import Goal, Goals, ObservationReader
from replaytool.reader.index import EpisodeIndex, Indexed, index_of
from replaytool.reader.passes import Schedule
from replaytool.reader.returns import discounted, discounts, sum_dtype
from replaytool.reader.samples import Samples, is_zero_fill
from replaytool.reader.windows import Starts, add_offsets, clamp_rows
from replaytool.wording import short_repr

# These describe the last step that a transition covers, and not the first.
_OUTCOMES = ("terminated", "truncated", "discount")
_DEFAULT_FIELDS = ("observation", "action", "reward", "next_observation", *_OUTCOMES)


class Transitions(Samples):
    """A map-style dataset of transitions, for methods such as Q-learning.

    Get one from `Store.transitions`, which describes the options and the keys. `transitions[i]` is
    a dict from field names to arrays that have no time axis. To train, loop over `batches(...)`,
    or pass the dataset to a PyTorch DataLoader. It pickles as a path and its options, so it is
    cheap to send to worker processes.
    """

    _noun = "transition"

    def __init__(
        self,
        store: Indexed | EpisodeIndex,
        fields: Names | None,
        n_step: int,
        gamma: float,
        stack: int,
        fill: str,
        terminal: str | None,
    ) -> None:
        self._index = index = index_of(store)
        self._fields = None if fields is None else as_names("fields", fields)
        self._n_step = integer("n_step", n_step, 1)
        self._gamma = fraction("gamma", gamma)
        self._stack = integer("stack", stack, 1)
        self._fill = plain_text(fill)
        self._terminal = plain_text(terminal)
        self._zero_fill = is_zero_fill(fill)
        self._terminal_column = None if terminal is None else _terminal_column(index, terminal)
        self._names = names = _transition_fields(index, self._fields)

        lengths = index.lengths_with_next_observation
        self._starts = Starts(index, lengths)
        if not len(self):
            raise ArgumentError(
                "No step has a known next observation, because every episode has only one step, "
                "did not terminate, and has no final observation",
                remedy="To read the steps without next observations, use store.sequences(1)",
            )
        self._last_usable_rows = index.starts + lengths - 1
        self._max_steps = min(self._n_step, int(lengths.max()))
        self._rows_per_sample = self._max_steps + self._stack
        self._reach = self._stack - 1, self._max_steps

        self._summed_rewards = []
        if self._n_step > 1:
            self._summed_rewards = [name for name in names if is_under(name, "reward")]
        observations = [name for name in names if is_observation(name)]
        next_observations = [name for name in names if is_under(name, "next_observation")]
        special = {*self._summed_rewards, *observations, *next_observations, *_OUTCOMES}
        self._observations = Gather(index, observations)
        self._next_observations = Gather(index, next_observations)
        self._others = Gather(index, [name for name in names if name not in special], self._gamma)
        rewards = index.snapshot.steps.get("reward")
        reward_dtype = None if rewards is None else rewards.dtype
        self._discounts = discounts(self._gamma, self._max_steps, reward_dtype)

    def __getitem__(self, index: int) -> Sample:
        """Return one transition.

        Args:
            index: The transition's number. A negative one counts from the end.

        Returns:
            A dict from field names to writable arrays.

        Raises:
            ReplayError: If there is no such transition. It is also an `IndexError`.
        """
        return self.__getitems__([position(self._noun, index, len(self))])[0]

    def __iter__(self) -> Iterator[Sample]:
        return map(self.__getitem__, range(len(self)))

    def batches(
        self,
        batch_size: int,
        shuffle: bool = True,
        seed: int = 0,
        epochs: int | None = 1,
        drop_last: bool = False,
        rank: int = 0,
        world_size: int = 1,
        weights: npt.ArrayLike | None = None,
        goals: Mapping[str, Goal] | None = None,
        shuffle_bytes: float | None = None,
    ) -> Batches:
        """Return an iterable of batches, which has every transition once in each epoch.

        The order depends only on the seed, the epoch and the options. It is the same on every
        machine, and in later releases.

        Args:
            batch_size: The number of transitions in a batch, on each rank.
            shuffle: Whether to shuffle each epoch. Otherwise the transitions come in order.
            seed: The seed of the shuffle and of the goals. Use the same seed on every rank.
            epochs: How many epochs one loop over the result covers. None means that it never ends.
            drop_last: Whether to drop an epoch's last batch if it is smaller than `batch_size`.
            rank: This process's number in distributed training, from 0 to `world_size - 1`.
            world_size: The number of processes. They get different transitions and equally many
                batches, which can leave out up to `world_size - 1` transitions of an epoch.
            weights: A non-negative number for each step of the store, in the order of
                `Store.array`, or one for each episode, which applies to all its steps. Transitions
                are then drawn with replacement, in proportion to the weight of their first step.
                An epoch has as many transitions as it has without weights.
            goals: A dict from names to `Goal` objects, for goal-conditioned learning. The name
                "goal" adds the key "goal" for "observation", or "goal/image" for
                "observation/image", stacked as observations are. It also adds "steps_to/goal",
                which is the number of steps to the goal, or -1 for a random goal.
            shuffle_bytes: Shuffle the store's files, and then the samples within about this many
                bytes of them at a time, so that a store can be far larger than its cache. Ranks
                then read mostly different files. None shuffles all the samples together.

        Returns:
            A `Batches`, which yields dicts from field names to writable arrays of shape
            `(batch_size, ...)`.

        Raises:
            ReplayError: If an argument is invalid, if a rank would get no batch, if two of
                `weights`, `shuffle_bytes` and `shuffle=False` are combined, or if a goal's name is
                already a key of the batch.
        """
        schedule = Schedule(batch_size, shuffle, seed, epochs, rank, world_size)
        goal_sampler = None if goals is None else Goals(self, goals)
        batches = Batches(self, schedule, bool(drop_last), weights, goal_sampler, shuffle_bytes)
        return batches._warn_if_thrashing()

    def __reduce__(self) -> tuple[Any, ...]:
        return Transitions, (
            self._index,
            self._fields,
            self._n_step,
            self._gamma,
            self._stack,
            self._fill,
            self._terminal,
        )

    def __repr__(self) -> str:
        return f"<Transitions: {len(self):,} of {', '.join(self._names)}>"

    def _parts(self, episodes: Array, starts: Array) -> Parts:
        index = self._index
        limits = self._last_usable_rows.take(episodes)
        # `ahead[k]` is the row k steps after each start, but never past its episode's limit.
        ahead = np.minimum(np.add.outer(np.arange(self._max_steps, dtype=np.int64), starts), limits)
        last_rows = ahead[-1]
        is_terminal = np.zeros(len(starts), bool)
        if self._terminal_column is not None:
            marks = self._terminal_column.take(ahead).reshape(ahead.shape)
            # The field's range was checked at the start, but that cannot rule out fractions.
            if marks.dtype.kind == "f" and (marks % 1).any():
                raise _not_a_flag(self._terminal)
            flags = marks != 0
            last_rows = np.where(flags, ahead, last_rows).min(0)
            is_terminal = flags.any(0)
        counts = last_rows - starts + 1
        # The ending is 0, for none, unless the transition reaches its episode's last step.
        endings = index.endings.take(episodes) * (last_rows == index.lasts.take(episodes))
        terminated = is_terminal | (endings == TERMINATED)
        parts: Parts = {
            "terminated": terminated,
            "truncated": (endings == TRUNCATED) & ~terminated,
            "discount": self._discounts.take(counts) * ~terminated,
            **self._others.parts(RowSelection(starts, episodes)),
            **self._stacked(self._observations, episodes, starts),
            **self._stacked(self._next_observations, episodes, last_rows, shift=1),
        }
        for name in self._summed_rewards:
            rewards = index.snapshot.steps[name].take(ahead)
            parts[name] = discounted(rewards, counts, self._gamma).astype(sum_dtype(rewards.dtype))
        return {name: parts[name] for name in self._names}

    def _stacked(self, gather: Gather, episodes: Array, rows: Array, shift: int = 0) -> Parts:
        """Return the observations at these rows, each stacked with the frames before it.

        `shift` is 1 for next observations. They show the following row, so their stacks may begin
        one row before the episode does.
        """
        if self._stack == 1 or not gather.names:
            return gather.parts(RowSelection(rows, episodes))
        offsets = np.arange(1 - self._stack, 1, dtype=np.int64)
        stacks = add_offsets(rows, offsets)
        mask = clamp_rows(stacks, rows, offsets, self._index.starts.take(episodes) - shift, rows)
        zeroed = ~mask if self._zero_fill else None
        return gather.parts(RowSelection(stacks, episodes[:, None], zeroed))

    def _observation_reader(self) -> ObservationReader:
        """Return a function that reads goals, in the form of these transitions' observations."""
        names = self._observations.names
        if not names:
            check_has_observation(self._index, "a goal")
            names = select_fields("observation", self._index.snapshot.steps)
        return partial(self._stacked, Gather(self._index, names))

    def _options(self) -> dict[str, Any]:
        return {
            "store": self._index.fingerprint(),
            "sampler": "transitions",
            "fields": self._fields,
            "n_step": self._n_step,
            "gamma": self._gamma,
            "stack": self._stack,
            "fill": self._fill,
            "terminal": self._terminal,
        }


def _transition_fields(index: EpisodeIndex, fields: list[str] | None) -> list[str]:
    """Return the keys of a transition for a `fields` argument."""
    # A transition's discount is always computed, even if a field of that name is stored.
    available = [name for name in available_fields(index) if not is_under(name, "discount")]
    available.append("discount")
    if fields is None:
        fields = [
            group for group in _DEFAULT_FIELDS if any(is_under(name, group) for name in available)
        ]
    return select_available(index, fields, available)


def _terminal_column(index: EpisodeIndex, name: str) -> Column:
    """Check that the `terminal` argument names a stored flag, and return that field's column."""
    fields = index.snapshot.fields
    if not isinstance(name, str):
        raise ArgumentTypeError(
            f"terminal must be the name of a stored field, not {short_repr(name)}",
            remedy='Pass something like terminal="info/terminal", or leave it out',
        )
    if name not in fields:
        advice = did_you_mean(name, fields) or "Name a field of flags from store.fields."
        raise UnknownNameError(f"terminal={short_repr(name)} is not a stored field. {advice}")
    field = fields[name]
    stored = index.snapshot.manifest.fields[name]
    has_flag_range = {stored.min, stored.max} <= {0, 1}
    if field.categories or field.shape not in ((), (1,)) or not has_flag_range:
        raise _not_a_flag(name)
    return index.snapshot.steps[name]


def _not_a_flag(name: str | None) -> ArgumentError:
    return ArgumentError(
        f"terminal={name!r} names a field that does not hold a single 0 or 1 for each step",
        remedy="Name a field of flags, or leave terminal out to use only the episodes' own endings",
    )
