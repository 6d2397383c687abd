"""A network as MushroomRL's DQN wants it, in a module of its own so that it can be saved."""

from torch import nn


class QNetwork(nn.Linear):
    def __init__(self, input_shape, output_shape, **ignored):
        super().__init__(input_shape[0], output_shape[0])

    def forward(self, state, action=None):
        values = super().forward(state.float())
        return values if action is None else values.gather(1, action.long()).squeeze(1)
