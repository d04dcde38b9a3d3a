from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from segment.image.volume import apply_affine
from segment.registration.nonlinear import (
    MIN_JACOBIAN,
    compute_jacobian_determinant,
    load_template_map,
    remove_folds,
)
from segment.volumetry.acpc import locate_acpc
from tests.template_head import (
    ATLAS_TO_SCAN,
    GRID,
    build_anatomy,
    compute_coordinates,
    map_to_template,
    register_anatomy,
)

SCAN_MM = compute_coordinates(GRID)


@pytest.fixture(scope="module")
def anatomy():
    return build_anatomy(map_to_template(SCAN_MM))


@pytest.fixture(scope="module")
def warp(anatomy):
    return register_anatomy(anatomy)


@pytest.fixture(scope="module")
def brain_mm(anatomy):
    return SCAN_MM[:, anatomy.fractions["gm"] + anatomy.fractions["wm"] > 0.5][:, ::11]


def compute_mean_distance(a, b):
    return np.linalg.norm(a - b, axis=0).mean()


def test_a_known_deformation_is_recovered(warp, brain_mm):
    expected = map_to_template(brain_mm)
    assert compute_mean_distance(map_to_template(brain_mm, amplitude_mm=0), expected) > 4
    assert compute_mean_distance(warp.map_to_mni(brain_mm), expected) < 4 / 3  # a third of a cell


def test_the_two_directions_are_inverses(warp, brain_mm):
    np.testing.assert_allclose(warp.map_to_scan(warp.map_to_mni(brain_mm)), brain_mm, atol=0.15)


def test_the_warp_is_deterministic_and_continuous(anatomy, warp):
    assert np.array_equal(register_anatomy(anatomy).displacement.data, warp.displacement.data)
    noise = np.random.default_rng(0).normal(0, 0.001, GRID.shape).astype(np.float32)
    fractions = {name: fraction + noise for name, fraction in anatomy.fractions.items()}
    noisy = register_anatomy(replace(anatomy, fractions=fractions))
    assert np.abs(noisy.displacement.data - warp.displacement.data).max() < 0.05


def test_anatomy_outside_the_field_of_view_exerts_no_force(anatomy, brain_mm):
    visible = GRID.crop((slice(None), slice(None), slice(58)))
    top_mm = SCAN_MM[2, 0, 0, 57]
    fractions = {name: f * (SCAN_MM[2] <= top_mm) for name, f in anatomy.fractions.items()}
    cut = register_anatomy(replace(anatomy, fractions=fractions), visible)
    points = brain_mm[:, (brain_mm[2] < top_mm) & (brain_mm[2] > top_mm - 15)]
    assert compute_mean_distance(cut.map_to_mni(points), map_to_template(points)) < 2


def test_ventricles_of_250_ml_are_matched_without_folding_or_losing_the_commissures(anatomy, warp):
    above_commissures = np.clip(map_to_template(SCAN_MM)[2] / 4, 0, 1)
    lateral = GRID.with_data(anatomy.fractions["ventricles"] * above_commissures)
    grown = np.maximum(lateral.smooth(9).data > 0.011, anatomy.fractions["ventricles"])
    assert 230 < grown.sum() * GRID.voxel_ml < 300
    fractions = {name: f * (1 - grown) for name, f in anatomy.fractions.items()}
    enlarged = register_anatomy(replace(anatomy, fractions=fractions | {"ventricles": grown}))

    field = np.moveaxis(enlarged.displacement.data, -1, 0) / enlarged.displacement.spacing_mm[0]
    assert compute_jacobian_determinant(field).min() >= 0.99 * MIN_JACOBIAN
    mapped = load_template_map("ventricles").sample(enlarged.map_to_mni(SCAN_MM[:, grown > 0.5]))
    assert (mapped > 0.3).mean() > 0.5  # the affine alone gives a tenth
    change = np.linalg.inv(locate_acpc(warp).to_scan) @ locate_acpc(enlarged).to_scan
    assert np.linalg.norm(change[:3, 3]) < 4
    assert abs(np.degrees(np.arcsin(change[2, 1]))) < 5


def test_the_jacobian_of_an_affine_is_its_determinant():
    index = np.indices((4, 5, 6), np.float32)
    actual = compute_jacobian_determinant(apply_affine(ATLAS_TO_SCAN, index) - index)
    np.testing.assert_allclose(actual[1:-1, 1:-1, 1:-1], 0.92 * 0.95 * 0.9, rtol=1e-4)


@settings(max_examples=20)
@given(st.integers(0, 1000), st.floats(0, 10))
def test_any_field_is_left_without_folds(seed, sd):
    field = np.random.default_rng(seed).normal(0, sd, (3, 9, 8, 7)).astype(np.float32)
    unfolded = remove_folds(field)
    assert compute_jacobian_determinant(unfolded).min() >= MIN_JACOBIAN
    assert np.array_equal(remove_folds(unfolded), unfolded)
