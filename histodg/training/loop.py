"""Trains one run by the protocol, step by step."""

import math
import time
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from histodg._util.progress import progress, say, show_validation
from histodg.algorithms import ALGORITHMS, Algorithm, Learner
from histodg.algorithms.base import sample_losses
from histodg.planning.parts import AVERAGED, SWAD
from histodg.planning.resolved import ResolvedMethod
from histodg.runs.record import Averaging, Checkpoint
from histodg.training.curves import CurveWriter
from histodg.training.evaluation import Diverged, Evaluator
from histodg.training.history import History, Outcome, load_checkpoint, save_checkpoint
from histodg.training.machine_use import MachineUse
from histodg.training.parts.swad import RunningMean, Swad
from histodg.training.parts.t3a import Prototypes
from histodg.training.rows import Encoder, RunRows


# No methods of Trainer: in a cycle of references, a run's networks would outlive it by many runs.
def _prepared(data: RunRows, encoder: Encoder, samples: Tensor, *draws: Tensor) -> Tensor:
    # Detached, or compiled code would depend on the shapes that these are views of.
    flat = (tensor.flatten(0, 1).detach() for tensor in (samples, *draws))
    inputs = encoder.prepare(data.augmented(*flat))
    return torch.unflatten(inputs, 0, samples.shape[:2])


def _predicted(learner: Learner, encoder: Encoder, samples: Tensor) -> Tensor:
    return learner.predict(encoder.prepare(samples.to(learner.world.device, non_blocking=True)))


class Trainer:
    """Every rank runs all of this, and reaches the same outcome."""

    def __init__(
        self,
        data: RunRows,
        resolved: ResolvedMethod,
        machine_use: MachineUse | None = None,
        curves: CurveWriter | None = None,
    ) -> None:
        self.curves = curves if data.world.rank == 0 else None
        self.data, self.spec, self.world = data, data.spec, data.world
        self.machine_use, method = machine_use or MachineUse(), resolved.method
        torch.manual_seed(data.seed)
        self.encoder = data.encoder(resolved, self.machine_use)
        of_classes = data.target.has_class_logits
        self.learner = Learner(
            ALGORITHMS[method.rule],
            self.encoder.network,
            features=self.encoder.features,
            classes=data.target.width,
            domains=data.fold.slices,
            hparams=self.spec.hparams,
            seed=data.seed,
            world=self.world,
            precision=self.encoder.precision,
            zero_head=self.spec.protocol.zero_head,
            head_only_steps=self._steps_in("head_first_share") if method.start else 0,
            prepare=partial(_prepared, data, self.encoder),
            # Bags differ in size from step to step, and other losses copy from the host.
            capture=self.machine_use.capture and self.spec.data.kind == "patches" and of_classes,
            loss=sample_losses if of_classes else data.target.losses,
        )
        predict = partial(_predicted, self.learner, self.encoder)
        self.evaluator = Evaluator(data, predict)
        if method.adaptation:
            t3a = Prototypes(self.learner.model.head, int(self.spec.hparams["t3a_supports"]))
            self.evaluator = Evaluator(data, partial(t3a.observe, predict), t3a.logits)
        self.history = History()
        self._unscorable: set[int] = set()
        self.swad = Swad() if method.averaging == SWAD else None
        self.mean: RunningMean | None = None
        if method.averaging == AVERAGED:
            self.mean = RunningMean(self._steps_in("average_after_share") + 1)

    @property
    def model(self) -> Algorithm:
        return self.learner.model

    def run(self, checkpoint_file: Path) -> Outcome:
        self._resume(checkpoint_file)
        if self.curves:
            self.curves.start(self.history.checkpoints)
        diverged, averaging, warnings = False, None, []
        try:
            with self.machine_use.explaining_the_compiler():
                self._train(checkpoint_file)
                if self.swad:
                    averaging = self._adopt_average(self.swad)
                with self._averaged():
                    self._score_held_out(self.history.checkpoints[-1])
        except Diverged:
            diverged = True
            warnings.append(f"Diverged after step {self.history.step}.")
            if self.swad:
                # The weights along the way are not what this method stands for.
                self.history = History(timings=self.history.timings)
        finally:
            self.learner.release_graphs()
        if averaging and self.swad and self.swad.threshold is None:
            warnings.append(
                "SWAD found no minimum of the validation loss, and averaged the last steps. Raise "
                "train.steps."
            )
        for checkpoint in self.history.checkpoints:
            if checkpoint.step in self.history.weights:
                self.learner.load_trained_weights(self.history.weights[checkpoint.step])
                self._score_held_out(checkpoint)
        if self._unscorable:
            diverged = True
            warnings.append(f"Held-out predictions are not finite at step {min(self._unscorable)}.")
        return Outcome(self.history, diverged, averaging, warnings)

    def step(self, samples: Tensor, labels: Tensor, *draws: Tensor) -> dict[str, Tensor]:
        return self.learner.step(samples, labels, *draws)

    def _train(self, checkpoint_file: Path) -> None:
        steps, every = (
            self.spec.final_step or self.spec.protocol.steps,
            self.spec.protocol.eval_every,
        )
        batches = self.data.batches(range(self.history.step, steps))
        saved = time.monotonic()
        with progress(self.spec.name, steps, self.history.step, self.world.rank == 0) as advance:
            while self.history.step < steps:
                stop = min(self.history.step + every, steps)
                with self._timed("training"):
                    terms: dict[str, list[Tensor]] = {}
                    for step in range(self.history.step + 1, stop + 1):
                        with self._timed("waiting_for_data"):
                            batch = next(batches)
                        for name, value in self.step(*batch).items():
                            terms.setdefault(name, []).append(value)
                        if average := self.swad or self.mean:
                            average.after_step(step, self.learner.trained_weights())
                        advance(1)
                    losses = {n: torch.stack(v).double().mean().item() for n, v in terms.items()}
                if not all(map(math.isfinite, losses.values())):
                    raise Diverged
                with self._averaged():
                    checkpoint = self._validate(stop, losses)
                    if self.spec.score_every_checkpoint and not self.swad:
                        self._score_held_out(checkpoint)
                if self.curves:
                    self.curves.add(checkpoint)
                if self.swad:
                    self.swad.after_validation(checkpoint.validation_loss)
                    if self.swad.ended:
                        return
                due = time.monotonic() - saved >= self.machine_use.save_seconds
                if due and stop < steps and self.world.rank == 0:
                    state = {name: part.state_dict() for name, part in self._parts().items()}
                    save_checkpoint(checkpoint_file, state)
                    saved = time.monotonic()

    def _validate(self, step: int, losses: dict[str, float]) -> Checkpoint:
        with self._timed("evaluation"):
            validation, leave_fold_out = self.evaluator.validation()
        checkpoint = Checkpoint(
            step=step, losses=losses, validation=validation, leave_fold_out=leave_fold_out
        )
        show_validation(checkpoint.mean_validation)
        if self.spec.final_step:  # Its validation samples have trained, so they choose nothing.
            self.history.checkpoints.clear()
        self.history.add(checkpoint, self.learner.trained_weights())
        return checkpoint

    def _score_held_out(self, checkpoint: Checkpoint) -> None:
        """Scores with the learner's present weights, which must be those of this checkpoint."""
        if checkpoint.held_out or not self.spec.held_out:
            return
        try:
            with self._timed("evaluation"):
                checkpoint.in_domain = self.evaluator.in_domain()
                predicted = self.evaluator.held_out()
        except Diverged:
            # Training goes on: the held-out domain has no say in it.
            self._unscorable.add(checkpoint.step)
            return
        self.history.add_held_out(checkpoint, predicted, self.evaluator)

    def _adopt_average(self, swad: Swad) -> Averaging:
        span, curve = swad.result(), self.history.checkpoints
        self.learner.load_trained_weights(span.mean)
        self.history = History(timings=self.history.timings)
        self._validate(self.spec.protocol.steps, curve[-1].losses)
        return Averaging(first_step=span.first, last_step=span.last, curve=curve)

    @contextmanager
    def _averaged(self) -> Iterator[None]:
        """The running mean, where there is one, is what a checkpoint scores and keeps."""
        if not (self.mean and self.mean.span):
            yield
            return
        latest = {name: tensor.clone() for name, tensor in self.learner.trained_weights().items()}
        self.learner.load_trained_weights(self.mean.span.mean)
        yield
        self.learner.load_trained_weights(latest)

    def _steps_in(self, share: str) -> int:
        return round(float(self.spec.hparams[share]) * self.spec.protocol.steps)

    def _parts(self) -> dict[str, Any]:
        parts = {
            "learner": self.learner,
            "history": self.history,
            "swad": self.swad,
            "mean": self.mean,
        }
        return {name: part for name, part in parts.items() if part is not None}

    def _resume(self, checkpoint_file: Path) -> None:
        first = self.world.rank == 0
        state = self.world.broadcast(load_checkpoint(checkpoint_file) if first else None)
        if state is not None:
            for name, part in self._parts().items():
                part.load_state_dict(state[name])
            if first:
                say(f"{self.spec.name}: resuming at step {self.history.step}")

    @contextmanager
    def _timed(self, kind: str) -> Iterator[None]:
        started = time.perf_counter()
        try:
            yield
        finally:
            timings = self.history.timings
            setattr(timings, kind, getattr(timings, kind) + time.perf_counter() - started)
