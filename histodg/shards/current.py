"""Whether a dataset's shards are those of its source and settings, and making them so.

DVC's lock counts as evidence only where it matches both ends: the inputs as they are, and the
index that is here. Without such an entry, the shards are out of date.
"""

import hashlib
import json
import math
import shutil
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from functools import reduce
from pathlib import Path
from typing import Any

from filelock import FileLock

from histodg._util.files import (
    atomic_directory,
    atomic_file,
    digest,
    file_digest,
    link_or_copy,
    write_text,
)
from histodg._util.progress import say
from histodg._util.yaml_text import read_yaml
from histodg.config import ShardSettings, load_settings
from histodg.dataset import SMALL_SUFFIX
from histodg.errors import DamagedFile, UserError
from histodg.shards.index import (
    DESCRIPTION_FILE,
    FORMAT,
    Index,
    Location,
    read_description,
    read_index,
)
from histodg.sources.misread import require_read_correctly
from histodg.workspace import ORIGINAL, Workspace
from histodg.workspace.cache import Cache
from histodg.workspace.dvc import build_shards, locked_stages, stage_of


def current_index(workspace: Workspace, name: str) -> Index:
    """The index of a dataset, whose shards are built first if they are missing or out of date."""
    require_read_correctly(workspace, name)
    location = Location.of(workspace, name)
    if (reason := why_stale(workspace, name)) or not _has_shards(location):
        say(f"Bringing the shards of {name} up to date: {reason or 'some are not here'}.")
        if warning := resharding_warning(workspace, name, load_settings(workspace.params).shards):
            say(warning)
        build_shards(workspace, [(name, ORIGINAL)], stream=True)
    return read_index(location)


def require_current(workspace: Workspace, name: str) -> None:
    """Refuses shards that are out of date, for a command that builds nothing."""
    if reason := why_stale(workspace, name):
        raise UserError(
            f"The shards of {name} are not up to date: {reason}. Run `histodg inspect {name}` or a "
            "sweep to build them, and then this command again."
        )


def why_stale(workspace: Workspace, name: str) -> str | None:
    """A clause that says why the index cannot be used, or None. It reads a few small files."""
    stages = locked_stages(workspace)
    if not (workspace.index(name) / DESCRIPTION_FILE).is_file():
        return "they have not been built or pulled"
    full = name.removesuffix(SMALL_SUFFIX)
    for dataset in dict.fromkeys([full, name]):
        if reason := _mismatch(workspace, dataset, stages.get(stage_of(dataset), {})):
            return reason
    return None


def resharding_warning(workspace: Workspace, name: str, settings: ShardSettings) -> str | None:
    """Training shuffles shard by shard, so other shards mean another sample order and new runs.

    A `shards.patches` that cuts every domain as before gives the same bytes, and keeps the runs.
    """
    location = Location.of(workspace, name)
    if not (location.index / DESCRIPTION_FILE).is_file():
        return None
    try:
        description = read_description(location)
    except DamagedFile:
        return None
    if description.info.kind != "patches":
        return None
    shards = description.shards
    patches: Counter[str] = Counter()
    for shard in shards:
        patches[shard.domain] += shard.patches
    wanted = {domain: math.ceil(count / settings.patches) for domain, count in patches.items()}
    if wanted == Counter(shard.domain for shard in shards):
        return None
    return (
        f"warning: shards.patches={settings.patches} cuts {name} into {sum(wanted.values()):,} "
        f"shards instead of {len(shards):,}. That changes the order of the samples, so every run "
        "on it is trained again, and `histodg report` keeps the earlier runs apart. To keep them, "
        f"set shards.patches back ({max(shard.patches for shard in shards)} gives the same shards)."
    )


def _has_shards(location: Location) -> bool:
    return all((location.shards / s.path).is_file() for s in read_description(location).shards)


def _mismatch(workspace: Workspace, dataset: str, stage: dict[str, Any]) -> str | None:
    index = workspace.index(dataset)
    try:
        inputs = {workspace.root / dep["path"]: dep["md5"] for dep in stage["deps"]}
        outputs = {workspace.root / out["path"]: out["md5"] for out in stage["outs"]}
        settings, built = dict(stage["params"]["params.yaml"]), outputs[index]
    except (KeyError, TypeError, ValueError):
        return "data/dvc.lock does not say what they were built from"
    # A clone may have pulled a small dataset without the index of the whole one.
    here = {path: _dvc_hash(path) for path in (index, *inputs) if path.exists()}
    for path, locked in inputs.items():
        if here.get(path, locked) != locked:
            return f"{path.relative_to(workspace.root)} has changed since they were built"
    params = read_yaml(workspace.params)
    for setting, locked in settings.items():
        if reduce(_entry, setting.split("."), params) != locked:
            return f"{setting} has changed since they were built"
    if here.get(index, built) != built:
        return f"{index.relative_to(workspace.root)} is not the one that data/dvc.lock records"
    return None


def _entry(section: object, name: str) -> object:
    return section.get(name) if isinstance(section, dict) else None


def _dvc_hash(path: Path) -> str:
    """A file's or flat folder's address in DVC's cache."""
    if path.is_file():
        return file_digest(path, "md5")
    files = sorted(file for file in path.glob("[!.]*") if file.is_file())
    listing = [{"md5": file_digest(file, "md5"), "relpath": file.name} for file in files]
    return hashlib.md5(json.dumps(listing).encode()).hexdigest() + ".dir"


def build_once(
    workspace: Workspace, location: Location, inputs: object, build: Callable[[], None]
) -> None:
    """The first worker builds. The others wait, and link its files. `inputs` decide the bytes."""
    if workspace.root == workspace.main:
        build()
        _share_with_cache(location, workspace)
        return
    place = location.index.relative_to(workspace.root).as_posix()
    note = workspace.local / "builds" / digest([FORMAT, place, inputs])
    note.mkdir(parents=True, exist_ok=True)
    with FileLock(note / "lock"):
        with suppress(FileNotFoundError, UserError):
            _link(
                Location(Path((note / "builder").read_text("utf-8")), note / "index"),
                location,
                workspace,
            )
            print(f"Another experiment has built {place}, so its files are used.")
            return
        build()
        with atomic_directory(note / "index") as index:
            shutil.copytree(location.index, index, dirs_exist_ok=True)
        write_text(note / "builder", str(location.shards))


def _share_with_cache(location: Location, workspace: Workspace) -> None:
    """Replaces each shard that DVC's cache holds already, as another target's, with a link to it.

    DVC itself links only the files that are new to its cache, and would leave these as copies.
    """
    cache = Cache(workspace.main)
    for shard in read_description(location).shards:
        cached = cache.path(shard.md5)
        if cached.is_file() and file_digest(cached, "md5") == shard.md5:
            with atomic_file(location.shards / shard.path) as temporary:
                link_or_copy(cached, temporary)


def _link(built: Location, location: Location, workspace: Workspace) -> None:
    cache = Cache(workspace.main)
    with atomic_directory(location.shards) as folder:
        for shard in read_index(built).description.shards:
            (copy := folder / shard.path).parent.mkdir(exist_ok=True)
            try:
                link_or_copy(built.shards / shard.path, copy)
            except FileNotFoundError:  # the builder's DVC has moved it
                link_or_copy(cache.path(shard.md5), copy)
            if file_digest(copy, "md5") != shard.md5:
                raise UserError(f"{copy} is damaged.")
    with atomic_directory(location.index) as folder:
        shutil.copytree(built.index, folder, dirs_exist_ok=True)
