"""How methods go wrong on each domain: confusion matrices, and ROC and calibration curves."""

import math
import textwrap

import numpy as np
from matplotlib.axes import Axes

from histodg._util.files import slug
from histodg.analysis.evidence import Profile
from histodg.analysis.jackknife import known_mean, ratio
from histodg.analysis.results import Results
from histodg.analysis.roster import FINE_TUNED
from histodg.analysis.tallies import ROC_GRID
from histodg.analysis.verdict import Verdict
from histodg.render.entries import dataset_label, has_many_domains
from histodg.render.figures import BLUE, GREY, ORANGE, Picture, panels, style
from histodg.render.formats import Field, csv_text, printable
from histodg.runs.spec import DataStamp

MOST_NUMBERED_CLASSES = 10
LEAST_SHARE = 0.005
"""A bin of the calibration curve with fewer of the patches says nothing, and is not drawn."""

Profiles = dict[str, dict[str, Profile]]
"""Profiles are kept by domain, and then by method."""


def confusion_csv(results: Results, verdict: Verdict) -> str:
    """Writes each method's confusion matrix, as a mean over trials, with each class's recall."""
    dataset = verdict.dataset
    classes = results.specs[dataset].data.classes
    mode = [kind] if (kind := results.modes.get(dataset, FINE_TUNED)) != FINE_TUNED else []
    rows: list[list[Field]] = [
        [method, domain, name, None if math.isnan(recall) else recall, *counts, *mode]
        for method in results.methods(dataset)
        for domain in results.domains[dataset]
        if (found := verdict.evidence.profile(method, domain))
        for name, recall, counts in zip(classes, found.recalls, found.confusion, strict=True)
    ]
    called = [f"called {name}" for name in classes]
    return csv_text(
        ["algorithm", "domain", "class", "recall", *called, *["backbone"] * len(mode)], rows
    )


@style()
def profile_pictures(results: Results, verdict: Verdict) -> list[Picture]:
    """Draws the baseline and the best other method. More would hide each other."""
    dataset, ranked = verdict.dataset, results.methods(verdict.dataset)
    methods = sorted(ranked, key=lambda method: method != verdict.baseline)[:2]
    # Dealt sites may be tiny or many. The part for a paper has their pooled curves.
    profiles = {
        domain: found
        for domain in (
            ()
            if results.specs[dataset].dealing or has_many_domains(results, dataset)
            else results.domains[dataset]
        )
        if (found := {m: p for m in methods if (p := verdict.evidence.profile(m, domain))})
    }
    if not profiles:
        return []
    name, label, data = slug(dataset), dataset_label(results, dataset), results.specs[dataset].data
    colours = dict(zip(methods, (ORANGE, BLUE), strict=False))
    of = data.positive or "each class, averaged,"
    return [
        _confusions(
            f"{name}-confusion",
            f"{label}: what each class is called, in %; the diagonal is its recall",
            profiles,
            data,
        ),
        _rocs(f"{name}-roc", f"{label}: ROC of {of} against the rest", profiles, colours, data),
        _calibrations(f"{name}-calibration", f"{label}: calibration", profiles, colours),
    ]


def _confusions(name: str, title: str, profiles: Profiles, data: DataStamp) -> Picture:
    cases = [(domain, m, p) for domain, found in profiles.items() for m, p in found.items()]
    size, classes = len(data.classes), [printable(name) for name in data.classes]
    side = min(1.3 + 0.33 * size, 4.6)
    figure, grid = panels(title, len(cases), (side, side + 0.2), 4 if size < 5 else 2)
    for axes, (domain, method, profile) in zip(grid, cases, strict=True):
        shares = 100 * ratio(profile.confusion, profile.confusion.sum(1, keepdims=True))
        axes.pcolormesh(shares, cmap="Blues", vmin=0, vmax=100)
        for (row, column), share in np.ndenumerate(shares):
            if size <= MOST_NUMBERED_CLASSES and not math.isnan(share):
                colour = "white" if share > 60 else "black"
                axes.text(
                    column + 0.5, row + 0.5, f"{share:.0f}", c=colour, ha="center", va="center"
                )
        axes.set_xticks(np.arange(size) + 0.5, classes, rotation=90 * (size > 2))
        axes.set_yticks(np.arange(size) + 0.5, classes)
        axes.set(title=f"{_wrapped(domain)}\n{_wrapped(method)}", ylim=(size, 0))
        axes.tick_params(length=0)
    figure.supxlabel("called", size=9)
    figure.supylabel("labelled", size=9)
    return Picture(name, title, figure)


def _rocs(
    name: str, title: str, profiles: Profiles, colours: dict[str, str], data: DataStamp
) -> Picture:
    figure, grid = panels(title, len(profiles), (2.4, 2.7), 4)
    shown = slice(None) if data.positive_label is None else [data.positive_label]
    for axes, (domain, found) in zip(grid, profiles.items(), strict=True):
        for method, profile in found.items():
            area = float(known_mean(profile.aurocs[shown]))
            label = (
                f"{printable(method)}: {'undefined' if math.isnan(area) else f'{100 * area:.1f}'}"
            )
            axes.plot(ROC_GRID, known_mean(profile.roc[shown], 0), c=colours[method], label=label)
        _unit_square(axes, domain, "AUROC")
    figure.supxlabel("false-positive rate", size=9)
    figure.supylabel("sensitivity", size=9)
    return Picture(name, title, figure)


def _calibrations(name: str, title: str, profiles: Profiles, colours: dict[str, str]) -> Picture:
    figure, grid = panels(title, len(profiles), (2.4, 2.7), 4)
    for axes, (domain, found) in zip(grid, profiles.items(), strict=True):
        for method, profile in found.items():
            kept = profile.share >= LEAST_SHARE
            places = profile.confidence[kept], profile.accuracy[kept]
            label = f"{printable(method)}: {100 * profile.calibration_error:.1f}"
            axes.plot(*places, c=colours[method], linewidth=1, label=label)
            axes.scatter(*places, 6 + 90 * profile.share[kept], colours[method], clip_on=False)
        _unit_square(axes, domain, "calibration error")
    figure.supxlabel("confidence in the answer; a larger dot holds more samples", size=9)
    figure.supylabel("share of right answers", size=9)
    return Picture(name, title, figure)


def _wrapped(name: str) -> str:
    return textwrap.fill(printable(name), 24)


def _unit_square(axes: Axes, domain: str, legend: str) -> None:
    axes.plot([0, 1], [0, 1], c=GREY, linewidth=0.8, linestyle="--")
    axes.set(
        title=_wrapped(domain), xlim=(0, 1), ylim=(0, 1), xticks=[0, 0.5, 1], yticks=[0, 0.5, 1]
    )
    axes.legend(title=legend, loc="lower right", fontsize=7, title_fontsize=7, handlelength=1)
