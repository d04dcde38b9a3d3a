import numpy as np
import pytest
from scipy import ndimage

from segment.preprocessing.noise import estimate_noise

IMAGE = np.random.default_rng(0).normal(1, 0.05, (40, 40, 40))
INDICES = np.arange(4000, 60_000)


def test_white_noise_has_its_sd_and_a_smoothness_of_one():
    estimate = estimate_noise(IMAGE, INDICES)
    assert (estimate.sd, estimate.smoothness) == pytest.approx((0.05, 1), rel=0.03)


def test_averaging_neighbours_raises_the_smoothness():
    # After a two-point mean, second differences have a variance of 1 at lag 1, and 3 at lag 2.
    smoothed = ndimage.uniform_filter(IMAGE, 2)
    assert estimate_noise(smoothed, INDICES).smoothness == pytest.approx(3**0.5, rel=0.05)
