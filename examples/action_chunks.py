"""Predict the next eight actions from one RGB frame, on two stores that are mixed three to one.

python examples/action_chunks.py first.zarr second.zarr observation/images/top action
"""

import itertools
import sys

import torch
from torch import nn

from replaytool import mix, normalize, open_store

CHUNK = 8


def main(first: str, second: str, camera: str, action: str) -> None:
    torch.manual_seed(0)
    stores = open_store(first), open_store(second)
    chunks = [store.sequences(1, fields=camera, offsets={action: range(CHUNK)}) for store in stores]
    mixed, statistics = mix(chunks, weights=[3, 1]), stores[0].statistics([camera, action])
    [width] = mixed.fields[action].shape
    policy = nn.Sequential(
        nn.Conv2d(3, 16, 8, stride=4),
        nn.ReLU(),
        nn.AdaptiveAvgPool2d(8),
        nn.Flatten(),
        nn.Linear(16 * 8 * 8, 128),
        nn.ReLU(),
        nn.Linear(128, CHUNK * width),
        nn.Unflatten(1, (CHUNK, width)),
    )
    optimiser, losses = torch.optim.Adam(policy.parameters(), 2e-3), []
    for arrays in itertools.islice(mixed.batches(32), 200):
        batch = {k: torch.from_numpy(v) for k, v in normalize(arrays, statistics).items()}
        predicted = policy(batch[camera].squeeze(1).permute(0, 3, 1, 2))
        # A chunk may reach past its episode's end.
        loss = (predicted - batch[action])[batch[f"mask/{action}"]].square().mean()
        optimiser.zero_grad()
        loss.backward()
        optimiser.step()
        losses.append(loss.item())
    print(f"first loss: {sum(losses[:10]) / 10:.3f}\nlast loss: {sum(losses[-10:]) / 10:.3f}")


if __name__ == "__main__":
    main(*sys.argv[1:])
