"""Turns simulated numbers into what the product's analysis takes. Nothing here is random."""

from collections.abc import Sequence

import numpy as np
import pandas as pd

from histodg.analysis.group_noise import DomainGroups
from histodg.analysis.intervals import Panel
from histodg.analysis.results import Results
from histodg.analysis.verdict import Verdict, judge
from histodg.config import ReportSettings
from histodg.runs import record
from histodg.runs.collection import Gathered
from histodg.runs.fold import Roles
from histodg.runs.predictions import score
from histodg.runs.spec import CodeStamp, DataStamp, Protocol, RunSpec
from histodg.targets import Floats
from histodg.targets.classes import CLASS_MEASURES, Labels


def panel_of(accuracies: Floats) -> Panel:
    """Builds a panel from each patient's accuracy, as methods × trials × domains × patients."""
    scores, patients = accuracies.mean(3), accuracies.shape[3]
    changes = (scores[..., None] - accuracies) / (patients - 1)
    changes = np.concatenate([changes, np.zeros_like(changes[:1])])
    groups = [
        DomainGroups(np.arange(patients) + domain * patients, np.ones(patients), of_domain)
        for domain, of_domain in enumerate(changes.transpose(2, 0, 1, 3))
    ]
    return Panel(scores, groups)


class Runs:
    """Collects ERM's simulated runs as records and predictions, and gives the verdict on them."""

    def __init__(
        self, domains: Sequence[str], classes: int = 2, roles: Roles | None = None
    ) -> None:
        self.positive, self._roles = 1 if classes == 2 else None, roles
        self._records: list[record.RunRecord] = []
        self._tables: dict[str, pd.DataFrame] = {}
        self._data = DataStamp(
            fingerprint="simulated",
            variant="original",
            variant_version="1",
            domains=list(domains),
            classes=[str(label) for label in range(classes)],
            positive="1" if classes == 2 else None,
            synthetic=True,
            from_tcga=False,
        )

    def add(
        self,
        domain: str,
        trial: int,
        checkpoints: list[record.Checkpoint],
        labels: Labels,
        patients: Labels,
        probabilities: Floats,
    ) -> None:
        """Adds a run that holds `domain` out. Its best checkpoint gives it these probabilities."""
        best = record.best_checkpoint(checkpoints, "balanced_accuracy")
        assert best is not None
        probabilities32 = probabilities.astype(np.float32)
        best.held_out = {domain: {"all": score(labels, probabilities32, self.positive)}}
        protocol = Protocol(
            backbone="simulated",
            steps=len(checkpoints),
            eval_every=1,
            split_by="group",
            validation_fraction=0.2,
            balance_classes=False,
            smallest_crop=1,
            rotate=False,
        )
        spec = RunSpec(
            dataset="simulated",
            method="ERM",
            held_out=[domain],
            roles=self._roles,
            draw=0,
            trial=trial,
            hparams={},
            protocol=protocol,
            data=self._data,
            code=CodeStamp(training=1, method="simulated"),
        )
        machine = record.Environment(commit=None, versions={}, device="", processes=1, threads=1)
        self._records.append(
            record.RunRecord(
                spec=spec,
                measures=list(CLASS_MEASURES),
                status="finished",
                checkpoints=checkpoints,
                chosen_step=best.step,
                held_out={},
                timings=record.Timings(),
                environment=machine,
            )
        )
        self._tables[spec.name] = pd.DataFrame(
            {"step": best.step, "domain": domain, "key": np.arange(len(labels)), "part": "in"}
            | {"group": np.char.add(domain, patients.astype(str)), "label": labels}
            | {f"p{label}": column for label, column in enumerate(probabilities32.T)}
        )

    def verdict(self) -> Verdict:
        gathered = Gathered(self._records, predictions=lambda run: self._tables[run.spec.name])
        settings = ReportSettings(metric="balanced_accuracy", select_by="balanced_accuracy")
        return judge(Results(gathered, settings), "simulated", "ERM", {})
