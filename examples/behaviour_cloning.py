"""Behaviour cloning with a recurrent policy: predict the camera from what the player has seen.

replaytool demo replaytool-demo
python examples/behaviour_cloning.py replaytool-demo/demo.zarr
"""

import sys

import torch
from torch import Tensor, nn

from replaytool import open_store

LANES, STEPS, HIDDEN, EPOCHS = 4, 16, 64, 15


class Policy(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.see = nn.Sequential(
            nn.Conv2d(3, 8, 8, stride=4),
            nn.ReLU(),
            nn.Flatten(),
            nn.Linear(8 * 15 * 15, HIDDEN),
            nn.LayerNorm(HIDDEN),
        )
        self.remember = nn.GRUCell(HIDDEN, HIDDEN)
        self.act = nn.Linear(HIDDEN, 2)

    def forward(self, frames: Tensor, is_first: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
        pixels = frames.flatten(0, 1).permute(0, 3, 1, 2) / 255 - 0.5
        seen, states = self.see(pixels).unflatten(0, frames.shape[:2]), []
        for t in range(frames.shape[1]):
            state = self.remember(seen[:, t], state * ~is_first[:, t, None])  # forget at a start
            states.append(state)
        return self.act(torch.stack(states, 1)), state


def main(path: str) -> None:
    torch.manual_seed(0)
    store, policy = open_store(path), Policy()
    optimiser = torch.optim.Adam(policy.parameters(), 1e-3)
    lanes = store.lanes(LANES, STEPS, fields=["observation/pov", "action/camera"])
    for epoch in range(EPOCHS):
        state, total = torch.zeros(LANES, HIDDEN), 0.0
        for arrays in lanes:
            batch = {name: torch.from_numpy(values) for name, values in arrays.items()}
            # Row b continues row b of the batch before, so the state carries over.
            predicted, state = policy(batch["observation/pov"], batch["is_first"], state.detach())
            errors = (predicted - batch["action/camera"]).square().sum(-1)[batch["mask"]]
            optimiser.zero_grad()
            errors.mean().backward()
            optimiser.step()
            total += errors.sum().item()
        print(f"epoch {epoch}: loss {total / store.num_steps:.3f}")


if __name__ == "__main__":
    main(sys.argv[1])
