"""A folder with a dataset's files, wherever they came from."""

import re
from pathlib import Path

from histodg._util.files import digest
from histodg.errors import UserError
from histodg.sources.archives import is_archive, unpack_folder, unpacked
from histodg.sources.folders import is_clutter
from histodg.workspace import Workspace


def is_url(place: str) -> bool:
    return re.match(r"https?://", place) is not None


def download_folder(workspace: Workspace, url: str) -> Path:
    # A folder an address: half a file from one mirror must not be continued from another.
    return workspace.local / "downloads" / digest(url)


def existing(place: str) -> Path:
    path = Path(place).expanduser()
    if not path.exists():
        raise UserError(f"{path} does not exist. Give a folder, an archive or a manifest.")
    return path


def local_copy(workspace: Workspace, path: Path) -> Path:
    """A table or a folder as it is; an archive, or a folder of nothing but archives, unpacked."""
    if path.suffix.lower() == ".parquet":
        raise UserError(f"{path} is one part of a dataset. Give the folder with all of them.")
    if path.is_file():
        return (
            path
            if path.suffix.lower() in (".csv", ".json")
            else unpacked(unpack_folder(workspace), [path])
        )
    children = sorted(child for child in path.iterdir() if not is_clutter(child.name))
    archives = [child for child in children if is_archive(child.name)]
    if archives and not any(child.is_dir() or child.suffix == ".json" for child in children):
        return unpacked(unpack_folder(workspace), archives)
    return path


def find_table(copy: Path, patterns: list[str], what: str) -> Path:
    """The shallowest file that matches the first pattern to match any."""
    if copy.is_file():
        return copy
    for pattern in patterns:
        for depth in range(4):
            found = sorted(
                path
                for path in copy.glob("*/" * depth + pattern)
                if not any(map(is_clutter, path.relative_to(copy).parts))
            )
            if len(found) > 1:
                names = " and ".join(str(path) for path in found[:5])
                raise UserError(f"{what} could be {names}. Give the right one with --from.")
            if found:
                return found[0]
    raise UserError(
        f"{copy} does not hold {what}. Give the dataset's folder or archive with --from."
    )
