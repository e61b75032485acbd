"""Writes a document as one HTML page, and holds the keys that stand for patients on it."""

import base64

from histodg.dataset import DatasetInfo
from histodg.render.document import Document, Drawing, Section
from histodg.render.formats import csv_text
from histodg.render.table import shade_colour


class RowKeys:
    """Numbers the samples (S1, S2, …) and patients (P1, P2, …) in the order that a page shows them.

    A key is a count and not a hash, so no id can be recovered from it by guessing.
    """

    def __init__(self) -> None:
        self._samples: dict[tuple[str, str, str], str] = {}
        self._patients: dict[str, str] = {}

    def sample(self, name: str, domain: str, patient: str = "") -> str:
        """Returns the key of a patch or a slide, whose `name` is usually its file's."""
        return self._samples.setdefault((domain, name, patient), f"S{len(self._samples) + 1}")

    def patient(self, patient: str) -> str:
        return self._patients.setdefault(patient, f"P{len(self._patients) + 1}")

    def __len__(self) -> int:
        return len(self._samples) + len(self._patients)

    def csv(self) -> str:
        """Writes the table that resolves the keys. It names patients, so it stays in the lab."""
        rows = [[key, *sample] for sample, key in self._samples.items()]
        rows += [[key, "", "", patient] for patient, key in self._patients.items()]
        return csv_text(["key", "domain", "sample", "patient"], rows)


def dataset_title(info: DatasetInfo) -> str:
    return f"{info.name} (synthetic)" if info.synthetic else info.name


def html_page(document: Document) -> str:
    """Writes a page that holds its own figures, and fetches nothing."""
    import jinja2

    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("histodg.render", "."),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters["base64"] = lambda content: base64.b64encode(content).decode()
    environment.filters["colour"] = shade_colour
    environment.filters["kind"] = lambda block: type(block).__name__
    environment.tests["drawing"] = lambda block: isinstance(block, Drawing)
    numbers = {id(section): number for number, section in enumerate(document.find(Section), 1)}
    return environment.get_template("page.html.jinja").render(
        document=document,
        contents=[b for b in document.blocks if isinstance(b, Section) and b.style == "plain"],
        anchor=lambda section: f"section{numbers[id(section)]}",
    )
