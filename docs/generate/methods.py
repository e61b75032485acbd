"""The page of methods: every built-in rule and part, with its hyper-parameters."""

from collections.abc import Iterator

from docs.generate.text import own_doc, table
from histodg.algorithms import ALGORITHMS
from histodg.defaults import PAPER_STEPS
from histodg.hyperparameters import SHARED, Space
from histodg.models import ENCODERS, LORA_SPACE
from histodg.planning.frozen_space import BAG_SPACE, RATE_FACTOR, WITHOUT_CLASSES
from histodg.planning.parts import LORA, PARTS
from histodg.planning.robust import ROBUST, ROBUST_PARTS, ROBUST_SETTINGS, ROBUST_SPACE
from histodg.stain import STAINS, Normalizer

NEEDS = {"needs_pixels": "pixels", "needs_two_domains": "two training domains"}


def blocks() -> Iterator[str]:
    yield "# Methods"
    yield (
        "A method is an update rule, and at most one part of each kind, joined with `+` as in "
        "`CORAL+Macenko+SWAD`. A part alone joins ERM. A backbone's name is a part too, and so "
        "is an input size such as `224px`. Hyper-parameters read "
        "`name: default ~ search range`, for a backbone that is fine-tuned. † marks what uses the "
        "unlabelled samples of the domain that it is scored on."
    )
    yield f"Every rule has {_listed(SHARED, ', ')}."
    yield (
        f"With a frozen backbone, learning rates are {RATE_FACTOR} times as high, and warm-ups "
        f"keep their share of a run of {PAPER_STEPS:,} steps. "
        f"Bags have {_listed(BAG_SPACE, ' and ')}, and with a number or survival as the target "
        f"{_listed(WITHOUT_CLASSES, '')}."
    )
    yield "## Update rules"
    rules = sorted(ALGORITHMS.items().items(), key=lambda r: (r[0] != "ERM", r[1].family, r[0]))
    yield table(
        ["Rule", "Paper", "Family", "What it does", "Needs", "Hyper-parameters"],
        (
            [
                name + "†" * rule.uses_test_batches,
                rule.paper,
                rule.family,
                own_doc(rule),
                ", ".join(what for flag, what in NEEDS.items() if getattr(rule, flag)),
                _listed(rule.hyperparameters),
            ]
            for name, rule in rules
        ),
    )
    yield "## Stain treatments"
    yield table(
        ["Part", "Kind", "What it does"],
        (
            [
                name,
                "normalization" if issubclass(kind, Normalizer) else "augmentation",
                own_doc(kind),
            ]
            for name, kind in sorted(STAINS.items().items())
        ),
    )
    yield "## Other parts"
    yield table(
        ["Part", "Kind", "What it does", "Hyper-parameters"],
        (
            [
                name + "†" * part.uses_new_site,
                part.kind,
                f"{part.summary} {part.details}",
                _listed(LORA_SPACE if name == LORA else part.hyperparameters),
            ]
            for name, part in PARTS.items()
        ),
    )
    yield f"## {ROBUST}"
    brought = ", ".join(f"`train.{k}: {str(v).lower()}`" for k, v in ROBUST_SETTINGS.items())
    yield f"It is `{'+'.join(ROBUST_PARTS.values())}`, with {brought}."
    yield f"It has {_listed(ROBUST_SPACE, ', ')}. Where LoRA applies, `lr` is LoRA's."
    yield "## Foundation models"
    yield "`train.backbone` takes either name. Each model has its own licence."
    yield table(
        ["Name", "On Hugging Face", "Feature", "Pretrained on TCGA"],
        (
            [
                f"`{name}`",
                f"`{encoder.hub}`",
                "class token" + " and mean patch token" * encoder.with_mean,
                "yes" * encoder.saw_tcga,
            ]
            for name, encoder in ENCODERS.items()
        ),
    )


def _listed(space: Space, between: str = "<br>") -> str:
    return between.join(f"`{name}: {parameter}`" for name, parameter in space.items())
