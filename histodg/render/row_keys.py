"""Keys that stand for samples and patients on pages, which may leave the lab."""

from histodg.render.formats import csv_text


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
