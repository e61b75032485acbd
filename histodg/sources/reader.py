"""Turns any source into one table of samples, for `add`, `evaluate`, `calibrate` and `predict`."""

import glob
import io
import os
import re
import shlex
from collections.abc import Sequence
from contextlib import redirect_stderr
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Literal, TypeAlias

from histodg._util.options import flag
from histodg._util.progress import counted, say
from histodg.errors import UserError
from histodg.sources.archives import is_archive, unpacked
from histodg.sources.bags.feature_files import is_feature_file
from histodg.sources.bags.kinds import kind_of
from histodg.sources.bags.slide_names import is_slide_file
from histodg.sources.bundles.contents import format_of, reader_of
from histodg.sources.bundles.tables import bundles_among, hold_patches, read_bundles
from histodg.sources.bundles.tars import is_webdataset
from histodg.sources.entry import Entry
from histodg.sources.folder_contents import input_files, is_slide, slides_among
from histodg.sources.folders import is_image, root_of, without_wrappers
from histodg.sources.layouts import candidates, read_folders
from histodg.sources.manifest import Choices, read_manifest
from histodg.sources.names import match_key
from histodg.sources.paper.download import existing, is_url
from histodg.sources.request import ReadRequest
from histodg.sources.table import Read, frame_rows

if TYPE_CHECKING:
    import pandas as pd

Input: TypeAlias = "str | Path | pd.DataFrame"
Kind = Literal["patches", "slides", "bags", "labelled_slides"]
"""`slides` have annotations, `labelled_slides` are one sample each, and `bags` are features."""

MANIFEST = "manifest.csv"
"""A table of this name speaks for the folder that it lies in."""
_LEVEL = re.compile(r"^\d+$|\{\d+[:}]")
"""How `--column` names a folder level, as in label=2 or group={1}_{3}."""


@dataclass(frozen=True)
class SampleTable:
    """The samples that a source names, before their files are read."""

    kind: Kind
    given: Path
    """The table, the folder or the single file."""
    entries: list[Entry]
    """A row a sample. Its label is empty if the request needs none, and its group if unknown."""

    @property
    def root(self) -> Path:
        """The folder at which the entries' paths start."""
        return root_of(self.given)


def read_samples(request: ReadRequest, source: Input) -> SampleTable:
    """List the samples of a folder, a table, an archive, or bundles such as Parquet files."""
    if not isinstance(source, str | os.PathLike):
        if not hasattr(source, "itertuples"):
            raise UserError(
                f"The source of {request.name} is a path or a pandas DataFrame, not "
                f"{type(source).__name__}."
            )
        # It is read like a file in the current folder, where its relative paths start.
        return _from_table(request, Path("the DataFrame"), [partial(frame_rows, source)])
    place = os.fspath(source)
    if is_url(place):
        raise UserError("Only the paper's datasets are downloaded. Give a local folder or file.")
    if matches := _matching_bundles(place):
        root = Path(os.path.commonpath([match.parent for match in matches]))
        return _from_bundles(request, place, root, [str(m.relative_to(root)) for m in matches])
    path = existing(place)
    return _from_folder(request, place, path) if path.is_dir() else _from_file(request, path)


def _matching_bundles(place: str) -> list[Path]:
    """Find the bundles that a pattern such as data/train-*.parquet names."""
    pattern = Path(place).expanduser().absolute()
    if pattern.exists():
        return []
    return [Path(path) for path in bundles_among(sorted(glob.glob(str(pattern))))]  # noqa: PTH207


def _from_file(request: ReadRequest, path: Path) -> SampleTable:
    # A single file has no label, so only `predict` can take it for a sample.
    if not request.needs_labels:
        if is_feature_file(path) and not _are_bundles(request, path.parent, [path.name]):
            return _unlabelled(request, "bags", path, [path.name])
        if is_image(path.name) or is_slide(path):
            return _unlabelled(request, "labelled_slides", path, [path.name])
    kind = format_of(path) if path.is_file() else None
    if kind == "parquet" and not reader_of(path).image_columns(path):
        return _from_table(request, path)
    if kind and (kind != "tars" or is_webdataset(path, bool(request.columns))):
        return _from_bundles(request, str(path), path.parent, [path.name])
    if is_archive(path.name):
        folder = unpacked(request.unpack_into, [path])
        return _from_folder(request, str(path), _top_of(request, folder / path.name))
    return _from_table(request, path)


def _top_of(request: ReadRequest, archive: Path) -> Path:
    """Find the folder of an unpacked archive at which its table or its domains' folders lie."""
    if not request.needs_labels:
        return archive
    inner = without_wrappers(archive)
    above = [folder for folder in inner.parents if folder.is_relative_to(archive)]
    return next((folder for folder in above if (folder / MANIFEST).is_file()), inner)


def _from_table(request: ReadRequest, path: Path, ways: Sequence[Read] = ()) -> SampleTable:
    manifest = read_manifest(path, _choices(request, str(path)), ways)
    if manifest.of_slides:
        kind: Kind = "slides" if request.needs_labels else "labelled_slides"
    else:
        kind = kind_of(path, manifest.entries, bool(request.for_slides))
    if kind == "patches":
        kind = _kind_of_images(request)
    return SampleTable(kind, path, manifest.entries)


def _from_folder(request: ReadRequest, place: str, folder: Path) -> SampleTable:
    """Read a folder by its own manifest, which knows the patients, or else by its layout."""
    paths, manifest = input_files(folder), folder / MANIFEST
    by_levels = any(_LEVEL.search(value) for value in request.columns.values())
    if MANIFEST not in paths or by_levels or _are_bundles(request, folder, paths):
        return _from_layout(request, place, folder, paths)
    if not request.needs_labels:
        return _with_listed_scales(request, _from_layout(request, place, folder, paths), manifest)

    choices = _choices(request, place)
    by_folders = f"{choices.command} --column domain=1 --column label=2"
    say(f"note: Read {manifest}, the folder's own table.")
    try:
        listed = _from_table(request, manifest)
    except UserError as error:
        raise UserError(
            f"{error}\nTo read <domain>/<class>/ folders instead:\n  {by_folders}"
        ) from None
    if arranged := _as_arranged(request, place, folder, paths):
        if difference := _difference(listed.entries, arranged):
            raise UserError(
                f"{manifest} and the folders beside it disagree: {difference}. Choose the table or "
                f"the folders:\n  {_choices(request, str(manifest)).command}\n  {by_folders}"
            )
        groups = {entry.path: entry.group for entry in arranged}
        for entry in listed.entries:
            entry.group = entry.group or groups.get(entry.path, "")
    return listed


def _as_arranged(request: ReadRequest, place: str, folder: Path, paths: list[str]) -> list[Entry]:
    """Read a folder by its layout alone, in silence. Nothing, if that makes no set of cases."""
    if request.columns:
        return []
    try:
        with redirect_stderr(io.StringIO()):
            entries = _from_layout(replace(request, left_out={}), place, folder, paths).entries
    except UserError:
        return []
    classes = {match_key(entry.label) for entry in entries}
    if request.scoring:
        return entries if classes <= set(map(match_key, request.scoring.classes)) else []
    return entries if len(classes) > 1 and len({entry.domain for entry in entries}) > 1 else []


def _difference(listed: list[Entry], arranged: list[Entry]) -> str | None:
    """Describe the first file on which a folder's table and its layout disagree."""
    rows = {entry.path: entry for entry in listed}
    for entry in arranged:
        if (row := rows.pop(entry.path, None)) is None:
            return f"the table lacks {entry.path}"
        for role in ("domain", "label"):
            in_table, in_folders = getattr(row, role), getattr(entry, role)
            if match_key(in_table) != match_key(in_folders):
                return f"{row.where} has the {role} {in_table!r}, but lies in {in_folders!r}"
    return next((f"{row.where} is in no class's folder" for row in rows.values()), None)


def _with_listed_scales(request: ReadRequest, samples: SampleTable, manifest: Path) -> SampleTable:
    """Give a folder's files the µm/px and the patients that its own table has for them."""
    try:
        with redirect_stderr(io.StringIO()):
            rows = {entry.path: entry for entry in _from_table(request, manifest).entries}
    except UserError as error:
        say(f"note: {manifest} is not used. {str(error).splitlines()[0]}")
        return samples
    for entry in samples.entries:
        if row := rows.get(entry.path):
            entry.mpp, entry.group = row.mpp, row.group
    return samples


def _from_layout(request: ReadRequest, place: str, folder: Path, paths: list[str]) -> SampleTable:
    choices = _choices(request, place)
    possible = candidates(paths, choices) if request.needs_labels else paths
    bundles, slides = bundles_among(paths), slides_among(request, folder, possible)
    images = [path for path in paths if is_image(path)]
    _refuse_table_options(request)
    if slides and not _are_bundles(request, folder, paths if request.needs_labels else slides):
        kind: Kind = "bags" if is_feature_file(slides[0]) else "labelled_slides"
        if request.needs_labels:
            return SampleTable(kind, folder, read_folders(folder, paths, choices, set(slides)))
        if ignored := sorted(set(images) - set(slides)):
            say(f"note: Ignored {counted(len(ignored), 'image')}, such as {ignored[0]}.")
        return _unlabelled(request, kind, folder, slides)
    if bundles and not any(path.count("/") > 1 for path in images):
        if request.needs_labels or not images:
            return _from_bundles(request, place, folder, bundles)
        if hold_patches(folder, bundles):
            raise UserError(
                f"{place} holds both images, such as {images[0]}, and files of many patches, such "
                f"as {bundles[0]}. Give such a file, a pattern of them, or a folder of images."
            )
    kind = _kind_of_images(request)
    if request.needs_labels:
        return SampleTable(kind, folder, read_folders(folder, paths, choices))
    if not images:
        raise UserError(f"{place} holds no patches, slides or feature files (.h5, .pt, .npy).")
    if ignored := [path for path in paths if is_slide_file(path)]:
        say(
            f"warning: {place} holds patches, so its slides, such as {ignored[0]}, are not scored. "
            "Give a slide, or a folder of slides alone."
        )
    return _unlabelled(request, kind, folder, images)


def _are_bundles(request: ReadRequest, root: Path, paths: list[str]) -> bool:
    """Whether files that seem to be a slide's features are in fact HDF5 arrays of patches."""
    # A slide-level model takes no patches, so its damaged files are named as feature files.
    if request.scoring and request.scoring.takes != "patches":
        return False
    return hold_patches(root, bundles_among(paths))


def _from_bundles(request: ReadRequest, place: str, root: Path, paths: list[str]) -> SampleTable:
    refuse_slide_options(request)
    _refuse_table_options(request)
    entries = read_bundles(request.unpack_into, root, paths, _choices(request, place))
    return SampleTable("patches", root, entries)


def _unlabelled(request: ReadRequest, kind: Kind, given: Path, paths: list[str]) -> SampleTable:
    if request.columns:
        raise UserError(f"--column names a table's columns, and {given} is no table. Leave it out.")
    _refuse_table_options(request)
    return SampleTable(kind, given, [Entry(path, request.name) for path in paths])


def _kind_of_images(request: ReadRequest) -> Kind:
    """Ordinary images are patches, unless `predict` is given an option for slides."""
    if request.for_slides and not request.needs_labels:
        return "labelled_slides"
    refuse_slide_options(request)
    return "patches"


def _choices(request: ReadRequest, place: str) -> Choices:
    scoring = request.scoring
    words = [*(scoring.command if scoring else ("histodg", "add", request.name)), place]
    for folder in request.files:
        words += ["--files", str(folder)]
    for option in ("sheet", "join", "join_sheet"):
        if value := getattr(request, option):
            words += [flag(option), str(value)]
    for key in request.join_on:
        words += ["--join-on", key]
    if request.skip_unmatched:
        words.append("--skip-unmatched")
    return Choices(
        columns=request.columns,
        files=request.files,
        map=request.map,
        command=shlex.join(words),
        join=request.join,
        scoring=scoring,
        sheet=request.sheet,
        join_sheet=request.join_sheet,
        join_on=request.join_on,
        skip_unmatched=request.skip_unmatched,
        group_pattern=request.group_pattern,
        positive=request.positive,
        left_out=request.left_out,
    )


def _refuse_table_options(request: ReadRequest) -> None:
    if request.files:
        raise UserError("--files finds the files that a table names. Give the table as SOURCE.")
    if request.join or request.join_sheet or request.join_on or request.skip_unmatched:
        raise UserError("--join adds columns to a table. Give that table as SOURCE.")
    if request.sheet:
        raise UserError("--sheet chooses among a workbook's tables. Give the workbook as SOURCE.")


def refuse_slide_options(request: ReadRequest) -> None:
    if request.for_slides:
        flags = ", ".join(map(flag, request.for_slides))
        raise UserError(f"{flags}: only for a manifest of slides. Leave it out.")
