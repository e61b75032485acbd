"""Keeping runs of different data, protocols or versions out of one table."""

import shlex
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase

from histodg._util.progress import counted
from histodg._util.wording import listing
from histodg.analysis.compared import (
    PROTOCOL_FIELDS,
    SSL_WEIGHTS,
    recipe_of,
    setting_of,
    value_text,
)
from histodg.analysis.roster import RUN_NAME
from histodg.analysis.spelling import as_recorded
from histodg.errors import UserError, unknown
from histodg.hyperparameters import SHARED, Space, Value
from histodg.runs.collection import Gathered
from histodg.runs.record import Protocol, RunRecord, RunSpec

OF_A_DATASET = ("eval_every", "smallest_crop", "rotate")
"""The parts of the protocol that each dataset sets for itself."""
OF_THE_SPLIT = ("split_by", "validation_fraction")
"""Those that even a method with its own backbone and schedule must share."""

OWN_SPACE = {"SSL": "lr", "ARM": "batch_size"}
"""Shared hyper-parameters that a built-in method draws in its own way. The methods know this too,
but asking them imports torch, so that is left until there seems to be a conflict."""

FOLLOWS = {
    "train.backbone": ("hparams.*",),
    "train.frozen": ("eval_every", "views", "hparams.*"),
    "train.steps": ("eval_every", "hparams.*warmup_steps"),
}
"""Patterns of the names of facets whose defaults depend on a setting."""

_SETTING_OF = {field: setting for setting, field in PROTOCOL_FIELDS.items()}

MOST_SHOWN = 6

SpaceOf = Callable[[str, str], Space]
"""A method's hyper-parameters, by the dataset and its name."""


@dataclass(frozen=True)
class Facet:
    """Something that runs must agree on, as `--where` names it."""

    meaning: str
    of: Callable[[RunSpec], Value | None]
    scope: Callable[[RunSpec], Hashable]
    """Only runs with the same scope must agree."""
    is_digest: bool = False
    """A digest says nothing of runs in another scope, so filtering by one leaves those alone."""


def _peers(spec: RunSpec, name: str) -> Hashable:
    """Runs on patches, on stored bags and on slides are of different studies."""
    own = name in OF_A_DATASET or (name == "backbone" and spec.data.kind != "patches")
    return spec.data.kind, own and spec.dataset, name not in OF_THE_SPLIT and recipe_of(spec.method)


def _protocol_facet(name: str) -> Facet:
    def of(spec: RunSpec) -> Value:
        value: Value | None = getattr(spec.protocol, name)
        return value_text(None) if value is None else value

    return Facet(f"protocols ({name})", of, lambda spec: _peers(spec, name))


def _roles(spec: RunSpec) -> str:
    if spec.roles is None:
        return "all"
    return ":".join("+".join(names) for _, names in spec.roles)


def _hparam_facet(name: str, space_of: SpaceOf | None) -> Facet:
    def drawn_as(spec: RunSpec) -> Hashable:
        if name not in SHARED:
            return spec.method
        if space_of and (parameter := space_of(spec.dataset, spec.method).get(name)):
            return parameter.default if spec.draw == 0 else str(parameter)
        # SSL has its own range of learning rates, but the same default.
        if name == "lr" and spec.draw == 0:
            return ()
        return tuple(part for part in spec.method.split("+") if OWN_SPACE.get(part) == name)

    def scope(spec: RunSpec) -> Hashable:
        return spec.dataset, spec.draw, spec.trial, recipe_of(spec.method), drawn_as(spec)

    return Facet(f"values of {name} for the same draw", lambda spec: spec.hparams.get(name), scope)


def _facets(records: Sequence[RunRecord], space_of: SpaceOf | None = None) -> dict[str, Facet]:
    backbones = {(run.spec.method, run.spec.backbone): run.backbone for run in records}

    def used(spec: RunSpec) -> str:
        return backbones[spec.method, spec.backbone]

    def own_backbone(spec: RunSpec) -> str | None:
        """A method that names its backbone says in its name how it differs from the others."""
        return used(spec) if used(spec) in spec.method.split("+") else None

    def sized_alike(spec: RunSpec) -> Hashable:
        """A recipe brings its input size for its own backbone only."""
        return _peers(spec, "input_size"), recipe_of(spec.method) and used(spec)

    def versioned_alike(spec: RunSpec) -> Hashable:
        """These settings enter a method's version. A frozen recipe lacks its LoRA."""
        protocol = spec.protocol
        options = protocol.input_size, protocol.standardize, protocol.pooling
        return spec.method, used(spec), options, recipe_of(spec.method) and protocol.frozen

    hparams = sorted({name for run in records for name in run.spec.hparams})
    return {
        "data": Facet("data", lambda s: s.data.fingerprint, lambda s: s.dataset, True),
        "stain": Facet(
            "stain normalizations",
            lambda s: s.data.variant_version,
            lambda s: (s.dataset, s.data.variant),
            True,
        ),
        **{name: _protocol_facet(name) for name in Protocol.model_fields},
        "backbone": Facet(
            "protocols (backbone)", used, lambda s: (own_backbone(s), _peers(s, "backbone"))
        ),
        "input_size": replace(_protocol_facet("input_size"), scope=sized_alike),
        "domains": Facet(
            "roles of domains (train:validate:test)", _roles, lambda s: s.dataset, True
        ),
        "training": Facet("versions of the training code", lambda s: s.code.training, lambda s: 0),
        "version": Facet(
            "versions of one algorithm or its weights",
            lambda s: s.code.method,
            versioned_alike,
            True,
        ),
        **{f"hparams.{name}": _hparam_facet(name, space_of) for name in hparams},
    }


def _equal(value: Value, text: str) -> bool:
    if isinstance(value, bool | str):
        return value_text(value).lower() == text.lower()
    try:
        return value == float(text)
    except ValueError:
        return False


def narrow(
    gathered: Gathered,
    datasets: Sequence[str] = (),
    methods: Sequence[str] = (),
    conditions: Sequence[str] = (),
    wanted: Callable[[RunSpec], bool] | None = None,
) -> Gathered:
    """The runs that pass every filter. A condition is `NAME=VALUE` or `NAME!=VALUE`."""
    missing = {name: m.group(1, 2) for name in gathered.missing if (m := RUN_NAME.fullmatch(name))}
    cells = {_cell(run) for run in gathered.records} | set(missing.values())
    for name in datasets:
        if name not in (valid := {dataset for dataset, _ in cells}):
            raise unknown("dataset among the runs,", name, sorted(valid))
    recorded = {method for _, method in cells}
    methods = [as_recorded(name, recorded, "algorithm among the runs,") for name in methods]
    cells = {(d, m) for d, m in cells if d in (datasets or [d]) and m in (methods or [m])}
    records = [run for run in gathered.records if _cell(run) in cells]
    facets = _facets(gathered.records)
    for condition in conditions:
        records = _where(records, condition, facets)
    if wanted:
        records = [run for run in records if wanted(run.spec)]
    if conditions or wanted:
        if not records:
            raise UserError("No run passes all these filters. Leave some out.")
        # The settings of a run without a record are not known, only its cell.
        cells = {_cell(run) for run in records}
    present = {run.spec.name for run in records}
    reasons = {
        dataset: {method: why for method, why in found.items() if method in (methods or [method])}
        for dataset, found in gathered.reasons.items()
    }
    return replace(
        gathered,
        records=_without_twins(records),
        reasons=reasons,
        missing=[name for name, cell in missing.items() if cell in cells and name not in present],
    )


def _cell(run: RunRecord) -> tuple[str, str]:
    return run.spec.dataset, run.spec.method


def _where(records: list[RunRecord], condition: str, facets: dict[str, Facet]) -> list[RunRecord]:
    left, equals, text = condition.partition("=")
    name, negated = left.removesuffix("!"), left.endswith("!")
    if not equals:
        raise UserError(f"--where takes NAME=VALUE or NAME!=VALUE, not {condition!r}.")
    name = PROTOCOL_FIELDS.get(name, name)
    if name not in facets:
        raise unknown("name in --where,", name, facets)
    facet = facets[name]
    values = [facet.of(run.spec) for run in records]
    hits = [value is not None and _equal(value, text) for value in values]
    if negated:
        return [run for run, hit in zip(records, hits, strict=True) if not hit]
    if not any(hits):
        found = listing((value_text(value) for value in values if value is not None), 12)
        raise UserError(f"No run has {condition}. They have: {found}.")
    scopes = {facet.scope(run.spec) for run, hit in zip(records, hits, strict=True) if hit}
    return [
        run
        for run, value, hit in zip(records, values, hits, strict=True)
        if hit or value is None or (facet.is_digest and facet.scope(run.spec) not in scopes)
    ]


def _without_twins(records: list[RunRecord]) -> list[RunRecord]:
    """A run that copies another, or repeats it to score every checkpoint, stands for both."""
    originals = {(run.spec.method, run.reused_from) for run in records if run.reused_from} | {
        (run.spec.method, run.spec.model_copy(update={"score_every_checkpoint": False}).key)
        for run in records
        if run.spec.score_every_checkpoint and not run.spec.serves_selection_only
    }
    methods = {method for method, _ in originals}
    return [
        run
        for run in records
        if run.spec.method not in methods or (run.spec.method, run.spec.key) not in originals
    ]


@dataclass(frozen=True)
class Conflict:
    name: str
    meaning: str
    groups: dict[str, list[RunSpec]]
    """By value, the largest first."""

    def describe(self) -> str:
        lines = [f"Different {self.meaning}:"]
        for value, specs in list(self.groups.items())[:MOST_SHOWN]:
            lines.append(
                f"  --where {shlex.quote(f'{self.name}={value}')}  {counted(len(specs), 'run')} of "
                f"{listing((spec.method for spec in specs), 4)} "
                f"on {listing((spec.dataset for spec in specs), 4)}"
            )
        if len(self.groups) > MOST_SHOWN:
            lines.append(f"  and {counted(len(self.groups) - MOST_SHOWN, 'smaller group')}")
        if setting := _SETTING_OF.get(self.name, self.name * self.name.startswith("hparams.")):
            lines.append(f"  --compare {setting}  gives each value rows of its own")
        return "\n".join(lines)


def _may_differ_with(name: str, setting: str) -> bool:
    own = "version" if setting == SSL_WEIGHTS else PROTOCOL_FIELDS.get(setting, setting)
    return any(fnmatchcase(name, pattern) for pattern in (own, *FOLLOWS.get(setting, ())))


def conflicts(
    records: Sequence[RunRecord], space_of: SpaceOf | None = None, compared: Sequence[str] = ()
) -> Iterator[Conflict]:
    for name, facet in _facets(records, space_of).items():
        apart = [setting for setting in compared if _may_differ_with(name, setting)]
        scopes: dict[Hashable, dict[Value, list[RunSpec]]] = defaultdict(lambda: defaultdict(list))
        for run in records:
            if (value := facet.of(run.spec)) is not None:
                row = tuple(setting_of(run.spec, setting) for setting in apart)
                scopes[facet.scope(run.spec), row][value].append(run.spec)
        groups: dict[str, list[RunSpec]] = defaultdict(list)
        for by_value in scopes.values():
            if len(by_value) > 1:
                for value, specs in by_value.items():
                    groups[value_text(value)] += specs
        if groups:
            ordered = sorted(groups.items(), key=lambda group: -len(group[1]))
            yield Conflict(name, facet.meaning, dict(ordered))


def check_comparable(
    records: Sequence[RunRecord],
    *,
    mix: bool,
    space_of: SpaceOf | None = None,
    compared: Sequence[str] = (),
) -> list[str]:
    """Refuse runs that differ, or if told to mix them, return the warnings that say how they do."""
    found = list(conflicts(records, None, compared))
    if space_of and any(conflict.name.removeprefix("hparams.") in SHARED for conflict in found):
        found = list(conflicts(records, space_of, compared))
    if found and not mix:
        raise UserError(
            "These runs do not belong in one table.\n"
            + "".join(f"{conflict.describe()}\n" for conflict in found)
            + "Keep one group with its --where, drop one with --where 'NAME!=VALUE', or narrow by "
            "--dataset or --algorithm.\n--current keeps the runs that match params.yaml. "
            "--mix reports them all together, with a warning."
        )
    return [
        f"Mixed on request, so the comparison may be unfair: different {conflict.meaning}: "
        f"{listing(conflict.groups, MOST_SHOWN)}."
        for conflict in found
    ]
