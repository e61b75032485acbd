"""Which encoder is best for the same slides: the table, and the answer in sentences."""

from histodg._util.files import slug
from histodg._util.progress import counted
from histodg._util.wording import listing
from histodg.analysis.encoders import Encoders, Entrant
from histodg.analysis.intervals import LEVEL
from histodg.analysis.results import Results
from histodg.render.details import BLANK, interval_entry
from histodg.render.entries import footnotes, measure_title, method_entry
from histodg.render.phrases import briefly
from histodg.render.table import Table, TableEntry, percent, words


def encoder_title(found: Encoders) -> str:
    return f"Which encoder, for the slides of {listing(found.datasets, 4)}"


def encoder_lines(results: Results, found: Encoders) -> list[str]:
    best, *others = (each for each in found.entrants if each.method == found.entrants[0].method)
    name = measure_title(results, found.datasets[0])
    lines = [f"With {best.method}, {best.encoder} leads in {name}, at {100 * best.score:.1f}."]
    behind = "Seemingly behind" if found.provisional else "Behind"
    for opening, is_behind in ((behind, True), ("Not shown to be behind", False)):
        named = [
            briefly(each.encoder, each.difference)
            for each in others
            if each.difference and (each.difference.sign < 0) == is_behind
        ]
        if named:
            lines.append(f"{opening}: {listing(named, 3)}.")
    if found.also_differ:
        lines.append(f"Not the encoder alone: the runs differ in {listing(found.also_differ)} too.")
    return lines


def encoder_table(results: Results, found: Encoders) -> Table:
    def difference(entrant: Entrant) -> list[TableEntry]:
        if (estimate := entrant.difference) is None:
            return [BLANK] * (3 + len(found.domains))
        return [
            percent(estimate.mean, signed=True),
            interval_entry(estimate.mean, estimate.on_these_domains),
            interval_entry(estimate.mean, estimate.over_domains),
            *(percent(value, signed=True) for value in estimate.by_domain),
        ]

    rows = [
        [method_entry(results, e.method), words(e.encoder), percent(e.score), *difference(e)]
        for e in found.entrants
    ]
    name, leader = measure_title(results, found.datasets[0]), found.entrants[0].encoder
    note = (
        f"Paired by patient and trial. {LEVEL:.0%} intervals, corrected for "
        f"{counted(found.comparisons, 'comparison')} within each method."
    )
    header = ["algorithm", "encoder", name, "difference", "on these domains", "over domains"]
    return Table(
        f"{slug(found.datasets[0])}-encoders",
        f"Encoders on the same slides: difference from {leader} in points of {name}",
        [*header, *found.domains],
        rows,
        [note, *footnotes(rows)],
    )
