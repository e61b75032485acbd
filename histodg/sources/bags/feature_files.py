"""The feature files of TRIDENT, CLAM and STAMP, and plain arrays, as bags."""

import json
import os
import re
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import replace
from importlib import import_module
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from histodg.dataset import Bag, encoder_name
from histodg.errors import UserError
from histodg.sources import limits
from histodg.sources.bags import containers
from histodg.sources.bags.containers import COORDS, CUT_OFF, FEATURES, Contents
from histodg.sources.images import Unreadable, require_file

_STAMP_V1_STEP, _STAMP_V1_MICRONS = 224, 256.0


def placed(bag: Bag, coords: NDArray[Any] | None, contents: Contents, folder: Path) -> Bag:
    """The bag with these coordinates, unless they cannot be understood."""
    if coords is None or not np.isfinite(coords).all():
        return bag
    places = np.ascontiguousarray(coords, np.float32)
    if contents.text("unit") == "um" or "tile_size_um" in contents.attributes:
        tile = contents.size("tile_size_um") or contents.size("tile_size") or usual_step(places)
        return replace(bag, coords=places, tile=tile, unit="um")
    of_stamp = "feats" in contents.arrays and (
        "extractor" in contents.attributes or "augmented" in contents.arrays
    )
    if of_stamp and not (places % _STAMP_V1_STEP).any():
        return _by_stamp_v1(bag, places / _STAMP_V1_STEP, folder)
    width, height = (int(contents.size(f"level0_{side}")) for side in ("width", "height"))
    tile = contents.size("patch_size_level0") or usual_step(places)
    size = (width, height) if width and height else None
    return replace(bag, coords=places, tile=tile, slide_size=size)


def _by_stamp_v1(bag: Bag, steps: NDArray[np.floating], folder: Path) -> Bag:
    """It goes row by row, and writes y before x only where it read the slide from its own cache.

    So y is the axis that never falls. Where both or neither do, a guess could mirror the map.
    """
    first_rises, second_rises = ((np.diff(axis) >= 0).all() for axis in steps.T)
    if first_rises == second_rises:
        return bag
    microns = _stamp_v1_microns(folder)
    places = (steps[:, ::-1] if first_rises else steps) * microns
    return replace(bag, coords=np.ascontiguousarray(places, np.float32), tile=microns, unit="um")


def _stamp_v1_microns(folder: Path) -> float:
    """A tile's side is not in the feature files, but in a file beside them."""
    with suppress(OSError, ValueError, TypeError):
        stated = Contents({}, dict(json.loads((folder / "info.json").read_bytes())))
        return stated.size("microns") or _STAMP_V1_MICRONS
    return _STAMP_V1_MICRONS


def usual_step(places: NDArray[np.float32]) -> float | None:
    """The commonest step along a row or a column: CLAM starts a grid at each piece of tissue."""
    gaps = []
    for lines in (places, places[:, ::-1]):
        across, along = np.diff(np.unique(lines, axis=0), axis=0).T
        gaps.append(along[across == 0])
    steps, counts = np.unique(np.concatenate(gaps), return_counts=True)
    return float(steps[counts.argmax()]) if len(steps) else None


SUFFIXES = (".h5", ".hdf5", ".pt", ".pth", ".npy", ".npz")
"""Where one slide has several files, the earlier kind is taken: it is likelier to have places."""

_HDF5, _TORCH = SUFFIXES[:2], SUFFIXES[2:4]
_TRIDENT_FOLDER = re.compile(r"/(\d[\d.]*)x_(\d+)px_\d+px_overlap/(?:slide_)?features_([^/]+)$")
_MICRONS_AT_1X = 10
"""A pixel's nominal side: 20× is 0.5 µm/px."""
_DENSE_WIDTH = 64
"""No encoder this wide gives a row of zeros. A few counts a tile may well be."""


def is_feature_file(path: str | Path) -> bool:
    name = str(path).lower()
    # Slideflow keeps the tiles' places in NAME.index.npz, beside the features in NAME.pt.
    return name.endswith(SUFFIXES) and not name.endswith(".index.npz")


def prepare_readers(paths: Iterable[str]) -> None:
    """Import torch once, before workers are forked, and only if a file needs it."""
    if any(path.lower().endswith(_TORCH) for path in paths):
        import_module("torch")


def read_bag(path: Path) -> Bag:
    """Raises a UserError that names the file and what is wrong with it."""
    try:
        return load_bag(path)
    except Unreadable as reason:
        raise UserError(f"Cannot read the features in {path}: {reason}.") from None


def load_bag(path: Path) -> Bag:
    """Raises Unreadable, for those who list many files' faults."""
    if sign := _sign_of_writing(path):
        raise Unreadable(
            f"it is still being written, as {sign}; wait for the extraction or, if that died, "
            "delete what it left of this slide and run it again"
        )
    require_file(path, limits.BAG_BYTES)
    contents = _contents(path)
    features, coords = contents.array(FEATURES), contents.array(COORDS)
    if features is None:
        if coords is not None and not contents.others:
            raise Unreadable(_COORDINATES_ONLY)
        held = ", ".join([*contents.arrays, *contents.others][:8]) or "nothing"
        raise Unreadable(f"it has no array named features or feats, but {held}")
    features = _as_rows(features)
    if coords is not None:
        coords = coords[0] if coords.ndim == 3 and len(coords) == 1 else coords
        if len(features) == 1 and coords.shape != (1, 2):
            coords = None  # a slide encoder's vector, beside the places of the tiles that it saw
        elif coords.shape != (len(features), 2) or coords.dtype.kind not in "iuf":
            raise Unreadable(
                f"it has {len(features):,} rows of features, but coordinates of the shape "
                f"{coords.shape}; extract it again"
            )
    if (flags := contents.arrays.get("augmented")) is not None:
        if flags.size != len(features):
            raise Unreadable(
                f"it has {len(features):,} rows of features, but {flags.size:,} flags for the "
                "augmented ones; extract it again"
            )
        original = flags.ravel() == 0
        features, coords = features[original], None if coords is None else coords[original]
    _require_usable(features)
    if folder := _TRIDENT_FOLDER.search(path.absolute().parent.as_posix()):
        # TRIDENT's .pt files state nothing themselves.
        names = ("target_magnification", "patch_size", "encoder")
        contents.attributes = dict(zip(names, folder.groups(), strict=True)) | contents.attributes
    encoder = encoder_name(contents.text("encoder") or contents.text("extractor"))
    bag = Bag(features, encoder=encoder or None, tile_microns=_tile_microns(contents))
    return placed(bag, coords, contents, path.parent)


def _tile_microns(contents: Contents) -> float | None:
    """STAMP states a tile's side in µm, and TRIDENT in pixels at a magnification."""
    if microns := contents.size("tile_size_um"):
        return microns
    if contents.text("unit") == "um":
        return contents.size("tile_size") or None
    if magnification := contents.size("target_magnification"):
        return contents.size("patch_size") * _MICRONS_AT_1X / magnification or None
    return None


_COORDINATES_ONLY = (
    "it has coordinates only, as in the patches/ folder of CLAM and TRIDENT; give the files in "
    "h5_files/, pt_files/ or features_<encoder>/"
)


def _sign_of_writing(path: Path) -> str | None:
    for lock in (Path(f"{path}.lock"), path.parent / f"{path.stem}.lock"):
        if os.path.lexists(lock):
            return f"{lock.name} shows"
    # CLAM's .h5 grows batch by batch, and is readable all the while. Its .pt comes at the end.
    if path.parent.name == "h5_files" and os.path.lexists(path):
        finished = path.parent.with_name("pt_files")
        if not (finished / f"{path.stem}.pt").exists() and any(finished.glob("*.pt")):
            return "pt_files/ has other slides and not this one"
    return None


def _contents(path: Path) -> Contents:
    suffix = path.suffix.lower()
    if suffix not in SUFFIXES:
        raise Unreadable(f"it is no feature file, whose name ends in {', '.join(SUFFIXES)}")
    try:
        with path.open("rb") as file:
            if file.read(24).startswith(b"version https://git-lfs"):
                raise Unreadable("it is a Git LFS pointer; fetch it with `git lfs pull`")
        if suffix in _HDF5:
            return containers.read_hdf5(path)
        return containers.read_torch(path) if suffix in _TORCH else containers.read_numpy(path)
    except Unreadable:
        raise
    except PermissionError as error:
        raise Unreadable(error.strerror) from None
    except BlockingIOError:
        raise Unreadable("it is still being written: another program has locked it") from None
    except Exception as error:  # each library raises many kinds
        detail = str(error).split(". ")[0].strip()[:120] or type(error).__name__
        raise Unreadable(f"{CUT_OFF} ({detail})") from None


def _as_rows(features: NDArray[Any]) -> NDArray[Any]:
    """(N, D) in float16 or float32. One vector is a bag of one, and a batch of one is opened."""
    if not features.size:
        raise Unreadable("an empty bag: no tissue was found on the slide")
    if features.dtype.kind in "iu" and features.shape[1:] == (2,):
        raise Unreadable(_COORDINATES_ONLY)
    if features.dtype.kind != "f":
        raise Unreadable(f"its values are {features.dtype}, and features are floating-point")
    if not features.ndim or sum(side > 1 for side in features.shape) > 2:
        raise Unreadable(f"its shape is {features.shape}, and a bag's is (tiles, width)")
    sides = [side for side in features.shape if side > 1] if features.ndim > 2 else features.shape
    rows = features.reshape(-1, sides[-1] if sides else 1)
    with np.errstate(over="ignore"):
        return np.ascontiguousarray(rows, np.float16 if rows.itemsize == 2 else np.float32)


def _require_usable(features: NDArray[Any]) -> None:
    if not len(features):
        raise Unreadable("an empty bag: all its rows are augmented copies")
    if bad := int((~np.isfinite(features).all(axis=1)).sum()):
        raise Unreadable(
            f"{bad:,} of its {len(features):,} rows hold NaN or infinity; extract it again, in "
            "float32 if half precision overflowed"
        )
    if features[-1].any():
        return
    if not len(filled := np.flatnonzero(features.any(axis=1))):
        raise Unreadable("all its values are zero; extract it again")
    if features.shape[1] >= _DENSE_WIDTH:
        raise Unreadable(
            f"it has only zeros after row {filled[-1] + 1:,} of {len(features):,}, so it is padded "
            "or still being written; save only the tiles' rows"
        )
