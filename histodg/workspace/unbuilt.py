"""Lock entries for stages that have not run, so that a bare `dvc pull` or `dvc checkout` passes.

DVC fails on an output that its lock file lacks. Such an entry gives an empty folder for each
output, and a command that differs from the stage's, so DVC still runs the stage when it is needed.
"""

from pathlib import Path

from histodg._util.files import write_text
from histodg._util.yaml_text import edit_yaml, read_yaml
from histodg.errors import UserError
from histodg.workspace.cache import Cache, folder_md5
from histodg.workspace.catalog import staged_datasets
from histodg.workspace.dvc import UNBUILT, lock_entries, stage_of
from histodg.workspace.paths import ORIGINAL, Workspace

EXPERIMENT_OUTPUTS = {"embed": ["data/features"], "train": ["metrics/predictions"]}


def mark_unbuilt(workspace: Workspace) -> list[str]:
    """Gives an entry to each stage that lacks one. Returns the names of the lock files."""
    shards = read_yaml(workspace.params).get("shards") or {}
    data_outputs = {"empty": ["index/_empty"]}
    for dataset in staged_datasets(workspace):
        for variant in (ORIGINAL, *(shards.get("variants") or ())):
            outputs = [f"data/{kind}/{dataset}/{variant}" for kind in ("shards", "index")]
            data_outputs[stage_of(dataset, variant)] = outputs
    Cache(workspace.main).add_listing({})
    locks = {"dvc.lock": EXPERIMENT_OUTPUTS, "data/dvc.lock": data_outputs}
    for name, stages in locks.items():
        _add_entries(workspace.root / name, stages)
    return list(locks)


def _add_entries(lock: Path, stages: dict[str, list[str]]) -> None:
    try:
        held = lock_entries(lock)
    except UserError:  # the commands that need a damaged lock say how to restore it
        return
    if stages.keys() <= held.keys():
        return
    if not held:
        write_text(lock, "schema: '2.0'\n")
    empty = {"hash": "md5", "md5": folder_md5({}), "size": 0, "nfiles": 0}
    with edit_yaml(lock) as document:
        entries = document.setdefault("stages", {})
        for stage, paths in stages.items():
            if stage not in entries:
                outputs = [{"path": path, **empty} for path in paths]
                entries[stage] = {"cmd": UNBUILT, "outs": outputs}
