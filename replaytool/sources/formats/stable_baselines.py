"""The `stable-baselines` format: Stable-Baselines expert files, and Stable-Baselines3 buffers.

An expert file, from Stable-Baselines 2, is an `.npz` file with all episodes end to end, and with
`episode_starts` set on the first step of each. One that has other arrays or shapes than the
library writes goes to the general reader in `sources/infer`.

A replay buffer is the pickle that `save_replay_buffer` writes, or an `.npz` file of the same
arrays. It is a ring buffer: the arrays have the axes (time, environment, ...), `pos` is the next
row to be written, and `full` says whether the ring has wrapped around. Each environment's steps
are put into time order, and split at `dones`.
"""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from replaytool.errors import BadReplayError
from replaytool.fields import flatten, is_under
from replaytool.sources.base import Event, Format, Found, Note, Options, Task
from replaytool.sources.containers import NPZ, PICKLE
from replaytool.sources.containers.pickled import unpickled
from replaytool.sources.decoders import pickles
from replaytool.sources.decoders.npy import open_npz
from replaytool.sources.decoders.rows import Arrays, Rows, blocks
from replaytool.sources.decoders.views import whole
from replaytool.sources.errors import MalformedError, bad, blaming, expecting
from replaytool.sources.files import File
from replaytool.sources.formats.general import npz_dialect
from replaytool.sources.infer.reader import FileReader, read_hints
from replaytool.sources.naming import left_out
from replaytool.sources.recipe.boundaries import Boundaries
from replaytool.sources.recipe.roles import Role
from replaytool.sources.recipe.schema import Recipe
from replaytool.sources.recipe.split import Table, numbered, split
from replaytool.versions import not_equal, to_array
from replaytool.wording import counted, short_repr

EXPERT_RECIPE = Recipe(
    fields={"observation": "obs", "action": "actions", "reward": "rewards"},
    boundaries={"is_first": ["episode_starts"]},
)
_EXPERT_KEYS = {"obs", "actions", "episode_starts", "episode_returns"}
_BUFFER_KEYS = {"observations", "actions", "rewards", "dones", "pos", "full"}
# The start of a pickle whose top object is one of Stable-Baselines3's replay buffers.
_BUFFER_PICKLE = re.compile(rb"\x80.(\x95.{8})?(\x8c.|c)stable_baselines3.{,40}ReplayBuffer", re.S)
_COLUMNS = ("observations", "next_observations", "actions", "rewards", "dones", "timeouts")


def _is_buffer(arrays: Mapping[str, Rows]) -> bool:
    """Return whether these are a buffer's arrays, with the axes (time, environment, ...)."""
    if not arrays.keys() >= _BUFFER_KEYS:
        return False
    shape = arrays["dones"].shape
    axes_agree = all(arrays[key].shape[:2] == shape for key in _COLUMNS if key in arrays)
    return len(shape) == 2 and axes_agree and len(arrays["observations"].shape) > 2


def _is_expert_file_or_buffer(file: File, keys: set[str]) -> bool:
    if not keys >= _BUFFER_KEYS:
        return keys >= _EXPERT_KEYS
    try:
        with open_npz(file) as arrays:
            return _is_buffer(arrays)
    except BadReplayError:
        return False  # the npz format looks at the file later, and reports the problem


def read_npz(file: File, options: Options) -> Iterator[Event]:
    """Yield the events of an `.npz` file, which is either a replay buffer or an expert file."""
    with NPZ.open(file, read_hints(Options())) as arrays:
        if _is_buffer(arrays):
            yield from left_out(
                arrays.keys() - {*_COLUMNS, *_BUFFER_KEYS},
                "only the standard arrays of a replay buffer are read",
            )
            yield from _read_buffer(file.stem, arrays, {})
        else:
            yield from _read_expert_file(file, arrays, options)


def _read_expert_file(file: File, arrays: Arrays[Rows], options: Options) -> Iterator[Event]:
    if arrays["obs"].dtype.kind in "USO":
        cause = "the observations are paths of image files, not pixels"
        remedy = "Give the folder that holds both this file and the images, and pass --format npz"
        raise bad(file, cause, remedy)
    returns = arrays.pop("episode_returns", None)
    is_usual = (
        arrays.keys() == {"obs", "actions", "rewards", "episode_starts"}
        and arrays["rewards"].shape[1:] in ((), (1,))
        and arrays["episode_starts"].dtype == bool
        and options.time_axis is None
    )
    recipe = EXPERT_RECIPE.as_text() if is_usual else None
    options = replace(options, map=(), recipe=recipe, observation_after_action=False)
    reader = FileReader(arrays, options, is_lenient=True)
    reading = next(reader.streams()).reading
    if Role.FIRST not in reading.flags:
        cause = "the file has no 'episode_starts' flags, which a Stable-Baselines expert file needs"
        remedy = "If it is a different kind of file, pass --format npz. Otherwise, add that array"
        raise bad(file, cause, remedy)
    if returns is not None and "reward" in reading.columns:
        starts = np.flatnonzero(reading.flags[Role.FIRST])
        with expecting("an expert file"):
            sums = np.add.reduceat(reading.columns["reward"][:].astype(float), starts).ravel()
            saved = whole(returns).astype(float).ravel()
        if len(sums) != len(saved) or not np.allclose(sums, saved, rtol=1e-3, atol=1e-3):
            yield Note(
                f"In {file}, the episodes' rewards do not add up to 'episode_returns'. Check that "
                "'episode_starts' and the rewards are right",
                warning=True,
                code="stable-baselines-returns-mismatch",
            )
    yield Note(
        "The data was read as a Stable-Baselines expert file, which does not say whether episodes "
        "were terminated or truncated",
        code="stable-baselines-expert-file",
        detail=True,
    )
    yield from reader.events(file.stem)


def glean(files: Sequence[File], options: Options) -> Found:
    """Yield a task for each pickle of a Stable-Baselines3 replay buffer."""
    for file in files:
        is_pickle = PICKLE.holds(file) or file.head.startswith(b"\x80")
        if is_pickle and _BUFFER_PICKLE.search(file.head[:200]):
            yield Task(file.name, [file], partial(read_pickle, file))


def read_pickle(file: File) -> Iterator[Event]:
    """Yield the events of a buffer that `save_replay_buffer` wrote."""
    with blaming(file):
        with expecting("a replay buffer"):
            saved = pickles.attributes(unpickled(file)[0])
            wanted = {
                key: saved[key] for key in (*_COLUMNS, "pos", "full") if saved.get(key) is not None
            }
            arrays = {key: to_array(values) for key, values in flatten(wanted).items()}
            space = pickles.attributes(saved.get("action_space"))
            bounds = {
                f"action_{key}": to_array(space[key]).tolist()
                for key in ("low", "high")
                if key in space
            }
        handles_timeouts = saved.get("handle_timeout_termination", True)
        is_optimised = not any(is_under(key, "next_observations") for key in arrays)
        # An optimised buffer gets a warning of its own about time limits.
        yield from buffer_notes(
            {**bounds, "handle_timeout_termination": handles_timeouts or is_optimised}
        )
        yield from _read_buffer(file.stem, Arrays(arrays), bounds)


def buffer_notes(settings: Mapping[str, Any]) -> Iterator[Note]:
    """Yield notes on what a buffer's settings mean for its values, whichever class stored them."""
    if "action_high" in settings:
        yield Note(
            "Box actions were kept as Stable-Baselines3 stores them, scaled to [-1, 1]. To "
            "undo the scaling, use 'action_low' and 'action_high' in each episode's metadata",
            code="stable-baselines-scaled-actions",
        )
    if not settings.get("handle_timeout_termination", True):
        yield Note(
            "A buffer made with handle_timeout_termination=False does not mark time limits, so "
            "episodes that reached one count as terminated. If that matters for training, record "
            "without that setting",
            warning=True,
            code="stable-baselines-no-timeouts",
        )


def _as_observations(arrays: Mapping[str, Rows], parent: str) -> dict[str, Rows]:
    """Return the array called `parent`, or the arrays under it, named as observation fields."""
    return {
        "observation" + key.removeprefix(parent): rows
        for key, rows in arrays.items()
        if is_under(key, parent)
    }


def _read_buffer(
    stem: str, arrays: Mapping[str, Rows], metadata: Mapping[str, Any]
) -> Iterator[Event]:
    """Yield the episodes of each environment in a ring buffer, from oldest to newest."""
    observations = _as_observations(arrays, "observations")
    columns = observations | {"action": arrays["actions"], "reward": arrays["rewards"]}
    next_observations = _as_observations(arrays, "next_observations")
    # With optimize_memory_usage, the buffer has no next observations, apart from the newest one,
    # which is in `observations` at row `pos`. That row is therefore not a step.
    is_optimised = not next_observations
    reserved_rows = 1 if is_optimised else 0
    with expecting("a replay buffer"):
        position = int(whole(arrays["pos"]).item())
        is_full = whole(arrays["full"]).item()
        done = not_equal(whole(arrays["dones"]), 0)
        if "timeouts" in arrays:
            timeout = done & not_equal(whole(arrays["timeouts"]).reshape(done.shape), 0)
        else:
            timeout = np.zeros_like(done)
        capacity, num_envs = done.shape
    for prefix, group in (("", columns), ("next_", next_observations)):
        for name, rows in group.items():
            if rows.shape[:2] != done.shape:
                raise MalformedError(
                    f"{short_repr(prefix + name)} has the shape {rows.shape}, but its first two "
                    f"axes must match those of 'dones', {done.shape}"
                )
    if not 0 <= position <= capacity - reserved_rows:
        raise MalformedError(
            f"'pos' is {position:,}, which is outside a buffer of {counted(capacity, 'row')}"
        )
    spans = [(0, position)]
    if is_full:
        spans.insert(0, (position + reserved_rows, capacity))

    def stream(env: int) -> Iterator[Table]:
        for start, stop in spans:
            for rows in blocks(columns, start, stop):
                ends = done[rows, env]
                timeouts = timeout[rows, env]
                block = {name: column[rows][:, env] for name, column in columns.items()}
                following = {name: each[rows][:, env] for name, each in next_observations.items()}
                table = Table(block, Boundaries(ends, ends & ~timeouts, timeouts), following)
                if is_optimised and rows.stop == (position or capacity):
                    for name, column in observations.items():
                        newest = column[position : position + 1][:, env]
                        block[name] = np.concatenate([block[name], newest])
                    table.has_final_row = np.arange(len(ends), dtype=np.int64) == len(ends) - 1
                yield table

    yield Note(
        "The data was read as a Stable-Baselines3 replay buffer, with each environment's steps in "
        "time order",
        code="stable-baselines-buffer",
        detail=True,
    )
    if is_optimised:
        yield from _optimised_buffer_notes(num_envs if is_full else 0)
    for env in range(num_envs):
        yield from split(stream(env), numbered(f"{stem}/env_{env}"), metadata)


def _optimised_buffer_notes(num_overwritten: int) -> Iterator[Note]:
    """Yield notes on what a buffer loses when it is made with `optimize_memory_usage`."""
    yield Note(
        "The buffer was made with optimize_memory_usage, so only each environment's newest "
        "episode has a final observation",
        code="stable-baselines-no-final-observations",
    )
    yield Note(
        "A buffer made with optimize_memory_usage does not mark time limits, so episodes that "
        "reached one count as terminated. If that matters for training, record without that "
        "setting",
        warning=True,
        code="stable-baselines-no-timeouts",
    )
    yield Note.counted(
        "stable-baselines-overwritten-steps",
        num_overwritten,
        "step was dropped, because the buffer had overwritten its observation with the newest one",
        "steps were dropped, because the buffer had overwritten their observations with the "
        "newest ones",
    )


FORMAT = Format(
    "stable-baselines",
    npz_dialect(_is_expert_file_or_buffer, read_npz),
    flags=("split_on", "max_episode_steps"),
    glean=glean,
)
