"""Loads backbones with timm: by name, from the hub, from a folder, or with weights from a file."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import pairwise
from pathlib import Path
from typing import Any
from unittest.mock import patch

import timm
import torch
from timm.layers import SwiGLUPacked
from timm.models import VisionTransformer
from torch import Tensor, nn
from torch.nn import functional

from histodg.errors import UserError, unknown
from histodg.models.base import BACKBONES, IMAGENET_MEAN, IMAGENET_STD, Backbone
from histodg.models.encoders import ENCODERS, INPUT_SIZE, FoundationModel, Statistics
from histodg.models.hub import hub_errors, read_config, weights_file
from histodg.models.weights import (
    ANCHOR,
    NOT_WEIGHTS,
    as_timm_vit,
    layout_of,
    load_into,
    mismatches,
    network_within,
    read_weights,
    require_all_used,
)

RECOGNIZED = (
    *(f"resnet{depth}" for depth in (18, 34, 50, 101, 152)),
    *(f"vit_{size}_patch16_224" for size in ("tiny", "small", "base", "large")),
    *(f"vit_{size}_patch8_224" for size in ("small", "base")),
    *(f"vit_{size}_patch14_dinov2" for size in ("small", "base", "large", "giant")),
)
"""A bare weights file is tried against these architectures."""


def check_name(name: str, pretrained: bool = True) -> None:
    architecture, _, tag = name.partition(".")
    with_weights = timm.list_pretrained()
    if not timm.is_model(architecture) or (tag and name not in with_weights):
        raise unknown("backbone", name, [*BACKBONES, *ENCODERS, *with_weights, *timm.list_models()])
    if pretrained and not timm.is_model_pretrained(name):
        raise UserError(f"timm has no weights for {name}. Give a file, as in {name}:weights.pt.")


class _ClassAndMean(nn.Module):
    """Returns the class token beside the mean of the patch tokens, without the registers."""

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model: Any = model

    def forward(self, images: Tensor) -> Tensor:
        tokens = self.model(images)
        return torch.cat([tokens[:, 0], tokens[:, self.model.num_prefix_tokens :].mean(1)], 1)


def create(architecture: str, layout: Mapping[str, Any]) -> Any:
    """Builds a network without weights or a head. `layout` is timm's arguments in JSON's types."""
    arguments = {**layout, "num_classes": 0}
    if arguments.pop("swiglu", False):
        arguments |= {"mlp_layer": SwiGLUPacked, "act_layer": nn.SiLU}
    return timm.create_model(architecture, **arguments)


def wrap(
    network: Any,
    mean: Sequence[float] | None = None,
    std: Sequence[float] | None = None,
    arguments: dict[str, Any] | None = None,
    with_mean: bool = False,
) -> Backbone:
    """Wraps a timm network as a Backbone, with the blueprint that rebuilds it."""
    config = timm.data.resolve_model_data_config(network)
    fixed = network.pretrained_cfg.get("fixed_input_size")
    # Hub configurations often leave that flag out.
    fixed = fixed or getattr(network, "pos_embed", None) is not None
    speed_up_convolutions(network)
    size = config["input_size"][-1] if fixed else None
    pooled = _ClassAndMean(network) if with_mean else network
    backbone = Backbone(pooled, mean or config["mean"], std or config["std"], size)
    published = network.pretrained_cfg
    # Weights may be for another input size than their architecture's default.
    sizes = {key: published[key] for key in ("input_size", "fixed_input_size") if key in published}
    backbone.blueprint = {
        "timm": published["architecture"],
        "with": {**(arguments or {}), "pretrained_cfg_overlay": sizes},
    }
    if with_mean:
        backbone.blueprint["with_mean"] = True
    return backbone


def empty_network(blueprint: dict[str, Any]) -> nn.Module:
    network: nn.Module = create(blueprint["timm"], blueprint["with"])
    speed_up_convolutions(network)
    return _ClassAndMean(network) if blueprint.get("with_mean") else network


def pretrained(name: str, arguments: dict[str, Any] | None = None) -> Backbone:
    """Loads a timm model with its published weights.

    `name` may be `hf-hub:OWNER/MODEL` or `local-dir:PATH`, whose configuration gives `arguments`.
    """
    with hub_errors(name.removeprefix("hf-hub:")), _watch_loads() as loads:
        try:
            network = timm.create_model(name, pretrained=True, num_classes=0)
        except RuntimeError as error:
            raise UserError(
                f"timm cannot build {name}: {str(error)[:300]} If it is a known encoder, put its "
                "name first, as in virchow2:FOLDER. If the model's page gives extra arguments for "
                "timm.create_model, pass them in a backbone plug-in."
            ) from None
    for loaded, result in loads:
        if loaded is network:
            _require_fit(name.removeprefix("hf-hub:").removeprefix("local-dir:"), network, result)
    return wrap(network, arguments=arguments)


@contextmanager
def _watch_loads() -> Iterator[list[tuple[nn.Module, Any]]]:
    """Yields a list that collects each network that timm loads, with the keys that did not match.

    For a network without a head, timm loads loosely and tells nobody.
    """
    loads, load = [], nn.Module.load_state_dict

    def noting(network: nn.Module, state: Mapping[str, Any], *rest: Any, **named: Any) -> Any:
        result = load(network, state, *rest, **named)
        loads.append((network, result))
        return result

    with patch.object(nn.Module, "load_state_dict", noting):
        yield loads


def _require_fit(name: str, network: Any, result: Any) -> None:
    """Raises a UserError if loading left weights unused or missing, apart from the head's."""
    classifiers = network.pretrained_cfg.get("classifier") or ()
    heads = [classifiers] if isinstance(classifiers, str) else classifiers
    require_all_used(name, result.unexpected_keys, tuple(f"{head}." for head in heads))
    missing = [key for key in result.missing_keys if not key.endswith(NOT_WEIGHTS)]
    if missing:
        raise UserError(
            f"{name} has no weights for {len(missing)} tensors, such as {missing[0]}. Mend its "
            "configuration, or build it in a backbone plug-in."
        )


def encoder_from_timm(encoder: FoundationModel, architecture: str, place: str) -> Backbone:
    """Builds a named encoder with timm, from a name on the hub, a folder or a weights file."""
    bare = Path(place).is_file()
    config = {} if bare else read_config(place)
    state = read_weights(Path(place) if bare else weights_file(place))
    state = as_timm_vit(network_within(state, ANCHOR, place))
    layout = {**layout_of(state), **encoder.layout, **config.get("model_args", {})}
    layout["global_pool"] = "" if encoder.with_mean else "token"
    # Drawing a billion weights that are then replaced takes longer than reading them.
    with torch.device("meta"):
        network = create(config.get("architecture", architecture), layout)
    load_into(network.to_empty(device="cpu"), state, place)
    size = min(INPUT_SIZE, network.patch_embed.img_size[0])
    network.set_input_size(img_size=(size, size))
    network.pretrained_cfg["input_size"] = (3, size, size)
    published = config.get("pretrained_cfg", config)
    mean, std = encoder.input_statistics(published.get("mean"), published.get("std"))
    return wrap(network, mean, std, {**layout, "img_size": size}, with_mean=encoder.with_mean)


def from_file(path: Path, architecture: str | None, statistics: Statistics | None) -> Backbone:
    """Loads a backbone from a weights file, and recognizes the architecture if none is given.

    `statistics` default to those of the architecture's tag, or else to its usual ones.
    """
    checkpoint = read_weights(path)
    is_vit = any(name.endswith(ANCHOR) for name in checkpoint)
    of_its_kind = [name for name in RECOGNIZED if name.startswith("vit") == is_vit]
    for candidate in [architecture] if architecture else of_its_kind:
        state, layout = _fitted(candidate, checkpoint, str(path))
        if layout is not None or architecture:
            break
    else:
        raise UserError(
            f"Cannot tell which network {path} belongs to. Put timm's name for it first, or an "
            f"encoder's, as in convnext_tiny:{path.name} or virchow2:{path.name}."
        )
    network = create(candidate, layout or {})
    load_into(network, state, str(path))
    if layout:
        network.pretrained_cfg["input_size"] = (3, layout["img_size"], layout["img_size"])
        if layout["init_values"] and "." not in candidate:  # LayerScale marks DINOv2's recipe
            statistics = statistics or (IMAGENET_MEAN, IMAGENET_STD)
    mean, std = statistics or (None, None)
    return wrap(network, mean, std, layout)


def _fitted(
    architecture: str, checkpoint: Mapping[str, Tensor], origin: str
) -> tuple[dict[str, Tensor], dict[str, Any] | None]:
    """Returns the network's own tensors, and the arguments with which it takes them, or None."""
    with torch.device("meta"):
        empty = create(architecture, {})
    state = network_within(checkpoint, next(iter(empty.state_dict())), origin)
    layout: dict[str, Any] = {}
    wrong = mismatches(empty, state)
    # With another width, it is another architecture and not a variant of this one.
    if wrong and isinstance(empty, VisionTransformer) and ANCHOR not in wrong:
        state = as_timm_vit(state)
        layout = layout_of(state)
        with torch.device("meta"):
            empty = create(architecture, layout)
    return state, None if mismatches(empty, state) else layout


SMALL_SIDE = 4


class _Conv2d(nn.Conv2d):
    """Computes a convolution, and the frozen BatchNorm after it, in the cheapest way for a CPU."""

    norm: tuple[nn.BatchNorm2d, ...] = ()
    """This holds the BatchNorm that follows, in a tuple so that it is not registered twice."""

    def forward(self, input: Tensor) -> Tensor:
        if not self.norm:
            return self._convolve(input, self.weight, self.bias)
        (norm,) = self.norm
        positions = input.numel() // (self.in_channels * self.stride[0] * self.stride[1])
        # Folding takes many small operations, each of which a GPU must launch. A compiler fuses
        # BatchNorm by itself, and would compile again for a batch that is folded otherwise.
        if not input.is_cpu or torch.compiler.is_compiling() or positions < self.weight[0].numel():
            return nn.BatchNorm2d.forward(norm, self._convolve(input, self.weight, self.bias))
        # Here the weights are fewer than the outputs.
        return self._convolve(input, *self._folded())

    def fold_norm(self) -> None:
        """Moves the BatchNorm into the weights for good, in a copy that is only used to predict."""
        if self.norm:
            self.weight, self.bias = (nn.Parameter(t.detach(), False) for t in self._folded())
            self.norm = ()

    def _folded(self) -> tuple[Tensor, Tensor]:
        """Returns the weight and bias that include the BatchNorm, which is affine when frozen."""
        (norm,) = self.norm
        assert norm.running_mean is not None and norm.running_var is not None
        scale = norm.weight * (norm.running_var + norm.eps).rsqrt()
        return self.weight * scale[:, None, None, None], norm.bias - norm.running_mean * scale

    def _convolve(self, input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        """Convolves, by one matrix product where the input is small and has many channels.

        Patches of 96 px leave a ResNet's last stage 3 × 3 pixels. There the CPU's kernels spend
        more time rearranging weights than multiplying.
        """
        height, width = input.shape[2:]
        down, across = self.stride
        if not (
            input.is_cpu and _is_wide(self) and max(height / down, width / across) <= SMALL_SIDE
        ):
            output: Tensor = super()._conv_forward(input, weight, bias)
            return output
        padded = functional.pad(input.permute(0, 2, 3, 1), (0, 0, 1, 1, 1, 1))
        taps = [
            padded[:, row : row + height : down, column : column + width : across]
            for row in range(3)
            for column in range(3)
        ]
        matrix = weight.permute(0, 2, 3, 1).flatten(1)
        return functional.linear(torch.cat(taps, -1), matrix, bias).permute(0, 3, 1, 2)


class _AppliedBatchNorm(nn.BatchNorm2d):
    """Holds the weights of a BatchNorm that the convolution before it applies."""

    def forward(self, input: Tensor) -> Tensor:
        return input


def _is_wide(layer: nn.Conv2d) -> bool:
    return (
        (layer.kernel_size, layer.padding, layer.dilation) == ((3, 3), (1, 1), (1, 1))
        and (layer.groups, layer.padding_mode) == (1, "zeros")
        and layer.in_channels >= 256
    )


def speed_up_convolutions(network: nn.Module) -> None:
    """Swaps in cheaper ways to compute convolutions. The weights and their names stay the same."""
    from timm.models.resnet import ResNet

    for layer in network.modules():
        if type(layer) is nn.Conv2d and _is_wide(layer):
            layer.__class__ = _Conv2d
    if type(network) is not ResNet:
        return
    # In timm's ResNets, a BatchNorm alone reads the convolution that is declared before it.
    for parent in network.modules():
        layers = list(parent.children())
        for layer, norm in pairwise(layers):
            if (
                type(layer) in (nn.Conv2d, _Conv2d)
                and type(norm) is nn.BatchNorm2d
                and layer.bias is None
            ):
                layer.__class__, norm.__class__ = _Conv2d, _AppliedBatchNorm
                vars(layer)["norm"] = (norm,)
