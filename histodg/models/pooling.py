"""Pools a bag's rows into one feature vector. On bags, the rules train this as their backbone.

Shapes: B bags, padded to N rows or joined to R in all, of D values each, and F pooled features.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import ClassVar, NamedTuple, TypeVar

import numpy as np
import torch
from torch import Tensor, nn

from histodg._util.registry import Registry
from histodg.errors import UserError

MARKS = 2**16
"""A batch is (B, N, D + 1). Its last column is 0 for padding, and otherwise a random mark from 1 to
this, which decides the row's dropout: the same on whichever process the bag lands."""

WIDEST, NARROWEST = 512, 64
DROPOUT = 0.25
ROWS_AT_ONCE = 8192


class Pooled(NamedTuple):
    """Holds what a pooling makes of one bag, or of several."""

    features: Tensor
    """These have the shape (F,) for one bag, or (B, F) for several."""
    attention: Tensor | None = None
    """This is each row's share of its bag, (R,), for heat maps, or None if no rows are weighed."""


@dataclass(frozen=True)
class JoinedBags:
    """Holds several bags end to end, without padding."""

    rows: Tensor  # (R, D), as they are stored
    present: Tensor  # (B, N): where those rows would lie in a padded batch
    marks: Tensor | None = None  # (R,), in training


class Pooling(nn.Module):
    """Turns a bag into one vector. A subclass adds its layers in `build`, and overrides `pool`."""

    version: ClassVar[int] = 1
    centre: Tensor
    spread: Tensor

    def __init__(self, inputs: int) -> None:
        super().__init__()
        self.inputs = inputs
        self.features = min(max(inputs, NARROWEST), WIDEST)
        self.register_buffer("centre", torch.zeros(inputs))
        self.register_buffer("spread", torch.ones(inputs))
        self.build()

    # What a pooling overrides.

    def build(self) -> None:
        """Adds the layers from `self.inputs` values to `self.features`, which it may change."""

    def pool(self, bag: Tensor) -> Pooled:
        """Pools one bag, given as standardized rows of `self.inputs` values, without padding."""
        raise NotImplementedError(f"{type(self).__name__} must define pool(self, bag).")

    def pool_joined(self, bags: JoinedBags) -> Pooled:
        """Pools each bag with `pool`. Override this instead to treat all bags in one pass."""
        sizes = bags.present.sum(1).tolist()
        marks = [] if bags.marks is None else bags.marks.cpu().split(sizes)
        parts = []
        for number, rows in enumerate(bags.rows.split(sizes)):
            with torch.random.fork_rng([rows.device] if rows.is_cuda else []):
                if marks:
                    _seed(int(marks[number][0]) * MARKS + int(marks[number][-1]), rows.device)
                parts.append(self._checked(self.pool(self.standardized(rows)), len(rows)))
        attention = [part.attention for part in parts if part.attention is not None]
        features = torch.stack([part.features for part in parts])
        return Pooled(features, torch.cat(attention) if attention else None)

    # What training and prediction call.

    def standardize_by(self, rows: Tensor) -> None:
        """Takes each feature's mean and spread from `rows`, which must be of training bags only."""
        spread, self.centre = torch.std_mean(rows.float(), 0, correction=0)
        # A feature that is silent in training must not be magnified where another domain wakes it.
        self.spread = spread.clamp_min(0.1 * spread.mean() + 1e-12)

    def standardized(self, rows: Tensor) -> Tensor:
        return (rows.to(self.centre.dtype) - self.centre).div_(self.spread)

    def forward(self, bags: Tensor) -> Tensor:
        """Pools a padded batch. Input of shape (B, F) is pooled already, and passes through."""
        if bags.ndim == 2:
            return bags
        marks = bags[..., -1]
        if marks.frac().any():
            raise UserError(
                "The rule changed its input, but the rows of two bags do not line up. Change the "
                "result of `self.features` instead, or set `needs_pixels = True` on the rule."
            )
        present = marks != 0
        # A process without a share of the batch is given one bag of zeros.
        present[:, 0] = True
        rows = bags.flatten(0, 1)
        if not present.all():
            rows = rows.index_select(0, present.flatten().nonzero()[:, 0])
        joined = JoinedBags(rows[:, :-1], present, rows[:, -1].long() if self.training else None)
        return self.pool_joined(joined).features

    @torch.no_grad()
    def whole(self, bags: Sequence[Tensor]) -> Pooled:
        """Pools whole bags without dropout. Each is (rows, D), of any size, type and device."""
        sizes = torch.tensor([len(bag) for bag in bags])
        present = torch.arange(int(sizes.max())) < sizes[:, None]
        rows = bags[0] if len(bags) == 1 else torch.cat(list(bags))
        training, device = self.training, self.centre.device
        try:
            return self.eval().pool_joined(JoinedBags(rows.to(device), present.to(device)))
        finally:
            self.train(training)

    def _checked(self, pooled: Pooled, rows: int) -> Pooled:
        if (
            isinstance(pooled, Pooled)
            and pooled.features.shape == (self.features,)
            and (pooled.attention is None or pooled.attention.shape == (rows,))
        ):
            return pooled
        raise UserError(
            f"{type(self).__name__}.pool must return Pooled(features, attention), with a vector "
            f"of self.features ({self.features}) values, and one weight for each row or None."
        )


def _seed(seed: int, device: torch.device) -> None:
    # The CPU's generator reads only 32 bits of a seed.
    torch.default_generator.manual_seed(seed % 2**32)
    if device.type == "cuda":
        torch.cuda.default_generators[device.index or 0].manual_seed(seed)


POOLINGS: Registry[type[Pooling]] = Registry("pooling")

Kind = TypeVar("Kind", bound=type[Pooling])


def pooling(name: str) -> Callable[[Kind], Kind]:
    """Returns a class decorator that makes a Pooling available as `train.pooling`."""
    if not isinstance(name, str):
        raise UserError('A pooling needs a name. Write @pooling("my_pooling").')

    def add(kind: Kind) -> Kind:
        if not (isinstance(kind, type) and issubclass(kind, Pooling)):
            raise UserError(f"The pooling {name} must subclass histodg.models.pooling.Pooling.")
        POOLINGS.add(name, kind)
        return kind

    return add


@pooling("mean")
class MeanPooling(Pooling):
    """Takes the mean of the rows, after one layer with dropout."""

    masks: Tensor

    def build(self) -> None:
        self.layer = nn.Linear(self.inputs, self.features)
        # A row's mask is the stretch of this that starts at its mark, so no step draws any.
        kept = np.random.default_rng(0).random(MARKS + self.features) >= DROPOUT
        self.register_buffer("masks", torch.tensor(kept / (1 - DROPOUT)).float(), persistent=False)

    def weigh(self, hidden: Tensor, present: Tensor) -> Tensor | None:
        """Returns each row's share of its bag, or None for equal shares."""
        return None

    def pool_joined(self, bags: JoinedBags) -> Pooled:
        # In parts, since a whole slide's rows may take a gigabyte once they are float32.
        parts = [self.layer(self.standardized(rows)) for rows in bags.rows.split(ROWS_AT_ONCE)]
        hidden = (parts[0] if len(parts) == 1 else torch.cat(parts)).relu_()
        if bags.marks is not None:
            hidden = hidden * self.masks.unfold(0, self.features, 1).index_select(0, bags.marks)
        attention = self.weigh(hidden, bags.present)
        count, longest = bags.present.shape
        if longest == 1:
            return Pooled(hidden, attention)
        sums = hidden.new_zeros(count, self.features)
        owners = bags.present.nonzero()[:, 0]
        if attention is None:
            return Pooled(sums.index_add(0, owners, hidden) / bags.present.sum(1, keepdim=True))
        return Pooled(sums.index_add(0, owners, hidden * attention[:, None]), attention)


@pooling("attention")
class AttentionPooling(MeanPooling):
    """Weighs the rows by gated attention (Ilse 2018), at CLAM's sizes."""

    def build(self) -> None:
        super().build()
        gates = self.features // 2
        self.signal = nn.Linear(self.features, gates)
        self.gate = nn.Linear(self.features, gates)
        self.score = nn.Linear(gates, 1, bias=False)

    def weigh(self, hidden: Tensor, present: Tensor) -> Tensor:
        if present.shape[1] == 1:
            return hidden.new_ones(len(hidden))
        scores = self.score(self.signal(hidden).tanh_() * self.gate(hidden).sigmoid_())[:, 0]
        padded = scores.new_full(present.shape, -torch.inf).masked_scatter(present, scores)
        weights: Tensor = padded.softmax(1)[present]
        return weights
