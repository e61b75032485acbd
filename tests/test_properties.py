"""Seeded properties: what is written is read back, and any other input gets a sentence."""

import csv
import json
import tempfile
from collections import Counter
from contextlib import contextmanager, suppress
from pathlib import Path

import numpy as np
import pytest
import torch
import webdataset
from hypothesis import example, given, settings
from hypothesis import strategies as st

from histodg._util.images import encode
from histodg._util.yaml_text import edit_params, parse_changes, parse_yaml
from histodg.config import ShardSettings, load_settings, parse_settings
from histodg.dataset import DatasetInfo, Patch
from histodg.errors import UserError
from histodg.shards.index import Location, read_index
from histodg.shards.pack import pack_dataset
from histodg.shards.reader import open_reader
from histodg.sources.images import Unreadable
from histodg.sources.manifest import read_manifest
from histodg.sources.slides.annotations import parse_annotations
from histodg.training.history import load_checkpoint, save_checkpoint

pytestmark = pytest.mark.slow

PARAMS = Path(__file__).parent.parent / "params.yaml"


def seeded(examples):
    return settings(derandomize=True, deadline=None, database=None, max_examples=examples)


@contextmanager
def file_with(content):
    with tempfile.TemporaryDirectory() as folder:
        (path := Path(folder, "file")).write_bytes(content)
        yield path


@st.composite
def damaged(draw, *originals):
    """One of these with a few pieces cut out, replaced or put in."""
    content = draw(st.sampled_from(originals))
    pieces = st.sampled_from(
        [b"", b"1e999", b"null", b"-", b"\0", *map(str.encode, '"\n,:[]{}<>&*!')]
    )
    for _ in range(draw(st.integers(1, 3))):
        start = draw(st.integers(0, len(content)))
        stop = start + draw(st.integers(0, 12))
        content = content[:start] + draw(pieces | st.binary(max_size=3)) + content[stop:]
    return content


names = st.text(st.characters(codec="utf-8"), min_size=1, max_size=8)
some_patches = st.lists(
    st.tuples(st.integers(0, 3), st.booleans(), st.integers(0, 1), st.just("") | names),
    min_size=1,
    max_size=9,
)


class Patches(dict):
    def __call__(self, domain):
        return self[domain]


@seeded(20)
@given(
    st.dictionaries(names, some_patches, min_size=1, max_size=3),
    st.lists(names, min_size=2, max_size=2, unique=True),
    st.integers(1, 10),
)
def test_shards_give_back_each_patch_by_the_index_and_by_webdataset(drawn, classes, per_shard):
    def patch(seed, jpeg, label, group):
        pixels = np.random.default_rng(seed).integers(0, 256, (8, 8, 3), np.uint8)
        image = encode(pixels, 90 if jpeg else None)
        return Patch(image, "jpg" if jpeg else "png", classes[label], group, "origin")

    patches = Patches({domain: [patch(*p) for p in some] for domain, some in drawn.items()})
    packed = Counter((d, p.label, p.group, p.image) for d in patches for p in patches[d])
    info = DatasetInfo(name="d", domains=list(patches), classes=classes, positive=None, size=8)
    with tempfile.TemporaryDirectory() as folder:
        location = Location(Path(folder, "shards"), Path(folder, "index"))
        pack_dataset(info, patches, location, ShardSettings(patches=per_shard))
        index = read_index(location)
        reader, rows = open_reader(index), index.patches.itertuples()
        indexed = [(r.domain, classes[r.label], r.group, reader.read(r.Index)) for r in rows]
        files = [str(location.shards / shard.path) for shard in index.description.shards]
        samples = list(webdataset.WebDataset(files, shardshuffle=False))
    assert Counter(indexed) == packed
    assert indexed == [(*json.loads(s["json"]).values(), s.get("png") or s["jpg"]) for s in samples]
    assert index.patches["key"].is_unique
    assert max(shard.patches for shard in index.description.shards) <= per_shard


cells = st.text("aZ07éü ,;|'\"#\t", max_size=6).map(lambda text: f"x{text}x")


@seeded(100)
@given(
    st.lists(
        st.tuples(cells, cells, cells, st.from_regex(r"[0-9]{1,4}", fullmatch=True)), min_size=1
    ),
    st.permutations(range(4)),
    st.sampled_from(",;\t|"),
    st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "cp1252"]),
    st.sampled_from(["\n", "\r\n"]),
    st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
)
def test_a_manifest_is_read_as_it_was_written(rows, order, delimiter, encoding, ending, quoting):
    with file_with(b"") as path:
        with path.open("w", encoding=encoding, newline="") as file:
            writer = csv.writer(file, delimiter=delimiter, lineterminator=ending, quoting=quoting)
            for row in [("path", "domain", "label", "group"), *rows]:
                writer.writerow([row[place] for place in order])
        entries = read_manifest(path).entries
    assert [(e.path, e.domain, e.label, e.group) for e in entries] == rows


MANIFEST = 'path,domain,label,mpp\na/1.png,"Leeds, UK",tumor,0.25\nb/2.png,Graz,normal,0.5\n'


@seeded(300)
@given(damaged(MANIFEST.encode(), MANIFEST.encode("utf-16"), MANIFEST.encode("utf-16-le")))
def test_a_damaged_manifest_gives_whole_rows_or_a_sentence(content):
    with file_with(content) as path, suppress(UserError):
        entries = read_manifest(path).entries
        assert entries and all(entry.path and entry.domain and entry.label for entry in entries)


def as_geojson(ring):
    geometry = {"type": "Polygon", "coordinates": [[*ring, ring[0]]]}
    properties = {"classification": {"name": "Tumor"}}
    return json.dumps([{"type": "Feature", "geometry": geometry, "properties": properties}])


def as_asap(ring):
    points = "".join(f'<Coordinate Order="{n}" X="{x}" Y="{y}"/>' for n, (x, y) in enumerate(ring))
    annotation = f'<Annotation Type="Polygon" PartOfGroup="Tumor">{points}</Annotation>'
    return f"<ASAP_Annotations>{annotation}</ASAP_Annotations>"


def as_imagescope(ring):
    points = "".join(f'<Vertex X="{x}" Y="{y}"/>' for x, y in ring)
    layer = f'<Annotation Name="Tumor"><Region Type="0">{points}</Region></Annotation>'
    return f"<Annotations>{layer}</Annotations>"


WRITERS = (as_geojson, as_asap, as_imagescope)
coordinates = st.integers(-40, 40).map(lambda quarters: quarters / 4)


@seeded(150)
@given(st.lists(st.tuples(coordinates, coordinates), min_size=1, max_size=9))
def test_any_outline_is_the_same_valid_area_in_every_format(ring):
    outlines = [parse_annotations(write(ring).encode()).outlines[0] for write in WRITERS]
    assert {outline.name for outline in outlines} == {"Tumor"}
    assert all(outline.area.is_valid for outline in outlines)
    areas = [outline.area.area for outline in outlines]
    assert areas == pytest.approx([areas[0]] * 3)
    assert areas[0] <= np.ptp(ring, axis=0).prod() + 1e-9


@seeded(400)
@given(damaged(*(write([(0, 0), (90, 0), (90, 70), (0, 70)]).encode() for write in WRITERS)))
def test_damaged_annotations_give_valid_areas_or_a_sentence(content):
    with suppress(Unreadable):
        assert all(o.name and o.area.is_valid for o in parse_annotations(content).outlines)


def by_fit(assignment):
    return load_settings(PARAMS, [assignment])


def by_sweep(assignment):
    return parse_settings(
        parse_yaml(edit_params(PARAMS.read_text("utf-8"), parse_changes([assignment])))
    )


def answer(read, assignment):
    try:
        return read(assignment)
    except UserError:
        return None


@seeded(20)
@given(
    st.integers(1, 10**9),
    st.floats(1e-12, 1),
    st.lists(st.sampled_from(["ERM", "SD+SWAD"]), min_size=1),
)
def test_an_override_sets_its_own_value_and_no_other(steps, lr, methods):
    before = load_settings(PARAMS).model_dump(exclude={"resolution"})
    for assignment, change in [
        (f"train.steps={steps}", {"train": {**before["train"], "steps": steps}}),
        (f"+hparams.lr={lr}", {"hparams": {**before["hparams"], "lr": lr}}),
        (f"algorithms=[{','.join(methods)}]", {"algorithms": methods}),
    ]:
        assert by_fit(assignment) == by_sweep(assignment)
        assert by_fit(assignment).model_dump(exclude={"resolution"}) == before | change


SETTINGS = [
    "dataset",
    "algorithms",
    "train",
    "train.steps",
    "train.steps.x",
    "split.by",
    "search.lr",
]
SETTINGS += ["search.lr.pow10", "hparams.lr", "report.part.x", "algorithms.0", "", "a..b"]
VALUES = [b"1", b"[ERM, 2]", b"{pow10: [-5, -4]}", b"2024-01-31", b"!!int 3", b"&a [*a]", b"0x1F"]


@seeded(150)
@example("dataset", b"2024-13-01")
@example("train.steps", b"!!int x")
@example("search", b"{[a, [b]]: 1}")
@given(st.sampled_from(SETTINGS), st.sampled_from(VALUES) | damaged(*VALUES))
def test_fit_and_sweep_take_or_refuse_any_override_alike(name, value):
    assignment = f"{name}={value.decode(errors='replace')}"
    assert answer(by_fit, assignment) == answer(by_sweep, assignment)


@seeded(150)
@example(b"dataset: 2024-13-01")
@given(damaged(PARAMS.read_bytes()))
def test_a_damaged_params_file_gives_settings_or_a_sentence_that_names_it(content):
    with file_with(content) as path:
        try:
            assert load_settings(path).train.steps >= 1
        except UserError as error:
            assert path.name in str(error)


@seeded(300)
@given(st.floats(0, 1, exclude_max=True), st.sampled_from([None, 1, 8, 128, 255]))
def test_a_cut_or_altered_checkpoint_is_discarded_unless_its_state_is_intact(place, flip):
    weights = torch.arange(16.0)
    with file_with(b"") as path:
        save_checkpoint(path, {"step": 3, "weights": weights})
        content = bytearray(path.read_bytes())
        position = int(place * len(content))
        if flip:
            content[position] ^= flip
        path.write_bytes(content if flip else content[:position])
        state = load_checkpoint(path)
    assert state is None or (flip and state["step"] == 3 and state["weights"].equal(weights))
