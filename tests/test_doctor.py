"""`histodg doctor` on sound and on broken machines."""

import os
import re
import shutil
import socket
import sys
from types import SimpleNamespace

import pytest
from small import REPOSITORY

from benchmarks.s3 import KEY, SECRET, s3_server
from histodg._util.git import git
from histodg._util.gpus import gpu_problem, require_usable_gpus
from histodg.doctor import checks
from histodg.doctor.checks import check_library
from histodg.doctor.examination import check_remote_in_child
from histodg.errors import UserError

CHECKS = [
    "packages",
    "PATH",
    "git",
    "DVC",
    "devices",
    "OpenCV",
    "OpenSlide",
    "TIAToolbox",
    "disk",
    "/dev/shm",
]
slow = pytest.mark.slow


def findings(output):
    lines = re.findall(r"^(ok|warning|failed) +(\S+) +(.*)$", output, re.MULTILINE)
    return {name: (level, text) for level, name, text in lines}


def set_remote(workspace, url, *settings):
    lines = ["[core]", "remote = lab", "['remote \"lab\"']", f"url = {url}", *settings]
    (workspace.root / ".dvc" / "config.local").write_text("\n".join(lines))


@slow
def test_a_sound_machine_passes_outside_a_workspace(tmp_path, shell):
    (tmp_path / "torch.py").write_text("raise ImportError")
    output = shell("histodg", "doctor", cwd=tmp_path)
    found = findings(output)
    assert list(found) == [*CHECKS, "workspace"] and len(output.splitlines()) == len(found)
    assert "on the CPU" in found["devices"][1] or "sees no GPU" in found["devices"][1]


@slow
def test_broken_libraries_are_each_named_with_a_remedy(workspace, tmp_path, shell):
    broken = {
        "cv2": "raise ImportError('libGL.so.1: cannot open shared object file')",
        "torch": "import os; os.kill(os.getpid(), 9)",
        "openslide": "print('noise', end=''); raise OSError('no libopenslide\\nsecond line')",
    }
    for name, code in broken.items():
        (tmp_path / f"{name}.py").write_text(code)
    workspace.params.write_text("train: {step: 3}")
    first = {"PYTHONPATH": f"{tmp_path}{os.pathsep}{REPOSITORY}"}
    output = shell("histodg", "doctor", env=first, fails=True)

    found = findings(output)
    assert list(found) == [*CHECKS, "workspace", "remote"] and "Traceback" not in output
    assert "apt install libgl1" in found["OpenCV"][1]
    assert re.search("signal 9.*reinstall torch", found["devices"][1])
    assert re.search("no libopenslide. Run.*openslide-bin", found["OpenSlide"][1])
    assert "Did you mean 'train.steps'?" in found["workspace"][1]
    assert "failed: devices, OpenCV, OpenSlide, TIAToolbox, workspace." in output


@slow
def test_help_imports_nothing_heavy(shell):
    output = shell(sys.executable, "-X", "importtime", "-m", "histodg", "--help")
    imported = set(re.findall(r"\| +(\w+)$", output, re.MULTILINE))
    assert "typer" in imported and re.search(r"^ +doctor ", output, re.MULTILINE)
    assert not imported & {"torch", "cv2", "dvc", "numpy", "pandas", "pydantic", "tiatoolbox"}


@slow
def test_a_folder_as_the_remote(workspace, tmp_path):
    set_remote(workspace, tmp_path / "storage")
    assert check_remote_in_child(workspace.root, 60).level == "warning"
    (tmp_path / "storage").mkdir()
    assert check_remote_in_child(workspace.root, 60) == ("ok", "'lab' answers", "")


@slow
def test_a_default_remote_from_outside_the_workspace_is_left_alone(
    workspace, tmp_path, monkeypatch
):
    set_remote(workspace, tmp_path / "storage")
    (workspace.root / ".dvc" / "config.local").rename(tmp_path / "config")
    monkeypatch.setenv("DVC_GLOBAL_CONFIG_DIR", str(tmp_path))
    assert check_remote_in_child(workspace.root, 60) == (
        "ok",
        "this workspace sets no default remote",
        "",
    )


@slow
def test_a_remote_that_answers_is_silent_or_is_misconfigured_never_shows_its_keys(workspace):
    def examine(url, seconds, *more):
        keys = (f"access_key_id = {KEY}", f"secret_access_key = {SECRET}", "region = us-east-1")
        set_remote(workspace, f"s3://{server.bucket}", f"endpointurl = {url}", *keys, *more)
        finding = check_remote_in_child(workspace.root, seconds)
        assert KEY not in str(finding) and SECRET not in str(finding)
        return f"{finding.level}: {finding.text}"

    with s3_server() as server, socket.socket() as silent:
        assert examine(server.url, 300) == "ok: 'lab' answers"
        assert "failed: DVC cannot read" in examine(server.url, 300, f"session_token {SECRET}")
        silent.bind(("127.0.0.1", 0))
        silent.listen()
        url = f"http://127.0.0.1:{silent.getsockname()[1]}"
        assert examine(url, 1) == "failed: 'lab' did not answer in 1 s"


@pytest.mark.parametrize(("free", "level"), [(1e6, "failed"), (1e9, "warning"), (1e11, "ok")])
def test_free_disk(tmp_path, monkeypatch, free, level):
    monkeypatch.setattr(shutil, "disk_usage", lambda folder: SimpleNamespace(free=free))
    assert checks.check_disk(tmp_path).level == level


def test_missing_and_outdated_packages_are_named(tmp_path, monkeypatch):
    needs = ["numpy>=999", "not-there", "typer", "unneeded; extra == 'dev'"]
    (tmp_path / "histodg-9.dist-info").mkdir()
    (tmp_path / "histodg-9.dist-info" / "METADATA").write_text(
        "Name: histodg\nVersion: 9\n" + "".join(f"Requires-Dist: {need}\n" for need in needs)
    )
    monkeypatch.syspath_prepend(tmp_path)
    level, text, _ = checks.check_packages()
    assert level == "failed"
    assert re.fullmatch(r"numpy is \S+, not >=999; not-there is missing", text)


def test_a_path_without_the_environment_or_git(tmp_path, monkeypatch):
    assert (checks.check_path().level, checks.check_git().level) == ("ok", "ok")
    monkeypatch.setenv("PATH", str(tmp_path))
    assert (checks.check_path().level, checks.check_git().level) == ("warning", "failed")


def test_a_clone_without_a_git_identity_is_warned_of(workspace):
    assert checks.check_workspace(workspace).level == "ok"
    git(workspace.root, "config", "user.name", "")
    assert "git config user.name" in checks.check_workspace(workspace).remedy


CUDA_13 = ["sm_75", "sm_80", "sm_86", "sm_90", "sm_100", "sm_120", "compute_120"]
CUDA_12 = ["sm_50", "sm_60", "sm_70", "sm_75", "sm_80", "sm_86", "sm_90a"]


@pytest.mark.parametrize(
    ("cuda", "starts", "card", "remedy"),
    [
        ("13.0", True, (7, 0), r"no kernels for GPU 1, Card \(sm_70\).*\+cu126"),
        ("13.0", False, (8, 0), r"update the driver, or install.*\+cu126"),
        ("12.6", True, (12, 0), r"\+cu130"),
        ("12.6", True, (3, 7), "No build supports it"),
        ("12.6", True, (7, 0), None),
        ("13.0", True, (8, 9), None),
        ("13.0", True, (13, 0), None),
        ("13.0", False, None, None),
    ],
)
def test_a_gpu_that_torch_cannot_use_names_the_build(monkeypatch, cuda, starts, card, remedy):
    import torch

    pretend = {
        "device_count": lambda: 2 if card else 0,
        "is_available": lambda: starts,
        "get_arch_list": lambda: CUDA_13 if cuda == "13.0" else CUDA_12,
        "get_device_capability": lambda number: [(8, 0), card][number],
        "get_device_name": lambda number: "Card",
    }
    monkeypatch.setattr(torch.version, "cuda", cuda)
    for name, answer in pretend.items():
        monkeypatch.setattr(torch.cuda, name, answer)
    if remedy is None:
        assert gpu_problem() is None
        return
    with pytest.raises(UserError, match=remedy):
        require_usable_gpus()
    assert check_library("devices") == ("failed", *gpu_problem())
