"""`histodg add`: from a name and a place to a registered dataset."""

import os
import re
from pathlib import Path
from typing import TYPE_CHECKING, Unpack

from filelock import FileLock

from histodg._util.files import write_bytes
from histodg._util.git import git, keep_out_of_git
from histodg._util.options import flag
from histodg._util.progress import say
from histodg._util.yaml_text import yaml_value
from histodg.config import load_settings
from histodg.dataset import SMALL_SUFFIX, DatasetInfo
from histodg.errors import UserError, unknown
from histodg.sources.bags.survey import find_bags, find_labelled_slides
from histodg.sources.fingerprint import Source, Tiling, format_counts
from histodg.sources.labels import EXCLUDE, IGNORE
from histodg.sources.listing import left_out_file, write_fingerprint, write_left_out, write_listing
from histodg.sources.misread import warn_if_misread
from histodg.sources.names import class_name
from histodg.sources.options import AddOptions
from histodg.sources.paper.datasets import DATASETS, find_published
from histodg.sources.patch_files import find_patches
from histodg.sources.reader import SampleTable, read_samples, refuse_slide_options
from histodg.sources.request import AddRequest, Found, ReadRequest
from histodg.workspace import Workspace
from histodg.workspace.catalog import check_new_name, registered, write_catalog
from histodg.workspace.unbuilt import mark_unbuilt

if TYPE_CHECKING:
    import pandas as pd


DEMO_LINE = re.compile(rb"""^(dataset: +)["']?demo["']?(?: +#[^\r\n]*| *)(?=\r?$)""", re.MULTILINE)


def check_name_is_free(workspace: Workspace, name: str) -> None:
    for other in registered(workspace):
        if other != name and other.lower() == name.lower():
            raise UserError(f"{other} exists, and some file systems ignore case. Rename {name}.")


def register(workspace: Workspace, found: Found) -> None:
    """The catalog is written last, so that an interruption leaves no stage without its source."""
    name = found.source.info.name
    workspace.local.mkdir(exist_ok=True)
    with FileLock(workspace.local / "catalog.lock"):
        warn_if_misread(workspace, found.source)
        write_listing(workspace, found.source, found.root, found.entries)
        write_fingerprint(workspace, found.source)
        earlier = registered(workspace)
        if not earlier:
            _replace_the_demo(workspace, name)
        write_catalog(workspace, [*earlier, name])
        mark_unbuilt(workspace)
        # A queued experiment sees only the files that git tracks.
        git(workspace.root, "add", "--", workspace.source(name), workspace.catalog)


def _replace_the_demo(workspace: Workspace, name: str) -> None:
    """Make this the dataset of params.yaml, unless the user has already named another there."""
    # Only this line is edited, since the YAML library would respell the user's others.
    params, replaced = DEMO_LINE.subn(
        rb"\g<1>" + yaml_value(name).encode(), workspace.params.read_bytes()
    )
    if replaced:
        write_bytes(workspace.params, params)
        say(f"{name} is now the dataset in params.yaml, which commands use unless you give -d.")


BAG_TILE = 256
"""The default side of an unannotated slide's tiles. Encoders are trained on about this field."""


def add_dataset(
    workspace: Workspace,
    name: str,
    source: "str | Path | pd.DataFrame | None" = None,
    **options: Unpack[AddOptions],
) -> Source:
    """Check and register a dataset. For one of the paper's, `source` is a copy or a mirror."""
    request = AddRequest.of(workspace, name, options)
    check_new_name(name)
    check_name_is_free(workspace, name)
    found = _find(request, source)
    found.source.info.synthetic |= request.synthetic
    register(workspace, found)
    # Rows that are left out on purpose stay out of the fingerprint, as they change no shard.
    found.source.skipped |= request.left_out
    write_left_out(workspace, found.source)
    _keep_raw_data_out_of_git(request, source, found)
    return found.source


def _keep_raw_data_out_of_git(request: AddRequest, source: object, found: Found) -> None:
    """Hide the images and tables from `git add --all`, where they lie inside the workspace."""
    named = [*request.files, *filter(None, [request.join])]
    places = [*(path.expanduser() for path in named), *(found.root / path for path in named)]
    if isinstance(source, str | Path):
        places.append(Path(source).expanduser())
    files = {path for entry in found.entries for path in (entry.path, entry.annotation) if path}
    # Unlike Path.is_file, this does not raise for a name that is too long.
    files |= {n for n in found.source.skipped if os.path.isfile(found.root / n)}  # noqa: PTH113
    places += [found.root / top for top in set(map(_top_folder, files))]
    # Whatever lies beside the samples is likely to be about the patients too.
    if any("/" not in file for file in files):
        places.append(found.root)

    workspace, hidden = request.workspace, set()
    own = [path.resolve() for path in (workspace.params, workspace.source(request.name))]
    for place in (path.resolve() for path in places if path.exists()):
        inside = place.is_relative_to(workspace.root.resolve())
        if not inside or place.is_relative_to(workspace.local.resolve()):
            continue
        # A folder such as data/ may hold the workspace's own files beside the user's.
        if any(path.is_relative_to(place) for path in own):
            below = (found.root.resolve() / file for file in files)
            for file in (file for file in below if file.is_relative_to(place)):
                hidden.add(place / file.relative_to(place).parts[0])
        else:
            hidden.add(place)
    for place in sorted(hidden):
        if hidden.isdisjoint(place.parents) and not any(p.is_relative_to(place) for p in own):
            keep_out_of_git(place)


def _top_folder(path: str) -> str:
    """Return a relative path's first folder. A path that leads elsewhere gives its last."""
    if path.startswith(("/", "../")):
        return path.rpartition("/")[0] or "/"
    return path.partition("/")[0]


def _find(request: AddRequest, source: "str | Path | pd.DataFrame | None") -> Found:
    if request.name in DATASETS:
        if not isinstance(source, str | os.PathLike | None):
            raise UserError(f"The source of {request.name} is a path, not {type(source).__name__}.")
        refuse_slide_options(request)
        return find_published(request, None if source is None else os.fspath(source))
    if source is None:
        raise UserError(
            f"{unknown('published dataset', request.name, DATASETS)} For your own data, give its "
            f"folder or manifest: histodg add {request.name} SOURCE."
        )
    return examine(request, read_samples(request, source))


def examine(request: ReadRequest, samples: SampleTable) -> Found:
    """Read and check the files, and describe the dataset that they make."""
    given, entries = samples.given, samples.entries
    if samples.kind == "patches":
        refuse_slide_options(request)
        return find_patches(request, given, entries)
    if request.bits:
        raise UserError("--bits is only for patches. Leave it out.")
    if samples.kind == "slides":
        from histodg.sources.slides.survey import find_slides

        slide_mpp = request.for_slides.get("slide_mpp")
        return find_slides(request, given, entries, _tiling(request), slide_mpp)
    if samples.kind == "labelled_slides":
        return find_labelled_slides(request, given, entries, _bag_tiling(request))
    for_pixels = [
        *request.for_slides,
        *(name for name in ("size", "mpp") if getattr(request, name)),
    ]
    if for_pixels:
        flags = ", ".join(map(flag, for_pixels))
        raise UserError(f"{flags}: only for pixels, and {given} lists features. Leave it out.")
    return find_bags(request, given, entries)


def _bag_tiling(request: ReadRequest) -> Tiling:
    if given := [o for o in ("outside", "min_annotated", "origin") if o in request.for_slides]:
        flags = ", ".join(map(flag, given))
        raise UserError(f"{flags}: only for a manifest of slide,annotation,domain. Leave it out.")
    fields = {k: value for k, value in request.for_slides.items() if k in Tiling.model_fields}
    return Tiling(**{"tile": BAG_TILE, "mpp": request.mpp or Tiling().mpp, **fields})


def _tiling(request: ReadRequest) -> Tiling:
    from histodg.sources.slides.regions import parse_mapping

    fields = {k: value for k, value in request.for_slides.items() if k in Tiling.model_fields}
    fields["classes"] = parse_mapping(request.map)
    if request.mpp:
        fields["mpp"] = request.mpp
    if "outside" in fields:
        fields["outside"] = class_name(fields["outside"])
        if fields["outside"] in ("", EXCLUDE, IGNORE):
            raise UserError(
                "--outside takes a class, such as normal. Leave it out to skip unannotated tissue."
            )
    if fields.get("min_annotated", 1) <= 0.5:
        raise UserError("--min-annotated must be above 0.5, or a tile could have two classes.")
    return Tiling(**fields)


def _held_out(info: DatasetInfo) -> str:
    """Say how a sweep will hold this dataset's samples out."""
    sites = len(info.domains)
    if info.design == "in turn":
        return "Each domain is held out in turn."
    if info.design == "site folds":
        return f"Its {sites} sites are dealt whole into folds, as some are small or they are many."
    if info.design == "patient folds":
        return "With one site, folds of patients are held out, and no new site is tested."
    if sum(map(len, info.folds.values())) > sites:
        return "The table's folds are held out. A site lies in several, so no new site is tested."
    return f"The table's {len(info.folds)} folds of whole sites are held out."


def summary(workspace: Workspace, source: Source) -> str:
    """Describe a dataset that was just added, and say what to type next."""
    info, slides = source.info, source.kind == "slides"
    facts, unit = [info.form], "groups" if info.kind == "patches" else "patients"
    if source.tiling:
        facts.append(f"from tiles of {source.tiling.tile} px at {source.tiling.mpp:g} µm/px")
    if source.mpp:
        facts.append(f"{source.mpp:.3g} µm/px")
    facts.append(info.target.description)
    if source.skipped:
        listed = os.path.relpath(left_out_file(workspace, info.name))
        facts.append(f"{len(source.skipped):,} left out (listed in {listed})")
    lines = ["Slides with each class (their tiles are cut later):"] if slides else []
    sweep = "histodg sweep"
    if load_settings(workspace.params).dataset != info.name:
        sweep += f" -d {info.name}"
    lines += [
        format_counts(source.counts, source.groups, not slides, unit),
        f"\nRegistered {info.name} and {info.name}{SMALL_SUFFIX}: {', '.join(facts)}.",
        f"{_held_out(info)} Next:",
        f"  histodg inspect {info.name}",
        f"  {sweep}",
    ]
    return "\n".join(lines)
