"""MushroomRL's pickles and `.msh` archives, from 1.x and 2.x."""

import io
import pickle
import zipfile

import numpy as np
from test_mushroom import Calls

from builders.story import WALKS, builds, instance, npy, pickled, stand_in

COLUMNS = ("_states", "_actions", "_rewards", "_next_states", "_absorbing", "_last")


def samples(walk, seen=None):
    seen = walk.seen if seen is None else seen
    flags = walk.terminated.tolist(), walk.done.tolist()
    return list(zip(seen[:-1], walk.actions, walk.rewards.tolist(), seen[1:], *flags, strict=True))


def readings(walks=WALKS):
    return [walk.reading({"reward": np.float64(walk.rewards)}) for walk in walks]


SAMPLES = [sample for walk in WALKS for sample in samples(walk)]


def columns(rows):
    return dict(zip(COLUMNS, map(list, zip(*rows, strict=True)), strict=True))


def tensor(rows):
    """What `torch.save` writes: a zip in which a pickle refers to a member of raw bytes."""
    rows, storage = np.array(rows), object()
    kind = {"float32": "Float", "float64": "Double", "bool": "Bool"}[rows.dtype.name]
    reference = ("storage", stand_in(f"torch.{kind}Storage"), "0", "cpu", rows.size)

    class Pickler(pickle.Pickler):
        def persistent_id(self, value):
            return reference if value is storage else None

    strides = tuple(stride // rows.itemsize for stride in rows.strides)
    view = (storage, 0, rows.shape, strides, False, {})
    outline = pickled(Calls(stand_in("torch._utils._rebuild_tensor_v2"), view), 2, Pickler)
    write_zip(file := io.BytesIO(), {"archive/data.pkl": outline, "archive/data/0": rows.tobytes()})
    return file.getvalue()


def members(kind, primitives, method="pickle", **attributes):
    """The files of one saved object. An attribute that is a dict holds those of another."""
    files, methods = {}, dict.fromkeys(primitives, "primitive")
    for name, value in attributes.items():
        if isinstance(value, dict):
            methods[name] = "mushroom"
            files |= {f"{name}.mushroom/{path}": data for path, data in value.items()}
        else:
            methods[name] = f"{method}!"
            if value is not None:
                write = {"pickle": pickled, "numpy": npy, "torch": tensor}[method]
                files[f"{name}.{method}"] = write(value)
    config = {"type": stand_in(kind), "save_attributes": methods}
    return files | {"config": pickled(config | {"primitive_dictionary": primitives})}


def write_zip(path, files):
    with zipfile.ZipFile(path, "w") as archive:
        for name, data in files.items():
            archive.writestr(name, data)


def memory(state, **held):
    return members("mushroom_rl.utils.replay_memory.ReplayMemory", state, **held)


@builds("mushroom", "list", "callback", "npy", "two runs")
def pickles(folder, variant):
    if variant == "two runs":  # the first was stopped by its number of steps, which sets no flag
        (folder / "a.pkl").write_bytes(pickled(samples(WALKS[2]) + samples(WALKS[0])))
        return readings([WALKS[2], WALKS[0]])
    callback = "mushroom_rl.utils.callbacks.collect_dataset.CollectDataset"
    if variant == "npy":
        np.save(folder / "a.npy", np.array(SAMPLES, object))
    else:
        saved = SAMPLES if variant == "list" else instance(callback, _data_list=SAMPLES)
        (folder / "a.pkl").write_bytes(pickled(saved))
    return readings()


@builds("mushroom")
def lazy_frames(folder):
    rows, expected = [], []
    for walk in WALKS:
        frames = [walk.pixels[0, ..., 0], *walk.pixels[..., 0]]
        stacks = [frames[t : t + 2] for t in range(walk.length + 1)]
        lazy = [instance("mushroom_rl.utils.frames.LazyFrames", _frames=each) for each in stacks]
        rows += samples(walk, lazy)
        changes = {"observation": np.array(stacks), "reward": np.float64(walk.rewards)}
        expected.append(walk.reading(changes))
    (folder / "a.pkl").write_bytes(pickled(rows))
    return expected


@builds("mushroom", "part-filled memory", "wrapped memory", "prioritized memory", "agent")
def version_1(folder, variant):
    rows, state = SAMPLES[-5:] + SAMPLES[:-5], {"_idx": 5, "_full": True, "_max_size": 12}
    if variant == "part-filled memory":
        rows, state = [*SAMPLES, [None] * 6], {"_idx": 12, "_full": False, "_max_size": 13}
    files = memory(state, **columns(rows))
    if variant == "prioritized memory":
        module, data = "mushroom_rl.utils.replay_memory", list(map(list, rows))
        tree = instance(f"{module}.SumTree", _tree=np.ones(23), _data=data, **state)
        files = members(f"{module}.PrioritizedReplayMemory", {"_max_size": 12}, _tree=tree)
    if variant == "agent":
        files = members("my_project.Agent", {"_batch_size": 32}, _replay_memory=files)
    write_zip(folder / "a.msh", files)
    return readings()


@builds("mushroom", "NumPy data set", "Torch data set", "list data set", "2.x memory")
def version_2(folder, variant):
    core = "mushroom_rl.core"
    if variant == "list data set":
        data = members(f"{core}._impl.list_dataset.ListDataset", {}, _dataset=SAMPLES)
    else:
        method = "torch" if variant == "Torch data set" else "numpy"
        rows = SAMPLES[-5:] + SAMPLES[:-5] if variant == "2.x memory" else SAMPLES + SAMPLES[:3]
        kind = f"{core}._impl.{method}_dataset.{method.title()}Dataset"
        data = members(kind, {"_len": 12}, method, **columns(rows))
    files = members(f"{core}.dataset.Dataset", {}, _data=data)
    if variant == "2.x memory":
        state = {"_idx": 5, "_full": True, "_max_size": 12}
        files = members("mushroom_rl.rl_utils.replay_memory.ReplayMemory", state, _dataset=files)
    write_zip(folder / "a.msh", files)
    return readings()
