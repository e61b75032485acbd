"""The recommended recipe: parts and settings for someone who wants a model, not a benchmark."""

from histodg._util.yaml_text import yaml_value
from histodg.config import Settings, TrainSettings
from histodg.defaults import BACKBONE, BACKBONE_SIZE
from histodg.hyperparameters import Hyperparameter, Space, pow2, pow10
from histodg.planning.parts import AVERAGED, HEAD_RATE, LORA, SCANNER_AUG

ROBUST = "Robust"

ROBUST_PARTS = {
    "augmenter": "HEDJitter",
    "scanner": SCANNER_AUG,
    "tuning": LORA,
    "averaging": AVERAGED,
}
ROBUST_SPACE: Space = {
    "lr": Hyperparameter(2e-4, pow10(-4.5, -3.5)),  # LoRA has its own
    "batch_size": Hyperparameter(16, pow2(4, 5), least=2),
    **HEAD_RATE,
}
ROBUST_SETTINGS: dict[str, object] = {
    "backbone": BACKBONE,
    "frozen": False,
    "input_size": BACKBONE_SIZE,
    "standardize": "patch",
    "steps": 150,
    "balance_classes": True,
    "borders": "mirror",
    "zero_head": True,
}


def with_robust_settings(settings: Settings, own_backbone: str | None) -> TrainSettings:
    """Return `settings.train` with the recipe's values wherever the user has set none."""
    brought = {n: value for n, value in ROBUST_SETTINGS.items() if settings.is_unset(f"train.{n}")}
    backbone = own_backbone or brought.get("backbone", settings.train.backbone)
    if backbone != BACKBONE and "input_size" in brought:
        brought["input_size"] = None
    return settings.train.model_copy(update=brought)


def describe_recipe(name: str, given: TrainSettings, used: TrainSettings) -> str:
    """Tell which of the recipe's settings a run has, and which of the user's take their place."""
    brought, kept = [], []
    for setting, own in ROBUST_SETTINGS.items():
        value = getattr(used, setting)
        assignment = f"train.{setting}={yaml_value(value)}"
        if value == own and value != getattr(given, setting):
            brought.append(assignment)
        elif value not in (own, None):
            kept.append(assignment)
    yours = f" It keeps your {' and '.join(kept)}." if kept else ""
    return f"{name} brings {', '.join(brought) or 'no settings'}.{yours}"
