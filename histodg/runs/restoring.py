"""Restores the run store from experiments, and DVC's cache from the run store.

This machine's stores hold the same files. An output is restored only if they add up to the very
checksum that the experiment recorded.
"""

import hashlib
from collections.abc import Iterable, Iterator, Mapping
from functools import cache
from itertools import chain
from pathlib import Path
from typing import Any

from histodg._util.files import file_digest, write_bytes
from histodg._util.progress import say
from histodg.errors import DamagedFile
from histodg.runs.experiments import Experiments, experiment_commits, locked_outputs
from histodg.runs.features import earlier_exports, exported_files
from histodg.runs.integrity import file_is_whole
from histodg.runs.record import Plan
from histodg.runs.store import Needs, StoredRun, parse_record
from histodg.workspace import Workspace
from histodg.workspace.cache import Cache, folder_md5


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


Files = Mapping[str, Path | bytes]
"""The content of a folder, by relative path."""


def restore_outputs(workspace: Workspace, feature_lists: Iterable[list[str]] = ()) -> int:
    """Restores what the cache lacks, and returns for how many experiments it did.

    `feature_lists` are tried beside those that the embed stage has noted.
    """

    @cache
    def feature_folders() -> list[Files]:
        lists = {tuple(sorted(names)) for names in chain(earlier_exports(workspace), feature_lists)}
        return [exported_files(workspace, names) for names in {(), *lists}]

    dvc_cache, restored = Cache(workspace.main), 0
    for lock, plan in _locks_and_plans(workspace):
        outputs, mended = locked_outputs(lock), False
        # DVC deletes a folder's listing before its files, and it is restored after them.
        lost = {
            path: output
            for path, output in outputs.items()
            if "md5" in output and not dvc_cache.path(output["md5"]).is_file()
        }
        if output := lost.get("metrics/predictions"):
            mended = _restore(dvc_cache, output, _predictions(workspace, plan), link=False)
        if output := lost.get("data/features"):
            mended |= any(_restore(dvc_cache, output, f, link=True) for f in feature_folders())
        restored += mended
    return restored


def _locks_and_plans(workspace: Workspace) -> Iterator[tuple[bytes, Plan]]:
    if not (commits := [commit for _, commit in experiment_commits(workspace.main)]):
        return
    experiments = Experiments(workspace.main)
    locks = list(experiments.read([f"{commit}:dvc.lock" for commit in commits]))
    plans = list(experiments.read([f"{commit}:metrics/runs/plan.json" for commit in commits]))
    for lock, plan in zip(locks, plans, strict=True):
        if lock and plan:
            try:
                yield lock, Plan.parse(plan, "An experiment's plan")
            except DamagedFile:  # `Experiments` has warned of it
                continue


def _predictions(workspace: Workspace, plan: Plan) -> Files:
    paths = {name: StoredRun.of(workspace, key).predictions for name, key in plan.runs.items()}
    return {f"{name}.parquet": path for name, path in paths.items() if path.is_file()}


def _restore(dvc_cache: Cache, output: Mapping[str, Any], files: Files, *, link: bool) -> bool:
    """Adds the files to the cache if they are the output. Sizes rule most out without reading."""
    if (len(files), sum(map(_size, files.values()))) != (output.get("nfiles"), output.get("size")):
        return False
    md5s = {name: _md5(content) for name, content in files.items()}
    if folder_md5(md5s) != output["md5"]:
        return False
    for name, content in files.items():
        dvc_cache.add(md5s[name], content, link=link)
    dvc_cache.add_listing(md5s)
    return True


def _size(content: Path | bytes) -> int:
    return len(content) if isinstance(content, bytes) else content.stat().st_size


def _md5(content: Path | bytes) -> str:
    if isinstance(content, bytes):
        return hashlib.md5(content).hexdigest()
    return file_digest(content, "md5")
