"""From settings to the runs that they ask for."""

from collections.abc import Iterator, Sequence
from functools import lru_cache
from itertools import product

from histodg.config import Settings, SplitSettings
from histodg.dataset import DatasetInfo
from histodg.hyperparameters import draw_values
from histodg.planning.applicability import resolve_methods
from histodg.planning.folds import count_training_domains, final_fold, plan_folds, tuning_folds
from histodg.planning.frozen_space import FROZEN_CHECKPOINTS
from histodg.planning.resolved import ResolvedMethod, bag_protocol, probe_protocol
from histodg.runs.fold import Fold
from histodg.runs.spec import CodeStamp, DataStamp, Protocol, RunSpec
from histodg.shards.index import PATCHES_FILE, Description, Location, read_description
from histodg.shards.splits import split_version
from histodg.workspace import ORIGINAL, Workspace

TRAINING_VERSION = 1
"""Raise it with any change to splits, sample order, augmentation, the loop or SWAD that alters a
result. A test on recorded results fails until then."""


def plan_runs(settings: Settings, workspace: Workspace) -> list[RunSpec]:
    """Return the runs trial by trial, so that an unfinished sweep holds whole tables."""
    description = read_description(Location.of(workspace, settings.dataset))
    folds = plan_folds(settings, description.info)
    runs: list[RunSpec] = []
    for method in resolve_methods(settings, workspace, count_training_domains(folds)):
        runs += runs_of(method, description, settings, folds)
        runs += tuning_runs_of(method, description, settings)
    return sorted(runs, key=lambda spec: (spec.trial, spec.draw))


def plan_features(specs: Sequence[RunSpec], settings: Settings, workspace: Workspace) -> list[str]:
    """Return the names of the feature files that these runs read."""
    frozen = {(s.method, *s.held_out): s for s in specs if s.protocol.frozen}.values()
    methods = {m: ResolvedMethod.of(m, settings, workspace) for m in {s.method for s in frozen}}
    return sorted({part.name for s in frozen for part in methods[s.method].feature_parts(s)})


@lru_cache
def _split_version(location: Location, fingerprint: str, split: SplitSettings) -> int:
    """Read the index once for each `fingerprint` of the shards, and not once for each method."""
    return split_version(location, split) if (location.index / PATCHES_FILE).is_file() else 1


def runs_of(
    resolved: ResolvedMethod,
    description: Description,
    settings: Settings,
    folds: Sequence[Fold],
) -> Iterator[RunSpec]:
    """Yield one method's run for each trial, draw and fold."""
    info, train, sweep = description.info, resolved.train, settings.sweep
    usual_interval = info.recipe.eval_every or min(200, -(-train.steps // 4))
    if train.frozen:
        usual_interval = -(-train.steps // FROZEN_CHECKPOINTS)
    protocol = Protocol(
        backbone=train.backbone,
        steps=train.steps,
        eval_every=train.eval_every or usual_interval,
        split_by=settings.split.by,
        validation_fraction=settings.split.validation,
        balance_classes=train.balance_classes,
        smallest_crop=info.recipe.smallest_crop,
        rotate=info.recipe.rotate,
        frozen=train.frozen,
        views=train.views if train.frozen else 0,
        precision=train.precision,
        input_size=train.input_size,
        standardize=train.standardize,
        borders=train.borders,
        zero_head=train.zero_head,
    )
    if info.kind != "patches":
        protocol = bag_protocol(protocol, train)
    if resolved.method.probe:
        protocol = probe_protocol(protocol)
    normalization = resolved.normalization
    data = DataStamp(
        fingerprint=description.fingerprint,
        variant=normalization.variant if normalization else ORIGINAL,
        variant_version=normalization.version if normalization else "",
        kind=info.kind,
        target_kind=info.target_kind,
        samples=None if info.classes_in_turn else description.samples_fingerprint,
        **info.model_dump(include={"domains", "classes", "positive", "synthetic", "from_tcga"}),
    )
    location = Location.of(resolved.workspace, info.name)
    code = CodeStamp(
        training=TRAINING_VERSION,
        method=resolved.version_in(folds[0]),
        splits=_split_version(location, description.fingerprint, settings.split),
    )
    space = resolved.space(info.recipe)
    for trial, draw in product(range(sweep.trials), range(sweep.draws)):
        hparams = draw_values(space, draw, trial, settings.fixed_hparams, settings.search)
        for fold in folds:
            yield RunSpec(
                dataset=info.name,
                method=resolved.method.name,
                held_out=fold.held_out,
                roles=None if fold.roles.train == info.domains else fold.roles,
                dealing=fold.dealing,
                draw=draw,
                trial=trial,
                hparams=hparams,
                score_every_checkpoint=sweep.leave_one_domain_out,
                protocol=protocol,
                data=data,
                code=code,
            )


def tuning_folds_of(resolved: ResolvedMethod, settings: Settings, info: DatasetInfo) -> list[Fold]:
    """Return the tuning folds, unless they leave this method too few sites to train on."""
    folds = tuning_folds(settings, info)
    return [] if not folds or resolved.obstacle(count_training_domains(folds)) else folds


def tuning_runs_of(
    resolved: ResolvedMethod, description: Description, settings: Settings
) -> Iterator[RunSpec]:
    """Yield one method's runs by which a blend is chosen, if the study has test domains."""
    if folds := tuning_folds_of(resolved, settings, description.info):
        for spec in runs_of(resolved, description, settings, folds):
            yield spec.model_copy(update={"tunes_blend": True})


def final_runs_of(
    resolved: ResolvedMethod, description: Description, settings: Settings
) -> Iterator[RunSpec]:
    """Yield one method's runs that hold nothing out, for each trial and draw."""
    fold = final_fold(settings, description.info)
    return runs_of(resolved, description, settings, [fold])
