"""The values that suit a dataset, for the settings that params.yaml leaves null.

They depend on the kind of sample and on the settings that were given, and never on the machine.
Nor do they depend on `algorithms`, so a method's runs are the same in every sweep.
"""

from collections.abc import Mapping

DEMO = "demo"
TINY = "tiny"
"""The one backbone that is not pretrained."""
BLEND = "Blend"
"""This names the average of several methods, in reports and for `fit`."""
BACKBONE, BACKBONE_SIZE = "facebook/dinov2-small", 112

DEMO_STEPS = 320
PAPER_STEPS = 5000
FROZEN_STEPS = 250
"""More steps raise validation F1 by 0.2 points at most."""
BAG_STEPS = 100

DEMO_METHODS = ("ERM", "CORAL", "StainAug", "Macenko")
PATCH_METHODS = ("ERM", "Probe", "CORAL", "GroupDRO", "HEDJitter", "Macenko")
SLIDE_METHODS = ("ERM", "Probe", "CORAL", "GroupDRO", "Mixup")
"""No stain treatment is among them, since each would embed every slide again."""

MEASURE_SETTINGS = ("report.metric", "report.select_by")
SUITED = (
    "algorithms",
    "train.backbone",
    "train.frozen",
    "train.input_size",
    "train.steps",
    "sweep.draws",
    "sweep.trials",
    *MEASURE_SETTINGS,
)
"""The settings whose null depends on the dataset."""
CONSTANT: dict[str, object] = {
    "split.by": "group",
    "train.standardize": "backbone",
    "train.balance_classes": False,
    "train.borders": "black",
    "train.zero_head": False,
    "report.part": "all",
}
"""These are null only so that a preset or `Robust` can tell that the user has not set them."""
NULLABLE = (*SUITED, *CONSTANT)


def suited_values(kind: str, given: Mapping[str, object], searches: bool) -> dict[str, object]:
    """Return a value for every name in `NULLABLE`. Those that are `given` stay, and others follow.

    `kind` is `demo` or the dataset's kind of sample, and `searches` says whether the user has given
    a search range.
    """
    values = {**CONSTANT, **given}
    if kind == DEMO:
        _suit_demo(values, searches)
    elif kind == "patches":
        _suit_patches(values, searches)
    else:
        _suit_slides(values, searches)
    values.setdefault("train.input_size", None)
    values.setdefault("report.select_by", values["report.metric"] or "f1")
    return values


def _suit_demo(values: dict[str, object], searches: bool) -> None:
    values.setdefault("algorithms", list(DEMO_METHODS))
    values.setdefault("train.backbone", TINY)
    values.setdefault("train.frozen", False)
    values.setdefault("train.steps", DEMO_STEPS)
    values.setdefault("sweep.draws", 3 if searches else 1)
    values.setdefault("sweep.trials", 1)
    values.setdefault("report.metric", "balanced_accuracy")


def _suit_patches(values: dict[str, object], searches: bool) -> None:
    values.setdefault("algorithms", list(PATCH_METHODS))
    if "train.backbone" not in values:
        values["train.backbone"] = BACKBONE
        values.setdefault("train.input_size", BACKBONE_SIZE)
    pretrained = values["train.backbone"] != TINY
    frozen = values.setdefault("train.frozen", pretrained)
    if frozen:
        values.setdefault("train.steps", FROZEN_STEPS)
    else:
        values.setdefault("train.steps", PAPER_STEPS if pretrained else DEMO_STEPS)
    # A draw takes seconds on stored features, and a whole training otherwise.
    values.setdefault("sweep.draws", 3 if frozen or searches else 1)
    values.setdefault("sweep.trials", 3)
    values.setdefault("report.metric", "balanced_accuracy")


def _suit_slides(values: dict[str, object], searches: bool) -> None:
    values.setdefault("algorithms", list(SLIDE_METHODS))
    values.setdefault("train.backbone", BACKBONE)
    values.setdefault("train.frozen", True)
    values.setdefault("train.steps", BAG_STEPS)
    # A few dozen validation slides cannot tell draws apart.
    values.setdefault("sweep.draws", 3 if searches else 1)
    values.setdefault("sweep.trials", 3)
    values.setdefault("report.metric", "auroc")
