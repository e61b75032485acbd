"""Finds a network's repeated blocks by its structure, and chooses how they are computed."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.checkpoint import checkpoint

from histodg.errors import UserError

_SEQUENCES = (nn.ModuleList, nn.Sequential)


def blocks_of(network: nn.Module) -> dict[str, nn.Module]:
    """Returns, by name, the innermost members of a sequence that hold several layers."""
    members = {}
    for prefix, sequence in network.named_modules():
        if not isinstance(sequence, _SEQUENCES):
            continue
        for place, module in sequence.named_children():
            layers = sum(isinstance(layer, nn.Linear | nn.Conv2d) for layer in module.modules())
            if layers > 1 and not isinstance(module, _SEQUENCES):
                members[f"{prefix}.{place}".lstrip(".")] = module
    return {
        name: module
        for name, module in members.items()
        if not any(other.startswith(f"{name}.") for other in members)
    }


def transformer_layers(network: nn.Module) -> list[str]:
    """Returns the names of a transformer's attention and MLP layers. Other networks have none."""
    layers = [
        name
        for prefix, block in blocks_of(network).items()
        for name, layer in block.named_modules(prefix=prefix)
        if type(layer) is nn.Linear
    ]
    return layers if any("attn" in name or "attention" in name for name in layers) else []


def recompute_activations(network: nn.Module, *, draws_randomly: bool) -> None:
    """Makes each block keep only its input, and run again in the backward pass.

    The libraries' own switches will not do: transformers ignores its own in evaluation mode, which
    a backbone never leaves.
    """
    blocks = blocks_of(network)
    if not blocks:
        raise UserError(
            "train.checkpoint_activations needs a backbone made of repeated blocks, as those of "
            "timm and transformers are. Set it to false."
        )
    for block in blocks.values():
        block.forward = partial(_recomputed, block.forward, draws_randomly)


def _recomputed(forward: Callable[..., Any], random: bool, *inputs: Any, **named: Any) -> Any:
    if not torch.is_grad_enabled():
        return forward(*inputs, **named)
    forward = fastest_attention()(forward)  # the second pass must use the first one's kernel
    # The reentrant kind has no second derivatives, and no gradients behind a frozen input.
    return checkpoint(forward, *inputs, use_reentrant=False, preserve_rng_state=random, **named)


@contextmanager
def fastest_attention() -> Iterator[None]:
    """Computes attention by plain matrix products while a CPU trains in 16 bits.

    The fused kernel's backward pass is slow there.
    """
    if not (torch.is_autocast_enabled("cpu") and torch.is_grad_enabled()):
        yield
        return
    switches = torch.backends.cuda  # this one holds for the CPU too
    before = switches.fp16_bf16_reduction_math_sdp_allowed()
    switches.allow_fp16_bf16_reduction_math_sdp(True)
    try:
        with sdpa_kernel(SDPBackend.MATH):
            yield
    finally:
        switches.allow_fp16_bf16_reduction_math_sdp(before)
