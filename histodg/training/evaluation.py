"""Scoring each sample exactly once, in groups that do not depend on the number of processes."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import chain, pairwise

import numpy as np
import pandas as pd
import torch
from numpy.typing import NDArray
from torch import Tensor

from histodg.algorithms import ALGORITHMS
from histodg.planning.methods import Method
from histodg.runs.fold import ALL_SITES
from histodg.runs.predictions import score_each, score_without_each_fold
from histodg.runs.record import Part, Scores
from histodg.targets.base import Predictions, Truth
from histodg.training.order import Rows
from histodg.training.rows import RunRows

GROUP_SIZE = 64
"""Part of the result for ARM and MTL, whose predictions depend on the batch."""

Predicted = tuple[Truth, Predictions]


class Diverged(Exception):
    """A loss or a prediction is no longer finite."""


class Evaluator:
    """Predicts and scores the validation and held-out samples of one run."""

    def __init__(
        self,
        data: RunRows,
        predict: Callable[[Tensor], Tensor],
        adapt: Callable[[Tensor], Tensor] = lambda outputs: outputs,
        inputs: Callable[[Sequence[Rows]], Iterator[Tensor]] | None = None,
    ) -> None:
        """`predict` maps each input to a row, and `adapt` a whole domain's rows to outputs.

        `inputs` yields the inputs of each group of samples. By default they are unaugmented.
        """
        self._inputs = inputs or data.unaugmented
        self.data, self.predict, self.adapt = data, predict, adapt
        self.fold, self.target = data.fold, data.target
        self._depends_on_batch = ALGORITHMS[Method.parse(data.spec.method).rule].uses_test_batches

    def validation(self) -> tuple[dict[str, Scores], list[Scores]]:
        """Gives a checkpoint's `validation` and `leave_fold_out`."""
        predicted = self._predict_aside(self.fold.validation)
        leave_fold_out = []
        if not self.fold.is_final_fit and not self.fold.validation_only and len(predicted) == 1:
            ((truth, predictions),) = predicted.values()
            groups = self.data.groups.iloc[np.concatenate(self.data.validation_parts)].to_numpy(str)
            leave_fold_out = score_without_each_fold(self.target, truth, predictions, groups)
        return self._score(predicted), leave_fold_out

    def in_domain(self) -> dict[str, Scores]:
        """Scores the training domains' parts set aside, if other domains do the validating."""
        if not self.fold.validation_only:
            return {}
        return self._score(self._predict_aside(self.fold.training))

    def held_out(self) -> dict[str, Predictions]:
        return self._predict({domain: self.data.rows[domain] for domain in self.fold.held_out})

    def score_parts(self, domain: str, predictions: Predictions) -> dict[Part, Scores]:
        rows = self.data.rows[domain]
        labels, aside = self.data.labels[rows], self.data.aside[rows]
        parts: dict[Part, NDArray[np.bool_]] = {"all": np.ones(len(rows), bool)}
        if not self.fold.dealing:
            parts |= {"in": ~aside, "out": aside} if aside.any() else {"in": ~aside}
        scores = score_each(
            self.target, [(labels[own], predictions[own]) for own in parts.values()]
        )
        groups = self.data.groups.iloc[rows].to_numpy(str)
        for found, own in zip(scores, parts.values(), strict=True):
            found.patients = len(set(groups[own])) if (groups[own] != "").all() else None
        return dict(zip(parts, scores, strict=True))

    def table(
        self, patches: pd.DataFrame, by_step: Mapping[int, Mapping[str, Tensor]]
    ) -> pd.DataFrame:
        """Returns the run's predictions, in the layout of histodg.runs.predictions."""
        scored = [
            (step, self.data.rows[domain], predictions.numpy())
            for step, domains in sorted(by_step.items())
            for domain, predictions in domains.items()
        ]
        columns = self.target.prediction_columns
        about = ["key", "group", *self.target.columns]
        names = [domain for _, domains in sorted(by_step.items()) for domain in domains]
        nothing = 0, np.zeros(0, np.int64), np.zeros((0, len(columns)), np.float32)
        steps, members, parts = zip(nothing, *scored, strict=True)
        rows, predictions = np.concatenate(members), np.concatenate(parts)
        return pd.DataFrame(
            {
                "step": np.repeat(steps, list(map(len, members))),
                "domain": pd.Series(["", *names]).repeat(list(map(len, members))).array,
                **{name: patches[name].array[rows] for name in about},
                "part": pd.Series(["in", "out"]).array[self.data.aside[rows].astype(int)],
                **dict(zip(columns, predictions.T, strict=True)),
            }
        )

    def _predict_aside(self, domains: list[str]) -> dict[str, Predicted]:
        rows = {d: own for d in domains if len(own := self.data.validation_rows(d))}
        predictions = self._predict(rows)
        if self.fold.dealing:
            rows = {ALL_SITES: np.concatenate(list(rows.values()))}
            predictions = {ALL_SITES: np.concatenate(list(predictions.values()))}
        return {name: (self.data.labels[rows[name]], predictions[name]) for name in rows}

    def _score(self, predicted: Mapping[str, Predicted]) -> dict[str, Scores]:
        # Nothing reads their confusion matrices, which would double the size of a record.
        scores = score_each(self.target, list(predicted.values()), detailed=False)
        return dict(zip(predicted, scores, strict=True))

    def _batches(self, rows: Rows) -> list[Rows]:
        """Whole groups are joined. A short last one stays apart, as it may round otherwise."""
        whole, size = len(rows) // GROUP_SIZE * GROUP_SIZE, GROUP_SIZE
        if not self._depends_on_batch:
            size *= max(1, self.data.scored_at_once // GROUP_SIZE)
        ends = sorted({*range(0, whole, size), whole, len(rows)})
        return [rows[start:stop] for start, stop in pairwise(ends)]

    def _predict(self, rows: Mapping[str, Rows]) -> dict[str, Predictions]:
        # The index's order is shuffled, so each group is a mix of one domain's classes.
        groups = [(d, batch) for d, members in rows.items() for batch in self._batches(members)]
        world = self.data.world
        mine = [groups[number][1] for number in world.share(len(groups))]
        results = [self.predict(samples).float() for samples in self._inputs(mine)]
        shares = world.gather_objects([result.cpu() for result in results])
        gathered: dict[str, list[Tensor]] = {domain: [] for domain in rows}
        for (domain, _), result in zip(groups, chain(*shares), strict=True):
            gathered[domain].append(result)
        found = {
            domain: self.target.predict(self.adapt(torch.cat(parts))).numpy()
            for domain, parts in gathered.items()
        }
        if not all(np.isfinite(predictions).all() for predictions in found.values()):
            raise Diverged
        return found
