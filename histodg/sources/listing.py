"""Where a dataset's raw files lie on this machine, and their hashes. Ignored by git."""

import csv
import io
import json
import os
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, fields
from pathlib import Path

from histodg._util.files import atomic_directory, digest, slug, write_text
from histodg._util.progress import counted
from histodg._util.stored import Stored
from histodg.errors import UserError
from histodg.sources.entry import Entry, bullets
from histodg.sources.fingerprint import Source, content_digest
from histodg.sources.images import Unreadable, read_file, sha256
from histodg.sources.names import tidy
from histodg.workspace import Workspace

_FIELDS = [field.name for field in fields(Entry)]


class _Root(Stored):
    format: int = 1
    folder: str
    """Relative to the workspace if it lies within, so that the two can move together."""


def _folder(workspace: Workspace, source: Source) -> Path:
    # One listing a digest: an older commit's fingerprint still finds its own.
    return workspace.local / "sources" / source.info.name / source.digest


def verified_marker(workspace: Workspace, source: Source) -> Path:
    """A file that exists once this very fingerprint is known to come from a right reading."""
    folder = workspace.local / "sources" / source.info.name / "verified"
    return folder / digest(source.without_names().model_dump(mode="json"))


def left_out_file(workspace: Workspace, name: str) -> Path:
    """Returns the path of the table of the files and rows that `add` left out of a dataset."""
    return workspace.local / "sources" / name / "left-out.csv"


def count_left_out(workspace: Workspace, source: Source) -> int:
    """Counts what `add` left out. Only its own machine knows what was left out on purpose."""
    table = left_out_file(workspace, source.info.name)
    if not table.is_file():
        return source.left_out + len(source.skipped)
    return len(list(csv.reader(io.StringIO(table.read_text("utf-8"))))) - 1


def write_fingerprint(workspace: Workspace, source: Source) -> None:
    """Writes the fingerprint for git, and keeps the names of what was left out on this machine."""
    write_left_out(workspace, source)
    source.without_names().write(workspace.source(source.info.name))


def write_left_out(workspace: Workspace, source: Source) -> None:
    table = left_out_file(workspace, source.info.name)
    if source.skipped:
        text = io.StringIO()
        csv.writer(text, lineterminator="\n").writerows(
            [("sample", "reason"), *source.skipped.items()]
        )
        write_text(table, text.getvalue())
    else:
        table.unlink(missing_ok=True)


def origin(path: str) -> str:
    """A raw file's name as others may see it, without this machine's folders."""
    return tidy("/".join(path.split("/")[-3:]) if path.startswith("/") else path)


def write_listing(
    workspace: Workspace, source: Source, root: Path, entries: Sequence[Entry]
) -> None:
    by_domain = defaultdict(list)
    for entry in entries:
        by_domain[entry.domain].append(entry)
    root = root.resolve()
    if root.is_relative_to(workspace.main):
        root = root.relative_to(workspace.main)
    with atomic_directory(_folder(workspace, source)) as folder:
        _Root(folder=os.fspath(root)).write(folder / "root.json")
        for domain, members in by_domain.items():
            with (folder / f"{slug(domain)}.jsonl").open("w", encoding="ascii") as file:
                for entry in members:
                    line = {name: value for name in _FIELDS if (value := getattr(entry, name))}
                    file.write(json.dumps(line) + "\n")
    write_text(verified_marker(workspace, source), "")


@dataclass(frozen=True)
class Listing:
    """Small enough to send to a worker, which reads its own domain's lines."""

    source: Source
    folder: Path
    root: Path

    @classmethod
    def open(cls, workspace: Workspace, source: Source, complete: bool = True) -> "Listing":
        """The listing that belongs to a fingerprint. If `complete`, all its files must be there."""
        folder = _folder(workspace, source)
        if not (folder / "root.json").is_file():
            raise _absent(source, "were not added on this machine. ")
        listing = cls(source, folder, workspace.main / _Root.read(folder / "root.json").folder)
        try:
            intact = content_digest(listing.entries()) == source.digest
        except (FileNotFoundError, ValueError, TypeError):
            intact = False
        if not intact:
            raise _absent(source, f"are listed in {folder}, which is damaged. ")
        missing = dict.fromkeys(
            path
            for entry in listing.entries()
            for path in (entry.path, entry.annotation)
            if path and not os.path.exists(os.path.join(listing.root, path))  # noqa: PTH110, PTH118
        )
        if missing and complete:
            lacks = f"{listing.root} lacks {counted(len(missing), 'file')}"
            raise _absent(source, f"are not all here. {lacks}:{bullets(list(missing), 5)}")
        return listing

    def entries(self, domain: str | None = None) -> Iterator[Entry]:
        for name in self.source.info.domains if domain is None else [domain]:
            with (self.folder / f"{slug(name)}.jsonl").open(encoding="ascii") as file:
                for line in file:
                    yield Entry(**json.loads(line))

    def read(self, path: str, expected: str, most_bytes: int) -> bytes:
        """A raw file's content, if it is what `histodg add` saw."""
        try:
            content = read_file(self.root / path, most_bytes)
        except Unreadable as reason:
            raise self.changed(path, f"cannot be read ({reason})") from None
        if sha256(content) != expected:
            raise self.changed(path, "has changed")
        return content

    def changed(self, path: str, how: str) -> UserError:
        name = self.source.info.name
        return UserError(
            f"{self.root / path} {how} since `histodg add {name}`. Restore it, or run "
            f"`histodg add {name}` again to take in the change."
        )


def _absent(source: Source, how: str) -> UserError:
    name = source.info.name
    if source.kind == "labelled_slides":  # whose shards hold no pixels
        return UserError(
            f"The slides of {name} {how}Run `histodg add {name} SOURCE` again with the slides' "
            "present place."
        )
    return UserError(
        f"The raw files of {name} {how}Fetch its shards with `dvc pull data/shards/{name}/original "
        f"data/index/{name}/original` or `dvc repro --pull`, or run `histodg add {name} SOURCE` "
        "again with the files' present place."
    )
