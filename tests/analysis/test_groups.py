import numpy as np
import pandas as pd
import pytest
import statsmodels.formula.api as smf
from scipy import stats

from segment.analysis.groups import compare_groups, load_groups
from segment.analysis.study import Selection
from segment.errors import InputError
from tests.analysis.tables import FEATURES, build_table, get_codes, repeat_rows


def compare(table, covariates=(), label="group", **options):
    return compare_groups(table, Selection(label, covariates), **options)


def build_visits(count, years=(0, 1, 2), extra_rate=0.0, seed=0):
    """Brain volumes that fall by 5 ml a year, with an SD of 3 ml a year between participants."""
    rng = np.random.default_rng(seed)
    table = build_table(count, seed=seed).drop(columns=FEATURES)
    table["rate"] = rng.normal(-5, 3, count) + extra_rate * (table.group == "patient")
    table["baseline"] = rng.normal(1100, 80, count)
    table = repeat_rows(table, len(years)).assign(visit=np.tile(years, count))
    table["years"] = table.visit + rng.uniform(-0.2, 0.2, len(table)) * (table.visit > 0)
    return table.assign(brain_ml=rng.normal(table.baseline + table.rate * table.years, 3))


def test_two_groups_without_covariates_give_welchs_statistic():
    table = build_table(45, effect=1, classes=("AD", "control", "AD"))
    actual = compare(table).differences[0]
    values, is_patient = table[FEATURES[0]], table.group == "AD"
    welch = stats.ttest_ind(values[is_patient], values[~is_patient], equal_var=False)
    assert (actual.group, actual.reference, actual.n_group) == ("AD", "control", 30)
    assert actual.t == pytest.approx(welch.statistic)
    assert (actual.ci_low, actual.ci_high) == pytest.approx(welch.confidence_interval(), abs=5e-4)


def test_adjusted_differences_equal_those_of_a_statsmodels_formula():
    table = build_table(27, effect=1, per_year=0.05, classes=("control", "x", "y"))
    expected = smf.ols(f"{FEATURES[0]} ~ group + age + sex", table).fit(cov_type="HC2")
    for actual in compare(table, ["age", "sex"]).differences[:2]:
        term = f"group[T.{actual.group}]"
        assert actual.difference == pytest.approx(expected.params[term])
        assert actual.difference_se == pytest.approx(expected.bse[term])


def test_only_the_changed_regions_remain_after_adjusting_for_age():
    table = build_table(600, effect=1, per_year=0.05)
    table = table[((table.group == "patient") == (table.age > 50)) | (table.index < 200)]
    assert all(d.p_adjusted < 0.05 for d in compare(table).differences)
    actual = compare(table, ["age"])
    assert [d.p_adjusted < 0.05 for d in actual.differences] == [True] * 4 + [False] * 8
    assert actual.differences[0].effect_size == pytest.approx(1, abs=0.25)
    assert get_codes(actual) == ["confounded"]


def test_repeating_rows_narrows_no_interval():
    table = build_table(45, classes=("a", "b", "c"))
    once, repeated = (
        compare(t, ["age", "sex"]).columns()
        for t in (table, repeat_rows(table, np.arange(45) % 4 + 1))
    )
    assert len(once["ci_low"]) == 24
    assert repeated["ci_low"] == pytest.approx(once["ci_low"])


def test_a_site_of_one_participant_changes_nothing():
    table = build_table(21).assign(site=["a"] * 20 + ["b"])
    actual, expected = compare(table, ["site"]).columns(), compare(table[:20]).columns()
    assert actual["p"] == pytest.approx(expected["p"])


def test_an_accent_is_one_letter_in_either_unicode_form():
    actual = compare(build_table(12, classes=("control", "atrophi\u00e9", "atrophie\u0301")))
    assert actual.people == {"atrophi\u00e9": 8, "control": 4}


def test_an_empty_feature_is_missing_and_flagged_and_survives_storage(tmp_path):
    compare(build_table(20).assign(**{FEATURES[0]: None})).save(tmp_path)
    actual = load_groups(tmp_path / "groups.json")
    assert np.isnan(actual.differences[0].p_adjusted) and actual.differences[1].p_adjusted <= 1
    assert get_codes(actual) == ["region_left_out"]


def test_groups_that_a_covariate_determines_raise_an_error():
    table = build_table(20)
    with pytest.raises(InputError, match="covariates alone tell the groups"):
        compare(table.assign(site=table.group), ["site"])


@pytest.mark.parametrize("names", [("before", "after"), ("pre-op", "post-op"), ("m6", "m12")])
def test_paired_differences_are_students_paired_test_from_the_earlier_visit(names):
    table = build_visits(15, (0, 1))
    expected = stats.ttest_rel(table.brain_ml[1::2], table.brain_ml[::2])
    table = table.assign(visit=np.take(names, table.visit)).sample(frac=1, random_state=0)
    (actual,) = compare(table, ["sex"], "visit", paired=True).differences
    assert (actual.reference, actual.n_group, actual.df) == (names[0], 15, 14)
    assert (actual.t, actual.p) == pytest.approx((expected.statistic, expected.pvalue))
    assert (actual.ci_low, actual.ci_high) == pytest.approx(expected.confidence_interval())


def test_paired_differences_with_a_covariate_equal_a_fixed_effects_model():
    table = build_visits(20, (0, 1))
    table["scanner"] = np.random.default_rng(1).choice(["old", "new"], 40)
    table["brain_ml"] += 20 * (table.scanner == "new")
    expected = smf.ols("brain_ml ~ visit + scanner + participant_id", table).fit()
    (actual,) = compare(table, ["scanner"], "visit", paired=True).differences
    assert actual.difference == pytest.approx(expected.params["visit"])
    assert actual.p == pytest.approx(expected.pvalues["visit"])


def test_a_missing_visit_is_an_error_and_a_failed_one_is_a_flag():
    table = build_visits(8, (0, 1))
    with pytest.raises(InputError, match=r"each visit: 0001 \(line 2\) lacks '1'"):
        compare(table.drop(index=3), label="visit", paired=True)
    failed = table.assign(status=np.where(table.index == 3, "failed", "ok"))
    for actual in (
        compare(table.drop(index=3), label="visit", paired=True, complete_pairs=True),
        compare(failed, label="visit", paired=True),
    ):
        assert (actual.differences[0].n_group, get_codes(actual)) == (7, ["incomplete_pairs"])


def test_a_protocol_that_changes_between_visits_is_flagged():
    table = build_visits(12, (0, 1))
    table["protocol"] = np.take(["t1 old", "t1 new"], table.visit)
    assert get_codes(compare(table, label="visit", paired=True)) == ["protocol_confounded"]
    assert "protocol differs with years" in compare(table, time="years").flags[0].message


def test_rates_equal_those_of_statsmodels_mixed_model():
    table = build_visits(28, (0, 1, 2, 3), extra_rate=-4).sample(frac=0.9, random_state=0)
    table["centred_age"] = table.age - table.groupby("participant_id").age.first().mean()
    formula = "brain_ml ~ (group + centred_age) * years"
    model = smf.mixedlm(formula, table, groups="participant_id", re_formula="~years")
    expected, term = model.fit(method="powell", ftol=1e-10), "group[T.patient]:years"
    table["age"] += table.years  # the age at each scan must not absorb the rate
    table["age"] -= table.groupby("participant_id").years.transform("min")
    (actual,) = compare(table, ["age"], time="years").differences
    assert actual.difference == pytest.approx(expected.params[term], rel=1e-3)
    assert actual.mean_reference == pytest.approx(expected.params["years"], rel=1e-3)
    assert actual.difference_se == pytest.approx(expected.bse[term], rel=0.01)
    assert (actual.df, actual.unit) == (25, "ml per years")


def test_with_two_visits_at_fixed_times_rates_are_a_t_test_of_the_changes():
    table = build_visits(30, (0, 2), extra_rate=-4)
    rates = pd.Series(np.diff(table.brain_ml)[::2] / 2)
    expected = stats.ttest_ind(rates[1::2], rates[::2])
    (actual,) = compare(table, time="visit").differences
    assert (actual.t, actual.p) == pytest.approx((expected.statistic, expected.pvalue), rel=0.01)


def test_rates_need_repeated_visits():
    with pytest.raises(InputError, match="participants with two age"):
        compare(build_table(20), time="age")
