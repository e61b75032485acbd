"""What model selection makes of a set of runs: one score a dataset, method, domain and trial."""

import copy
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from statistics import fmean

from histodg.analysis import ensembles
from histodg.analysis.blend import Blender
from histodg.analysis.roster import Roster
from histodg.analysis.selection import Pick, Selector, select
from histodg.analysis.sites import Sites
from histodg.analysis.summaries import (
    Column,
    Scale,
    Subgroup,
    Summary,
)
from histodg.analysis.tallies import ClassTally, Tally
from histodg.analysis.tally_store import TallyStore
from histodg.config import Metric, ReportSettings
from histodg.defaults import BLEND
from histodg.errors import UserError
from histodg.runs.collection import Gathered
from histodg.runs.fold import NO_ORACLE_IN_FOLDS
from histodg.runs.record import Checkpoint
from histodg.targets import MEASURES, mean_defined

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
        of_tuning: bool = False,
    ) -> None:
        cross_validates = settings.selection == "leave-one-domain-out"
        super().__init__(gathered, compared, cross_validates, of_tuning)
        if not self.records:
            raise UserError("No run has finished yet. Run `dvc repro` or `histodg sweep` first.")
        self.settings, self.imported = settings, imported
        self.tallies = TallyStore(gathered, cache)
        self.subgroups: dict[str, dict[Subgroup, list[str]]] = {}
        """This lists the keys of each subgroup's samples, by dataset."""
        targets = [spec.data.target for spec in self.specs.values()]
        self.measures: list[Metric] = [
            measure.name
            for measure in targets[0].measures
            if all(measure in target.measures for target in targets)
        ]
        """The measures that the target of every dataset has."""
        self.recorded = [m for m in self.measures if all(m in r.measures for r in self.records)]
        """The measures that every run took at each validation, and that can therefore select."""
        usual = [metric for metric in targets[0].default_measures if metric in self.recorded]
        self._usual: Metric = (usual or targets[0].default_measures)[0]
        self.main_metric: Metric = settings.metric or self._usual
        """The measure that orders and judges the rows."""
        self.metrics: list[Metric] = [self.main_metric]
        """The measures that the main tables show. Beside F1, the paper gives accuracy."""
        if self.main_metric == "f1":
            self.metrics.insert(0, "accuracy")
        self._picks: dict[tuple[str, str, str, Metric], dict[int, Pick]] = {}
        self._scores: dict[tuple[str, str, Column, Metric], TrialScores] = {}
        self.sites = Sites(self)
        self._require_reportable()
        self.blenders: dict[str, Blender] = {}
        for dataset in self.datasets:
            if settings.ensemble == "methods":
                self._add_blend(dataset)
            elif settings.ensemble and self.members(dataset) > 1:
                self._add_ensembles(dataset, settings.ensemble)

    @property
    def by_group(self) -> bool:
        return self.settings.by == "group"

    @property
    def summary(self) -> Summary:
        """The mean over domains that methods are judged by."""
        return Summary(self.settings.judged_summary)

    def scale(self, dataset: str, metric: Metric | None = None) -> Scale:
        measure = MEASURES[metric or self.main_metric]
        if measure.higher_is_better:
            return Scale(measure)
        return Scale(measure, self.sites.chance(dataset, None, measure.name) or 1)

    def members(self, dataset: str) -> int:
        """The number of runs in an ensemble, or of each method's in a blend."""
        return len((self.draws if self.settings.ensemble == "draws" else self.trials)(dataset))

    def spans_trials(self, row: str) -> bool:
        return row in self.ensembles and self.settings.ensemble != "draws"

    def is_blend(self, row: str) -> bool:
        return row == BLEND and bool(self.blenders)

    def _add_blend(self, dataset: str) -> None:
        if dataset not in self.specs:
            return
        tuner = None
        if self.specs[dataset].fold.roles.test and not (tuner := self._tuner(dataset)):
            return
        if (blender := Blender(self, dataset, tuner)).candidates:
            self.blenders[dataset], self._rows[dataset][BLEND] = blender, BLEND
            self.ensembles[BLEND] = BLEND

    def _tuner(self, dataset: str) -> Blender | None:
        """Makes the blends of a study with test domains, from runs that hold out training sites."""
        runs = (run.spec for run in self.gathered.records)
        if any(spec.tunes_blend and spec.dataset == dataset for spec in runs):
            plain = self.settings.model_copy(update={"ensemble": None})
            tuning = Results(self.gathered, plain, of_tuning=True)
            tuning.tallies = self.tallies
            return Blender(tuning, dataset)
        if self.gathered.missing:
            return None
        raise UserError(
            "The test domains must have no say in a blend, so it needs runs that hold out training "
            "sites. There are none. Sweep again with -S report.ensemble=methods, and with a method "
            "that needs only one training site, such as Probe."
        )

    def single(self, dataset: str, row: str) -> str:
        """A blend's runs are represented by those of its first candidate."""
        if self.is_blend(row) and dataset in self.blenders:
            return self.blenders[dataset].candidates[0]
        return super().single(dataset, row)

    def _require_reportable(self) -> None:
        """Refuses settings under which these runs make no honest table."""
        settings, imported, compared = self.settings, self.imported, self.compared
        for target in (spec.data.target for spec in self.specs.values()):
            target.require_measure(self.main_metric)
            target.require_measure(self.asked_to_select(self.main_metric))
        if imported and self.main_metric not in self.recorded:
            raise UserError(
                f"The runs have neither {MEASURES[self.main_metric].title} nor predictions. "
                f"Choose --metric {' or '.join(self.recorded)}."
            )
        if settings.selection == "oracle" and any(
            s.roles and s.roles.test for s in self.specs.values()
        ):
            raise UserError(
                "Oracle selection would choose by the test domains, and these runs have "
                "domains.test to rule that out. Use --selection training-domain."
            )
        if settings.selection == "oracle" and any(spec.dealing for spec in self.specs.values()):
            raise UserError(NO_ORACLE_IN_FOLDS)
        if self._cross_validates:
            self._require_extra_runs()
        if imported and (self.by_group or settings.ensemble):
            raise UserError("These runs have no predictions. Leave out --by and --ensemble.")
        if settings.ensemble == "methods" and compared:
            raise UserError(
                f"A blend needs one value of {compared[0]}. Choose it with --where, or leave out "
                "--ensemble methods."
            )
        if settings.ensemble in ("trials", "methods") and settings.selection == "oracle":
            raise UserError(
                "Under oracle selection each trial has seen samples that the others are scored "
                "on, so trials make no ensemble. Use --ensemble draws, or another --selection."
            )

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
        other._scores, other.sites = {}, Sites(other)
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
        if dataset in self.specs and self.specs[dataset].dealing:  # Such sites are never split.
            selector = replace(selector, part="all")
        if self.is_blend(method):
            blender = self.blenders.get(dataset)
            self._picks[key] = blender.picks(domain) if blender else {}
        elif self.spans_trials(method):
            single = self.single(dataset, method)
            each = {d: self.picks(dataset, single, d, shown) for d in self.domains[dataset]}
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

    def picks_by_trial(
        self, dataset: str, method: str, shown: Metric, domains: Sequence[str] = ()
    ) -> dict[int, list[Pick]]:
        """Lists the picks on these domains, or else on all, in each trial that has them all."""
        each = [self.picks(dataset, method, d, shown) for d in domains or self.domains[dataset]]
        whole = (t for t in self.trials(dataset) if each and all(t in picks for picks in each))
        return {trial: [picks[trial] for picks in each] for trial in whole}

    def pooled_tallies(
        self, dataset: str, method: str, shown: Metric, among: Subgroup | Sequence[str] = ()
    ) -> dict[int, Tally]:
        """Tallies, by trial, the samples of a subgroup, or of some domains, or else of all.

        If one trial's predictions are missing there are none, lest the rest pass for the mean.
        """
        keys, domains = (
            (self.subgroups[dataset][among], ()) if isinstance(among, Subgroup) else (None, among)
        )
        by_trial = {} if self.imported else self.picks_by_trial(dataset, method, shown, domains)
        found = {
            t: self.tallies.pooled(picks, self.by_group, keys) for t, picks in by_trial.items()
        }
        whole = {trial: tally for trial, tally in found.items() if tally}
        return whole if len(whole) == len(found) else {}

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
        is_missing = recorded is None and not self.imported and pick.record.spec.data.classes
        if is_missing and isinstance(tally := self.tally(pick), ClassTally):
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

    def scores(self, dataset: str, method: str, column: Column, shown: Metric) -> TrialScores:
        """Gives the held-out scores. A summary is over the domains where the measure is defined."""
        if (key := (dataset, method, column, shown)) in self._scores:
            return self._scores[key]
        if column is Summary.POOLED or isinstance(column, Subgroup):
            found = self._pooled(
                dataset, method, column if isinstance(column, Subgroup) else (), shown
            )
        else:
            score_of: _ScoreOf = partial(self.score, metric=shown)
            if self.spans_trials(method):
                score_of = partial(ensembles.as_a_trial, score=score_of)
            weights = self.sites.weights(dataset, shown, column)
            found = self._of_picks(dataset, method, weights, shown, score_of)
            if not self.sites.is_defined(dataset, column, shown):
                # No further run would define it, so nothing is missing.
                found = TrialScores(found.by_trial, complete=True)
        self._scores[key] = found
        return found

    def _pooled(
        self, dataset: str, method: str, among: Subgroup | tuple[()], shown: Metric
    ) -> TrialScores:
        tallies = self.pooled_tallies(dataset, method, shown, among)
        values = {t: v for t, tally in tallies.items() if not math.isnan(v := tally.score(shown))}
        if self.spans_trials(method) and values:  # There is one such ensemble, and so no spread.
            values = {min(values): fmean(values.values())}
        return TrialScores(values, self.scores(dataset, method, None, shown).complete)

    def validation(
        self, dataset: str, method: str, domain: str | None, shown: Metric
    ) -> TrialScores:
        """Gives the validation scores at the picked checkpoints, if every run has them."""
        # No run keeps its predictions on validation samples, which an ensemble would need.
        if shown not in self.recorded or method in self.ensembles or dataset not in self.specs:
            return TrialScores({}, self.scores(dataset, method, domain, shown).complete)
        domains = [domain] if domain else [own[0] for own in self.folds(dataset).values()]
        weights = dict.fromkeys(domains, 1 / len(domains))
        return self._of_picks(
            dataset, method, weights, shown, lambda p: self.validated(dataset, p.checkpoint, shown)
        )

    def validated(self, dataset: str, checkpoint: Checkpoint, metric: Metric) -> float | None:
        """Averages over the domains where the measure is defined. Release 0.1.0 gave others 0."""
        return mean_defined(
            value
            for domain, scores in checkpoint.validation.items()
            if (value := scores.of(metric)) != 0
            or domain not in self.domains[dataset]
            or domain in self.sites.defined(dataset, metric)
        )

    def _of_picks(
        self,
        dataset: str,
        method: str,
        domains: Mapping[str, float],
        shown: Metric,
        score_of: _ScoreOf,
    ) -> TrialScores:
        """Domains are averaged within a trial, and a trial that lacks one is left out."""
        picks = [self.picks(dataset, method, domain, shown) for domain in domains]
        values, trials = {}, self.trials(dataset)
        for trial in trials:
            found = [score_of(by_trial[trial]) for by_trial in picks if trial in by_trial]
            known = [value for value in found if value is not None]
            if known and len(known) == len(domains):
                values[trial] = fmean(known, list(domains.values()))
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
            return -len(known), dropped.count(method), -MEASURES[self.main_metric].merit(sum(known))

        return sorted(names, key=standing)

    def selected_method(self, dataset: str, among: Iterable[str] | None = None) -> str | None:
        """Finds the method with the best validation score, without seeing held-out scores."""
        metric = self.selector(self.main_metric).metric
        found = {m: self.validation(dataset, m, None, metric) for m in among or self.rows(dataset)}
        merit = MEASURES[metric].merit
        standing = {m: (s.complete, merit(s.mean)) for m, s in found.items() if s.mean is not None}
        return max(sorted(standing), key=standing.__getitem__, default=None)
