"""LoRA (Hu 2021): each attention and MLP layer's weight W stays frozen, and W + (α/r) B A is used.

peft takes seconds to import, so it loads only when adapters are added. Merging does without it.
"""

from collections.abc import Mapping

from torch import Tensor, nn

from histodg.errors import UserError
from histodg.hyperparameters import Hyperparameter, Space, Value, choice, pow10
from histodg.models.base import Backbone
from histodg.models.blocks import transformer_layers
from histodg.models.input_size import interpolate_positions_once

LORA_SPACE: Space = {
    "lr": Hyperparameter(5e-4, pow10(-4, -3)),
    "lora_rank": Hyperparameter(16, choice(4, 8, 16, 32), least=1),
    "lora_alpha": Hyperparameter(16.0, choice(8, 16, 32), least=1e-3),
    # Not searched unless asked: each process draws its own masks, so their number would matter.
    "lora_dropout": Hyperparameter(0.0, most=0.99),
}
_DOWN, _UP = ".lora_A.default.weight", ".lora_B.default.weight"


def layers_to_adapt(network: nn.Module) -> list[str]:
    layers = transformer_layers(network)
    if not layers:
        raise UserError(
            "LoRA adapts the attention and MLP layers of a vision transformer, and this backbone "
            "has none. Set train.backbone to a ViT, such as facebook/dinov2-small, or leave out "
            "LoRA."
        )
    return layers


def add_lora(backbone: Backbone, hparams: Mapping[str, Value]) -> None:
    """Adds LoRA (Hu 2021): each attention and MLP weight W is frozen, and W + (α/r) B A is used.

    Only A and B train afterwards. A is drawn from torch's global generator, and B is zero. peft
    takes seconds to import, so it loads only here. Merging does without it.
    """
    from peft import LoraConfig, inject_adapter_in_model

    network = backbone.network
    config = LoraConfig(
        r=int(hparams["lora_rank"]),
        lora_alpha=float(hparams["lora_alpha"]),
        lora_dropout=float(hparams["lora_dropout"]),
        target_modules=layers_to_adapt(network),
    )
    interpolate_positions_once(backbone)
    inject_adapter_in_model(config, network)
    for name, module in network.named_modules():
        # Otherwise timm's EVA and BEiT read the layer's weight, and pass its adapter by.
        if hasattr(module, "qkv_bias_separate"):
            vars(module)["qkv_bias_separate"] = True
        if ".lora_dropout." in name and isinstance(module, nn.Dropout):
            backbone.random_layers.append(module)
    backbone.eval()


def merge_lora(
    pretrained: Mapping[str, Tensor], trained: Mapping[str, Tensor], alpha: float
) -> dict[str, Tensor]:
    """Returns `pretrained` with the updates that the adapters in `trained` make."""
    merged = dict(pretrained)
    for layer in (name.removesuffix(_DOWN) for name in trained if name.endswith(_DOWN)):
        down, up = trained[layer + _DOWN], trained[layer + _UP]
        merged[f"{layer}.weight"] = pretrained[f"{layer}.weight"] + alpha / len(down) * up @ down
    return merged
