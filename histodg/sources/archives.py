"""Reading and unpacking zip, tar and gzip files: plain files only, and within limits."""

import bz2
import gzip
import lzma
import re
import shutil
import stat
import tarfile
import tempfile
import uuid
import zipfile
import zlib
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, Any

from filelock import FileLock, Timeout

from histodg._util.files import atomic_directory, digest
from histodg._util.progress import Advance, progress, say
from histodg.errors import UserError
from histodg.sources import limits
from histodg.sources.folders import is_clutter
from histodg.workspace import Workspace

_SUFFIX = re.compile(r"\.(zip|tar|tgz|tar\.(gz|bz2|xz))$", re.IGNORECASE)
_DECOMPRESSORS: dict[bytes, Callable[[IO[bytes]], Any]] = {
    b"\x1f\x8b": gzip.open,
    b"BZh": bz2.open,
    b"\xfd7zXZ": lzma.open,
}
_TEMPORARY = "histodg-unpacked-"
_DAMAGE = (tarfile.TarError, zipfile.BadZipFile, gzip.BadGzipFile, zlib.error, lzma.LZMAError)


class _Refused(Exception):
    pass


def is_archive(name: str) -> bool:
    return _SUFFIX.search(name) is not None


def unpack_folder(workspace: Workspace) -> Path:
    return workspace.local / "unpacked"


@contextmanager
def temporary_unpack_folder() -> Iterator[Path]:
    """Lend a private folder in TMPDIR, and first clear those that killed commands left there.

    A folder is in use for as long as the lock beside it is held, which ends with its process.
    """
    top = Path(tempfile.gettempdir())
    for left in top.glob(f"{_TEMPORARY}*/"):
        # Another user's lock cannot be opened, and a running command's cannot be taken.
        with suppress(OSError, Timeout), FileLock(left.with_suffix(".lock"), blocking=False):
            _remove(left)
    folder = top / f"{_TEMPORARY}{uuid.uuid4().hex}"
    with FileLock(folder.with_suffix(".lock")):
        folder.mkdir(mode=0o700)
        try:
            yield folder
        finally:
            _remove(folder)


def _remove(folder: Path) -> None:
    shutil.rmtree(folder)
    folder.with_suffix(".lock").unlink(missing_ok=True)


def unpacked(store: Path, archives: Sequence[Path]) -> Path:
    """Return a folder in `store` with a folder for each archive, and unpack those it lacks."""
    stamps = [(str(a.resolve()), a.stat().st_size, a.stat().st_mtime_ns) for a in archives]
    folder = store / digest(stamps)
    for archive in archives:
        target = folder / archive.name
        if not target.is_dir():
            say(f"Unpacking {archive} into {folder}")
            unpack(archive, target)
    return folder


def unpack(archive: Path, target: Path) -> None:
    """Nothing is left of an archive that is refused."""
    with (
        _explained(archive),
        archive.open("rb") as file,
        atomic_directory(target) as folder,
        progress(f"Unpacking {archive.name}", archive.stat().st_size) as advance,
    ):
        if file.peek(2).startswith(b"PK"):
            _unzip(archive, folder, advance)
        elif archive.name.lower().endswith((".h5.gz", ".hdf5.gz")):
            _gunzip(archive, folder / archive.stem)
        else:
            for tar, member in tar_members(archive, advance):
                tar.extract(member, folder, set_attrs=False, filter="data")


@contextmanager
def _explained(archive: Path) -> Iterator[None]:
    remedy = "If you trust it, unpack it yourself and give the folder."
    try:
        yield
    except (_Refused, tarfile.FilterError) as reason:
        raise UserError(f"Refused to read {archive}: {reason}. {remedy}") from None
    except (FileExistsError, IsADirectoryError, NotADirectoryError):
        raise UserError(f"{archive} has a file and a folder of one name. {remedy}") from None
    except (*_DAMAGE, EOFError) as error:
        raise UserError(
            f"{archive} is damaged, or not a zip or tar file ({error}). Delete it, and fetch it "
            "again."
        ) from None


class _Allowance:
    def __init__(self, archive: Path) -> None:
        self.bytes = limits.largest_unpacked(archive.stat().st_size)
        self.members = limits.ARCHIVE_MEMBERS

    def spend(self, size: int) -> None:
        self.bytes -= size
        if self.bytes < 0:
            raise _Refused(
                f"it expands past the limit of {limits.ARCHIVE_EXPANSION} times its size"
            )

    def admit(self, name: str, size: int, plain: bool) -> str:
        """A member's name with forward slashes, or "" for a folder or clutter."""
        self.spend(size)
        self.members -= 1
        if self.members < 0:
            raise _Refused(f"it has more than the limit of {limits.ARCHIVE_MEMBERS:,} members")
        parts = [part for part in re.split(r"[/\\]", name) if part not in ("", ".")]
        # The libraries would quietly move such a member, perhaps into another class's folder.
        if re.match(r"[/\\]|[A-Za-z]:", name) or ".." in parts:
            raise _Refused(f"its member {name!r} would land outside its folder")
        if not plain:
            raise _Refused(f"its member {name!r} is a link or a device")
        if len(parts) > limits.DOCUMENT_DEPTH or any(len(part) > 255 for part in parts):
            raise _Refused(f"the name of its member {name[:100]!r} is too long")
        return "" if name.endswith(("/", "\\")) or any(map(is_clutter, parts)) else "/".join(parts)


def _unzip(path: Path, folder: Path, advance: Advance) -> None:
    allowance = _Allowance(path)
    with zipfile.ZipFile(path) as archive:
        # All are admitted first, so that a refusal is quick. zipfile keeps to the stated sizes.
        for m in archive.infolist():
            plain = not stat.S_ISLNK(m.external_attr >> 16)
            m.filename = allowance.admit(m.filename, m.file_size, plain)
        for member in archive.infolist():
            try:
                if member.filename:
                    archive.extract(member, folder)
            except RuntimeError:
                raise _Refused("it is encrypted, or compressed in an unusual way") from None
            advance(member.compress_size)


def _gunzip(path: Path, target: Path) -> None:
    allowance = _Allowance(path)
    with gzip.open(path) as packed, target.open("wb") as file:
        while block := packed.read(limits.MIB):
            allowance.spend(file.write(block))


class _Metered:
    """tarfile reads a header of any length into memory; this stream ends before it can."""

    def __init__(self, stream: IO[bytes]) -> None:
        self.stream, self.left = stream, limits.MIB

    def read(self, size: int) -> bytes:
        content = self.stream.read(size)
        self.left -= len(content)
        if self.left < 0:
            raise _Refused("it has an overlong header, or data after its end")
        return content


def tar_members(
    path: Path, advance: Advance = lambda amount: None
) -> Generator[tuple[tarfile.TarFile, tarfile.TarInfo], None, None]:
    """Each file of a tar in turn, which can be read until the next is asked for."""
    allowance, position = _Allowance(path), 0
    with _explained(path), path.open("rb") as file:
        opener = next((o for m, o in _DECOMPRESSORS.items() if file.peek(8).startswith(m)), None)
        metered: Any = _Metered(opener(file) if opener else file)
        with tarfile.open(fileobj=metered, mode="r|") as tar:
            while member := tar.next():
                plain = member.isfile() or member.isdir()
                member.name = allowance.admit(member.name, member.size, plain)
                metered.left = member.size + limits.MIB
                if member.name and member.isfile():
                    yield tar, member
                tar.members.clear()  # type: ignore[attr-defined]
                advance(file.tell() - position)
                position = file.tell()
            # tarfile takes a cut or a damaged header for the end, which has a second empty block.
            if tar.fileobj.read(tarfile.BLOCKSIZE) != bytes(tarfile.BLOCKSIZE):
                raise EOFError("it ends early")
        # The compressed stream's own checksum comes at its very end.
        while metered.read(65536):
            pass


def read_member(path: Path, tar: tarfile.TarFile, member: tarfile.TarInfo) -> bytes:
    with _explained(path):
        content = tar.extractfile(member)
        assert content
        return content.read()
