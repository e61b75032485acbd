"""Slides that OpenSlide opens, written here. All cutting shares one import of TIAToolbox."""

import io
import json
import os
import shutil
import struct
from pathlib import Path

import annotation_writers as write
import numpy as np
import pytest
import tifffile
from PIL import Image, ImageCms, ImageColor
from source_helpers import add, images_by_origin, pack, refusal, save, stained, write_table

from histodg.errors import UserError
from histodg.sources.images import Unreadable
from histodg.sources.slides import slide as slides
from histodg.sources.slides.cutting import inspect_slides
from histodg.sources.slides.thumbnail import COLOURS

HEADER = ["slide", "annotation", "domain"]
LEICA = Path(__file__).with_name("leica.xml").read_text()


def write_slide(path, pixels, mpp=0.5, description=None, **more):
    description = description or "Aperio Image Library\nfixture" + (f"|MPP = {mpp}" if mpp else "")
    options = {"tile": (64, 64), "photometric": "rgb", "metadata": None}
    if mpp:
        options |= {"resolution": (1e4 / mpp, 1e4 / mpp), "resolutionunit": "centimeter"}
    tifffile.imwrite(path, pixels, description=description, **options, **more)


def corners(left, top, right, bottom):
    return [[left, top], [right, top], [right, bottom], [left, bottom]]


def write_geojson(path, **boxes):
    features = [
        {
            "type": "Feature",
            "geometry": {"type": "Polygon", "coordinates": [corners(*box)]},
            "properties": {"classification": {"name": name}},
        }
        for name, box in boxes.items()
    ]
    path.write_text(json.dumps(features))


def write_asap(path, **boxes):
    body = "".join(
        f'<Annotation Type="Polygon" PartOfGroup="{name}">'
        + "".join(f'<Coordinate X="{x}" Y="{y}"/>' for x, y in corners(*box))
        + "</Annotation>"
        for name, box in boxes.items()
    )
    path.write_text(f"<ASAP_Annotations>{body}</ASAP_Annotations>")


def tiles(index, slide):
    """The class at each corner."""
    classes = index.description.info.classes
    return {
        tuple(map(int, row.origin.partition("@")[2].split(","))): classes[row.label]
        for row in index.patches.itertuples()
        if row.origin.startswith(slide)
    }


@pytest.fixture
def manifest(workspace, tmp_path):
    """Two slides of 4×4 tiles of 64 px: tumor in the top row, normal in the bottom two."""
    for name in "ab":
        write_slide(tmp_path / f"{name}.svs", stained(name, 256))
        write_geojson(tmp_path / f"{name}.json", Tumor=(0, 0, 256, 64), Normal=(0, 128, 256, 256))
    return write_table(tmp_path / "m.csv", [[f"{n}.svs", f"{n}.json", n] for n in "ab"], HEADER)


def test_defaults(manifest):
    source = add("mine", manifest)
    assert (source.tiling.tile, source.tiling.mpp, source.info.size) == (512, 0.5, 224)
    assert source.counts == {domain: {"normal": 1, "tumor": 1} for domain in "ab"}


@pytest.mark.slow
def test_a_slide_without_mpp_is_refused_until_it_is_given(manifest, tmp_path):
    write_slide(tmp_path / "b.svs", stained("b", 256), mpp=None)
    message = refusal("mine", manifest)
    assert "row 3, b.svs" in message and "a.svs" not in message and "--slide-mpp" in message
    rows = [["a.svs", "a.json", "a", ""], ["b.svs", "b.json", "b", "0,25"]]
    by_column = add("column", write_table(tmp_path / "n.csv", rows, [*HEADER, "mpp"]))
    assert add("mine", manifest, "--slide-mpp", 0.25).digest == by_column.digest


def test_unmapped_names_and_stray_outlines_are_reported(manifest, tmp_path, capsys):
    write_geojson(
        tmp_path / "b.json", Tumor=(0, 0, 9, 9), Normal=(9, 9, 20, 20), Fat=(300, 0, 400, 9)
    )
    source = add("mine", manifest, "--map", "normal=benign", "--map", "tumr=tumor")
    assert source.tiling.classes == {"Fat": "", "Normal": "benign", "Tumor": "tumor"}
    warnings = capsys.readouterr().err
    for part in ("'Fat' (1), as in b.json", "--map names tumr", "outside their slide:\n  row 3"):
        assert part in warnings


@pytest.mark.slow
def test_a_name_that_gives_no_tile_can_be_excluded(manifest, tmp_path):
    for name in "ab":
        boxes = {"Tumor": (0, 0, 256, 64), "Normal": (0, 128, 256, 256), "Fold": (0, 70, 9, 79)}
        write_geojson(tmp_path / f"{name}.json", **boxes)
    add("mine", manifest, "--tile", 64, "--size", 16)
    with pytest.raises(UserError, match=r"No tile was taken for fold.*--map NAME=exclude"):
        pack("mine")
    add("mine", manifest, "--tile", 64, "--size", 16, "--map", "Fold=exclude")
    assert len(pack("mine").patches) == 24


def test_bad_slides_and_annotations_are_listed_together(manifest, tmp_path):
    (tmp_path / "a.svs").write_text("not a slide")
    (tmp_path / "b.json").write_text("{")
    message = refusal("mine", manifest)
    assert "row 2, a.svs: OpenSlide does not open it" in message
    assert "row 3, b.svs: its annotation file b.json: not valid JSON" in message


def test_a_slide_that_crashes_its_reader_is_named(manifest, monkeypatch):
    def describe(path):
        return os._exit(1) if path.name == "b.svs" else slides.describe_slide(path)

    monkeypatch.setattr("histodg.sources.slides.first_look.describe_slide", describe)
    message = refusal("mine", manifest)
    assert "row 3, b.svs: reading it crashed" in message and "a.svs" not in message


def test_other_refusals(manifest, tmp_path):
    assert "above 0.5" in refusal("mine", manifest, "--min-annotated", 0.5)
    assert "--outside" in refusal("mine", manifest, "--map", "Normal=ignore")
    assert "NAME=CLASS" in refusal("mine", manifest, "--map", "Normal")
    assert "--tile: only for" in refusal("mine", tmp_path, "--tile", 64)
    shutil.copy(tmp_path / "a.svs", tmp_path / "b.svs")
    assert "row 3, b.svs is the same as row 2, a.svs" in refusal("mine", manifest)


@pytest.mark.slow
def test_tiles_scale_tissue_and_thumbnails(workspace, manifest, tmp_path):
    pixels = stained("a", 256)
    pixels[192:, :96] = 243  # a tile and a half of glass
    write_slide(tmp_path / "a.svs", pixels)
    write_slide(tmp_path / "b.svs", pixels.repeat(2, 0).repeat(2, 1), mpp=0.25)
    write_asap(tmp_path / "b.json", Tumor=(0, 0, 512, 128), Normal=(0, 256, 512, 512))
    add("mine", manifest, "--tile", 64, "--min-tissue", 0.6)
    index = pack("mine")
    expected = {(x, 0): "tumor" for x in range(0, 256, 64)}
    expected |= {(x, 128): "normal" for x in range(0, 256, 64)}
    expected |= {(128, 192): "normal", (192, 192): "normal"}
    assert tiles(index, "a") == expected
    assert tiles(index, "b") == {(2 * x, 2 * y): label for (x, y), label in expected.items()}
    assert set(index.patches.group) == {"a", "b"}
    images = images_by_origin(index)
    assert (images["a.svs@64,128"] == pixels[128:192, 64:128]).all()
    assert np.corrcoef(images["b.svs@128,256"].flat, images["a.svs@64,128"].flat)[0, 1] > 0.95

    (file,) = (workspace.local / "thumbnails" / "mine" / "a").iterdir()
    shown = np.asarray(Image.open(file), float)
    step = shown.shape[1] // 4
    untouched, normal, tumor = (
        shown[row * step : (row + 1) * step, 3 * step :].mean((0, 1)) for row in (1, 2, 0)
    )
    for colour, seen in zip(COLOURS, (normal, tumor), strict=False):
        assert seen == pytest.approx(
            0.65 * untouched + 0.35 * np.array(ImageColor.getrgb(colour)), abs=8
        )


@pytest.mark.slow
def test_the_bounds_offset_and_transparent_areas(manifest, tmp_path):
    pixels = stained("a", 256)
    write_slide(tmp_path / "a.svs", pixels, description=LEICA)
    write_slide(tmp_path / "b.svs", stained("b", 256), description=LEICA)
    write_asap(tmp_path / "b.json", Tumor=(320, 192, 576, 256), Normal=(320, 320, 576, 448))
    slide = slides.describe_slide(tmp_path / "a.svs")
    assert slide.bounds == (320, 192, 576, 448)
    add("mine", manifest, "--tile", 64)
    index = pack("mine")
    assert tiles(index, "a") == tiles(index, "b")
    assert len(tiles(index, "a")) == 12
    assert (images_by_origin(index)["a.svs@384,192"] == pixels[:64, 64:128]).all()
    with slides.open_pixels(tmp_path / "a.svs", slide) as read:
        across_the_edge = np.asarray(read((300, 192, 340, 200), 1))
    assert (across_the_edge[:, :20] == 255).all()
    assert (across_the_edge[:, 20:] == pixels[:8, :20]).all()


@pytest.mark.slow
def test_a_cap_keeps_each_class_and_is_repeatable(workspace, manifest):
    add("mine", manifest, "--tile", 16, "--max-per-slide", 6)
    first = pack("mine")
    assert sorted(tiles(first, "a").values()) == ["normal"] * 3 + ["tumor"] * 3
    assert len({y for _, y in tiles(first, "a")}) > 2
    shutil.rmtree(workspace.local / "tiles")
    assert pack("mine").description == first.description


@pytest.mark.slow
def test_a_failed_job_continues_at_the_next_slide(manifest, tmp_path, capsys):
    add("mine", manifest, "--tile", 64)
    content = (tmp_path / "b.svs").read_bytes()
    (tmp_path / "b.svs").write_bytes(content + b"edited")
    with pytest.raises(UserError, match=r"row 3, b\.svs: it has changed"):
        pack("mine")
    (tmp_path / "b.svs").write_bytes(content)
    (tmp_path / "a.svs").write_text("never read again")
    assert len(pack("mine").patches) == 24
    assert "Cutting 1 slide; 1 already cut" in capsys.readouterr().err


@pytest.mark.slow
def test_no_tiles_is_explained(manifest):
    add("mine", manifest)
    with pytest.raises(UserError, match="smaller --tile"):
        pack("mine")


@pytest.mark.slow
def test_plain_images_and_slides_without_annotations(workspace, tmp_path):
    rows = []
    for name in ("a1", "a2", "b1"):
        save(tmp_path / f"{name}.tif", stained(name, 128))
        write_geojson(tmp_path / f"{name}.json", Tumor=(0, 0, 64, 64))
        rows.append([f"{name}.tif", "" if name == "a2" else f"{name}.json", name[0]])
    manifest = write_table(tmp_path / "m.csv", rows, HEADER)
    assert "no annotation for 1 slide" in refusal("mine", manifest)
    add("mine", manifest, "--outside", "Normal", "--slide-mpp", 0.5, "--tile", 64, "--size", 32)
    index = pack("mine")
    assert sorted(tiles(index, "a1").values()) == ["normal"] * 3 + ["tumor"]
    assert list(tiles(index, "a2").values()) == ["normal"] * 4


@pytest.mark.parametrize("coarsest", [1, 16])
def test_an_overview_reads_bounded_blocks(coarsest):
    sides = []

    def read(box, shrink):
        size = [max(1, (box[i + 2] - box[i]) // coarsest) for i in (0, 1)]
        sides.extend(size)
        return Image.new("RGB", size, "red")

    picture = slides.overview(read, (100, 50, 100 + 9000 * coarsest, 50 + 2500 * coarsest), 300)
    assert picture.getcolors() == [(300 * 83, (255, 0, 0))]
    assert slides.BLOCK / 2 < max(sides) <= slides.BLOCK + 1


def table_rows(text):
    return [line.split() for line in text.splitlines()]


@pytest.mark.slow
def test_each_name_is_accounted_for(workspace, manifest, tmp_path, capsys):
    shapes = [("Invasive", (0, 0, 128, 64)), ("DCIS", (128, 0, 192, 64)), ("DCIS", (0, 64, 8, 72))]
    (tmp_path / "a.json").write_text(write.geojson([(n, corners(*box)) for n, box in shapes]))
    write_geojson(tmp_path / "b.json", Invasive=(0, 0, 64, 64))
    write_slide(tmp_path / "c.svs", stained("c", 256))
    write_geojson(tmp_path / "c.json", Speck=(0, 0, 8, 8))
    write_table(manifest, [[f"{n}.svs", f"{n}.json", n == "a"] for n in "abc"], HEADER)
    mapping = [f"--map={name}=tumor" for name in ("Invasive", "DCIS", "Speck")]
    add("mine", manifest, "--tile", 64, "--outside", "normal", *mapping)
    assert ["DCIS", "tumor", "1", "2", "0.00104"] in table_rows(capsys.readouterr().err)

    index = pack("mine")
    classes = index.description.info.classes
    taken = [(row.origin, classes[row.label]) for row in index.patches.itertuples()]
    text, warnings = inspect_slides(workspace, "mine", taken)
    assert table_rows(text)[2:6] == [
        ["DCIS", "tumor", "1", "2", "0.00104", "1"],
        ["Invasive", "tumor", "2", "2", "0.00307", "3"],
        ["Speck", "tumor", "1", "1", "1.6e-05", "0"],
        ["(unannotated)", "normal", "3", "-", "-", "44"],
    ]
    (thumbnail,) = (workspace.local / "thumbnails").rglob("c-*.jpg")
    assert f"are normal:\n  row 4, c.svs: see {thumbnail}\n" in warnings[0]
    assert "'Speck'" in warnings[1]
    packing = capsys.readouterr().err
    assert all(part in packing for part in (text, *warnings))
    shutil.rmtree(workspace.local / "tiles")
    assert inspect_slides(workspace, "mine", taken) == (text, warnings)


@pytest.mark.slow
def test_a_corrupt_tile_is_skipped_only_on_request(manifest, tmp_path, capsys):
    write_slide(tmp_path / "a.svs", stained("a", 256), compression="zlib")
    with tifffile.TiffFile(tmp_path / "a.svs") as tiff:
        second = tiff.pages.first.dataoffsets[1]
    with (tmp_path / "a.svs").open("rb+") as file:
        file.seek(second)
        file.write(bytes(50))
    add("mine", manifest, "--tile", 64, "--skip-unreadable")
    taken = tiles(pack("mine"), "a")
    assert len(taken) == 11 and (64, 0) not in taken
    assert "1 tile of row 2, a.svs" in capsys.readouterr().err
    add("mine", manifest, "--tile", 64)
    with pytest.raises(UserError, match=r"a\.svs: damaged near.*--skip-unreadable"):
        pack("mine")


@pytest.mark.slow
def test_an_icc_profile_is_applied_only_on_request(workspace, manifest, tmp_path, capsys):
    # sRGB with two primaries exchanged, so that converting it exchanges two channels.
    profile = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    profile = profile.replace(b"rXYZ", b"?XYZ").replace(b"bXYZ", b"rXYZ").replace(b"?XYZ", b"bXYZ")
    pixels = stained("a", 256)
    write_slide(tmp_path / "a.svs", pixels, iccprofile=profile)
    save(tmp_path / "b.svs", pixels, format="PNG", icc_profile=profile)
    options = ["--tile", 64, "--slide-mpp", 0.5]
    add("mine", manifest, *options)
    assert "in 2 slides, and only --icc" in capsys.readouterr().err
    assert "icc" not in workspace.source("mine").read_text()
    assert (images_by_origin(pack("mine"))["a.svs@0,0"] == pixels[:64, :64]).all()
    assert add("mine", manifest, *options, "--icc").tiling.icc
    images = images_by_origin(pack("mine"))
    for origin in ("a.svs@0,0", "b.svs@0,0"):
        assert np.abs(images[origin].astype(int) - pixels[:64, :64, ::-1]).max() <= 1


@pytest.mark.parametrize("tile", [None, (64, 64)])
@pytest.mark.parametrize(("size", "unit"), [(0.25, "µm"), (250, "nm"), (0.00025, "mm")])
@pytest.mark.parametrize("axes", ["XY", "X"])
def test_the_scale_of_an_ome_tiff(tmp_path, size, unit, tile, axes):
    stated = {f"PhysicalSize{a}{k}": v for a in axes for k, v in (("", size), ("Unit", unit))}
    tifffile.imwrite(tmp_path / "a.ome.tif", stained("a", 64), tile=tile, metadata=stated)
    assert slides.describe_slide(tmp_path / "a.ome.tif").mpp == pytest.approx(0.25)


def test_twelve_bits_in_a_tiled_slide_are_refused(tmp_path):
    write_slide(tmp_path / "a.svs", stained("a", 128).astype(np.uint16) * 16)
    with pytest.raises(Unreadable, match="12 bits"):
        slides.describe_slide(tmp_path / "a.svs")


def write_ndpi(path, pixels, centre):
    """One JPEG at 0.5 µm/px, under TIFF tags with NDPI's 64-bit links and its own tags."""
    Image.fromarray(pixels).save(jpeg := io.BytesIO(), "JPEG")
    data, (height, width) = struct.pack("<2I", 20000, 1) + jpeg.getvalue(), pixels.shape[:2]
    short, long, ratio, signed, real = 3, 4, 5, 9, 11
    tags = [
        *((256, long, width), (257, long, height), (259, short, 7), (273, long, 20)),
        *((278, long, height), (279, long, len(data) - 8), (282, ratio, 12), (283, ratio, 12)),
        *((296, short, 3), (65420, long, 1), (65421, real, 20.0)),
        *((65422, signed, centre[0]), (65423, signed, centre[1]), (65424, signed, 0)),
    ]
    rows = [struct.pack("<HHIf" if t == real else "<HHIi", n, t, 1, v) for n, t, v in tags]
    directory = struct.pack("<H", len(tags)) + b"".join(rows) + bytes(8 + 4 * len(tags))
    path.write_bytes(b"II*\0" + struct.pack("<Q", 12 + len(data)) + data + directory)


@pytest.mark.slow
def test_ndpa_counts_from_the_centre_of_the_glass(manifest, tmp_path):
    centre = (4_000_000, -2_000_000)
    shapes = [("Tumor", corners(0, 0, 128, 64)), ("Normal", corners(192, 64, 256, 128))]
    corner = (centre[0] - 128 * 500, centre[1] - 64 * 500)
    (tmp_path / "a.json").write_text(write.ndpa(shapes, corner))
    assert "give the .ndpi" in refusal("mine", manifest)
    write_ndpi(tmp_path / "a.svs", stained("a", 128, 256), centre)
    add("mine", manifest, "--tile", 64)
    assert tiles(pack("mine"), "a") == {(0, 0): "tumor", (64, 0): "tumor", (192, 64): "normal"}


@pytest.mark.slow
def test_a_damaged_cut_is_made_again(workspace, tmp_path, capsys):
    write_geojson(tmp_path / "a.json", Tumor=(0, 0, 64, 64))
    rows = [[save(tmp_path / f"{n}.png", stained(n, 128)).name, "a.json", n] for n in "ab"]
    manifest = write_table(tmp_path / "m.csv", rows, HEADER)
    add("mine", manifest, "--tile", 64, "--slide-mpp", 0.5, "--outside", "normal")
    before = pack("mine").description.fingerprint
    first, second = workspace.local.glob("tiles/mine/*/tiles.bin")
    first.write_bytes(first.read_bytes()[:-200] + bytes(200))
    second.with_name("thumbnail.jpg").unlink()
    capsys.readouterr()
    assert pack("mine").description.fingerprint == before
    assert "Cutting 2 slides" in capsys.readouterr().err


def test_a_plain_image_of_unknown_depth_is_refused(workspace, tmp_path):
    write_geojson(tmp_path / "a.json", Tumor=(0, 0, 64, 64))
    for name, shift in (("a", 4), ("b", 8)):
        tifffile.imwrite(tmp_path / f"{name}.tif", stained(name, 128).astype(np.uint16) << shift)
    manifest = write_table(tmp_path / "m.csv", [[f"{n}.tif", "a.json", n] for n in "ab"], HEADER)
    said = refusal("mine", manifest, "--tile", 64, "--slide-mpp", 0.5, "--outside", "normal")
    assert "1 of 2 files:\n  row 2, a.tif: its 16-bit values would fit in fewer bits" in said
