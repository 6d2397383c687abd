"""Predict a robot's next eight actions from all its cameras, while a DataLoader's worker decodes.

python examples/action_chunks.py robot.zarr [another_robot.zarr ...]

Several stores are mixed in equal shares. Cameras with the same name must have the same size.
"""

import itertools
import sys
from functools import partial

import torch
from torch import nn
from torch.utils.data import DataLoader

from replaytool import mix, normalize, open_store
from replaytool.compat.torch import BatchDataset

CHUNK, BATCH, STEPS, SIDE = 8, 16, 100, 32


def cameras(fields):
    return [name for name, f in fields.items() if f.dtype == "uint8" and f.shape[2:] == (3,)]


def actions(fields):
    return [
        name for name, f in fields.items() if name.split("/")[0] == "action" and not f.categories
    ]


def chunks(store):
    offsets = dict.fromkeys(actions(store.fields), range(CHUNK))
    return store.sequences(1, fields=cameras(store.fields), offsets=offsets)


def prepare(arrays, views, parts, statistics):
    """Return small images, the action's parts side by side, and which of their values are real."""
    batch = {key: torch.from_numpy(v) for key, v in normalize(arrays, statistics).items()}
    images = [batch[name][:, 0].permute(0, 3, 1, 2).float() / 255 for name in views]
    images = [nn.functional.adaptive_avg_pool2d(image, SIDE) for image in images]
    targets, masks = [], []
    for name in parts:
        targets.append(batch[name].float().reshape(BATCH, CHUNK, -1))
        # A chunk may reach past its episode's end, and a robot may lack a part or some joints.
        present = batch.get(f"present/{name}", torch.ones(BATCH, dtype=torch.bool))
        mask = batch[f"mask/{name}"][:, :, None] & present.reshape(BATCH, 1, -1)
        masks.append(mask.expand_as(targets[-1]))
    return torch.cat(images, 1), torch.cat(targets, 2), torch.cat(masks, 2)


def main(*paths: str) -> None:
    torch.manual_seed(0)
    torch.set_num_threads(1)  # the policy is tiny, so leave the other cores to the worker
    mixed = mix([chunks(open_store(path)) for path in paths], pad=True)
    views, parts = cameras(mixed.fields), actions(mixed.fields)
    transform = partial(prepare, views=views, parts=parts, statistics=mixed.statistics(parts))
    dataset = BatchDataset(mixed.batches(BATCH), transform)
    width = sum(torch.Size(mixed.fields[name].shape).numel() for name in parts)
    policy = nn.Sequential(
        nn.Conv2d(3 * len(views), 16, 4, stride=4),
        nn.GroupNorm(1, 16),
        nn.ReLU(),
        nn.Flatten(),
        nn.Linear(SIDE * SIDE, 128),
        nn.ReLU(),
        nn.Linear(128, CHUNK * width),
        nn.Unflatten(1, (CHUNK, width)),
    )
    optimiser, losses = torch.optim.Adam(policy.parameters(), 1e-3), []
    loader = DataLoader(dataset, batch_size=None, num_workers=1)
    for images, targets, mask in itertools.islice(loader, STEPS):
        loss = (policy(images) - targets)[mask].square().mean()
        optimiser.zero_grad()
        loss.backward()
        optimiser.step()
        losses.append(loss.item())
    print(f"first loss: {sum(losses[:10]) / 10:.3f}\nlast loss: {sum(losses[-10:]) / 10:.3f}")


if __name__ == "__main__":
    main(*sys.argv[1:])
