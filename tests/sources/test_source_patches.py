import io
import shutil
import unicodedata

import cv2
import numpy as np
import pytest
from PIL import Image
from source_helpers import (
    HEADER,
    add,
    images_by_origin,
    make_patches,
    pack,
    refusal,
    save,
    shard_hashes,
    stained,
    write_table,
)

from histodg._util.git import git
from histodg._util.images import decode
from histodg.errors import UserError
from histodg.sources.add import add_dataset
from histodg.sources.images import Unreadable, as_patch, open_image
from histodg.sources.names import recognized_group
from histodg.workspace.catalog import dataset_names


@pytest.fixture
def raw(workspace, tmp_path):
    make_patches(tmp_path / "raw")
    return tmp_path / "raw"


def encoded(image, format="PNG", **options):
    file = io.BytesIO()
    (Image.fromarray(image) if isinstance(image, np.ndarray) else image).save(
        file, format, **options
    )
    return file.getvalue()


@pytest.mark.slow
def test_add_prints_counts_and_tracks_a_portable_fingerprint(workspace, raw, tmp_path, capsys):
    add("mine", raw)
    printed = capsys.readouterr().out
    assert ["Zürich", "2", "2", "4", "0"] in [line.split() for line in printed.splitlines()]
    assert printed.endswith("  histodg inspect mine\n  histodg sweep\n")
    assert {"mine", "mine_small"} <= set(dataset_names(workspace))
    status = git(workspace.root, "status", "--porcelain").splitlines()
    assert status == [
        *("M  data/datasets.yaml", "A  data/sources/mine.json"),
        *(" M params.yaml", "?? data/dvc.lock", "?? dvc.lock"),
    ]
    first = workspace.source("mine").read_bytes()
    add("mine", raw.rename(tmp_path / "elsewhere"))
    assert workspace.source("mine").read_bytes() == first
    assert len(pack("mine").patches) == 8


@pytest.mark.slow
@pytest.mark.parametrize("name", ["a b", "a;b", "$(id)", "../x", "demo", "x_small"])
def test_names_that_cannot_go_into_a_stage_command(raw, name):
    assert "name" in refusal(name, raw)


@pytest.mark.slow
def test_untidy_folders_give_the_same_shards(raw, tmp_path):
    untidy = tmp_path / "un tidy.v2"
    folders = {"tumor": "Tumour", "non_tumor": "Non Tumour"}
    for number, file in enumerate(sorted(raw.glob("*/*/*.png"))):
        domain = unicodedata.normalize("NFD", file.parts[-3])
        copy = untidy / domain / folders[file.parts[-2]] / f"pätch $(x) {9 - number}.v1.PNG"
        copy.parent.mkdir(parents=True, exist_ok=True)
        if number % 3 == 0:
            copy.symlink_to(file)
        else:
            save(copy, Image.open(file).convert("RGBA" if number % 3 == 1 else "RGB"))
        for clutter in (".DS_Store", f"._{copy.name}", "Thumbs.db", "notes.txt"):
            (copy.parent / clutter).write_bytes(b"clutter")
    save(untidy / "__MACOSX" / "NA" / "Tumour" / "x.png", stained("clutter"))
    (untidy / "NA").rename(tmp_path / "linked")
    (untidy / "NA").symlink_to(tmp_path / "linked")
    (untidy / "NA" / "Tumour" / "loop").symlink_to(untidy)
    add("tidy", raw)
    add("untidy", untidy)
    assert shard_hashes("untidy") == shard_hashes("tidy")


def test_an_archive_of_folders(raw, tmp_path):
    archive = shutil.make_archive(tmp_path / "patches", "zip", tmp_path, "raw")
    assert add("zipped", archive).digest == add("tidy", raw).digest


@pytest.mark.parametrize("layout", ["{domain}/{label}/{slide}", "{domain}/{slide}/{label}"])
def test_slide_subfolders_are_groups(workspace, tmp_path, layout):
    for slide in ("a1", "a2", "b1"):
        for label in ("tumor", "normal"):
            folder = layout.format(domain=slide[0], label=label, slide=slide)
            save(tmp_path / "raw" / folder / "0.png", stained(folder))
    source = add("mine", tmp_path / "raw")
    assert (source.info.classes, source.groups) == (["normal", "tumor"], {"a": 2, "b": 1})


@pytest.mark.slow
def test_group_pattern(raw):
    assert "NA/tumor/p00_0.png" in refusal("mine", raw, "--group-pattern", r"^slide(\d+)")
    assert "regular expression" in refusal("mine", raw, "--group-pattern", "(")
    add("mine", raw, "--group-pattern", r"^p(\d+)_")
    assert set(pack("mine").patches.group) == {"00", "01", "10", "11"}


@pytest.mark.parametrize(
    ("path", "group"),
    [
        ("colon/tumour/TCGA-AG-4015-01Z-00-DX1_4608_6656.jpg", "TCGA-AG-4015"),
        ("a/b/tcga-ag-4015-01z/7.png", "TCGA-AG-4015"),
        ("patch_patient_004_node_4_x_3328_y_21792.png", "patient_004"),
        ("a/b/Tumor_009_1024_2048.png", "tumor_009"),
        ("a/tumor/tumor_009.png", ""),
    ],
)
def test_well_known_names(path, group):
    assert recognized_group(path) == group


def test_one_patient_in_two_domains(raw):
    for domain, slide in (("NA", "DX1"), ("Zürich", "DX2")):
        save(raw / domain / "tumor" / f"TCGA-AG-4015-01Z-00-{slide}_0_0.png", stained(slide))
    assert "TCGA-AG-4015 is in NA and Zürich" in refusal("mine", raw)
    source = add("mine", raw, "--allow-shared-groups")
    assert source.allowed.shared_groups and source.info.from_tcga


@pytest.mark.parametrize(("format", "extension"), [("JPEG", "jpg"), ("PNG", "png")])
def test_plain_files_keep_their_bytes(format, extension):
    content = encoded(stained(0), format, compress_level=1)
    assert as_patch(content, 16) == (content, extension)


def test_every_pixel_format_becomes_the_same_rgb():
    rgb = stained(0)
    grey = rgb[..., 0]
    palette = Image.fromarray(rgb).quantize(16)
    deep = rgb.astype(np.uint16) * 257
    turned = Image.Exif()
    turned[0x0112] = 3
    cases = [
        (encoded(rgb, "TIFF"), rgb),
        (encoded(palette), np.asarray(palette.convert("RGB"))),
        (encoded(grey), np.dstack([grey] * 3)),
        (encoded(deep[..., 0].copy()), np.dstack([grey] * 3)),
        (encoded(deep[..., 0].astype(">u2"), "TIFF"), np.dstack([grey] * 3)),
        (cv2.imencode(".png", deep[..., ::-1])[1].tobytes(), rgb),
        (cv2.imencode(".tif", deep[..., ::-1])[1].tobytes(), rgb),
        (encoded(np.dstack([rgb, np.zeros_like(grey)])), np.full_like(rgb, 255)),
        (encoded(rgb, exif=turned), rgb[::-1, ::-1]),
    ]
    for content, expected in cases:
        assert as_patch(content, 16) == (encoded(expected), "png")


def test_resizing_is_bilinear_and_takes_the_central_square():
    wide = stained(0, 24, 40)
    square = Image.fromarray(wide[:, 8:32])
    expected = np.asarray(square.resize((16, 16), Image.Resampling.BILINEAR))
    assert (decode(as_patch(encoded(square), 16)[0]) == expected).all()
    assert (decode(as_patch(encoded(wide), 24)[0]) == wide[:, 8:32]).all()


def test_mixed_sizes_need_a_size(raw):
    save(raw / "NA" / "tumor" / "large.png", stained("large", 32))
    message = refusal("mine", raw)
    assert "32×32 px: 1 image" in message and "--size" in message
    add("mine", raw, "--size", 12)
    assert {image.shape for image in images_by_origin(pack("mine")).values()} == {(12, 12, 3)}


@pytest.mark.slow
def test_mpp_brings_scanners_to_one_scale(workspace, tmp_path):
    rows = []
    for domain, mpp, side in (("fine", 0.25, 64), ("coarse", 0.5, 64)):
        for label, shade in (("tumor", 0), ("normal", 40)):
            pixels, half = np.full((side, side, 3), 255, np.uint8), int(4 / mpp)
            pixels[32 - half : 32 + half, 32 - half : 32 + half] = shade  # 8 µm wide
            save(tmp_path / f"{domain}-{label}.png", pixels)
            rows.append([f"{domain}-{label}.png", domain, label, mpp])
    manifest = write_table(tmp_path / "m.csv", rows, [*HEADER[:3], "mpp"])
    assert "only 32 px at 0.5" in refusal("mine", manifest, "--size", 64, "--mpp", 0.5)
    source = add("mine", manifest)
    assert (source.info.size, source.mpp) == (32, 0.5)
    widths = {(image[16, :, 0] < 128).sum() for image in images_by_origin(pack("mine")).values()}
    assert widths == {16}
    rows[1][3] = ""
    assert "row 3" in refusal("gaps", write_table(manifest, rows, [*HEADER[:3], "mpp"]))


@pytest.mark.slow
def test_unreadable_files_are_all_listed_and_skipping_is_recorded(workspace, tmp_path):
    rows = make_patches(tmp_path)
    (tmp_path / "text.png").write_text("not an image")
    (tmp_path / "cut.png").write_bytes(encoded(stained(0))[:200])
    (tmp_path / "empty.png").touch()
    bad = ["text.png", "cut.png", "empty.png", "absent.png"]
    rows += [[str(tmp_path / name), "NA", "tumor", ""] for name in bad]
    manifest = write_table(tmp_path / "m.csv", rows)
    message = refusal("mine", manifest)
    causes = ["not an image", "damaged", "an empty file", "no such file"]
    for row, (name, cause) in enumerate(zip(bad, causes, strict=True), 10):
        assert f"row {row}, {tmp_path / name}: {cause}" in message
    skipped = add_dataset(workspace, "mine", manifest, skip_unreadable=True).skipped
    assert sorted(path.rpartition("/")[2] for path in skipped) == sorted(bad)
    assert str(tmp_path) not in workspace.source("mine").read_text()
    assert len(pack("mine").patches) == 8


def test_too_many_pixels_are_refused_from_the_header():
    with pytest.raises(Unreadable, match="4097×4097 is more than the limit"):
        open_image(encoded(Image.new("1", (4097, 4097)))[:100])


def test_a_domain_that_lacks_a_class(raw):
    shutil.rmtree(raw / "NA" / "tumor")
    assert add("mine", raw).info.design == "site folds"
    source = add("other", raw, "--allow-missing-class")
    assert (source.info.design, source.counts["NA"]) == ("in turn", {"non_tumor": 2, "tumor": 0})


def test_a_single_domain(raw):
    assert "outside <domain>/<class>/" in refusal("mine", raw / "NA")
    shutil.rmtree(raw / "NA")
    assert add("mine", raw).info.design == "patient folds"


def test_one_patch_with_two_labels(workspace, raw):
    save(raw / "NA" / "non_tumor" / "copy.tif", Image.open(raw / "NA" / "tumor" / "p00_0.png"))
    assert "NA/non_tumor/copy.tif (non_tumor) and NA/tumor/p00_0.png (tumor)" in refusal("m", raw)
    source = add_dataset(workspace, "m", raw, skip_conflicts=True)
    assert set(source.skipped) == {"NA/non_tumor/copy.tif", "NA/tumor/p00_0.png"}
    assert source.counts["NA"] == {"non_tumor": 2, "tumor": 1}


@pytest.mark.slow
def test_packing_checks_the_raw_files(workspace, raw):
    add("mine", raw)
    packed = pack("mine")
    file = save(raw / "NA" / "tumor" / "p00_0.png", stained("edited"))
    with pytest.raises(UserError, match=r"p00_0\.png has changed"):
        pack("mine")
    file.unlink()
    with pytest.raises(UserError, match=r"(?s)lacks 1 file.*dvc pull data/shards/mine/original"):
        pack("mine")
    shutil.rmtree(workspace.local)
    with pytest.raises(UserError, match=r"not added on this machine.*dvc repro --pull"):
        pack("mine")
    assert len(images_by_origin(packed)) == 8


def test_an_older_fingerprint_still_packs(workspace, raw):
    add("mine", raw)
    older = workspace.source("mine").read_bytes()
    save(raw / "NA" / "tumor" / "new.png", stained("new"))
    add("mine", raw)
    workspace.source("mine").write_bytes(older)
    assert len(pack("mine").patches) == 8


@pytest.mark.slow
def test_an_ascii_terminal(workspace, raw, shell):
    printed = shell("histodg", "add", "mine", raw, env={"PYTHONIOENCODING": "ascii"})
    assert "Z\\xfcrich" in printed
