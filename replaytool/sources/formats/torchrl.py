"""The `torchrl` format: TorchRL's rollouts and replay buffers.

TorchRL keeps steps in a TensorDict, which is a tree of arrays whose first axes, the *batch axes*,
are the same. The root has each step's observations and action. The group `next` has its reward, its
end flags and the observations that followed. One batch axis is time, and any others count
environments or trajectories.

A TensorDict is saved as a pickle, or as a *memmap folder* with a raw file for each array and a
`meta.json` for each group. `ReplayBuffer.dumps` writes such a folder as `storage`, with the
buffer's length. The first axis is then a ring buffer, whose position is in `writer/metadata.json`.
"""

import math
import re
import shutil
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np

from replaytool.fields import BLOCK_BYTES, Array, is_under
from replaytool.sources.base import Event, Format, Found, Note, Options, Task
from replaytool.sources.containers.base import NOTHING_TO_CONVERT
from replaytool.sources.decoders import pickles
from replaytool.sources.decoders.compare import differs
from replaytool.sources.decoders.rows import blocks, flags, row_bytes, rows_per_block
from replaytool.sources.errors import MalformedError, bad, blaming, expecting
from replaytool.sources.files import File, files_under
from replaytool.sources.formats import saved_buffers
from replaytool.sources.formats.saved_buffers import FLAGS
from replaytool.version_errors import tolerating
from replaytool.wording import counted

# What TorchRL's transforms put both in the root and in `next`, although it is not an observation.
_NOT_OBSERVATION = re.compile(
    r"(done|terminated|truncated|reward|action|info|collector|step_count|traj_count|is_init"
    r"|episode_reward|recurrent_state\w*)(/.*)?"
)
_DTYPE = re.compile(r"torch\.(bool|u?int(8|16|32|64)|float(16|32|64))")
_LENGTH_FILE = "storage_metadata.json"
_SAVE_STEPS = "Load it with TorchRL, and save its steps in time order with torch.save"
_WHAT = "a TorchRL buffer"


def find(files: Sequence[File], options: Options) -> Found:
    """Yield a task for each dumped buffer, and each other memmap folder with a `next` group.

    Pickles are left to `glean`, unless --format names this format.
    """
    markers = [file for file in files if file.location.parts[-2:] == ("next", "meta.json")]
    storages = {file.folder.parent for file in markers if _describes_tensordict(file)}
    storages |= {file.folder for file in files if _is_length_file(file)}
    dumps = {file.folder for file in files if file.location.name == "buffer_metadata.json"}
    roots = {folder.parent if folder.parent in dumps else folder: folder for folder in storages}
    for root, members in sorted(files_under(roots, files).items()):
        base = "" if roots[root] == root else f"{roots[root].name}/"
        meta = members.get(f"{base}meta.json") or members.get(base + _LENGTH_FILE)
        if meta:
            name = meta.name.removesuffix(base + meta.location.name).rstrip("/") or root.name
            wanted = {
                path: file
                for path, file in members.items()
                if file.suffix in (".json", ".memmap") or path == "prefetch.pkl"
            }
            read = partial(read_folder, name, meta, wanted, base, options.time_axis)
            yield Task(name, list(wanted.values()), read)
    if options.format and not roots:
        for file in filter(saved_buffers.is_pickle, files):
            yield Task(file.name, [file], partial(read_pickle, file, options.time_axis))


def _is_length_file(file: File) -> bool:
    return file.location.name == _LENGTH_FILE and file.head.startswith(b'{"metadata":')


def _describes_tensordict(file: File) -> bool:
    with tolerating(Exception):
        return b'"torch.' in file.head or b"tensordict" in file.read(1 << 16)
    return False


def glean(files: Sequence[File], options: Options) -> Found:
    """Yield a task for each pickle of steps that have a `next` group."""
    for file in files:
        if not saved_buffers.may_contain(file, rb"next(?!_)"):
            continue
        has_next = saved_buffers.first_names(file, 2000) & {b"next", b"next.done"}
        if has_next and saved_buffers.recognised(file, _holds_steps):
            yield Task(file.name, [file], partial(read_pickle, file, options.time_axis))


def _unreadable(value: Any) -> MalformedError | None:
    """Return the error for an object of TorchRL's that has to be saved in another way."""
    name = value.name if isinstance(value, pickles.StandIn) else ""
    state = saved_buffers.tensordict_state(value)
    is_state_dict = isinstance(value, dict) and value.keys() >= {"_storage", "_writer"}
    if is_state_dict or name.startswith("torchrl.data.replay_buffers."):
        return MalformedError(
            "the file holds a whole TorchRL buffer or its state_dict, which cannot be read",
            "Load it with TorchRL, call buffer.dumps(folder), and convert that folder",
        )
    if name.startswith("tensordict.") and "_tensordict" not in state:
        return MalformedError(
            "the file holds a consolidated, lazily stacked or other special TensorDict",
            "Load it with TorchRL, and save data.contiguous().to_dict() with torch.save",
        )
    return None


def _holds_steps(value: Any) -> bool:
    if _unreadable(value):
        return True
    if saved_buffers.tensordict_state(value):
        return "next/done" in saved_buffers.leaves(value)
    if not isinstance(value, dict) or not isinstance(value.get("next"), dict):
        return False
    outcomes = [value["next"].get(key) for key in ("reward", "done")]
    return "action" in value and all(isinstance(a, np.ndarray) and a.ndim for a in outcomes)


def read_pickle(file: File, time_axis: int | None) -> Iterator[Event]:
    """Yield the events of a pickle that holds one or more TensorDicts, or dicts like them."""
    with blaming(file):
        buffers, notes = saved_buffers.buffers_in(file, _holds_steps)
        if not buffers:
            raise MalformedError(
                "the file has no group 'next' with 'reward' and 'done', as TorchRL's steps have",
                "If it has another layout, pass --format pickle",
            )
        yield from notes
        for prefix, buffer in buffers.items():
            if error := _unreadable(buffer):
                raise error
            names = saved_buffers.tensordict_state(buffer).get("_td_dim_names")
            yield from _read_steps(prefix, saved_buffers.leaves(buffer), names, time_axis)


def read_folder(
    name: str, meta: File, files: Mapping[str, File], base: str, time_axis: int | None
) -> Iterator[Event]:
    """Yield the events of a memmap folder, whose files' paths start with `base`."""
    found = _memmap_leaves(files, base) if f"{base}meta.json" in files else {}
    with blaming(meta):
        if "next/done" not in found:
            raise MalformedError(
                "the storage has no array ('next', 'done'), so it does not hold TorchRL's usual "
                "steps, or a checkpointer other than the default one wrote it",
                f"{_SAVE_STEPS}, as a TensorDict with a 'next' group or as a dict of arrays",
            )
        names = _read_dict(meta).get("_names")
        used = None
        if length_file := files.get(base + _LENGTH_FILE):
            writer_file = files.get("writer/metadata.json")
            writer = _read_dict(writer_file) if writer_file else {}
            used = _used_rows(_batch_shape(found), _read_dict(length_file), writer)
            if not writer_file and len(used) == _batch_shape(found)[0]:
                yield Note(
                    "The buffer is full and has no writer/metadata.json, so its rows were read as "
                    "they are stored. If it has wrapped around, convert the whole folder that "
                    "dumps() wrote",
                    warning=True,
                    code="torchrl-no-cursor",
                )
        yield from _read_steps(name, found, names, time_axis, used)


def _read_dict(file: File) -> dict[str, Any]:
    with blaming(file), expecting(_WHAT):
        return dict(file.read_json().items())


def _memmap_leaves(files: Mapping[str, File], folder: str) -> dict[str, Any]:
    """Return a group's arrays by their paths, with None for each member that cannot be read."""
    meta = files[f"{folder}meta.json"]
    found: dict[str, Any] = {}
    # Older versions of TensorDict do not list a group's subgroups.
    subgroups = (re.fullmatch(f"{re.escape(folder)}([^/]+)/meta.json", path) for path in files)
    entries = {match[1]: {"type": "TensorDict"} for match in subgroups if match}
    for key, entry in (entries | _read_dict(meta)).items():
        if not isinstance(entry, dict):
            continue
        is_group = entry.get("type") == "TensorDict"
        dtype = _DTYPE.fullmatch(str(entry.get("dtype")))
        path = f"{folder}{key}/meta.json" if is_group else f"{folder}{key}.memmap"
        if not is_group and (not dtype or entry.get("is_nested")):
            found[key] = None
        elif path not in files:
            raise bad(meta, f"the folder lacks {path[:200]!r}", "Copy the whole folder again")
        elif dtype:
            found[key] = _mapped(files[path], dtype[1], entry.get("shape"))
        else:
            members = _memmap_leaves(files, f"{folder}{key}/")
            found |= {f"{key}/{name}": rows for name, rows in members.items()}
    return found


def _mapped(file: File, dtype: str, shape: Any) -> Array:
    """Return the array in a raw file. It is read only as needed, unless it is zipped or remote."""
    with blaming(file), expecting(_WHAT):
        expected = math.prod(map(int, shape)) * np.dtype(dtype).itemsize
        if file.size != expected:
            raise MalformedError(
                f"the file has {counted(file.size, 'byte')}, but meta.json describes {expected:,}",
                "Copy the whole folder again",
            )
        if not file.size or (file.member and file.tar_offset is None):
            return np.frombuffer(file.read(), dtype).reshape(shape)
        if file.remote:
            with file.open() as stream, tempfile.TemporaryFile() as copy:
                shutil.copyfileobj(stream, copy, BLOCK_BYTES)
                copy.flush()
                return np.asarray(np.memmap(copy, dtype, "r", 0, tuple(shape)))
        return np.asarray(np.memmap(file.path, dtype, "r", file.tar_offset or 0, tuple(shape)))


@expecting(_WHAT)
def _batch_shape(found: Mapping[str, Any]) -> tuple[int, ...]:
    """Return the sizes of the batch axes. TorchRL gives its flags one more axis, of size 1."""
    shape: tuple[int, ...] = found["next/done"].shape
    if 0 in shape:
        raise MalformedError("the buffer is empty", NOTHING_TO_CONVERT)
    return shape[:-1] if len(shape) > 1 and shape[-1] == 1 else shape


@expecting(_WHAT)
def _used_rows(
    shape: tuple[int, ...], storage: Mapping[str, Any], writer: Mapping[str, Any]
) -> Array:
    """Return the used rows of a dumped buffer's first axis, oldest first."""
    if "rank_key" in writer:
        cause = "the buffer keeps only its highest-ranked items, so its rows are not in time order"
        raise MalformedError(cause, _SAVE_STEPS)
    # The length counts items over the storage's first `ndim` axes, but `ndim` is not saved.
    length, capacity = int(storage["len"]), shape[0]
    widths = {math.prod(shape[1:ndim]) for ndim in range(1, len(shape) + 1)}
    sizes = {length // width for width in widths if length % width == 0}
    sizes = {size for size in sizes if size <= capacity}
    if "cursor" in writer:
        sizes &= {capacity, writer["cursor"]}
    if len(sizes) > 1 and "write_count" in writer:
        sizes &= {min(writer["write_count"], capacity)}
    if len(sizes) != 1:
        raise MalformedError(
            f"the buffer's length ({length:,}) and its writer's cursor do not show which rows of "
            f"its storage, of shape {shape}, are used",
            _SAVE_STEPS,
        )
    return saved_buffers.ring_order(sizes.pop(), int(writer.get("cursor", 0)), capacity)


def _observation_fields(found: Mapping[str, Any]) -> dict[str, str]:
    """Return the field of each observation, which is an array of the root that `next` also has."""
    keys = [key for key in found if f"next/{key}" in found and not _NOT_OBSERVATION.fullmatch(key)]
    if not keys:
        keys = [key for key in found if key.partition("/")[0] in ("observation", "pixels")]
    is_one_tree = all(is_under(key, "observation") for key in keys)
    return {key: key if is_one_tree else f"observation/{key}" for key in keys}


def _find_time_axis(
    grid: Array, observations: Mapping[str, Array], following: Mapping[str, Array], last: Array
) -> int:
    """Return the one axis of `grid`, an array of row numbers, along which observations chain."""
    axes = [axis for axis, size in enumerate(grid.shape) if size > 1]
    if len(axes) < 2:
        return max(axes, default=0)
    limit = max(16, rows_per_block(sum(map(row_bytes, observations.values()))))
    chained = []
    for axis in axes if following else ():
        lanes = np.moveaxis(grid, axis, -1)
        before, after = lanes[..., :-1].ravel(), lanes[..., 1:].ravel()
        pairs = np.flatnonzero(~last[before])
        pairs = pairs[:: len(pairs) // limit + 1]
        breaks = differs(
            {name: rows[before[pairs]] for name, rows in following.items()},
            {name: rows[after[pairs]] for name, rows in observations.items()},
        )
        if 2 * breaks.sum() < len(pairs):
            chained.append(axis)
    if len(chained) != 1:
        raise MalformedError(
            f"the steps have the shape {grid.shape}, and neither the axes' names nor the next "
            "observations show which axis is time",
            "Pass --time-axis 1 for (environment, time), or --time-axis 0 for (time, environment)",
        )
    return chained[0]


def _read_steps(
    prefix: str,
    found: Mapping[str, Any],
    axis_names: Any,
    time_axis: int | None,
    used: Array | None = None,
) -> Iterator[Event]:
    """Yield the episodes in a TensorDict's leaves. `used` lists a buffer's rows, oldest first."""
    shape = _batch_shape(found)
    observation_fields = _observation_fields(found)
    _check_layout(found, observation_fields)
    count = math.prod(shape)
    # From here on, the batch axes are merged into one, and `grid` keeps their arrangement.
    flat: dict[str, Any] = {
        key: rows.reshape(count, *rows.shape[len(shape) :])
        if isinstance(rows, np.ndarray) and rows.shape[: len(shape)] == shape
        else None
        for key, rows in found.items()
    }
    grid = np.arange(count, dtype=np.int64).reshape(shape)
    if used is not None:
        grid = grid[used]
    if not grid.size:
        raise MalformedError("the buffer is empty", NOTHING_TO_CONVERT)

    def columns_of(fields: Mapping[str, str]) -> tuple[dict[str, Any], list[Note]]:
        present = {key: field for key, field in fields.items() if key in flat}
        return saved_buffers.step_arrays(flat, present, (count,))

    flag_fields = {f"next/{key}": key for key in FLAGS}
    next_fields = {f"next/{key}": field for key, field in observation_fields.items()}
    # The root's flags repeat those of the previous step, and `index` is a row of the buffer.
    unwanted = {*FLAGS, *flag_fields, *next_fields, "index", "collector/mask"}
    fields = {key: f"info/{key.removeprefix('info/')}" for key in flat if key not in unwanted}
    fields |= {key: key for key in flat if is_under(key, "action")}
    columns, notes = columns_of(fields | observation_fields | {"next/reward": "reward"})
    following, _ = columns_of(next_fields)
    ends, _ = columns_of(flag_fields)
    boundaries, flag_notes = saved_buffers.endings(ends)
    yield from (*notes, *flag_notes)

    if len(shape) == 1:
        time_axis = 0
    elif time_axis is None and isinstance(axis_names, list) and "time" in axis_names[: len(shape)]:
        time_axis = axis_names.index("time")
    elif time_axis is None:
        observations = {name: columns[name] for name in following}
        with expecting(_WHAT):
            time_axis = _find_time_axis(grid, observations, following, boundaries.last)
    lanes = np.moveaxis(grid, time_axis, -1).reshape(-1, grid.shape[time_axis])
    compared = {key: flat[key] for key in (*observation_fields, *next_fields) if key in flat}
    order, trajectories = _trajectories(lanes, flat, _repeats(lanes, compared, boundaries.last))
    boundaries.last[order[:-1][trajectories[1:] != trajectories[:-1]]] = True
    yield from _padding_notes(lanes, order, flat)
    yield from saved_buffers.episodes(prefix, columns, following, boundaries, order)


def _padding_notes(lanes: Array, order: Array, flat: Mapping[str, Any]) -> Iterator[Note]:
    """Yield notes on the padding that was dropped, and on steps that may be unmarked padding."""
    yield Note.counted(
        "torchrl-padding",
        lanes.size - len(order),
        "row was dropped, because it is padding after the end of a trajectory",
        "rows were dropped, because they are padding after the end of a trajectory",
    )
    done = flat.get("done")
    if done is not None and done.size == len(done):
        yield Note.counted(
            "torchrl-steps-after-end",
            int((flags(done) & flags(flat["next/done"]))[order].sum()),
            "step was kept although it starts with 'done' already set. If it is padding, remove "
            "it with TorchRL and convert again",
            "steps were kept although they start with 'done' already set. If they are padding, "
            "remove them with TorchRL and convert again",
            warning=True,
        )
    numbers = [rows for rows in flat.values() if rows is not None and rows.dtype.kind in "biuf"]
    last_rows = lanes[np.isin(lanes[:, -1], order), -1]
    if any(not any(rows[row].any() for rows in numbers) for row in last_rows):
        yield Note(
            "Some last rows hold only zeros, and were kept as steps. If they are padding, remove "
            "them with TorchRL. If they are the unused part of a buffer's storage, call "
            "buffer.dumps(folder), and convert that folder",
            warning=True,
            code="torchrl-zero-rows",
        )


def _check_layout(found: Mapping[str, Any], observation_fields: Mapping[str, str]) -> None:
    """Raise an error unless the leaves describe single steps of one agent."""
    if "steps_to_next_obs" in found:
        raise MalformedError(
            "the steps went through MultiStep, so their rewards and next observations span several "
            "steps",
            "Save the collector's batches without that transform",
        )
    if not observation_fields or not any(is_under(key, "action") for key in found):
        raise MalformedError(
            "the root of the TensorDict lacks 'action' or observations, as in multi-agent data or "
            "with renamed keys",
            "Load it with TorchRL, move one agent's arrays to 'observation', 'action', "
            "('next', 'observation') and ('next', 'reward'), and save it again",
        )


def _repeats(lanes: Array, observations: Mapping[str, Array], last: Array) -> Array:
    """Return a mask of the rows in `lanes` that `rollout(break_when_all_done=True)` added.

    It copies each environment's last step until the slowest one has finished. So one lane has no
    such rows, and in every other, all rows after the first end flag repeat the flagged row.
    """
    after_end = np.zeros(lanes.shape, bool)
    after_end[:, 1:] = np.logical_or.accumulate(last[lanes[:, :-1]], axis=1)
    if after_end[:, -1].all() or not last[lanes[after_end]].all():
        return np.zeros_like(after_end)
    copies, originals = lanes[after_end], lanes[:, :-1][after_end[:, 1:]]
    for block in blocks(observations, 0, len(copies)):
        copied = {key: rows[copies[block]] for key, rows in observations.items()}
        original = {key: rows[originals[block]] for key, rows in observations.items()}
        if differs(copied, original).any():
            return np.zeros_like(after_end)
    return after_end


def _trajectories(lanes: Array, flat: Mapping[str, Any], repeats: Array) -> tuple[Array, Array]:
    """Return the rows that are steps, one trajectory after another, and each one's trajectory.

    Each row of `lanes` lists rows of the table in time order. A lane is one trajectory, unless the
    collector saved ids, which also join a trajectory that was spread over several batches.
    """
    order = lanes.ravel()
    group = "" if "traj_ids" in flat else "collector/"
    mask, ids = flat.get(f"{group}mask"), flat.get(f"{group}traj_ids")
    labels = np.arange(lanes.size, dtype=np.int64) // lanes.shape[1]
    if ids is not None and ids.size == len(ids) and ids.dtype.kind in "iu":
        labels = ids.ravel()[order]
    is_step = labels >= 0  # a collector that was interrupted gives its unused rows the id -1
    if ids is None:  # a collector resets its environments, so it never repeats a step
        is_step &= ~repeats.ravel()
    if mask is not None and mask.size == len(mask):
        is_step &= flags(mask)[order]
    order, labels = order[is_step], labels[is_step]
    _, first_rows, numbers = np.unique(labels, return_index=True, return_inverse=True)
    by_start = np.argsort(first_rows[numbers], kind="stable")
    return order[by_start], labels[by_start]


FORMAT = Format("torchrl", find, flags=("time_axis",), optional=("info",), glean=glean)
