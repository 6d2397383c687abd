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
        3 if is_atari else None,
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


def many_environments(folder: Path) -> None:
    """Add steps of 1,024 environments with 48 floats, of which 1% end an episode at each step."""
    from gymnasium import spaces
    from stable_baselines3.common.buffers import ReplayBuffer

    count, random = 1024, np.random.default_rng(0)
    both = spaces.Box(0, 1, (48,)), spaces.Box(0, 1, (12,))
    buffers = {
        "ours": replaytool.compat.sb3.ReplayBuffer(
            10**6, *both, n_envs=count, path=folder / "envs"
        ),
        "Stable-Baselines3": ReplayBuffer(10**6, *both, n_envs=count),
    }
    seen, infos = random.random((count, 48), np.float32), [{} for _ in range(count)]
    spent = dict.fromkeys(buffers, 0.0)
    for step in range(3000):
        following, actions = (random.random((count, size), np.float32) for size in (48, 12))
        rewards, done = random.random(count, np.float32), random.random(count) < 0.01
        for name, buffer in buffers.items():
            began = time.perf_counter()
            buffer.add(seen, following, actions, rewards, done, infos)
            if step >= 1000:  # the first lap pays for fresh memory
                spent[name] += (time.perf_counter() - began) / 2000
        seen = np.where(done[:, None], np.float32(0), following)
    what = "1,024 environments: `add`, times Stable-Baselines3's time"
    report_ratio(what, spent, "Stable-Baselines3", 8)
    buffers["ours"].buffer.close()


def sequences(folder: Path, frames: Path) -> None:
    """Sample sequences of 64x64x3 frames, beside only decompressing as many frames from memory."""
    from numcodecs import lz4

    grey = np.load(frames)["frames"][:, 10:74, 10:74]
    images = np.stack([grey, grey // 2, grey // 3], -1)
    packed = [lz4.compress(image.tobytes(), 1) for image in images]
    random = np.random.default_rng(0)

    def decompress() -> np.ndarray:
        batch = np.empty((16, 65, 64, 64, 3), np.uint8)
        for target, start in zip(batch, random.integers(len(packed) - 65, size=16), strict=True):
            for frame, data in zip(target, packed[start : start + 65], strict=True):
                lz4.decompress(data, frame)
        return batch

    with replaytool.ReplayBuffer(folder / "sequences") as buffer:
        for step, env in itertools.product(range(1240), range(4)):
            row = 1240 * env + step
            buffer.add(images[row], 1, 0.0, images[row + 1], step % 500 == 499, env=env)
        times = seconds_per_call(
            {"ours": lambda: buffer.sample_sequences(16, 64), "LZ4": decompress}
        )
    detail = ", ".join(f"{name} {seconds * 1e3:.1f} ms" for name, seconds in times.items())
    what = "`sample_sequences(16, 64)`, share of only decompressing"
    report(what, times["LZ4"] / times["ours"], least=0.7, detail=detail)


def mushroom_run(folder: Path) -> None:
    """Train MushroomRL's DQN with a small network on Breakout, with each of the two memories."""
    import ale_py
    import gymnasium
    import torch
    from mushroom_rl.algorithms.value import DQN
    from mushroom_rl.approximators.parametric import TorchApproximator
    from mushroom_rl.core import Core, Environment, MDPInfo
    from mushroom_rl.policy import EpsGreedy
    from mushroom_rl.utils import spaces
    from mushroom_rl.utils.frames import LazyFrames
    from mushroom_rl.utils.replay_memory import ReplayMemory
    from stable_baselines3.common.atari_wrappers import AtariWrapper

    class Breakout(Environment):
        """Like MushroomRL's own Atari environment, which needs the older Gym."""

        def __init__(self) -> None:
            gymnasium.register_envs(ale_py)
            self.game = AtariWrapper(gymnasium.make("BreakoutNoFrameskip-v4"))
            self.game.reset(seed=0)
            screens = spaces.Box(0, 255, (4, 84, 84))
            super().__init__(MDPInfo(screens, spaces.Discrete(4), 0.99, np.inf))

        def reset(self, state: Any = None) -> Any:
            self.stack = deque([self.game.reset()[0][..., 0]] * 4, 4)
            return LazyFrames(list(self.stack), 4)

        def step(self, action: Any) -> Any:
            screen, reward, terminated, truncated, _ = self.game.step(action[0])
            self.stack.append(screen[..., 0])
            return LazyFrames(list(self.stack), 4), reward, terminated or truncated, {}

    class Network(torch.nn.Module):
        def __init__(self, *shapes: Any, **options: Any) -> None:
            super().__init__()
            layers = torch.nn.Conv2d(4, 8, 8, 8), torch.nn.ReLU(), torch.nn.Flatten()
            self.layers = torch.nn.Sequential(*layers, torch.nn.Linear(800, 4))

        def forward(self, state: Any, action: Any = None) -> Any:
            values = self.layers(state.float() / 255)
            return values if action is None else values.gather(1, action.long()).squeeze(1)

    def trainer(memory: Any) -> Any:
        game = Breakout()
        network = {
            "network": Network,
            "input_shape": (4, 84, 84),
            "output_shape": (4,),
            "n_actions": 4,
            "optimizer": {"class": torch.optim.Adam, "params": {"lr": 1e-4}},
            "loss": torch.nn.functional.smooth_l1_loss,
        }
        agent = DQN(game.info, EpsGreedy(0.1), TorchApproximator, network, 32, 2500, memory)
        core = Core(agent, game)
        core.learn(n_steps=3000, n_steps_per_fit=3000, quiet=True)
        return core

    torch.set_num_threads(1)
    ours = replaytool.compat.mushroom.ReplayMemory(500, STEPS, folder / "mushroom")
    cores, times = [trainer(ours), trainer(ReplayMemory(500, STEPS))], [[], []]
    for _, (core, own) in itertools.product(range(15), list(zip(cores, times, strict=True))):
        began = time.perf_counter()
        core.learn(n_steps=400, n_steps_per_fit=4, quiet=True)
        own.append(time.perf_counter() - began)
    mine, theirs = map(statistics.median, times)
    what = "MushroomRL's DQN with a small network, share of the stock memory's steps a second"
    report(what, theirs / mine, 0.95, detail=f"{400 / mine:.0f} steps/s")


def report_ratio(what: str, times: dict[str, float], rival: str, most: float | None) -> None:
    detail = ", ".join(f"{name} {seconds * 1e6:,.0f} µs" for name, seconds in times.items())
    report(what, times["ours"] / times[rival], most=most, detail=detail)


def whole_run(what: str, folder: Path, make: Callable[..., Any], steps: int, least: float) -> None:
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
        least,
        detail=f"{steps / mine:.0f} steps/s",
    )


def run(folder: Path) -> None:
    from stable_baselines3 import DQN, SAC

    warnings.simplefilter("ignore")
    record(frames := folder / "frames.npz")
    [size] = fresh(fill, frames, folder / "million", 10**6, 1)
    report("A million Atari steps, MB of RSS above the imports", size / MB, most=117)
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
    many_environments(folder)
    sequences(folder, frames)
    whole_run(
        "DQN",
        folder,
        lambda **k: DQN("CnnPolicy", breakout(), buffer_size=STEPS, seed=0, **k),
        160,
        0.97,
    )
    whole_run("SAC", folder, lambda **k: SAC("MlpPolicy", "Pendulum-v1", seed=0, **k), 150, 0.95)
    mushroom_run(folder)
