"""Defines the rules that perturb the images or the features."""

from collections.abc import Mapping

import torch
from torch import Tensor, nn
from torch.nn.functional import mse_loss

from histodg.algorithms.base import (
    Algorithm,
    Outputs,
    Terms,
    register,
    sample_losses,
    space,
    take,
)
from histodg.algorithms.engine import Adam
from histodg.hyperparameters import Hyperparameter, pow10, uniform
from histodg.models.pooling import Pooling

FAMILY = "regularizing"


@register("Mixup")
class Mixup(Algorithm):
    """Trains on blends of images from two domains."""

    family, paper = FAMILY, "Yan 2020"
    needs_classes = False
    needs_two_domains = True
    hyperparameters = space(alpha=Hyperparameter(0.2, pow10(-1, 1), least=1e-6))

    def update(self, images: Tensor, labels: Tensor) -> Terms:
        order = self.random.permutation(self.domains)
        blends = [
            (a, b, self.random.beta(self.hp.alpha, self.hp.alpha))
            for a, b in zip(order, order[1:] + order[:1], strict=True)
        ]
        # The rows of two bags do not line up, so bags are blended once they are pooled.
        pools = isinstance(self.backbone, Pooling)
        inputs = self.features(images) if pools else images
        mixed = torch.stack([inputs[b].lerp(inputs[a], m) for a, b, m in blends])
        features = mixed if pools else self.features(mixed)
        losses = [
            m * self.target_loss(logits, labels[a]) + (1 - m) * self.target_loss(logits, labels[b])
            for logits, (a, b, m) in zip(self.classify(features), blends, strict=True)
        ]
        loss = torch.stack(losses).mean()
        self.minimize(loss)
        return {"loss": loss}


@register("RSC")
class RSC(Algorithm):
    """Representation self-challenging: hides the features that the head relies on most."""

    family, paper = FAMILY, "Huang 2020"
    capturable = True
    hyperparameters = space(
        feature_drop=Hyperparameter(1 / 3, uniform(0, 0.5), most=0.99),
        sample_drop=Hyperparameter(1 / 3, uniform(0, 0.5), most=1),
    )

    def objective(self, out: Outputs) -> Terms:
        with torch.no_grad():
            # A linear head's logit has its row of weights as gradient, whatever the sample.
            slopes = self.head.weight
            below = slopes < slopes.quantile(1 - self.hp.feature_drop, 1, keepdim=True)
            # A head that starts at zero relies on nothing, and with all hidden would never learn.
            weak = (below | ~slopes.any(1, keepdim=True))[out.labels]
            drop = out.logits.softmax(-1) - self.classify(out.features * weak).softmax(-1)
            change = drop.gather(-1, out.labels[..., None])
            spared = change < change.quantile(1 - self.hp.sample_drop)
        logits = self.classify(out.features * (weak | spared))
        return {"loss": sample_losses(logits, out.labels).mean(), "risk": out.risk}


@register("SelfReg")
class SelfReg(Algorithm):
    """Pulls together the features, and the logits, of samples of one class.

    The projector is trained, unless `train_projector` is false; DomainBed's never is.
    """

    family, paper = FAMILY, "Kim 2021"
    hyperparameters = space(train_projector=Hyperparameter(True))

    def build(self) -> None:
        width = self.width
        hidden = width if width == 2048 else 2 * width
        self.projector = nn.Sequential(
            *(nn.Linear(width, hidden), nn.BatchNorm1d(hidden), nn.ReLU()),
            *(nn.Linear(hidden, hidden), nn.BatchNorm1d(hidden), nn.ReLU()),
            *(nn.Linear(hidden, width), nn.BatchNorm1d(width)),
        ).requires_grad_(self.hp.train_projector)

    def objective(self, out: Outputs) -> Terms:
        z, o = out.features.flatten(0, 1), out.logits.flatten(0, 1)
        p = self.projector(z)
        m = self.random.beta(0.5, 0.5)
        first, second = self._partners(self.label_list)
        o1, o2, p1, p2 = take(o, first), take(o, second), take(p, first), take(p, second)
        single = mse_loss(o, o1) + 0.3 * mse_loss(z, p1)
        blended = mse_loss(o, o2.lerp(o1, m)) + 0.3 * mse_loss(z, p2.lerp(p1, m))
        return out.penalized(out.risk.detach().clamp_max(1), m * single + (1 - m) * blended)

    def _partners(self, labels: list[int]) -> tuple[list[int], list[int]]:
        """Picks two random samples of the same class for each sample."""
        first, second = [0] * len(labels), [0] * len(labels)
        for label in sorted(set(labels)):
            members = [i for i, other in enumerate(labels) if other == label]
            for partners in (first, second):
                for i, j in zip(members, self.random.permutation(len(members)), strict=True):
                    partners[i] = members[j]
        return first, second


@register("SagNet")
class SagNet(Algorithm):
    """Separates content from style (a feature vector's mean and variance), and trusts content."""

    family, paper = FAMILY, "Nam 2021"
    hyperparameters = space(adversarial_weight=Hyperparameter(0.1, pow10(-2, 1)))

    def build(self) -> None:
        self.style_head = nn.Linear(self.width, self.classes)

    def optimizers(self) -> Mapping[str, Adam]:
        return {name: Adam([module]) for name, module in self.named_children()}

    def update(self, images: Tensor, labels: Tensor) -> Terms:
        y = labels.flatten()
        z = self._with_mixed_style(self.features(images).flatten(0, 1))
        loss = sample_losses(self.head(z), y).mean()
        self.minimize(loss, "backbone", "head")

        # The style head's step leaves the backbone alone, so one pass serves the next two steps.
        z = self.features(images).flatten(0, 1)
        style_loss = sample_losses(self.style_head(self._with_other_content(z.detach())), y).mean()
        self.minimize(style_loss, "style_head")

        confusion = -self.style_head(self._with_other_content(z)).log_softmax(1).mean()
        self.minimize(self.hp.adversarial_weight * confusion, "backbone")
        return {"loss": loss, "style_loss": style_loss, "adversarial_loss": confusion}

    def _with_mixed_style(self, z: Tensor) -> Tensor:
        content, mean, variance = _separate(z)
        own, others = self.random.uniform(like=mean), self.random.permutation(len(z))
        mean, variance = (take(moment, others).lerp(moment, own) for moment in (mean, variance))
        return _combine(content, mean, variance)

    def _with_other_content(self, z: Tensor) -> Tensor:
        content, mean, variance = _separate(z)
        return _combine(take(content.detach(), self.random.permutation(len(z))), mean, variance)


def _separate(z: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Splits each feature vector into its content and its style, which is its mean and variance."""
    variance, mean = torch.var_mean(z, 1, keepdim=True)
    return (z - mean) / (variance + 1e-5).sqrt(), mean, variance


def _combine(content: Tensor, mean: Tensor, variance: Tensor) -> Tensor:
    return content * (variance + 1e-5).sqrt() + mean
