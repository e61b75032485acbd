"""What the earlier releases stored opens whole, and gives the same results after an upgrade."""

import json
import re

import pandas as pd
import pytest
from released import RELEASES, unpack_release

from histodg import Study, load_model

pytestmark = pytest.mark.slow

FINE_TUNED = {"algorithms": ["ERM", "Macenko", "WorstCase"]}
FROZEN = {"algorithms": ["ERM", "StainAug"], "settings": {"train.frozen": True}}
BAGS = {"algorithms": ["ERM", "CORAL"], "datasets": ["bags"]}
SWEEPS = {"0.1.0": [FINE_TUNED, FROZEN], "815560d": [FINE_TUNED, FROZEN, BAGS]}
REPORTS = {
    "fine-tuned": {"datasets": "synthetic", "where": "frozen=false"},
    "frozen": {"datasets": "synthetic", "where": "frozen=true"},
    "bags": {"datasets": "bags"},
}


@pytest.fixture(scope="module")
def upgraded(tmp_path_factory):
    """Each release's study after `histodg upgrade`."""
    studies = {}
    for release in RELEASES:
        studies[release] = Study(unpack_release(tmp_path_factory.mktemp("released"), release))
        studies[release].upgrade()
    return studies


def work_done(root):
    """Each result of packing, embedding and training, with the time that it was written."""
    places = ["data/shards/**/*.tar", ".histodg/features/*.safetensors", ".histodg/runs/*/*.json"]
    return {file: file.stat().st_mtime_ns for place in places for file in root.glob(place)}


@pytest.mark.parametrize(
    ("release", "kind"),
    [(release, kind) for release in RELEASES for kind in list(REPORTS)[: len(SWEEPS[release])]],
)
def test_it_reports_the_same_scores_for_each_domain(upgraded, tmp_path, release, kind):
    upgraded[release].report(out=tmp_path / "report", **REPORTS[kind])
    row = ["algorithm", "domain"]
    released = pd.read_csv(RELEASES[release] / f"scores-{kind}.csv", index_col=row)
    found = pd.read_csv(tmp_path / "report" / "scores.csv", index_col=row)
    pd.testing.assert_frame_equal(found.loc[released.index, released.columns], released)


@pytest.mark.parametrize(
    ("release", "model", "source", "table"),
    [
        ("0.1.0", "model", "patches/site_a", "predictions"),
        ("815560d", "plain", "patches/site_c", "predictions-plain"),
        ("815560d", "calibrated", "patches/site_c", "predictions-calibrated"),
        ("815560d", "slides", "bags/new", "predictions-slides"),
    ],
)
def test_its_models_predict_the_same_also_when_saved_again(
    upgraded, tmp_path, monkeypatch, release, model, source, table
):
    study = upgraded[release]
    monkeypatch.chdir(study.workspace.root)
    load_model(f"../{model}.safetensors").save(tmp_path / "again.safetensors")
    released = pd.read_csv(RELEASES[release] / f"{table}.csv")
    columns = [released.columns[0], "prediction", "p_normal", "p_tumor"]
    for file in (f"../{model}.safetensors", tmp_path / "again.safetensors"):
        found = study.predict(file, source).table[columns]
        pd.testing.assert_frame_equal(found, released[columns], check_dtype=False, atol=2e-6)


def test_an_upgrade_moves_the_names_of_skipped_files_out_of_git(upgraded):
    root = upgraded["815560d"].workspace.root
    fingerprint = (root / "data/sources/bags.json").read_text()
    assert "broken" not in fingerprint and json.loads(fingerprint)["left_out"] == 1
    assert "site_c-broken.npy" in (root / ".histodg/sources/bags/left-out.csv").read_text()


@pytest.mark.parametrize("release", RELEASES)
def test_after_an_upgrade_it_repeats_no_work_and_trains_a_new_method(
    tmp_path, monkeypatch, shell, release
):
    root = unpack_release(tmp_path, release)
    monkeypatch.chdir(root)
    before = work_done(root)
    assert "histodg upgrade" in shell("histodg", "sweep", fails=True)
    shell("histodg", "upgrade")

    output = shell("dvc", "repro", "dvc.yaml:report", "data/dvc.yaml:normalize@synthetic-macenko")
    assert not re.search("Running stage 'data/", output)
    study = Study(root)
    for options in SWEEPS[release]:
        study.sweep(trials=2, **options)
    assert work_done(root) == before

    assert "3 to train" in shell("dvc", "exp", "run", "-S", "algorithms=[ERM,CORAL]")
    assert ",CORAL," in (root / "metrics" / "table.csv").read_text()
    assert before.items() < work_done(root).items()
