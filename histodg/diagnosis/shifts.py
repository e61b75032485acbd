"""Measures of covariate, prior and class-conditional shift, each from 0 (none) to 1."""

from dataclasses import dataclass

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis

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
