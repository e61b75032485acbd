"""Run records with chosen scores, and whole synthetic sweeps with their predictions."""

import numpy as np
import pandas as pd

from histodg._util.files import seed_from
from histodg.runs.collection import Gathered
from histodg.runs.predictions import score, write_predictions
from histodg.runs.record import Checkpoint, Environment, Plan, RunRecord, Scores, Timings
from histodg.runs.spec import CodeStamp, DataStamp, Protocol, RunSpec
from histodg.targets.classes import CLASS_MEASURES

DOMAINS = ("a", "b", "c")


def scores(value):
    """From one number, or from (accuracy, F1). The other measures follow accuracy."""
    accuracy, f1 = value if isinstance(value, tuple) else (value, value)
    others = {"balanced_accuracy": accuracy, "auroc": accuracy, "confusion": [[40, 10], [10, 40]]}
    return Scores(accuracy=accuracy, f1=f1, loss=1 - accuracy, patches=100, **others)


def make_spec(method="ERM", held_out="a", *, domains=DOMAINS, fingerprint="f" * 16, **changes):
    protocol = {
        "backbone": "tiny",
        "steps": 200,
        "eval_every": 100,
        "split_by": "group",
        "validation_fraction": 0.2,
        "balance_classes": False,
        "smallest_crop": 0.75,
        "rotate": True,
    }
    protocol.update({n: changes.pop(n) for n in list(changes) if n in Protocol.model_fields})
    kind = changes.pop("kind", "patches")
    fields = {
        "dataset": "toy",
        "method": method,
        "held_out": [held_out] if isinstance(held_out, str) else list(held_out),
        "draw": 0,
        "trial": 0,
        "hparams": {"lr": 5e-5},
        "protocol": Protocol(**protocol),
        "data": DataStamp(
            fingerprint=fingerprint,
            variant="original",
            variant_version="1",
            domains=list(domains),
            classes=["normal", "tumor"],
            positive="tumor",
            synthetic=True,
            from_tcga=False,
            kind=kind,
        ),
        "code": CodeStamp(training=1, method="m1"),
    }
    return RunSpec(**{**fields, **changes})


def record_of(spec, checkpoints, status="finished", seconds=10, warnings=()):
    return RunRecord(
        spec=spec,
        measures=list(CLASS_MEASURES),
        status=status,
        checkpoints=checkpoints,
        chosen_step=None,
        held_out={},
        uses_test_batches=spec.method in ("ARM", "MTL", "ERM+T3A"),
        warnings=list(warnings),
        timings=Timings(training=seconds),
        environment=Environment(commit=None, versions={}, device="cpu", processes=1, threads=1),
    )


def make_run(method="ERM", held_out="a", curve=((0.9, 0.7),), *, status="finished", **changes):
    """`curve` has (validation, held-out) for each checkpoint; held-out may be a dict by part."""
    warnings = changes.pop("warnings", ())
    spec = make_spec(method, held_out, **changes)
    checkpoints = []
    for index, (validation, test) in enumerate(curve):
        parts = test if isinstance(test, dict) else dict.fromkeys(("all", "in", "out"), test)
        checkpoints.append(
            Checkpoint(
                step=100 * (index + 1),
                losses={},
                validation={domain: scores(validation) for domain in spec.training_domains},
                held_out={d: {p: scores(v) for p, v in parts.items()} for d in spec.held_out},
            )
        )
    return record_of(spec, checkpoints, status, warnings=warnings)


def synthetic_sweep(
    skills,
    *,
    dataset="toy",
    domains=DOMAINS,
    trials=3,
    groups=12,
    patches=30,
    named_groups=True,
    slowdown=1.08,
    luck=None,
    cohort=None,
    label_of=lambda domain, index: index % 2,
    **changes,
):
    """`skills` gives each method's mean margin. Each later one trains `slowdown` times as long.

    Datasets of one `cohort` have the same hard samples, and another `luck` gives other runs.
    """
    records, tables = [], {}
    size = groups * patches
    group = np.arange(size) // patches
    for domain in domains:
        labels = np.asarray(label_of(domain, np.arange(size)), np.int64)
        shared = np.random.default_rng(seed_from(cohort or dataset, domain))
        hardness = shared.normal(0, 0.2) + shared.normal(0, 0.4, groups)[group]
        hardness += shared.normal(0, 1, size)
        keys = [f"{index:06d}" for index in range(size)]
        names = [f"slide{index}" if named_groups else "" for index in group]
        for position, (method, skill) in enumerate(skills.items()):
            for trial in range(trials):
                seed = seed_from(dataset, domain, method, trial, *filter(None, [luck]))
                own = np.random.default_rng(seed)
                margin = skill - hardness + own.normal(0, 0.03) + own.normal(0, 0.3, size)
                p1 = (1 / (1 + np.exp(-2 * margin * (2 * labels - 1)))).astype(np.float32)
                part = np.where((group + trial) % 5 == 0, "out", "in")
                table = pd.DataFrame(
                    {"step": 200, "domain": domain, "key": keys, "group": names, "part": part}
                    | {"label": labels, "p0": 1 - p1, "p1": p1}
                )
                probabilities = np.stack([1 - p1, p1], 1)
                masks = {"all": part != "", "in": part == "in", "out": part == "out"}
                parts = {
                    k: score(labels[m], probabilities[m], 1) for k, m in masks.items() if m.any()
                }
                spec = make_spec(
                    method, domain, dataset=dataset, domains=domains, trial=trial, **changes
                )
                validation = dict.fromkeys(spec.training_domains, scores(own.uniform(0.92, 0.95)))
                last = Checkpoint(
                    step=200, losses={}, validation=validation, held_out={domain: parts}
                )
                records.append(record_of(spec, [last], seconds=10 * slowdown**position))
                tables[spec.name] = table.iloc[own.permutation(size)]
    return Gathered(records, [], lambda record: tables.get(record.spec.name))


def with_predictions(runs):
    """Gives records from `make_run` predictions that score alike for all patients."""
    index, tables = np.arange(2000), {}
    labels = index % 2
    for run in runs:
        (checkpoint,), (domain,) = run.checkpoints, run.spec.held_out
        right = index % 400 < 2 * round(200 * checkpoint.held_out[domain]["all"].f1)
        p1 = (labels == right).astype(np.float32)
        checkpoint.held_out[domain] = {"all": score(labels, np.stack([1 - p1, p1], 1), 1)}
        tables[run.spec.name] = pd.DataFrame(
            {"step": checkpoint.step, "domain": domain, "key": index, "group": index // 400}
            | {"part": "in", "label": labels, "p0": 1 - p1, "p1": p1}
        )
    return Gathered(runs, [], lambda record: tables[record.spec.name])


def sweep_with_scores(by_trial, domains=DOMAINS):
    """Makes a sweep in which each method has these scores by trial, on every domain."""
    return with_predictions(
        [
            make_run(method, domain, [(0.9, value)], trial=trial, domains=domains)
            for method, values in by_trial.items()
            for trial, value in enumerate(values)
            for domain in domains
        ]
    )


def together(*sweeps):
    """Of sweeps whose runs may share their names."""
    loaders = {id(record): sweep.predictions for sweep in sweeps for record in sweep.records}
    records = [record for sweep in sweeps for record in sweep.records]
    return Gathered(records, [], lambda record: loaders[id(record)](record))


def as_released(gathered):
    """Takes from the records what release 0.1.0 did not record."""
    for record in gathered.records:
        record.format, record.measures = 1, ["accuracy", "f1"]
        for checkpoint in record.checkpoints:
            held_out = [s for parts in checkpoint.held_out.values() for s in parts.values()]
            for found in [*checkpoint.validation.values(), *held_out]:
                found.balanced_accuracy = found.auroc = found.confusion = None
                found.f1 = found.f1 or 0.0
    return gathered


def write_metrics(metrics, gathered):
    """What the train stage leaves."""
    for record in gathered.records:
        record.write(metrics / "runs" / f"{record.spec.name}.json")
        if (table := gathered.predictions(record)) is not None:
            write_predictions(metrics / "predictions" / f"{record.spec.name}.parquet", table)
    keys = {record.spec.name: record.spec.key for record in gathered.records}
    Plan(runs=keys | dict.fromkeys(gathered.missing, "0")).write(metrics / "runs" / "plan.json")
