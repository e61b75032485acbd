"""What a sweep costs beside its training: orchestration of experiments, `status` and `report`.

Orchestration is the wall time of a whole `histodg sweep`, less the training and evaluation that its
records state, divided by its experiments. Each experiment has 45 runs, of which 44 are put in the
run store beforehand and one is really trained, so that start-up, planning, a worker and DVC are all
counted.

Status and report are timed on the paper's plan: 180 experiments that hold 7,560 synthetic records
of 26 checkpoints, with predictions for 1,000 patches in 20 groups. A first report reads those, and
a second finds what it needs cached. The experiments are written by `git fast-import`, to save time.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from functools import cache
from pathlib import Path

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from scipy.special import expit

from histodg._util.git import git
from histodg._util.yaml_text import edit_params
from histodg.dataset import SMALL_SUFFIX, DatasetInfo
from histodg.planning.applicability import resolve_methods
from histodg.planning.folds import plan_folds
from histodg.planning.specs import plan_runs, runs_of
from histodg.runs.predictions import read_predictions, score, write_predictions
from histodg.runs.record import (
    Checkpoint,
    Environment,
    Part,
    Plan,
    RunRecord,
    Scores,
    Timings,
    best_checkpoint,
)
from histodg.runs.spec import RunSpec
from histodg.runs.store import StoredRun
from histodg.shards.index import Description
from histodg.sources.paper.datasets import DATASETS
from histodg.sweep.plan import Sweep
from histodg.sweep.request import PAPER_METHODS, make_request
from histodg.sweep.work_list import Experiment
from histodg.targets.classes import CLASS_MEASURES
from histodg.workspace import Workspace
from histodg.workspace.dvc import build_shards, stage_environment
from histodg.workspace.template import create_workspace

CHECKPOINTS = 26
HELD_OUT_PATCHES = 1000
SMALL = {
    "algorithms": ["ERM"],
    "sweep": {"draws": 3, "trials": 3},
    "train": {"backbone": "tiny", "steps": CHECKPOINTS, "eval_every": 1},
    "hparams": {"batch_size": 4},
    "simulator": {"sites": 5, "slides": 4, "patches": 8, "size": 16},
}


@cache
def outcome(
    training: tuple[str, ...], held_out: str, every: int, seed: int
) -> tuple[list[Checkpoint], bytes]:
    """A run's checkpoints, and its predictions at the best by each measure and at the last."""
    random = np.random.default_rng(seed)
    rows = np.arange(HELD_OUT_PATCHES)
    labels = rows % 2

    def guess() -> NDArray[np.float32]:
        positive = expit(random.normal(2.0 * labels - 1)).astype(np.float32)
        return np.stack([1 - positive, positive], 1)

    def validation() -> Scores:
        return score(labels, guess(), 1).model_copy(update={"confusion": None})

    checkpoints = [
        Checkpoint(
            step=every * number,
            losses={name: random.random() for name in ("loss", "risk", "penalty")},
            validation={domain: validation() for domain in training},
        )
        for number in range(1, CHECKPOINTS + 1)
    ]
    best = [best_checkpoint(checkpoints, metric) for metric in CLASS_MEASURES]
    patches = {"domain": held_out, "key": rows.astype(str), "group": (rows // 50).astype(str)}
    is_in = rows % 10 < 8
    patches |= {"part": np.where(is_in, "in", "out"), "label": labels}
    parts: dict[Part, NDArray[np.integer]] = {"all": rows, "in": rows[is_in], "out": rows[~is_in]}
    tables = []
    for checkpoint in (c for c in checkpoints if c in [*best, checkpoints[-1]]):
        guessed = guess()
        scores = {part: score(labels[own], guessed[own], 1) for part, own in parts.items()}
        checkpoint.held_out = {held_out: scores}
        columns = {"step": checkpoint.step, **patches, "p0": guessed[:, 0], "p1": guessed[:, 1]}
        tables.append(pd.DataFrame(columns))
    with tempfile.TemporaryDirectory() as folder:
        write_predictions(path := Path(folder, "run.parquet"), pd.concat(tables))
        return checkpoints, path.read_bytes()


def store_synthetic_run(workspace: Workspace, spec: RunSpec, distinct: bool = False) -> bytes:
    """Returns the record's text. Without `distinct` predictions, DVC would cache one for all."""
    key, (domain,) = spec.key, spec.held_out
    every = spec.protocol.eval_every
    checkpoints, predictions = outcome(
        tuple(spec.training_domains), domain, every, int(key, 16) % 8
    )
    chosen = best_checkpoint(checkpoints, "f1")
    assert chosen is not None
    record = RunRecord(
        spec=spec,
        measures=list(CLASS_MEASURES),
        status="finished",
        checkpoints=checkpoints,
        chosen_step=chosen.step,
        held_out={domain: chosen.held_out[domain]["all"]},
        timings=Timings(training=1000),
        environment=Environment(commit=None, versions={}, device="cpu", processes=1, threads=1),
    )
    stored, text = StoredRun.of(workspace, key), record.model_dump_json(indent=1).encode()
    stored.folder.mkdir(parents=True)
    stored.record.write_bytes(text)
    stored.predictions.write_bytes(predictions)
    if distinct:
        write_predictions(stored.predictions, read_predictions(stored.predictions).assign(run=key))
    return text


def timed(workspace: Workspace, *command: str) -> tuple[float, float, str]:
    """Seconds on the clock and on the CPU, and what it printed."""
    before = os.times()
    started = time.perf_counter()
    done = subprocess.run(
        command, cwd=workspace.root, env=stage_environment(), capture_output=True, text=True
    )
    wall, after = time.perf_counter() - started, os.times()
    if done.returncode:
        sys.exit(f"{' '.join(command)} failed:\n{done.stdout}{done.stderr}")
    return wall, sum(after[2:4]) - sum(before[2:4]), done.stdout


def show(what: str, wall: float, cpu: float) -> None:
    print(f"{what:72}{wall:7.1f} s {cpu:7.1f} s of CPU", flush=True)


def orchestration(folder: Path, experiments: int, peers: bool) -> None:
    workspace = create_workspace(folder)
    workspace.params.write_text(edit_params(workspace.params.read_text("utf-8"), SMALL), "utf-8")
    build_shards(workspace, [("demo", "macenko")])
    methods = [method for method in PAPER_METHODS if method != "SSL"][:experiments]
    specs = plan_runs(make_request(workspace, algorithms=methods).settings, workspace)
    real = list({spec.method: spec for spec in reversed(specs)}.values())
    for spec in specs:
        if spec not in real:
            store_synthetic_run(workspace, spec, distinct=True)
    wall, cpu, _ = timed(workspace, "histodg", "sweep", "--workers", "1", "-a", ",".join(methods))
    timings = [RunRecord.read(StoredRun.of(workspace, spec.key).record).timings for spec in real]
    training = sum(timing.training + timing.evaluation for timing in timings)
    each = (wall - training) / len(methods), (cpu - training) / len(methods)
    show(f"orchestration an experiment, over {len(methods)} experiments", *each)
    if peers:
        wall, cpu, _ = timed(workspace, "dvc", "exp", "run", "--temp")
        show("  peer: `dvc exp run --temp` of one experiment that has nothing to train", wall, cpu)


def describe(dataset: str) -> Description:
    published = DATASETS[dataset.removesuffix(SMALL_SUFFIX)]
    domains = [f"domain{number}" for number in range(published.domains)]
    info = DatasetInfo(
        name=dataset, domains=domains, classes=["normal", "tumor"], positive="tumor", size=96
    )
    return Description(info=info, shards=[], patches_md5="")


def write_experiments(workspace: Workspace, methods: int) -> Sweep:
    request = make_request(workspace, "paper", algorithms=PAPER_METHODS[:methods])
    settings, head = request.settings, git(workspace.root, "rev-parse", "HEAD")
    sweep = Sweep(params=request.params, baseline=head, snapshot=head, experiments=[])

    def commands() -> Iterator[bytes]:
        for description in map(describe, request.datasets):
            dataset, folds = description.info.name, plan_folds(settings, description.info)
            for resolved in resolve_methods(settings, workspace):
                specs = list(runs_of(resolved, description, settings, folds))
                plan = Plan(runs={spec.name: spec.key for spec in specs})
                sweep.experiments.append(
                    experiment := Experiment.of(dataset, specs[0].method, plan.runs, settings)
                )
                files = {
                    "params.yaml": sweep.params_of(experiment).encode(),
                    "metrics/summary.json": json.dumps({"accuracy": 0.8, "f1": 0.8}).encode(),
                    "metrics/runs/plan.json": plan.model_dump_json().encode(),
                    **{
                        f"metrics/runs/{spec.name}.json": store_synthetic_run(workspace, spec)
                        for spec in specs
                    },
                }
                yield (
                    f"commit refs/exps/{head[:2]}/{head[2:]}/{experiment.name}\n"
                    f"committer histodg <histodg@localhost> now\ndata 0\nfrom {head}\n"
                ).encode()
                for path, content in files.items():
                    yield f"M 644 inline {path}\ndata {len(content)}\n".encode() + content + b"\n"

    command = ["git", "fast-import", "--quiet", "--date-format=now", "--depth=0"]
    subprocess.run(command, cwd=workspace.root, input=b"".join(commands()), check=True)
    sweep.save(workspace)
    return sweep


def reading(folder: Path, methods: int, peers: bool) -> None:
    workspace = create_workspace(folder)
    experiments = write_experiments(workspace, methods).experiments
    runs = sum(len(experiment.runs) for experiment in experiments)
    print(f"{len(experiments)} experiments, {runs:,} records")
    for place in ("in the run store too", "in git alone, as after `dvc exp pull`"):
        asked = [("status", "", f"{runs} finished"), ("report", "", experiments[-1].method)]
        asked += [("report", " again", experiments[-1].method)] * (
            workspace.local / "runs"
        ).exists()
        for command, again, expected in asked:
            wall, cpu, output = timed(workspace, "histodg", command)
            if expected not in output:
                sys.exit(f"histodg {command} did not print {expected!r}:\n{output}")
            # A report that refuses the predictions is fast, and is not what is to be timed.
            if (workspace.local / "runs").exists() and "missing or damaged" in output:
                sys.exit(f"histodg {command} could not use the predictions:\n{output}")
            show(f"histodg {command}{again}, with the runs {place}", wall, cpu)
        if (workspace.local / "runs").exists():
            (workspace.local / "runs").rename(folder.with_name("store"))
    if peers:
        wall, cpu, _ = timed(workspace, "dvc", "exp", "show", "--csv")
        show("  peer: `dvc exp show`, which reads one summary an experiment", wall, cpu)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--cells", type=int, default=20, help="for orchestration; 0 skips it")
    parser.add_argument("--methods", type=int, default=30, help="on six datasets; 0 skips it")
    parser.add_argument("--no-peers", action="store_true", help="do not time DVC's own commands")
    options = parser.parse_args()
    os.environ["DVC_NO_ANALYTICS"] = "1"
    with tempfile.TemporaryDirectory() as folder:
        if options.cells:
            orchestration(Path(folder, "orchestration"), options.cells, not options.no_peers)
        if options.methods:
            reading(Path(folder, "reading"), options.methods, not options.no_peers)


if __name__ == "__main__":
    main()
