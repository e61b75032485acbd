"""The folder that WSInfer and its QuPath extension load."""

import io
import json
import shutil
import warnings
import zipfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from histodg.deploy.card import ModelCard
from histodg.deploy.export.graph import Portable, converting
from histodg.deploy.model import Model

NETWORK, CONFIG = "torchscript_model.pt", "config.json"
WSINFER_FILES = [NETWORK, CONFIG, "README.md"]
"""The last is the model card."""
WSINFER_USAGE = (
    f"`wsinfer run --model-path {NETWORK} --config {CONFIG} --wsi-dir SLIDES --results-dir OUT`, "
    "or choose this folder's model in QuPath's WSInfer extension."
)


class _Logits(nn.Module):
    """Takes what `ToTensor` gives. WSInfer's transforms cannot standardize a patch by itself."""

    def __init__(self, network: Portable) -> None:
        super().__init__()
        # The tracer reads every property of a submodule, and a rule's raise outside training. So
        # it is shown only the tensors, which it must hold as attributes to move them to a GPU.
        self._run: Callable[[Tensor], Tensor] = lambda levels: network(levels) + network.offsets
        self.weights = nn.ParameterList(network.parameters())
        for number, buffer in enumerate(network.buffers()):
            self.register_buffer(f"buffer_{number}", buffer)

    def forward(self, images: Tensor) -> Tensor:
        logits: Tensor = self._run(images * 255)
        return logits


def write_wsinfer(model: Model, card: ModelCard, folder: Path) -> None:
    network = Portable(model)
    # The tracer warns of every size that it fixes. Only the batch's varies, and that is checked.
    with converting("TorchScript"), warnings.catch_warnings(action="ignore"), torch.no_grad():
        example = _to_tensor(network.samples[:2])
        traced = torch.jit.trace(_Logits(network).eval(), example, check_trace=False)
        _follow_input_device(traced)
        _save_without_sources(traced, folder / NETWORK)
        loaded = torch.jit.load(folder / NETWORK)
        network.require_same(lambda images: loaded(_to_tensor(images)).softmax(1), "TorchScript")
    (folder / CONFIG).write_text(json.dumps(_config(card), indent=2) + "\n")


def _follow_input_device(traced: torch.jit.ScriptModule) -> None:
    """Replaces the CPU, which tracing wrote into the graph, with the device of the input.

    WSInfer moves the network to a GPU when it has one.
    """
    graph: Any = traced.graph
    constants = graph.findAllNodes("prim::Constant")
    devices = [node for node in constants if node.output().type().kind() == "DeviceObjType"]
    if not devices:
        return
    _, images = graph.inputs()
    of_input = graph.prependNode(graph.create("prim::device", [images])).output()
    of_input.setType(devices[0].output().type())
    for node in devices:
        node.output().replaceAllUsesWith(of_input)
        node.destroy()


def _save_without_sources(traced: torch.jit.ScriptModule, path: Path) -> None:
    """Leaves out the archive's debug records, which hold stack traces with this machine's paths."""
    saved = io.BytesIO()
    torch.jit.save(traced, saved)
    with zipfile.ZipFile(saved) as whole, zipfile.ZipFile(path, "w") as kept:
        for member in whole.infolist():
            if not member.filename.endswith(".debug_pkl"):
                copy = zipfile.ZipInfo(member.filename)
                copy.file_size = member.file_size  # It tells whether the copy needs ZIP64.
                with whole.open(member) as source, kept.open(copy, "w") as target:
                    shutil.copyfileobj(source, target)


def _to_tensor(pixels: Tensor) -> Tensor:
    return pixels.permute(0, 3, 1, 2).contiguous() / 255


def _config(card: ModelCard) -> dict[str, object]:
    assert card.microns
    classes = card.spec.data.classes
    return {
        "spec_version": "1.0",
        "architecture": (card.blueprint or {}).get("timm", Path(card.backbone).name),
        "num_classes": len(classes),
        "class_names": classes,
        "patch_size_pixels": card.size,
        "spacing_um_px": card.microns / card.size,
        "transform": [{"name": "Resize", "arguments": {"size": card.size}}, {"name": "ToTensor"}],
    }
