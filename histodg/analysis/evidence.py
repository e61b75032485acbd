"""What the predictions of one dataset's selected runs add to their records."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from histodg._util.progress import progress
from histodg.analysis.group_noise import LITTLE_WEIGHT, DomainGroups
from histodg.analysis.jackknife import known_mean, ratio
from histodg.analysis.results import Results
from histodg.analysis.summaries import Scale
from histodg.analysis.tallies import ClassTally, Tally
from histodg.config import Metric
from histodg.targets import Floats
from histodg.targets.classes import recalls

FEW_GROUPS = 5


@dataclass(frozen=True)
class Profile:
    """The curves of one method on one domain, averaged over trials. What is undefined is NaN."""

    confusion: Floats
    """A row for each true class, and a column for each answer."""
    roc: Floats
    """Classes × `ROC_GRID`: the sensitivity of each class against the rest."""
    aurocs: Floats
    confidence: Floats
    """Like `accuracy` and `share`, this has a value for each bin of the top probability."""
    accuracy: Floats
    share: Floats
    calibration_error: float

    @property
    def recalls(self) -> Floats:
        return recalls(self.confusion)


@dataclass(frozen=True)
class Limits:
    """The noise that a study's intervals cannot measure, or can measure only roughly."""

    trials: int
    without_predictions: list[str]
    """The methods that lack the predictions of a selected run on this machine."""
    unpaired: list[str]
    """The methods that were scored on other samples than their baseline."""
    mixed: bool
    """Whether `--mix` admitted runs that differ in their data, settings or code."""
    trials_only: bool
    """Whether the runs were imported, and so never had predictions to resample."""
    ungrouped: list[str]
    """The domains with samples of unknown group, which count as independent."""
    single_group: list[str]
    single_group_class: list[str]
    """The domains where one group holds a whole class, so that it cannot be left out."""
    few_groups: dict[str, int]

    @property
    def withheld(self) -> bool:
        """Whether evidence is missing or differs between methods, so that nothing is claimed."""
        return bool(self.without_predictions or self.unpaired or self.mixed)

    @property
    def provisional(self) -> bool:
        """Whether some noise is not measured, so that the intervals may be too narrow."""
        of_groups = self.ungrouped, self.single_group, self.single_group_class
        return self.trials < 2 or self.trials_only or any(of_groups)


@dataclass
class Evidence:
    """The tallies of a dataset's selected runs."""

    tallies: dict[tuple[str, str], dict[int, Tally]] = field(
        default_factory=lambda: defaultdict(dict)
    )
    """They are keyed by method and domain, and then by trial."""
    absent: list[str] = field(default_factory=list)
    """The methods with a selected run whose predictions are absent or damaged."""
    mixed: bool = False
    imported: bool = False
    """Whether the runs come from a program that saves no predictions."""

    def by_domain(self) -> dict[str, list[Tally]]:
        """Lists each domain's tallies, of every method and trial."""
        found: dict[str, list[Tally]] = defaultdict(list)
        for (_, domain), by_trial in self.tallies.items():
            found[domain] += by_trial.values()
        return found

    def of_classes(self, method: str, domain: str) -> dict[int, ClassTally]:
        """Gives the tallies by trial, or nothing if the target has no classes."""
        tallies = self.tallies[method, domain].items()
        return {trial: tally for trial, tally in tallies if isinstance(tally, ClassTally)}

    def profile(self, method: str, *domains: str) -> Profile | None:
        """Averages a method's curves over the trials, and over these domains."""
        if not (tallies := [t for d in domains for t in self.of_classes(method, d).values()]):
            return None
        patches, confidence, hits = np.sum([tally.calibration for tally in tallies], 0)
        return Profile(
            np.mean([tally.confusion for tally in tallies], 0),
            known_mean(np.array([tally.roc for tally in tallies]), 0),
            known_mean(np.array([tally.aurocs for tally in tallies]), 0),
            ratio(confidence, patches),
            ratio(hits, patches),
            patches / patches.sum(),
            float(np.mean([tally.calibration_error for tally in tallies])),
        )

    def groups(
        self,
        methods: Sequence[str],
        trials: Sequence[int],
        weights: Mapping[str, float],
        scale: Scale,
        scores: Floats,
        answer: int = 0,
    ) -> list[DomainGroups]:
        """Prepares the domains that have groups to resample, for a `Panel` of these `scores`.

        `answer` is the class of the constant answer, which matters only in comparisons with chance.
        """
        found = []
        for domain, weight in weights.items():
            tallies = {
                (row, column): tally
                for row, method in enumerate(methods)
                for column, trial in enumerate(trials)
                if (tally := self.tallies[method, domain].get(trial))
                and not np.isnan(scores[row, column, 0])
            }
            if min((len(tally.groups) for tally in tallies.values()), default=0) > 1:
                found.append(_aligned(tallies, len(methods), len(trials), scale, answer, weight))
        return found

    def limits(
        self,
        domains: Mapping[str, float],
        trials: int,
        metric: Metric,
        baselines: Mapping[str, str],
    ) -> Limits:
        """Finds what the intervals of each method against its baseline would lack.

        `domains` gives their weights. Small ones that weigh little together limit nothing.
        """
        ungrouped, single, whole_class, few, by_domain = [], [], [], {}, self.by_domain()
        for domain in domains:
            tallies = by_domain[domain]
            groups = min((len(tally.groups) for tally in tallies), default=FEW_GROUPS)
            if any(tally.ungrouped for tally in tallies):
                ungrouped.append(domain)
            elif groups == 1:
                single.append(domain)
            elif any(np.isnan(tally.without_each(metric)).any() for tally in tallies):
                whole_class.append(domain)
            elif groups < FEW_GROUPS:
                few[domain] = groups
        if sum(domains[domain] for domain in (*single, *whole_class)) < LITTLE_WEIGHT:
            single, whole_class = [], []
        if sum(domains[domain] for domain in few) < LITTLE_WEIGHT:
            few = {}
        unpaired = [
            method
            for method, baseline in baselines.items()
            if any(
                ours.checksum != self.tallies[baseline, domain].get(trial, ours).checksum
                for domain in domains
                for trial, ours in self.tallies[method, domain].items()
            )
        ]
        return Limits(
            trials=trials,
            without_predictions=self.absent,
            unpaired=unpaired,
            mixed=self.mixed,
            trials_only=self.imported,
            ungrouped=ungrouped,
            single_group=single,
            single_group_class=whole_class,
            few_groups=few,
        )


def _aligned(
    tallies: dict[tuple[int, int], Tally],
    methods: int,
    trials: int,
    scale: Scale,
    answer: int,
    weight: float,
) -> DomainGroups:
    metric, partly = scale.measure.name, False
    # Scored on its 80%, a domain has other groups in each trial.
    names = np.unique(np.concatenate([tally.groups for tally in tallies.values()]))
    sizes, changes = np.zeros(len(names)), np.full((methods + 1, trials, len(names)), np.nan)
    for (method, trial), tally in tallies.items():
        places = names.searchsorted(tally.groups)
        sizes[places] += tally.sizes
        rows = {method: tally.without_each(metric)}
        if np.isnan(changes[methods, trial, 0]):
            rows[methods] = tally.constant_without_each(metric, answer)
        partly |= bool(np.isnan(rows[method]).any())
        for row, without in rows.items():
            changes[row, trial] = 0
            changes[row, trial, places] = np.nan_to_num(without - known_mean(without))
    return DomainGroups(names, sizes, changes * scale.merit(1), weight, partly)


def read_evidence(results: Results, dataset: str, methods: Sequence[str] = ()) -> Evidence:
    """Tallies the selected runs of these methods, or else of all."""
    evidence = Evidence(mixed=dataset in results.gathered.mixed, imported=results.imported)
    if results.imported:
        return evidence
    picks = [
        (method, trial, pick)
        for method in methods or results.methods(dataset)
        for domain in results.domains[dataset]
        for trial, pick in results.picks(dataset, method, domain, results.main_metric).items()
    ]
    # A run that was scored on several domains is then read once.
    picks.sort(key=lambda entry: (*entry[:2], entry[2].record.spec.held_out[0]))
    with progress(f"Reading predictions on {dataset}", len(picks)) as advance:
        for method, trial, pick in picks:
            if tally := results.tally(pick):
                evidence.tallies[method, pick.domain][trial] = tally
            elif method not in evidence.absent:
                evidence.absent.append(method)
            advance(1)
    return evidence
