"""Bytes that one streamed run fetches from an S3 server on 127.0.0.1, counted by the server.

The dataset has the shape of HISTOPANTUM at a sixteenth of its size: 4 domains of 35 shards, with 62
patches a shard and batches of 2 in place of 1,000 and 32. The run reads what the protocol's run
reads, through the same code: 5,000 batches, the validation patches at 25 checkpoints, and the
held-out domain three times. No network is trained, since that has no bearing on what is read.
"""

import argparse
import os
import shutil
import tempfile
from collections import deque
from contextlib import closing
from itertools import islice
from pathlib import Path

import numpy as np

from benchmarks.s3 import Server, s3_server
from histodg._util.images import encode
from histodg.algorithms.distributed import World
from histodg.config import parse_settings
from histodg.dataset import DatasetInfo
from histodg.planning.specs import plan_runs
from histodg.shards.index import STAIN_COLUMNS, Description, Location, read_index
from histodg.shards.reader import Rows
from histodg.shards.streaming import open_or_stream
from histodg.shards.writer import Sample, Written, write_shard, write_variant
from histodg.training.evaluation import GROUP_SIZE
from histodg.training.patches.rows import PatchRows
from histodg.workspace import Workspace
from histodg.workspace.remote import address
from histodg.workspace.template import create_workspace

SHARDS, PATCHES, BATCH, SIDE = 35, 62, 2, 64
INFO = DatasetInfo(
    name="noise", domains=list("abcd"), classes=["normal", "tumor"], positive="tumor", size=SIDE
)


def pack_noise(workspace: Workspace) -> Description:
    random, no_stain = np.random.default_rng(0), np.full(len(STAIN_COLUMNS), np.nan, np.float32)

    def write(folder: Path, domain: str, number: int) -> Written:
        images = random.integers(0, 256, (PATCHES, SIDE, SIDE, 3), np.uint8)
        samples = (
            Sample(f"{domain}{number}-{n}", encode(image), n % 2, "", "", no_stain)
            for n, image in enumerate(images)
        )
        return write_shard(folder, domain, number, INFO, samples)

    return write_variant(
        Location.of(workspace, INFO.name),
        INFO,
        lambda folder: [write(folder, d, n) for d in INFO.domains for n in range(SHARDS)],
    )


def move_to_remote(workspace: Workspace, description: Description, server: Server) -> None:
    folder = workspace.shards(INFO.name)
    for shard in description.shards:
        body = (folder / shard.path).read_bytes()
        server.client.put_object(Bucket=server.bucket, Key=address(shard.md5), Body=body)
    shutil.rmtree(folder)
    for name, text in zip(("config", "config.local"), server.remote_settings(), strict=True):
        with (workspace.root / ".dvc" / name).open("a") as file:
            file.write(text)


def read_as_a_run_does(workspace: Workspace, cache_bytes: float, steps: int) -> int:
    """Returns the bytes of all the patches that it read."""
    settings = parse_settings(
        {
            "dataset": INFO.name,
            "split": {"by": "patch"},
            "train": {"backbone": "tiny", "steps": steps},
            "hparams": {"batch_size": BATCH},
            "stream": {"cache_gb": cache_bytes / 1e9},
        }
    )
    spec, index = plan_runs(settings, workspace)[0], read_index(Location.of(workspace, INFO.name))
    with closing(open_or_stream(index, workspace, settings.stream)) as reader:
        data = PatchRows(spec, index, reader, None, World(), 0)

        def score(domains: list[Rows]) -> int:
            # Smaller groups keep the reader's look-ahead in proportion too.
            size = GROUP_SIZE * BATCH // 32
            groups = [rows[n : n + size] for rows in domains for n in range(0, len(rows), size)]
            return sum(len(pixels) for pixels in data.unaugmented(groups))

        batches, patches = data.batches(range(steps)), steps * BATCH * len(spec.training_domains)
        for _ in range(0, steps, spec.protocol.eval_every):
            deque(islice(batches, spec.protocol.eval_every), maxlen=0)
            patches += score([data.validation_rows(domain) for domain in spec.training_domains])
        deque(batches, maxlen=0)
        patches += sum(score([data.rows[spec.held_out[0]]]) for _ in range(3))
    return round(patches * float(index.patches["size"].mean()))


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--share", type=float, default=0.25, help="the cache, of the dataset")
    parser.add_argument("--steps", type=int, default=5000)
    options = parser.parse_args()
    os.environ["AWS_EC2_METADATA_DISABLED"] = "true"
    with tempfile.TemporaryDirectory() as folder, s3_server() as server:
        workspace = create_workspace(Path(folder, "workspace"))
        description = pack_noise(workspace)
        move_to_remote(workspace, description, server)
        dataset = sum(shard.bytes for shard in description.shards)
        read = read_as_a_run_does(workspace, options.share * dataset, options.steps)
        cached = sum(path.stat().st_size for path in (workspace.local / "stream").iterdir())
        fetched = sum(download.bytes for download in server.downloads)
    for name, size in [
        ("dataset, as `dvc pull` fetches it", dataset),
        ("cache, at the end", cached),
        ("patches read", read),
        (f"fetched, in {len(server.downloads):,} requests", fetched),
    ]:
        print(f"{name:36}{size / 1e6:8.1f} MB {size / dataset:6.2f} × the dataset")


if __name__ == "__main__":
    main()
