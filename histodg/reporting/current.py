"""`--current`: holding finished runs against what params.yaml would plan today."""

from collections.abc import Callable, Mapping, Sequence
from functools import cache

from histodg._util.progress import say
from histodg.analysis.compared import SSL_WEIGHTS, settings_of
from histodg.config import Settings
from histodg.errors import UserError
from histodg.runs.collection import Gathered
from histodg.runs.record import RunSpec
from histodg.sweep.history import backbone_paths
from histodg.workspace import Workspace

Plans = dict[tuple[int, int], RunSpec]
"""The runs of one dataset and method, by draw and trial."""


def matching(
    settings: Settings, workspace: Workspace, gathered: Gathered, compared: Sequence[str]
) -> Callable[[RunSpec], bool]:
    """Make a test of whether params.yaml gives a run, apart from the settings that are compared."""
    from histodg.shards.current import require_current

    widest = {
        "sweep.draws": 1 + max((run.spec.draw for run in gathered.records), default=0),
        "sweep.trials": 1 + max((run.spec.trial for run in gathered.records), default=0),
    }
    check_shards = cache(lambda dataset: require_current(workspace, dataset))
    paths = backbone_paths(workspace, settings)
    plans: dict[object, Plans] = {}

    def matches(spec: RunSpec) -> bool:
        check_shards(spec.dataset)
        own = settings_of(spec, (name for name in compared if name != SSL_WEIGHTS))
        if "train.backbone" in own:
            own["train.backbone"] = paths.get(spec.protocol.backbone, spec.protocol.backbone)
        if (key := (spec.dataset, spec.method, *own.items())) not in plans:
            try:
                plans[key] = _planned(settings, workspace, spec, {**own, **widest})
            except UserError as error:
                say(f"Leaving out {spec.method} on {spec.dataset}: {error}")
                plans[key] = {}
        plan = plans[key].get((spec.draw, spec.trial))
        return plan is not None and plan.trains_like(spec)

    return matches


def _planned(
    settings: Settings, workspace: Workspace, like: RunSpec, changes: Mapping[str, object]
) -> Plans:
    """Plan the runs of `like`'s dataset and method, with nothing held out."""
    # These import torch, which a report otherwise does without.
    from histodg.planning.resolved import ResolvedMethod
    from histodg.planning.specs import final_runs_of
    from histodg.shards.index import Location, read_description

    settings = settings.changed(
        {**changes, "dataset": like.dataset, "sweep.leave_one_domain_out": False}
    )
    resolved = ResolvedMethod.of(like.method, settings, workspace)
    description = read_description(Location.of(workspace, like.dataset))
    return {(s.draw, s.trial): s for s in final_runs_of(resolved, description, settings)}
