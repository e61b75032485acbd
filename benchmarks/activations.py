"""The memory that a ViT-L's training step needs, with and without activation checkpointing.

python -m benchmarks.activations

Tensors are fake: they have shapes and no values. So this needs no GPU, weights or memory, and it
counts bytes without what an allocator or a kernel's workspace adds.
"""

import weakref
from itertools import product
from typing import Any

import timm
import torch
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from histodg.hyperparameters import draw_values
from histodg.models import LORA_SPACE, Backbone, BackboneSource, trainable_backbone

PATCHES, SIZE = 3 * 32, 224


class LiveBytes(TorchDispatchMode):
    """Of the tensors that were made under it and are still referred to."""

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.now = self.peak = 0
        self._counted: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        self._counted.update(_storages(args))  # a view of an older tensor takes no memory
        for storage in _storages(result):
            if storage not in self._counted:
                self._counted.add(storage)
                self._add(storage.nbytes())
                weakref.finalize(storage, self._add, -storage.nbytes())
        return result

    def _add(self, change: int) -> None:
        self.now += change
        self.peak = max(self.peak, self.now)


def _storages(values: Any) -> list[torch.UntypedStorage]:
    return [leaf.untyped_storage() for leaf in tree_leaves(values) if torch.is_tensor(leaf)]


def step_bytes(backbone: Backbone, images: torch.Tensor, precision: torch.dtype) -> tuple[int, int]:
    """What the forward pass keeps, and the step's peak with the weights and Adam's two moments."""
    with LiveBytes() as live:
        # Training on a CPU keeps each attention matrix. This takes the fused kernel, as a GPU does.
        with torch.autocast("cpu", precision, enabled=precision != torch.float32):
            loss = backbone(images).float().sum()
        kept = live.now
        loss.backward()
    lasting = sum(w.nbytes * (3 if w.requires_grad else 1) for w in backbone.parameters())
    return kept, lasting + images.nbytes + live.peak


def _vit_large() -> Backbone:
    network = timm.create_model("vit_large_patch16_224", num_classes=0, init_values=1e-5)
    return Backbone(network, input_size=SIZE)


def main() -> None:
    import peft  # noqa: F401  It makes real tensors as it loads.

    print("| Trained | Checkpointing | Kept for the backward pass | Peak of a step |")
    print("| --- | --- | --- | --- |")
    for lora, recomputed in product((False, True), repeat=2):
        with torch.device("meta"):  # timm and peft cannot build with fake tensors
            source = BackboneSource(_vit_large, "", lora=lora)
            backbone = trainable_backbone(source, draw_values(LORA_SPACE, 0, 0), recomputed)
        shapes = {name: weight.shape for name, weight in backbone.state_dict().items()}
        with FakeTensorMode():
            backbone.load_state_dict({n: torch.empty(s) for n, s in shapes.items()}, assign=True)
            kept, peak = step_bytes(backbone, torch.zeros(PATCHES, 3, SIZE, SIZE), torch.bfloat16)
        row = "LoRA" if lora else "All weights", "on" if recomputed else "off"
        print(f"| {' | '.join(row)} | {kept / 1e9:.1f} GB | {peak / 1e9:.1f} GB |", flush=True)


if __name__ == "__main__":
    main()
