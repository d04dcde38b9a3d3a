"""Files of format version 1, and what release 0.1.0 computed from them."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from segment.analysis.classifier import classify, load_model, train
from segment.analysis.evaluate import evaluate, load_evaluation
from segment.analysis.groups import compare_groups, load_groups
from segment.analysis.norms import apply_norms, fit_norms, load_norms
from segment.analysis.study import Selection
from segment.io.results import read_result

V1 = Path(__file__).parents[1] / "fixtures" / "v1"
SELECTION = Selection("diagnosis", ["age", "sex"])


def read_tsv(name):
    return pd.read_csv(V1 / name, sep="\t")


def assert_contains(actual, expected):
    """Every key of `expected` has the same value in `actual`, at any depth."""
    if isinstance(expected, dict):
        for key, value in expected.items():
            assert_contains(actual[key], value)
    elif isinstance(expected, list):
        for pair in zip(actual, expected, strict=True):
            assert_contains(*pair)
    else:
        assert actual == expected


@pytest.mark.parametrize(
    ("name", "load", "is_directory"),
    [
        ("model.json", load_model, False),
        ("norms.json", load_norms, False),
        ("groups.json", load_groups, True),
        ("evaluation.json", load_evaluation, True),
    ],
)
def test_a_document_loads_whole_and_is_saved_under_the_same_keys(
    tmp_path, name, load, is_directory
):
    load(V1 / name).save(tmp_path if is_directory else tmp_path / name)
    expected = json.loads((V1 / name).read_text())
    del expected["version"], expected["format_version"]
    assert_contains(json.loads((tmp_path / name).read_text()), expected)


def test_a_stored_model_and_a_retrained_one_give_the_released_predictions():
    expected = read_tsv("predictions.tsv")
    retrained = train(V1 / "table.tsv", SELECTION, keep_ids=True)
    for model, tolerance in ((load_model(V1 / "model.json"), 1e-7), (retrained, 1e-4)):
        actual = classify(model, V1 / "table.tsv").to_frame()
        np.testing.assert_allclose(actual.p_patient, expected.p_patient, atol=tolerance)
        for column in ("predicted", "outlier", "nearest_participant"):
            assert actual[column].tolist() == expected[column].tolist()


def test_stored_norms_give_the_released_scores():
    result, norms = read_result(V1 / "result"), load_norms(V1 / "norms.json")
    actual, expected = (
        apply_norms(result, norms, {"age": 60, "sex": "F"}).to_frame(),
        read_tsv("scores.tsv"),
    )
    pd.testing.assert_frame_equal(actual[list(expected)], expected, rtol=1e-5)


def test_refitted_norms_have_the_released_coefficients():
    refitted = fit_norms(V1 / "table.tsv", Selection(covariates=["age", "sex"]))
    for expected in load_norms(V1 / "norms.json").norms:
        actual = refitted.norms[refitted.features.index(expected.feature)]
        assert actual.power == expected.power
        np.testing.assert_allclose(actual.model.mean, expected.model.mean, atol=1e-9)
        np.testing.assert_allclose(
            actual.model.log_variance, expected.model.log_variance, atol=1e-5
        )


def test_group_differences_are_the_released_ones():
    expected = load_groups(V1 / "groups.json").to_frame()
    selection = Selection("diagnosis", ["age", "sex"], ",".join(expected.feature))
    pd.testing.assert_frame_equal(compare_groups(V1 / "table.tsv", selection).to_frame(), expected)


def test_an_evaluation_gives_the_released_figures():
    actual = evaluate(V1 / "table.tsv", SELECTION, permutations=0)
    expected = load_evaluation(V1 / "evaluation.json")
    assert actual.auc_interval == pytest.approx(expected.auc_interval)
    assert actual.brier_score == pytest.approx(expected.brier_score, abs=1e-5)
    pd.testing.assert_frame_equal(actual.to_frame(), expected.to_frame(), atol=0.01)
