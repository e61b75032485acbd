"""Finds the slides of a clinical table, which has a row for each patient and names no file."""

import re
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence

from histodg._util.progress import counted, say
from histodg.errors import UserError
from histodg.sources.columns import PATIENT_NAMES, SAMPLE_NAMES, Header, column_key, find_header
from histodg.sources.named_files import NamedFiles
from histodg.sources.table import Read, Rows, is_filler

_NORMAL_TISSUE = re.compile(r"tcga-\w\w-\w{4}-1\d")
"""TCGA numbers a patient's samples of normal tissue from 10 to 19."""
_OR_JOIN = "Or give a table that names each slide's patient, and --join this one to it."


def with_slides(
    title: str,
    ways: Sequence[Read],
    columns: Mapping[str, str],
    files: NamedFiles,
    left_out: dict[str, str],
) -> tuple[Sequence[Read], Mapping[str, str]]:
    """Repeats each patient's row for every slide whose name starts with the patient's id.

    Returns the readings and the roles. Those of any other table come back as they were.
    """
    if not files.by_slide or columns.keys() & {"path", "slide", "annotation", "mask"}:
        return ways, columns
    headers = [(header, read) for read in ways if (header := find_header(read(), columns))]
    if any("path" not in header.missing for header, _ in headers):
        return ways, columns
    found = [
        (header, read, place, slides)
        for header, read in headers
        for place in _patient_columns(header)
        if (slides := _slides_by_patient(_patients(header, read, place), files.by_slide))
    ]
    if not found or any(read is not found[0][1] for _, read, _, _ in found):
        return ways, columns
    header, read, place, slides = max(found, key=lambda each: len(each[3]))
    patient_column, slides_of = header.cells[place], _slides_by_sample(header, read, slides, place)
    if slides_of:
        place, slides = slides_of
    without = sorted(_patients(header, read, place) - slides.keys())
    noun = "sample" if slides_of else "patient"
    left_out |= {f"{title}, {name}": f"this {noun} has no slide" for name in without}
    matched = sum(map(len, slides.values()))
    say(
        f"note: The names of {matched:,} of the {counted(len(files.by_slide), 'slide')} under "
        f"--files start with a {header.cells[place]}, and only those are used. "
        f"That leaves {counted(len(without), noun)} without a slide."
    )

    def rows() -> Rows:
        for number, cells in read():
            if number == header.row:
                yield number, ["path", *cells]
            elif number > header.row and place < len(cells):
                yield from ((number, [slide, *cells]) for slide in slides.get(cells[place], ()))

    return [rows], {**columns, "group": patient_column}


def _slides_by_sample(
    header: Header, read: Read, by_patient: Mapping[str, list[str]], patients_at: int
) -> tuple[int, dict[str, list[str]]] | None:
    """Finds a column of samples that the slides' names go on with, and each sample's slides.

    A row is then of one sample, and its label says nothing of the patient's other slides.
    """
    slides = [slide for own in by_patient.values() for slide in own]
    # A barcode's sample, such as 01, goes on with the letter of its vial, which a table may omit.
    parted = {re.sub(r"^(tcga-\w\w-\w{4}-\d\d)(?=[a-z])", r"\1-", s): s for s in slides}
    for place, name in enumerate(header.cells):
        if place != patients_at and column_key(name) in SAMPLE_NAMES:
            samples = _patients(header, read, place)
            if found := _slides_by_patient(samples, slides):
                return place, found
            if found := _slides_by_patient(samples, parted):
                return place, {sample: [parted[s] for s in own] for sample, own in found.items()}
    return None


def _patient_columns(header: Header) -> list[int]:
    if (named := header.given.get("group")) is not None:
        return [named.fields[0][0]] if named.is_column else []
    return [place for place, name in enumerate(header.cells) if column_key(name) in PATIENT_NAMES]


def _patients(header: Header, read: Read, place: int) -> set[str]:
    rows = (cells for number, cells in read() if number > header.row and not is_filler(cells))
    return {cells[place] for cells in rows if place < len(cells) and cells != header.cells} - {""}


def _slides_by_patient(patients: Collection[str], slides: Collection[str]) -> dict[str, list[str]]:
    """Matches ids to the starts of names. An id must end with a word, so P1 does not have P12."""
    spellings, found = defaultdict(list), defaultdict(list)
    for patient in sorted(patients):
        spellings[patient.casefold()].append(patient)
    for slide in sorted(slides):
        starts = [slide[: end.start()] for end in re.finditer(r"[\W_]|$", slide)]
        owners = [patient for start in starts for patient in spellings.get(start, ())]
        if len(owners) > 1:
            raise UserError(
                f"The slide {slide} could be of {' or of '.join(owners)}. Rename it. {_OR_JOIN}"
            )
        if owners and _NORMAL_TISSUE.match(slide):
            raise UserError(
                f"By its barcode, {slide.upper()} shows normal tissue, which the patient's label "
                f"may not describe. Give --files a folder without such slides. {_OR_JOIN}"
            )
        for owner in owners:
            found[owner].append(slide)
    return dict(found)
