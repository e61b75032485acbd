"""Runs `histodg auto`: it adds, audits, plans and sweeps, and has DVC fit the model."""

import math
import os
import re
import shlex
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Unpack

from filelock import FileLock, Timeout

from histodg._util.files import write_text
from histodg._util.progress import counted, say
from histodg._util.yaml_text import edit_params
from histodg.audit.report import inspect_dataset
from histodg.auto.budget import Budget
from histodg.auto.outcome import AutoResult, describe
from histodg.auto.portfolio import Candidate, portfolio
from histodg.config import Settings, load_settings
from histodg.dataset import SMALL_SUFFIX, DatasetInfo
from histodg.defaults import BLEND, DEMO
from histodg.deploy.card import is_model, read_card
from histodg.errors import UserError
from histodg.planning.applicability import resolve_methods
from histodg.planning.blend_name import is_blend
from histodg.planning.checks import require_hyperparameters
from histodg.planning.methods import Method
from histodg.planning.resolved import ResolvedMethod
from histodg.planning.specs import plan_runs
from histodg.plugins import reload_plugins
from histodg.reporting.command import make_report
from histodg.shards.current import current_index
from histodg.shards.index import Location, read_description
from histodg.sources.add import add_dataset
from histodg.sources.options import AddOptions
from histodg.sources.paper.datasets import DATASETS
from histodg.sources.reader import Input
from histodg.sweep.executor import embed_for
from histodg.sweep.history import gather_runs
from histodg.sweep.launch import run_sweep
from histodg.sweep.request import make_request
from histodg.workspace import Workspace
from histodg.workspace.catalog import registered
from histodg.workspace.dvc import reproduce
from histodg.workspace.template import create_workspace, require_upgraded

MODEL, REPORT = "model", "report"
OWN_SETTINGS = {"report.ensemble": "methods", f"models.{MODEL}": BLEND}
PLAIN_NAMES = ("manifest", "labels", "table", "data")
"""A table with such a name gives its dataset the name of its folder."""


def run_auto(
    source: "Input | None",
    out: Path,
    *,
    minutes: float | None = None,
    name: str | None = None,
    settings: Mapping[str, object] | None = None,
    **options: Unpack[AddOptions],
) -> AutoResult:
    """Makes or continues the workspace `out`. Each step keeps what it has finished."""
    started = time.monotonic()
    if minutes is not None and not 0 < minutes < math.inf:
        raise UserError(f"--minutes must be above 0, not {minutes:g}.")
    if "dataset" in (settings or {}):
        raise UserError("`histodg auto` takes the dataset's name from --name, and not from -S.")
    for setting, value in (settings or {}).items():
        if str(value).lower() != OWN_SETTINGS.get(setting, str(value)).lower():
            raise UserError(
                f"`histodg auto` makes a blend, so {setting} must be {OWN_SETTINGS[setting]}. For "
                "another model, use `histodg sweep` and `histodg fit`."
            )
    workspace = _workspace(out, has_source=source is not None)
    workspace.local.mkdir(exist_ok=True)
    try:
        with FileLock(workspace.local / "auto.lock", blocking=False):
            dataset = _add(workspace, source, name, options)
            _write_settings(workspace, {"dataset": dataset, **(settings or {})})
            audit, warnings = _audit(workspace, dataset)
            budget = None if minutes is None else Budget(workspace, minutes, started)
            skipped = _sweep(workspace, current_index(workspace, dataset).description.info, budget)
            say("Fitting the model on all samples.")
            reproduce(workspace)
            applicable = resolve_methods(load_settings(workspace.params), workspace)
            report = make_report(
                workspace,
                gather_runs(workspace),
                datasets=dataset,
                algorithms=[resolved.method.name for resolved in applicable],
                current=True,
            )
            page, model = report.save(out / REPORT), out / f"{MODEL}.safetensors"
            return AutoResult(
                model, page, report, describe(report, model, page, audit, warnings, skipped)
            )
    except Timeout as error:
        if not error.lock_file.endswith("auto.lock"):
            raise
        raise UserError(
            f"Another `histodg auto` is at work in {out}. Wait for it to end."
        ) from None


def _workspace(out: Path, has_source: bool) -> Workspace:
    if not (out / "params.yaml").is_file():
        if not has_source:
            raise UserError(
                f"{out} is no workspace to continue. Name the cohort's table or folder."
            )
        workspace = create_workspace(out)
        # No candidate reads normalized shards.
        write_text(
            workspace.params,
            edit_params(workspace.params.read_text("utf-8"), {"shards.variants": []}),
        )
        return workspace
    workspace = Workspace.open(out)
    require_upgraded(workspace)
    reload_plugins(workspace)
    model = out / f"{MODEL}.safetensors"
    taken = [path for path in (model, Path(f"{model}.dvc")) if path.exists()]
    if taken and not is_blend(load_settings(workspace.params).models.get(MODEL, "")):
        raise UserError(
            f"{taken[0]} is from an earlier fit, and `histodg auto` writes its model there. "
            f"Move it first, as with `dvc move {model.name} earlier.safetensors`."
        )
    return workspace


def _add(
    workspace: Workspace, source: "Input | None", name: str | None, options: AddOptions
) -> str:
    """Adds the source, and returns its dataset's name. Without one, the study keeps its dataset."""
    if source is None:
        dataset = name or load_settings(workspace.params).dataset
        if any(options.values()):
            raise UserError("The options of `add` need the cohort's table or folder too.")
        if dataset.removesuffix(SMALL_SUFFIX) not in registered(workspace):
            raise UserError(f"The workspace has no dataset {dataset}. Name its table or folder.")
        _require_same_cohort(workspace, dataset)
        return dataset
    name = name or _name_of(source)
    _require_same_cohort(workspace, name)
    try:
        info = add_dataset(workspace, name, source, **options).info
    except UserError as error:
        # The commands that it suggests must work where this one was typed.
        own = shlex.join(["histodg", "auto", "--out", os.path.relpath(workspace.root)])
        raise UserError(str(error).replace(f"histodg add {name} ", f"{own} ")) from None
    sites = counted(len(info.domains), "site")
    say(f"Added {info.name}: {sites}, {info.form}, {info.target.description}.")
    return info.name


def _require_same_cohort(workspace: Workspace, dataset: str) -> None:
    model = workspace.root / f"{MODEL}.safetensors"
    if is_model(model) and (earlier := read_card(model).spec.dataset) != dataset:
        raise UserError(
            f"{model} is the model of {earlier}, and this cohort is called {dataset}. Give another "
            f"--out, or --name {earlier} if this is a new version of that cohort."
        )


def _name_of(source: Input) -> str:
    if not isinstance(source, str | os.PathLike):
        return "cohort"
    path = Path(source).expanduser().resolve()
    stem = path.name if path.is_dir() else path.stem
    name = re.sub(
        r"[^A-Za-z0-9_-]+", "_", path.parent.name if stem.lower() in PLAIN_NAMES else stem
    )
    name = name[:48]
    if name in (DEMO, *DATASETS) or name.endswith(SMALL_SUFFIX):
        return f"{name}_cohort"
    return name if name[:1].isalpha() else f"cohort_{name}"


def _write_settings(workspace: Workspace, changes: Mapping[str, object]) -> Settings:
    """Changes params.yaml, unless a name or a value is wrong."""
    changed = load_settings(workspace.params).changed(changes)
    require_hyperparameters(changes, changed, workspace)
    write_text(workspace.params, edit_params(workspace.params.read_text("utf-8"), changes))
    return changed


def _audit(workspace: Workspace, dataset: str) -> tuple[Path, int]:
    """Returns the audit's file and its number of warnings. It names patients, so it stays local."""
    text, file = inspect_dataset(workspace, dataset), workspace.local / "inspect" / f"{dataset}.txt"
    write_text(file, text + "\n")
    warnings = [part for part in text.split("\n\n") if part.startswith("warning: ")]
    for warning in warnings:
        say(warning)
    return file, len(warnings)


def _sweep(workspace: Workspace, info: DatasetInfo, budget: Budget | None) -> dict[str, str]:
    """Sweeps the candidates, and returns why each other one was skipped, by its name."""
    settings = load_settings(workspace.params)
    candidates = [c for c in portfolio(info, settings) if c.usual or budget]
    # Methods that params.yaml already names are the user's own, or an earlier command's.
    plan = [] if settings.is_unset("algorithms") else _canonical_names(settings.algorithms)
    constant: dict[str, object] = dict(OWN_SETTINGS)
    if settings.is_unset("sweep.draws") and not settings.search:
        constant["sweep.draws"] = 1
    settings, skipped = settings.changed(constant), dict[str, str]()

    def sweep() -> None:
        planned = _write_settings(workspace, {"algorithms": plan, **constant})
        # One process embeds with every core, and the budget goes by the time that it takes.
        embed_for(plan_runs(planned, workspace), planned, workspace)
        run_sweep(workspace, make_request(workspace))

    first, *others = candidates
    plan = _canonical_names([*plan, *first.methods])
    if budget:
        sweep()
    for candidate in others:
        if {*_canonical_names(candidate.methods)} <= {*plan}:
            continue
        if reason := why_skipped(candidate, settings, workspace, budget):
            name = Method.parse(candidate.methods[0]).backbone or candidate.methods[0]
            skipped[name] = reason
            say(f"Skipping {name}, which {reason}.")
            continue
        plan = _canonical_names([*plan, *candidate.methods])
        if budget:
            sweep()
    if not budget:
        sweep()
    return skipped


def _canonical_names(methods: Sequence[str]) -> list[str]:
    return list(dict.fromkeys(Method.parse(method).name for method in methods))


def why_skipped(
    candidate: Candidate, settings: Settings, workspace: Workspace, budget: Budget | None
) -> str | None:
    """Says why a candidate is not tried. Downloading comes last, as it may be needless."""
    resolved = ResolvedMethod.of(candidate.methods[0], settings, workspace)
    if reason := resolved.obstacle(None):
        return reason
    is_encoder = resolved.method.backbone is not None
    if is_encoder and resolved.backbone.pretrained_on_tcga and _is_from_tcga(settings, workspace):
        return "was pretrained on TCGA, and so may have seen the held-out slides"
    if budget and (lacking := budget.book(candidate, settings)):
        if math.isinf(lacking):
            return "takes an unknown time, as the features were not embedded here"
        return f"needs at least {counted(math.ceil(lacking / 60), 'more minute')}"
    if is_encoder:
        try:
            resolved.backbone.build()
        except UserError as error:
            return "is gated" if "is gated" in str(error) else "cannot be downloaded"
    return None


def _is_from_tcga(settings: Settings, workspace: Workspace) -> bool:
    return read_description(Location.of(workspace, settings.dataset)).info.from_tcga
