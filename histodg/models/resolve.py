"""Turns what the user wrote in `train.backbone` into a source of that backbone.

timm and transformers take seconds to import, so they load only when a backbone is built or checked.
"""

from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from torch import nn

from histodg._util.files import digest, file_digest
from histodg._util.progress import say
from histodg.config import Standardize
from histodg.errors import UserError
from histodg.hyperparameters import Hyperparameter, pow2, pow10
from histodg.models.base import BACKBONES, Backbone, BackboneSource
from histodg.models.encoders import LUNIT, FoundationModel, find_encoder, refuse_own_package
from histodg.models.options import with_options
from histodg.models.weights import download

SSL = "SSL"
SSL_URL = (
    "https://github.com/lunit-io/benchmark-ssl-pathology/releases/download/"
    "pretrained-weights/bt_rn50_ep200.torch"
)
SSL_MEAN, SSL_STD = LUNIT
SAW_TCGA = ("phikon", "midnight", "kaiko", "lunit")
"""These words mark the names of models trained on TCGA, and of their mirrors and copies."""
WEIGHTS_SUFFIXES = (".safetensors", ".pt", ".pth", ".bin", ".ckpt", ".torch")


def resolve_backbone(
    name: str,
    root: Path,
    ssl_weights: str | None = None,
    *,
    input_size: int | None = None,
    standardize: Standardize = "backbone",
    lora: bool = False,
) -> BackboneSource:
    """Returns the source of the named backbone with its options. Relative paths start at `root`."""
    source = with_options(_source(name, root, ssl_weights), input_size, standardize, lora)
    last = name.rstrip("/").rpartition("/")[2].lower()
    # A copy in the hub's cache is named by its commit, below models--OWNER--MODEL.
    cached = [part.lower() for part in Path(name).parts if part.startswith("models--")]
    known = any(word in part for word in SAW_TCGA for part in (last, *cached))
    return replace(source, pretrained_on_tcga=True) if known else source


def _source(name: str, root: Path, ssl_weights: str | None) -> BackboneSource:
    """Tells what `name` is: a registered name, a file, a folder, or a model of the hub or timm."""
    if name.lower() == SSL.lower():
        return _ssl(ssl_weights or SSL_URL, root)
    if name in BACKBONES:
        return BACKBONES[name]
    first, _, place = name.rpartition(":")
    if encoder := find_encoder(first):
        return _copy_of(encoder, root / Path(place).expanduser())
    refuse_own_package(first)
    if name.endswith(WEIGHTS_SUFFIXES):
        path = _existing(root, place, "train.backbone")
        check = partial(_check_timm_name, first, False) if first else lambda: None
        build = partial(_from_file, path, first or None)
        return BackboneSource(build, digest([first, file_digest(path)]), check=check)
    folder = root / Path(name).expanduser()
    if (folder / "config.json").is_file():
        if encoder := _encoder_in(folder):
            return _encoder(encoder, str(folder), _folder_digest(folder))
        return BackboneSource(partial(_from_hub, str(folder)), _folder_digest(folder))
    model = name.removeprefix("hf-hub:").removeprefix("hf_hub:")
    refuse_own_package(model)
    if encoder := find_encoder(model):
        source = _encoder(encoder, encoder.hub, model if "/" in model else encoder.hub)
        return replace(source, check=partial(_hub_config, encoder.hub))
    if "/" in name:
        return BackboneSource(partial(_from_hub, model), model, check=partial(_hub_config, model))
    return BackboneSource(partial(_from_timm, name), name, check=partial(_check_timm_name, name))


def _folder_digest(folder: Path) -> str:
    files = sorted(p for p in folder.iterdir() if p.suffix in (*WEIGHTS_SUFFIXES, ".json"))
    return digest([*map(file_digest, files)])


def _encoder(encoder: FoundationModel, place: str, version: str) -> BackboneSource:
    def build() -> Backbone:
        if encoder.architecture is None:
            from histodg.models.hub import encoder_from_transformers

            return encoder_from_transformers(encoder, place)
        from histodg.models.timm_models import encoder_from_timm

        backbone = encoder_from_timm(encoder, encoder.architecture, place)
        if encoder.crop < 1 and backbone.blueprint:
            backbone.crop = backbone.blueprint["crop"] = encoder.crop
        return backbone

    if encoder.revision > 1:
        version = digest([version, encoder.revision])
    if not encoder.trusts_config:  # runs that followed its files are not these runs
        version = digest([version, encoder.statistics])
    return BackboneSource(build, version, pretrained_on_tcga=encoder.saw_tcga)


def _copy_of(encoder: FoundationModel, path: Path) -> BackboneSource:
    """Returns the source for a file or a folder that the user says holds this encoder's weights."""
    if path.is_file() and encoder.architecture:
        return _encoder(encoder, str(path), digest([encoder.hub, file_digest(path)]))
    if not (path / "config.json").is_file():
        wanted = "a folder with its weights and its config.json"
        if encoder.architecture:
            wanted = f"its weights file, or {wanted}"
        raise UserError(
            f"train.backbone names {path} as a copy of {encoder.hub}, but it must be {wanted}."
        )
    return _encoder(encoder, str(path), digest([encoder.hub, _folder_digest(path)]))


def _encoder_in(folder: Path) -> FoundationModel | None:
    """Returns the encoder that a folder is named for, by the user or by the hub's cache."""
    cached = [part for part in folder.parts if part.startswith("models--")]
    encoder = find_encoder(cached[-1].rpartition("--")[2] if cached else folder.name)
    if encoder is None:
        return None
    config = _hub_config(str(folder))
    kind = config.get("architecture" if encoder.architecture else "model_type", "")
    return encoder if kind.startswith(("vit", "dinov2")) else None


def _existing(root: Path, file: str, setting: str) -> Path:
    path = root / Path(file).expanduser()
    if not path.is_file():
        raise UserError(f"{setting} names {path}, which is not a file.")
    return path


def _ssl(weights: str, root: Path) -> BackboneSource:
    """Returns Lunit's Barlow Twins ResNet-50 (Kang 2023). It never falls back to other weights."""
    remote = weights.startswith(("http://", "https://"))

    def file() -> Path:
        if remote:
            return download(weights, "Download it elsewhere and set train.ssl_weights to the file.")
        return _existing(root, weights, "train.ssl_weights")

    def build() -> Backbone:
        from histodg.models.timm_models import from_file

        return from_file(file(), "resnet50", (SSL_MEAN, SSL_STD))

    return BackboneSource(
        build,
        weights if remote else file_digest(file()),
        {"lr": Hyperparameter(5e-5, pow10(-5, -4))},
        check=file,
        pretrained_on_tcga=True,
    )


def _check_timm_name(name: str, pretrained: bool = True) -> None:
    from histodg.models.timm_models import check_name

    check_name(name, pretrained)


def _from_timm(name: str, arguments: dict[str, Any] | None = None) -> Backbone:
    from histodg.models.timm_models import pretrained

    return pretrained(name, arguments)


def _from_file(path: Path, architecture: str | None) -> Backbone:
    from histodg.models.timm_models import from_file

    backbone = from_file(path, architecture, None)
    if "." not in (architecture or ""):
        mean, std = (t.flatten().numpy().round(3) for t in (backbone.mean, backbone.std))
        say(
            f"note: {path.name} does not tell its input statistics, so mean {mean} and std {std} "
            f"are assumed. To choose, name an encoder or a timm tag: uni:{path.name}, "
            f"vit_small_patch16_224.dino:{path.name}."
        )
    return backbone


def _hub_config(name: str) -> dict[str, Any]:
    from histodg.models.hub import read_config

    return read_config(name)


def _from_hub(name: str) -> Backbone:
    from histodg.models.hub import from_transformers

    config = _hub_config(name)
    if "architecture" in config:
        place = "local-dir" if Path(name).is_dir() else "hf-hub"
        return _from_timm(f"{place}:{name}", config.get("model_args"))
    return from_transformers(name)


def _build_tiny() -> Backbone:
    """Builds the demo's network, which is small enough for a CPU and needs no download."""
    layers: list[nn.Module] = []
    for inputs, outputs in [(3, 16), (16, 32), (32, 32)]:
        convolution = nn.Conv2d(inputs, outputs, 3, stride=2, padding=1)
        # Not BatchNorm, whose statistics the protocol freezes.
        layers += [convolution, nn.GroupNorm(4, outputs), nn.ReLU()]
    return Backbone(nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten()))


# It starts from random weights, so it needs a higher rate than fine-tuning does.
_TINY_HYPERPARAMETERS = {
    "lr": Hyperparameter(2e-3, pow10(-3.2, -2.2)),
    "batch_size": Hyperparameter(16, pow2(4, 5), least=2),
}
BACKBONES.add("tiny", BackboneSource(_build_tiny, "1", _TINY_HYPERPARAMETERS))
