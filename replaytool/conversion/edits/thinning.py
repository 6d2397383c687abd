"""Lowering the frame rate, for `--every`: keeping steps 0, N, 2N and so on, and summing rewards."""

import numpy as np

from replaytool.conversion.edits.stream import (
    Block,
    Edited,
    Stream,
    decoded,
    edit_episodes,
    joined,
    take_rows,
)
from replaytool.errors import ArgumentError
from replaytool.fields import Array, is_under
from replaytool.sources.base import End, Steps, Task
from replaytool.sources.errors import MalformedError
from replaytool.wording import short_repr


def thinned(stream: Stream, task: Task, every: int) -> Stream:
    """Return the events with one step in `every`."""
    if every == 1:
        return stream
    return edit_episodes(stream, task, lambda where: _Thinner(where, every))


class _Thinner:
    """Thins one episode. Its newest kept step waits here, until all of its rewards have arrived."""

    def __init__(self, where: str, every: int) -> None:
        self._where = where
        self._every = every
        self._length = 0
        self._waiting: Block = {}
        self._rewards: dict[str, list[Array]] = {}

    def add(self, event: Steps, count: int) -> Stream:
        block = event.fields
        rewards = {name: decoded(block[name]) for name in block if is_under(name, "reward")}
        if self._length and rewards.keys() != self._rewards.keys():
            raise MalformedError("only some of the episode's steps have a reward")
        kept = range(-self._length % self._every, count, self._every)
        self._length += count
        for name, parts in self._rewards.items():
            parts.append(rewards[name][: kept.start].copy())
        if not kept:
            return
        yield from self._release(event.episode)
        last = kept[-1]
        if len(kept) > 1:
            sums = {
                name: self._sums(name, values[kept.start : last], self._every)
                for name, values in rewards.items()
            }
            yield Steps(event.episode, take_rows(block, slice(kept.start, last, kept.step)) | sums)
        self._waiting = take_rows(block, slice(last, last + 1), copy=True)
        self._rewards = {name: [values[last:].copy()] for name, values in rewards.items()}

    def end(self, event: End) -> Stream:
        yield from self._release(event.episode)
        removed = self._length - len(range(0, self._length, self._every))
        yield Edited(event.episode, {"thinned-steps": removed})
        yield event

    def _release(self, episode: str) -> Stream:
        """Yield the step that is waiting, if there is one."""
        rewards = {name: joined(name, parts) for name, parts in self._rewards.items()}
        sums = {name: self._sums(name, values, len(values)) for name, values in rewards.items()}
        if self._waiting:
            yield Steps(episode, {**self._waiting, **sums})

    def _sums(self, name: str, rewards: Array, size: int) -> Array:
        """Return the sum of each `size` consecutive rewards, in the dtype of the rewards."""
        if rewards.dtype.kind not in "biuf":
            raise ArgumentError(
                f"{self._where}: {short_repr(name)} does not hold real numbers, so --every cannot "
                "sum it",
                remedy="Give the field another name with --map",
            )
        groups = rewards.reshape(len(rewards) // size, size, *rewards.shape[1:])
        with np.errstate(all="ignore"):
            # `cumsum` adds in order. How `sum` rounds depends on the array's layout.
            totals = groups.cumsum(axis=1, dtype=np.float64)[:, -1]
            if rewards.dtype.kind == "f":
                sums: Array = totals.astype(rewards.dtype)
                overflows = np.isinf(sums) & np.isfinite(totals)
            else:
                sums = groups.sum(axis=1, dtype=rewards.dtype.name)
                overflows = ~np.isclose(sums, totals)
        if overflows.any():
            raise ArgumentError(
                f"{self._where}: --every sums {short_repr(name)} to {totals[overflows][0]:g}, "
                f"which {rewards.dtype} cannot represent",
                remedy=f"Give it a wider type, as with --dtype {name}=float64",
            )
        return sums
