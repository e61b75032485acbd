"""Sampling a dataset, and measuring its shifts as one encoder sees them."""

from dataclasses import dataclass, replace

import numpy as np
import pandas as pd
from sklearn.decomposition import PCA
from sklearn.preprocessing import StandardScaler

from histodg._util.progress import plural, progress
from histodg._util.wording import listing
from histodg.analysis.comparability import agreeing_with, latest_by_dataset
from histodg.analysis.comparison import compare
from histodg.analysis.evidence import read_evidence
from histodg.analysis.filters import without_repeats
from histodg.analysis.gap import Gap
from histodg.analysis.results import Results
from histodg.config import ReportSettings
from histodg.dataset import DatasetInfo
from histodg.diagnosis.features import (
    Describe,
    Matrix,
    SlideMeans,
    colour_and_texture,
    nuclear_shape,
    stain_amounts,
)
from histodg.diagnosis.shifts import (
    EncoderScores,
    Shift,
    class_conditional_shift,
    covariate_shift,
    label_from_site,
    prior_shift,
    rate_encoder,
)
from histodg.errors import UserError
from histodg.runs.spec import RunSpec
from histodg.shards.index import STAIN_COLUMNS, Description, Index
from histodg.shards.reader import open_reader
from histodg.sweep.history import gather_runs
from histodg.workspace import Workspace

PLAIN = "ERM"


@dataclass(frozen=True)
class ObservedGap:
    gap: Gap
    provisional: bool
    """Whether its interval leaves out some noise, as with one trial."""


def observed_gap(
    workspace: Workspace, data: Description, settings: ReportSettings
) -> ObservedGap | None:
    """Measure the gap of ERM's latest runs on these very shards, if it has an interval.

    Another method's would not do: a stain treatment may have no gap because it works.
    """
    name, gathered = data.info.name, gather_runs(workspace)

    def is_wanted(spec: RunSpec) -> bool:
        here = (spec.dataset, spec.data.fingerprint) == (name, data.fingerprint)
        return here and spec.method == PLAIN and spec.fold.is_test and not spec.tunes_blend

    if not (runs := [run for run in gathered.records if is_wanted(run.spec)]):
        return None
    # A sweep over several values of a setting has a cell of ERM for each, and only one is wanted.
    cells = [replace(batch, cells=[cell]) for batch in gathered.batches for cell in batch.cells]
    gathered = replace(gathered, records=runs, missing=[], batches=cells)
    gathered, _ = agreeing_with(gathered, latest_by_dataset(gathered), compared=[])
    usual = settings.model_copy(
        update={"selection": "training-domain", "by": "sample", "ensemble": None}
    )
    results = Results(without_repeats(gathered), usual, cache=workspace.local / "tallies")
    found = compare(results, name, read_evidence(results, name), PLAIN)
    if found.gap and found.gap.drop.on_these_domains:
        return ObservedGap(found.gap, found.limits.provisional)
    return None


FEWEST_PATCHES, FEWEST_SLIDES = 10, 6
FEW_GROUPS = 5
SLIDE_COMPONENTS = 64
"""There are far fewer slides than features, so the shifts are measured in this many directions."""
TELLING_SITE = 0.2
"""The share of the way from chance to certainty at which site alone is said to predict a label."""
HAND_MADE = "colour and texture"


@dataclass(frozen=True)
class Diagnosis:
    info: DatasetInfo
    shifts: dict[str, Shift]
    """The shifts by name. Where too few domains have two classes, only prior shift is measured."""
    domains: pd.DataFrame
    """A row for each domain, with its shares of the classes and, for patches, its stains."""
    sample: pd.DataFrame
    """The rows of the index that were looked at. Patches also have `haematoxylin` and `eosin`."""
    features: Matrix
    warnings: list[str]
    encoders: list[EncoderScores]
    """The scores of each encoder. The first one gave `features` and `shifts`."""
    label_from_site: float
    """The balanced accuracy of guessing a label from its site alone."""
    observed: ObservedGap | None = None
    """What the workspace's runs of ERM lose on a held-out domain, if it has any."""


def sample_noun(info: DatasetInfo) -> str:
    return "patch" if info.kind == "patches" else "slide"


def diagnose(
    index: Index, per_class: int = 300, backbone: Describe | None = None, encoder: str = HAND_MADE
) -> Diagnosis:
    """Measure the shifts on `per_class` patches of each class in each domain."""
    if index.patches.groupby("domain").size().min() < FEWEST_PATCHES:
        name = index.description.info.name
        raise UserError(f"To diagnose {name}, it needs {FEWEST_PATCHES} patches in every domain.")
    survey = _Survey(index, per_class, FEWEST_PATCHES)
    sample, reader, parts = survey.sample, open_reader(index), []
    with progress("Describing patches", len(sample)) as advance:
        for start in range(0, len(sample), 64):
            images = [reader.image(row) for row in sample.index[start : start + 64]]
            amounts = np.array([stain_amounts(image).mean(axis=(0, 1)) for image in images])
            if backbone:
                looks = shapes = backbone(images)
            else:
                shapes = nuclear_shape(images)
                looks = np.hstack([colour_and_texture(images), shapes])
            parts.append((amounts, looks, shapes))
            advance(len(images))
    amounts, looks, shapes = map(np.concatenate, zip(*parts, strict=True))
    survey.sample = sample.assign(haematoxylin=amounts[:, 0], eosin=amounts[:, 1])
    # Hand-made measures have units of their own, between which a cosine means nothing.
    rated = looks if backbone else StandardScaler().fit_transform(looks)
    return survey.conclude(encoder, rated, looks, shapes)


def diagnose_slides(index: Index, per_class: int, means: SlideMeans, encoder: str) -> Diagnosis:
    survey = _Survey(index, per_class, FEWEST_SLIDES)
    survey.warnings += means.warnings
    features = means.of(list(survey.sample.index))
    components = PCA(min(SLIDE_COMPONENTS, *features.shape), random_state=0)
    reduced = components.fit_transform(StandardScaler().fit_transform(features))
    return survey.conclude(encoder, features, reduced, reduced)


class _Survey:
    """The samples that are looked at, their groups, and which can be compared within a class."""

    def __init__(self, index: Index, per_class: int, fewest: int) -> None:
        self.info, self.every, self.warnings = index.description.info, index.patches, list[str]()
        self._samples = plural(sample_noun(self.info))
        # Shards are shuffled when packed, so the first rows are a random sample.
        sample = self.every.groupby(["domain", "label"]).head(per_class)
        classes, domains = self._comparable(fewest)
        self.compared = (sample["label"].isin(classes) & sample["domain"].isin(domains)).to_numpy()
        for domain, members in sample.groupby("domain"):
            if domain in domains:
                self._check_groups(str(domain), members[members["label"].isin(classes)])
        self._ungroup(self.every["group"] == "")
        self.sample = self.every.loc[sample.index]

    def _comparable(self, fewest: int) -> tuple[list[int], list[str]]:
        """Choose the classes that every domain has enough of, or else the domains that have two."""
        counts = self.every.groupby(["label", "domain"]).size().unstack(fill_value=0)
        enough = counts >= fewest
        classes = counts.index[enough.all(axis=1)]
        if len(classes) < 2:
            classes = enough.sum(axis=1).nlargest(2).index
        domains = counts.columns[enough.loc[classes].all()]
        if len(classes) < 2 or len(domains) < 2:
            self.warnings.append(
                f"Only prior shift is measured: the others need two domains with {fewest} "
                f"{self._samples} of each of two classes."
            )
            return [], []
        if rare := [name for label, name in enumerate(self.info.strata) if label not in classes]:
            self.warnings.append(
                f"Too rare in some domain for all but prior shift: {listing(rare)}."
            )
        if small := [domain for domain in counts.columns if domain not in domains]:
            self.warnings.append(
                f"Too few {self._samples} of a class for all but prior shift: {listing(small, 6)}."
            )
        return list(classes), list(domains)

    def _check_groups(self, domain: str, members: pd.DataFrame) -> None:
        groups = members.groupby("label")["group"].nunique().min()
        if groups < 2 or (members["group"] == "").any():
            apart = "slides" if self.info.kind == "patches" else "patients"
            self.warnings.append(
                f"{domain} has no groups to hold out, so {self._samples} are: what sets its "
                f"{apart} apart counts as shift."
            )
            self._ungroup(self.every["domain"] == domain)
        elif groups < FEW_GROUPS:
            self.warnings.append(
                f"{domain} has a class from only {groups} groups, too few to be sure."
            )

    def _ungroup(self, rows: "pd.Series[bool]") -> None:
        every = self.every
        self.every = every.assign(
            group=every["group"].mask(rows, every["domain"] + "/" + every["key"])
        )

    def conclude(self, encoder: str, features: Matrix, looks: Matrix, shapes: Matrix) -> Diagnosis:
        shifts, compared = {"prior": prior_shift(self.every)}, self.sample[self.compared]
        if len(compared):
            shifts = {
                "covariate": covariate_shift(compared, looks[self.compared]),
                **shifts,
                "class-conditional": class_conditional_shift(compared, shapes[self.compared]),
            }
        guessed, chance = label_from_site(self.every), 1 / self.every["label"].nunique()
        if guessed - chance >= TELLING_SITE * (1 - chance):
            self.warnings.append(
                f"Site alone predicts the label, with a balanced accuracy of {guessed:.0%} where "
                f"chance is {chance:.0%}. A model can score by recognizing the site, so trust only "
                "held-out sites. ComBat may erase biology here."
            )
        scores = rate_encoder(encoder, self.sample, features)
        by_domain = self._by_domain()
        return Diagnosis(
            self.info, shifts, by_domain, self.sample, features, self.warnings, [scores], guessed
        )

    def _by_domain(self) -> pd.DataFrame:
        every, sample = self.every, self.sample
        shares = pd.crosstab(every["domain"], every["label"], normalize="index")
        shares.columns = [f"share of {self.info.strata[label]}" for label in shares.columns]
        if self.info.kind != "patches":
            return shares
        if sample["domain"][self.compared].nunique() == len(shares):
            sample = sample[self.compared]  # so that a rare class tilts no domain's mean
        amounts = sample.groupby(["domain", "label"])[["haematoxylin", "eosin"]].mean()
        table = shares.join(amounts.groupby("domain").mean().add_suffix(" density"))
        medians = every.groupby("domain")[STAIN_COLUMNS[:6]].median().to_numpy(np.float64)
        for name, vectors in [("haematoxylin", medians[:, :3]), ("eosin", medians[:, 3:])]:
            usual = np.nansum(vectors, axis=0)
            with np.errstate(invalid="ignore"):
                cosines = vectors @ usual / np.linalg.norm(vectors, axis=1) / np.linalg.norm(usual)
            table[f"{name} tilt °"] = np.degrees(np.arccos(np.minimum(cosines, 1)))
        return table
