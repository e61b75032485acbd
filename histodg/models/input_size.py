"""Running a backbone at another size than it was built for."""

import inspect
from functools import partial
from typing import Any

import torch
from torch import nn

from histodg.errors import UserError
from histodg.models.base import Backbone
from histodg.models.blocks import transformer_layers


def set_input_size(backbone: Backbone, size: int) -> None:
    """Makes the backbone resize patches to `size`, and fits a ViT's position embeddings to it."""
    network = backbone.network
    patch = _patch_size(network)
    if patch and size % patch:
        below = size - size % patch
        nearest = " or ".join(str(side) for side in (below, below + patch) if side)
        raise UserError(
            f"train.input_size is {size}, but the backbone cuts its input into squares of {patch} "
            f"px. Use a multiple of that, such as {nearest}."
        )
    backbone.input_size = size
    try:
        resizable = _outermost(network, "set_input_size")
        if resizable is not None:
            resizable.set_input_size(img_size=(size, size))
        else:
            _allow_any_size(network)
            interpolate_positions_once(backbone)
        with torch.no_grad():
            width = backbone(backbone.mean.new_zeros(1, 3, size, size)).shape[1]
        if width != backbone.features:
            raise ValueError(f"it gives {width} features in place of {backbone.features}")
    except (RuntimeError, AssertionError, ValueError) as error:
        raise UserError(
            f"The backbone cannot run at {size} px ({str(error)[:200]}). Choose another "
            "train.input_size, or set it to null."
        ) from None


@torch.no_grad()
def interpolate_positions_once(backbone: Backbone) -> None:
    """Fits the position embeddings to the input size, which transformers would redo each pass."""
    embeddings, size = _outermost(backbone.network, "interpolate_pos_encoding"), backbone.input_size
    positions = getattr(embeddings, "position_embeddings", None)
    if isinstance(positions, nn.Parameter) and size:
        no_tokens = positions[:, :0]
        fitted = embeddings.interpolate_pos_encoding(no_tokens, size, size)
        embeddings.position_embeddings = nn.Parameter(fitted.contiguous(), positions.requires_grad)


def _allow_any_size(network: nn.Module) -> None:
    """Asks a ViT of transformers to accept any input size, since most refuse by default."""
    for module in network.modules():
        if "interpolate_pos_encoding" in inspect.signature(module.forward).parameters:
            module.forward = partial(module.forward, interpolate_pos_encoding=True)
            return


def _patch_size(network: nn.Module) -> int | None:
    """Returns the side of the squares into which a ViT cuts its input, or None if it is no ViT."""
    first = next((layer for layer in network.modules() if isinstance(layer, nn.Conv2d)), None)
    if first is None or first.kernel_size != first.stride or not transformer_layers(network):
        return None
    return first.stride[0]


def _outermost(network: nn.Module, method: str) -> Any:
    """Returns the first module that has this method, or None."""
    return next((module for module in network.modules() if hasattr(module, method)), None)
