"""Taking runs that arrived in experiments into the run store, so that none is trained again."""

from collections.abc import Iterable
from pathlib import Path

from histodg._util.files import write_bytes
from histodg._util.progress import say
from histodg.runs.experiments import Experiments
from histodg.runs.integrity import file_is_whole
from histodg.runs.store import Needs, StoredRun, parse_record
from histodg.workspace import Workspace


def adopt_runs(workspace: Workspace, keys: Iterable[str], needs: Needs | None = None) -> None:
    """Copies these runs from the experiments that hold them, where the store lacks them.

    This also mends a damaged run, and adds predictions that were pulled after their record.
    """
    needs = Needs(metric=needs.metric) if needs else Needs()  # an experiment holds no weights
    stored = {key: StoredRun.of(workspace, key) for key in keys}
    lacking = [
        k for k, run in stored.items() if not (run.predictions.is_file() and run.is_done(needs))
    ]
    if not lacking:
        return
    experiments = Experiments(workspace.main)
    copies = [(key, copy) for key in lacking for copy in experiments.sources.get(key, ())]
    adopted = 0
    for (key, copy), content in zip(
        copies, experiments.read([c.path for _, c in copies]), strict=True
    ):
        record, run = parse_record(content, str(copy)) if content else None, stored[key]
        if content and record and record.spec.key == key and needs.can_select(record):
            with run.claim() as claimed:
                adopted += claimed and _adopt(run, content, experiments.predictions_of(copy), needs)
    if adopted:
        say(f"{adopted:,} runs were finished in other experiments, and are taken from there.")


def _adopt(run: StoredRun, record: bytes, predictions: Path | None, needs: Needs) -> bool:
    """Stores a record only with its own predictions. Returns whether the store lacked the run."""
    was_done = run.is_done(needs)
    if was_done and (run.predictions.is_file() or predictions is None):
        return False
    if predictions is None:
        if run.predictions.is_file():  # damaged, or an earlier release's: training gives new ones
            return False
    elif file_is_whole(predictions):
        write_bytes(run.predictions, predictions.read_bytes())
    else:
        return False
    run.adopted.touch()
    write_bytes(run.record, record)
    run.checkpoint.unlink(missing_ok=True)
    return not was_done
