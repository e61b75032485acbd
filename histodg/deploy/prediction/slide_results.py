"""Gives each slide that is scored a name of its own, and its results a place."""

import os
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from histodg.deploy.prediction.heat_maps import slide_outputs
from histodg.errors import UserError
from histodg.sources.reader import SampleTable


@dataclass(frozen=True)
class SlideInput:
    """A slide, or the file of its features."""

    path: Path
    below: Path = Path()
    """The folders that its results are put under."""
    mpp: float | None = None
    """What its row of a table gives."""

    @property
    def name(self) -> str:
        return (self.below / slide_name(self.path)).as_posix()

    def without_folder(self, message: str) -> str:
        """Reword a message about the slide for the summary, which may leave this machine."""
        return message.replace(f"{self.path.parent}/", "") if self.path.parent.name else message


def slide_name(path: Path) -> str:
    """Drop a file's suffix. A DICOM slide's folder keeps its name, which often has dots."""
    return path.resolve().name if path.is_dir() else path.stem


def slide_inputs(samples: SampleTable) -> list[SlideInput]:
    """List each file once. The results of a folder's slides keep its layout."""
    if samples.given.is_dir():
        return [
            SlideInput(samples.root / e.path, Path(e.path).parent, e.mpp) for e in samples.entries
        ]
    scales: dict[str, float | None] = {}
    for entry in samples.entries:
        if scales.setdefault(entry.path, entry.mpp) != entry.mpp:
            raise UserError(
                f"{samples.given} lists {entry.path} twice, with different mpp. Keep one."
            )
    return _told_apart([SlideInput(samples.root / path, mpp=mpp) for path, mpp in scales.items()])


def _told_apart(slides: list[SlideInput]) -> list[SlideInput]:
    """Let slides of one name keep the folders in which they differ."""
    folders = defaultdict(list)
    for slide in slides:
        folders[slide.name].append(slide.path.resolve().parent)
    return [
        replace(s, below=s.path.resolve().parent.relative_to(os.path.commonpath(folders[s.name])))
        for s in slides
    ]


def slide_targets(source: Path, slides: Sequence[SlideInput], out: Path) -> list[Path]:
    """List every file that may be written, the summary first."""
    if out.is_file():
        raise UserError(f"{out} is a file, but a slide's results need a folder.")
    # Calls for single slides may share a folder.
    files = [out / (f"{slides[0].name}.summary.csv" if slides[0].path == source else "summary.csv")]
    files += [file for s in slides for file in slide_outputs(out / s.below, slide_name(s.path))]
    inputs = {source.resolve(), *(slide.path.resolve() for slide in slides)}
    for file, count in Counter(files).items():
        if count > 1:
            raise UserError(f"Two results of {source} would be called {file.name}. Rename a slide.")
        if file.resolve() in inputs:
            raise UserError(f"A result would replace {file} itself. Choose another --out.")
    return files


def table_target(source: Path, file: Path) -> list[Path]:
    """List the only file that is written, where the results are one table."""
    if file.resolve() == source.resolve():
        raise UserError(f"The results would replace {source} itself. Choose another --out.")
    return [file]
