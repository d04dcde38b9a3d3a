import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import norm

from segment import InputError
from segment.stats import (
    fit_proportions,
    interval_probabilities,
    paper_eml_variance,
    paper_ml_variance,
)

N, TRIALS = 5000, 400
EDGES = np.r_[-np.inf, np.linspace(40, 220, 60), np.inf]


def overlapping(n_classes):
    means = 90 + 22 * np.arange(n_classes)[:, None]
    shares = np.arange(2, 2 + n_classes) / np.arange(2, 2 + n_classes).sum()
    return interval_probabilities(lambda x: norm.cdf(x, means, 13), EDGES).T, shares


@pytest.mark.parametrize("n_classes", [2, 3, 5])
@pytest.mark.parametrize("experiment", ["fixed", "poisson", "true counts fixed"])
def test_monte_carlo_spread_matches_each_covariance(n_classes, experiment):
    likelihoods, shares = overlapping(n_classes)
    rng = np.random.default_rng(n_classes)
    draw = {
        "fixed": lambda: rng.multinomial(N, shares),
        "poisson": lambda: rng.poisson(N * shares),
        "true counts fixed": lambda: np.rint(N * shares).astype(int),
    }[experiment]
    total = "poisson" if experiment == "poisson" else "fixed"
    fits = [
        fit_proportions(likelihoods, rng.multinomial(draw(), likelihoods.T).sum(axis=0), total)
        for _ in range(TRIALS)
    ]
    assert all(fit.converged for fit in fits)
    kind = "ambiguity_covariance" if experiment == "true counts fixed" else "covariance"
    stated = np.mean([getattr(fit, kind) for fit in fits], axis=0)
    observed = np.cov([fit.quantities for fit in fits], rowvar=False)
    sampling_error = np.sqrt((np.outer(np.diag(stated), np.diag(stated)) + stated**2) / TRIALS)
    assert np.all(np.abs(observed - stated) < 3.5 * sampling_error)


@given(st.lists(st.integers(1, 10_000), min_size=2, max_size=6))
def test_separate_classes_give_the_multinomial_and_poisson_covariances(counts):
    q, separate = np.array(counts, float), np.eye(len(counts))
    fixed, poisson = (fit_proportions(separate, q, total) for total in ("fixed", "poisson"))
    assert fixed.quantities == pytest.approx(q)
    assert fixed.covariance == pytest.approx(np.diag(q) - np.outer(q, q) / q.sum(), abs=1e-6)
    assert poisson.covariance == pytest.approx(np.diag(q), abs=1e-6)
    assert fixed.ambiguity_covariance == pytest.approx(0 * separate, abs=1e-6)


@given(st.integers(0, 1000))
def test_rows_and_their_histogram_give_one_fit_whatever_the_rows_scale(seed):
    rng = np.random.default_rng(seed)
    likelihoods, counts = rng.random((12, 3)) ** 4 + 1e-6, rng.integers(1, 20, 12)
    rows = likelihoods.repeat(counts, axis=0)
    by_row = fit_proportions(rows * 10.0 ** rng.uniform(-200, 0, (len(rows), 1)))
    by_bin = fit_proportions(likelihoods, counts)
    assert by_row.quantities == pytest.approx(by_bin.quantities, abs=1e-3)
    assert by_bin.quantities.sum() == pytest.approx(counts.sum())


@pytest.mark.parametrize("likelihoods", [np.eye(2), overlapping(2)[0]])
def test_an_absent_class_and_a_full_one_have_finite_errors_above_zero(likelihoods):
    fit = fit_proportions(likelihoods, 1000 * likelihoods[:, 0])
    assert fit.quantities == pytest.approx([1000, 0], abs=0.5)
    assert np.all((np.diag(fit.covariance) > 0.5) & (np.diag(fit.covariance) < 1000))


def test_classes_that_cannot_be_told_apart_get_an_error_as_large_as_n():
    fit = fit_proportions(np.ones((100, 2)))
    assert 50 <= np.sqrt(fit.covariance[0, 0]) <= 100


def test_the_papers_ml_formula_is_exact_for_two_classes_and_its_eml_formula_too_small():
    likelihoods, shares = overlapping(2)
    q, counts = N * shares, N * likelihoods @ shares
    fixed, poisson = (fit_proportions(likelihoods, counts, total) for total in ("fixed", "poisson"))
    assert paper_ml_variance(likelihoods, q, counts) == pytest.approx(np.diag(fixed.covariance))
    assert np.all(paper_eml_variance(likelihoods, q, counts) < np.diag(poisson.covariance))


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (([1, 2],), "shape"),
        (([[1, -2]],), "negative"),
        (([[1, np.nan]],), "finite"),
        (([[0, 0]],), "impossible"),
        (([[1, 2]], [0]), "zero"),
        (([[1, 2]], [1, 1]), "rows"),
        (([[1, 2]], None, "extended"), "total"),
    ],
)
def test_bad_input_is_refused_with_its_cause(arguments, cause):
    with pytest.raises(InputError, match=cause):
        fit_proportions(*arguments)
