"""Write the zip files in this folder with the real Tianshou, TorchRL and TensorDict.

Run `python record.py LIBRARY` with one version of that library on the path. It writes
`LIBRARY-VERSION.zip`, whose files hold the episodes of `builders.story.WALKS`. The committed files
were written with Python 3.11, NumPy 2.4.6, PyTorch 2.13.0, and TensorDict 0.16.2 for TorchRL.
"""

import pickle
import shutil
import sys
import tempfile
import warnings
from importlib.metadata import version
from multiprocessing.reduction import ForkingPickler
from pathlib import Path
from unittest import mock

import numpy as np
import torch

HERE = Path(__file__).parent
sys.path[:0] = [str(HERE.parent), str(HERE.parent.parent)]
from builders.story import WALKS  # noqa: E402

STEPS = [(walk, t) for walk in WALKS for t in range(walk.length)]


def tianshou(folder):
    # Only the buffers are needed, and not the loggers or the environments.
    for name in ("env", "exploration", "policy", "algorithm", "trainer", "utils", "data.collector"):
        sys.modules[f"tianshou.{name}"] = mock.MagicMock()
    sys.modules["tianshou.data.stats"] = mock.MagicMock()
    from tianshou import data

    def step(walk, t, observe=lambda walk, t: walk.seen[t]):
        return data.Batch(
            obs=observe(walk, t),
            obs_next=observe(walk, t + 1),
            act=walk.actions[t],
            rew=walk.rewards[t],
            done=walk.done[t],
            terminated=walk.terminated[t],
            truncated=walk.truncated[t],
            info={"mark": walk.marks[t + 1], "TimeLimit.truncated": walk.truncated[t]},
        )

    def save(name, buffer):
        buffer.save_hdf5(str(folder / f"{name}.hdf5"))
        (folder / f"{name}.pkl").write_bytes(pickle.dumps(buffer))

    def single(name, buffer, **how):
        for walk, t in STEPS:
            buffer.add(step(walk, t, **how))
        save(name, buffer)

    def vector(name, buffer):
        for env, steps in enumerate([STEPS, STEPS[4:]]):
            for walk, t in steps:
                buffer.add(data.Batch.stack([step(walk, t)]), buffer_ids=[env])
        save(name, buffer)

    def as_dict(walk, t):
        return {"state": walk.seen[t], "camera": {"top": walk.pixels[t]}}

    def as_stack(walk, t):
        return walk.seen[[max(t - 1, 0), t]]

    single("wrapped", data.ReplayBuffer(10))
    vector("vector", data.VectorReplayBuffer(30, 3))
    if version("tianshou") < "2":
        return
    single("partial", data.ReplayBuffer(20))
    single("dict", data.ReplayBuffer(10), observe=as_dict)
    single("no_next", data.ReplayBuffer(10, ignore_obs_next=True))
    single("stacked", data.ReplayBuffer(10, stack_num=2, save_only_last_obs=True), observe=as_stack)
    single("prioritised", data.PrioritizedReplayBuffer(10, 0.6, 0.4))
    vector("prioritised_vector", data.PrioritizedVectorReplayBuffer(30, 3, alpha=0.6, beta=0.4))
    vector("cached", data.CachedReplayBuffer(data.ReplayBuffer(20), 2, 6))
    single("text", data.ReplayBuffer(10), observe=lambda walk, t: {"mission": f"go {t}"})
    whole = data.Batch.stack([step(walk, t) for walk, t in STEPS])
    keys = "obs", "act", "rew", "terminated", "truncated", "done", "obs_next"
    save("from_data", data.ReplayBuffer.from_data(*(whole[key] for key in keys)))
    save("empty", data.ReplayBuffer(10))


def torchrl(folder):
    import gymnasium
    from tensordict.nn import TensorDictModule
    from torchrl import collectors, data, envs

    class Walker(gymnasium.Env):
        observation_space = gymnasium.spaces.Box(-999, 999, (3,))
        action_space = gymnasium.spaces.Box(-999, 999, (2,))

        def __init__(self, walks):
            self.walks = walks
            self.number = self.t = 0

        def reset(self, **ignored):
            self.number += self.t > 0
            self.t = 0
            return self.walks[self.number].seen[0], {}

        def step(self, action):
            walk, t = self.walks[self.number], self.t
            self.t += 1
            return walk.seen[t + 1], walk.rewards[t], walk.terminated[t], walk.truncated[t], {}

    def act(seen):
        return (seen[..., 1:2] + torch.tensor([0.75, 0.25])) / 32

    policy = TensorDictModule(act, ["observation"], ["action"])

    def env(walks=WALKS):
        made = envs.GymWrapper(Walker(walks))
        made.unwrapped.number = made.unwrapped.t = 0
        return made

    def collect(env, count, **how):
        collector = collectors.Collector(env, policy, frames_per_batch=count, **how)
        return next(iter(collector)).clone()

    def dump(name, storage, *parts, kind=data.TensorDictReplayBuffer, **how):
        buffer = kind(storage=storage, **how)
        for part in parts:
            buffer.extend(part.clone())
        buffer.dumps(folder / name)
        return buffer

    flat = collect(env(), 12)
    pair = collect(envs.SerialEnv(2, [env, lambda: env([WALKS[1], WALKS[0], WALKS[2]])]), 24)
    rollout = env().rollout(12, policy, break_when_any_done=False)
    torch.save(rollout, folder / "rollout.pt")
    torch.save(flat, folder / "collected.pt")
    torch.save(flat.to_dict(), folder / "dicts.pt")
    torch.save(flat.consolidate(), folder / "consolidated.pt")
    (folder / "collected.pkl").write_bytes(pickle.dumps(flat))
    torch.save(pair, folder / "pair.pt")
    torch.save(pair.permute(1, 0), folder / "time_first.pt")
    torch.save(collect(env(), 12, split_trajs=True), folder / "padded.pt")
    both = envs.SerialEnv(2, [env, lambda: env([WALKS[1]])])
    all_done = both.rollout(9, policy, break_when_any_done=False, break_when_all_done=True)
    torch.save(all_done, folder / "all_done.pt")
    flat.memmap(folder / "memmap")
    dump("partial", data.LazyTensorStorage(20), flat)
    dump("wrapped", data.LazyMemmapStorage(10), flat[:6], flat[6:])
    dump("two_axes", data.LazyTensorStorage(20, ndim=2), pair[:, :6], pair[:, 6:], dim_extend=1)
    dump("two_axes_partial", data.LazyTensorStorage(40, ndim=2), pair, dim_extend=1)
    dump("trajectories", data.LazyTensorStorage(3), pair)
    dump(
        "interleaved",
        data.LazyTensorStorage(24),
        *(pair[:, t : t + 2].reshape(-1) for t in range(0, 12, 2)),
    )
    compact = data.FlatStorageCheckpointer
    dump("compact", data.LazyMemmapStorage(12), flat.exclude("collector"), checkpointer=compact())
    ranker = data.TensorDictMaxValueWriter(rank_key=("next", "reward"))
    dump("ranked", data.LazyTensorStorage(10), flat, writer=ranker)
    wrapped = dump("ring", data.LazyTensorStorage(10), flat[:6], flat[6:])
    torch.save(wrapped.state_dict(), folder / "state_dict.pt")
    torch.save(wrapped, folder / "buffer.pt")
    shutil.rmtree(folder / "ring")


def tensordict(folder):
    """Write TD-MPC2's layout: each walk is cut to three steps, after a row of NaN."""
    # TensorDict 0.3, which is as old as the datasets, needs a name that PyTorch has since removed.
    torch.multiprocessing.reductions.ForkingPickler = ForkingPickler
    from tensordict import TensorDict

    def after_nan(rows):
        return np.concatenate([np.full_like(rows[:1], np.nan), rows[:3]])

    columns = {
        "obs": [walk.seen[:4] for walk in WALKS],
        "action": [after_nan(walk.actions) for walk in WALKS],
        "reward": [after_nan(walk.rewards) for walk in WALKS],
        "task": [np.full(4, walk.number, np.int32) for walk in WALKS],
    }
    chunk = TensorDict({key: torch.tensor(np.stack(rows)) for key, rows in columns.items()}, (3, 4))
    torch.save(chunk, folder / "chunk_0.pt")
    chunk["terminated"] = chunk["reward"] * 0
    chunk["terminated"][0, -1] = 1
    torch.save(chunk, folder / "episodic.pt")


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    sys.modules["ray"] = None  # these libraries can use Ray, which must not start
    library = sys.argv[1]
    with tempfile.TemporaryDirectory() as temporary:
        globals()[library](Path(temporary))
        shutil.make_archive(str(HERE / f"{library}-{version(library)}"), "zip", temporary)
