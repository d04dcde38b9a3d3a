"""A scan's noise, and how far it is correlated between neighbours."""

from dataclasses import dataclass

import numpy as np

from segment.image.volume import Array

RETAINED_FRACTION = 2 / 3  # of the differences, smallest first; the rest may cross an edge
TRUNCATED_MEAN = 0.447  # of that fraction of the absolute values of a unit Gaussian
MIN_RELATIVE_SD = 0.003  # keeps the ratio finite in a noise-free image


@dataclass(frozen=True, eq=False)
class NoiseEstimate:
    """Smoothness is 1 for white noise, and rises to 4 with interpolation or denoising."""

    sd: float
    smoothness_by_axis: Array

    @property
    def smoothness(self) -> float:
        return float(self.smoothness_by_axis.mean())


def estimate_noise(image: Array, indices: Array) -> NoiseEstimate:
    """Estimate the noise from second differences, at lags of one and of two voxels.

    Parameters
    ----------
    image : (x, y, z)
        In C order, and relative to white matter.
    indices : (n,)
        Voxels of uniform tissue, into the flattened image.
    """

    def estimate_sd(step: int) -> float:
        before, centre, after = (image.take(indices + i * step, mode="clip") for i in (-1, 0, 1))
        sizes = np.sort(np.abs(before - 2 * centre + after))
        retained = sizes[: int(len(sizes) * RETAINED_FRACTION) + 1]
        return float(np.hypot(retained.mean() / TRUNCATED_MEAN / 6**0.5, MIN_RELATIVE_SD))

    steps = np.array(image.strides) // image.itemsize
    near, far = (np.array([estimate_sd(lag * step) for step in steps]) for lag in (1, 2))
    return NoiseEstimate(float(far.min()), far / near)
