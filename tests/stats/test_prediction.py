import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import lognorm, norm

from segment import stats

histograms = st.lists(st.floats(0.01, 1000), min_size=5, max_size=5)


def test_interval_probabilities_do_not_change_with_the_measurements_scale():
    edges = np.linspace(-2, 2, 9)
    assert stats.interval_probabilities(norm.cdf, edges) == pytest.approx(
        stats.interval_probabilities(lognorm(1).cdf, np.exp(edges))
    )


@given(histograms, histograms)
def test_matusita_is_the_squared_distance_between_root_probabilities(first, second):
    roots = [np.sqrt(np.divide(h, sum(h))) for h in (first, second)]
    assert stats.matusita(first, second) == pytest.approx(
        ((roots[0] - roots[1]) ** 2).sum(), abs=1e-9
    )


def test_two_gaussians_overlap_as_appendix_c_says():
    edges = np.linspace(-12, 15, 3000)
    first, second = (stats.interval_probabilities(norm(mean).cdf, edges) for mean in (0, 3))
    assert 4 * stats.matusita(first, second) == pytest.approx(stats.robust_kernel(3), rel=1e-4)


def test_poisson_counts_have_a_chi_squared_of_one_per_degree_of_freedom():
    expected = np.linspace(30, 3000, 5000)
    assert stats.chi2_per_dof(
        np.random.default_rng(0).poisson(expected), expected
    ) == pytest.approx(1, abs=0.06)


def test_nic_tends_to_aic_for_a_correct_model():
    values = np.random.default_rng(0).normal(size=(20_000, 3))
    assert stats.nic(-5, len(values) * np.eye(3), values - values.mean(axis=0)) == pytest.approx(
        stats.aic(-5, 3), abs=0.15
    )


def test_the_overlap_of_predictions_prefers_the_true_order_of_a_polynomial():
    rng, x, sigma = np.random.default_rng(0), np.linspace(-1, 1, 14), 0.1
    overlaps = np.zeros(12)
    for _ in range(200):
        new, training = x - 2 * x**2 + rng.normal(0, sigma, (2, len(x)))
        for order in range(12):
            design = np.polynomial.legendre.legvander(x, order)
            covariance = sigma**2 * np.linalg.inv(design.T @ design)
            predicted = design @ covariance @ design.T @ training / sigma**2
            overlaps[order] += stats.predictive_overlap(new, sigma, predicted, design, covariance)
    assert overlaps.argmax() == 2


def test_good_data_overrule_prior_knowledge():
    assert stats.combine_measurements([1, 5], [0.001, 1])[0] == pytest.approx(1, abs=1e-4)
    assert stats.combine_measurements([1, 5], [1000, 1])[0] == pytest.approx(5, abs=1e-4)
