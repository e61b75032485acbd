"""The sentence "X is shown to beat chance", where some sites have only one class.

Of three sites with 30 patients, one has only tumors and one has none. A model either gives answers
that ignore the label, or is right for 80% of patients. The best constant answer scores 50%.
"""

import numpy as np

from benchmarks.claims.inputs import Runs
from histodg.runs.predictions import score
from histodg.runs.record import Checkpoint

PATIENTS, TRIALS = 30, 3
LABELS = {
    "mixed": np.arange(PATIENTS) % 2,
    "tumors": np.ones(PATIENTS, int),
    "normals": np.zeros(PATIENTS, int),
}


def _outcome(skilled: bool, random: np.random.Generator) -> tuple[bool, float]:
    runs, leaning = Runs(list(LABELS)), random.uniform(0.2, 0.8)
    for site, labels in LABELS.items():
        rates = np.where(labels == 1, 0.8, 0.2) if skilled else np.full(PATIENTS, leaning)
        usual = random.random(PATIENTS)
        for trial in range(TRIALS):
            # The trials give most patients the same answer.
            draws = np.where(random.random(PATIENTS) < 0.8, usual, random.random(PATIENTS))
            answers = np.eye(2)[(draws < rates).astype(int)]
            validation = {"elsewhere": score(labels, answers, 1)}
            checkpoints = [Checkpoint(step=1, losses={}, validation=validation)]
            runs.add(site, trial, checkpoints, labels, np.arange(PATIENTS), answers)
    verdict = runs.verdict()
    return bool(verdict.above_chance), verdict.comparison.chance or 0


def rates(studies: int, random: np.random.Generator) -> dict[str, float]:
    guessing, level = np.mean([_outcome(False, random) for _ in range(studies)], 0)
    skilled, _ = np.mean([_outcome(True, random) for _ in range(studies)], 0)
    return {
        "the level given for chance": level,
        "a guessing model is said to beat it": guessing,
        "a model with 80% is said to beat it": skilled,
    }
