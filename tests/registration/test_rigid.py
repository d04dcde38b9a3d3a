import numpy as np
import pytest

from segment.image.volume import Volume, apply_affine, build_rotation, build_translation
from segment.registration.rigid import MIN_SCORE, get_interior_points, register_rigid
from tests.simulated_head import get_head, get_unaltered_icv

MOTION = build_translation(np.array([7.3, -4.1, 2.6])) @ build_rotation((9, -6, 14))
START_ERROR = build_translation(np.array([2.0, -2, 1])) @ build_rotation((2, 1.5, -2))


@pytest.mark.parametrize(("contrast", "tolerance_mm"), [("t1", 0.05), ("t2", 0.3)])
def test_a_known_motion_is_recovered_and_swapping_the_scans_inverts_it(contrast, tolerance_mm):
    first, unmoved = get_head().image, get_head(contrast=contrast).image
    second = Volume(unmoved.data, MOTION @ unmoved.affine)
    frame = get_unaltered_icv().registration.atlas_to_scan
    frames = frame, MOTION @ frame @ START_ERROR
    points_mm, second_points_mm = (apply_affine(f, get_interior_points()) for f in frames)
    forward = register_rigid(first, second, points_mm, frames)
    backward = register_rigid(second, first, second_points_mm, frames[::-1])
    error_mm = apply_affine(forward.affine, points_mm) - apply_affine(MOTION, points_mm)
    round_trip_mm = apply_affine(backward.affine @ forward.affine, points_mm) - points_mm
    assert np.linalg.norm(error_mm, axis=0).mean() < tolerance_mm
    assert np.linalg.norm(round_trip_mm, axis=0).mean() < 0.05
    assert forward.score > MIN_SCORE
