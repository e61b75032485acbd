"""The workspaces that earlier releases made."""

import tarfile
from pathlib import Path

from histodg.workspace import Workspace

RELEASES = {r: Path(__file__).parent / "stored" / f"release-{r}" for r in ("0.1.0", "815560d")}
STORED = RELEASES["0.1.0"]


def unpack_release(folder, release):
    """Unpack a release's workspace as `folder/study`, with its models beside it."""
    with tarfile.open(RELEASES[release] / "workspace.tar.xz") as archive:
        archive.extractall(folder, filter="data")
    return folder / "study"


def released_workspace(folder, release="0.1.0"):
    return Workspace.at(unpack_release(folder, release))
