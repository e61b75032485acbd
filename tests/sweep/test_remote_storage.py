"""One person packs HISTOPANTUM and pushes it; a colleague pulls it, or streams it."""

import fcntl
import shutil
from collections import Counter
from contextlib import contextmanager
from itertools import count, islice, product

import numpy as np
import pytest
from aiobotocore.session import AioSession
from PIL import Image
from s3fs import S3FileSystem
from sweep_support import clone_of, commit, logs, results, small_workspace

from benchmarks.s3 import KEY, SECRET, s3_server
from histodg import Study
from histodg._util.git import git
from histodg.config import StreamSettings, load_settings
from histodg.errors import UserError
from histodg.planning.specs import plan_runs
from histodg.runs.store import StoredRun
from histodg.shards.index import Location, read_description
from histodg.shards.streaming import Cache, Hold
from histodg.sweep.executor import train_runs
from histodg.workspace.catalog import stage_demo
from histodg.workspace.remote import address

pytestmark = pytest.mark.slow

STAGES = ("data/dvc.yaml:pack@histopantum", "data/dvc.yaml:normalize@histopantum-macenko")
INDEXES = ("data/index/histopantum/original", "data/index/histopantum/macenko")


def write_histopantum(folder):
    random = np.random.default_rng(0)
    organs = enumerate(("colon", "ovarian", "stomach", "uterus"))
    for (number, organ), label, case, x in product(
        organs, ("tumour", "non-tumour"), range(4), range(8)
    ):
        tint = (150, 70, 160) if label == "tumour" else (220, 140, 190)
        pixels = np.clip(random.normal(tint, 30, (16, 16, 3)), 0, 255).astype(np.uint8)
        name = f"TCGA-A{number}-400{case}-01Z-00-DX1_{512 * x}_{512 * len(label)}.jpg"
        (folder / "histopantum" / organ / label).mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels).save(folder / "histopantum" / organ / label / name)


@pytest.fixture(scope="module")
def running_server():
    with s3_server() as server:
        yield server


@pytest.fixture
def server(running_server, packer):
    running_server.downloads.clear()
    yield running_server
    running_server.fault = lambda md5: None


@pytest.fixture(scope="module")
def packer(running_server, tmp_path_factory, shell):
    """The workspace that had the raw files, with the runs that it trained on local shards."""
    folder = tmp_path_factory.mktemp("packer")
    write_histopantum(folder / "raw")
    changes = {"dataset": "histopantum", "shards.patches": 4, "algorithms": ["ERM", "Macenko"]}
    workspace = small_workspace(folder / "workspace", **changes, **{"train.steps": 16})
    add = ("histodg", "add", "histopantum", "--from", folder / "raw", "--size", "16")
    shell(*add, cwd=workspace.root)
    stage_demo(workspace)
    for command in [
        ("dvc", "repro", *STAGES, "data/dvc.yaml:simulate"),
        ("dvc", "remote", "add", "--default", "lab", f"s3://{running_server.bucket}"),
        ("dvc", "remote", "modify", "lab", "endpointurl", running_server.url),
    ]:
        shell(*command, cwd=workspace.root)
    sign_in(workspace, running_server)
    shell("dvc", "push", cwd=workspace.root)
    commit(workspace)
    shutil.rmtree(folder / "raw")
    settings = load_settings(workspace.params)
    train_runs(plan_runs(settings, workspace), settings, workspace)
    return workspace


def sign_in(workspace, server):
    (workspace.root / ".dvc" / "config.local").write_text(server.remote_settings()[1])


@pytest.fixture
def clone(packer, server, tmp_path):
    workspace = clone_of(packer, tmp_path)
    sign_in(workspace, server)
    return workspace


@pytest.fixture
def indexed(clone, packer, monkeypatch):
    """A clone that has the index, and no shards."""
    monkeypatch.setattr("histodg.workspace.remote.PATIENCE_SECONDS", 300)  # for a loaded machine
    shutil.copytree(packer.root / "data" / "index", clone.root / "data" / "index")
    return clone


def shards_of(workspace, dataset="histopantum"):
    return read_description(Location.of(workspace, dataset)).shards


def train_first_run(workspace, share=0.25, loaders=0, decoded_gb=0):
    """Without decoded patches in memory, every read reaches the stream cache."""
    settings = load_settings(workspace.params)
    capacity = share * sum(shard.bytes for shard in shards_of(workspace))
    train = settings.train.model_copy(update={"loader_workers": loaders, "cache_gb": decoded_gb})
    stream = StreamSettings(cache_gb=capacity / 1e9)
    settings = settings.model_copy(update={"train": train, "stream": stream})
    spec = plan_runs(settings, workspace)[0]
    assert spec.held_out == ["colon"]
    train_runs([spec], settings, workspace)
    return spec


def assert_same(workspace, packer, spec):
    assert results(workspace) == {spec.name: results(packer)[spec.name]}
    here, there = (StoredRun.of(w, spec.key).predictions.read_bytes() for w in (workspace, packer))
    assert here == there


def test_a_clone_pulls_one_dataset_and_trains_without_rebuilding_it(clone, packer, server, shell):
    output = shell("dvc", "repro", "--pull", cwd=clone.root)

    assert "Running stage 'data/" not in output
    assert results(clone) == results(packer)
    assert git(clone.root, "diff", "--", "data") == ""
    assert len(list(clone.shards("histopantum").rglob("*.tar"))) == len(shards_of(packer))
    assert not {d.md5 for d in server.downloads} & {s.md5 for s in shards_of(packer, "demo")}


def test_pulled_shards_leave_the_data_stages_nothing_to_do(clone, packer, shell):
    shell("dvc", "pull", *STAGES, cwd=clone.root)

    assert "Running stage 'data/" not in shell("dvc", "repro", *STAGES, cwd=clone.root)
    assert shards_of(clone) == shards_of(packer)
    assert not clone.shards("demo").exists()


def test_the_same_pipeline_streams_when_only_the_index_was_pulled(clone, packer, shell):
    shell("dvc", "pull", *INDEXES, cwd=clone.root)
    output = shell("dvc", "exp", "run", "--allow-missing", cwd=clone.root)

    assert "Running stage 'data/" not in output
    assert results(clone) == results(packer)
    assert not list(clone.root.rglob("*.tar"))


def test_a_loop_of_ones_own_reads_the_same_patches_from_the_remote(clone, packer, server):
    def read(workspace):
        pairs = Study(workspace.root).shards(
            "histopantum", "colon", variant="macenko", transform=np.asarray
        )
        return [(image.tobytes(), label) for image, label in islice(pairs, 6)]

    assert len(local := read(packer)) == 6 and not server.downloads
    assert read(clone) == local
    assert not list(clone.root.rglob("*.tar"))


def test_a_sweep_streams_and_a_missing_shard_fails_only_its_cell(clone, packer, server, shell):
    lost = shards_of(packer)[-1]
    with replaced(server, lost, None):
        output = shell("histodg", "sweep", cwd=clone.root, fails=True)

    assert f"The shard histopantum/original/{lost.path} is missing from the remote" in output
    assert results(clone) == {n: r for n, r in results(packer).items() if "/Macenko/" in n}
    assert not list(clone.root.rglob("*.tar"))
    everything = [output, *logs(clone), git(clone.root, "log", "--all", "--patch")]
    assert not [text for text in everything if KEY in text or SECRET in text]


@pytest.mark.parametrize(("share", "loaders"), [(0.25, 2), (0.05, 2), (0, 0)])
def test_any_cache_gives_the_same_result_and_keeps_its_bound(
    indexed, packer, server, share, loaders
):
    sizes = [0]

    def measure(md5):
        folder = indexed.local / "stream"
        with Hold(folder / "lock", fcntl.LOCK_EX):
            sizes.append(sum(path.stat().st_size for path in folder.iterdir()))

    server.fault = measure
    assert_same(indexed, packer, train_first_run(indexed, share, loaders))
    capacity = share * sum(shard.bytes for shard in shards_of(packer))
    assert capacity / 2 <= max(sizes) <= capacity


def test_validation_patches_are_fetched_once_a_run(indexed, packer, server):
    train_first_run(indexed)

    fetches = Counter(download.md5 for download in server.downloads)
    # Of eight checkpoints: once for validation, and once in each of two epochs.
    assert max(fetches[s.md5] for s in shards_of(packer) if s.domain != "colon") <= 3


def test_patches_that_are_kept_decoded_are_not_fetched_again(indexed, packer, server):
    assert_same(indexed, packer, train_first_run(indexed, decoded_gb=1))

    # In bytes, since a shard for which the cache has no room is read a patch at a time.
    for shard in shards_of(packer):
        fetched = sum(download.bytes for download in server.downloads if download.md5 == shard.md5)
        passes = 1 if shard.domain == "colon" else 2  # for validation, and for the first epoch
        assert 0 < fetched <= passes * shard.bytes


def test_a_cache_that_holds_the_dataset_fetches_each_shard_once(indexed, packer, server):
    train_first_run(indexed, share=1)
    assert Counter(d.md5 for d in server.downloads) == Counter(s.md5 for s in shards_of(packer))


def test_parallel_downloads_share_their_client(indexed, server, monkeypatch):
    clients, create = [], AioSession.create_client
    monkeypatch.setattr(
        AioSession, "create_client", lambda *a, **k: clients.append(a) or create(*a, **k)
    )
    S3FileSystem.clear_instance_cache()
    train_first_run(indexed, share=1)
    assert len(clients) in (1, 2)  # s3fs may replace its first before it sends anything


def test_dropped_connections_and_a_spoilt_cache_are_survived(indexed, packer, server, capsys):
    requests = count()
    server.fault = lambda md5: "drop" if next(requests) % 16 == 0 else None
    spec = train_first_run(indexed, share=1)
    assert_same(indexed, packer, spec)
    assert "did not arrive" in capsys.readouterr().err

    server.fault = lambda md5: None
    shutil.rmtree(indexed.local / "runs")
    for entry in sorted(indexed.local.glob("stream/*.data"))[::8]:
        entry.write_bytes(bytes(entry.stat().st_size))
    assert_same(indexed, packer, train_first_run(indexed, share=1))


@contextmanager
def replaced(server, shard, change):
    place = {"Bucket": server.bucket, "Key": address(shard.md5)}
    whole = server.client.get_object(**place)["Body"].read()
    if change:
        server.client.put_object(**place, Body=change(whole))
    else:
        server.client.delete_object(**place)
    try:
        yield
    finally:
        server.client.put_object(**place, Body=whole)


@pytest.mark.parametrize("share", [0.25, 0])
@pytest.mark.parametrize(
    ("change", "verdict"),
    [(None, "missing"), (lambda b: b[::-1], "damaged"), (lambda b: b[:100], "damaged")],
)
def test_a_missing_or_damaged_shard_is_named(indexed, packer, server, change, verdict, share):
    shard = shards_of(packer)[16]
    with replaced(server, shard, change), pytest.raises(UserError) as error:
        train_first_run(indexed, share)
    assert f"histopantum/original/{shard.path} is {verdict}" in str(error.value)
    assert not results(indexed)


def test_a_remote_that_is_cut_ends_in_an_error_and_the_run_resumes(
    indexed, packer, server, monkeypatch, capsys
):
    monkeypatch.setattr("histodg.workspace.remote.PATIENCE_SECONDS", 1)
    server.fault = lambda md5: "drop" if any(indexed.local.glob("runs/*/checkpoint.pt")) else None
    with pytest.raises(UserError, match=r"The shard .* the remote 'lab' has failed"):
        train_first_run(indexed)

    server.fault = lambda md5: None
    assert_same(indexed, packer, train_first_run(indexed))
    assert "resuming at step" in capsys.readouterr().err


def test_refused_credentials_are_reported_and_not_shown(indexed, server, capsys):
    server.fault = lambda md5: "deny"
    with pytest.raises(UserError, match="refuses access") as error:
        train_first_run(indexed)
    assert KEY not in f"{error.value}{capsys.readouterr()}"


def test_the_cache_evicts_only_what_nobody_holds(tmp_path):
    cache, holds = Cache(tmp_path, 30), {}
    for name in "abc":
        holds[name] = cache.hold(name, 10)
        with cache.filling(name) as file:
            file.write(name.encode() * 10)
    assert cache.hold("d", 10) is None

    holds["b"].release()
    with cache.hold("d", 10):
        assert [cache.read(name, 0, 2) for name in "abcd"] == [b"aa", None, b"cc", None]
    holds["a"].release()
    holds["c"].release()
