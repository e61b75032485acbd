"""Loads backbones from the Hugging Face hub, or from a folder in its layout."""

import json
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import httpx
import torch
from huggingface_hub import errors, hf_hub_download
from torch import Tensor, nn

from histodg.errors import UserError
from histodg.models.base import IMAGENET_MEAN, IMAGENET_STD, Backbone
from histodg.models.encoders import INPUT_SIZE, FoundationModel
from histodg.models.weights import require_all_used

WEIGHTS_FILES = ("model.safetensors", "pytorch_model.bin")
_HEADS = ("head", "classifier", "decoder", "projection", "fc", "logit_")
_COMPUTED = ("position_ids", "relative_position_index", "attn_mask")
"""Older versions of transformers saved these buffers, which are no weights."""
_BUILD_OPTIONS: dict[str, Any] = {"dtype": torch.float32, "trust_remote_code": False}


@contextmanager
def hub_errors(name: str) -> Iterator[None]:
    """Turns the hub's errors into a UserError that says how to get the weights."""
    try:
        yield
    except (OSError, httpx.HTTPError, errors.HFValidationError, errors.EntryNotFoundError) as error:
        # transformers wraps the hub's errors in its own.
        if any(isinstance(e, errors.GatedRepoError) for e in (error, error.__cause__)):
            raise UserError(
                f"{name} is gated. Ask for access on its page at huggingface.co, then run "
                "`hf auth login` or set HF_TOKEN."
            ) from None
        reason = str(error).strip().splitlines()[0] if str(error).strip() else "no answer"
        raise UserError(
            f"Cannot get the weights of {name} ({reason}). Check the name and the connection; for "
            "a private model run `hf auth login`. Offline, download the model elsewhere and set "
            "train.backbone to its folder or weights file."
        ) from None


def read_config(name: str, file: str = "config.json") -> dict[str, Any]:
    with hub_errors(name):
        path = Path(name, file) if Path(name).is_dir() else Path(hf_hub_download(name, file))
        content = path.read_bytes()
    try:
        config: dict[str, Any] = json.loads(content)
    except ValueError as error:
        raise UserError(f"{path} is not valid JSON ({error}). Download it again.") from None
    return config


def optional_file(name: str, file: str) -> Path | None:
    """Returns a file of a model's folder or repository, or None if it has no such file."""
    if Path(name).is_dir():
        path = Path(name, file)
        return path if path.is_file() else None
    with hub_errors(name), suppress(errors.EntryNotFoundError):
        return Path(hf_hub_download(name, file))
    return None


def weights_file(name: str) -> Path:
    for file in WEIGHTS_FILES:
        if path := optional_file(name, file):
            return path
    raise UserError(
        f"Cannot get {' or '.join(WEIGHTS_FILES)} from {name}. Check the download or the "
        "connection, or name the weights file after the encoder, as in uni:weights/uni.pt."
    )


class _Pooled(nn.Module):
    """Makes a transformers vision model return one vector for each image."""

    def __init__(self, model: Any, with_mean: bool = False) -> None:
        """`with_mean` joins the mean of the patch tokens to the class token."""
        super().__init__()
        self.with_mean = with_mean
        self.model: Any = getattr(model, "vision_model", model)  # of CLIP's two towers
        self.has_class_token = any(
            name.endswith(("cls_token", "class_embedding")) for name in self.model.state_dict()
        )

    def forward(self, images: Tensor) -> Tensor:
        # Not `pooler_output`: many checkpoints hold no weights for that layer.
        hidden: Tensor = self.model(pixel_values=images).last_hidden_state
        if hidden.ndim == 4:
            return hidden.mean((2, 3))
        if self.with_mean:
            first = 1 + getattr(self.model.config, "num_register_tokens", 0)
            return torch.cat([hidden[:, 0], hidden[:, first:].mean(1)], 1)
        return hidden[:, 0] if self.has_class_token else hidden.mean(1)


def _is_head(key: str, own: tuple[str, ...]) -> bool:
    first = key.partition(".")[0]
    return "pooler" in key or (not key.startswith(own) and any(word in first for word in _HEADS))


def from_transformers(name: str) -> Backbone:
    model = load_transformers(name, {})
    preprocessing = read_config(name, "preprocessor_config.json")
    size = preprocessing.get("crop_size") or preprocessing.get("size", 224)
    if isinstance(size, dict):
        size = size.get("height") or size["shortest_edge"]
    mean = preprocessing.get("image_mean", IMAGENET_MEAN)
    return wrap(model, mean, preprocessing.get("image_std", IMAGENET_STD), size)


def encoder_from_transformers(encoder: FoundationModel, place: str) -> Backbone:
    """Builds a named encoder with transformers, from a name on the hub or from a folder."""
    model = load_transformers(place, encoder.layout)
    own: dict[str, Any] = {}
    if encoder.trusts_config and optional_file(place, "preprocessor_config.json"):
        own = read_config(place, "preprocessor_config.json")
    mean, std = encoder.input_statistics(own.get("image_mean"), own.get("image_std"))
    return wrap(model, mean, std, min(INPUT_SIZE, model.config.image_size), encoder.with_mean)


def load_transformers(name: str, replaced: dict[str, Any]) -> Any:
    """Loads a model with `replaced` in its configuration, and never runs the model's own code."""
    import transformers

    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    options = dict(_BUILD_OPTIONS)
    if replaced:
        config = read_config(name) | replaced
        config.pop("auto_map", None)
        options["config"] = transformers.AutoConfig.for_model(**config)
    with hub_errors(name):
        try:
            model, loading = transformers.AutoModel.from_pretrained(
                name, output_loading_info=True, **options
            )
        except ValueError as error:
            raise UserError(
                f"transformers cannot build {name}: {str(error).splitlines()[0]} A model that "
                "brings its own code can be loaded in a backbone plug-in."
            ) from None
    missing = [key for key in loading["missing_keys"] if "pooler" not in key]
    if missing:
        raise UserError(f"{name} has no weights for {len(missing)} tensors, such as {missing[0]}.")
    # A task's model keeps the network under a prefix, and its heads beside it.
    own = (f"{model.base_model_prefix}.", *(f"{part}." for part, _ in model.named_children()))
    unused = [k for k in loading["unexpected_keys"] if not k.endswith(_COMPUTED)]
    require_all_used(name, [k for k in unused if not _is_head(k, own)])
    if getattr(model, "vision_model", model).main_input_name != "pixel_values":
        raise UserError(f"{name} is not an image model.")
    return model


def wrap(
    model: Any, mean: Sequence[float], std: Sequence[float], size: int, with_mean: bool = False
) -> Backbone:
    """Wraps a transformers model as a Backbone, with the blueprint that rebuilds it."""
    network = _Pooled(model, with_mean)
    attends = any("attention" in part or "attn" in part for part in network.state_dict())
    backbone = Backbone(network, mean, std, size if attends else None)
    config = json.loads(model.config.to_json_string())
    config.pop("_name_or_path", None)
    backbone.blueprint = {"transformers": config} | ({"with_mean": True} if with_mean else {})
    return backbone


def empty_network(blueprint: dict[str, Any]) -> nn.Module:
    import transformers

    config = transformers.AutoConfig.for_model(**blueprint["transformers"])
    return _Pooled(
        transformers.AutoModel.from_config(config, **_BUILD_OPTIONS),
        blueprint.get("with_mean", False),
    )
