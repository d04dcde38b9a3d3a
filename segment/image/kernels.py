"""Matrices that resample one axis. Each has a row per output sample."""

import numpy as np
from numpy.typing import NDArray


def build_cubic_weights(positions: NDArray, length: int, width: float = 1.0) -> NDArray:
    """Build Keys's cubic interpolation, with zero beyond the ends.

    Parameters
    ----------
    positions : (output_count,)
        Fractional indices at which to interpolate.
    length : int
        Number of input samples.
    width : float
        Scale of the kernel, in samples. Above 1 it suppresses aliasing when downsampling.

    Examples
    --------
    >>> build_cubic_weights(np.array([1.5]), 4)
    array([[-0.0625,  0.5625,  0.5625, -0.0625]])
    """
    margin = int(2 * width) + 2
    indices = np.arange(-margin, length + margin)
    distance = np.minimum(np.abs(positions[:, None] - indices) / width, 2)
    near = (1.5 * distance - 2.5) * distance**2 + 1
    far = ((2.5 - 0.5 * distance) * distance - 4) * distance + 2
    weights = np.where(distance < 1, near, far)
    totals = np.maximum(weights.sum(axis=1, keepdims=True), width / 2)
    return weights[:, margin:-margin] / totals


def build_box_weights(positions: NDArray, length: int, width: float) -> NDArray:
    """Build the mean over an interval of `width` samples around each position.

    Examples
    --------
    >>> build_box_weights(np.array([1.0]), 3, 2.0)
    array([[0.25, 0.5 , 0.25]])
    """
    distance = np.abs(positions[:, None] - np.arange(length))
    return np.clip((width + 1) / 2 - distance, 0, min(width, 1)) / width


def build_gaussian_weights(positions: NDArray, length: int, sigma: float) -> NDArray:
    """Build a Gaussian mean, of SD `sigma` samples, over the samples that exist."""
    distance = np.abs(positions[:, None] - np.arange(length)) / sigma
    weights = np.exp(-0.5 * np.minimum(distance, 4.5) ** 2) * (distance < 4.5)
    return weights / np.maximum(weights.sum(axis=1, keepdims=True), 1e-30)
