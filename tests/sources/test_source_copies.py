"""Inputs that would leak or mix scales, and what `add` makes of them."""

import shutil

import h5py
import numpy as np
import pytest
import tifffile
from source_helpers import add, refusal, save, stained, write_table

from histodg.sources.images import Unreadable
from histodg.sources.slides.masks import blocks_of

ROWS = [(n, "ab"[n // 6], ("normal", "tumor")[n % 2], f"p{n}") for n in range(12)]


def write_bag(path, number, **stated):
    with h5py.File(path, "w") as file:
        file["features"] = np.random.default_rng(number).normal(size=(3, 4)).astype("f4")
        file.attrs.update(stated)


def manifest(folder, suffix):
    return write_table(folder / "m.csv", [[f"{n}.{suffix}", *rest] for n, *rest in ROWS])


@pytest.mark.parametrize("suffix", ["png", "h5"])
@pytest.mark.parametrize(("copy", "what"), [(6, "two domains"), (2, "two patients")])
def test_one_sample_under_two_sites_or_patients(workspace, tmp_path, suffix, copy, what):
    for number, *_ in ROWS:
        save(tmp_path / f"{number}.png", stained(number))
        write_bag(tmp_path / f"{number}.h5", number)
    shutil.copy(tmp_path / f"0.{suffix}", tmp_path / f"{copy}.{suffix}")
    table = manifest(tmp_path, suffix)
    assert what in refusal("mine", table, "--allow-shared-groups")
    source = add("mine", table, "--skip-conflicts")
    assert sum(sum(row.values()) for row in source.counts.values()) == 10
    assert f"0.{suffix}" not in workspace.source("mine").read_text()
    assert f"0.{suffix}" in (workspace.local / "sources/mine/left-out.csv").read_text()


def test_features_of_one_encoder_and_scale_by_two_tools(workspace, tmp_path):
    trident = {"encoder": "uni", "patch_size": 256, "target_magnification": 20}
    stamp = {"extractor": "uni-4e9c1b22", "unit": "um", "tile_size_um": 128.0}
    for number, *_ in ROWS:
        write_bag(tmp_path / f"{number}.h5", number, **(trident if number < 6 else stamp))
    info = add("mine", manifest(tmp_path, "h5")).info
    assert (info.encoder, info.tile_microns) == ("uni", 128)
    write_bag(tmp_path / "0.h5", 0, **trident | {"target_magnification": 5})
    assert "512 µm in row 2" in refusal("other", manifest(tmp_path, "h5"))


def test_slideflows_index_files_are_no_slides(workspace, tmp_path):
    for number, domain, label, _ in ROWS:
        (folder := tmp_path / "bags" / domain / label).mkdir(parents=True, exist_ok=True)
        write_bag(folder / f"{number}.h5", number)
        np.savez(folder / f"{number}.index.npz", np.zeros((3, 2), int))
    assert add("mine", tmp_path / "bags").counts["a"] == {"normal": 3, "tumor": 3}


def test_a_mask_with_a_channel_for_each_class_is_refused(tmp_path):
    channels = np.ones((8, 8, 2), np.uint8)
    tifffile.imwrite(tmp_path / "m.tif", channels, photometric="minisblack", planarconfig="contig")
    with pytest.raises(Unreadable, match="2 channels"):
        list(blocks_of(tmp_path / "m.tif"))
