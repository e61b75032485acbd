"""Normalizes and augments stains. Importing this package registers the built-in treatments."""

from histodg.stain import augmenters, normalizers
from histodg.stain.base import STAINS, Augmenter, Normalizer, stain_treatment
from histodg.stain.estimate import StainEstimate
from histodg.stain.scanner import ScannerAug

__all__ = [
    "STAINS",
    "Augmenter",
    "Normalizer",
    "ScannerAug",
    "StainEstimate",
    "augmenters",
    "normalizers",
    "stain_treatment",
]
