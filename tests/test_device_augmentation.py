"""The device's augmentation, run on a CPU, against the host's."""

from functools import cache

import numpy as np
import pytest
import torch
from small import settings_with

from histodg.algorithms.distributed import World
from histodg.planning.specs import plan_runs
from histodg.shards.index import Location, read_index
from histodg.shards.reader import open_reader
from histodg.stain import STAINS, ScannerAug, StainEstimate
from histodg.stain.augmenters import HEDJitter, StainAug
from histodg.stain.estimate import estimate_stains
from histodg.stain.normalizers import read_reference
from histodg.stain.scanner import ScannerDraws
from histodg.training.augmentation.device import DeviceScanner, device_stain_of
from histodg.training.augmentation.host_and_device import Augmentation, DeviceAugmentation
from histodg.training.patches.rows import PatchRows

AUGMENTERS = ["StainAug", "HEDJitter", "RandStainNA"]


@cache
def reference():
    return read_reference(None)


def tissue(side):
    """Pieces of real H&E."""
    whole = reference()
    return np.stack(
        [whole[y : y + side, x : x + side] for y in (0, 150, 300) for x in range(0, 500, 70)]
    )


def errors(found, expected):
    return (found.permute(0, 2, 3, 1) - torch.tensor(np.stack(expected))).abs()


@pytest.mark.parametrize(
    ("name", "mean", "most"),
    [("StainAug", 0.001, 1), ("HEDJitter", 0.001, 1), ("RandStainNA", 0.6, 8)],
)
def test_stain_augmentation_is_the_host_s(name, mean, most):
    images, augmenter = tissue(48), STAINS[name]()
    augmenter.fit(images)
    images[0] = 240  # It has no stain estimate.
    stains = [estimate_stains(image) for image in images]
    rows = np.float32([s.to_row() if s else [np.nan] * StainEstimate.WIDTH for s in stains])
    seeds = range(len(images))
    expected = map(
        augmenter, images, map(np.random.default_rng, seeds), map(StainEstimate.from_row, rows)
    )
    kind = device_stain_of(augmenter)
    draws = kind.draw(augmenter, [*map(np.random.default_rng, seeds)], rows)
    found = kind()(torch.tensor(images).permute(0, 3, 1, 2), torch.tensor(draws).float())
    wrong = errors(found, [*expected])
    assert wrong.mean((1, 2, 3)).max() < mean and wrong.quantile(0.999) <= most


@pytest.mark.parametrize(("side", "mirror"), [(48, False), (37, True)])
@pytest.mark.parametrize(
    ("draws", "share"),
    [
        (ScannerDraws(), 0),
        (ScannerDraws(magnification=0.6), 0.005),
        (ScannerDraws(magnification=2.3), 0.005),
        (ScannerDraws(sigma=1.4, sharpening=-1), 0.001),
        (ScannerDraws(sigma=0.8, sharpening=0.9), 0.001),
        (ScannerDraws(noise=9, noise_start=2**18 - 1), 0.001),
        (ScannerDraws(quality=30), 0.15),
        (ScannerDraws(quality=80), 0.25),
    ],
)
def test_scanner_augmentation_is_the_host_s(draws, share, mirror, side):
    """Within a share of what it changes. JPEG's rounding magnifies the smallest difference."""
    images, scanner = tissue(side), ScannerAug(mirror=mirror)
    expected = [scanner.apply(image, draws) for image in images]
    batch = torch.tensor(images).permute(0, 3, 1, 2).float()
    found = DeviceScanner(scanner, side)(batch, torch.tensor([draws] * len(images)).float())
    assert errors(found, expected).mean() <= share * errors(batch, expected).mean()


class Inverting(HEDJitter):
    def __call__(self, image, random, stain):
        return 255 - super().__call__(image, random, stain)


@pytest.mark.parametrize("augmenter", [*map(STAINS.__getitem__, AUGMENTERS), Inverting])
def test_a_run_s_samples_are_the_same_wherever_they_are_augmented(packed, augmenter):
    index = read_index(Location.of(packed, "demo"))
    spec = plan_runs(settings_with(train={"borders": "mirror"}), packed)[0]
    scanner = ScannerAug({"scanner_quality": 95}, mirror=True)
    host, device = (
        PatchRows(spec, index, open_reader(index), augmenter(), World(), 0, on_device, scanner)
        for on_device in (False, True)
    )
    for step in range(3):
        (expected, _), (pixels, _, draws) = host.batch(step), device.batch(step)
        found = device.augmented(pixels.flatten(0, 1), draws.flatten(0, 1))
        assert (found - expected.flatten(0, 1)).abs().mean((1, 2, 3)).max() < 2.5
    stored = np.stack([*map(device.reader.image, device.batch_rows(2).ravel())])
    assert np.array_equal(pixels.flatten(0, 1), stored) == (augmenter is not Inverting)


@pytest.mark.parametrize("name", AUGMENTERS)
def test_it_never_reads_a_value_from_the_device(packed, name):
    # Tensors on the meta device have no values, so any such read raises an error.
    index = read_index(Location.of(packed, "demo"))
    augmentation = Augmentation(index, STAINS[name](), ScannerAug(), True, mirror=True)
    on_device = DeviceAugmentation(augmentation, torch.device("meta"))
    pixels = torch.empty(4, 24, 24, 3, dtype=torch.uint8, device="meta")
    draws = torch.empty(4, on_device.stain.width + on_device.scanner.width + 9, device="meta")
    assert on_device(pixels, draws).shape == pixels.shape


@pytest.mark.slow
def test_it_compiles_to_one_graph_for_runs_with_any_batch_size(packed):
    index, graphs = read_index(Location.of(packed, "demo")), []

    def backend(graph, inputs):
        graphs.append(graph)
        return graph.forward

    for size in (5, 7):
        spec = plan_runs(settings_with(hparams={"batch_size": size}), packed)[0]
        data = PatchRows(
            spec, index, open_reader(index), StainAug(), World(), 0, True, ScannerAug()
        )
        pixels, _, draws = (part.flatten(0, 1) for part in data.batch(0))
        expected = data.augmented(pixels, draws)
        data._on_device.compile(backend=backend, fullgraph=True)
        torch.testing.assert_close(data.augmented(pixels, draws), expected)
    assert len(graphs) == 1
