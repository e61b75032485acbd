"""How the search for near-duplicates scales, and what it finds.

    python -m benchmarks.duplicates [HASHES ...] [--patches FOLDER]

The scaling is measured on synthetic hashes: random ones, of which 1 in 100 has a turned copy that
differs in 16 of its 256 bits. With --patches, the images under a folder are brought to 96 px, and
altered copies of some are searched for among them all.
"""

import argparse
import io
import platform
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
from PIL import Image

from histodg._util.parallel import available_cores
from histodg.audit.duplicates import SIDE, Hashes, duplicate_sets, near_clusters
from histodg.sources.folders import is_image, walk
from histodg.sources.images import open_image, to_rgb

STORED = 96
COPIES = 200
"""Of each kind."""


def synthetic_hashes(count: int, noise: int = 16) -> Hashes:
    """The last hundredth are copies of the first, turned by a right angle."""
    random, copies = np.random.default_rng(count), count // 100
    signs = random.integers(0, 2, (count, SIDE, SIDE), bool)
    wrong = random.random((copies, SIDE * SIDE)).argsort() < noise
    turned = signs[:copies].transpose(0, 2, 1) ^ (np.arange(SIDE) % 2 == 1)
    signs[-copies:] = turned ^ wrong.reshape(turned.shape)
    sides = [np.packbits(one.reshape(count, -1), 1) for one in (signs, signs.transpose(0, 2, 1))]
    return np.stack(sides, axis=1)


def scaling(counts: list[int]) -> None:
    print("| Synthetic hashes | Comparisons a hash | Copies found | Seconds | µs a hash |")
    print("| ---: | ---: | ---: | ---: | ---: |")
    for count in counts:
        hashes, copies = synthetic_hashes(count), count // 100
        started = time.perf_counter()
        cluster, comparisons = near_clusters(hashes)
        seconds = time.perf_counter() - started
        found = (cluster[:copies] == cluster[-copies:]).mean()
        print(
            f"| {count:,} | {comparisons / count:.1f} | {found:.1%} | {seconds:.1f} "
            f"| {1e6 * seconds / count:.0f} |"
        )


def jpeg(image: Image.Image, quality: int) -> Image.Image:
    image.save(file := io.BytesIO(), "JPEG", quality=quality)
    return Image.open(file)


def resized(image: Image.Image, factor: float) -> Image.Image:
    return image.resize((round(image.width * factor),) * 2, Image.Resampling.BICUBIC)


CHANGES: dict[str, Callable[[Image.Image], Image.Image]] = {
    "JPEG at quality 75": lambda image: jpeg(image, 75),
    "JPEG at quality 30": lambda image: jpeg(image, 30),
    "half the size": lambda image: resized(image, 0.5),
    "1.7 times the size": lambda image: resized(image, 1.7),
    "mirrored": lambda image: image.transpose(Image.Transpose.FLIP_LEFT_RIGHT),
    "turned, 0.75 times the size, JPEG at quality 60": lambda image: jpeg(
        resized(image.transpose(Image.Transpose.ROTATE_90), 0.75), 60
    ),
}


def on_patches(folder: Path) -> None:
    def stored(path: str, change: Callable[[Image.Image], Image.Image] = to_rgb) -> Image.Image:
        image = change(to_rgb(open_image((folder / path).read_bytes())))
        return image.resize((STORED, STORED), Image.Resampling.BILINEAR)

    paths = list(filter(is_image, walk(folder)))
    chosen = np.random.default_rng(0).permutation(len(paths))[: COPIES * len(CHANGES)]
    kinds = np.arange(len(chosen)) % len(CHANGES)
    changes = list(CHANGES.values())
    images = [np.asarray(stored(path)) for path in paths]
    images += [np.asarray(stored(paths[n], changes[k])) for n, k in zip(chosen, kinds, strict=True)]
    started = time.perf_counter()
    sets = duplicate_sets(images.__getitem__, len(images))
    seconds = time.perf_counter() - started
    set_of = {row: number for number, copies in enumerate(sets) for row in copies.rows}
    hits = np.array([set_of.get(n, -1) == set_of.get(c) for c, n in enumerate(chosen, len(paths))])
    print(f"\n{len(paths):,} patches and {len(chosen):,} copies, searched in {seconds:.1f} s.\n")
    print("| Copy | Found |\n| --- | ---: |")
    for kind, name in enumerate(CHANGES):
        print(f"| {name} | {hits[kinds == kind].sum()} of {(kinds == kind).sum()} |")
    originals = [*paths, *(paths[n] for n in chosen)]
    joined = [same for c in sets if len(same := sorted({originals[row] for row in c.rows})) > 1]
    print(f"\n{len(joined):,} sets join different files: copies in the data, or false alarms.")
    for same in joined:
        print(" ", *same)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("hashes", nargs="*", type=int, default=[5_000, 50_000, 500_000])
    parser.add_argument("--patches", type=Path, help="a folder of square patches")
    arguments = parser.parse_args()
    print(f"{available_cores()} cores, {platform.machine()}, Python {platform.python_version()}.\n")
    scaling(arguments.hashes)
    if arguments.patches:
        on_patches(arguments.patches)


if __name__ == "__main__":
    main()
