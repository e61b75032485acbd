"""A name or a folder leads to the file that was meant, among others that are named alike."""

import h5py
import numpy as np
import pytest
from feature_writers import (
    features,
    write_clam,
    write_h5,
    write_npy,
    write_pt,
    write_stamp,
    write_trident,
)
from source_helpers import add, pack, refusal, save, stained, write_table
from test_source_slides import write_slide

from histodg.errors import UserError
from histodg.sources import limits
from histodg.sources.checks import check_slide_names
from histodg.sources.entry import Entry
from histodg.sources.fingerprint import Allowed

ROWS = [(f"00{n}.A", "ab"[n // 4], ["tumor", "normal"][n % 2]) for n in range(8)]
HEADER = ["path", "domain", "label"]

pytestmark = pytest.mark.usefixtures("workspace")


def table_of(folder, path="{name}", rows=ROWS):
    cells = [[path.format(name=n, site=site, label=label), site, label] for n, site, label in rows]
    return write_table(folder / "m.csv", cells, HEADER)


@pytest.mark.slow
@pytest.mark.parametrize("suffix", [".tif", ".png", ".jpg"])
def test_a_name_of_both_a_patch_and_features_is_asked_about(tmp_path, suffix):
    for n, (name, _, _) in enumerate(ROWS):
        save(tmp_path / "raw" / f"{name}{suffix}", stained(n))
        write_trident(tmp_path / "raw" / f"{name}.h5", features(n))
    choices = f"--column 'path={{COLUMN}}{suffix}' or --column 'path={{COLUMN}}.h5'"
    assert choices in refusal("d", table_of(tmp_path), "--files", "raw")
    for ending, kind in ((suffix, "patches"), (".h5", "bags")):
        options = "--files", "raw", "--column", "path={path}" + ending
        assert add(kind, table_of(tmp_path), *options).kind == kind


def test_features_come_before_a_tiff_that_is_too_large_for_a_patch(tmp_path, monkeypatch):
    monkeypatch.setattr(limits, "PATCH_PIXELS", 100)
    for n, (name, _, _) in enumerate(ROWS):
        save(tmp_path / "raw" / f"{name}.tif", stained(n))
        write_pt(tmp_path / "raw" / f"{name}.pt", features(n))
    assert add("d", table_of(tmp_path), "--files", "raw").kind == "bags"


@pytest.mark.parametrize("stray", ["mask.npy", "overview.svs", "overview.tif"])
def test_files_of_two_kinds_are_not_put_to_a_vote(tmp_path, monkeypatch, stray):
    monkeypatch.setattr(limits, "PATCH_PIXELS", 400)
    for n, (name, _, _) in enumerate(ROWS):
        save(tmp_path / f"{name}.tif", stained(n))
    save(tmp_path / stray, stained(0, 32), format="TIFF")
    rows = [(f"{name}.tif", *rest) for name, *rest in ROWS] + [(stray, "a", "tumor")]
    message = refusal("d", table_of(tmp_path, rows=rows), "--skip-unreadable")
    assert stray in message and "Keep to one kind" in message


@pytest.mark.slow
def test_stamps_thumbnails_are_no_patches(tmp_path):
    for n, (name, site, label) in enumerate(ROWS):
        write_stamp(tmp_path / "raw" / site / label / f"{name}.h5", features(n))
        save(tmp_path / "raw" / site / label / f"{name}.jpg", stained(n))
    expected = add("tidy", table_of(tmp_path, "raw/{site}/{label}/{name}.h5"))
    assert add("d", table_of(tmp_path), "--files", "raw").digest == expected.digest
    assert add("e", tmp_path / "raw").digest == expected.digest


def test_another_encoders_file_does_not_stand_in_for_a_missing_one(tmp_path):
    for n, (name, _, _) in enumerate(ROWS):
        write_clam(tmp_path / "raw" / "uni", name, features(n))
        write_clam(tmp_path / "raw" / "phikon", name, features(n + 10))
    for file in (tmp_path / "raw" / "uni").glob("*/003.A.*"):
        file.unlink()
    table = table_of(tmp_path, "D:\\uni\\h5_files\\{name}.h5")
    assert "cannot read 1 of 8 files:\n  row 5," in refusal("d", table, "--files", "raw")


def test_one_file_is_not_the_slide_of_two_sites(tmp_path):
    for n, (name, _, _) in enumerate(ROWS):
        write_npy(tmp_path / f"{name}.npy", features(n))
    table = table_of(tmp_path, rows=[*ROWS, ("000.A", "b", "tumor")])
    assert "000.A.npy: row 2 (a) and row 10 (b)" in refusal("d", table)


def test_files_that_state_no_encoder_among_those_that_do(tmp_path, capsys):
    for n, (name, _, _) in enumerate(ROWS):
        write_trident(tmp_path / f"{name}.h5", features(n))
    write_h5(tmp_path / "007.A.h5", features=features(7))
    add("d", table_of(tmp_path))
    assert "No encoder is stated in 1 file, such as row 9" in capsys.readouterr().err


def test_one_slide_name_in_two_domains_may_be_one_slide():
    entries = [Entry(f"{scanner}/H17-0412.svs", scanner, "tumor") for scanner in "ab"]
    with pytest.raises(UserError, match="H17-0412 is in a and b"):
        check_slide_names(entries, Allowed())
    check_slide_names(entries, Allowed(shared_groups=True))
    check_slide_names([Entry(f"{n}/features.h5", "ab"[n % 2]) for n in range(4)], Allowed())


LAYOUTS = {
    "{name}.h5": lambda folder, name, values: write_trident(folder / f"{name}.h5", values),
    "{name}.npy": lambda folder, name, values: write_npy(folder / f"{name}.npy", values),
    "h5_files/{name}.h5": write_clam,
    "20x_256px_0px_overlap/features_uni_v1/{name}.h5": lambda folder, name, values: write_trident(
        folder / "20x_256px_0px_overlap/features_uni_v1" / f"{name}.h5", values
    ),
}


@pytest.mark.slow
@pytest.mark.parametrize("layout", LAYOUTS)
def test_folders_of_features_are_read_as_their_table_is(tmp_path, layout):
    raw = tmp_path / "raw"
    for n, (name, site, label) in enumerate(ROWS):
        LAYOUTS[layout](raw / site / label, name, features(n))
    (raw / "a" / "tumor" / "._000.A.h5").write_bytes(b"clutter")
    save(raw / "figures" / "umap.png", stained(0))
    expected = add("tidy", table_of(raw, "{site}/{label}/" + layout))
    assert add("d", raw).digest == expected.digest
    assert add("e", raw, "--column", "domain=1", "--column", "label=2").digest == expected.digest
    assert len(pack("d").patches) == len(ROWS)
    assert "--files" in refusal("f", raw / "a")


def test_folders_of_whole_slides(tmp_path):
    for n, (name, site, label) in enumerate(ROWS[2:6]):
        (folder := tmp_path / "raw" / site / label).mkdir(parents=True)
        write_slide(folder / f"{name}.svs", stained(n, 256))
    expected = add("tidy", table_of(tmp_path, "raw/{site}/{label}/{name}.svs", ROWS[2:6]))
    assert add("d", tmp_path / "raw", "--tile", 128).digest == expected.digest


def test_folders_of_both_patches_and_features_are_asked_about(tmp_path):
    for n, (name, site, label) in enumerate(ROWS):
        save(tmp_path / "loose" / site / label / f"{name}.tif", stained(n))
        write_pt(tmp_path / "loose" / site / label / f"{name}.pt", features(n))
        bundle = write_h5(tmp_path / "bundled" / site / label / f"{name}.h5", x=stained(n)[None])
        with h5py.File(bundle, "a") as file:
            file.update(site=[site], label=[label], coords=np.zeros((1, 2)))
    assert "8 images, such as a/normal/001.A.tif, and 8 feature" in refusal("d", tmp_path / "loose")
    assert add("e", tmp_path / "bundled").kind == "patches"
