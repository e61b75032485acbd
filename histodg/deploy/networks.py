"""Builds a saved model's networks from its card, and fills them with its weights."""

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
"""This begins the names of a frozen backbone's weights, which an ensemble's members share."""


def member_prefix(number: int) -> str:
    """Returns the prefix of an ensemble member's weight names, which is empty for the first."""
    return f"member-{number}." if number else ""


class Networks(nn.Module):
    """Maps N × size × size × 3 bytes to logits, through the ensemble and the temperature.

    If the target is a grade, the logits are the logarithms of the grades' probabilities. If it is a
    number or survival, the output is the members' mean prediction.
    """

    def __init__(
        self, card: ModelCard, weights: Mapping[str, Tensor], precision: torch.dtype = torch.float32
    ) -> None:
        """Builds and loads the networks. A backbone computes in `precision`, others in float32."""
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
        unloaded = dict(weights)
        try:
            # The first member's empty prefix matches every name, so it must come last.
            for prefix, part in reversed(self._parts().items()):
                names = [name for name in unloaded if name.startswith(prefix)]
                part.load_state_dict(
                    {name.removeprefix(prefix): unloaded.pop(name) for name in names}
                )
        except RuntimeError as error:
            raise UserError(
                f"The weights do not fit {card.spec.method} as it is defined here: "
                f"{str(error)[:300]} Use the versions of the plug-ins that fitted the model."
            ) from None
        self.eval()

    @property
    def backbone(self) -> Backbone:
        """Returns the frozen backbone, or else the first member's."""
        backbone = self.members[0].backbone if self.frozen is None else self.frozen
        assert isinstance(backbone, Backbone)
        return backbone

    def forward(self, pixels: Tensor) -> Tensor:
        inputs = self.embedder.forward(pixels) if self.embedder else self.backbone.prepare(pixels)
        return self._ensembled([member(inputs) for member in self.members])

    def of_bag(self, bag: Tensor) -> tuple[Tensor, Tensor | None]:
        """Returns one row of logits, and each tile's attention if the pooling weighs them."""
        logits, attention = [], []
        for member in self.members:
            assert isinstance(member.backbone, Pooling)
            pooled = member.backbone.whole([bag])
            logits.append(member(pooled.features))
            if pooled.attention is not None:
                attention.append(pooled.attention)
        return self._ensembled(logits), torch.stack(attention).mean(0) if attention else None

    def weights(self) -> dict[str, Tensor]:
        """Returns the weights under the names that they have in a model's file."""
        return {
            name: tensor
            for prefix, part in self._parts().items()
            for name, tensor in part.state_dict(prefix=prefix).items()
        }

    def _parts(self) -> dict[str, nn.Module]:
        """Returns each member, and any frozen backbone, by the prefix of its weights' names."""
        parts: dict[str, nn.Module] = {
            member_prefix(number): member for number, member in enumerate(self.members)
        }
        if self.frozen is not None:
            parts[FROZEN_PREFIX] = self.frozen
        return parts

    def _ensembled(self, logits: Sequence[Tensor]) -> Tensor:
        """Averages the members' predictions, and applies the temperature if they are of classes."""
        if not self.targets[0].has_class_logits:
            predictions = [
                target.predict(outputs.float())
                for target, outputs in zip(self.targets, logits, strict=True)
            ]
            if not isinstance(self.targets[0], Classes):
                return torch.stack(predictions).mean(0)
            # Grades are classes without logits, so their log-probabilities stand in for those.
            logits = [probabilities.clamp_min(1e-30).log() for probabilities in predictions]
        ensembled = logits[0].float()
        if len(logits) > 1:  # The ensemble's logits are the logarithm of the mean probability.
            ensembled = torch.stack(list(logits)).float().log_softmax(2).logsumexp(0)
            ensembled = ensembled - math.log(len(logits))
        return ensembled / self.temperature


def _empty_backbone(card: ModelCard) -> Backbone:
    preprocessing = card.input_size, card.spec.protocol.standardize
    return empty_backbone(card.backbone, card.blueprint, card.mean, card.std, *preprocessing)


def _empty_member(card: ModelCard, spec: RunSpec, frozen: Backbone | None) -> Algorithm:
    """Builds one member of the ensemble as training built it, ready to be given its weights."""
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
