"""The rows of benchmarks.gpu that check results, and time nothing."""

import sys
import traceback
from collections.abc import Callable, Mapping
from contextlib import closing, nullcontext
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from benchmarks.bench_workspace import Bench
from benchmarks.gpu_setup import Setup
from histodg.algorithms import ALGORITHMS, Algorithm, Outputs, Terms, register
from histodg.algorithms.capture.backbone import CapturedBackbone
from histodg.algorithms.capture.graph import no_waiting
from histodg.algorithms.capture.whole_step import CapturedStep
from histodg.algorithms.distributed import World
from histodg.config import Settings
from histodg.planning.specs import plan_runs
from histodg.runs.store import StoredRun
from histodg.sweep.executor import train_runs
from histodg.training.loop import Trainer

TOLERANCE = 0.05
"""Of a loss. 16 bits and the augmentation's rounding move it by less."""

Check = Callable[[], str | None]
"""Returns what is wrong."""


def _close(found: float, expected: float) -> str | None:
    if abs(found - expected) <= TOLERANCE * max(1, abs(expected)):
        return None
    return f"the loss is {found:.4f}, not {expected:.4f}"


def _settings(bench: Bench, rule: str, backbone: str, dropout: float, **train: object) -> Settings:
    plain = {"loader_workers": 0, "capture": False, "compile": False}
    settings = bench.settings(rule, backbone, 8, **plain | train)
    # So that the penalties are active in the steps that are watched.
    warmups = {name: 1 for name in ALGORITHMS[rule].hyperparameters if "warmup_steps" in name}
    hparams = {**settings.hparams, **warmups, "dropout": dropout}
    return settings.model_copy(update={"hparams": hparams})


def _losses(trainer: Trainer, first: int, watched: int) -> list[Tensor]:
    """The first steps tune kernels and make graphs. The others must not wait for the device."""
    with closing(trainer.data):
        batches = list(trainer.data.batches(range(first + watched)))
        losses = [trainer.step(*batch)["loss"] for batch in batches[:first]]
        with no_waiting() if trainer.world.device.type == "cuda" else nullcontext():
            return losses + [trainer.step(*batch)["loss"] for batch in batches[first:]]


def check_step(bench: Bench, rule: str, backbone: str, **train: object) -> str | None:
    """The first loss is the CPU's in float32."""
    plain = replace(bench, world=World()).trainer(
        _settings(bench, rule, backbone, 0, precision="float32")
    )
    (expected,) = _losses(plain, 1, 0)
    settings = _settings(bench, rule, backbone, 0, augment_on="device", **train)
    losses = _losses(bench.trainer(settings), 3, 2)
    return _close(losses[0].item(), expected.item()) if losses[-1].isfinite() else "it diverged"


def check_capture(
    bench: Bench, rule: str, backbone: str, whole: bool, **train: object
) -> str | None:
    """With dropout, the graphs pass the learner's comparison with eager steps, and are used."""
    settings = _settings(bench, rule, backbone, 0.1, augment_on="device", capture=True, **train)
    trainer = bench.trainer(settings)
    losses, graphs = _losses(trainer, 8, 2), trainer.learner.captured
    if not isinstance(graphs, CapturedStep if whole else CapturedBackbone) or not graphs.replays:
        return f"its {'step' if whole else 'backbone'} was not captured"
    return None if losses[-1].isfinite() else "it diverged"


class _ReadsItsLoss(Algorithm):
    capturable = True

    def objective(self, out: Outputs) -> Terms:
        if self._current.recording:  # its eager steps are watched too
            out.risk.item()
        return super().objective(out)


def check_ranks(bench: Bench, **train: object) -> str | None:
    losses = []
    for processes in (1, 2):
        workspace = replace(bench.workspace, main=bench.workspace.root / f"ranks{processes}")
        workspace.main.mkdir()
        settings = bench.settings("CORAL", "tiny", 8, steps=6, processes=processes, **train)
        spec = plan_runs(settings, workspace)[0]
        train_runs([spec], settings, workspace)
        record = StoredRun.of(workspace, spec.key).finished()
        assert record is not None
        losses.append(record.checkpoints[-1].losses["loss"])
    return _close(*losses)


def report(checks: Mapping[str, Check]) -> None:
    failures = 0
    for title, check in checks.items():
        try:
            problem = check()
        except Exception as error:  # a finding, and the other checks go on
            traceback.print_exc()
            problem = f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0]}"
        print(f"FAILED  {title}: {problem}" if problem else f"ok      {title}")
        failures += problem is not None
    if failures:
        sys.exit(1)


def _rules(setup: Setup, half: int) -> list[str]:
    return list(setup.size.checked_rules or ALGORITHMS)[half::2]


def eager(setup: Setup, half: int) -> None:
    backbone, bench = setup.size.checked_backbone, setup.few_patches(setup.size.small)
    check = partial(check_step, bench)
    checks = {r: partial(check, r, backbone) for r in _rules(setup, half)}
    if half:
        for rule in ("ERM", "MLDG"):
            checks[f"{rule} in float16"] = partial(check, rule, backbone, precision="float16")
        checks["ERM, compiled"] = partial(check, "ERM", "tiny", compile=True)
    report(checks)


def captured(setup: Setup) -> None:
    backbone, bench = setup.size.checked_backbone, setup.few_patches(setup.size.small)
    check = partial(check_capture, bench)
    checks = {
        f"{rule}, captured": partial(check, rule, backbone, ALGORITHMS[rule].capturable)
        for rule in setup.size.checked_rules or ALGORITHMS
    }
    register("ReadsItsLoss")(_ReadsItsLoss)
    checks |= {
        "ERM in float16, captured": partial(check, "ERM", backbone, True, precision="float16"),
        "Mixup, compiled and captured": partial(check, "Mixup", "tiny", False, compile=True),
        "a false declaration falls back": partial(check, "ReadsItsLoss", backbone, False),
    }
    report(checks)


def ranks(setup: Setup) -> None:
    if torch.cuda.device_count() == 1:
        print("skipped two ranks: they need two GPUs")
        return
    report(
        {
            title: partial(check_ranks, setup.few_patches(setup.size.small), capture=capture)
            for title, capture in [("two ranks", False), ("two ranks, captured", True)]
        }
    )
