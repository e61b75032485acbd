"""Sample patches by domain and class, before and after normalization (the paper's Fig. 2)."""

import math
from dataclasses import dataclass

import numpy as np
import pandas as pd
from PIL import Image, ImageDraw

from histodg._util.files import seed_from
from histodg._util.image_text import font
from histodg.render.pages import dataset_title
from histodg.shards.index import Index
from histodg.shards.reader import Reader
from histodg.stain import Normalizer

CELL, SMALL_CELL = 96, 48
GAP = 4
SPACE = 20
HEADING = 56
MOST_ROWS = 30
"""A sheet has at most this many rows, each of one class in one domain."""
MOST_DOMAINS, MOST_CLASSES = 50, 30
LONGEST_NAME = 40


@dataclass(frozen=True)
class _Block:
    """Rows of patches under one heading."""

    heading: str
    rows: dict[str, pd.DataFrame]
    """This maps each row's name to the patches that it draws from."""


def _layout(index: Index) -> tuple[list[_Block], int]:
    """The blocks, and the side of a patch. However large the dataset, they make one page."""
    info, patches = index.description.info, index.patches[["domain", "label", "group"]]

    def by_class(some: pd.DataFrame) -> dict[str, pd.DataFrame]:
        return {name: some[some.label == n] for n, name in enumerate(info.strata[:MOST_CLASSES])}

    by_domain = {name: patches[patches.domain == name] for name in info.domains[:MOST_DOMAINS]}
    if len(info.domains) * len(info.strata) <= MOST_ROWS:
        return [_Block(domain, by_class(some)) for domain, some in by_domain.items()], CELL
    return [
        _Block(_heading("domains", len(info.domains), MOST_DOMAINS), by_domain),
        _Block(_heading("classes", len(info.strata), MOST_CLASSES), by_class(patches)),
    ], SMALL_CELL


def _heading(things: str, count: int, most: int) -> str:
    return things.title() if count <= most else f"The first {most} of {count} {things}"


def _sample_rows(patches: pd.DataFrame, seed: str, count: int) -> list[int]:
    """Choose rows of the index at random, from as many groups as there are."""
    order = np.random.default_rng(seed_from("sheet", seed)).permutation(len(patches))
    turn = patches.iloc[order].groupby("group").cumcount()
    return [int(row) for row in turn.sort_values(kind="stable").index[:count]]


def _short(name: str) -> str:
    return name if len(name) <= LONGEST_NAME else f"{name[: LONGEST_NAME - 1]}…"


def draw_contact_sheet(
    index: Index, reader: Reader, normalizer: Normalizer, method: str, samples: int
) -> Image.Image:
    info, (blocks, side) = index.description.info, _layout(index)
    large, small, step = font(16), font(14), side + GAP
    names = [_short(name) for block in blocks for name in (block.heading, *block.rows)]
    left = math.ceil(max(map(large.getlength, names))) + 2 * SPACE
    panel = max(samples * step, 200) + SPACE
    height = HEADING + sum(len(block.rows) * step + SPACE for block in blocks)
    sheet = Image.new("RGB", (left + 2 * panel, height), "white")
    pen = ImageDraw.Draw(sheet)
    pen.text((SPACE, 8), f"{dataset_title(info)}, {info.size} px", "black", large)
    pen.text((left, HEADING - 22), "As stored", "black", small)
    pen.text((left + panel, HEADING - 22), f"After {method}", "black", small)
    top = HEADING
    for block in blocks:
        pen.text((SPACE, top - 4), _short(block.heading), "black", large)
        for name, patches in block.rows.items():
            pen.text((SPACE, top + side // 2 - 8), _short(name), "#555555", small)
            for column, row in enumerate(_sample_rows(patches, block.heading, samples)):
                before = reader.image(row)
                after = normalizer(before)
                for half, image in enumerate((before, before if after is None else after)):
                    cell = Image.fromarray(image).resize((side, side), Image.Resampling.BILINEAR)
                    sheet.paste(cell, (left + half * panel + column * step, top))
            top += step
        top += SPACE
    return sheet
