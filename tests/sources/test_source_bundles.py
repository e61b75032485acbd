"""Parquet, HDF5 and WebDataset files, in the forms that their publishers use."""

import gzip
import io
import json
import tarfile

import h5py
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import webdataset
from PIL import Image
from source_helpers import add, pack, refusal, save, shard_hashes, stained, write_table

from histodg.errors import UserError
from histodg.sources import limits
from histodg.sources.bundles import parquet
from histodg.sources.images import encode_png

CLASSES = ["normal", "tumor"]
SAMPLES = [(n, "train" if n < 6 else "test", n % 2, f"slide{n // 2}") for n in range(10)]
"""Each patch's number, domain, class and group."""


def png(number):
    return encode_png(Image.fromarray(stained(number)))


@pytest.fixture
def tidy(workspace, tmp_path):
    """The shards of the same patches as loose files."""
    rows = []
    for number, domain, label, group in SAMPLES:
        save(tmp_path / "tidy" / f"{number}.png", stained(number))
        rows.append([f"{number}.png", domain, CLASSES[label], group])
    add("tidy", write_table(tmp_path / "tidy" / "m.csv", rows))
    return shard_hashes("tidy")


def write_parquet(path, columns, classes=None, **options):
    features = {"label": {"names": classes, "_type": "ClassLabel"}} if classes else {}
    metadata = {"huggingface": json.dumps({"info": {"features": features}})}
    path.parent.mkdir(parents=True, exist_ok=True)
    pq.write_table(pa.table(columns, metadata=metadata), path, **options)
    return path


def write_hub(folder, image=png):
    for split, classes in (("train", CLASSES), ("test", CLASSES[::-1])):
        own = [sample for sample in SAMPLES if sample[1] == split]
        columns = {
            "image": [{"bytes": image(n), "path": f"{n}.png" if n % 3 else None} for n, *_ in own],
            "label": [classes.index(CLASSES[label]) for _, _, label, _ in own],
            "medical_center": [split] * len(own),
            "slide_id": [group for *_, group in own],
        }
        file = folder / "data" / f"{split}-00000-of-00001.parquet"
        write_parquet(file, columns, classes, row_group_size=4)
    (folder / "README.md").write_text("A card")
    return folder


def write_pcam(folder, gzipped=False):
    folder.mkdir(exist_ok=True)
    for split in ("train", "test"):
        own = [sample for sample in SAMPLES if sample[1] == split]
        stem = f"camelyonpatch_level_2_split_{split}"
        labels = np.array([label for _, _, label, _ in own], np.uint8).reshape(-1, 1, 1, 1)
        for name, array in (("x", np.stack([stained(n) for n, *_ in own])), ("y", labels)):
            with h5py.File(file := folder / f"{stem}_{name}.h5", "w") as arrays:
                arrays[name] = array
            if gzipped:
                file.with_suffix(".h5.gz").write_bytes(gzip.compress(file.read_bytes()))
                file.unlink()
        rows = [[row, 0, 0, True, bool(s[2]), s[3]] for row, s in enumerate(own)]
        header = ["", "coord_y", "coord_x", "tumor_patch", "center_tumor_patch", "wsi"]
        write_table(folder / f"{stem}_meta.csv", rows, header)
    return folder


def write_tar(path, samples=SAMPLES):
    path.parent.mkdir(exist_ok=True)
    with webdataset.TarWriter(str(path)) as writer:
        for number, domain, label, group in samples:
            about = {"meta": {"lab": domain}, "patient": group, "embedding": [0.5, 1]}
            writer.write(
                {"__key__": f"a/{number}", "png": png(number), "cls": label, "json": about}
            )
    return path


NAMES = ["--map", "0=normal", "--map", "1=tumor"]
BY_SPLIT = ["--column", "domain=__split__", *NAMES]
BY_LAB = ["--column", "domain=meta.lab", *NAMES]


@pytest.mark.slow
def test_parquet_with_each_files_own_class_names(tidy, workspace, tmp_path):
    hub = write_hub(tmp_path / "hub")
    source = add("mine", hub)
    assert shard_hashes("mine") == tidy
    assert add("mine", hub / "data" / "*.parquet") == source
    assert not (workspace.local / "unpacked").exists()


@pytest.mark.slow
@pytest.mark.parametrize("gzipped", [False, True])
def test_patchcamelyon(tidy, workspace, tmp_path, gzipped):
    folder = write_pcam(tmp_path / "pcam", gzipped)
    assert "--column domain=__split__" in refusal("mine", folder)
    add("mine", folder, *BY_SPLIT)
    assert shard_hashes("mine") == tidy
    assert "camelyonpatch_level_2_split_test_x.h5/1" in set(pack("mine").patches.origin)


@pytest.mark.slow
def test_webdataset(tidy, workspace, tmp_path):
    write_tar(tmp_path / "wds" / "0.tar", SAMPLES[::2])
    write_tar(tmp_path / "wds" / "1.tar.gz", SAMPLES[1::2])
    for source in (tmp_path / "wds", write_tar(tmp_path / "one.tar")):
        add("mine", source, *BY_LAB)
        assert shard_hashes("mine") == tidy
    assert not (workspace.local / "unpacked").exists()
    add("own", workspace.shards("tidy"))
    assert shard_hashes("own") == tidy


def test_camelyon17_from_its_parquet_mirror(workspace, tmp_path):
    columns = {
        "image": [{"bytes": png(n), "path": None} for n in range(4)],
        "label": [0, 1, 0, 1],
        "center": [0, 0, 1, 1],
        "patient": [4, 4, 61, 61],
    }
    write_parquet(tmp_path / "hub" / "data" / "train.parquet", columns, ["non-tumor", "tumor"])
    source = add("camelyon17", "--from", tmp_path / "hub")
    assert source.counts == {f"center_{n}": {"non_tumor": 1, "tumor": 1} for n in (0, 3)}
    assert set(pack("camelyon17").patches.group) == {"patient_004", "patient_061"}


@pytest.mark.slow
def test_bad_images_are_named_by_row_and_changes_are_noticed(workspace, tmp_path):
    hub = write_hub(tmp_path / "hub", lambda n: {1: None, 2: png(2)[:-12]}.get(n, png(n)))
    message = refusal("mine", hub)
    assert "row 2, data/train-00000-of-00001.parquet/1.png: no image" in message
    assert "2.png: damaged (it is cut off)" in message
    assert add("mine", hub, "--skip-unreadable").left_out == 2
    assert len(pack("mine").patches) == 8
    write_hub(hub, lambda n: png(n + (n == 7)))
    with pytest.raises(UserError, match=r"test-00000-of-00001\.parquet has changed in row 2"):
        pack("mine")


def test_unlabelled_rows_and_two_images(workspace, tmp_path):
    columns = {"image": [png(0)], "mask": [png(1)], "label": [-1], "site": ["a"]}
    file = write_parquet(tmp_path / "a.parquet", columns, CLASSES)
    assert "--column path=image" in refusal("mine", file)
    assert "row 1: no label" in refusal("mine", file, "--column", "path=image")


def test_companions_that_do_not_match(workspace, tmp_path):
    folder = write_pcam(tmp_path / "pcam")
    assert "ends in _x.h5" in refusal("mine", next(folder.glob("*_y.h5")))
    meta = next(folder.glob("*test_meta.csv"))
    meta.write_text("".join(meta.read_text().splitlines(keepends=True)[:-1]))
    assert f"{meta} has 3 rows" in refusal("mine", folder, *BY_SPLIT)


@pytest.mark.slow
def test_a_reordered_index_is_not_taken_for_the_patches_numbers(tidy, workspace, tmp_path):
    meta = next(write_pcam(tmp_path / "pcam").glob("*test_meta.csv"))
    header, *lines = meta.read_text().splitlines()

    def numbered(*numbers):
        rows = [f"{number}{line[1:]}" for number, line in zip(numbers, lines, strict=True)]
        meta.write_text("\n".join([header, *rows]))
        return "mine", meta.parent, *BY_SPLIT

    assert "not in the order of its first column" in refusal(*numbered(2, 0, 3, 1))
    add(*numbered(70, 5, 31, 8))  # a sample of a larger table
    assert shard_hashes("mine") == tidy


def test_cut_files(workspace, tmp_path):
    with tarfile.open(tar := write_tar(tmp_path / "a.tar")) as archive:
        between_samples = archive.getmembers()[-3].offset
    cases = [
        (next(write_hub(tmp_path / "hub").rglob("*.parquet")), 2000, []),
        (next(write_pcam(tmp_path / "pcam").glob("*_x.h5")), 3000, BY_SPLIT),
        (tar, between_samples, BY_LAB),
    ]
    for file, length, options in cases:
        file.write_bytes(file.read_bytes()[:length])
        assert f"{file} is damaged" in refusal("mine", file, *options)


def test_limits(workspace, tmp_path, monkeypatch):
    zeros = bytes(limits.ARCHIVE_ALLOWANCE + 1)
    write_parquet(tmp_path / "a.parquet", {"image": [zeros]}, compression="zstd")
    with h5py.File(tmp_path / "a.h5", "w") as arrays:
        arrays.create_dataset("x", (1000, 96, 96, 3), "uint8", compression="gzip")
    (tmp_path / "b.h5.gz").write_bytes(gzip.compress(zeros))
    with tarfile.open(tmp_path / "a.tar.gz", "w:gz") as archive:
        member = tarfile.TarInfo("0.png")
        member.size = len(zeros)
        archive.addfile(member, io.BytesIO(zeros))
    for name in ("a.parquet", "a.h5", "b.h5.gz", "a.tar.gz"):
        assert "100 times its size" in refusal("mine", tmp_path / name)
    monkeypatch.setattr(limits, "ARCHIVE_MEMBERS", 3)
    for source in (write_hub(tmp_path / "hub"), write_pcam(tmp_path / "pcam")):
        assert "limit of 3 rows" in refusal("mine", source)


def test_hdf5_links_to_other_files_are_not_followed(workspace, tmp_path):
    other = next(write_pcam(tmp_path / "pcam").glob("*_x.h5"))
    with h5py.File(tmp_path / "a.h5", "w") as arrays:
        arrays["x"] = h5py.ExternalLink(str(other), "x")
    assert "It holds no array" in refusal("mine", tmp_path / "a.h5")


def test_one_large_row_group_is_read_in_pieces(tmp_path):
    random = np.random.default_rng(0)
    images = [{"bytes": random.bytes(20_000), "path": None} for _ in range(2000)]
    file = write_parquet(tmp_path / "a.parquet", {"image": images}, write_batch_size=16)
    before = pa.total_allocated_bytes()
    held = [pa.total_allocated_bytes() for _ in parquet.images(file, "image", range(1, 2001))]
    held += [pa.total_allocated_bytes() for _ in parquet.rows(file)]
    assert len(held) == 4001 and max(held) - before < file.stat().st_size / 4


def write_members(path, members):
    with tarfile.open(path, "w") as archive:
        for name, content in members:
            member = tarfile.TarInfo(name)
            member.size = len(content)
            archive.addfile(member, io.BytesIO(content))
    return path


def described(key, image="png"):
    """Each sample's image and JSON, under the key that `key` makes of its number."""
    for number, domain, label, group in SAMPLES:
        about = {"site": domain, "label": CLASSES[label], "patient": group}
        yield f"{key(number)}.{image}", png(number)
        yield f"{key(number)}.json", json.dumps(about).encode()


@pytest.mark.slow
def test_keys_with_dots_and_extensions_of_two_parts(tidy, tmp_path):
    dotted = list(described(lambda number: f"case{number // 5}.svs_{number % 5}_0"))
    for members in (dotted, described(str, "input.png")):
        add("mine", write_members(tmp_path / "a.tar", members))
        assert shard_hashes("mine") == tidy
    assert "first dot" in refusal("other", write_members(tmp_path / "a.tar", dotted[1:]))


def test_a_tar_whose_samples_lie_apart_is_refused(workspace, tmp_path):
    members = list(described(str))
    tar = write_members(tmp_path / "a.tar", members[::2] + members[1::2])
    assert "tar --sort=name" in refusal("mine", tar)


def test_a_label_with_an_extension_of_two_parts_is_offered(workspace, tmp_path):
    members = [("0.input.png", png(0)), ("0.output.cls", b"1")]
    assert "output.cls" in refusal("mine", write_members(tmp_path / "a.tar", members))


def test_parquet_that_only_names_its_images_is_a_manifest(workspace, tmp_path):
    for number, *_ in SAMPLES:
        save(tmp_path / f"{number}.png", stained(number))
    kind = pa.struct([("bytes", pa.binary()), ("path", pa.string())])
    columns = {
        "image": pa.array([{"path": f"{number}.png"} for number, *_ in SAMPLES], kind),
        "site": [domain for _, domain, *_ in SAMPLES],
        "label": [label for _, _, label, _ in SAMPLES],
    }
    source = add("mine", write_parquet(tmp_path / "a.parquet", columns, CLASSES))
    assert source.counts == {"test": {"normal": 2, "tumor": 2}, "train": {"normal": 3, "tumor": 3}}


def write_arrays(path, first=0, **arrays):
    path.parent.mkdir(exist_ok=True)
    with h5py.File(path, "w") as file:
        file["imgs"] = np.stack([stained(first + number) for number in range(4)])
        file.update(arrays)
    return path


@pytest.mark.parametrize(
    "arrays",
    [
        {"y": [0, 1, 1, 1]},
        {"x": [0, 256, 0, 256], "y": [0, 0, 256, 256], "label": [0, 1, 1, 1]},
        {"labels": np.eye(2)[[0, 1, 1, 1]]},
    ],
)
def test_hdf5_labels_and_file_names_with_dots(workspace, tmp_path, arrays):
    for number in range(2):
        write_arrays(tmp_path / "h5" / f"H20.{number}.h5", 4 * number, **arrays)
    source = add("mine", tmp_path / "h5", "--column", "domain=__file__")
    assert source.counts == {f"H20.{number}": {"0": 1, "1": 3} for number in range(2)}


def test_hdf5_with_two_possible_labels_or_with_groups_is_refused(workspace, tmp_path):
    file = write_arrays(tmp_path / "a.h5", y=[0, 0, 1, 1], label=[0, 1, 1, 1])
    assert "--column label=y or --column label=label" in refusal("mine", file)
    with h5py.File(file, "w") as arrays:
        arrays["north/imgs"] = np.stack([stained(0)])
    assert "inside the groups north" in refusal("mine", file)
