"""Defines the rules whose objective is over the features."""

from itertools import combinations

import torch
from torch import Tensor

from histodg.algorithms.base import Algorithm, Outputs, Terms, register, space
from histodg.algorithms.distances import coral, mmd
from histodg.algorithms.risks import IRM_WEIGHT, WARMUP_STEPS, irm_penalty
from histodg.hyperparameters import Hyperparameter, choice, pow10

FAMILY = "features"

BOTTLENECK_WEIGHT = Hyperparameter(100.0, pow10(-1, 5))


@register("MMD")
class MMD(Algorithm):
    """Aligns the features of every pair of domains by their maximum mean discrepancy."""

    family, paper = FAMILY, "Li 2018"
    needs_classes = False
    capturable = True
    needs_two_domains = True
    hyperparameters = space(penalty_weight=Hyperparameter(1.0, pow10(-1, 1)))

    def distance(self, x: Tensor, y: Tensor) -> Tensor:
        return mmd(x, y)

    def objective(self, out: Outputs) -> Terms:
        distances = [self.distance(x, y) for x, y in combinations(out.features, 2)]
        penalty = torch.stack(distances).mean() if distances else torch.zeros_like(out.risk)
        return out.penalized(self.hp.penalty_weight, penalty)


@register("CORAL")
class CORAL(MMD):
    """Aligns the means and covariances of the features of every pair of domains."""

    paper = "Sun 2016"
    needs_classes = False
    capturable = True

    def distance(self, x: Tensor, y: Tensor) -> Tensor:
        return coral(x, y)


@register("CausIRL_MMD")
class CausIRLMMD(MMD):
    """Aligns two random mixtures of the domains by their maximum mean discrepancy."""

    paper = "Chevalley 2022"
    needs_classes = False

    def objective(self, out: Outputs) -> Terms:
        cuts = [(z, self.random.integer(len(z))) for z in out.features]
        x = torch.cat([z[:cut] for z, cut in cuts])
        y = torch.cat([z[cut:] for z, cut in cuts])
        enough = min(len(x), len(y)) >= 2
        penalty = self.distance(x, y) if enough else torch.zeros_like(out.risk)
        return out.penalized(self.hp.penalty_weight, penalty)


@register("CausIRL_CORAL")
class CausIRLCORAL(CausIRLMMD):
    """Aligns the means and covariances of two random mixtures of the domains."""

    needs_classes = False

    def distance(self, x: Tensor, y: Tensor) -> Tensor:
        return coral(x, y)


@register("IB_ERM")
class IBERM(Algorithm):
    """An information bottleneck: penalizes the variance of the features within each domain."""

    family, paper = FAMILY, "Ahuja 2021"
    needs_classes = False
    capturable = True
    hyperparameters = space(penalty_weight=BOTTLENECK_WEIGHT, warmup_steps=WARMUP_STEPS)

    def objective(self, out: Outputs) -> Terms:
        weight = self.hp.penalty_weight if self.after_warmup(self.hp.warmup_steps) else 0.0
        return out.penalized(weight, out.features.var(1).mean())


@register("IB_IRM")
class IBIRM(Algorithm):
    """Applies the penalties of IRM and IB_ERM together."""

    family, paper = FAMILY, "Ahuja 2021"
    capturable = True
    hyperparameters = space(
        irm_weight=IRM_WEIGHT,
        irm_warmup_steps=WARMUP_STEPS,
        ib_weight=BOTTLENECK_WEIGHT,
        ib_warmup_steps=WARMUP_STEPS,
    )

    def objective(self, out: Outputs) -> Terms:
        irm_weight = self.hp.irm_weight if self.after_warmup(self.hp.irm_warmup_steps) else 1.0
        ib_weight = self.hp.ib_weight if self.after_warmup(self.hp.ib_warmup_steps) else 0.0
        irm, ib = irm_penalty(out), out.features.var(1).mean()
        loss = out.risk + irm_weight * irm + ib_weight * ib
        return {"loss": loss, "risk": out.risk, "irm_penalty": irm, "ib_penalty": ib}


@register("CAD")
class CAD(Algorithm):
    """A contrastive bottleneck: each sample should resemble samples of other domains."""

    family, paper = FAMILY, "Ruan 2022"
    capturable = True
    needs_two_domains = True
    hyperparameters = space(
        penalty_weight=Hyperparameter(0.1, choice(1e-4, 1e-3, 1e-2, 0.1, 1.0, 10.0, 100.0)),
        temperature=Hyperparameter(0.1, choice(0.05, 0.1), least=1e-6),
    )
    conditional = False

    def objective(self, out: Outputs) -> Terms:
        z, y = out.features.flatten(0, 1), out.labels.flatten()
        index = torch.arange(len(y), device=y.device)
        domain = index // out.labels.shape[1]
        other = index[:, None] != index
        same_label = other & (y[:, None] == y)
        candidates = same_label if self.conditional else other
        foreign = candidates & (domain[:, None] != domain)
        counted = same_label.any(1) & foreign.any(1)

        similarity = z @ z.T / self.hp.temperature
        log_p = _log_mass(similarity, foreign) - _log_mass(similarity, candidates)
        mean = torch.where(counted, -log_p, 0).sum() / counted.sum().clamp_min(1)
        return out.penalized(self.hp.penalty_weight, self.hp.temperature / 0.07 * mean)


def _log_mass(scores: Tensor, among: Tensor) -> Tensor:
    """Returns each row's log-sum-exp over the scores that `among` selects."""
    # With −inf, a row without candidates would have a NaN gradient.
    return scores.masked_fill(~among, torch.finfo(scores.dtype).min).logsumexp(1)


@register("CondCAD")
class CondCAD(CAD):
    """Applies CAD among the samples of each class."""

    capturable = True
    conditional = True
