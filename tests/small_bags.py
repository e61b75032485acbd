"""A very small synthetic dataset of bags, and runs on it, without DVC."""

from unittest.mock import patch

import numpy as np

from histodg.algorithms.distributed import World
from histodg.config import parse_settings
from histodg.dataset import Bag, DatasetInfo
from histodg.models.pooling import Pooling
from histodg.planning.specs import plan_runs
from histodg.shards.bags import BagSample, write_bags
from histodg.shards.index import Location
from histodg.training.runner import Runner
from histodg.workspace.template import create_workspace

WIDTH = 12
INFO = DatasetInfo(
    name="slides",
    domains=["a", "b", "c"],
    classes=["normal", "tumor"],
    positive="tumor",
    size=0,
    kind="bags",
    width=WIDTH,
    synthetic=True,
)


def samples(largest=30, slides=20):
    """Two slides a patient. A third of a tumour slide's rows stand out."""
    random = np.random.default_rng(0)
    for site, domain in enumerate(INFO.domains):
        for slide in range(slides):
            label, name = slide // 2 % 2, f"{domain}{slide}"
            rows = random.normal(size=(random.integers(largest) + 1, WIDTH))
            rows[:, -2:] += 2 * site
            rows[::3, :4] += 3 * label
            bag = Bag(rows.astype("f2" if slide % 3 else "f4"))
            yield BagSample(name, domain, label, f"{domain}-p{slide // 2}", f"{name}.npy", bag)


def bag_workspace(folder, bags=None):
    workspace = create_workspace(folder)
    write_bags(Location.of(workspace, INFO.name), INFO, bags or samples(), most=8)
    return workspace


def bag_settings(algorithm="ERM", hparams=None, split=None, **train):
    return parse_settings(
        {
            "dataset": INFO.name,
            "algorithms": [algorithm] if isinstance(algorithm, str) else algorithm,
            "sweep": {"draws": 1, "trials": 1},
            "split": split,
            "train": {"steps": 4, "eval_every": 2, "bag_size": 16, **train},
            "hparams": {"batch_size": 3, **(hparams or {})},
        }
    )


def trainer_of(workspace, settings, world=None):
    spec = plan_runs(settings, workspace)[0]
    return Runner(settings, workspace, world or World()).prepare(spec)[0]


def outputs_after_training(workspace, methods, world):
    """By method, the held-out probabilities. In float64, since Adam magnifies rounding."""
    found, standardize = {}, Pooling.standardize_by

    def in_float64(network, rows):
        standardize(network, rows)
        network.double()

    for method, hparams in methods.items():
        with patch.object(Pooling, "standardize_by", in_float64):
            trainer = trainer_of(workspace, bag_settings(method, hparams), world)
        for step in range(3):
            trainer.step(*trainer.data.batch(step))
        found[method] = trainer.evaluator.held_out()["a"]
    return found
