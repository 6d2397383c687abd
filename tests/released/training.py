"""JPEG stores, added fields, transitions, goals, weights, mixes and results, all new in 0.2.0."""

import itertools
import tempfile
from dataclasses import asdict, is_dataclass, replace
from pathlib import Path

import numpy as np
from released.values import digest, dump

import replaytool
from replaytool import Goal, mix, open_store

STORES = ["jpeg.zarr", "added.zarr"]
LENGTHS = [9, 1, 14, 5, 11]
BATCHES_TAKEN, BATCHES_COMPARED = 3, 12


def episode(number, length, reward_dtype, tasks):
    """Return steps whose rewards have no short binary form, so that any rounding shows."""
    marks = 20 * number + np.arange(length + (number != 3))
    rows, columns, channels = np.ogrid[:16, :16, :3]
    camera = marks[:, None, None, None] + 3 * rows + 2 * columns + 20 * channels
    return {
        "observation/camera": camera.astype(np.uint8),
        "observation/state": np.stack([marks / 7, -marks / 3], 1).astype(np.float32),
        "action": (marks[:length, None] % 5 / 3).astype(np.float32),
        "reward": (marks[:length] % 11 / 7 - 0.6).astype(reward_dtype),
        "info/task": np.array(tasks)[marks[:length] % len(tasks)],
        "info/life_lost": marks[:length] % 6 == 5,
    }


def write_stores(folder):
    described = {"fps": 15, "metadata": {"robot": "arm"}, "names": {"action": ["grip"]}}
    for name, codec, reward_dtype, tasks in [
        ("jpeg.zarr", "jpeg", np.float32, ["lift", "pour"]),
        ("added.zarr", None, np.float64, ["wipe", "lift", "stack"]),
    ]:
        with replaytool.create_store(folder / name, codec=codec, **described) as writer:
            for number, length in enumerate(LENGTHS):
                ending = {"terminated": number % 3 == 0, "truncated": number % 3 == 1}
                writer.add_episode(episode(number, length, reward_dtype, tasks), **ending)
    replaytool.add_field(
        folder / "added.zarr", "observation/sum", lambda each: each["observation/state"].sum(1)
    )


def objects(folder):
    """Return one of each thing that pickles. Those that yield batches have yielded a few."""
    jpeg, added = (open_store(folder / name) for name in STORES)
    steps = jpeg.transitions(n_step=3, gamma=0.97, stack=2)
    goals = {"goal": Goal(0.2, 0.5, 0.3, discount=0.8), "subgoal": Goal()}
    shared = ["observation/camera", "observation/state", "action", "info/task"]
    mixture = mix([store.sequences(2, fields=shared) for store in (jpeg, added)], [0.3, 0.7])
    indexed = ["reward", "return_to_go", "episode_index", "step_index", "row_index"]
    endless = {"seed": 3, "epochs": None}
    made = {
        "jpeg store": jpeg,
        "added store": added,
        "transitions": jpeg.transitions(),
        "n-step transitions": steps,
        "double transitions": added.transitions(n_step=4, fill="zero", stack=3),
        "terminal transitions": jpeg.transitions(n_step=5, terminal="info/life_lost"),
        "returns": jpeg.sequences(4, fields=indexed, pad=(3, 0), gamma=0.9, fill="zero"),
        "goal": goals["goal"],
        "transition batches": steps.batches(4, rank=1, world_size=2, **endless),
        "goal batches": steps.batches(5, goals=goals, **endless),
        "batches weighted by step": steps.batches(6, weights=np.arange(40) % 7 / 3, **endless),
        "batches weighted by episode": added.sequences(2).batches(
            6, weights=[1, 2, 0, 0.5, 3], **endless
        ),
        "mixed batches": mixture.batches(7, seed=3),
        "mixed transition batches": mix([steps, steps]).batches(4, rank=2, world_size=3),
        "return lanes": added.lanes(2, 4, indexed, gamma=0.9, **endless),
    }
    for item in filter(has_state, made.values()):
        list(itertools.islice(item, BATCHES_TAKEN))
        item.load_state_dict(item.state_dict())  # so that the next loop carries on from here
    return made


def has_state(item):
    return hasattr(item, "state_dict")


def contents(item):
    """Return a digest of what the object holds, or of the next batches that it yields."""
    if isinstance(item, replaytool.Store):
        described = [[field.codec, field.names] for field in item.fields.values()]
        statistics = item.statistics()
        batch = replaytool.normalize(item.sequences(3).take([0, 5]), statistics)
        arrays = {name: item.array(name) for name in item.fields}
        endings = [[e.ending, e.total_reward, e.final_observation] for e in item.episodes]
        return digest([item.fps, item.metadata, described, statistics, batch, arrays, endings])
    if has_state(item):
        return digest(itertools.islice(item, BATCHES_COMPARED))
    return digest(asdict(item) if is_dataclass(item) else item)


def results():
    """Return what each command's function returns, with no trace of the temporary folder."""
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        source, store = folder / "run.npz", folder / "out.zarr"
        np.savez(source, obs=np.eye(4, dtype=np.float32), act=np.int64(range(4)), rew=np.ones(4))
        estimate = replaytool.convert(source, store, dry_run=True).estimate
        report = replaytool.convert(source, store)
        inspection = replaytool.inspect(source)
        exported = replaytool.export(store, folder / "episodes", "rllib")
        verdict = replaytool.verify(store, source)
    verdict.remarks = [replaytool.Finding("A remark.", "out.zarr", "reward", ["run"])]
    inspection.files = [replace(outline, file="run.npz") for outline in inspection.files]
    return {
        "report": replace(report, output=Path("out.zarr"), estimate=estimate),
        "inspection": inspection,
        "exported": replace(exported, output=Path("episodes")),
        "verdict": verdict,
    }


def result_facts(result):
    """Return every attribute of a result as JSON values."""
    if is_dataclass(result):
        return {name: result_facts(value) for name, value in vars(result).items()}
    if isinstance(result, dict):
        return {name: result_facts(value) for name, value in result.items()}
    if isinstance(result, list | tuple):
        return [result_facts(value) for value in result]
    return str(result) if isinstance(result, Path) else result


def record(folder):
    write_stores(folder)
    (folder / "pickles").mkdir()
    made, returned = objects(folder), results()
    for name, item in (made | returned).items():
        dump(item, pickle_path(folder, name), folder)
    return {
        "states": {name: item.state_dict() for name, item in made.items() if has_state(item)},
        "values": {name: contents(item) for name, item in made.items()},
        "results": result_facts(returned),
    }


def pickle_path(folder, name):
    return folder / "pickles" / f"{name.replace(' ', '_')}.pickle"
