"""WebDataset tars: files in a row that share a key are one sample."""

from collections.abc import Collection, Iterator, Sequence
from contextlib import closing
from itertools import chain, groupby, islice
from pathlib import Path
from tarfile import TarFile, TarInfo

from histodg.errors import UserError
from histodg.sources import limits
from histodg.sources.archives import read_member, tar_members
from histodg.sources.documents import parse_json
from histodg.sources.folders import is_image
from histodg.sources.images import Unreadable
from histodg.sources.table import Rows, typed_cell

MEMBERS_PROBED = 200
SAMPLES_PROBED = 20
SAMPLES_FOR_COLUMNS = 1000
LONGEST_CELL = 1000

_TEXT = ("cls", "cls2", "class", "txt", "text", "label", "domain", "id", "index")

_Member = tuple[TarFile, TarInfo, str]
"""A file in a tar, with the extension that follows its sample's key."""


def _stem(name: str) -> str:
    return name.rpartition(".")[0]


def _keys_hold_dots(path: Path) -> bool:
    """Tells whether each image has files beside it that differ only after the last dot.

    WebDataset ends a key at the first dot, which would join all patches of `case.svs_0_0.png`.
    """
    with closing(tar_members(path)) as members:
        names = [member.name for _, member in islice(members, MEMBERS_PROBED)]
    images = {_stem(name) for name in names if is_image(name)}
    others = {_stem(name) for name in names if _is_description(name)}
    # The last sample that was probed may be incomplete.
    return bool(images & others) and images ^ others <= {_stem(names[-1])}


def _is_description(name: str) -> bool:
    return name.lower().rpartition(".")[2] in (*_TEXT, "json")


def _samples(path: Path) -> Iterator[tuple[int, str, Iterator[_Member]]]:
    """Yields each sample's number from 1, its key and its files, which must be read at once."""
    dotted = _keys_hold_dots(path)

    def key_of(name: str) -> str:
        folder, slash, file = name.rpartition("/")
        return folder + slash + (_stem(file) if dotted else file.partition(".")[0])

    def with_extensions(key: str, files: Iterator[tuple[TarFile, TarInfo]]) -> Iterator[_Member]:
        for tar, member in files:
            yield tar, member, member.name[len(key) + 1 :].lower()

    with closing(tar_members(path)) as members:
        samples = groupby(members, lambda pair: key_of(pair[1].name))
        for number, (key, files) in enumerate(samples, 1):
            yield number, key, with_extensions(key, files)


def is_webdataset(path: Path, columns_given: bool) -> bool:
    """Tells a WebDataset from an archive of folders, where an image may have a note beside it."""
    in_folders = False
    for _, key, files in islice(_samples(path), SAMPLES_PROBED):
        names = [member.name.lower() for _, member, _ in files]
        if any(map(is_image, names)):
            in_folders = key.count("/") >= 2
            if not all(map(is_image, names)):
                return columns_given or not in_folders or any(n.endswith(".cls") for n in names)
    if in_folders:
        return False
    # The samples' files may lie apart, which `rows` then explains.
    with closing(tar_members(path)) as members:
        names = [member.name for _, member in members]
    images = {_stem(name) for name in names if is_image(name)}
    return any(_stem(name) in images for name in names if _is_description(name))


def image_columns(path: Path) -> list[str]:
    """Returns "image", or each image's extension if a sample has several."""
    found = []
    for _, _, files in islice(_samples(path), SAMPLES_PROBED):
        members = {member.name: extension for _, member, extension in files}
        _require_one_sample(path, members)
        found.append([extension for name, extension in members.items() if is_image(name)])
    most = max(found, key=len, default=[])
    return most if len(most) > 1 else ["image"] * len(most)


def _require_one_sample(path: Path, names: Collection[str]) -> None:
    """Refuses files of one key among which several images have descriptions of their own."""
    described = {_stem(name) for name in names if _is_description(name)}
    images = [name for name in names if is_image(name) and _stem(name) in described]
    if len(images) > 1:
        raise UserError(
            f"{path}: {images[0]} and {images[1]} would be one sample, since WebDataset ends a key "
            "at its first dot. Write the tar without dots in the keys."
        )


def _is_in(column: str, member: TarInfo, extension: str) -> bool:
    return extension == column or (column == "image" and is_image(member.name))


def rows(path: Path) -> Rows:
    """The columns are the keys of each sample's JSON, and its text files by their extensions."""
    names = image_columns(path)
    records = _records(path, names)
    first = list(islice(records, SAMPLES_FOR_COLUMNS))
    header = list(dict.fromkeys([*names, *(name for _, record in first for name in record)]))
    yield 0, header
    for number, record in chain(first, records):
        yield number, [record.get(name, "") for name in header]


def _records(path: Path, names: list[str]) -> Iterator[tuple[int, dict[str, str]]]:
    keys = set()
    for number, key, files in _samples(path):
        record, found = {"__key__": key}, dict[str, str]()
        members = []
        for tar, member, extension in files:
            found |= {name: member.name for name in names if _is_in(name, member, extension)}
            members.append(member.name)
            if _is_description(member.name):
                record |= _cells(path, tar, member, extension)
        _require_one_sample(path, members)
        if key in keys:
            raise UserError(
                f"{path}: the files of {key} do not lie next to each other, as those of a "
                "WebDataset sample must. Write it again in order, as `tar --sort=name` does."
            )
        # A README is no sample, but a label without its image is one that cannot be read.
        if found or len(record) > 2 or any(name.endswith("cls") for name in record):
            keys.add(key)
            yield number, record | {name: found.get(name, key) for name in names}


def _cells(path: Path, tar: TarFile, member: TarInfo, extension: str) -> dict[str, str]:
    """Returns the columns that a sample's JSON or text file gives."""
    if not extension.endswith("json"):
        short = member.size <= LONGEST_CELL
        return {extension: typed_cell(read_member(path, tar, member))} if short else {}
    try:
        if member.size > limits.DOCUMENT_BYTES:
            raise Unreadable("larger than the limit of 128 MiB")
        return _flat(parse_json(typed_cell(read_member(path, tar, member))))
    except Unreadable as reason:
        raise UserError(f"{path}, {member.name}: {reason}. Mend it.") from None


def _flat(document: object, prefix: str = "") -> dict[str, str]:
    """Nested keys are joined with dots. Lists, such as embeddings, are left out."""
    cells: dict[str, str] = {}
    for key, value in document.items() if isinstance(document, dict) else ():
        if isinstance(value, dict):
            cells |= _flat(value, f"{prefix}{key}.")
        elif not isinstance(value, list) and len(cell := typed_cell(value)) <= LONGEST_CELL:
            cells[prefix + key] = cell
    return cells


def images(path: Path, column: str, wanted: Sequence[int]) -> Iterator[tuple[int, bytes]]:
    left = set(wanted)
    for number, _, files in _samples(path):
        if not left:
            return
        if number in left:
            left.remove(number)
            content = b""
            for tar, member, extension in files:
                if _is_in(column, member, extension):
                    if content or member.size > limits.PATCH_BYTES:
                        raise UserError(
                            f"{path}, {member.name}: a sample must have one image, of 128 MiB at "
                            "most. Mend the tar."
                        )
                    content = read_member(path, tar, member)
            yield number, content
