"""The one embedder: its precision in saved models, its compilation, and its loaders' memory."""

import numpy as np
import pytest
import torch
from small import settings_with

from histodg import UserError, load_model
from histodg.algorithms.distributed import CPU, World
from histodg.deploy import fit
from histodg.embedding.embedder import nearest_precision
from histodg.planning.specs import plan_runs
from histodg.shards.index import Location, read_index
from histodg.shards.reader import open_reader
from histodg.training.loading import load_ahead
from histodg.training.runner import Runner


@pytest.mark.slow
@pytest.mark.skipif(nearest_precision("bfloat16", CPU) != torch.bfloat16, reason="needs bfloat16")
@pytest.mark.parametrize("frozen", [True, False])
def test_a_saved_model_computes_in_the_precision_that_trained_it(packed, tmp_path, frozen):
    settings = settings_with(algorithms=["ERM"], train={"frozen": frozen, "precision": "bfloat16"})
    fit("ERM", settings, packed).save(tmp_path / "model.safetensors")
    model = load_model(tmp_path / "model.safetensors")
    assert model.card.precision == "bfloat16"
    trainer, index = Runner(settings, packed, World()).prepare(model.card.spec)
    domain, scores = next(iter(model.card.validation.items()))
    rows = trainer.data.validation_rows(domain)
    images = [*map(open_reader(index).image, rows)]
    predicted = model.predict(images)
    loss = -np.log(predicted[np.arange(len(rows)), trainer.data.labels[rows]]).mean()
    assert loss == pytest.approx(scores.loss, abs=1e-6)
    in_float32 = model.card.model_copy(update={"precision": "float32"})
    other = type(model)(in_float32, model.tensors(), None).predict(images)
    assert np.abs(other - predicted).max() > 1e-5


@pytest.mark.parametrize(
    ("generation", "name", "expected"),
    [
        (9, "bfloat16", torch.bfloat16),
        (9, "float16", torch.float16),
        (9, "float32", torch.float32),
        (7, "bfloat16", torch.float32),
        (6, "float16", torch.float32),
    ],
)
def test_a_gpu_without_a_model_s_precision_uses_float32(monkeypatch, generation, name, expected):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (generation, 0))
    assert nearest_precision(name, torch.device("cuda")) == expected


@pytest.mark.slow
def test_train_compile_compiles_a_frozen_backbone(packed, monkeypatch):
    graphs, compile_module = [], torch.nn.Module.compile

    def backend(graph, inputs):
        graphs.append(graph)
        return graph

    monkeypatch.setattr(
        torch.nn.Module, "compile", lambda module, **_: compile_module(module, backend=backend)
    )
    settings = settings_with(algorithms=["ERM"], train={"frozen": True, "compile": True})
    Runner(settings, packed, World()).embed(plan_runs(settings, packed)[0])
    assert any("conv" in graph.code for graph in graphs)


def test_full_shared_memory_is_an_error_and_no_endless_wait(packed, monkeypatch):
    def full(storage):
        raise RuntimeError("unable to allocate shared memory(shm): No space left on device (28)")

    reader = open_reader(read_index(Location.of(packed, settings_with().dataset)))

    def loaded():
        return list(load_ahead(torch.ones, [1, 2], lambda job: np.arange(job), reader, 1, CPU))

    assert [batch.tolist() for batch in loaded()] == [[1], [1, 1]]
    monkeypatch.setattr(torch.UntypedStorage, "_share_fd_cpu_", full)
    assert [batch.tolist() for batch in loaded()] == [[1], [1, 1]]  # The reused buffers need none.
    monkeypatch.setattr("histodg.training.handover.BUFFER_BYTES", 1)
    with pytest.raises(UserError, match="--shm-size"):
        loaded()
