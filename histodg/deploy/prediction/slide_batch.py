"""Scores many slides: past a broken one, from where an earlier call stopped, into one table."""

import hashlib
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch

from histodg._util.files import atomic_file, digest, file_digest
from histodg._util.outputs import is_own_output
from histodg._util.progress import counted, say
from histodg._util.stored import Stored
from histodg.deploy.arrival import Arrival, summarize
from histodg.deploy.familiarity import Distances
from histodg.deploy.model import Model, answer_in_words
from histodg.deploy.prediction.heat_maps import slide_outputs
from histodg.deploy.prediction.slide_results import SlideInput, slide_name, slide_targets
from histodg.deploy.prediction.slides import (
    SlidePrediction,
    least_tissue,
    predict_slide,
)
from histodg.deploy.tables import write_csv
from histodg.errors import UserError
from histodg.models import BACKBONES
from histodg.plugins import version_of
from histodg.sources.entry import bullets
from histodg.sources.images import Unreadable
from histodg.sources.slides.slide_files import slide_digest

RECORDS = ".histodg-scored"


class _Record(Stored):
    """Says that a slide is done. It is written after the slide's results."""

    format: int = 1
    """It is in the key: raise it when a slide would be scored or drawn otherwise."""
    key: str
    summary: dict[str, Any]
    files: dict[str, str]
    """The digest of each result, by its path from the folder of the slide's results."""


@dataclass(frozen=True)
class _Done:
    summary: dict[str, Any]
    tiles: pd.DataFrame | None
    """A row a tile, or None if the model answers for whole slides."""
    files: list[Path]
    earlier: bool = False

    def __str__(self) -> str:
        text = counted(self.summary["tiles"], "tile")
        if self.tiles is None:
            text = f"{answer_in_words(self.summary)}, from {text}"
        return f"{text} (already scored)" if self.earlier else text

    @property
    def distances(self) -> Distances | None:
        if self.tiles is not None and "distance" in self.tiles:
            return np.asarray(self.tiles["distance"], np.float32)
        found = self.summary.get("distance")
        return None if found is None else np.array([found], np.float32)


@dataclass(frozen=True)
class ScoredSlides:
    summary: pd.DataFrame
    """A row a slide."""
    table: pd.DataFrame
    """A row an answer: for each tile, or from a slide-level model for each slide."""
    files: list[Path]
    arrival: Arrival


def predict_slides(
    model: Model,
    source: Path,
    slides: Sequence[SlideInput],
    out: Path | None,
    *,
    mpp: float | None = None,
    patch_mpp: float | None = None,
    min_tissue: float | None = None,
    force: bool = False,
) -> ScoredSlides:
    """Score each slide. One that fails is named at the end, when the others are written."""
    model.field_of_view(1, patch_mpp)  # A model without a scale would fail on every slide.
    scorer = _Scorer(model, out, mpp, patch_mpp, least_tissue(model, min_tissue), force)
    done: dict[str, _Done] = {}
    failures: dict[str, str] = {}
    for number, slide in enumerate(slides, 1):
        try:
            done[slide.name] = scorer.score(slide)
            news = str(done[slide.name])
        except UserError as error:
            if slide.path == source:
                raise
            failures[slide.name] = news = str(error)
        say(f"[{number}/{len(slides)}] {slide.name}: {news}")
    arrival = summarize(model, {name: result.distances for name, result in done.items()})
    summary = _summary(slides, done, failures, arrival)
    files = slide_targets(source, slides, out)[:1] if out else []
    if files:
        write_csv(summary, files[0], force=force)
    if failures:
        raise UserError(
            f"{len(failures):,} of {len(slides):,} slides were not scored:"
            + bullets(list(failures.values()), 10)
            + (f"The results of the others are in {files[0]}.\n{arrival}" if files and done else "")
        )
    tiles = [r.tiles.assign(slide=name) for name, r in done.items() if r.tiles is not None]
    table = pd.concat(tiles, ignore_index=True) if tiles else summary
    return ScoredSlides(
        summary, table, files + [f for r in done.values() for f in r.files], arrival
    )


def _summary(
    slides: Sequence[SlideInput], done: dict[str, _Done], failures: dict[str, str], arrival: Arrival
) -> pd.DataFrame:
    rows = {name: dict(result.summary) for name, result in done.items()}
    for name, judged in arrival.slides.items():
        rows[name] |= {"distance": judged.distance, "limit": judged.limit, "unlike": judged.unlike}
    table = pd.DataFrame([{"slide": s.name, **rows.get(s.name, {})} for s in slides])
    table = table.astype({"tiles": "Int64"}) if done else table
    return table.assign(
        error=[slide.without_folder(failures.get(slide.name, "")) for slide in slides]
    )


@dataclass
class _Scorer:
    """Scores one slide at a time, unless the same results are already in `out`."""

    model: Model
    out: Path | None
    mpp: float | None
    patch_mpp: float | None
    min_tissue: float
    force: bool

    def __post_init__(self) -> None:
        self._model_digest = _digest_of(self.model) if self.out else ""

    def score(self, slide: SlideInput) -> _Done:
        folder = self.out and self.out / slide.below
        record = folder and folder / RECORDS / f"{slide_name(slide.path)}.json"
        key = self._key(slide) if record else ""
        if record and (earlier := _earlier(record, key)):
            return earlier
        scored = predict_slide(
            self.model,
            slide.path,
            mpp=self.mpp,
            corrected_mpp=slide.mpp,
            patch_mpp=self.patch_mpp,
            min_tissue=self.min_tissue,
        )
        tiles = scored.tiles if isinstance(scored, SlidePrediction) else None
        done = _Done(
            scored.summary(), tiles, scored.save(folder, force=self.force) if folder else []
        )
        if folder and record:
            # Another model's map must not stand beside the answer of one that draws none.
            for file in set(slide_outputs(folder, scored.name)) - set(done.files):
                if is_own_output(file):
                    file.unlink()
            _remember(record, key, done)
        return done

    def _key(self, slide: SlideInput) -> str:
        """Hash all that decides a slide's results."""
        try:
            content = slide_digest(slide.path)
        except Unreadable as reason:
            raise UserError(f"Cannot read the slide {slide.path}: {reason}.") from None
        options = (self.mpp, slide.mpp, self.patch_mpp, self.min_tissue)
        numbers = [value and float(value) for value in options]
        version = _Record.model_fields["format"].default
        return digest([version, self._model_digest, content, numbers])


def _remember(record: Path, key: str, done: _Done) -> None:
    files = list(done.files)
    if done.tiles is not None:
        # The CSV is for people: it rounds numbers and escapes names.
        files.append(record.with_suffix(".parquet"))
        with atomic_file(files[-1]) as temporary:
            done.tiles.to_parquet(temporary)
    digests = {f.relative_to(record.parent.parent).as_posix(): file_digest(f) for f in files}
    _Record(key=key, summary=done.summary, files=digests).write(record)


def _earlier(path: Path, key: str) -> _Done | None:
    with suppress(FileNotFoundError, UserError):
        record = _Record.read(path)
        files = {path.parent.parent / name: sha256 for name, sha256 in record.files.items()}
        if record.key == key and all(file_digest(file) == files[file] for file in files):
            stored = path.with_suffix(".parquet")
            tiles = pd.read_parquet(stored) if files.pop(stored, None) else None
            return _Done(record.summary, tiles, list(files), earlier=True)
    return None


def _digest_of(model: Model) -> str:
    """Hash a model's card, its weights, and the code of the plug-ins that it runs."""
    card, parts = (
        model.card,
        [part for rule in model.networks.members for part in (rule, rule.backbone)],
    )
    code = [version_of(type(part)) for part in (*parts, model.normalizer) if part]
    networks = (member.network for member in card.members if member.network)
    code += [BACKBONES[own.backbone].version for own in networks if not own.blueprint]
    content = hashlib.sha256(digest([card.model_dump_json(), code]).encode())
    for _, tensor in sorted(model.tensors().items()):
        content.update(tensor.cpu().reshape(-1).view(torch.uint8).numpy().data)
    if model.reference is not None:
        content.update(model.reference.tobytes())
    return content.hexdigest()
