import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from sklearn.metrics import roc_auc_score
from sklearn.model_selection import StratifiedKFold

from segment.analysis.metrics import compute_auc, compute_auc_interval
from segment.analysis.participants import assign_stratified_folds
from segment.analysis.significance import adjust_p_values


@settings(max_examples=20)
@given(st.integers(0, 1000))
def test_auc_equals_scikit_learns_with_ties(seed):
    rng = np.random.default_rng(seed)
    classes = np.r_[0:3, rng.integers(3, size=30)]
    p = rng.integers(1, 4, (33, 3)).astype(float)
    p /= p.sum(axis=1, keepdims=True)
    assert compute_auc(classes, p) == pytest.approx(roc_auc_score(classes, p, multi_class="ovr"))


def test_a_perfect_auc_on_few_participants_has_a_wide_interval():
    classes = np.arange(12) % 2
    low, high = compute_auc_interval(classes, np.eye(2)[classes])
    assert 0.5 < low < 0.9 and high == 1


@settings(max_examples=20)
@given(st.lists(st.integers(5, 20), min_size=2, max_size=4))
def test_folds_have_scikit_learns_class_counts_and_keep_participants_whole(sizes):
    classes = np.repeat(np.arange(len(sizes)), sizes)
    index = np.tile(np.arange(len(classes)), 2)
    first, second = assign_stratified_folds(
        classes[index], index, 5, np.random.default_rng(0)
    ).reshape(2, -1)
    expected = [
        np.bincount(classes[test]) for _, test in StratifiedKFold(5).split(classes, classes)
    ]
    np.testing.assert_array_equal([np.bincount(classes[first == k]) for k in range(5)], expected)
    np.testing.assert_array_equal(first, second)


def test_holms_correction_rejects_what_bonferronis_would_not():
    p = np.array([0.04, 0.01, np.nan, 0.02])  # Bonferroni gives 0.12, 0.03 and 0.06
    np.testing.assert_allclose(adjust_p_values(p), [0.04, 0.03, np.nan, 0.04])
