import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.special import expit
from sklearn.metrics import roc_auc_score
from sklearn.neighbors import KNeighborsClassifier
from sklearn.utils.estimator_checks import check_estimator

from segment.analysis.neighbours import ArcsinSqrt, NearestNeighbours
from segment.errors import InputError

CHECKS_ABOVE_ONE = (
    "check_estimators_overwrite_params",
    "check_dont_overwrite_parameters",
    "check_estimators_fit_returns_self",
    "check_readonly_memmap_input",
    "check_n_features_in_after_fitting",
    "check_estimators_dtypes",
    "check_pipeline_consistency",
    "check_estimators_pickle",
    "check_f_contiguous_array_estimator",
    "check_transformer_data_not_an_array",
    "check_transformer_general",
    "check_transformer_preserve_dtypes",
    "check_methods_sample_order_invariance",
    "check_methods_subset_invariance",
    "check_fit2d_1sample",
    "check_fit2d_1feature",
    "check_dict_unchanged",
    "check_fit_idempotent",
    "check_fit_check_is_fitted",
    "check_n_features_in",
    "check_fit2d_predict1d",
)


def draw_gaussians(n, shift, seed, dimensions=4, prevalence=0.5):
    rng = np.random.default_rng(seed)
    y = (np.arange(n) < prevalence * n).astype(int)
    rows = rng.normal(size=(n, dimensions))
    rows[:, 0] += shift * (y - 0.5)
    return rows, y


@pytest.mark.parametrize("estimator", [NearestNeighbours(), NearestNeighbours(1)], ids=repr)
def test_the_classifier_is_a_scikit_learn_estimator(estimator):
    check_estimator(estimator, on_skip=None)


def test_the_transform_fails_only_the_checks_whose_inputs_are_not_proportions():
    expected = dict.fromkeys(CHECKS_ABOVE_ONE, "its inputs exceed 1, and are never clipped")
    for outcome in check_estimator(ArcsinSqrt(), expected_failed_checks=expected, on_skip=None):
        if outcome["check_name"] in expected:
            error = outcome["exception"]
            assert "between 0 and 1" in f"{error} {error.__cause__}"


def test_the_transform_passes_every_check_once_their_inputs_are_proportions(monkeypatch):
    validate = ArcsinSqrt._validate
    monkeypatch.setattr(ArcsinSqrt, "_validate", lambda *a, **k: np.tanh(validate(*a, **k)))
    check_estimator(ArcsinSqrt(), on_skip=None)


@settings(max_examples=25)
@given(st.floats(0, 1), st.sampled_from(["arcsine", "sqrt"]))
def test_the_transform_has_an_inverse(p, method):
    transform = ArcsinSqrt(method)
    assert transform.inverse_transform(transform.fit_transform([[p]])) == pytest.approx(p)


def test_plain_neighbours_vote_as_in_scikit_learn():
    (rows, y), (new, _) = draw_gaussians(80, 1, 0, prevalence=0.3), draw_gaussians(50, 1, 1)
    actual = NearestNeighbours(9, space="plain", priors="observed").fit(rows, y)
    expected = KNeighborsClassifier(9).fit(rows, y)
    np.testing.assert_allclose(actual.predict_proba(new), expected.predict_proba(new), atol=1e-12)


def test_the_counting_space_weights_each_region_by_the_root_of_its_size():
    (rows, y), (new, _) = draw_gaussians(80, 1, 0), draw_gaussians(50, 1, 1)
    sizes = np.array([1, 4, 9, 100])
    actual = NearestNeighbours(5, space="counting", region_sizes=sizes).fit(rows, y)
    expected = KNeighborsClassifier(5).fit(rows * np.sqrt(sizes), y)
    np.testing.assert_array_equal(actual.predict(new), expected.predict(new * np.sqrt(sizes)))


@pytest.mark.parametrize(("priors", "log_odds"), [("equal", 0), ("observed", np.log(0.2 / 0.8))])
def test_probabilities_follow_bayes_rule_for_unequal_gaussian_classes(priors, log_odds):
    (rows, y), (new, _) = draw_gaussians(1500, 1.5, 0, prevalence=0.2), draw_gaussians(300, 1.5, 1)
    p = NearestNeighbours(priors=priors).fit(rows, y).predict_proba(new)[:, 1]
    assert np.abs(p - expit(1.5 * new[:, 0] + log_odds)).mean() < 0.03


def test_a_noisy_scan_gets_the_probability_that_its_noise_allows():
    (rows, y), (new, _) = draw_gaussians(1500, 2, 0), draw_gaussians(300, 2, 1)
    new += np.random.default_rng(2).normal(0, 2, new.shape)
    p = NearestNeighbours().fit(rows, y).predict_proba(new, se=2)[:, 1]
    assert np.abs(p - expit(2 * new[:, 0] / (1 + 2**2))).mean() < 0.03


def test_whitening_is_chosen_when_prevalenced_variation_hides_the_effect():
    rows, y = draw_gaussians(200, 2, 0)
    rows += np.random.default_rng(1).normal(0, 5, (200, 1))
    assert NearestNeighbours().fit(rows, y).space_ == "whitened"


def test_classes_without_variance_are_separated():
    y = np.arange(40) % 2
    rows = np.tile(0.3 + 0.1 * y[:, None], 12)
    assert NearestNeighbours().fit(rows, y).score(rows, y) == 1


def test_a_narrow_kernel_finds_classes_that_are_not_linearly_separable():
    rows = np.random.default_rng(0).normal(size=(600, 2))
    y = rows[:, 0] * rows[:, 1] > 0
    p = NearestNeighbours().fit(rows[:300], y[:300]).predict_proba(rows[300:])
    assert roc_auc_score(y[300:], p[:, 1]) > 0.95


@settings(max_examples=10)
@given(st.lists(st.integers(1, 3), min_size=30, max_size=30), st.floats(0.01, 100))
def test_repeating_a_participants_rows_or_changing_the_unit_changes_nothing(times, unit):
    (rows, y), (new, _) = draw_gaussians(30, 1, 0), draw_gaussians(10, 1, 1)
    groups = np.repeat(np.arange(30), times)
    once = NearestNeighbours().fit(rows, y).predict_proba(new)
    repeated = NearestNeighbours().fit(unit * rows[groups], y[groups], groups=groups)
    np.testing.assert_allclose(repeated.predict_proba(unit * new), once, atol=1e-6)


@pytest.mark.parametrize(
    "options",
    [{"space": "counting"}, {"space": "x"}, {"n_neighbors": 99}, {"width": 0}, {"priors": "x"}],
)
def test_impossible_settings_raise_an_error(options):
    with pytest.raises(InputError):
        NearestNeighbours(**options).fit(*draw_gaussians(20, 1, 0))
