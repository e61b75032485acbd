"""Datasets whose samples are slides: from tables to shards, and what `inspect` says of them."""

import shlex

import numpy as np
import pytest
from feature_writers import features, write_clam, write_npy, write_trident
from PIL import Image
from small import use_tiny
from source_helpers import add, pack, refusal, stained, write_table
from test_source_slides import write_slide

from histodg import Study
from histodg.algorithms.distributed import CPU
from histodg.audit import report
from histodg.config import ShardSettings, load_settings
from histodg.embedding.slides import SlideBags
from histodg.errors import UserError
from histodg.planning.resolved import ResolvedMethod
from histodg.planning.specs import plan_runs
from histodg.shards import variants
from histodg.shards.bags import BagReader
from histodg.shards.index import Location, read_index
from histodg.shards.loader import web_dataset
from histodg.shards.normalization import Normalization
from histodg.shards.slides import slide_files

SLIDES = [
    (f"TCGA-{site}-000{n // 2}-01Z-00-DX{n % 2}.9B7F-{n}", f"TCGA-{site}", label)
    for site in ("AA", "BB")
    for n, label in enumerate(["tumor"] * 4 + ["normal"] * 4)
]
BAGS = {name: features(n, 3 + n) for n, (name, _, _) in enumerate(SLIDES)}


def tidy_table(folder, path="{}.npy"):
    return write_table(folder / "m.csv", [[path.format(n), *rest, n[:12]] for n, *rest in SLIDES])


@pytest.fixture
def table(workspace, tmp_path):
    for name, values in BAGS.items():
        write_npy(tmp_path / f"{name}.npy", values)
    return tidy_table(tmp_path)


@pytest.fixture
def clam(workspace, tmp_path):
    for name, values in BAGS.items():
        write_clam(tmp_path / "clam", name, values)
    return tmp_path / "clam"


def inspected(name, monkeypatch):
    index = pack(name)
    monkeypatch.setattr(report, "current_index", lambda *_: index)
    return Study.find().inspect(name)


def test_each_slide_keeps_its_features_and_labels(table):
    source, index = add("d", table), pack("d")
    assert (source.info.kind, source.info.width, source.info.from_tcga) == ("bags", 8, True)
    reader, expected = BagReader(index), {name: rest for name, *rest in SLIDES}
    assert len(index.patches) == len(SLIDES)
    for row, about in enumerate(index.patches.itertuples()):
        name = about.origin.removesuffix(".npy")
        assert [about.domain, source.info.classes[about.label]] == expected[name]
        assert about.group == name[:12] and np.array_equal(reader.read(row).features, BAGS[name])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("cell", "header", "options"),
    [
        ("{}", "slide_id", ()),
        ("{}.svs", "slide_id", ()),
        ("{}.h5", "FILENAME", ()),
        ("D:\\wsi\\{}.tif", "slide", ()),
        ("{}", "name", ("--column", "path=name")),
        ("{}", "name", ("--column", "slide=name", "--column", "label=label")),
    ],
)
def test_clams_table_finds_the_files_with_places(clam, tmp_path, cell, header, options):
    expected = add("tidy", tidy_table(clam, "h5_files/{}.h5"))
    rows = [[name[:12], cell.format(name), label] for name, _, label in SLIDES[::-1]]
    table = write_table(tmp_path / "t.csv", rows, ["case_id", header, "label"])
    found = add("d", table, "--files", clam, "--column", "domain={case_id:.7}", *options)
    assert found.digest == expected.digest


def test_tcgas_site_codes_that_follow_the_cancer_type_need_the_institutions(clam, tmp_path):
    rows = [[name[:12], name, site] for name, site, _ in SLIDES]
    table = write_table(tmp_path / "t.csv", rows, ["case_id", "slide_id", "label"])
    message = refusal("d", table, "--files", clam, "--column", "domain={case_id:.7}")
    assert "another site code for each cancer type" in message and "--join" in message

    places = sorted({(case, "leeds" if case[-1] in "01" else "graz") for case, _, _ in rows})
    institutions = write_table(tmp_path / "i.csv", places, ["case_id", "institution"])
    source = add("d", table, "--join", institutions, "--files", clam, "--positive", "TCGA-AA")
    assert source.counts == {key: {"tcga_aa": 4, "tcga_bb": 4} for key in ["graz", "leeds"]}


def test_the_suggested_command_reads_clams_table(clam, tmp_path):
    rows = [[name[:12], name, label] for name, _, label in SLIDES]
    table = write_table(tmp_path / "t.csv", rows, ["case_id", "slide_id", "label"])
    (line,) = (line for line in refusal("d", table).splitlines() if "histodg add" in line)
    words = [clam if word == "FOLDER" else word for word in shlex.split(line)[2:]]
    assert add(*words).info.domains == ["TCGA-AA", "TCGA-BB"]


@pytest.mark.slow
def test_a_slide_has_one_key_and_place_under_every_encoder_and_format(table, clam, tmp_path):
    job = tmp_path / "job" / "20x_256px_0px_overlap"
    for n, name in enumerate(BAGS):
        write_trident(job / "features_uni_v1" / f"{name}.svs.h5", features(n, 4, 16))
        write_trident(job / "features_virchow" / f"{name}.h5", features(n, 4, 32), "virchow")
    assert "is there 2 times" in refusal("d", table, "--files", job)
    assert add("uni", table, "--files", job / "features_uni_v1").info.encoder == "uni_v1"
    assert add("pt", tidy_table(clam, "pt_files/{}")).digest == add("npy", table).digest
    first, second = (pack(name).patches[["key", "domain", "label"]] for name in ("uni", "pt"))
    assert first.equals(second)


def test_files_of_one_name_are_told_apart_by_their_folders(workspace, tmp_path):
    rows = [[f"s{n}/features.npy", site, label] for n, (_, site, label) in enumerate(SLIDES)]
    for n, (path, _, _) in enumerate(rows):
        write_npy(tmp_path / path, features(n)[0])
    add("d", write_table(tmp_path / "m.csv", rows, ["path", "domain", "label"]))
    slides = pack("d").patches
    assert slides.key.is_unique and slides.group.is_unique and set(slides.rows) == {1}


def test_a_slide_that_is_listed_in_two_formats_counts_once(clam):
    forms = "h5_files/{}.h5", "pt_files/{}.pt"
    rows = [[form.format(name), *rest, ""] for form in forms for name, *rest in SLIDES]
    both = add("d", write_table(clam / "both.csv", rows))
    assert both.digest == add("tidy", tidy_table(clam, forms[0])).digest


@pytest.mark.slow
def test_refusals(table, clam, tmp_path):
    first, second = (tmp_path / name for name in list(BAGS)[:2])
    assert "only for pixels" in refusal("d", table, "--size", 96)
    assert "--files" in refusal("d", clam / "h5_files") and "--files" in refusal(
        "d", clam / "pt_files"
    )
    assert "coordinates only" in refusal("d", table, "--files", clam / "patches")
    write_npy(tmp_path / f"{first.name}.npy", features(99, width=5))
    assert f"2 widths:\n  5: 1 file, as in row 2, {first.name}" in refusal("d", table)
    for path, encoder in ((first, "uni"), (second, "conch")):
        (tmp_path / f"{path.name}.npy").unlink()
        write_trident(tmp_path / f"{path.name}.h5", BAGS[path.name], encoder)
    assert "2 encoders" in refusal("d", table)
    (tmp_path / f"{first.name}.h5.lock").touch()
    assert "still being written" in refusal("d", table)
    assert list(Study.find().add("d", table, skip_unreadable=True).skipped) == [f"{first.name}.h5"]
    write_npy(tmp_path / f"{SLIDES[5][0]}.npy", features(98))
    with pytest.raises(UserError, match="has changed since `histodg add d`"):
        pack("d")


def test_the_small_dataset_the_variants_and_the_loader(workspace, table, monkeypatch):
    add("d", table)
    index, small = pack("d"), Location.of(workspace, "d_small")
    monkeypatch.setattr(variants, "FEWEST_SMALL_SLIDES", 3)
    variants.subsample(index, small, 1000)
    kept = read_index(small)
    assert set(kept.patches.groupby(["domain", "label"]).size()) == {3}
    for row, origin in enumerate(kept.patches.origin):
        assert np.array_equal(BagReader(kept).read(row).features, BAGS[origin[:-4]])
    macenko = Normalization.of("macenko", ShardSettings(), workspace)
    assert not variants.normalize(index, Location.of(workspace, "d", "macenko"), macenko).shards
    with pytest.raises(UserError, match="stores no pixels"):
        macenko.shards_of("d", workspace)
    pairs = {(len(bag), label) for bag, label in web_dataset(index, workspace, ["TCGA-AA"])}
    assert pairs == {(3 + n, int(n < 4)) for n in range(8)}


@pytest.mark.slow
def test_inspect_names_what_would_mislead(workspace, table, tmp_path, monkeypatch):
    names = list(BAGS)
    write_npy(tmp_path / f"{names[8]}.npy", BAGS[names[0]][::-1].astype("float16"))
    for n in range(9, 16):
        write_npy(tmp_path / f"{names[n]}.npy", features(n, 100))
    rows = [[f"{name}.npy", *rest, name[:12]] for name, *rest in SLIDES]
    rows[1][2], rows[15][3] = "normal", "TCGA-AA-0003"
    add("d", write_table(table, rows), "--allow-shared-groups")
    text = " ".join(inspected("d", monkeypatch).split())
    assert "domain normal tumor total patients TCGA-AA 5 3 8 4" in text
    assert "fewest median most total TCGA-AA 3 6 10 52 TCGA-BB 3 100 100 703" in text
    assert f"{names[0]}.npy (TCGA-AA) = {names[8]}.npy (TCGA-BB)" in text
    assert "TCGA-AA-0000 (TCGA-AA): 1 normal, 1 tumor" in text
    assert "TCGA-AA-0003 is in TCGA-AA and TCGA-BB" in text
    assert f"{names[8]}.npy: 3, against 100" in text
    assert Image.open(workspace.local / "inspect" / "d.png").width > 1000


@pytest.fixture
def slides(workspace, tmp_path):
    rows = [[f"s{n}.svs", "ab"[n // 2], ["tumor", "normal"][n % 2]] for n in range(4)]
    for n, (path, _, _) in enumerate(rows):
        pixels = stained(n, 512)
        pixels[:, 256:] = 245
        write_slide(tmp_path / path, pixels)
    return write_table(tmp_path / "m.csv", rows, ["slide", "site", "label"])


def test_whole_slides_are_indexed_and_not_cut(workspace, slides, tmp_path):
    info = add("d", slides, "--synthetic").info
    assert (info.kind, info.size, info.tiling.tile, info.synthetic) == ("slides", 224, 256, True)
    (tmp_path / "s0.svs").rename(tmp_path / "away")
    index = pack("d")
    (tmp_path / "away").rename(tmp_path / "s0.svs")
    assert all(shard.bytes <= 10240 for shard in index.description.shards)
    variants.subsample(index, small := Location.of(workspace, "d_small"), 1000)
    files = slide_files(workspace, read_index(small))
    assert [(f.path, f.mpp) for f in files] == [(tmp_path / o, 0.5) for o in index.patches.origin]
    add("e", slides, "--tile", 128)
    assert pack("e").description.fingerprint != index.description.fingerprint
    assert "only for a manifest of slide,annotation" in refusal("f", slides, "--outside", "x")
    write_npy(tmp_path / "s1.npy", features(0))
    slides.write_text(slides.read_text().replace("s1.svs", "s1.npy"))
    assert "1 feature file" in refusal("f", slides)


@pytest.mark.slow
def test_inspect_estimates_the_tiles_of_whole_slides(slides, tmp_path, monkeypatch):
    add("d", slides, "--tile", 64)
    (tmp_path / "s3.svs").unlink()
    text = " ".join(inspected("d", monkeypatch).split())
    assert "a 32 32 32 64 b 32 32 32 32" in text and "s3.svs: no such file" in text


@pytest.mark.slow
def test_inspect_maps_the_features_of_slides_that_are_embedded(workspace, slides, monkeypatch):
    use_tiny(workspace.root)
    add("d", slides, "--tile", 128, "--size", 32)
    assert "the colours of its tissue" in inspected("d", monkeypatch)
    settings = load_settings(workspace.params).model_copy(update={"dataset": "d"})
    erm = ResolvedMethod.of("ERM", settings, workspace)
    SlideBags(erm, settings, workspace, CPU).open(plan_runs(settings, workspace)[0])
    text = " ".join(inspected("d", monkeypatch).split())
    assert "the mean of its tiny features" in text and "Tiles a slide: " in text
    assert "a 8 8 8 16 b 8 8 8 16" in text


@pytest.mark.realdata
@pytest.mark.slow
def test_the_lung_features(workspace, real_data):
    source = add("lung", real_data / "tcga_lung" / "manifest.csv", "--positive", "LUSC")
    assert (source.info.width, sum(source.groups.values())) == (192, 380)
    assert np.median(BagReader(pack("lung")).sizes) == 42
