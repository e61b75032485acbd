"""The samples that a method gets most wrong, with the images of those that are patches."""

import io
from contextlib import suppress
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd
import PIL.Image

from histodg._util.images import Image
from histodg.analysis.results import Results
from histodg.errors import UserError
from histodg.runs.predictions import probabilities_of
from histodg.shards.index import Location, read_index
from histodg.shards.reader import Reader
from histodg.workspace import Workspace

PER_DOMAIN = 8
LARGEST_SIDE = 224


@dataclass(frozen=True)
class Mistake:
    domain: str
    key: str
    group: str
    label: str
    predicted: str
    confidence: float
    """The probability of the wrong class, averaged over trials."""
    origin: str = ""
    """The sample's file. A page shows row keys in place of this, of `key` and of `group`."""
    jpeg: bytes | None = None


@dataclass(frozen=True)
class Gallery:
    method: str
    samples: str
    """What the samples are called: patches or slides."""
    mistakes: list[Mistake]
    note: str


def gallery(results: Results, dataset: str, method: str, workspace: Workspace) -> Gallery:
    mistakes = [m for d in results.domains[dataset] for m in _worst(results, dataset, method, d)]
    hint = "Confident mistakes are worth a look: some may be wrong labels."
    if results.sample(dataset) == "slide":
        with suppress(UserError, FileNotFoundError):
            mistakes = _with_names(mistakes, workspace, dataset)
        return Gallery(method, "slides", mistakes, hint)
    if not mistakes:
        return Gallery(method, "patches", [], "")
    fingerprint = results.runs(dataset, method)[0].spec.data.fingerprint
    try:
        shown = _with_images(mistakes, workspace, dataset, fingerprint)
        return Gallery(method, "patches", shown, f"As packed, before any stain treatment. {hint}")
    except (UserError, FileNotFoundError):
        problem = (
            f"No images: the shards of {dataset} that these runs used are not in this workspace, "
            "or are damaged. Fetch them with `dvc pull`, or build them with `dvc repro`."
        )
        return Gallery(method, "patches", mistakes, problem)


def _worst(results: Results, dataset: str, method: str, domain: str) -> list[Mistake]:
    picks = results.picks(dataset, method, domain, results.main_metric).values()
    tables = [table for pick in picks if (table := results.tallies.rows(pick)) is not None]
    if not tables:
        return []
    stacked = pd.concat(tables).filter(regex=r"^(key|group|label|p\d+)$")
    patches = stacked.groupby(["key", "group", "label"], as_index=False, observed=True).mean()
    probabilities, labels = probabilities_of(patches), patches["label"].to_numpy(np.int64)
    predicted = probabilities.argmax(1)
    order = np.argsort(probabilities[np.arange(len(labels)), labels], kind="stable")
    classes = results.specs[dataset].data.classes
    return [
        Mistake(
            domain,
            patches["key"].iloc[row],
            patches["group"].iloc[row],
            classes[labels[row]],
            classes[predicted[row]],
            float(probabilities[row].max()),
        )
        for row in order[(predicted != labels)[order]][:PER_DOMAIN]
    ]


def _with_names(mistakes: list[Mistake], workspace: Workspace, dataset: str) -> list[Mistake]:
    """A slide's key is a hash of its name, so it means the same slide in any shards."""
    slides = read_index(Location.of(workspace, dataset)).patches
    origins = dict(zip(slides["key"], slides["origin"], strict=True))
    return [replace(mistake, origin=origins.get(mistake.key, "")) for mistake in mistakes]


def _with_images(
    mistakes: list[Mistake], workspace: Workspace, dataset: str, fingerprint: str
) -> list[Mistake]:
    index = read_index(Location.of(workspace, dataset))
    if index.description.fingerprint != fingerprint:
        raise UserError("In other shards, the same key may be another patch.")
    reader = Reader(index)
    places = pd.MultiIndex.from_frame(index.patches[["domain", "key"]])
    shown = []
    for mistake in mistakes:
        row = places.get_loc((mistake.domain, mistake.key))
        origin = index.patches["origin"].iloc[row]
        shown.append(replace(mistake, origin=origin, jpeg=thumbnail(reader.image(row))))
    return shown


def thumbnail(patch: Image) -> bytes:
    image, buffer = PIL.Image.fromarray(patch), io.BytesIO()
    image.thumbnail((LARGEST_SIDE, LARGEST_SIDE))
    image.save(buffer, "JPEG", quality=92, subsampling=0)
    return buffer.getvalue()
