"""Calibrates a model on local cases, and measures what that gains on other patients."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd
from scipy.special import softmax

from histodg._util.progress import counted
from histodg.analysis.case_scores import (
    TITLES,
    CaseScores,
    Labels,
    number_known_patients,
    t_quantile,
)
from histodg.analysis.intervals import LEVEL
from histodg.deploy.card import Calibration
from histodg.deploy.local import thresholds
from histodg.deploy.local.cases import Cases, sample_noun
from histodg.deploy.model import Model
from histodg.deploy.overlap import find_overlap
from histodg.errors import UserError
from histodg.render.formats import printable, text_table
from histodg.render.table import NOTHING, Table, TableEntry, percent, points, words
from histodg.targets import Classes, Floats
from histodg.workspace import Workspace

LEAST_PATIENTS = 5
FOLDS = 10
NAME_PATIENTS = "Give a group column, or --group-pattern."


@dataclass(frozen=True)
class Calibrated:
    """A calibrated model, with its scores before and after."""

    model: Model
    before: CaseScores
    after: CaseScores
    """Scores each patient under a calibration that was fitted without them."""
    warnings: list[str]

    def table(self) -> Table:
        rows = []
        for name, title in TITLES.items():
            if name == "auroc":  # Between two classes, one calibration cannot change it.
                continue
            before, after = self.before.measures[name], self.after.measures[name]
            gain, ends = after.gain_over(before)
            span = f"{points(ends[0])} to {points(ends[1])}" if ends else NOTHING
            changes = percent(gain, signed=True), TableEntry(span, interval=ends)
            rows.append([words(title), percent(before.value), percent(after.value), *changes])
        notes = []
        if (floor := self.after.calibration_floor) is not None:
            errors = [scores.curves.calibration_error for scores in (self.before, self.after)]
            change = percent(errors[1] - errors[0], signed=True)
            rows.append([words("calibration error"), *map(percent, errors), change, TableEntry("")])
            notes.append(
                f"On so many cases, a perfect model's calibration error is up to {100 * floor:.1f}."
            )
        calibration = self.model.card.calibration
        units = "patients" if calibration and calibration.patients else "samples"
        return Table(
            "calibration",
            f"By cross-validation over {units}, in %",
            ["measure", "before", "after", "change", f"{LEVEL:.0%} interval"],
            rows,
            notes,
        )

    def __str__(self) -> str:
        card = self.model.card
        lines = [dict(card.facts())["Calibration"]]
        lines += [f"warning: {warning}" for warning in self.warnings]
        return "\n".join([text_table(self.table()), *map(printable, lines), card.notice])


@dataclass(frozen=True)
class Fitted:
    """A calibration, with its cross-validated scores."""

    calibration: Calibration
    scores: CaseScores
    warnings: list[str]


def check_target(model: Model, sensitivity: float | None) -> None:
    if not model.classes:
        raise UserError(
            f"{model.card.title} cannot be calibrated: calibration adjusts the probabilities of "
            "classes, and its target has none. `histodg evaluate` shows how its predictions "
            "compare with what was observed."
        )
    if sensitivity is None:
        return
    if not 0 < sensitivity < 1:
        raise UserError(
            f"--sensitivity cannot be {sensitivity:g}. Give a share below 1, such as 0.95."
        )
    if model.card.spec.data.positive is None:
        raise UserError(
            f"--sensitivity needs a positive class, and this model has {len(model.classes)} "
            "classes. Leave it out, and the temperature alone is fitted."
        )


def calibrate_on(
    model: Model, cases: Cases, sensitivity: float | None = None, workspace: Workspace | None = None
) -> Calibrated:
    """Returns a new model, whose calibration takes the place of any that `model` has."""
    check_target(model, sensitivity)
    overlap = find_overlap(model.card, cases.table, workspace, ["training"])
    if sensitivity and overlap.same_sample.any():
        raise UserError(
            f"The model was trained on {overlap.same_sample.sum():,} of these "
            f"{counted(len(cases.table), sample_noun(model))}, so they cannot show its sensitivity "
            "on new patients. Leave them out: `histodg evaluate` marks them in predictions.csv."
        )
    positive, given = model.card.spec.data.positive_label, cases.scored.probabilities
    logits = cases.scored.logits.astype(np.float64) * model.networks.temperature
    shares = model.card.recalibration.shares if model.card.recalibration else None
    fitted = fit_calibration(logits, cases.table, model.classes, positive, sensitivity, shares)
    patients = number_known_patients(cases.table["group"])
    before = CaseScores.of(cases.labels, given, model.answers(given), patients, positive)
    card = model.card.model_copy(update={"calibration": fitted.calibration})
    calibrated = Model(card, model.tensors(), model.reference)
    calibrated.workspace = workspace
    return Calibrated(calibrated, before, fitted.scores, overlap.warnings + fitted.warnings)


def fit_calibration(
    logits: Floats,
    table: pd.DataFrame,
    classes: Sequence[str],
    positive: int | None,
    sensitivity: float | None = None,
    shares: Sequence[float] | None = None,
) -> Fitted:
    """Fits and cross-validates a calibration. `table` has each `domain`, `group` and `label`.

    Where no threshold is set, a blend goes on answering by its `shares`.
    """
    unchanged = (logits - np.log(shares or 1)).argmax(1)
    labels, patients = table["label"].to_numpy(np.int64), number_known_patients(table["group"])
    known = table[table["group"] != ""]
    _require_two_classes(classes, labels)
    positive_patients = None
    if sensitivity and positive is not None:
        positive_patients = known["group"][known["label"] == positive].nunique()
        _require_positive_patients(positive_patients, classes[positive], sensitivity)
    # Without patients, the folds can only keep samples apart.
    units, unit = (patients, "patient") if len(known) else (np.arange(len(table)), "sample")
    _require_folds(classes, labels, units, unit)

    def fit(rows: thresholds.Mask) -> tuple[float, float | None]:
        temperature = thresholds.fit_temperature(logits[rows], labels[rows])
        if positive is None:
            return temperature, None
        scores = softmax(logits[rows] / temperature, 1)[:, positive]
        is_positive = labels[rows] == positive
        if sensitivity is None:
            return temperature, thresholds.balanced_threshold(scores, is_positive)
        threshold = thresholds.sensitive_threshold(scores, is_positive, patients[rows], sensitivity)
        return temperature, threshold

    folds = _folds(labels, units)
    probabilities, answers = np.empty_like(logits), unchanged.copy()
    for fold in np.unique(folds):
        left_out = folds == fold
        temperature, threshold = fit(~left_out)
        probabilities[left_out] = softmax(logits[left_out] / temperature, 1)
        if threshold is not None:
            target = Classes(classes, positive, threshold)
            answers[left_out] = target.called(probabilities[left_out])
    scores = CaseScores.of(labels, probabilities, answers, patients, positive)

    temperature, threshold = fit(np.ones(len(labels), bool))
    calibration = Calibration(
        temperature=temperature,
        threshold=threshold,
        sensitivity=sensitivity,
        patients=known["group"].nunique() or None,
        domains=sorted(set(table["domain"])),
    )
    warnings = _doubts(calibration)
    if threshold is None:
        return Fitted(calibration, scores, warnings)

    if sensitivity is None:
        plain = CaseScores.of(labels, probabilities, unchanged, patients, positive)
        if reason := _reason_for_no_threshold(scores, plain):
            calibration.threshold, scores = None, plain
            warnings.append(f"No threshold was set, since {reason}.")
    else:
        _require_better_than_chance(scores, sensitivity)
        is_positive = labels == positive
        found = softmax(logits[is_positive] / temperature, 1)[:, positive] >= threshold
        interval = thresholds.sensitivity_interval(found, patients[is_positive])
        calibration.positive_patients = positive_patients
        calibration.sensitivity_interval = interval
        calibration.specificity = scores.measures["specificity"].value
    return Fitted(calibration, scores, warnings)


def _folds(labels: Labels, units: Labels) -> Labels:
    """Deals the units in the order of their mean label, so that no fold takes a whole class."""
    order = np.argsort(np.bincount(units, labels) / np.bincount(units), kind="stable")
    return np.asarray(order.argsort()[units] % FOLDS)


def _require_two_classes(classes: Sequence[str], labels: Labels) -> None:
    if (labels == labels[0]).all():
        only = classes[labels[0]]
        raise UserError(
            f"All these cases are {only}, which cannot show where the classes part. Add cases of "
            f"{' or '.join(name for name in classes if name != only)}."
        )


def _require_folds(classes: Sequence[str], labels: Labels, units: Labels, unit: str) -> None:
    if (count := units.max() + 1) < LEAST_PATIENTS:
        raise UserError(
            f"These cases are of {counted(count, unit)}, and cross-validation needs at least "
            f"{LEAST_PATIENTS}. Add patients, or check the group column."
        )
    if len(classes) > 2:
        return
    for label, name in enumerate(classes):
        if len(np.unique(units[labels == label])) < 2:
            raise UserError(
                f"Only one {unit} has {name}, and cross-validation needs each class in at least "
                "two. Add patients who have it."
            )


def _require_positive_patients(count: int, positive: str, sensitivity: float) -> None:
    needed = thresholds.patients_needed(sensitivity)
    if count >= needed:
        return
    problem = f"A sensitivity of {sensitivity:.1%} takes {needed:,} patients with {positive} to set"
    if not count:
        raise UserError(f"{problem}, and the patients of these cases are unknown. {NAME_PATIENTS}")
    most = math.floor(100 * thresholds.best_sensitivity(count)) / 100
    raise UserError(
        f"{problem}, and these cases have {count:,}. More samples of the same patients do not "
        f"help. Add patients, ask for at most {most:g}, or leave out --sensitivity."
    )


def _beats_chance(scores: CaseScores) -> bool:
    """Tests, one-sided, whether the balanced accuracy is above a half."""
    balanced = scores.measures["balanced_accuracy"]
    if balanced.interval is None:  # The patients are unknown.
        return balanced.value > 0.5
    return bool(balanced.value - t_quantile(balanced.dof, LEVEL) * balanced.variance**0.5 > 0.5)


def _require_better_than_chance(scores: CaseScores, sensitivity: float) -> None:
    if not _beats_chance(scores):
        found, passed = (scores.measures[name].value for name in ("sensitivity", "specificity"))
        raise UserError(
            f"These cases do not show that a threshold for a sensitivity of {sensitivity:.1%} is "
            f"better than chance: on patients left out, its sensitivity was {found:.1%} and its "
            f"specificity {passed:.1%}. Ask for less, add patients, or use a better model. "
            "`histodg evaluate` shows the ROC curve."
        )


def _reason_for_no_threshold(with_threshold: CaseScores, without: CaseScores) -> str | None:
    new, old = (scores.measures["balanced_accuracy"].value for scores in (with_threshold, without))
    if new < old:
        return "on the cases left out it did worse than the most probable class"
    if not _beats_chance(with_threshold):
        return "these cases do not show that one is better than chance"
    return None


def _doubts(calibration: Calibration) -> list[str]:
    doubts = []
    if calibration.patients is None:
        doubts.append(
            "The patients are unknown, so the gain has no interval and may look too good. "
            + NAME_PATIENTS
        )
    if len(calibration.domains) > 1:
        doubts.append("One calibration serves all these domains. If they differ, fit one for each.")
    if calibration.temperature > 0.99 * thresholds.TEMPERATURES[1]:
        doubts.append(
            "The model's confidence says nothing here, so all its probabilities have become "
            "nearly equal. Go by the `prediction` column."
        )
    return doubts
