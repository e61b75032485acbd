"""Image files that a plain decoder misreads, and datasets that release 0.1.0 misread."""

import io
import shutil
from dataclasses import replace
from itertools import product

import cv2
import numpy as np
import pytest
import tifffile
from source_helpers import add, images_by_origin, make_patches, pack, refusal, save, stained

from histodg._util.images import decode
from histodg.errors import UserError
from histodg.sources.fingerprint import content_digest
from histodg.sources.images import Unreadable, as_patch, corrections, open_image
from histodg.sources.listing import Listing, verified_marker, write_listing
from histodg.sources.misread import require_read_correctly

RGB = stained(0)
GREY = np.dstack([RGB[..., 0]] * 3)
DEEP, TWELVE = RGB.astype(np.uint16) * 257, RGB.astype(np.uint16) * 16
PLANES = {"photometric": "rgb", "planarconfig": "separate"}
PAGES = {"photometric": "minisblack"}


def tiff(values, **options):
    tifffile.imwrite(file := io.BytesIO(), values, **options)
    return file.getvalue()


def planes(image):
    return image.transpose(2, 0, 1)


def ome(values, axes="CYX", **metadata):
    return tiff(values, ome=True, metadata={"axes": axes, **metadata}, **PAGES)


CASES = {
    "planes": (tiff(planes(DEEP), **PLANES), RGB, ["tiff-planes"]),
    "compressed planes": (tiff(planes(DEEP), compression="lzw", byteorder=">", **PLANES), RGB, []),
    "8-bit planes": (tiff(planes(RGB), **PLANES), RGB, []),
    "min-is-white": (tiff(~DEEP[..., 0], photometric="miniswhite"), GREY, ["tiff-min-is-white"]),
    "12 bits": (tiff(TWELVE), RGB, ["unused-bits"]),
    "12 bits in PNG": (cv2.imencode(".png", TWELVE[..., ::-1])[1].tobytes(), RGB, ["unused-bits"]),
    "8 bits in 16": (tiff(RGB.astype(np.uint16)), RGB, ["unused-bits"]),
    "stated": (tiff(TWELVE * 4, ome=True, metadata={"SignificantBits": 14}), RGB, ["unused-bits"]),
    "stated and shifted": (tiff(DEEP, ome=True, metadata={"SignificantBits": 12}), RGB, []),
    "turned": (tiff(DEEP, extratags=[(274, "H", 1, 6)]), np.rot90(RGB, -1), []),
    "transparent": (tiff(np.dstack([DEEP, 0 * DEEP[..., 0]])), np.full_like(RGB, 255), []),
    "OME": (ome(planes(RGB)), RGB, ["tiff-channel-pages"]),
    "named channels": (
        ome(planes(DEEP)[::-1], Channel={"Name": ["Blue", "Green", "Red"]}),
        RGB,
        ["tiff-channel-pages"],
    ),
    "channels of planes": (
        ome(np.stack([planes(RGB), 0 * planes(RGB)], axis=1), "CZYX"),
        RGB,
        ["tiff-channel-pages"],
    ),
    "ImageJ": (
        tiff(planes(RGB), imagej=True, metadata={"axes": "CYX"}),
        RGB,
        ["tiff-channel-pages"],
    ),
    "ImageJ slices": (
        tiff(
            planes(RGB), imagej=True, metadata={"axes": "ZYX", "Labels": ["Red", "Green", "Blue"]}
        ),
        RGB,
        ["tiff-channel-pages"],
    ),
    "bare pages": (tiff(planes(RGB), metadata=None, **PAGES), RGB, ["tiff-channel-pages"]),
    "focal planes": (ome(planes(RGB), "ZYX"), GREY, []),
}


@pytest.mark.parametrize("case", CASES)
def test_the_right_pixels(case):
    content, expected, corrected = CASES[case]
    assert (decode(as_patch(content, 16)[0]) == expected).all()
    assert corrections(open_image(content)) == corrected


def test_what_is_no_patch():
    with pytest.raises(Unreadable, match=r"2 channels \(dapi, cd8\)"):
        open_image(ome(planes(RGB)[:2], Channel={"Name": ["DAPI", "CD8"]}))
    with pytest.raises(Unreadable, match="more than the limit of 100 pixels"):
        open_image(tiff(DEEP), most_pixels=100)
    with pytest.raises(Unreadable, match="damaged"):
        open_image(tiff(DEEP)[:-100])


@pytest.fixture
def raw(workspace, tmp_path):
    make_patches(tmp_path / "raw")
    return tmp_path / "raw"


@pytest.mark.parametrize(
    "damage", [lambda b: b[:-1], lambda b: b[:-12], lambda b: b[:-16] + bytes(4) + b[-12:]]
)
def test_a_png_that_training_could_not_decode_is_refused(raw, damage):
    file = raw / "NA" / "tumor" / "p00_0.png"
    file.write_bytes(damage(file.read_bytes()))
    assert "NA/tumor/p00_0.png: damaged" in refusal("mine", raw)


@pytest.mark.slow
def test_a_depth_that_no_file_shows_is_asked_for(raw):
    (raw / "NA" / "tumor" / "bright.tif").write_bytes(tiff(TWELVE))
    (raw / "NA" / "tumor" / "dark.tif").write_bytes(tiff(TWELVE // 16))
    assert "NA: 2 images such as NA/tumor/bright.tif" in refusal("mine", raw)
    assert "do not fit in the 10 bits" in refusal("mine", raw, "--bits", 10)
    twelve = add("mine", raw, "--bits", "NA=12")
    images = images_by_origin(pack("mine"))
    assert (images["NA/tumor/bright.tif"] == RGB).all()
    assert (images["NA/tumor/dark.tif"] == RGB // 16).all()
    assert add("mine", raw, "--bits", 14).digest != twelve.digest
    assert (images_by_origin(pack("mine"))["NA/tumor/bright.tif"] == RGB // 4).all()


def test_one_black_patch_among_16_bit_ones_stays_black(raw):
    tifffile.imwrite(raw / "NA" / "tumor" / "bright.tif", stained(0) * np.uint16(257))
    tifffile.imwrite(raw / "NA" / "tumor" / "black.tif", TWELVE)
    assert not add("mine", raw, "--bits", 16).corrections
    assert (images_by_origin(pack("mine"))["NA/tumor/black.tif"] == RGB // 16).all()


def as_released(workspace, source, regroup=lambda entry: entry.group):
    """The fingerprint and listing that release 0.1.0 wrote for the same files."""
    listing = Listing.open(workspace, source)
    entries = [replace(entry, bits=0, group=regroup(entry)) for entry in listing.entries()]
    old = source.model_copy(update={"digest": content_digest(entries), "corrections": []})
    write_listing(workspace, old, listing.root, entries)
    old.write(workspace.source("mine"))
    shutil.rmtree(verified_marker(workspace, old).parent)
    return old


@pytest.mark.slow
@pytest.mark.parametrize(
    ("case", "why"),
    [("planes", "scrambled"), ("12 bits", "came out dark"), ("OME", "first channel")],
)
def test_misread_pixels_must_be_packed_again(workspace, raw, capsys, case, why):
    (raw / "NA" / "tumor" / "odd.tif").write_bytes(CASES[case][0])
    bits = ["--bits", 12] if case == "12 bits" else []
    old = as_released(workspace, add("mine", raw, *bits))
    with pytest.raises(UserError, match=rf"(?s)packed again.*odd\.tif: .*{why}"):
        require_read_correctly(workspace, "mine")
    assert add("mine", raw, *bits) != old
    assert why in capsys.readouterr().err
    assert (images_by_origin(pack("mine"))["NA/tumor/odd.tif"] == RGB).all()


def test_misread_groups_and_labels_must_be_packed_again(workspace, raw):
    save(raw / "NA" / "tumor" / "deep.tif", DEEP[..., 0].copy())
    source = add("mine", raw)
    assert as_released(workspace, source) == source
    require_read_correctly(workspace, "mine")
    for regroup, why in [
        (lambda e: "p17" if e.domain == "NA" else "P17", "spelled in two ways"),
        (lambda e: f"patient_00{len(e.domain)}_node_{len(e.label)}", "both sides of a split"),
    ]:
        as_released(workspace, source, regroup)
        with pytest.raises(UserError, match=why):
            require_read_correctly(workspace, "mine")
    source.info.classes.append("?")
    source.write(workspace.source("mine"))
    with pytest.raises(UserError, match=r"'\?' stands for a missing value"):
        require_read_correctly(workspace, "mine")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("layout", "wrong"),
    [("{site}/slide{n}/{label}", "slide0, slide1"), ("{site}/lab{n}/{label}", "lab0, lab1")],
)
def test_slide_folders_that_became_classes_must_be_packed_again(workspace, tmp_path, layout, wrong):
    for site, n, label in product("ab", (0, 1), ("tumor", "normal")):
        folder = layout.format(site=site, n=n, label=label)
        save(tmp_path / "raw" / folder / "1.png", stained(folder))
    # As release 0.1.0 took the levels.
    levels = [f"--column={role}={n}" for n, role in enumerate(["domain", "label", "group"], 1)]
    add("mine", tmp_path / "raw", *levels, "--allow-shared-groups", "--positive", wrong.split()[1])
    shutil.rmtree(workspace.local / "sources" / "mine" / "verified")
    with pytest.raises(UserError, match=f"the folders {wrong} became classes"):
        require_read_correctly(workspace, "mine")
