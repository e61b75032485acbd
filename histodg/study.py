"""Defines `Study`, the Python counterpart of the `histodg` commands.

Each method imports what it needs when it runs, so that importing this module is fast.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, Self, Unpack

from histodg.errors import UserError
from histodg.workspace import ORIGINAL, Workspace

if TYPE_CHECKING:
    from pandas import DataFrame
    from webdataset import WebDataset

    from histodg.auto.outcome import AutoResult
    from histodg.deploy import Model
    from histodg.deploy.export.command import Export, ExportFormat
    from histodg.deploy.local.calibration import Calibrated
    from histodg.deploy.local.commands import Evaluation
    from histodg.deploy.local.options import CalibrateOptions, EvaluateOptions
    from histodg.deploy.prediction.command import Prediction
    from histodg.deploy.prediction.options import ExportOptions, PredictOptions
    from histodg.diagnosis.survey import Diagnosis
    from histodg.doctor.examination import Examination
    from histodg.render.report import Report
    from histodg.sources.fingerprint import Source
    from histodg.sources.options import AddOptions
    from histodg.sweep.options import Slurm, SweepOptions
    from histodg.sweep.reporting import ReportOptions, RunFilters
    from histodg.sweep.status import Status
    from histodg.workspace.upgrade import Upgrade


class Study:
    """A Study opens a workspace, and does from Python what the `histodg` commands do in it.

    Expected failures raise `histodg.UserError`. Relative paths start at the current folder, but
    those within settings start at the workspace, as they do in params.yaml.
    """

    def __init__(self, folder: str | Path) -> None:
        self.workspace = Workspace.open(Path(folder).expanduser())

    @classmethod
    def create(cls, folder: str | Path) -> Self:
        """Write a new workspace into a new or empty folder, as `histodg init` does."""
        from histodg.workspace.template import create_workspace

        return cls(create_workspace(Path(folder).expanduser()).root)

    @classmethod
    def find(cls) -> Self:
        """Open the study that contains the current folder."""
        study = cls((workspace := Workspace.find()).root)
        # In a queued DVC experiment, only the found workspace knows the user's own checkout.
        study.workspace = workspace
        return study

    @classmethod
    def auto(
        cls,
        source: str | Path | DataFrame | None,
        *,
        out: str | Path,
        minutes: float | None = None,
        name: str | None = None,
        settings: Mapping[str, object] | None = None,
        **options: Unpack[AddOptions],
    ) -> AutoResult:
        """Go from a cohort to a model in the workspace `out`, which is made or continued.

        `minutes` is the time to spend, and without it the usual candidates are tried. `name` is the
        dataset's. `settings` are written into params.yaml, by dotted name. With None as the source,
        the workspace keeps its dataset.
        """
        from histodg.auto.command import run_auto

        folder = Path(out).expanduser()
        return run_auto(source, folder, minutes=minutes, name=name, settings=settings, **options)

    def __repr__(self) -> str:
        return f"Study({str(self.workspace.root)!r})"

    def add(
        self, name: str, source: str | Path | DataFrame | None = None, **options: Unpack[AddOptions]
    ) -> Source:
        """Register patches, slides, feature files, or one of the paper's datasets.

        `source` is a folder, a manifest as a file or a DataFrame, or Parquet, HDF5 or tar files. A
        DataFrame's relative paths start at the current folder. `column` and `map` may be dicts.
        """
        from histodg.sources.add import add_dataset

        return add_dataset(self._upgraded(), name, source, **options)

    def inspect(
        self, name: str, *, output: str | Path | None = None, samples: int = 6, force: bool = False
    ) -> str:
        """Describe a dataset and what would make its benchmark mislead, and draw a contact sheet.

        It warns of imbalance where one class of a domain has three times the patches of another,
        and of confounding where knowing the slide removes 90% of the errors of a constant guess.
        Near-duplicates are found by perceptual hashes, and confirmed by their grey detail.
        """
        from histodg.audit.report import inspect_dataset

        workspace = self._with_plugins()
        return inspect_dataset(workspace, name, output=output, samples=samples, force=force)

    def diagnose(
        self,
        name: str | Sequence[str],
        *,
        backbone: str | Sequence[str] | None = None,
        patches: int = 300,
        out: str | Path | None = None,
        force: bool = False,
    ) -> tuple[Diagnosis, list[Path]]:
        """Measure the shifts between a dataset's domains. It returns them, and the files written.

        Without a `backbone`, the features are colour, texture and the shape of nuclei, of `patches`
        patches from each class and domain. A slide is described by the mean of its bag.
        """
        from histodg.diagnosis.command import diagnose_dataset

        return diagnose_dataset(
            self._upgraded(), name, backbone=backbone, patches=patches, out=out, force=force
        )

    def plan(
        self,
        *,
        estimate: bool = False,
        workers: int | None = None,
        screen: bool = False,
        **options: Unpack[SweepOptions],
    ) -> str:
        """Describe what `sweep` would train. `estimate` times a few steps of each experiment."""
        from histodg.sweep.preview import describe_plan
        from histodg.sweep.request import request_of

        request = request_of(self._with_plugins(), options)
        text = describe_plan(self.workspace, request, screen)
        if estimate:
            from histodg.sweep.estimate import describe_cost

            text += "\n" + describe_cost(self.workspace, request, workers)
        return text

    def sweep(
        self,
        *,
        workers: int | None = None,
        screen: bool = False,
        queue: bool = False,
        slurm: Slurm | None = None,
        **options: Unpack[SweepOptions],
    ) -> Status:
        """Train the runs that are missing, and make a DVC experiment of each dataset and method."""
        from histodg.sweep.launch import run_sweep
        from histodg.sweep.request import request_of

        if slurm and slurm.gpus:
            options["settings"] = {**options.get("settings", {}), "train.processes": slurm.gpus}
        request = request_of(self._with_plugins(), options)
        return run_sweep(self.workspace, request, workers, screen, queue, slurm)

    def status(self, *, every_sweep: bool = False) -> Status:
        """List the runs of the latest sweep, and the experiments in DVC's queue."""
        from histodg.sweep.status import read_status

        return read_status(self._upgraded(), every_sweep)

    def report(
        self,
        *,
        out: str | Path | None = None,
        figures: Literal["svg", "png"] = "svg",
        force: bool = False,
        **options: Unpack[ReportOptions],
    ) -> Report:
        """Score the latest runs and the earlier ones comparable with them, and give a verdict.

        `out` is a folder for the report's files.
        """
        from histodg.reporting.command import make_report
        from histodg.sweep.history import gather_runs

        # Loading plug-ins imports torch, which is slow, and only `current` needs them.
        workspace = self._with_plugins() if options.get("current") else self._upgraded()
        report = make_report(workspace, gather_runs(workspace), **options)
        if out is not None:
            report.save(out, figures=figures, force=force)
        return report

    def forget(
        self,
        *,
        latest: bool = False,
        undo: bool = False,
        **filters: Unpack[RunFilters],
    ) -> str:
        """Hide from reports the runs that match every filter, and say which they are.

        `latest` means the runs that the latest sweep added. Nothing is deleted: `undo`, or sweeping
        the runs again, brings them back.
        """
        from histodg.reporting.forget import forget_runs

        return forget_runs(self._upgraded(), latest=latest, undo=undo, **filters)

    def fit(
        self,
        method: str,
        *,
        dataset: str | None = None,
        settings: Mapping[str, object] | None = None,
        out: str | Path | None = None,
        force: bool = False,
    ) -> Model:
        """Train one method on all training domains of a dataset, by default the workspace's.

        `settings` change those of params.yaml, by dotted name. `out` is a file for the model.
        """
        from histodg.deploy.fitting.command import fit_model

        return fit_model(
            self._upgraded(), method, dataset=dataset, settings=settings, out=out, force=force
        )

    def predict(
        self,
        model: Model | str | Path,
        source: str | Path | DataFrame,
        *,
        out: str | Path | None = None,
        force: bool = False,
        **options: Unpack[PredictOptions],
    ) -> Prediction:
        """Score patches, slides or feature files, read as `add` reads them but without labels.

        Only `out` writes files.
        """
        from histodg.deploy.prediction.command import predict

        return predict(self.workspace, model, source, out=out, force=force, **options)

    def evaluate(
        self,
        model: Model | str | Path,
        source: str | Path | DataFrame,
        *,
        out: str | Path | None = None,
        force: bool = False,
        **options: Unpack[EvaluateOptions],
    ) -> Evaluation:
        """Score a model on labelled cases, as `add` reads them. `out` is a folder for its files."""
        from histodg.deploy.local.commands import evaluate

        return evaluate(self.workspace, model, source, out=out, force=force, **options)

    def calibrate(
        self,
        model: Model | str | Path,
        source: str | Path | DataFrame,
        *,
        out: str | Path | None = None,
        force: bool = False,
        **options: Unpack[CalibrateOptions],
    ) -> Calibrated:
        """Fit a temperature and a threshold on labelled local cases, as a new model."""
        from histodg.deploy.local.commands import calibrate

        return calibrate(self.workspace, model, source, out=out, force=force, **options)

    def export(
        self,
        model: Model | str | Path,
        *,
        to: ExportFormat,
        out: str | Path,
        force: bool = False,
        **options: Unpack[ExportOptions],
    ) -> Export:
        """Write a model as an ONNX file, or as a folder for WSInfer and QuPath.

        The export holds the standardization, merged LoRA weights, every member of an ensemble and a
        calibrated temperature and threshold. Nothing is written unless it is within 1e-4 of
        `predict`. ONNX weights of over 1.8 GB go in a `.data` file, which must stay beside it.
        """
        from histodg.deploy.export.command import export

        return export(self.workspace, model, to=to, out=out, force=force, **options)

    def shards(
        self,
        dataset: str,
        domains: str | Sequence[str] | None = None,
        *,
        variant: str = ORIGINAL,
        transform: Callable[[Any], Any] | None = None,
        part: Literal["training", "validation", "test"] | None = None,
        fold: str | None = None,
        trial: int = 0,
        metadata: bool = False,
        length: bool = False,
    ) -> WebDataset:
        """Stream the (image, label) pairs of some domains or all, for your own training loop.

        `part` keeps the samples that histodg's own runs have there in this `trial`. `fold` is a
        fold's name or a site that it holds out, and without one the parts are those of `fit`.
        `metadata` adds a third item, a dict of `site`, `patient` and `key`. With `length`, `len`
        gives this rank's number of samples.

        Shards that are not here are streamed from the remote. Under DDP each rank gets an equal
        share, and another in each epoch, so fewer samples than there are ranks may be left out.
        """
        from histodg.shards.loader import variant_index, web_dataset

        index = variant_index(self._with_plugins(), dataset, variant)
        if domains is None:
            domains = index.description.info.domains
        chosen = [domains] if isinstance(domains, str) else domains
        rows = None
        if part is not None:
            from histodg.training.fold_rows import rows_of_part

            rows = rows_of_part(self.workspace, index, fold, part, trial)
        elif fold is not None:
            raise UserError('A fold needs a part: "training", "validation" or "test".')
        return web_dataset(
            index, self.workspace, chosen, transform, rows=rows, metadata=metadata, length=length
        )

    def upgrade(self, *, dry_run: bool = False, force: bool = False) -> Upgrade:
        """Bring the pipeline files and settings up to date. Nothing is trained or packed again."""
        from histodg.workspace.upgrade import upgrade_workspace

        return upgrade_workspace(self.workspace, dry_run=dry_run, force=force)

    def doctor(self, *, timeout: float = 10) -> Examination:
        """Check the installation, the devices, free disk and the remote.

        It changes nothing, and contacts only the workspace's default remote.
        """
        from histodg.doctor.examination import examine

        return examine(self.workspace, timeout=timeout)

    def algorithms(self, name: str | None = None) -> str:
        """List the methods, the plug-ins' too, with their papers and hyper-parameters."""
        from histodg.planning.listing import list_algorithms

        return list_algorithms(self.workspace, name)

    def check_algorithm(self, name: str) -> str:
        """Put an update rule through the contract that every built-in one meets.

        On a toy task its terms must be finite, every parameter must move, and it must reach 90%
        accuracy. Prediction must be repeatable, resuming must change nothing, and two processes
        must make the update of one. If the rule is `capturable`, replayed steps must be right.
        """
        from histodg.planning.listing import check_algorithm

        return check_algorithm(self.workspace, name)

    def _upgraded(self) -> Workspace:
        """Returns the workspace, and refuses one whose pipeline comes from another release."""
        from histodg.workspace.template import require_upgraded

        require_upgraded(self.workspace)
        return self.workspace

    def _with_plugins(self) -> Workspace:
        """Loads the plug-ins again, as a notebook may have edited them or used another study."""
        from histodg.plugins import reload_plugins

        reload_plugins(self._upgraded())
        return self.workspace
