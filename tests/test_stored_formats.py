"""tests/stored holds files as released versions wrote them. They must never be regenerated.

Its synthetic shards are also the fixed input of the recorded results: the simulator's pixels may
differ by a grey level between processors, which would change every key and so the sample order.
Macenko's pixels may too, so its variant is stored as well.
"""

import shutil

import numpy as np
import pytest
from small import REPOSITORY, settings_with, train

from histodg.deploy import load_model
from histodg.embedding.store import read_features
from histodg.planning.specs import TRAINING_VERSION, plan_runs
from histodg.runs.predictions import probabilities_of, read_predictions, score
from histodg.runs.record import RunRecord
from histodg.shards.index import Location, read_index
from histodg.shards.normalization import Normalization
from histodg.shards.reader import open_reader
from histodg.shards.variants import normalized_shards

STORED = REPOSITORY / "tests" / "stored" / "format-1"

RECORDED = {
    # method: (last training loss, held-out loss)
    "ERM": (0.71208, 0.79779),
    "StainAug": (0.70324, 0.80502),
    "Macenko": (0.63828, 0.61777),
    "HEDJitter": (0.71760, 0.80023),
    "RandStainNA+SWAD": (0.71994, 0.78308),
}


@pytest.fixture
def stored(workspace):
    shutil.copytree(STORED / "shards", workspace.shards("demo"))
    shutil.copytree(STORED / "index", workspace.index("demo"))
    shutil.copytree(STORED / "macenko" / "shards", workspace.shards("demo", "macenko"))
    shutil.copytree(STORED / "macenko" / "index", workspace.index("demo", "macenko"))
    return workspace


def images_in(folder):
    index = read_index(Location(folder / "shards", folder / "index"))
    return np.stack(list(map(open_reader(index).image, range(len(index.patches)))))


def test_macenko_still_gives_the_stored_variant(stored):
    macenko = Normalization.of("macenko", settings_with().shards, stored)
    assert normalized_shards(macenko, "demo", stored) == Location.of(stored, "demo", "macenko")
    normalizer = macenko.build()
    found = np.stack([normalizer(image) for image in images_in(STORED)])
    assert np.abs(found.astype(int) - images_in(STORED / "macenko")).max() <= 1


def test_a_stored_run_opens_and_keeps_its_key(stored):
    record = RunRecord.read(STORED / "record.json")
    predictions = read_predictions(STORED / "predictions.parquet")
    chosen = predictions[predictions["step"] == record.chosen_step]
    scores = score(chosen["label"].to_numpy(), probabilities_of(chosen), 1)
    released = record.held_out["site_a"].model_dump(exclude_none=True)
    assert scores.model_dump(include={"accuracy", "f1", "loss", "patches"}) == pytest.approx(
        released
    )
    assert record.spec.key == "ee9e166baf2a61d5"
    assert plan_runs(settings_with(), stored)[0].key == record.spec.key


def test_a_stored_run_of_format_2_opens_and_keeps_its_key(stored):
    folder = STORED.with_name("format-2")
    record = RunRecord.read(folder / "record.json")
    predictions = read_predictions(folder / "predictions.parquet")
    best = record.best("auroc")
    chosen = predictions[predictions["step"] == best.step]
    found, expected = score(chosen["label"].to_numpy(), probabilities_of(chosen), 1), best.held_out
    assert found.confusion == expected["site_a"]["all"].confusion
    for name in record.measures:
        assert found.of(name) == pytest.approx(expected["site_a"]["all"].of(name))
    assert (list(best.validation), list(best.in_domain)) == (["site_b"], ["site_c"])
    roles = {"validate": ["site_b"], "test": ["site_a"]}
    settings = settings_with(domains=roles, train={"precision": "float32"})
    assert plan_runs(settings, stored)[0].key == record.spec.key == "4834615fa5c1ad03"


def test_a_stored_model_gives_its_scores_on_stored_shards():
    reader = open_reader(read_index(Location(STORED / "shards", STORED / "index")))
    probabilities = load_model(STORED / "model.safetensors").predict(map(reader.image, (0, 35)))
    assert probabilities[:, 1] == pytest.approx([0.53156, 0.56992], abs=1e-4)


def test_stored_features_open():
    assert read_features(STORED / "features.safetensors").tolist() == [[0, 1, 2], [3, 4, 5]]


@pytest.mark.slow
@pytest.mark.parametrize("method", RECORDED)
def test_a_changed_result_comes_with_a_new_version(stored, method):
    """If this fails, raise TRAINING_VERSION or the treatment's `version`, then record again."""
    record = train(stored, algorithms=[method], train={"balance_classes": method == "Macenko"})[0]
    found = (record.checkpoints[-1].losses["loss"], record.held_out["site_a"].loss)
    assert (TRAINING_VERSION, *found) == pytest.approx((1, *RECORDED[method]), abs=5e-4)
