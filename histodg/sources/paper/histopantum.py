"""HISTOPANTUM (Zamanitajeddin et al. 2024): tiles of TCGA slides of four organs."""

from pathlib import Path

from histodg._util.progress import counted, say
from histodg.errors import UserError
from histodg.sources.archives import is_archive, unpack_folder, unpacked
from histodg.sources.entry import Entry
from histodg.sources.folders import is_image, walk
from histodg.sources.names import class_name
from histodg.sources.paper.download import download, download_folder, zenodo_files
from histodg.sources.patch_files import find_patches
from histodg.sources.request import AddRequest, Found
from histodg.workspace import Workspace

URL = "https://zenodo.org/api/records/14555794"

_ORGANS = {"colo": "colon", "ovar": "ovarian", "stomach": "stomach", "uter": "uterus"}
_LAYOUT = "<colon, ovarian, stomach or uterus>/<tumour or non-tumour>/"


def fetch(workspace: Workspace, url: str) -> Path:
    archives = [file for file in zenodo_files(url) if is_archive(file.name)]
    if not archives:
        raise UserError(f"{url} lists no zip or tar file. Give a local copy with --from.")
    return unpacked(unpack_folder(workspace), download(archives, download_folder(workspace, url)))


def find(request: AddRequest, copy: Path) -> Found:
    entries, stray = [], []
    for path in filter(is_image, walk(copy) if copy.is_dir() else []):
        folders = [class_name(name) for name in reversed(path.split("/")[:-1])]
        # The organ may be named by the archive alone, as in colon.zip/tumour/.
        domain = next((d for name in folders for key, d in _ORGANS.items() if key in name), None)
        label = next((name for name in folders if name in ("tumor", "non_tumor")), None)
        if domain and label:
            entries.append(Entry(path, domain, label))
        else:
            stray.append(path)
    if not entries:
        raise UserError(f"{copy} has no images in {_LAYOUT}. Give HISTOPANTUM's with --from.")
    if stray:
        say(f"warning: Ignored {counted(len(stray), 'image')} outside {_LAYOUT}, as {stray[0]}.")
    return find_patches(request, copy, entries, published=True)
