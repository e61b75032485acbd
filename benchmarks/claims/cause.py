"""The sentence "The threshold has shifted; `histodg calibrate` sets it again."

A model gives each class a noisy logit, and the true class a higher one. At the held-out site either
one class's logit is raised, which a threshold can undo, or the true class's lead shrinks.
"""

import numpy as np
from scipy.special import softmax

from benchmarks.claims.inputs import Runs
from histodg.runs.fold import Roles
from histodg.runs.predictions import score
from histodg.runs.record import Checkpoint
from histodg.targets import Floats

PATIENTS, PATCHES, TRIALS, LEAD = 30, 20, 3, 3.0


def _advises_calibration(
    classes: int, shift: float, lead: float, random: np.random.Generator
) -> bool:
    runs = Runs(["a", "b"], classes, Roles(train=["a"], test=["b"]))
    patients = np.arange(PATIENTS * PATCHES) // PATCHES
    labels, one_hot = np.arange(len(patients)) % classes, np.eye(classes)

    def logits(own_lead: float) -> Floats:
        by_patient = own_lead * random.gamma(16, 1 / 16, PATIENTS)[patients, None]
        return by_patient * one_hot[labels] + random.gumbel(size=(len(labels), classes))

    held_out = logits(lead) + shift * one_hot[0]
    for trial in range(TRIALS):
        validation = logits(LEAD) + random.normal(0, 0.3, held_out.shape)
        scores = {"a": score(labels, softmax(validation, 1), runs.positive)}
        answers = softmax(held_out + random.normal(0, 0.3, held_out.shape), 1)
        checkpoints = [Checkpoint(step=1, losses={}, validation=scores)]
        runs.add("b", trial, checkpoints, labels, patients, answers)
    gap = runs.verdict().comparison.gap
    return gap is not None and gap.cause in ("threshold", "both")


def rates(studies: int, random: np.random.Generator) -> dict[str, float]:
    scenarios = {
        "2 classes, nothing changes": (2, 0, LEAD),
        "2 classes, signal is lost": (2, 0, LEAD / 2),
        "2 classes, the threshold shifts": (2, 3, LEAD),
        "4 classes, one is favoured": (4, 3, LEAD),
    }
    return {
        f"{name}: the threshold is blamed": float(
            np.mean([_advises_calibration(*scenario, random) for _ in range(studies)])
        )
        for name, scenario in scenarios.items()
    }
