"""A synthetic cohort of uneven sites, with every kind of target in one table."""

import numpy as np
import pandas as pd
from PIL import Image

SIZES = {"large": 44, "second": 30, "third": 20, "fourth": 16, "fifth": 12, "sixth": 10}
SIZES |= {"few": 5, "three": 3, "two": 2, "one": 1}
SURVIVAL = {"time": "days", "event": "died"}


def write_cohort(folder, kind="bags", sizes=SIZES):
    """Writes a file for each patient, and returns their table. One trait sets all targets."""
    random, rows = np.random.default_rng(0), []
    folder.mkdir(exist_ok=True)
    for site, size in sizes.items():
        for number in range(size):
            trait, patient = random.normal(), f"patient-{site}-{number}"
            if kind == "bags":
                path = folder / f"{patient}.npy"
                np.save(path, random.normal(trait, 1, (5, 6)).astype(np.float32))
            else:
                path = folder / f"{patient}.png"
                pixels = random.normal(128 + 35 * trait, 12, (16, 16, 3)).clip(0, 255)
                Image.fromarray(pixels.astype(np.uint8)).save(path)
            lived, followed = (
                random.exponential(400 * np.exp(-1.5 * trait)),
                random.uniform(0, 2000),
            )
            rows.append(
                {"path": str(path), "patient": patient, "site": site}
                | {"label": "tumor" if trait > 0 else "normal", "purity": round(50 + 10 * trait, 2)}
                | {"grade": ["low", "mid", "high"][np.searchsorted([-0.5, 0.5], trait)]}
                | {"days": round(min(lived, followed)), "died": int(lived < followed)}
                | {"sex": ["female", "male"][number % 2], "age": random.integers(30, 90)}
            )
    return pd.DataFrame(rows)
