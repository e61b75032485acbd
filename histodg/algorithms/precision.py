"""Calls the backbone, which is the only part that runs in mixed precision or compiled."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from histodg.models.blocks import fastest_attention

MAX_COMPILATIONS = 64
"""This raises torch's limit of 8, beyond which a sweep's later methods would run uncompiled.

All backbones share one entry point, and each needs code for training and for scoring.
"""


def features_in(precision: torch.dtype, backbone: nn.Module, images: Tensor) -> Tensor:
    """Runs the backbone's products and convolutions in `precision`. The caller casts back."""
    if backbone._compiled_call_impl is not None:
        return _compiled_features(precision, backbone, images)
    return _features(precision, backbone, images)


def _features(
    precision: torch.dtype, backbone: Callable[[Tensor], Tensor], images: Tensor
) -> Tensor:
    if precision == torch.float32:
        return backbone(images)
    with torch.autocast(images.device.type, precision), fastest_attention():
        return backbone(images)


def _compiled_features(precision: torch.dtype, backbone: nn.Module, images: Tensor) -> Tensor:
    """Runs compiled code that takes any number of images, and so serves all of a process's runs."""
    if len(images) < 2:  # the compiler treats these sizes apart, and they are not worth a minute
        return _features(precision, backbone.forward, images)
    # A view would also bring in the shape of what it is a view of.
    images = images.clone() if images.requires_grad else images.detach()
    torch._dynamo.maybe_mark_dynamic(images, 0)
    with torch._dynamo.config.patch(recompile_limit=MAX_COMPILATIONS):
        return _features(precision, backbone, images)
