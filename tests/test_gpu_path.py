"""All of the GPU path that a CPU can run. `python -m benchmarks.gpu` checks the rest."""

from collections import Counter
from functools import partial

import numpy as np
import pytest
import timm
import torch
from small import settings_with, train, with_own_store

from histodg.algorithms import ALGORITHMS, Learner
from histodg.algorithms.capture.backbone import CapturedBackbone
from histodg.algorithms.capture.graph import Tape
from histodg.algorithms.capture.whole_step import CapturedStep
from histodg.algorithms.distributed import World
from histodg.algorithms.optimizer import FIRST_FACTOR
from histodg.config import TrainSettings
from histodg.embedding.embedder import choose_precision
from histodg.errors import UserError
from histodg.hyperparameters import SHARED, draw_values
from histodg.models import BACKBONES
from histodg.models.adapter import Adapter
from histodg.models.timm_models import wrap
from histodg.planning.specs import plan_runs
from histodg.runs.predictions import probabilities_of
from histodg.training.augmentation.device import augment_batch
from histodg.training.machine_use import MachineUse
from histodg.training.runner import Runner


def trainer_for(workspace, algorithm="ERM", world=None, **train):
    settings = settings_with(algorithms=[algorithm], train=train)
    return Runner(settings, workspace, world or World()).prepare(plan_runs(settings, workspace)[0])[
        0
    ]


def learner_for(name, device, precision=torch.float32, backbone=None, **fixed):
    rule = ALGORITHMS[name]
    hparams = draw_values({**SHARED, **rule.hyperparameters}, 0, 0, fixed)
    hparams |= {key: 1 for key in hparams if key.endswith("warmup_steps")}
    torch.manual_seed(0)
    backbone = backbone or BACKBONES["tiny"].build()
    sizes = {"features": backbone.features, "classes": 2, "domains": 3}
    world = World(device=torch.device(device))
    return Learner(
        rule, backbone, **sizes, hparams=hparams, seed=0, world=world, precision=precision
    )


def batch():
    generator = torch.Generator().manual_seed(0)
    return torch.randn(3, 8, 3, 16, 16, generator=generator), torch.arange(24).view(3, 8) % 2


@pytest.mark.slow
@pytest.mark.parametrize("name", list(ALGORITHMS))
def test_no_step_reads_a_value_from_the_device(name):
    # Tensors on the meta device have no values, so any such read raises an error.
    learner, (images, labels) = learner_for(name, "meta"), batch()
    for _ in range(3):
        assert learner.step(images.to("meta"), labels)["loss"].is_meta


def test_nor_does_augmentation():
    pixels = torch.empty(4, 16, 16, 3, dtype=torch.uint8, device="meta")
    assert augment_batch(pixels, torch.empty(4, 9, device="meta")).shape == pixels.shape


@pytest.mark.slow
@pytest.mark.parametrize("precision", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("name", list(ALGORITHMS))
def test_mixed_precision_keeps_every_term_in_float32_and_close_to_it(name, precision):
    mixed, inside = learner_for(name, "cpu", precision), set()
    first_layer = mixed.model.backbone.network[0]
    first_layer.register_forward_hook(lambda layer, inputs, output: inside.add(output.dtype))
    expected, found = learner_for(name, "cpu").step(*batch()), mixed.step(*batch())
    assert inside == {torch.float32 if mixed.model.second_order else precision}
    torch.testing.assert_close(found, expected, rtol=0.05, atol=0.01)
    for _ in range(2):
        assert mixed.step(*batch())["loss"].isfinite()
    assert {weight.dtype for weight in mixed.model.parameters()} == {torch.float32}


@pytest.mark.parametrize("name", ["ERM", "MLDG", "ANDMask"])
def test_an_overflow_skips_the_step_and_halves_the_scale_which_a_checkpoint_keeps(name):
    learner = learner_for(name, "cpu", torch.float16)
    learner.state_dict()["loss_scale"]["factor"].fill_(2.0**40)
    before = [weight.clone() for weight in learner.model.parameters()]
    assert learner.step(*batch())["loss"].isfinite()
    assert all(map(torch.equal, before, learner.model.parameters()))

    resumed = learner_for(name, "cpu", torch.float16)
    resumed.load_state_dict(learner.state_dict())
    factor = resumed.state_dict()["loss_scale"]["factor"]
    assert factor == 2.0**39
    factor.fill_(FIRST_FACTOR)
    resumed.step(*batch())
    assert not any(map(torch.equal, before, resumed.model.parameters()))


def test_scaled_gradients_come_back_unscaled():
    def first_moments(precision):
        learner = learner_for("ERM", "cpu", precision)
        learner.step(*batch())
        state = learner.state_dict()["optimizers"]["main"]["state"]
        return torch.cat([moments["exp_avg"].flatten() for moments in state.values()])

    exact, scaled = first_moments(torch.float32), first_moments(torch.float16)
    assert (scaled - exact).norm() < 0.05 * exact.norm()


@pytest.mark.slow
@pytest.mark.parametrize("method", ["ERM", "StainAug"])
def test_the_device_augments_as_the_host_does(packed, method):
    host, device = (trainer_for(packed, method, augment_on=p).data for p in ("host", "device"))
    for step in range(4):
        (expected, labels), (pixels, same_labels, draws) = host.batch(step), device.batch(step)
        found = device.augmented(pixels.flatten(0, 1), draws.flatten(0, 1))
        errors = (found - expected.flatten(0, 1)).abs()
        assert torch.equal(labels, same_labels)
        assert errors.mean((1, 2, 3)).max() < 1.5 and errors.quantile(0.999) < 6


@pytest.mark.slow
def test_a_run_with_all_of_it_keeps_about_its_result(packed, tmp_path):
    plain, expected = train(packed)
    tuned = {"precision": "bfloat16", "augment_on": "device", "loader_workers": 2}
    record, found = train(with_own_store(packed, tmp_path / "tuned"), train=tuned)
    # Of all these settings, only a named precision is part of the key.
    named = plain.spec.protocol.model_copy(update={"precision": record.environment.precision})
    assert record.spec.key == plain.spec.model_copy(update={"protocol": named}).key
    assert record.checkpoints != plain.checkpoints
    assert (record.environment.precision, plain.environment.precision) == ("bfloat16", "float32")
    last = [probabilities_of(table[table.step == 6]) for table in (found, expected)]
    np.testing.assert_allclose(*last, atol=0.03)


@pytest.fixture
def compilations():
    """The graphs that get compiled. The default backend would need a C++ compiler and a minute."""
    graphs = []

    def backend(graph, inputs):
        graphs.append(graph)
        return graph.forward

    torch.compiler.reset()
    with torch.compiler.set_stance(force_backend=backend):
        yield graphs


@pytest.mark.slow
def test_a_compiled_backbone_keeps_its_names_and_its_losses(packed, compilations):
    plain, compiled = trainer_for(packed), trainer_for(packed, compile=True)
    for step in range(3):
        inputs = plain.data.batch(step)
        torch.testing.assert_close(compiled.step(*inputs), plain.step(*inputs))
    assert len(compilations) == 1
    assert list(compiled.learner.model.state_dict()) == list(plain.learner.model.state_dict())


@pytest.mark.slow
@pytest.mark.parametrize("frozen", [False, True])
def test_a_compiler_that_fails_is_explained(packed, frozen):
    def backend(graph, inputs):
        raise OSError("no C++ compiler")

    settings = {"compile": True, "frozen": frozen, "augment_on": "device"}
    torch.compiler.reset()
    with (
        torch._dynamo.config.patch(suppress_errors=True),  # as after importing TIAToolbox
        torch.compiler.set_stance(force_backend=backend),
        pytest.raises(UserError, match=r"torch\.compile failed.*set train\.compile to false"),
    ):
        train(packed, algorithms=["HEDJitter"], train=settings)


def small_resnet():
    return wrap(timm.create_model("test_resnet", num_classes=0))


@pytest.mark.slow
def test_runs_that_differ_in_rule_batch_and_rate_share_two_compilations(compilations):
    # A CPU's convolutions have other code for fewer than 16 images.
    for name, size, lr in [("ERM", 8, 1e-3), ("SagNet", 7, 1e-4), ("Mixup", 6, 1e-5)]:
        backbone = small_resnet()
        backbone.compile()
        learner, (images, labels) = learner_for(name, "cpu", backbone=backbone, lr=lr), batch()
        for count in (3 * size, 1):
            learner.step(images[:, :size], labels[:, :size])
            learner.predict(images.flatten(0, 1)[:count])
    assert len(compilations) == 2  # for training, and for scoring

    # The backbone's graphs are made with stand-ins for its parameters.
    graphs = CapturedBackbone(backbone, torch.float32)
    graphs(images.flatten(0, 1))
    assert (len(compilations), graphs.failure) == (2, None)


def operations(work):
    with Tape() as tape:
        work()
    return Counter(func.__name__.split(".")[0] for func, *_ in tape.operations)


def test_batch_norm_is_folded_on_the_cpu_alone():
    backbone, images = small_resnet(), torch.zeros(8, 3, 64, 64)
    norms = sum(isinstance(module, torch.nn.BatchNorm2d) for module in backbone.modules())
    assert operations(lambda: backbone(images))["rsqrt"] > norms / 2

    backbone, images = backbone.to("meta"), images.to("meta")
    plain = timm.create_model("test_resnet", num_classes=0).to("meta").eval()
    assert operations(lambda: backbone(images)) == operations(lambda: plain(images))


@pytest.mark.slow
@pytest.mark.parametrize(("network", "count"), [("resnet50", 362), ("adapter", 23)])
def test_the_operations_in_a_step_of_erm(network, count):
    if network == "adapter":
        backbone, samples = Adapter(512), torch.empty(3, 32, 512)
    else:
        backbone, samples = (
            wrap(timm.create_model(network, num_classes=0)),
            torch.empty(3, 32, 3, 96, 96),
        )
    learner = learner_for("ERM", "meta", backbone=backbone.to(memory_format=torch.channels_last))
    step = partial(learner.step, samples.to("meta"), torch.zeros(3, 32, dtype=torch.int64))
    step()
    counts = operations(step)
    assert counts["_fused_adam_"] == 1 and counts.total() - counts["empty"] == count


@pytest.mark.slow
@pytest.mark.parametrize("method", ["StainAug", "Mixup"])
def test_a_captured_run_has_the_eager_runs_record(packed, tmp_path, method, capsys):
    def run(capture):
        workspace = with_own_store(packed, tmp_path / str(capture))
        options = {"augment_on": "device", "capture": capture}
        return train(workspace, algorithms=[method], train=options)

    (eager, expected), (captured, found) = run(False), run(True)
    assert "cannot be captured" not in capsys.readouterr().err
    assert (captured.spec.key, captured.checkpoints) == (eager.spec.key, eager.checkpoints)
    assert found.equals(expected)


def test_the_setting_reaches_the_learner(packed):
    assert trainer_for(packed).learner.captured is None
    assert type(trainer_for(packed, capture=True).learner.captured) is CapturedStep


@pytest.mark.parametrize(
    ("generation", "precision"), [(9, torch.bfloat16), (7, torch.float16), (6, torch.float32)]
)
def test_the_defaults_follow_the_device(monkeypatch, generation, precision):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (generation, 0))
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda device: "This GPU")
    monkeypatch.delenv("HISTODG_SAVE_SECONDS")
    gpu, cpu = torch.device("cuda"), torch.device("cpu")
    assert choose_precision("auto", gpu) == precision
    assert MachineUse.of(TrainSettings(processes=2), gpu, 16) == MachineUse(
        "auto", False, True, 7, 30
    )
    assert MachineUse.of(TrainSettings(), cpu, 16) == MachineUse(save_seconds=30)
    if generation < 8:
        with pytest.raises(UserError, match="This GPU has no bfloat16"):
            MachineUse.of(TrainSettings(precision="bfloat16"), gpu, 16)


def test_checkpoints_are_saved_no_more_often_than_asked(packed, tmp_path, monkeypatch):
    for seconds in ("0", "3600"):
        monkeypatch.setenv("HISTODG_SAVE_SECONDS", seconds)
        trainer_for(packed).run(tmp_path / seconds)
    assert (tmp_path / "0").exists() and not (tmp_path / "3600").exists()
    monkeypatch.setenv("HISTODG_SAVE_SECONDS", "soon")
    with pytest.raises(UserError, match="whole number of seconds"):
        trainer_for(packed)
