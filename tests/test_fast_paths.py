"""The paths that switch themselves on for speed, and the ways back from them."""

import numpy as np
import pytest
import timm
import torch
from small import settings_with, train
from small_vits import KINDS, write_vit
from torch.fx.experimental import _config

from histodg.algorithms.distributed import CPU, World
from histodg.config import TrainSettings
from histodg.embedding.embedder import CompilerFailed, Embedder, choose_precision
from histodg.models import inference, resolve_backbone
from histodg.models.pooling import POOLINGS
from histodg.models.probe import probe_encoder
from histodg.models.timm_models import wrap
from histodg.planning.resolved import ResolvedMethod
from histodg.planning.specs import plan_runs
from histodg.sweep.leases import Devices
from histodg.training.machine_use import MachineUse
from histodg.training.runner import Runner

PIXELS = torch.randint(256, (6, 32, 32, 3), generator=torch.Generator().manual_seed(0)).byte()
IN_BFLOAT16 = pytest.mark.skipif(not inference.cpu_has_bfloat16(), reason="needs bfloat16")


@pytest.fixture
def large(monkeypatch):
    """Every network counts as large, and a pass takes four of the images."""
    monkeypatch.setattr(inference, "LEAST_WEIGHTS", 0)
    monkeypatch.setattr(inference, "PLANE_BYTES", 16 * 32**2)


def backbone_of(kind, folder):
    if kind != "resnet":
        return resolve_backbone(write_vit(folder / kind, kind), folder).build()
    network = timm.create_model("test_resnet", num_classes=0)
    for name, values in network.state_dict().items():
        if "bn" in name and values.is_floating_point():
            values.uniform_(0.5, 1.5)
    return wrap(network)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["resnet", "timm", "dinov2"])
@pytest.mark.parametrize(
    ("precision", "error"),
    [(torch.float32, 1e-5), pytest.param(torch.bfloat16, 0.05, marks=IN_BFLOAT16)],
)
def test_the_fast_copy_gives_the_features_and_leaves_the_weights(
    large, tmp_path, kind, precision, error
):
    backbone = backbone_of(kind, tmp_path).eval()
    weights = {name: values.clone() for name, values in backbone.state_dict().items()}
    exact, embedder = backbone(backbone.prepare(PIXELS)).detach(), Embedder(backbone, precision)
    assert (embedder(PIXELS) - exact).norm() < error * exact.norm()
    assert backbone.shortcut and embedder.precision == precision
    torch.testing.assert_close(backbone.state_dict(), weights, rtol=0, atol=0)


@pytest.mark.parametrize("fault", [lambda *_: lambda images: torch.randn(len(images), 96), None])
def test_a_fast_path_that_disagrees_or_fails_gives_way_to_float32(
    large, tmp_path, monkeypatch, capsys, fault
):
    monkeypatch.setattr("histodg.embedding.embedder.fast_copy", fault)
    backbone = backbone_of("resnet", tmp_path).eval()
    exact, embedder = backbone(backbone.prepare(PIXELS)), Embedder(backbone, torch.bfloat16)
    assert torch.equal(embedder(PIXELS), exact) and embedder.precision == torch.float32
    assert "so it runs in float32" in capsys.readouterr().err


@pytest.mark.parametrize(("has_it", "best"), [(True, torch.bfloat16), (False, torch.float32)])
def test_auto_is_bfloat16_on_a_cpu_that_has_it_and_for_a_large_network(monkeypatch, has_it, best):
    monkeypatch.setattr("histodg.embedding.embedder.cpu_has_bfloat16", lambda: has_it)
    assert choose_precision("auto", CPU, torch.nn.Linear(3000, 3000, device="meta")) == best
    assert choose_precision("auto", CPU, torch.nn.Linear(3, 3)) == torch.float32


@pytest.mark.parametrize(
    ("settings", "device", "steps", "runs", "expected"),
    [
        ({}, "cuda", 50, 1, (False, False)),
        ({}, "cuda", 5000, 1, (True, False)),
        ({}, "cuda", 5000, 4, (True, True)),
        ({"capture": False, "compile": False}, "cuda", 5000, 4, (False, False)),
        ({}, "cpu", 5000, 4, (False, False)),
    ],
)
def test_capture_and_compilation_come_on_where_they_repay(settings, device, steps, runs, expected):
    world = World(device=torch.device(device))
    use = MachineUse().for_fine_tuning(TrainSettings(**settings), world, steps, runs)
    assert (use.capture, use.compile) == expected


@pytest.mark.slow
def test_a_run_goes_on_without_a_compiler_that_nobody_asked_for(packed, monkeypatch, capsys):
    def fail(*_, **__):
        raise CompilerFailed("no C++ compiler")

    monkeypatch.setattr(MachineUse, "for_fine_tuning", lambda *_: MachineUse(compile=True))
    monkeypatch.setattr(torch.nn.Module, "compile", fail)
    assert train(packed)[0].checkpoints
    assert "As compiling failed" in capsys.readouterr().err


def test_frozen_runs_leave_one_gpu_for_many_cores(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0")
    monkeypatch.setattr("histodg.sweep.leases.available_cores", lambda: 16)
    cores = Devices(TrainSettings(frozen=True)).after_embedding()
    lease = cores.lease(first=True)
    lease.release()
    assert cores.most_workers == 8 and lease.environment(1)["CUDA_VISIBLE_DEVICES"] == ""
    assert Devices(TrainSettings(frozen=False)).after_embedding() is None
    assert Devices(TrainSettings(frozen=True), workers=1).after_embedding() is None


@pytest.mark.slow
def test_folds_share_randstainna_s_views_and_none_has_the_held_out_style(packed):
    settings = settings_with(algorithms=["RandStainNA"], train={"frozen": True, "views": 2})
    resolved, used = ResolvedMethod.of("RandStainNA", settings, packed), []
    for spec in plan_runs(settings, packed):
        views = [part for part in resolved.feature_parts(spec) if part.fitted_on]
        assert len(views) == 2 * len(spec.training_domains)
        assert all({*part.fitted_on} <= {*spec.training_domains} for part in views)
        used += views
        Runner(settings, packed, World()).embed(spec)
    assert (len(used), len(set(used))) == (12, 9)
    # Runs whose views had all training sites' style at once have another version, and so key.
    assert spec.code.method != resolved.version


@pytest.mark.slow
@pytest.mark.parametrize("kind", KINDS)
def test_a_vit_embeds_and_trains_on_another_device(tmp_path, kind):
    # A tensor that stayed on the CPU cannot meet one on the meta device, which has no values.
    backbone = backbone_of(kind, tmp_path).to("meta")
    assert Embedder(backbone)(PIXELS).is_meta
    backbone.requires_grad_()(backbone.prepare(PIXELS.to("meta"))).sum().backward()
    assert all(weight.grad.is_meta for weight in backbone.parameters() if weight.grad is not None)


@pytest.mark.parametrize("name", [*POOLINGS, "probe"])
def test_a_bag_is_pooled_on_another_device(name, monkeypatch):
    # The only values that are read say which rows are present, and here all are.
    monkeypatch.setattr(torch.Tensor, "tolist", lambda sizes: [9])
    pooling = probe_encoder(12, True, with_spread=True) if name == "probe" else POOLINGS[name](12)
    with _config.patch(meta_nonzero_assume_all_nonzero=True):
        pooled = pooling.to("meta").eval().whole([torch.empty(9, 12, device="meta")])
    assert pooled.features.is_meta and np.shape(pooled.features) == (1, pooling.features)
