"""Tells the slides and feature files in a folder from its patches, previews and results."""

from collections import defaultdict
from contextlib import suppress
from functools import cache
from pathlib import Path

from histodg._util.outputs import MARKERS, is_own_output
from histodg.sources.bags.feature_files import is_feature_file
from histodg.sources.bags.namesakes import Namesakes
from histodg.sources.bags.slide_names import is_slide_file, is_tiff, without_suffix
from histodg.sources.folders import is_image, walk
from histodg.sources.images import Unreadable
from histodg.sources.request import ReadRequest
from histodg.sources.slides.slide_files import is_dicom, series_of, slide_files


def input_files(folder: Path) -> list[str]:
    """List every file below a folder, except results that histodg wrote, such as heat maps."""

    @cache
    def has_results(below: str) -> bool:
        return (folder / below / MARKERS).is_dir()

    return [
        path
        for path in walk(folder)
        if not (has_results(path.rpartition("/")[0]) and is_own_output(folder / path))
    ]


def is_slide(path: Path) -> bool:
    """Whether a file is a whole slide, by its name or by its content."""
    import openslide

    if is_slide_file(path.name) or is_dicom(path):
        return True
    return openslide.OpenSlide.detect_format(path) is not None


def slides_among(request: ReadRequest, folder: Path, paths: list[str]) -> list[str]:
    """Pick the slides or the feature files that are the samples. None, if the patches are."""
    # A DICOM slide is many files, often without a suffix. One name stands for it meanwhile.
    dicom = _dicom_slides(folder, paths, by_folder=not request.needs_labels)
    stand_ins = {f"{slide}.dcm": slide for slide in dicom}
    parts = {file for files in dicom.values() for file in files} | _parts_of_slides(folder, paths)
    paths = [path for path in paths if path not in parts] + list(stand_ins)

    # A picture beside a slide of the same name is its thumbnail.
    stems = {without_suffix(path) for path in paths if is_slide_file(path) or is_tiff(path)}
    paths = [p for p in paths if not (_is_picture(p) and p.rpartition(".")[0] in stems)]

    takes = request.scoring.takes if request.scoring else None
    if takes in ("slides", "features"):
        paths = [path for path in paths if not _is_picture(path)]
    namesakes, tiled, found = Namesakes(folder), bool(request.for_slides), []
    if takes in ("patches", "slides"):
        found = namesakes.slides_in_folders([p for p in paths if not is_feature_file(p)], tiled)
    if not found and not (takes == "patches" and any(map(is_image, paths))):
        found = namesakes.slides_in_folders(paths, tiled)
    return sorted(stand_ins.get(path, path) for path in found)


def _is_picture(path: str) -> bool:
    """Whether a file is an image in a format that whole slides do not come in."""
    return is_image(path) and not is_tiff(path)


def _parts_of_slides(folder: Path, paths: list[str]) -> set[str]:
    """Find the files that hold the pixels of MIRAX and Hamamatsu VMS slides."""
    parts: set[str] = set()
    for path in paths:
        if path.lower().endswith((".mrxs", ".vms", ".vmu")):
            with suppress(Unreadable, ValueError):  # The fault is named when the slide is read.
                _, *others = slide_files(folder / path)
                parts.update(file.relative_to(folder).as_posix() for file in others)
    return parts


def _dicom_slides(folder: Path, paths: list[str], by_folder: bool) -> dict[str, list[str]]:
    """Find each DICOM slide with its files.

    A slide goes by its first file or, with `by_folder`, by the folder that it has to itself.
    """
    in_folder: dict[Path, list[list[str]]] = defaultdict(list)
    seen: set[str] = set()
    for path in paths:
        if path in seen or is_image(path) or is_feature_file(path):
            continue
        if series := series_of(folder / path):
            files = [file.relative_to(folder).as_posix() for file in series.files]
            seen.update(files)
            in_folder[Path(path).parent].append(files)
    slides = {}
    for parent, found in in_folder.items():
        for files in found:
            slides[parent.as_posix() if by_folder and len(found) == 1 else files[0]] = files
    return slides
