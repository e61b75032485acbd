"""CAMELYON17 as WILDS released it (Bandi et al. 2018; Koh et al. 2021)."""

import sys
from pathlib import Path

from histodg.errors import UserError
from histodg.sources.archives import unpack_folder, unpacked
from histodg.sources.bundles.tables import read_bundles
from histodg.sources.entry import Entry
from histodg.sources.manifest import Choices
from histodg.sources.paper.download import RemoteFile, download, download_folder, find_table
from histodg.sources.patch_files import find_patches
from histodg.sources.request import AddRequest, Found
from histodg.sources.table import whole_numbers
from histodg.workspace import Workspace

URL = (
    "https://worksheets.codalab.org/rest/bundles/0xe45e15f39fb54e9d9e919556af67aabe/contents/blob/"
)
PATIENTS_A_CENTRE = 20


def fetch(workspace: Workspace, url: str) -> Path:
    # No checksum is published. The one inside the gzip stream is checked while unpacking.
    archive = RemoteFile("camelyon17.tar.gz", url)
    return unpacked(unpack_folder(workspace), download([archive], download_folder(workspace, url)))


def find(request: AddRequest, copy: Path) -> Found:
    files = sorted(file for depth in range(3) for file in copy.glob("*/" * depth + "*.parquet"))
    if files := [file for file in files if file.stem != "metadata"]:
        return find_patches(request, copy, _read_mirror(request, copy, files), published=True)
    table = find_table(copy, ["metadata.csv", "*metadata*.csv"], "WILDS' metadata.csv")
    return find_patches(request, table, read_metadata(table), published=True)


def _read_mirror(request: AddRequest, copy: Path, files: list[Path]) -> list[Entry]:
    """Mirrors name and number the centres in their own ways, but a patient's number gives it."""
    choices = Choices({"domain": "{patient:d}", "label": "label", "group": "patient_{patient:03d}"})
    paths = [file.relative_to(copy).as_posix() for file in files]
    entries = read_bundles(request.unpack_into, copy, paths, choices)
    for entry in entries:
        entry.domain = sys.intern(f"center_{int(entry.domain) // PATIENTS_A_CENTRE}")
        entry.label = {"0": "non_tumor", "1": "tumor"}.get(entry.label, entry.label)
    return entries


def read_metadata(path: Path) -> list[Entry]:
    entries = []
    columns = ["patient", "node", "x_coord", "y_coord", "tumor", "center"]
    for row, (number, node, x, y, tumor, center) in whole_numbers(path, columns):
        if tumor not in (0, 1):
            raise UserError(f"{path}, row {row}: tumor is {tumor}. It must be 0 or 1.")
        patient = sys.intern(f"patient_{number:03d}")
        slide = f"{patient}_node_{node}"
        file = f"patches/{slide}/patch_{slide}_x_{x}_y_{y}.png"
        label = "tumor" if tumor else "non_tumor"
        entries.append(Entry(file, sys.intern(f"center_{center}"), label, patient, row=row))
    return entries
