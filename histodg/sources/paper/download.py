"""Gets a dataset's files: from a copy on this machine, or by downloads that resume."""

import re
import shutil
import time
from collections.abc import Callable
from dataclasses import dataclass
from email.utils import mktime_tz, parsedate_tz
from functools import partial
from importlib.metadata import version
from pathlib import Path
from typing import TypeVar

import requests
from filelock import FileLock

from histodg._util.files import digest, file_digest
from histodg._util.progress import duration, progress, say
from histodg.errors import UserError
from histodg.sources import limits
from histodg.sources.archives import is_archive, unpack_folder, unpacked
from histodg.sources.documents import as_text, parse_json
from histodg.sources.folders import is_clutter
from histodg.sources.images import Unreadable
from histodg.workspace import Workspace


def is_url(place: str) -> bool:
    return re.match(r"https?://", place) is not None


def download_folder(workspace: Workspace, url: str) -> Path:
    # A folder an address: half a file from one mirror must not be continued from another.
    return workspace.local / "downloads" / digest(url)


def existing(place: str) -> Path:
    path = Path(place).expanduser()
    if not path.exists():
        raise UserError(f"{path} does not exist. Give a folder, an archive or a manifest.")
    return path


def local_copy(workspace: Workspace, path: Path) -> Path:
    """A table or a folder as it is; an archive, or a folder of nothing but archives, unpacked."""
    if path.suffix.lower() == ".parquet":
        raise UserError(f"{path} is one part of a dataset. Give the folder with all of them.")
    if path.is_file():
        return (
            path
            if path.suffix.lower() in (".csv", ".json")
            else unpacked(unpack_folder(workspace), [path])
        )
    children = sorted(child for child in path.iterdir() if not is_clutter(child.name))
    archives = [child for child in children if is_archive(child.name)]
    if archives and not any(child.is_dir() or child.suffix == ".json" for child in children):
        return unpacked(unpack_folder(workspace), archives)
    return path


def find_table(copy: Path, patterns: list[str], what: str) -> Path:
    """The shallowest file that matches the first pattern to match any."""
    if copy.is_file():
        return copy
    for pattern in patterns:
        for depth in range(4):
            found = sorted(
                path
                for path in copy.glob("*/" * depth + pattern)
                if not any(map(is_clutter, path.relative_to(copy).parts))
            )
            if len(found) > 1:
                names = " and ".join(str(path) for path in found[:5])
                raise UserError(f"{what} could be {names}. Give the right one with --from.")
            if found:
                return found[0]
    raise UserError(
        f"{copy} does not hold {what}. Give the dataset's folder or archive with --from."
    )


ATTEMPTS = 4
"""A download is given up after this many attempts in a row that get no further."""
PAUSE_SECONDS = 2.0
LONGEST_PAUSE_SECONDS = 600
TIMEOUT_SECONDS = 60
_TO_RANGES = (206, 400, 405, 416, 501)
"""What servers answer to a range. CodaLab says 400 to one without an end."""
_BY_HAND = "or download it another way and give it with --from"

Result = TypeVar("Result")


@dataclass(frozen=True)
class RemoteFile:
    name: str
    url: str
    size: int | None = None
    md5: str | None = None


def zenodo_files(url: str) -> list[RemoteFile]:
    """The files of the record at an address like https://zenodo.org/api/records/14555794."""
    try:
        content = _retried(partial(_record, url))
        files = [
            RemoteFile(
                str(file["key"]),
                str(file["links"]["self"]),
                int(file["size"]),
                str(file["checksum"]).removeprefix("md5:"),
            )
            for file in parse_json(as_text(content))["files"]
        ]
    except requests.RequestException as error:
        raise UserError(f"Cannot read {url}: {_cause(error)}. Try later, {_BY_HAND}.") from None
    except (Unreadable, KeyError, TypeError, ValueError):
        raise UserError(f"{url} is not a Zenodo record with files. Check it, {_BY_HAND}.") from None
    for file in files:
        if not re.fullmatch(r"[^./\\\0][^/\\\0]{0,200}", file.name):
            raise UserError(f"{url} lists {file.name!r}, which is not a plain file name.")
    return files


def _record(url: str) -> bytes:
    content = bytearray()
    with _get(url, {}) as response:
        response.raise_for_status()
        for chunk in response.iter_content(limits.MIB):
            content += chunk
            if len(content) > limits.DOCUMENT_BYTES:
                raise Unreadable("too large")
    return bytes(content)


def _get(url: str, headers: dict[str, str]) -> requests.Response:
    # Zenodo refuses the default agent of requests, and asks for one that names the program.
    agent = {"User-Agent": f"histodg/{version('histodg')} (dataset download)"}
    return requests.get(url, headers=agent | headers, stream=True, timeout=TIMEOUT_SECONDS)


def download(files: list[RemoteFile], folder: Path) -> list[Path]:
    """A file gets its name only when it is complete, and has matched its checksum if it has one."""
    folder.mkdir(parents=True, exist_ok=True)
    with FileLock(folder / ".lock"):
        wanted = [file for file in files if not (folder / file.name).is_file()]
        needed = sum((file.size or 0) - _size(_part(folder, file)) for file in wanted)
        if needed > (free := shutil.disk_usage(folder).free):
            raise UserError(
                f"The download needs {needed / 1e9:.1f} GB, and {folder} has {free / 1e9:.1f} GB "
                f"free. Free some space, {_BY_HAND}."
            )
        for number, file in enumerate(wanted, 1):
            say(f"Downloading {file.name} ({number} of {len(wanted)}) into {folder}")
            part = _part(folder, file)
            _fetch(file, part)
            if file.md5 and file_digest(part, "md5") != file.md5:
                part.unlink()
                raise UserError(
                    f"{file.name} does not match its published checksum, and was deleted. Run the "
                    "same command again."
                )
            part.replace(folder / file.name)
    return [folder / file.name for file in files]


def _part(folder: Path, file: RemoteFile) -> Path:
    return folder / f".{file.name}.part"


def _size(path: Path) -> int:
    return path.stat().st_size if path.exists() else 0


def _fetch(file: RemoteFile, part: Path) -> None:
    try:
        _retried(partial(_attempt, file, part), partial(_size, part))
    except requests.RequestException as error:
        raise UserError(
            f"Cannot download {file.url}: {_cause(error)}. Run the same command again to "
            f"continue from {_size(part):,} bytes, {_BY_HAND}."
        ) from None


def _retried(attempt: Callable[[], Result], reached: Callable[[], int] = int) -> Result:
    """A failure does not count if `reached` shows that the attempt got further than any before."""
    failures, furthest = 0, reached()
    while True:
        try:
            return attempt()
        except requests.RequestException as error:
            failures = 0 if reached() > furthest else failures + 1
            furthest = max(furthest, reached())
            status, asked = getattr(error.response, "status_code", 500), _asked_pause(error)
            final = status < 500 and status not in (408, 429)
            if final or failures >= ATTEMPTS or asked > LONGEST_PAUSE_SECONDS:
                raise
            if asked:
                say(f"The server asks for a pause of {duration(asked)}.")
            time.sleep(max(asked, PAUSE_SECONDS * 2**failures))


def _asked_pause(error: requests.RequestException) -> float:
    """Retry-After is a number of seconds, or a date."""
    value = getattr(error.response, "headers", {}).get("Retry-After", "").strip()
    if value.isdecimal():
        return min(float(value), 1e9)
    date = parsedate_tz(value)
    return max(0, mktime_tz(date) - time.time()) if date else 0


def _attempt(file: RemoteFile, part: Path, resume: bool = True) -> None:
    have = _size(part) if resume else 0
    # Byte ranges count what is sent, so it must not be compressed on the way.
    headers = {"Accept-Encoding": "identity"} | ({"Range": f"bytes={have}-"} if have else {})
    with _get(file.url, headers) as response:
        extent = response.headers.get("Content-Range", "")
        if (
            have
            and response.status_code == 416
            and (have == file.size or extent.endswith(f"/{have}"))
        ):
            return
        if have and response.status_code in _TO_RANGES and not extent.startswith(f"bytes {have}-"):
            say(f"The server cannot continue {file.name}, so it starts again from zero.")
            response.close()
            return _attempt(file, part, resume=False)
        response.raise_for_status()
        have = have if response.status_code == 206 else 0
        length = response.headers.get("Content-Length", "")
        total = file.size or (have + int(length) if length.isdigit() else 0)
        with (
            part.open("ab" if have else "wb") as out,
            progress(file.name, total, have) as advance,
        ):
            for chunk in response.iter_content(65536):
                have += out.write(chunk)
                advance(len(chunk))
                if file.size and have > file.size:
                    break  # the checksum will not match
    if have < total:
        raise requests.ConnectionError("the connection closed early")


def _cause(error: requests.RequestException) -> str:
    if error.response is not None:
        pause = _asked_pause(error)
        wait = f", and asks for a pause of {duration(pause)}" if pause else ""
        return f"the server answered {error.response.status_code} {error.response.reason}{wait}"
    return "the server does not answer, or the connection broke"
