"""Reads weights from files and addresses without running their code, and fits them to a network."""

import argparse
import math
import pickle
import re
from collections.abc import Iterable, Mapping
from http.client import HTTPException
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor, nn

from histodg._util.files import digest
from histodg.errors import UserError

WRAPPER_KEYS = ("state_dict", "model", "teacher")
AUXILIARY_COPIES = ("encoder_k", "momentum", "target", "student", "ema")
"""These words mark the copy that self-supervised training keeps beside the network to use."""
HEADS = ("fc.", "head.", "classifier.", "head_dist.", "AuxLogits.")
NOT_WEIGHTS = ("mask_token", "num_batches_tracked")


def read_weights(path: Path) -> dict[str, Tensor]:
    """Reads a state dict, and takes it out of the wrappers that training scripts leave on it."""
    try:
        if path.suffix == ".safetensors":
            state = load_file(path)
        else:
            with torch.serialization.safe_globals([argparse.Namespace]):  # a script's options
                state = torch.load(path, map_location="cpu", weights_only=True)
    except (OSError, RuntimeError, EOFError, KeyError, pickle.UnpicklingError, SafetensorError):
        raise UserError(
            f"{path} is damaged, or holds more than tensors, which is unsafe to load. "
            "Give a plain state dict or a .safetensors file."
        ) from None
    for key in WRAPPER_KEYS:
        if isinstance(state, Mapping) and isinstance(state.get(key), Mapping):
            state = state[key]  # type: ignore[assignment]
    if not isinstance(state, Mapping):
        raise UserError(f"{path} is not a state dict.")
    return {str(name): tensor for name, tensor in state.items() if isinstance(tensor, Tensor)}


def network_within(state: Mapping[str, Tensor], anchor: str, origin: str) -> dict[str, Tensor]:
    """Returns the tensors of the network that has `anchor`, without their common prefix."""
    found = {name.removesuffix(anchor) for name in state if f".{name}".endswith(f".{anchor}")}
    outermost = sorted(p for p in found if not any(p.startswith(q) for q in found - {p}))
    chosen = [p for p in outermost if not any(word in p for word in AUXILIARY_COPIES)] or outermost
    if len(chosen) > 1:
        raise UserError(
            f"{origin} holds several networks, under {' and '.join(chosen)} Save the one that you "
            "want in a file of its own."
        )
    prefix = chosen[0] if chosen else ""
    return {name.removeprefix(prefix): t for name, t in state.items() if name.startswith(prefix)}


def require_all_used(origin: str, unused: Iterable[str], heads: tuple[str, ...] = ()) -> None:
    """Raises a UserError if weights that bear on the features were left unused.

    A network that lacks some, such as register tokens, is not the one that was trained.
    """
    surplus = sorted(name for name in unused if not _is_spare(name, heads))
    if surplus:
        raise UserError(
            f"{origin} holds {len(surplus)} tensors that the network has no place for, such as "
            f"{surplus[0]}, so it would run as another network. Its configuration lacks something, "
            "such as register tokens or LayerScale. Mend that, put a known encoder's name first "
            "(as in uni:FOLDER), or build it in a backbone plug-in."
        )


def _is_spare(name: str, heads: tuple[str, ...] = ()) -> bool:
    """Returns whether a tensor has no bearing on the features."""
    return name.startswith(HEADS + heads) or name.endswith(NOT_WEIGHTS)


def mismatches(network: nn.Module, state: Mapping[str, Tensor]) -> list[str]:
    """Lists the tensors that only one side has, or whose shapes differ. Heads do not count."""

    def shapes(tensors: Mapping[str, Tensor]) -> set[tuple[str, torch.Size]]:
        return {(name, tensor.shape) for name, tensor in tensors.items() if not _is_spare(name)}

    return sorted({name for name, _ in shapes(network.state_dict()) ^ shapes(state)})


def load_into(network: nn.Module, state: Mapping[str, Tensor], origin: str) -> None:
    if wrong := mismatches(network, state):
        raise UserError(
            f"The weights in {origin} do not fit the network: {len(wrong)} tensors are missing, "
            f"surplus or of another shape, such as {wrong[0]}."
        )
    network.load_state_dict(state, strict=False)


def download(url: str, remedy: str) -> Path:
    """Returns the file at an address, and keeps it in torch's cache."""
    path = Path(torch.hub.get_dir()) / "checkpoints" / f"{digest(url)[:8]}-{Path(url).name}"
    if not path.is_file():
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            torch.hub.download_url_to_file(url, str(path), progress=False)
            read_weights(path)
        except (OSError, HTTPException, UserError) as error:
            # A dropped connection leaves a short file, which must not be taken for the weights.
            path.unlink(missing_ok=True)
            raise UserError(f"Cannot get weights from {url}: {error} {remedy}") from None
    return path


ANCHOR = "cls_token"
"""This tensor's name shows where in a checkpoint a ViT lies."""
_SHAPING = ("patch_embed.proj.weight", "pos_embed", *(f"blocks.0.mlp.fc{n}.weight" for n in (1, 2)))


def as_timm_vit(state: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Renames a ViT's tensors to timm's names, if DINOv2's training code saved them."""

    def renamed(name: str) -> str:
        unchunked = re.sub(r"^blocks\.\d+\.(\d+)\.", r"blocks.\1.", name)
        return unchunked.replace(".mlp.w12.", ".mlp.fc1.").replace(".mlp.w3.", ".mlp.fc2.")

    state = {renamed(name): tensor for name, tensor in state.items()}
    if {"register_tokens", "pos_embed", "cls_token"} <= state.keys():
        # There the class token has a position and registers have none. timm gives both or neither.
        positions = state["pos_embed"]
        state["reg_token"] = state.pop("register_tokens")
        state["cls_token"] = state["cls_token"] + positions[:, :1]
        state["pos_embed"] = positions[:, 1:]
    return state


def layout_of(state: Mapping[str, Tensor]) -> dict[str, Any]:
    """Infers timm's arguments for a ViT's LayerScale, registers, MLP and input size.

    It returns none for another kind of network.
    """
    if any(name not in state for name in _SHAPING):
        return {}
    squares, positions, widening, narrowing = (state[name].shape for name in _SHAPING)
    registers = state["reg_token"].shape[1] if "reg_token" in state else 0
    side = math.isqrt(positions[1] - 1 - registers)
    only_squares = side**2 != positions[1] - 1 - registers
    return {
        "init_values": 1e-5 if "blocks.0.ls1.gamma" in state else None,
        "reg_tokens": registers,
        "no_embed_class": only_squares,
        "img_size": squares[-1] * (math.isqrt(positions[1]) if only_squares else side),
        "swiglu": widening[0] == 2 * narrowing[1],
        # timm rounds the width down.
        "mlp_ratio": (widening[0] + 0.5) / widening[1],
    }
