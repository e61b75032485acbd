"""An embedding pass beside the backbone's bare forward pass, on synthetic JPEGs.

The pass is all that the embed stage does once the backbone is built: reading, decoding, making
the views, the network, and writing the files. On a GPU, if there is one.
"""

import argparse
import shutil
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from statistics import median

import numpy as np
import torch
from torchvision.io import ImageReadMode, decode_jpeg

from benchmarks.bench_workspace import Bench
from histodg._util.images import decode
from histodg._util.parallel import available_cores
from histodg.algorithms.distributed import World
from histodg.algorithms.precision import features_in
from histodg.embedding.embedder import Embedder
from histodg.planning.resolved import ResolvedMethod
from histodg.planning.specs import plan_runs
from histodg.runs.features import store_of
from histodg.shards.index import Location, read_index
from histodg.shards.reader import open_reader
from histodg.training.frozen.features import PatchFeatures
from histodg.training.machine_use import MachineUse
from histodg.training.patches.cache import PatchCache


@dataclass(frozen=True)
class Pass:
    images: int
    seconds: float
    bare_seconds: float

    def __str__(self) -> str:
        return (
            f"{self.images / self.seconds:,.0f} images a second, "
            f"{self.seconds / self.bare_seconds:.2f}× the time of the bare forward pass"
        )


def _seconds(work: Callable[[], object], device: torch.device, clock: Callable[[], float]) -> float:
    started = clock()
    work()
    if device.type == "cuda":
        torch.cuda.synchronize(device)
    return clock() - started


@torch.no_grad()
def _bare(embedder: Embedder, images: torch.Tensor, count: int) -> None:
    for done in range(0, count, len(images)):
        features_in(embedder.autocast, embedder.backbone, images[: count - done])


def embedding_pass(
    bench: Bench,
    method: str,
    backbone: str,
    rounds: int = 3,
    clock: Callable[[], float] = time.perf_counter,
) -> Pass:
    """Medians of turns. Each pass starts with no feature stored and no patch decoded."""
    workspace, device = bench.workspace, bench.world.device
    settings = bench.settings(method, backbone, 32, frozen=True)
    resolved = ResolvedMethod.of(method, settings, workspace)
    specs = plan_runs(settings, workspace)
    parts = list(dict.fromkeys(part for spec in specs for part in resolved.feature_parts(spec)))
    use = MachineUse.of(settings.train, device, available_cores())
    index = read_index(Location.of(workspace, settings.dataset))
    side, sizes = index.description.info.size, index.patches["domain"].value_counts()
    count = sum(int(sizes[part.domain]) for part in parts)
    embedder = Embedder.build(resolved.backbone, side, device, use.precision)
    pixels = torch.randint(256, (embedder.batch_size(side), side, side, 3), device=device)
    embedder.settle(pixels)
    images = embedder.backbone.prepare(pixels)
    _seconds(partial(_bare, embedder, images, len(images)), device, clock)
    whole, bare = [], []
    for _ in range(rounds):
        shutil.rmtree(store_of(workspace), ignore_errors=True)
        stored = PatchFeatures(resolved, workspace, settings.stream, device, use, PatchCache(use))
        stored.embedder(side)
        whole.append(_seconds(partial(stored.features, parts, lambda line: None), device, clock))
        bare.append(_seconds(partial(_bare, embedder, images, count), device, clock))
    return Pass(count, median(whole), median(bare))


def jpeg_decoding(bench: Bench, patches: int = 1024) -> str:
    """torchvision's batched decoding on the bench's device, beside the loaders' on one core."""
    index, device = read_index(Location.of(bench.workspace, "demo")), bench.world.device
    files = list(map(open_reader(index).read, range(min(patches, len(index.patches)))))
    encoded = [torch.frombuffer(bytearray(file), dtype=torch.uint8) for file in files]
    batched = partial(decode_jpeg, encoded, ImageReadMode.RGB, device)
    theirs = torch.stack(batched()).permute(0, 2, 3, 1).cpu().numpy()
    apart = np.abs(theirs.astype(np.int16) - np.stack([*map(decode, files)]))
    there = _seconds(batched, device, time.perf_counter)
    here = _seconds(lambda: [*map(decode, files)], device, time.perf_counter)
    return (
        f"torchvision on {device.type} decodes {len(files) / there:,.0f} JPEGs a second, and one "
        f"loader {len(files) / here:,.0f}; their pixels differ by {apart.mean():.2f} grey levels, "
        f"at most {apart.max()}"
    )


def main() -> None:
    gpu = torch.cuda.is_available()
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--backbone", default="resnet50" if gpu else "resnet18")
    parser.add_argument("--side", type=int, default=224 if gpu else 96)
    parser.add_argument("--patches", type=int, default=20_000 if gpu else 520)
    parser.add_argument("--methods", nargs="+", default=["ERM", "StainAug"])
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--cpu-time", action="store_true", help="for a CPU that is not idle")
    options = parser.parse_args()
    clock = time.process_time if options.cpu_time else time.perf_counter
    world = World(device=torch.device("cuda:0" if gpu else "cpu"))
    with tempfile.TemporaryDirectory() as folder:
        bench = Bench.make(Path(folder), options.patches, options.side, world)
        for method in options.methods:
            found = embedding_pass(bench, method, options.backbone, options.rounds, clock)
            print(f"{method}, {options.backbone} at {options.side} px: {found}", flush=True)
        print(jpeg_decoding(bench))


if __name__ == "__main__":
    main()
