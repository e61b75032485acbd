"""Mends what earlier releases recorded of a run: its components, warnings and applicability."""

import re
from collections.abc import Iterable

from histodg.hyperparameters import SHARED
from histodg.runs.record import BACKBONE, Components, RunRecord

RULES_OF_TWO_DOMAINS = frozenset(
    {
        *("ANDMask", "CAD", "CDANN", "CORAL", "CausIRL_CORAL", "CausIRL_MMD", "CondCAD", "DANN"),
        *("EQRM", "Fish", "Fishr", "GroupDRO", "IGA", "MLDG", "MMD", "Mixup", "RDM", "SANDMask"),
        *("TRM", "Transfer", "VREx"),
    }
)
"""Release 0.1.0 ran these with one training domain too, where they are not applicable."""


def trained_on_one_domain(records: Iterable[RunRecord]) -> set[tuple[str, str]]:
    """Find the datasets and methods that have such runs. A table calls them not applicable."""
    return {
        (spec.dataset, spec.method)
        for spec in (run.spec for run in records)
        if spec.held_out
        and not spec.serves_selection_only
        and len(spec.training_domains) == 1
        and spec.method.partition("+")[0] in RULES_OF_TWO_DOMAINS
    }


NOT_RECORDED = "unrecorded"
"""Stands for the digest of weights that may have been overwritten since the run."""

_WEIGHTS_FILE = re.compile(r".*\.(safetensors|pt|pth|bin|ckpt|torch)|.*#[0-9a-f]{6}")
"""A file of weights, or the shortened path of a file or a folder."""

# By pattern, the hyper-parameters that were a part's own. A later part overrode an earlier one.
_OWN_HYPERPARAMETERS = {
    "Robust": "lr|batch_size|head_lr|lora_.*|scanner_.*|average_after_share",
    "SSL": "lr",
    "LoRA": "lr|lora_.*",
    "ScannerAug": "scanner_.*",
    "HeadFirst": "head_lr|head_first_share",
    "Averaged": "average_after_share",
    "ComBat": "combat_strength",
    "T3A": "t3a_supports",
    "ARM": "batch_size",
}


def guess_components(run: RunRecord) -> Components:
    """Infer them without importing the methods, and so torch."""
    parts = run.spec.method.split("+")
    owners = {name: parts[0] for name in run.spec.hparams if name not in (*SHARED, "head_lr")}
    for part, pattern in _OWN_HYPERPARAMETERS.items():
        # SSL has its own range of learning rates, but the usual default.
        if part in parts and not (part == "SSL" and run.spec.draw == 0):
            owners |= {name: part for name in run.spec.hparams if re.fullmatch(pattern, name)}
    versions = unrecorded_weights(run) if _WEIGHTS_FILE.fullmatch(run.backbone) else {}
    return Components(versions=versions, owners=owners)


def unrecorded_weights(run: RunRecord) -> dict[str, str]:
    return {f"{BACKBONE} {run.backbone}": NOT_RECORDED}


def without_slide_name(warning: str) -> str:
    """Up to format 2, the warning of unreadable tiles ended with the name of a slide."""
    return re.sub(
        r"(?s)^(Left out .* unreadable tiles? of .* slides?), such as .*", r"\1.", warning
    )
