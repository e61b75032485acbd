"""Synthetic slides with one label each: `python tests/generated_slides.py FOLDER [SLIDES]`.

A slide is a mosaic of the simulator's patches on glass. A tumor slide has one focus of tumor
patches among normal ones, so attention has something to find.
"""

import csv
import sys
from pathlib import Path

import numpy as np
import tifffile
from small import use_tiny

from histodg._util.images import decode
from histodg.config import ShardSettings, SimulatorSettings
from histodg.shards.index import Location
from histodg.shards.pack import pack_dataset
from histodg.sources.add import add_dataset
from histodg.sources.reading import open_source
from histodg.sources.simulator import Simulator

MPP = 0.5
GLASS = 245


def write_slide(path, pixels, mpp=MPP):
    """Tiled and described as Aperio's are, so that OpenSlide opens it."""
    path.parent.mkdir(parents=True, exist_ok=True)
    description = "Aperio Image Library\nsynthetic" + f"|MPP = {mpp}" * bool(mpp)
    options = {"tile": (64, 64), "compression": "zlib", "photometric": "rgb", "metadata": None}
    tifffile.imwrite(path, pixels, description=description, **options)


def generate_slides(folder, slides=4, sites=3, across=4, tile=32):
    """Write `slides` a site and manifest.csv, and return each slide's tumor tiles by name.

    Tissue covers `across` tiles each way, inside a rim of glass.
    """
    dials = SimulatorSettings(sites=sites, slides=slides, patches=3 * across**2, size=tile)
    simulator, random = Simulator(dials), np.random.default_rng(0)
    rows, foci, width = [], {}, across // 2
    for domain in simulator.info.domains:
        patches = {}
        for patch in simulator.patches_of(domain):
            patches.setdefault((patch.group, patch.label), []).append(patch.image)
        for number, name in enumerate(sorted({group for group, _ in patches})):
            label = simulator.info.classes[number % 2]
            focus = np.zeros((across, across), bool)
            top, left = random.integers(across - width + 1, size=2)
            focus[top : top + width, left : left + width] = label == "tumor"
            pixels = np.full(((across + 2) * tile,) * 2 + (3,), GLASS, np.uint8)
            for place, ((row, column), tumor) in enumerate(np.ndenumerate(focus)):
                own, x, y = patches[name, "tumor" if tumor else "normal"], column + 1, row + 1
                image = decode(own[place % len(own)])
                pixels[y * tile : (y + 1) * tile, x * tile : (x + 1) * tile] = image
            write_slide(folder / f"{name}.svs", pixels)
            foci[name] = {(x * tile, y * tile) for y, x in (np.argwhere(focus) + 1).tolist()}
            rows.append([f"{name}.svs", domain, label, name])
    with (folder / "manifest.csv").open("w", newline="") as file:
        csv.writer(file).writerows([["path", "domain", "label", "group"], *rows])
    return foci


def add_slides(workspace, folder, tile=32, **options):
    """Add them as `mine`, and index them without DVC."""
    options |= {"tile": tile, "size": tile, "mpp": MPP, "synthetic": True}
    use_tiny(workspace.root)
    add_dataset(workspace, "mine", folder / "manifest.csv", **options)
    source, location = open_source(workspace, "mine"), Location.of(workspace, "mine")
    pack_dataset(source.info, source.patches_of, location, ShardSettings())


if __name__ == "__main__":
    generate_slides(Path(sys.argv[1]), int(sys.argv[2]) if sys.argv[2:] else 12, across=6, tile=96)
