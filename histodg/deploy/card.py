"""The model card: the JSON that a saved model holds beside its weights.

A model is handed on, so its card names no patient and no folder of the machine that fitted it.
"""

import math
import re
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal, Self

from pydantic import BaseModel, computed_field, model_validator
from safetensors import SafetensorError, safe_open

from histodg._util.progress import counted
from histodg._util.stored import Stored
from histodg._util.wording import listing
from histodg.algorithms import ALGORITHMS
from histodg.analysis.forecast import Forecast
from histodg.config import Metric
from histodg.dataset import encoder_name, same_scale
from histodg.deploy.familiarity import Limit
from histodg.embedding.embedder import Precision
from histodg.errors import UserError
from histodg.planning.methods import Method
from histodg.runs.record import RunSpec, Scores
from histodg.sources import limits
from histodg.targets import MEASURES, Target, mean_defined


class Calibration(BaseModel):
    """A temperature and a threshold, fitted on one site's cases. It names none of them."""

    temperature: float
    threshold: float | None
    """The least probability, after the temperature, that is called positive. Only two classes."""
    sensitivity: float | None
    """The target that the threshold was set for."""
    patients: int | None
    """This is None if the cases' patients were unknown."""
    domains: list[str]
    positive_patients: int | None = None
    """How many patients a target sensitivity rests on."""
    sensitivity_interval: tuple[float, float] | None = None
    """The 90% interval of the sensitivity on new patients. Its low end reaches the target."""
    specificity: float | None = None
    """What the target costs, by cross-validation."""

    def describe(self, positive: str | None) -> str:
        """Returns the sentences for the model card. `positive` is the model's positive class."""
        cases = counted(self.patients, "patient") if self.patients else "unknown patients"
        text = (
            f"Temperature {self.temperature:.3g}, fitted on {cases} of {', '.join(self.domains)}."
        )
        if self.threshold is None:
            return f"{text} The answer is the most probable class."
        text += f" The answer is {positive} from a probability of {self.threshold:.4g}."
        if self.sensitivity is None:
            return text
        if self.sensitivity_interval is None:
            return (
                f"{text} That aimed at a sensitivity of {self.sensitivity:.1%} without counting "
                "patients, so new patients may fall well short of it. Calibrate it again."
            )
        low, high = self.sensitivity_interval
        return (
            f"{text} With 95% confidence, its sensitivity on new patients there is at least "
            f"{self.sensitivity:.1%} (90% interval {100 * low:.1f} to {100 * high:.1f}, from "
            f"{self.positive_patients:,} patients with {positive}). On patients left out, its "
            f"specificity was {self.specificity:.1%}."
        )


FORMAT = 4
NOTICE = "For research only. Not validated for diagnosis or any other clinical use."
CARD_KEY = "histodg"
SCALE_TOLERANCE = 0.02
"""Two scales that differ by less than this share are the same, as 0.499 and 0.5 µm/px are."""

MOST_NAMED = 8

Ensemble = Literal["draws", "trials"]


class Member(BaseModel):
    """One trained network, and the run that it came from."""

    spec: RunSpec
    step: int
    validation: dict[str, Scores]
    learnt: dict[str, Any] = {}
    """What the target took from the training samples, such as a number's mean."""

    @property
    def target(self) -> Target:
        return self.spec.data.target.with_statistics(self.learnt)

    @model_validator(mode="after")
    def _drop_folders_of_the_run(self) -> Self:
        spec = self.spec
        backbone = without_folders(spec.protocol.backbone)
        public = {
            "method": "+".join(map(without_folders, spec.method.split("+"))),
            "hparams": without_folders(spec.hparams),
            "protocol": spec.protocol.model_copy(update={"backbone": backbone}),
        }
        if any(value != getattr(spec, name) for name, value in public.items()):
            self.spec = spec.model_copy(update={**public, "planned_key": spec.key})
        return self


class BagInput(BaseModel):
    """What a slide-level model takes."""

    width: int
    encoder: str | None
    """None where the training files did not name theirs."""
    holds_encoder: bool
    tile_microns: float | None = None
    """The side in µm of the tissue that each row describes. None where the files did not say."""

    def may_come_from(self, encoder: str | None) -> bool:
        """Tells whether features of that encoder may be the model's. An unnamed one may."""
        if not (encoder and self.encoder):
            return True
        theirs, ours = (encoder_name(without_folders(name)) for name in (encoder, self.encoder))
        return theirs.casefold() == ours.casefold()

    def may_have_scale(self, tile_microns: float | None) -> bool:
        """Tells whether features of such tiles may have the model's scale. An unstated one may."""
        if not (tile_microns and self.tile_microns):
            return True
        return same_scale(tile_microns, self.tile_microns)


class HeldOut(BaseModel):
    """The scores of the runs that trained the same way, with a domain held out."""

    trials: int
    scores: dict[str, dict[Metric, float | None]]
    """These are each domain's scores, as means over the trials."""
    overall: float | None = None
    """The domains' main scores, weighted by their precision. None before format 4."""
    forecast: Forecast | None = None


class ModelCard(Member, Stored):
    """What a model takes, what it learnt from, and how well it did.

    `spec`, `step` and `validation` describe the run that validation chose, or an ensemble's
    first member.
    """

    format: int = FORMAT
    method: Method
    size: int
    """The side of a patch in pixels."""
    microns: float | None
    """The side of a patch on the slide, where the dataset tells."""
    tile: int
    """The side in pixels at which patches were read from slides, before resizing."""
    backbone: str
    blueprint: dict[str, Any] | None
    """How to build the backbone. None for one that is registered under its name."""
    untrained: bool = False
    """Whether the backbone began with random weights."""
    mean: list[float]
    std: list[float]
    input_size: int | None
    precision: Precision = "float32"
    """The backbone computed in it during training, and does so in prediction."""
    jpeg_quality: int | None
    icc: bool = False
    """Whether slides were read through their colour profiles."""
    metric: Metric = "f1"
    """The study's main score."""
    min_tissue: float | None = None
    """The least share of tissue in a tile, where the dataset was cut from slides."""
    bags: BagInput | None = None
    """None for a model of patches."""
    ensemble: Ensemble | None = None
    others: list[Member] = []
    """The ensemble's members after the first."""
    limit: Limit | None = None
    """None if the model cannot tell whether an input is unlike its training data."""
    calibration: Calibration | None = None
    held_out: HeldOut | None = None

    @model_validator(mode="after")
    def _drop_folders_of_the_backbone(self) -> Self:
        self.backbone = without_folders(self.backbone)
        self.blueprint = without_folders(self.blueprint)
        self.method = replace(self.method, backbone=without_folders(self.method.backbone))
        if self.bags:
            self.bags.encoder = without_folders(self.bags.encoder)
        return self

    @model_validator(mode="after")
    def _fill_in_what_follows(self) -> Self:
        """Cards before format 4 lack these fields, but hold what decides them."""
        if self.bags and self.bags.holds_encoder:
            self.bags.tile_microns = self.microns
        if self.takes_pixels and self.backbone == "tiny" and self.blueprint is None:
            self.untrained = True
        return self

    @property
    def members(self) -> list[Member]:
        first = Member(
            spec=self.spec, step=self.step, validation=self.validation, learnt=self.learnt
        )
        return [first, *self.others]

    @property
    def takes_pixels(self) -> bool:
        return self.bags is None or self.bags.holds_encoder

    @property
    def threshold(self) -> float | None:
        return self.calibration.threshold if self.calibration else None

    @property
    def title(self) -> str:
        return f"{self.spec.method} on {self._dataset}"

    @property
    def caveats(self) -> list[str]:
        """What anyone must know before trusting one of the model's answers."""
        caveats = []
        if self.spec.data.synthetic:
            caveats.append(
                "This model was trained on synthetic data, so its answers on real tissue mean "
                "nothing."
            )
        if self.untrained:
            caveats.append(
                f"The model's backbone, {self.backbone}, was untrained: it began with random "
                "weights."
            )
        rule = self.method.rule
        if rule in ALGORITHMS and ALGORITHMS[rule].uses_test_batches:
            caveats.append(
                f"{rule} was scored with a batch of its site as context, but a model answers for "
                "each patch alone, so those scores do not hold. Evaluate it, or fit another method."
            )
        return caveats

    @computed_field  # type: ignore[prop-decorator]
    @property
    def notice(self) -> str:
        """The caveats and the terms of use. Every result, page and export carries this text."""
        return " ".join([*self.caveats, NOTICE])

    def is_same_model(self, other: "ModelCard") -> bool:
        """Tells whether both have the same checkpoints of the same runs, and one calibration."""
        ours, theirs = ([(m.spec.key, m.step) for m in card.members] for card in (self, other))
        return ours == theirs and self.calibration == other.calibration

    def with_scale(self, patch_mpp: float | None) -> Self:
        """Returns the card with `patch_mpp` as its scale, if it knows none.

        A scale that the model knows always wins, and a `patch_mpp` that contradicts it is refused.
        """
        if patch_mpp is None:
            return self
        require_scale(patch_mpp)
        if not self.takes_pixels:
            raise UserError("This model takes stored features, not pixels. Leave out --patch-mpp.")
        if self.microns is None:
            return self.model_copy(update={"microns": patch_mpp * self.size})
        known = self.microns / self.size
        if not math.isclose(patch_mpp, known, rel_tol=SCALE_TOLERANCE):
            raise UserError(
                f"--patch-mpp is {patch_mpp:g}, but the model knows that its {self.size} px "
                f"training patches had {known:.3g} µm/px. Leave out --patch-mpp. The scale of "
                "the input is --mpp."
            )
        return self

    def mean_validation(self, metric: Metric) -> float | None:
        return mean_defined(
            mean_defined(scores.of(metric) for scores in member.validation.values())
            for member in self.members
        )

    def summary(self) -> str:
        """Returns what `fit` prints: what was chosen, how it validated, and the forecast."""
        value = self.mean_validation(self.metric)
        chosen = f"draw {self.spec.draw}, step {self.step}, validation"
        if self.ensemble:
            chosen = f"an ensemble of {len(self.members)} {self.ensemble}, with mean validation"
        advice = f"That is no estimate for a new site.\n{self._forecast()}"
        balanced = self.mean_validation("balanced_accuracy")
        if balanced is not None and round(balanced * len(self.spec.data.classes), 6) <= 1:
            advice += (
                " Even in validation, its answers are no better than chance: try more train.steps, "
                "a pretrained train.backbone or train.balance_classes=true."
            )
        return f"{self.title}: {chosen} {MEASURES[self.metric].title} {self._text(value)}. {advice}"

    def facts(self) -> list[tuple[str, str]]:
        """Returns a short model card for people, as headings and sentences."""
        data = self.spec.data
        method, classes = self.spec.method, ", ".join(data.classes)
        if self.takes_pixels:
            method += f" with the backbone {self.backbone}"
        if self.ensemble:
            method += f", as an ensemble of {len(self.members)} {self.ensemble}"
        if data.positive:
            classes += f"; {data.positive} is positive"
        calibration = "None. The answer is the most probable class."
        if self.calibration:
            calibration = self.calibration.describe(data.positive)
        return [
            ("Method", f"{method}."),
            (
                "Training data",
                f"{self._dataset}, from {listing(self.spec.training_domains, MOST_NAMED)}.",
            ),
            ("Classes", f"{classes}.") if classes else ("Target", f"{data.target_kind.title()}."),
            ("Input", self._input()),
            ("Held-out scores", self._held_out()),
            ("Forecast", self._forecast()),
            ("Calibration", calibration if classes else "None."),
            ("Use", self.notice),
        ]

    @property
    def _dataset(self) -> str:
        return f"{self.spec.dataset} (synthetic)" if self.spec.data.synthetic else self.spec.dataset

    def _input(self) -> str:
        if self.bags and not self.bags.holds_encoder:
            encoder = self.bags.encoder or "the encoder of its training files"
            text = f"A slide's features, {self.bags.width:,} wide, from {encoder}"
            if self.bags.tile_microns:
                text += f", of tiles {self.bags.tile_microns:g} µm wide"
            return f"{text}."
        scale = f"at {self.microns / self.size:.3g} µm/px" if self.microns else "of unknown scale"
        return f"{'Slides, as tiles' if self.bags else 'Patches'} of {self.size} px, {scale}."

    def _held_out(self) -> str:
        if self.held_out is None:
            return "None: no run with these settings had held a domain out when it was fitted."
        by_domain = {name: scores[self.metric] for name, scores in self.held_out.scores.items()}
        listed = listing(
            (f"{name} {self._text(v)}" for name, v in by_domain.items() if v is not None),
            MOST_NAMED,
        )
        summary, value = "Overall", self.held_out.overall
        if value is None:
            summary, value = "Mean", mean_defined(by_domain.values())
        return (
            f"{summary} {MEASURES[self.metric].title} {self._text(value)} "
            f"({listed}), of single uncalibrated networks that were trained the same way without "
            f"that {'domain' if self.spec.tests_new_sites else 'fold'}, "
            f"over {counted(self.held_out.trials, 'trial')}."
        )

    def _forecast(self) -> str:
        if self.held_out and self.held_out.forecast:
            return self.held_out.forecast.sentences("this model")
        if not self.spec.tests_new_sites:
            return "There is no forecast for a new site, as the study tested none."
        if self.held_out is None:
            return "There is no forecast for a new site. Sweep with these settings, and fit again."
        return (
            "There is no forecast for a new site, which needs predictions on three held-out sites."
        )

    def _text(self, value: float | None) -> str:
        return "undefined" if value is None else MEASURES[self.metric].unit.text(value)


def read_card(path: Path | str) -> ModelCard:
    try:
        with safe_open(path, "pt") as file:
            return ModelCard.parse((file.metadata() or {}).get(CARD_KEY, "{}"), str(path))
    except (OSError, SafetensorError) as error:
        raise UserError(f"Cannot read the model {path}: {error}.") from None


def is_model(path: Path | str) -> bool:
    try:
        read_card(path)
    except UserError:
        return False
    return True


def require_scale(mpp: float) -> None:
    if not limits.FINEST_MPP <= mpp <= limits.COARSEST_MPP:
        raise UserError(f"µm/px must be from {limits.FINEST_MPP} to {limits.COARSEST_MPP}.")


_OUTSIDE_PATH = re.compile(r"([^/\\]+?:)??((?:[/\\~]|\.\.[/\\]|[A-Za-z]:[/\\]).*)", re.DOTALL)
"""A path that does not start in the workspace, perhaps after an encoder's name, as in uni:/a.pt."""
_IN_HUB_CACHE = re.compile(r"models--([^/\\]+?)--([^/\\]+)")


def without_folders(value: Any) -> Any:
    """Cuts each absolute path in a JSON value down to its last name.

    A copy in the Hugging Face cache, whose last name is a commit, becomes OWNER/MODEL.
    """
    if isinstance(value, dict):
        return {name: without_folders(item) for name, item in value.items()}
    if isinstance(value, list):
        return [without_folders(item) for item in value]
    if not isinstance(value, str) or not (match := _OUTSIDE_PATH.fullmatch(value)):
        return value
    prefix, path = match[1] or "", match[2]
    if cached := _IN_HUB_CACHE.search(path):
        return f"{prefix}{cached[1]}/{cached[2]}"
    return prefix + re.split(r"[/\\]", path.rstrip("/\\"))[-1]
