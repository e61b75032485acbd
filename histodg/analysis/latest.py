"""The runs that a report shows unless told otherwise: the latest, and all that agree with them."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from histodg._util.progress import counted
from histodg._util.wording import listing
from histodg.analysis.comparability import (
    Constraints,
    Place,
    conflicts,
    root_causes,
    setting_behind,
    where_option,
)
from histodg.analysis.compared import settings_of
from histodg.hyperparameters import Value
from histodg.runs.collection import Batch, Gathered
from histodg.runs.record import RunRecord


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
