"""Reads labelled cases as `histodg add` does, and scores them. No image is written to disk."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from histodg._util.images import Image
from histodg._util.progress import counted, progress, say
from histodg._util.wording import listing
from histodg.analysis.subgroups import subgroups_of
from histodg.deploy.local.cases import Cases
from histodg.deploy.model import Model, Scored
from histodg.deploy.overlap import bag_hash, patch_hash
from histodg.deploy.prediction.feature_files import require_same_features
from histodg.deploy.prediction.patches import PatchReader
from histodg.deploy.prediction.reading import samples_for
from histodg.deploy.prediction.slides import bag_of_slide
from histodg.errors import UserError
from histodg.sources.add import examine
from histodg.sources.bags.feature_files import read_bag
from histodg.sources.entry import Entry, bullets
from histodg.sources.images import Unreadable
from histodg.sources.labels import map_option
from histodg.sources.listing import origin
from histodg.sources.names import match_key
from histodg.sources.patch_files import patch_origin, scan_patches, tidied
from histodg.sources.reader import Input as Input
from histodg.sources.reader import SampleTable
from histodg.sources.request import ReadRequest
from histodg.sources.slides.accounts import ADVICE
from histodg.sources.slides.slide import DamagedRegion
from histodg.sources.slides.tiles import Grid, annotated_tiles, read_tile, read_tiles, workers_for
from histodg.targets import Target
from histodg.targets.units import in_another_unit

ImageOf = Callable[[int], Image]
"""From the number of a row of the cases to its patch, which is read again."""


class _Row(NamedTuple):
    domain: str
    group: str
    origin: str
    label: str
    hash: int
    other: dict[str, str] | None

    @classmethod
    def of(cls, entry: Entry, origin: str, label: str, content: int) -> "_Row":
        return cls(entry.domain, entry.group, origin, label, content, entry.other)


class _Read(NamedTuple):
    """The samples in the order in which they were read and scored."""

    rows: list[_Row]
    scored: Scored
    image_of: ImageOf | None = None


@contextmanager
def scored_cases(
    model: Model,
    source: Input,
    command: list[str],
    options: Mapping[str, Any],
    subgroups: Sequence[str] = (),
    unit_factor: float | None = None,
) -> Iterator[tuple[Cases, ImageOf | None]]:
    """Yields the cases that `ReadingOptions` give and, until the block ends, their patches.

    `command` starts the advice in messages.
    """
    given = dict(options)
    patch_mpp, resize = given.pop("patch_mpp", None), bool(given.pop("resize", False))
    model.card.with_scale(patch_mpp)  # It refuses a contradiction, before anything is read.
    if unit_factor is not None and model.classes:
        raise UserError("--unit-factor is for times and values, and this model has classes.")
    if unit_factor is not None and not 0 < unit_factor < math.inf:
        raise UserError(f"--unit-factor must be above 0, not {unit_factor:g}.")
    with samples_for(model.card, source, command, given, labelled=True) as (request, samples):
        if model.classes:
            _class_numbers(model, {entry.label for entry in samples.entries} - {""}, samples.given)
        elif unit_factor != 1:
            _require_unit_of_training(model.target, samples, unit_factor)
        for column in subgroups:  # A wrong name is refused before anything is scored.
            subgroups_of([entry.other for entry in samples.entries], column)
        if samples.kind == "patches":
            read = _score_patches(PatchReader(model, request, samples, patch_mpp, resize))
        elif samples.kind == "slides":
            read = _score_tiles(model, _tiled_as_trained(model, request, patch_mpp), samples)
        else:
            read = _score_slides(model, request, samples)
        yield _as_cases(model, read, samples.given, unit_factor)


def _with_outcomes(target: Target, table: pd.DataFrame, unit_factor: float | None) -> pd.DataFrame:
    """Adds the target's columns, which are read from `label` and brought into the model's unit."""
    outcomes = pd.DataFrame(map(target.encode, table["label"]), columns=list(target.columns))
    outcomes[target.columns[0]] *= unit_factor or 1
    return table.join(outcomes)


def _require_unit_of_training(
    target: Target, samples: SampleTable, unit_factor: float | None
) -> None:
    """Only the ranking would be right in another unit, and no error or survival curve."""
    rows = [(entry.domain, entry.group, entry.label) for entry in samples.entries if entry.label]
    table = pd.DataFrame(rows, columns=["domain", "group", "label"])
    if sites := in_another_unit(target, _with_outcomes(target, table, unit_factor)):
        converted = f", multiplied by {unit_factor:g}," if unit_factor else ""
        raise UserError(
            f"The {target.columns[0]}s of {samples.given}{converted} seem to be in another unit "
            f"than the model was trained with. Their medians are:{bullets(sites, 5)}"
            "--unit-factor multiplies them all: 0.03285 turns days into months, 30.44 months into "
            "days, and 0.01 percent into shares. If the unit is right, give --unit-factor 1."
        )


def _as_cases(
    model: Model, read: _Read, given: Path, unit_factor: float | None
) -> tuple[Cases, ImageOf | None]:
    """Sort the samples by their content, so that no score depends on the order of the source."""
    table = pd.DataFrame(read.rows)
    if model.classes:
        table["label"] = table["label"].map(_class_numbers(model, set(table["label"]), given))
    else:
        table = _with_outcomes(model.target, table, unit_factor)
    table = table.sort_values(["domain", "group", "label", "hash"], kind="stable")
    order, distances, image_of = table.index.to_numpy(), read.scored.distances, read.image_of
    scored = Scored(read.scored.logits[order], None if distances is None else distances[order])
    cases = Cases(table.reset_index(drop=True), scored)
    if image_of is None:
        return cases, None
    return cases, lambda row: image_of(order[row])


def _class_numbers(model: Model, labels: set[str], given: Path) -> dict[str, int]:
    own = {match_key(name): number for number, name in enumerate(model.classes)}
    if others := sorted(label for label in labels if match_key(label) not in own):
        renaming, leaving = (map_option(others[0], to) for to in (model.classes[0], "exclude"))
        raise UserError(
            f"{given} has labels that the model does not know: {listing(others, 8)}. Its classes "
            f"are {', '.join(model.classes)}. Say what each is, as in {renaming}, or leave "
            f"it out with {leaving}."
        )
    return {label: own[match_key(label)] for label in labels}


def _tiled_as_trained(model: Model, request: ReadRequest, patch_mpp: float | None) -> ReadRequest:
    """Here `--mpp` is the scale of the slides that state none, which `add` calls `--slide-mpp`."""
    card = model.card
    own = {"tile": card.tile, "icc": card.icc, "min_tissue": card.min_tissue}
    own["slide_mpp"] = request.mpp
    for_slides = {name: value for name, value in own.items() if value is not None}
    scale = model.field_of_view(1, patch_mpp) / card.tile
    return replace(request, size=card.size, mpp=scale, for_slides=for_slides | request.for_slides)


def _score_patches(reader: PatchReader) -> _Read:
    request, samples = reader.request, reader.samples
    entries, *_ = scan_patches(request, samples.given, tidied(request, samples.entries))
    rows = []

    def images() -> Iterator[Image]:
        for image, entry in zip(reader.images(entries), entries, strict=True):
            name = patch_origin(entry)
            rows.append(_Row.of(entry, name, entry.label, patch_hash(image)))
            yield image

    def image_of(row: int) -> Image:
        (image,) = reader.images([entries[row]])
        return image

    with progress("Scoring patches", len(entries)) as advance:
        return _Read(rows, reader.model.score(images(), advance), image_of)


def _score_tiles(model: Model, request: ReadRequest, samples: SampleTable) -> _Read:
    """Score the tiles of annotated slides as they are cut."""
    found = examine(request, samples)
    tiling, workers = found.source.tiling, workers_for(model.device.type)
    assert tiling
    _class_numbers(model, set(found.source.info.classes), samples.given)
    rows: list[_Row] = []
    places: list[tuple[Grid, tuple[int, int]]] = []
    skip_damage = request.allowed.skip_unreadable

    def images(entry: Entry) -> Iterator[Image]:
        assert entry.mpp
        before = len(rows)
        with read_tiles(found.root / entry.path, workers) as reader:
            slide = reader.describe()
            grid = Grid.of(reader.path, slide, entry.mpp, tiling, model.card.size, skip_damage)
            for label, tile in annotated_tiles(reader, grid, found.root, entry, tiling):
                image = model.as_stored(tile.views[0])
                name = f"{origin(entry.path)}@{tile.corner[0]},{tile.corner[1]}"
                rows.append(_Row.of(entry, name, label, patch_hash(image)))
                places.append((grid, tile.corner))
                yield image
        if reader.damaged:
            say(f"warning: Left out {counted(reader.damaged, 'damaged tile')} of {entry.where}.")
        if len(rows) == before:
            say(f"warning: No tile was taken from {entry.where}.")

    parts = []
    with progress("Scoring slides", len(found.entries)) as advance:
        for entry in found.entries:
            try:
                parts.append(model.score(images(entry)))
            except DamagedRegion as reason:
                raise UserError(
                    f"Cannot cut {entry.where}: {reason}. --skip-unreadable leaves out such tiles."
                ) from None
            except Unreadable as reason:
                raise UserError(f"Cannot cut {entry.where}: {reason}.") from None
            advance(1)
    if not rows:
        raise UserError(f"No tile was taken from the slides of {samples.given}. {ADVICE}")
    return _Read(rows, _joined(parts), lambda row: model.as_stored(read_tile(*places[row])))


def _score_slides(model: Model, request: ReadRequest, samples: SampleTable) -> _Read:
    """Score slides with one label each, from their pixels or their stored features."""
    if "max_per_slide" in request.for_slides:
        raise UserError("This model judges all of a slide's tissue. Leave out --max-per-slide.")
    if samples.kind == "bags":
        found = examine(replace(request, mpp=None), samples)
        require_same_features(model.card, found.source.info, samples.given)
    else:
        found = examine(_tiled_as_trained(model, request, None), samples)
    tiling, rows, parts, failures = found.source.tiling, [], [], []
    with progress("Scoring slides", len(found.entries)) as advance:
        for entry in found.entries:
            path = found.root / entry.path
            try:
                if tiling:
                    bag = bag_of_slide(model, path, entry.mpp, tiling.min_tissue)
                else:
                    bag = read_bag(path)
            except UserError as error:
                failures.append(str(error))
            else:
                parts.append(model.score_bag(bag.features))
                name, content = (
                    origin(entry.path),
                    bag_hash(bag.features[:, : model.networks.first_width]),
                )
                rows.append(_Row.of(entry, name, entry.label, content))
            advance(1)
    if failures:
        problem = f"Cannot score {counted(len(failures), 'slide')}:{bullets(failures, 10)}"
        if not (rows and request.allowed.skip_unreadable):
            raise UserError(problem + "Mend them, or leave them out with --skip-unreadable.")
        say(f"warning: {problem.rstrip()}")
    return _Read(rows, _joined(parts))


def _joined(parts: Sequence[Scored]) -> Scored:
    distances = [part.distances for part in parts if part.distances is not None]
    logits = np.concatenate([part.logits for part in parts])
    return Scored(logits, np.concatenate(distances) if distances else None)
