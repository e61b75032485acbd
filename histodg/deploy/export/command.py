"""`histodg export`: what is refused, what is written, and what the user must know of it."""

import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, get_args

from histodg._util.outputs import output_lock, require_writable, write_output
from histodg.deploy.card import ModelCard, is_model
from histodg.deploy.export.onnx_file import CALIBRATED, onnx_files, onnx_usage, write_onnx
from histodg.deploy.export.wsinfer_folder import WSINFER_FILES, WSINFER_USAGE, write_wsinfer
from histodg.deploy.model import Model, as_model
from histodg.errors import UserError, unknown
from histodg.render.formats import markdown_text, printable
from histodg.workspace import Workspace
from histodg.workspace.cache import version_with_dvc

ExportFormat = Literal["onnx", "wsinfer"]


@dataclass(frozen=True)
class Export:
    """The files of an export, and what its user must know."""

    files: list[Path]
    """The last is the model card."""
    notes: list[str]
    """What `predict` does around the network, and the export leaves to its user."""
    notice: str

    def __str__(self) -> str:
        notes = [f"note: {printable(note)}" for note in self.notes]
        return "\n".join([f"Wrote {', '.join(map(str, self.files))}.", *notes, self.notice])


def export(
    workspace: Workspace | None,
    model: Model | Path | str,
    *,
    to: ExportFormat,
    out: Path | str,
    patch_mpp: float | None = None,
    force: bool = False,
) -> Export:
    """Writes the model in another format, if that answers as the model does.

    `out` is a file for ONNX and a folder for WSInfer. The workspace lends its plug-ins.
    """
    if to not in get_args(ExportFormat):
        raise unknown("format", to, get_args(ExportFormat))
    model, out = as_model(model, workspace), Path(out)
    card = model.card.with_scale(patch_mpp)
    if reason := _obstacle(model, to):
        raise UserError(f"{card.title} cannot be exported to {to}: {reason}")
    if to == "wsinfer" and card.microns is None:
        raise UserError(
            f"WSInfer needs the scale of the model's {card.size} px training patches, which the "
            "model does not know. Give their µm/px with --patch-mpp."
        )
    if is_model(out):  # histodg wrote it, so the usual guard would let an export take its place
        raise UserError(
            f"{out} is a saved model, which no export can replace. Choose another --out."
        )
    folder, names = (
        (out.parent, onnx_files(model, out.name)) if to == "onnx" else (out, WSINFER_FILES)
    )
    files, notes = [folder / name for name in names], _notes(card, to)
    require_writable(files, force=force)
    description = _description(card, onnx_usage(card) if to == "onnx" else WSINFER_USAGE, notes)
    with tempfile.TemporaryDirectory() as scratch:
        if to == "onnx":
            write_onnx(model, card, Path(scratch, out.name), description)
        else:
            write_wsinfer(model, card, Path(scratch))
        with output_lock(files[-1]):  # Two exports at once must not mix their files.
            for file in files[:-1]:
                write_output(file, Path(scratch, file.name).read_bytes(), force=force)
            write_output(files[-1], description, force=force)
    version_with_dvc(*files)
    return Export(files, notes, card.notice)


def _obstacle(model: Model, to: ExportFormat) -> str | None:
    card = model.card
    if not model.classes:
        return (
            "an export gives each class a probability, and this model's target has no classes. Use "
            "`histodg predict`."
        )
    if card.bags:
        return (
            "it is a slide-level model, which pools a whole slide into one answer, and an export "
            "scores each patch. Use `histodg predict`."
        )
    if normalizer := card.method.normalizer:
        return (
            f"{normalizer} normalizes each patch outside the network, and without it the answers "
            "would be another model's. Use `histodg predict`, or fit a stain augmenter such as "
            "StainAug, which acts only in training."
        )
    if model.uses_test_batches:
        return (
            f"{card.method.rule}'s answer for a patch depends on the other patches of its batch, "
            "which an export cannot choose. Use `histodg predict`, or fit another method."
        )
    if card.icc and to == "wsinfer":
        return (
            "it was trained on slides read through their colour profiles, which WSInfer does not "
            "apply. Use `histodg predict`, or export to onnx and apply them yourself."
        )
    return None


def _notes(card: ModelCard, to: ExportFormat) -> list[str]:
    notes = []
    if card.threshold not in (None, 0.5):
        note = (
            "The threshold is built in, so the most probable class is the model's answer. For "
            f"that, the odds of {card.spec.data.positive} are scaled: the export gives 0.5 where "
            f"histodg predict gives {card.threshold:.6g}."
        )
        if to == "onnx":
            note += f" The output {CALIBRATED} is not scaled."
        notes.append(note)
    elif card.class_shares and card.threshold is None:
        notes.append(
            "Each class's probability is divided by its share of the training cohort, so that the "
            "most probable class is the model's answer."
        )
    if card.icc:
        notes.append("Convert a slide's colours to sRGB by its colour profile, as in training.")
    if card.jpeg_quality is not None:
        notes.append(
            f"histodg predict first stores lossless tiles as JPEG of quality "
            f"{card.jpeg_quality}, as in training. The export takes them as they come."
        )
    if card.microns is None:
        notes.append("The model does not know its scale. --patch-mpp puts it on the card.")
    return notes


def _description(card: ModelCard, usage: str, notes: list[str]) -> str:
    """Writes the model card in Markdown. Only `usage` is markup: the rest holds users' names."""
    unchecked = "The export does not tell when its input is unlike the training data."
    facts = [(title, markdown_text(text)) for title, text in card.facts()]
    facts += [("Running it", usage), ("Notes", markdown_text(" ".join([*notes, unchecked])))]
    items = "".join(f"- **{title}.** {text}\n" for title, text in facts)
    return f"# {markdown_text(card.title)}\n\n{items}"
