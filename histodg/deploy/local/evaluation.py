"""How a model does on labelled cases: by domain, over all domains, by subgroup and by sample."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from histodg._util.images import Image
from histodg._util.progress import counted
from histodg._util.wording import listing
from histodg.analysis import pooled_predictions
from histodg.analysis.case_scores import (
    TITLES,
    CaseScores,
    Jackknifed,
    number_known_patients,
    score_cases,
)
from histodg.analysis.meta_analysis import MetaAnalysis
from histodg.analysis.subgroups import subgroups_of
from histodg.analysis.summaries import Subgroup, Summary, column_name, effective_sizes
from histodg.deploy.arrival import NO_CHECK, Arrival, summarize
from histodg.deploy.card import ModelCard
from histodg.deploy.local.cases import Cases, sample_noun
from histodg.deploy.model import Model
from histodg.deploy.overlap import Overlap
from histodg.errors import UserError
from histodg.render.mistakes import PER_DOMAIN, Mistake, thumbnail
from histodg.targets import MEASURES, Classes, Target, mean_defined

WORST_SLIDES = 10
"""How many slides of each domain the page lists."""
MOST_WARNED_OF = 4
"""With more domains than these, each kind of warning is given once."""


@dataclass(frozen=True)
class GroupResult:
    """The scores of one domain, of one subgroup, or of all cases together."""

    measures: dict[str, Jackknifed]
    scores: CaseScores | None
    """A classifier's confusion matrix and curves. None for a target without classes."""
    counts: list[int]
    """How many cases are in each class or other stratum."""
    loss: float
    patients: int | None
    """How many patients are known, or None if none is."""
    without_patient: int
    """How many samples have no known patient."""
    arrival: Arrival

    @classmethod
    def of(
        cls, target: Target, rows: pd.DataFrame, arrival: Arrival | None = None
    ) -> "GroupResult":
        truth, predictions, groups = target.truth(rows), target.predictions(rows), rows["group"]
        patients, known, scores = number_known_patients(groups), groups[groups != ""], None
        if isinstance(target, Classes):
            scores = CaseScores.of(
                truth, predictions, target.called(predictions), patients, target.positive
            )
        return cls(
            score_cases(target, truth, predictions, patients, scores),
            scores,
            np.bincount(target.strata(truth), minlength=len(target.stratum_names)).tolist(),
            target.mean_loss(truth, predictions),
            known.nunique() or None,
            len(groups) - len(known),
            arrival or Arrival({}, None),
        )


@dataclass(frozen=True)
class Findings:
    card: ModelCard
    target: Target
    noun: str
    """What counts once in a score: a patch, a slide or a patient."""
    domains: dict[str, GroupResult]
    pooled: GroupResult
    subgroups: dict[Subgroup, GroupResult]
    scored: pd.DataFrame
    """A row for each case that counts, with the target's columns and its prediction columns."""
    predictions: pd.DataFrame
    """A row a sample: `path`, `domain`, `group`, the truth, the columns that `predict` gives, and
    `overlap`, which says whether the model has learnt from this `sample` or its `patient`."""
    worst_slides: pd.DataFrame
    """Has `domain`, `slide`, `group`, `samples`, `wrong`, the usual wrong `label` and `prediction`,
    and `right`, which is the mean probability of the right class."""
    worst_patches: list[Mistake]
    warnings: list[str]
    """They name no patient or file, since the page shows them."""

    def over_domains(self, metric: str) -> tuple[list[str], MetaAnalysis] | None:
        """Returns the domains that one of the target's measures can score, and their analysis."""
        defined = {
            d: r for d, r in self.domains.items() if not math.isnan(r.measures[metric].value)
        }
        counts = [result.counts for result in defined.values()]
        patients = [None if r.without_patient else r.patients for r in defined.values()]
        sizes = effective_sizes(self.target, metric, counts, patients) if defined else np.zeros(0)
        if not (names := [domain for domain, size in zip(defined, sizes, strict=True) if size]):
            return None
        each = [defined[domain].measures[metric] for domain in names]
        scores, variances = (
            np.array([[one.value for one in each]]),
            np.array([[one.variance for one in each]]),
        )
        return names, MetaAnalysis(MEASURES[metric], scores, variances, sizes[sizes > 0])

    @property
    def scores(self) -> pd.DataFrame:
        """A row a domain. Several domains are followed by `average`, `overall` and `pooled`, and
        then comes a row for each subgroup. What is undefined is NaN."""
        rows = [_row(column_name(domain), result) for domain, result in self.domains.items()]
        if len(self.domains) > 1:
            rows += [*self._means(), _row(Summary.POOLED.value, self.pooled)]
        rows += [_row(str(subgroup), result) for subgroup, result in self.subgroups.items()]
        table = pd.DataFrame(rows).astype({"patients": "Int64"})
        return table.astype({"calibration_floor": float}) if self.pooled.scores else table

    def _means(self) -> list[dict[str, Any]]:
        size = {"samples": sum(self.pooled.counts), "patients": self.pooled.patients}
        average: dict[str, Any] = {"domain": Summary.AVERAGE.value, **size}
        overall: dict[str, Any] = {"domain": Summary.OVERALL.value, **size}
        for name in (measure.name for measure in self.target.measures):
            values = (result.measures[name].value for result in self.domains.values())
            average[name] = mean_defined(None if math.isnan(value) else value for value in values)
            if found := self.over_domains(name):
                low, high = found[1].interval if self.pooled.patients else (math.nan, math.nan)
                overall |= {name: found[1].overall, f"{name}_low": low, f"{name}_high": high}
        return [average, overall]


def _row(name: str, result: GroupResult) -> dict[str, Any]:
    def columns(names: list[str]) -> dict[str, float]:
        found: dict[str, float] = {}
        for name in names:
            measure = result.measures[name]
            low, high = measure.interval or (math.nan, math.nan)
            found |= {name: measure.value, f"{name}_low": low, f"{name}_high": high}
        return found

    row: dict[str, Any] = {
        "domain": name,
        "samples": sum(result.counts),
        "patients": result.patients,
    }
    if scores := result.scores:
        row |= columns(list(TITLES)) | {"calibration_error": scores.curves.calibration_error}
    else:
        row |= columns(list(result.measures))
    row["loss"] = result.loss
    if batch := result.arrival.batch:
        row |= {"distance": batch.distance, "limit": batch.limit, "unlike": batch.unlike}
    if scores:
        row["calibration_floor"] = scores.calibration_floor
    return row | columns([name for name in result.measures if name not in row])


def findings_of(
    model: Model,
    cases: Cases,
    image_of: Callable[[int], Image] | None,
    overlap: Overlap,
    by_patient: bool = False,
    subgroups: Sequence[str] = (),
) -> Findings:
    """Scores the cases. Where they are patches, `image_of` gives the patch of a row."""
    table, target, predictions = cases.table, model.target, model.predictions(cases.scored)
    truth = target.truth_columns(target.truth(table))
    samples = table[["origin", "domain", "group"]].assign(**truth, **model.columns(cases.scored))
    samples["overlap"] = pd.Series("patient", table.index).where(overlap.same_patient)
    samples.loc[overlap.same_sample, "overlap"] = "sample"
    judged = samples.assign(slide=_slides(table, of_patches=model.card.bags is None))
    stored = table.assign(
        key=table.index, **dict(zip(target.prediction_columns, predictions.T, strict=True))
    )
    if by_patient and (table["group"] == "").all():
        raise UserError("--by patient needs the patients. Give a group column, or --group-pattern.")

    def counting(rows: pd.DataFrame) -> pd.DataFrame:
        return pooled_predictions.by_group(rows, target) if by_patient else rows

    domains = {
        domain: GroupResult.of(target, counting(stored.loc[rows.index]), _arrival(model, rows))
        for domain, rows in judged.groupby("domain")
    }
    by_subgroup = {
        Subgroup(column, str(value)): GroupResult.of(target, counting(rows))
        for column in subgroups
        for value, rows in stored.groupby(subgroups_of(table["other"].tolist(), column))
    }
    scored = counting(stored)
    pooled = GroupResult.of(target, scored) if len(domains) > 1 else next(iter(domains.values()))

    warnings = list(overlap.warnings)
    if samples["overlap"].notna().any():
        warnings.append("The column `overlap` of the predictions marks those cases.")
    if model.card.limit is None:
        warnings.append(NO_CHECK)
    warnings += _warnings(model, domains, pooled)
    worst_slides, worst_patches = pd.DataFrame(), []
    if model.classes:
        right = predictions[np.arange(len(table)), cases.labels]
        judged = judged.assign(right=right, wrong=samples["label"] != samples["prediction"])
        worst_slides = _worst_slides(judged)
        worst_patches = _worst_patches(judged, image_of) if image_of else []
    return Findings(
        model.card,
        target,
        "patient" if by_patient else sample_noun(model),
        domains,
        pooled,
        by_subgroup,
        scored,
        samples.rename(columns={"origin": "path"}).sort_values(
            ["domain", "path"], ignore_index=True
        ),
        worst_slides,
        worst_patches,
        warnings,
    )


def _slides(table: pd.DataFrame, of_patches: bool) -> pd.Series:
    """Returns the slide that each tile was cut from, or else its patient, or else ""."""
    if not of_patches:
        return table["origin"]
    return table["origin"].str.extract(r"^(.*)@-?\d+,-?\d+$")[0].fillna(table["group"])


def _arrival(model: Model, judged: pd.DataFrame) -> Arrival:
    by_slide = judged.groupby("slide")["distance"] if "distance" in judged else ()
    return summarize(model, {slide: values.to_numpy() for slide, values in by_slide})


def _warnings(model: Model, domains: dict[str, GroupResult], pooled: GroupResult) -> list[str]:
    if len(domains) <= MOST_WARNED_OF:
        return [
            line for domain, result in domains.items() for line in _of_one(model, domain, result)
        ]
    unlike = [name for name, r in domains.items() if r.arrival.batch and r.arrival.batch.unlike]
    warnings = [f"Unlike the training data: {listing(unlike, MOST_WARNED_OF)}."] if unlike else []
    return warnings + _of_one(model, "the whole input", pooled)


def _of_one(model: Model, domain: str, result: GroupResult) -> list[str]:
    warnings = []
    if result.patients is None:
        warnings.append(
            f"The patients of {domain} are unknown, so its scores have no intervals. Give a group "
            "column, or --group-pattern."
        )
    elif result.without_patient:
        warnings.append(
            f"No patient is known for {counted(result.without_patient, sample_noun(model))} of "
            f"{domain}. The intervals treat them as one more patient's."
        )
    if result.arrival.batch and result.arrival.batch.unlike:
        warnings.append(f"{domain} is unlike the training data.")
    measure = MEASURES["auroc" if model.classes else model.target.default_measures[0]]
    ranking = result.measures[measure.name]
    if (ranking.interval[0] if ranking.interval else ranking.value) <= (measure.chance_level or 0):
        remedy = " Calibration cannot raise its AUROC." if model.classes else ""
        warnings.append(
            f"On {domain}, these cases do not show that the model is better than chance.{remedy}"
        )
    needed = model.target.needed_stratum
    counts = enumerate(zip(model.target.stratum_names, result.counts, strict=True))
    if absent := [
        name for n, (name, count) in counts if not count and (model.classes or n == needed)
    ]:
        warnings.append(
            f"{domain} has no {' or '.join(absent)}, so some measures are undefined there, and "
            "the others tell only part of the story."
        )
    return warnings


def _worst_slides(judged: pd.DataFrame) -> pd.DataFrame:
    """Ranks by the number of mistakes, so that a slide of one patch does not come first."""
    keys = ["domain", "slide"]
    columns = [*keys, "group", "label", "prediction", "right", "wrong"]
    known = judged.loc[judged["slide"] != "", columns]
    slides = known.groupby(keys, as_index=False).agg(
        group=("group", "first"),
        samples=("wrong", "size"),
        wrong=("wrong", "sum"),
        right=("right", "mean"),
    )
    mistakes = known[known["wrong"]].value_counts([*keys, "label", "prediction"])
    usual = mistakes.index.to_frame(index=False).drop_duplicates(keys)
    ranked = slides.merge(usual).sort_values(
        ["domain", "wrong", "right"], ascending=[True, False, True]
    )
    return ranked.groupby("domain").head(WORST_SLIDES).reset_index(drop=True)


def _worst_patches(judged: pd.DataFrame, image_of: Callable[[int], Image]) -> list[Mistake]:
    """Takes from each class in turn, since a threshold that is off would fill them with one."""
    wrong = judged.loc[judged["wrong"], ["domain", "label", "right"]].sort_values(
        "right", kind="stable"
    )
    wrong = wrong.assign(place=wrong.groupby(["domain", "label"]).cumcount())
    worst = wrong.sort_values("place", kind="stable").groupby("domain").head(PER_DOMAIN)
    return [
        Mistake(
            domain=patch["domain"],
            key=patch["origin"],
            group=patch["group"],
            label=patch["label"],
            predicted=patch["prediction"],
            confidence=float(patch[f"p_{patch['prediction']}"]),
            jpeg=thumbnail(image_of(row)),
        )
        for row, patch in judged.loc[worst.index].sort_values(["label", "right"]).iterrows()
    ]
