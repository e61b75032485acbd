"""The resolved settings that a run's record holds. Reports read them, so torch is not imported."""

from typing import Any

from histodg._util.private_paths import shortened
from histodg._util.yaml_text import dotted
from histodg.config import Settings
from histodg.planning.robust import ROBUST, with_robust_settings
from histodg.runs.record import RunRecord
from histodg.runs.spec import RunSpec
from histodg.workspace import ORIGINAL

OF_PIXELS = (
    "train.backbone",
    "train.input_size",
    "train.standardize",
    "train.borders",
    "train.precision",
)
OF_PATCHES = ("train.frozen", "split.by")
OF_BAGS = ("train.pooling", "train.bag_size")
OF_EVERY_RUN = (
    *("train.steps", "train.eval_every", "train.balance_classes", "train.zero_head"),
    *("split.validation", "domains.train", "domains.validate", "domains.test"),
)
BY_KIND = {
    "patches": (*OF_PIXELS, *OF_PATCHES, *OF_EVERY_RUN),
    "slides": (*OF_PIXELS, *OF_BAGS, *OF_EVERY_RUN),
    "bags": (*OF_BAGS, *OF_EVERY_RUN),
}


def settings_by_name(settings: Settings) -> dict[str, Any]:
    """Return every setting by its dotted name, as JSON and without absolute paths."""
    values = dotted(settings.model_dump(mode="json", exclude={"resolution", "search"}))
    for name, search in settings.search.items():
        values[f"search.{name}"] = search.model_dump(mode="json", exclude_none=True)
    return {name: shortened(v) if isinstance(v, str) else v for name, v in values.items()}


def settings_of_run(settings: Settings, spec: RunSpec, backbone: str) -> dict[str, Any]:
    """Return, by dotted name, those of the settings that bear on how such a run is trained.

    `backbone` is the one that the run really uses, which its method's name may have chosen.
    """
    parts = spec.method.split("+")
    if ROBUST in parts:
        train = with_robust_settings(settings, backbone if backbone in parts else None)
        settings = settings.model_copy(update={"train": train})
    of_kind = BY_KIND[spec.data.kind]
    names = [name for name in of_kind if not spec.protocol.ignores(name.removeprefix("train."))]
    if spec.protocol.views:
        names.append("train.views")
    if backbone.upper() == "SSL":
        names.append("train.ssl_weights")
    if spec.data.variant != ORIGINAL:
        names.append("shards.reference")
    if settings.domains.folds:
        names.append("domains.folds")
    values = settings_by_name(settings)
    # Any method gains a `head_lr` once it is set.
    for parameter in dict.fromkeys(
        [*spec.hparams, *([] if spec.protocol.is_solved else ["head_lr"])]
    ):
        given = (f"hparams.{parameter}", f"search.{parameter}")
        names += [name for name in given if values.get(name) is not None]
    return {name: values[name] for name in names}


def filed_under(record: RunRecord, spec: RunSpec) -> RunRecord:
    """Return the record as that of `spec`, which is the same training under another key."""
    settings = record.settings
    if settings and "train.backbone" in settings:
        backbone, precision = shortened(spec.protocol.backbone), spec.protocol.precision
        settings = settings | {"train.backbone": backbone, "train.precision": precision}
    changes = {"spec": spec, "settings": settings, "reused_from": record.spec.key}
    return RunRecord(**(dict(record) | changes))
