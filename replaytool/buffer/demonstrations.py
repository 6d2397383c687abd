"""Filling a replay buffer with the episodes of a store."""

import itertools
import math
from typing import Any

import numpy as np

from replaytool.arguments import Names, as_names
from replaytool.buffer.ring import SEGMENTS, Ring
from replaytool.buffer.step_layout import Steps
from replaytool.errors import ArgumentError, ArgumentTypeError
from replaytool.fields import BLOCK_BYTES, Sample, is_under, select_fields
from replaytool.reader.store import Store
from replaytool.wording import list_some, short_repr

# The environment of the added steps. `add` refuses this id, so they never join a running episode.
DEMONSTRATIONS_ENV = -1
_COMPUTED = ("next_observation", "terminated", "truncated", "episode_index")


def add_episodes(ring: Ring, store: Store, extras: Names | None) -> int:
    """Add a store's transitions in order, a block at a time, and return how many there were."""
    if not isinstance(store, Store):
        raise ArgumentTypeError(
            f"add_episodes needs a store, not {short_repr(store)}", remedy="Open it with open_store"
        )
    names = _choose_fields(ring, store, extras)
    transitions = store.transitions(fields=[*names, *_COMPUTED])
    step_bytes = sum(
        np.dtype(store.fields[name].dtype).itemsize * math.prod(store.fields[name].shape)
        for name in names
    )
    block_rows = max(1, min(BLOCK_BYTES // step_bytes, ring.capacity // SEGMENTS))
    episode = None
    for start in range(0, len(transitions), block_rows):
        stop = min(start + block_rows, len(transitions))
        block = transitions.take(np.arange(start, stop, dtype=np.int64))
        episodes = block["episode_index"]
        cuts = [0, *(np.flatnonzero(np.diff(episodes)) + 1).tolist(), len(episodes)]
        for first, last in itertools.pairwise(cuts):
            with ring.mutex:
                if episodes[first] != episode:
                    ring.end_episode(DEMONSTRATIONS_ENV)
                    episode = episodes[first]
                ring.add(_as_steps({name: rows[first:last] for name, rows in block.items()}, ring))
    return len(transitions)


def _choose_fields(ring: Ring, store: Store, extras: Names | None) -> list[str]:
    """Return the fields to copy: those that the buffer has, or the usual ones if it has none."""
    names = [f"info/{name}" for name in as_names("extras", extras or ())]
    if ring.layout is None:
        groups = ["observation", "action", "reward"]
    else:
        groups = list(ring.layout.schema)
    missing = [group for group in groups if not any(is_under(name, group) for name in store.fields)]
    if missing:
        raise ArgumentError(
            f"{store.path}: the store lacks {list_some([short_repr(name) for name in missing])}, "
            "which the buffer needs",
            remedy="Add it with add_field, or convert the store again with --map",
        )
    names = select_fields([*groups, *names], store.fields)
    if texts := [name for name in names if store.fields[name].categories]:
        raise ArgumentError(
            f"{store.path}: {short_repr(texts[0])} is text, but a replay buffer holds only numbers",
            remedy="Convert the store again with --fields, to leave it out",
        )
    return names


def _as_steps(block: Sample, ring: Ring) -> Steps:
    def group(name: str) -> Any:
        if name in block:
            return block[name]
        members = (key for key in block if is_under(key, name))
        return {key.removeprefix(f"{name}/"): block[key] for key in members}

    reward = group("reward")
    if ring.layout is None and not isinstance(reward, dict):
        reward = reward.astype(np.float64)  # as for the Python floats that an environment gives
    terminated = block["terminated"]
    return Steps(
        group("observation"),
        group("action"),
        reward,
        group("next_observation"),
        group("info"),
        terminated,
        block["truncated"],
        np.full(len(terminated), DEMONSTRATIONS_ENV, np.int64),
        is_batch=True,
    )
