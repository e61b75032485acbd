"""Makes the copy of a backbone that a CPU runs fastest where no gradient is needed."""

import copy
from collections.abc import Callable
from functools import cache
from typing import Any, TypeGuard

import torch
from torch import Tensor, nn

Forward = Callable[[Tensor], Tensor]

LEAST_WEIGHTS = 5_000_000
"""A smaller network gains nothing from 16 bits or from a copy, as its time goes elsewhere."""
PLANE_BYTES = 32 * 112**2 * 4
"""A pass takes so many bytes of each colour, so that a layer finds its input in the CPU's cache."""
CHECKED_IMAGES, LEAST_COSINE = 4, 0.99


def is_large(network: nn.Module) -> bool:
    return sum(weight.numel() for weight in network.parameters()) >= LEAST_WEIGHTS


def cpu_has_bfloat16() -> bool:
    """Tells whether the processor has instructions for it. Others emulate it, and slowly."""
    if not torch.backends.mkldnn.is_available():
        return False
    if torch.backends.cpu.get_cpu_capability().startswith("AVX"):
        return bool(torch.cpu._is_avx512_bf16_supported() or torch.cpu._is_amx_tile_supported())
    return bool(torch.ops.mkldnn._is_mkldnn_bf16_supported())


def agree(fast: Tensor, exact: Tensor) -> bool:
    """Tells whether each image's features point the way that they do in float32."""
    cosines = torch.cosine_similarity(fast.float(), exact, eps=1e-30)
    return bool(((cosines >= LEAST_COSINE) | (fast == exact).all(1)).all())


def packed_linear(layer: nn.Linear) -> Forward:
    """Computes a linear layer by oneDNN, with its weights laid out once for those kernels."""
    weight, bias = torch.ops.mkldnn._reorder_linear_weight(layer.weight.detach(), 1024), layer.bias
    return lambda inputs: torch.ops.mkldnn._linear_pointwise(inputs, weight, bias, "none", [], "")


def packed_convolution(layer: nn.Conv2d) -> Forward:
    """Computes a convolution by oneDNN, with its weights laid out once for each size of input."""
    weight, bias = layer.weight.detach(), layer.bias
    geometry = layer.padding, layer.stride, layer.dilation, layer.groups

    @cache
    def packed(shape: tuple[int, ...]) -> Any:
        return torch.ops.mkldnn._reorder_convolution_weight(weight, *geometry, [32, *shape])

    return lambda inputs: torch.ops.mkldnn._convolution_pointwise(
        inputs, packed(inputs.shape[1:]), bias, *geometry, "none", [], ""
    )


def _is_plain_convolution(layer: nn.Module) -> TypeGuard[nn.Conv2d]:
    """Other subclasses than histodg's own may pad or standardize in their own way."""
    is_known = type(layer) is nn.Conv2d or hasattr(layer, "fold_norm")
    return is_known and layer.padding_mode == "zeros" and not isinstance(layer.padding, str)


def fast_copy(network: nn.Module, precision: torch.dtype) -> Forward:
    """Returns the network with BatchNorm folded, and its weights packed and in `precision`."""
    # The copy shares the memory of every weight that it does not fold, cast or pack.
    shared = {id(weight): nn.Parameter(weight.detach(), False) for weight in network.parameters()}
    fast = copy.deepcopy(network, shared)
    for layer in fast.modules():
        if fold := getattr(layer, "fold_norm", None):
            fold()
    fast.to(precision, memory_format=torch.channels_last)  # type: ignore[call-overload]
    for layer in fast.modules() if torch.backends.mkldnn.is_available() else ():
        # The layer itself stays, as its parent may read its weight or its other attributes.
        if type(layer) is nn.Linear:
            vars(layer)["forward"] = packed_linear(layer)
        elif _is_plain_convolution(layer):
            vars(layer)["forward"] = packed_convolution(layer)

    def run(images: Tensor) -> Tensor:
        images = images.to(precision, memory_format=torch.channels_last)
        count = max(1, PLANE_BYTES // (images.shape[-1] ** 2 * precision.itemsize))
        return torch.cat([fast(part) for part in images.split(count)]).float()

    return run
