"""The samples that a method gets most wrong, with the images of those that are patches."""

import io
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd
import PIL.Image

from histodg._util.images import Image
from histodg.analysis.recalibration import with_common_shares
from histodg.analysis.results import Results
from histodg.errors import UserError
from histodg.render.document import Block, Section, Thumbnail, Thumbnails
from histodg.render.pages import RowKeys
from histodg.shards.index import Location, read_index
from histodg.shards.reader import Reader
from histodg.targets import PERCENT, Classes
from histodg.workspace import Workspace

PER_DOMAIN = 8
MOST_SHOWN = 64
LARGEST_SIDE = 224
HINT = "Confident mistakes are worth a look: some may be wrong labels."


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
    folds = results.folds(dataset).values() if results.specs[dataset].data.classes else ()
    mistakes = [m for own in folds for d in own for m in _worst(results, dataset, method, d)]
    mistakes = _few_enough(mistakes)
    if results.sample(dataset) == "slide":
        with suppress(UserError, FileNotFoundError):
            mistakes = _with_names(mistakes, workspace, dataset)
        return Gallery(method, "slides", mistakes, HINT)
    if not mistakes:
        return Gallery(method, "patches", [], "")
    fingerprint = results.runs(dataset, method)[0].spec.data.fingerprint
    try:
        shown = _with_images(mistakes, workspace, dataset, fingerprint)
        return Gallery(method, "patches", shown, f"As packed, before any stain treatment. {HINT}")
    except (UserError, FileNotFoundError):
        problem = (
            f"No images: the shards of {dataset} that these runs used are not in this workspace, "
            "or are damaged. Fetch them with `dvc pull`, or build them with `dvc repro`."
        )
        return Gallery(method, "patches", mistakes, problem)


def _few_enough(mistakes: Sequence[Mistake]) -> list[Mistake]:
    """Keeps all mistakes of a few domains, and only the most confident of many."""
    if len(mistakes) <= MOST_SHOWN:
        return list(mistakes)
    return sorted(mistakes, key=lambda mistake: -mistake.confidence)[: MOST_SHOWN // 2]


def mistake_blocks(mistakes: Sequence[Mistake], keys: RowKeys) -> list[Block]:
    """Shows the mistakes under row keys, in a grid for each domain if there are few domains."""

    def shown(mistake: Mistake, *place: str) -> Thumbnail:
        names = keys.sample(mistake.origin or mistake.key, mistake.domain, mistake.group)
        if mistake.group:
            names += f", patient {keys.patient(mistake.group)}"
        answer = f"called {mistake.predicted} ({PERCENT.text(mistake.confidence)}%)"
        return Thumbnail(mistake.jpeg, mistake.label, [answer, names, *place])

    mistakes = _few_enough(mistakes)
    domains = sorted({mistake.domain for mistake in mistakes})
    if len(domains) > MOST_SHOWN // PER_DOMAIN:
        return [Thumbnails([shown(mistake, mistake.domain) for mistake in mistakes])]
    return [
        Section(domain, [Thumbnails([shown(m) for m in mistakes if m.domain == domain])])
        for domain in domains
    ]


def _worst(results: Results, dataset: str, method: str, domain: str) -> list[Mistake]:
    picks = results.picks(dataset, method, domain, results.main_metric).values()
    tables = [table for pick in picks if (table := results.tallies.rows(pick)) is not None]
    if not tables:
        return []
    stacked = pd.concat(tables).filter(regex=r"^(key|group|label|p\d+|share\d+)$")
    patches = stacked.groupby(["key", "group", "label"], as_index=False, observed=True).mean()
    probabilities, target = with_common_shares(patches, results.specs[dataset].data.target)
    labels = target.truth(patches)
    assert isinstance(target, Classes)
    predicted = target.called(probabilities)
    order = np.argsort(probabilities[np.arange(len(labels)), labels], kind="stable")
    classes = results.specs[dataset].data.classes
    return [
        Mistake(
            domain,
            patches["key"].iloc[row],
            patches["group"].iloc[row],
            classes[labels[row]],
            classes[predicted[row]],
            float(probabilities[row, predicted[row]]),
        )
        for row in order[(predicted != labels)[order]][:PER_DOMAIN]
    ]


def _with_names(mistakes: list[Mistake], workspace: Workspace, dataset: str) -> list[Mistake]:
    """Finds the slides' files. A key is a hash of a slide's name, and so holds in any shards."""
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
