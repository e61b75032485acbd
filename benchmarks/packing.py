"""Time and peak memory of `histodg add` and of packing, as the number of patches grows.

    python -m benchmarks.packing [PATCHES ...] [--side PX] [--folder DIR]

The patches are synthetic and small, so that what is measured is the cost of each patch and not of
its pixels. The peer is a plain webdataset ShardWriter loop in one process, which does not decode,
hash, shuffle or index. It runs at the smallest size only, to save time. 500,000 patches need about
5 GB of disk.
"""

import argparse
import csv
import os
import platform
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
import psutil

from histodg._util.images import encode
from histodg._util.parallel import available_cores, map_in_parallel, tick
from histodg.shards.index import FORMAT, Location, read_description
from histodg.workspace.template import create_workspace

DOMAINS = 4
SLIDES = 100
SAMPLE_EVERY_SECONDS = 0.5
MEMORY_LIMIT = 2e9

PEER = """
import csv, pathlib, sys
import webdataset

manifest = pathlib.Path(sys.argv[1])
with manifest.open() as file, webdataset.ShardWriter("%06d.tar", maxcount=1000, verbose=0) as sink:
    for number, row in enumerate(csv.DictReader(file)):
        image = (manifest.parent / row.pop("path")).read_bytes()
        label = int(row["label"] == "tumor")
        sink.write({"__key__": f"{number:09d}", "png": image, "cls": label, "json": row})
"""


@dataclass(frozen=True)
class Cost:
    seconds: float
    memory: int


def row_of(number: int) -> tuple[str, str, str, str]:
    """The path, domain, label and group. Every prefix of the rows is a balanced dataset."""
    domain = f"site_{number % DOMAINS}"
    label = "tumor" if number // DOMAINS % 2 else "normal"
    slide = f"{domain}_slide_{number // (2 * DOMAINS) % SLIDES:03d}"
    return f"{domain}/{label}/{slide}/{slide}_patch_{number:07d}.png", domain, label, slide


def draw_patches(folder: Path, side: int, numbers: range) -> None:
    """Random amounts of two stains, so that packing estimates stain vectors as it would on H&E."""
    random = np.random.default_rng(numbers.start)
    stains = np.array([[0.65, 0.70, 0.29], [0.07, 0.99, 0.11]])
    palette = (255 * np.exp(-random.random((4096, 2)) @ stains)).astype(np.uint8)
    paths = [row_of(number)[0] for number in numbers]
    for parent in {path.rpartition("/")[0] for path in paths}:
        (folder / parent).mkdir(parents=True, exist_ok=True)
    for path in paths:
        image = palette[random.integers(len(palette), size=(side, side))]
        (folder / path).write_bytes(encode(image))
        tick()


def tree_memory(process: psutil.Process) -> int:
    """Proportional set size where there is one, so that pages shared after a fork count once."""
    total = 0
    with suppress(psutil.Error):
        for member in [process, *process.children(recursive=True)]:
            with suppress(psutil.Error):
                linux = sys.platform == "linux"
                total += member.memory_full_info().pss if linux else member.memory_info().rss
    return total


def measure(folder: Path, *arguments: str | Path) -> Cost:
    started, peak = time.perf_counter(), 0
    with psutil.Popen(
        [sys.executable, *arguments], cwd=folder, stdout=subprocess.DEVNULL
    ) as process:
        while True:
            peak = max(peak, tree_memory(process))
            with suppress(psutil.TimeoutExpired):
                if process.wait(SAMPLE_EVERY_SECONDS):
                    sys.exit(f"{arguments} failed.")
                return Cost(time.perf_counter() - started, peak)


def write_manifest(raw: Path, count: int) -> Path:
    manifest = raw / f"manifest-{count}.csv"
    with manifest.open("w", newline="") as file:
        writer = csv.writer(file)
        writer.writerow(["path", "domain", "label", "group"])
        writer.writerows(map(row_of, range(count)))
    return manifest


def measure_histodg(raw: Path, count: int) -> tuple[Cost, Cost]:
    with tempfile.TemporaryDirectory(dir=raw.parent) as scratch:
        workspace, manifest = create_workspace(Path(scratch)), write_manifest(raw, count)
        add = measure(workspace.root, "-m", "histodg", "add", "synthetic", manifest)
        pack = measure(workspace.root, "-m", "stages.pack", str(FORMAT), "synthetic")
        shards = read_description(Location.of(workspace, "synthetic")).shards
    if (packed := sum(shard.patches for shard in shards)) != count:
        sys.exit(f"Packed {packed:,} patches of {count:,}.")
    return add, pack


def measure_peer(raw: Path, count: int) -> Cost:
    with tempfile.TemporaryDirectory(dir=raw.parent) as scratch:
        return measure(Path(scratch), "-c", PEER, write_manifest(raw, count))


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("patches", nargs="*", type=int, default=[50_000, 500_000])
    parser.add_argument("--side", type=int, default=16, help="of a patch, in pixels")
    parser.add_argument("--folder", type=Path, help="for the temporary files")
    arguments = parser.parse_args()
    sizes = sorted(arguments.patches)
    os.environ["OMP_NUM_THREADS"] = "1"
    with tempfile.TemporaryDirectory(dir=arguments.folder) as scratch:
        raw, most = Path(scratch).resolve() / "raw", sizes[-1]
        parts = [range(start, min(start + 5000, most)) for start in range(0, most, 5000)]
        map_in_parallel(partial(draw_patches, raw, arguments.side), parts, "Drawing patches", most)
        costs = {count: measure_histodg(raw, count) for count in sizes}
        peer = measure_peer(raw, sizes[0])

    print(
        f"Synthetic {arguments.side} px patches in {DOMAINS} domains; {available_cores()} cores, "
        f"{platform.machine()}, Python {platform.python_version()}. Times include start-up.\n\n"
        "| Work | Patches | Seconds | ms a patch | ÷ the loop's | Peak MB |\n"
        "| --- | ---: | ---: | ---: | ---: | ---: |"
    )
    rows = [("ShardWriter loop", sizes[0], peer)]
    for count, (add, pack) in costs.items():
        rows += [("histodg add", count, add), ("pack stage", count, pack)]
    for work, count, cost in rows:
        ratio = (cost.seconds / count) / (peer.seconds / sizes[0])
        print(
            f"| {work} | {count:,} | {cost.seconds:.1f} | {1e3 * cost.seconds / count:.2f} "
            f"| {ratio:.2f} | {cost.memory / 1e6:,.0f} |"
        )
    each = [(add.seconds + pack.seconds) / count for count, (add, pack) in costs.items()]
    peak = max(cost.memory for pair in costs.values() for cost in pair)
    print(
        f"\nA patch of {sizes[-1]:,} takes {each[-1] / each[0]:.2f} times as long as one of "
        f"{sizes[0]:,} (1 or less is linear). Peak memory is {peak / 1e9:.2f} GB."
    )
    if peak > MEMORY_LIMIT:
        sys.exit(f"That is more than {MEMORY_LIMIT / 1e9:g} GB.")


if __name__ == "__main__":
    main()
