import numpy as np
import pytest

from segment.image.volume import Volume, apply_affine, build_rotation, build_translation
from segment.pipeline.longitudinal import merge_masks

POSES = np.eye(4), build_translation(np.array([5.0, -3, 2])) @ build_rotation((10, 0, 20))
SEMI_AXES_MM = np.array([30.0, 38, 26])


def build_ellipsoid(pose, voxel_mm, scale):
    grid = build_translation(np.full(3, -60.0)) @ np.diag([voxel_mm] * 3 + [1])
    points_mm = apply_affine(np.linalg.inv(pose) @ grid, np.indices([round(120 / voxel_mm)] * 3))
    return Volume(scale > np.linalg.norm(points_mm.T / SEMI_AXES_MM, axis=-1).T, grid)


@pytest.mark.parametrize(("weights", "expected_scale"), [((1, 1), 1.0), ((0, 1), 1.03)])
def test_merged_masks_have_one_shape_and_one_volume_on_each_grid(weights, expected_scale):
    masks = build_ellipsoid(POSES[0], 1.5, 0.97), build_ellipsoid(POSES[1], 2, 1.03)
    expected_ml = np.average([m.data.sum() * m.voxel_ml for m in masks], weights=weights)
    for mask, pose, actual in zip(masks, POSES, merge_masks(masks, POSES, weights), strict=True):
        expected = build_ellipsoid(pose, mask.spacing_mm[0], expected_scale).data
        assert actual.sum() * mask.voxel_ml == pytest.approx(expected_ml, abs=mask.voxel_ml)
        assert 2 * (actual & expected).sum() / (actual.sum() + expected.sum()) > 0.98
