"""How often the claims of `evaluate` and `calibrate` fail: `python -m benchmarks.local_claims`.

The cases are synthetic. Each patient has one class and shifts all their samples' scores alike. The
truth is counted on a large population of the same kind. docs/figures.md quotes the tables.
"""

import argparse
from dataclasses import dataclass

import numpy as np
import pandas as pd
from scipy.special import expit
from sklearn import metrics
from tabulate import tabulate

from histodg.analysis.case_scores import CaseScores
from histodg.deploy.local.calibration import fit_calibration
from histodg.errors import UserError

POPULATION = 100_000
MEASURES = ["auroc", "balanced_accuracy", "f1", "accuracy", "sensitivity"]


@dataclass(frozen=True)
class Site:
    name: str
    positives: int
    negatives: int
    """Both count patients."""
    samples: int = 1
    """The median for a patient. Above 1, the patients' sizes are log-normal."""
    separation: float = 2.5
    """The distance between the classes' scores, in standard deviations."""
    hidden: float = 0
    """The share of positive patients who look negative, as a rare subtype may."""

    def draw(self, random: np.random.Generator, times: int = 1) -> pd.DataFrame:
        """Returns a row a sample, with its patient's number as `group` and its log `odds`."""
        classes = np.repeat([1, 0], [times * self.positives, times * self.negatives])
        sizes, between = np.ones(len(classes), int), 1.0
        if self.samples > 1:
            sizes = np.ceil(random.lognormal(np.log(self.samples), 0.7, len(classes))).astype(int)
            between = 0.5
        looks = classes * (random.random(len(classes)) >= self.hidden)
        centres = self.separation * (looks - 0.5) + random.normal(0, between**0.5, len(classes))
        group = np.arange(len(classes)).repeat(sizes)
        odds = centres[group] + random.normal(0, (1 - between) ** 0.5, len(group))
        return pd.DataFrame({"domain": "", "group": group, "label": classes[group], "odds": odds})

    def population(self) -> pd.DataFrame:
        times = POPULATION // (self.positives + self.negatives)
        return self.draw(np.random.default_rng(1), times)


EVALUATED = [
    Site("2 positive slides of 40", 2, 38),
    Site("5 of 100", 5, 95, separation=1.5),
    Site("5 of 100, a fifth look negative", 5, 95, separation=4, hidden=0.2),
    Site("20 of 40", 20, 20),
    Site("patches, 2 positive patients of 20", 2, 18, samples=20),
    Site("patches, 10 of 20", 10, 10, samples=20),
]
CALIBRATED = [
    (0.95, Site("3 positive slides of 20", 3, 17)),
    (0.95, Site("59 of 120", 59, 61)),
    (0.95, Site("200 of 400", 200, 200)),
    (0.9, Site("50 of 100, a weak model", 50, 50, separation=1)),
    (0.9, Site("patches, 50 positive patients of 100", 50, 50, samples=10)),
    (0.9, Site("the same, 8% look negative", 50, 50, samples=10, separation=5, hidden=0.08)),
    (0.9, Site("50 of 100, a useless model", 50, 50, separation=0)),
]
PERFECT = [("20 slides", 20, 1), ("200 slides", 200, 1), ("20 patients of 50 patches", 20, 50)]


def scores_of(cases: pd.DataFrame) -> CaseScores:
    odds = cases["odds"].to_numpy()
    labels, patients = cases["label"].to_numpy(), cases["group"].to_numpy()
    return CaseScores.of(labels, expit(np.c_[-odds, odds]), (odds > 0).astype(int), patients, 1)


def coverage(site: Site, repeats: int) -> dict[str, float]:
    """Returns the share of each measure's intervals that hold the truth."""
    everyone, random = site.population(), np.random.default_rng(0)
    labels, answers = everyone["label"], everyone["odds"] > 0
    truth = {
        "auroc": metrics.roc_auc_score(labels, everyone["odds"]),
        "balanced_accuracy": metrics.balanced_accuracy_score(labels, answers),
        "f1": metrics.f1_score(labels, answers),
        "accuracy": metrics.accuracy_score(labels, answers),
        "sensitivity": metrics.recall_score(labels, answers),
    }
    held: dict[str, list[bool]] = {name: [] for name in MEASURES}
    for _ in range(repeats):
        measures = scores_of(site.draw(random)).measures
        for name in MEASURES:
            if ends := measures[name].interval:
                held[name].append(ends[0] <= truth[name] <= ends[1])
    return {name: float(np.mean(found)) for name, found in held.items()}


def sensitivity_claims(site: Site, target: float, repeats: int) -> dict[str, float | None]:
    """Returns the share of calibrations that are refused, and how the others do on new patients."""
    everyone, random, reached = site.population(), np.random.default_rng(0), []
    positives, negatives = (
        np.sort(everyone["odds"][everyone["label"] == label]) for label in (1, 0)
    )
    for _ in range(repeats):
        cases = site.draw(random).astype({"group": str})
        logits = np.c_[np.zeros(len(cases)), cases["odds"]]
        try:
            fitted = fit_calibration(logits, cases, ["normal", "tumor"], 1, target).calibration
        except UserError:
            continue
        assert fitted.threshold
        cut = fitted.temperature * np.log(fitted.threshold / (1 - fitted.threshold))
        missed, passed = (side.searchsorted(cut) / len(side) for side in (positives, negatives))
        reached.append((1 - missed, passed))
    if not reached:
        return {"refused": 1, "fell short": 0, "sensitivity": None, "specificity": None}
    found, passed = np.transpose(reached)
    return {
        "refused": 1 - len(reached) / repeats,
        "fell short": float((found < target).sum() / repeats),
        "sensitivity": float(found.mean()),
        "specificity": float(passed.mean()),
    }


def floor_claims(patients: int, samples: int, repeats: int) -> dict[str, float]:
    """Returns how often a perfectly calibrated model, and one that is too sure, pass the floor."""
    random, errors, above, caught = np.random.default_rng(0), [], [], []
    group = np.arange(patients).repeat(samples)
    for _ in range(repeats):
        odds = random.normal(0, 2, len(group))
        # Half of the samples share their patient's luck, so that they err together.
        own, shared = random.random(len(group)), random.random(patients)[group]
        luck = np.where(random.random(len(group)) < 0.5, own, shared)
        cases = pd.DataFrame({"group": group, "label": (luck < expit(odds)).astype(int)})
        perfect, too_sure = (scores_of(cases.assign(odds=times * odds)) for times in (1, 3))
        assert perfect.calibration_floor and too_sure.calibration_floor
        errors.append(perfect.curves.calibration_error)
        above.append(errors[-1] > perfect.calibration_floor)
        caught.append(too_sure.curves.calibration_error > too_sure.calibration_floor)
    return {
        "a perfect model's error": float(np.mean(errors)),
        "above the floor": float(np.mean(above)),
        "with its log odds tripled": float(np.mean(caught)),
    }


def show(
    title: str, rows: dict[str, dict[str, float]] | dict[str, dict[str, float | None]]
) -> None:
    table = [{"cases": name, **row} for name, row in rows.items()]
    print(f"{title}\n\n{tabulate(table, 'keys', 'pipe', floatfmt='.1%')}\n", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=500)
    repeats = parser.parse_args().repeats
    show("Coverage of 95% intervals", {site.name: coverage(site, repeats) for site in EVALUATED})
    claims = {
        f"{target:g}: {site.name}": sensitivity_claims(site, target, repeats)
        for target, site in CALIBRATED
    }
    show("A target sensitivity", claims)
    floors = {name: floor_claims(patients, samples, repeats) for name, patients, samples in PERFECT}
    show("The floor of the calibration error", floors)


if __name__ == "__main__":
    main()
