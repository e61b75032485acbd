"""Mends the tensors of a model that an earlier release saved, as it is loaded."""

import re

from torch import Tensor

HASHES_PREFIX = "training-data.hashes."


def upgrade_tensors(tensors: dict[str, Tensor], rule: str) -> dict[str, Tensor]:
    """Drops the hashes of patients and samples, and gives an MTL model a fixed context."""
    kept = {name: tensor for name, tensor in tensors.items() if not name.startswith(HASHES_PREFIX)}
    if rule == "MTL":
        for name in list(kept):
            if match := re.fullmatch(r"(member-\d+\.|)embeddings", name):
                _fix_context(kept, match[1])
    return kept


def _fix_context(tensors: dict[str, Tensor], member: str) -> None:
    """Puts the mean of the training domains' contexts in the place of the batch's.

    The head is linear, so that context moves into its bias, and its weights become zero.
    """
    context = tensors[f"{member}embeddings"].mean((0, 1))
    weight = tensors[f"{member}head.weight"].clone()
    of_context = weight[:, len(context) :]
    tensors[f"{member}head.bias"] = tensors[f"{member}head.bias"] + of_context @ context
    of_context.zero_()
    tensors[f"{member}head.weight"] = weight
