"""Defines the rules whose objective is over the domains' risks."""

from statistics import NormalDist

import torch
from torch import Tensor

from histodg.algorithms.base import Algorithm, Outputs, Terms, register, residuals, space
from histodg.algorithms.distances import BANDWIDTHS, mmd
from histodg.hyperparameters import Hyperparameter, pow10, uniform

FAMILY = "risks"

WARMUP_STEPS = Hyperparameter(500, pow10(0, 4))
IRM_WEIGHT = Hyperparameter(100.0, pow10(-1, 5))


@register("ERM")
class ERM(Algorithm):
    """Minimizes the mean risk of the training domains."""

    family, paper = FAMILY, "Vapnik 1998"
    needs_classes = False
    capturable = True


@register("GroupDRO")
class GroupDRO(Algorithm):
    """Shifts weight towards the domains with the highest risk."""

    family, paper = FAMILY, "Sagawa 2020"
    needs_classes = False
    capturable = True
    needs_two_domains = True
    hyperparameters = space(eta=Hyperparameter(0.01, pow10(-3, -1)))
    log_q: Tensor

    def build(self) -> None:
        # As a logarithm, a weight can neither overflow nor get stuck at zero.
        self.register_buffer("log_q", torch.zeros(self.domains))

    def objective(self, out: Outputs) -> Terms:
        self.log_q.copy_((self.log_q + self.hp.eta * out.risks.detach()).log_softmax(0))
        return {"loss": self.log_q.exp() @ out.risks, "risk": out.risk}


@register("VREx")
class VREx(Algorithm):
    """Penalizes the variance of the domains' risks."""

    family, paper = FAMILY, "Krueger 2021"
    needs_classes = False
    capturable = True
    needs_two_domains = True
    hyperparameters = space(
        penalty_weight=Hyperparameter(10.0, pow10(-1, 5)),
        warmup_steps=WARMUP_STEPS,
    )

    def objective(self, out: Outputs) -> Terms:
        weight = self.hp.penalty_weight if self.after_warmup(self.hp.warmup_steps) else 1.0
        return out.penalized(weight, out.risks.var(correction=0))


def irm_penalty(out: Outputs) -> Tensor:
    """Estimates, without bias, the squared derivative of each risk in a scale on the logits."""
    slopes = (residuals(out.logits, out.labels) * out.logits).sum(-1)
    return (slopes[:, 0::2].mean(1) * slopes[:, 1::2].mean(1)).mean()


@register("IRM")
class IRM(Algorithm):
    """Asks that one head be optimal in every domain."""

    family, paper = FAMILY, "Arjovsky 2019"
    capturable = True
    hyperparameters = space(penalty_weight=IRM_WEIGHT, warmup_steps=WARMUP_STEPS)

    def objective(self, out: Outputs) -> Terms:
        weight = self.hp.penalty_weight if self.after_warmup(self.hp.warmup_steps) else 1.0
        return out.penalized(weight, irm_penalty(out))


@register("EQRM")
class EQRM(Algorithm):
    """Minimizes a quantile of a kernel density over the domains' risks.

    A sampled warm-up is a whole number. DomainBed's is not, so it never resets Adam or changes to
    `quantile_lr`.
    """

    family, paper = FAMILY, "Eastwood 2022"
    needs_classes = False
    capturable = True
    needs_two_domains = True
    hyperparameters = space(
        quantile=Hyperparameter(0.75, uniform(0.5, 0.99), least=1e-6, most=0.999999),
        warmup_steps=Hyperparameter(2500, pow10(2.5, 3.5)),
        quantile_lr=Hyperparameter(1e-6, pow10(-7, -5)),
    )

    def objective(self, out: Outputs) -> Terms:
        active = self.after_warmup(self.hp.warmup_steps, lr=self.hp.quantile_lr)
        loss = self._quantile(out.risks) if active and self.domains > 1 else out.risk
        return {"loss": loss, "risk": out.risk}

    def _quantile(self, risks: Tensor) -> Tensor:
        """Finds the quantile of a Gaussian kernel density over the risks, by bisection."""
        bandwidth: Tensor = 1.06 * risks.std() * self.domains**-0.2
        shift = bandwidth * NormalDist().inv_cdf(self.hp.quantile)
        # `amin` and `amax` share their gradient among ties, so equal risks give the mean risk.
        low, high = risks.amin() + shift, risks.amax() + shift
        with torch.no_grad():
            fraction = torch.full_like(low, 0.5)
            for halvings in range(2, 34):
                point = low.lerp(high, fraction)
                mass = torch.special.ndtr((point - risks) / bandwidth).mean()
                fraction += torch.where(mass < self.hp.quantile, 0.5**halvings, -(0.5**halvings))
        return low.lerp(high, fraction)


@register("RDM")
class RDM(Algorithm):
    """Matches the worst domain's distribution of losses to that of all domains."""

    family, paper = FAMILY, "Nguyen 2024"
    needs_classes = False
    capturable = True
    needs_two_domains = True
    hyperparameters = space(
        penalty_weight=Hyperparameter(5.0, uniform(0.1, 10)),
        warmup_steps=Hyperparameter(1500, uniform(800, 2700)),
        variance_weight=Hyperparameter(0.004, uniform(0.001, 0.007)),
        matching_lr=Hyperparameter(1.5e-5, uniform(8e-6, 2e-5)),
    )

    def objective(self, out: Outputs) -> Terms:
        if not self.after_warmup(self.hp.warmup_steps, lr=self.hp.matching_lr):
            return {"loss": out.risk, "risk": out.risk}
        every = out.losses.view(-1, 1)
        worst = out.losses[out.risks.argmax(0, keepdim=True)].T
        penalty = mmd(worst, every, (*BANDWIDTHS, 1e-4))
        variance = every.var() + worst.var()
        loss = out.risk + self.hp.penalty_weight * penalty + self.hp.variance_weight * variance
        return {"loss": loss, "risk": out.risk, "penalty": penalty, "variance": variance}


@register("SD")
class SD(Algorithm):
    """Spectral decoupling: penalizes large logits."""

    family, paper = FAMILY, "Pezeshki 2021"
    capturable = True
    hyperparameters = space(penalty_weight=Hyperparameter(0.1, pow10(-5, -1)))

    def objective(self, out: Outputs) -> Terms:
        return out.penalized(self.hp.penalty_weight, out.logits.square().mean())
