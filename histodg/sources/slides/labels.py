"""What a slide's annotation file says, whether in outlines or as a mask."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import shapely
from shapely import affinity

from histodg._util.files import file_digest
from histodg.sources import limits
from histodg.sources.fingerprint import Tiling
from histodg.sources.images import Unreadable, read_file, require_file
from histodg.sources.labels import EXCLUDE
from histodg.sources.slides.annotations import Annotations, Outline, parse_annotations
from histodg.sources.slides.annotations.outlines import Points
from histodg.sources.slides.masks import Mask, is_mask
from histodg.sources.slides.regions import (
    UNMAPPED,
    Box,
    Corners,
    Tile,
    class_regions,
    on_slide,
    tiles_within,
)
from histodg.sources.slides.slide import Slide

UNANNOTATED = ""
"""This stands for the annotation's name where a tile has its class from --outside."""


@dataclass(frozen=True)
class Drawing:
    """A slide's outlines, with the methods of a `Mask`."""

    annotations: Annotations
    outlines: list[Outline]
    """These outlines have an area, and count from the whole slide's corner."""
    bounds: Box
    side: int

    @property
    def counts(self) -> Counter[str]:
        return Counter(outline.name for outline in self.outlines)

    @property
    def areas(self) -> dict[str, float]:
        """Returns each name's area in pixels of the slide. Where outlines overlap, each counts."""
        areas = dict.fromkeys(self.counts, 0.0)
        for outline in self.outlines:
            areas[outline.name] += outline.area.area
        return areas

    def corners(self, tiling: Tiling) -> dict[str, Corners]:
        return {
            label: tiles_within(region, self.bounds, self.side, tiling.min_annotated)
            for label, region in class_regions(self.annotations, tiling, self.bounds).items()
        }

    def sources(self, tiles: Sequence[Tile], tiling: Tiling) -> list[str]:
        """Names, for each tile, the outline of its class that is nearest to its centre."""
        found = [UNANNOTATED] * len(tiles)
        for label in {label for label, _, _ in tiles}:
            own = [outline for outline in self.outlines if tiling.classes[outline.name] == label]
            own.sort(key=lambda outline: (outline.area.area, outline.name))
            places = np.array([n for n, tile in enumerate(tiles) if tile[0] == label])
            centres = shapely.points(np.array([tiles[n][1:] for n in places]) + self.side / 2)
            areas = [outline.area for outline in own]
            hits = shapely.STRtree(centres).query(np.array(areas, object), predicate="intersects")
            nearest = {int(c): int(o) for o, c in sorted(hits.T.tolist(), reverse=True)}
            if label != tiling.outside and own:
                tree = shapely.STRtree(areas)
                missed = set(range(len(centres))) - nearest.keys()
                nearest |= {centre: int(tree.nearest(centres[centre])) for centre in missed}
            for centre, outline in nearest.items():
                found[places[centre]] = own[outline].name
        return found

    def borders(self, tiling: Tiling) -> dict[str, list[Points]]:
        """Returns each class's outlines, and under UNMAPPED those that give no tiles."""
        unused = [o.area for o in self.outlines if tiling.classes[o.name] in (EXCLUDE, UNMAPPED)]
        regions = {UNMAPPED: unused, **class_regions(self.annotations, tiling, self.bounds)}
        # The class of unannotated tissue shares the others' borders, and must not paint over them.
        return {
            label: [
                np.array(r.coords) for r in shapely.get_rings(shapely.get_parts(regions[label]))
            ]
            for label in sorted(regions, key=lambda label: label != tiling.outside)
            if label != UNMAPPED or unused
        }


Labels = Drawing | Mask


def annotation_digest(path: Path) -> str:
    """Only a mask may be larger than a document."""
    require_file(path)
    try:
        require_file(path, None if is_mask(path) else limits.DOCUMENT_BYTES)
        return file_digest(path)
    except OSError as error:
        raise Unreadable(error.strerror) from None


def read_labels(
    path: Path | None, slide: Slide, tiling: Tiling, side: int | None, domain: str = ""
) -> Labels:
    """Without a tile's `side`, only the names and their areas may be asked for."""
    if path and is_mask(path):
        mask = Mask(path, slide, tiling.origin, side)
        mask.name_within(domain, tiling)
        return mask
    found = parse_annotations(read_file(path, limits.DOCUMENT_BYTES)) if path else Annotations()
    if found.in_nanometres:
        found = _in_pixels(found, slide)
    return Drawing(found, on_slide(found, tiling, slide.bounds), slide.bounds, side or 0)


def _in_pixels(annotations: Annotations, slide: Slide) -> Annotations:
    if slide.from_nanometres is None:
        raise Unreadable(
            "NDPA counts from the centre of the glass, which only Hamamatsu's own slide file "
            "locates; give the .ndpi that it was drawn on"
        )
    outlines = [
        Outline(outline.name, affinity.affine_transform(outline.area, slide.from_nanometres))
        for outline in annotations.outlines
    ]
    return replace(annotations, outlines=outlines, in_nanometres=False)
