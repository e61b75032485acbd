"""Finds and hashes all the files that hold a slide, as DICOM and MIRAX spread it over many."""

import hashlib
import re
import warnings
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path

from histodg._util.files import file_digest
from histodg.sources import limits
from histodg.sources.documents import as_text
from histodg.sources.folders import walk
from histodg.sources.images import Unreadable, read_file, require_file

_WHOLE_SLIDE = "1.2.840.10008.5.1.4.1.1.77.1.6"
_DECODED = tuple(f"1.2.840.10008.1.2.{ending}" for ending in ("1", "4.50", "4.90", "4.91"))
"""OpenSlide's transfer syntaxes: uncompressed, baseline JPEG, and two of JPEG 2000."""


@dataclass(frozen=True)
class Series:
    uid: str
    files: list[Path]
    unsupported: list[str]
    """The names of its compressions that OpenSlide cannot decode."""


def is_dicom(path: Path) -> bool:
    """Tells a DICOM file by its content, since such files often have no suffix."""
    try:
        if not path.is_file():
            return False
        with path.open("rb") as file:
            return file.read(132)[128:] == b"DICM"
    except OSError:
        return False


def series_of(path: Path) -> Series | None:
    """The slide that a file belongs to, or that a folder holds. None for any other file."""
    if is_dicom(path):
        return next((series for series in _series_in(path.parent) if path in series.files), None)
    if not path.is_dir():
        return None
    found = _series_in(path)
    if not found:
        raise Unreadable("a folder with no DICOM slide directly in it; give the slide's file")
    if len(found) > 1:
        examples = ", ".join(series.files[0].name for series in found[:3])
        raise Unreadable(
            f"a folder of {len(found):,} DICOM slides; give one file of each, such as {examples}"
        )
    return found[0]


def _series_in(folder: Path) -> list[Series]:
    import pydicom  # slow to import, and most slides are not DICOM

    try:
        candidates = sorted(filter(is_dicom, folder.iterdir()))
    except OSError as error:
        raise Unreadable(error.strerror) from None
    files, unsupported = defaultdict(list), defaultdict(set)
    for path in candidates:
        try:
            with warnings.catch_warnings(action="ignore"), path.open("rb") as file:
                # The per-frame tables further on can take seconds to parse.
                header = pydicom.filereader.read_partial(file, lambda tag, *_: tag > 0x0020000E)
                uid, meta = str(header.SeriesInstanceUID), header.file_meta
                syntax, kind = meta.TransferSyntaxUID, meta.MediaStorageSOPClassUID
        except Exception:  # pydicom raises many kinds, and OpenSlide passes over such a file too
            continue
        if kind == _WHOLE_SLIDE:
            files[uid].append(path)
            if syntax not in _DECODED:
                unsupported[uid].add(syntax.name)
    return [Series(uid, members, sorted(unsupported[uid])) for uid, members in files.items()]


_HAMAMATSU_FILE = re.compile(r"^\s*(?:ImageFile[^=\n]*|MapFile)=(.+)$", re.MULTILINE)


def slide_files(path: Path) -> list[Path]:
    if series := series_of(path):
        return series.files
    require_file(path)
    suffix, data = path.suffix.lower(), path.with_suffix("")
    if suffix == ".mrxs" and data.is_dir():
        return [path, *(data / name for name in walk(data))]
    if suffix in (".vms", ".vmu"):
        names = _HAMAMATSU_FILE.findall(as_text(read_file(path, limits.DOCUMENT_BYTES)))
        return [path, *(path.parent / name.strip() for name in names)]
    return [path]


def slide_digest(path: Path) -> str:
    """The same for a DICOM slide's folder and for each of its files, whatever their names."""
    try:
        parts = [file_digest(file) for file in slide_files(path)]
    except OSError as error:
        raise Unreadable(f"{error.filename}: {error.strerror}") from None
    if len(parts) == 1:
        return parts[0]
    ordered = parts if path.suffix.lower() == ".mrxs" else sorted(parts)
    return hashlib.sha256("".join(ordered).encode()).hexdigest()
