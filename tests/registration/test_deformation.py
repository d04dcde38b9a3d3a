import numpy as np
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

from segment.image.volume import Volume
from segment.registration.deformation import (
    compute_flow,
    compute_gradient,
    compute_jacobian_determinant,
)

GRID = Volume(np.zeros((24, 24, 24)), np.diag([1.5, 1.5, 1.5, 1]))
POINTS_MM = 1.5 * np.indices(GRID.shape)


@given(arrays(float, (3, 3), elements=st.floats(-0.3, 0.3)))
def test_the_jacobian_of_a_linear_map_is_its_determinant(matrix):
    actual = compute_jacobian_determinant(np.tensordot(matrix, POINTS_MM, 1), GRID)
    np.testing.assert_allclose(actual, np.linalg.det(np.eye(3) + matrix), atol=1e-9)


def test_the_flow_of_a_translated_pattern_is_the_translation():
    shift_mm = np.array([0.3, -0.2, 0.1])
    template, image = (np.sin((POINTS_MM.T - s).T / 4).sum(axis=0) for s in (0, shift_mm))
    gradient = compute_gradient(template, GRID)
    (flow,) = compute_flow((image - template)[None], gradient, np.ones(GRID.shape), GRID)
    np.testing.assert_allclose(np.median(flow.reshape(3, -1), axis=1), shift_mm, atol=0.02)
