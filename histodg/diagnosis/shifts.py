"""Measures the shifts between sites, and whether features follow the class or the site."""

from dataclasses import dataclass

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
from sklearn.linear_model import RidgeClassifierCV
from sklearn.preprocessing import StandardScaler, normalize

from histodg.diagnosis.features import Matrix

HALVINGS = 3
RESAMPLES = 1000
NOTABLE = 0.2
"""A shift is reported only if it is likely to be larger than this. Resampling leaves out the noise
of fitting and aligning, which alone reaches about half of it in a few hundred patches."""
NOTABLE_PRIOR = 0.1


@dataclass(frozen=True)
class Shift:
    size: float
    at_least: float
    """A 95% lower bound, from resampling groups."""
    found: bool


def covariate_shift(sample: pd.DataFrame, features: Matrix) -> Shift:
    """How well features tell domains apart, within the class where they do so worst.

    Within a class, so that class shares give nothing away; the worst, since a change of stain or
    scanner shows in every class.
    """
    return _summarize(_domain_accuracy(sample, features).min(axis=0))


def class_conditional_shift(sample: pd.DataFrame, features: Matrix) -> Shift:
    """How well domains can still be told apart once what their classes share is taken out."""
    return _summarize(_domain_accuracy(sample, features, align=True).mean(axis=0))


def prior_shift(patches: pd.DataFrame) -> Shift:
    """The widest gap between two domains' shares of a class."""
    random = np.random.default_rng(0)
    shares = []
    for _, members in patches.groupby("domain"):
        counts = members.groupby(["group", "label"]).size().unstack(fill_value=0)
        counts = counts.reindex(columns=patches["label"].unique(), fill_value=0).to_numpy()
        # Groups with equal counts are drawn together, since a patch may be a group of its own.
        kinds, copies = np.unique(counts, axis=0, return_counts=True)
        drawn = random.multinomial(len(counts), copies / len(counts), RESAMPLES)
        totals = np.vstack([copies, drawn]) @ kinds
        shares.append(totals / totals.sum(axis=1, keepdims=True))
    by_domain = np.array(shares)
    size = np.ptp(by_domain[:, 0], axis=0).max()
    by_chance = np.ptp(by_domain[:, 1:] - by_domain[:, :1], axis=0).max(axis=1)
    at_least = float(max(size - np.quantile(by_chance, 0.95), 0))
    return Shift(float(size), at_least, at_least > NOTABLE_PRIOR)


def _domain_accuracy(sample: pd.DataFrame, features: Matrix, align: bool = False) -> Matrix:
    """Balanced accuracy on unseen groups, with chance as 0.

    A row a class; the first column is the estimate, and the others resample the groups.
    """
    random = np.random.default_rng(0)
    right = np.mean([_told_apart(sample, features, align, random) for _ in range(HALVINGS)], axis=0)
    chance = 1 / sample["domain"].nunique()
    by_class = []
    for _, members in sample.assign(right=right).groupby("label"):
        recalls = []
        for _, own in members.groupby("domain"):
            hits, sizes = own.groupby("group")["right"].agg(["sum", "size"]).to_numpy().T
            drawn = random.multinomial(len(sizes), np.full(len(sizes), 1 / len(sizes)), RESAMPLES)
            weights = np.vstack([np.ones(len(sizes)), drawn])
            recalls.append(weights @ hits / (weights @ sizes))
        by_class.append((np.mean(recalls, axis=0) - chance) / (1 - chance))
    return np.array(by_class)


def _told_apart(
    sample: pd.DataFrame, features: Matrix, align: bool, random: np.random.Generator
) -> NDArray[np.bool_]:
    """Whether each patch's domain is recognized from its class in the other half of the groups."""
    domains, labels = pd.factorize(sample["domain"])[0], sample["label"].to_numpy()
    groups = sample.groupby(["domain", "group"]).ngroup().to_numpy()
    shuffled, halves = random.permutation(groups.max() + 1)[groups], np.empty_like(domains)
    for rows in sample.groupby(["domain", "label"]).indices.values():
        halves[rows] = np.unique(shuffled[rows], return_inverse=True)[1] % 2
    if align:
        # Each half by itself: an error of estimation that both shared would give the domain away.
        features = features.copy()
        for rows in sample.groupby([domains, halves]).indices.values():
            features[rows] = _aligned(features[rows], labels[rows])
    right, count = np.empty(len(sample), bool), domains.max() + 1
    for (label, half), unseen in sample.groupby([labels, halves]).indices.items():
        seen = (labels == label) & (halves != half)
        classifier = LinearDiscriminantAnalysis("lsqr", "auto", np.full(count, 1 / count))
        classifier.fit(features[seen], domains[seen])
        right[unseen] = classifier.predict(features[unseen]) == domains[unseen]
    return right


def _aligned(features: Matrix, labels: NDArray[np.integer]) -> Matrix:
    """Centre the features between the classes, in units of the spread within them."""
    classes = [features[labels == label] for label in np.unique(labels)]
    centre = np.mean([members.mean(axis=0) for members in classes], axis=0)
    spread = np.sqrt(np.mean([members.var(axis=0) for members in classes], axis=0))
    return np.asarray((features - centre) / np.maximum(spread, 1e-9))


def _summarize(estimates: Matrix) -> Shift:
    size = max(float(estimates[0]), 0.0)
    at_least = float(np.clip(np.quantile(estimates[1:], 0.05), 0, size))
    return Shift(size, at_least, at_least > NOTABLE)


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
