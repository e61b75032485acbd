"""A few numbers for each slide: from its bag or, before it has one, from its overview."""

import hashlib
import zlib
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial

import numpy as np
from numpy.typing import NDArray

from histodg._util.private_paths import shortened
from histodg._util.progress import counted, progress
from histodg.algorithms.distributed import CPU
from histodg.config import Settings
from histodg.dataset import Tiling
from histodg.embedding.slides import SlideBags
from histodg.errors import UserError
from histodg.planning.folds import final_fold
from histodg.planning.resolved import ResolvedMethod
from histodg.planning.specs import runs_of
from histodg.shards.bags import BagReader
from histodg.shards.index import Index
from histodg.shards.slides import SlideFile, slide_files
from histodg.sources.entry import bullets
from histodg.sources.images import Unreadable
from histodg.sources.workers import in_chunks
from histodg.workspace import Workspace

MOST_MAPPED = 2000
OVERVIEW_SIDE = 512


@dataclass
class Summaries:
    """The size and a describing vector of each slide, by its row in the index."""

    meaning: str
    """What a slide's point on the map stands for."""
    estimated: bool = False
    """Whether the sizes are estimated from overviews, and not counted."""
    sizes: dict[int, int] = field(default_factory=dict)
    vectors: dict[int, NDArray[np.floating]] = field(default_factory=dict)
    copies: list[list[int]] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)


def summarize(workspace: Workspace, index: Index, settings: Settings) -> Summaries:
    if index.description.info.kind == "bags":
        return _of_bags(index, range(len(index.patches)), "features")
    return _of_embedded(workspace, index, settings) or _of_overviews(workspace, index)


def _of_embedded(workspace: Workspace, index: Index, settings: Settings) -> Summaries | None:
    """Summarize `train.backbone`'s bags if they are all here. Embedding them could take hours."""
    plain = settings.changed({"dataset": index.description.info.name})
    # The settings may be meant for another dataset, and the bags may be in the remote.
    with suppress(UserError):
        erm = ResolvedMethod.of("ERM", plain, workspace)
        spec = next(
            runs_of(erm, index.description, plain, [final_fold(plain, index.description.info)])
        )
        bags = SlideBags(erm, plain, workspace, CPU).stored(spec)
        if bags and bags.rows[0].min() >= 0:
            backbone = shortened(plain.train.backbone)
            return _of_bags(bags.index, bags.rows[0].tolist(), f"{backbone} features")
    return None


def _of_bags(index: Index, rows: Sequence[int], features_name: str) -> Summaries:
    """Read one bag at a time. `rows` has, for each slide, its bag's row in `index`."""
    reader, same = BagReader(index), defaultdict(list)
    found = Summaries(f"the mean of its {features_name}")
    # Keys are hashes, so evenly spaced rows are a fair sample.
    mapped = set(np.linspace(0, len(rows) - 1, MOST_MAPPED).round().astype(int).tolist())
    with progress("Reading bags", len(rows)) as advance:
        for slide, row in enumerate(rows):
            features = reader.read(row).features
            found.sizes[slide] = len(features)
            if slide in mapped:
                found.vectors[slide] = features.mean(axis=0, dtype=np.float64)
            same[_identity(features)].append(slide)
            advance(1)
    found.copies = [slides for slides in same.values() if len(slides) > 1]
    return found


def _identity(features: NDArray[np.floating]) -> bytes:
    """Hash a bag so that a copy matches, even with its rows reordered or in half precision."""
    with np.errstate(over="ignore"):
        halved = features.astype(np.float16, copy=False)
    checks = np.sort(np.fromiter(map(zlib.crc32, halved), np.uint32))
    return hashlib.sha256(checks.tobytes() + halved.max(axis=0).tobytes()).digest()


def _of_overviews(workspace: Workspace, index: Index) -> Summaries:
    from histodg.sources.slides import slide as slides

    tiling = index.description.info.tiling
    assert tiling
    found = Summaries("the colours of its tissue", estimated=True)
    try:
        files = slide_files(workspace, index)
    except UserError as error:
        found.warnings.append(str(error))
        return found
    if any(file.path.exists() and slides.needs_reader(file.path) for file in files):
        slides.reader_class()  # once, before the workers are forked
    problems = []
    for row, seen in enumerate(in_chunks("Reading slides", partial(_look, tiling), files, 1)):
        if isinstance(seen, str):
            problems.append(f"{files[row].path}: {seen}")
        else:
            found.sizes[row], found.vectors[row] = seen
    if problems:
        found.warnings.append(
            f"{counted(len(problems), 'slide')} may give no bag:{bullets(problems, 10)}Restore "
            "them, or take them out of the manifest and run `histodg add` again."
        )
    return found


def _look(tiling: Tiling, file: SlideFile) -> tuple[int, NDArray[np.floating]] | str:
    """Estimate a slide's tiles and the deciles of its tissue's colours, or say why it has none."""
    from histodg.sources.slides import slide as slides
    from histodg.sources.slides.first_look import grid_size
    from histodg.sources.slides.regions import tile_side
    from histodg.sources.slides.tiles import is_tissue

    try:
        slide = slides.describe_slide(file.path)
        with slides.open_pixels(file.path, slide, tiling.icc) as pixels:
            picture = slides.overview(pixels, slide.bounds, OVERVIEW_SIDE)
    except Unreadable as reason:
        return str(reason)
    if not (grid := grid_size(slide, tile_side(tiling, file.mpp))):
        return "it is smaller than one tile"
    tissue = is_tissue(picture) | (tiling.min_tissue == 0)
    if not tissue.any():
        return "it shows no stained tissue"
    tiles = min(max(1, round(grid * tissue.mean())), tiling.max_per_slide or grid)
    return tiles, np.percentile(np.asarray(picture)[tissue], range(10, 100, 10), axis=0).ravel()
