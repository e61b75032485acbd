"""MIDOG22 and MIDOG++ (Aubreville et al. 2023): points on large images."""

import math
from collections.abc import Iterator
from functools import partial
from itertools import groupby
from pathlib import Path, PurePosixPath

from PIL import Image

from histodg._util.progress import counted, say
from histodg.dataset import DatasetInfo, Patch
from histodg.errors import UserError
from histodg.sources import limits, names
from histodg.sources.checks import check_counts, check_unreadable
from histodg.sources.documents import as_text, parse_json
from histodg.sources.entry import Entry
from histodg.sources.fingerprint import Source, content_digest, count_groups, tabulate
from histodg.sources.folders import is_image, walk
from histodg.sources.images import (
    Unreadable,
    encode_png,
    load,
    open_image,
    read_file,
    sha256,
    to_rgb,
)
from histodg.sources.listing import Listing, origin
from histodg.sources.paper.download import download, download_folder, find_table, zenodo_files
from histodg.sources.request import AddRequest, Found
from histodg.sources.table import whole_numbers
from histodg.sources.workers import in_chunks
from histodg.workspace import Workspace

URL = "https://zenodo.org/api/records/6547151"
SIDE = 128
MITOSIS, LOOK_ALIKE = "mitosis", "look_alike"
WORKERS = 4
"""Each holds a whole image, of about 250 MB."""

# The domain; MIDOG22's image ids; a word of MIDOG++'s tumor type; published mitoses, look-alikes.
_DOMAINS = (
    ("human_breast", range(1, 151), "breast", 1721, 2714),
    ("canine_lung", range(151, 195), "lung", 855, 952),
    ("canine_lymphoma", range(195, 250), "lympho", 3959, 4257),
    ("canine_cutaneous_mast_cell", range(250, 300), "mast_cell", 2327, 1366),
    ("human_neuroendocrine", range(300, 355), "neuroendocrine", 639, 1762),
)
PUBLISHED = {name: {LOOK_ALIKE: others, MITOSIS: mitoses} for name, *_, mitoses, others in _DOMAINS}


def fetch(workspace: Workspace, url: str) -> Path:
    """The annotations first, and then only the images that have any."""
    files, folder = zenodo_files(url), download_folder(workspace, url)
    tables = [file for file in files if file.name.endswith(".json")]
    if len(tables) != 1:
        raise UserError(f"{url} lists {len(tables)} JSON files. Give a local copy with --from.")
    (table,) = download(tables, folder)
    annotated = {entry.path for entry in read_points(table)}
    download([f for f in files if is_image(f.name) and _stem(f.name) in annotated], folder)
    return table


def read_points(table: Path) -> list[Entry]:
    """An entry a point. Its path is still only the stem of its image's name."""
    if table.suffix.lower() == ".csv":
        points = [
            (f"{image:03d}", _domain(table, image, None), _label(table, 2 - label), (x, y))
            for _, (image, x, y, label) in whole_numbers(table, ["slide", "x", "y", "label"])
        ]
    else:
        try:
            points = list(_coco_points(table))
        except Unreadable as reason:
            raise UserError(f"Cannot read {table}: {reason}. Fetch it again.") from None
        except (KeyError, TypeError, ValueError, OverflowError) as error:
            raise UserError(
                f"{table} is not a MIDOG annotation file, with images and their boxes ({error!r})."
            ) from None
    return [
        Entry(stem, domain, label, stem, centre=centre) for stem, domain, label, centre in points
    ]


def _coco_points(table: Path) -> Iterator[tuple[str, str, str, tuple[int, int]]]:
    document = parse_json(as_text(read_file(table, limits.DOCUMENT_BYTES)))
    images = {image["id"]: image for image in document["images"]}
    for annotation in document["annotations"]:
        image = images[annotation["image_id"]]
        x1, y1, x2, y2 = annotation["bbox"]  # corners, unlike COCO's own x, y, width, height
        if x2 < x1 or y2 < y1:
            raise ValueError(f"the box {annotation['bbox']} is not x1, y1, x2, y2")
        yield (
            _stem(str(image["file_name"])),
            _domain(table, image["id"], image.get("tumor_type")),
            _label(table, annotation["category_id"]),
            (int((x1 + x2) // 2), int((y1 + y2) // 2)),
        )


def _stem(name: str) -> str:
    return PurePosixPath(name.replace("\\", "/")).stem


def _domain(table: Path, image: int, tumor_type: str | None) -> str:
    kind = names.class_name(str(tumor_type or ""))
    for name, ids, word, *_ in _DOMAINS:
        if word in kind if kind else image in ids:
            return name
    if not kind:
        raise UserError(f"{table}: image {image} has no tumor type, and is not one of MIDOG22's.")
    return kind


def _label(table: Path, category: int) -> str:
    if category not in (1, 2):
        raise UserError(f"{table} has a category that is neither a mitosis nor a look-alike.")
    return MITOSIS if category == 1 else LOOK_ALIKE


def find(request: AddRequest, copy: Path, every_type: bool = False) -> Found:
    patterns = ["MIDOG*.json", "*.json", "MIDOG*.csv"]
    table = find_table(copy, patterns, "MIDOG's annotation file")
    root = copy if copy.is_dir() else copy.parent
    entries = read_points(table)
    if not every_type and (others := {entry.domain for entry in entries} - set(PUBLISHED)):
        say(f"note: Left out {', '.join(sorted(others))}. `histodg add midogpp` keeps them.")
        entries = [entry for entry in entries if entry.domain in PUBLISHED]
    if not entries:
        raise UserError(f"{table} has no annotations. Give MIDOG's training set with --from.")
    entries, skipped = _with_images(request, root, entries)
    counts = tabulate((entry.domain, entry.label) for entry in entries)
    check_counts(counts, request.allowed)
    classes = [LOOK_ALIKE, MITOSIS]
    info = DatasetInfo(
        name=request.name,
        domains=list(counts),
        classes=classes,
        positive=names.positive_class(classes, request.positive),
        size=request.size or SIDE,
    )
    source = Source(
        kind="points",
        info=info,
        digest=content_digest(entries),
        counts=counts,
        groups=count_groups(entries),
        allowed=request.allowed,
        skipped=skipped,
    )
    return Found(source, root, entries)


def _with_images(
    request: AddRequest, root: Path, entries: list[Entry]
) -> tuple[list[Entry], dict[str, str]]:
    files: dict[str, str] = {}
    for path in filter(is_image, walk(root)):
        files.setdefault(_stem(path), path)
    for entry in entries:
        entry.path = files.get(entry.path, f"{entry.path}.png")
    paths = sorted({entry.path for entry in entries})
    results = in_chunks(
        "Reading images", partial(_look, root), paths, math.ceil(len(paths) / WORKERS)
    )
    seen = dict(zip(paths, results, strict=True))
    skipped = {origin(path): result for path, result in seen.items() if isinstance(result, str)}
    problems = [f"{path}: {reason}" for path, reason in skipped.items()]
    check_unreadable(request, str(root), problems, len(paths))
    kept, outside = [], []
    for entry in sorted(entries, key=lambda entry: entry.path):
        result = seen[entry.path]
        if not isinstance(result, str) and entry.centre:
            entry.sha256, size = result
            kept.append(entry)
            if not all(
                -SIDE / 2 < at < n + SIDE / 2 for at, n in zip(entry.centre, size, strict=True)
            ):
                outside.append(entry)
    if outside:
        raise UserError(
            f"{counted(len(outside), 'point')} beyond the image's edge, as {outside[0].centre} "
            f"on {outside[0].path}. MIDOG22 and MIDOG++ number their images differently: check "
            "that the images and the annotations are of one release."
        )
    return kept, skipped


def _look(root: Path, path: str) -> tuple[str, tuple[int, int]] | str:
    try:
        content = read_file(root / path, limits.REGION_BYTES)
        return sha256(content), load(open_image(content, limits.REGION_PIXELS)).size
    except Unreadable as reason:
        return str(reason)


def patches(listing: Listing, domain: str) -> Iterator[Patch]:
    size = listing.source.info.size
    for (path, expected), points in groupby(listing.entries(domain), lambda e: (e.path, e.sha256)):
        content = listing.read(path, expected, limits.REGION_BYTES)
        with load(open_image(content, limits.REGION_PIXELS)) as image:
            for point in points:
                assert point.centre
                x, y = point.centre
                patch = _around(image, x, y).resize((size, size), Image.Resampling.BILINEAR)
                place = f"{origin(path)}@{x},{y}"
                yield Patch(encode_png(patch), "png", point.label, point.group, place)


def _around(image: Image.Image, x: int, y: int) -> Image.Image:
    """White beyond the image's edge."""
    left, top = x - SIDE // 2, y - SIDE // 2
    box = (max(left, 0), max(top, 0), min(left + SIDE, image.width), min(top + SIDE, image.height))
    patch = Image.new("RGB", (SIDE, SIDE), "white")
    patch.paste(to_rgb(image.crop(box)), (box[0] - left, box[1] - top))
    return patch
