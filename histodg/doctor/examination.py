"""Runs the doctor's checks, the risky ones in child processes, and prints their findings."""

import json
import os
import subprocess
import sys
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from operator import call
from pathlib import Path

from histodg.doctor.checks import (
    LIBRARIES,
    Finding,
    check_disk,
    check_git,
    check_library,
    check_packages,
    check_path,
    check_remote,
    check_shared_memory,
    check_workspace,
    reinstall,
)
from histodg.errors import UserError
from histodg.workspace import Workspace


@dataclass(frozen=True)
class Examination:
    """Holds the finding of each of the doctor's checks, by the check's name."""

    findings: dict[str, Finding]

    def __str__(self) -> str:
        return "\n".join(_line(name, found) for name, found in self.findings.items())

    def require_passed(self) -> None:
        """Raises a UserError that names the failed checks, if there are any."""
        failed = [name for name, found in self.findings.items() if found.level == "failed"]
        if failed:
            raise UserError(f"These checks failed: {', '.join(failed)}. Each line names a remedy.")


def examine(
    workspace: Workspace | None,
    *,
    timeout: float = 10,
    folder: Path | None = None,
    on_line: Callable[[str], object] = lambda line: None,
) -> Examination:
    """Runs every check, and passes each finding's line to `on_line` as soon as it is known.

    Free disk space is measured in `folder`, or else in the workspace.
    """
    folder = folder or (workspace.root if workspace else Path.home())
    checks, findings = _checks(workspace, folder, timeout), {}
    with ThreadPoolExecutor(2) as pool:
        for name, found in zip(checks, pool.map(call, checks.values()), strict=True):
            on_line(_line(name, found))
            findings[name] = found
    return Examination(findings)


def _checks(
    workspace: Workspace | None, folder: Path, timeout: float
) -> dict[str, Callable[[], Finding]]:
    checks: dict[str, Callable[[], Finding]] = {
        "packages": check_packages,
        "PATH": check_path,
        "git": check_git,
        **{name: partial(check_library_in_child, name) for name in LIBRARIES},
        "disk": partial(check_disk, folder),
        "/dev/shm": check_shared_memory,
    }
    if workspace is None:
        checks["workspace"] = lambda: Finding("ok", "none here, so no remote was checked")
    else:
        checks["workspace"] = partial(check_workspace, workspace)
        checks["remote"] = partial(check_remote_in_child, workspace.root, timeout)
    return checks


def _line(name: str, found: Finding) -> str:
    line = f"{found.level:<8} {name:<11} {found.text}"
    return f"{line}. {found.remedy}" if found.remedy else line


IMPORT_SECONDS = 180
"""This is long enough for a first import from a network drive."""


def check_library_in_child(name: str) -> Finding:
    return _in_child(["library", name], IMPORT_SECONDS, reinstall(name))


def check_remote_in_child(root: Path, seconds: float) -> Finding:
    remedy = "Run `dvc status --cloud` for the cause."
    return _in_child(["remote", str(root), str(seconds)], IMPORT_SECONDS + seconds, remedy)


def _in_child(arguments: list[str], seconds: float, remedy: str) -> Finding:
    """Runs a check in a child process, so that a crash or a hang is only a finding."""
    # -P: a torch.py in the current folder is not the installation.
    command = [sys.executable, "-P", "-m", __name__, *arguments]
    try:
        done = subprocess.run(
            command, stdin=subprocess.DEVNULL, capture_output=True, timeout=seconds
        )
    except subprocess.TimeoutExpired:
        return Finding("failed", f"the check did not end in {seconds:g} s", remedy)
    if code := done.returncode:
        how = f"signal {-code}" if code < 0 else f"exit code {code}"
        return Finding("failed", f"the check crashed Python with {how}", remedy)
    return Finding(*json.loads(done.stdout.splitlines()[-1]))


if __name__ == "__main__":
    if sys.argv[1] == "library":
        finding = check_library(sys.argv[2])
    else:
        finding = check_remote(Path(sys.argv[2]), float(sys.argv[3]))
    # On a line of its own, whatever a library has printed.
    print(f"\n{json.dumps(finding)}", flush=True)
    os._exit(0)
