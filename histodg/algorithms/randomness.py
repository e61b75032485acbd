"""Draws random numbers from a seed alone, so that they agree between ranks and after resuming."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property

import numpy as np
import torch
from torch import Tensor


class RandomSource:
    """Draws a rule's random numbers for one step. A rule finds it in `self.random`.

    The draws are made on the host, so reading them stalls no GPU.
    """

    def __init__(self, seed: int) -> None:
        self._seed = seed

    @cached_property
    def _generator(self) -> np.random.Generator:
        """Creates the generator on first use, since most rules draw nothing."""
        return np.random.default_rng(self._seed)

    def permutation(self, n: int) -> list[int]:
        """Returns the numbers from 0 to `n` − 1 in random order."""
        return [int(index) for index in self._generator.permutation(n)]

    def integer(self, below: int) -> int:
        """Returns a random whole number from 0 to `below` − 1."""
        return int(self._generator.integers(below))

    def beta(self, a: float, b: float) -> float:
        """Returns a draw from the distribution Beta(`a`, `b`)."""
        return float(self._generator.beta(a, b))

    def uniform(self, like: Tensor) -> Tensor:
        """Returns draws from [0, 1), with the shape, type and device of `like`."""
        return torch.from_numpy(self._generator.random(like.shape)).to(like, non_blocking=True)


def global_generators(device: torch.device) -> list[torch.Generator]:
    if device.type == "cuda":
        return [torch.default_generator, torch.cuda.default_generators[device.index or 0]]
    return [torch.default_generator]


@contextmanager
def seeded(seed: int, device: torch.device) -> Iterator[None]:
    """Seeds PyTorch's global generators for the block, and restores them afterwards."""
    generators = global_generators(device)
    states = [generator.get_state() for generator in generators]
    for generator in generators:
        generator.manual_seed(seed)
    try:
        yield
    finally:
        for generator, state in zip(generators, states, strict=True):
            generator.set_state(state)
