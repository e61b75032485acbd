"""What a reader must know beside the numbers: the protocol, and every warning."""

from collections import Counter, defaultdict
from collections.abc import Callable
from functools import partial

from histodg._util.private_paths import is_absolute, redact
from histodg._util.progress import counted, plural
from histodg._util.wording import listing
from histodg.analysis.compared import ENCODING, names_its_backbone, recipe_of, value_text
from histodg.analysis.recipes import own_settings
from histodg.analysis.results import Results
from histodg.analysis.roster import RUN_NAME
from histodg.migrations.runs import without_slide_name
from histodg.render.entries import case, dataset_label, is_settled
from histodg.render.table import OWN_SETTINGS, Table, words
from histodg.runs.fold import Dealing, Roles
from histodg.runs.record import RunRecord
from histodg.runs.spec import DataStamp, Protocol
from histodg.targets import MEASURES


def redactor(results: Results) -> Callable[[str], str]:
    """Make a function that takes absolute paths out of a sentence about these runs."""
    names = {part for run in results.records for part in run.spec.method.split("+")}
    return partial(redact, names=sorted(filter(is_absolute, names), key=len, reverse=True))


def protocol_lines(results: Results) -> list[str]:
    lines = []
    for dataset in results.datasets:
        runs = [run for run in results.records if run.spec.dataset == dataset]
        runs = [run for run in runs if not recipe_of(run.spec.method)] or runs
        runs = [run for run in runs if not run.spec.protocol.is_solved] or runs
        if not (specs := [run.spec for run in runs]):
            continue
        steps = listing(f"{spec.protocol.steps:,}" for spec in specs)
        lines.append(
            f"{dataset_label(results, dataset)}: "
            f"{', '.join(_network(runs))}, "
            f"{'' if specs[0].protocol.is_solved else f'{steps} steps, '}"
            f"{counted(len(results.draws(dataset)), 'draw')}, "
            f"{counted(len(results.trials(dataset)), 'trial')}, "
            f"split by {listing(spec.protocol.split_by for spec in specs)}"
            f"{_target(results, specs[0].data)}."
            + (
                f" {_dealing(specs[0].dealing)}"
                if specs[0].dealing and specs[0].dealing.folds
                else ""
            )
            + (f" Domains: {_roles(specs[0].roles)}." if specs[0].roles else "")
        )
        for row in sorted(results.rows(dataset).keys() - results.ensembles.keys()):
            if own := own_settings(results, dataset, row):
                settings = listing(f"{name} {value_text(value)}" for name, value in own.items())
                lines.append(f"{OWN_SETTINGS} {row} on {dataset} has its own {settings}.")
    metrics = {results.selector(metric).metric for metric in results.metrics}
    by = "each column's own metric" if len(metrics) > 1 else MEASURES[metrics.pop()].title
    whole = results.selector(results.main_metric).reported_part == "all"
    whole = whole or all(spec.dealing for spec in results.specs.values())
    part = "the whole held-out domain" if whole else "the held-out domain less its validation part"
    if results.by_group:
        part += ", with the mean probability of each group's samples"
    return [*lines, f"Selection: {results.settings.selection}, by {by}. Scored on {part}."]


def _network(runs: list[RunRecord]) -> list[str]:
    """Name the backbone, the pooling, and each optional setting that some run changes."""
    stored = runs[0].spec.data.kind == "bags"
    parts = ["stored features" if stored else f"backbone {listing(r.backbone for r in runs)}"]
    for name in ("pooling", "bag_size", "input_size", "standardize", "borders", "zero_head"):
        values = dict.fromkeys(getattr(run.spec.protocol, name) for run in runs)
        if values.keys() != {Protocol.model_fields[name].default}:
            parts.append(f"{name} {listing(map(value_text, values))}")
    return parts


def _dealing(dealing: Dealing) -> str:
    folds = f"{len(dealing.folds)} {'given ' if dealing.given else ''}folds"
    if dealing.straddles:
        return f"The samples are held out in {folds}, which do not measure a new site."
    return f"{sum(map(len, dealing.folds.values()))} sites are held out whole, in {folds}."


def _target(results: Results, data: DataStamp) -> str:
    if results.imported:
        return ""
    if data.target_kind != "classes":
        return f"; {data.target.description}"
    positive = data.positive
    if results.main_metric == "f1":
        return f"; F1 of {positive}" if positive else "; macro F1"
    return f"; the positive class is {positive}" if positive else "; no class is the positive one"


def _roles(roles: Roles) -> str:
    first = "trained on" if roles.test else "held out"
    uses = (first, roles.train), ("selected on", roles.validation), ("tested on", roles.test)
    return "; ".join(f"{use} {listing(domains, 12)}" for use, domains in uses if domains)


def version_table(results: Results) -> Table:
    """Tabulate every setting and fingerprint that decides the results."""
    facts: dict[str, dict[str, dict[str, None]]] = defaultdict(lambda: defaultdict(dict))
    for run in results.records:
        spec, machine = run.spec, run.environment
        found = spec.protocol.model_dump()
        if results.imported:
            found = {name: found[name] for name in ("backbone", "steps", "validation_fraction")}
        else:
            found = {n: v for n, v in found.items() if not (v is None or spec.protocol.ignores(n))}
            if spec.data.kind == "bags":
                unused = (*ENCODING.values(), "smallest_crop", "rotate")
                found = {name: value for name, value in found.items() if name not in unused}
            elif recipe_of(spec.method):
                found = {f"{name} of {spec.method}": value for name, value in found.items()}
            elif names_its_backbone(run):
                del found["backbone"]
                found[f"backbone of {spec.method}"] = run.backbone
            if spec.roles:
                found["domains"] = _roles(spec.roles)
            found["data fingerprint"] = spec.data.fingerprint
            found["classes" if spec.data.classes else "target"] = (
                listing(spec.data.classes) or spec.data.target_kind
            )
            if spec.data.variant_version:
                found[f"{spec.data.variant} shards"] = spec.data.variant_version
            found["training code"] = spec.code.training
            found[f"version of {spec.method}"] = spec.code.method
            found["commit"] = machine.commit or "unknown"
            found["device"] = machine.device
            found |= machine.versions
        for name, value in found.items():
            facts[name][str(value)][spec.dataset] = None
    # The backbones come first, and the methods' versions last.
    order = sorted(facts, key=lambda name: (name.startswith("version of "), "backbone" not in name))
    public, rows = redactor(results), []
    for name in order:
        for value, datasets in facts[name].items():
            where = "all" if len(datasets) == len(results.specs) else listing(datasets)
            rows.append([words(public(name)), words(public(value)), words(where)])
    return Table("versions", "Settings and versions", ["name", "value", "datasets"], rows)


def warnings(results: Results, most: int | None = 6) -> list[str]:
    """List the warnings about these runs. `most` shortens each list of names."""
    found = []
    if results.settings.selection == "oracle":
        found.append(
            "Oracle selection uses labels of the held-out domain. It is not a valid estimate of "
            "the score on an unseen domain."
        )
    for dataset, differences in results.gathered.mixed.items():
        found.append(f"Mixed on request, so {dataset}'s rows do not compare: {differences}.")
    if synthetic := [name for name, spec in results.specs.items() if spec.data.synthetic]:
        found.append(f"Synthetic data, which says nothing of real tissue: {listing(synthetic)}.")
    if results.diverged:
        found.append(
            f"{counted(len(results.diverged), 'run')} diverged, and only checkpoints from before "
            f"that can be selected: {listing((r.spec.name for r in results.diverged), most)}."
        )
    incomplete = [
        f"{method} on {dataset}"
        for dataset in results.datasets
        for method in results.methods(dataset)
        if not is_settled(
            results, dataset, method, results.scores(dataset, method, None, results.main_metric)
        )
    ]
    if incomplete:
        found.append(f"Incomplete, so not comparable with the rest: {listing(incomplete, most)}.")
    return [
        *found,
        *_missing(results, most),
        *_lone_members(results),
        *_several_labels(results, most),
        *_unrecorded_measures(results),
        *_lost_predictions(results),
        *_recorded_warnings(results, most),
    ]


def _missing(results: Results, most: int | None) -> list[str]:
    names = results.gathered.missing
    cells = Counter(found.group(1, 2) for name in names if (found := RUN_NAME.fullmatch(name)))
    several = len(results.datasets) > 1
    counts = (
        f"{count:,} of {method} on {dataset}" if several else f"{count:,} of {method}"
        for (dataset, method), count in cells.items()
    )
    line = f"No record of {counted(len(names), 'planned run')}: {listing(counts, most)}."
    return [line] if names else []


def _lone_members(results: Results) -> list[str]:
    of = results.settings.ensemble
    lone = listing(dataset for dataset in results.specs if of and results.members(dataset) < 2)
    if not lone or of == "methods":
        return []
    return [f"An ensemble needs several {of}, and {lone} has one. Sweep with --{of} 3."]


def _several_labels(results: Results, most: int | None) -> list[str]:
    found = []
    for dataset in (
        name for name, spec in results.specs.items() if results.by_group and spec.data.classes
    ):
        method, one, counts = results.methods(dataset)[0], case(results, dataset), {}
        for domain in results.domains[dataset]:
            picks = results.picks(dataset, method, domain, results.main_metric).values()
            counts[domain] = max((t.mixed for t in map(results.tally, picks) if t), default=0)
        if total := sum(counts.values()):
            found.append(
                f"{dataset} has {counted(total, one)} with {plural(results.sample(dataset))} of "
                f"several classes, in {listing(filter(counts.get, counts), most)}. Such a {one} "
                "counts once for each class, and can be right in only one. If that is common, use "
                "--by sample."
            )
    return found


def _unrecorded_measures(results: Results) -> list[str]:
    main = results.main_metric
    asked, used = results.asked_to_select(main), results.selector(main).metric
    if not (lacking := [m for m in dict.fromkeys([main, asked]) if m not in results.recorded]):
        return []
    names = " or ".join(MEASURES[metric].title for metric in lacking)
    if results.imported:
        return [f"These runs have no {names}, so they are selected by {MEASURES[used].title}."]
    old = sum(not set(lacking) <= set(run.measures) for run in results.records)
    return [
        f"Release 0.1.0 made {counted(old, 'run')} here, and did not record {names}. Its runs are "
        "scored from their predictions, but can be selected only by F1 or accuracy, so every row "
        f"is selected by {MEASURES[used].title}. A sweep with report.select_by={lacking[-1]} "
        "trains them again."
    ]


def _lost_predictions(results: Results) -> list[str]:
    """Warn of the predictions that were asked for so far, and are absent or damaged."""
    lost = "resampling of slides or patients, the curves and the most wrong samples"
    if results.imported:
        return [f"DomainBed saves no predictions, which rules out chance levels, {lost}."]
    found = []
    if results.by_group or results.ensembles:
        lost = f"scores by group and of ensembles, {lost}"
    if absent := results.tallies.absent:
        found.append(
            f"The predictions of {counted(len(absent), 'selected run')} are not on this machine "
            f"({listing(absent, 3)}), which rules out {lost}. They are in DVC's cache, not in "
            "git: `dvc push` or `dvc exp push` them to a DVC remote where they were made, then "
            "fetch them with `dvc pull metrics/predictions` or `dvc exp pull`. If the remote is "
            "newer than the runs, first add it in both places with `dvc remote add -d --local`."
        )
    if damaged := results.tallies.damaged:
        found.append(
            f"The predictions of {counted(len(damaged), 'selected run')} cannot be used "
            f"({listing(damaged, 3)}), which rules out {lost}. {next(iter(damaged.values()))}"
        )
    return found


def _recorded_warnings(results: Results, most: int | None) -> list[str]:
    methods: dict[tuple[str, str], set[str]] = defaultdict(set)
    for run in results.records:
        for warning in run.warnings:
            methods[run.spec.dataset, without_slide_name(warning)].add(run.spec.method)
    places: dict[str, list[str]] = defaultdict(list)
    for (dataset, warning), names in methods.items():
        everyone = names == set(results.rows(dataset).values())
        places[warning].append(
            ("" if everyone else f"{listing(sorted(names), most)} on ") + dataset
        )
    return [f"{'; '.join(where)}: {warning}" for warning, where in places.items()]
