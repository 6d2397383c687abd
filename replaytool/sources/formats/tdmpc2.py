"""The `tdmpc2` format: the `.pt` files of TD-MPC2's datasets.

A file is a TensorDict with `obs`, `action` and `reward`, whose first two axes are (episode, T + 1).
Row 0 of an episode has its first observation, and NaN for the action and the reward. Row t + 1 has
the action that was taken on observation t, with its reward and the observation that followed.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np

from replaytool.fields import is_observation
from replaytool.sources.base import Event, Format, Found, Note, Options, Task
from replaytool.sources.decoders.rows import flags
from replaytool.sources.decoders.views import whole
from replaytool.sources.errors import MalformedError, blaming, expecting
from replaytool.sources.files import File
from replaytool.sources.formats import saved_buffers
from replaytool.sources.naming import field_for
from replaytool.sources.recipe.alignment import with_final_rows
from replaytool.sources.recipe.boundaries import Boundaries
from replaytool.sources.recipe.split import numbered, split

# Elsewhere `info/task` is the text of an instruction, but TD-MPC2's tasks are numbers.
_HEADS = {"obs": "observation", "action": "action", "reward": "reward", "task": "info/task_index"}
_OTHER_LAYOUT = "If the file has another layout, pass --format pickle"


def find(files: Sequence[File], options: Options) -> Found:
    """Yield a task for every pickle if --format names this format."""
    if options.format:
        for file in filter(saved_buffers.is_pickle, files):
            yield Task(file.name, [file], partial(read, file))


def glean(files: Sequence[File], options: Options) -> Found:
    """Yield a task for each TensorDict with TD-MPC2's keys whose episodes start with NaN."""
    for file in files:
        if not any(n.startswith(b"tensordict.") for n in saved_buffers.first_names(file, 30)):
            continue
        has_keys = saved_buffers.first_names(file, 2000) >= {b"obs", b"action", b"reward"}
        if has_keys and saved_buffers.recognised(file, _starts_with_nan):
            yield Task(file.name, [file], partial(read, file))


def _is_tensordict(value: Any) -> bool:
    return "_tensordict" in saved_buffers.tensordict_state(value)


def _starts_with_nan(value: Any) -> bool:
    """Return whether a value is a TensorDict whose episodes start without action and reward."""
    found = saved_buffers.leaves(value) if _is_tensordict(value) else {}
    action, reward = found.get("action"), found.get("reward")
    if not isinstance(action, np.ndarray) or not isinstance(reward, np.ndarray):
        return False
    if reward.ndim == 1:
        action, reward = action[None], reward[None]
    for rows in (action, reward):
        if rows.dtype.kind != "f" or rows.ndim < 2 or not rows.size:
            return False
        # An action may be padded with zeros to the size of the largest task's.
        if not np.isnan(rows[:, 0]).reshape(len(rows), -1).any(1).all():
            return False
    return True


def read(file: File) -> Iterator[Event]:
    """Yield the events of all the episodes in a file."""
    with blaming(file):
        buffers, notes = saved_buffers.buffers_in(file, _is_tensordict)
        if not buffers:
            raise MalformedError("the file holds no TensorDict, as TD-MPC2's do", _OTHER_LAYOUT)
        yield from notes
        for prefix, buffer in buffers.items():
            with expecting("a TD-MPC2 dataset"):
                shape = tuple(map(int, saved_buffers.tensordict_state(buffer)["_batch_size"]))
            yield from _read_episodes(prefix, saved_buffers.leaves(buffer), shape)
    yield Note(
        "The data was read as TD-MPC2's, so actions and rewards were moved one row earlier, and "
        "each episode's last row gave its final observation",
        code="tdmpc2-shifted",
    )


def _read_episodes(
    prefix: str, found: Mapping[str, Any], shape: tuple[int, ...]
) -> Iterator[Event]:
    """Yield the episodes of a TensorDict of this shape, which is (episode, T + 1) or (T + 1,)."""
    fields = {key: field_for(key, _HEADS | {"terminated": "terminated"}) for key in found}
    has_keys = any(map(is_observation, fields.values())) and found.keys() >= {"action", "reward"}
    if not has_keys or len(shape) not in (1, 2) or shape[-1] < 2:
        raise MalformedError(
            "TD-MPC2's files have 'obs', 'action' and 'reward' with the shape (episode, T + 1), "
            f"but this TensorDict, of shape {shape}, does not",
            _OTHER_LAYOUT,
        )
    arrays, notes = saved_buffers.step_arrays(found, fields, shape)
    yield from notes
    length = shape[-1]
    count = math.prod(shape)
    columns = {
        name: whole(rows).reshape(count, *rows.shape[len(shape) :]) for name, rows in arrays.items()
    }
    position = np.arange(count, dtype=np.int64) % length
    last = position == length - 1
    terminated = np.zeros(count, bool)
    if "terminated" in columns:
        terminated[position > 0] = flags(columns.pop("terminated")[position > 0])
    with expecting("a TD-MPC2 dataset"):
        has_gaps = np.isnan(columns["reward"][position > 0]).any()
    if has_gaps or (terminated & ~last).any():
        raise MalformedError(
            "an episode has a NaN reward or a termination between its first and last rows, so it "
            "may be padded, or may be several episodes",
            "Save a list with one TensorDict for each episode, without any padding",
        )
    shifted = ["action", "reward"]
    for name, rows in columns.items():
        # Any other array that starts with NaN is also the outcome of the previous step.
        if not is_observation(name) and rows.dtype.kind == "f" and np.isnan(rows[::length]).all():
            shifted.append(name)
    # TD-MPC2 keeps only complete episodes, so one that did not terminate reached its time limit.
    boundaries = Boundaries(last, terminated, last & ~terminated)
    yield from split([with_final_rows(columns, boundaries, shifted)], numbered(prefix))


FORMAT = Format("tdmpc2", find, optional=("info",), glean=glean)
