"""One training can have several keys. It is done once, and its result is filed under each.

`ERM` with `train.backbone: X` trains what `ERM+X` does with any `train.backbone`, and a precision
that is named trains what `auto` did where it chose that precision. The keys cannot be merged:
released runs are stored under each, and each stands in a row of its own.
"""

import shutil
from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import product
from pathlib import Path

from histodg._util.files import atomic_file
from histodg._util.progress import counted, say
from histodg.algorithms import ALGORITHMS
from histodg.planning.methods import Method
from histodg.planning.recorded_settings import filed_under
from histodg.runs.record import RunRecord
from histodg.runs.spec import RunSpec
from histodg.runs.store import Needs, StoredRun
from histodg.workspace import Workspace


def reuse_twins(workspace: Workspace, specs: Iterable[RunSpec], needs: Needs) -> int:
    """Finish every run whose training the store holds under another key. Returns how many."""
    reused = sum(_reuse(workspace, spec, needs) for spec in specs)
    if reused:
        say(f"{counted(reused, 'run')} reused: the same training was done under another name.")
    return reused


def announce(workspace: Workspace, spec: RunSpec) -> None:
    """Note a run's key where its twins look, since they could not guess its `train.backbone`."""
    if Method.parse(spec.method).backbone:
        folder = _twins_folder(workspace, spec)
        folder.mkdir(parents=True, exist_ok=True)
        (folder / spec.key).touch()


def _spelt(spec: RunSpec, own_backbone: str | None, backbone: str, precision: str) -> RunSpec:
    method = replace(Method.parse(spec.method), backbone=own_backbone)
    protocol = spec.protocol.model_copy(update={"backbone": backbone, "precision": precision})
    return spec.model_copy(update={"method": method.name, "protocol": protocol})


def _backbone(spec: RunSpec) -> str:
    return Method.parse(spec.method).backbone or spec.protocol.backbone


def _twins_folder(workspace: Workspace, spec: RunSpec) -> Path:
    return workspace.local / "twins" / _spelt(spec, None, _backbone(spec), "auto").key


def _other_keys(workspace: Workspace, spec: RunSpec) -> Iterator[str]:
    used, protocol = _backbone(spec), spec.protocol
    spellings = {(None, used), (used, used), (used, protocol.backbone)}
    for (own, backbone), precision in product(spellings, {protocol.precision, "auto"}):
        yield _spelt(spec, own, backbone, precision).key
    yield from (path.name for path in _twins_folder(workspace, spec).glob("*"))


def _has_precision(record: RunRecord, spec: RunSpec) -> bool:
    if record.spec.protocol.precision == spec.protocol.precision:
        return True
    if spec.protocol.frozen:
        # Format 1 said float32 whatever the features were embedded in.
        return record.format > 1 and record.environment.precision == spec.protocol.precision
    always_float32 = ALGORITHMS[Method.parse(spec.method).rule].second_order
    return always_float32 or record.environment.precision == spec.protocol.precision


def _reuse(workspace: Workspace, spec: RunSpec, needs: Needs) -> bool:
    target = StoredRun.of(workspace, spec.key)
    if target.is_done(needs):
        return False
    for key in sorted({*_other_keys(workspace, spec)} - {spec.key}):
        twin = StoredRun.of(workspace, key)
        record = twin.finished() if twin.predictions.is_file() else None
        if record is None or not (twin.is_done(needs) and _has_precision(record, spec)):
            continue
        with target.claim() as claimed:
            if not claimed or target.is_done(needs):
                return False
            target.record.unlink(missing_ok=True)
            for stale in target.folder.glob("weights*"):
                stale.unlink()
            for source in [
                twin.predictions,
                *(twin.folder.glob("weights*") if needs.weights else ()),
            ]:
                with atomic_file(target.folder / source.name) as copy:
                    shutil.copyfile(source, copy)
            filed_under(record, spec).write(target.record)
            target.checkpoint.unlink(missing_ok=True)
        return True
    return False
