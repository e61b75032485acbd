"""Carrying an earlier release's catalog, fingerprints and lock over, so that nothing is rebuilt.

Each step does nothing where it is done. The lock is edited here because `dvc commit` would need
the shards on this machine.
"""

from contextlib import suppress
from pathlib import Path
from typing import Any

from histodg._util.files import file_digest
from histodg._util.outputs import has_marker, write_output
from histodg._util.yaml_text import edit_yaml, read_yaml
from histodg.config import Settings
from histodg.errors import UserError
from histodg.sources.fingerprint import Source
from histodg.sources.listing import write_fingerprint
from histodg.workspace import Workspace
from histodg.workspace.catalog import DEMO, registered, write_catalog
from histodg.workspace.dvc import locked_stages, stage_of
from histodg.workspace.watched import write_digests

_DEFAULT_OUTPUTS = ("inspect/*.png", "diagnosis/*/diagnosis.json", "diagnosis/*/embedding.png")


def mark_outputs(workspace: Workspace) -> None:
    """Mark what `inspect` and `diagnose` wrote into the local folder, so they can replace it."""
    for pattern in _DEFAULT_OUTPUTS:
        for path in workspace.local.glob(pattern):
            if not has_marker(path):
                write_output(path, path.read_bytes(), force=True)


REFERENCE = "data/watched/reference"


def migrate_pipeline(workspace: Workspace, settings: Settings) -> None:
    _rename_demo_stage(workspace)
    _watch_reference(workspace, settings)
    for dataset in registered(workspace):
        _drop_skipped_names(workspace, dataset)


def _rename_demo_stage(workspace: Workspace) -> None:
    """The demo's stage has become one of a list, so that the catalog can leave it out."""
    if "simulate" in locked_stages(workspace):
        with edit_yaml(workspace.data_lock) as lock:
            lock["stages"][stage_of(DEMO)] = lock["stages"].pop("simulate")
    if "simulated" not in read_yaml(workspace.catalog):
        write_catalog(workspace, registered(workspace))


def _watch_reference(workspace: Workspace, settings: Settings) -> None:
    """Normalized shards of release 0.1.0 gain a dependency, which must not count as a change."""
    lacking = [
        name
        for name, stage in locked_stages(workspace).items()
        if name.startswith("normalize@") and all(d["path"] != REFERENCE for d in stage["deps"])
    ]
    if not lacking:
        return
    with suppress(UserError):  # the reference is not on this machine, and the next run says so
        write_digests(workspace, settings)
        with edit_yaml(workspace.data_lock) as lock:
            for name in lacking:
                dependency = {"path": REFERENCE, **_locked(workspace.root / REFERENCE)}
                lock["stages"][name]["deps"].append(dependency)


def _drop_skipped_names(workspace: Workspace, dataset: str) -> None:
    """Fingerprints, which git tracks, used to name the files that were left out."""
    path = workspace.source(dataset)
    if not path.is_file() or not (source := Source.read(path)).skipped:
        return
    before = _locked(path)["md5"]
    write_fingerprint(workspace, source)
    if (stage := stage_of(dataset)) in locked_stages(workspace):
        with edit_yaml(workspace.data_lock) as lock:
            for dependency in lock["stages"][stage]["deps"]:
                if dependency["md5"] == before:  # otherwise the shards were out of date already
                    dependency.update(_locked(path))


def _locked(file: Path) -> dict[str, Any]:
    return {"hash": "md5", "md5": file_digest(file, "md5"), "size": file.stat().st_size}
