"""The domain gap that a workspace's runs show: whether a shift does any harm."""

from dataclasses import dataclass, replace

from histodg.analysis.comparison import compare
from histodg.analysis.evidence import read_evidence
from histodg.analysis.filters import without_repeats
from histodg.analysis.gap import Gap
from histodg.analysis.latest import agreeing_with, latest_by_dataset
from histodg.analysis.results import Results
from histodg.config import ReportSettings
from histodg.runs.record import RunSpec
from histodg.shards.index import Description
from histodg.sweep.gather import gather_runs
from histodg.workspace import Workspace

PLAIN = "ERM"


@dataclass(frozen=True)
class ObservedGap:
    gap: Gap
    provisional: bool
    """Whether its interval leaves out some noise, as with one trial."""


def observed_gap(
    workspace: Workspace, data: Description, settings: ReportSettings
) -> ObservedGap | None:
    """Measure the gap of ERM's latest runs on these very shards, if it has an interval.

    Another method's would not do: a stain treatment may have no gap because it works.
    """
    name, gathered = data.info.name, gather_runs(workspace)

    def is_wanted(spec: RunSpec) -> bool:
        here = (spec.dataset, spec.data.fingerprint) == (name, data.fingerprint)
        return (
            here and spec.method == PLAIN and bool(spec.held_out) and not spec.serves_selection_only
        )

    if not (runs := [run for run in gathered.records if is_wanted(run.spec)]):
        return None
    # A sweep over several values of a setting has a cell of ERM for each, and only one is wanted.
    cells = [replace(batch, cells=[cell]) for batch in gathered.batches for cell in batch.cells]
    gathered = replace(gathered, records=runs, missing=[], batches=cells)
    gathered, _ = agreeing_with(gathered, latest_by_dataset(gathered), compared=[])
    usual = settings.model_copy(
        update={"selection": "training-domain", "by": "sample", "ensemble": None}
    )
    results = Results(without_repeats(gathered), usual, cache=workspace.local / "tallies")
    found = compare(results, name, read_evidence(results, name), PLAIN)
    if found.gap and found.gap.drop.on_these_domains:
        return ObservedGap(found.gap, found.limits.provisional)
    return None
