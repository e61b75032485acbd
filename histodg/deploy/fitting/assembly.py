"""Puts finished runs together as one model."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, get_args

from safetensors.torch import load_file
from torch import Tensor

from histodg.analysis.recalibration import Recalibration
from histodg.config import Settings
from histodg.dataset import DatasetInfo
from histodg.deploy.card import BagInput, Ensemble, HeldOut, ModelCard
from histodg.deploy.fitting.training_data import learn_checks
from histodg.deploy.members import BackboneCard, Member
from histodg.deploy.model import Model
from histodg.deploy.networks import frozen_prefix, member_prefix
from histodg.embedding.embedder import Precision, frozen_backbone, has_random_weights
from histodg.errors import UserError
from histodg.models import Backbone, whole_weights
from histodg.planning.datasets import registered_source
from histodg.planning.resolved import ResolvedMethod
from histodg.runs.record import Checkpoint, RunRecord
from histodg.runs.store import StoredRun
from histodg.shards.index import Location, read_description
from histodg.stain.normalizers import read_reference
from histodg.workspace import Workspace


@dataclass(frozen=True)
class Trained:
    """A checkpoint of a final run, which is to be a member of a model."""

    resolved: ResolvedMethod
    record: RunRecord
    checkpoint: Checkpoint
    weight: float = 1


def assemble(
    trained: Sequence[Trained],
    settings: Settings,
    workspace: Workspace,
    *,
    ensemble: Ensemble | None,
    held_out: HeldOut | None,
    recalibration: Recalibration | None = None,
) -> Model:
    """Makes the model, with its card and its checks of shift and of overlap."""
    info, first = read_description(Location.of(workspace, settings.dataset)).info, trained[0]
    sources = {own.resolved.backbone.version: own.resolved for own in trained}
    built = {version: _backbone(resolved, info) for version, resolved in sources.items()}
    backbones, networks = zip(
        *(built[own.resolved.backbone.version] for own in trained), strict=True
    )
    leader, *others = map(_member, trained, networks)
    card = ModelCard(
        **{name: value for name, value in leader if name != "network"},
        **dict(networks[0]),
        **_input(info, list(built.values()), settings, workspace),
        precision=_precision([own.record for own in trained]),
        metric=settings.report.main_metric,
        ensemble=ensemble,
        others=others,
        held_out=held_out,
        recalibration=recalibration,
    )
    frozen: dict[int, Backbone] = {}
    weights: dict[str, Tensor] = {}
    for number, (own, backbone) in enumerate(zip(trained, backbones, strict=True)):
        prefix = member_prefix(number)
        weights |= {prefix + n: t for n, t in _weights(own, backbone, workspace).items()}
        if backbone is not None and (shared := card.frozen_numbers[number]) is not None:
            if frozen.setdefault(shared, backbone) is not backbone:
                raise UserError("Two backbones of this blend have one name. Rename one's file.")
            weights |= backbone.state_dict(prefix=frozen_prefix(shared))
    normalization = first.resolved.normalization
    model = Model(card, weights, read_reference(normalization.reference) if normalization else None)
    model.workspace = workspace
    learn_checks(model, first.record, first.resolved, settings, workspace)
    return model


def _backbone(resolved: ResolvedMethod, info: DatasetInfo) -> tuple[Backbone | None, BackboneCard]:
    """Builds a method's backbone as it was before training. Stored features come without one."""
    name = resolved.method.backbone or resolved.train.backbone
    if resolved.kind == "bags":
        return None, BackboneCard(backbone=name, blueprint=None, mean=[], std=[], input_size=None)
    backbone = frozen_backbone(resolved.backbone)
    return backbone, BackboneCard(
        backbone=name,
        blueprint=backbone.blueprint,
        untrained=has_random_weights(name, resolved.backbone, backbone, info.size),
        mean=backbone.mean.flatten().tolist(),
        std=backbone.std.flatten().tolist(),
        input_size=backbone.input_size,
    )


def _member(trained: Trained, network: BackboneCard) -> Member:
    record, checkpoint = trained.record, trained.checkpoint
    return Member(
        spec=record.spec,
        step=checkpoint.step,
        validation={} if record.spec.final_step else checkpoint.validation,
        learnt=record.learnt,
        method=trained.resolved.method,
        network=network,
        weight=trained.weight,
    )


def _weights(
    trained: Trained, backbone: Backbone | None, workspace: Workspace
) -> dict[str, Tensor]:
    record = trained.record
    run = StoredRun.of(workspace, record.spec.key)
    stored = load_file(run.weights_at(record, trained.checkpoint.step))
    if backbone is None or record.spec.protocol.frozen:
        return stored
    return whole_weights(backbone, stored, record.spec.hparams)


def _input(
    info: DatasetInfo,
    backbones: Sequence[tuple[Backbone | None, BackboneCard]],
    settings: Settings,
    workspace: Workspace,
) -> dict[str, Any]:
    """Returns the fields of the card that say what the model takes."""
    source = registered_source(settings, workspace)
    tiling = info.tiling or (source.tiling if source else None)
    microns = source.mpp * info.size if source and source.mpp else None
    bags = None
    if info.kind == "slides":
        bags = BagInput(
            width=sum(backbone.features for backbone, _ in backbones if backbone),
            encoder=" & ".join(described.backbone for _, described in backbones),
            holds_encoder=True,
        )
    elif info.width:
        bags = BagInput(
            width=info.width,
            encoder=info.encoder,
            holds_encoder=False,
            tile_microns=info.tile_microns,
        )
    return {
        "size": info.size,
        "microns": tiling.tile * tiling.mpp if tiling else microns,
        "tile": tiling.tile if tiling else info.size,
        "icc": bool(tiling and tiling.icc),
        "min_tissue": tiling.min_tissue if tiling else None,
        "jpeg_quality": None if bags else settings.shards.jpeg_quality,
        "bags": bags,
    }


def _precision(records: Sequence[RunRecord]) -> Precision:
    """Returns the precision of the features that trained the runs, or float32 if they had no one.

    Features that were pulled do not say theirs, and those of two machines may differ in it.
    """
    known: tuple[Precision, ...] = get_args(Precision)
    used = {record.environment.precision for record in records}
    return next((name for name in known if used == {name}), "float32")
