"""Who was studied and how: the table of sites, and a methods paragraph made from the records."""

from collections.abc import Mapping
from contextlib import suppress

import pandas as pd

from histodg._util.files import slug
from histodg._util.progress import counted, plural
from histodg._util.wording import listing
from histodg.analysis.results import Results
from histodg.analysis.summaries import Summary
from histodg.analysis.verdict import Verdict
from histodg.dataset import SMALL_SUFFIX
from histodg.errors import UserError
from histodg.render.entries import case, dataset_label
from histodg.render.table import NOTHING, Table, TableEntry, count, words
from histodg.runs.record import RunRecord
from histodg.runs.spec import RunSpec
from histodg.shards.index import Location, read_index
from histodg.sources.fingerprint import Source
from histodg.sources.listing import count_left_out
from histodg.targets import MEASURES
from histodg.workspace import Workspace

MOST_STRATA = 8


def samples_studied(
    spec: RunSpec, held_out: pd.DataFrame, workspace: Workspace | None
) -> pd.DataFrame:
    """Returns each sample's `domain`, `group` and stratum, which is its `label`.

    Without the dataset's index, only the samples that were held out are known.
    """
    if workspace:
        with suppress(UserError):
            index = read_index(Location.of(workspace, spec.dataset))
            if index.description.fingerprint == spec.data.fingerprint:
                return index.patches[index.patches["domain"].isin(spec.used_domains)]
    target = spec.data.target
    return held_out.assign(label=target.strata(target.truth(held_out)))


def cohort_table(
    results: Results, dataset: str, samples: pd.DataFrame, workspace: Workspace | None
) -> Table:
    """Counts the patients, samples and outcomes of each site, the largest site first."""
    spec, noun = results.specs[dataset], plural(results.sample(dataset))
    strata = spec.data.target.stratum_names[:MOST_STRATA]
    uses = _uses(results, dataset)

    def counts(rows: pd.DataFrame) -> list[TableEntry]:
        known = rows[rows["group"] != ""].drop_duplicates(["domain", "group"])
        patients = count(len(known)) if len(known) else TableEntry(NOTHING)
        sizes = rows["label"].value_counts()
        return [patients, count(len(rows)), *(count(sizes.get(n, 0)) for n in range(len(strata)))]

    by_site = sorted(samples.groupby("domain"), key=lambda pair: (-len(pair[1]), pair[0]))
    rows = [[words(site), words(uses.get(site, "")), *counts(own)] for site, own in by_site]
    notes = [f"The last columns count {noun}.", _left_out(dataset, workspace)]
    return Table(
        f"{slug(dataset)}-cohort",
        f"{dataset_label(results, dataset)}: patients and outcomes by site",
        ["site", "use", "patients", noun, *strata],
        rows,
        [" ".join(filter(None, notes))],
        [words("all"), words(""), *counts(samples)],
    )


def _uses(results: Results, dataset: str) -> Mapping[str, str]:
    spec = results.specs[dataset]
    roles = spec.fold.roles
    uses = dict.fromkeys(roles.validation, "validation") | dict.fromkeys(roles.test, "test")
    if roles.test:
        return uses | dict.fromkeys(roles.train, "training")
    if not spec.dealing:
        return uses | dict.fromkeys(roles.train, "held out in turn")
    if not spec.tests_new_sites:
        return uses | dict.fromkeys(roles.train, "in folds of patients")
    return uses | {site: fold for fold, sites in spec.dealing.folds.items() for site in sites}


def _left_out(dataset: str, workspace: Workspace | None) -> str:
    name = dataset.removesuffix(SMALL_SUFFIX)
    if workspace is None or not workspace.source(name).is_file():
        return ""
    if not (number := count_left_out(workspace, Source.read(workspace.source(name)))):
        return "No row or file of the source is recorded as left out."
    return (
        f"{number:,} of the source's rows or files were left out. The workspace that added it "
        f"lists them, with the reasons, in .histodg/sources/{name}/left-out.csv."
    )


def methods_paragraph(results: Results, verdict: Verdict, samples: pd.DataFrame) -> str:
    """Describes the study as a paper's methods do."""
    dataset, method = verdict.dataset, str(verdict.featured)
    run = results.runs(dataset, method)[0]
    spec, noun = run.spec, results.sample(dataset)
    patients = len(samples[samples["group"] != ""].drop_duplicates(["domain", "group"]))
    whom = f" of {counted(patients, 'patient')}" if patients else ""
    synthetic = "synthetic " if spec.data.synthetic else ""
    draws, trials = len(results.draws(dataset)), len(results.trials(dataset))
    blender = results.blenders.get(dataset) if results.is_blend(method) else None
    trained = {
        m: results.runs(dataset, m)[0] for m in (blender.candidates if blender else [method])
    }
    measure, selecting = (
        MEASURES[m].title
        for m in (results.main_metric, results.selector(results.main_metric).metric)
    )
    summary = "their plain mean"
    if results.summary is Summary.OVERALL:
        summary = "a random-effects mean, whose weights follow from the sites' sizes alone"
    sentences = [
        f"We studied {counted(len(samples), synthetic + noun)}{whom} from "
        f"{counted(samples['domain'].nunique(), 'site')}.",
        _design(spec),
        *(_training(name, own) for name, own in trained.items()),
        _validation(spec),
    ]
    if not all(own.spec.protocol.is_solved for own in trained.values()):
        chosen = f" and one of {draws} draws of the hyper-parameters were" if draws > 1 else " was"
        sentences.append(
            f"The checkpoint{chosen} chosen by {selecting}, with {results.settings.selection} "
            "selection."
        )
    sentences += [
        f"The study was run {counted(trials, 'time')}, each with its own seed and split.",
        f"Held-out predictions were scored by {measure}, for each {case(results, dataset)}, and "
        f"the {'sites' if spec.tests_new_sites else 'folds'}' scores were summarized by {summary}.",
        "Intervals come from the jackknife over patients.",
    ]
    if blender:
        sentences.append(
            "The blend averaged all trials of the methods that were not clearly behind the best"
            + (", and was recalibrated by a logistic model" if spec.data.classes else "")
            + (
                ". That was decided by holding out folds of the training data."
                if spec.fold.roles.test
                else ". For each held-out fold, that was decided on the other folds alone."
            )
        )
    elif (entrants := verdict.comparison.entrants) > 1:
        sentences.append(
            f"{method} was chosen among {entrants} methods by these held-out scores, and the "
            "comparisons have Bonferroni's correction."
        )
    if verdict.forecast:
        sentences.append(
            "The forecast for a new site is a prediction interval from a random-effects model, "
            "with a log-normal prior on the deviation between sites."
        )
    if version := run.environment.versions.get("histodg"):
        sentences.append(f"The runs were made with histodg {version}.")
    return " ".join(sentences)


def _training(method: str, run: RunRecord) -> str:
    protocol, target = run.spec.protocol, run.target
    encoder = f"the {'frozen' if protocol.frozen else 'fine-tuned'} backbone {run.backbone}"
    if run.spec.data.kind == "bags":
        encoder = "stored features"
    if protocol.is_solved:
        return (
            f"{method} was a {target.probe_title} model with a fixed L2 penalty, fitted on "
            f"{encoder} with the validation samples included."
        )
    if protocol.pooling:
        encoder += (
            f", with {protocol.pooling} pooling of up to {protocol.bag_size} tiles in training"
        )
    return (
        f"{method} was trained on {encoder}, by {target.loss_title}, "
        f"for {protocol.steps:,} steps of Adam."
    )


def _design(spec: RunSpec) -> str:
    roles, dealing = spec.fold.roles, spec.dealing
    if roles.test:
        return f"{listing(roles.test, 6)} took no part in training, and served as the test."
    if dealing is None:
        return "Each site was held out in turn (internal-external cross-validation)."
    folds = f"{len(dealing.folds)} folds"
    if dealing.straddles:
        whose = "the source's own " if dealing.given else ""
        return (
            f"Samples were held out in {whose}{folds}, which share sites: no new site was tested. "
            "Each patient who is known lay in one fold."
        )
    how = (
        f"The source gave {folds} of whole sites"
        if dealing.given
        else f"Whole sites were dealt into {folds}, balanced in size and outcome"
    )
    return f"{how}, and each fold was held out in turn (internal-external cross-validation)."


def _validation(spec: RunSpec) -> str:
    if sites := spec.fold.validation_only:
        return f"{listing(sites, 6)} served for validation."
    unit = "patients" if spec.protocol.split_by == "group" else "samples"
    share = spec.protocol.validation_fraction
    return f"{share:.0%} of the training {unit} were set aside for validation."
