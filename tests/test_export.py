"""Exports answer as `predict` does, or are refused."""

import json
import sys
import zipfile
from dataclasses import replace
from pathlib import Path

import numpy as np
import onnxruntime
import PIL.Image
import pytest
import timm
import torch
from markdown_it import MarkdownIt
from safetensors.torch import save_file
from small import settings_with, with_own_store
from small_vits import write_vit
from torchvision import transforms
from typer import Typer
from typer.testing import CliRunner

from histodg.algorithms import ALGORITHMS
from histodg.cli.models import export as export_command
from histodg.deploy import Model, fit
from histodg.deploy.card import NOTICE, BagInput, Calibration
from histodg.deploy.export import onnx_file
from histodg.deploy.export.command import export
from histodg.errors import UserError
from histodg.shards.index import Location, read_index
from histodg.shards.reader import open_reader

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:`torch.jit.load`")]

CALIBRATION = Calibration(
    temperature=0.5, threshold=0.3, sensitivity=0.9, patients=9, domains=["x"]
)


@pytest.fixture(scope="module")
def index(_packed_once):
    return read_index(Location.of(_packed_once, "demo"))


@pytest.fixture(scope="module")
def images(index):
    white = np.full((24, 24, 3), 255, np.uint8)
    return np.stack([*map(open_reader(index).image, range(0, 180, 30)), white])


@pytest.fixture(scope="module")
def fitted(_packed_once, tmp_path_factory):
    folder, models = tmp_path_factory.mktemp("exported"), {}

    def of_kind(kind):
        if kind in models:
            return models[kind]
        method, changes = "ERM", {"train": {"steps": 2}, "hparams": {"lr": 0.01}}
        if kind == "vit":
            method, start = "ERM+LoRA", write_vit(folder / "start", "dinov2")
            changes["train"] |= {"backbone": start, "input_size": 16, "standardize": "patch"}
        elif kind == "frozen":
            layers = timm.create_model("test_resnet").state_dict()
            save_file(layers, folder / "w.safetensors")
            start = "test_resnet:w.safetensors"
            changes["train"] |= {"backbone": start, "frozen": True, "input_size": 40}
        models[kind] = fit(method, settings_with(**changes), with_own_store(_packed_once, folder))
        return models[kind]

    return of_kind


def changed(model, weights=None, **card):
    return Model(model.card.model_copy(update=card), weights or model.tensors(), None)


def calibrated_ensemble(model):
    other = {f"member-1.{name}": 1.2 * t for name, t in model.networks.weights().items()}
    ensemble = {"ensemble": "draws", "others": model.card.members}
    return changed(model, model.tensors() | other, calibration=CALIBRATION, **ensemble)


def run_onnx(path, images, output="probabilities"):
    return onnxruntime.InferenceSession(path).run([output], {"images": images})[0]


def run_as_wsinfer(folder, images):
    steps = json.loads((folder / "config.json").read_text())["transform"]
    prepare = transforms.Compose(
        [getattr(transforms, step["name"])(**step.get("arguments", {})) for step in steps]
    )
    network = torch.jit.load(folder / "torchscript_model.pt")
    # WSInfer moves the network to a GPU, and the graph's constants would stay behind.
    graph = network.inlined_graph
    for constant in graph.findAllNodes("prim::Constant"):
        value = constant.output().toIValue()
        assert not isinstance(value, torch.device) and not (torch.is_tensor(value) and value.ndim)
    batch = torch.stack([prepare(PIL.Image.fromarray(image)) for image in images])
    return network(batch).softmax(1).detach().numpy()


def all_bytes(files):
    """An archive's members may be compressed."""
    content = b"".join(file.read_bytes() for file in files)
    for file in filter(zipfile.is_zipfile, files):
        with zipfile.ZipFile(file) as archive:
            content += b"".join(map(archive.read, archive.namelist()))
    return content


@pytest.mark.parametrize(("to", "run"), [("onnx", run_onnx), ("wsinfer", run_as_wsinfer)])
@pytest.mark.parametrize("kind", ["ensemble", "vit", "frozen"])
def test_an_export_gives_the_probabilities_of_predict(fitted, images, tmp_path, kind, to, run):
    model = calibrated_ensemble(fitted("tiny")) if kind == "ensemble" else fitted(kind)
    done = export(None, model, to=to, out=tmp_path / "out", patch_mpp=0.5)
    expected = model.predict(images)
    assert np.ptp(expected[:, 0]) > 1e-3, "a constant answer would show nothing"
    if kind == "ensemble":
        expected = expected * [0.3, 0.7] / (expected @ [0.3, 0.7])[:, None]
    np.testing.assert_allclose(run(tmp_path / "out", images), expected, atol=1e-4, rtol=0)
    folders = [tmp_path.parent, sys.prefix, torch.__path__[0], Path(__file__).parents[1]]
    content = all_bytes(done.files)
    assert not [folder for folder in folders if str(folder).encode() in content]
    for text in (str(done), done.files[-1].read_text()):
        assert NOTICE in text
        assert ("predict gives 0.3" in text) == (kind == "ensemble")


@pytest.mark.parametrize(("to", "run"), [("onnx", run_onnx), ("wsinfer", run_as_wsinfer)])
def test_the_most_probable_class_is_the_answer_of_predict(fitted, images, tmp_path, to, run):
    model = changed(fitted("tiny"), microns=48.0, calibration=CALIBRATION)
    probabilities = model.predict(images)
    between = float(np.sort(probabilities[:, 1])[3:5].mean())
    calibration = CALIBRATION.model_copy(update={"threshold": between, "domains": ["<b>x</b>"]})
    model = changed(model, calibration=calibration)
    answers = model.answers(probabilities)
    assert (answers != probabilities.argmax(1)).any(), "the threshold must matter"
    with pytest.raises(UserError, match="2 µm/px"):
        export(None, model, to=to, out=tmp_path / "out", patch_mpp=0.5)
    done = export(None, model, to=to, out=tmp_path / "out")
    assert run(tmp_path / "out", images).argmax(1).tolist() == answers.tolist()
    card = MarkdownIt().render(done.files[-1].read_text())
    assert "&lt;b&gt;x&lt;/b&gt;" in card and "at 2 µm/px" in card


def test_a_traced_network_follows_its_input_s_device(fitted, images, tmp_path):
    model = fitted("tiny")
    rule = ALGORITHMS["ERM"]
    with pytest.MonkeyPatch.context() as patch:
        # Swin, and transformers' ViTs at another size, make tensors in this way.
        patch.setattr(
            rule,
            "classify",
            lambda self, x: self.head(x) + torch.arange(2, dtype=x.dtype, device=x.device),
        )
        export(None, model, to="wsinfer", out=tmp_path, patch_mpp=0.5)
        expected = model.predict(images)
    np.testing.assert_allclose(run_as_wsinfer(tmp_path, images), expected, atol=1e-4)


def test_wsinfer_gets_a_valid_folder_at_the_given_scale(fitted, images, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))  # wsinfer_zoo makes a folder there
    from wsinfer_zoo.cli import cli

    model, app = fitted("tiny"), Typer()
    app.command()(export_command)
    model.save(tmp_path / "model")
    arguments = [str(tmp_path / "model"), "--to", "WSInfer", "--out", str(tmp_path / "out")]
    assert "--patch-mpp" in str(CliRunner().invoke(app, arguments).exception)
    assert "Wrote" in CliRunner().invoke(app, [*arguments, "--patch-mpp", "0.25"]).output
    path = tmp_path / "out" / "config.json"
    cli(["validate-config", str(path)], standalone_mode=False)
    config = json.loads(path.read_text())
    assert (config["patch_size_pixels"], config["spacing_um_px"]) == (24, 0.25)
    assert config["class_names"] == model.classes
    card = (tmp_path / "out" / "README.md").read_text()
    assert all(fact in card for fact in ("synthetic", "0.25 µm/px", "site_a", "Held-out"))
    # WSInfer reads tiles at the slide's own resolution.
    large = images.repeat(2, 1).repeat(2, 2)
    np.testing.assert_allclose(run_as_wsinfer(path.parent, large), model.predict(large), atol=1e-4)


def test_large_weights_go_beside_the_onnx_file(fitted, images, index, tmp_path, monkeypatch):
    monkeypatch.setattr(onnx_file, "MOST_BYTES_WITHIN", 1000)
    model = changed(fitted("tiny"), calibration=CALIBRATION, microns=12.0)
    files = export(None, model, to="onnx", out=tmp_path / "m.onnx").files
    assert [file.name for file in files] == ["m.onnx.data", "m.onnx", "m.onnx.md"]
    np.testing.assert_allclose(
        run_onnx(files[1], images, "calibrated_probabilities"), model.predict(images), atol=1e-4
    )
    metadata = onnxruntime.InferenceSession(files[1]).get_modelmeta().custom_metadata_map
    stated = [
        json.loads(metadata[name])
        for name in ("classes", "threshold", "calibrated_threshold", "mpp")
    ]
    assert stated == [model.classes, 0.5, 0.3, 0.5]
    content = b"".join(file.read_bytes() for file in files)
    private = [*index.patches["group"].unique(), torch.__path__[0]]
    assert not [text for text in private if text.encode() in content]


@pytest.mark.parametrize("to", ["onnx", "wsinfer"])
def test_what_cannot_be_expressed_is_refused_with_the_reason(fitted, tmp_path, monkeypatch, to):
    model = changed(fitted("tiny"), microns=12.0)
    card = model.card

    def refused(reason, **changes):
        model.card = card.model_copy(update=changes)
        with pytest.raises(UserError, match=reason):
            export(None, model, to=to, out=tmp_path / "out")
        assert not list(tmp_path.iterdir())

    refused("slide-level", bags=BagInput(width=32, encoder="tiny", holds_encoder=True))
    refused("Macenko normalizes", method=replace(card.method, normalizer="Macenko"))
    if to == "wsinfer":
        refused("colour profiles", icc=True)
    rule = ALGORITHMS["ERM"]
    monkeypatch.setattr(rule, "classify", lambda self, x: self.head(x - x.mean(-2, True)))
    refused("would differ by")
    if to == "onnx":
        monkeypatch.setattr(
            rule, "classify", lambda self, x: self.head(torch.special.zeta(2, x + 1))
        )
        refused("cannot be expressed as ONNX.*zeta")
    monkeypatch.setattr(rule, "uses_test_batches", True)
    refused("other patches of its batch")


def test_no_file_of_the_users_and_no_model_is_overwritten(fitted, tmp_path):
    model = changed(fitted("tiny"), microns=12.0)
    model.save(tmp_path / "model")
    with pytest.raises(UserError, match="is a saved model"):
        export(None, tmp_path / "model", to="onnx", out=tmp_path / "model", force=True)
    (tmp_path / "README.md").write_text("mine")
    with pytest.raises(UserError, match="--force"):
        export(None, model, to="wsinfer", out=tmp_path)
    assert not (tmp_path / "config.json").exists()
    for force in (True, False):
        assert export(None, model, to="wsinfer", out=tmp_path, force=force).files[0].is_file()
