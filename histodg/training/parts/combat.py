"""Removes each site's shift and scale of each feature with ComBat (Johnson 2007)."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from histodg.errors import UserError
from histodg.runs.features import FeaturePart
from histodg.runs.spec import RunSpec
from histodg.training.order import FEWEST_ALIGNED

MAX_ITERATIONS = 200


class Correction(NamedTuple):
    """Scales and shifts one site's features."""

    scale: Tensor
    shift: Tensor

    def __call__(self, features: Tensor) -> Tensor:
        return features * self.scale.to(features) + self.shift.to(features)


def site_corrections(
    sites: Mapping[str, Tensor], reference: Sequence[str], strength: float = 1
) -> dict[str, Correction]:
    """Returns the map of each site's features to the pooled mean and variance of `reference`.

    Each site's tensor is (samples, features). Only the training sites are the reference, so that a
    new site changes nothing in training.
    """
    for site, features in sites.items():
        if len(features) < 2:
            raise UserError(f"ComBat needs two samples of each domain, and {site} has fewer.")
    moments = {site: torch.var_mean(features.double(), 0) for site, features in sites.items()}
    total = sum(len(sites[site]) for site in reference)
    centre = torch.stack([len(sites[s]) * moments[s][1] for s in reference]).sum(0) / total
    pooled = torch.stack([(len(sites[s]) - 1) * moments[s][0] for s in reference]).sum(0) / total
    # A feature that is constant in training has no scale to map to, and is left as it is.
    varies, corrections = pooled > 0, {}
    centre, spread = centre[varies], pooled[varies].sqrt()
    for site, (variance, mean) in moments.items():
        offset, factor = _shrunk(
            (mean[varies] - centre) / spread, variance[varies] / spread**2, len(sites[site])
        )
        scale, shift = torch.ones_like(pooled), torch.zeros_like(pooled)
        scale[varies] = factor.rsqrt()
        shift[varies] = centre - (centre + offset * spread) * factor.rsqrt()
        corrections[site] = Correction(1 + strength * (scale - 1), strength * shift)
    return corrections


def _shrunk(means: Tensor, variances: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """Shrinks a site's means and variances by empirical Bayes.

    They become posterior means, under a normal and an inverse-gamma prior fitted across the
    features.
    """
    if len(means) < 2 or not variances.var() > 0:
        return means, torch.where(variances > 0, variances, 1)
    between, typical_mean = torch.var_mean(means)
    spread, typical = torch.var_mean(variances)
    shape, rate = 2 + typical**2 / spread, typical + typical**3 / spread
    offset, factor = means, variances.clamp_min(1e-12)
    for _ in range(MAX_ITERATIONS):
        offset = (count * between * means + factor * typical_mean) / (count * between + factor)
        squares = (count - 1) * variances + count * (means - offset) ** 2
        earlier, factor = factor, (rate + squares / 2) / (count / 2 + shape - 1)
        if torch.allclose(earlier, factor, rtol=1e-9):
            break
    return offset, factor


def corrections_of_run(sites: Mapping[str, Tensor], spec: RunSpec) -> dict[str, Correction]:
    """Returns the correction of each of a run's sites. Among dealt sites, small ones share one.

    Those that train are pooled apart from the others, so that no new site changes the training.
    """
    training, strength = spec.training_domains, float(spec.hparams["combat_strength"])
    if not spec.dealing:
        return site_corrections(sites, training, strength)
    pool_of = {
        site: site if len(features) >= FEWEST_ALIGNED else f"\t{site in training}"
        for site, features in sites.items()
    }
    pools = {
        pool: torch.cat([sites[site] for site in sites if pool_of[site] == pool])
        for pool in dict.fromkeys(pool_of.values())
    }
    pools = {pool: features for pool, features in pools.items() if len(features) > 1}
    reference = [pool for pool in dict.fromkeys(map(pool_of.get, training)) if pool in pools]
    found = site_corrections(pools, reference, strength)
    unchanged = Correction(torch.ones(()), torch.zeros(()))
    return {site: found.get(pool, unchanged) for site, pool in pool_of.items()}


def harmonized(parts: Mapping[FeaturePart, Tensor], spec: RunSpec) -> dict[FeaturePart, Tensor]:
    """Corrects a frozen run's features. An augmented view gets its domain's plain correction."""
    plain = {part.domain: features for part, features in parts.items() if not part.view}
    correct = corrections_of_run(plain, spec)
    return {part: correct[part.domain](features) for part, features in parts.items()}
