"""Steps with what followed them, as Q-learning wants them."""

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
from replaytool.reader.computed import available_fields
from replaytool.reader.gather import Gather, RowSelection
from replaytool.reader.goals import Goal, Goals, Observer
from replaytool.reader.index import EpisodeIndex, Indexed, index_of
from replaytool.reader.passes import Schedule
from replaytool.reader.returns import discounted, discounts, sum_dtype
from replaytool.reader.samples import Samples, is_zero_fill
from replaytool.reader.windows import Starts, keep_inside, spread

_OUTCOMES = ("terminated", "truncated", "discount")
_USUAL = ("observation", "action", "reward", "next_observation", *_OUTCOMES)


class Transitions(Samples):
    """A map-style data set of `{field: array}` with no time axis. See `Store.transitions`."""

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
        self._n_step, self._gamma = integer("n_step", n_step, 1), fraction("gamma", gamma)
        self._stack = integer("stack", stack, 1)
        self._fill, self._terminal = plain_text(fill), plain_text(terminal)
        self._is_zero = is_zero_fill(fill)
        self._terminals = None if terminal is None else _flag_column(index, terminal)
        self._names = names = _chosen(index, self._fields)
        self._starts = Starts(index, lengths := index.lengths_with_next_observation)
        if not len(self):
            raise ArgumentError(
                "No step has a known next observation, as each episode is one unfinished step. "
                "Use store.sequences(1)."
            )
        self._lasts = index.starts + lengths - 1
        self._reach = min(self._n_step, int(lengths.max()))
        self._width = self._reach + self._stack
        self._summed = [name for name in names if is_under(name, "reward") and self._n_step > 1]
        self._seen = Gather(index, list(filter(is_observation, names)))
        self._following = Gather(index, [n for n in names if is_under(n, "next_observation")])
        special = {*self._summed, *self._seen.names, *self._following.names, *_OUTCOMES}
        self._others = Gather(index, [name for name in names if name not in special], self._gamma)
        rewards = index.snapshot.steps.get("reward")
        self._discounts = discounts(self._gamma, self._reach, rewards.dtype if rewards else None)

    def __getitem__(self, index: int) -> Sample:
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
    ) -> Batches:
        """As `Sequences.batches`. Each of `goals` adds `<name>` and `steps_to/<name>`."""
        schedule = Schedule(batch_size, shuffle, seed, epochs, rank, world_size)
        drawn = None if goals is None else Goals(self, goals)
        return Batches(self, schedule, bool(drop_last), weights, drawn)

    def __reduce__(self) -> tuple[Any, ...]:
        options = self._fields, self._n_step, self._gamma, self._stack, self._fill, self._terminal
        return Transitions, (self._index, *options)

    def __repr__(self) -> str:
        return f"<Transitions: {len(self):,} of {', '.join(self._names)}>"

    def _parts(self, episodes: Array, starts: Array) -> Parts:
        index, lasts = self._index, self._lasts.take(episodes)
        ahead = np.minimum(np.add.outer(np.arange(self._reach, dtype=np.int64), starts), lasts)
        reached, is_terminal = ahead[-1], np.zeros(len(starts), bool)
        if self._terminals is not None:
            marks = self._terminals.take(ahead).reshape(ahead.shape)
            if marks.dtype.kind == "f" and (marks % 1).any():  # which its range cannot show
                raise _not_a_flag(self._terminal)
            flags = marks != 0
            reached, is_terminal = np.where(flags, ahead, reached).min(0), flags.any(0)
        counts = reached - starts + 1
        endings = index.endings.take(episodes) * (reached == index.lasts.take(episodes))
        terminated = is_terminal | (endings == TERMINATED)
        parts: Parts = {
            "terminated": terminated,
            "truncated": (endings == TRUNCATED) & ~terminated,
            "discount": self._discounts.take(counts) * ~terminated,
            **self._others.parts(RowSelection(starts, episodes)),
            **self._stacked(self._seen, episodes, starts),
            **self._stacked(self._following, episodes, reached, shift=1),
        }
        for name in self._summed:
            rewards = index.snapshot.steps[name].take(ahead)
            parts[name] = discounted(rewards, counts, self._gamma).astype(sum_dtype(rewards.dtype))
        return {name: parts[name] for name in self._names}

    def _stacked(self, gather: Gather, episodes: Array, rows: Array, shift: int = 0) -> Parts:
        """These rows, each with those before it. A successor shows the row `shift` later."""
        if self._stack == 1 or not gather.names:
            return gather.parts(RowSelection(rows, episodes))
        stacks = spread(rows, offsets := np.arange(1 - self._stack, 1, dtype=np.int64))
        mask = keep_inside(stacks, rows, offsets, self._index.starts.take(episodes) - shift, rows)
        return gather.parts(
            RowSelection(stacks, episodes[:, None], ~mask if self._is_zero else None)
        )

    def _observer(self) -> Observer:
        seen = self._seen.names or select_fields("observation", self._index.snapshot.steps)
        return partial(self._stacked, Gather(self._index, seen))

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


def _chosen(index: EpisodeIndex, fields: list[str] | None) -> list[str]:
    available = [name for name in available_fields(index) if not is_under(name, "discount")]
    available.append("discount")
    held = [group for group in _USUAL if any(is_under(name, group) for name in available)]
    return select_fields(held if fields is None else fields, available)


def _flag_column(index: EpisodeIndex, name: str) -> Column:
    fields = index.snapshot.fields
    if not isinstance(name, str):
        raise ArgumentTypeError(f'terminal names a field, like "info/terminal", not {name!r}.')
    if name not in fields:
        raise UnknownNameError(f"There is no stored field {name!r}. {did_you_mean(name, fields)}")
    field, stored = fields[name], index.snapshot.manifest.fields[name]
    if field.categories or field.shape not in ((), (1,)) or {stored.min, stored.max} - {0, 1}:
        raise _not_a_flag(name)
    return index.snapshot.steps[name]


def _not_a_flag(name: str | None) -> ArgumentError:
    return ArgumentError(f"{name!r} is not a 0 or a 1 for each step. Name a flag as terminal.")
