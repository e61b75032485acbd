import http.server
import json
import threading
from contextlib import nullcontext
from functools import partial

import httpx
import pytest
import timm
import torch
from huggingface_hub import constants
from safetensors.torch import load_file, save_file
from small import settings_with, train

from histodg.algorithms.distributed import World
from histodg.errors import UserError
from histodg.models import resolve_backbone
from histodg.models.resolve import SSL_MEAN
from histodg.models.timm_models import speed_up_convolutions
from histodg.planning.checks import check_settings
from histodg.planning.specs import plan_runs
from histodg.training.runner import Runner


@pytest.fixture
def server(tmp_path, monkeypatch):
    """Serves tmp_path. A path with "gated" in it is refused as the hub refuses a gated model."""

    class Handler(http.server.SimpleHTTPRequestHandler):
        def send_head(self):
            if "gated" not in self.path:
                return super().send_head()
            self.send_response(403)
            self.send_header("X-Error-Code", "GatedRepo")
            self.end_headers()

    monkeypatch.setenv("TORCH_HOME", str(tmp_path / "torch"))
    handler = partial(Handler, directory=tmp_path)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as running:
        threading.Thread(target=running.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{running.server_port}"
        running.shutdown()


@pytest.fixture(scope="module")
def online():
    """Skips only where the hub cannot be reached at all. Any answer, even an error, is one."""
    if constants.HF_HUB_OFFLINE:
        pytest.skip("HF_HUB_OFFLINE is set")
    try:
        httpx.head(constants.ENDPOINT, timeout=20)
    except (httpx.ConnectError, httpx.ConnectTimeout) as error:
        pytest.skip(f"offline: {error}")


@pytest.mark.hub
@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "features", "size"),
    [
        ("resnet18.a1_in1k", 512, None),
        ("resnet50.a1_in1k", 2048, None),
        ("timm/resnet18.a1_in1k", 512, None),
        ("facebook/dinov2-small", 384, 224),
    ],
)
def test_published_backbones_train(online, packed, name, features, size):
    settings = settings_with(
        algorithms=["CORAL"], train={"backbone": name}, hparams={"batch_size": 2}
    )
    trainer, _ = Runner(settings, packed, World()).prepare(plan_runs(settings, packed)[0])
    backbone = trainer.encoder.network
    assert (backbone.features, backbone.input_size) == (features, size)
    before = {key: tensor.clone() for key, tensor in backbone.state_dict().items()}
    assert trainer.step(*trainer.data.batch(0))["loss"].isfinite()
    after = backbone.state_dict(keep_vars=True)
    moved = {key for key in before if not torch.equal(before[key], after[key])}
    assert not any("running_" in key for key in moved)
    assert len(moved) > 0.9 * sum(tensor.requires_grad for tensor in after.values())


@pytest.mark.slow
@pytest.mark.parametrize("file", ["w.safetensors", "w.pt", "resnet18:w.pt"])
def test_a_weights_file_is_recognized_and_loaded(tmp_path, file):
    network = timm.create_model("resnet18").eval()
    save_file(network.state_dict(), tmp_path / "w.safetensors")
    wrapped = {f"module.{key}": tensor for key, tensor in network.state_dict().items()}
    torch.save({"state_dict": wrapped, "epoch": 3}, tmp_path / "w.pt")
    backbone = resolve_backbone(file, tmp_path).build()
    network.reset_classifier(0)
    images = torch.randn(2, 3, 64, 64)
    assert torch.allclose(backbone(images), network(images), atol=1e-5)


def test_weights_that_do_not_fit_or_hold_code_are_refused(tmp_path):
    torch.save({"conv1.weight": torch.zeros(1)}, tmp_path / "odd.pt")
    torch.save({"run": print}, tmp_path / "code.pt")
    for name, message in [
        ("odd.pt", "Put timm's name for it first"),
        ("resnet18:odd.pt", "do not fit"),
        ("code.pt", "unsafe"),
    ]:
        with pytest.raises(UserError, match=message):
            resolve_backbone(name, tmp_path).build()


@pytest.mark.parametrize(
    ("saved", "declared", "refusal"),
    [
        ({}, {}, None),
        ({"init_values": 1e-5}, {"init_values": 1e-5}, None),
        ({"init_values": 1e-5}, {}, "no place for, such as blocks.0.ls1.gamma"),
        ({"reg_tokens": 2}, {}, "no place for, such as reg_token"),
        ({}, {"init_values": 1e-5}, "no weights for .* blocks.0.ls1.gamma"),
    ],
)
def test_timm_weights_must_all_be_used_but_the_head(tmp_path, saved, declared, refusal):
    layout = {"init_values": None, "depth": 1, "no_embed_class": True}
    state = timm.create_model("test_vit", **layout | saved).state_dict()
    save_file(state, tmp_path / "model.safetensors")
    published = {"input_size": [3, 160, 160], "classifier": "head", "num_classes": 1000}
    config = {"architecture": "test_vit", "pretrained_cfg": published}
    (tmp_path / "config.json").write_text(json.dumps({**config, "model_args": layout | declared}))
    with pytest.raises(UserError, match=refusal) if refusal else nullcontext():
        assert resolve_backbone(str(tmp_path), tmp_path).build().features == 64


@pytest.mark.slow
def test_transformers_weights_must_all_be_used_but_the_head(tmp_path):
    from transformers import Dinov2Config, Dinov2ForImageClassification

    config = Dinov2Config(num_hidden_layers=1, num_attention_heads=2, hidden_size=8, image_size=28)
    Dinov2ForImageClassification(config).save_pretrained(tmp_path)
    (tmp_path / "preprocessor_config.json").write_text('{"size": 28}')
    assert resolve_backbone(str(tmp_path), tmp_path).build().features == 8
    state = load_file(tmp_path / "model.safetensors")
    state["dinov2.embeddings.register_tokens"] = torch.ones(1, 4, 8)
    save_file(state, tmp_path / "model.safetensors", {"format": "pt"})
    with pytest.raises(UserError, match=r"no place for, such as \S*register_tokens"):
        resolve_backbone(str(tmp_path), tmp_path).build()


def test_backbones_that_saw_tcga_are_known(tmp_path):
    saw = [
        "SSL",
        "owkin/phikon",
        "owkin/phikon-v2",
        "kaiko-ai/midnight",
        "hf-hub:1aurent/vit_small_patch16_224.lunit_dino",
        "1aurent/vit_base_patch8_224.kaiko_ai_towards_large_pathology_fms",
    ]
    others = ["tiny", "resnet50.tv_in1k", "MahmoodLab/uni", "facebook/dinov2-small"]
    assert [n for n in saw + others if resolve_backbone(n, tmp_path).pretrained_on_tcga] == saw


@pytest.mark.slow
def test_a_folder_brings_its_own_input_size_and_statistics(tmp_path):
    from transformers import ViTConfig, ViTModel

    sizes = {"hidden_size": 8, "intermediate_size": 8, "image_size": 16, "patch_size": 8}
    config = ViTConfig(num_hidden_layers=1, num_attention_heads=2, **sizes)
    model = ViTModel(config, add_pooling_layer=False).eval()
    model.save_pretrained(tmp_path / "vit")
    preprocessing = {"size": 16, "image_mean": [0.5] * 3, "image_std": [0.25] * 3}
    (tmp_path / "vit" / "preprocessor_config.json").write_text(json.dumps(preprocessing))
    backbone = resolve_backbone("vit", tmp_path).build()
    images = backbone.prepare(torch.full((1, 40, 40, 3), 255, dtype=torch.uint8))
    assert torch.allclose(images, torch.full((1, 3, 16, 16), 2.0))
    assert torch.allclose(backbone(images), model(images).last_hidden_state[:, 0], atol=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "message"), [("lab/gated", "hf auth login"), ("lab/absent", "Check the name")]
)
def test_gated_or_missing_weights_say_what_to_do(workspace, server, shell, name, message):
    workspace.params.write_text(f"train: {{backbone: {name}}}")
    hub = {"HF_ENDPOINT": server, "HF_HOME": str(workspace.root / "hub")}
    output = shell("python", "-m", "stages.check", env=hub, fails=True)
    assert message in output
    assert "Traceback" not in output


@pytest.mark.slow
def test_ssl_starts_from_its_weights_and_statistics(packed, tmp_path, server):
    state = timm.create_model("resnet50", num_classes=0).state_dict()
    torch.save(state, tmp_path / "bt.torch")
    for weights in (f"{server}/bt.torch", "bt.torch"):
        backbone = resolve_backbone("ssl", tmp_path, weights).build()
        assert torch.equal(backbone.network.conv1.weight, state["conv1.weight"])
        assert backbone.mean.flatten().tolist() == pytest.approx(SSL_MEAN)
    record = train(packed, algorithms=["SSL"], train={"ssl_weights": "bt.torch", "steps": 1})[0]
    assert (record.spec.method, record.status, record.spec.hparams["lr"]) == (
        "SSL",
        "finished",
        5e-5,
    )


def test_ssl_without_its_weights_fails_before_any_work(packed, tmp_path, server):
    (tmp_path / "short.torch").write_bytes(b"PK")
    for weights in (f"{server}/absent.torch", f"{server}/short.torch", "absent.torch"):
        with pytest.raises(UserError, match=r"train\.ssl_weights"):
            check_settings(
                settings_with(algorithms=["SSL"], train={"ssl_weights": weights}), packed
            )
    assert not list((tmp_path / "torch").rglob("*.torch"))


@pytest.mark.parametrize(("stride", "side"), [(1, 3), (2, 6), (2, 5), (1, 1)])
def test_the_matrix_product_is_the_convolution(stride, side):
    layer = torch.nn.Conv2d(256, 4, 3, stride, 1).double()
    images = torch.randn(2, 256, side, side, dtype=torch.float64, requires_grad=True)

    def output_and_gradients():
        output = layer(images)
        return output, *torch.autograd.grad(output.square().sum(), [images, *layer.parameters()])

    expected = output_and_gradients()
    speed_up_convolutions(layer)
    assert type(layer) is not torch.nn.Conv2d
    torch.testing.assert_close(output_and_gradients(), expected)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["resnet18", "resnet26d"])
def test_folding_batch_norm_changes_no_output_gradient_or_name(name):
    torch.manual_seed(0)
    network = timm.create_model(name, num_classes=0).double().eval()
    for norm in network.modules():
        if isinstance(norm, torch.nn.BatchNorm2d):
            for values in (norm.weight, norm.bias, norm.running_mean, norm.running_var):
                values.detach().uniform_(0.5, 1.5)
    images = torch.randn(4, 3, 64, 64, dtype=torch.float64)

    def results():
        output = network(images)
        return output, *torch.autograd.grad(output.square().sum(), list(network.parameters()))

    expected, names = results(), list(network.state_dict())
    speed_up_convolutions(network)
    assert type(network.layer1[0].bn1) is not torch.nn.BatchNorm2d
    assert list(network.state_dict()) == names
    torch.testing.assert_close(results(), expected)
