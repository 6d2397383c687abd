"""Offline Q-learning: record a random policy on CartPole, and learn a good one from the store.

python examples/offline_q_learning.py cartpole.zarr
"""

import copy
import itertools
import sys

import gymnasium
import torch
from torch import nn

from replaytool import open_store
from replaytool.compat.gymnasium import RecordEpisodes


def record(path: str) -> None:
    with RecordEpisodes(gymnasium.make("CartPole-v1"), path, overwrite=True) as env:
        env.action_space.seed(0)
        for seed in range(1000):
            env.reset(seed=seed)
            while not any(env.step(env.action_space.sample())[2:4]):
                pass


def learn(path: str) -> nn.Module:
    store = open_store(path)
    inputs, actions = store.fields["observation"].shape[0], store.metadata["action_space"]["n"]
    q = nn.Sequential(
        nn.Linear(inputs, 64), nn.Tanh(), nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, actions)
    )
    target, optimiser = copy.deepcopy(q), torch.optim.Adam(q.parameters(), 2e-3)
    batches = store.transitions(n_step=3, gamma=0.95).batches(256, epochs=None)
    for step, arrays in enumerate(itertools.islice(batches, 3000)):
        batch = {name: torch.from_numpy(values) for name, values in arrays.items()}
        with torch.no_grad():
            value = target(batch["next_observation"]).amax(1)
            wanted = (batch["reward"] + batch["discount"] * value).float()
        taken = q(batch["observation"]).gather(1, batch["action"][:, None]).squeeze(1)
        optimiser.zero_grad()
        nn.functional.huber_loss(taken, wanted).backward()
        optimiser.step()
        if step % 100 == 0:
            target.load_state_dict(q.state_dict())
    return q


def mean_return(q: nn.Module) -> float:
    env = gymnasium.wrappers.RecordEpisodeStatistics(gymnasium.make("CartPole-v1"))
    for seed in range(10):
        observation, ending = env.reset(seed=seed)[0], [False]
        while not any(ending):
            observation, _, *ending, _ = env.step(q(torch.from_numpy(observation)).argmax().item())
    return sum(env.return_queue) / len(env.return_queue)


if __name__ == "__main__":
    torch.manual_seed(0)
    record(sys.argv[1])
    print(f"recorded: {open_store(sys.argv[1]).summary()['returns']['mean']:.0f}")
    print(f"learnt: {mean_return(learn(sys.argv[1])):.0f}")
