"""Keeps runs of different data, protocols or versions out of one table."""

import shlex
from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from functools import cached_property

from histodg._util.progress import counted
from histodg._util.wording import listing
from histodg.analysis.compared import (
    PROTOCOL_FIELDS,
    SSL_WEIGHTS,
    setting_of,
    settings_of,
    value_text,
)
from histodg.analysis.facets import facets_of
from histodg.errors import UserError
from histodg.hyperparameters import Value
from histodg.runs.collection import Batch, Gathered
from histodg.runs.record import RunRecord
from histodg.runs.spec import RunSpec

FOLLOWS = {
    "backbone": ("hparams.*",),
    "frozen": ("eval_every", "views", "hparams.*"),
    "steps": ("eval_every", "hparams.*warmup_steps"),
    "split_by": ("code.splits",),
    "validation_fraction": ("code.splits",),
    "data": (
        "code.splits",
        "data.*",
        "folds",
    ),
    "domains": ("folds",),
    "weights": ("version",),
}
"""This maps a facet to the patterns of the other facets that change with it."""

MOST_CONFLICTS, MOST_GROUPS = 3, 4

_SETTING_OF = {field: setting for setting, field in PROTOCOL_FIELDS.items()}

Place = tuple[str, str, Hashable]
"""A dataset, a facet's name and a scope. All runs that have a value there must have the same."""


class Constraints:
    """What each of these runs fixes for the others in its table.

    The rows that differ in a `compared` setting may also differ in what follows from it.
    """

    def __init__(self, records: Sequence[RunRecord], compared: Sequence[str] = ()) -> None:
        self.facets = facets_of(records)
        self._apart = {
            name: [setting for setting in compared if _changes_with(name, _facet_of(setting))]
            for name in self.facets
        }

    def of(self, run: RunRecord) -> Iterator[tuple[Place, Value]]:
        spec = run.spec
        for name, facet in self.facets.items():
            if (value := facet.value(run)) is not None:
                scope = facet.scope(run)
                if settings := self._apart[name]:
                    scope = scope, *(setting_of(spec, setting) for setting in settings)
                yield (spec.dataset, name, scope), value


def _facet_of(setting: str) -> str:
    return "weights" if setting == SSL_WEIGHTS else PROTOCOL_FIELDS.get(setting, setting)


def _changes_with(name: str, other: str) -> bool:
    return any(fnmatchcase(name, pattern) for pattern in (other, *FOLLOWS.get(other, ())))


def setting_behind(facet: str) -> str | None:
    """The setting for `--compare` that sets a facet, if there is one."""
    return facet if facet.startswith("hparams.") else _SETTING_OF.get(facet)


def root_causes(facets: Iterable[str]) -> list[str]:
    """The facets that do not merely follow from another of them."""
    names = list(dict.fromkeys(facets))
    return [n for n in names if not any(n != other and _changes_with(n, other) for other in names)]


def where_option(facet: str, value: Value) -> str:
    return f"--where {shlex.quote(f'{facet}={value_text(value)}')}"


@dataclass(frozen=True)
class Conflict:
    name: str
    meaning: str
    groups: dict[str, list[RunSpec]]
    """This groups the runs by value, with the largest group first."""

    @property
    def datasets(self) -> set[str]:
        return {spec.dataset for specs in self.groups.values() for spec in specs}

    def describe(self) -> str:
        lines = [f"Different {self.meaning}:"]
        for value, specs in list(self.groups.items())[:MOST_GROUPS]:
            lines.append(
                f"  {where_option(self.name, value)}  {counted(len(specs), 'run')} of "
                f"{listing((spec.method for spec in specs), 4)} "
                f"on {listing((spec.dataset for spec in specs), 4)}"
            )
        if len(self.groups) > MOST_GROUPS:
            lines.append(f"  and {counted(len(self.groups) - MOST_GROUPS, 'smaller group')}")
        if setting := setting_behind(self.name):
            lines.append(f"  --compare {setting}  gives each value rows of its own")
        return "\n".join(lines)


def conflicts(records: Sequence[RunRecord], compared: Sequence[str] = ()) -> list[Conflict]:
    constraints = Constraints(records, compared)
    places: dict[Place, dict[Value, list[RunSpec]]] = defaultdict(lambda: defaultdict(list))
    for run in records:
        for place, value in constraints.of(run):
            places[place][value].append(run.spec)
    groups: dict[str, dict[str, list[RunSpec]]] = defaultdict(lambda: defaultdict(list))
    for (_, name, _), by_value in places.items():
        if len(by_value) > 1:
            for value, specs in by_value.items():
                groups[name][value_text(value)] += specs
    return [
        Conflict(name, facet.meaning, dict(sorted(groups[name].items(), key=lambda g: -len(g[1]))))
        for name, facet in constraints.facets.items()
        if name in groups
    ]


def check_comparable(
    records: Sequence[RunRecord], *, mix: bool, compared: Sequence[str] = ()
) -> dict[str, str]:
    """Refuse runs that differ. If told to mix them, return how they differ on each dataset."""
    found = conflicts(records, compared)
    if found and not mix:
        shown = _causes(found)
        raise UserError(
            "These runs do not belong in one table.\n"
            + "".join(f"{conflict.describe()}\n" for conflict in shown[:MOST_CONFLICTS])
            + "Keep one group with its --where, or those that match params.yaml with --current. "
            "--mix shows them all, without a verdict."
        )
    datasets = sorted({dataset for conflict in found for dataset in conflict.datasets})
    return {
        dataset: "; ".join(
            f"different {conflict.meaning}: {listing(conflict.groups, MOST_GROUPS)}"
            for conflict in _causes([c for c in found if dataset in c.datasets])
        )
        for dataset in datasets
    }


def _causes(found: list[Conflict]) -> list[Conflict]:
    names = root_causes(conflict.name for conflict in found)
    return [conflict for conflict in found if conflict.name in names]


@dataclass(frozen=True)
class Latest:
    """The latest batch that has runs on a dataset."""

    batch: Batch
    runs: list[RunRecord]

    @cached_property
    def varied(self) -> list[str]:
        """The settings that it was asked to vary, and those whose defaults changed with them."""
        firsts = [run.spec for run in self.runs if run.spec.draw == 0]
        asked = [
            setting
            for setting in self.batch.varied
            if len({tuple(settings_of(spec, [setting]).items()) for spec in firsts} - {()}) > 1
        ]
        if not asked:
            return []
        others = [conflict.name for conflict in conflicts(self.runs, asked)]
        # Another backbone may be fine-tuned and not frozen, and that takes other steps.
        followed = (setting_behind(name) for name in others if name in ("frozen", "steps"))
        return [*asked, *filter(None, followed)]


def latest_by_dataset(gathered: Gathered) -> dict[str, Latest]:
    """The dataset of the latest batch comes first."""
    by_key = {run.spec.key: run for run in gathered.records}
    latest: dict[str, Latest] = {}
    for batch in gathered.batches:
        for run in (by_key[key] for key in batch.keys if key in by_key):
            found = latest.setdefault(run.spec.dataset, Latest(batch, []))
            if found.batch is batch:
                found.runs.append(run)
    return latest


def agreeing_with(
    gathered: Gathered, latest: dict[str, Latest], compared: Sequence[str]
) -> tuple[Gathered, list[str]]:
    """Keep the latest runs and the earlier ones that agree with them. Notices name the others.

    From the later to the earlier, a method's runs in one batch join the table together or not at
    all, because a single run may agree only for lack of a counterpart.
    """
    constraints = Constraints(gathered.records, compared)
    waiting = {run.spec.key: run for run in gathered.records}
    kept = [waiting.pop(run.spec.key) for found in latest.values() for run in found.runs]
    if not waiting:
        return gathered, []
    agreed = {place: value for run in kept for place, value in constraints.of(run)}
    differences: dict[str, dict[str, Value]] = {}
    for cell in (cell for batch in gathered.batches for cell in batch.cells):
        keys = [key for key in cell.values() if key in waiting]
        wanted: dict[Place, Value] = {}
        differing: dict[str, Value] = {}
        for key in keys:
            for place, value in constraints.of(waiting[key]):
                if value != agreed.get(place, wanted.setdefault(place, value)):
                    differing.setdefault(place[1], value)
        if differing:
            differences.setdefault(waiting[keys[0]].spec.dataset, differing)
        else:
            agreed |= wanted
            kept += [waiting.pop(key) for key in keys]

    left_out: dict[str, list[RunRecord]] = defaultdict(list)
    for run in waiting.values():
        left_out[run.spec.dataset].append(run)
    notices = [_notice(name, runs, differences[name]) for name, runs in left_out.items()]
    return replace(gathered, records=sorted(kept, key=lambda run: run.spec.name)), notices


def _notice(dataset: str, runs: list[RunRecord], differing: dict[str, Value]) -> str:
    """`differing` holds the values in which the latest of these runs differ from the table's."""
    causes = root_causes(differing)
    methods = listing(sorted(run.spec.method for run in runs), 4)
    settings = [setting_behind(name) for name in causes]
    if all(settings):
        options = " ".join(f"--compare {setting}" for setting in settings)
        remedy = f"`{options}` shows them beside these."
    else:
        remedy = f"`{where_option(causes[0], differing[causes[0]])}` shows them instead."
    return (
        f"Left out: {counted(len(runs), 'earlier run')} of {methods} on {dataset}, with other "
        f"{listing(causes, 4)}. {remedy}"
    )
