"""The only module that speaks to DVC.

It uses DVC's commands and its lock files. Streaming also needs DVC's settings and a remote's file
system, which no public API gives: those internals are in `dvc_config` and `open_remote`.
"""

import errno
import json
import os
import re
import subprocess
import sys
import tempfile
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from histodg._util.git import git
from histodg._util.yaml_text import read_yaml
from histodg.dataset import SMALL_SUFFIX
from histodg.errors import UserError
from histodg.workspace.catalog import DEMO, is_demo, stage_demo
from histodg.workspace.paths import ORIGINAL, Workspace

UNBUILT = "not run yet"
"""The command that a lock file gives for a stage whose entry only holds its place."""

# The `dvc` program, called for each command: starting it takes longer than most of them.
_SEVERAL = """
import gc, importlib.metadata, json, subprocess, sys
gc.set_threshold(100_000)
(program,) = importlib.metadata.distribution("dvc").entry_points.select(group="console_scripts")
for command in json.loads(sys.argv[1]):
    if code := (subprocess.call if command[0] == "git" else program.load())(command):
        sys.exit(code)
gc.freeze()
"""


def stage_environment() -> dict[str, str]:
    """Returns an environment in which the `python` that stages call is this one."""
    return {**os.environ, "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}


def _process_for(*commands: Sequence[str]) -> list[str]:
    return [sys.executable, "-P", "-c", _SEVERAL, json.dumps(commands)]


def run_dvc(
    workspace: Workspace,
    *arguments: str,
    required: bool = True,
    failure: str = "The shards are not ready",
) -> None:
    """Runs DVC with its errors and its stages' messages in view, but not its advice."""
    command = _process_for(arguments)
    environment = {**stage_environment(), "DVC_ROOT": str(workspace.main)}
    done = subprocess.run(command, cwd=workspace.root, env=environment, stdout=subprocess.DEVNULL)
    if done.returncode and required:
        raise UserError(
            f"{failure}: `dvc {arguments[0]}` failed with the error above. "
            "Mend that, and run the same command again."
        )


def ask_dvc(root: Path, *commands: Sequence[str], **variables: str) -> str:
    """Run commands of DVC or git out of view, up to the first that fails. Returns their output."""
    # Not a pipe, which the queue's workers would inherit and keep open.
    with tempfile.TemporaryFile("w+", errors="replace") as file:
        process = subprocess.Popen(
            _process_for(*commands),
            cwd=root,
            env={**stage_environment(), **variables},
            stdin=subprocess.DEVNULL,
            stdout=file,
            stderr=file,
            # Ctrl-C must not reach the queue's workers.
            start_new_session=True,
        )
        # Left to finish also then, since DVC may have the user's edits stashed.
        code = process.wait()
        file.seek(0)
        output = file.read()
    if not code:
        return output
    if re.search(f"{os.strerror(errno.ENOSPC)}|The disk is full", output):
        raise OSError(errno.ENOSPC, output)
    causes = re.findall(r"^error: (.*)", output, re.MULTILINE | re.IGNORECASE)
    raise UserError(f"DVC failed: {' '.join(causes)}\n{output}".strip())


# Stages and lock files


def stage_of(dataset: str, variant: str = ORIGINAL) -> str:
    """Returns the stage of data/dvc.yaml that makes these shards."""
    if variant != ORIGINAL:
        return f"normalize@{dataset}-{variant}"
    if dataset.endswith(SMALL_SUFFIX):
        return f"subsample@{dataset.removesuffix(SMALL_SUFFIX)}"
    return f"simulate@{DEMO}" if dataset == DEMO else f"pack@{dataset}"


def locked_stages(workspace: Workspace) -> dict[str, Any]:
    """Returns what DVC recorded of the data stages that have run."""
    entries = lock_entries(workspace.data_lock)
    return {name: stage for name, stage in entries.items() if stage.get("cmd") != UNBUILT}


def lock_entries(lock: Path) -> dict[str, Any]:
    """Reads a lock file, which DVC rewrites in place, so that a crash can cut it short."""
    try:
        content = (read_yaml(lock) if lock.is_file() else None) or {}
    except UserError:
        content = None
    stages = content.get("stages", {}) if isinstance(content, dict) else None
    if not isinstance(stages, dict) or not all(map(_is_whole, stages.values())):
        raise UserError(
            f"{lock} is damaged. Restore it with `git restore data/dvc.lock` or delete it, and run "
            "the same command again."
        )
    return stages


def _is_whole(stage: object) -> bool:
    if not isinstance(stage, dict) or not isinstance(stage.get("outs"), list):
        return False
    return all(isinstance(output, dict) and output.get("md5") for output in stage["outs"])


def build_shards(
    workspace: Workspace, variants: Iterable[tuple[str, str]], stream: bool = False
) -> None:
    """Bring these (dataset, variant) pairs up to date.

    With `stream`, shards that are locked and not here stay in the remote: only their index comes.
    """
    from filelock import FileLock

    variants = list(variants)
    indexes = {stage_of(*variant): workspace.index(*variant) for variant in variants}
    targets = [f"data/dvc.yaml:{stage}" for stage in indexes]
    workspace.local.mkdir(exist_ok=True)
    # DVC would refuse a second command instead of making it wait.
    with FileLock(workspace.local / "data.lock"):
        if not lock_entries(workspace.data_lock):
            workspace.data_lock.unlink(missing_ok=True)  # DVC refuses an empty one
        if any(is_demo(dataset) for dataset, _ in variants):
            stage_demo(workspace)
        locked = locked_stages(workspace)
        if stream and default_remote(workspace.main):
            absent = [str(i) for s, i in indexes.items() if s in locked and not any(i.glob("*"))]
            if absent:
                run_dvc(workspace, "pull", *absent, required=False)
            run_dvc(workspace, "repro", "--allow-missing", *targets)
            if all(any(index.glob("*")) for index in indexes.values()):
                return
        run_dvc(workspace, "repro", *targets)


def reproduce(workspace: Workspace) -> None:
    """Brings every stage of dvc.yaml up to date. Shards that are in the remote stay there."""
    streaming = ["--allow-missing"] if default_remote(workspace.main) else []
    run_dvc(workspace, "repro", *streaming, failure="The model is not ready")


def untracked_pipeline_files(workspace: Workspace) -> list[str]:
    """Returns the untracked files that an experiment cannot be repeated without."""
    places = ("dvc.yaml", "stages", "plugins", "data/dvc.*", "data/sources", "data/watched")
    listed = git(workspace.root, "ls-files", "-z", "--others", "--exclude-standard", "--", *places)
    return [name for name in listed.split("\0") if name]


# Experiments


def save_experiment(checkout: Workspace, name: str, message: str) -> None:
    """Saves a clone, whose stages up to `train` have their outputs, in the main repository."""
    (checkout.root / ".dvc" / "tmp").mkdir(exist_ok=True)
    # A link, since DVC cannot write a path with accents into its settings.
    (cache := cache_folder(checkout.main)).mkdir(parents=True, exist_ok=True)
    (checkout.root / ".dvc" / "tmp" / "cache").symlink_to(cache)
    config = "[cache]\ndir = tmp/cache\n"
    if dvc_config(checkout.main)["cache"].get("shared"):
        config += "shared = group\n"
    (checkout.root / ".dvc" / "config.local").write_text(config)
    stages = read_yaml(checkout.root / "dvc.yaml")["stages"]
    done = [stage for stage in ("check", "watch", "embed", "train") if stage in stages]
    later = [["repro", "--no-run-cache", "--single-item", "report"]]
    if stages.keys() - {"fit"} != {*done, "report"}:
        # Only DVC knows which of the user's own stages follow. That takes a second longer.
        later = [["commit", "--force", *done], ["repro", "--no-run-cache", "--downstream", "train"]]
    ask_dvc(
        checkout.root,
        *later,
        ["git", "add", "--all"],
        ["exp", "save", "--name", name, "--message", message, *done],
        DVC_ROOT=str(checkout.main),
        DVC_SITE_CACHE_DIR=str(checkout.root / ".dvc" / "tmp" / "site"),
        DVC_EXP_AUTO_PUSH="false",
        DVC_STUDIO_OFFLINE="true",
    )
    _push_experiment(checkout.root, name, message)


def _push_experiment(clone: Path, name: str, message: str) -> None:
    """Pushes an experiment without the file of arguments that `dvc exp save` commits with it.

    That file holds the clone's absolute path. Plain git is also much faster than `dvc exp push`.
    """
    reference = git(clone, "for-each-ref", "--format=%(refname)", f"refs/exps/*/*/{name}")
    git(clone, "read-tree", reference)
    git(clone, "update-index", "--force-remove", ".dvc/tmp/repro.dat")
    tree = git(clone, "write-tree")
    commit = git(clone, "commit-tree", "-p", f"{reference}^", "-m", message, tree)
    git(clone, "push", "--no-verify", "origin", f"{commit}:{reference}")


# The queue


@dataclass(frozen=True)
class Task:
    commit: str
    """The start of the id of the commit that holds its files."""
    name: str
    state: str
    """queued, running, success or failed; or dead, which DVC takes for running."""


def queue_tasks(workspace: Workspace) -> list[Task]:
    if not (workspace.main / ".dvc" / "tmp" / "exps" / "celery").is_dir():
        return []
    before = queue_workers(workspace)
    # Twice: DVC lists the running tasks and then the queued, and misses one that starts in between.
    text = ask_dvc(workspace.main, ["queue", "status"], ["queue", "status"], COLUMNS="1000")
    # A worker without a task is between two, and either may be any of those that seem to run.
    busy = [*before, *queue_workers(workspace)]
    latest = {}
    for commit, name, state in re.findall(r"^([0-9a-f]{7}) +(\S+) .* (\w+) *$", text, re.MULTILINE):
        dead = state == "Running" and all(task and commit not in task for task in busy)
        latest[commit, name] = Task(commit, name, "dead" if dead else state.lower())
    return list(latest.values())


def queue_workers(workspace: Workspace) -> list[str]:
    """Returns the command line of each live worker's task. DVC's own count fails under load."""
    import psutil

    workers = {}
    for process in psutil.process_iter(["cmdline"]):
        if "queue-worker" in " ".join(process.info["cmdline"] or ()):  # celery may retitle it
            with suppress(psutil.Error):
                if Path(process.cwd()).is_relative_to(workspace.main):
                    workers[process.pid] = [" ".join(c.cmdline()) for c in process.children()]
    return [" ".join(line for line in lines if "exec-run" in line) for lines in workers.values()]


def enqueue(workspace: Workspace, name: str, overrides: Sequence[str]) -> None:
    options = [f"--set-param={override}" for override in overrides]
    if default_remote(workspace.main):
        options.append("--allow-missing")  # shards that are not here are streamed
    ask_dvc(workspace.main, ["exp", "run", "--queue", "--name", name, *options])


def start_queue(workspace: Workspace, workers: int) -> None:
    ask_dvc(workspace.main, ["queue", "start", "--jobs", str(workers)])


def clear_tasks(workspace: Workspace, tasks: Sequence[Task]) -> None:
    """Remove tasks that are not running. What a dead one's worker left running is ended."""
    for task in (task for task in tasks if task.state == "dead"):
        # The first kill ends what is left, and the second then marks the task as failed.
        for _ in range(2):
            with suppress(UserError):
                ask_dvc(workspace.main, ["queue", "kill", "--force", task.commit])
    if tasks:
        ask_dvc(workspace.main, ["queue", "remove", *(task.commit for task in tasks)])


# Settings and remotes


def dvc_version() -> str:
    """Returns DVC's version, after loading enough of it for a broken installation to show."""
    import dvc.api

    return str(dvc.__version__)


def dvc_config(root: Path, level: str | None = None) -> dict[str, Any]:
    """Returns DVC's settings of one level, or by default those of all levels merged."""
    from dvc.config import Config, ConfigError

    try:
        config = Config(str(root / ".dvc"))
        return dict(config.load_one(level) if level else config)
    except ConfigError as error:
        raise UserError(f"DVC cannot read its settings: {error}") from None


def cache_folder(root: Path) -> Path:
    with suppress(ImportError):  # training on local shards needs no DVC
        if configured := dvc_config(root)["cache"].get("dir"):
            return Path(configured)
    return root / ".dvc" / "cache"


def default_remote(root: Path) -> str | None:
    with suppress(ImportError):
        return dvc_config(root)["core"].get("remote") or None
    return None


def own_default_remote(root: Path) -> str | None:
    """Returns the default remote, unless it comes from settings that other projects share."""
    names = (dvc_config(root, level)["core"].get("remote") for level in ("local", "repo"))
    return next(filter(None, names), None)


def open_remote(root: Path, name: str) -> tuple[Any, str]:
    """Returns DVC's file system, and the remote's path in it."""
    from dvc.exceptions import DvcException
    from dvc.fs import get_cloud_fs

    try:
        kind, options, base = get_cloud_fs(dvc_config(root), name=name)
        filesystem = kind(**options)
    except (DvcException, ImportError) as error:
        raise UserError(f"DVC cannot open the remote {name!r}: {error}") from None
    if filesystem.version_aware or options.get("worktree"):
        raise UserError(
            f"The remote {name!r} uses cloud versioning, and cannot be streamed from. "
            "Fetch the shards with `dvc pull`."
        )
    if filesystem.protocol == "s3":
        # The retries of s3fs and botocore multiply, and would hang for minutes on a dead server.
        filesystem.fs_args.setdefault("config_kwargs", {})["retries"] = {"total_max_attempts": 1}
        filesystem.fs.retries = 1
    return filesystem, base
