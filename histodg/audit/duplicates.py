"""Patches that show the same picture, even if recompressed, resized, mirrored or turned.

A hash is the signs of an image's 16 × 16 lowest cosine coefficients. Mirroring the image flips
known signs, so the hash and its transpose give all eight orientations.
"""

import hashlib
import math
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import cv2
import numpy as np
import pandas as pd
from numpy.typing import NDArray
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from histodg._util.images import Image
from histodg._util.progress import progress
from histodg.sources.workers import in_chunks

SIDE = 16
BITS = SIDE * SIDE
NEAR = 56
"""The most bits in which copies differ. Unrelated patches differ in about 128."""
ROUNDS = 48

Hashes = NDArray[np.uint8]
"""Images × (as it is, transposed) × 32 bytes."""


class Clusters(NamedTuple):
    of_row: NDArray[np.int32]
    comparisons: int


def perceptual_hash(grey: NDArray[np.float32]) -> bytes:
    signs = cv2.dct(grey)[:SIDE, :SIDE] > 0
    return np.packbits([signs, signs.T]).tobytes()


def as_hashes(content: bytes) -> Hashes:
    return np.frombuffer(content, np.uint8).reshape(-1, 2, BITS // 8)


def _eight_turns() -> Iterator[tuple[int, NDArray[np.uint8]]]:
    """Whether to take the transposed hash, and the signs to flip."""
    down, across = np.indices((SIDE, SIDE)) % 2
    for transposed in (0, 1):
        for flipped in (0 * down, down, across, down ^ across):
            yield transposed, np.packbits(flipped)


def near_clusters(hashes: Hashes) -> Clusters:
    """Join the hashes that are near in some orientation, by locality-sensitive hashing.

    Each round files the hashes under a few random bits, and looks each orientation up. A slot keeps
    one hash, so even a crowd of look-alikes costs at most 8 × ROUNDS comparisons a patch.
    """
    count, random = len(hashes), np.random.default_rng(0)
    # With 16 slots a hash, chance meetings stay in proportion to the number of hashes.
    width = math.ceil(math.log2(max(count, 256))) + 4
    octets = np.ascontiguousarray(hashes.transpose(1, 2, 0))
    cluster, comparisons = np.arange(count, dtype=np.int32), 0
    slots = np.empty(1 << width, np.int32)
    with progress("Looking for copies", ROUNDS) as advance:
        for _ in range(ROUNDS):
            # The first bit is the sign of the mean, which is always set.
            places = (1 + random.choice(BITS - 1, width, replace=False)).tolist()
            keys = [_bits_at(side, places) for side in octets]
            order = random.permutation(count)
            slots.fill(-1)
            slots[keys[0][order]] = order
            pairs = []
            for transposed, flips in _eight_turns():
                met = slots[keys[transposed] ^ _bits_at(flips[:, None], places)]
                rows = np.flatnonzero(met >= 0)
                rows = rows[cluster[rows] != cluster[met[rows]]]
                differing = hashes[rows, transposed] ^ flips ^ hashes[met[rows], 0]
                near = rows[np.bitwise_count(differing.view(np.uint64)).sum(axis=1) <= NEAR]
                pairs.append(cluster[np.stack([near, met[near]])])
                comparisons += len(rows)
            if (edges := np.hstack(pairs)).size:
                graph = coo_array((np.ones(edges.shape[1], bool), edges), (count, count))
                cluster = connected_components(graph, directed=False)[1][cluster]
            advance(1)
    return Clusters(cluster, comparisons)


def _bits_at(octets: NDArray[np.uint8], places: list[int]) -> NDArray[np.int32]:
    """Returns the number that the bits at these places spell, for each column of bytes."""
    key = np.zeros(octets.shape[1], np.int32)
    for place in places:
        key <<= 1
        key |= octets[place // 8] >> (7 - place % 8) & 1
    return key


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
