"""Runs `histodg fit`, from its arguments to the saved model."""

from collections.abc import Mapping
from pathlib import Path

from histodg._util.outputs import require_writable
from histodg._util.progress import say
from histodg._util.yaml_text import yaml_value
from histodg.config import Settings, load_settings
from histodg.deploy.card import is_model, read_card
from histodg.deploy.fitting.final_runs import final_settings, fit, require_savable
from histodg.deploy.model import Model, another_model, require_no_stage_output
from histodg.errors import UserError
from histodg.planning.blend_name import is_blend
from histodg.planning.checks import require_hyperparameters
from histodg.planning.resolved import ResolvedMethod
from histodg.planning.specs import final_runs_of
from histodg.plugins import reload_plugins
from histodg.shards.current import current_index
from histodg.sweep.fit_command import SweptSettings, swept_instead_of_demo
from histodg.workspace import Workspace
from histodg.workspace.catalog import require_dataset


def fit_model(
    workspace: Workspace,
    method: str,
    *,
    dataset: str | None = None,
    settings: Mapping[str, object] | None = None,
    out: Path | str | None = None,
    force: bool = False,
) -> Model:
    """Build the shards if need be, fit, and save to `out` if given. `settings` are by dotted name.

    The model is the one that the dataset's latest sweep judged, except in what `settings` change.
    Without `force`, a model at `out` is replaced only by the same one.
    """
    file, earlier = None if out is None else Path(out), None
    if file:
        require_writable([file], force=force or is_model(file))
        earlier = read_card(file) if is_model(file) and not force else None
        if not is_blend(method):
            require_no_stage_output(file)
    reload_plugins(workspace)
    changes = dict(settings or {})
    if dataset is not None and changes.setdefault("dataset", dataset) != dataset:
        raise UserError(
            f"The dataset is named twice, as {dataset} and as {changes['dataset']}. Give one."
        )
    chosen = _settings(workspace, method, changes)
    require_dataset(workspace, chosen.dataset)
    if file and earlier and (earlier.spec.dataset != chosen.dataset or earlier.calibration):
        raise another_model(file, earlier)
    if is_blend(method):
        if file and earlier and earlier.ensemble != "methods":
            raise another_model(file, earlier)
        require_hyperparameters(changes, chosen, workspace)
        current_index(workspace, chosen.dataset)
    else:
        chosen = final_settings(method, chosen)
        resolved = ResolvedMethod.of(
            method, chosen, workspace
        )  # refuses a wrong name before packing
        require_savable(resolved)
        require_hyperparameters(changes, chosen, workspace)
        description = current_index(workspace, chosen.dataset).description
        # `save` would refuse it too, but only after the training.
        keys = {run.key for run in final_runs_of(resolved, description, chosen)}
        if file and earlier and earlier.spec.key not in keys:
            raise another_model(file, earlier)
    model = fit(method, chosen, workspace)
    if file:
        model.save(file, force=force)
    return model


def _settings(workspace: Workspace, method: str, changes: Mapping[str, object]) -> Settings:
    written = load_settings(workspace.params)
    usual = swept_instead_of_demo(workspace, written) or written.dataset
    dataset = str(changes.get("dataset", usual))
    swept = SweptSettings.of(workspace, dataset, method).changes
    if taken := [f"{n}={yaml_value(value)}" for n, value in swept.items() if n not in changes]:
        say(f"As in the latest sweep of {dataset}: {', '.join(taken)}.")
    chosen = written.changed({"dataset": dataset, **swept, **changes})
    packing = {"shards": {"patches", "jpeg_quality"}, "simulator": True}
    if chosen.model_dump(include=packing) != written.model_dump(include=packing):  # type: ignore[arg-type]
        raise UserError(
            "shards.patches, shards.jpeg_quality and simulator decide the workspace's shards, so "
            "one fit cannot change them. Set them in params.yaml."
        )
    return chosen
