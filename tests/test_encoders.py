"""Named encoders, on small random networks of their layouts, and self-supervised checkpoints."""

import argparse
import json
from dataclasses import replace

import pytest
import timm
import torch
from huggingface_hub import errors
from safetensors.torch import save_file
from timm.layers import SwiGLUPacked

from histodg.errors import UserError
from histodg.models import ENCODERS, empty_backbone, hub, resolve_backbone
from histodg.models.timm_models import create

SMALL = {"depth": 1, "embed_dim": 24, "num_heads": 2}
SWIGLU = {"mlp_layer": SwiGLUPacked, "act_layer": torch.nn.SiLU, "init_values": 1e-5}
VIRCHOW = {**SWIGLU, "mlp_ratio": 5.3375, "global_pool": ""}
IMAGENET = (0.485, 0.456, 0.406, 0.229, 0.224, 0.225)
OPTIMUS = (0.707223, 0.578729, 0.703617, 0.211883, 0.230117, 0.177517)
LUNIT = (0.70322989, 0.53606487, 0.66096631, 0.21716536, 0.26081574, 0.20723464)
HALVES = (0.5,) * 6
KAIKO = "kaiko_ai_towards_large_pathology_fms"
GIANT = "vit_giant_patch14_reg4_dinov2"

# As their makers build them: the name on the hub, architecture, arguments, statistics and width.
PUBLISHED = {
    "uni": ("MahmoodLab/uni", "vit_large_patch16_224", {"init_values": 1e-5}, IMAGENET, 1024),
    "uni2-h": (
        "MahmoodLab/UNI2-h",
        "vit_giant_patch14_224",
        {**SWIGLU, "mlp_ratio": 5.33334, "no_embed_class": True, "reg_tokens": 8},
        IMAGENET,
        1536,
    ),
    "virchow": ("paige-ai/Virchow", "vit_huge_patch14_224", VIRCHOW, IMAGENET, 2560),
    "virchow2": (
        "paige-ai/Virchow2",
        "vit_huge_patch14_224",
        {**VIRCHOW, "reg_tokens": 4},
        IMAGENET,
        2560,
    ),
    "h-optimus-0": ("bioptimus/H-optimus-0", GIANT, {"img_size": 224}, OPTIMUS, 1536),
    "h-optimus-1": ("bioptimus/H-optimus-1", GIANT, {"img_size": 224}, OPTIMUS, 1536),
    "h0-mini": (
        "bioptimus/H0-mini",
        "vit_base_patch14_reg4_dinov2",
        {**SWIGLU, "img_size": 224, "mlp_ratio": 5.33334},
        OPTIMUS,
        768,
    ),
    "gigapath": (
        "prov-gigapath/prov-gigapath",
        "vit_giant_patch14_dinov2",
        {"img_size": 224, "patch_size": 16, "mlp_ratio": 5.33334},
        IMAGENET,
        1536,
    ),
    **{
        name: (f"1aurent/{architecture}.{tag}", architecture, {}, statistics, width)
        for name, architecture, tag, statistics, width in [
            ("kaiko-s16", "vit_small_patch16_224", KAIKO, HALVES, 384),
            ("kaiko-s8", "vit_small_patch8_224", KAIKO, HALVES, 384),
            ("kaiko-b16", "vit_base_patch16_224", KAIKO, HALVES, 768),
            ("kaiko-b8", "vit_base_patch8_224", KAIKO, HALVES, 768),
            ("kaiko-l14", "vit_large_patch14_reg4_dinov2", KAIKO, HALVES, 1024),
            ("lunit-s16", "vit_small_patch16_224", "lunit_dino", LUNIT, 384),
            ("lunit-s8", "vit_small_patch8_224", "lunit_dino", LUNIT, 384),
        ]
    },
}
IMAGES = torch.randn(1, 3, 224, 224, generator=torch.Generator().manual_seed(0))


@pytest.fixture
def mirror(tmp_path, monkeypatch):
    """A folder that stands in for the hub."""

    def download(name, file):
        if not (path := tmp_path / "hub" / name / file).is_file():
            raise errors.EntryNotFoundError(file)
        return path

    monkeypatch.setattr(hub, "hf_hub_download", download)
    return tmp_path / "hub"


def shaken(network):
    """LayerScale starts so small that it would hide the blocks."""
    for name, weight in network.named_parameters():
        if name.endswith(("gamma", "_token", "_tokens")):
            weight.detach().normal_()
    return network.eval()


def assert_gives(backbone, expected, statistics):
    assert backbone.input_size == 224
    assert torch.cat([backbone.mean, backbone.std]).flatten().tolist() == pytest.approx(statistics)
    torch.testing.assert_close(backbone(IMAGES), expected)
    blueprint = json.loads(json.dumps(backbone.blueprint))
    saved = empty_backbone("", blueprint, statistics[:3], statistics[3:], 224, "backbone")
    saved.load_state_dict(backbone.state_dict())
    torch.testing.assert_close(saved(IMAGES), expected)
    pixels = torch.randint(256, (1, 256, 256, 3))
    torch.testing.assert_close(saved.prepare(pixels), backbone.prepare(pixels))


@pytest.mark.slow
@pytest.mark.parametrize("name", PUBLISHED)
def test_a_timm_encoder_gives_its_makers_feature(name, tmp_path, mirror, monkeypatch):
    on_hub, architecture, arguments, statistics, width = PUBLISHED[name]
    encoder = ENCODERS[name]
    with torch.device("meta"):
        whole = create(encoder.architecture, encoder.layout | {"depth": 1})
    assert whole.embed_dim * (1 + encoder.with_mean) == width

    network = shaken(timm.create_model(architecture, num_classes=0, **arguments | SMALL))
    (folder := mirror / on_hub).mkdir(parents=True)
    torch.save(network.state_dict(), folder / "pytorch_model.bin")
    wrong = {"mean": IMAGENET[:3], "std": IMAGENET[3:]} if name.startswith("kaiko") else {}
    config = {"architecture": architecture, "model_args": SMALL, "pretrained_cfg": wrong}
    (folder / "config.json").write_text(json.dumps(config))
    network.set_input_size(img_size=(224, 224))
    expected = network(IMAGES)
    if name.startswith("virchow"):
        expected = torch.cat([expected[:, 0], expected[:, -256:].mean(1)], 1)

    assert_gives(backbone := resolve_backbone(name, tmp_path).build(), expected, statistics)
    framed = torch.nn.functional.pad(torch.zeros(1, 224, 224, 3), (0, 0, *[16] * 4), value=255)
    assert (backbone.prepare(framed).std((2, 3)).max() < 1e-4) == (name == "gigapath")
    assert resolve_backbone(on_hub, tmp_path).version == resolve_backbone(name, tmp_path).version
    monkeypatch.setitem(ENCODERS, name, replace(encoder, layout=encoder.layout | SMALL))
    for spelling in (on_hub, str(folder), f"{name}:{folder}/pytorch_model.bin"):
        torch.testing.assert_close(resolve_backbone(spelling, tmp_path).build()(IMAGES), expected)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "kind", "statistics"),
    [
        ("phikon", "ViTModel", IMAGENET),
        ("phikon-v2", "Dinov2Model", IMAGENET),
        ("midnight", "Dinov2Model", HALVES),
        ("hibou-b", "Dinov2WithRegistersModel", (0.7068, 0.5755, 0.722, 0.195, 0.2316, 0.1816)),
        ("hibou-L", "Dinov2WithRegistersModel", (0.7068, 0.5755, 0.722, 0.195, 0.2316, 0.1816)),
    ],
)
def test_a_transformers_encoder_needs_no_code_or_preprocessor(name, kind, statistics, tmp_path):
    import transformers

    model = getattr(transformers, kind)
    small = {"num_hidden_layers": 1, "num_attention_heads": 2, "hidden_size": 8}
    size = 518 if name == "midnight" else 224
    network = shaken(model(model.config_class(**small, image_size=size, patch_size=14)))
    network.save_pretrained(tmp_path / "copy")
    if name.startswith("hibou"):
        own_code = {"model_type": "dinov2", "auto_map": {"AutoModel": "modeling.Hibou"}}
        config = tmp_path / "copy" / "config.json"
        config.write_text(json.dumps(json.loads(config.read_text()) | own_code))
    tokens = network(IMAGES).last_hidden_state
    expected = torch.cat([tokens[:, 0], *[tokens[:, 1:].mean(1)] * (name == "midnight")], 1)
    assert_gives(resolve_backbone(f"{name}:copy", tmp_path).build(), expected, statistics)
    (tmp_path / "copy").rename(tmp_path / name)
    torch.testing.assert_close(resolve_backbone(name, tmp_path).build()(IMAGES), expected)


def test_only_encoders_whose_features_are_corrected_change_their_version(tmp_path):
    kept = {n for n, e in ENCODERS.items() if resolve_backbone(e.hub, tmp_path).version == e.hub}
    assert {"phikon", "phikon-v2", "lunit-s16", "h-optimus-0", "h-optimus-1"} <= kept
    assert not {"kaiko-s16", "kaiko-l14", "midnight", "hibou-b", "gigapath"} & kept


def test_the_tcga_flag_follows_an_encoder_to_its_copy(tmp_path):
    (tmp_path / "w.pt").touch()
    saw = {name for name in ENCODERS if resolve_backbone(name, tmp_path).pretrained_on_tcga}
    assert {name.partition("-")[0] for name in saw} == {
        "phikon",
        "midnight",
        "kaiko",
        "lunit",
        "h0",
    }
    assert resolve_backbone("h0-mini:w.pt", tmp_path).pretrained_on_tcga


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("CONCH", "CONCH .* needs a plug-in"),
        ("hf-hub:MahmoodLab/conch", "CONCH .* needs a plug-in"),
        ("musk:w.pt", "MUSK .* needs a plug-in"),
        ("uni:absent", "its weights file, or a folder"),
        ("phikon:w.pt", "must be a folder with its weights and its config.json"),
        ("kaiko-s16:w.pt", "do not fit"),
        ("virchov2", "Did you mean 'virchow2'"),
    ],
)
def test_what_cannot_be_loaded_says_why(tmp_path, name, message):
    torch.save({"cls_token": torch.zeros(1, 1, 8)}, tmp_path / "w.pt")
    with pytest.raises(UserError, match=message):
        source = resolve_backbone(name, tmp_path)
        source.check()
        source.build()


def test_a_gated_encoder_says_how_to_get_access(tmp_path, monkeypatch):
    import httpx

    def refuse(name, file):
        response = httpx.Response(403, request=httpx.Request("GET", "http://127.0.0.1"))
        raise errors.GatedRepoError("gated", response=response)

    monkeypatch.setattr(hub, "hf_hub_download", refuse)
    with pytest.raises(UserError, match=r"MahmoodLab/UNI2-h is gated.*hf auth login"):
        resolve_backbone("uni2-h", tmp_path).check()


@pytest.mark.parametrize(
    ("used", "other"),
    [
        ("model.resnet.", "model.projector."),
        ("module.encoder_q.", "module.encoder_k."),
        ("teacher.backbone.", "student.module.backbone."),
    ],
)
def test_a_self_supervised_checkpoint_gives_the_right_copy(tmp_path, used, other):
    network, beside = (timm.create_model("test_resnet", num_classes=0).eval() for _ in range(2))
    beside = torch.nn.Linear(2, 2) if "projector" in other else beside
    state = network.state_dict(prefix=used) | beside.state_dict(prefix=other)
    checkpoint = {"state_dict": state | {"module.queue": torch.ones(4)}}
    torch.save(checkpoint | {"args": argparse.Namespace(lr=0.1)}, tmp_path / "w.ckpt")
    backbone = resolve_backbone("test_resnet:w.ckpt", tmp_path).build()
    torch.testing.assert_close(backbone(IMAGES), network(IMAGES))


def test_two_networks_of_equal_standing_are_refused(tmp_path):
    network = timm.create_model("test_resnet")
    torch.save(network.state_dict(prefix="a.") | network.state_dict(prefix="b."), tmp_path / "w.pt")
    with pytest.raises(UserError, match=r"several networks, under a\. and b\."):
        resolve_backbone("test_resnet:w.pt", tmp_path).build()


@pytest.mark.parametrize(
    "layout",
    [{"init_values": 1e-5}, {**SWIGLU, "reg_tokens": 4}, {"reg_tokens": 2, "no_embed_class": True}],
)
def test_layer_scale_and_registers_are_read_from_the_weights(tmp_path, layout):
    layout = {"init_values": None, "img_size": 224, **layout}
    network = shaken(timm.create_model("test_vit", num_classes=0, **layout))
    save_file(network.state_dict(), tmp_path / "w.safetensors")
    backbone = resolve_backbone("test_vit:w.safetensors", tmp_path).build()
    assert_gives(backbone, network(IMAGES), IMAGENET if layout["init_values"] else HALVES)


@pytest.mark.slow
def test_a_checkpoint_of_dinov2s_training_code_is_recognized(tmp_path):
    architecture = "vit_small_patch14_reg4_dinov2"
    network = shaken(timm.create_model(architecture, img_size=224, **SWIGLU))
    state, position = dict(network.state_dict()), torch.randn(1, 1, 384)
    state["register_tokens"], state["mask_token"] = state.pop("reg_token"), torch.ones(1, 384)
    state["cls_token"] = state["cls_token"] - position
    state["pos_embed"] = torch.cat([position, state["pos_embed"]], 1)
    names = {"blocks.": "blocks.0.", "fc1": "w12", "fc2": "w3"}
    for ours, theirs in names.items():
        state = {name.replace(ours, theirs): tensor for name, tensor in state.items()}
    teacher = {f"backbone.{name}": tensor for name, tensor in state.items()}
    torch.save({"teacher": teacher | {"dino_head.weight": torch.ones(2)}}, tmp_path / "w.pth")
    backbone = resolve_backbone("w.pth", tmp_path).build()
    torch.testing.assert_close(backbone(IMAGES), network(IMAGES), atol=1e-4, rtol=0)
