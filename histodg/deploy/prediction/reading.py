"""Lists the samples that a model is given, with the reader that `histodg add` uses."""

import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Literal

from histodg.deploy.card import ModelCard
from histodg.errors import UserError
from histodg.sources.archives import temporary_unpack_folder
from histodg.sources.names import recognized_group
from histodg.sources.reader import Input, SampleTable, read_samples
from histodg.sources.request import ReadRequest, Scoring

UNNAMED_DOMAIN = "local"


@contextmanager
def samples_for(
    card: ModelCard,
    source: Input,
    command: Sequence[str],
    options: Mapping[str, object],
    *,
    labelled: bool,
) -> Iterator[tuple[ReadRequest, SampleTable]]:
    """Read a source with these options of `add`, and refuse samples that the model cannot score.

    An archive's files are there until the block ends. `command` starts the advice in messages.
    """
    classes, roles = tuple(card.spec.data.classes), tuple(card.target.columns)
    scoring = Scoring(
        _domain_of(source), classes, tuple(command), labelled, _fitted_on(card), roles
    )
    with temporary_unpack_folder() as folder:
        request = ReadRequest.to_score(scoring, folder, options)
        samples = read_samples(request, source)
        _require_scorable(card, samples, labelled)
        yield request, samples


def _domain_of(source: Input) -> str:
    """Name the domain after the source. It goes on pages and cards, so it must be no patient."""
    if not isinstance(source, str | os.PathLike):
        return UNNAMED_DOMAIN
    path = Path(source).resolve()
    name = path.name if path.is_dir() else path.name.partition(".")[0]
    return name if name and not recognized_group(name) else UNNAMED_DOMAIN


def _fitted_on(card: ModelCard) -> Literal["patches", "slides", "features"]:
    if card.bags is None:
        return "patches"
    return "slides" if card.bags.holds_encoder else "features"


def _require_scorable(card: ModelCard, samples: SampleTable, labelled: bool) -> None:
    given, first = samples.given, samples.entries[0]
    if card.bags is None:
        if samples.kind == "bags":
            raise UserError(
                f"{given} is of stored features, but the model scores pixels. Give it patches or "
                "slides, or fit a model on feature files."
            )
        if samples.kind == "labelled_slides" and labelled:
            raise UserError(
                f"{given} has one label a slide, but the model scores patches. Give it annotated "
                "slides, or fit a model on whole slides."
            )
        return
    takes = "slides or feature files" if card.takes_pixels else "feature files"
    paths = (samples.root / entry.path for entry in samples.entries)
    if samples.kind != "bags" and not any(path.exists() for path in paths):
        raise UserError(
            f"No file that {given} lists is there, such as {first.where}. The model takes {takes}. "
            "A table's paths start at its folder, and --files FOLDER finds files by name."
        )
    if samples.kind in ("patches", "slides"):
        raise UserError(
            f"{given} is of patches or regions, such as {first.name}, but the model gives one "
            f"answer a slide. Give it {takes}."
        )
    if samples.kind == "labelled_slides":
        require_takes_slides(card)


def require_takes_slides(card: ModelCard) -> None:
    if not card.takes_pixels:
        raise UserError(
            "The model was fitted on stored features, so it holds no encoder for slides. Give it "
            "feature files from the same encoder."
        )
