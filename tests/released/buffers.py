"""Replay buffers and the trainers' drop-ins, which are new in 0.2.0.

Each kind has a function that fills a buffer at a path, and one that draws batches from it.
"""

from collections.abc import Callable
from importlib.util import find_spec
from typing import NamedTuple

import numpy as np
from released import interface
from released.training import pickle_path
from released.values import digest, dump

import replaytool

CAPACITY, STEPS = 24, 30


def frames(step):
    """Return a stack of two frames, large enough to be kept on disk."""
    return (np.arange(step, step + 2)[:, None, None] + 9 * np.eye(16)).astype(np.uint8)


def reward(step):
    return np.float32(step % 11 / 7 - 0.6)


def fill_buffer(path, alpha):
    buffer = replaytool.ReplayBuffer(path, CAPACITY, stack=2, alpha=alpha, seed=4)
    for number in range(STEPS):
        step, env = divmod(number, 2)
        seen, following = (
            {"frames": frames(50 * env + t), "speed": np.float32([t / 3])} for t in (step, step + 1)
        )
        buffer.add(seen, number % 3, reward(number), following, step == 6, step == 11, env)
    rows = buffer.sample(8)["row_index"]  # which also moves its random generator on
    if alpha:
        buffer.update_priorities(rows, 0.1 + rows % 5)
    buffer.close()
    return buffer


def sample_buffer(buffer):
    return [buffer.sample(16), buffer.sample(16, n_step=3, gamma=0.97, beta=0.5)]


def fill_sb3(path):
    from gymnasium import spaces

    seen = spaces.Dict(frames=spaces.Box(0, 255, (2, 16, 16), np.uint8), lives=spaces.Discrete(4))
    buffer = replaytool.compat.sb3.ReplayBuffer(
        CAPACITY, seen, spaces.Box(-1, 1, (1,)), "cpu", path=path
    )
    for step in range(STEPS):
        now, after = ({"frames": frames(t)[None], "lives": [t % 4]} for t in (step, step + 1))
        info = {"TimeLimit.truncated": step == 15}
        buffer.add(now, after, np.array([[step / 40]]), [reward(step)], [step % 8 == 7], [info])
    buffer.buffer.close()
    return buffer


def sample_sb3(buffer):
    def arrays(value):
        return (
            {k: v.numpy() for k, v in value.items()} if isinstance(value, dict) else value.numpy()
        )

    np.random.seed(0)
    batch = [arrays(value) for value in buffer.sample(16)[:5]]
    return [buffer.pos, buffer.full, buffer.observation_space["frames"].high, batch]


def fill_mushroom(path, is_prioritised):
    samples = [
        (frames(t), np.int64([t % 3]), reward(t), frames(t + 1), t == 15, t % 8 == 7)
        for t in range(STEPS)
    ]
    ours = replaytool.compat.mushroom
    if is_prioritised:
        memory = ours.PrioritizedReplayMemory(4, CAPACITY, 0.6, 1.0, path=path)
        memory.add(samples, [1 + t % 4 for t in range(STEPS)])
    else:
        memory = ours.ReplayMemory(4, CAPACITY, path)
        memory.add(samples, 2, 0.97)
    memory.buffer.close()
    return memory


def sample_mushroom(memory):
    np.random.seed(0)
    return [memory.size, memory.initialized, *memory.get(16)]


class Kind(NamedTuple):
    fill: Callable
    sample: Callable
    trainer: str | None = None


KINDS = {
    "buffer": Kind(lambda path: fill_buffer(path, 0), sample_buffer),
    "prioritised_buffer": Kind(lambda path: fill_buffer(path, 0.6), sample_buffer),
    "sb3": Kind(fill_sb3, sample_sb3, "stable_baselines3"),
    "mushroom": Kind(lambda path: fill_mushroom(path, False), sample_mushroom, "mushroom_rl"),
    "prioritised_mushroom": Kind(
        lambda path: fill_mushroom(path, True), sample_mushroom, "mushroom_rl"
    ),
}
DROP_INS = {
    "stable_baselines3": {"replaytool.compat.sb3": ["ReplayBuffer"]},
    "mushroom_rl": {"replaytool.compat.mushroom": ["ReplayMemory", "PrioritizedReplayMemory"]},
}


def folder_contents(path):
    """Return a digest of the batches that a buffer gives when it opens this folder."""
    return digest(sample_buffer(replaytool.ReplayBuffer(path, alpha=0.6)))


def record(folder):
    facts = {}
    for name, kind in KINDS.items():
        if kind.trainer and not find_spec(kind.trainer):
            continue
        buffer = kind.fill(folder / name)
        dump(buffer, pickle_path(folder, name), folder)
        facts[name] = {
            "batches": digest(kind.sample(buffer)),
            "folder": folder_contents(folder / name),
            "signatures": interface.signatures(DROP_INS.get(kind.trainer, {})),
        }
    return facts
