import numpy as np
import pytest
import statsmodels.formula.api as smf
from scipy import stats

from segment.analysis.associate import associate, load_associations
from segment.analysis.study import Selection
from segment.errors import InputError
from tests.analysis.tables import FEATURES, build_table, repeat_rows

SELECTION = Selection(covariates=["age", "sex"])


def build_scores(count):
    """The score depends on age and on the first box; every box depends on age."""
    table = build_table(count, per_year=0.05)
    noise = np.random.default_rng(1).normal(size=count)
    return table.assign(score=40 - 0.1 * table.age - 50 * table[FEATURES[0]] + noise)


def test_slope_error_and_p_equal_those_of_a_statsmodels_formula():
    table = build_scores(28)
    for actual in associate(table, "score", SELECTION).associations[:2]:
        name = actual.feature
        expected = smf.ols(f"score ~ {name} + age + sex", table).fit(cov_type="HC3", use_t=True)
        assert (actual.slope, actual.slope_se, actual.p, actual.ci_low) == pytest.approx(
            (
                expected.params[name],
                expected.bse[name],
                expected.pvalues[name],
                expected.conf_int()[0][name],
            )
        )


def test_only_the_causal_feature_remains_after_adjusting_for_age(tmp_path):
    table = build_scores(300)
    unadjusted = associate(table, "score").to_frame()
    assert (unadjusted.p_adjusted < 0.05).all()
    assert unadjusted.partial_r[3] == pytest.approx(
        stats.pearsonr(table.score, table[FEATURES[3]])[0]
    )
    associate(table, "score", SELECTION).save(tmp_path)
    actual = load_associations(tmp_path / "associations.json").to_frame()
    assert (actual.p_adjusted < 0.05).tolist() == [True] + [False] * 11
    assert actual.ci_low[0] < -50 < actual.ci_high[0]


def test_participants_count_once_and_a_missing_value_affects_only_its_feature():
    table = build_scores(40)
    table.loc[0, FEATURES[1]] = np.nan
    once, repeated = (
        associate(t, "score", SELECTION).columns() for t in (table, repeat_rows(table, 3))
    )
    assert repeated["p"] == pytest.approx(once["p"])
    assert repeated["n"][:3] == [40, 39, 40]


@pytest.mark.parametrize(
    ("outcome", "message"),
    [("group", "row 0: group 'control' is not a number"), ("age", "used twice"), ("one", "vary")],
)
def test_an_unusable_outcome_is_named(outcome, message):
    with pytest.raises(InputError, match=message):
        associate(build_scores(20).assign(one=1), outcome, SELECTION)
