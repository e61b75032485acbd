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
from histodg.analysis.variance import Variance
from histodg.config import Metric
from histodg.runs.record import Checkpoint, RunSpec, Scores
from histodg.targets import Floats, mean_defined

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
    """A method's domain gap, and its cause."""

    method: str
    metric: Metric
    """It is accuracy if the runs have no validation score under the measure that was asked for."""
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


def domain_gap(results: Results, dataset: str, evidence: Evidence, method: str) -> Gap | None:
    """Measures the gap at the checkpoints that the report shows. It is None without a whole trial.

    The gap is that of single runs, scored by sample, because validation scores are.
    """
    method = results.single(method)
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
        shown,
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
    domains, trials = results.defined(dataset, metric), results.trials(dataset)
    if metric not in results.recorded or not domains:
        return None

    # Each of these is trials × domains.
    held_out, picked, fair = np.full((3, len(trials), len(domains)), np.nan)
    for column, domain in enumerate(domains):
        for trial, pick in results.picks(dataset, method, domain, results.main_metric).items():
            place = trials.index(trial), column
            held_out[place] = results.score(pick, metric)
            if pick.checkpoint.in_domain:  # other domains chose the checkpoint
                picked[place] = fair[place] = pick.checkpoint.mean_in_domain(metric)
            else:
                picked[place] = results.validated(dataset, pick.checkpoint, metric)
                fair[place] = _without_selection_bias(results, dataset, method, pick, metric)

    biased = bool(np.isnan(fair - held_out).any(1).all())
    validation = picked if biased else fair
    whole = ~np.isnan(validation - held_out).any(1)
    if not whole.any():
        return None
    drops = np.where(whole[:, None], validation - held_out, np.nan)[None]
    groups = evidence.groups([method], trials, domains, metric, drops)
    panel = Panel(drops, groups, intervals=not (biased or evidence.absent or evidence.mixed))
    of_training = _training_patients_variance(results.specs[dataset], validation[whole].mean(1))
    (drop,) = panel.own_scores(np.array([0]), 1, of_training)
    return Fall(float(validation[whole].mean()), float(held_out[whole].mean()), drop, biased)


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
            return mean_defined(scores.of(selector.metric) for scores in others) or 0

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
    luck = parts[own] - parts[criteria.argmax(0), np.arange(folds)]
    return float(np.clip(whole[own, 0] - luck.sum(), 0, 1))
