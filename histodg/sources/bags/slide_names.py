"""A slide's name, which its features and its pixels share whatever their files end in."""

import re
from collections import Counter, defaultdict
from collections.abc import Sequence

from histodg._util.progress import counted, say
from histodg.sources.bags.feature_files import SUFFIXES as FEATURE_SUFFIXES
from histodg.sources.bags.feature_files import is_feature_file
from histodg.sources.entry import Entry
from histodg.sources.names import tidy

SLIDE_SUFFIXES = (
    *(".svs", ".ndpi", ".mrxs", ".scn", ".bif", ".vms", ".vmu", ".svslide", ".dcm"),
    *(".czi", ".vsi", ".isyntax", ".qptiff", ".sdpc"),
)
TIFF_SUFFIXES = (".tif", ".tiff")
"""Both patches and slides may have these suffixes."""

_ENDINGS = "|".join(map(re.escape, (*FEATURE_SUFFIXES, *SLIDE_SUFFIXES, *TIFF_SUFFIXES, ".ome")))
_ENDING = re.compile(f"(?<=[^/])({_ENDINGS})+$", re.IGNORECASE)


def without_suffix(path: str) -> str:
    """Cut off known suffixes only, since TCGA's names hold a dot. `a.svs.h5` becomes `a`."""
    return _ENDING.sub("", path)


def is_slide_file(path: str) -> bool:
    return path.lower().endswith(SLIDE_SUFFIXES)


def is_tiff(path: str) -> bool:
    return path.lower().endswith(TIFF_SUFFIXES)


def may_be_whole_slide(path: str) -> bool:
    return is_feature_file(path) or is_slide_file(path) or is_tiff(path)


def name_slides(entries: Sequence[Entry]) -> None:
    """Name each slide by its file, with its folders if a domain has that name twice."""
    alike = defaultdict(list)
    for entry in entries:
        alike[entry.domain, _name(entry, 1)].append(entry)
    for same in alike.values():
        depths = range(1, max(entry.path.count("/") for entry in same) + 2)
        enough = (d for d in depths if len({_name(entry, d) for entry in same}) == len(same))
        depth = next(enough, None)
        for entry in same:
            entry.slide = _name(entry, depth) if depth else tidy(entry.path)


def group_by_slide(entries: Sequence[Entry]) -> None:
    """Make the slide the group wherever the patient is not known."""
    unknown = [entry for entry in entries if not entry.group]
    uses = Counter(entry.slide for entry in unknown)
    for entry in unknown:
        entry.group = entry.slide if uses[entry.slide] == 1 else f"{entry.domain}/{entry.slide}"
    if unknown:
        say(
            f"note: No patient is given for {counted(len(unknown), 'slide')}, so each counts as "
            "one. If a patient has several, name the patients with --column group=COLUMN."
        )


def _name(entry: Entry, depth: int) -> str:
    return tidy("/".join(without_suffix(entry.path).split("/")[-depth:]))
