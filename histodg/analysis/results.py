"""What model selection makes of a set of runs: one score a dataset, method, domain and trial."""

import copy
import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from statistics import fmean

import numpy as np

from histodg.analysis import ensembles
from histodg.analysis.roster import Roster
from histodg.analysis.selection import Pick, Selector, select
from histodg.analysis.tallies import Tally
from histodg.analysis.tally_store import TallyStore
from histodg.config import Metric, ReportSettings
from histodg.errors import UserError
from histodg.runs.collection import Gathered
from histodg.runs.record import Checkpoint
from histodg.targets import Floats, mean_defined
from histodg.targets.classes import CLASS_MEASURES

_ScoreOf = Callable[[Pick], float | None]


@dataclass(frozen=True)
class TrialScores:
    """One entry of a table: a score for each trial."""

    by_trial: dict[int, float]
    """It is empty if there was nothing to select, or if the measure is undefined."""
    complete: bool

    @property
    def mean(self) -> float | None:
        return fmean(self.by_trial.values()) if self.by_trial else None

    @property
    def error(self) -> float | None:
        """DomainBed's standard error over trials, or None for one trial, which shows none."""
        if (mean := self.mean) is None or len(self.by_trial) < 2:
            return None
        return math.hypot(*(value - mean for value in self.by_trial.values())) / len(self.by_trial)


class Results(Roster):
    """Selects and scores runs, which `histodg.analysis.comparability` has found comparable."""

    def __init__(
        self,
        gathered: Gathered,
        settings: ReportSettings,
        *,
        imported: bool = False,
        compared: Sequence[str] = (),
        cache: Path | None = None,
    ) -> None:
        super().__init__(gathered, compared, settings.selection == "leave-one-domain-out")
        if not self.records:
            raise UserError("No run has finished yet. Run `dvc repro` or `histodg sweep` first.")
        self.settings, self.imported = settings, imported
        self.tallies = TallyStore(gathered, cache)
        self.recorded: list[Metric] = [
            metric
            for metric in CLASS_MEASURES
            if all(metric in run.measures for run in self.records)
        ]
        """The measures that every run took at each validation, and that can therefore select."""
        self._usual: Metric = "f1" if "f1" in self.recorded else "accuracy"
        self.main_metric: Metric = settings.metric or self._usual
        """The measure that orders and judges the rows."""
        self.metrics: list[Metric] = [self.main_metric]
        """The measures that the main tables show. Beside F1, the paper gives accuracy."""
        if self.main_metric == "f1":
            self.metrics.insert(0, "accuracy")
        self._picks: dict[tuple[str, str, str, Metric], dict[int, Pick]] = {}
        self._scores: dict[tuple[str, str, str | None, Metric], TrialScores] = {}
        self._constants: dict[tuple[str, str, Metric], Floats | None] = {}
        if imported and self.main_metric not in self.recorded:
            raise UserError(
                f"The runs have neither {CLASS_MEASURES[self.main_metric].title} nor predictions. "
                f"Choose --metric {' or '.join(self.recorded)}."
            )
        if settings.selection == "oracle" and any(
            s.roles and s.roles.test for s in self.specs.values()
        ):
            raise UserError(
                "Oracle selection would choose by the test domains, and these runs have "
                "domains.test to rule that out. Use --selection training-domain."
            )
        if self._cross_validates:
            self._require_extra_runs()
        if imported and (self.by_group or settings.ensemble):
            raise UserError("These runs have no predictions. Leave out --by and --ensemble.")
        if settings.ensemble == "trials" and settings.selection == "oracle":
            raise UserError(
                "Under oracle selection each trial has seen samples that the others are scored "
                "on, so trials make no ensemble. Use --ensemble draws, or another --selection."
            )
        for dataset in self.datasets:
            if settings.ensemble and self.members(dataset) > 1:
                self._add_ensembles(dataset, settings.ensemble)

    @property
    def by_group(self) -> bool:
        return self.settings.by == "group"

    def members(self, dataset: str) -> int:
        """The number of runs in an ensemble."""
        return len((self.draws if self.settings.ensemble == "draws" else self.trials)(dataset))

    def spans_trials(self, row: str) -> bool:
        return row in self.ensembles and self.settings.ensemble == "trials"

    def _require_extra_runs(self) -> None:
        if any(run.spec.serves_selection_only for run in self.records):
            return
        remedy = (
            "Run DomainBed's sweep without --single_test_envs."
            if self.imported
            else "Plan them with `dvc exp run -S sweep.leave_one_domain_out=true`."
        )
        raise UserError(
            "Leave-one-domain-out selection needs at least three domains, and extra runs that "
            f"hold out two of them. There are none. {remedy}"
        )

    def judged_by(self, metric: Metric) -> "Results":
        """Gives a copy with the same picks, under another main measure."""
        other, selecting = copy.copy(self), self.selector(self.main_metric).metric
        other.settings = self.settings.model_copy(update={"select_by": selecting})
        other.main_metric, other._scores = metric, {}
        return other

    def by_sample(self) -> "Results":
        """Gives the same picks scored by sample, as validation is."""
        if not self.by_group:
            return self
        other = copy.copy(self)
        other.settings = self.settings.model_copy(update={"by": "sample"})
        other._scores, other._constants = {}, {}
        return other

    def asked_to_select(self, shown: Metric) -> Metric:
        return shown if self.settings.select_by == "own" else self.settings.select_by

    def selector(self, shown: Metric) -> Selector:
        """Gives the selection rule of a column that shows this metric, in every row."""
        asked = self.asked_to_select(shown)
        metric = asked if asked in self.recorded else self._usual
        return Selector(self.settings.selection, metric, self.settings.part, self.imported)

    def picks(self, dataset: str, method: str, domain: str, shown: Metric) -> dict[int, Pick]:
        """Selects a checkpoint in each trial that has one to offer."""
        selector = self.selector(shown)
        key = dataset, method, domain, selector.metric
        if key in self._picks:
            return self._picks[key]
        if self.spans_trials(method):
            each = {
                d: self.picks(dataset, self.single(method), d, shown) for d in self.domains[dataset]
            }
            whole = {
                t: pick for t, pick in each[domain].items() if all(t in e for e in each.values())
            }
            self._picks[key] = ensembles.of_trials(whole)
        else:
            choose = ensembles.of_draws if method in self.ensembles else select
            self._picks[key] = {
                trial: pick
                for trial in self.trials(dataset)
                if (pick := choose(self.runs_of_trial(*key[:3], trial), domain, selector))
            }
        return self._picks[key]

    def tally(self, pick: Pick) -> Tally | None:
        return self.tallies.of(pick, self.by_group)

    def score(self, pick: Pick, metric: Metric) -> float | None:
        """Gives the pick's score, or None if it is undefined or needs absent predictions."""
        recorded = None if self.by_group or pick.members else pick.scores.of(metric)
        # Release 0.1.0 gave an undefined F1 as 0.
        doubtful = metric == "f1" and recorded == 0 and pick.scores.confusion is None
        unrecorded = self.by_group or pick.members or metric not in pick.record.measures
        if (doubtful or unrecorded) and (tally := self.tally(pick)):
            return None if math.isnan(value := tally.score(metric)) else value
        return recorded

    def confusion(self, pick: Pick) -> list[list[int]] | None:
        recorded = None if self.by_group or pick.members else pick.scores.confusion
        if recorded is None and not self.imported and (tally := self.tally(pick)):
            counts: list[list[int]] = tally.confusion.tolist()
            return counts
        return recorded

    def one_class_trials(self, dataset: str, method: str, domain: str, shown: Metric) -> int:
        """Counts the trials that give all samples one class, although the domain has others."""
        picks = self.picks(dataset, method, domain, shown).values()
        return sum(
            sum(map(any, rows)) > 1 and sum(map(any, zip(*rows, strict=True))) == 1
            for pick in picks
            if (rows := self.confusion(pick))
        )

    def _constant_scores(self, dataset: str, domain: str, metric: Metric) -> Floats | None:
        """Scores each constant answer, averaged over trials. It is None without class counts.

        The scores are NaN if the measure is undefined in some trial.
        """
        if (key := (dataset, domain, metric)) not in self._constants:
            counts: dict[int, list[int]] = {}
            for method in self.rows(dataset):
                for trial, pick in self.picks(dataset, method, domain, metric).items():
                    if trial not in counts and (rows := self.confusion(pick)):
                        counts[trial] = [sum(row) for row in rows]
            positive = self.specs[dataset].data.positive_label
            by_trial = [
                CLASS_MEASURES[metric].of_constants(sizes, positive) for sizes in counts.values()
            ]
            self._constants[key] = np.mean(by_trial, 0) if by_trial else None
        return self._constants[key]

    def defined(self, dataset: str, metric: Metric) -> list[str]:
        """Lists the domains that are not known to lack a class which the measure needs."""
        each = {d: self._constant_scores(dataset, d, metric) for d in self.domains[dataset]}
        return [d for d, scores in each.items() if scores is None or not np.isnan(scores).any()]

    def constant_answer(self, dataset: str, metric: Metric) -> int | None:
        """Finds the class that is the best constant answer over all domains together.

        A model does not know which domain a sample is from, so chance may not know it either.
        """
        each = (self._constant_scores(dataset, d, metric) for d in self.defined(dataset, metric))
        known = [scores for scores in each if scores is not None]
        return int(np.mean(known, 0).argmax()) if known else None

    def chance(self, dataset: str, domain: str | None, metric: Metric) -> float | None:
        """Gives the score of the best constant answer. No domain means the average over them."""
        answer, defined = self.constant_answer(dataset, metric), self.defined(dataset, metric)
        if answer is None or (domain is not None and domain not in defined):
            return None
        levels = []
        for name in defined if domain is None else [domain]:
            if (scores := self._constant_scores(dataset, name, metric)) is None:
                return None
            levels.append(scores[answer])
        return fmean(levels)

    def scores(self, dataset: str, method: str, domain: str | None, shown: Metric) -> TrialScores:
        """Gives the held-out scores. No domain means the average where the measure is defined."""
        if (key := (dataset, method, domain, shown)) not in self._scores:
            defined = self.defined(dataset, shown)
            domains = defined if domain is None else [domain]
            score_of: _ScoreOf = partial(self.score, metric=shown)
            if self.spans_trials(method):
                score_of = partial(ensembles.as_a_trial, score=score_of)
            found = self._of_picks(dataset, method, domains, shown, score_of)
            if self.domains[dataset] and not set(domains) & set(defined):
                # No further run would define it, so nothing is missing.
                found = TrialScores(found.by_trial, complete=True)
            self._scores[key] = found
        return self._scores[key]

    def validation(
        self, dataset: str, method: str, domain: str | None, shown: Metric
    ) -> TrialScores:
        """Gives the validation scores at the picked checkpoints, if every run has them."""
        # No run keeps its predictions on validation samples, which an ensemble would need.
        if shown not in self.recorded or method in self.ensembles:
            return TrialScores({}, self.scores(dataset, method, domain, shown).complete)
        domains = self.domains[dataset] if domain is None else [domain]
        return self._of_picks(
            dataset, method, domains, shown, lambda p: self.validated(dataset, p.checkpoint, shown)
        )

    def validated(self, dataset: str, checkpoint: Checkpoint, metric: Metric) -> float | None:
        """Averages over the domains where the measure is defined. Release 0.1.0 gave others 0."""
        return mean_defined(
            value
            for domain, scores in checkpoint.validation.items()
            if (value := scores.of(metric)) != 0
            or domain not in self.domains[dataset]
            or domain in self.defined(dataset, metric)
        )

    def _of_picks(
        self, dataset: str, method: str, domains: list[str], shown: Metric, score_of: _ScoreOf
    ) -> TrialScores:
        """Domains are averaged within a trial, and a trial that lacks one is left out."""
        picks = [self.picks(dataset, method, domain, shown) for domain in domains]
        values, trials = {}, self.trials(dataset)
        for trial in trials:
            found = [score_of(by_trial[trial]) for by_trial in picks if trial in by_trial]
            known = [value for value in found if value is not None]
            if known and len(known) == len(domains):
                values[trial] = fmean(known)
        lacking = any(self.lacking(dataset, method, domain) for domain in domains)
        return TrialScores(values, len(values) == len(trials) and not lacking)

    def overall(self, method: str, shown: Metric, datasets: Sequence[str]) -> TrialScores:
        """Averages the datasets' means into one value, if the method has them all."""
        each = [self.scores(dataset, method, None, shown) for dataset in datasets]
        means = [scores.mean for scores in each if scores.mean is not None]
        if len(means) < len(each):
            return TrialScores({}, False)
        return TrialScores({0: fmean(means)}, all(scores.complete for scores in each))

    def methods(self, *datasets: str) -> list[str]:
        """Lists the rows, best first. Those that lack a dataset or were screened out come last."""
        names = sorted({method for dataset in datasets for method in self.rows(dataset)})

        dropped = [method for dataset in datasets for method in self.screened_out(dataset)]

        def standing(method: str) -> tuple[int, int, float]:
            means = [self.scores(d, method, None, self.main_metric).mean for d in datasets]
            known = [mean for mean in means if mean is not None]
            return -len(known), dropped.count(method), -sum(known)

        return sorted(names, key=standing)

    def selected_method(self, dataset: str, among: Iterable[str] | None = None) -> str | None:
        """Finds the method with the best validation score, without seeing held-out scores."""
        metric = self.selector(self.main_metric).metric
        found = {m: self.validation(dataset, m, None, metric) for m in among or self.rows(dataset)}
        standing = {m: (s.complete, s.mean) for m, s in found.items() if s.mean is not None}
        return max(sorted(standing), key=standing.__getitem__, default=None)
