"""What became of each annotation name: its outlines, its area and the tiles that it gave."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

from pydantic import BaseModel
from tabulate import tabulate

from histodg._util.progress import counted
from histodg.sources.entry import Entry, bullets
from histodg.sources.fingerprint import Tiling
from histodg.sources.labels import EXCLUDE, IGNORE
from histodg.sources.slides.labels import UNANNOTATED, Drawing, Labels
from histodg.sources.slides.regions import NO_CLASS, Tile

ADVICE = "Try a smaller --tile, --min-annotated or --min-tissue."


class Tally(BaseModel):
    """This counts what one annotation name gave on one slide."""

    outlines: int = 0
    """None in a mask."""
    pixels: float = 0
    tiles: int = 0


Account = dict[str, Tally]


@dataclass(frozen=True)
class CutSlide:
    entry: Entry
    account: Account
    thumbnail: Path | None
    unreadable: int = 0
    """The tiles that were left out."""

    @property
    def where(self) -> str:
        return self.entry.where + (f": see {self.thumbnail}" if self.thumbnail else "")


def account_of(labels: Labels, tiling: Tiling, tiles: Sequence[Tile] = ()) -> Account:
    outlines = labels.counts if isinstance(labels, Drawing) else Counter[str]()
    account = {n: Tally(outlines=outlines[n], pixels=area) for n, area in labels.areas.items()}
    for name in labels.sources(tiles, tiling):
        given = name if tiling.classes.get(name, IGNORE) != IGNORE else UNANNOTATED
        account.setdefault(given, Tally()).tiles += 1
    return account


def format_accounts(slides: Iterable[tuple[Entry, Account]], tiling: Tiling, cut: bool) -> str:
    tallies = defaultdict(list)
    for entry, account in slides:
        for name, tally in account.items():
            tallies[name].append((tally, tally.pixels * ((entry.mpp or 0) / 1000) ** 2))
    rows = []
    for name in sorted(tallies, key=lambda name: (name == UNANNOTATED, name)):
        outlines = sum(tally.outlines for tally, _ in tallies[name])
        area = sum(area for _, area in tallies[name])
        rows.append(
            [
                name or "(unannotated)",
                (tiling.classes[name] or "(unmapped)") if name else tiling.outside,
                f"{len(tallies[name]):,}",
                f"{outlines:,}" if outlines else "-",
                "-" if not name else f"{area:,.1f}" if area >= 10 else f"{area:.3g}",
                *[f"{sum(tally.tiles for tally, _ in tallies[name]):,}"] * cut,
            ]
        )
    if not rows:
        return "No slide has an annotation."
    headers = ["name", "class", "slides", "outlines", "area (mm²)", *["tiles"] * cut]
    align = ["left", "left", *["right"] * (len(headers) - 2)]
    table = tabulate(rows, headers, "plain", disable_numparse=True, colalign=align)
    return f"Annotation names:\n{table}"


def account_warnings(slides: Sequence[CutSlide], tiling: Tiling) -> list[str]:
    barren, fruitless = [], []
    tiles: Counter[str] = Counter()
    for slide in slides:
        given = {name: tally.tiles for name, tally in slide.account.items()}
        tiles.update(given)
        drawn = [name for name in given if name != UNANNOTATED]
        meant_none = drawn and all(tiling.classes[name] in (EXCLUDE, IGNORE) for name in drawn)
        if not any(given.values()):
            barren.append(slide.where)
        elif slide.entry.annotation and not meant_none and not any(given[name] for name in drawn):
            fruitless.append(slide.where)
    idle = [
        f"{name!r}, as in {next(slide.where for slide in slides if name in slide.account)}"
        for name, target in tiling.classes.items()
        if target not in NO_CLASS and name in tiles and not tiles[name]
    ]
    damaged = [f"{counted(s.unreadable, 'tile')} of {s.where}" for s in slides if s.unreadable]
    found = [
        (barren, "These slides gave no tile:", ADVICE),
        (
            fruitless,
            f"The annotations of these slides gave no tile, so all theirs are {tiling.outside}:",
            f"Check that the outlines lie on the tissue, and that their names are mapped. {ADVICE}",
        ),
        (idle, "These annotation names gave no tile:", ADVICE),
        (damaged, "Left out, since they cannot be decoded:", "Copy or scan these slides again."),
    ]
    return [f"{what}{bullets(lines, 20)}{remedy}" for lines, what, remedy in found if lines]
