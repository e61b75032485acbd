"""Reading the output folders of DomainBed and HistoDomainBed as run records."""

import itertools
import json
import math
from pathlib import Path
from statistics import fmean
from typing import Any

from histodg._util.files import digest, file_digest
from histodg._util.progress import progress
from histodg.errors import UserError
from histodg.runs.collection import Gathered
from histodg.runs.record import Checkpoint, Environment, RunRecord, Scores, Timings
from histodg.runs.spec import CodeStamp, DataStamp, Protocol, RunSpec

RESULTS_FILE = "results.jsonl"

# The results number the domains and do not name them.
_MIDOG = [
    "canine_lung",
    "canine_lymphoma",
    "cutaneous_mast_cell",
    "human_breast",
    "human_neuroendocrine",
]
_ORGANS = ["colon", "ovarian", "stomach", "uterus"]
DOMAIN_NAMES = {
    "VLCS": ["C", "L", "S", "V"],
    "PACS": ["A", "C", "P", "S"],
    "OfficeHome": ["A", "C", "P", "R"],
    "MIDOG22": _MIDOG,
    "MIDOG22small": _MIDOG,
    "HISTOPANTUM": _ORGANS,
    "HISTOPANTUMsmall": _ORGANS,
}
DATASET_NAMES = {
    "WILDSCamelyon": "camelyon17",
    "CAMELYONsmall": "camelyon17_small",
    "MIDOG22": "midog22",
    "MIDOG22small": "midog22_small",
    "HISTOPANTUM": "histopantum",
    "HISTOPANTUMsmall": "histopantum_small",
}

Line = dict[str, Any]


def read_domainbed(folder: Path) -> Gathered:
    """Read a sweep's runs. One without a `done` file may be cut short, and counts as missing."""
    files = sorted(folder.rglob(RESULTS_FILE))
    if not files:
        raise UserError(f"{folder} holds no {RESULTS_FILE}. Name a sweep's --output_dir.")
    records: dict[str, RunRecord] = {}
    origins: dict[str, Path] = {}
    missing = []
    with progress("Reading runs", len(files)) as advance:
        for file in files:
            done = file.with_name("done").exists()
            record = _read_run(file, done)
            if record and not done:
                missing.append(record.spec.name)
            elif record:
                key = record.spec.key
                # A copy of a run's folder does no harm.
                if key in origins and file_digest(file) != file_digest(origins[key]):
                    raise _repeated(record.spec, origins[key].parent, file.parent)
                records[key], origins[key] = record, file
            advance(1)
    if not records:
        raise UserError(f"No run in {folder} has finished: none has a `done` file and results.")
    return Gathered(list(records.values()), missing)


def _repeated(spec: RunSpec, first: Path, second: Path) -> UserError:
    return UserError(
        f"{first} and {second} repeat one run with different results: {spec.method} on "
        f"{spec.dataset}, with the same --test_envs, --hparams_seed and --trial_seed. Give each "
        "repeat its own --trial_seed, as DomainBed's sweep does, or move all but one away."
    )


def _read_run(file: Path, done: bool) -> RunRecord | None:
    texts = file.read_bytes().splitlines(keepends=True)
    if texts and not done and not texts[-1].endswith(b"\n"):
        texts.pop()
    try:
        lines = [json.loads(text) for text in texts if text.strip()]
        # A restarted run appends to its file, and starts again from its first step.
        starts = [i for i in range(1, len(lines)) if lines[i]["step"] <= lines[i - 1]["step"]]
        return _record(lines[max(starts, default=0) :]) if lines else None
    except (ValueError, LookupError, TypeError, AttributeError) as error:
        cause = f"it has no field {error}" if isinstance(error, KeyError) else str(error)
        raise UserError(
            f"{file} is not as DomainBed writes it: {cause}. Mend it or move its folder away."
        ) from None


def _record(lines: list[Line]) -> RunRecord:
    spec = _spec(lines[-1])
    numbers = {domain: number for number, domain in enumerate(spec.data.domains)}
    checkpoints = [
        Checkpoint(
            step=line["step"],
            losses={},
            validation={d: _scores(line, numbers[d], "out") for d in spec.training_domains},
            held_out={
                d: {"in": _scores(line, numbers[d], "in"), "out": _scores(line, numbers[d], "out")}
                for d in spec.held_out
            },
        )
        for line in lines
    ]
    # DomainBed trains on after the loss stops being a number, and selects among those steps too.
    diverged = any(not math.isfinite(line.get("loss", 0)) for line in lines)
    warnings = ["The loss of some runs stopped being a number."] if diverged else []
    if spec.data.from_tcga and spec.method.startswith("SSL"):
        warnings.append("SSL was pretrained on TCGA, so it may have seen the held-out slides.")
    seconds = fmean(line.get("step_time", 0) for line in lines[1:] or lines) * spec.protocol.steps
    return RunRecord(
        spec=spec,
        # DomainBed records accuracy alone.
        measures=["accuracy", "f1"] if "env0_out_f1" in lines[-1] else ["accuracy"],
        status="finished",
        checkpoints=checkpoints,
        chosen_step=None,
        held_out={},
        uses_test_batches=spec.method in ("ARM", "MTL"),
        warnings=warnings,
        timings=Timings(training=seconds),
        environment=Environment(commit=None, versions={}, device="unknown", processes=1, threads=1),
    )


def _scores(line: Line, domain: int, part: str) -> Scores:
    name = f"env{domain}_{part}"
    f1 = line.get(f"{name}_f1")
    return Scores(accuracy=line[f"{name}_acc"], f1=f1, loss=math.nan, patches=0)


def _spec(line: Line) -> RunSpec:
    arguments, hparams = line["args"], line.get("hparams", {})
    source, method = arguments["dataset"], arguments["algorithm"]
    size = next(n for n in itertools.count() if f"env{n}_out_acc" not in line)
    domains = DOMAIN_NAMES.get(source, [])
    if len(domains) != size:
        domains = [f"env{number}" for number in range(size)]
    if unscored := [number for number in arguments["test_envs"] if number not in range(size)]:
        raise ValueError(
            f"its test_envs hold out domain {unscored[0]}, but it scores only {size}, from 0 on"
        )
    if hparams.get("ssl"):
        method = "SSL" if method == "ERM" else f"SSL+{method}"
    return RunSpec(
        dataset=DATASET_NAMES.get(source, source),
        method=method,
        held_out=[domains[number] for number in sorted(arguments["test_envs"])],
        draw=arguments["hparams_seed"],
        trial=arguments["trial_seed"],
        hparams={},
        protocol=Protocol(
            backbone="resnet18" if hparams.get("resnet18") else "DomainBed's default",
            steps=arguments.get("steps") or line["step"] + 1,
            eval_every=arguments.get("checkpoint_freq") or 0,
            split_by="patch",
            validation_fraction=arguments.get("holdout_fraction", 0.2),
            balance_classes=bool(hparams.get("class_balanced")),
            smallest_crop=0,
            rotate=False,
        ),
        data=DataStamp(
            fingerprint="unknown",
            variant="original",
            variant_version="",
            domains=domains,
            classes=[],
            positive=None,
            synthetic=False,
            from_tcga=source.startswith("HISTOPANTUM"),
        ),
        # DomainBed draws other values for each algorithm, so only overrides can be compared.
        code=CodeStamp(training=0, method=digest(arguments.get("hparams"))),
    )
