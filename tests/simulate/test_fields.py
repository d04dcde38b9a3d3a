import numpy as np
from hypothesis import given
from hypothesis import strategies as st
from scipy import ndimage

from segment.simulate.fields import MAX_DISTANCE, compute_distance


@given(
    shape=st.permutations([5, 14, 130]),
    point_count=st.sampled_from([1, 3, 50, 5000]),
    seed=st.integers(0, 99),
)
def test_the_distance_transform_equals_scipys(shape, point_count, seed):
    mask = np.zeros(shape, bool)
    mask.flat[np.random.default_rng(seed).integers(0, mask.size, point_count)] = True
    expected = np.minimum(ndimage.distance_transform_edt(~mask), MAX_DISTANCE)
    np.testing.assert_allclose(compute_distance(mask), expected, rtol=1e-6)


def test_every_voxel_is_at_the_maximum_distance_from_an_empty_mask():
    assert (compute_distance(np.zeros((3, 4, 5), bool)) == MAX_DISTANCE).all()
