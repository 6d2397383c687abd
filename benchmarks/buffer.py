"""The replay buffer, beside those of Stable-Baselines3, MushroomRL and cpprb."""

import itertools
import shutil
import statistics
import time
import warnings
from collections import deque
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

import replaytool
from benchmarks.harness import MB, fresh, memory, report, seconds_per_call

STEPS = 20_000


def breakout() -> Any:
    import ale_py
    import gymnasium
    from stable_baselines3.common.env_util import make_atari_env
    from stable_baselines3.common.vec_env import VecFrameStack, VecTransposeImage

    gymnasium.register_envs(ale_py)
    ale_py.ALEInterface.setLoggerMode(ale_py.LoggerMode.Error)
    return VecTransposeImage(VecFrameStack(make_atari_env("BreakoutNoFrameskip-v4", seed=0), 4))


def record(path: Path) -> None:
    """Each frame of random play, and whether its step ended an episode."""
    env, random, frames, dones = breakout(), np.random.default_rng(0), [], []
    env.reset()
    for _ in range(5000):
        seen, _, done, _ = env.step(random.integers(4, size=1))
        frames.append(seen[0, -1].copy())
        dones.append(done[0])
    np.savez(path, frames=frames, dones=dones)


def atari_steps(path: Path | str) -> Iterator[tuple[Any, ...]]:
    """As a vector environment gives them: each stack is new, and a view of channels-last memory."""
    frames, dones = np.load(path).values()

    def stack(earlier: np.ndarray, frame: np.ndarray) -> np.ndarray:
        return np.dstack([earlier[0, 1:].transpose(1, 2, 0), frame]).copy().transpose(2, 0, 1)[None]

    seen = stack(blank := np.zeros((1, 4, 84, 84), np.uint8), frames[-1])
    for frame, done in itertools.cycle(zip(frames, dones, strict=True)):
        following = stack(seen, frame)
        yield seen, following, np.ones(1, int), np.zeros(1, np.float32), done[None], [{}]
        seen = stack(blank, frames[0]) if done else following


def state_steps() -> Iterator[tuple[Any, ...]]:
    random = np.random.default_rng(0)
    states = itertools.pairwise(random.random((1, 17), np.float32) for _ in itertools.count())
    return (
        (*pair, random.random((1, 6), np.float32), np.ones(1), np.zeros(1, bool), [{}])
        for pair in states
    )


def fill(frames: str, path: str, capacity: int, laps: int) -> list[int]:
    """The resident bytes above the imports after each lap, with a batch for every 64 steps."""
    steps = atari_steps(frames)
    next(steps)
    new, before, sizes = replaytool.ReplayBuffer, memory("VmRSS"), []
    with new(path, capacity, stack=4) as buffer:
        for _ in range(laps):
            for n, (seen, following, _, _, done, _) in enumerate(itertools.islice(steps, capacity)):
                buffer.add(seen[0], 1, 0.0, following[0], done[0])
                if n % 64 == 0:
                    buffer.sample(32)
            sizes.append(memory("VmRSS") - before)
    return sizes


def race(
    label: str, folder: Path, steps: Callable[[], Iterator[Any]], size: int, capacity: int
) -> None:
    import cpprb
    from gymnasium import spaces
    from mushroom_rl.utils import replay_memory
    from mushroom_rl.utils.frames import LazyFrames
    from stable_baselines3.common.buffers import ReplayBuffer

    seen, _, action, *_ = next(steps())
    is_atari = seen.dtype == np.uint8
    both = (
        spaces.Box(0, 255, seen.shape[1:], seen.dtype),
        spaces.Discrete(4) if is_atari else spaces.Box(0, 1, (6,)),
    )
    ours = replaytool.compat.sb3.ReplayBuffer(capacity, *both, path=folder / label)
    stock, shape = ReplayBuffer(capacity, *both), seen[0].T.shape
    kinds = {
        "obs": {"shape": shape, "dtype": seen.dtype},
        "act": {"shape": action.size},
        "rew": {},
        "done": {},
    }
    other = cpprb.ReplayBuffer(
        capacity, kinds, next_of="obs", stack_compress="obs" if is_atari else None
    )

    def add_other(seen: Any, following: Any, action: Any, reward: Any, done: Any, _: Any) -> None:
        last = (0, 2, 3, 1) if is_atari else (0, 1)
        other.add(
            obs=seen.transpose(last),
            next_obs=following.transpose(last),
            act=action,
            rew=reward,
            done=done,
        )
        if done[0]:
            other.on_episode_end()

    adds = {"ours": ours.add, "Stable-Baselines3": stock.add, "cpprb": add_other}
    spent = dict.fromkeys(adds, 0.0)
    for lap, source in enumerate([steps()] * 2):  # the first lap pays for fresh memory
        for _ in range(capacity // 100):
            some = list(itertools.islice(source, 100))
            for name, add in adds.items():
                began = time.perf_counter()
                deque(itertools.starmap(add, some), maxlen=0)
                spent[name] += (time.perf_counter() - began) / capacity * lap
    report_ratio(
        f"{label}: `add`, times Stable-Baselines3's time",
        spent,
        "Stable-Baselines3",
        1 if is_atari else None,
    )
    memories = {
        "MushroomRL": replay_memory.ReplayMemory(1, STEPS),
        "prioritised": replay_memory.PrioritizedReplayMemory(1, STEPS, 0.6, 0.4),
        "our prioritised": replaytool.compat.mushroom.PrioritizedReplayMemory(
            1, STEPS, 0.6, 0.4, path=folder / f"{label}2"
        ),
    }
    wrap = (
        (lambda stack: LazyFrames(list(np.ascontiguousarray(stack)), 4)) if is_atari else np.asarray
    )
    for seen, following, action, reward, done, _ in itertools.islice(steps(), STEPS):
        dataset = [(wrap(seen[0]), action, reward[0], wrap(following[0]), done[0], done[0])]
        for name, each in memories.items():
            each.add(dataset, *[[1.0]] * ("prioritised" in name))

    def draw_and_update(each: Any) -> None:
        each.update(np.random.random(size), each.get(size)[6])

    times = seconds_per_call(
        {
            "ours": lambda: ours.sample(size),
            "Stable-Baselines3": lambda: stock.sample(size),
            "cpprb": lambda: other.sample(size),
            "MushroomRL": lambda: memories["MushroomRL"].get(size),
        }
    )
    report_ratio(
        f"{label}: `sample`, times Stable-Baselines3's time", times, "Stable-Baselines3", 2.5
    )
    times = seconds_per_call(
        {
            "ours": lambda: draw_and_update(memories["our prioritised"]),
            "MushroomRL": lambda: draw_and_update(memories["prioritised"]),
        }
    )
    report_ratio(
        f"{label}: prioritised draw and update, times MushroomRL's time", times, "MushroomRL", 1
    )


def report_ratio(what: str, times: dict[str, float], rival: str, most: float | None) -> None:
    detail = ", ".join(f"{name} {seconds * 1e6:,.0f} µs" for name, seconds in times.items())
    report(what, times["ours"] / times[rival], most=most, detail=detail)


def whole_run(what: str, folder: Path, make: Callable[..., Any], steps: int) -> None:
    ours = {
        "replay_buffer_class": replaytool.compat.sb3.ReplayBuffer,
        "replay_buffer_kwargs": {"path": folder / what},
    }
    models, times = [make(**ours).learn(steps), make().learn(steps)], [[], []]
    for _, (model, own) in itertools.product(range(9), list(zip(models, times, strict=True))):
        began = time.perf_counter()
        model.learn(steps, reset_num_timesteps=False)
        own.append(time.perf_counter() - began)
    mine, theirs = map(statistics.median, times)
    report(
        f"A {what} run, share of the stock buffer's steps a second",
        theirs / mine,
        0.95,
        detail=f"{steps / mine:.0f} steps/s",
    )


def run(folder: Path) -> None:
    from stable_baselines3 import DQN, SAC

    warnings.simplefilter("ignore")
    record(frames := folder / "frames.npz")
    [size] = fresh(fill, frames, folder / "million", 10**6, 1)
    report("A million Atari steps, MB of RSS above the imports", size / MB, most=200)
    on_disk = sum(each.stat().st_size for each in (folder / "million").iterdir())
    report("A million Atari steps, MB of disk", on_disk / MB, most=2000)
    shutil.rmtree(folder / "million")
    sizes = [size / MB for size in fresh(fill, frames, folder / "laps", 50_000, 5)]
    report(
        "A ring of 50,000, MB of RSS gained in three more laps",
        sizes[-1] - sizes[1],
        detail=", ".join(f"{each:.1f}" for each in sizes),
    )
    race("Atari", folder, lambda: atari_steps(frames), 32, STEPS)
    race("State", folder, state_steps, 256, 5 * STEPS)
    whole_run(
        "DQN", folder, lambda **k: DQN("CnnPolicy", breakout(), buffer_size=STEPS, seed=0, **k), 160
    )
    whole_run("SAC", folder, lambda **k: SAC("MlpPolicy", "Pendulum-v1", seed=0, **k), 150)
