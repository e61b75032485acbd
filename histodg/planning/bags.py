"""What planning does differently where a sample is a bag of features."""

from typing import NoReturn

from histodg.algorithms import ALGORITHMS
from histodg.config import TrainSettings
from histodg.models import BackboneSource
from histodg.models.pooling import POOLINGS
from histodg.planning.frozen_space import BAG_CHECKPOINTS
from histodg.planning.methods import Method
from histodg.runs.record import Protocol

NEEDS_IMAGES = "needs pixels, and this dataset holds only stored features"
NEEDS_PATCHES = "trains on pixels, and here a sample is a slide's bag of features"

STORED_FEATURES = "stored features"
"""This stands for `train.backbone` in runs on features that were made elsewhere."""


def _no_network() -> NoReturn:
    raise RuntimeError("Stored features come without their backbone.")


NO_BACKBONE = BackboneSource(_no_network, STORED_FEATURES)


def bag_settings(train: TrainSettings, kind: str) -> TrainSettings:
    """Fix each setting that has no bearing on bags at one value, so that it changes no key."""
    fixed: dict[str, object] = {"frozen": True, "pooling": POOLINGS.spelling(train.pooling)}
    if kind == "bags":
        of_images = "ssl_weights", "input_size", "standardize", "borders", "precision"
        fixed |= {name: TrainSettings.model_fields[name].default for name in of_images}
        fixed |= {"backbone": STORED_FEATURES, "views": 0}
    return train.model_copy(update=fixed)


def bag_obstacle(method: Method, kind: str) -> str | None:
    """Return why the method cannot train on such bags, in words that follow its name."""
    needs_pixels = ALGORITHMS[method.rule].needs_pixels
    if kind == "slides":
        return NEEDS_PATCHES if needs_pixels or method.recipe else None
    treats_images = method.normalizer or method.augmenter or method.scanner
    needs_images = needs_pixels or treats_images or method.backbone
    return NEEDS_IMAGES if needs_images and kind == "bags" else None


def bag_protocol(protocol: Protocol, train: TrainSettings) -> Protocol:
    return protocol.model_copy(
        update={
            "eval_every": train.eval_every or -(-train.steps // BAG_CHECKPOINTS),
            "split_by": "group",
            "pooling": train.pooling,
            "bag_size": train.bag_size,
        }
    )
