"""A very small synthetic dataset, and runs on it, without DVC."""

from dataclasses import replace
from pathlib import Path

from histodg._util.yaml_text import edit_params
from histodg.algorithms.distributed import World
from histodg.config import parse_settings
from histodg.planning.specs import plan_runs
from histodg.runs.predictions import read_predictions
from histodg.runs.store import Needs, StoredRun
from histodg.shards.index import Location
from histodg.shards.pack import pack_dataset
from histodg.sources.simulator import Simulator
from histodg.training.runner import Runner
from histodg.workspace.template import create_workspace

REPOSITORY = Path(__file__).parent.parent
SMALL = {
    "algorithms": ["ERM"],
    "sweep": {"draws": 1, "trials": 1},
    "train": {"backbone": "tiny", "steps": 6, "eval_every": 2},
    "hparams": {"batch_size": 5},
    "shards": {"patches": 16},
    "simulator": {"sites": 3, "slides": 5, "patches": 14, "size": 24},
}
TINY = {
    "algorithms": ["ERM", "CORAL", "StainAug", "Macenko"],
    "sweep.draws": 1,
    "sweep.trials": 1,
    "train.backbone": "tiny",
    "train.frozen": False,
    "train.steps": 320,
    "report.metric": "balanced_accuracy",
    "report.select_by": "balanced_accuracy",
}
"""The demo's settings. Without them, an added dataset gets a backbone that must be downloaded."""


def use_tiny(root, **changes):
    """Write the demo's settings, and these changes, into the params.yaml of a workspace's root."""
    params = Path(root) / "params.yaml"
    params.write_text(edit_params(params.read_text("utf-8"), TINY | changes), "utf-8")


def settings_with(**changes):
    merged = dict(SMALL)
    for name, value in changes.items():
        merged[name] = {**SMALL.get(name, {}), **value} if isinstance(value, dict) else value
    return parse_settings(merged)


def packed_workspace(folder, patches_of=None, info=None):
    workspace, settings = create_workspace(folder), settings_with()
    simulator = Simulator(settings.simulator)
    pack_dataset(
        info or simulator.info,
        patches_of or simulator.patches_of,
        Location.of(workspace, "demo"),
        settings.shards,
    )
    return workspace


def with_own_store(workspace, folder):
    return replace(workspace, main=folder)


def train(workspace, number=0, **changes):
    """Train one run of the plan, and return its record and its predictions."""
    settings = settings_with(**changes)
    spec = plan_runs(settings, workspace)[number]
    stored = StoredRun.of(workspace, spec.key)
    if not stored.is_done(Needs.of(settings)):
        with stored.claim():
            Runner(settings, workspace, World()).train(spec)
    return stored.finished(), read_predictions(stored.predictions)


def result_of(record):
    return record.model_dump(exclude={"timings", "environment", "embedding_seconds"})
