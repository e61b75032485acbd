"""How far a sample lies from the training data, and how far a slide of a known domain may.

A sample is described in one or more ways, such as by its features and by its colours. For each, a
Gaussian is fitted to each training domain. The sample's distance is that to the domain which suits
it best, in standard deviations of the validation samples' log Mahalanobis distances.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd
import torch
from numpy.typing import NDArray
from pydantic import BaseModel
from scipy.special import stdtrit
from torch import Tensor

IMAGES_IN_CACHE = 16
COMPONENTS = 32
SAMPLES_PER_COMPONENT = 4
FALSE_ALARMS = 0.01
"""The rate for normal distances. Patients' are skewed, which brings the true rate near 5%."""
LEAST_DOF = 2

Descriptions = Mapping[str, Tensor]
"""Each way of describing samples, such as `features`, has a matrix with a row for each sample."""
Distances = NDArray[np.float32]


@dataclass(frozen=True)
class Judgement:
    """An input's mean distance from the training data, and the most that is usual."""

    distance: float
    limit: float

    @property
    def unlike(self) -> bool:
        return not self.distance <= self.limit


class Limit(BaseModel):
    """The spread of the validation patients' mean distances."""

    centre: float
    between: float
    """The variance to expect of a new patient's mean, with as many samples as they had."""
    within: float
    """The variance among one patient's samples."""
    samples: float
    """The harmonic mean of their numbers of samples."""
    freedom: int
    """The degrees of freedom of `between`."""

    @classmethod
    def of(cls, distances: Distances, patients: NDArray[np.integer], domains: int) -> "Limit":
        """Fits a prediction interval. With too few patients each sample counts as one."""
        if len(np.unique(patients)) - domains < LEAST_DOF:
            patients = np.arange(len(distances))
        by_patient = pd.Series(distances, dtype=float).groupby(patients)
        means, sizes = by_patient.mean(), by_patient.size()
        freedom = max(len(means) - domains, 1)
        squares = ((distances - by_patient.transform("mean")) ** 2).sum()
        return cls(
            centre=means.mean(),
            between=((means - means.mean()) ** 2).sum() / freedom * (1 + 1 / len(means)),
            within=squares / max(len(distances) - len(means), 1),
            samples=1 / (1 / sizes).mean(),
            freedom=freedom,
        )

    def judge(self, slides: Sequence[Distances]) -> Judgement:
        """Judges one slide or several together, allowing that all may be of one patient."""
        fewer = max(1 / sum(map(len, slides)) - 1 / self.samples, 0)
        margin = (
            stdtrit(self.freedom, 1 - FALSE_ALARMS) * (self.between + fewer * self.within) ** 0.5
        )
        return Judgement(float(np.mean([s.mean() for s in slides])), float(self.centre + margin))


@dataclass(frozen=True)
class DomainSample:
    """The descriptions of some of one domain's training and validation samples."""

    training: Descriptions
    validation: Descriptions
    patients: NDArray[np.integer]
    """The patient of each validation sample, as a number that no other domain uses."""


@dataclass(frozen=True)
class ShiftDetector:
    """Measures how far samples lie from the training domains, by their means and principal axes."""

    tensors: Mapping[str, Tensor]
    """The tensors are named `WAY.FIELD`, and have a row for each domain."""

    @classmethod
    def fit(cls, domains: Sequence[DomainSample]) -> tuple["ShiftDetector", Limit]:
        tensors: dict[str, Tensor] = {}
        for way in domains[0].training:
            fitted = _gaussians([domain.training[way].double() for domain in domains])
            own = [_log_distances(fitted, d.validation[way])[n] for n, d in enumerate(domains)]
            deviations = torch.cat([values - values.mean() for values in own])
            fitted["usual"] = torch.stack([values.mean() for values in own])[:, None]
            fitted["deviation"] = deviations.square().mean().sqrt().clamp_min(1e-3)
            tensors |= {f"{way}.{name}": tensor.float() for name, tensor in fitted.items()}
        detector = cls(tensors)
        distances = np.concatenate([detector.distances(domain.validation) for domain in domains])
        patients = np.concatenate([domain.patients for domain in domains])
        return detector, Limit.of(distances, patients, len(domains))

    def distances(self, described: Descriptions) -> Distances:
        ways = []
        for way, rows in described.items():
            named = (name.partition(".") for name in self.tensors)
            fitted = {field: self.tensors[f"{way}.{field}"] for w, _, field in named if w == way}
            ways.append((_log_distances(fitted, rows) - fitted["usual"]) / fitted["deviation"])
        return torch.stack(ways).amax(0).amin(0).float().numpy()


def appearance(pixels: Tensor) -> Tensor:
    """Describes the colour, contrast and sharpness of each of N × H × W × 3 bytes."""
    if pixels.is_cpu and len(pixels) > IMAGES_IN_CACHE:
        return torch.cat([appearance(part) for part in pixels.split(IMAGES_IN_CACHE)])
    red, green, blue = pixels.permute(3, 0, 1, 2).contiguous().float()
    planes = torch.stack([(red + green + blue) / 3, red - green, blue - (red + green) / 2], 1)
    means = planes.mean((2, 3))
    planes -= means[..., None, None]
    variances = planes.square().mean((2, 3)) + 1
    hues = (planes[:, 1:] * planes[:, :1]).mean((2, 3)) / variances[:, :1]
    grain = [
        ((planes[..., step:] - planes[..., :-step]).square().mean((2, 3)) + 1) / variances
        for step in (1, 3)
    ]
    return torch.cat([means, hues, torch.cat([variances, *grain], 1).log()], 1)


def _gaussians(domains: Sequence[Tensor]) -> dict[str, Tensor]:
    """Fits probabilistic PCA: each domain's main axes, and one variance for all the rest."""
    scale = torch.cat([rows - rows.mean(0) for rows in domains]).square().mean(0).sqrt()
    scale = scale.clamp_min(0.01 * scale.mean() + 1e-12)
    width = len(scale)
    axes = scale.new_zeros(len(domains), min(COMPONENTS, width), width)
    rests = scale.new_zeros(len(domains), 1)
    for number, rows in enumerate(domains):
        count = min(COMPONENTS, width - 1, len(rows) // SAMPLES_PER_COMPONENT)
        _, values, vectors = torch.linalg.svd((rows - rows.mean(0)) / scale, full_matrices=False)
        variances = values.square() / len(rows)
        rests[number] = rest = (variances[count:].sum() / (width - count)).clamp_min(1e-3)
        forgiven = 1 - rest / variances[:count].clamp_min(rest)
        axes[number, :count] = vectors[:count] * forgiven.sqrt()[:, None]
    centres = torch.stack([rows.mean(0) for rows in domains])
    return {"scale": scale, "centres": centres, "axes": axes, "rests": rests}


def _log_distances(fitted: Mapping[str, Tensor], rows: Tensor) -> Tensor:
    """Returns the log squared Mahalanobis distances, as domains × samples."""
    offsets = (rows.cpu().double() - fitted["centres"][:, None]) / fitted["scale"]
    along = offsets @ fitted["axes"].double().mT
    squares = (offsets.square().sum(2) - along.square().sum(2)) / fitted["rests"]
    return squares.clamp_min(1e-6).log()
