"""A slide-level model that is fitted on synthetic slides, and its attention."""

import json

import numpy as np
import pandas as pd
import PIL.Image
import pytest
import shapely
from generated_slides import add_slides, generate_slides
from small import settings_with

from histodg.algorithms.distributed import CPU
from histodg.dataset import Bag
from histodg.deploy import fit, load_model, predict_slide
from histodg.deploy.prediction.attention import AttentionMap
from histodg.deploy.prediction.command import predict
from histodg.embedding.slides import SlideBags
from histodg.planning.resolved import ResolvedMethod
from histodg.shards.bags import BagReader
from histodg.sources.slides import tiles as slide_tiles
from histodg.workspace.template import create_workspace

pytestmark = pytest.mark.slow

TILE = 64
SETTINGS = settings_with(dataset="mine", train={"steps": 80, "eval_every": 40})


@pytest.fixture(scope="module")
def study(tmp_path_factory):
    """The folder with `slides`, `workspace` and `model`, and each slide's tumor tiles."""
    folder = tmp_path_factory.mktemp("attention")
    workspace = create_workspace(folder / "workspace")
    foci = generate_slides(folder / "slides", slides=10, sites=2, tile=TILE)
    add_slides(workspace, folder / "slides", TILE, min_tissue=0.3)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(slide_tiles, "OVERVIEW_SIDE", 96)
        fit("Macenko", SETTINGS, workspace).save(folder / "model")
    return folder, workspace, foci


def outlines(file):
    features = json.loads(file.read_text())["features"]
    return [shapely.geometry.shape(feature["geometry"]).bounds for feature in features]


def test_a_slide_is_embedded_as_it_was_for_training(study):
    folder, workspace, _ = study
    model, resolved = (
        load_model(folder / "model"),
        ResolvedMethod.of("Macenko", SETTINGS, workspace),
    )
    bags = SlideBags(resolved, SETTINGS, workspace, CPU).stored(model.card.spec)
    stored = BagReader(bags.index).read(0)
    scored = predict_slide(model, folder / "slides" / bags.index.patches["origin"][0])
    assert np.array_equal(scored.bag.coords, stored.coords)
    assert scored.bag.features == pytest.approx(stored.features, rel=1e-3, abs=1e-5)


def test_attention_is_drawn_where_the_tumor_is(study, tmp_path):
    folder, _, foci = study
    slide = folder / "slides" / "site_a_slide_01.svs"
    result = predict(None, folder / "model", slide, out=tmp_path)
    summary, table, geojson, picture = result.files
    assert pd.read_csv(summary)[["tiles", "prediction"]].values.tolist() == [[16, "tumor"]]
    tiles = pd.read_csv(table)
    corners = list(zip(tiles["x"], tiles["y"], strict=True))
    tumor = np.array([corner in foci[slide.stem] for corner in corners])
    assert tiles["attention"].mean() == pytest.approx(1)
    assert tiles["attention"][tumor].mean() > 2 * tiles["attention"][~tumor].mean()
    assert outlines(geojson) == [(x, y, x + TILE, y + TILE) for x, y in corners]
    properties = json.loads(geojson.read_text())["features"][0]["properties"]
    assert properties["measurements"] == {"attention": pytest.approx(tiles["attention"][0], 1e-2)}
    assert PIL.Image.open(picture).width > 1000
    assert predict(None, folder / "model", slide, out=tmp_path).table.equals(result.table)


@pytest.mark.parametrize(
    ("places", "mpp", "side"),
    [({}, None, 512), ({"tile": 256}, None, 256), ({"tile": 256, "unit": "um"}, 0.5, 512)],
)
def test_a_feature_file_s_tiles_are_outlined_in_pixels(study, places, mpp, side):
    model = load_model(study[0] / "model")
    # Two pieces of tissue, whose grids are not in line, as CLAM's are not.
    coords = np.array([[0, 0], [512, 0], [512, 512], [3000, 7], [3000, 519]], np.float32)
    bag = Bag(np.random.default_rng(0).random((5, 32), np.float32), coords, **places)
    scored = model.score_bag(bag.features)
    features = AttentionMap.of_bag("a", model, scored, bag, mpp).geojson()["features"]
    left, top = coords[-1] / (mpp or 1)
    assert shapely.geometry.shape(features[-1]["geometry"]).bounds == (
        left,
        top,
        left + side,
        top + side,
    )


def test_what_a_feature_file_does_not_tell_is_not_drawn(study, tmp_path):
    model, features = load_model(study[0] / "model"), np.ones((2, 32), np.float32)
    scored, coords = model.score_bag(features), np.array([[0.0, 0], [256, 0]])
    assert AttentionMap.of_bag("a", model, scored, Bag(features)) is None
    shown = AttentionMap.of_bag("a", model, scored, Bag(features, coords, 256, "um"))
    assert "(synthetic)" in shown.title[1]
    assert [file.name for file in shown.save(tmp_path)] == ["a.csv", "a.png"]
    assert (tmp_path / "a.csv").read_text() == "x_um,y_um,attention\n0,0,1.0\n256,0,1.0\n"


def test_mean_pooling_gives_an_answer_and_leaves_no_earlier_map(study, tmp_path):
    folder, workspace, _ = study
    settings = settings_with(dataset="mine", train={"pooling": "mean"})
    for model in (folder / "model", fit("Macenko", settings, workspace)):
        predict(None, model, folder / "slides" / "site_a_slide_00.svs", out=tmp_path)
    assert [file.name for file in tmp_path.glob("site*")] == ["site_a_slide_00.summary.csv"]


@pytest.mark.realdata
def test_attention_maps_of_real_slides(study, real_data, tmp_path):
    cmu, tcga = sorted((real_data / "slides").glob("*.svs"))
    # The second does not tell its scale. Any will do to draw it.
    (tmp_path / "real.csv").write_text(f"path,mpp\n{cmu},\n{tcga},0.25\n")
    result = predict(None, study[0] / "model", tmp_path / "real.csv", out=tmp_path / "out")
    for slide, row in zip((cmu, tcga), result.slides.itertuples(), strict=True):
        tiles = pd.read_csv(tmp_path / "out" / f"{slide.stem}.csv")
        assert row.tiles == len(tiles) == len(outlines(tmp_path / "out" / f"{slide.stem}.geojson"))
        assert row.tiles > 200 and row.unlike
        assert tiles["attention"].mean() == pytest.approx(1, abs=1e-4) and tiles["attention"].std()
        assert PIL.Image.open(tmp_path / "out" / f"{slide.stem}.png").width > 1000
