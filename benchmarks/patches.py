"""The cost of one 224 px patch on one core, beside its peers, on pieces of real H&E."""

import io
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import PIL.Image
import torch
import torchstain
from threadpoolctl import threadpool_limits
from tiatoolbox.tools.stainaugment import StainAugmentor
from tiatoolbox.tools.stainnorm import MacenkoNormalizer
from torchvision import transforms

from benchmarks.baseline import pil_augmentation
from benchmarks.timing import take_turns
from histodg._util.images import decode, encode
from histodg.stain.augmenters import StainAug
from histodg.stain.estimate import estimate_stains
from histodg.stain.normalizers import Macenko, read_reference
from histodg.training.augmentation.protocol import Draws

SIDE = 224
ROUNDS = 7


def compare(title: str, count: int, contenders: dict[str, Callable[[int], Any]]) -> None:
    ours, *peers = take_turns(contenders, ROUNDS, count).items()
    against = ", ".join(f"{peer / ours[1]:.1f}× {name}" for name, peer in peers)
    print(f"{title}: {1000 * ours[1]:.2f} ms, as fast as {against}")


def stains(images: Sequence[Any]) -> None:
    reference, random = read_reference(None), np.random.default_rng(0)
    ours, toolbox = Macenko(reference), MacenkoNormalizer()
    other = torchstain.normalizers.MacenkoNormalizer(backend="torch")
    toolbox.fit(reference.copy())
    other.fit(torch.tensor(reference).permute(2, 0, 1))
    tensors = [torch.tensor(image).permute(2, 0, 1) for image in images]
    macenko = {
        "histodg": lambda n: ours(images[n]),
        "TIAToolbox": lambda n: toolbox.transform(images[n].copy()),
        "torchstain": lambda n: other.normalize(tensors[n], stains=False),
    }
    compare("Macenko", len(images), macenko)
    estimates = [estimate_stains(image) for image in images]
    stainaug = {
        "histodg": lambda n: StainAug()(images[n], random, estimates[n]),
        "TIAToolbox": lambda n: StainAugmentor("macenko")(images[n].copy()),
    }
    compare("StainAug", len(images), stainaug)


def loading(images: Sequence[Any]) -> None:
    jpegs, random = [encode(image, 75) for image in images], np.random.default_rng(0)
    recipe = transforms.Compose([*pil_augmentation(SIDE), transforms.PILToTensor()])
    contenders = {
        "histodg": lambda n: Draws.make(random, SIDE, 0.75, True).apply(decode(jpegs[n])),
        "PIL": lambda n: recipe(PIL.Image.open(io.BytesIO(jpegs[n]))),
    }
    compare("Decode and augment", len(jpegs), contenders)


if __name__ == "__main__":
    torch.set_num_threads(1)
    threadpool_limits(1)
    whole = read_reference(None)
    corners = range(0, len(whole) - SIDE, SIDE)
    pieces = [whole[y : y + SIDE, x : x + SIDE].copy() for y in corners for x in corners]
    stains(pieces)
    loading(pieces)
