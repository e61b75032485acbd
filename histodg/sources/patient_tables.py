"""Finds the slides of a clinical table, which has a row for each patient and names no file."""

import re
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence

from histodg._util.progress import counted, say
from histodg._util.wording import listing
from histodg.errors import UserError
from histodg.sources.columns import PATIENT_NAMES, SAMPLE_NAMES, Header, column_key, find_header
from histodg.sources.named_files import NamedFiles
from histodg.sources.table import Read, Rows, is_filler

Ids = tuple[str, ...]
"""A row's patient, followed by its sample if the table is of samples."""

_VIAL = re.compile(r"^(tcga-\w\w-\w{4}-\d\d)[a-z]?")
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
        if (slides := _slides_by_patient(_ids(header, read, [place]), files.by_slide))
    ]
    if not found or any(read is not found[0][1] for _, read, _, _ in found):
        return ways, columns
    header, read, place, slides = max(found, key=lambda each: len(each[3]))
    places = [place]
    slides_of: dict[Ids, list[str]] = {(patient,): own for patient, own in slides.items()}
    if by_sample := _slides_by_sample(header, read, slides, place):
        places, slides_of = [place, by_sample[0]], by_sample[1]
    without = sorted(ids[-1] for ids in _ids(header, read, places) - slides_of.keys())
    noun = "sample" if by_sample else "patient"
    left_out |= {f"{title}, {name}": f"this {noun} has no slide" for name in without}
    matched = len({slide for own in slides_of.values() for slide in own})
    rest = f" That leaves {counted(len(without), noun)} without a slide." if without else ""
    say(
        f"note: The names of {matched:,} of the {counted(len(files.by_slide), 'slide')} under "
        f"--files start with a {header.cells[places[-1]]}, and only those are used.{rest}"
    )

    def rows() -> Rows:
        for number, cells in read():
            if number == header.row:
                yield number, ["path", *cells]
            elif number > header.row:
                own = slides_of.get(_cells_at(cells, places), ())
                yield from ((number, [slide, *cells]) for slide in own)

    return [rows], {**columns, "group": header.cells[place]}


def _slides_by_sample(
    header: Header, read: Read, by_patient: Mapping[str, list[str]], patients_at: int
) -> tuple[int, dict[Ids, list[str]]] | None:
    """Finds a column of samples that the slides' names go on with, and each sample's slides.

    A row is then of one sample, and its label says nothing of the patient's other slides.
    """
    for place, name in enumerate(header.cells):
        if place == patients_at or column_key(name) not in SAMPLE_NAMES:
            continue
        found: dict[Ids, list[str]] = {
            (patient, sample): own
            for patient, sample in _ids(header, read, [patients_at, place])
            if len(sample) > len(patient)
            and (own := [s for s in by_patient.get(patient, ()) if _is_of_sample(s, sample)])
        }
        if not found:
            continue
        # A barcode says for certain that a slide is of another sample. Any other name may not.
        unmatched = by_patient.keys() - {patient for patient, _ in found}
        if unclear := sorted(s for p in unmatched for s in by_patient[p] if not _VIAL.match(s)):
            raise UserError(
                f"Some slides' names start with a {name}, but these name only the patient: "
                f"{listing(unclear, 4)}. Rename them or, if a label holds for all of a patient's "
                f"slides, remove that column. {_OR_JOIN}"
            )
        return place, found
    return None


def _is_of_sample(slide: str, sample: str) -> bool:
    """The vials of a TCGA sample, such as 01A and 01Z, are of the same tumor."""
    slide, sample = (_VIAL.sub(r"\1", name.casefold()) for name in (slide, sample))
    return sample in _starts(slide)


def _patient_columns(header: Header) -> list[int]:
    if (named := header.given.get("group")) is not None:
        return [named.fields[0][0]] if named.is_column else []
    return [place for place, name in enumerate(header.cells) if column_key(name) in PATIENT_NAMES]


def _cells_at(cells: Sequence[str], places: Sequence[int]) -> Ids:
    return tuple(cells[place] if place < len(cells) else "" for place in places)


def _ids(header: Header, read: Read, places: Sequence[int]) -> set[Ids]:
    """Returns what these columns hold, in the rows that fill them all."""
    rows = (cells for number, cells in read() if number > header.row and not is_filler(cells))
    return set(filter(all, (_cells_at(cells, places) for cells in rows if cells != header.cells)))


def _starts(slide: str) -> list[str]:
    """An id must end with a word of the slide's name, so P1 does not have P12."""
    return [slide[: end.start()] for end in re.finditer(r"[\W_]|$", slide)]


def _slides_by_patient(patients: Collection[Ids], slides: Collection[str]) -> dict[str, list[str]]:
    """Matches the patients' ids to the starts of the slides' names."""
    spellings, found = defaultdict(list), defaultdict(list)
    for (patient,) in sorted(patients):
        spellings[patient.casefold()].append(patient)
    for slide in sorted(slides):
        owners = [patient for start in _starts(slide) for patient in spellings.get(start, ())]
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
