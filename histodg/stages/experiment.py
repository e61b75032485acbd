"""The stages of dvc.yaml. Each imports what it needs when it runs: torch takes seconds."""

import os
import sys

from histodg._util.progress import say
from histodg.config import Settings, describe_defaults
from histodg.stages.start import as_stage
from histodg.workspace import Workspace


@as_stage
def check(workspace: Workspace, settings: Settings) -> None:
    """Refuse wrong settings before any other stage runs."""
    from histodg.planning.checks import check_settings
    from histodg.shards.current import resharding_warning
    from histodg.sources.misread import require_read_correctly
    from histodg.workspace.catalog import require_shards_or_stages
    from histodg.workspace.unbuilt import mark_unbuilt

    check_settings(settings, workspace)
    require_shards_or_stages(workspace, settings.dataset)
    require_read_correctly(workspace, settings.dataset)
    if warning := resharding_warning(workspace, settings.dataset, settings.shards):
        say(warning)
    # This stage runs whenever a new dataset or variant has added stages.
    mark_unbuilt(workspace)


@as_stage
def watch(workspace: Workspace, settings: Settings) -> None:
    """Note the installed code, and the weights and the stain reference that the settings name."""
    from histodg.workspace.watched import write_digests

    write_digests(workspace, settings)


@as_stage
def embed(workspace: Workspace, settings: Settings) -> None:
    """Pass slides' tiles, or with `train.frozen` patches, through the backbone once."""
    from histodg.runs.features import export_features
    from histodg.shards.index import Location, read_description

    names, location = [], Location.of(workspace, settings.dataset)
    # A probe is frozen whatever the settings say. Planning would tell, but it imports torch.
    has_probe = any("probe" in method.lower().split("+") for method in settings.algorithms)
    if settings.train.frozen or has_probe or read_description(location).info.kind == "slides":
        from histodg.planning.specs import plan_features, plan_runs
        from histodg.sweep.executor import embed_for

        specs = plan_runs(settings, workspace)
        embed_for(specs, settings, workspace)
        names = plan_features(specs, settings, workspace)
    export_features(workspace, names)


@as_stage
def train(workspace: Workspace, settings: Settings) -> None:
    """Train what the run store lacks, and copy the planned runs to metrics/."""
    from histodg._util.processes import under_torchrun
    from histodg.planning.applicability import inapplicable_reasons
    from histodg.planning.specs import plan_runs
    from histodg.runs.record import Plan
    from histodg.runs.store import export_runs
    from histodg.sweep.executor import train_runs
    from histodg.sweep.status import started_plan

    specs = plan_runs(settings, workspace)
    # torchrun can start this stage on several nodes.
    first = not under_torchrun() or os.environ["RANK"] == "0"
    if first and (defaults := describe_defaults(settings)):
        say(defaults)
    if first and workspace.root != workspace.main and (name := os.environ.get("DVC_EXP_NAME")):
        Plan(runs={spec.name: spec.key for spec in specs}).write(started_plan(workspace, name))
    train_runs(specs, settings, workspace)
    if first:
        export_runs(workspace, specs, inapplicable_reasons(settings, workspace))


@as_stage
def report(workspace: Workspace, settings: Settings) -> None:
    """Print the table of held-out scores, and write it with the summary and the curves."""
    from histodg.render.experiment import report_experiment

    report_experiment(workspace.metrics, settings.report, workspace.local / "tallies")


@as_stage
def fit(workspace: Workspace, settings: Settings) -> None:
    """Fit the method that `models` gives for the name on the command line, and save it."""
    from histodg.deploy.fitting import final_runs
    from histodg.deploy.model import save_as_stage_output

    name = sys.argv[1]
    model = final_runs.fit(settings.models[name], settings, workspace)
    save_as_stage_output(model, workspace.root / f"{name}.safetensors")
    print(model.card.summary())
