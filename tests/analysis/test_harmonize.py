import numpy as np
import pandas as pd
import pytest
import statsmodels.formula.api as smf

from segment.analysis.harmonize import harmonize
from segment.analysis.study import Selection
from segment.errors import InputError
from tests.analysis.tables import (
    FEATURES,
    build_cohort,
    build_table,
    get_codes,
    repeat_rows,
    save_table,
)

SELECTION = Selection("group", ["age"])


def build_sites(count=200):
    """Site b is older, and has an offset of about one SD in each box."""
    table = build_table(count, effect=1, per_year=0.05)
    rng = np.random.default_rng(1)
    table["site"] = np.where(table.age + rng.normal(0, 30, count) > 50, "b", "a")
    table.loc[table.site == "b", FEATURES] += rng.uniform(0.01, 0.04, 12)
    return table


def test_adjusted_values_equal_those_of_neurocombat():
    rng = np.random.default_rng(0)
    site, age = np.repeat([0, 1, 2], [8, 10, 7]), rng.uniform(20, 80, 25)
    values = 50 + 0.1 * age[:, None] + rng.normal(0, 2, (3, 5))[site]
    values += rng.normal(size=(25, 5)) * rng.uniform(0.5, 2, (3, 5))[site]
    table = pd.DataFrame(values, columns=[f"r{index}_gm_ml" for index in range(5)])
    table = table.assign(participant_id=range(25), site=site, age=age)
    actual = harmonize(table, "site", Selection(covariates=["age"])).to_frame()
    expected = [  # neuroCombat 0.2.12
        [53.6374, 56.6714, 55.6888, 56.7853, 57.0861],
        [57.1324, 57.7811, 59.2633, 57.8161, 61.6426],
        [56.0252, 54.0849, 54.3969, 56.0780, 58.3640],
    ]
    np.testing.assert_allclose(actual.iloc[[0, 9, 24], :5], expected, atol=1e-4)


def test_the_site_effect_falls_by_90_percent_and_age_and_group_effects_stay():
    def estimate_effects(table):
        fits = [smf.ols(f"{name} ~ site + group + age", table).fit() for name in FEATURES[:4]]
        return pd.DataFrame([fit.params for fit in fits]).abs().mean()

    table = build_sites()
    ratio = estimate_effects(harmonize(table, "site", SELECTION).to_frame()) / estimate_effects(
        table
    )
    assert ratio["site[T.b]"] < 0.1
    assert ratio[["age", "group[T.patient]"]].tolist() == pytest.approx([1, 1], abs=0.1)


def test_repeating_a_participants_rows_changes_nothing():
    table, counts = build_sites(40), np.arange(40) % 3 + 1
    expected = repeat_rows(harmonize(table, "site", SELECTION).to_frame(), counts)
    actual = harmonize(repeat_rows(table, counts), "site", SELECTION).to_frame()
    pd.testing.assert_frame_equal(actual, expected)


def test_every_row_and_column_is_kept_and_no_value_is_left_unadjusted(tmp_path):
    table = build_cohort(20, custom=("Left Insula",)).assign(
        Site=np.repeat(["a", "b"], 10), Note="007"
    )
    table["status"] = ["failed"] + ["ok"] * 19
    table.loc[1, "age"] = table.loc[2, "brain_ml"] = np.nan
    harmonize(save_table(tmp_path / "t.tsv", table), "Site", SELECTION).save(tmp_path / "h.tsv")
    actual = pd.read_csv(tmp_path / "h.tsv", sep="\t", dtype={"Note": str})
    assert list(actual) == [*table, "harmonized"] and set(actual.Note) == {"007"}
    assert actual.brain_ml.isna().tolist() == [True] * 3 + [False] * 17
    for column in ("icv_ml", "evans_index", "custom_Left_Insula_gm_fraction"):
        assert not np.isclose(actual[column], table[column], rtol=1e-7, atol=0).any()
    with pytest.raises(InputError, match="already harmonized"):
        harmonize(tmp_path / "h.tsv", "Site")


@pytest.mark.parametrize("selection", [SELECTION, Selection(covariates=["group"]), Selection()])
def test_a_site_that_coincides_with_the_label_is_an_error_even_if_it_is_not_named(selection):
    table = build_table(40)
    table["site"] = np.where(table.group == "control", "a", np.repeat(["b", "c"], 20))
    with pytest.raises(InputError, match="site coincides with group"):
        harmonize(table, "site", selection)


def test_a_label_that_is_not_preserved_and_differs_by_site_is_flagged():
    table = build_table(80)
    table["site"] = np.where((table.group == "control") | (table.index < 20), "a", "b")
    actual = harmonize(table, "site")
    assert get_codes(actual) == ["confounded"] and "--covariates group" in actual.flags[0].message


def test_a_batch_of_four_names_its_column_and_lines(tmp_path):
    path = save_table(tmp_path / "t.tsv", build_table(24).assign(site=["b"] * 4 + ["a"] * 20))
    with pytest.raises(
        InputError, match=r"each site needs at least 5.*'b' has 4 \(lines 2, 3, 4, 5"
    ):
        harmonize(path, "site")
