"""Saving a sweep's finished experiments in DVC.

`dvc exp run` would start torch twice to find that nothing is left to train. So the outputs up to
the train stage are written into a clone of the workspace, where DVC commits them, runs the later
stages and saves the experiment. A clone takes none of the workspace's locks, so the user can go on
working, and any number of experiments can be recorded at once.
"""

import errno
import os
import shutil
import tempfile
import traceback
from pathlib import Path

from filelock import FileLock

from histodg._util.files import atomic_directory, digest, file_digest, link_or_copy
from histodg._util.git import ensure_identity, git
from histodg._util.progress import say
from histodg.runs.experiments import experiment_names
from histodg.runs.features import export_features
from histodg.runs.record import Plan
from histodg.runs.store import export_plan
from histodg.sweep.ledger import WHOLE_EXPERIMENT, Backlog, Ledger, is_disk_full, one_line
from histodg.sweep.plan import Sweep
from histodg.sweep.work_list import Experiment
from histodg.workspace import Workspace
from histodg.workspace.dvc import save_experiment, untracked_pipeline_files
from histodg.workspace.watched import write_digests


class Recorder:
    """Saves each of a sweep's experiments in DVC, once its runs are finished."""

    def __init__(self, sweep: Sweep, backlog: Backlog) -> None:
        self.sweep, self.backlog, self.workspace = sweep, backlog, backlog.workspace
        recorded = experiment_names(self.workspace.main)
        self.unrecorded = {
            job.experiment.name: job
            for job in backlog.work_list.jobs
            if job.experiment.name not in recorded
        }

    def record_all_finished(self) -> None:
        for name in list(self.unrecorded):
            self.record_if_finished(name)

    def record_if_finished(self, name: str) -> None:
        if (job := self.unrecorded.get(name)) is None or self.backlog.missing(job):
            return
        del self.unrecorded[name]
        experiment, ledger = job.experiment, Ledger(self.workspace, job.experiment)
        try:
            record_experiment(self.workspace, self.sweep, experiment)
        except Exception as error:
            if is_disk_full(error):
                raise OSError(errno.ENOSPC, str(error)) from error
            with (log := ledger.log("experiment")).open("a", encoding="utf-8") as file:
                traceback.print_exc(file=file)
            message = f"Its runs are finished, but DVC has no experiment of them. {one_line(error)}"
            ledger.fail(WHOLE_EXPERIMENT, experiment.title, message, log)
            say(f"{experiment.title} failed: {message}")


def take_snapshot(workspace: Workspace) -> str:
    """Copy the workspace's files, so that later edits do not reach the experiments."""
    root = workspace.root
    tracked = git(root, "ls-files", "-z", "--", ".", ":!metrics")
    listed = [*tracked.split("\0"), *untracked_pipeline_files(workspace)]
    names = sorted(name for name in listed if name and os.path.lexists(root / name))
    # Stages depend on the indexes. Each dataset.json holds the digest of the table beside it.
    indexes = {path.relative_to(root).as_posix() for path in root.glob("data/index/*/[!.]*/*")}
    described = [name for name in indexes if name.endswith(".json")]
    contents = {name: _content(root / name) for name in [*names, *described]}
    snapshot = digest(contents)
    folder = workspace.local / "snapshots" / snapshot
    folder.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(workspace.local / "snapshot.lock"):
        if not folder.is_dir():
            with atomic_directory(folder) as copy:
                for name in [*names, *indexes]:
                    (copy / name).parent.mkdir(parents=True, exist_ok=True)
                    if name in indexes:
                        link_or_copy(root / name, copy / name)
                    elif contents[name] is None:
                        (copy / name).mkdir()
                    else:
                        shutil.copy(root / name, copy / name, follow_symlinks=False)
    return snapshot


def _content(path: Path) -> str | None:
    """Returns a digest or a link's target. A submodule gives None, and stays as it is committed."""
    if path.is_symlink():
        return str(path.readlink())
    return file_digest(path) if path.is_file() else None


def record_experiment(workspace: Workspace, sweep: Sweep, experiment: Experiment) -> None:
    """Saves the experiment, unless another process was first. Every run must be in the store."""
    folder = Ledger(workspace, experiment).folder
    with FileLock(folder / "lock"):
        if experiment.name in experiment_names(workspace.main):
            return
        for leftover in folder.glob("clone-*"):
            shutil.rmtree(leftover, ignore_errors=True)
        with tempfile.TemporaryDirectory(prefix="clone-", dir=folder) as place:
            clone, settings = Workspace(Path(place), workspace.main), sweep.settings_of(experiment)
            shared = ("--quiet", "--shared", "--no-checkout", "--origin=origin")
            git(folder, "clone", *shared, workspace.main, place)
            git(clone.root, "update-ref", "--no-deref", "HEAD", sweep.baseline)
            git(clone.root, "read-tree", "HEAD")
            ensure_identity(clone.root, like=workspace.main)
            snapshot = workspace.local / "snapshots" / sweep.snapshot
            shutil.copytree(snapshot, place, symlinks=True, dirs_exist_ok=True, ignore=_indexes)
            index = clone.index(experiment.dataset).parent
            shutil.copytree(snapshot / index.relative_to(place), index, copy_function=link_or_copy)
            clone.params.write_text(sweep.params_of(experiment), "utf-8")
            write_digests(clone, settings)
            git(clone.root, "add", "--all", "--force", "--", ".", ":!data/index")
            export_features(clone, experiment.features)
            export_plan(clone, Plan(runs=experiment.runs))
            save_experiment(clone, experiment.name, f"{experiment.method} on {experiment.dataset}")


def _indexes(folder: str, names: list[str]) -> list[str]:
    return ["index"] if Path(folder).name == "data" else []
