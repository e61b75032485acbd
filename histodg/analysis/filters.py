"""Choosing runs by dataset, method and `--where`."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import replace

from histodg._util.wording import listing
from histodg.analysis.compared import PROTOCOL_FIELDS, value_text
from histodg.analysis.facets import Facet, facets_of
from histodg.analysis.roster import RUN_NAME
from histodg.errors import UserError, unknown
from histodg.hyperparameters import Value
from histodg.runs.collection import Gathered
from histodg.runs.record import RunRecord
from histodg.runs.spec import RunSpec


def as_recorded(name: str, recorded: Collection[str], kind: str) -> str:
    """Finds a method's recorded name. Parts may be in any order and case, and may omit ERM."""
    if name in recorded:
        return name
    alike = [other for other in recorded if _parts(other) == _parts(name)]
    if len(alike) != 1:
        raise unknown(kind, name, sorted(recorded))
    return alike[0]


def _parts(name: str) -> set[str]:
    return {part.strip().lower() for part in name.split("+")} - {"erm"}


def narrow(
    gathered: Gathered,
    datasets: Sequence[str] = (),
    methods: Sequence[str] = (),
    conditions: Sequence[str] = (),
    wanted: Callable[[RunSpec], bool] | None = None,
) -> Gathered:
    """Keep the runs that pass every filter. A condition is `NAME=VALUE` or `NAME!=VALUE`."""
    missing = {name: m.group(1, 2) for name in gathered.missing if (m := RUN_NAME.fullmatch(name))}
    cells = {_cell(run) for run in gathered.records} | set(missing.values())
    for name in datasets:
        if name not in (valid := {dataset for dataset, _ in cells}):
            raise unknown("dataset among the runs,", name, sorted(valid))
    recorded = {method for _, method in cells}
    methods = [as_recorded(name, recorded, "algorithm among the runs,") for name in methods]
    cells = {(d, m) for d, m in cells if _among(d, datasets) and _among(m, methods)}
    records = [run for run in gathered.records if _cell(run) in cells]
    if conditions:
        facets = facets_of(gathered.records)
        for condition in conditions:
            records = _where(records, condition, facets)
    if wanted and records:
        records = [run for run in records if wanted(run.spec)]
        if not records:
            raise UserError(
                "No run has the settings, data and code that params.yaml gives today. Leave out "
                "--current for the latest sweep's runs."
            )
    if conditions or wanted:
        if not records:
            raise UserError("No run passes all these filters. Leave some out.")
        # The settings of a run without a record are not known, only its cell.
        cells = {_cell(run) for run in records}
    reasons = {
        dataset: {method: why for method, why in found.items() if _among(method, methods)}
        for dataset, found in gathered.reasons.items()
    }
    return replace(
        gathered,
        records=records,
        reasons=reasons,
        missing=[name for name, cell in missing.items() if cell in cells],
    )


def _among(name: str, chosen: Sequence[str]) -> bool:
    return not chosen or name in chosen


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
    values = [facet.value(run) for run in records]
    hits = [value is not None and _equal(value, text) for value in values]
    if negated:
        return [run for run, hit in zip(records, hits, strict=True) if not hit]
    if not any(hits):
        found = listing((value_text(value) for value in values if value is not None), 12)
        raise UserError(f"No run has {condition}. They have: {found}.")
    scopes = [(run.spec.dataset, facet.scope(run)) for run in records]
    named = {scope for scope, hit in zip(scopes, hits, strict=True) if hit}
    return [
        run
        for run, value, hit, scope in zip(records, values, hits, scopes, strict=True)
        if hit or value is None or (facet.is_digest and scope not in named)
    ]


def _equal(value: Value, text: str) -> bool:
    if isinstance(value, bool | str):
        return value_text(value).lower() == text.lower()
    try:
        return value == float(text)
    except ValueError:
        return False


def without_repeats(gathered: Gathered) -> Gathered:
    """Count each run once. One that copies another, or scores more checkpoints, stands for both."""
    records = gathered.records
    copied = {(run.spec.method, run.reused_from) for run in records if run.reused_from}
    rescored = {_training(run.spec) for run in records if run.spec.score_every_checkpoint}

    def is_repeated(spec: RunSpec) -> bool:
        if rescored and not spec.score_every_checkpoint and _training(spec) in rescored:
            return True
        return bool(copied) and (spec.method, spec.key) in copied

    present = {run.spec.name for run in records}
    return replace(
        gathered,
        records=[run for run in records if not is_repeated(run.spec)],
        missing=[name for name in gathered.missing if name not in present],
    )


def _training(spec: RunSpec) -> str:
    return spec.model_copy(update={"score_every_checkpoint": False}).key
