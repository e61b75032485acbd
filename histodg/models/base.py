"""Defines a backbone, which is a feature extractor together with the input that it expects."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, Self, TypeVar

import torch
from torch import Tensor, nn
from torch.nn import functional

from histodg._util.registry import Registry, importing_module
from histodg.errors import UserError
from histodg.hyperparameters import Space
from histodg.plugins import version_of

IMAGENET_MEAN = (0.485, 0.456, 0.406)
IMAGENET_STD = (0.229, 0.224, 0.225)
LEAST_DEVIATION = 1.0
"""A patch is divided by at least this many grey levels, since a flat one has only noise."""


class Backbone(nn.Module):
    """Wraps a network that maps images to one vector each, or to tokens with the class token first.

    With `input_size` None the network gets patches at the size that they are stored in.
    """

    mean: Tensor
    std: Tensor
    resizing: Tensor | None
    """An export sets this matrix, which resizes one axis alike in every runtime."""
    blueprint: dict[str, Any] | None = None
    """This tells timm or transformers how to build the network without weights, for a saved model.
    """
    crop = 1.0
    """Its makers show the network this share of a patch's side, about the centre."""
    shortcut: Callable[[Tensor], Tensor] | None = None
    """An embedder may set this, which then takes the place of the network."""
    per_patch = False
    """If this is set, each patch is standardized by its own statistics, not by `mean` and `std`."""

    def __init__(
        self,
        network: nn.Module,
        mean: Sequence[float] = IMAGENET_MEAN,
        std: Sequence[float] = IMAGENET_STD,
        input_size: int | None = None,
    ) -> None:
        """Takes the network, and the channel statistics and input size that it was trained with."""
        super().__init__()
        self.network, self.input_size = network, input_size
        self.random_layers: list[nn.Module] = []
        self.register_buffer("mean", torch.tensor(mean).view(3, 1, 1), persistent=False)
        self.register_buffer("std", torch.tensor(std).view(3, 1, 1), persistent=False)
        self.register_buffer("resizing", None, persistent=False)
        self.eval()
        self.features = self._probe()

    def _probe(self) -> int:
        """Counts the features, and freezes what they do not depend on, such as a mask token."""
        trainable = [parameter for parameter in self.parameters() if parameter.requires_grad]
        side = self.input_size or 128
        with torch.enable_grad():
            features = self(torch.zeros(1, 3, side, side))
            if trainable:
                gradients = torch.autograd.grad(features.sum(), trainable, allow_unused=True)
                for parameter, gradient in zip(trainable, gradients, strict=True):
                    parameter.requires_grad_(gradient is not None)
        return int(features.shape[1])

    @torch.no_grad()
    def check_size(self, size: int) -> None:
        """Raises a UserError if the network cannot take patches of this size."""
        try:
            self(self.prepare(self.mean.new_zeros(1, size, size, 3)))
        except torch.OutOfMemoryError:
            raise
        except (RuntimeError, AssertionError) as error:
            raise UserError(
                f"The backbone cannot take {size} px patches ({error}). Choose another, or add "
                "the dataset again with a larger --size."
            ) from None

    def train(self, mode: bool = True) -> Self:
        """Keeps the network in evaluation mode, so that BatchNorm is frozen and nothing is random.

        Only `random_layers`, which are LoRA's dropout, follow `mode`.
        """
        super().train(False)
        for layer in self.random_layers:
            layer.train(mode)
        return self

    def prepare(self, pixels: Tensor) -> Tensor:
        """Turns 8-bit pixels, N × H × W × 3, into the network's input."""
        images = pixels.permute(0, 3, 1, 2).to(self.mean.dtype)
        if self.resizing is not None:
            images = self.resizing.t() @ images @ self.resizing
        elif self.input_size and (self.input_size != images.shape[-1] or self.crop < 1):
            whole, kept = self.whole_and_kept()
            images = functional.interpolate(images, (whole, whole), mode="bilinear", antialias=True)
            images = images[..., kept, kept] if self.crop < 1 else images
        if self.per_patch:
            centred = images - images.mean((2, 3), keepdim=True)
            deviation = centred.square().mean((2, 3), keepdim=True).sqrt()
            return centred / deviation.clamp_min(LEAST_DEVIATION)
        return (images / 255 - self.mean) / self.std

    def whole_and_kept(self) -> tuple[int, slice]:
        """Returns the side that a patch is resized to, and the part of it that the network sees."""
        assert self.input_size
        whole = round(self.input_size / self.crop)
        margin = (whole - self.input_size) // 2
        return whole, slice(margin, margin + self.input_size)

    def forward(self, images: Tensor) -> Tensor:
        output: Tensor = (self.shortcut or self.network)(images)
        return output[:, 0] if output.ndim == 3 else output


@dataclass(frozen=True)
class BackboneSource:
    """Describes a backbone, and builds it on demand, so that planning downloads nothing."""

    build: Callable[[], Backbone]
    version: str
    """This changes whenever the network or its weights do."""
    hyperparameters: Space = field(default_factory=dict)
    """These defaults and ranges suit the backbone better than the shared ones."""
    check: Callable[[], object] = lambda: None
    """This cheaply raises the error that `build` would for a wrong name or unreachable weights."""
    pretrained_on_tcga: bool = False
    lora: bool = False
    """If this is set, a run trains adapters in place of the weights that `build` gives."""
    version_without_options: str | None = None
    """This is the version of the network and its weights alone, if options entered `version`."""


BACKBONES: Registry[BackboneSource] = Registry("backbone")

Builder = TypeVar("Builder", bound=Callable[[], Backbone])


def backbone(name: str, hyperparameters: Space | None = None) -> Callable[[Builder], Builder]:
    """Registers a function that builds a Backbone, for `train.backbone` and for method names."""

    def register(build: Builder) -> Builder:
        version = version_of(build, importing_module())
        BACKBONES.add(name, BackboneSource(build, version, hyperparameters or {}))
        return build

    return register
