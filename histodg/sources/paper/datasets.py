"""The names that `histodg add` knows, with the paper's settings and counts."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path

from histodg._util.progress import say
from histodg.dataset import Recipe
from histodg.errors import UserError
from histodg.sources.entry import bullets
from histodg.sources.fingerprint import Counts
from histodg.sources.paper import camelyon17, histopantum, midog
from histodg.sources.paper.download import existing, is_url, local_copy
from histodg.sources.request import AddRequest, Found
from histodg.workspace import Workspace

_USUAL = Recipe(eval_every=200)


@dataclass(frozen=True)
class Published:
    url: str | None
    fetch: Callable[[Workspace, str], Path]
    find: Callable[[AddRequest, Path], Found]
    size: int
    small_fraction: float
    domains: int
    total: int | None
    counts: Counts = field(default_factory=dict)
    recipe: Recipe = field(default_factory=_USUAL.model_copy)
    from_tcga: bool = False

    def differences(self, counts: Counts) -> list[str]:
        """Where a copy's counts are not the published ones."""
        pairs = [("domains", len(counts), self.domains)]
        if self.total is not None:
            pairs.append(("patches", sum(sum(row.values()) for row in counts.values()), self.total))
        for domain, row in self.counts.items():
            for label, count in row.items():
                pairs.append((f"{domain}, {label}", counts.get(domain, {}).get(label, 0), count))
        return [f"{what}: {here:,} here, {n:,} published" for what, here, n in pairs if here != n]


DATASETS = {
    "camelyon17": Published(
        camelyon17.URL,
        camelyon17.fetch,
        camelyon17.find,
        size=96,
        small_fraction=0.01,
        domains=5,
        total=455_953,
        recipe=Recipe(eval_every=333, smallest_crop=0.7, rotate=False, large_batches=True),
    ),
    "midog22": Published(
        midog.URL,
        midog.fetch,
        midog.find,
        size=midog.SIDE,
        small_fraction=0.3,
        domains=5,
        total=20_552,
        counts=midog.PUBLISHED,
    ),
    "midogpp": Published(
        None,
        midog.fetch,
        partial(midog.find, every_type=True),
        size=midog.SIDE,
        small_fraction=0.3,
        domains=7,
        total=None,
    ),
    "histopantum": Published(
        histopantum.URL,
        histopantum.fetch,
        histopantum.find,
        size=224,
        small_fraction=0.03,
        domains=4,
        total=140_569,
        from_tcga=True,
    ),
}


def find_published(request: AddRequest, place: str | None) -> Found:
    dataset = DATASETS[request.name]
    place = place or dataset.url
    if place is None:
        raise UserError(f"histodg does not download {request.name}. Give a copy with --from.")
    if request.mpp or request.group_pattern:
        raise UserError(
            f"{request.name} has its own scale and groups. Drop --mpp and --group-pattern."
        )
    if request.columns or request.files or request.map or request.order:
        raise UserError(
            f"{request.name} has its own table and labels. Drop --column, --files, --map and "
            "--order, or add it under a name of your own."
        )
    if is_url(place):
        copy = dataset.fetch(request.workspace, place)
    else:
        copy = local_copy(request.workspace, existing(place))
    found = dataset.find(replace(request, size=request.size or dataset.size), copy)
    info = found.source.info
    info.small_fraction, info.from_tcga = dataset.small_fraction, dataset.from_tcga
    info.recipe, info.small_recipe = dataset.recipe, _USUAL
    if differences := dataset.differences(found.source.counts):
        listed = bullets(differences, most=len(differences)).rstrip()
        say(f"warning: This copy differs from the published dataset:{listed}")
    return found
