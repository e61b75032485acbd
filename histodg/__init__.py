"""Benchmark domain-generalization algorithms on pathology data. Start with `Study`."""

import sys
from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from histodg.algorithms import register as register
    from histodg.auto.outcome import AutoResult as AutoResult
    from histodg.deploy.card import ModelCard as ModelCard
    from histodg.deploy.export.command import Export as Export
    from histodg.deploy.local.calibration import Calibrated as Calibrated
    from histodg.deploy.local.commands import Evaluation as Evaluation
    from histodg.deploy.local.options import CalibrateOptions as CalibrateOptions
    from histodg.deploy.local.options import EvaluateOptions as EvaluateOptions
    from histodg.deploy.local.options import ReadingOptions as ReadingOptions
    from histodg.deploy.model import Model as Model
    from histodg.deploy.model import load_model as load_model
    from histodg.deploy.prediction.command import Prediction as Prediction
    from histodg.deploy.prediction.options import ExportOptions as ExportOptions
    from histodg.deploy.prediction.options import PredictOptions as PredictOptions
    from histodg.deploy.prediction.slides import SlidePrediction as SlidePrediction
    from histodg.diagnosis.survey import Diagnosis as Diagnosis
    from histodg.doctor.examination import Examination as Examination
    from histodg.errors import UserError as UserError
    from histodg.models import backbone as backbone
    from histodg.models.pooling import pooling as pooling
    from histodg.render.report import Report as Report
    from histodg.sources.fingerprint import Source as Source
    from histodg.sources.options import AddOptions as AddOptions
    from histodg.stain import stain_treatment as stain_treatment
    from histodg.study import Study as Study
    from histodg.sweep.options import Slurm as Slurm
    from histodg.sweep.options import SweepOptions as SweepOptions
    from histodg.sweep.reporting import ReportOptions as ReportOptions
    from histodg.sweep.reporting import RunFilters as RunFilters
    from histodg.sweep.status import Status as Status
    from histodg.workspace.upgrade import Upgrade as Upgrade

    __version__: str

# Each is imported when first used, because torch takes seconds.
_HOMES = {
    "Study": "study",
    "Slurm": "sweep.options",
    "UserError": "errors",
    "AddOptions": "sources.options",
    "SweepOptions": "sweep.options",
    "ReportOptions": "sweep.reporting",
    "RunFilters": "sweep.reporting",
    "PredictOptions": "deploy.prediction.options",
    "ExportOptions": "deploy.prediction.options",
    "ReadingOptions": "deploy.local.options",
    "EvaluateOptions": "deploy.local.options",
    "CalibrateOptions": "deploy.local.options",
    "AutoResult": "auto.outcome",
    "Source": "sources.fingerprint",
    "Diagnosis": "diagnosis.survey",
    "Status": "sweep.status",
    "Report": "render.report",
    "Prediction": "deploy.prediction.command",
    "SlidePrediction": "deploy.prediction.slides",
    "Evaluation": "deploy.local.commands",
    "Calibrated": "deploy.local.calibration",
    "Export": "deploy.export.command",
    "Upgrade": "workspace.upgrade",
    "Examination": "doctor.examination",
    "load_model": "deploy.model",
    "Model": "deploy.model",
    "ModelCard": "deploy.card",
    "register": "algorithms",
    "backbone": "models",
    "pooling": "models.pooling",
    "stain_treatment": "stain",
}
__all__ = list(_HOMES)


def __getattr__(name: str) -> object:
    if name == "__version__":
        from importlib.metadata import version

        return version("histodg")
    if name not in _HOMES:
        raise AttributeError(f"module 'histodg' has no attribute {name!r}")
    return getattr(import_module(f"histodg.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]


# A workspace's stage may be an earlier release's, whose next import would fail without a cause.
if "stages" in sys.modules:
    import_module("histodg.migrations.old_stages").refuse_old_stage()
