"""Patches that show the same picture, even if recompressed, resized, mirrored or turned."""

import hashlib
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import cv2
import numpy as np
import pandas as pd
from numpy.typing import NDArray

from histodg._util.images import Image
from histodg.audit.hashes import as_hashes, near_clusters, perceptual_hash
from histodg.sources.workers import in_chunks

THUMBNAIL = 32
FLAT = 2
"""Below this deviation in grey levels a patch is blank, and only its exact copies count."""
ALIKE = 0.9
"""The least correlation between the detail of two copies."""
MOST_PICTURES = 64
"""How many different pictures of a cluster a patch is compared with."""


class Copies(NamedTuple):
    rows: list[int]
    exact: bool
    """Whether all have the very same pixels, in some orientation."""


def duplicate_sets(image_of: Callable[[int], Image], count: int) -> list[Copies]:
    """Find the sets of copies. Hashes pick the patches worth comparing, and their pixels decide."""
    hashes = b"".join(in_chunks("Hashing patches", partial(_hash, image_of), range(count), 5000))
    cluster = pd.Series(near_clusters(as_hashes(hashes)).of_row)
    suspects = cluster[cluster.duplicated(keep=False)]
    clusters = [rows.tolist() for rows in suspects.index.groupby(suspects).values()]
    found = in_chunks("Comparing patches", partial(_copies, image_of), clusters, 500)
    return [copies for of_cluster in found for copies in of_cluster]


def _thumbnail(image: Image) -> NDArray[np.float32]:
    grey = cv2.cvtColor(image, cv2.COLOR_RGB2GRAY).astype(np.float32)
    how = cv2.INTER_AREA if len(grey) >= THUMBNAIL else cv2.INTER_LINEAR
    return np.asarray(cv2.resize(grey, (THUMBNAIL, THUMBNAIL), interpolation=how), np.float32)


def _orientations(image: NDArray[Any]) -> Iterator[NDArray[Any]]:
    return (np.rot90(side, turns) for side in (image, image[::-1]) for turns in range(4))


def _exact_hash(image: Image) -> bytes:
    return hashlib.sha256(min(one.tobytes() for one in _orientations(image))).digest()


def _hash(image_of: Callable[[int], Image], row: int) -> bytes:
    grey = _thumbnail(image := image_of(row))
    return _exact_hash(image) * 2 if grey.std() < FLAT else perceptual_hash(grey)


def _detail(image: Image) -> NDArray[np.float32]:
    """Remove the broad shading, in which any two patches of a tissue's edge agree."""
    grey = _thumbnail(image)
    detail = cv2.GaussianBlur(grey, (0, 0), 0.7) - cv2.GaussianBlur(grey, (0, 0), 2)
    return np.asarray(detail / max(float(np.linalg.norm(detail)), 1e-6), np.float32)


def _copies(image_of: Callable[[int], Image], rows: Sequence[int]) -> list[Copies]:
    pictures: list[NDArray[np.float32]] = []
    picture_of: dict[bytes, int] = {}
    members: list[list[int]] = []
    for row in rows:
        image = image_of(row)
        if (pixels := _exact_hash(image)) not in picture_of:
            detail = _detail(image)
            turned = np.stack([one.ravel() for one in _orientations(detail)])
            recent = range(len(pictures))[-MOST_PICTURES:]
            alike = (n for n in recent if (turned @ pictures[n]).max() >= ALIKE)
            picture_of[pixels] = next(alike, len(pictures))
            if picture_of[pixels] == len(pictures):
                pictures.append(detail.ravel())
                members.append([])
        members[picture_of[pixels]].append(row)
    versions = np.bincount(list(picture_of.values()))
    return [Copies(same, bool(versions[n] == 1)) for n, same in enumerate(members) if len(same) > 1]
