"""The peers, in plain PyTorch and with nothing of histodg.

`Baseline` is ERM by the authors' recipe: ImageFolder, PIL transforms, float32, and both splits of
every domain scored at every checkpoint. `PlainStep` is a step as fast as PyTorch makes it.
"""

import time
from collections.abc import Callable, Iterator
from itertools import islice
from pathlib import Path
from typing import Any

import timm
import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader, RandomSampler, Subset
from torchvision import transforms
from torchvision.datasets import ImageFolder

EVALUATION_BATCH = 64
LOADER_SECONDS = 60
"""If shared memory is full, torch's loader drops a batch and would wait for it for ever."""


def pil_augmentation(side: int) -> list[Any]:
    return [
        transforms.RandomResizedCrop(side, (0.75, 1)),
        transforms.RandomHorizontalFlip(),
        transforms.RandomRotation(90),
        transforms.ColorJitter((0.5, 1.3), saturation=(0.2, 1.5), hue=0.2),
    ]


class Baseline:
    def __init__(self, architecture: str, device: torch.device) -> None:
        self.device = device
        # In evaluation mode throughout, which freezes BatchNorm's statistics.
        self.network: nn.Module = timm.create_model(architecture, num_classes=2).to(device).eval()
        self.optimizer = torch.optim.Adam(self.network.parameters(), lr=5e-5)

    def step(self, images: Tensor, labels: Tensor) -> float:
        logits = self.network(images.to(self.device))
        loss = nn.functional.cross_entropy(logits, labels.to(self.device))
        self.optimizer.zero_grad()
        loss.backward()
        self.optimizer.step()
        return loss.item()

    @torch.no_grad()
    def accuracy(self, loader: DataLoader[Any]) -> float:
        right = total = 0
        for images, labels in loader:
            predicted = self.network(images.to(self.device)).argmax(1)
            right += int((predicted.cpu() == labels).sum())
            total += len(labels)
        return right / total

    def run(
        self, root: Path, side: int, checkpoints: int, eval_every: int, batch: int, workers: int
    ) -> Iterator[list[float]]:
        """Holds the first domain out. Yields every split's accuracy at each checkpoint."""
        steps = checkpoints * eval_every
        finish = [
            transforms.ToTensor(),
            transforms.Normalize((0.485, 0.456, 0.406), (0.229, 0.224, 0.225)),
        ]
        # As in the authors' script. In a process that was spawned, the default is to spawn too, and
        # each of the 88 loaders would import torch in its turn.
        context = "fork" if workers else None
        streams: list[Iterator[list[Tensor]]] = []
        splits = []
        for number, folder in enumerate(sorted(root.iterdir())):
            first = pil_augmentation(side) if number else [transforms.Resize((side, side))]
            patches = ImageFolder(str(folder), transforms.Compose([*first, *finish]))
            order = torch.randperm(len(patches)).tolist()
            aside, rest = order[: len(order) // 5], order[len(order) // 5 :]
            splits += [
                DataLoader(
                    Subset(patches, part),
                    EVALUATION_BATCH,
                    num_workers=workers,
                    persistent_workers=workers > 0,
                    multiprocessing_context=context,
                    timeout=LOADER_SECONDS if workers else 0,
                )
                for part in (rest, aside)
            ]
            if number:
                sampler = RandomSampler(rest, replacement=True, num_samples=steps * batch)
                loader = DataLoader(
                    Subset(patches, rest),
                    batch,
                    sampler=sampler,
                    num_workers=workers,
                    multiprocessing_context=context,
                    timeout=LOADER_SECONDS if workers else 0,
                )
                streams.append(iter(loader))
        for step, batches in enumerate(zip(*streams, strict=True), 1):
            self.step(*(torch.cat(parts) for parts in zip(*batches, strict=True)))
            if step % eval_every == 0:
                yield [self.accuracy(split) for split in splits]

    @staticmethod
    def seconds(run: Iterator[object], checkpoints: int, timed: int) -> float:
        """Of a whole run. After `timed` checkpoints, the rest are taken to be like those past the
        first, which also starts the loaders."""
        started = time.perf_counter()
        ends = [time.perf_counter() - started for _ in islice(run, timed)]
        return ends[0] + (ends[-1] - ends[0]) * (checkpoints - 1) / (len(ends) - 1)


def bare_forward(
    architecture: str, count: int, side: int, device: torch.device, precision: torch.dtype
) -> Callable[[int], object]:
    """The network alone, on images that lie ready on the device."""
    layout = torch.channels_last
    network: Any = timm.create_model(architecture, num_classes=0).eval()
    network.to(device, memory_format=layout)
    images = torch.randn(count, 3, side, side).to(device, memory_format=layout)

    @torch.no_grad()
    def forward(number: int) -> object:
        with torch.autocast(device.type, precision, enabled=precision != torch.float32):
            return network(images)

    return forward


class PlainStep:
    """Compiled for one shape, and on a GPU captured. It always has the same, unaugmented batch."""

    def __init__(
        self, architecture: str, count: int, side: int, device: torch.device, precision: torch.dtype
    ) -> None:
        layout, on_gpu = torch.channels_last, device.type == "cuda"
        self.network: Any = timm.create_model(architecture, num_classes=2).eval()
        self.network.to(device, memory_format=layout).compile(dynamic=False)
        self.optimizer = torch.optim.Adam(
            self.network.parameters(), lr=5e-5, fused=True, capturable=on_gpu
        )
        self.images = torch.randn(count, 3, side, side).to(device, memory_format=layout)
        self.labels, self.precision = torch.arange(count, device=device) % 2, precision
        self.graph = self._capture() if on_gpu else None

    def __call__(self, number: int) -> None:
        if self.graph is None:
            self._step()
        else:
            self.graph.replay()

    def _step(self) -> None:
        self.optimizer.zero_grad()
        mixed = self.precision != torch.float32
        with torch.autocast(self.images.device.type, self.precision, enabled=mixed):
            loss = nn.functional.cross_entropy(self.network(self.images), self.labels)
        torch.autograd.backward(loss)
        self.optimizer.step()

    def _capture(self) -> torch.cuda.CUDAGraph:
        stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
        torch.cuda.synchronize()
        with torch.cuda.stream(stream):
            for _ in range(3):
                self._step()
        self.optimizer.zero_grad()
        with torch.cuda.graph(graph, stream=stream):
            self._step()
        return graph
