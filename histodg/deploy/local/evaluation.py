"""How a model does on labelled cases: by domain, by slide and by sample."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import pandas as pd

from histodg._util.images import Image
from histodg._util.progress import counted
from histodg.deploy.arrival import NO_CHECK, Arrival, summarize
from histodg.deploy.card import ModelCard
from histodg.deploy.local.cases import Cases, sample_noun
from histodg.deploy.local.scores import CaseScores, number_patients
from histodg.deploy.model import Model
from histodg.deploy.overlap import Overlap
from histodg.render.mistakes import PER_DOMAIN, Mistake, thumbnail

WORST_SLIDES = 10
"""How many slides of each domain the page lists."""


@dataclass(frozen=True)
class DomainResult:
    scores: CaseScores
    patients: int | None
    """How many patients are known, or None if none is."""
    without_patient: int
    """How many samples have no known patient."""
    arrival: Arrival


@dataclass(frozen=True)
class Findings:
    card: ModelCard
    noun: str
    """What a sample is: a patch or a slide."""
    domains: dict[str, DomainResult]
    predictions: pd.DataFrame
    """A row a sample: `path`, `domain`, `group`, `label`, the columns that `predict` gives, and
    `overlap`, which says whether the model has learnt from this `sample` or its `patient`."""
    worst_slides: pd.DataFrame
    """Has `domain`, `slide`, `group`, `samples`, `wrong`, the usual wrong `label` and `prediction`,
    and `right`, which is the mean probability of the right class."""
    worst_patches: list[Mistake]
    warnings: list[str]
    """They name no patient or file, since the page shows them."""

    @property
    def scores(self) -> pd.DataFrame:
        """A row a domain. What is undefined is NaN."""
        rows = []
        for domain, result in self.domains.items():
            scores, batch = result.scores, result.arrival.batch
            row = {"domain": domain, "samples": scores.confusion.sum(), "patients": result.patients}
            for name, measure in scores.measures.items():
                low, high = measure.interval or (math.nan, math.nan)
                row |= {name: measure.value, f"{name}_low": low, f"{name}_high": high}
            row |= {"calibration_error": scores.curves.calibration_error, "loss": scores.loss}
            if batch:
                row |= {"distance": batch.distance, "limit": batch.limit, "unlike": batch.unlike}
            rows.append(row | {"calibration_floor": scores.calibration_floor})
        return pd.DataFrame(rows).astype({"patients": "Int64", "calibration_floor": float})


def findings_of(
    model: Model,
    cases: Cases,
    image_of: Callable[[int], Image] | None,
    overlap: Overlap,
) -> Findings:
    """Scores the cases. Where they are patches, `image_of` gives the patch of a row."""
    table, probabilities = cases.table, cases.scored.probabilities
    samples = table[["origin", "domain", "group"]].assign(
        label=np.array(model.classes)[cases.labels], **model.columns(cases.scored)
    )
    samples["overlap"] = pd.Series("patient", table.index).where(overlap.same_patient)
    samples.loc[overlap.same_sample, "overlap"] = "sample"
    judged = samples.assign(
        slide=_slides(table, of_patches=model.card.bags is None),
        right=probabilities[np.arange(len(table)), cases.labels],
        wrong=samples["label"] != samples["prediction"],
    )
    domains = {
        domain: _result(model, cases.of_domain(domain), rows)
        for domain, rows in judged.groupby("domain")
    }
    warnings = list(overlap.warnings)
    if samples["overlap"].notna().any():
        warnings.append("The column `overlap` of the predictions marks those cases.")
    if model.card.limit is None:
        warnings.append(NO_CHECK)
    for domain, result in domains.items():
        warnings += _warnings(model, domain, result)
    return Findings(
        model.card,
        sample_noun(model),
        domains,
        samples.rename(columns={"origin": "path"}).sort_values(
            ["domain", "path"], ignore_index=True
        ),
        _worst_slides(judged),
        _worst_patches(judged, image_of) if image_of else [],
        warnings,
    )


def _slides(table: pd.DataFrame, of_patches: bool) -> pd.Series:
    """Returns the slide that each tile was cut from, or else its patient, or else ""."""
    if not of_patches:
        return table["origin"]
    return table["origin"].str.extract(r"^(.*)@-?\d+,-?\d+$")[0].fillna(table["group"])


def _result(model: Model, cases: Cases, judged: pd.DataFrame) -> DomainResult:
    probabilities, groups = cases.scored.probabilities, cases.table["group"]
    positive = model.card.spec.data.positive_label
    scores = CaseScores.of(
        cases.labels, probabilities, model.answers(probabilities), number_patients(groups), positive
    )
    by_slide = judged.groupby("slide")["distance"] if "distance" in judged else ()
    arrival = summarize(model, {slide: values.to_numpy() for slide, values in by_slide})
    known = groups[groups != ""]
    return DomainResult(scores, known.nunique() or None, len(groups) - len(known), arrival)


def _warnings(model: Model, domain: str, result: DomainResult) -> list[str]:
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
    auroc = result.scores.measures["auroc"]
    lowest = auroc.interval[0] if auroc.interval else auroc.value
    if lowest <= 0.5:
        warnings.append(
            f"On {domain}, these cases do not show that the model is better than chance. "
            "Calibration cannot raise its AUROC."
        )
    counts = zip(model.classes, result.scores.confusion.sum(1), strict=True)
    if absent := [name for name, count in counts if not count]:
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
