import json

import numpy as np
import pytest

from segment.analysis import kernel
from segment.analysis.classifier import classify, load_model, train
from segment.analysis.features import Method
from segment.analysis.study import Selection
from segment.errors import Flag, InputError
from tests.analysis.tables import FEATURES, build_box_result, build_cohort, build_table, save_table

SELECTION = Selection("group", ["age", "sex"])


@pytest.fixture(scope="module")
def table():
    table = build_table(200, effect=1.5, per_year=0.05)
    return table.assign(participant_id="person" + table.participant_id, protocol="t1 1x1x1mm")


@pytest.fixture(scope="module")
def model(table):
    return train(table, SELECTION)


def test_a_stored_model_is_nearly_as_accurate_as_the_bayes_rule(model, tmp_path):
    new = build_table(500, effect=1.5, per_year=0.05, seed=1)
    model.save(tmp_path / "model.json")
    actual = classify(load_model(tmp_path / "model.json"), save_table(tmp_path / "new.tsv", new))
    np.testing.assert_allclose(actual.probabilities, classify(model, new).probabilities, atol=1e-6)
    assert np.mean(actual.columns()["predicted"] == new.group) > 0.89  # the Bayes rule has 0.933
    assert actual.outlier.mean() < 0.02


def test_a_model_holds_ids_only_on_request(table, model, tmp_path):
    model.save(tmp_path / "model.json")
    assert "person0" not in (tmp_path / "model.json").read_text()
    actual = classify(train(table, SELECTION, keep_ids=True), table)
    assert actual.nearest == actual.ids["participant_id"]


def test_a_large_table_keeps_a_sample_of_neighbours_with_their_ids_and_all_priors(monkeypatch):
    monkeypatch.setattr(kernel, "MAX_NEIGHBOUR_PARTICIPANTS", 40)
    table = build_table(200, effect=2, classes=("a", "b", "b", "b"))
    model = train(table, Selection("group"), Method(priors="observed"), keep_ids=True)
    assert np.bincount(model.classifier.training.classes).tolist() == [20, 20]
    assert model.classifier.priors == pytest.approx([0.25, 0.75])
    actual = classify(model, table[table.participant_id.isin(model.participant_ids)])
    assert actual.nearest == actual.ids["participant_id"]


def test_outliers_are_marked_and_invalid_rows_are_not_classified(model):
    new = build_table(7, seed=1).assign(status="ok", flags="")
    new.loc[[0, 1], FEATURES[5]] = 0.9, np.nan
    new.loc[[2, 3], "age"] = np.nan, 99
    new.loc[5, "status"], new.loc[6, "flags"] = "excluded", "heavy_noise,skull_stripped"
    actual = classify(model, new)
    assert actual.classified.tolist() == [True, False, False, True, True, False, False]
    assert actual.outlier[0] and not actual.outlier[4]
    assert actual.notes[3].startswith("age is outside")
    assert "skull_stripped" in actual.notes[6]


def test_each_row_of_another_protocol_has_a_note(model):
    new = build_table(3, seed=1).assign(age=50, protocol=["t1 1x1x1mm", "t1 1x1x6mm", None])
    notes = classify(model, new).notes
    assert notes == ["", "protocol differs from the training data (t1 1x1x1mm)", ""]


def test_one_result_is_classified_as_its_row_of_a_table_is(model):
    result = build_box_result(0.17)
    row = {"participant_id": "a", "age": 60, "sex": "F"} | dict.fromkeys(FEATURES, 0.17)
    row |= {
        f"{n}_se": se
        for n, se in zip(FEATURES, result.fraction_se(result.total)[1:13, 0], strict=True)
    }
    expected = classify(model, build_table(1).assign(**row)).probabilities
    actual = classify(model, result, {"Age": "60", "sex": "female"})
    np.testing.assert_allclose(actual.probabilities, expected)
    with pytest.raises(InputError, match="--covariate sex=VALUE"):
        classify(model, result, {"age": 60})
    stripped = build_box_result(0.17, flags=(Flag("skull_stripped", ""),))
    assert not classify(model, stripped, {"age": 60, "sex": "F"}).classified.any()


def test_volumes_indices_lobes_and_csf_spaces_are_features_and_only_proportions_are_transformed():
    table = build_cohort(60)
    table.loc[table.group == "patient", "hippocampus_left_ml"] *= 0.8
    patterns = "hippocampus_left*,callosal*,frontal_left_gm*,high_convexity_csf*"
    model = train(table, Selection("group", features=patterns))
    expected = table[list(model.adjustment.features)].to_numpy(copy=True)
    expected[:, 2:] = np.arcsin(np.sqrt(expected[:, 2:] / 100))
    assert model.adjustment.model.mean[0] == pytest.approx(expected.mean(axis=0))
    assert (classify(model, table).to_frame().predicted == table.group).mean() > 0.95


def test_a_stored_model_removes_the_batch_effect_from_new_rows(tmp_path):
    def build_sites(seed):
        table = build_table(120, effect=2, seed=seed).assign(site=np.repeat(["a", "b"], 60))
        table.loc[table.site == "b", FEATURES[:4]] += 0.1
        return table

    train(build_sites(0), Selection("group"), Method(batch="site")).save(tmp_path / "model.json")
    new = build_sites(1)
    new.loc[0, "site"] = "c"
    actual = classify(load_model(tmp_path / "model.json"), new)
    assert (actual.to_frame().predicted == new.group).mean() > 0.92  # the Bayes rule has 0.977
    assert actual.notes[:2] == ["site differs from the training data (a, b)", ""]


def test_larger_errors_move_a_prediction_towards_the_priors(model):
    new = build_table(1, seed=1).loc[[0, 0, 0]]
    new = new.assign(**{f"{name}_se": [0.001, 0.03, 1] for name in FEATURES})
    confidence = classify(model, new).probabilities.max(axis=1)
    assert confidence[0] > confidence[1] > confidence[2] == pytest.approx(0.5, abs=0.01)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"format_version": 3}, "format version 3.*Upgrade"),
        ({"format": "segment-norms"}, "not a model file"),
        ({"classes": ["a", "b", "c"]}, "damaged"),
        ({"rule": None}, "damaged"),
        ({"outlier_distance": "far"}, "damaged"),
    ],
)
def test_a_damaged_model_raises_an_input_error(model, tmp_path, changes, message):
    path = tmp_path / "model.json"
    model.save(path)
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))
    with pytest.raises(InputError, match=message):
        load_model(path)
