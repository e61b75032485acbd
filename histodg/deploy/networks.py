"""A saved model's networks, built from its card and filled with its weights."""

import math
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor, nn

from histodg.algorithms import ALGORITHMS, Algorithm
from histodg.deploy.card import ModelCard
from histodg.embedding.embedder import Embedder
from histodg.errors import UserError
from histodg.models import Backbone, empty_backbone
from histodg.models.adapter import Adapter
from histodg.models.pooling import POOLINGS, Pooling
from histodg.runs.record import RunSpec
from histodg.targets import Classes

FROZEN_PREFIX = "frozen."
"""It begins the names of a frozen backbone's weights, which an ensemble's members share."""


def member_prefix(number: int) -> str:
    """Returns what begins the names of a member's weights. The first member's have no prefix."""
    return f"member-{number}." if number else ""


class Classifier(nn.Module):
    """Maps N × size × size × 3 bytes to logits, through the ensemble and the temperature.

    Grades get the logarithms of their probabilities. A number and survival get their predictions.
    """

    def __init__(
        self, card: ModelCard, weights: Mapping[str, Tensor], precision: torch.dtype = torch.float32
    ) -> None:
        """The backbone computes in `precision`, and all else in float32."""
        super().__init__()
        is_frozen = card.takes_pixels and (card.bags is not None or card.spec.protocol.frozen)
        self.frozen = _empty_backbone(card) if is_frozen else None
        self.members: Sequence[Algorithm] = nn.ModuleList(  # type: ignore[assignment]
            _empty_member(card, member.spec, self.frozen) for member in card.members
        )
        self.embedder = None if self.frozen is None else Embedder(self.frozen, precision)
        if card.takes_pixels and not is_frozen:
            for member in self.members:
                member.precision = precision
        self.targets = [member.target for member in card.members]
        self.temperature = card.calibration.temperature if card.calibration else 1.0
        left = dict(weights)
        try:
            # The empty prefix comes last, and takes all that is left.
            for prefix, part in reversed(self._parts().items()):
                names = [name for name in left if name.startswith(prefix)]
                part.load_state_dict({name.removeprefix(prefix): left.pop(name) for name in names})
        except RuntimeError as error:
            raise UserError(
                f"The weights do not fit {card.spec.method} as it is defined here: "
                f"{str(error)[:300]} Use the versions of the plug-ins that fitted the model."
            ) from None
        self.eval()

    @property
    def backbone(self) -> Backbone:
        """The frozen backbone, or else the first member's."""
        backbone = self.members[0].backbone if self.frozen is None else self.frozen
        assert isinstance(backbone, Backbone)
        return backbone

    def forward(self, pixels: Tensor) -> Tensor:
        inputs = self.embedder.forward(pixels) if self.embedder else self.backbone.prepare(pixels)
        return self._joined([member(inputs) for member in self.members])

    def of_bag(self, bag: Tensor) -> tuple[Tensor, Tensor | None]:
        """Returns one row of logits, and each tile's attention if the pooling weighs them."""
        logits, attention = [], []
        for member in self.members:
            assert isinstance(member.backbone, Pooling)
            pooled = member.backbone.whole([bag])
            logits.append(member(pooled.features))
            if pooled.attention is not None:
                attention.append(pooled.attention)
        return self._joined(logits), torch.stack(attention).mean(0) if attention else None

    def weights(self) -> dict[str, Tensor]:
        """Returns the weights under the names that they have in a model's file."""
        return {
            name: tensor
            for prefix, part in self._parts().items()
            for name, tensor in part.state_dict(prefix=prefix).items()
        }

    def _parts(self) -> dict[str, nn.Module]:
        parts: dict[str, nn.Module] = {
            member_prefix(number): member for number, member in enumerate(self.members)
        }
        if self.frozen is not None:
            parts[FROZEN_PREFIX] = self.frozen
        return parts

    def _joined(self, logits: Sequence[Tensor]) -> Tensor:
        if not self.targets[0].has_class_logits:
            each = [t.predict(own.float()) for t, own in zip(self.targets, logits, strict=True)]
            if not isinstance(self.targets[0], Classes):
                return torch.stack(each).mean(0)
            logits = [probabilities.clamp_min(1e-30).log() for probabilities in each]
        joined = logits[0].float()
        if len(logits) > 1:  # the logarithm of their mean probability
            joined = torch.stack(list(logits)).float().log_softmax(2).logsumexp(0)
            joined = joined - math.log(len(logits))
        return joined / self.temperature


def _empty_backbone(card: ModelCard) -> Backbone:
    sizing = card.input_size, card.spec.protocol.standardize
    return empty_backbone(card.backbone, card.blueprint, card.mean, card.std, *sizing)


def _empty_member(card: ModelCard, spec: RunSpec, frozen: Backbone | None) -> Algorithm:
    trained: Pooling | Adapter | Backbone
    if card.bags:
        assert spec.protocol.pooling
        trained = POOLINGS[spec.protocol.pooling](card.bags.width)
    else:
        trained = _empty_backbone(card) if frozen is None else Adapter(frozen.features)
    return ALGORITHMS[card.method.rule](
        trained,
        features=trained.features,
        classes=spec.data.target.width,
        domains=spec.fold.slices,
        hparams=spec.hparams,
    )
