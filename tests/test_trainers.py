"""The replacement buffers, compared with the trainers' own, in the real trainers."""

import itertools
import pickle
import signal
import subprocess
import sys
import textwrap
from functools import partial
from importlib import import_module

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces
from helpers import assert_identical, codes
from numpy.testing import assert_allclose, assert_array_equal

import replaytool
from replaytool.buffer import ring
from replaytool.errors import ArgumentError, MissingExtraError
from replaytool.versions import sb3_uses_discounts

pytestmark = [
    pytest.mark.slow,
    pytest.mark.filterwarnings("ignore::DeprecationWarning"),
    # Stable-Baselines3 2.1 leaves open the files that it saves and loads.
    pytest.mark.filterwarnings(r"ignore:unclosed file .*(model.zip|saved.pkl):ResourceWarning"),
]


@pytest.fixture
def sb3(monkeypatch):
    monkeypatch.setattr(ring, "LEAST_SEGMENT_ROWS", 8)
    return pytest.importorskip("stable_baselines3")


class Arcade(gymnasium.Env):
    """Noise for a screen, with endings and time limits."""

    action_space = spaces.Discrete(3)

    def __init__(self, is_dict=False):
        screen = spaces.Box(0, 255, (36, 36, 1), np.uint8)
        both = spaces.Dict(screen=screen, lives=spaces.Discrete(4))
        self.observation_space, self.is_dict = both if is_dict else screen, is_dict

    def observe(self):
        screen = self.np_random.integers(256, size=(36, 36, 1), dtype=np.uint8)
        return {"screen": screen, "lives": self.time % 4} if self.is_dict else screen

    def reset(self, seed=None, options=None):
        super().reset(seed=seed)
        self.time = 0
        return self.observe(), {}

    def step(self, action):
        self.time += 1
        return (
            self.observe(),
            self.np_random.normal(),
            self.np_random.random() < 0.1,
            self.time == 9,
            {},
        )


def run(sb3, case, path):
    """Train past the buffer's capacity, and return every batch drawn and the final position."""
    from stable_baselines3.common.env_util import make_vec_env
    from stable_baselines3.common.vec_env import VecFrameStack, VecNormalize

    algorithm, policy, env, n_steps = {
        "stacks": (sb3.DQN, "CnnPolicy", lambda: VecFrameStack(make_vec_env(Arcade, 2, 0), 4), 1),
        "dict": (sb3.DQN, "MultiInputPolicy", lambda: make_vec_env(lambda: Arcade(True), 3, 0), 1),
        "n-step": (
            sb3.DQN,
            "MlpPolicy",
            lambda: VecNormalize(make_vec_env("CartPole-v1", 2, 0)),
            3,
        ),
        "normalised": (
            sb3.SAC,
            "MlpPolicy",
            lambda: VecNormalize(make_vec_env("Pendulum-v1", 2, 0)),
            1,
        ),
        "td3": (
            sb3.TD3,
            "MlpPolicy",
            lambda: gymnasium.make("Pendulum-v1", max_episode_steps=7),
            1,
        ),
    }[case]
    ours = {"path": path, "n_steps": n_steps, "gamma": 0.99}
    options = {
        "replay_buffer_class": replaytool.compat.sb3.ReplayBuffer,
        "replay_buffer_kwargs": ours,
    }
    # Learning is off for n steps, whose sums are rounded differently from the stock buffer's.
    if not path:
        options = {"n_steps": n_steps} if n_steps > 1 else {}
    if n_steps > 1:
        options["learning_rate"] = 0
    model = algorithm(
        policy, env(), buffer_size=50, learning_starts=4, batch_size=8, seed=0, **options
    )
    batches, sample = [], model.replay_buffer.sample
    model.replay_buffer.sample = lambda *a, **k: batches.append(sample(*a, **k)) or batches[-1]
    model.learn(140)
    return batches, (model.replay_buffer.pos, model.replay_buffer.full, model.replay_buffer.size())


@pytest.mark.parametrize("case", ["stacks", "dict", "n-step", "normalised", "td3"])
def test_the_same_batches_as_stable_baselines(sb3, tmp_path, case):
    import torch

    if case == "n-step" and not sb3_uses_discounts():
        with pytest.raises(MissingExtraError, match="n_steps.*Stable-Baselines3 2.7"):
            run(sb3, case, tmp_path / "b")
        return
    (ours, our_position), (stock, position) = (
        run(sb3, case, path) for path in (tmp_path / "b", None)
    )
    assert our_position == position and len(ours) == len(stock) > 10
    error = 1e-6 if case == "n-step" else 0
    for found, expected in zip(ours, stock, strict=True):
        assert type(found) is type(expected)
        torch.testing.assert_close(tuple(found), tuple(expected), rtol=error, atol=error)


def dqn(sb3, path, **options):
    ours = {
        "replay_buffer_class": replaytool.compat.sb3.ReplayBuffer,
        "replay_buffer_kwargs": {"path": path},
    }
    return sb3.DQN(
        "MlpPolicy", "CartPole-v1", buffer_size=60, learning_starts=10, **ours, **options
    )


def test_saving_and_loading_a_model_and_its_buffer(sb3, tmp_path):
    model = dqn(sb3, tmp_path / "buffer").learn(40)
    model.save(tmp_path / "model")
    model.save_replay_buffer(tmp_path / "saved.pkl")
    assert sb3.DQN.load(tmp_path / "model").replay_buffer.size() == 40
    model.learn(100)
    with pytest.warns(UserWarning, match="restored1"):
        model.load_replay_buffer(tmp_path / "saved.pkl")
    assert (model.replay_buffer.pos, model.replay_buffer.full) == (40, False)
    assert model.learn(8).replay_buffer.size() == 48
    model.replay_buffer.reset()
    assert model.learn(12).replay_buffer.pos == 12


def test_a_killed_run_resumes_with_its_buffer(sb3, tmp_path):
    code = """
        import os, signal, sys, time, replaytool, stable_baselines3 as sb3
        from replaytool.buffer import ring

        ring.CHECKPOINT_SECONDS = 0.01

        def watch(local, _):
            if local["self"].num_timesteps == 300:
                local["self"].save(sys.argv[1] + "/model")
            if local["self"].num_timesteps == 350:
                time.sleep(2)  # so that a checkpoint is due, however fast the steps were
            if local["self"].num_timesteps == 400:
                os.kill(os.getpid(), signal.SIGKILL)
            return True

        ours, where = replaytool.compat.sb3.ReplayBuffer, {"path": sys.argv[1] + "/buffer"}
        options = {"replay_buffer_class": ours, "replay_buffer_kwargs": where}
        sb3.DQN("MlpPolicy", "CartPole-v1", **options).learn(999, watch)
    """
    assert (
        subprocess.call([sys.executable, "-c", textwrap.dedent(code), tmp_path]) == -signal.SIGKILL
    )
    model = sb3.DQN.load(tmp_path / "model", gymnasium.make("CartPole-v1"))
    kept = model.replay_buffer.size()
    assert 300 <= kept < 400
    with pytest.warns(replaytool.ReplayWarning, match=f"continues from {kept} steps"):
        model.learn(100, reset_num_timesteps=False)
    assert model.replay_buffer.size() == kept + 100


@pytest.fixture
def stock():
    return pytest.importorskip("mushroom_rl.utils.replay_memory")


def samples(count):
    from mushroom_rl.utils.frames import LazyFrames

    random = np.random.default_rng(0)
    frames = list(random.integers(256, size=(count + 4, 16, 16), dtype=np.uint8))
    stacks = [LazyFrames(frames[t : t + 4], 4) for t in range(count + 1)]
    return [
        (stacks[t], np.array([t % 3]), random.normal(), stacks[t + 1], t % 14 == 13, t % 7 == 6)
        for t in range(count)
    ]


@pytest.mark.parametrize("n_steps", [1, 3])
def test_the_same_batches_as_mushroom(stock, tmp_path, n_steps):
    memories = (
        replaytool.compat.mushroom.ReplayMemory(9, 20, tmp_path / "b"),
        stock.ReplayMemory(9, 20),
    )
    steps = iter(samples(100))
    while dataset := list(itertools.islice(steps, 5)):
        drawn = []
        for memory in memories:
            memory.add(dataset, n_steps, 0.5)
            np.random.seed(0)
            drawn.append((memory.size, memory.initialized, *memory.get(6)))
        for found, expected in zip(*drawn, strict=True):
            assert_identical(found, expected)


def test_mushrooms_priorities(stock, tmp_path):
    memory = replaytool.compat.mushroom.PrioritizedReplayMemory(2, 4, 0.5, 0.4, path=tmp_path / "b")
    assert isinstance(memory, stock.PrioritizedReplayMemory) and memory.max_priority == 1
    memory.add(samples(6), [9, 9, 1, 1, 1, 1])
    memory.update(np.array([-15.99, 3.99, 99]), np.array([2, 3, 0]))
    *columns, rows, weights = memory.get(8)
    assert rows.tolist() == [4, 5, 2, 2, 2, 2, 3, 3] and memory.max_priority == 4
    assert_array_equal(columns[0], [np.array(samples(6)[row][0]) for row in rows])
    assert_allclose(weights, np.array([1, 1, 4, 4, 4, 4, 2, 2]) ** -0.4)


@pytest.mark.parametrize("full_save", [False, True])
@pytest.mark.parametrize("is_prioritised", [False, True])
def test_a_mushroom_agent_learns_and_is_saved(
    stock, tmp_path, monkeypatch, is_prioritised, full_save
):
    import torch
    from mushroom_rl.algorithms.value import DQN
    from mushroom_rl.approximators.parametric import TorchApproximator
    from mushroom_rl.core import Agent, Core
    from mushroom_rl.environments import CartPole
    from mushroom_rl.policy import EpsGreedy

    ours, mdp, path = replaytool.compat.mushroom, CartPole(), tmp_path / "buffer"
    memory = (
        ours.PrioritizedReplayMemory(9, 50, 0.6, 0.4, path=path)
        if is_prioritised
        else ours.ReplayMemory(9, 50, path)
    )
    shapes = {"input_shape": (2,), "output_shape": (3,), "n_actions": 3}
    shapes |= {"network": import_module("q_network").QNetwork, "loss": torch.nn.functional.mse_loss}
    shapes["optimizer"] = {"class": torch.optim.Adam, "params": {"lr": 1e-3}}
    agent = DQN(
        mdp.info,
        EpsGreedy(0.5),
        TorchApproximator,
        approximator_params=shapes,
        batch_size=8,
        target_update_frequency=5,
        replay_memory=memory,
    )
    Core(agent, mdp).learn(n_steps=80, n_steps_per_fit=2, quiet=True)
    agent.save(tmp_path / "agent.msh", full_save=full_save)
    # MushroomRL saves whole networks, which PyTorch no longer loads by default.
    monkeypatch.setattr(torch, "load", partial(torch.load, weights_only=False))
    loaded = Agent.load(tmp_path / "agent.msh")._replay_memory
    assert loaded.size == 50 and loaded.get(5)[0].shape == (5, 2)


def test_n_step_returns_do_not_guess_gamma(sb3, tmp_path):
    with pytest.raises(ArgumentError, match="n_steps=3.*gamma"):
        replaytool.compat.sb3.ReplayBuffer(9, *[spaces.Discrete(2)] * 2, path=tmp_path, n_steps=3)


@pytest.mark.parametrize(
    "space",
    [
        spaces.Box(0, 9, ()),
        spaces.Dict({"": spaces.Discrete(9), "x": spaces.Box(0, 9, ())}),
        spaces.Dict({"a": spaces.Discrete(9), "a/b": spaces.Box(0, 9, (2,))}),
    ],
)
@pytest.mark.parametrize("n_envs", [1, 8])
def test_unusual_spaces_give_back_what_was_added(sb3, space, n_envs):
    from gymnasium.vector.utils import batch_space

    buffer = replaytool.compat.sb3.ReplayBuffer(16, space, spaces.Discrete(8), n_envs=n_envs)
    observations, zeros = batch_space(space, n_envs), np.zeros(n_envs)
    observations.seed(0)
    added = observations.sample()
    buffer.add(observations.sample(), added, np.arange(n_envs), zeros, zeros, [{}] * n_envs)
    batch = buffer.sample(5)
    found = batch.next_observations
    for key in added if isinstance(added, dict) else [...]:
        assert_array_equal(found[key].ravel(), added[key][batch.actions.numpy()].ravel())


@pytest.mark.parametrize("is_ours", [False, True])
def test_a_converted_buffer_says_what_its_actions_and_endings_mean(
    sb3, tmp_path, converted, is_ours
):
    from stable_baselines3.common import buffers

    both = spaces.Box(0, 1, (3,)), spaces.Box(-2, 2, (1,))
    if is_ours:
        buffer = replaytool.compat.sb3.ReplayBuffer(
            9, *both, handle_timeout_termination=False, path=tmp_path / "a"
        )
    else:
        buffer = buffers.ReplayBuffer(9, *both, handle_timeout_termination=False)
    buffer.add(np.zeros((1, 3)), np.ones((1, 3)), np.ones((1, 1)), [0], [True], [{}])
    (tmp_path / "a.pkl").write_bytes(pickle.dumps(buffer))
    store = converted(tmp_path / ("a" if is_ours else "a.pkl"))
    assert store.episodes[0].metadata["action_high"] == [2]
    assert {"stable-baselines-scaled-actions", "stable-baselines-no-timeouts"} <= set(codes(store))


def test_mushrooms_memories_need_no_path(stock):
    from replaytool.compat.mushroom import PrioritizedReplayMemory, ReplayMemory

    plain, prioritised = ReplayMemory(1, 9), PrioritizedReplayMemory(1, 9, 0.6, 0.4)
    plain.add(samples(5))
    prioritised.add(samples(5), np.ones(5))
    assert plain.copy().size == prioritised.copy().size == 5


def test_a_mushroom_memory_that_ignores_old_steps_still_does_after_a_save(stock, tmp_path):
    from replaytool.compat.mushroom import ReplayMemory

    old = ReplayMemory(1, 9, tmp_path / "buffer")
    old.add(samples(5))
    old.buffer.close()
    new = ReplayMemory(1, 9, tmp_path / "buffer", resume=False)
    for size in (0, 2):
        new.add(samples(size))
        new.save(tmp_path / "memory.msh")
        assert ReplayMemory.load(tmp_path / "memory.msh").size == size
