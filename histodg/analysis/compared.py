"""Settings as runs record them, so that `--compare` can give each value rows of its own."""

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from functools import cache

from histodg._util.private_paths import shortened
from histodg._util.progress import counted
from histodg.errors import UserError, unknown
from histodg.hyperparameters import Value
from histodg.migrations.runs import guess_components
from histodg.runs.collection import Gathered
from histodg.runs.record import RunRecord
from histodg.runs.spec import RunSpec

PROTOCOL_FIELDS = {
    "train.backbone": "backbone",
    "train.frozen": "frozen",
    "train.views": "views",
    "train.steps": "steps",
    "train.eval_every": "eval_every",
    "train.balance_classes": "balance_classes",
    "train.precision": "precision",
    "train.input_size": "input_size",
    "train.standardize": "standardize",
    "train.borders": "borders",
    "train.zero_head": "zero_head",
    "train.pooling": "pooling",
    "train.bag_size": "bag_size",
    "split.by": "split_by",
    "split.validation": "validation_fraction",
}
SSL_WEIGHTS = "train.ssl_weights"
ENCODING = {
    f"train.{name}": name
    for name in ("backbone", "frozen", "views", "precision", "input_size", "standardize", "borders")
}
"""The settings that decide how pixels become features."""
RECIPES = ("Robust",)
"""Methods that bring their own backbone and schedule."""


@cache
def recipe_of(method: str) -> str | None:
    return next((part for part in method.split("+") if part in RECIPES), None)


def value_text(value: Value | None) -> str:
    if value is None:
        return "null"
    return str(value).lower() if isinstance(value, bool) else str(value)


def setting_of(spec: RunSpec, setting: str) -> Value | None:
    """Read a setting's value from a run. It is None where the setting does not shape the run."""
    if setting == SSL_WEIGHTS:
        # Runs record a digest of the weights, and not their path.
        return spec.code.method[:8] if spec.backbone == "SSL" else None
    if setting not in PROTOCOL_FIELDS:
        return spec.hparams.get(setting.removeprefix("hparams."))
    if spec.protocol.ignores(PROTOCOL_FIELDS[setting]):
        return None
    if setting == "train.backbone" and spec.backbone in spec.method.split("+"):
        return None
    if setting == "train.views" and not spec.protocol.frozen:
        return None
    if setting == "train.frozen" and spec.data.kind != "patches":
        return None
    if setting in ENCODING and spec.data.kind == "bags":
        return None
    value: Value | None = getattr(spec.protocol, PROTOCOL_FIELDS[setting])
    return value


def settings_of(spec: RunSpec, settings: Iterable[str]) -> dict[str, Value | None]:
    """The values of the settings that shape this run."""
    values = {}
    for setting in settings:
        value = setting_of(spec, setting)
        # An input size of None is the backbone's own, and so a value.
        if value is not None or (setting == "train.input_size" and spec.data.kind != "bags"):
            values[setting] = value
    return values


def can_be_compared(setting: str) -> bool:
    return setting in (*PROTOCOL_FIELDS, SSL_WEIGHTS) or setting.startswith("hparams.")


@cache
def method_label(method: str) -> str:
    """Shorten the absolute path of a backbone in a method's name, as records do elsewhere."""
    return "+".join(map(shortened, method.split("+")))


@cache
def own_input(method: str) -> tuple[str, ...]:
    """Returns the parts of a method's name that give it a size or a standardization of its own."""
    return tuple(part for part in method.split("+") if re.fullmatch(r"\d+px|PerPatch", part))


def names_its_backbone(run: RunRecord) -> bool:
    return run.backbone in method_label(run.spec.method).split("+")


def row_of(spec: RunSpec, compared: Sequence[str], ensemble: str | None = None) -> str:
    """The name of a run's row in the table, such as `CORAL [steps=500]`."""
    named = [
        f"{setting.partition('.')[2]}={value_text(value)}"
        for setting, value in settings_of(spec, compared).items()
    ]
    if ensemble:
        named.append(f"ensemble={ensemble}")
    method = method_label(spec.method)
    return f"{method} [{', '.join(named)}]" if named else method


def for_comparing(gathered: Gathered, compared: Sequence[str]) -> tuple[Gathered, list[str]]:
    """Keep the runs in which each setting was set and not drawn, and warn if there are others."""
    records, warnings = gathered.records, []
    valid = [*PROTOCOL_FIELDS, SSL_WEIGHTS]
    valid += sorted({f"hparams.{name}" for run in records for name in run.spec.hparams})
    for setting in compared:
        if setting not in valid:
            raise unknown("setting that shapes these runs,", setting, valid)
        # Draw 0 is never random, so every value that was set is found there.
        firsts = [run for run in records if run.spec.draw == 0]
        values = {value for run in firsts for value in settings_of(run.spec, [setting]).values()}
        if len(values) < 2 and not _is_set_for_some(firsts, setting):
            have = "".join(f" but {value_text(value)}" for value in values)
            raise UserError(
                f"No run has a value of {setting}{have}, so there is nothing to compare. "
                f"Sweep over two with `histodg sweep -S {setting}=A,B`."
            )
        kept = [run for run in records if setting_of(run.spec, setting) in {None, *values}]
        if drawn := len(records) - len(kept):
            warnings.append(f"Left out: {counted(drawn, 'run')} that drew {setting} at random.")
        records = kept
    return replace(gathered, records=records), warnings


def _is_set_for_some(records: Sequence[RunRecord], setting: str) -> bool:
    """Whether some runs lack a hyper-parameter that any method may have, such as `head_lr`."""
    name = setting.removeprefix("hparams.")
    having = [run for run in records if name in run.spec.hparams]
    return len(having) < len(records) and any(
        name not in (run.components or guess_components(run)).owners for run in having
    )


def usual_rows(
    specs: Iterable[RunSpec], compared: Sequence[str], usual: Mapping[str, object]
) -> dict[str, str]:
    """Choose each method's own baseline: its row nearest to `usual`, or else its lowest."""

    def distance(spec: RunSpec) -> list[tuple[bool, Value]]:
        own = settings_of(spec, compared).items()
        return [(value != usual.get(name), 0 if value is None else value) for name, value in own]

    rows: dict[str, str] = {}
    for spec in sorted(specs, key=lambda spec: (spec.method, distance(spec))):
        rows.setdefault(spec.method, row_of(spec, compared))
    return rows
