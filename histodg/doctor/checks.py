"""Defines the doctor's checks of the environment, the libraries, the workspace and its remote."""

import platform
import shutil
import sys
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from importlib import metadata
from pathlib import Path
from typing import Any, Literal, NamedTuple

from packaging.requirements import Requirement

from histodg._util.git import git
from histodg._util.gpus import gpu_problem
from histodg.errors import UserError
from histodg.workspace import Workspace
from histodg.workspace.dvc import own_default_remote
from histodg.workspace.remote import Remote, refuses_access


class Finding(NamedTuple):
    """Holds the outcome of one check, and what to do about it."""

    level: Literal["ok", "warning", "failed"]
    text: str
    remedy: str = ""


FULL_BYTES = 100e6
LOW_BYTES = 5e9
LEAST_SHARED_BYTES = 1e9


def check_packages() -> Finding:
    """Checks that every dependency is installed in a version that histodg accepts."""
    remedy = "Install histodg again with pip, without --no-deps."
    try:
        own = metadata.distribution("histodg")
    except metadata.PackageNotFoundError:
        return Finding("warning", "histodg runs from a folder, and is not installed", remedy)
    problems = []
    for needed in map(Requirement, own.requires or ()):
        if needed.marker and not needed.marker.evaluate({"extra": ""}):
            continue
        try:
            version = metadata.version(needed.name)
        except metadata.PackageNotFoundError:
            problems.append(f"{needed.name} is missing")
            continue
        if not needed.specifier.contains(version, prereleases=True):
            problems.append(f"{needed.name} is {version}, not {needed.specifier}")
    if problems:
        return Finding("failed", "; ".join(problems), remedy)
    return Finding("ok", f"histodg {own.version} on Python {platform.python_version()}")


def check_path() -> Finding:
    """Checks that the first `python` in PATH is histodg's, since DVC's stages start that one."""
    own, found = Path(sys.executable).parent, shutil.which("python")
    if found and Path(found).parent.resolve() == own.resolve():
        return Finding("ok", f"DVC's stages will run {found}")
    return Finding(
        "warning",
        f"DVC's stages will run {found}, which is not histodg's" if found else "it has no `python`",
        f"Activate the environment, or put {own} first in PATH.",
    )


def check_git() -> Finding:
    try:
        return Finding("ok", git(Path(sys.prefix), "--version").removeprefix("git version "))
    except UserError:
        return Finding("failed", "it is missing or does not run, and DVC needs it", "Install git.")


def check_workspace(workspace: Workspace) -> Finding:
    from histodg.config import load_settings

    try:
        load_settings(workspace.params)
    except UserError as error:
        return Finding("failed", " ".join(str(error).split()), "Mend params.yaml.")
    try:
        git(workspace.root, "var", "GIT_COMMITTER_IDENT")
    except UserError:
        return Finding(
            "warning",
            "git does not know who you are, and every experiment is a commit",
            "Run `git config user.name NAME` and `git config user.email ADDRESS`.",
        )
    return Finding("ok", str(workspace.root))


def check_disk(folder: Path) -> Finding:
    free = shutil.disk_usage(folder).free
    text = f"{free / 1e9:,.1f} GB free in {folder}"
    if free >= LOW_BYTES:
        return Finding("ok", text)
    remedy = "Free some space, or work on another disk. Shards and checkpoints take gigabytes."
    return Finding("failed" if free < FULL_BYTES else "warning", text, remedy)


def check_shared_memory(folder: Path = Path("/dev/shm")) -> Finding:
    """Checks the room through which several GPUs, and very large batches, exchange their data."""
    if not folder.is_dir():
        return Finding("ok", f"this system has no {folder}")
    free = shutil.disk_usage(folder).free
    text = f"{free / 1e6:,.0f} MB free in {folder}"
    if free >= LEAST_SHARED_BYTES:
        return Finding("ok", text)
    remedy = "Training on GPUs may need more. Start a container with --shm-size=8g."
    return Finding("warning", text, remedy)


SYSTEM_LIBRARIES = ("libGL", "libglib", "libgthread", "libxcb")
INSTALL_SYSTEM_LIBRARIES = (
    "Install the system's libraries: `apt install libgl1 libglib2.0-0`, "
    "`dnf install mesa-libGL glib2`, or conda-forge's `libgl` and `libglib`."
)


def _dvc() -> Finding:
    from histodg.workspace.dvc import dvc_version

    return Finding("ok", dvc_version())


def _devices() -> Finding:
    import torch
    import torchvision  # noqa: F401 (fails if it was built for another torch)

    version = f"torch {torch.__version__}"
    if problem := gpu_problem():
        return Finding("failed", *problem)
    if not torch.cuda.is_available():
        if shutil.which("nvidia-smi"):
            return Finding(
                "warning",
                f"{version} sees no GPU, though NVIDIA's driver is installed",
                "Check CUDA_VISIBLE_DEVICES, and that this is a CUDA build of torch.",
            )
        return Finding("ok", f"{version} on the CPU, with no GPU")
    names = []
    for number in range(torch.cuda.device_count()):
        torch.ones(1, device=f"cuda:{number}").add(1).item()
        card = torch.cuda.get_device_properties(number)
        names.append(f"{card.name} ({card.total_memory / 1e9:.0f} GB)")
    return Finding("ok", f"{version} on {', '.join(names)}")


def _opencv() -> Finding:
    import cv2

    return Finding("ok", f"{cv2.__version__}, with the system libraries that it needs")


def _openslide() -> Finding:
    import openslide

    return Finding("ok", openslide.__library_version__)


def _tiatoolbox() -> Finding:
    import tiatoolbox.wsicore.wsireader

    return Finding("ok", tiatoolbox.__version__)


LIBRARIES: dict[str, tuple[Callable[[], Finding], str]] = {
    "DVC": (_dvc, "dvc"),
    "devices": (_devices, "torch torchvision"),
    "OpenCV": (_opencv, "opencv-python"),
    "OpenSlide": (_openslide, "openslide-bin openslide-python"),
    "TIAToolbox": (_tiatoolbox, "tiatoolbox"),
}
"""This gives each library's check, and the packages to reinstall if it fails."""


def reinstall(name: str) -> str:
    return f"Run `pip install --force-reinstall {LIBRARIES[name][1]}`."


def check_library(name: str) -> Finding:
    """Imports and tries a library. Run it in a process of its own, which it may crash."""
    try:
        return LIBRARIES[name][0]()
    except Exception as error:  # a broken import can raise anything
        cause = f"{type(error).__name__}: {error}".strip().splitlines()[0]
        if any(library in cause for library in SYSTEM_LIBRARIES):
            return Finding("failed", cause, INSTALL_SYSTEM_LIBRARIES)
        if name == "TIAToolbox":
            return Finding("failed", cause, f"Mend any failure above first. {reinstall(name)}")
        return Finding("failed", cause, reinstall(name))


def check_remote(root: Path, seconds: float) -> Finding:
    """Checks that the workspace's default remote answers.

    The text of a storage library's or of DVC's error may hold a key, so only its type is shown. A
    thread may be left waiting for the remote, so the process must end with `os._exit`.
    """
    try:
        if not (name := own_default_remote(root)):
            return Finding("ok", "this workspace sets no default remote")
        filesystem, base = Remote(root, name).connect()
    except Exception:
        return Finding(
            "failed",
            "DVC cannot read its settings, or cannot open the remote",
            "Run `dvc status --cloud` for the cause, and mend .dvc/config or .dvc/config.local.",
        )
    check = "Check the connection, and the address that `dvc remote list` shows."
    try:
        ThreadPoolExecutor(1).submit(_list_root, filesystem, base).result(seconds)
    except FileNotFoundError:
        return Finding(
            "warning",
            f"{name!r} is empty or does not exist",
            "Run `dvc push` if it is new. Otherwise check its address, and that it is mounted.",
        )
    except TimeoutError:
        return Finding("failed", f"{name!r} did not answer in {seconds:g} s", check)
    except Exception as error:
        kind = type(error).__name__
        if refuses_access(error):
            remedy = "Set its credentials with `dvc remote modify --local`."
            return Finding("failed", f"{name!r} refuses access ({kind})", remedy)
        return Finding("failed", f"{name!r} cannot be reached ({kind})", check)
    return Finding("ok", f"{name!r} answers")


def _list_root(filesystem: Any, base: str) -> None:
    if filesystem.protocol in ("http", "https"):  # which cannot list
        filesystem.info(base)
    else:
        filesystem.ls(base)
