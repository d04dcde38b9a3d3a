import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from segment.image.volume import Volume, build_rotation
from segment.registration.geometry import ADULT_SCALES, check_geometry


def check_head(voxel_mm, factors, degrees=(0, 0, 0)):
    """Check a mean adult head of 1450 ml, whose header scales the voxel axes by `factors`."""
    scaling = np.diag([*np.broadcast_to(factors, 3), 1])
    atlas_to_scan = scaling @ build_rotation(degrees) @ np.diag([*ADULT_SCALES, 1])
    grid = Volume(np.zeros((1, 1, 1)), np.diag([*voxel_mm, 1.0]))
    return check_geometry(grid, 1450 * np.linalg.det(scaling), atlas_to_scan)


@given(st.floats(0.72, 1.12), st.tuples(*[st.floats(-90, 90)] * 3))
def test_a_proportionate_head_passes_at_any_size_and_in_any_pose(size, degrees):
    assert check_head((1, 1, 5), size, degrees) is None


@pytest.mark.parametrize(
    ("voxel_mm", "factors", "cause"),
    [
        ((1, 1, 5), (1, 1, 5 / 6), "1 x 1 x 5 mm, gives the head a height that is 83%"),
        ((4, 1, 1), (4 / 5, 1, 1), "a width that is 80%"),
        ((1, 1, 1), (1 / 1.2, 1, 1), "a width that is 83%"),
        ((1, 1, 6), (1, 1, 1.25), "a height that is 125%"),
        ((1, 1, 1), 1.25, "2832 ml"),
        ((1, 1, 1), 1 / 1.5, "430 ml"),
    ],
)
def test_a_wrong_voxel_size_is_named_with_its_effect(voxel_mm, factors, cause):
    flag = check_head(voxel_mm, factors)
    assert flag.code == "implausible_geometry"
    assert cause in flag.message


def test_a_low_head_is_suspect_only_along_the_slice_axis():
    assert check_head((1, 1, 5), (1, 1, 0.88)) is not None
    assert check_head((5, 1, 1), (1, 1, 0.88)) is None
