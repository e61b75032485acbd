"""The scores that a paper gives of the predicted probability of one outcome."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from histodg.targets.measures import Floats, Measure, unbounded

RISK_MEASURES = (
    Measure(name="auprc", title="AUPRC"),
    Measure(name="ppv", title="PPV"),
    Measure(name="npv", title="NPV"),
    Measure(name="brier", title="Brier score", higher_is_better=False),
    unbounded("calibration_slope", "calibration slope"),
    unbounded("calibration_intercept", "calibration intercept"),
)
LEAST_RISK = 1e-7
"""Probabilities are stored in float32, where more extreme ones round to 0 or 1."""
NEWTON_STEPS = 100


def risk_scores(
    happened: NDArray[np.bool_], risk: NDArray[Any], called: NDArray[np.bool_]
) -> dict[str, float | None]:
    """Returns each of `RISK_MEASURES` by its name. `called` marks the answers of yes."""
    risk = risk.astype(np.float64)
    scores: dict[str, float | None] = dict.fromkeys(measure.name for measure in RISK_MEASURES)
    scores["ppv"] = float(happened[called].mean()) if called.any() else None
    scores["npv"] = None if called.all() else float(1 - happened[~called].mean())
    scores["brier"] = float(np.mean((risk - happened) ** 2))
    if happened.all() or not happened.any():
        return scores

    bounded = risk.clip(LEAST_RISK, 1 - LEAST_RISK)
    log_odds, ones = np.log(bounded / (1 - bounded)), np.ones((len(risk), 1))
    scores["auprc"] = _average_precision(happened, risk)
    scores["calibration_intercept"] = _logistic_fit(happened, ones, log_odds)
    # Where a threshold parts the outcomes, the slope grows without end.
    cases, others = log_odds[happened], log_odds[~happened]
    if cases.min() < others.max() and others.min() < cases.max():
        scores["calibration_slope"] = _logistic_fit(happened, np.c_[ones, log_odds], 0)
    return scores


def _average_precision(happened: NDArray[np.bool_], risk: Floats) -> float:
    places = np.unique(-risk, return_inverse=True)[1]
    hits = np.bincount(places, happened)
    return float(hits @ (hits.cumsum() / np.bincount(places).cumsum()) / hits.sum())


def _logistic_fit(
    happened: NDArray[np.bool_], inputs: Floats, offset: Floats | float
) -> float | None:
    """Returns the last coefficient of a logistic regression, or None if it does not settle."""
    coefficients = np.zeros(inputs.shape[1])
    for _ in range(NEWTON_STEPS):
        fitted = (1 + np.tanh((inputs @ coefficients + offset) / 2)) / 2
        curvature = inputs.T @ (inputs * (fitted * (1 - fitted))[:, None])
        step = np.linalg.lstsq(curvature, inputs.T @ (happened - fitted))[0]
        if (length := np.abs(step).max()) < 1e-9:
            return float(coefficients[-1])
        coefficients += step / max(length, 1)  # A long step can overshoot.
    return None
