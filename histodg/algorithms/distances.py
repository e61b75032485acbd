"""Measures the distance between two sets of vectors, which are given as rows."""

from collections.abc import Sequence

import torch
from torch import Tensor

BANDWIDTHS = (0.001, 0.01, 0.1, 1.0, 10.0, 100.0, 1000.0)
"""Each is the gamma of a kernel exp(-gamma · ‖a - b‖²), so a larger one is a narrower kernel."""


def mmd(x: Tensor, y: Tensor, bandwidths: Sequence[float] = BANDWIDTHS) -> Tensor:
    """Returns the squared maximum mean discrepancy under a sum of Gaussian kernels."""
    # This needs float64, because the narrowest kernel would magnify float32's rounding of
    # ‖a‖² + ‖b‖² − 2a·b a thousandfold.
    both = torch.cat([x, y]).double()
    squared_norms = both.square().sum(1)
    squared_distances = (squared_norms[:, None] + squared_norms - 2 * both @ both.T).clamp_min(0)
    kernel = torch.stack([(-gamma * squared_distances).exp() for gamma in bandwidths]).sum(0)
    n = len(x)
    return (kernel[:n, :n].mean() + kernel[n:, n:].mean() - 2 * kernel[:n, n:].mean()).to(x.dtype)


def coral(x: Tensor, y: Tensor) -> Tensor:
    """Returns the mean squared difference of the means, plus that of the covariances."""
    means = (x.mean(0) - y.mean(0)).square().mean()
    return means + (_covariance(x) - _covariance(y)).square().mean()


def _covariance(x: Tensor) -> Tensor:
    centred = x - x.mean(0)
    return centred.T @ (centred / (len(x) - 1))
