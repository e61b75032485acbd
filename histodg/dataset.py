"""What sources hand to the packer: a dataset's description, and its patches or bags."""

import math
import re
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, Literal

from pydantic import BaseModel, Field

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray

    from histodg.targets import Target

SMALL_SUFFIX = "_small"

Design = Literal["in turn", "site folds", "patient folds", "given folds"]
"""A few large sites are held out in turn, and any others in folds of whole sites. A single site has
folds of patients. Given folds are those of the table's own column."""


def unset(value: object) -> bool:
    """A field is written only where it is used, since DVC packs again whatever file has changed."""
    return not value


def encoder_name(stated: str) -> str:
    """Returns an encoder's name without the hash of its own code that STAMP appends to it."""
    return re.sub(r"-[0-9a-f]{8}$", "", stated)


def same_scale(first: float, second: float) -> bool:
    """Tells whether two sizes agree as well as scanners of one nominal magnification do."""
    return math.isclose(first, second, rel_tol=0.15)


class Tiling(BaseModel, frozen=True):
    """How slides are cut."""

    tile: int = 512
    mpp: float = 0.5
    min_tissue: float = 0.5
    min_annotated: float = 0.75
    max_per_slide: int | None = None
    classes: dict[str, str] = Field(default={})
    """What each annotation name stands for: a class, `exclude`, `ignore`, or "" if unmapped."""
    outside: str | None = None
    """The class of tissue that no annotation covers."""
    origin: Literal["auto", "slide", "bounds"] = "auto"
    """The corner that annotations count from. `auto` is `bounds` for GeoJSON, else `slide`."""
    icc: bool = Field(default=False, exclude_if=unset)
    """Whether a slide's colours are converted from its ICC profile to sRGB."""


class Recipe(BaseModel):
    """Training settings that belong to a dataset. params.yaml overrides them."""

    eval_every: int | None = None
    smallest_crop: float = 0.75
    rotate: bool = True
    large_batches: bool = False
    """Full CAMELYON17's `batch_size 64 ~ ⌊2^U(7,7.5)⌋`."""


class DatasetInfo(BaseModel):
    name: str
    domains: list[str]
    classes: list[str]
    positive: str | None
    """The class that F1 is of. None beyond two classes, where F1 is the macro average."""
    size: int
    """The side of every patch, or of a slide's tiles as they are embedded, in pixels. Bags: 0."""
    synthetic: bool = False
    from_tcga: bool = False
    small_fraction: float = 0.1
    recipe: Recipe = Recipe()
    small_recipe: Recipe = Recipe()
    kind: Literal["patches", "bags", "slides"] = Field(
        default="patches", exclude_if=lambda kind: kind == "patches"
    )
    """What a sample is: an image, stored features, or a slide that the embed stage makes a bag."""
    width: int | None = Field(default=None, exclude_if=unset)
    """Bags: the number of values in a row."""
    encoder: str | None = Field(default=None, exclude_if=unset)
    """Bags: what made the features, where the files say."""
    tile_microns: float | None = Field(default=None, exclude_if=unset)
    """Bags: the side in µm of the tissue that each row describes, where the files say."""
    tiling: Tiling | None = Field(default=None, exclude_if=unset)
    """Slides: how they are tiled."""
    target_kind: str = Field(default="classes", exclude_if=lambda kind: kind == "classes")
    """What is predicted. Grades list their `classes` in order. A number and survival have none."""
    design: Design = Field(default="in turn", exclude_if=lambda design: design == "in turn")
    """How samples are held out unless the `domains` settings say otherwise."""
    sizes: dict[str, list[int]] = Field(default={}, exclude_if=unset)
    """Where folds are dealt: by domain, the number of samples in each of `strata`."""
    folds: dict[str, list[str]] = Field(default={}, exclude_if=unset)
    """Where folds are given: the domains that have samples in each."""

    @property
    def strata(self) -> list[str]:
        """What the index's `label` numbers: the classes, or the strata of another target."""
        return self.classes or self.target.stratum_names

    @property
    def classes_in_turn(self) -> bool:
        """Whether the target is classes, and the sites are held out in turn.

        The keys of such a dataset's runs hash its samples together with their labels.
        """
        return self.target_kind == "classes" and self.design == "in turn"

    @property
    def target(self) -> "Target":
        from histodg.targets import target_of  # slow: it brings numpy

        return target_of(self)

    @property
    def form(self) -> str:
        """What its samples are like, as a phrase."""
        if self.kind == "bags":
            form = f"bags of width {self.width}"
            if self.encoder:
                form += f" by {self.encoder}"
            if self.tile_microns:
                form += f", of tiles {self.tile_microns:g} µm wide"
            return form
        if self.kind == "slides":
            return f"whole slides, embedded at {self.size} px"
        return f"{self.size} px"


@dataclass(frozen=True, slots=True)
class Patch:
    """One square 8-bit RGB image, encoded as it will be stored."""

    image: bytes
    extension: Literal["png", "jpg"]
    label: str
    group: str
    """The slide or patient, or "" where it is not known."""
    origin: str
    """Where it came from, relative to the source."""
    fold: str = ""
    """The fold that the source gives it, if any."""


@dataclass(frozen=True, slots=True, eq=False)
class Bag:
    """The features of one slide, a row a tile."""

    features: "NDArray[np.floating[Any]]"
    """(N, D), in float16 or float32."""
    coords: "NDArray[np.floating[Any]] | None" = None
    """(N, 2): x and y of each tile's top left corner."""
    tile: float | None = None
    """A tile's side."""
    unit: Literal["px", "um"] = "px"
    """`coords` and `tile` are in pixels of the slide's finest level, or in µm."""
    slide_size: tuple[int, int] | None = None
    """The width and height of the slide's finest level, in pixels."""
    encoder: str | None = None
    tile_microns: float | None = None
    """The side in µm of the tissue that each row describes, where the file states it."""

    def in_pixels(self, mpp: float) -> "Bag":
        """Converts the bag's places to pixels of a slide whose finest level has this µm/px."""
        if self.unit == "px" or self.coords is None:
            return self
        tile = self.tile and self.tile / mpp
        return replace(self, coords=self.coords / mpp, tile=tile, unit="px")


@dataclass(frozen=True, slots=True)
class LabelledSlide:
    """One sample of a dataset of bags or of slides."""

    name: str
    """Its own in its domain, and the same under any encoder."""
    label: str
    group: str
    origin: str
    sha256: str
    mpp: float | None
    read_bag: Callable[[], Bag] | None
    """None for a whole slide."""
    fold: str = ""
