"""The boundary shift on a phantom whose anatomy is known, apart from any segmentation."""

import numpy as np
import pytest
from scipy.special import ndtr

from segment.image.volume import Volume
from segment.volumetry.boundary_shift import SharedAnatomy, measure_boundary_shift

GRID = Volume(np.zeros((64, 64, 64), np.float32), np.diag([2.0, 2, 2, 1]))
X, Y, Z = 2.0 * (np.indices(GRID.shape) - 31.5)
RADIUS_MM = np.sqrt(X**2 + Y**2 + Z**2)
# A gyroid, whose zero level is folded like a cortex; it is closed off at the centre and the skull.
FOLDS = (
    np.sin(X / 6) * np.cos(Y / 6) + np.sin(Y / 6) * np.cos(Z / 6) + np.sin(Z / 6) * np.cos(X / 6)
)
PIAL_DEPTH_MM = np.minimum(np.maximum(4 * FOLDS + 3, 30 - RADIUS_MM), 52 - RADIUS_MM)
MAX_FALSE_CHANGE_ML = 2.3  # 0.5% of the phantom's brain
T1, T2 = (0.2, 0.65, 1), (2.2, 1.3, 1)


def build_fractions(cortex_loss_mm=0.0, ventricle_growth_mm=0.0, blur_mm=1.2):
    """Return the ICV, and CSF, GM and WM: a folded ball with a ventricle."""
    icv = ndtr((55 - RADIUS_MM) / blur_mm)
    ventricle = ndtr((14 + ventricle_growth_mm - RADIUS_MM) / blur_mm)
    pial, white = (ndtr((PIAL_DEPTH_MM - depth) / blur_mm) for depth in (cortex_loss_mm, 3))
    return np.float32([icv, icv - pial + ventricle, pial - white, white - ventricle])


def render_scan(fractions, means, seed, field=1.0):
    noise = np.random.default_rng(seed).normal(0, 0.005, GRID.shape)
    return GRID.with_data(np.float32(field * (np.tensordot(means, fractions[1:], 1) + noise)))


def measure_changes_ml(scans, fractions):
    """Return the change in the CSF, GM and WM of each voxel."""
    mean = np.mean(fractions, axis=0)
    anatomy = SharedAnatomy(GRID.with_data(mean[0]), mean[1:], np.ones(GRID.shape, bool))
    relative = measure_boundary_shift(scans, anatomy).relative_change
    return (relative[1] - relative[0]) * mean[1:] * GRID.voxel_ml


@pytest.mark.parametrize("means", [T1, T2], ids=["t1", "t2"])
def test_cortical_thinning_is_measured_under_a_new_bias_field_and_reverses(means):
    fractions = build_fractions(), build_fractions(cortex_loss_mm=0.1)
    field = 700 * np.exp(X / 100 + (RADIUS_MM / 80) ** 2)
    scans = render_scan(fractions[0], means, 0), render_scan(fractions[1], means, 1, field)
    expected_ml = (fractions[1] - fractions[0])[1:].sum(axis=(1, 2, 3)) * GRID.voxel_ml
    forward_ml, backward_ml = (
        measure_changes_ml(order, fractions).sum(axis=(1, 2, 3)) for order in (scans, scans[::-1])
    )
    np.testing.assert_allclose(forward_ml, expected_ml, atol=0.25 * expected_ml[0])
    np.testing.assert_allclose(backward_ml, -forward_ml, atol=0.005)


def test_the_growth_of_a_ventricle_by_a_voxel_is_measured_in_the_ventricle():
    fractions = build_fractions(), build_fractions(ventricle_growth_mm=2)
    scans = [render_scan(visit, T1, seed) for seed, visit in enumerate(fractions)]
    csf_ml, is_central = measure_changes_ml(scans, fractions)[0], RADIUS_MM < 24
    expected_ml = (fractions[1] - fractions[0])[1].sum() * GRID.voxel_ml
    assert csf_ml[is_central].sum() == pytest.approx(expected_ml, rel=0.1)
    assert abs(csf_ml[~is_central].sum()) < MAX_FALSE_CHANGE_ML


@pytest.mark.parametrize(("means", "blur_mm"), [((0.24, 0.68, 1), 1.2), (T1, 1.4)])
def test_another_contrast_or_blur_is_not_a_change(means, blur_mm):
    fractions = build_fractions(), build_fractions(blur_mm=blur_mm)
    scans = render_scan(fractions[0], T1, 0), render_scan(fractions[1], means, 1)
    assert abs(measure_changes_ml(scans, fractions)[0].sum()) < MAX_FALSE_CHANGE_ML
