"""Applies the settings and the method to a backbone, both in training and in a saved model."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from torch import Tensor

from histodg._util.files import digest
from histodg.config import Standardize
from histodg.hyperparameters import Value
from histodg.models.base import BACKBONES, Backbone, BackboneSource
from histodg.models.blocks import recompute_activations
from histodg.models.input_size import set_input_size
from histodg.models.lora import LORA_SPACE, add_lora, layers_to_adapt, merge_lora

BACKBONE_PREFIX = "backbone."
"""This precedes the names of the backbone's weights among those of a rule."""


def with_options(
    source: BackboneSource, input_size: int | None, standardize: Standardize, lora: bool
) -> BackboneSource:
    """Returns the source with an input size, per-patch standardization or LoRA applied.

    An option enters the version only where it is set, so runs without it keep their keys.
    """
    options = {"input_size": input_size, "per_patch": standardize == "patch", "lora": lora}
    chosen = {name: value for name, value in options.items() if value}
    if not chosen:
        return source

    def build() -> Backbone:
        return _configured(source.build(), input_size, standardize)

    def check() -> None:
        source.check()
        if input_size or lora:
            network = build().network
            if lora:
                layers_to_adapt(network)

    return replace(
        source,
        build=build,
        check=check,
        version=digest([source.version, chosen]),
        hyperparameters={**source.hyperparameters, **(LORA_SPACE if lora else {})},
        lora=lora,
        version_without_options=source.version,
    )


def trainable_backbone(
    source: BackboneSource, hparams: Mapping[str, Value], checkpoint_activations: bool = False
) -> Backbone:
    """Builds a new backbone for a run. What it draws comes from torch's global generator."""
    backbone = source.build()
    if checkpoint_activations:
        random = source.lora and bool(hparams["lora_dropout"])
        recompute_activations(backbone.network, draws_randomly=random)
    if source.lora:
        add_lora(backbone, hparams)
    return backbone


def whole_weights(
    backbone: Backbone, trained: Mapping[str, Tensor], hparams: Mapping[str, Value]
) -> dict[str, Tensor]:
    """Returns a rule's weights as a saved model holds them: with the frozen ones, and LoRA merged.

    `backbone` is as its source builds it, and `trained` is what a fine-tuning run stored.
    """
    pretrained = backbone.state_dict(prefix=BACKBONE_PREFIX)
    if not any(".lora_A." in name for name in trained):
        return {**pretrained, **trained}
    beside = {
        name: tensor for name, tensor in trained.items() if not name.startswith(BACKBONE_PREFIX)
    }
    return merge_lora(pretrained, trained, float(hparams["lora_alpha"])) | beside


def empty_backbone(
    name: str,
    blueprint: dict[str, Any] | None,
    mean: Sequence[float],
    std: Sequence[float],
    input_size: int | None,
    standardize: Standardize,
) -> Backbone:
    """Builds a saved model's backbone from its blueprint, ready to be given its weights."""
    if blueprint is None:
        return _configured(BACKBONES[name].build(), input_size, standardize)
    if "timm" in blueprint:
        from histodg.models.timm_models import empty_network
    else:
        from histodg.models.hub import empty_network
    backbone = Backbone(empty_network(blueprint), mean, std, blueprint.get("built_for", input_size))
    backbone.blueprint, backbone.crop = blueprint, blueprint.get("crop", 1.0)
    return _configured(backbone, input_size, standardize)


def _configured(backbone: Backbone, input_size: int | None, standardize: Standardize) -> Backbone:
    if input_size and input_size != backbone.input_size:
        if backbone.blueprint:
            backbone.blueprint = {**backbone.blueprint, "built_for": backbone.input_size}
        set_input_size(backbone, input_size)
    backbone.per_patch = standardize == "patch"
    return backbone
