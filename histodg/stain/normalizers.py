"""Defines the built-in normalizers, which match a patch's stain to a reference image."""

import importlib.util
from pathlib import Path

import numpy as np

from histodg._util.images import Image, decode
from histodg._util.program import import_tiatoolbox
from histodg.errors import UserError
from histodg.stain.base import Normalizer, stain_treatment
from histodg.stain.estimate import (
    Floats,
    estimate_stains,
    is_flat,
    optical_density,
    percentiles,
    render,
    restain,
    unmixing,
)


def read_reference(path: Path | None) -> Image:
    """Reads the image at `path`, or else TIAToolbox's `stain_norm_target()`."""
    if path is None:
        # Importing TIAToolbox to ask for the image would take ten seconds.
        package = importlib.util.find_spec("tiatoolbox")
        if package is None or package.origin is None:
            raise UserError("The default stain reference comes with tiatoolbox. Install it.")
        path = Path(package.origin).parent / "data" / "target_image.png"
    try:
        return decode(path.read_bytes())
    except (OSError, ValueError) as error:
        raise UserError(f"Cannot read the stain reference {path}: {error}.") from None


def _separate(image: Image) -> tuple[Floats, Floats, Floats] | None:
    """Returns the stain vectors, each pixel's density, and each stain's 99th percentile."""
    density = optical_density(image)
    stain = estimate_stains(image, density)
    if stain is None:
        return None
    planes = unmixing(stain.vectors).astype(np.float32) @ density.reshape(-1, 3).T
    strongest = np.array([percentiles(plane, 99)[0] for plane in planes], np.float32)
    return (stain.vectors, density, strongest) if strongest.min() > 1e-3 else None


@stain_treatment
class Macenko(Normalizer):
    """Redraws a patch with the reference's stain vectors and strengths (Macenko 2009).

    A patch that does not show two stains, such as a blank one, passes through unchanged.
    """

    def __init__(self, reference: Image) -> None:
        separated = _separate(reference)
        if separated is None:
            raise UserError("shards.reference does not show two stains. Choose an H&E image.")
        self.vectors, _, self.strongest = separated

    def __call__(self, image: Image) -> Image | None:
        separated = _separate(image)
        if separated is None:
            return None
        vectors, density, strongest = separated
        return render(restain(density, vectors, self.vectors, self.strongest / strongest))


@stain_treatment
class Reinhard(Normalizer):
    """Matches the reference's mean and spread in LAB, through TIAToolbox (Reinhard 2001)."""

    def __init__(self, reference: Image) -> None:
        self.normalizer = import_tiatoolbox("tools.stainnorm").ReinhardNormalizer()
        self.normalizer.fit(reference)

    def __call__(self, image: Image) -> Image | None:
        if is_flat(image) or min(self.normalizer.get_mean_std(image)[1]) < 1e-3:
            return None
        return np.asarray(self.normalizer.transform(image), np.uint8)
