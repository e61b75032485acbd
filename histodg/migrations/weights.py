"""Finding out which weights the runs before format 3 had, by planning their methods again.

Their records hold one digest of the whole method. If today's files give the same digest, the run
had today's weights. This imports torch, so it is done only where the answer can matter.
"""

from pathlib import Path

from histodg._util.private_paths import is_absolute, shortened
from histodg.analysis.comparability import conflicts
from histodg.analysis.compared import PROTOCOL_FIELDS, settings_of
from histodg.config import Settings, load_settings
from histodg.errors import UserError
from histodg.hyperparameters import SHARED
from histodg.migrations.runs import guess_components, unrecorded_weights
from histodg.runs.record import Components, RunRecord
from histodg.sweep.history import backbone_paths
from histodg.workspace import Workspace


def complete_components(workspace: Workspace, records: list[RunRecord]) -> None:
    """Give older records the components that `guess_components` could get wrong."""
    if not (older := [run for run in records if run.components is None]):
        return
    settings = load_settings(workspace.params)
    paths = backbone_paths(workspace, settings)
    paths |= {
        shortened(run.spec.backbone): run.spec.backbone
        for run in older
        if is_absolute(run.spec.backbone)
    }
    local = {
        name
        for name in {run.backbone for run in older}
        if _weights_are_here(paths.get(name, name), settings, workspace)
    }
    # A plug-in may have a learning rate of its own, which only its code tells.
    unexplained = any(c.name.removeprefix("hparams.") in SHARED for c in conflicts(records))
    known: dict[tuple[str, bool], Components] = {}
    for run in older:
        if not (unexplained or run.backbone in local):
            continue
        spec = run.spec
        method = spec.model_dump_json(include={"dataset", "method", "protocol", "code"})
        key = method + str(sorted(spec.hparams)), spec.draw == 0
        if key not in known:
            used = _settings_of(run, settings, paths)
            known[key] = _replanned(workspace, used, run, run.backbone in local)
        run.components = known[key]


def _weights_are_here(backbone: str, settings: Settings, workspace: Workspace) -> bool:
    name = (settings.train.ssl_weights or "") if backbone == "SSL" else backbone
    path = workspace.main / Path(name.rpartition(":")[2]).expanduser()
    return path.is_file() or (path / "config.json").is_file()


def _settings_of(run: RunRecord, settings: Settings, paths: dict[str, str]) -> Settings:
    """Put the run's protocol in place of params.yaml's."""
    protocol = run.spec.protocol
    changes = {
        **settings_of(run.spec, PROTOCOL_FIELDS),
        "dataset": run.spec.dataset,
        # With the backbone given, an input size of null stays the backbone's own.
        "train.backbone": paths.get(protocol.backbone, protocol.backbone),
    }
    return settings.changed(changes)


def _replanned(
    workspace: Workspace, settings: Settings, run: RunRecord, has_local_weights: bool
) -> Components:
    from histodg.planning.resolved import ResolvedMethod, components_of

    spec = run.spec
    try:
        resolved = ResolvedMethod.of(spec.method, settings, workspace)
    except UserError:  # this workspace lacks the plug-in or the weights
        return guess_components(run)
    today = components_of(resolved, spec)
    if resolved.version == spec.code.method:
        return today
    versions = unrecorded_weights(run) if has_local_weights else {}
    return Components(versions=versions, owners=today.owners)
