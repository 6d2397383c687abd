"""A small Decision Transformer, on a store with one observation and a discrete action.

python examples/decision_transformer.py cartpole.zarr  # which offline_q_learning.py records
"""

import itertools
import sys

import torch
from torch import Tensor, nn

from replaytool import normalize, open_store

CONTEXT, WIDTH, HEADS, RETURN_SCALE = 20, 32, 2, 100


class DecisionTransformer(nn.Module):
    def __init__(self, inputs: int, actions: int, longest: int) -> None:
        super().__init__()
        self.goal, self.see = nn.Linear(1, WIDTH), nn.Linear(inputs, WIDTH)
        self.act, self.time = nn.Embedding(actions, WIDTH), nn.Embedding(longest, WIDTH)
        self.layer = nn.TransformerEncoderLayer(WIDTH, HEADS, 4 * WIDTH, 0.0, batch_first=True)
        self.choose = nn.Linear(WIDTH, actions)

    def forward(self, batch: dict[str, Tensor]) -> Tensor:
        goals = self.goal(batch["return_to_go"].float()[..., None] / RETURN_SCALE)
        tokens = torch.stack([goals, self.see(batch["observation"]), self.act(batch["action"])], 2)
        tokens = (tokens + self.time(batch["step_index"])[:, :, None]).flatten(1, 2)
        # A token sees itself, and the real ones before it.
        earlier = torch.ones(3 * CONTEXT, 3 * CONTEXT, dtype=torch.bool).tril(-1)
        seen = (
            earlier & batch["mask"].repeat_interleave(3, 1)[:, None] | torch.eye(3 * CONTEXT).bool()
        )
        outputs = self.layer(tokens, ~seen.repeat_interleave(HEADS, 0))
        _, at_observations, _ = outputs.unflatten(1, (CONTEXT, 3)).unbind(2)
        return self.choose(at_observations)


def main(path: str) -> None:
    torch.manual_seed(0)
    store = open_store(path)
    statistics, longest = store.statistics("observation"), max(map(len, store.episodes))
    inputs, actions = store.fields["observation"].shape[0], store.metadata["action_space"]["n"]
    model = DecisionTransformer(inputs, actions, longest)
    optimiser = torch.optim.AdamW(model.parameters(), 3e-3)
    fields = ["observation", "action", "return_to_go", "step_index"]
    windows = store.sequences(CONTEXT, fields=fields, pad=(CONTEXT - 1, 0), fill="zero")
    returns = [episode.total_reward for episode in store.episodes]
    losses = []
    for arrays in itertools.islice(windows.batches(64, epochs=None, weights=returns), 400):
        batch = {k: torch.from_numpy(v) for k, v in normalize(arrays, statistics).items()}
        real = batch["mask"]
        loss = nn.functional.cross_entropy(model(batch)[real], batch["action"][real])
        optimiser.zero_grad()
        loss.backward()
        optimiser.step()
        losses.append(loss.item())
    print(f"first loss: {sum(losses[:20]) / 20:.3f}\nlast loss: {sum(losses[-20:]) / 20:.3f}")


if __name__ == "__main__":
    main(sys.argv[1])
