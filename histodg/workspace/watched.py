"""Notes of what decides a result and is hidden from DVC, so that it notices a change.

A stage cannot depend on weights or installed code themselves: they may lie anywhere, and a queued
experiment's copy of the workspace lacks them. Nor can it name a setting that params.yaml may leave
out, so the domains' roles and the selecting measure are noted here too.
"""

import json
from pathlib import Path

from histodg._util.files import file_digest, write_text
from histodg.config import Settings
from histodg.errors import UserError
from histodg.workspace.installed_code import installed_versions
from histodg.workspace.paths import Workspace

HEADER = "# Written by the watch stage: the SHA-256 of each file that params.yaml names.\n"
CODE_HEADER = "# Written by the watch stage: the installed code that methods come from.\n"


def write_digests(workspace: Workspace, settings: Settings) -> None:
    reference = settings.shards.reference
    # An empty digest would have DVC delete the normalized shards.
    if reference and not (workspace.main / reference).is_file():
        raise UserError(
            f"shards.reference names {workspace.main / reference}, which is not a file."
        )
    parts = [part.strip() for method in settings.algorithms for part in method.split("+")]
    backbones = [settings.train.backbone, settings.train.ssl_weights or "", *parts]
    named = {"reference": [reference or ""], "weights": [b.rpartition(":")[2] for b in backbones]}
    for kind, names in named.items():
        files = [file for name in names if name for file in _files(workspace.main, name)]
        text = HEADER + "".join(f"{digest}\n" for digest in sorted(set(map(file_digest, files))))
        _update(workspace, kind, text)
    design = {**settings.domains.model_dump(), "select_by": settings.report.selection_metric}
    if settings.domains.test and settings.report.ensemble == "methods":
        design["tunes_blend"] = True
    if settings.defaults:
        design["defaults"] = settings.defaults
    _update(workspace, "design", json.dumps(design) + "\n")
    versions = [f"{name} {version}\n" for name, version in installed_versions(workspace).items()]
    _update(workspace, "code", CODE_HEADER + "".join(versions))


def _update(workspace: Workspace, name: str, text: str) -> None:
    path = workspace.root / "data" / "watched" / name
    if not path.is_file() or path.read_text() != text:
        write_text(path, text)


def _files(root: Path, name: str) -> list[Path]:
    """Returns the named file, or those of a Hugging Face model's folder. Most names give none."""
    path = root / Path(name).expanduser()
    places = path.iterdir() if (path / "config.json").is_file() else [path]
    return [place for place in places if place.is_file()]
