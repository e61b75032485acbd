"""Bags in shards: what is written comes back, whole or in part, and damage is noticed."""

import pickle

import numpy as np
import pytest
from webdataset import WebDataset

from histodg.dataset import Bag, DatasetInfo
from histodg.errors import UserError
from histodg.shards import bags
from histodg.shards.bags import BagReader, BagSample, write_bags
from histodg.shards.index import Location, read_index
from histodg.shards.streaming import Cache, StreamingReader

INFO = DatasetInfo(
    name="b", domains=["a", "b"], classes=["x", "y"], positive="y", size=0, kind="bags", width=64
)


def samples(rows=(1, 40, 300, 7, 9000, 12)):
    random = np.random.default_rng(0)
    for n, count in enumerate(rows):
        features = random.normal(size=(count, 64)).astype("f4" if n % 2 else "f2")
        coords = random.integers(0, 200_000, (count, 2)).astype("f4")
        bag = Bag(features, coords, 256.0, "um", (9, 8)) if n % 3 else Bag(features)
        yield BagSample(f"k{n}", "ab"[n >= 3], n % 2, f"p{n}", f"s{n}.h5", bag)


@pytest.fixture
def index(tmp_path):
    location = Location(tmp_path / "shards", tmp_path / "index")
    write_bags(location, INFO, samples())
    return read_index(location)


def test_a_description_of_patches_does_not_mention_bags():
    info = DatasetInfo(name="p", domains=[], classes=[], positive=None, size=8)
    assert not {"kind", "width", "encoder", "tiling"} & set(info.model_dump())


def test_bags_come_back_whole_and_in_part(index):
    reader = pickle.loads(pickle.dumps(BagReader(index)))
    for row, sample in enumerate(samples()):
        bag, read = sample.bag, reader.read(row)
        assert read.features.dtype == bag.features.dtype
        assert np.array_equal(read.features, bag.features)
        assert (read.tile, read.unit, read.slide_size) == (bag.tile, bag.unit, bag.slide_size)
        chosen = np.random.default_rng(row).integers(0, reader.sizes[row], 5)
        part = reader.read(row, chosen)
        assert np.array_equal(part.features, bag.features[chosen])
        assert part.features.flags.writeable and read.features.flags.writeable
        assert part.coords is bag.coords or np.array_equal(part.coords, bag.coords[chosen])


def test_a_part_is_checked_without_reading_the_rest(index):
    row = index.patches.iloc[4]
    with (index.location.shards / "b" / "000000.tar").open("r+b") as file:
        file.seek(row.offset + row.features_at + 100 * 128)
        file.write(b"spoilt")
    reader = BagReader(index)
    assert len(reader.read(4, np.array([99, 101])).features) == 2
    for rows in (np.array([3, 100]), None):
        with pytest.raises(UserError, match=r"000000\.tar is damaged"):
            reader.read(4, rows)


def test_shards_end_by_bytes_and_by_count(tmp_path, monkeypatch):
    monkeypatch.setattr(bags, "SHARD_BYTES", 500_000)
    written = write_bags(Location(tmp_path / "s", tmp_path / "i"), INFO, samples(), most=2)
    assert [s.patches for s in written.shards] == [2, 1, 2, 1]
    written = write_bags(Location(tmp_path / "s", tmp_path / "i"), INFO, samples())
    assert [s.patches for s in written.shards] == [3, 2, 1]


def test_labels_change_no_shard_and_the_fingerprint_is_the_released_one(tmp_path, monkeypatch):
    monkeypatch.setattr(bags, "SHARD_BYTES", 500_000)
    location = Location(tmp_path / "s", tmp_path / "i")
    written = write_bags(location, INFO, samples(), most=2)
    other = write_bags(location, INFO, (s._replace(label=1 - s.label) for s in samples()), most=2)
    assert written.shards == other.shards
    assert other.fingerprint != written.fingerprint == "ad36f57aaa81bbf9"


def test_stock_webdataset_reads_them(index):
    shard = str(index.location.shards / "a" / "000000.tar")
    read = list(WebDataset(shard, shardshuffle=False).decode())
    assert [sample["json"]["group"] for sample in read] == ["p0", "p1", "p2"]
    assert np.array_equal(read[1]["features.npy"], list(samples())[1].bag.features)


def test_a_streamed_bag_is_fetched_once(index, tmp_path):
    class Remote:
        name, requests = "test", 0

        def connect(self):
            pass

        def read(self, md5, start, stop, *_):
            self.requests += 1
            (shard,) = (s for s in index.description.shards if s.md5 == md5)
            return (index.location.shards / shard.path).read_bytes()[start:stop]

    remote, expected = Remote(), list(samples())[4].bag.features
    reader = BagReader(index, StreamingReader(index, {0, 1}, remote, Cache(tmp_path / "c", 10**7)))
    for rows in (np.array([5, 1]), np.array([8999]), None):
        assert np.array_equal(
            reader.read(4, rows).features, expected if rows is None else expected[rows]
        )
    assert remote.requests == 1
