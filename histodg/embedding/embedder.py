"""The embedder, which turns pixels into features wherever a backbone is frozen."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from typing import Literal, Self

import torch
from torch import Tensor, nn
from torch.nn import functional

from histodg._util.progress import say
from histodg.algorithms.distributed import CPU
from histodg.algorithms.precision import features_in
from histodg.algorithms.randomness import seeded
from histodg.errors import UserError
from histodg.models import BACKBONES, Backbone, BackboneSource
from histodg.models.inference import CHECKED_IMAGES, agree, cpu_has_bfloat16, fast_copy, is_large

Precision = Literal["float32", "bfloat16", "float16"]

BATCH_SIZE = 64
"""A CPU embeds so many images at a time, for training and for prediction alike."""
PIXELS_AT_ONCE, MOST_IMAGES_AT_ONCE = 256 * 224**2, 1024
"""These bound a GPU's batches."""


def batch_size_on(device: torch.device, side: int) -> int:
    """Returns how many images of this side are best embedded at once, in multiples of a CPU's."""
    if device.type != "cuda":
        return BATCH_SIZE
    return BATCH_SIZE * max(1, min(MOST_IMAGES_AT_ONCE, PIXELS_AT_ONCE // side**2) // BATCH_SIZE)


class Embedder:
    """Maps N × H × W × 3 grey levels to float32 features, on the backbone's device.

    It takes the fastest path that the device has for its precision. The first batch checks that
    path against plain float32, which takes over if they disagree.
    """

    def __init__(
        self, backbone: Backbone, precision: torch.dtype = torch.float32, *, compile: bool = False
    ) -> None:
        self.backbone, self.precision, self._compiled = backbone, precision, compile
        self._checked, self._batch_size = False, 0
        if compile:
            backbone.compile()

    @classmethod
    def build(
        cls,
        source: BackboneSource,
        side: int,
        device: torch.device,
        precision: Precision | Literal["auto"],
        *,
        compile: bool = False,
    ) -> Self:
        """Loads a backbone onto the device, and refuses one that cannot take `side` px."""
        backbone = frozen_backbone(source)
        backbone.to(device, memory_format=torch.channels_last)  # type: ignore[call-overload]
        backbone.check_size(side)
        return cls(backbone, choose_precision(precision, device, backbone), compile=compile)

    @property
    def device(self) -> torch.device:
        return self.backbone.mean.device

    def batch_size(self, side: int) -> int:
        """Returns how many patches of this side are best embedded in one call."""
        return batch_size_on(self.device, max(side, self.backbone.input_size or 0))

    @torch.no_grad()
    def __call__(self, pixels: Tensor) -> Tensor:
        """Embeds pixels from any device, without waiting for a GPU."""
        pixels, count = pixels.to(self.device, non_blocking=True), len(pixels)
        with explaining_compiler_failures() if self._compiled else nullcontext():
            self.settle(pixels)
            if pixels.is_cuda:
                # cuDNN times its kernels anew for each shape, so a short batch is filled up.
                self._batch_size = max(self._batch_size, count)
                pixels = functional.pad(pixels, (0, 0) * 3 + (0, self._batch_size - count))
            return self.forward(pixels)[:count]

    def forward(self, pixels: Tensor) -> Tensor:
        """Embeds pixels that are on the device. An export traces this, so it names no device."""
        images = self.backbone.prepare(pixels)
        return features_in(self.autocast, self.backbone, images).float()

    @property
    def autocast(self) -> torch.dtype:
        """The precision to call the backbone in. A copy that takes its place has its own."""
        return torch.float32 if self.backbone.shortcut else self.precision

    @torch.no_grad()
    def settle(self, pixels: Tensor) -> None:
        """Chooses the path on the first call, and checks it on some of these pixels."""
        if self._checked or not len(pixels):
            return
        self._checked, backbone = True, self.backbone
        can_copy = pixels.is_cpu and not self._compiled and self.precision != torch.float16
        if not (copies := can_copy and is_large(backbone)) and self.precision == torch.float32:
            return
        pixels = pixels[:CHECKED_IMAGES]
        exact = backbone.forward(backbone.prepare(pixels))
        # A plug-in's network may refuse to be copied or cast, in any way.
        with suppress(Exception) if copies else nullcontext():
            backbone.shortcut = fast_copy(backbone.network, self.precision) if copies else None
            if agree(self.forward(pixels), exact):
                return
        if self.precision != torch.float32:
            say(disagreement(self.precision))
        backbone.shortcut, self.precision = None, torch.float32


def disagreement(precision: torch.dtype) -> str:
    return (
        f"note: In {precision_name(precision)} the backbone does not give the features that it "
        "gives in float32, so it runs in float32."
    )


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
    ours, theirs = (Embedder(own).forward(pixels.to(built.mean.device)) for own in (built, other))
    return bool((ours - theirs).norm() > 0.01 * ours.norm())


def choose_precision(
    name: Precision | Literal["auto"], device: torch.device, network: nn.Module | None = None
) -> torch.dtype:
    """Returns what `train.precision` means on this device, and refuses what it cannot do.

    On a CPU, `auto` is 16 bits only for a `network` that is large enough to gain from them.
    """
    best = "float32"
    if device.type == "cpu" and network is not None and is_large(network) and cpu_has_bfloat16():
        best = "bfloat16"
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
        supported = cpu_has_bfloat16()
    else:
        supported = torch.ops.mkldnn._is_mkldnn_fp16_supported()
    return choose_precision(name if supported else "float32", device)


def precision_name(precision: torch.dtype) -> str:
    return str(precision).removeprefix("torch.")


class CompilerFailed(UserError):
    """`torch.compile` could not compile a network."""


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
        raise CompilerFailed(
            f"torch.compile failed: {str(error).strip().splitlines()[0]} "
            "Install a C++ compiler, or set train.compile to false."
        ) from None
