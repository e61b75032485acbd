import sys

import cv2
import numpy as np
import PIL.Image
import pytest

from histodg._util.images import decode
from histodg.config import SimulatorSettings
from histodg.sources.simulator import Simulator
from histodg.stain.augmenters import HED_VECTORS, HEDJitter, RandStainNA, StainAug
from histodg.stain.estimate import estimate_stains, percentiles
from histodg.stain.normalizers import Macenko, Reinhard, read_reference

NOISE = np.random.default_rng(0).integers(-1, 2, (32, 32, 3))
UNSTAINED = {
    "white": np.full((32, 32, 3), 255),
    "black": np.zeros((32, 32, 3)),
    "pink": np.full((32, 32, 3), (230, 160, 200)),
    "noisy glass": 240 + NOISE,
    "grey ramp": np.tile(np.arange(0, 256, 8)[:, None, None], (1, 32, 3)),
}


@pytest.fixture(scope="module")
def reference():
    return read_reference(None)


@pytest.fixture(scope="module")
def tissue(reference):
    """Real H&E: pieces of the image that TIAToolbox ships."""
    return [reference[y : y + 96, x : x + 96].copy() for y in (0, 400, 800) for x in (100, 700)]


@pytest.fixture(scope="module")
def sites():
    simulator = Simulator(SimulatorSettings(slides=1, patches=6, size=48))
    return [[decode(p.image) for p in simulator.patches_of(d)] for d in simulator.info.domains]


def grey_levels_apart(first, second):
    return np.abs(first.astype(int) - second).mean()


def macenko_errors(reference, images):
    from tiatoolbox.tools.stainnorm import MacenkoNormalizer

    ours, theirs = Macenko(reference), MacenkoNormalizer()
    theirs.fit(reference.copy())
    return [grey_levels_apart(ours(image), theirs.transform(image.copy())) for image in images]


@pytest.mark.slow
def test_the_default_reference_is_tiatoolbox_s(reference):
    from tiatoolbox.data import stain_norm_target

    assert np.array_equal(reference, stain_norm_target())


@pytest.mark.slow
def test_macenko_agrees_with_tiatoolbox(reference, tissue, sites):
    assert max(macenko_errors(reference, [*tissue, *(site[0] for site in sites)])) < 1


@pytest.mark.slow
@pytest.mark.realdata
def test_macenko_agrees_with_tiatoolbox_on_four_laboratories(reference, real_data):
    files = sorted((real_data / "tumor4").glob("*/*/*"))[::50]
    images = [np.array(PIL.Image.open(file).convert("RGB")) for file in files]
    assert max(macenko_errors(reference, images)) < 1


@pytest.mark.slow
def test_stainaug_agrees_with_tiatoolbox_for_the_same_draws(tissue):
    from tiatoolbox.tools.stainaugment import StainAugmentor

    for seed, image in enumerate(tissue):
        random = np.random.default_rng(seed)
        draws = zip(random.uniform(0.6, 1.4, 2), random.uniform(-0.2, 0.2, 2), strict=True)
        theirs = StainAugmentor("macenko")
        theirs._sample_params = lambda theirs=theirs, draws=draws: vars(theirs).update(
            zip(("alpha", "beta"), next(draws), strict=True)
        )
        ours = StainAug()(image, np.random.default_rng(seed), estimate_stains(image))
        assert grey_levels_apart(ours, theirs(image.copy())) < 0.5
        assert grey_levels_apart(ours, image) > 2


@pytest.mark.parametrize("kind", [Macenko, pytest.param(Reinhard, marks=pytest.mark.slow)])
def test_normalizing_brings_sites_together(kind, reference, sites):
    def spread(change):
        return np.std(
            [np.mean([change(i) for i in s], axis=(0, 1, 2)) for s in sites], axis=0
        ).sum()

    normalizer = kind(reference)
    assert spread(normalizer) < 0.6 * spread(lambda image: image)
    assert normalizer(UNSTAINED["pink"].astype(np.uint8)) is None


@pytest.mark.parametrize("name", UNSTAINED)
def test_a_patch_without_two_stains_is_left_alone(name, tissue):
    image = UNSTAINED[name].astype(np.uint8)
    assert estimate_stains(image) is None
    assert Macenko(tissue[0])(image) is None
    assert np.array_equal(StainAug()(image, np.random.default_rng(0), None), image)


def test_hed_jitter_follows_its_formula(tissue):
    random = np.random.default_rng(3)
    alpha, beta = random.uniform(0.95, 1.05, 3), random.uniform(-0.05, 0.05, 3)
    amounts = -np.log(np.maximum(tissue[0], 1) / 255) @ np.linalg.inv(HED_VECTORS)
    expected = np.minimum(255 * np.exp(-(alpha * amounts + beta) @ HED_VECTORS), 255)
    assert np.abs(HEDJitter()(tissue[0], np.random.default_rng(3), None) - expected).max() <= 1.01


def test_randstainna_draws_colours_from_the_patches_that_it_was_fitted_to(sites):
    def colour(images):
        return np.mean([cv2.mean(image)[:3] for image in images], axis=0)

    augmenter = RandStainNA()
    augmenter.fit(sites[2])
    outputs = [augmenter(sites[3][0], np.random.default_rng(seed), None) for seed in range(30)]
    gap = np.abs(colour(sites[3]) - colour(sites[2])).sum()
    assert np.abs(colour(outputs) - colour(sites[2])).sum() < gap / 5
    assert len({output.tobytes() for output in outputs}) == 30


def test_percentiles_are_numpy_s():
    values = np.random.default_rng(0).random(333, np.float32)
    assert percentiles(values, 1, 99) == pytest.approx(np.percentile(values, [1, 99]))


@pytest.mark.slow
def test_tiatoolbox_leaves_the_programs_logging_as_it_was(shell):
    code = """
import logging, warnings
from histodg.stain.normalizers import Reinhard, read_reference
from histodg.sources.slides.slide import reader_class
Reinhard(read_reference(None)), reader_class()
logging.getLogger("library").info("chatter")
logging.getLogger("mine").warning("logged")
warnings.warn("warned")
"""
    lines = shell(sys.executable, "-c", code).splitlines()
    assert lines[:2] == ["logged", "<string>:8: UserWarning: warned"]
