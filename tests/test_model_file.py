"""What a model's file holds and leaves out, and what the workspace keeps in its place."""

import json
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas as pd
import PIL.Image
import pytest
from released import unpack_release
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from small import REPOSITORY, settings_with, train, with_own_store
from small_vits import write_vit
from torch import nn

import histodg
from histodg import Model, UserError, load_model
from histodg._util.git import git
from histodg.deploy import fit
from histodg.deploy.card import read_card
from histodg.deploy.fitting import training_data
from histodg.deploy.members import without_folders
from histodg.deploy.overlap import find_overlap, patch_hash, record_calibration
from histodg.models import BACKBONES, Backbone, BackboneSource
from histodg.shards.index import Location, read_index
from histodg.shards.reader import open_reader

STORED = REPOSITORY / "tests" / "stored"


@pytest.fixture(scope="module")
def model(_packed_once, tmp_path_factory):
    store = with_own_store(_packed_once, tmp_path_factory.mktemp("fitted"))
    return fit("ERM", settings_with(domains={"test": ["site_c"]}), store)


@pytest.fixture(scope="module")
def images():
    index = read_index(Location(STORED / "format-1" / "shards", STORED / "format-1" / "index"))
    return [*map(open_reader(index).image, (0, 35, 1, 2, 20))]


def changed(model, **card):
    return Model(model.card.model_copy(update=card), model.tensors(), None)


def header_of(path):
    """Returns the names of the tensors and the card, as text."""
    with safe_open(path, "pt") as file:
        return json.dumps([file.keys(), file.metadata()])


def test_a_model_of_format_4_gives_its_scores(images):
    probabilities = load_model(STORED / "format-4" / "model.safetensors").predict(images[:2])
    assert probabilities[:, 1] == pytest.approx([0.53156, 0.56992], abs=1e-4)


def test_no_model_holds_hashes_and_an_old_one_loses_them(model, tmp_path):
    old = shutil.copy(STORED / "format-3" / "mtl.safetensors", tmp_path / "old")
    assert "hashes.training.patients" in header_of(old)
    load_model(old).save(old)
    model.save(tmp_path / "new")
    for path in (old, tmp_path / "new"):
        assert "hashes" not in header_of(path) and load_model(path).card.format == 4
        assert all(tensor.is_floating_point() for tensor in load_file(path).values())


@pytest.mark.parametrize(
    ("given", "kept"),
    [
        ("/home/ann/c++/uni.pt", "uni.pt"),
        ("uni:/home/ann/uni.pt", "uni:uni.pt"),
        ("~/vit/", "vit"),
        ("../ann/vit", "vit"),
        ("C:\\Users\\ann\\vit", "vit"),
        ("uni:C:\\Users\\ann\\uni.pt", "uni:uni.pt"),
        ("/cache/models--owkin--phikon-v2/snapshots/0a1b", "owkin/phikon-v2"),
        ("hf-hub:owkin/phikon", "hf-hub:owkin/phikon"),
        ("resnet50:weights/mine.pt", "resnet50:weights/mine.pt"),
    ],
)
def test_a_path_from_outside_the_workspace_keeps_only_its_name(given, kept):
    assert without_folders({"in": [given]}) == {"in": [kept]}


def test_an_old_model_loses_its_paths(images, tmp_path):
    with safe_open(original := STORED / "format-1" / "model.safetensors", "pt") as file:
        card = json.loads(file.metadata()["histodg"])
    card["spec"]["protocol"]["backbone"] = "/home/ann/vit"
    card["spec"]["method"] += "+/home/ann/vit"
    card["method"]["backbone"] = "/home/ann/vit"
    save_file(load_file(original), tmp_path / "old", {"histodg": json.dumps(card)})
    load_model(tmp_path / "old").save(tmp_path / "old")
    assert "/home" not in header_of(tmp_path / "old")
    assert np.array_equal(*(load_model(p).predict(images) for p in (original, tmp_path / "old")))


@pytest.mark.slow
def test_a_backbone_s_folder_is_not_in_the_model(packed, tmp_path):
    folder = tmp_path / "ann" / "vit"
    folder.parent.mkdir()
    write_vit(folder, "dinov2")
    settings = settings_with(train={"backbone": str(folder), "steps": 2})
    fit("ERM", settings, packed).save(tmp_path / "model")
    assert str(tmp_path).encode() not in (tmp_path / "model").read_bytes()
    card = load_model(tmp_path / "model").card
    assert (card.backbone, card.untrained) == ("vit", False)
    assert (packed.local / "runs" / card.spec.key).is_dir()


@pytest.mark.parametrize("rule", ["mtl", "arm"])
def test_a_stored_model_that_looked_at_its_batch_answers_for_each_patch_alone(
    rule, images, tmp_path
):
    model = load_model(STORED / "format-3" / f"{rule}.safetensors")
    assert "those scores do not hold" in model.card.notice
    together = model.predict(images)
    assert np.array_equal(together, np.concatenate([model.predict([one]) for one in images]))
    model.save(tmp_path / "again")
    assert np.array_equal(load_model(tmp_path / "again").predict(images), together)


def test_a_stored_mtl_model_takes_the_context_of_its_training_domains(images):
    path = STORED / "format-3" / "mtl.safetensors"
    model, stored = load_model(path), load_file(path)
    ((_, described),) = model.passes(images[:1])
    both = np.concatenate([described["features"][0], stored["embeddings"].mean((0, 1))])
    logits = stored["head.weight"].numpy() @ both + stored["head.bias"].numpy()
    assert model.score(images[:1]).logits[0] == pytest.approx(logits, abs=1e-5)


def test_overlap_is_checked_where_the_training_data_is_known(model, packed, workspace):
    index = read_index(Location.of(packed, "demo"))
    reader, first = (
        open_reader(index),
        index.patches.drop_duplicates("domain").sort_values("domain"),
    )
    trained, _, unused = first.index
    cases = pd.DataFrame(
        {
            "group": [first.group[trained].upper(), "another", first.group[unused]],
            "origin": ["a.png", "b.png", "c.png"],
            "hash": [1, patch_hash(reader.image(trained)[::-1]), patch_hash(reader.image(unused))],
        }
    )
    # The second workspace did not fit the model, but has its dataset, as a clone would.
    for knowing in (model.workspace, packed):
        found = find_overlap(model.card, cases, knowing)
        assert found.complete and found.same_patient.tolist() == [True, False, False]
        assert found.same_sample.tolist() == [False, True, False]
        assert not any(name in " ".join(found.warnings) for name in [*cases.group, *cases.origin])
    for stranger in (None, workspace):
        found = find_overlap(model.card, cases, stranger)
        assert not found.complete and "not checked" in found.warnings[0]
    shutil.copytree(index.location.index, workspace.index("demo"))
    found = find_overlap(model.card, cases, workspace)
    assert not found.complete and found.same_patient[0] and "not checked" in found.warnings[1]


def test_overlap_with_a_calibration_is_known_only_where_it_was_made(packed, tmp_path):
    unpack_release(tmp_path, "815560d")
    card = read_card(tmp_path / "calibrated.safetensors")
    cases = pd.DataFrame({"group": ["p1", "p2"], "origin": ["a", "b"], "hash": [1, 2]})
    assert not find_overlap(card, cases, packed, ["calibration"]).complete
    record_calibration(card, cases[:1], packed)
    found = find_overlap(card, cases, packed, ["calibration"])
    assert found.complete and found.same_patient.tolist() == found.same_sample.tolist() == [1, 0]


def test_of_different_models_that_are_saved_at_once_one_wins(model, tmp_path):
    def saved(step):
        try:
            rivals[step].save(tmp_path / "model")
        except UserError as error:
            assert "is a different model" in str(error)
            return False
        return True

    rivals = [changed(model, step=step) for step in range(6)]
    with ThreadPoolExecutor(6) as pool:
        outcomes = list(pool.map(saved, range(6)))
    assert sum(outcomes) == 1
    winner = outcomes.index(True)
    assert load_model(tmp_path / "model").card.step == winner and saved(winner)
    rivals[winner - 1].save(tmp_path / "model", force=True)
    assert not saved(winner)


def test_git_gets_a_model_s_pointer_and_dvc_the_model(model, workspace):
    model.save("model.safetensors")
    git(workspace.root, "add", "--all")
    staged = git(workspace.root, "diff", "--cached", "--name-only").split()
    assert set(staged) - {".gitignore"} == {"model.safetensors.dvc"}


def test_a_known_scale_wins_and_a_contradiction_is_refused(model):
    assert model.field_of_view(0.5, patch_mpp=2) == 24 * 2 / 0.5
    known = changed(model, microns=48.0)
    assert known.field_of_view(0.5) == known.field_of_view(0.5, patch_mpp=2.01) == 96
    with pytest.raises(UserError, match="had 2 µm/px"):
        known.field_of_view(0.5, patch_mpp=0.5)


def test_a_synthetic_or_untrained_model_says_so(model, images, tmp_path, capsys):
    model.save(tmp_path / "model")
    load_model(tmp_path / "model")
    (tmp_path / "in").mkdir()
    PIL.Image.fromarray(images[0]).save(tmp_path / "in" / "a.png")
    scored = histodg.Study(model.workspace.root).predict(model, tmp_path / "in", resize=True)
    for text in (capsys.readouterr().err, str(scored), header_of(tmp_path / "model")):
        assert "synthetic data" in text and "was untrained" in text


@pytest.mark.parametrize("random", [True, False])
def test_a_plug_in_s_backbone_is_untrained_if_its_weights_are_random(packed, monkeypatch, random):
    def build():
        layer = nn.Conv2d(3, 4, 1, bias=False)
        if not random:
            nn.init.dirac_(layer.weight)
        return Backbone(nn.Sequential(layer, nn.AdaptiveAvgPool2d(1), nn.Flatten()))

    monkeypatch.setitem(BACKBONES._entries, "mine", ("mine", BackboneSource(build, "1")))
    card = fit("ERM", settings_with(train={"backbone": "mine", "steps": 2}), packed).card
    assert card.untrained == random


def test_a_frozen_fit_embeds_nothing_that_the_runs_embedded(packed, monkeypatch):
    frozen = {"frozen": True, "steps": 2}
    train(packed, train=frozen)
    embedded, forward = [], Backbone.forward

    def counting(backbone, images):
        embedded.append(len(images))
        return forward(backbone, images)

    monkeypatch.setattr(Backbone, "forward", counting)
    reusing = fit("ERM", settings_with(train=frozen), packed)
    assert set(embedded) == {1}  # only the probes of new backbones
    monkeypatch.setattr(training_data, "find_features", lambda *_: [])
    afresh = fit("ERM", settings_with(train=frozen), packed)
    assert max(embedded) > 1
    assert dict(reusing.card.limit) == pytest.approx(dict(afresh.card.limit), abs=1e-3)


@pytest.mark.slow
def test_a_model_is_used_without_a_workspace_or_the_trainer(images, tmp_path):
    for number in range(12):
        PIL.Image.fromarray(np.roll(images[number % 2], number // 2, 0) + number).save(
            tmp_path / f"{number}.png"
        )
    rows = [f"{n}.png,{('normal', 'tumor')[n % 2]},p{n}" for n in range(12)]
    (tmp_path / "cases.csv").write_text("\n".join(["path,label,group", *rows]))
    script = f"""
import sys, histodg
from histodg.deploy import predict_folder
model = histodg.load_model({str(STORED / "format-4" / "model.safetensors")!r})
assert len(predict_folder(model, ".")) == 12
evaluation = model.evaluate("cases.csv")
assert isinstance(evaluation, histodg.Evaluation) and len(evaluation.predictions) == 12
assert "not checked" in str(evaluation) and "synthetic data" in str(evaluation)
calibrated = model.calibrate("cases.csv", out="local.safetensors")
assert calibrated.model.card.calibration and "synthetic data" in str(calibrated)
assert "synthetic data" in str(calibrated.model.export(to="wsinfer", out="out", patch_mpp=1))
print(*sys.modules)
"""
    loaded = subprocess.check_output([sys.executable, "-c", script], cwd=tmp_path, text=True)
    assert not {"histodg.training", "histodg.sweep"} & set(loaded.split())


def test_fit_prints_the_values_that_it_chose_and_not_those_that_were_set(packed, capsys):
    fit("Robust", settings_with(train={"steps": 2}, sweep={"draws": None}), packed)
    (line,) = [line for line in capsys.readouterr().err.splitlines() if "Defaults for" in line]
    assert "sweep.draws=1" in line and "train.steps" not in line
