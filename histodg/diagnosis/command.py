"""`histodg diagnose`, from its arguments to its files."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from histodg._util.outputs import require_writable
from histodg.config import Settings, load_settings
from histodg.diagnosis import features, presentation, survey
from histodg.diagnosis.survey import observed_gap
from histodg.errors import UserError
from histodg.plugins import reload_plugins
from histodg.shards.current import current_index
from histodg.shards.index import Index
from histodg.workspace import Workspace
from histodg.workspace.catalog import require_dataset


def diagnose_dataset(
    workspace: Workspace,
    name: str | Sequence[str],
    *,
    backbone: str | Sequence[str] | None = None,
    patches: int = 300,
    out: Path | str | None = None,
    force: bool = False,
) -> tuple[survey.Diagnosis, list[Path]]:
    """Diagnose a dataset, and return the diagnosis with the files that it was written to.

    It describes the first dataset and backbone. Each further one adds a row to its `encoders`.
    """
    names, backbones = _names(name), _names(backbone)
    if not names:
        raise UserError("Name the dataset to diagnose.")
    for each in names:
        require_dataset(workspace, each)
    if patches < survey.FEWEST_PATCHES:
        raise UserError(
            f"A diagnosis needs {survey.FEWEST_PATCHES} patches a class and domain, or more."
        )
    folder = workspace.local / "diagnosis" / names[0] if out is None else Path(out)
    require_writable(presentation.diagnosis_files(folder), force=force)
    settings = load_settings(workspace.params).changed({"dataset": names[0]})
    if backbones:
        reload_plugins(workspace)
    for each in backbones:  # before any is run, which can take hours
        features.require_backbone(each, workspace.main, settings.train.ssl_weights)
    indexes = [current_index(workspace, each) for each in names]
    if backbones and all(index.description.info.kind == "bags" for index in indexes):
        raise UserError(
            f"{names[0]} holds stored features, so no backbone can be run on it. To compare "
            "encoders, add each one's features as a dataset, and name them all."
        )
    first, *others = (
        found
        for index in indexes
        for found in _by_encoder(workspace, settings, index, backbones, patches, len(names) > 1)
    )
    warnings = [warning for each in (first, *others) for warning in each.warnings]
    warnings += [
        f"{each} has other samples or labels than {names[0]}, so their figures do not compare."
        for each, index in zip(names, indexes, strict=True)
        if _samples(index) != _samples(indexes[0])
    ]
    diagnosis = replace(
        first,
        warnings=list(dict.fromkeys(warnings)),
        encoders=[scores for each in (first, *others) for scores in each.encoders],
        observed=observed_gap(workspace, indexes[0].description, settings.report),
    )
    used = backbones or [settings.train.backbone]
    return diagnosis, presentation.save_diagnosis(diagnosis, folder, used, force)


def _by_encoder(
    workspace: Workspace,
    settings: Settings,
    index: Index,
    backbones: list[str],
    per_class: int,
    among_others: bool,
) -> Iterator[survey.Diagnosis]:
    info = index.description.info
    settings = settings.changed({"dataset": info.name})
    on = f" on {info.name}" if among_others else ""
    if info.kind == "bags":
        means = features.stored_means(workspace, settings, index)
        named = f"{info.name} ({info.encoder})" if info.encoder else info.name
        yield survey.diagnose_slides(index, per_class, means, named)
    elif info.kind == "slides":
        for name in backbones or [settings.train.backbone]:
            means = features.embedded_means(workspace, settings, name)
            yield survey.diagnose_slides(index, per_class, means, name + on)
    elif backbones:
        for name in backbones:
            describe = features.pretrained(name, workspace.main, settings.train, info.size)
            yield survey.diagnose(index, per_class, describe, name + on)
    else:
        yield survey.diagnose(index, per_class, None, survey.HAND_MADE + on)


def _samples(index: Index) -> set[tuple[str, str, int]]:
    return set(index.patches[["domain", "key", "label"]].itertuples(index=False, name=None))


def _names(given: str | Sequence[str] | None) -> list[str]:
    """List the names, which may be given one by one or joined by commas."""
    texts = [given] if isinstance(given, str) else given or ()
    return list(dict.fromkeys(filter(None, (n.strip() for text in texts for n in text.split(",")))))
