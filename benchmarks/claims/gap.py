"""The sentence "There is a domain gap", with one training domain.

Two sites have 100 patients each, with one sample a patient. A trial validates on a fifth of the
training site's patients. Each of a run's checkpoints has its own luck with each patient, so the
best of them looks better in validation than it is. A true gap weakens the held-out site's signal.
"""

import numpy as np
from scipy.special import expit

from benchmarks.claims.inputs import Runs
from histodg.runs.fold import Roles
from histodg.runs.predictions import score, score_without_each_fold
from histodg.runs.record import Checkpoint, best_checkpoint
from histodg.targets import Classes, Floats

PATIENTS, VALIDATED, TRIALS, CHECKPOINTS = 100, 20, 3, 10
LABELS = np.arange(PATIENTS) % 2


def _outcome(roles: Roles | None, weakening: float, random: np.random.Generator) -> list[float]:
    runs, picked = Runs(["a", "b"], roles=roles), []
    difficulty = dict(zip("ab", random.logistic(0, 0.4, (2, PATIENTS)), strict=True))

    def predict(site: str, skill: float) -> Floats:
        margins = skill - difficulty[site] + random.normal(0, 0.8, PATIENTS)
        positive = expit(margins * (2 * LABELS - 1))
        return np.stack([1 - positive, positive], 1)

    for training, held_out in [("a", "b")] if roles else [("a", "b"), ("b", "a")]:
        for trial in range(TRIALS):
            pairs = 2 * random.choice(PATIENTS // 2, (2, VALIDATED // 2), replace=False)
            aside = np.concatenate([pairs[0], pairs[1] + 1])
            skills, checkpoints = random.normal(0.9, 0.1, CHECKPOINTS), []
            for step, skill in enumerate(skills):
                labels, answers = LABELS[aside], predict(training, skill)[aside]
                folds = score_without_each_fold(
                    Classes(["0", "1"], 1), labels, answers, aside.astype(str)
                )
                validation = {training: score(labels, answers, 1)}
                checkpoints.append(
                    Checkpoint(step=step, losses={}, validation=validation, leave_fold_out=folds)
                )
            best = best_checkpoint(checkpoints, "balanced_accuracy")
            assert best is not None
            picked.append(best.mean_validation("balanced_accuracy"))
            answers = predict(held_out, skills[best.step] - weakening)
            runs.add(held_out, trial, checkpoints, LABELS, np.arange(PATIENTS), answers)
    gap = runs.verdict().comparison.gap
    assert gap is not None
    return [gap.drop.sign > 0, gap.drop.mean, np.array(picked, float).mean() - gap.held_out]


def rates(studies: int, random: np.random.Generator) -> dict[str, float]:
    found = {}
    for name, roles, weakening in (
        ("no gap, each site held out in turn", None, 0),
        ("no gap, one test site", Roles(train=["a"], test=["b"]), 0),
        ("a gap of about 19 points", None, 0.6),
    ):
        said, size, naive = np.mean([_outcome(roles, weakening, random) for _ in range(studies)], 0)
        found[f"{name}: a gap is claimed"] = said
        found[f"{name}: its mean size"] = size
        found[f"{name}: the same with the luck of selection"] = naive
    return found
