"""A trained model as one safetensors file, with all that it needs to see samples as in training."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING, Any, Unpack

import numpy as np
import PIL.Image
import torch
from numpy.typing import NDArray
from safetensors.torch import load_file, save
from torch import Tensor

from histodg._util.gpus import usable_device
from histodg._util.images import Image, decode, encode
from histodg._util.memory import advising
from histodg._util.outputs import output_lock, require_writable, write_output
from histodg._util.progress import Advance, say
from histodg._util.registry import Registry
from histodg.algorithms import ALGORITHMS
from histodg.deploy.card import CARD_KEY, FORMAT, is_model, read_card, require_scale
from histodg.deploy.card import ModelCard as ModelCard
from histodg.deploy.familiarity import Descriptions, Distances, Judgement, ShiftDetector, appearance
from histodg.deploy.networks import Networks
from histodg.embedding.embedder import batch_size_on, nearest_precision
from histodg.errors import UserError
from histodg.migrations.models import upgrade_tensors
from histodg.models import BACKBONES
from histodg.models.pooling import POOLINGS
from histodg.plugins import reload_plugins
from histodg.sources.images import as_patch, encode_png
from histodg.stain import STAINS, Normalizer
from histodg.targets import Classes, Target
from histodg.workspace import Workspace
from histodg.workspace.cache import is_output_of_a_stage, version_with_dvc
from histodg.workspace.template import workspace_if_any

if TYPE_CHECKING:
    from pandas import DataFrame

    from histodg.deploy.export.command import Export, ExportFormat
    from histodg.deploy.local.calibration import Calibrated
    from histodg.deploy.local.commands import Evaluation
    from histodg.deploy.local.options import CalibrateOptions, EvaluateOptions
    from histodg.deploy.prediction.options import ExportOptions

REFERENCE_KEY = "stain_reference_png"
DETECTOR_PREFIX = "training-data.shape."
MEMORY_ADVICE = (
    "Free the GPU of other work, or hide it with CUDA_VISIBLE_DEVICES= to use the host's memory."
)

Floats = NDArray[np.float32]


@dataclass(frozen=True)
class Scored:
    """What a model makes of some samples, with a row for each."""

    logits: Floats
    """For a number or survival, these are the predictions themselves."""
    distances: Distances | None
    """How far each lies from the training data. None if the model lacks that check."""

    @property
    def probabilities(self) -> Floats:
        return torch.from_numpy(self.logits).softmax(1).numpy()


@dataclass(frozen=True)
class ScoredBag(Scored):
    """What a model makes of one slide."""

    attention: Floats | None
    """The weight of each of the bag's rows, summing to 1. None if the pooling weighs no rows."""


class Model:
    """A fitted model. It needs no workspace, and its answer for a sample depends on no other."""

    def __init__(
        self, card: ModelCard, weights: dict[str, Tensor], reference: Image | None
    ) -> None:
        self.card, self.reference = card, reference
        self.path: Path | None = None
        """The file that it was loaded from."""
        self.workspace: Workspace | None = None
        """The workspace that it was fitted or loaded in, which may know its training cases."""
        self.device = usable_device()
        self.precision = nearest_precision(card.precision, self.device)
        """The backbone computes in it. It is the card's, unless the device lacks that."""
        weights = dict(weights)
        self.detector = ShiftDetector(_take(weights, DETECTOR_PREFIX))
        self.networks = Networks(card, weights, self.precision).to(self.device)
        self.normalizer: Normalizer | None = None
        if card.method.normalizer and reference is not None:
            treatment = STAINS[card.method.normalizer]
            assert issubclass(treatment, Normalizer)
            self.normalizer = treatment(reference)

    @property
    def classes(self) -> list[str]:
        return self.card.spec.data.classes

    @property
    def target(self) -> Target:
        """What the model predicts. Its `prediction_columns` name the columns of `predict`."""
        if isinstance(target := self.card.target, Classes):
            return replace(target, threshold=self.card.threshold, shares=self.card.class_shares)
        return target

    def predictions(self, scored: Scored) -> Floats:
        return scored.probabilities if self.classes else scored.logits

    @property
    def uses_test_batches(self) -> bool:
        return self.networks.members[0].uses_test_batches

    def predict(self, images: Iterable[Image], advance: Advance = lambda count: None) -> Floats:
        """Returns a row for each 8-bit RGB image: class probabilities, a value, or a risk first."""
        return self.predictions(self.score(images, advance))

    def score(self, images: Iterable[Image], advance: Advance = lambda count: None) -> Scored:
        """Returns what `predict` does, with each image's distance from the training data."""
        logits, distances = [self.target.constant(0)], [np.zeros(0, "f4")]
        for of_group, described in self.passes(images):
            logits.append(of_group)
            if self.card.limit:
                distances.append(self.detector.distances(described))
            advance(len(of_group))
        return Scored(
            np.concatenate(logits), np.concatenate(distances) if self.card.limit else None
        )

    def passes(self, images: Iterable[Image]) -> Iterator[tuple[Floats, Descriptions]]:
        """Yields the logits of each batch of images, and what its distances are taken from."""
        if self.card.bags:
            raise UserError(
                "This model gives one answer a slide, and cannot score single patches. Give it "
                + ("slides." if self.card.bags.holds_encoder else "feature files.")
            )
        for pixels in self.batches(images):
            logits, features = self._pass(pixels)
            yield logits, {"features": features, "appearance": appearance(pixels)}

    @advising("scoring", MEMORY_ADVICE)
    @torch.no_grad()
    def embed(self, images: Iterable[Image], advance: Advance = lambda count: None) -> Floats:
        """Returns the features of a slide's tiles, which are its bag."""
        if not (self.card.bags and self.card.bags.holds_encoder):
            raise UserError(
                "The model holds no encoder for slides. Give it feature files from the encoder "
                "that made its training data."
            )
        rows = [np.zeros((0, self.card.bags.width), "f4")]
        for pixels in self.batches(images):
            rows.append(self.networks.embed(pixels).cpu().numpy())
            advance(len(pixels))
        return np.concatenate(rows)

    @advising("scoring", MEMORY_ADVICE)
    @torch.no_grad()
    def score_bag(self, features: NDArray[np.floating]) -> ScoredBag:
        """Scores one slide from its features, which have a row for each tile."""
        if self.card.bags is None:
            raise UserError("This model scores patches, not features. Give it patches or slides.")
        if features.ndim != 2 or not len(features) or features.shape[1] != self.card.bags.width:
            raise UserError(
                f"A bag must have rows of {self.card.bags.width:,} values, and this one has the "
                f"shape {features.shape}."
            )
        logits, attention = self.networks.of_bag(torch.tensor(features))
        known = features[:, : self.networks.first_width]
        return ScoredBag(
            logits.cpu().numpy(),
            self.detector.distances(describe_bag(known)) if self.card.limit else None,
            None if attention is None else attention.cpu().numpy(),
        )

    def answers(self, probabilities: NDArray[np.floating]) -> NDArray[np.int64]:
        """Returns each row's class: by the model's threshold, or else the most probable."""
        target = self.target
        assert isinstance(target, Classes)
        return target.called(probabilities)

    def columns(self, scored: Scored) -> dict[str, Any]:
        """Returns a table's columns: the answer, what goes with it, and `distance` if known.

        For classes those are `prediction` and each `p_CLASS`, and for a number `prediction`. For
        survival they are `risk`, `risk_group` and each `survival_at_TIME`.
        """
        columns = self.target.answers(self.predictions(scored))
        if scored.distances is not None:
            columns["distance"] = scored.distances
        return columns

    def judge(self, distances: Distances | None) -> Judgement | None:
        """Tells whether one slide is unlike the training data, if the model has that check."""
        limit = self.card.limit
        return limit.judge([distances]) if limit and distances is not None else None

    def field_of_view(self, mpp: float, patch_mpp: float | None = None) -> float:
        """Returns how many pixels of an input at `mpp` µm/px span one training patch.

        `patch_mpp` serves a model that does not know its scale, as in `ModelCard.with_scale`.
        """
        require_scale(mpp)
        if not (microns := self.card.with_scale(patch_mpp).microns):
            raise UserError(
                f"The model does not know the scale of its {self.card.size} px training patches. "
                "Give their µm/px with --patch-mpp."
            )
        return microns / mpp

    def as_stored(self, image: Image) -> Image:
        """Returns the image with the loss that encoding gave the training patches, if any."""
        quality = self.card.jpeg_quality
        return image if quality is None else decode(encode(image, quality))

    def tensors(self) -> dict[str, Tensor]:
        """Returns the tensors that, with the card and the stain reference, make the model."""
        return {
            **self.networks.weights(),
            **{DETECTOR_PREFIX + name: tensor for name, tensor in self.detector.tensors.items()},
        }

    def evaluate(
        self,
        source: str | Path | DataFrame,
        *,
        out: str | Path | None = None,
        force: bool = False,
        **options: Unpack[EvaluateOptions],
    ) -> Evaluation:
        """Score labelled cases, read as `histodg add` reads them. `out` is a folder for the files.

        Overlap with the training data is checked if the model was fitted or loaded in a workspace
        that knows that data. Otherwise a warning says that it was not.
        """
        from histodg.deploy.local.commands import evaluate

        return evaluate(self.workspace, self, source, out=out, force=force, **options)

    def calibrate(
        self,
        source: str | Path | DataFrame,
        *,
        out: str | Path | None = None,
        force: bool = False,
        **options: Unpack[CalibrateOptions],
    ) -> Calibrated:
        """Fit a temperature and a threshold on labelled local cases. The result holds a new model.

        This one stays as it is. `out` is a file to save the new one in.
        """
        from histodg.deploy.local.commands import calibrate

        return calibrate(self.workspace, self, source, out=out, force=force, **options)

    def export(
        self,
        *,
        to: ExportFormat,
        out: str | Path,
        force: bool = False,
        **options: Unpack[ExportOptions],
    ) -> Export:
        """Write the model as an ONNX file, or as a folder for WSInfer and QuPath."""
        from histodg.deploy.export.command import export

        return export(self.workspace, self, to=to, out=out, force=force, **options)

    def save(self, path: Path | str, *, force: bool = False) -> None:
        """Write the model as one file. In a workspace DVC versions it, and git only its pointer.

        Without `force`, it replaces neither a different model nor a file of your own.
        """
        path = Path(path)
        if not (is_model(path) and read_card(path).is_same_model(self.card)):
            require_no_stage_output(path)
        self._write(path, force=force)

    def _write(self, path: Path, *, force: bool) -> None:
        tensors = {name: tensor.cpu().contiguous() for name, tensor in self.tensors().items()}
        if self.reference is not None:
            png = bytearray(encode(self.reference))
            tensors[REFERENCE_KEY] = torch.frombuffer(png, dtype=torch.uint8)
        card = self.card.model_copy(update={"format": FORMAT})
        content = save(tensors, {CARD_KEY: card.model_dump_json()})
        require_writable([path], force=force or is_model(path))
        # Two commands may finish together, and only one of them may find the place free.
        with output_lock(path):
            earlier = read_card(path) if is_model(path) else None
            if earlier and not force and not earlier.is_same_model(card):
                raise another_model(path, earlier)
            write_output(path, content, force=force or earlier is not None)
            version_with_dvc(path)

    @advising("scoring", MEMORY_ADVICE)
    @torch.no_grad()
    def _pass(self, pixels: Tensor) -> tuple[Floats, Tensor]:
        self.networks.settle(pixels)
        # By a hook, since a rule decides for itself how its backbone is called.
        features: list[Tensor] = []
        with self.networks.backbone.register_forward_hook(lambda *io: features.append(io[2])):
            logits = self.networks(pixels)
        return logits.cpu().numpy(), features[0].float()

    def batches(self, images: Iterable[Image]) -> Iterator[Tensor]:
        """Yields batches of the images on the device, sized and normalized as in training."""
        prepared = map(self._as_in_training, images)
        sides = [
            self.card.size,
            *(m.network.input_size or 0 for m in self.card.members if m.network),
        ]
        # `fit` refuses rules that look at their batch, but earlier releases saved them.
        size = 1 if self.uses_test_batches else batch_size_on(self.device, max(sides))
        while group := list(islice(prepared, size)):
            yield torch.from_numpy(np.stack(group)).to(self.device)

    def _as_in_training(self, image: Image) -> Image:
        image = np.asarray(image)
        if image.dtype != np.uint8 or image.ndim != 3 or image.shape[2] != 3:
            raise UserError(f"Images must be uint8 H × W × 3, not {image.dtype} {image.shape}.")
        if image.shape[:2] != (self.card.size, self.card.size):
            image = decode(as_patch(encode_png(PIL.Image.fromarray(image)), self.card.size)[0])
        if self.normalizer is None or (normalized := self.normalizer(image)) is None:
            return image
        return self.as_stored(normalized)


def require_no_stage_output(path: Path) -> None:
    if is_output_of_a_stage(path):
        raise UserError(
            f"`dvc repro` makes {path}, and would replace any other model there. Give another "
            f"name, or take `{path.stem}` out of `models` in params.yaml."
        )


def save_as_stage_output(model: Model, path: Path) -> None:
    model._write(path, force=True)


def load_model(path: Path | str, workspace: Workspace | None = None) -> Model:
    """Open a saved model, with no download. It prints the card's caveats as a warning.

    A workspace is optional, and defaults to the one around the current folder. It lends its
    plug-ins, and lets `evaluate` and `calibrate` check for overlap with the training data.
    """
    model = as_model(path, workspace)
    if model.card.caveats:
        say(f"warning: {' '.join(model.card.caveats)}")
    return model


def as_model(model: Model | Path | str, workspace: Workspace | None) -> Model:
    """Loads the model if it is a path. It is for commands, whose results carry the caveats."""
    if isinstance(model, Model):
        return model
    path = Path(model)
    card = read_card(path)
    workspace = workspace or workspace_if_any()
    reload_plugins(workspace)
    _require_plugins(card, path)
    weights = load_file(path)
    if card.format < FORMAT:
        weights = upgrade_tensors(weights, card.method.rule)
    png = weights.pop(REFERENCE_KEY, None)
    loaded = Model(card, weights, None if png is None else decode(png.numpy().tobytes()))
    loaded.path, loaded.workspace = path.absolute(), workspace
    return loaded


def another_model(path: Path, card: ModelCard) -> UserError:
    """Returns the error for a file whose model, described by `card`, would be lost."""
    calibrated = ", calibrated" if card.calibration else ""
    return UserError(
        f"{path} exists, and is a different model: {card.title}{calibrated}, with the settings and "
        "data of its time. Name another file with --out, or add --force."
    )


def _require_plugins(card: ModelCard, path: Path) -> None:
    needed: list[tuple[Registry[Any], str | None]] = [(STAINS, card.method.normalizer)]
    for member in card.members:
        assert member.method and member.network
        needed += [(ALGORITHMS, member.method.rule), (POOLINGS, member.spec.protocol.pooling)]
        if card.takes_pixels and not member.network.blueprint:
            needed.append((BACKBONES, member.network.backbone))
    for registry, name in needed:
        if name and name not in registry:
            raise UserError(
                f"{path} needs the {registry.kind} {name}, from a plug-in. Install it, or run from "
                "the workspace that has it (in Python, pass that workspace)."
            )


def describe_bag(features: NDArray[np.floating]) -> Descriptions:
    """Describes a slide to the shift detector, by the mean of its features."""
    return {"features": torch.from_numpy(features.mean(0, np.float32, keepdims=True))}


def answer_in_words(answer: Mapping[str, Any]) -> str:
    """Says what one row of `Model.columns` means."""
    if "risk" in answer:
        return f"{answer['risk_group']} risk ({answer['risk']:+.2f})"
    if isinstance(called := answer["prediction"], str):
        return f"{called}, with probability {answer[f'p_{called}']:.2f}"
    return f"{called:.4g}"


def _take(tensors: dict[str, Tensor], prefix: str) -> dict[str, Tensor]:
    names = [name for name in tensors if name.startswith(prefix)]
    return {name.removeprefix(prefix): tensors.pop(name) for name in names}
