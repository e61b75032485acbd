"""Defines the meta-learning and transfer rules, which rehearse the move to another domain."""

from collections.abc import Mapping
from itertools import cycle

import torch
from torch import Tensor, nn
from torch.nn.functional import linear, pad

from histodg.algorithms.base import (
    Algorithm,
    Outputs,
    Terms,
    one_hot,
    register,
    residuals,
    sample_losses,
    space,
)
from histodg.algorithms.engine import Gradients
from histodg.hyperparameters import Hyperparameter, choice, pow10, uniform

FAMILY = "meta-learning"


@register("MLDG")
class MLDG(Algorithm):
    """Asks that a step on one domain also help on another. First order.

    With two training domains it keeps one pair. DomainBed's has none, and learns nothing.
    """

    family, paper = FAMILY, "Li 2018"
    needs_classes = False
    needs_two_domains = True
    hyperparameters = space(
        beta=Hyperparameter(1.0, pow10(-1, 1)),
        meta_test_domains=Hyperparameter(2, choice(1, 2), least=1),
    )

    def update(self, images: Tensor, labels: Tensor) -> Terms:
        if self.domains == 1:
            return super().update(images, labels)
        order = self.random.permutation(self.domains)
        held = min(self.hp.meta_test_domains, self.domains - 1)
        start = _snapshot(self.weights)
        total: Gradients = {}
        losses = []
        for a, b in zip(order[:-held], cycle(order[-held:])):
            train_risk = self.domain_risk(images, labels, a)
            train_gradients = self.gradients(train_risk)
            self._first_adam_step(train_gradients)
            test_risk = self.domain_risk(images, labels, b)
            test_gradients = self.gradients(test_risk)
            for name, gradient in train_gradients.items():
                self.weights[name].detach().copy_(start[name])
                both = gradient.add_(test_gradients[name], alpha=self.hp.beta).div_(self.domains)
                total[name] = total[name].add_(both) if name in total else both
            losses.append(train_risk + self.hp.beta * test_risk)
        self.descend(total)
        return {"loss": torch.stack(losses).sum() / self.domains}

    def _first_adam_step(self, gradients: Gradients) -> None:
        """Takes a fresh Adam's first step, whose closed form needs no second optimizer."""
        head_lr = getattr(self.hp, "head_lr", self.hp.lr)
        for name, gradient in gradients.items():
            weight = self.weights[name].detach()
            slope = gradient.add(weight, alpha=self.hp.weight_decay)
            lr = head_lr if name.startswith("head.") else self.hp.lr
            weight.addcdiv_(slope, slope.abs().add_(1e-8), value=-lr)


def _snapshot(weights: Mapping[str, Tensor]) -> dict[str, Tensor]:
    return {name: weight.detach().clone() for name, weight in weights.items()}


@register("Fish")
class Fish(Algorithm):
    """Steps through the domains in turn, and keeps a fraction of the way."""

    family, paper = FAMILY, "Shi 2022"
    needs_classes = False
    capturable = True
    needs_two_domains = True
    hyperparameters = space(meta_lr=Hyperparameter(0.5, choice(0.05, 0.1, 0.5), least=1e-6))

    def update(self, images: Tensor, labels: Tensor) -> Terms:
        start = _snapshot(self.weights)
        risks = []
        for domain in range(self.domains):
            risks.append(self.domain_risk(images, labels, domain))
            self.minimize(risks[-1])
        for name, weight in self.weights.items():
            weight.detach().lerp_(start[name], 1 - self.hp.meta_lr)
        return {"loss": torch.stack(risks).mean()}


def _as_matrix(head: nn.Linear) -> Tensor:
    """Returns a copy of the head's weights, with the bias as a last column."""
    return torch.cat([head.weight, head.bias[:, None]], 1).detach()


@register("Transfer")
class Transfer(Algorithm):
    """Narrows the gap between the best and the worst domain, under the worst head nearby.

    It always trains the network. DomainBed's sampled settings train only the adversary.
    """

    family, paper = FAMILY, "Zhang 2021"
    needs_classes = False
    capturable = True
    needs_two_domains = True
    hyperparameters = space(
        penalty_weight=Hyperparameter(1.0, pow10(-2, 1)),
        radius=Hyperparameter(2.0, uniform(0.1, 3), least=1e-9),
        adversary_steps=Hyperparameter(10, choice(1, 2, 5)),
        adversary_lr=Hyperparameter(1e-3, pow10(-4.5, -2.5)),
    )
    adversary: Tensor

    def build(self) -> None:
        self.register_buffer("adversary", torch.zeros(self.classes, self.width + 1))

    def update(self, images: Tensor, labels: Tensor) -> Terms:
        if self.step_is(lambda t: t == 0):
            self.adversary.copy_(_as_matrix(self.head))
        risk = self.outputs(images, labels).risk
        self.minimize(risk)
        gap = self._gap(self.adversary, self.features(images), labels)
        self.minimize(self.hp.penalty_weight * gap)

        with torch.no_grad():
            features = self.features(images)
        head = _as_matrix(self.head)
        offset = torch.zeros_like(head)
        for _ in range(self.hp.adversary_steps):
            adversary = (head + offset).requires_grad_()
            (slope,) = torch.autograd.grad(self._gap(adversary, features, labels), adversary)
            offset += self.hp.adversary_lr * self.hp.penalty_weight * slope
            offset /= (offset.norm() / self.hp.radius).clamp_min(1)
        self.adversary.copy_(head + offset)
        return {"loss": risk + self.hp.penalty_weight * gap, "risk": risk, "penalty": gap}

    def _gap(self, head: Tensor, features: Tensor, labels: Tensor) -> Tensor:
        """Returns the worst domain's risk less the best one's, under this head."""
        risks = self.target_loss(linear(features, head[:, :-1], head[:, -1]), labels).mean(1)
        return risks.amax() - risks.amin()


@register("TRM")
class TRM(Algorithm):
    """Transfer risk minimization: each domain's own best head should do well on the others.

    DomainBed's in-place updates alter the first term of the inverse-Hessian series, and the
    domains' weights before the backward pass. Here neither is altered.
    """

    family, paper = FAMILY, "Xu 2021"
    capturable = True
    needs_two_domains = True
    hyperparameters = space(
        penalty_weight=Hyperparameter(1e-4, pow10(-5, 0)),
        warmup_steps=Hyperparameter(200, pow10(0, 4)),
        eta=Hyperparameter(0.01, pow10(-3, -1)),
    )
    domain_heads: Tensor
    alpha: Tensor

    def build(self) -> None:
        heads = [_as_matrix(nn.Linear(self.width, self.classes)) for _ in range(self.domains)]
        self.register_buffer("domain_heads", torch.stack(heads))
        self.register_buffer("alpha", 1 - torch.eye(self.domains))

    def objective(self, out: Outputs) -> Terms:
        if self.step_is(lambda t: t < self.hp.warmup_steps) or self.domains == 1:
            return {"loss": out.risk, "risk": out.risk}
        z, y = out.features, out.labels
        inputs = pad(z, (0, 1), value=1)
        with torch.no_grad():
            heads, targets = self.domain_heads, one_hot(y, out.logits)
            for _ in range(30):
                errors = (inputs @ heads.mT).softmax(-1) - targets
                heads -= 0.1 * (errors.mT @ inputs / y.shape[-1])

        # Indexed by the head's domain q, then by the samples' domain d.
        alpha = self.alpha / self.alpha.sum(1, keepdim=True)
        logits = inputs @ self.domain_heads.mT[:, None]
        risks = sample_losses(logits, y.expand(self.domains, -1, -1)).mean(-1)
        own_logits = inputs @ self.domain_heads.mT
        with torch.no_grad():
            slope = (alpha[..., None, None] * _weight_gradient(logits, z, y)).sum(1)
            direction = _solve_hessian(own_logits.softmax(-1), z, slope)
            self.alpha.copy_(alpha * (self.hp.eta * alpha * risks).exp())
        alignment = (direction * _weight_gradient(own_logits, z, y)).sum((1, 2))
        transfer = (alpha * risks).sum(1) - self.hp.penalty_weight * alignment
        return out.penalized(1.0, transfer.mean())


def _weight_gradient(logits: Tensor, inputs: Tensor, labels: Tensor) -> Tensor:
    """Returns the gradient of each domain's risk in the weights of the head that gave `logits`."""
    return residuals(logits, labels).mT @ inputs / labels.shape[-1]


def _solve_hessian(probabilities: Tensor, z: Tensor, vector: Tensor) -> Tensor:
    """Estimates H⁻¹·vector by a Neumann series. H is the Hessian of a domain's risk in its head."""
    estimate = vector
    for _ in range(10):
        change = probabilities * (z @ vector.mT)
        curvature = change - probabilities * change.sum(-1, keepdim=True)
        vector = vector - curvature.mT @ z / z.shape[1]
        estimate = estimate + vector
        # A zero vector ends that domain's series without the host having to look.
        vector = vector * (estimate.abs().amax((1, 2), keepdim=True) <= 10)
    return estimate
