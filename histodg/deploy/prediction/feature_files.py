"""Scores slides from their stored features, with a slide-level model."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path

import pandas as pd

from histodg._util.progress import progress, say
from histodg.dataset import Bag, DatasetInfo
from histodg.deploy.arrival import Arrival, summarize
from histodg.deploy.card import ModelCard
from histodg.deploy.model import Model
from histodg.deploy.prediction.attention import AttentionMap, Scan
from histodg.deploy.prediction.slide_results import (
    SlideInput,
    slide_name,
    slide_targets,
    table_target,
)
from histodg.deploy.tables import write_csv
from histodg.errors import UserError
from histodg.sources.bags.feature_files import read_bag
from histodg.sources.bags.slide_names import is_slide_file, is_tiff, without_suffix
from histodg.sources.entry import bullets
from histodg.sources.folders import walk


def require_same_features(card: ModelCard, features: Bag | DatasetInfo, source: Path) -> None:
    """Refuse features of another encoder or scale, whose answers would mean nothing."""
    own, encoder = card.bags, features.encoder
    assert own
    width = features.features.shape[1] if isinstance(features, Bag) else features.width
    remedy = "Give it the slides." if own.holds_encoder else "Extract them as for training."
    if not own.may_come_from(encoder):
        raise UserError(
            f"{source} has features of {encoder}, but the model was fitted on those of "
            f"{own.encoder}. {remedy}"
        )
    if width != own.width:
        raise UserError(
            f"{source} has features of width {width:,}, but the model was fitted on those of "
            f"{own.encoder or 'an encoder'} with width {own.width:,}. {remedy}"
        )
    if not own.may_have_scale(microns := features.tile_microns):
        raise UserError(
            f"{source} has features of another scale: its tiles are {microns:g} µm wide, but the "
            f"model was fitted on tiles of {own.tile_microns:g} µm. {remedy}"
        )


def feature_targets(source: Path, slides: Sequence[SlideInput], out: Path) -> list[Path]:
    """List every file that may be written, the table first. A CSV file gets the table alone."""
    if out.suffix.lower() != ".csv" or out.is_dir():
        return slide_targets(source, slides, out)
    return table_target(source, out)


def slides_of_features(files: Sequence[SlideInput], place: Path) -> dict[str, Path]:
    """Find the slide that each feature file was made from, by its name, at or below `place`."""
    if not place.exists():
        raise UserError(f"--slides {place} does not exist. Give the slides' folder.")
    by_name = defaultdict(list)
    for path in (place / name for name in walk(place)) if place.is_dir() else [place]:
        if is_slide_file(path.name) or is_tiff(path.name):
            by_name[without_suffix(path.name)].append(path)
    matches = {file.name: by_name[without_suffix(file.path.name)] for file in files}
    unmatched = [
        f"{name}: {' and '.join(map(str, paths)) or 'no slide of that name'}"
        for name, paths in matches.items()
        if len(paths) != 1
    ]
    if unmatched:
        raise UserError(
            f"--slides {place} must hold one slide for each feature file:{bullets(unmatched, 10)}"
            "Give the folder of their slides, or leave out --slides."
        )
    return {name: paths[0] for name, paths in matches.items()}


def predict_features(
    model: Model,
    source: Path,
    slides: Sequence[SlideInput],
    out: Path | None,
    *,
    mpp: float | None = None,
    scans: Mapping[str, Path],
    force: bool = False,
) -> tuple[pd.DataFrame, list[Path], Arrival]:
    """Return a row for each slide, and the files written. `scans` has the slides that were given.

    A slide that fails is named at the end, when the others' results are written.
    """
    table_file, *maps = feature_targets(source, slides, out) if out else [None]
    rows: dict[str, dict[str, object]] = {slide.name: {"slide": slide.name} for slide in slides}
    distances, failures, files, notes = {}, {}, [], set()
    with progress("Scoring slides", len(slides)) as advance:
        for slide in slides:
            try:
                bag = read_bag(slide.path)
                require_same_features(model.card, bag, slide.path)
                scan = Scan.of(scans[slide.name], bag) if maps and slide.name in scans else None
            except UserError as error:
                if slide.path == source:
                    raise
                failures[slide.name] = str(error)
                continue
            finally:
                advance(1)
            scored = model.score_bag(bag.features)
            answer = {name: values[0] for name, values in model.columns(scored).items()}
            rows[slide.name] |= {"tiles": len(bag.features), **answer}
            distances[slide.name] = scored.distances
            if not (out and maps):
                continue
            scale = slide.mpp or (scan.slide.mpp if scan else None) or mpp
            if drawn := AttentionMap.of_bag(
                slide_name(slide.path), model, scored, bag, scale, scan
            ):
                files += drawn.save(out / slide.below, force=force)
                notes.add(_note_on_places(drawn, scan))
    for note in sorted(notes - {""}):
        say(note)
    arrival = summarize(model, distances)
    for name, judged in arrival.slides.items():
        rows[name] |= {"limit": judged.limit, "unlike": judged.unlike}
    errors = [slide.without_folder(failures.get(slide.name, "")) for slide in slides]
    table = pd.DataFrame([rows[slide.name] for slide in slides]).assign(error=errors)
    if table_file and distances:
        table = table.astype({"tiles": "Int64"})
        write_csv(table, table_file, force=force)
        files.insert(0, table_file)
    if failures:
        raise UserError(
            f"{len(failures):,} of {len(slides):,} slides were not scored:"
            + bullets(list(failures.values()), 10)
            + (f"The results of the others are in {table_file}.\n{arrival}" if files else "")
        )
    return table, files, arrival


def _note_on_places(drawn: AttentionMap, scan: Scan | None) -> str:
    if drawn.in_microns:
        return "note: These files' places are in µm, so GeoJSON needs --slides FOLDER, or --mpp."
    if scan is None:
        return (
            "note: The GeoJSON counts from each slide's corner. On MIRAX and Leica slides QuPath "
            "counts from the scanned region, and shows it shifted unless you give --slides FOLDER."
        )
    return ""
