"""Defines what a probe has before its linear head. None of it is trained."""

import torch
from torch import Tensor, nn

from histodg.models.pooling import ROWS_AT_ONCE, JoinedBags, Pooled, Pooling


class Standardizer(nn.Module):
    """Gives each feature a mean of 0 and a deviation of 1 among the training samples."""

    centre: Tensor
    spread: Tensor

    def __init__(self, features: int) -> None:
        super().__init__()
        self.features = features
        self.register_buffer("centre", torch.zeros(features))
        self.register_buffer("spread", torch.ones(features))

    def fit(self, sample: Tensor) -> None:
        spread, self.centre = torch.std_mean(sample, 0, correction=0)
        # A feature that is silent in training must not be magnified where another domain wakes it.
        self.spread = spread.clamp_min(0.1 * spread.mean() + 1e-12)

    def forward(self, features: Tensor) -> Tensor:
        return (features - self.centre) / self.spread


def bag_statistics(bag: Tensor) -> Tensor:
    """Returns the mean and the deviation of each of a bag's D features, with the shape (2, D)."""
    # In parts, since a whole slide's rows may take a gigabyte once they are float32.
    parts = bag.split(ROWS_AT_ONCE)
    mean = torch.stack([rows.float().sum(0) for rows in parts]).sum(0) / len(bag)
    squares = torch.stack([(rows.float() - mean).square().sum(0) for rows in parts]).sum(0)
    return torch.stack([mean, (squares / len(bag)).sqrt()])


class BagStatistics(Pooling):
    """Describes a bag by the mean of its rows and, `with_spread`, by their deviation too."""

    def __init__(self, inputs: int, with_spread: bool) -> None:
        super().__init__(inputs)
        self.features = inputs * (2 if with_spread else 1)
        self.standardizer = Standardizer(self.features)

    def pool_joined(self, bags: JoinedBags) -> Pooled:
        each = [bag_statistics(bag) for bag in bags.rows.split(bags.present.sum(1).tolist())]
        return Pooled(self.standardizer(torch.stack(each).flatten(1)[:, : self.features]))


def probe_encoder(inputs: int, of_bags: bool, with_spread: bool) -> Standardizer | BagStatistics:
    """Returns what lies between `inputs` features and a probe's head, ready to be fitted."""
    return BagStatistics(inputs, with_spread) if of_bags else Standardizer(inputs)
