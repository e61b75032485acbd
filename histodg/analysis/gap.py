"""How much a method loses on an unseen domain, and whether its threshold or its signal is lost."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np
from scipy.special import ndtr, ndtri

from histodg.analysis.evidence import Evidence, read_evidence
from histodg.analysis.intervals import Estimate, Panel
from histodg.analysis.results import Results
from histodg.analysis.selection import Pick
from histodg.analysis.summaries import Scale
from histodg.analysis.variance import Variance
from histodg.config import Metric
from histodg.runs.record import Checkpoint, Scores
from histodg.runs.spec import RunSpec
from histodg.targets import MEASURES, Floats, mean_defined

Cause = Literal["threshold", "signal", "both"]

NEGLIGIBLE_AUROC = 0.01


@dataclass(frozen=True)
class Fall:
    """How one measure falls from the training domains' unseen samples to the held-out domain."""

    validation: float
    held_out: float
    drop: Estimate
    biased: bool = False
    """Whether `validation` still holds the luck of selection. The drop then has no interval."""


@dataclass(frozen=True)
class Gap:
    """A method's domain gap, and its cause. Scores and drops are merits of `scale`."""

    method: str
    scale: Scale
    """It is accuracy's if the runs did not validate the measure that was asked for."""
    pooled: bool
    """Whether sites were scored together, as dealt sites validate."""
    validation: float
    held_out: float
    drop: Estimate
    biased: bool
    cause: Cause | None
    """It is None if nothing falls measurably, the data cannot tell, or no AUROC was validated.

    There may be a cause without a drop in `metric`, because AUROC does not see a shifted threshold.
    """
    accuracy_drop: Estimate | None
    """The drop in balanced accuracy, or in accuracy if that is the measure."""
    auroc_drop: Estimate | None

    @property
    def metric(self) -> Metric:
        return self.scale.measure.name


def domain_gap(results: Results, dataset: str, evidence: Evidence, method: str) -> Gap | None:
    """Measures the gap at the checkpoints that the report shows. It is None without a whole trial.

    The gap is that of single runs, scored by sample, because validation scores are.
    """
    if not results.specs[dataset].tests_new_sites:
        return None
    method = results.single(dataset, method)
    if results.by_group:
        results = results.by_sample()
        evidence = read_evidence(results, dataset, [method])

    def fall(measure: Metric) -> Fall | None:
        return _fall(results, dataset, evidence, method, measure)

    shown = results.main_metric if results.main_metric in results.recorded else "accuracy"
    if (main := fall(shown)) is None:
        return None
    accuracy = fall("accuracy" if shown == "accuracy" else "balanced_accuracy")
    auroc = fall("auroc")
    has_threshold = results.specs[dataset].data.positive is not None
    return Gap(
        method,
        results.scale(dataset, shown),
        bool(results.specs[dataset].dealing),
        main.validation,
        main.held_out,
        main.drop,
        main.biased,
        _cause(accuracy, auroc, has_threshold) if accuracy and auroc else None,
        accuracy.drop if accuracy else None,
        auroc.drop if auroc else None,
    )


def _cause(accuracy: Fall, auroc: Fall, has_threshold: bool) -> Cause | None:
    """Tells a shifted threshold from lost signal. Only a model with a positive class has one."""
    # A model that ranks worse also answers worse, so only the rest is the threshold's doing.
    explained = _best_accuracy(auroc.validation) - _best_accuracy(auroc.held_out)
    shifted = has_threshold and accuracy.drop.sign > 0 and explained < accuracy.drop.mean / 2
    if auroc.drop.sign > 0 and auroc.drop.mean >= NEGLIGIBLE_AUROC:
        return "both" if shifted else "signal"
    return "threshold" if shifted else None


def _best_accuracy(auroc: float) -> float:
    """Gives the accuracy at the best threshold, if two classes' scores are equally wide normals."""
    return float(ndtr(ndtri(auroc) / math.sqrt(2)))


def _fall(
    results: Results, dataset: str, evidence: Evidence, method: str, metric: Metric
) -> Fall | None:
    if metric not in results.recorded:
        return None
    trials, scale = results.trials(dataset), results.scale(dataset, metric)
    domains = {domain: domain for domain in results.sites.defined(dataset, metric)}
    if dealt := results.specs[dataset].dealing:
        evidence, domains = _by_fold(results, dataset, evidence, method, metric)
    if not domains:
        return None

    # Each of these is trials × domains.
    held_out, picked, fair = np.full((3, len(trials), len(domains)), np.nan)
    for column, (name, domain) in enumerate(domains.items()):
        for trial, pick in results.picks(dataset, method, domain, results.main_metric).items():
            place = trials.index(trial), column
            if not dealt:
                held_out[place] = results.score(pick, metric)
            elif tally := evidence.tallies[method, name].get(trial):
                held_out[place] = tally.score(metric)
            if pick.checkpoint.in_domain:  # other domains chose the checkpoint
                picked[place] = fair[place] = pick.checkpoint.mean_in_domain(metric)
            else:
                picked[place] = results.validated(dataset, pick.checkpoint, metric)
                fair[place] = _without_selection_bias(results, dataset, method, pick, metric)

    held_out, picked, fair = (scale.merit(1) * each for each in (held_out, picked, fair))
    biased = bool(np.isnan(fair - held_out).any(1).all())
    validation = picked if biased else fair
    whole = ~np.isnan(validation - held_out).any(1)
    if not whole.any():
        return None
    drops = np.where(whole[:, None], validation - held_out, np.nan)[None]
    groups = evidence.groups(
        [method], trials, dict.fromkeys(domains, 1 / len(domains)), scale, drops
    )
    panel = Panel(drops, groups, intervals=not (biased or evidence.absent or evidence.mixed))
    of_training = _training_patients_variance(results.specs[dataset], validation[whole].mean(1))
    (drop,) = panel.own_scores(np.array([0]), 1, of_training)
    return Fall(float(validation[whole].mean()), float(held_out[whole].mean()), drop, biased)


def _by_fold(
    results: Results, dataset: str, evidence: Evidence, method: str, metric: Metric
) -> tuple[Evidence, dict[str, str]]:
    """Pools each fold's sites, as their validation does. Returns also one site of each fold."""
    pooled, first_sites = Evidence(absent=evidence.absent, mixed=evidence.mixed), {}
    for name, sites in results.folds(dataset).items():
        tallies = results.pooled_tallies(dataset, method, results.main_metric, sites)
        if tallies and not any(math.isnan(tally.score(metric)) for tally in tallies.values()):
            pooled.tallies[method, name], first_sites[name] = tallies, sites[0]
    return pooled, first_sites


def _training_patients_variance(spec: RunSpec, by_trial: Floats) -> Variance | None:
    """Estimates how validation scores would change with other patients at the training sites.

    Every trial draws its validation part from the same patients, so more trials never average
    that noise out. If each domain is held out in turn, the held-out scores already resample them.
    """
    if not (spec.roles and spec.roles.test) or len(by_trial) < 2:
        return None
    share = spec.protocol.validation_fraction
    variance = by_trial.var(ddof=1) * share / (1 - share)
    return Variance(np.array([variance]), np.array([len(by_trial) - 1.0]))


def _without_selection_bias(
    results: Results, dataset: str, method: str, pick: Pick, metric: Metric
) -> float | None:
    """Gives a validation score from samples that had no say in choosing the checkpoint.

    The pick's own score is the best of many noisy tries, and that luck would pass for a gap. The
    result is None if the runs did not record what is needed to remove it.
    """
    selector, domains = results.selector(results.main_metric), pick.checkpoint.validation
    runs = results.runs_of_trial(dataset, method, pick.domain, pick.record.spec.trial)
    tried = [
        checkpoint
        for run in sorted(runs, key=lambda run: run.spec.draw)
        for checkpoint in run.checkpoints
        if checkpoint.validation.keys() == domains.keys()  # --mix admits other designs
    ]
    if selector.selection != "training-domain" or len(tried) < 2:
        return results.validated(dataset, pick.checkpoint, metric)
    if len(domains) < 2:
        return _chosen_by_other_folds(pick.checkpoint, tried, selector.metric, metric)

    def chosen_by_other_domains(domain: str) -> Scores:
        def elsewhere(checkpoint: Checkpoint) -> float:
            others = (checkpoint.validation[name] for name in domains if name != domain)
            mean = mean_defined(scores.of(selector.metric) for scores in others)
            return MEASURES[selector.metric].merit(mean)

        return max(tried, key=elsewhere).validation[domain]

    fair = {domain: chosen_by_other_domains(domain) for domain in domains}
    checkpoint = pick.checkpoint.model_copy(update={"validation": fair})
    return results.validated(dataset, checkpoint, metric)


def _chosen_by_other_folds(
    picked: Checkpoint, tried: Sequence[Checkpoint], select_by: Metric, metric: Metric
) -> float | None:
    """Scores each fifth of a lone domain's patients at the checkpoint that the others would pick.

    A fifth alone may lack a class, and so have no score. Its part in a score is therefore found as
    the jackknife does, from the scores of all patients and of the other four fifths.
    """
    folds = len(picked.leave_fold_out)
    if not folds or any(len(checkpoint.leave_fold_out) != folds for checkpoint in tried):
        return None

    def table(measure: Metric) -> tuple[Floats, Floats]:
        whole = [[checkpoint.mean_validation(measure)] for checkpoint in tried]
        rests = [[rest.of(measure) for rest in checkpoint.leave_fold_out] for checkpoint in tried]
        return np.array(whole, float), np.array(rests, float)

    (whole, rests), (_, criteria) = table(metric), table(select_by)
    if np.isnan(rests + criteria).any():
        return None
    (everyone,) = picked.validation.values()
    shares = np.array([rest.patches / everyone.patches for rest in picked.leave_fold_out])
    parts = whole - shares * rests
    own = tried.index(picked)
    chosen = (MEASURES[select_by].direction * criteria).argmax(0)
    luck = parts[own] - parts[chosen, np.arange(folds)]
    return MEASURES[metric].clip_score(float(whole[own, 0] - luck.sum()))
