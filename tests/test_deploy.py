"""Fitting on all domains, the saved model, and predicting with it."""

import csv
import json
import shutil
from pathlib import Path

import numpy as np
import PIL.Image
import pytest
import shapely
import tifffile
import timm
import torch
from released import released_workspace
from safetensors.torch import load_file, save_file
from small import settings_with, train, with_own_store
from typer.testing import CliRunner

from histodg import Study
from histodg.cli import app
from histodg.deploy import Model, fit, load_model, predict_folder, predict_slide
from histodg.deploy.fitting.command import fit_model
from histodg.deploy.prediction.command import predict
from histodg.errors import UserError
from histodg.runs.predictions import score
from histodg.runs.record import RunRecord
from histodg.runs.store import StoredRun
from histodg.shards.index import Location, read_index
from histodg.shards.reader import open_reader
from histodg.shards.splits import split_domain
from histodg.sources.slides import slide


@pytest.fixture(scope="module")
def model_file(_packed_once, tmp_path_factory):
    folder = tmp_path_factory.mktemp("fitted")
    fit("ERM", settings_with(), with_own_store(_packed_once, folder)).save(folder / "model")
    return folder / "model"


@pytest.fixture(scope="module")
def images(_packed_once):
    return [*map(open_reader(read_index(Location.of(_packed_once, "demo"))).image, range(12))]


def validation_of(model, workspace, domain):
    """The model's scores on the original patches that its run had set aside."""
    index = read_index(Location.of(workspace, "demo"))
    rows = index.patches[index.patches["domain"] == domain]
    labels, groups = rows["label"].to_numpy(), rows["group"].to_numpy(str)
    aside = split_domain(domain, labels, groups, "group", 0.2, 0).aside
    return score(labels[aside], model.predict(map(open_reader(index).image, rows.index[aside])), 1)


def local_resnet(folder):
    save_file(timm.create_model("resnet10t").state_dict(), folder / "start.safetensors")
    return "resnet10t:start.safetensors"


def local_timm_vit(folder):
    """For another input size than its architecture's."""
    (folder / "start").mkdir()
    network = timm.create_model("test_vit", img_size=32)
    save_file(network.state_dict(), folder / "start" / "model.safetensors")
    published = {"input_size": [3, 32, 32], "fixed_input_size": True, "classifier": "head"}
    config = {"architecture": "test_vit", "pretrained_cfg": {**published, "num_classes": 1000}}
    (folder / "start" / "config.json").write_text(json.dumps(config))
    return "start"


def local_vit(folder):
    from transformers import ViTConfig, ViTModel

    sizes = {"hidden_size": 8, "intermediate_size": 8, "image_size": 16, "patch_size": 8}
    ViTModel(ViTConfig(num_hidden_layers=1, num_attention_heads=2, **sizes)).save_pretrained(
        folder / "start"
    )
    preprocessing = {"size": 16, "image_mean": [0.5] * 3, "image_std": [0.5] * 3}
    (folder / "start" / "preprocessor_config.json").write_text(json.dumps(preprocessing))
    return "start"


@pytest.mark.parametrize(
    ("method", "backbone"),
    [
        ("CORAL+Macenko+SWAD", None),
        pytest.param("SagNet", local_resnet, marks=pytest.mark.slow),
        pytest.param("ERM", local_timm_vit, marks=pytest.mark.slow),
        pytest.param("StainAug", local_vit, marks=pytest.mark.slow),
    ],
)
def test_a_saved_model_stands_alone_and_agrees_with_evaluation(packed, tmp_path, method, backbone):
    store = with_own_store(packed, tmp_path / "store")
    store.main.mkdir()
    train = {"backbone": backbone(store.main), "steps": 2} if backbone else {}
    fit(method, settings_with(train=train), store).save(tmp_path / "model.safetensors")
    shutil.rmtree(store.main)
    model = load_model(tmp_path / "model.safetensors")
    assert model.classes == ["normal", "tumor"]
    assert list(model.card.validation) == ["site_a", "site_b", "site_c"]
    for domain, recorded in model.card.validation.items():
        found = validation_of(model, packed, domain)
        # Only held-out scores are stored with their confusion matrix.
        scores = found.model_dump(exclude={"confusion"})
        assert scores == pytest.approx(recorded.model_dump(), abs=1e-5)


@pytest.mark.slow
def test_validation_chooses_the_draw_and_the_step(packed):
    card = fit("Macenko", settings_with(sweep={"draws": 3, "trials": 2}), packed).card
    scores = {
        (record.spec.draw, checkpoint.step): checkpoint.mean_validation("f1")
        for record in map(RunRecord.read, packed.local.glob("runs/*/record.json"))
        for checkpoint in record.checkpoints
    }
    assert len(scores) == 3 * 3
    assert scores[card.spec.draw, card.step] == max(scores.values()) > min(scores.values())


def test_the_command_scores_a_folder_of_mixed_files(model_file, images, tmp_path):
    (tmp_path / "in" / "süb").mkdir(parents=True)
    (tmp_path / "in" / ".DS_Store").write_text("")
    PIL.Image.fromarray(images[0]).save(tmp_path / "in" / "=a.png")
    PIL.Image.fromarray(images[1]).convert("RGBA").save(tmp_path / "in" / "b.TIF")
    large = PIL.Image.fromarray(images[2]).resize((60, 60))
    large.save(tmp_path / "in" / "süb" / "c.png")
    arguments = ["predict", model_file, tmp_path / "in", "--out", tmp_path / "scores.csv"]
    refusal = CliRunner().invoke(app, [*map(str, arguments)]).exception
    assert "süb/c.png is 60 px, the model's patches are 24 px" in str(refusal)
    assert "research only" in CliRunner().invoke(app, [*map(str, arguments), "--resize"]).output
    rows = list(csv.DictReader((tmp_path / "scores.csv").read_text().splitlines()))
    assert [row["path"] for row in rows] == ["'=a.png", "b.TIF", "süb/c.png"]
    expected = load_model(model_file).predict([*images[:2], np.array(large)])
    assert [float(row["p_tumor"]) for row in rows] == pytest.approx(expected[:, 1], abs=1e-5)


def test_patches_of_another_scanner_are_scored_at_the_training_scale(model_file, images, tmp_path):
    wider = np.pad(images[0], ((6, 6), (6, 6), (0, 0)))
    PIL.Image.fromarray(wider).save(tmp_path / "wide.png")
    model = load_model(model_file)
    table = predict_folder(model, tmp_path, mpp=0.5, patch_mpp=0.5)
    assert table["p_tumor"][0] == pytest.approx(model.predict(images[:1])[0, 1], abs=1e-6)
    with pytest.raises(UserError, match="smaller than the 48 px"):
        predict_folder(model, tmp_path, mpp=0.25, patch_mpp=0.5)


def test_a_file_s_bit_depth_is_asked_for_and_depends_on_no_other(model_file, images, tmp_path):
    for bits, image in zip((12, 14, 16), images, strict=False):
        (tmp_path / f"site{bits}").mkdir()
        tifffile.imwrite(tmp_path / f"site{bits}" / "a.tif", image.astype(np.uint16) << (bits - 8))
    model = load_model(model_file)
    for bits, message in [
        (None, r"(?s)site12: 1 image.*site14: 1 image.*--bits site12=12"),
        (12, r"site14/a.tif has values up to .* do not fit in the 12 bits"),
        (32, "--bits cannot be 32"),
    ]:
        with pytest.raises(UserError, match=message):
            predict_folder(model, tmp_path, bits=bits)
    scores = predict_folder(model, tmp_path, bits={"site12": 12, "site14": 14})["p_tumor"]
    assert scores.tolist() == pytest.approx(model.predict(images[:3])[:, 1], abs=1e-6)
    alone = predict_folder(model, tmp_path / "site14", bits=14)["p_tumor"]
    assert alone[0] == pytest.approx(scores[1], abs=1e-6)


def test_the_scale_that_a_patch_states_wins(model_file, images, tmp_path):
    def write(pixels):
        scale = {"axes": "YXS", "PhysicalSizeX": 0.5, "PhysicalSizeY": 0.5}
        tifffile.imwrite(tmp_path / "a.tif", pixels, ome=True, metadata=scale)

    model = load_model(model_file)
    write(np.pad(images[0], ((6, 6), (6, 6), (0, 0))))
    for given in (None, 0.25):
        table = predict_folder(model, tmp_path, mpp=given, patch_mpp=0.5)
        assert table["p_tumor"][0] == pytest.approx(model.predict(images[:1])[0, 1], abs=1e-6)
    write(np.tile(images[0], (3, 3, 1)))
    with pytest.raises(UserError, match="it is 36 µm wide, and a training patch is 12 µm"):
        predict(None, model, tmp_path, patch_mpp=0.5, resize=True)
    assert len(predict(None, model, tmp_path, patch_mpp=0.5, min_tissue=0).table) == 9


def test_a_model_that_only_guesses_says_so(packed):
    card = fit("ERM", settings_with(hparams={"lr": 1e-12}), packed).card
    assert card.mean_validation("balanced_accuracy") == 0.5
    assert "no better than chance" in card.summary()
    right = score(np.arange(2), np.eye(2), 1)
    assert "chance" not in card.model_copy(update={"validation": {"a": right}}).summary()


def test_unreadable_patches_are_all_named(model_file, tmp_path):
    for name in ("a.png", "b.jpg"):
        (tmp_path / name).write_text("text")
    with pytest.raises(UserError, match=r"(?s)a\.png.*b\.jpg"):
        predict_folder(load_model(model_file), tmp_path)


@pytest.mark.parametrize("kind", ["plain", pytest.param("tiled", marks=pytest.mark.slow)])
def test_a_slide_s_tiles_get_the_scores_of_the_same_patches(model_file, images, tmp_path, kind):
    pixels = np.full((96, 144, 3), 255, np.uint8)
    corners = [(24, 0), (48, 24), (120, 72)]
    for (x, y), image in zip(corners, images, strict=False):
        pixels[y : y + 24, x : x + 24] = image
    tile = (16, 16) if kind == "tiled" else None
    tifffile.imwrite(tmp_path / "slide.tif", pixels, tile=tile, compression="zlib")
    model = load_model(model_file)
    for scales, option in [({}, "--mpp"), ({"mpp": 1}, "--patch-mpp")]:
        with pytest.raises(UserError, match=option):
            predict_slide(model, tmp_path / "slide.tif", **scales)
    scored = predict_slide(model, tmp_path / "slide.tif", mpp=1, patch_mpp=1)
    expected = model.predict(images[:3])[:, 1]
    assert scored.tiles["p_tumor"].tolist() == pytest.approx(expected, abs=1e-5)

    _, geojson, heat_map = scored.save(tmp_path / "out")
    features = json.loads(geojson.read_text())["features"]
    outlines = [shapely.geometry.shape(feature["geometry"]).bounds for feature in features]
    assert outlines == [(x, y, x + 24, y + 24) for x, y in corners]
    assert features[0]["properties"]["classification"]["name"] == scored.tiles["prediction"][0]
    assert PIL.Image.open(heat_map).width > 1000


def test_a_damaged_foreign_or_newer_model_is_refused(model_file, tmp_path):
    (tmp_path / "short").write_bytes(model_file.read_bytes()[:-9])
    save_file({"w": torch.zeros(1)}, tmp_path / "foreign")
    save_file(load_file(model_file), tmp_path / "newer", {"histodg": '{"format": 99}'})
    for name, message in [("short", "Cannot read"), ("foreign", "not write"), ("newer", "Upgrade")]:
        with pytest.raises(UserError, match=message):
            load_model(tmp_path / name)


@pytest.mark.slow
def test_predict_never_overwrites_annotations(model_file, images, tmp_path, monkeypatch):
    tifffile.imwrite(tmp_path / "a.tif", np.tile(images[0], (2, 2, 1)))
    drawn = tmp_path / "a.geojson"
    drawn.write_text("a pathologist's")

    def run(*flags):
        scales = ["--mpp", "1", "--patch-mpp", "1"]
        arguments = ["predict", model_file, tmp_path / "a.tif", "--out", tmp_path, *scales, *flags]
        return CliRunner().invoke(app, [*map(str, arguments)]).exception

    with monkeypatch.context() as patch:
        # The refusal comes before any work.
        patch.delattr("histodg.deploy.prediction.command.as_model")
        assert "a.geojson has no marker" in str(run())
    assert drawn.read_text() == "a pathologist's" and not (tmp_path / "a.csv").exists()
    assert run("--force") is None and run() is None
    drawn.write_text(corrected := drawn.read_text().replace("tile", "annotation"))
    assert "a.geojson was changed" in str(run()) and drawn.read_text() == corrected


@pytest.mark.slow
def test_a_folder_of_slides_is_scored_past_a_damaged_one(model_file, images, tmp_path):
    (tmp_path / "site").mkdir()
    for name in ("a.svs", "site/a.svs"):
        tifffile.imwrite(
            tmp_path / name, np.tile(images[0], (2, 2, 1)), tile=(16, 16), compression="zlib"
        )
    (tmp_path / "bad.ndpi").write_text("cut off")
    PIL.Image.fromarray(images[0]).save(tmp_path / "a.jpg")
    options = {"out": tmp_path / "out", "mpp": 1, "patch_mpp": 1}
    with pytest.raises(UserError, match=r"(?s)1 of 3 slides.*bad\.ndpi"):
        predict(None, model_file, tmp_path, **options)
    assert (tmp_path / "out" / "site" / "a.geojson").is_file()
    (tmp_path / "bad.ndpi").unlink()
    table = predict(None, model_file, tmp_path, mpp=1, patch_mpp=1).table
    assert table["slide"].value_counts().to_dict() == {"a": 4, "site/a": 4}


@pytest.mark.slow
def test_dicom_slides_are_scored_by_their_folders(model_file, tmp_path):
    cases = Path(__file__).parent / "sources" / "slide_cases" / "dicom-rescanned"
    for name, copy in [("x", "1.2.3"), ("y", "1.2.4")]:
        shutil.copytree(cases / name, tmp_path / copy)
    for source, names in [(tmp_path, {"1.2.3", "1.2.4"}), (tmp_path / "1.2.3", {"1.2.3"})]:
        scored = predict(None, model_file, source, patch_mpp=2, min_tissue=0)
        assert set(scored.table["slide"]) == names


def test_too_many_tiles_are_refused_before_a_pixel_is_read(model_file, tmp_path, monkeypatch):
    PIL.Image.new("RGB", (2300, 2300)).save(tmp_path / "wide.png")
    monkeypatch.delattr(slide, "open_pixels")
    with pytest.raises(UserError, match="5,290,000 tiles"):
        predict_slide(load_model(model_file), tmp_path / "wide.png", mpp=12, patch_mpp=0.5)


@pytest.mark.slow
def test_fit_replaces_only_the_same_model(tmp_path, monkeypatch):
    study, out = released_workspace(tmp_path), tmp_path / "new.safetensors"
    Study(study.root).upgrade()
    for _ in range(2):
        fit_model(study, "ERM", settings={"train.steps": 2}, out=out)
    saved = out.read_bytes()
    with monkeypatch.context() as patch:
        # Each refusal comes before any training.
        patch.delattr("histodg.deploy.fitting.command.fit")
        for method, steps in [("CORAL", 2), ("ERM", 3)]:
            with pytest.raises(UserError, match="is a different model"):
                fit_model(study, method, settings={"train.steps": steps}, out=out)
        with pytest.raises(UserError, match="has no marker"):
            fit_model(study, "ERM", out=study.params)
        with pytest.raises(UserError, match=r"Set them in params\.yaml"):
            fit_model(study, "ERM", settings={"shards.jpeg_quality": 80})
    assert out.read_bytes() == saved
    fit_model(study, "CORAL", settings={"train.steps": 2}, out=out, force=True)
    assert load_model(out).card.spec.method == "CORAL"


@pytest.mark.parametrize(("ensemble", "frozen"), [("draws", False), ("trials", True)])
def test_an_ensemble_averages_its_members(packed, images, tmp_path, ensemble, frozen):
    changes = {"train": {"frozen": frozen, "steps": 2}, "report": {"ensemble": ensemble}}
    with pytest.raises(UserError, match=f"-S sweep.{ensemble}=3"):
        fit("ERM", settings_with(**changes), packed)
    fit("ERM", settings_with(sweep={ensemble: 2}, **changes), packed).save(tmp_path / "model")
    model = load_model(tmp_path / "model")
    assert [getattr(member.spec, ensemble[:-1]) for member in model.card.members] == [0, 1]
    shared = {name: t for name, t in model.tensors().items() if name.startswith("frozen.")}
    each = []
    for member in model.card.members:
        card = model.card.model_copy(update={**dict(member), "others": [], "limit": None})
        weights = load_file(StoredRun.of(packed, member.spec.key).weights)
        each.append(Model(card, weights | shared, None).predict(images))
    assert not np.allclose(*each, atol=1e-3)
    assert model.predict(images) == pytest.approx(np.mean(each, 0), abs=1e-6)


@pytest.mark.slow
def test_the_card_has_the_held_out_scores_of_whole_trials(packed):
    records = [train(packed, number, sweep={"trials": 2})[0] for number in range(4)]
    card = fit("ERM", settings_with(), packed).card
    assert card.held_out.trials == 1
    assert {domain: scores["auroc"] for domain, scores in card.held_out.scores.items()} == {
        domain: scores.auroc for record in records[:3] for domain, scores in record.held_out.items()
    }
    assert fit("ERM", settings_with(hparams={"lr": 0.1}), packed).card.held_out is None


@pytest.mark.parametrize("method", ["ERM+T3A", "ERM+ComBat", "MTL", "ARM"])
def test_a_method_that_adapts_to_a_site_is_refused_before_training(packed, method):
    with pytest.raises(UserError, match="cannot be saved as a model"):
        fit(method, settings_with(train={"frozen": method != "ARM"}), packed)
    assert not list(packed.local.glob("runs/*"))
