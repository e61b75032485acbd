"""Our scores beside those of the paper, and rank on full against rank on small data."""

import csv
from collections.abc import Sequence
from functools import cache
from importlib import resources
from statistics import correlation

from histodg._util.files import slug
from histodg.analysis.results import Results
from histodg.config import Metric
from histodg.dataset import SMALL_SUFFIX
from histodg.render.entries import (
    CHANCE,
    chance_entry,
    dataset_label,
    footnotes,
    method_entry,
    overall_chance,
    score_entry,
)
from histodg.render.table import Table, TableEntry, percent, shaded, words
from histodg.targets import MEASURES

PUBLISHED: tuple[Metric, ...] = ("accuracy", "f1")
CREDIT = (
    "The paper's figures are from Tables 1 and 2 of Zamanitajeddin, Jahanifar, Xu, Siraj and "
    "Rajpoot, Benchmarking Domain Generalization Algorithms in Computational Pathology "
    "(arXiv 2409.17063)."
)
NO_REPLICATION = (
    "Even at the paper's settings ours is no exact replication: Transfer, SANDMask, MTL, EQRM and "
    "TRM are corrected, StainAug and the stain reference are reconstructed, validation is not "
    "augmented, and the released HISTOPANTUM is half the paper's size."
)


@cache
def _published() -> dict[tuple[str, str], dict[str, str]]:
    text = (resources.files("histodg.render") / "paper-results.csv").read_text("utf-8")
    return {(row["dataset"], row["algorithm"]): row for row in csv.DictReader(text.splitlines())}


def _published_entry(dataset: str, method: str, metric: str) -> TableEntry:
    if (row := _published().get((dataset, method))) is None:
        return TableEntry("")
    mean, error = row[metric], row[f"{metric}_se"]
    return TableEntry(f"{mean} ± {error}", float(mean) / 100, float(error) / 100)


def ranks(scores: Sequence[float]) -> list[float]:
    """1 for the highest. Equal scores share the mean of their ranks."""
    return [sum(other > s for other in scores) + (scores.count(s) + 1) / 2 for s in scores]


def rank_correlation(pairs: Sequence[tuple[float, float]]) -> str:
    first, second = [pair[0] for pair in pairs], [pair[1] for pair in pairs]
    if len(pairs) < 3 or len(set(first)) < 2 or len(set(second)) < 2:
        return "needs three algorithms with different scores"
    return f"{correlation(ranks(first), ranks(second)):.2f} over {len(pairs)} algorithms"


def paper_table(results: Results, dataset: str) -> Table | None:
    """None unless the paper reports one of these methods on this dataset."""
    methods = results.methods(dataset)
    if not any((dataset, method) in _published() for method in methods):
        return None
    header, rows = ["algorithm"], [[method_entry(results, method, dataset)] for method in methods]
    notes, chance = [], [words(CHANCE)]
    for metric in (metric for metric in PUBLISHED if metric in results.recorded):
        chance += [chance_entry(results, dataset, None, metric), TableEntry("")]
        header += [MEASURES[metric].title, f"paper's {MEASURES[metric].title}"]
        pairs = []
        for method, row in zip(methods, rows, strict=True):
            ours = score_entry(results, dataset, method, None, metric)
            theirs = _published_entry(dataset, method, metric)
            row += [ours, theirs]
            if ours.value is not None and theirs.value is not None:
                pairs.append((ours.value, theirs.value))
        notes.append(
            f"Spearman's rank correlation with the paper, by {MEASURES[metric].title}: "
            f"{rank_correlation(pairs)}."
        )
    notes += [*footnotes(rows), CREDIT]
    if not results.imported:
        notes += [NO_REPLICATION, *_other_settings(results, dataset)]
    title = f"{dataset_label(results, dataset)}: beside the paper, in %"
    return Table(f"{slug(dataset)}-paper", title, header, shaded(rows), notes, chance)


def _other_settings(results: Results, dataset: str) -> list[str]:
    if dataset not in results.specs:
        return []
    protocol, settings = results.specs[dataset].protocol, results.settings
    compared = [
        ("train.backbone", protocol.backbone, "resnet50.tv_in1k"),
        ("train.steps", protocol.steps, 5000),
        ("split.by", protocol.split_by, "patch"),
        ("sweep.draws", len(results.draws(dataset)), 3),
        ("sweep.trials", len(results.trials(dataset)), 3),
        ("report.selection", settings.selection, "training-domain"),
        ("report.select_by", settings.select_by, "own"),
        ("report.part", settings.part, "in"),
        ("report.by", settings.by, "sample"),
    ]
    other = [f"{name} {ours} (paper: {its})" for name, ours, its in compared if ours != its]
    return [f"Settings that differ from the paper's: {', '.join(other)}."] if other else []


def rank_table(results: Results) -> Table | None:
    """The paper's Figure 5, over the datasets that were run both whole and small."""
    full = [name for name in results.datasets if name + SMALL_SUFFIX in results.datasets]
    if not full:
        return None
    metric = results.main_metric
    sizes = full, [name + SMALL_SUFFIX for name in full]
    methods, pairs, complete = [], [], []
    for method in results.methods(*full):
        whole, small = (results.overall(method, metric, datasets) for datasets in sizes)
        if whole.mean is not None and small.mean is not None:
            methods.append(method)
            pairs.append((whole.mean, small.mean))
            complete.append((whole.complete, small.complete))
    if len(methods) < 2:
        return None
    places = [ranks([pair[size] for pair in pairs]) for size in (0, 1)]
    rows = [
        [
            method_entry(results, method, *full),
            *(TableEntry(f"{place[index]:g}", place[index]) for place in places),
            *(percent(pairs[index][size], complete=complete[index][size]) for size in (0, 1)),
        ]
        for index, method in enumerate(methods)
    ]
    name = MEASURES[metric].title
    return Table(
        "ranks",
        f"Rank on full and on small data: {', '.join(dataset_label(results, d) for d in full)}",
        ["algorithm", "rank on full", "rank on small", f"{name} on full", f"{name} on small"],
        shaded(rows, lower_is_better=(1, 2)),
        [f"Spearman's rank correlation: {rank_correlation(pairs)}.", *footnotes(rows)],
        [
            words(CHANCE),
            *[TableEntry("")] * 2,
            *(overall_chance(results, d, metric) for d in sizes),
        ],
    )
