from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
from PIL import Image
from source_helpers import add, histodg, make_patches, pack, save, stained, write_table

from benchmarks.duplicates import CHANGES, synthetic_hashes
from histodg.audit import contact_sheet, report
from histodg.audit.contact_sheet import draw_contact_sheet
from histodg.audit.duplicates import ROUNDS, duplicate_sets, near_clusters
from histodg.dataset import DatasetInfo
from histodg.errors import UserError


@pytest.fixture
def inspected(workspace, tmp_path, capsys, monkeypatch):
    """The shards are packed in this process, which spares each test a start of DVC."""
    monkeypatch.setattr(report, "current_index", lambda _, name: pack(name))

    def run(rows, *options):
        add("mine", write_table(tmp_path / "m.csv", rows), *options)
        capsys.readouterr()
        histodg("inspect", "mine")
        return capsys.readouterr().out

    return run


@pytest.mark.slow
def test_a_sound_dataset_has_a_sheet_and_no_warnings(workspace, tmp_path, inspected):
    printed = inspected(make_patches(tmp_path, each=50))
    assert ["NA", "50", "50", "100", "50"] in [line.split() for line in printed.splitlines()]
    assert "No warnings." in printed
    sheet = np.asarray(Image.open(workspace.local / "inspect" / "mine.png"), float)
    cell, step = contact_sheet.CELL, contact_sheet.CELL + contact_sheet.GAP
    panel, top = 6 * step + contact_sheet.SPACE, contact_sheet.HEADING
    before, after = (sheet[top : top + cell, -n * panel :][:, :cell] for n in (2, 1))
    stored = [Image.open(file) for file in (tmp_path / "NA" / "non_tumor").iterdir()]
    assert any(
        np.array_equal(image.resize((cell, cell), Image.Resampling.BILINEAR), before)
        for image in stored
    )
    assert np.abs(before - after).mean() > 5
    assert np.corrcoef(before.sum(2).flat, after.sum(2).flat)[0, 1] > 0.8


@pytest.mark.slow
def test_duplicates_are_found_even_if_turned(tmp_path, inspected):
    rows = make_patches(tmp_path)
    original = np.asarray(Image.open(tmp_path / "NA/tumor/p00_0.png"))
    save(tmp_path / "turned.tif", np.rot90(original))
    save(tmp_path / "rolled.png", np.roll(original, 3, 0))  # the same histogram, and no copy
    rows += [[name, "Zürich", "tumor", "010"] for name in ("turned.tif", "rolled.png")]
    printed = inspected(rows)
    assert "1 patch in more than one domain" in printed
    assert "NA/tumor/p00_0.png (NA) = turned.tif (Zürich)" in printed
    assert "rolled" not in printed


def tissue(seed):
    return Image.fromarray(stained(seed, 24)).resize((96, 96), Image.Resampling.BICUBIC)


@pytest.mark.slow
def test_near_duplicates_across_domains_and_splits(tmp_path, inspected):
    rows = make_patches(tmp_path)
    save(tmp_path / "a.png", tissue(0))
    save(tmp_path / "b.jpg", tissue(0).rotate(90).resize((70, 70)), quality=60)
    save(tmp_path / "c.png", tissue(1))
    save(tmp_path / "d.jpg", tissue(1).transpose(Image.Transpose.FLIP_TOP_BOTTOM))
    rows += [["b.jpg", "Zürich", "tumor", "010"]]
    rows += [[name, "NA", "tumor", f"of {name}"] for name in ("a.png", "c.png", "d.jpg")]
    across, within = inspected(rows, "--size", 48).split("Duplicates: ")[1:]
    assert "1 patch in more than one domain" in across and "a.png (NA) ~ b.jpg (Zürich)" in across
    assert "1 patch with copies that a split" in within
    assert "c.png (NA)" in within and "d.jpg (NA)" in within


def test_each_kind_of_copy_is_found_and_look_alikes_are_not():
    images = [tissue(n) for n in range(len(CHANGES))]
    images += [change(images[n]).resize((96, 96)) for n, change in enumerate(CHANGES.values())]
    pixels = [np.asarray(image) for image in images]
    for seed in range(10):
        noise = np.random.default_rng(seed).integers(240, 245, (96, 96, 3), np.uint8)
        edge = np.where(np.arange(96)[:, None] < 40, noise, np.asarray(tissue(100 + seed)))
        pixels += [noise, edge]
    found = sorted(copies.rows for copies in duplicate_sets(pixels.__getitem__, len(pixels)))
    assert found == [[n, n + len(CHANGES)] for n in range(len(CHANGES))]


@pytest.mark.parametrize("count", [2_000, 20_000])
def test_comparisons_grow_in_proportion(count):
    cluster, comparisons = near_clusters(hashes := synthetic_hashes(count))
    copies = count // 100
    assert (cluster[:copies] == cluster[-copies:]).all() and len(set(cluster)) == count - copies
    assert comparisons < count * 8 * ROUNDS / 16
    hashes[:] = hashes[0]
    assert near_clusters(hashes).comparisons < 2 * count


@pytest.mark.slow
def test_imbalance(tmp_path, inspected):
    rows = [
        row
        for row in make_patches(tmp_path, each=8)
        if row[1:3] != ["NA", "tumor"] or row[3] < "002"
    ]
    printed = inspected(rows)
    assert "imbalanced" in printed and "NA: 20.0% tumor, 80.0% non_tumor" in printed
    assert "Zürich: " not in printed


@pytest.mark.slow
def test_the_sheet_replaces_only_its_own(workspace, tmp_path, inspected):
    inspected(make_patches(tmp_path))
    (sheet := tmp_path / "figure.png").write_bytes(b"mine")
    with pytest.raises(UserError, match="--force"):
        histodg("inspect", "mine", "--output", sheet)
    assert sheet.read_bytes() == b"mine"
    histodg("inspect", "mine", "--output", sheet, "--force")
    report.inspect_dataset(workspace, "mine", output=str(sheet), samples=1)
    assert Image.open(sheet).width < Image.open(workspace.local / "inspect" / "mine.png").width


@pytest.mark.slow
def test_labels_confounded_with_slides(tmp_path, inspected):
    rows = make_patches(tmp_path, each=4)
    for row in rows[:8]:
        row[3] = f"{row[2]}{int(row[3]) % 2}"
    printed = inspected(rows)
    assert "In NA, labels are confounded with slides" in printed
    assert "In Zürich" not in printed


@pytest.mark.slow
def test_small_domains_and_allowed_faults(tmp_path, inspected):
    rows = make_patches(tmp_path)
    save(tmp_path / "lone.png", stained("lone"))
    rows += [["lone.png", "third", "tumor", "000"], ["absent.png", "NA", "tumor", "000"]]
    printed = inspected(rows, "--allow-missing-class", "--allow-shared-groups", "--skip-unreadable")
    for part in (
        "'third' has too few patients",
        "NA is too small to split well",
        "third has no non_tumor",
        "000 is in NA and third",
        "Skipped 1 file",
    ):
        assert part in printed


def test_the_contact_sheet_of_many_sites_and_classes_is_one_page():
    domains, classes = [f"site{n}" for n in range(70)], [f"class{n}" for n in range(40)]
    info = DatasetInfo(name="many", domains=domains, classes=classes, positive=None, size=16)
    cells = pd.MultiIndex.from_product([domains, range(40)], names=["domain", "label"])
    patches = cells.to_frame(index=False).assign(group="")
    index = SimpleNamespace(description=SimpleNamespace(info=info), patches=patches)
    read = []
    reader = SimpleNamespace(image=lambda row: read.append(row) or np.zeros((16, 16, 3), np.uint8))
    sheet = draw_contact_sheet(index, reader, lambda image: image, "Macenko", samples=6)
    assert 3 * sheet.width * sheet.height < 13e6
    assert len(read) == 6 * (50 + 30)
    assert set(patches.domain[read]) >= set(domains[:50])


def test_an_unknown_dataset(workspace):
    with pytest.raises(UserError, match="Did you mean 'demo'"):
        histodg("inspect", "deom")


@pytest.mark.slow
def test_inspect_packs_through_dvc_when_the_shards_are_missing_or_stale(
    workspace, tmp_path, capsys
):
    for each in (2, 3):
        make_patches(tmp_path / "raw", each=each)
        add("mine", tmp_path / "raw")
        capsys.readouterr()
        histodg("inspect", "mine")
        lines = [line.split() for line in capsys.readouterr().out.splitlines()]
        assert ["all", str(2 * each), str(2 * each), str(4 * each), "0"] in lines
    histodg("inspect", "mine")
    assert "dvc repro" not in capsys.readouterr().err
