"""Lists the pathology foundation models that load by name, with what their own files leave out."""

from dataclasses import dataclass, field, replace
from typing import Any

from histodg.errors import UserError
from histodg.models.base import IMAGENET_MEAN, IMAGENET_STD

Statistics = tuple[tuple[float, ...], tuple[float, ...]]
"""These are the channels' means and standard deviations."""

INPUT_SIZE = 224
HALVES: Statistics = (0.5, 0.5, 0.5), (0.5, 0.5, 0.5)
LUNIT: Statistics = (0.70322989, 0.53606487, 0.66096631), (0.21716536, 0.26081574, 0.20723464)
OPTIMUS: Statistics = (0.707223, 0.578729, 0.703617), (0.211883, 0.230117, 0.177517)
HIBOU: Statistics = (0.7068, 0.5755, 0.722), (0.195, 0.2316, 0.1816)


@dataclass(frozen=True)
class FoundationModel:
    """Says where a foundation model is published, and how to build it."""

    hub: str
    architecture: str | None = None
    """This is timm's name for the network, or None where transformers builds it."""
    layout: dict[str, Any] = field(default_factory=dict)
    """These are timm's arguments, or the values to replace in transformers' configuration."""
    statistics: Statistics | None = None
    """These standardize its input. None stands for ImageNet's."""
    trusts_config: bool = True
    """If this is set, the statistics in the model's own files come before `statistics`."""
    with_mean: bool = False
    """If this is set, the mean of the patch tokens joins the class token."""
    crop: float = 1
    """Its makers resize a patch so that this share of its side is the input, about the centre."""
    saw_tcga: bool = False
    revision: int = 1
    """This is raised when the features change, so that stored ones are not taken for them."""

    def input_statistics(self, mean: list[float] | None, std: list[float] | None) -> Statistics:
        """Returns the statistics to standardize by, given those in the model's own files."""
        if self.trusts_config and mean and std:
            return tuple(mean), tuple(std)
        return self.statistics or (IMAGENET_MEAN, IMAGENET_STD)


_SWIGLU = {"init_values": 1e-5, "swiglu": True}
_VIRCHOW = {**_SWIGLU, "mlp_ratio": 5.3375}
_GIANT = {**_SWIGLU, "embed_dim": 1536, "num_heads": 24, "mlp_ratio": 5.33334}
_KAIKO = "kaiko_ai_towards_large_pathology_fms"


def _optimus(number: int) -> FoundationModel:
    hub, architecture = f"bioptimus/H-optimus-{number}", "vit_giant_patch14_reg4_dinov2"
    return FoundationModel(hub, architecture, {"init_values": 1e-5}, OPTIMUS)


def _kaiko(architecture: str) -> FoundationModel:
    hub = f"1aurent/{architecture}.{_KAIKO}"
    return FoundationModel(hub, architecture, {}, HALVES, trusts_config=False, saw_tcga=True)


def _lunit(architecture: str) -> FoundationModel:
    return FoundationModel(
        f"1aurent/{architecture}.lunit_dino", architecture, {}, LUNIT, saw_tcga=True
    )


def _hibou(size: str) -> FoundationModel:
    # Its own code is DINOv2 with registers, which transformers has.
    layout = {"model_type": "dinov2_with_registers", "num_register_tokens": 4}
    return FoundationModel(f"histai/hibou-{size}", None, layout, HIBOU, trusts_config=False)


ENCODERS = {
    "uni": FoundationModel("MahmoodLab/uni", "vit_large_patch16_224", {"init_values": 1e-5}),
    "uni2-h": FoundationModel(
        "MahmoodLab/UNI2-h",
        "vit_giant_patch14_224",
        {**_GIANT, "depth": 24, "no_embed_class": True, "reg_tokens": 8},
    ),
    "virchow": FoundationModel(
        "paige-ai/Virchow", "vit_huge_patch14_224", _VIRCHOW, with_mean=True
    ),
    "virchow2": FoundationModel(
        "paige-ai/Virchow2", "vit_huge_patch14_224", {**_VIRCHOW, "reg_tokens": 4}, with_mean=True
    ),
    "h-optimus-0": _optimus(0),
    "h-optimus-1": _optimus(1),
    "h0-mini": FoundationModel(
        "bioptimus/H0-mini", "vit_base_patch14_reg4_dinov2", _SWIGLU, OPTIMUS, saw_tcga=True
    ),
    "gigapath": FoundationModel(
        "prov-gigapath/prov-gigapath",
        "vit_giant_patch14_dinov2",
        {**_GIANT, "depth": 40, "patch_size": 16},
        crop=224 / 256,
        revision=2,
    ),
    "phikon": FoundationModel("owkin/phikon", saw_tcga=True),
    "phikon-v2": FoundationModel("owkin/phikon-v2", saw_tcga=True),
    "midnight": FoundationModel(
        "kaiko-ai/midnight",
        None,
        {},
        HALVES,
        trusts_config=False,
        with_mean=True,
        saw_tcga=True,
        revision=2,
    ),
    "kaiko-s16": _kaiko("vit_small_patch16_224"),
    "kaiko-s8": _kaiko("vit_small_patch8_224"),
    "kaiko-b16": _kaiko("vit_base_patch16_224"),
    "kaiko-b8": _kaiko("vit_base_patch8_224"),
    "kaiko-l14": _kaiko("vit_large_patch14_reg4_dinov2"),
    "lunit-s16": _lunit("vit_small_patch16_224"),
    "lunit-s8": _lunit("vit_small_patch8_224"),
    "hibou-b": _hibou("b"),
    "hibou-l": _hibou("L"),
}
_FORMER_NAME = replace(ENCODERS["kaiko-l14"], hub=f"1aurent/vit_large_patch14_reg4_224.{_KAIKO}")
_OWN_PACKAGE = {
    **dict.fromkeys(("conch", "mahmoodlab/conch", "conchv1_5", "mahmoodlab/conchv1_5"), "CONCH"),
    **dict.fromkeys(("musk", "xiangjx/musk"), "MUSK"),
}


def find_encoder(name: str) -> FoundationModel | None:
    """Finds an encoder by its short name or its name on the hub, with or without the owner.

    Upper and lower case count as the same.
    """
    wanted = name.lower()
    for encoder in (*ENCODERS.values(), _FORMER_NAME):
        if wanted in (encoder.hub.lower(), encoder.hub.lower().partition("/")[2]):
            return encoder
    return ENCODERS.get(wanted)


def refuse_own_package(name: str) -> None:
    """Raises a UserError for a model that only its makers' own package can build."""
    if model := _OWN_PACKAGE.get(name.lower()):
        raise UserError(
            f"{model} is built by a package of its own, so it needs a plug-in: install that "
            "package, and register a function that builds the model with @histodg.backbone."
        )
