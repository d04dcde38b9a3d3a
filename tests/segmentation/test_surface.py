import numpy as np
import pytest

from segment.image.volume import Volume, apply_affine, build_rotation, build_translation
from segment.registration.atlas import GRID, load_atlas_array
from segment.segmentation.perceptron import Perceptron
from segment.segmentation.surface import RAY_MM, rasterise_surface, sample_rays


def test_rays_sample_a_linear_image_at_their_coordinates():
    grid = Volume(
        np.empty((60,) * 3), build_translation(np.full(3, -177.0)) @ np.diag([6, 6, 6, 1])
    )
    heights_mm = apply_affine(grid.affine, np.indices(grid.shape, np.float32))[2]
    vertices, normals = (
        load_atlas_array("mesh", name)[2, :, None] for name in ("vertices", "normals")
    )
    actual = sample_rays(grid.with_data(heights_mm), build_translation(np.array([0.0, 0, 5])))
    np.testing.assert_allclose(actual, 5 + vertices + normals * RAY_MM, atol=1e-3)


def test_a_sphere_is_rasterised_to_its_volume_on_an_oblique_grid():
    radii_mm = np.linalg.norm(apply_affine(GRID.affine, np.indices(GRID.shape, np.float32)), axis=0)
    affine = build_translation(np.full(3, -60.0)) @ np.diag([1, 1, 3, 1])
    scan = Volume(np.empty((120, 120, 40)), build_rotation((10, 20, 30)) @ affine)
    mask = rasterise_surface(GRID.with_data(np.clip(radii_mm - 50, -8, 8)), scan)
    assert mask.sum() * scan.voxel_ml == pytest.approx(4 / 3 * np.pi * 5**3, rel=0.005)


def test_a_perceptron_with_two_rectifiers_computes_an_absolute_value():
    perceptron = Perceptron((np.array([[1.0, 0], [-1, 0]]), np.array([[1.0, 1, -3]])))
    np.testing.assert_array_equal(perceptron(np.array([[-2.0, 0, 5]])), [[-1, -3, 2]])
