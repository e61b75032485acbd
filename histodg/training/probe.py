"""Fits a probe, which is a penalized linear model of frozen features, as one run."""

import time
from pathlib import Path

import numpy as np
import torch
from threadpoolctl import threadpool_limits
from torch import Tensor

from histodg.algorithms import ALGORITHMS
from histodg.models.probe import BagStatistics, probe_encoder
from histodg.planning.resolved import ResolvedMethod
from histodg.runs.record import Checkpoint
from histodg.targets import Classes, Floats, Target
from histodg.training.evaluation import Diverged, Evaluator
from histodg.training.history import History, Outcome
from histodg.training.order import Rows
from histodg.training.rows import FrozenRows

MOST_VALUES = 2**28
"""A probe learns from at most a gigabyte of features. Beyond that, it takes a random sample."""
MOST_ITERATIONS = 500


def solve(
    target: Target,
    features: Tensor,
    truth: Tensor,
    weights: Tensor,
    sites: Tensor | None = None,
    penalty: float = 1,
) -> tuple[Tensor, Tensor]:
    """Returns the coefficients (K, F) and intercepts (K,) that are most probable given the samples.

    The standardized `features` share the target's `prior_variance` equally, so the penalty suits
    any width. `sites` numbers each sample's site. Each site then has an intercept of its own, which
    absorbs its prevalence, and the one that is returned is their mean.
    """
    # torch has this solver too, but its optimizers spend seconds on importing the compiler.
    from scipy.optimize import minimize

    count, width = features.shape
    # Grades have an output for each border between them, and those share their coefficients.
    outputs = target.width if target.has_class_logits else 1
    variance = target.prior_variance / penalty
    site_count = 1 if sites is None else int(sites.max()) + 1
    sizes = [outputs * width, target.width, site_count * outputs]
    # The slopes are in units of their prior deviation, where the penalty is a plain square.
    slope_unit, shift_deviation = (variance / width) ** 0.5, (variance / 2) ** 0.5
    # This changes no result. It makes the sites' shifts about as steep as the rest, for the solver.
    shift_unit = slope_unit * site_count**0.5

    def model(unknowns: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Returns the coefficients, each sample's intercepts, and the penalty."""
        slopes, intercepts, shifts = unknowns.split(sizes)
        shifts = shift_unit * shifts.view(site_count, outputs)
        own = shifts.new_zeros(count, outputs) if sites is None else shifts[sites]
        prior_loss = slopes.square().sum() + (shifts / shift_deviation).square().sum()
        coefficients = (slope_unit * slopes.view(outputs, width)).to(features.dtype)
        return coefficients, slope_unit * intercepts + own, prior_loss / 2

    def objective(values: Floats) -> tuple[float, Floats]:
        unknowns = torch.tensor(values, device=features.device, requires_grad=True)
        coefficients, intercepts, prior_loss = model(unknowns)
        loss = (
            target.probe_loss(features @ coefficients.T + intercepts, truth, weights) + prior_loss
        )
        (gradient,) = torch.autograd.grad(loss, unknowns)
        return loss.item(), gradient.cpu().numpy()

    limits = {"maxiter": MOST_ITERATIONS, "gtol": 1e-4, "ftol": 1e-9}
    # SciPy's own threads would compete with torch's, for vectors that are too short to gain.
    with threadpool_limits(1, user_api="blas"):
        solved = minimize(
            objective, np.zeros(sum(sizes)), jac=True, method="L-BFGS-B", options=limits
        )
    coefficients, intercepts, _ = model(torch.tensor(solved.x, device=features.device))
    return coefficients.expand(target.width, -1), intercepts.mean(0).to(features.dtype)


class ProbeTrainer:
    """Fits twice: without the validation samples to score those, and then with them.

    Nothing is selected, so the model that is kept and tested learns from every training patient.
    """

    def __init__(self, data: FrozenRows, resolved: ResolvedMethod) -> None:
        self.data, self.spec, self.method = data, data.spec, resolved.method
        of_bags = self.spec.data.kind != "patches"
        encoder = probe_encoder(data.width, of_bags, with_spread=bool(self.method.spread))
        self._standardizer = encoder.standardizer if isinstance(encoder, BagStatistics) else encoder
        self.model = ALGORITHMS[self.method.rule](
            encoder,
            features=encoder.features,
            classes=data.target.width,
            domains=data.fold.slices,
            hparams=self.spec.hparams,
        ).to(data.world.device)
        self.evaluator = Evaluator(
            data, self._predict, inputs=lambda groups: (self._vectors(rows, 0) for rows in groups)
        )

    def run(self, checkpoint_file: Path) -> Outcome:
        """A probe takes seconds, so it writes no `checkpoint_file`."""
        data, history = self.data, History()
        training = data.fold.training
        try:
            started = time.perf_counter()
            self.fit([data.training_rows(domain) for domain in training])
            validation, leave_fold_out = self.evaluator.validation()
            checkpoint = Checkpoint(
                step=0,
                losses={},
                validation=validation,
                leave_fold_out=leave_fold_out,
                in_domain=self.evaluator.in_domain() if self.spec.held_out else {},
            )
            validated = time.perf_counter()
            warnings = self.fit([data.rows[domain] for domain in training])
            history.timings.training = time.perf_counter() - validated
            predicted = self.evaluator.held_out()
        except Diverged:
            return Outcome(history, True, None, ["The probe's predictions are not finite."])
        history.add(checkpoint, self.model.state_dict())
        history.add_held_out(checkpoint, predicted, self.evaluator)
        history.timings.evaluation = time.perf_counter() - started - history.timings.training
        return Outcome(history, False, None, warnings)

    def fit(self, by_site: list[Rows]) -> list[str]:
        """Fits the model to these rows of each site, and returns any warnings."""
        data, target, views = self.data, self.data.target, self.data.view_count
        rows, warnings = np.concatenate(by_site), []
        sites = np.repeat(np.arange(len(by_site)), [len(own) for own in by_site])
        if len(rows) > (most := MOST_VALUES // (views * self._standardizer.features)):
            warnings.append(f"A probe learns from a random {most:,} of the training samples.")
            kept = np.sort(np.random.default_rng(0).permutation(len(rows))[:most])
            rows, sites = rows[kept], sites[kept]
        truth, weights = data.labels[rows], np.ones(len(rows))
        if isinstance(target, Classes):  # Every class weighs the same in all.
            sizes = np.bincount(truth)
            weights = len(rows) / np.count_nonzero(sizes) / sizes[truth]
        features = torch.cat([self._vectors(rows, view) for view in range(views)])
        self._standardizer.fit(features[: len(rows)])

        def for_each_view(values: np.ndarray) -> Tensor:
            return torch.from_numpy(np.concatenate([values] * views)).to(features.device)

        slopes, intercepts = solve(
            target,
            self._standardizer(features),
            for_each_view(truth),
            for_each_view(weights / views),
            for_each_view(sites) if self.method.intercepts else None,
            float(self.spec.hparams["probe_penalty"]),
        )
        self.model.head.load_state_dict({"weight": slopes, "bias": intercepts})
        return warnings

    def _vectors(self, rows: Rows, view: int) -> Tensor:
        vectors = self.data.vectors(rows, view)[:, : self._standardizer.features]
        return vectors.to(self.data.world.device)

    @torch.no_grad()
    def _predict(self, vectors: Tensor) -> Tensor:
        return self.model.classify(self._standardizer(vectors))
