"""Which file is the sample, where slides, features and pictures of them share a name."""

import re
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from histodg._util.progress import counted
from histodg.errors import UserError
from histodg.sources import limits
from histodg.sources.bags.feature_files import SUFFIXES, is_feature_file
from histodg.sources.bags.slide_names import is_slide_file, is_tiff, without_suffix
from histodg.sources.folders import is_image

PROBED = 20
AS_SLIDES = "give any option for slides, such as --min-tissue 0.5."

_PICTURES = re.compile(r"(^|/)(masks|stitches|thumbnails|contours|visualization)/[^/]+$")
_COORDINATES = re.compile(r"(^|/)patches/[^/]+\.h5$")
"""Where CLAM and TRIDENT keep pictures and coordinates under a slide's name."""
_CLAM_FORMATS = re.compile(r"(^|/)(h5|pt)_files$")
_TOOL_FOLDERS = re.compile(
    r"((^|/)((h5|pt)_files|[\d.]+x_\d+px_\d+px_overlap|(slide_)?features(_[^/]+)?))+$"
)


def without_tool_folders(folder: str) -> str:
    """Cut off CLAM's and TRIDENT's folders, which name no domain, class or patient."""
    return _TOOL_FOLDERS.sub("", folder)


def features_among(paths: Sequence[str]) -> list[str]:
    """Return the feature files, or else those of coordinates, so that a refusal names them."""
    features = [path for path in paths if is_feature_file(path)]
    return [path for path in features if not _COORDINATES.search(path)] or features


def one_format(paths: list[str]) -> list[str]:
    """Keep the best format, if these files are one extraction of one slide's features."""
    if len(set(map(_extraction, paths))) > 1 or not all(map(is_feature_file, paths)):
        return paths
    formats = ([p for p in paths if p.lower().endswith(suffix)] for suffix in SUFFIXES)
    return next(filter(None, formats))


def one_format_each(paths: Sequence[str]) -> list[str]:
    """Keep the best format of each slide's features."""
    formats = defaultdict(list)
    for path in paths:
        formats[_extraction(path), _name(path)].append(path)
    return [path for same in formats.values() for path in one_format(same)]


def tiffs_are_slides(root: Path, tiffs: Sequence[str]) -> bool:
    """Tell from a sample of these TIFFs whether they are slides or patches, or refuse a mixture."""
    kinds = {_is_slide_tiff(root / path): path for path in tiffs[:: len(tiffs) // PROBED + 1]}
    if True in kinds and False in kinds:
        raise UserError(
            f"In {root}, {kinds[True]} is a whole slide, and {kinds[False]} has the size of a "
            f"patch. Keep to one kind or, if all these TIFFs are slides, {AS_SLIDES}"
        )
    return True in kinds


def _is_slide_tiff(path: Path) -> bool | None:
    """Tell whether a TIFF is a pyramid or too large for a patch. None is for an unreadable one."""
    import tifffile

    # What is wrong with a file is said when it is read.
    try:
        with tifffile.TiffFile(path) as tiff:
            page = tiff.pages.first
            pixels, tiled = page.imagewidth * page.imagelength, page.is_tiled
    except Exception:
        return None
    return pixels > limits.PATCH_PIXELS or (tiled and _is_pyramid(path))


def _is_pyramid(path: Path) -> bool:
    import openslide

    with suppress(openslide.OpenSlideError), openslide.OpenSlide(path) as slide:
        return bool(slide.level_count > 1)
    return False


class Namesakes:
    """Picks the samples among files of one name. Features come before their slide."""

    def __init__(self, root: Path) -> None:
        self.root = root
        self._of_stamp: dict[str, bool] = {}

    def meant(self, images: list[str], whole: list[str]) -> list[str]:
        """Return what a name can mean, of its images and of its slides and feature files.

        A tool's preview is never meant. A patch beside features leaves both, for the user to
        choose.
        """
        if images and all(map(is_tiff, whole)):
            return images
        large = [path for path in whole if is_tiff(path) and _is_slide_tiff(self.root / path)]
        patches = [path for path in images if path not in large and not self._is_preview(path)]
        return patches + _slide_samples(whole, large)

    def slides_in_folders(self, paths: Sequence[str], tiled: bool) -> list[str]:
        """Return the feature files or else the slides among these, or none if patches are meant."""
        tiffs = [path for path in paths if is_tiff(path)]
        large = tiffs if tiled or tiffs_are_slides(self.root, tiffs) else []
        whole = one_format_each(_slide_samples(paths, large))
        if not whole:
            return []
        names = set(map(_name, whole))
        images = [p for p in paths if is_image(p) and not (large and is_tiff(p))]
        patches = [p for p in images if not (_image_name(p) in names and self._is_preview(p))]
        # Figures and notes lie above the classes' folders.
        if not patches or _depth(patches) < _depth(whole):
            return whole
        if _depth(whole) < _depth(patches):
            return []
        # The bundles' reader imports this module.
        from histodg.sources.bundles.tables import bundles_among, hold_patches

        if (bundles := bundles_among(whole)) and hold_patches(self.root, bundles):
            return whole
        kind = "feature file" if is_feature_file(whole[0]) else "whole slide"
        raise UserError(
            f"{self.root} holds {counted(len(patches), 'image')}, such as {patches[0]}, and "
            f"{counted(len(whole), kind)}, such as {whole[0]}. Either could be the samples. Move "
            "one kind away, or give a table that lists the other."
        )

    def _is_preview(self, path: str) -> bool:
        """Tell whether a tool made this picture, as STAMP does beside each feature file."""
        if _PICTURES.search(path):
            return True
        features, folder = (self.root / path).with_suffix(".h5"), path.rpartition("/")[0]
        if not path.endswith(".jpg") or not features.is_file():
            return False
        if folder not in self._of_stamp:
            import h5py

            with suppress(OSError), h5py.File(features, "r", locking=False) as file:
                self._of_stamp[folder] = "feats" in file and "extractor" in file.attrs
        return self._of_stamp.get(folder, False)


def _slide_samples(paths: Sequence[str], large: list[str]) -> list[str]:
    features, slides = features_among(paths), [*filter(is_slide_file, paths), *large]
    # CLAM leaves coordinates under the name of a slide that it has only tiled.
    return slides if slides and all(map(_COORDINATES.search, features)) else features


def _depth(paths: Sequence[str]) -> int:
    """Return how many of the two levels <domain>/<class>/ lie above the deepest of these files."""
    return min(2, max(path.count("/") for path in paths))


def _image_name(path: str) -> str:
    return _name(path.rpartition(".")[0])


def _extraction(path: str) -> str:
    return _CLAM_FORMATS.sub("", path.rpartition("/")[0])


def _name(path: str) -> str:
    return without_suffix(path).rpartition("/")[2]
