"""The network that an export holds, and the check that the export answers as it does."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

import numpy as np
import torch
from scipy.special import logit
from torch import Tensor, nn
from torch.nn import functional

from histodg.deploy.card import ModelCard
from histodg.deploy.model import Model
from histodg.deploy.networks import Networks
from histodg.errors import UserError
from histodg.models import Backbone
from histodg.models.input_size import interpolate_positions_once

TOLERANCE = 1e-4
"""How far an export's probability may lie from the model's."""


class Portable(nn.Module):
    """A copy of a model's classifier on the CPU, in operations that other runtimes do alike."""

    offsets: Tensor
    """Added to the logits, they make the most probable class the model's answer."""

    def __init__(self, model: Model) -> None:
        super().__init__()
        self.size = model.card.size
        self.networks = Networks(model.card, model.networks.weights()).requires_grad_(False)
        self.samples = _samples(self.size)
        self.logits = self.networks(self.samples)
        self.register_buffer("offsets", _offsets(model.card))
        for backbone in self.networks.modules():
            if isinstance(backbone, Backbone):
                interpolate_positions_once(backbone)
                if backbone.input_size and (backbone.input_size != self.size or backbone.crop < 1):
                    whole, kept = backbone.whole_and_kept()
                    backbone.resizing = _resizing(self.size, whole)[:, kept].contiguous()
        self.eval()

    def forward(self, images: Tensor) -> Tensor:
        """Turns N × 3 × size × size levels between 0 and 255 into logits, without the offsets."""
        logits: Tensor = self.networks(images.permute(0, 2, 3, 1))
        return logits

    def require_same(
        self, exported: Callable[[Tensor], Tensor], form: str, *, shifted: bool = True
    ) -> None:
        """Checks `exported`, from bytes to probabilities, on a batch and on one patch."""
        expected = (self.logits + self.offsets if shifted else self.logits).softmax(1)
        for count in (len(self.samples), 1):
            error = float((exported(self.samples[:count]) - expected[:count]).abs().max())
            if not error <= TOLERANCE:
                raise UserError(
                    f"As {form} the model's probabilities would differ by {error:.2g}, so nothing "
                    "was written. A plug-in may branch on its input's values, or look at the "
                    "other patches of a batch. Use `histodg predict`, or fit another method."
                )


@contextmanager
def converting(form: str) -> Iterator[None]:
    """Explains a converter's failure, which on a plug-in's network can be of any kind."""
    try:
        yield
    except (UserError, OSError):
        raise
    except Exception as error:
        cause: BaseException = error.__cause__ or error
        reason = next(iter(str(cause).strip().splitlines()), type(cause).__name__)
        raise UserError(
            f"The model's network cannot be expressed as {form}: {reason[:300].rstrip('.')}. Use "
            "`histodg predict`, or fit it with another backbone or method."
        ) from None


def _offsets(card: ModelCard) -> Tensor:
    """Makes the model's answer the most probable class, since QuPath knows no other rule."""
    if card.class_shares and card.threshold is None:
        return -torch.tensor(card.class_shares).log()
    offsets, positive = torch.zeros(len(card.spec.data.classes)), card.spec.data.positive_label
    if card.threshold is not None and positive is not None:
        offsets[positive] = -float(logit(np.clip(card.threshold, 1e-45, 1 - 1e-15)))
    return offsets


def _resizing(size: int, side: int) -> Tensor:
    """Returns the resizing of one axis as a matrix, because runtimes antialias differently."""
    identity = torch.eye(size)[None, None]
    return functional.interpolate(identity, (size, side), mode="bilinear", antialias=True)[0, 0]


def _samples(size: int) -> Tensor:
    """Makes up patches in about the colours of H&E, from coarse to fine."""
    generator = torch.Generator().manual_seed(0)
    noise = [torch.rand(1, 3, cells, cells, generator=generator) for cells in (2, 6, 16, size, 9)]
    shades = torch.cat([functional.interpolate(n, (size, size), mode="bilinear") for n in noise])
    return (torch.tensor([110, 60, 120]) + 130 * shades.permute(0, 2, 3, 1)).to(torch.uint8)
