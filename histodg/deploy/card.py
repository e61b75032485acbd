"""The model card: the JSON that a saved model holds beside its weights.

A model is handed on, so its card names no patient and no folder of the machine that fitted it.
"""

import math
from pathlib import Path
from typing import Literal, Self

from pydantic import BaseModel, computed_field, model_validator
from safetensors import SafetensorError, safe_open

from histodg._util.stored import Stored
from histodg.algorithms import ALGORITHMS
from histodg.analysis.forecast import Forecast
from histodg.analysis.recalibration import Recalibration
from histodg.config import Metric
from histodg.dataset import encoder_name, same_scale
from histodg.defaults import BLEND
from histodg.deploy import card_text
from histodg.deploy.familiarity import Limit
from histodg.deploy.members import BackboneCard, Member, without_folders
from histodg.embedding.embedder import Precision
from histodg.errors import UserError
from histodg.planning.methods import Method
from histodg.sources import limits
from histodg.targets import mean_defined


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


FORMAT = 4
NOTICE = "For research only. Not validated for diagnosis or any other clinical use."
NOT_USABLE = "This is no usable model: it was not shown to beat chance."
CARD_KEY = "histodg"
SCALE_TOLERANCE = 0.02
"""Two scales that differ by less than this share are the same, as 0.499 and 0.5 µm/px are."""

Ensemble = Literal["draws", "trials", "methods"]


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
    beats_chance: bool | None = None
    """Whether a blend was shown to beat chance. It is None for other models."""


class ModelCard(Member, BackboneCard, Stored):
    """What a model takes, what it learnt from, and how well it did.

    `spec`, `step`, `validation`, `method` and the backbone's fields describe the run that
    validation chose, or an ensemble's first member.
    """

    format: int = FORMAT
    method: Method
    size: int
    """The side of a patch in pixels."""
    microns: float | None
    """The side of a patch on the slide, where the dataset tells."""
    tile: int
    """The side in pixels at which patches were read from slides, before resizing."""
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
    recalibration: Recalibration | None = None
    """A blend's probabilities and answers were set by this, from its held-out predictions."""
    calibration: Calibration | None = None
    """This comes on top of that, from the cases of one site."""
    held_out: HeldOut | None = None

    @model_validator(mode="after")
    def _drop_folders_of_the_encoder(self) -> Self:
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
        """Every member, each with its method and its backbone."""
        network = BackboneCard(**{name: getattr(self, name) for name in BackboneCard.model_fields})
        first = Member(**{name: getattr(self, name) for name in Member.model_fields})
        return [
            m.model_copy(
                update={"method": m.method or self.method, "network": m.network or network}
            )
            for m in (first, *self.others)
        ]

    @property
    def frozen_numbers(self) -> list[int | None]:
        """The number of each member's frozen backbone, or None if the model holds none for it."""
        seen: list[object] = []
        numbers: list[int | None] = []
        for member in self.members:
            protocol = member.spec.protocol
            if self.takes_pixels and (self.bags is not None or protocol.frozen):
                if (identity := (member.network, protocol.standardize)) not in seen:
                    seen.append(identity)
                numbers.append(seen.index(identity))
            else:
                numbers.append(None)
        return numbers

    @property
    def takes_pixels(self) -> bool:
        return self.bags is None or self.bags.holds_encoder

    @property
    def threshold(self) -> float | None:
        """The least probability that is called positive, if that is not a half."""
        if self.calibration and self.calibration.threshold is not None:
            return self.calibration.threshold
        positive = self.spec.data.positive_label
        return None if positive is None or not self.class_shares else self.class_shares[positive]

    @property
    def class_shares(self) -> tuple[float, ...] | None:
        """The shares by which a blend answers, unless a threshold has been set at one site."""
        local = self.calibration
        if self.recalibration is None or (local and local.threshold is not None):
            return None
        # A temperature changes them as it does the probabilities, and so changes no answer.
        shares = [s ** (1 / local.temperature if local else 1) for s in self.recalibration.shares]
        return tuple(share / sum(shares) for share in shares)

    @property
    def name(self) -> str:
        return BLEND if self.ensemble == "methods" else self.spec.method

    @property
    def title(self) -> str:
        return f"{self.name} on {self.dataset_title}"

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
        if self.held_out and self.held_out.beats_chance is False:
            caveats.append(NOT_USABLE)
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
        adjustments = [(card.recalibration, card.calibration) for card in (self, other)]
        return ours == theirs and adjustments[0] == adjustments[1]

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

    @property
    def dataset_title(self) -> str:
        return f"{self.spec.dataset} (synthetic)" if self.spec.data.synthetic else self.spec.dataset

    def summary(self) -> str:
        """Returns what `fit` prints: what was chosen, how it validated, and the forecast."""
        return card_text.summary(self)

    def facts(self) -> list[tuple[str, str]]:
        """Returns a short model card for people, as headings and sentences."""
        return card_text.facts(self)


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
