"""An ONNX model from bytes to probabilities."""

import json
import logging
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import torch
from torch import Tensor, nn

from histodg.deploy.card import ModelCard
from histodg.deploy.export.graph import Portable, converting
from histodg.deploy.model import Model

OPSET = 18
INPUT, OUTPUT, CALIBRATED = "images", "probabilities", "calibrated_probabilities"
MOST_BYTES_WITHIN = 1_800_000_000
"""One ONNX file holds under 2 GB, so larger weights go in a file beside it."""


class _Probabilities(nn.Module):
    def __init__(self, network: Portable, has_threshold: bool) -> None:
        super().__init__()
        self.network, self.has_threshold = network, has_threshold

    def forward(self, images: Tensor) -> tuple[Tensor, ...]:
        logits = self.network(images.float().permute(0, 3, 1, 2))
        if self.has_threshold:
            return (logits + self.network.offsets).softmax(1), logits.softmax(1)
        return (logits.softmax(1),)


def onnx_files(model: Model, name: str) -> list[str]:
    """Names the export's files, with the model card last."""
    weights = [f"{name}.data"] if _is_large(model) else []
    return [*weights, name, f"{name}.md"]


def onnx_usage(card: ModelCard) -> str:
    return (
        f"The input `{INPUT}` is uint8 RGB of shape (N, {card.size}, {card.size}, 3). The output "
        f"`{OUTPUT}` has a column for each class, in the order above."
    )


def write_onnx(model: Model, card: ModelCard, path: Path, description: str) -> None:
    import onnxruntime
    from onnxscript.ir.passes.common import ClearMetadataAndDocStringPass

    onnxruntime.disable_telemetry_events()
    network, has_threshold = Portable(model), card.threshold is not None or bool(card.class_shares)
    with converting("ONNX"), _quietly():
        program = torch.onnx.export(
            _Probabilities(network, has_threshold).eval(),
            (network.samples[:2],),
            input_names=[INPUT],
            output_names=[OUTPUT, CALIBRATED] if has_threshold else [OUTPUT],
            dynamic_shapes=({0: "N"},),
            opset_version=OPSET,
            dynamo=True,
            verbose=False,
        )
        assert program is not None
        # The exporter's metadata holds stack traces, with this machine's paths.
        ClearMetadataAndDocStringPass()(program.model)
        program.model.doc_string = description
        program.model.metadata_props.update(_metadata(card))
        program.save(path, external_data=_is_large(model))
        session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])

        def run(output: str, images: Tensor) -> Tensor:
            return torch.from_numpy(session.run([output], {INPUT: images.numpy()})[0])

        network.require_same(partial(run, OUTPUT), "ONNX")
        if has_threshold:
            network.require_same(partial(run, CALIBRATED), "ONNX", shifted=False)


def _metadata(card: ModelCard) -> dict[str, str]:
    """Describes the model in JSON values. `threshold` is the one to apply to `probabilities`."""
    values = {
        "classes": card.spec.data.classes,
        "positive": card.spec.data.positive,
        "threshold": None if card.threshold is None else 0.5,
        "calibrated_threshold": card.threshold,
        "mpp": card.microns and card.microns / card.size,
        "notice": card.notice,
    }
    return {name: json.dumps(value) for name, value in values.items()}


def _is_large(model: Model) -> bool:
    return sum(t.nbytes for t in model.networks.weights().values()) > MOST_BYTES_WITHIN


@contextmanager
def _quietly() -> Iterator[None]:
    """Hides the exporter's remarks, which are for torch's developers. Its result is checked."""
    previous = logging.root.manager.disable
    logging.disable(logging.WARNING)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logging.disable(previous)
