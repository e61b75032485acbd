"""From the command line to the datasets, methods and settings of a sweep."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import product

from histodg._util.options import require_declared
from histodg._util.progress import say
from histodg._util.yaml_text import dotted, edit_params, parse_yaml, plain
from histodg.config import Settings, load_settings, parse_settings
from histodg.dataset import SMALL_SUFFIX
from histodg.defaults import (
    BACKBONE,
    BACKBONE_SIZE,
    BAG_STEPS,
    DEMO,
    FROZEN_STEPS,
    MEASURE_SETTINGS,
    PAPER_STEPS,
)
from histodg.errors import UserError, unknown
from histodg.sweep.options import SweepOptions
from histodg.workspace import Workspace

PAPER_DATASETS = ("camelyon17", "midog22", "histopantum")
PAPER_METHODS = (
    *("ERM", "SSL", "StainAug", "Macenko", "ANDMask", "ARM", "CAD", "CausIRL_CORAL", "CausIRL_MMD"),
    *("CDANN", "CondCAD", "CORAL", "DANN", "EQRM", "GroupDRO", "IB_ERM", "IGA", "IRM", "Mixup"),
    *("MLDG", "MMD", "MTL", "RSC", "SagNet", "SANDMask", "SD", "SelfReg", "Transfer", "TRM"),
    "VREx",
)
PAPER_SETTINGS: dict[str, object] = {
    "algorithms": list(PAPER_METHODS),
    "domains": {"train": [], "validate": [], "test": []},
    "sweep.draws": 3,
    "sweep.trials": 3,
    "sweep.leave_one_domain_out": False,
    "split.by": "patch",
    "split.validation": 0.2,
    "train.backbone": "resnet50.tv_in1k",
    "train.frozen": False,
    "train.steps": PAPER_STEPS,
    "train.eval_every": None,
    "train.balance_classes": None,
    "train.input_size": None,
    "train.standardize": None,
    "train.borders": None,
    "train.zero_head": None,
    "hparams": {"train_context": False, "train_projector": False},
    "search": {},
    "report.selection": "training-domain",
    # F1, spelt as no measure at all, which is part of its experiments' names.
    "report.metric": None,
    "defaults.report.metric": None,
    "report.select_by": "own",
    "report.part": "in",
    "report.by": "sample",
    "report.ensemble": None,
}
FROZEN_SETTINGS: dict[str, object] = {
    # Without SSL, which is another backbone.
    "algorithms": [
        *(method for method in PAPER_METHODS if method != "SSL"),
        *("Fish", "Fishr", "IB_IRM", "RDM", "HEDJitter", "RandStainNA", "Reinhard", "ERM+SWAD"),
        "Probe",
    ],
    "sweep.draws": 3,
    "sweep.trials": 3,
    "train.frozen": True,
    "train.steps": FROZEN_STEPS,
    "train.eval_every": None,
}
SLIDES_SETTINGS: dict[str, object] = {
    # Only what works on stored features: each stain treatment would embed every slide again.
    "algorithms": [
        *(
            method
            for method in PAPER_METHODS
            if method not in ("SSL", "StainAug", "Macenko", "ARM")
        ),
        *("Fish", "Fishr", "IB_IRM", "RDM", "Probe"),
    ],
    # A few dozen validation slides cannot tell draws apart.
    "sweep.draws": 1,
    "sweep.trials": 3,
    "split.by": "group",
    "train.frozen": True,
    "train.steps": BAG_STEPS,
    "train.eval_every": None,
    "report.metric": "auroc",
    "report.select_by": "auroc",
}
WILDS_SETTINGS: dict[str, object] = {
    "dataset": "camelyon17",
    "domains": {
        "train": ["center_0", "center_3", "center_4"],
        "validate": ["center_1"],
        "test": ["center_2"],
    },
    "sweep.draws": 3,
    "sweep.trials": 3,
    "sweep.leave_one_domain_out": False,
    "split.by": "patch",
    # The paper's network and schedule.
    **{name: value for name, value in PAPER_SETTINGS.items() if name.startswith("train.")},
    "report.selection": "training-domain",
    "report.metric": "accuracy",
    "report.select_by": "accuracy",
    "report.part": "all",
    "report.by": "sample",
    "report.ensemble": None,
}
LIST_SETTINGS = re.compile(r"algorithms|shards\.variants|domains\.(?!folds)\w+|search\.\w+\.\w+")
MACHINE_SETTINGS = tuple(
    f"train.{name}"
    for name in (
        *("processes", "loader_workers", "keep_weights", "augment_on", "compile"),
        *("runs_per_gpu", "cache_gb", "capture", "checkpoint_activations"),
    )
)
PRESETS = {
    "paper": PAPER_SETTINGS,
    "frozen": FROZEN_SETTINGS,
    "slides": SLIDES_SETTINGS,
    "wilds": WILDS_SETTINGS,
}
MEANT_BY_PRESET = ("dataset", "train.frozen")
"""Naming a preset chooses these as plainly as `-S` does, so params.yaml does not outrank it."""


@dataclass(frozen=True)
class SweepRequest:
    datasets: list[str]
    params: str
    settings: Settings
    """They are resolved for the first dataset, and their `algorithms` are the sweep's."""
    choices: Mapping[str, Sequence[object]]
    """The settings that take several values."""
    changed: Sequence[str] = ()
    """The dotted names of the settings that the command itself gave."""

    @property
    def combinations(self) -> list[dict[str, object]]:
        return [dict(zip(self.choices, v, strict=True)) for v in product(*self.choices.values())]

    def on(self, dataset: str, changes: Mapping[str, object] | None = None) -> Settings:
        return self.settings.changed({**(changes or {}), "dataset": dataset})


def request_of(workspace: Workspace, options: SweepOptions) -> SweepRequest:
    require_declared(options, SweepOptions)
    shorthands = {
        "sweep.draws": options.get("draws"),
        "sweep.trials": options.get("trials"),
        "sweep.leave_one_domain_out": options.get("leave_one_domain_out") or None,
    }
    return make_request(
        workspace,
        options.get("preset"),
        options.get("datasets", ()),
        options.get("algorithms", ()),
        {**options.get("settings", {}), **{n: v for n, v in shorthands.items() if v is not None}},
        options.get("compare"),
    )


def make_request(
    workspace: Workspace,
    preset: str | None = None,
    datasets: Sequence[str] = (),
    algorithms: Sequence[str] = (),
    changes: Mapping[str, object] | None = None,
    choices: Mapping[str, Sequence[object]] | None = None,
) -> SweepRequest:
    """The names and changes come first, then params.yaml, then the preset, then the defaults."""
    if preset is not None and preset not in PRESETS:
        raise unknown("preset", preset, PRESETS)
    own, changes, choices = (
        load_settings(workspace.params),
        dict(changes or {}),
        plain(choices or {}),
    )
    for name, values in choices.items():
        _check_choices(name, values)
        changes[name] = values[0]
    datasets = _names(datasets) or [str(name) for name in choices.get("dataset", ())]
    choices.pop("dataset", None)
    if algorithms:
        changes["algorithms"] = _names(algorithms)
        choices.pop("algorithms", None)
    params = workspace.params.read_text("utf-8")
    if preset:
        first = datasets[0] if datasets else changes.get("dataset", own.dataset)
        params = _with_preset(params, preset, own.changed({"dataset": first}), changes)
    if preset == "paper" and "dataset" not in changes:
        # The small ones first: they show soonest whether the whole is worth waiting for.
        datasets = datasets or [name + end for end in (SMALL_SUFFIX, "") for name in PAPER_DATASETS]
    if datasets:
        changes["dataset"] = datasets[0]
    params = edit_params(params, changes)
    settings = parse_settings(parse_yaml(params), "The sweep's settings", own.resolution.kinds)
    datasets = datasets or [settings.dataset]
    if preset and (pretrained := _pretrained_for_demo(settings, datasets)):
        params, settings = edit_params(params, pretrained), settings.changed(pretrained)
    request = SweepRequest(datasets, params, settings, choices, list(changes))
    for each in (request.on(datasets[0], changes) for changes in request.combinations):
        if (each.shards, each.simulator) != (own.shards, own.simulator):
            raise UserError(
                "All runs of a sweep share the workspace's shards. Change `shards` and "
                "`simulator` in params.yaml, not with -S."
            )
        if each.report.selection == "leave-one-domain-out" and not each.sweep.leave_one_domain_out:
            raise UserError("report.selection needs extra runs here. Add --leave-one-domain-out.")
    return request


def _with_preset(params: str, preset: str, own: Settings, changes: Mapping[str, object]) -> str:
    """Return params.yaml with the preset's values wherever the user has set none."""
    values = PRESETS[preset]
    if own.target_kind != "classes":  # A preset's measure is one of classes.
        values = {name: v for name, v in values.items() if not name.endswith(MEASURE_SETTINGS)}
    replaced = edit_params(params, values)
    if own.preset_wins:
        return replaced
    offered = dotted(parse_yaml(replaced))
    kept = {
        name: value
        for name, value in dotted(parse_yaml(params)).items()
        if value not in (None, []) and value != offered.get(name) and name not in MEANT_BY_PRESET
    }
    if names := [name for name in kept if name not in changes]:
        say(
            f"note: params.yaml sets {', '.join(names)}, which the preset {preset} leaves as it "
            "is. Write null there for the preset's value."
        )
    return edit_params(replaced, kept)


def _pretrained_for_demo(settings: Settings, datasets: Sequence[str]) -> dict[str, object]:
    """Return the changes that keep a preset off the demo's untrained network, if it needs any."""
    on_demo = any(name.removesuffix(SMALL_SUFFIX) == DEMO for name in datasets)
    has_own_default = "train.backbone" in dotted(settings.defaults)
    if not on_demo or has_own_default or not settings.is_unset("train.backbone"):
        return {}
    if settings.is_unset("train.input_size"):
        return {"train.backbone": BACKBONE, "train.input_size": BACKBONE_SIZE}
    return {"train.backbone": BACKBONE}


def _check_choices(name: str, values: Sequence[object]) -> None:
    if not isinstance(values, list) or not values:
        raise UserError(f"Give a list of the values of {name} to compare, not {values!r}.")
    if LIST_SETTINGS.fullmatch(name) and not all(isinstance(v, list | None) for v in values):
        raise UserError(
            f"{name} is a list, and a comma outside brackets asks for one sweep a value. "
            f"Write -S '{name}=[{','.join(map(str, values))}]'."
        )
    if name in MACHINE_SETTINGS or name.startswith("stream."):
        raise UserError(f"{name} does not change a result, so give it one value.")


def _names(lists: Sequence[str]) -> list[str]:
    lists = [lists] if isinstance(lists, str) else lists
    names = (name.strip() for text in lists for name in text.split(","))
    return list(dict.fromkeys(filter(None, names)))
