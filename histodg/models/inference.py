"""Makes the copy of a backbone that a CPU runs fastest where no gradient is needed."""

import copy
from collections.abc import Callable

import torch
from torch import Tensor, nn

LEAST_WEIGHTS = 5_000_000
"""A smaller network gains nothing from 16 bits or from a copy, as its time goes elsewhere."""
PIXELS_IN_CACHE = 64 * 112**2
"""A pass takes about this many pixels, so that each layer finds its input in the CPU's cache."""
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


class _PackedLinear(nn.Module):
    """Computes a linear layer by oneDNN, whose weights are laid out once for its kernels."""

    def __init__(self, layer: nn.Linear) -> None:
        super().__init__()
        # A parent may ask for the weight's type, or multiply by it itself.
        self.weight, self.bias = layer.weight, layer.bias
        self._packed = torch.ops.mkldnn._reorder_linear_weight(layer.weight.detach(), 1024)

    def forward(self, inputs: Tensor) -> Tensor:
        outputs: Tensor = torch.ops.mkldnn._linear_pointwise(
            inputs, self._packed, self.bias, "none", [], ""
        )
        return outputs


def fast_copy(network: nn.Module, precision: torch.dtype) -> Callable[[Tensor], Tensor]:
    """Returns the network with BatchNorm folded, and its weights packed and in `precision`."""
    # The copy shares the memory of every weight that it does not fold, cast or pack.
    shared = {id(weight): nn.Parameter(weight.detach(), False) for weight in network.parameters()}
    fast = copy.deepcopy(network, shared)
    for layer in fast.modules():
        if fold := getattr(layer, "fold_norm", None):
            fold()
    fast.to(precision, memory_format=torch.channels_last)  # type: ignore[call-overload]
    for parent in list(fast.modules()) if torch.backends.mkldnn.is_available() else ():
        for name, layer in parent.named_children():
            if type(layer) is nn.Linear:
                setattr(parent, name, _PackedLinear(layer))

    def run(images: Tensor) -> Tensor:
        images = images.to(precision, memory_format=torch.channels_last)
        count = max(1, PIXELS_IN_CACHE // images.shape[-1] ** 2)
        return torch.cat([fast(part) for part in images.split(count)]).float()

    return run
