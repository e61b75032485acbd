"""Putting experiments' predictions and features back into DVC's cache, after `dvc gc` took them.

This machine's stores hold the same files. An output is restored only if they add up to the very
checksum that the experiment recorded.
"""

import hashlib
from collections.abc import Iterable, Iterator, Mapping
from functools import cache
from itertools import chain
from pathlib import Path
from typing import Any

from histodg._util.files import file_digest
from histodg.errors import DamagedFile
from histodg.runs.experiments import Experiments, experiment_commits, locked_outputs
from histodg.runs.features import earlier_exports, exported_files
from histodg.runs.record import Plan
from histodg.runs.store import StoredRun
from histodg.workspace import Workspace
from histodg.workspace.cache import Cache, folder_md5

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
