"""Times embedding, prediction and fine-tuning on a CPU, each beside a peer in the same run.

The backbones are downloaded, and the patches and the slide are synthetic. With --float32, histodg
runs as it does on a processor without bfloat16 instructions.
"""

import argparse
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import PIL.Image
import tifffile
import torch
from torch.utils.flop_counter import FlopCounterMode

from benchmarks.bench_workspace import Bench
from benchmarks.timing import take_turns
from histodg.algorithms.distributed import CPU, World
from histodg.config import Settings, parse_settings
from histodg.deploy import Model, fit, load_model
from histodg.deploy.prediction.command import predict
from histodg.embedding.embedder import Embedder
from histodg.models import resolve_backbone
from histodg.models.inference import packed_linear
from histodg.planning.resolved import ResolvedMethod
from histodg.planning.specs import plan_runs
from histodg.runs.features import store_of
from histodg.training.frozen.features import PatchFeatures
from histodg.training.machine_use import MachineUse

SIDE, PATCHES, PEER_TILES = 112, 640, 640
SHRINK = 8
PRODUCT_SIDE = 1024
LIBRARIES = {
    "facebook/dinov2-small": "from transformers import Dinov2Model",
    "resnet18.a1_in1k": "import timm",
}


@dataclass(frozen=True)
class Setup:
    bench: Bench
    loose: Path
    precision: str

    def settings(self, backbone: str) -> Settings:
        train = {"backbone": backbone, "input_size": SIDE, "frozen": True, "steps": 10}
        sweep = {"draws": 1, "trials": 1}
        return parse_settings({"sweep": sweep, "train": train | {"precision": self.precision}})

    def model_file(self, backbone: str) -> Path:
        file = self.loose.with_name(f"{Path(backbone).name}.safetensors")
        if not file.exists():
            fit("ERM", self.settings(backbone), self.bench.workspace).save(file)
        return file


def _plain_network(backbone: str) -> torch.nn.Module:
    """Returns the network as its own library builds it."""
    import timm
    import transformers

    network: torch.nn.Module
    if "/" in backbone:
        network = transformers.AutoModel.from_pretrained(backbone)
    else:
        network = timm.create_model(backbone, pretrained=True, num_classes=0)
    return network.eval()


@torch.no_grad()
def _plain_loop(network: torch.nn.Module, files: list[Path]) -> None:
    for start in range(0, len(files), 64):
        images = [PIL.Image.open(file).convert("RGB") for file in files[start:][:64]]
        pixels = np.stack([np.asarray(image) for image in images])
        network((torch.from_numpy(pixels).permute(0, 3, 1, 2).contiguous() / 255 - 0.45) / 0.22)


def patches(setup: Setup, backbone: str) -> None:
    """The start-up is left out of all three: each has built its network before."""
    workspace, settings = setup.bench.workspace, setup.settings(backbone)
    model, network = load_model(setup.model_file(backbone)), _plain_network(backbone)
    files, spec = sorted(setup.loose.rglob("*.jpg")), plan_runs(settings, workspace)[0]

    resolved, use = (
        ResolvedMethod.of("ERM", settings, workspace),
        MachineUse(settings.train.precision),
    )
    embedder = Embedder.build(resolved.backbone, SIDE, CPU, use.precision)

    def embed(_: int) -> None:
        shutil.rmtree(store_of(workspace))
        stored = PatchFeatures(resolved, workspace, settings.stream, CPU, use)
        stored.embedders[SIDE] = embedder
        stored.features(resolved.feature_parts(spec), lambda line: None)

    contenders: dict[str, Callable[[int], object]] = {
        "plain": lambda _: _plain_loop(network, files),
        "Embedding": embed,
        "predict": lambda _: predict(None, model, setup.loose),
    }
    contenders["products"] = _products(_work_of(network) * len(files), embedder.precision)
    seconds = take_turns(contenders, 5)
    plain, products = seconds.pop("plain"), seconds.pop("products")
    for work, ours in seconds.items():
        print(
            f"{work}, {backbone}: {len(files) / ours:.0f} patches a second, {plain / ours:.2f}× a "
            f"plain float32 loop's {len(files) / plain:.0f}",
            flush=True,
        )
    print(
        f"The limit, {backbone}: as many operations in large matrix products alone are "
        f"{plain / products:.2f}× that loop",
        flush=True,
    )


@torch.no_grad()
def _work_of(network: torch.nn.Module) -> int:
    """Counts the multiplications and additions that one patch takes."""
    with FlopCounterMode(display=False) as counter:
        network(torch.zeros(1, 3, SIDE, SIDE))
    return int(counter.get_total_flops())


def _products(operations: int, precision: torch.dtype) -> Callable[[int], object]:
    """Returns a job of so many operations, in the fastest matrix product that histodg has."""
    layer = packed_linear(torch.nn.Linear(PRODUCT_SIDE, PRODUCT_SIDE, dtype=precision))
    rows = torch.rand(PRODUCT_SIDE, PRODUCT_SIDE, dtype=precision)

    @torch.no_grad()
    def multiply(_: int) -> None:
        for _ in range(round(operations / (2 * PRODUCT_SIDE**3))):
            layer(rows)

    return multiply


def _write_slide(path: Path, files: list[Path], tiles: int) -> int:
    """Writes a mosaic of JPEG tiles with a coarser level, as Aperio does. Returns their number."""
    images, across = [np.array(PIL.Image.open(file)) for file in files], round(tiles**0.5 + 0.49)
    mosaic = [images[number % len(images)] for number in range(across**2)]
    shrunk = np.stack([image[::SHRINK, ::SHRINK] for image in mosaic])
    coarse = np.vstack([np.hstack(list(row)) for row in np.split(shrunk, across)])
    options: dict[str, Any] = {
        "tile": (SIDE, SIDE),
        "compression": "jpeg",
        "photometric": "rgb",
        "description": "Aperio Image Library\nsynthetic|AppMag = 20|MPP = 0.5",
        "metadata": None,
    }
    with tifffile.TiffWriter(path) as slide:
        shape = across * SIDE, across * SIDE, 3
        slide.write(iter(mosaic), shape=shape, dtype=np.uint8, **options)
        slide.write(coarse, **options)
    return int(across**2)


def _tiatoolbox_rate(backbone: str, slide: Path, tiles: int) -> float:
    from tiatoolbox.models import IOPatchPredictorConfig, PatchPredictor
    from tiatoolbox.models.models_abc import ModelABC

    class Network(ModelABC):  # type: ignore[misc]
        def __init__(self) -> None:
            super().__init__()
            self.network = resolve_backbone(backbone, Path(), input_size=SIDE).build()

        def forward(self, pixels: torch.Tensor) -> torch.Tensor:
            probabilities: torch.Tensor = self.network(self.network.prepare(pixels))[:, :2].softmax(
                1
            )
            return probabilities

        @staticmethod
        def infer_batch(model: Any, batch_data: torch.Tensor, device: str = "cpu") -> Any:
            with torch.inference_mode():
                return model(batch_data).numpy()

        @staticmethod
        def postproc(probabilities: Any) -> Any:
            return probabilities.argmax(-1)

    scale = [{"units": "mpp", "resolution": 0.5}]
    config = IOPatchPredictorConfig(scale, (SIDE, SIDE), (SIDE, SIDE))
    predictor, started = (
        PatchPredictor(Network(), batch_size=64, verbose=False),
        time.perf_counter(),
    )
    predictor.run(
        [slide],
        ioconfig=config,
        patch_mode=False,
        save_dir=slide.with_suffix(""),
        auto_get_mask=False,
    )
    return tiles / (time.perf_counter() - started)


@torch.no_grad()
def _bare_rate(model: Model) -> float:
    (embedder,), pixels = model.networks.embedders, torch.randint(256, (64, SIDE, SIDE, 3))
    embedder.settle(pixels)
    images = embedder.backbone.prepare(pixels)
    return 64 / take_turns({"bare": lambda _: embedder.backbone(images)}, 3, calls=10)["bare"]


def slide(setup: Setup, backbone: str, tiles: int) -> None:
    """The bare pass is timed before and after the slide, and TIAToolbox on a smaller one."""
    model, files = load_model(setup.model_file(backbone)), sorted(setup.loose.rglob("*.jpg"))
    large, small = (setup.loose.with_name(f"{name}.svs") for name in ("large", "small"))
    _write_slide(large, files, tiles)
    before, started = _bare_rate(model), time.perf_counter()
    scored = len(predict(None, model, large, patch_mpp=0.5, min_tissue=0).table)
    ours, bare = scored / (time.perf_counter() - started), (before + _bare_rate(model)) / 2
    print(
        f"A slide of {scored:,} tiles, {backbone}: {ours:.0f} a second, {bare / ours:.2f}× the "
        f"time of the fastest bare pass, which does {bare:.0f}",
        flush=True,
    )
    peer = _tiatoolbox_rate(backbone, small, _write_slide(small, files, PEER_TILES))
    print(f"That is {ours / peer:.2f}× as fast as TIAToolbox's {peer:.0f} a second", flush=True)


def fine_tuning(setup: Setup, method: str) -> None:
    def stepper(precision: str) -> Callable[[int], object]:
        train = {"precision": precision, "frozen": False}
        trainer = setup.bench.trainer(parse_settings({"algorithms": [method], "train": train}))
        trainer.step(*trainer.data.batch(0))
        return lambda step: trainer.step(*trainer.data.batch(step + 1))

    ours, peer = take_turns(
        {"ours": stepper(setup.precision), "peer": stepper("float32")}, 5
    ).values()
    print(f"A step of {method}: {ours:.2f} s, {peer / ours:.2f}× as fast as in float32", flush=True)


def one_patch(setup: Setup, backbone: str) -> None:
    def start(*arguments: object) -> Callable[[int], object]:
        command = [sys.executable, *map(str, arguments)]
        return lambda _: subprocess.run(command, capture_output=True, check=True)

    (folder := setup.loose.with_name("one")).mkdir(exist_ok=True)
    shutil.copy(next(setup.loose.rglob("*.jpg")), folder)
    command = "predict", setup.model_file(backbone), folder, "--out", folder.with_suffix(".csv")
    imports = start("-c", f"import torch; {LIBRARIES[backbone]}")
    ours, peer = take_turns({"ours": start("-m", "histodg", *command), "peer": imports}, 3).values()
    print(
        f"predict on one patch, {backbone}: {ours:.1f} s, of which imports {peer:.1f}", flush=True
    )


def main() -> None:
    rows = ["patches", "one-patch", "fine-tuning", "slide"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", action="append", choices=rows, help="may be given several times")
    parser.add_argument("--float32", action="store_true")
    parser.add_argument("--tiles", type=int, default=20_000)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        bench = Bench.make(Path(scratch, "study"), PATCHES, SIDE, World(), Path(scratch, "loose"))
        setup = Setup(bench, Path(scratch, "loose"), "float32" if arguments.float32 else "auto")
        for row in arguments.only or rows:
            if row == "fine-tuning":
                for method in ("Robust", "ERM+resnet18.a1_in1k"):
                    fine_tuning(setup, method)
            elif row == "slide":
                slide(setup, next(iter(LIBRARIES)), arguments.tiles)
            else:
                for backbone in LIBRARIES:
                    (patches if row == "patches" else one_patch)(setup, backbone)


if __name__ == "__main__":
    main()
