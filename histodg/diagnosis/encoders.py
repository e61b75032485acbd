"""Whether an encoder's features follow the class or the site, and whether the site is enough."""

from dataclasses import dataclass

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from sklearn.linear_model import RidgeClassifierCV
from sklearn.preprocessing import StandardScaler, normalize

from histodg.diagnosis.features import Matrix

NEIGHBOURS = 10
FOLDS = 5
QUERIES_AT_ONCE = 512
PENALTIES = np.geomspace(1, 1e5, 6)

Codes = NDArray[np.intp]


@dataclass(frozen=True)
class EncoderScores:
    name: str
    robustness: float | None
    """The robustness index. It is None if no neighbour differs in just one of class and site."""
    robustness_by_chance: float | None
    """What random neighbours would give. It rises with the number of sites."""
    site_accuracy: float
    class_accuracy: float


def rate_encoder(name: str, sample: pd.DataFrame, features: Matrix) -> EncoderScores:
    sites, labels, groups = (pd.factorize(sample[c])[0] for c in ("domain", "label", "group"))
    folds = _folds(sites, labels, groups)
    return EncoderScores(
        name,
        robustness_index(features, sites, labels, groups),
        robustness_index(features, sites, labels, groups, neighbours=len(sample)),
        _accuracy(features, sites, labels, folds),
        _accuracy(features, labels, sites, folds),
    )


def robustness_index(
    features: Matrix, sites: Codes, labels: Codes, groups: Codes, neighbours: int = NEIGHBOURS
) -> float | None:
    """PathoROB's SO / (SO + OS), over each sample's nearest by cosine outside its own group.

    SO counts those of the same class at another site, and OS those of another class at its site.
    """
    unit, follow_class, follow_site = normalize(features), 0, 0
    for start in range(0, len(unit), QUERIES_AT_ONCE):
        own = np.arange(start, min(start + QUERIES_AT_ONCE, len(unit)))[:, None]
        likeness = np.where(groups[own] == groups, -np.inf, unit[own[:, 0]] @ unit.T)
        near = np.argsort(-likeness, axis=1, kind="stable")[:, :neighbours]
        counts = groups[near] != groups[own]
        same_class, same_site = labels[near] == labels[own], sites[near] == sites[own]
        follow_class += int((counts & same_class & ~same_site).sum())
        follow_site += int((counts & ~same_class & same_site).sum())
    return follow_class / (follow_class + follow_site) if follow_class + follow_site else None


def _folds(sites: Codes, labels: Codes, groups: Codes) -> Codes:
    """Deal the groups out by site and class, so that every fold has its share of each."""
    first = np.unique(groups, return_index=True)[1]
    shuffled = np.random.default_rng(0).permutation(len(first))
    order = np.lexsort((shuffled, labels[first], sites[first]))
    return np.asarray((np.argsort(order) % FOLDS)[groups])


def _accuracy(features: Matrix, target: Codes, other: Codes, folds: Codes) -> float:
    """Measure the balanced accuracy of a linear classifier on unseen groups.

    Within each value of the target, those of `other` weigh the same, so they give nothing away.
    """
    cells = np.zeros((target.max() + 1, other.max() + 1))
    np.add.at(cells, (target, other), 1)
    weights = 1 / (cells[target, other] * (cells > 0).sum(1)[target])
    weights /= weights.mean()
    scaled, right = StandardScaler().fit_transform(features), np.zeros(len(target), bool)
    for fold in np.unique(folds):
        if len(np.unique(target[seen := folds != fold])) > 1:
            classifier = RidgeClassifierCV(PENALTIES).fit(scaled[seen], target[seen], weights[seen])
            right[~seen] = classifier.predict(scaled[~seen]) == target[~seen]
    return float(np.average(right, weights=weights))


def label_from_site(samples: pd.DataFrame) -> float:
    """The balanced accuracy of guessing a label from the site's other groups, without any image."""
    counts = samples.groupby(["domain", "group", "label"]).size().unstack(fill_value=0)
    own = counts.to_numpy()
    others = counts.groupby("domain").transform("sum").to_numpy() - own
    guesses = (others / own.sum(0)).argmax(1)
    hits = np.bincount(guesses, own[np.arange(len(own)), guesses] * others.any(1), own.shape[1])
    # Where a site's classes are even, leaving a group out always tips the guess against it.
    return max(float((hits / own.sum(0)).mean()), 1 / own.shape[1])
