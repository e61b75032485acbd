"""The embedder, which turns pixels into features wherever a backbone is frozen."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Literal, Self

import torch
from torch import Tensor

from histodg.algorithms.distributed import CPU
from histodg.algorithms.precision import features_in
from histodg.algorithms.randomness import seeded
from histodg.errors import UserError
from histodg.models import BACKBONES, Backbone, BackboneSource

Precision = Literal["float32", "bfloat16", "float16"]

BATCH_SIZE = 64
"""A slide's tiles are embedded so many at a time, for training and for prediction alike."""


class Embedder:
    """Maps N × H × W × 3 grey levels to float32 features, on the backbone's device."""

    def __init__(
        self, backbone: Backbone, precision: torch.dtype = torch.float32, *, compile: bool = False
    ) -> None:
        self.backbone, self.precision, self._compiled = backbone, precision, compile
        if compile:
            backbone.compile()

    @classmethod
    def build(
        cls,
        source: BackboneSource,
        side: int,
        device: torch.device,
        precision: torch.dtype,
        *,
        compile: bool = False,
    ) -> Self:
        """Loads a backbone onto the device, and refuses one that cannot take `side` px."""
        backbone = frozen_backbone(source)
        backbone.to(device, memory_format=torch.channels_last)  # type: ignore[call-overload]
        backbone.check_size(side)
        return cls(backbone, precision, compile=compile)

    @property
    def device(self) -> torch.device:
        return self.backbone.mean.device

    @torch.no_grad()
    def __call__(self, pixels: Tensor) -> Tensor:
        """Embeds pixels from any device, without waiting for a GPU."""
        with explaining_compiler_failures() if self._compiled else nullcontext():
            return self.forward(pixels.to(self.device, non_blocking=True))

    def forward(self, pixels: Tensor) -> Tensor:
        """Embeds pixels that are on the device. An export traces this, so it names no device."""
        images = self.backbone.prepare(pixels)
        return features_in(self.precision, self.backbone, images).float()


def frozen_backbone(source: BackboneSource) -> Backbone:
    """Builds a backbone that is the same in every process, even if its weights are random."""
    with seeded(0, CPU):
        return source.build()


@torch.no_grad()
def has_random_weights(name: str, source: BackboneSource, built: Backbone, side: int) -> bool:
    """Tells whether the features depend on the seed, as only a registered backbone's can."""
    if name not in BACKBONES:
        return False
    with seeded(1, CPU):
        other = source.build().to(built.mean.device)
        pixels = torch.randint(256, (1, side, side, 3))
    ours, theirs = Embedder(built)(pixels), Embedder(other)(pixels)
    return bool((ours - theirs).norm() > 0.01 * ours.norm())


def choose_precision(name: Precision | Literal["auto"], device: torch.device) -> torch.dtype:
    """Returns what `train.precision` means on this device, and refuses what it cannot do."""
    best = "float32"
    if device.type == "cuda":
        generation = torch.cuda.get_device_capability(device)[0]
        # Tensor cores came with generation 7 (V100), and bfloat16 with 8 (A100).
        if generation >= 8:
            best = "bfloat16"
        elif name == "bfloat16":
            raise UserError(
                f"{torch.cuda.get_device_name(device)} has no bfloat16. Use train.precision auto."
            )
        elif generation == 7:
            best = "float16"
    precision: torch.dtype = getattr(torch, best if name == "auto" else name)
    return precision


def nearest_precision(name: Precision, device: torch.device) -> torch.dtype:
    """Returns this precision, or float32 on a device that could only emulate it, and slowly."""
    if name == "float32":
        return torch.float32
    if device.type == "cuda":
        generation = torch.cuda.get_device_capability(device)[0]
        supported = generation >= (8 if name == "bfloat16" else 7)
    elif not torch.backends.mkldnn.is_available():
        supported = False
    elif name == "bfloat16":
        supported = torch.ops.mkldnn._is_mkldnn_bf16_supported()
    else:
        supported = torch.ops.mkldnn._is_mkldnn_fp16_supported()
    return choose_precision(name if supported else "float32", device)


def precision_name(precision: torch.dtype) -> str:
    return str(precision).removeprefix("torch.")


@contextmanager
def explaining_compiler_failures() -> Iterator[None]:
    """Turns a failure of `torch.compile` into an error that says what to do."""
    # Imported here, since the compiler takes about as long to load as the rest of torch.
    from torch._dynamo import config
    from torch._dynamo.exc import BackendCompilerFailed

    try:
        with config.patch(suppress_errors=False):  # which importing TIAToolbox turns on
            yield
    except BackendCompilerFailed as error:
        raise UserError(
            f"torch.compile failed: {str(error).strip().splitlines()[0]} "
            "Install a C++ compiler, or set train.compile to false."
        ) from None
