"""The row of benchmarks.gpu that takes a ViT and bags from a sweep to a saved model."""

import tempfile
from functools import partial
from pathlib import Path

import numpy as np
import timm
from safetensors.torch import save_file

from benchmarks.bags_data import NAME, SyntheticBags, settings_of, workspace_of
from benchmarks.gpu_checks import report
from benchmarks.gpu_setup import Setup
from histodg.config import parse_settings
from histodg.deploy import fit, load_model
from histodg.shards.index import Location, read_index
from histodg.shards.reader import open_reader
from histodg.workspace.catalog import write_catalog

TOLERANCE = 0.05
"""16 bits move a probability by less than this."""


def _differs(found: np.ndarray, expected: np.ndarray) -> str | None:
    error = float(np.abs(found - expected).max())
    return None if error <= TOLERANCE else f"its probabilities differ by {error:.2g}"


def check_vit(setup: Setup, methods: list[str]) -> str | None:
    """Sweeps and fits a blend, and compares its answers with those of its export on the CPU."""
    import onnxruntime

    size = setup.size
    workspace = setup.few_patches(size.small).workspace
    weights = workspace.root / "vit.safetensors"
    save_file(timm.create_model(size.vit, num_classes=0).state_dict(), weights)
    train = {
        "backbone": f"{size.vit}:{weights.name}",
        "input_size": size.small,
        "steps": size.every,
    }
    settings = parse_settings(
        {
            "algorithms": methods,
            "sweep": {"draws": 1, "trials": 1},
            "train": {"frozen": "Robust" not in methods, **train},
            "hparams": {"batch_size": 4},
        }
    )
    fit("Blend", settings, workspace).save(file := workspace.local / "model.safetensors")
    model, reader = (
        load_model(file, workspace),
        open_reader(read_index(Location.of(workspace, "demo"))),
    )
    images = np.stack([reader.image(row) for row in range(20)])
    exported = model.export(to="onnx", out=workspace.local / "model.onnx").files[0]
    session = onnxruntime.InferenceSession(exported, providers=["CPUExecutionProvider"])
    return _differs(model.predict(images), session.run(None, {"images": images})[-1])


def check_bags(setup: Setup) -> str | None:
    """Sweeps and fits a blend on bags, which must answer alike on the device and on the CPU."""
    bags = SyntheticBags(slides=(16, 16, 16), rows=(4, 40), width=32)
    workspace = workspace_of(bags, Path(tempfile.mkdtemp(dir=setup.folder), "workspace"))
    write_catalog(workspace, [NAME])
    changes = {"algorithms": ["Probe+Spread", "ERM+Balanced"], "sweep.trials": 1, "train.steps": 10}
    model, features = (
        fit("Blend", settings_of().changed(changes), workspace),
        next(iter(bags)).bag.features,
    )
    on_device = model.score_bag(features).probabilities
    model.networks.cpu()
    return _differs(on_device, model.score_bag(features).probabilities)


def models(setup: Setup) -> None:
    checks = {"bags through a sweep, fit and predict": partial(check_bags, setup)}
    for methods in setup.size.blends:
        title = f"a ViT by {' and '.join(methods)} through a sweep, fit, predict and export"
        checks[title] = partial(check_vit, setup, list(methods))
    report(checks)
