"""Builds backbones. Importing this package registers the built-in ones."""

from histodg.models.base import BACKBONES, Backbone, BackboneSource, backbone
from histodg.models.encoders import ENCODERS
from histodg.models.lora import LORA_SPACE
from histodg.models.options import empty_backbone, trainable_backbone, whole_weights
from histodg.models.resolve import SSL, resolve_backbone

__all__ = [
    "BACKBONES",
    "ENCODERS",
    "LORA_SPACE",
    "SSL",
    "Backbone",
    "BackboneSource",
    "backbone",
    "empty_backbone",
    "resolve_backbone",
    "trainable_backbone",
    "whole_weights",
]
