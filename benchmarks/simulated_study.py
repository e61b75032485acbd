"""Studies whose true scores are known, for `benchmarks.coverage`.

A study has slides of unequal size, class balance and difficulty. Each method is better or worse by
domain, by slide, by trial and by run. A patch is classified rightly with probability Φ(sum of those
effects), so the true score of every method has a closed form.
"""

import math
from dataclasses import dataclass

import numpy as np
from scipy.special import ndtr, ndtri

from histodg.analysis.group_noise import DomainGroups
from histodg.analysis.jackknife import auroc_without_each, counted_without_each
from histodg.config import Metric
from histodg.targets import Floats
from histodg.targets.classes import CLASS_MEASURES

SKILL = 1.0
VALIDATION_SKILL = 1.5
DIFFICULTY = 0.4
"""The spread between slides that all methods share, and that pairing removes."""


@dataclass(frozen=True)
class Scenario:
    """`gain` is a mean and each `by_` a standard deviation, on the probit scale.

    Method 0 is the baseline, method 1 may be an odd one, and the last has the gain.
    """

    name: str
    methods: int = 4
    domains: int = 4
    groups: int = 10
    trials: int = 3
    patches: int = 200
    size_spread: float = 0.5
    """Of the logarithm of a slide's number of patches."""
    metric: Metric = "f1"
    gain: float = 0.3
    by_domain: float = 0.1
    by_group: float = 0.15
    by_run: float = 0.05
    by_trial: float = 0.02
    by_split: float = 0
    """Luck that all methods share in a trial."""
    odd_noise: float = 1
    """The odd method's `by_run` and `by_trial`, as multiples of the others'."""
    odd_failures: float = 0
    """The share of trials in which the odd method learns nothing."""

    @property
    def noisiness(self) -> Floats:
        return np.where(np.arange(self.methods) == 1, self.odd_noise, 1.0)[:, None]

    def true_scores(self, skill: Floats, metric: Metric, more_variance: float = 0) -> Floats:
        """From methods × domains. Classes and their errors are alike, so F1 is the accuracy."""
        of_slides = 1 + DIFFICULTY**2 + self.by_group**2
        of_runs = self.noisiness**2 * (self.by_run**2 + self.by_trial**2) + self.by_split**2
        # AUROC compares two patches, which have the run in common but not the slide.
        variance = of_slides / (2 if metric == "auroc" else 1) + of_runs + more_variance
        scores = np.asarray(ndtr(skill / np.sqrt(variance)))
        scores[1] += self.odd_failures * (0.5 - scores[1])
        return scores

    def gain_for(self, lead: float) -> float:
        """The `gain` that puts the last method this far ahead in accuracy."""
        usual = self.true_scores(np.full((self.methods, 1), SKILL), "accuracy")[0, 0]
        return float(SKILL * (ndtri(usual + lead) / ndtri(usual) - 1))


class Study:
    def __init__(self, scenario: Scenario, random: np.random.Generator) -> None:
        self.scenario, self._random = scenario, random
        m, d, t, g = scenario.methods, scenario.domains, scenario.trials, scenario.groups
        mean_skill = np.full((m, 1), SKILL)
        mean_skill[-1] += scenario.gain
        skill = random.normal(mean_skill, scenario.by_domain, (m, d))
        self.truth = scenario.true_scores(skill, scenario.metric).mean(1)
        """By method, on these domains."""
        anywhere = scenario.true_scores(mean_skill, scenario.metric, scenario.by_domain**2)
        self.truth_anywhere = anywhere[:, 0]

        sizes = random.lognormal(math.log(scenario.patches), scenario.size_spread, (d, g))
        self.sizes = np.ceil(sizes).astype(int)
        self._positives = random.binomial(self.sizes, random.beta(2, 2, (d, g)))
        self._difficulty = random.normal(0, DIFFICULTY, (d, g))
        luck = random.normal(0, scenario.by_run, (m, t, d))
        luck += random.normal(0, scenario.by_trial, (m, t, 1))
        luck = luck * scenario.noisiness[..., None] + random.normal(0, scenario.by_split, (t, 1))
        margins = (skill[:, None] + luck)[..., None] + self._difficulty
        margins += random.normal(0, scenario.by_group, (m, 1, d, g))
        margins[1, random.random(t) < scenario.odd_failures] = 0

        draw = self._ranked if scenario.metric == "auroc" else self._counted
        scores, without = draw(margins)
        self.scores, self.chance = scores[:-1], scores[-1, 0]
        """Methods × trials × domains, and by domain."""
        self.changes = without - scores[..., None]

    def _counted(self, margins: Floats) -> tuple[Floats, Floats]:
        """Scores, and scores without each slide. One more method always answers "positive"."""
        right, constant = ndtr(margins), np.zeros((1, *margins.shape[1:]))
        positives, negatives = self._positives, self.sizes - self._positives
        rejected = self._random.binomial(negatives, np.concatenate([right, constant]))
        found = self._random.binomial(positives, np.concatenate([right, constant + 1]))
        cells = np.stack([rejected, negatives - rejected, positives - found, found], -1)
        counts = cells.reshape(*found.shape, 2, 2)
        measure = CLASS_MEASURES[self.scenario.metric]
        return measure.of_confusion(counts.sum(3), 1), counted_without_each(measure, counts, 1)

    def _ranked(self, margins: Floats) -> tuple[Floats, Floats]:
        without = np.full((len(margins) + 1, *margins.shape[1:]), 0.5)
        scores = without[..., 0].copy()
        for domain, (sizes, positives) in enumerate(zip(self.sizes, self._positives, strict=True)):
            slides = np.repeat(np.arange(len(sizes)), sizes)
            truth = np.arange(len(slides)) - (sizes.cumsum() - sizes)[slides] < positives[slides]
            for run in np.ndindex(margins.shape[:2]):
                values = self._random.normal(margins[*run, domain, slides] * (2 * truth - 1))
                found = auroc_without_each(truth, values, slides, len(sizes))
                scores[*run, domain], without[*run, domain] = found
        return scores, without

    def groups(self, changes: Floats) -> list[DomainGroups]:
        """From `self.changes`, or a part of them."""
        names = np.arange(self.sizes.size).reshape(self.sizes.shape)
        return [
            DomainGroups(names[domain], sizes.astype(float), changes[:, :, domain])
            for domain, sizes in enumerate(self.sizes)
        ]

    def validation(self) -> tuple[Floats, float]:
        """The baseline's score on a fifth of the other domains' slides, and its true value."""
        scenario, random = self.scenario, self._random
        d, t, g = scenario.domains, scenario.trials, scenario.groups
        aside = random.random((t, d, g)).argsort(-1) < max(round(g / 5), 1)
        margins = VALIDATION_SKILL + self._difficulty + random.normal(0, scenario.by_group, (d, g))
        luck = random.normal(0, scenario.by_run, (t, d)) + random.normal(
            0, math.hypot(scenario.by_trial, scenario.by_split), (t, 1)
        )
        right = ndtr(margins + luck[:, :, None, None])
        weights = (aside * self.sizes)[:, None]
        by_source = (right * weights).sum(-1) / weights.sum(-1)
        skill = np.full((scenario.methods, 1), VALIDATION_SKILL)
        truth = scenario.true_scores(skill, "accuracy")[0, 0]
        return (by_source * (1 - np.eye(d))).sum(-1) / (d - 1), float(truth)
