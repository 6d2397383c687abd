"""Stable-Baselines: the expert files of version 2, and the replay buffers of version 3."""

import itertools
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from replaytool.errors import BadReplayError
from replaytool.fields import flatten, is_under
from replaytool.sources.base import End, Event, Format, Found, Note, Options, Task
from replaytool.sources.containers import NPZ, PICKLE
from replaytool.sources.containers.pickled import unpickled
from replaytool.sources.decoders import pickles, transitions
from replaytool.sources.decoders.npy import open_npz
from replaytool.sources.decoders.rows import Arrays, Rows, blocks, lengths_text
from replaytool.sources.decoders.transitions import Boundaries, Transitions
from replaytool.sources.decoders.views import whole
from replaytool.sources.errors import MalformedError, bad, blaming, expecting
from replaytool.sources.files import File
from replaytool.sources.naming import left_out
from replaytool.sources.plain import npz_dialect
from replaytool.sources.plain.reader import Reader, read_hints
from replaytool.versions import not_equal, to_array

_EXPERT_KEYS = {"obs", "actions", "episode_starts", "episode_returns"}
_BUFFER_KEYS = {"observations", "actions", "rewards", "dones", "pos", "full"}
_BUFFER_PICKLE = re.compile(rb"\x80.(\x95.{8})?(\x8c.|c)stable_baselines3.{,40}ReplayBuffer", re.S)
_COLUMNS = ("observations", "next_observations", "actions", "rewards", "dones", "timeouts")


def _is_buffer(arrays: Mapping[str, Rows]) -> bool:
    """Whether the arrays have an axis of environments after the axis of time."""
    if not arrays.keys() >= _BUFFER_KEYS or len(shape := arrays["dones"].shape) != 2:
        return False
    same = all(arrays[key].shape[:2] == shape for key in _COLUMNS if key in arrays)
    return same and len(arrays["observations"].shape) > 2


def _fits(file: File, keys: set[str]) -> bool:
    if not keys >= _BUFFER_KEYS:
        return keys >= _EXPERT_KEYS
    try:
        with open_npz(file) as arrays:
            return _is_buffer(arrays)
    except BadReplayError:
        return False  # the plain reader will report it


def read_npz(file: File, options: Options) -> Iterator[Event]:
    with NPZ.open(file, read_hints(Options())) as arrays:
        if _is_buffer(arrays):
            yield from left_out(arrays.keys() - {*_COLUMNS, *_BUFFER_KEYS}, "not a buffer's")
            yield from _read_buffer(file.stem, arrays, {})
            return
        if arrays["obs"].dtype.kind in "USO":
            remedy = "Give the folder that holds the images too, with --format npz"
            raise bad(file, "its observations are paths of image files", remedy)
        returns = arrays.pop("episode_returns", None)
        reader = Reader(arrays, replace(options, map=()), is_lenient=True)
        found = next(reader.streams()).reading
        if "first" not in found.flags:
            raise bad(file, "lacks 'episode_starts'", "Save it again with that array of bools")
        if returns is not None and "reward" in found.columns:
            starts = np.flatnonzero(found.flags["first"])
            with expecting("an expert file"):
                sums = np.add.reduceat(found.columns["reward"][:].astype(float), starts).ravel()
                stated = whole(returns).astype(float).ravel()
            if len(sums) != len(stated) or not np.allclose(sums, stated, rtol=1e-3, atol=1e-3):
                yield Note(f"{file}: the rewards do not add up to 'episode_returns'", warning=True)
        yield Note("Read as a Stable-Baselines expert file, which does not say how episodes end")
        yield from reader.events(file.stem)


def glean(files: Sequence[File], options: Options) -> Found:
    for file in files:
        is_pickle = PICKLE.holds(file) or file.head.startswith(b"\x80")
        if is_pickle and _BUFFER_PICKLE.search(file.head[:200]):
            yield Task(file.name, [file], partial(read_pickle, file))


def read_pickle(file: File) -> Iterator[Event]:
    """What `save_replay_buffer` writes."""
    with blaming(file):
        with expecting("a replay buffer"):
            saved = pickles.attributes(unpickled(file)[0])
            kept = {k: saved[k] for k in (*_COLUMNS, "pos", "full") if saved.get(k) is not None}
            arrays = {key: to_array(values) for key, values in flatten(kept).items()}
            space = pickles.attributes(saved.get("action_space"))
            bounds = {
                f"action_{k}": to_array(space[k]).tolist() for k in ("low", "high") if k in space
            }
        if bounds:
            yield Note(
                "Box actions are kept as Stable-Baselines3 stores them, scaled to [-1, 1]. Each "
                "episode's metadata has the environment's action_low and action_high"
            )
        yield from _read_buffer(file.stem, Arrays(arrays), bounds)


def _under(arrays: Mapping[str, Rows], key: str, name: str) -> dict[str, Rows]:
    return {name + k.removeprefix(key): rows for k, rows in arrays.items() if is_under(k, key)}


def _read_buffer(
    stem: str, arrays: Mapping[str, Rows], metadata: Mapping[str, Any]
) -> Iterator[Event]:
    """A ring, with a column for each environment."""
    seen = _under(arrays, "observations", "observation")
    columns = seen | {"action": arrays["actions"], "reward": arrays["rewards"]}
    successors = _under(arrays, "next_observations", "observation")
    with expecting("a replay buffer"):
        position, is_full = int(whole(arrays["pos"]).item()), whole(arrays["full"]).item()
        done = not_equal(whole(arrays["dones"]), 0)
        timeout = done & (
            not_equal(whole(arrays["timeouts"]).reshape(done.shape), 0)
            if "timeouts" in arrays
            else False
        )
        capacity, count = done.shape
    if any(rows.shape[:2] != done.shape for rows in (*columns.values(), *successors.values())):
        raise MalformedError(f"its arrays need the axes {done.shape}, but {lengths_text(columns)}")
    if not 0 <= position <= capacity - (not successors):
        raise MalformedError(f"'pos' is {position}, outside a buffer of {capacity}")
    # With optimize_memory_usage, the row at `pos` holds the newest next observation.
    spans = [(position + (not successors), capacity), (0, position)][0 if is_full else 1 :]

    def stream(env: int) -> Iterator[Transitions]:
        for rows in (rows for span in spans for rows in blocks(columns, *span)):
            ends, timeouts = done[rows, env], timeout[rows, env]
            yield Transitions(
                {name: column[rows][:, env] for name, column in columns.items()},
                {name: column[rows][:, env] for name, column in successors.items()},
                Boundaries(ends, ends & ~timeouts, timeouts),
            )

    yield Note("Read as a Stable-Baselines3 replay buffer, in time order for each environment")
    if not successors:
        yield Note("With optimize_memory_usage, only the newest final observation is known")
        yield Note(
            "Such a buffer does not mark time limits, so they count as terminations", warning=True
        )
        yield Note("Rows dropped that the newest observation overwrote", count * bool(is_full))
    for env in range(count):
        events = transitions.episodes(f"{stem}/env_{env}", stream(env), metadata)
        for event, following in itertools.pairwise(itertools.chain(events, [None])):
            if isinstance(event, End) and following is None and not successors:
                newest = {
                    name: rows[position : position + 1][:, env] for name, rows in seen.items()
                }
                event = event._replace(final=newest)
            if event is not None:
                yield event


FORMAT = Format(
    "stable-baselines",
    npz_dialect(_fits, read_npz),
    flags=("split_on", "max_episode_steps"),
    glean=glean,
)
