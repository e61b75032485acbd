"""Scoring many slides, and the maps that are drawn of them."""

import numpy as np
import pandas as pd
import pytest
import tifffile
from generated_slides import generate_slides, write_slide
from matplotlib import colormaps
from matplotlib.figure import Figure
from small import settings_with, with_own_store

from histodg.deploy import fit, load_model, predict_slide
from histodg.deploy.prediction import slide_batch
from histodg.deploy.prediction.command import predict
from histodg.deploy.prediction.heat_maps import COLOUR_MAP, OPACITY, TiledSlide, scale_bar
from histodg.deploy.prediction.reading import samples_for
from histodg.deploy.prediction.slide_results import slide_inputs
from histodg.errors import UserError
from histodg.sources.slides import tiles as slide_tiles

SCALE = {"patch_mpp": 0.5}


@pytest.fixture(scope="module")
def patch_model(_packed_once, tmp_path_factory):
    return fit("ERM", settings_with(), with_own_store(_packed_once, tmp_path_factory.mktemp("fit")))


@pytest.fixture
def slides(tmp_path, monkeypatch):
    monkeypatch.setattr(slide_tiles, "OVERVIEW_SIDE", 96)
    generate_slides(tmp_path / "in", slides=1, sites=2, across=2, tile=24)
    return tmp_path / "in"


@pytest.fixture
def scored(monkeypatch):
    """The names of the slides that were scored. Pictures are left out, as they take a second."""
    names = []

    def counting(model, path, **options):
        names.append(path.stem)
        return predict_slide(model, path, **options)

    monkeypatch.setattr(slide_batch, "predict_slide", counting)
    monkeypatch.setattr(TiledSlide, "heat_map", lambda *_: Figure((0.1, 0.1)))
    return names


@pytest.mark.slow
def test_only_the_same_model_slide_and_settings_are_resumed(patch_model, slides, tmp_path, scored):
    def run(model=patch_model, **options):
        scored.clear()
        return predict(None, model, slides, out=tmp_path / "out", **SCALE | options)

    first, summary = run(), (tmp_path / "out" / "summary.csv").read_text()
    patch_model.save(tmp_path / "model")
    again = run(tmp_path / "model")
    assert not scored and again.files == first.files and again.arrival == first.arrival
    pd.testing.assert_frame_equal(again.table, first.table, check_exact=True)
    assert (tmp_path / "out" / "summary.csv").read_text() == summary

    write_slide(slides / "site_a_slide_00.svs", tifffile.imread(slides / "site_b_slide_00.svs"))
    assert run() and scored == ["site_a_slide_00"]
    (tmp_path / "out" / "site_b_slide_00.png").unlink()
    assert run() and scored == ["site_b_slide_00"]
    other = load_model(tmp_path / "model")
    next(other.networks.parameters()).data += 0.01
    assert run(other) and len(scored) == 2
    options = {}
    for change in ({"min_tissue": 0.4}, {"mpp": 0.51}, {"patch_mpp": 0.51}):
        options |= change
        assert run(other, **options) and len(scored) == 2


@pytest.mark.slow
def test_the_summary_has_a_row_for_every_slide_of_a_manifest(patch_model, slides, tmp_path, scored):
    write_slide(slides / "bare.svs", tifffile.imread(slides / "site_a_slide_00.svs"), mpp=None)
    (slides / "cut.svs").write_text("cut off")
    rows = ["Slide;MPP;note", "cut.svs;;", "bare.svs;0,5;x", "gone.svs;;", "site_a_slide_00.svs;;"]
    (slides / "new.csv").write_text("\r\n".join(rows), "utf-8-sig")
    with pytest.raises(UserError, match=r"(?s)2 of 4 slides.*cut\.svs.*gone\.svs.*summary\.csv"):
        predict(None, patch_model, slides / "new.csv", out=tmp_path / "out", **SCALE)
    summary = pd.read_csv(tmp_path / "out" / "summary.csv", index_col="slide")
    assert summary["error"].notna().to_dict() == {
        "cut": True,
        "bare": False,
        "gone": True,
        "site_a_slide_00": False,
    }
    written = [file for file in (tmp_path / "out").rglob("*") if file.is_file()]
    assert not any(bytes(tmp_path) in file.read_bytes() for file in written)
    tiles, row = pd.read_csv(tmp_path / "out" / "bare.csv"), summary.loc["bare"]
    assert row.equals(summary.loc["site_a_slide_00"]) and row["tiles"] == 4
    assert row["share_tumor"] == (tiles["prediction"] == "tumor").mean()
    assert row["mean_p_tumor"] == pytest.approx(tiles["p_tumor"].mean(), abs=1e-5)
    assert row["distance"] == pytest.approx(tiles["distance"].mean(), rel=1e-4, abs=1e-5)
    assert row["unlike"] == (row["distance"] > row["limit"])


@pytest.mark.slow
def test_a_given_scale_serves_only_slides_that_state_none(patch_model, slides):
    write_slide(slides / "bare.svs", tifffile.imread(slides / "site_a_slide_00.svs"), mpp=None)
    tiles = predict(None, patch_model, slides, mpp=1, min_tissue=0, **SCALE).slides["tiles"]
    assert tiles.tolist() == [64, 16, 16]
    listed = pd.DataFrame({"path": [slides / "site_a_slide_00.svs"], "mpp": [1]})
    assert len(predict(None, patch_model, listed, min_tissue=0, **SCALE).table) == 64


@pytest.mark.parametrize(
    ("text", "names"),
    [
        ("path\na.svs\nsub\\b.svs\na.svs\n", ["a", "b"]),
        ("slide,path,domain,site,label\nS1,x/a.svs,,,\nS2,y/a.svs,,,\n", ["x/a", "y/a"]),
        ("My slides\n\nfile name\tmpp\n/scans/a.1.svs\t0.25\n", ["a.1"]),
    ],
)
def test_a_manifest_needs_only_its_slides(patch_model, tmp_path, text, names):
    (tmp_path / "new.csv").write_text(text)
    with samples_for(patch_model.card, tmp_path / "new.csv", [], {}, labelled=False) as (_, found):
        assert [slide.name for slide in slide_inputs(found)] == names


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("a.svs\nb.svs\n", "no header|no column for path"),
        ("path\n", "no rows"),
        ("path\na.png\n", "would replace"),
        ("path,mpp\na.svs,20x\n", "row 2: mpp '20x'"),
        ("path,mpp\na.svs,0.5\na.svs,0.25\n", "twice"),
        ("path\nsummary.svs\n", "would be called summary.csv"),
        ("path\nnew.svs\n", "would replace"),
    ],
)
def test_a_wrong_manifest_is_refused(patch_model, tmp_path, text, message):
    (tmp_path / "new.csv").write_text(text)
    out = tmp_path / "new.csv" if "png" in text else tmp_path
    with pytest.raises(UserError, match=message):
        predict(None, patch_model, tmp_path / "new.csv", out=out, force=True)


@pytest.mark.parametrize(
    ("width", "mpp", "expected"),
    [
        (100_000, 0.25, (20_000, "5 mm")),
        (2220, 0.5, (400, "200 µm")),
        (9000, None, (2000, "2,000 px")),
    ],
)
def test_a_scale_bar_has_a_round_length(width, mpp, expected):
    assert scale_bar(width, mpp) == expected


def test_no_probability_is_drawn_in_grey():
    colours = colormaps[COLOUR_MAP](np.linspace(0, 1, 21))[:, :3]
    assert (OPACITY * np.ptp(colours, axis=1)).min() > 0.2


def test_tiles_are_painted_where_they_lie_and_averaged_where_they_overlap():
    slide = TiledSlide(np.array([[100, 50], [110, 50], [160, 70]]), 20, (100, 50, 180, 90))
    painted = slide.painted(np.array([0.0, 1.0, 0.25]))
    step = painted.shape[1] // 8
    expected = np.full((4, 8), np.nan)
    expected[:2, :3], expected[2:, 6:] = [0, 0.5, 1], 0.25
    np.testing.assert_array_equal(painted[step // 2 :: step, step // 2 :: step], expected)
