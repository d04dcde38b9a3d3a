import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from segment.image.volume import Volume, apply_affine, build_rotation, build_translation
from segment.registration.affine import (
    MEAN_HEAD_SCALE,
    Target,
    compute_correlation,
    extract_rotation,
    fit_affine,
)

RNG = np.random.default_rng(0)
GRID_AFFINE = build_translation(np.full(3, -78.0)) @ np.diag([4.0, 4, 4, 1])
IMAGE = Volume(RNG.normal(size=(40, 40, 40)), GRID_AFFINE).smooth(9)
POINTS_MM = RNG.uniform(-50, 50, (3, 2000)).astype(np.float32)
TRIPLES = st.tuples(*[st.floats(-4, 4)] * 3)


def build_target(transform):
    values = 3 * IMAGE.sample(apply_affine(transform, POINTS_MM)) + 2
    return Target(POINTS_MM, values, np.ones_like(values))


@settings(max_examples=10)
@given(TRIPLES, TRIPLES, st.booleans())
def test_a_known_transform_is_recovered_under_any_gain_and_offset(degrees, shift_mm, rigid):
    start = np.eye(4) if rigid else np.diag([*MEAN_HEAD_SCALE, 1])
    stretch = np.eye(4) if rigid else np.diag([1.03, 0.98, 1, 1])
    expected = build_translation(np.array(shift_mm)) @ build_rotation(degrees) @ start @ stretch
    actual = fit_affine(IMAGE, build_target(expected), start, 25, rigid)
    assert np.abs(apply_affine(actual.affine - expected, POINTS_MM)).max() < 0.1
    assert actual.score > 0.999


def test_points_outside_the_field_of_view_score_minus_one():
    start = build_translation(np.array([500.0, 0, 0]))
    assert fit_affine(IMAGE, build_target(np.eye(4)), start, 3).score == -1


def test_the_rotation_of_a_stretched_transform_is_recovered():
    rotation = build_rotation((20, -35, 70))
    assert extract_rotation(rotation @ np.diag([1, 2, 3, 1])) == pytest.approx(rotation[:3, :3])


def test_integer_weights_give_the_correlation_of_repeated_samples():
    first, second = np.random.default_rng(1).normal(size=(2, 20))
    weights = np.arange(20) % 3
    expected = np.corrcoef(first.repeat(weights), second.repeat(weights))[0, 1]
    assert compute_correlation(first, second, weights) == pytest.approx(expected)
