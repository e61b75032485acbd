"""Datasets that release 0.1.0 read wrongly, and that must be added and packed again.

A fingerprint does not say which release wrote it, or every dataset would be packed again. So the
raw files are examined once on each machine, and a marker remembers that they were read rightly.
"""

from contextlib import suppress

from histodg._util.files import write_text
from histodg._util.progress import say
from histodg.dataset import SMALL_SUFFIX
from histodg.errors import DamagedFile, UserError
from histodg.sources.entry import bullets
from histodg.sources.fingerprint import Source
from histodg.sources.listing import Listing, verified_marker
from histodg.workspace import Workspace


def require_read_correctly(workspace: Workspace, name: str) -> None:
    """Refuse a dataset, or its small version, whose shards have wrong labels, groups or pixels."""
    name = name.removesuffix(SMALL_SUFFIX)
    if not workspace.source(name).is_file():
        return
    if faults := _faults(workspace, Source.read(workspace.source(name))):
        raise UserError(
            f"{_explained(name, faults)}Run `histodg add {name} SOURCE` again with the options "
            f"that it had (data/sources/{name}.json records them), then `histodg inspect {name}`."
        )


def warn_if_misread(workspace: Workspace, new: Source) -> None:
    """Say why the shards will change, before `new` replaces the dataset's fingerprint."""
    name = new.info.name
    with suppress(FileNotFoundError, DamagedFile):
        old = Source.read(workspace.source(name))
        if old.without_names() != new.without_names() and (faults := _faults(workspace, old)):
            say(
                f"warning: {_explained(name, faults)}`histodg inspect {name}` or the next sweep "
                "packs it. Do not rely on earlier results on it."
            )


def _explained(name: str, faults: list[str]) -> str:
    return f"An earlier histodg misread {name}, so it must be packed again:{bullets(faults, 10)}"


def _faults(workspace: Workspace, source: Source) -> list[str]:
    marker = verified_marker(workspace, source)
    if source.corrections or source.info.kind != "patches" or marker.exists():
        return []
    from histodg.migrations.misread_datasets import faults_in_files, faults_in_fingerprint

    if faults := faults_in_fingerprint(source):
        return faults
    try:
        listing = Listing.open(workspace, source)
    except UserError:  # the raw files are on another machine
        return []
    if not (faults := faults_in_files(listing)):
        with suppress(OSError):  # a read-only workspace is examined each time
            write_text(marker, "")
    return faults
