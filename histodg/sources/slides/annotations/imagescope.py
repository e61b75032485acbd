"""The XML of Aperio ImageScope, and HALO's, which has the same layers and regions."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from xml.etree.ElementTree import Element

import numpy as np
import shapely
from scipy.spatial import KDTree
from shapely import Geometry

from histodg.sources.names import tidy
from histodg.sources.slides.annotations.outlines import (
    NEARLY_CLOSED,
    NO_AREA,
    Annotations,
    Outline,
    Points,
    ellipse,
    filled,
    first_name,
    is_closed,
    length,
    not_understood,
    opening,
    rectangle,
    require_all_read,
    xml_points,
)
from histodg.sources.slides.corrections import Correction

REACH = 30
"""Pixels between two ends that meet, as in ASAP. Long strokes may miss by more."""
FREEHAND = 10
"""The fewest points of a line that is surely drawn by hand."""
_NEIGHBOURS = 8


@dataclass(frozen=True)
class Stroke:
    points: Points
    name: str
    """Empty if it has none of its own. People name one stroke of an outline, or all."""


def joined(strokes: Sequence[Stroke]) -> list[Stroke]:
    """The outlines, in the order of their first strokes. A stroke that meets no other is one."""
    partners = _partners(strokes)
    outlines: dict[int, Stroke] = {}
    for chain in _chains(partners):
        members = [strokes[end // 2] for end in chain]
        lines = [s.points[:: -1 if end % 2 else 1] for s, end in zip(members, chain, strict=True)]
        names = {member.name for member in members} - {""}
        if len(names) <= 1 and _is_one_outline(lines):
            outlines[min(chain) // 2] = Stroke(np.concatenate(lines), "".join(names))
        else:
            outlines |= {end // 2: strokes[end // 2] for end in chain}
    outlines |= {n: s for n, s in enumerate(strokes) if not {2 * n, 2 * n + 1} & partners.keys()}
    return [outlines[place] for place in sorted(outlines)]


def _partners(strokes: Sequence[Stroke]) -> dict[int, int]:
    """The ends that meet, nearest first. Stroke n starts at end 2n and stops at 2n + 1."""
    ends = [2 * n + i for n, s in enumerate(strokes) if not is_closed(s.points) for i in (0, 1)]
    if len(ends) < 4:
        return {}
    places = [strokes[end // 2].points[-(end % 2)] for end in ends]
    distances, nearest = KDTree(places).query(places, min(_NEIGHBOURS, len(ends)))
    sizes = {end // 2: length(strokes[end // 2].points) for end in ends}
    pairs = sorted(
        (distance, end, ends[other])
        for end, row, others in zip(ends, distances, nearest, strict=True)
        for distance, other in zip(row, others, strict=True)
    )
    partners: dict[int, int] = {}
    for distance, end, other in pairs:
        one, two = strokes[end // 2], strokes[other // 2]
        if one is two or end in partners or other in partners:
            continue
        reach = max(REACH, NEARLY_CLOSED * (sizes[end // 2] + sizes[other // 2]))
        reach = min(reach, max(opening(one.points), opening(two.points)) / 2)
        if distance <= reach and len({one.name, two.name} - {""}) <= 1:
            partners[end], partners[other] = other, end
    return partners


def _chains(partners: dict[int, int]) -> Iterator[list[int]]:
    """Yields each run of strokes that meet, as the ends at which its strokes are entered."""
    free = [end ^ 1 for end in sorted(partners) if end ^ 1 not in partners]
    done: set[int] = set()
    for start in (*free, *sorted(partners)):
        chain, end = [], start
        while end // 2 not in done:
            done.add(end // 2)
            chain.append(end)
            end = partners.get(end ^ 1, start)
        if chain:
            yield chain


def _is_one_outline(lines: list[Points]) -> bool:
    """Scripts omit a polygon's closing point, and two such polygons may share a corner."""
    following = [*lines[1:], lines[0]]
    gaps = sum(np.linalg.norm(b[0] - a[-1]) for a, b in zip(lines, following, strict=True))
    share = 1 if min(map(len, lines)) >= FREEHAND else 0.5
    return bool(gaps < share * sum(map(opening, lines)))


# ImageScope numbers its types, and HALO names them.
_FREEHAND = ("0", "polygon")
_BY_CORNERS = {"1": rectangle, "rectangle": rectangle, "2": ellipse, "ellipse": ellipse}
_MARKS = ("3", "4", "5", "ruler", "pin")


def read_imagescope(root: Element) -> Annotations:
    vertices = [v for region in root.iterfind(".//Annotation//Region") for v in _vertices(region)]
    require_all_read(root, [*vertices, *root.iterfind(".//Plots//*")])
    found = Annotations(stated_mpp=root.get("MicronsPerPixel"))
    if any(vertex.tag == "V" for vertex in vertices):
        found.corrections.add(Correction.HALO)
    for layer in root.iter("Annotation"):
        holes = [area for _, area in _shapes(layer, found, negative=True)]
        tree, used = shapely.STRtree(holes), set()
        for own, area in _shapes(layer, found, negative=False):
            # An island drawn within a negative region is not erased by it.
            near = sorted(tree.query(area, predicate="intersects"))
            cutting = [n for n in near if not holes[n].contains_properly(area)]
            used.update(cutting)
            remains = area.difference(shapely.union_all([holes[n] for n in cutting]))
            found.outlines.append(Outline(_name(layer, own), remains))
        if idle := len(holes) - len(used):
            found.notes["negative regions that cut nothing in their own layer, left out"] += idle
    return found


def _vertices(region: Element) -> list[Element]:
    return [element for element in region.iter() if element.tag in ("Vertex", "V")]


def _shapes(layer: Element, found: Annotations, negative: bool) -> Iterator[tuple[str, Geometry]]:
    """The area of each outline, with any name of its own."""
    strokes = []
    for region in layer.iter("Region"):
        if (region.get("NegativeROA", "").lower() in ("1", "true")) != negative:
            continue
        kind, points = region.get("Type", "0").lower(), xml_points(_vertices(region))
        own = "" if negative or kind in _MARKS else _own_name(layer, region, found)
        if kind in _FREEHAND:
            strokes.append(Stroke(points, own))
        elif kind in _BY_CORNERS:
            yield own, _BY_CORNERS[kind](points) if len(points) == 2 else filled(points)
        elif kind in _MARKS or len(points) < 2:
            yield own, NO_AREA
        else:
            where = f"the layer {_name(layer, '')!r}"
            raise not_understood(f"the region of type {region.get('Type')!r} in {where}")
        if not kind.isdigit() and kind not in _MARKS:
            found.corrections.add(Correction.HALO)
    outlines = joined(strokes)
    if len(outlines) < len(strokes):
        found.corrections.add(Correction.STROKES)
    for outline in outlines:
        area = filled(outline.points)
        if not area.is_empty and opening(outline.points) > length(outline.points) / 2:
            found.notes["strokes that meet no other, closed with a straight line"] += 1
        yield outline.name, area


def _own_name(layer: Element, region: Element, found: Annotations) -> str:
    """A region's text or attribute, which counts where its layer has no name."""
    text = tidy(region.get("Text", ""))
    values = [tidy(note.get("Value", "")) for note in region.findall("Attributes/Attribute")]
    # Several numbers are an analysis's measurements. One whole number may be a grade.
    measured = r"[-+]?\d*[.,]\d*" if len(values) == 1 else r"[-+\d.,eE]+"
    own = text or next((v for v in values if v and not re.fullmatch(measured, v)), "")
    if _given_name(layer):
        if own and own != _given_name(layer):
            found.notes["regions named after their layer, and not by their own text"] += 1
        return ""
    formerly = first_name(text, *_attributes(layer, "Value"), *_numbered(layer))
    if _name(layer, own) != formerly and len(_vertices(region)) > 1:
        found.corrections.add(Correction.ATTRIBUTES)
    return own


def _name(layer: Element, own: str) -> str:
    # ImageScope gives every new layer an empty attribute called Description.
    headings = [n for n in _attributes(layer, "Name") if not re.fullmatch(r"Description|\d+", n)]
    values = _attributes(layer, "Value")
    return first_name(_given_name(layer), own, *values, *headings, *_numbered(layer))


def _given_name(layer: Element) -> str:
    name = tidy(layer.get("Name", ""))
    return "" if re.fullmatch(r"Layer \d+", name) else name


def _numbered(layer: Element) -> tuple[str, str]:
    return layer.get("Name", ""), f"Layer {layer.get('Id', '1')}"


def _attributes(layer: Element, part: str) -> list[str]:
    return [tidy(note.get(part, "")) for note in layer.findall("Attributes/Attribute")]
