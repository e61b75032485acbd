"""Telling whether release 0.1.0 would have cut other tiles from a slide."""

from pathlib import Path

from histodg.sources.fingerprint import Tiling
from histodg.sources.slides.corrections import Correction
from histodg.sources.slides.labels import Drawing, Labels
from histodg.sources.slides.regions import islands_matter
from histodg.sources.slides.slide import Slide
from histodg.sources.slides.slide_files import slide_files


def slide_corrections(path: Path, slide: Slide) -> set[Correction]:
    found = {Correction.PIXELS} if slide.misread_before else set()
    if path.suffix.lower() != ".mrxs" and len(slide_files(path)) > 1:
        found.add(Correction.OTHER_FILES)
    return found


def label_corrections(labels: Labels, tiling: Tiling, side: int) -> set[Correction]:
    if not isinstance(labels, Drawing):
        return set()
    if labels.annotations.corrections:
        return labels.annotations.corrections
    differ = islands_matter(labels.annotations, tiling, labels.bounds, side)
    return {Correction.ISLANDS} if differ else set()
