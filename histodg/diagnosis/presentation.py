"""A diagnosis in the terminal, as JSON and as a figure."""

import json
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure
from sklearn.manifold import TSNE
from sklearn.preprocessing import StandardScaler

from histodg._util.outputs import write_output
from histodg._util.private_paths import redact
from histodg.diagnosis.survey import Diagnosis, sample_noun
from histodg.render.figures import Picture, style
from histodg.render.formats import print_table, printable
from histodg.render.pages import dataset_title
from histodg.render.table import NOTHING, Table, TableEntry, percent, words
from histodg.render.verdict import gap_sentence

MOST_POINTS = 1200
MEANINGS = {
    "covariate": "in every class, the domains can be told apart by their looks",
    "prior": "class shares differ, which moves accuracy and F1; judge by balanced accuracy",
    "class-conditional": "the classes' features differ in other ways from domain to domain",
}
POSTERIOR = (
    "Posterior shift, where domains would label the same {} differently, cannot be measured "
    "from these data: it needs repeated labels. It can show as prior or class-conditional shift."
)


def advice(diagnosis: Diagnosis) -> str:
    """That domains differ does not show that a classifier suffers from it. Only runs show that."""
    observed, kind = diagnosis.observed, diagnosis.info.kind
    looks_differ = "covariate" in diagnosis.shifts and diagnosis.shifts["covariate"].found
    if observed is None:
        return (
            "A shift need not cost any accuracy, and one that is not found may still exist. "
            "The domain gap needs several trials of ERM, with their predictions: run "
            f"`histodg sweep -d {diagnosis.info.name} -a ERM --trials 3`."
        )
    measured = gap_sentence(observed.gap, provisional=observed.provisional, kind=kind)
    line = f"From this workspace's runs: {measured}"
    if observed.gap.drop.sign <= 0 and not observed.gap.cause:
        return f"{line} So nothing shows that a shift does harm, or that a remedy is needed."
    if not looks_differ:
        return line
    remedies = "other encoders" if kind == "bags" else "stain treatments"
    return f"{line} As the domains' looks differ, {remedies} are worth a try."


def _number(value: float | None) -> TableEntry:
    return TableEntry(NOTHING if value is None else f"{value:.2f}", value)


def _encoder_table(diagnosis: Diagnosis) -> Table:
    rows = [
        [words(e.name), _number(e.robustness), percent(e.site_accuracy), percent(e.class_accuracy)]
        for e in diagnosis.encoders
    ]
    guesses = (percent(1 / diagnosis.sample[column].nunique()) for column in ("domain", "label"))
    notes = [
        "The index is 1 if a sample's neighbours share its class, and 0 if they share its site.",
        "Accuracies are balanced, and of a linear classifier on unseen patients or slides.",
        f"From the site alone, the class is told with {diagnosis.label_from_site:.1%}.",
    ]
    return Table(
        "encoders",
        "What the features follow",
        ["encoder", "robustness index", "tells the site, %", "tells the class, %"],
        rows,
        notes,
        [words("chance"), _number(diagnosis.encoders[0].robustness_by_chance), *guesses],
    )


def print_diagnosis(diagnosis: Diagnosis) -> None:
    rows = [
        [
            words(name),
            _number(shift.size),
            _number(shift.at_least),
            words(f"found: {MEANINGS[name]}" if shift.found else "not found"),
        ]
        for name, shift in diagnosis.shifts.items()
    ]
    notes = [POSTERIOR.format(sample_noun(diagnosis.info))]
    title = f"{dataset_title(diagnosis.info)}: shifts between domains, from 0 (none) to 1"
    if len(diagnosis.encoders) > 1:
        title += f", by {diagnosis.encoders[0].name}"
    print_table(Table("shifts", title, ["shift", "size", "at least", "verdict"], rows, notes))
    rows = [[words(name), *map(_number, row)] for name, row in diagnosis.domains.iterrows()]
    title, notes = "Classes", []
    if diagnosis.info.kind == "patches":
        title += " and stains"
        notes = ["Tilt is the angle between a domain's stain vector and the mean of all domains'."]
    print_table(Table("domains", title, ["domain", *diagnosis.domains], rows, notes))
    print_table(_encoder_table(diagnosis))
    for line in (*(f"Warning: {warning}" for warning in diagnosis.warnings), advice(diagnosis)):
        print(printable(line))


def diagnosis_files(folder: Path) -> list[Path]:
    return [folder / "diagnosis.json", folder / "embedding.png"]


def save_diagnosis(
    diagnosis: Diagnosis, folder: Path, backbones: Sequence[str], force: bool = False
) -> list[Path]:
    """Write the JSON file and the figure, without the folders of the `backbones`' weights."""
    figures, picture = diagnosis_files(folder)
    found = {
        "dataset": diagnosis.info.name,
        "synthetic": diagnosis.info.synthetic,
        "shifts": {name: vars(shift) for name, shift in diagnosis.shifts.items()},
        "domains": json.loads(diagnosis.domains.to_json(orient="index")),
        "encoders": [vars(e) | {"name": redact(e.name, backbones)} for e in diagnosis.encoders],
        "label_from_site": diagnosis.label_from_site,
        "warnings": [redact(warning, backbones) for warning in diagnosis.warnings],
        "advice": advice(diagnosis),
    }
    text = json.dumps(found, indent=1, ensure_ascii=False, allow_nan=False)
    write_output(figures, f"{text}\n", force=force, private=False)
    drawn = Picture("embedding", "", _draw(diagnosis)).render("png")
    write_output(picture, drawn, force=force, private=False)
    return [figures, picture]


def _draw(diagnosis: Diagnosis) -> Figure:
    rows = np.random.default_rng(0).permutation(len(diagnosis.sample))[:MOST_POINTS]
    sample = diagnosis.sample.iloc[rows]
    features = StandardScaler().fit_transform(diagnosis.features[rows])
    embedding = TSNE(perplexity=min(30, len(rows) / 4), max_iter=500, random_state=0)
    points = embedding.fit_transform(features)
    classes = np.array(diagnosis.info.strata)[sample["label"]]
    panels = [
        ("Features (t-SNE), by domain", points, sample["domain"].to_numpy()),
        ("Features (t-SNE), by class", points, classes),
    ]
    if "eosin" in sample:
        stains = sample[["haematoxylin", "eosin"]].to_numpy()
        panels.append(("Mean stain, by domain", stains, sample["domain"].to_numpy()))
    with style():
        figure = Figure(figsize=(13 / 3 * len(panels), 4.8), layout="constrained")
        figure.suptitle(printable(dataset_title(diagnosis.info)), fontweight="bold")
        for axes, (title, places, names) in zip(
            figure.subplots(1, len(panels)), panels, strict=True
        ):
            kinds = sorted(set(names))
            dots = [axes.scatter(*places[names == k].T, s=7, alpha=0.7, lw=0) for k in kinds]
            below = {"loc": "upper center", "bbox_to_anchor": (0.5, -0.1)}
            axes.legend(dots, [*map(printable, kinds)], ncols=2, markerscale=2.5, **below)
            if places is points:
                axes.set(title=title, xticks=[], yticks=[])
            else:
                axes.set(title=title, xlabel="haematoxylin density", ylabel="eosin density")
    return figure
