"""Defines the rules that compare the domains' gradients."""

import torch
from torch import Tensor
from torch.nn.functional import pad

from histodg.algorithms.base import Algorithm, Outputs, Terms, register, residuals, space
from histodg.hyperparameters import Hyperparameter, pow10, uniform

FAMILY = "gradients"


@register("ANDMask")
class ANDMask(Algorithm):
    """Follows the gradient only where the domains agree on its sign."""

    family, paper = FAMILY, "Parascandolo 2021"
    needs_classes = False
    capturable = True
    needs_two_domains = True
    hyperparameters = space(tau=Hyperparameter(1.0, uniform(0.5, 1), most=1))

    def mask(self, agreement: Tensor, gradients: Tensor) -> Tensor:
        return agreement.ge(self.hp.tau).to(gradients.dtype)

    def update(self, images: Tensor, labels: Tensor) -> Terms:
        risks, by_domain = [], []
        for domain in range(self.domains):
            risks.append(self.domain_risk(images, labels, domain))
            by_domain.append(self.gradients(risks[-1]))
        masked = {}
        for name in list(by_domain[0]):
            gradients = torch.stack([of_domain.pop(name) for of_domain in by_domain])
            mask = self.mask(gradients.sign().mean(0).abs(), gradients)
            masked[name] = mask * gradients.mean(0) / (1e-10 + mask.mean())
        self.descend(masked)
        return {"loss": torch.stack(risks).mean()}


@register("SANDMask")
class SANDMask(ANDMask):
    """Smooths ANDMask, and also asks the gradients to agree in size.

    DomainBed's default `tau` of 1 zeroes every gradient, so that value is refused.
    """

    paper = "Shahtalebi 2021"
    needs_classes = False
    capturable = True
    hyperparameters = space(
        # At tau = 1 or k = 0 the mask is zero everywhere, and nothing trains.
        tau=Hyperparameter(0.5, uniform(0, 1), most=1 - 1e-9),
        k=Hyperparameter(10.0, pow10(-3, 5), least=1e-9),
    )

    def mask(self, agreement: Tensor, gradients: Tensor) -> Tensor:
        if self.domains == 1:
            return torch.ones_like(agreement)
        # Tensor.var is many times slower than this along a short first dimension.
        variance = (gradients - gradients.mean(0)).square().sum(0) / (self.domains - 1)
        score: Tensor = self.hp.k * (agreement - self.hp.tau) / variance
        return score.tanh().nan_to_num(0).clamp_min(0)


@register("IGA")
class IGA(Algorithm):
    """Inter-environment gradient alignment: penalizes the spread of the domains' gradients.

    It differentiates the backbone twice, so it runs in float32 and uncompiled.
    """

    family, paper = FAMILY, "Koyama 2020"
    needs_classes = False
    capturable = True
    needs_two_domains = True
    hyperparameters = space(penalty_weight=Hyperparameter(1000.0, pow10(1, 5)))
    second_order = True

    def update(self, images: Tensor, labels: Tensor) -> Terms:
        risks = [self.domain_risk(images, labels, domain) for domain in range(self.domains)]
        gradients = torch.stack([self.differentiable_gradient(risk) for risk in risks])
        risk, penalty = torch.stack(risks).mean(), (gradients - gradients.mean(0)).square().sum()
        loss = risk + self.hp.penalty_weight * penalty
        self.minimize(loss)
        return {"loss": loss, "risk": risk, "penalty": penalty}


@register("Fishr")
class Fishr(Algorithm):
    """Matches, between domains, the variance of the samples' gradients for the head."""

    family, paper = FAMILY, "Rame 2022"
    capturable = True
    needs_two_domains = True
    hyperparameters = space(
        penalty_weight=Hyperparameter(1000.0, pow10(1, 4)),
        warmup_steps=Hyperparameter(1500, uniform(0, 5000)),
        ema=Hyperparameter(0.95, uniform(0.9, 0.99), most=0.9999),
    )
    variances: Tensor

    def build(self) -> None:
        self.register_buffer("variances", torch.zeros(self.domains, self.classes, self.width + 1))

    def objective(self, out: Outputs) -> Terms:
        inputs = pad(out.features, (0, 1), value=1)  # the bias is the weight of a constant input
        gradients = residuals(out.logits, out.labels)[..., None] * inputs[..., None, :]
        variances = gradients.var(1, correction=0).lerp(self.variances, self.hp.ema)
        self.variances.copy_(variances.detach())
        penalty = (variances / (1 - self.hp.ema)).var(0, correction=0).mean()
        weight = self.hp.penalty_weight if self.after_warmup(self.hp.warmup_steps) else 0.0
        return out.penalized(weight, penalty)
