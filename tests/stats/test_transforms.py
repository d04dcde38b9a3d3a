import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from segment.errors import InputError
from segment.stats.transforms import (
    arcsin_sqrt_se,
    arcsin_sqrt_transform,
    sqrt_se,
    sqrt_transform,
)

N = 5000


@pytest.mark.parametrize("p", [0.01, 0.1, 0.5, 0.9, 0.99])
def test_transformed_variance_is_flat_in_p(p):
    rng = np.random.default_rng(0)
    binomial = arcsin_sqrt_transform(rng.binomial(N, p, 20_000) / N)
    poisson = sqrt_transform(rng.poisson(N * p, 20_000) / (2 * N))
    assert binomial.var() == pytest.approx(1 / (4 * N), rel=0.04)
    assert poisson.var() == pytest.approx(1 / (8 * N), rel=0.04)


def test_the_plain_root_of_a_binomial_proportion_loses_variance_as_p_grows():
    p = np.array([0.01, 0.5])
    np.testing.assert_allclose(sqrt_se(p, np.sqrt(p * (1 - p) / N)) ** 2, (1 - p) / (4 * N))


@settings(max_examples=50, derandomize=True, deadline=None, database=None)
@given(st.floats(0.001, 0.999))
def test_propagated_binomial_error_is_the_same_for_every_p(p):
    assert arcsin_sqrt_se(p, np.sqrt(p * (1 - p) / N)) == pytest.approx(0.5 / np.sqrt(N))


def test_an_absent_or_filling_class_keeps_a_finite_error():
    np.testing.assert_allclose(arcsin_sqrt_se([0, 1, 0], [1e-4, 1e-4, 0]), [0.01, 0.01, 0])


@pytest.mark.parametrize(("value", "message"), [(12, "percentages"), (-0.1, "Negative")])
def test_values_that_are_not_proportions_are_rejected(value, message):
    with pytest.raises(InputError, match=message):
        arcsin_sqrt_transform([0.1, value])
