"""An actor thread steps many environments, while a recurrent learner trains on sequences.

The learner sees only CartPole's positions and actions, and learns to predict the two velocities.
A single step does not show them, so that needs memory.

python examples/recurrent_learner.py
"""

import threading
from concurrent.futures import ThreadPoolExecutor

import gymnasium
import numpy as np
import torch
from torch import nn

from replaytool import ReplayBuffer

NUM_ENVS = 64
LENGTH = 8


def act(buffer: ReplayBuffer, has_steps: threading.Event, is_done: threading.Event) -> None:
    envs = [gymnasium.make("CartPole-v1") for _ in range(NUM_ENVS)]
    observations = np.array([env.reset(seed=seed)[0] for seed, env in enumerate(envs)])
    random = np.random.default_rng(0)
    try:
        while not is_done.wait(0.001):
            actions = random.integers(2, size=NUM_ENVS)
            results = [env.step(action)[:4] for env, action in zip(envs, actions, strict=True)]
            following, rewards, terminated, truncated = map(np.array, zip(*results, strict=True))
            buffer.add_batch(observations, actions, rewards, following, terminated, truncated)
            observations = following
            for number in np.flatnonzero(terminated | truncated):
                observations[number] = envs[number].reset()[0]
            if len(buffer) >= 4 * LENGTH * NUM_ENVS:
                has_steps.set()
    finally:
        has_steps.set()  # so that a failure here does not leave the learner waiting


def learn(buffer: ReplayBuffer) -> float:
    """Train a GRU, and return the share of the velocities' variance that it explains."""
    torch.manual_seed(0)
    memory, head = nn.GRU(3, 32, batch_first=True), nn.Linear(32, 2)
    optimiser = torch.optim.Adam([*memory.parameters(), *head.parameters()], 1e-2)
    for _ in range(400):
        batch = buffer.sample_sequences(64, LENGTH)
        positions = 10 * torch.from_numpy(batch["observation"][..., ::2])
        actions = torch.from_numpy(batch["action"][..., None]).float()
        velocities = torch.from_numpy(batch["next_observation"][:, -1, 1::2])
        states, _ = memory(torch.cat([positions, actions], -1))
        loss = (head(states[:, -1]) - velocities).square().mean()
        optimiser.zero_grad()
        loss.backward()
        optimiser.step()
    return 1 - loss.item() / velocities.var().item()


if __name__ == "__main__":
    torch.set_num_threads(1)
    has_steps, is_done = threading.Event(), threading.Event()
    with ReplayBuffer(capacity=100_000) as buffer, ThreadPoolExecutor(1) as pool:
        actor = pool.submit(act, buffer, has_steps, is_done)
        try:
            has_steps.wait()
            explained = learn(buffer)
        finally:
            is_done.set()
            actor.result()
    print(f"Share of the variance explained: {explained:.2f}")
