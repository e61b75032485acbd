"""From named outlines to each class's area, and to the tiles that lie in it."""

from collections.abc import Collection, Iterable, Sequence

import numpy as np
import shapely
from numpy.typing import NDArray
from shapely import Geometry, affinity

from histodg.errors import UserError
from histodg.sources.fingerprint import Tiling
from histodg.sources.labels import EXCLUDE, IGNORE, OTHERS, parse_map
from histodg.sources.names import class_name, class_names, match_key
from histodg.sources.slides.annotations import UNNAMED, Annotations, Outline

UNMAPPED = ""
"""This marks a region that is annotated, but has no class."""
NO_CLASS = (EXCLUDE, IGNORE, UNMAPPED)
BACKGROUND = ("0", "transparent")
"""The values of a mask where nothing was drawn."""
NESTED = 0.9
"""The share of an outline that must lie within a larger one, to be an island in it."""

_USUAL = {
    **dict.fromkeys(("exclude", "excluded", "exclusion", "ignore*"), EXCLUDE),
    **dict.fromkeys(("ignore", "region*"), IGNORE),
    UNNAMED: UNMAPPED,
}

Box = tuple[int, int, int, int]
"""Left, top, right and bottom."""
Tile = tuple[str, int, int]
"""Its class, and its corner on the slide's finest level."""
Corners = NDArray[np.int64]
"""A row of x and y for each tile."""
_Drawn = list[tuple[str, Geometry]]
"""Areas, each with what its name stands for."""


def tile_side(tiling: Tiling, slide_mpp: float) -> int:
    """A tile's side in pixels of a slide's finest level."""
    return max(1, round(tiling.tile * tiling.mpp / slide_mpp))


def parse_mapping(pairs: Sequence[str]) -> dict[str, str]:
    mapping = parse_map(pairs)
    if "" in mapping:
        raise UserError(f"--map needs NAME=CLASS. An annotation without a name is {UNNAMED!r}.")
    return {class_name(name): target for name, target in mapping.items()}


def resolve_names(
    found: Iterable[str], tiling: Tiling, mask_values: Collection[str] = ()
) -> dict[str, str]:
    """What each name stands for. Until the user maps one to a class, each is its own class."""
    given = {match_key(name): target for name, target in tiling.classes.items()}
    others = given.pop(OTHERS, None)
    targets = {match_key(t): t for t in tiling.classes.values() if t not in (EXCLUDE, IGNORE)}
    outside = {match_key(tiling.outside): tiling.outside} if tiling.outside else {}
    known = _USUAL | outside | targets | given

    def resolve(name: str, own: str) -> str:
        default = others or (UNMAPPED if targets else own)
        if name.endswith("*"):  # QuPath takes such a class for none
            default = UNMAPPED
        if name in mask_values:  # under --map 3=1, the value 1 is not of the class 1
            return given.get(match_key(name), IGNORE if name in BACKGROUND else default)
        return known.get(match_key(name), default)

    return {name: resolve(name, own) for name, own in sorted(class_names(found).items())}


def on_slide(annotations: Annotations, tiling: Tiling, bounds: Box) -> list[Outline]:
    """The outlines that have an area, counted from the whole slide's corner."""
    from_bounds = annotations.from_bounds if tiling.origin == "auto" else tiling.origin == "bounds"
    offset = bounds[:2] if from_bounds else (0, 0)
    return [
        Outline(outline.name, affinity.translate(outline.area, *offset))
        for outline in annotations.outlines
        if not outline.area.is_empty
    ]


def class_regions(annotations: Annotations, tiling: Tiling, bounds: Box) -> dict[str, Geometry]:
    """Areas that do not overlap: an island keeps its class, and any other overlap has none."""
    drawn = _drawn(annotations, tiling, bounds)
    parts = [(target, part) for target, area in drawn for part in shapely.get_parts(area)]
    return _regions(parts, (EXCLUDE,), tiling, bounds)


def islands_matter(annotations: Annotations, tiling: Tiling, bounds: Box, side: int) -> bool:
    """Whether release 0.1.0 cut other tiles: it kept parts together, and unmapped ones cut none."""
    drawn = _drawn(annotations, tiling, bounds)
    if all(target != UNMAPPED and shapely.get_num_geometries(area) == 1 for target, area in drawn):
        return False
    before = _regions(drawn, (EXCLUDE, UNMAPPED), tiling, bounds)
    return any(
        region.symmetric_difference(before[label]).area > 0
        and not np.array_equal(
            tiles_within(region, bounds, side, tiling.min_annotated),
            tiles_within(before[label], bounds, side, tiling.min_annotated),
        )
        for label, region in class_regions(annotations, tiling, bounds).items()
    )


def _drawn(annotations: Annotations, tiling: Tiling, bounds: Box) -> _Drawn:
    return [
        (target, outline.area)
        for outline in on_slide(annotations, tiling, bounds)
        if (target := tiling.classes[outline.name]) != IGNORE
    ]


def _regions(
    drawn: _Drawn, no_rivals: tuple[str, ...], tiling: Tiling, bounds: Box
) -> dict[str, Geometry]:
    excluded = shapely.union_all([area for target, area in drawn if target == EXCLUDE])
    competing = [(target, area) for target, area in drawn if target not in no_rivals]
    tree = shapely.STRtree([area for _, area in competing])
    parts: dict[str, list[Geometry]] = {}
    for label, area in competing:
        if label == UNMAPPED:
            continue
        near = (competing[i] for i in sorted(tree.query(area, predicate="intersects")))
        rivals = [other for to, other in near if to != label and not _is_island(area, other, to)]
        parts.setdefault(label, []).append(area.difference(shapely.union_all(rivals)))
    if tiling.outside:
        annotated = shapely.union_all([area for _, area in drawn])
        parts.setdefault(tiling.outside, []).append(shapely.box(*bounds).difference(annotated))
    return {label: shapely.union_all(parts[label]).difference(excluded) for label in sorted(parts)}


def _is_island(area: Geometry, within: Geometry, target: str) -> bool:
    # A large unmapped outline is usually the tissue's, and people draw over its edge.
    share = 0.5 if target == UNMAPPED else NESTED
    smaller = area.area < NESTED * within.area
    return bool(smaller and area.intersection(within).area >= share * area.area)


def tiles_within(region: Geometry, bounds: Box, side: int, share: float) -> Corners:
    """The corners of the grid's whole tiles that lie in a region by `share` or more."""
    found = [np.empty((0, 2), np.int64)]
    lefts = np.arange(bounds[0], bounds[2] - side + 1, side)
    # A row at a time, so that each tile meets only a thin strip of a long outline.
    for top in range(bounds[1], bounds[3] - side + 1, side):
        strip = region.intersection(shapely.box(bounds[0], top, bounds[2], top + side))
        if strip.area > 0:
            near = lefts[(lefts + side > strip.bounds[0]) & (lefts < strip.bounds[2])]
            tiles = shapely.box(near, top, near + side, top + side)
            inside = near[
                shapely.area(shapely.intersection(tiles, strip)) >= share * side**2 - 1e-6
            ]
            found.append(np.stack([inside, np.full_like(inside, top)], axis=1))
    return np.concatenate(found)
