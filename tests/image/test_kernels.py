import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from segment.image.kernels import build_box_weights, build_cubic_weights, build_gaussian_weights
from segment.image.volume import apply_separable


@given(st.floats(3, 8))
def test_cubic_interpolation_is_exact_for_a_quadratic(position):
    weights = build_cubic_weights(np.array([position]), 12)
    assert weights @ (np.arange(12) - 2) ** 2 == pytest.approx((position - 2) ** 2)


@given(st.floats(0.3, 5))
def test_boxes_that_tile_an_axis_conserve_its_sum(width):
    positions = np.arange(-0.5 + width / 2, 20 + width, width)
    assert width * build_box_weights(positions, 20, width).sum(axis=0) == pytest.approx(1)


@given(st.integers(-5, 5), st.permutations(range(3)))
def test_banded_and_shifting_matrices_give_the_dense_product(shift, order):
    rng = np.random.default_rng(0)
    kinds = [
        np.eye(70, 60, shift),
        build_gaussian_weights(np.arange(75) * 0.8, 60, 1),
        rng.random((9, 60)),
    ]
    data, matrices = rng.random((60, 60, 60)), [kinds[i] for i in order]
    expected = np.einsum("ai,bj,ck,ijk->abc", *matrices, data, optimize=True)
    assert np.allclose(apply_separable(data, matrices), expected, rtol=1e-4)
