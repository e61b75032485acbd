"""The bags that the embed stage makes of whole slides."""

import os
import shutil
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pytest
import tifffile
import torch
import webdataset
from generated_slides import GLASS, add_slides, generate_slides, write_slide
from small import settings_with, use_tiny

from histodg.algorithms.distributed import CPU
from histodg.embedding import tiles as slide_views
from histodg.embedding.embedder import frozen_backbone
from histodg.embedding.slides import SlideBags
from histodg.embedding.store import are_features_intact
from histodg.errors import UserError
from histodg.planning.resolved import ResolvedMethod
from histodg.planning.specs import plan_features, plan_runs
from histodg.runs.features import EmbeddingStats, export_features, store_of
from histodg.shards.bags import BagReader
from histodg.shards.streaming import open_or_stream
from histodg.sources.slides import slide as slide_reading
from histodg.sources.slides import tiles as slide_tiles
from histodg.stages import experiment
from histodg.stain.augmenters import RandStainNA
from histodg.workspace.remote import address

pytestmark = pytest.mark.slow


@pytest.fixture
def slides(workspace, tmp_path, monkeypatch):
    """Two sites of two slides, added as `mine`."""
    monkeypatch.setattr(slide_tiles, "OVERVIEW_SIDE", 128)
    generate_slides(folder := tmp_path / "slides", slides=2, sites=2, across=2)
    add_slides(workspace, folder)
    return folder


@pytest.fixture
def opened(monkeypatch):
    """The names of the slides that were read, once for each time."""
    names, read_tiles = [], slide_views.read_tiles

    def counting(path, workers):
        names.append(path.stem)
        return read_tiles(path, workers)

    monkeypatch.setattr(slide_views, "read_tiles", counting)
    return names


def plan(workspace, method="ERM", **train):
    settings = settings_with(dataset="mine", algorithms=[method], train={"views": 2, **train})
    return settings, plan_runs(settings, workspace)


def embed(workspace, method="ERM", run=0, **train):
    settings, specs = plan(workspace, method, **train)
    resolved = ResolvedMethod.of(method, settings, workspace)
    return SlideBags(resolved, settings, workspace, CPU).open(specs[run])


def by_slide(bags, view=0, reader=None):
    reader, origins = BagReader(bags.index, reader), bags.index.patches["origin"]
    return {Path(origins[row]).stem: reader.read(row) for row in bags.rows[view] if row >= 0}


def checksums(bags):
    return [shard.md5 for shard in bags.index.description.shards]


@pytest.mark.parametrize("method", ["ERM", "Macenko"])
def test_a_bag_holds_the_features_of_the_tissue_tiles(workspace, slides, method, capsys):
    bags, resolved = (
        embed(workspace, method),
        ResolvedMethod.of(method, plan(workspace)[0], workspace),
    )
    assert "tiny has random weights" in capsys.readouterr().err
    assert "tiny has random weights" in bags.warnings[0]
    backbone = frozen_backbone(resolved.backbone)
    treat = resolved.normalization.build() if resolved.normalization else np.array
    found = by_slide(bags)
    assert len(found) == 4
    for name, bag in found.items():
        assert bag.coords.tolist() == [[32, 32], [64, 32], [32, 64], [64, 64]]
        assert (bag.tile, bag.slide_size) == (32, (128, 128))
        pixels = tifffile.imread(slides / f"{name}.svs")
        tiles = [treat(pixels[y : y + 32, x : x + 32].copy()) for x, y in bag.coords.astype(int)]
        expected = backbone(backbone.prepare(torch.from_numpy(np.stack(tiles))))
        assert bag.features == pytest.approx(expected.detach().numpy(), rel=1e-3, abs=1e-5)
    (sample,) = webdataset.WebDataset(bags.index.description.shards[0].path, shardshuffle=False)
    assert {"features.npy", "coords.npy"} <= set(sample)
    assert "cls" not in sample  # Every target reads this shard.
    part = resolved.feature_parts(plan(workspace, method)[1][0])[0]
    assert EmbeddingStats.of(workspace, part).precision == "float32"


def test_a_slide_is_read_once_for_the_views_of_all_runs(workspace, slides, opened):
    first, second = (embed(workspace, "StainAug+ScannerAug", run) for run in (0, 1))
    assert len(opened) == len(set(opened)) == 4
    assert (first.rows[1:, :2] == -1).all() and (second.rows[1:, 2:] == -1).all()  # held out
    views = [by_slide(first, view)["site_b_slide_00"].features.tobytes() for view in range(3)]
    assert len(set(views)) == 3
    assert by_slide(embed(workspace))["site_b_slide_00"].features.tobytes() == views[0]
    assert len(opened) == 4
    for change in ({"input_size": 24}, {"precision": "bfloat16"}, {"standardize": "patch"}):
        other = by_slide(embed(workspace, **change))["site_b_slide_00"]
        assert other.features.tobytes() != views[0]


def test_an_augmenter_learns_from_training_domains_alone(workspace, slides, monkeypatch):
    fitted, fit = [], RandStainNA.fit

    def recording(self, images):
        images = list(images)
        fitted.append({image.tobytes() for image in images})
        fit(self, images)

    def tiles_of(site):
        scans = map(tifffile.imread, slides.glob(f"{site}*.svs"))
        places = [np.s_[y : y + 32, x : x + 32] for y in (32, 64) for x in (32, 64)]
        return {scan[place].tobytes() for scan in scans for place in places}

    monkeypatch.setattr(RandStainNA, "fit", recording)
    embed(workspace, "RandStainNA")
    assert len(fitted) == 2 and tiles_of("site_a") in fitted and tiles_of("site_b") in fitted


def test_broken_slides_are_named_and_the_others_are_kept(workspace, slides, opened, monkeypatch):
    changed, blank, crashing, good = sorted(slides.glob("*.svs"))
    originals = {file: file.read_bytes() for file in (changed, blank)}
    write_slide(blank, np.full((128, 128, 3), GLASS, np.uint8))
    add_slides(workspace, slides)
    write_slide(changed, tifffile.imread(changed)[::-1])
    open_pixels = slide_reading.open_pixels
    with monkeypatch.context() as patch, pytest.raises(UserError) as caught:
        patch.setattr(
            slide_reading,
            "open_pixels",
            lambda path, *rest: os._exit(1) if path == crashing else open_pixels(path, *rest),
        )
        embed(workspace)
    for file, why in [(changed, "it has changed"), (blank, "no tile"), (crashing, "reading it cr")]:
        assert f"{file}: {why}" in str(caught.value)
    assert good.name not in str(caught.value)

    for file, content in originals.items():
        file.write_bytes(content)
    add_slides(workspace, slides)
    opened.clear()
    assert len(by_slide(embed(workspace))) == 4
    assert sorted(opened) == [changed.stem, blank.stem, crashing.stem]


def test_damaged_tiles_are_left_out_only_where_that_is_allowed(workspace, slides, monkeypatch):
    open_pixels = slide_reading.open_pixels

    @contextmanager
    def damaged(*arguments):
        def read(box, shrink):
            if box == (32, 32, 64, 64):
                raise slide_reading.DamagedRegion("damaged")
            return whole(box, shrink)

        with open_pixels(*arguments) as whole:
            yield read

    monkeypatch.setattr(slide_reading, "open_pixels", damaged)
    with pytest.raises(UserError, match="--skip-unreadable"):
        embed(workspace)
    add_slides(workspace, slides, skip_unreadable=True)
    bags = embed(workspace)
    assert bags.index.patches["rows"].tolist() == [3] * 4
    assert "4 unreadable tiles of 4 slides" in bags.warnings[-1]


def test_the_stage_puts_out_the_bags_that_runs_read(workspace, slides, opened):
    use_tiny(workspace.root, dataset="mine", algorithms=["HEDJitter"])
    experiment.embed()
    shutil.rmtree(store_of(workspace))
    assert len(by_slide(embed(workspace, "HEDJitter"), view=2)) == 2 and len(opened) == 4


def test_other_labels_embed_nothing_and_another_tiling_everything(workspace, slides, opened):
    before = embed(workspace)
    manifest = slides / "manifest.csv"
    manifest.write_text(manifest.read_text().replace("normal", "zero"))
    add_slides(workspace, slides)
    after = embed(workspace)
    assert len(opened) == len(list(store_of(workspace).glob("shards/*/*.tar"))) == 4
    assert (after.index.patches["label"] == 1 - before.index.patches["label"]).all()
    for name, bag in by_slide(after).items():
        assert np.array_equal(bag.features, by_slide(before)[name].features)
    add_slides(workspace, slides, max_per_slide=3)
    assert embed(workspace).index.patches["rows"].tolist() == [3] * 4


def test_a_damaged_bag_is_made_again(workspace, slides, opened):
    bags, (settings, specs) = embed(workspace), plan(workspace)
    names = plan_features(specs, settings, workspace)
    assert are_features_intact(workspace, names)
    file = Path(bags.index.description.shards[1].path)
    (content := bytearray(file.read_bytes()))[700] ^= 1
    file.write_bytes(content)
    assert not are_features_intact(workspace, names)
    assert checksums(embed(workspace)) == checksums(bags) and len(opened) == 5


def test_workers_share_the_slides(workspace, slides, opened):
    with ThreadPoolExecutor(2) as pool:
        first, second = pool.map(lambda run: embed(workspace, run=run), (0, 1))
    assert checksums(first) == checksums(second) and len(opened) == 4


def test_a_clone_without_the_slides_pulls_or_streams(workspace, slides, tmp_path, monkeypatch):
    bags, (settings, specs) = embed(workspace), plan(workspace)
    expected, remote = by_slide(bags), tmp_path / "remote"
    for shard in bags.index.description.shards:
        (remote / address(shard.md5)).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(shard.path, remote / address(shard.md5))
    export_features(workspace, plan_features(specs, settings, workspace))
    shutil.rmtree(workspace.local)
    assert checksums(embed(workspace)) == checksums(bags)

    shutil.rmtree(workspace.features / "shards")
    with pytest.raises(UserError, match="dvc pull data/features"):
        embed(workspace)
    config = workspace.root / ".dvc" / "config"
    config.write_text(f"[core]\nremote = store\n['remote \"store\"']\nurl = {remote}\n")
    bags = embed(workspace)
    streamed = by_slide(bags, reader=open_or_stream(bags.index, workspace, settings.stream))
    assert all(
        np.array_equal(streamed[name].features, expected[name].features) for name in expected
    )
