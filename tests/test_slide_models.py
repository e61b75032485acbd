"""Slide-level models: fitted on feature files or on slides, and used on both."""

import json
from pathlib import Path

import h5py
import numpy as np
import pandas as pd
import pytest
import shapely
import tifffile
from generated_slides import add_slides, generate_slides
from small import settings_with
from small_bags import WIDTH, bag_settings, bag_workspace, samples

from histodg.config import parse_settings
from histodg.deploy import fit, load_model
from histodg.deploy.card import read_card
from histodg.deploy.fitting.training_data import check_parts
from histodg.deploy.local.commands import calibrate, evaluate
from histodg.deploy.prediction.command import predict
from histodg.deploy.prediction.reading import samples_for
from histodg.errors import UserError
from histodg.runs.predictions import score
from histodg.shards.splits import split_bags, split_domain
from histodg.workspace.catalog import write_catalog


@pytest.fixture(scope="module")
def bags(tmp_path_factory):
    workspace = bag_workspace(tmp_path_factory.mktemp("bags") / "workspace")
    write_catalog(workspace, ["slides"])
    return workspace


@pytest.fixture(scope="module")
def model_file(bags):
    settings = bag_settings(hparams={"lr": 0.01}, steps=20, eval_every=20)
    model = fit("ERM", settings, bags)
    model.card.bags.encoder = "uni_v1"
    model.save(bags.root / "model.safetensors")
    return bags.root / "model.safetensors"


def write_trident(path, features, encoder="uni_v1"):
    with h5py.File(path, "w") as file:
        file.create_dataset("features", data=features).attrs["encoder"] = encoder
        corners = [(256 * n, 0) for n in range(len(features))]
        file.create_dataset("coords", data=corners).attrs["patch_size_level0"] = 256


def test_a_saved_model_agrees_with_its_validation(model_file):
    model = load_model(model_file)
    for domain, recorded in model.card.validation.items():
        own = [sample for sample in samples() if sample.domain == domain]
        labels, groups = np.array([s.label for s in own]), np.array([s.group for s in own])
        aside = split_domain(domain, labels, groups, "group", 0.2, 0).aside
        found = np.concatenate([model.score_bag(s.bag.features).probabilities for s in own])
        assert score(labels[aside], found[aside], 1).loss == pytest.approx(recorded.loss, abs=1e-5)


def test_the_check_on_arrival_is_set_on_the_runs_own_validation_patients(model_file):
    groups = ["rare", "rare", *(f"p{n // 2}" for n in range(8))]
    table = pd.DataFrame({"group": groups, "label": [1, 1, *[0] * 8]})
    index = pd.concat([table.assign(domain=domain) for domain in "abc"], ignore_index=True)
    _, validation, patients = check_parts(read_card(model_file).spec, index)[0]
    aside = split_bags("a", table["label"].to_numpy(), np.array(groups), 0.2, 0).aside
    assert validation.tolist() == np.flatnonzero(aside).tolist()
    assert (len(validation), len(set(patients))) == (2, 1)


def test_a_file_a_folder_and_a_manifest_get_the_same_scores(model_file, tmp_path):
    first, second = (sample.bag.features for sample in list(samples())[1:3])
    (folder := tmp_path / "features").mkdir()
    write_trident(folder / "TCGA-1.abc.h5", first)
    np.save(folder / "TCGA-1.abc.npy", first)
    np.save(folder / "far.npy", second + 50)
    (tmp_path / "list.csv").write_text("path\nfeatures/TCGA-1.abc.h5\nfeatures/far.npy\n")
    expected = load_model(model_file).score_bag(first)
    for source in (folder / "TCGA-1.abc.h5", tmp_path / "list.csv"):
        table = predict(None, model_file, source).table
        assert table["p_tumor"][0] == expected.probabilities[0, 1]
    assert "1 of 2 slides (far)" in str(predict(None, model_file, folder, out=tmp_path))
    summary = pd.read_csv(tmp_path / "summary.csv")
    assert summary["slide"].tolist() == ["TCGA-1.abc", "far"]
    assert summary["unlike"].tolist() == [False, True]
    tiles = json.loads((tmp_path / "TCGA-1.abc.geojson").read_text())["features"]
    weights = [tile["properties"]["measurements"]["attention"] for tile in tiles]
    assert weights == pytest.approx(expected.attention * len(first), rel=1e-3)
    assert not (tmp_path / "far.png").exists()


def test_predict_finds_the_files_in_a_folder_that_add_finds(model_file, tmp_path):
    for name in ("h5_files/a.h5", "pt_files/a.pt", "patches/a.h5", "b.svs", "c.qptiff"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).touch()
    card = read_card(model_file)
    of_pixels = card.model_copy(update={"bags": None})
    for model, expected in [(card, ["h5_files/a.h5"]), (of_pixels, ["b.svs", "c.qptiff"])]:
        with samples_for(model, tmp_path, [], {}, labelled=False) as (_, found):
            assert [entry.path for entry in found.entries] == expected


def test_features_of_another_scale_are_refused(model_file, tmp_path):
    model = load_model(model_file)
    model.card.bags.tile_microns = 128
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file["feats"], file["coords"] = np.ones((2, WIDTH), "f4"), [(0, 0), (512, 0)]
        file.attrs.update(unit="um", tile_size_um=512)
    with pytest.raises(UserError, match=r"tiles are 512 µm wide, but .* tiles of 128 µm"):
        predict(None, model, tmp_path)


@pytest.mark.slow
def test_attention_counts_from_the_scanned_region_of_the_slide(model_file, tmp_path, capsys):
    """This Leica slide's scanned region starts at 320,192."""
    leica = (Path(__file__).parent / "sources" / "leica.xml").read_text()
    scale = {"resolution": (2e4, 2e4), "resolutionunit": "centimeter", "metadata": None}
    pixels = np.full((256, 256, 3), 200, np.uint8)
    tifffile.imwrite(tmp_path / "a.scn", pixels, description=leica, tile=(64, 64), **scale)
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file["features"], file["coords"] = np.ones((2, WIDTH), "f4"), [(384, 192), (448, 192)]

    def corner(**options):
        predict(None, model_file, tmp_path / "a.h5", out=tmp_path / "out", **options)
        tiles = json.loads((tmp_path / "out" / "a.geojson").read_text())["features"]
        return shapely.geometry.shape(tiles[0]["geometry"]).bounds[:2]

    assert corner() == (384, 192) and "give --slides" in capsys.readouterr().err
    assert corner(slides=tmp_path) == (64, 0) and "--slides" not in capsys.readouterr().err
    with pytest.raises(UserError, match="no slide of that name"):
        corner(slides=tmp_path / "out")


def test_other_features_are_refused_and_the_rest_is_scored(model_file, tmp_path):
    np.save(tmp_path / "good.npy", np.ones((3, WIDTH), "f4"))
    np.save(tmp_path / "wide.npy", np.ones((3, WIDTH + 1), "f4"))
    write_trident(tmp_path / "other.h5", np.ones((3, WIDTH), "f4"), "conch_v1")
    with pytest.raises(UserError, match=r"(?s)2 of 3.*other.h5.*conch_v1.*wide.npy.*width 13"):
        predict(None, model_file, tmp_path, out=tmp_path / "scores.csv")
    assert pd.read_csv(tmp_path / "scores.csv")["p_tumor"].notna().tolist() == [True, False, False]


def test_each_kind_of_model_refuses_the_other_s_input(model_file, packed, tmp_path):
    np.save(tmp_path / "a.npy", np.ones((3, WIDTH), "f4"))
    with pytest.raises(UserError, match="the model scores pixels"):
        predict(None, fit("ERM", settings_with(), packed), tmp_path / "a.npy")
    (tmp_path / "empty").mkdir()
    with pytest.raises(UserError, match="holds no patches, slides or feature files"):
        predict(None, model_file, tmp_path / "empty")
    with pytest.raises(UserError, match="one answer a slide"):
        load_model(model_file).predict([np.zeros((8, 8, 3), np.uint8)])


@pytest.mark.slow
def test_feature_files_are_evaluated_and_calibrated(bags, model_file, tmp_path):
    own = [sample for sample in samples() if sample.domain == "a"]
    for number, sample in enumerate(own):
        np.save(tmp_path / f"{number}.npy", sample.bag.features.astype("f4") + 0.01 * (number > 0))
    labels = [["Normal", "Tumor"][sample.label] for sample in own]
    rows = {"path": [f"{n}.npy" for n in range(len(own))], "label": labels}
    pd.DataFrame(rows).to_csv(tmp_path / "new site.csv")
    found = evaluate(bags, model_file, tmp_path / "new site.csv")
    model = load_model(model_file)
    scored = [model.score_bag(np.load(tmp_path / path)).probabilities for path in rows["path"]]
    expected = score(np.array([s.label for s in own]), np.concatenate(scored), 1)
    (row,) = found.scores.itertuples()
    assert (row.domain, row.auroc, row.loss) == ("new site", expected.auroc, expected.loss)
    assert found.predictions.dropna(subset="overlap")["path"].tolist() == ["0.npy"]
    calibrate(None, model_file, tmp_path / "new site.csv", out=tmp_path / "new")
    assert load_model(tmp_path / "new").card.calibration.patients is None


@pytest.mark.slow
def test_a_model_of_slides_holds_its_encoder(workspace, tmp_path):
    generate_slides(tmp_path / "slides", slides=4, sites=2, across=2)
    add_slides(workspace, tmp_path / "slides")
    train = {"backbone": "tiny", "steps": 4}
    fields = {
        "dataset": "mine",
        "sweep": {"draws": 1},
        "train": train,
        "hparams": {"batch_size": 2},
    }
    fit("Macenko", parse_settings(fields), workspace).save(tmp_path / "model")
    model = load_model(tmp_path / "model")
    assert model.card.bags.holds_encoder and model.card.limit
    with pytest.raises(UserError, match="Leave out --max-per-slide"):
        evaluate(None, model, tmp_path / "slides" / "manifest.csv", max_per_slide=2)
    found = evaluate(workspace, model, tmp_path / "slides" / "manifest.csv")
    assert found.predictions["overlap"].notna().all()
    predicted = predict(None, model, tmp_path / "slides").table
    assert predicted["p_tumor"].tolist() == pytest.approx(found.predictions["p_tumor"].tolist())
    for domain, recorded in model.card.validation.items():
        own = found.predictions[found.predictions["domain"] == domain]
        labels = (own["label"] == "tumor").to_numpy(int)
        aside = split_domain(domain, labels, own["group"].to_numpy(str), "group", 0.2, 0).aside
        loss = score(labels[aside], own[["p_normal", "p_tumor"]].to_numpy()[aside], 1).loss
        assert loss == pytest.approx(recorded.loss, abs=1e-4)
