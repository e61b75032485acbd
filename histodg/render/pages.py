"""Holds what pages share: their titles, their templates, and the keys that stand for patients."""

import base64

import jinja2

from histodg.dataset import DatasetInfo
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
        """The key of a patch or a slide, whose `name` is usually its file's."""
        return self._samples.setdefault((domain, name, patient), f"S{len(self._samples) + 1}")

    def patient(self, patient: str) -> str:
        return self._patients.setdefault(patient, f"P{len(self._patients) + 1}")

    def __len__(self) -> int:
        return len(self._samples) + len(self._patients)

    def csv(self) -> str:
        """The table that resolves the keys. It names patients, so it must stay in the lab."""
        rows = [[key, *sample] for sample, key in self._samples.items()]
        rows += [[key, "", "", patient] for patient, key in self._patients.items()]
        return csv_text(["key", "domain", "sample", "patient"], rows)


def dataset_title(info: DatasetInfo) -> str:
    return f"{info.name} (synthetic)" if info.synthetic else info.name


def page_template(name: str) -> jinja2.Template:
    """Load a template by its path within the package.

    Render it with your own `row_keys` to learn which samples the page's keys stand for.
    """
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("histodg", "."),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters["base64"] = lambda content: base64.b64encode(content).decode()
    environment.filters["colour"] = shade_colour
    environment.globals["row_keys"] = RowKeys()
    return environment.get_template(name)
