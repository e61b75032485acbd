"""Builds a saved model's networks from its card, and fills them with its weights."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor, nn

from histodg.algorithms import ALGORITHMS, Algorithm
from histodg.deploy.card import ModelCard
from histodg.deploy.members import Member
from histodg.embedding.embedder import Embedder
from histodg.errors import UserError
from histodg.models import Backbone, empty_backbone
from histodg.models.adapter import Adapter
from histodg.models.pooling import POOLINGS, Pooling
from histodg.models.probe import probe_encoder
from histodg.targets import Classes


def member_prefix(number: int) -> str:
    """Returns the prefix of an ensemble member's weight names, which is empty for the first."""
    return f"member-{number}." if number else ""


def frozen_prefix(number: int) -> str:
    """Returns the prefix of a frozen backbone's weight names. Several members may share one."""
    return f"frozen-{number}." if number else "frozen."


class Networks(nn.Module):
    """Maps N × size × size × 3 bytes to logits, through the ensemble and its calibration.

    If the target is a grade, the logits are the logarithms of the grades' probabilities. If it is a
    number or survival, the output is the members' mean prediction.
    """

    shares: Tensor
    offsets: Tensor | None

    def __init__(
        self, card: ModelCard, weights: Mapping[str, Tensor], precision: torch.dtype = torch.float32
    ) -> None:
        """Builds and loads the networks. A backbone computes in `precision`, others in float32."""
        super().__init__()
        members, self._reads = card.members, card.frozen_numbers
        shared = {n: m for m, n in zip(members, self._reads, strict=True) if n is not None}
        self.frozen: Sequence[Backbone] = nn.ModuleList(  # type: ignore[assignment]
            _empty_backbone(member) for member in shared.values()
        )
        self._widths = [backbone.features for backbone in self.frozen]
        if card.bags and not card.bags.holds_encoder:
            self._widths, self._reads = [card.bags.width], [0] * len(members)
        self.members: Sequence[Algorithm] = nn.ModuleList(  # type: ignore[assignment]
            _empty_member(member, None if n is None else self._widths[n], card.bags is not None)
            for member, n in zip(members, self._reads, strict=True)
        )
        self.embedders = [Embedder(backbone, precision) for backbone in self.frozen]
        self._fine_tuned = [
            (network, Embedder(network.backbone, precision))
            for network in self.members
            if isinstance(network.backbone, Backbone)
        ]
        self.targets = [member.target for member in members]
        shares = torch.tensor([member.weight for member in members])
        self.register_buffer("shares", shares / shares.sum(), persistent=False)
        adjusted = card.recalibration
        offsets = torch.tensor(adjusted.offsets) if adjusted else None
        self.register_buffer("offsets", offsets, persistent=False)
        self.slope = adjusted.slope if adjusted else 1.0
        self.temperature = card.calibration.temperature if card.calibration else 1.0
        self._load(dict(weights), card.name)
        self.eval()

    @property
    def backbone(self) -> Backbone:
        """Returns the first member's backbone, whose features the shift detector knows."""
        backbone = self.members[0].backbone if self._reads[0] is None else self.frozen[0]
        assert isinstance(backbone, Backbone)
        return backbone

    def settle(self, pixels: Tensor) -> None:
        """Lets each backbone take its fastest path that agrees with float32 on these pixels."""
        for embedder in self.embedders:
            embedder.settle(pixels)
        for network, embedder in self._fine_tuned:
            embedder.settle(pixels)
            network.precision = embedder.autocast

    def forward(self, pixels: Tensor) -> Tensor:
        features, outputs = [embedder.forward(pixels) for embedder in self.embedders], []
        for member, number in zip(self.members, self._reads, strict=True):
            if number is None:
                assert isinstance(member.backbone, Backbone)
                outputs.append(member(member.backbone.prepare(pixels)))
            else:
                outputs.append(member(features[number]))
        return self._ensembled(outputs)

    def embed(self, pixels: Tensor) -> Tensor:
        """Returns the features of a slide's tiles, with those of each backbone side by side."""
        return torch.cat([embedder(pixels) for embedder in self.embedders], 1)

    @property
    def first_width(self) -> int:
        """The number of a bag's columns that come from the first member's backbone."""
        return self._widths[0]

    def of_bag(self, bag: Tensor) -> tuple[Tensor, Tensor | None]:
        """Returns one row of logits, and each tile's attention if a pooling weighs them."""
        by_backbone, logits, attention = bag.split(self._widths, 1), [], []
        for member, number in zip(self.members, self._reads, strict=True):
            assert isinstance(member.backbone, Pooling)
            pooled = member.backbone.whole([by_backbone[number or 0]])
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
        """Returns each member and each frozen backbone, by the prefix of its weights' names."""
        return {
            **{member_prefix(number): member for number, member in enumerate(self.members)},
            **{frozen_prefix(number): backbone for number, backbone in enumerate(self.frozen)},
        }

    def _load(self, weights: dict[str, Tensor], method: str) -> None:
        try:
            # The first member's empty prefix matches every name, so it must come last.
            for prefix, part in reversed(self._parts().items()):
                names = [name for name in weights if name.startswith(prefix)]
                part.load_state_dict({n.removeprefix(prefix): weights.pop(n) for n in names})
        except RuntimeError as error:
            raise UserError(
                f"The weights do not fit {method} as it is defined here: {str(error)[:300]} Use "
                "the versions of the plug-ins that fitted the model."
            ) from None

    def _ensembled(self, logits: Sequence[Tensor]) -> Tensor:
        """Averages the members' predictions, and calibrates them if they are of classes."""
        shares = self.shares[:, None, None]
        if not self.targets[0].has_class_logits:
            predictions = [
                target.predict(outputs.float())
                for target, outputs in zip(self.targets, logits, strict=True)
            ]
            if not isinstance(self.targets[0], Classes):
                return (shares * torch.stack(predictions)).sum(0)
            # Grades are classes without logits, so their log-probabilities stand in for those.
            logits = [probabilities.clamp_min(1e-30).log() for probabilities in predictions]
        ensembled = logits[0].float()
        if len(logits) > 1:  # The ensemble's logits are the logarithm of the mean probability.
            each = torch.stack(list(logits)).float().log_softmax(2)
            ensembled = (each + shares.log()).logsumexp(0)
        if self.offsets is not None:
            ensembled = self.slope * ensembled + self.offsets
        return ensembled / self.temperature


def _empty_backbone(member: Member) -> Backbone:
    own = member.network
    assert own
    preprocessing = own.input_size, member.spec.protocol.standardize
    return empty_backbone(own.backbone, own.blueprint, own.mean, own.std, *preprocessing)


def _empty_member(member: Member, width: int | None, of_bags: bool) -> Algorithm:
    """Builds a member as training built it. It takes `width` frozen features, or else pixels."""
    spec, method = member.spec, member.method
    assert method
    trained: nn.Module
    if width is None:
        trained = _empty_backbone(member)
    elif method.probe:
        trained = probe_encoder(width, of_bags, with_spread=bool(method.spread))
    else:
        trained = (
            POOLINGS[spec.protocol.pooling](width) if spec.protocol.pooling else Adapter(width)
        )
    assert isinstance(trained.features, int)
    return ALGORITHMS[method.rule](
        trained,
        features=trained.features,
        classes=spec.data.target.width,
        domains=spec.fold.slices,
        hparams=spec.hparams,
    )
