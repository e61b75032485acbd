"""Fitting the chosen method on all domains, and using the model. For research, not diagnosis."""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from histodg.deploy.fitting.final_runs import fit as fit
    from histodg.deploy.model import Model as Model
    from histodg.deploy.model import load_model as load_model
    from histodg.deploy.prediction.patches import predict_folder as predict_folder
    from histodg.deploy.prediction.slides import SlidePrediction as SlidePrediction
    from histodg.deploy.prediction.slides import predict_slide as predict_slide

# Each is imported when first used, so that loading a model does not bring in the trainer.
_HOMES = {
    "fit": "fitting.final_runs",
    "Model": "model",
    "load_model": "model",
    "predict_folder": "prediction.patches",
    "SlidePrediction": "prediction.slides",
    "predict_slide": "prediction.slides",
}
__all__ = list(_HOMES)


def __getattr__(name: str) -> object:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)
