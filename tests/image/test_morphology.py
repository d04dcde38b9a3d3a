import numpy as np
from hypothesis import given
from hypothesis import strategies as st
from scipy import ndimage

from segment.image.morphology import dilate_by_ball, dilate_mask, reduce_neighbours


@given(st.integers(0, 1000), st.tuples(*[st.floats(0.7, 7)] * 3), st.floats(0.5, 6.5))
def test_dilation_equals_a_thresholded_distance_transform(seed, spacing_mm, radius_mm):
    rng = np.random.default_rng(seed)
    mask = rng.random(rng.integers(1, 14, 3)) < 0.01
    mask.flat[rng.integers(mask.size)] = True
    distance_mm = ndimage.distance_transform_edt(~mask, spacing_mm)
    is_decided = np.abs(distance_mm - radius_mm) > 1e-6
    actual = dilate_by_ball(mask, np.array(spacing_mm), radius_mm)
    np.testing.assert_array_equal(actual[is_decided], (distance_mm < radius_mm)[is_decided])


@given(st.integers(0, 1000))
def test_dilation_agrees_with_scipy(seed):
    mask = np.random.default_rng(seed).random((5, 6, 7)) < 0.03
    assert np.array_equal(dilate_mask(mask), ndimage.binary_dilation(mask, np.ones((3, 3, 3))))


@given(st.integers(0, 1000))
def test_the_minimum_of_neighbours_is_a_grey_erosion(seed):
    values = np.random.default_rng(seed).random((5, 6, 7))
    expected = ndimage.grey_erosion(values, footprint=ndimage.generate_binary_structure(3, 1))
    assert np.array_equal(reduce_neighbours(values, np.minimum), expected)
