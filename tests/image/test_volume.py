import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import ndimage

from segment.image.volume import Volume, apply_affine, build_rotation, build_translation, upsample

angles = st.tuples(*[st.floats(-180, 180)] * 3)


def ramp(degrees=(0, 0, 0)):
    """A volume whose value is a linear function of world position, and that function."""
    affine = build_translation([5, -7, 3]) @ build_rotation(degrees) @ np.diag([1, 1.5, 2, 1])

    def value(volume):
        return np.tensordot(
            [1, 2, -3], apply_affine(volume.affine, np.indices(volume.shape) * 1.0), 1
        )

    grid = Volume(np.empty((8, 9, 10)), affine)
    return grid.with_data(value(grid)), value


@given(angles)
def test_reorienting_cropping_and_averaging_move_nothing_in_the_world(degrees):
    volume, value = ramp(degrees)
    part = volume.crop((slice(1, 7, 2), slice(2, None), slice(None)))
    for changed in (volume.to_canonical(), part, volume.average_blocks(np.array([2, 3, 1]))):
        assert changed.data == pytest.approx(value(changed), abs=1e-4)


def test_upsampling_is_linear_between_the_coarse_voxels():
    volume, _ = ramp((10, 20, 30))
    fine = upsample(volume.average_blocks(np.array([2, 1, 2])), volume)
    assert fine[1:-1, :, 1:-1] == pytest.approx(volume.data[1:-1, :, 1:-1], abs=1e-4)


def test_smoothing_is_scipys_gaussian_away_from_the_faces():
    data = np.random.default_rng(0).random((30, 30, 30))
    ours = Volume(data, np.diag([1, 2, 1, 1.0])).smooth(2).data
    middle = (slice(10, 20),) * 3
    assert ours[middle] == pytest.approx(ndimage.gaussian_filter(data, (2, 1, 2))[middle], abs=1e-4)


@given(angles)
def test_sampling_is_scipys_interpolation_in_any_memory_order(degrees):
    rng = np.random.default_rng(0)
    volume = ramp(degrees)[0].with_data(rng.integers(100, size=(8, 9, 10))).to_canonical()
    index = rng.uniform(-2, 12, (3, 40, 5))
    expected = ndimage.map_coordinates(volume.data, index, float, order=1, mode="nearest")
    assert volume.sample(apply_affine(volume.affine, index)) == pytest.approx(expected, abs=1e-3)
