import numpy as np
import pytest
from scipy.stats import norm

from segment.analysis import permutation
from segment.analysis.evaluate import evaluate
from segment.analysis.features import Method, read_labelled_study
from segment.analysis.folds import build_cross_validation
from segment.analysis.harmonize import harmonize
from segment.analysis.study import Selection
from segment.errors import InputError
from tests.analysis.tables import FEATURES, build_table, get_codes, repeat_rows


def run_evaluation(table, covariates=(), permutations=0, **options):
    return evaluate(table, Selection("group", covariates), permutations=permutations, **options)


def test_a_known_effect_gives_its_auc_and_its_regions():
    actual = run_evaluation(build_table(200, effect=0.8), permutations=19)
    bayes_auc = norm.cdf(0.8 * 2 / np.sqrt(2))
    assert actual.auc_interval[0] < bayes_auc < actual.auc_interval[1]
    assert actual.permutation_p == 1 / 20
    assert actual.permutation_aucs.mean() == pytest.approx(0.5, abs=0.04)
    assert {item.feature for item in actual.importance[:4]} == set(FEATURES[:4])
    low, high = actual.baselines["total_csf"].auc_gain_interval
    assert low < bayes_auc - norm.cdf(0.8 * 4 / np.sqrt(12) / np.sqrt(2)) < high
    assert actual.confusion.sum(axis=1).tolist() == [100, 100]


def test_equal_total_csf_in_different_regions_needs_the_regional_features():
    table = build_table(60, classes=("normal", "frontal", "posterior"))
    table.loc[table.group == "frontal", FEATURES[:4]] += 0.06
    table.loc[table.group == "posterior", FEATURES[8:]] += 0.06
    actual = run_evaluation(table)
    assert actual.balanced_accuracy >= 0.9
    assert actual.baselines["total_csf"].balanced_accuracy < 0.75


def test_neither_repeated_scans_nor_worker_processes_change_a_figure(monkeypatch):
    table = build_table(60, effect=0.3)
    once = run_evaluation(table, ["age"], permutations=4)
    monkeypatch.setattr(permutation, "PERMUTATIONS_PER_WORKER", 2)
    thrice = run_evaluation(repeat_rows(table, 3), ["age"], permutations=4)
    assert thrice.auc_interval == pytest.approx(once.auc_interval)
    assert thrice.permutation_aucs == pytest.approx(once.permutation_aucs)
    assert thrice.confusion.tolist() == once.confusion.tolist()


def test_a_label_that_follows_a_removed_covariate_is_at_chance_and_flagged():
    table = build_table(400, per_year=0.05)
    actual = run_evaluation(
        table.assign(group=np.where(table.age > 50, "old", "young")), ["age", "sex"]
    )
    assert actual.auc_interval[0] < 0.5 < actual.auc_interval[1]
    assert actual.baselines["covariates"].auc > 0.99
    assert [flag.message.split()[0] for flag in actual.flags] == ["age"]


def test_a_held_out_site_shows_an_effect_that_does_not_generalise():
    table = build_table(120, effect=1.5).assign(site=np.repeat([1, 2], 60))
    table.loc[60:, "group"] = table.group[60:].to_numpy()[::-1]
    actual = run_evaluation(table, ["site"], holdout="site")
    assert [(fold.name, fold.people) for fold in actual.folds] == [("1", 60), ("2", 60)]
    assert actual.auc < 0.1


@pytest.mark.parametrize("options", [{"holdout": "site"}, {"method": Method(batch="site")}])
def test_a_site_that_coincides_with_the_label_raises_an_error(options):
    table = build_table(40)
    with pytest.raises(InputError, match=r"confounded with site|site coincides with group"):
        run_evaluation(table.assign(site=table.group), **options)


def test_combat_keeps_a_site_effect_from_passing_as_the_label():
    table = build_table(160)
    table["site"] = np.where((table.group == "patient") ^ (table.index % 10 < 2), "a", "b")
    table.loc[table.site == "a", FEATURES] += 0.03
    assert run_evaluation(table).auc > 0.7
    low, high = run_evaluation(table, method=Method(batch="site")).auc_interval
    assert low < 0.5 < high
    assert "harmonized_input" in get_codes(run_evaluation(harmonize(table, "site").to_frame()))


def test_test_rows_do_not_affect_the_adjusted_training_rows():
    table, method = build_table(40).assign(site=np.repeat(["a", "b"], 20)), Method(batch="site")
    fold_index, altered = np.arange(40) % 5, table.copy()
    altered.loc[fold_index == 0, [*FEATURES, "age"]] *= 1.3
    expected, actual = (
        build_cross_validation(
            read_labelled_study(t, Selection("group", ["age"]), method), fold_index, method
        ).folds
        for t in (table, altered)
    )
    np.testing.assert_array_equal(actual[0].training.rows, expected[0].training.rows)
    assert not np.allclose(actual[1].training.rows, expected[1].training.rows)


def test_every_row_is_counted():
    table = build_table(40).assign(status=["failed", "excluded", "flagged", *["ok"] * 37])
    table.loc[[0, 3], FEATURES[0]] = table.loc[4, "age"] = table.loc[5, "group"] = np.nan
    counts = run_evaluation(table, ["age"]).counts
    assert (counts.total, counts.used, counts.flagged) == (40, 35, 1)
    reasons = ("failed", "excluded", "without_group", "without_age", "missing_feature")
    assert counts.left_out == dict.fromkeys(reasons, 1)
