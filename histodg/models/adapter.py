"""Defines the small network that the rules train in the place of a frozen backbone."""

import torch
from torch import Tensor, nn

WIDTH = 128


class Adapter(nn.Module):
    """Standardizes a frozen backbone's features, and maps them to the ones that a rule shapes."""

    centre: Tensor
    spread: Tensor

    def __init__(self, inputs: int) -> None:
        super().__init__()
        self.features = WIDTH
        self.register_buffer("centre", torch.zeros(inputs))
        self.register_buffer("spread", torch.ones(inputs))
        self.layer = nn.Linear(inputs, WIDTH)

    @classmethod
    def standardizing(cls, sample: Tensor) -> "Adapter":
        """Returns an adapter that standardizes by `sample`, which holds training patches only."""
        adapter = cls(sample.shape[1])
        spread, adapter.centre = torch.std_mean(sample, 0)
        # A feature that is silent in training must not be magnified where another domain wakes it.
        adapter.spread = spread.clamp_min(0.1 * spread.mean() + 1e-12)
        return adapter

    def forward(self, features: Tensor) -> Tensor:
        return torch.relu(self.layer((features - self.centre) / self.spread))
