"""Impossible values, invalidating flags and confounded protocols, in every analysis."""

import numpy as np
import pandas as pd
import pytest

from segment.analysis.associate import associate
from segment.analysis.classifier import train
from segment.analysis.evaluate import evaluate
from segment.analysis.groups import compare_groups
from segment.analysis.norms import fit_norms
from segment.analysis.study import Selection
from segment.errors import InputError
from tests.analysis.tables import FEATURES, build_cohort, build_table, get_codes, save_table

COHORT = build_cohort(28)
IS_PATIENT = (COHORT.group == "patient").to_numpy()


def compare(table, features="brain_ml", covariates=(), **options):
    return compare_groups(table, Selection("group", covariates, features, **options))


def replace_cells(column, rows, values):
    table = COHORT.astype({column: object})
    table.loc[rows, column] = values
    return table.copy()


@pytest.mark.parametrize("age", [999, -999, 12 * 61])
def test_an_impossible_age_names_its_lines_and_values(tmp_path, age):
    path = save_table(tmp_path / "t.tsv", replace_cells("age", [3, 5], age))
    with pytest.raises(InputError, match=rf"line 5: age '{age}' is outside.*line 7 \({age}\)"):
        compare(path, covariates=["age"])


def test_ages_in_months_are_valid_under_that_name():
    assert (
        compare(COHORT.assign(age_months=12 * COHORT.age), covariates=["age_months"]).counts.used
        == 28
    )


def test_an_age_of_89_plus_is_89_and_is_counted():
    actual, expected = (
        compare(replace_cells("age", [2], age), covariates=["age"]) for age in ("89+", 89)
    )
    assert actual.differences == expected.differences
    assert "1 ages such as 89+" in actual.counts.describe()


@pytest.mark.parametrize(
    ("column", "factor", "message"),
    [
        ("ventricles_csf_percent_icv", 0.01, "a fraction of the ICV"),
        ("frontal_left_gm_percent_icv", 0.01, "a fraction of the ICV"),
        ("hippocampus_left_ml", 1000, "not mm³"),
        ("icv_ml", 0.001, "litres"),
        ("brain_ml", -1, "outside 0 to"),
        ("evans_index", 100, "outside 0 to 1"),
        (FEATURES[0], 100, "divide them by 100"),
    ],
)
def test_one_value_in_the_wrong_unit_names_its_row(column, factor, message):
    table = replace_cells(column, [4], factor * COHORT[column][4])
    with pytest.raises(InputError, match=f"row 4: {column} .*{message}"):
        compare(table, column)


@pytest.mark.parametrize("column", ["ventricles_csf_percent_icv", "intracranial_gm_percent_icv"])
def test_percentages_stored_as_fractions_are_found_without_the_volumes(column):
    table = COHORT[["participant_id", "group", column]]
    assert compare(table, column).counts.used == 28
    with pytest.raises(InputError, match=r"Multiply such values by 100.*23 more rows"):
        compare(table.assign(**{column: table[column] / 100}), column)


def test_a_code_for_a_missing_score_is_an_error_and_a_real_99_is_not():
    score = np.arange(28.0)
    with pytest.raises(InputError, match=r"row 27: score '99'.*code for a missing value"):
        associate(COHORT.assign(score=np.r_[score[:-1], 99]), "score")
    assert (
        associate(
            COHORT.assign(score=score + 72), "score", Selection(features="brain_ml")
        ).counts.used
        == 28
    )


def test_spellings_of_sex_are_one_category():
    mixed = COHORT.sex.where(np.arange(28) < 14, COHORT.sex.map({"F": "female", "M": "Male"}))
    actual, expected = (
        compare(COHORT.assign(sex=s), covariates=["sex"]) for s in (mixed, COHORT.sex)
    )
    assert actual.differences == expected.differences


@pytest.mark.parametrize("spelling", ["Leeds.", "LEEDS", "\uff2ceeds"])
def test_a_second_spelling_of_a_level_is_named_and_is_not_another_level(spelling):
    with pytest.raises(InputError, match=f"row 0: site '{spelling}' differs from 'Leeds'"):
        compare(
            COHORT.assign(site=[spelling, *["Leeds"] * 13, *["York"] * 14]), covariates=["site"]
        )


def test_a_percentage_of_icv_is_derived_for_a_structure():
    (actual,) = compare(COHORT, "hippocampus_left_percent_icv").differences
    expected = (100 * COHORT.hippocampus_left_ml / COHORT.icv_ml)[IS_PATIENT].mean()
    assert (actual.mean_group, actual.unit) == (pytest.approx(expected), "% of ICV")


def test_skull_stripped_rows_are_left_out_of_outer_csf_and_kept_for_structures():
    table = COHORT.assign(flags=np.where(IS_PATIENT, "skull_stripped", ""))
    table.loc[IS_PATIENT, FEATURES] /= 3
    actual = compare(table, None)
    rows = actual.to_frame().set_index("feature")
    assert rows.loc[[*FEATURES, "icv_ml", "evans_index"], "n_group"].eq(0).all()
    assert rows.loc[["hippocampus_left_ml", "brain_ml"], "n_group"].eq(14).all()
    assert not (rows.p_adjusted < 0.05).any()
    assert actual.counts.invalidated == {"skull_stripped": 14}
    with pytest.raises(InputError, match="14 rows with the flag skull_stripped"):
        evaluate(table, Selection("group"))
    assert compare(table, FEATURES[0], keep_flags=["skull_stripped"]).differences[0].p < 1e-6


def test_an_invalidated_covariate_leaves_its_row_out_and_is_not_checked():
    table = replace_cells("icv_ml", [0], 9000).assign(flags=["contrast_agent"] + [""] * 27)
    counts = compare(table, covariates=["icv_ml"]).counts
    assert (counts.used, counts.invalidated) == (27, {"contrast_agent": 1})


@pytest.mark.parametrize(
    ("column", "values"),
    [
        ("protocol", ("t1 2x2x2mm", "t1 1x1x6mm")),
        ("version", ("0.1.0", "0.2.0")),
        ("mask_source", ("automatic", "corrected")),
        ("scanner", ("Prisma", "Ingenia")),
    ],
)
def test_a_protocol_that_follows_the_label_is_the_first_flag(column, values):
    table = COHORT.assign(
        age=40 + 30 * IS_PATIENT + np.arange(28) / 3, **{column: np.take(values, IS_PATIENT)}
    )
    for result in (compare(table, covariates=["age"]), train(table, Selection("group", ["age"]))):
        assert get_codes(result) == ["protocol_confounded", "confounded"]
        assert f"{column} differs with group" in result.flags[0].message
    assert get_codes(associate(table, "age", Selection(features="brain_ml"))) == [
        "protocol_confounded"
    ]
    assert get_codes(fit_norms(table, Selection(None, ["age"], "brain_ml"))) == [
        "protocol_confounded"
    ]
    assert get_codes(compare(table.assign(**{column: np.repeat(values, 14)}))) == []


def test_disjoint_protocols_are_flagged_even_in_three_participants_each():
    table = build_table(6).assign(protocol=["t1 a", "t1 b"] * 3)
    assert get_codes(compare(table, None)) == ["protocol_confounded"]


def test_a_dataframe_a_tsv_and_a_chosen_sheet_give_the_same_result(tmp_path):
    table = build_table(12)
    with pd.ExcelWriter(tmp_path / "t.xlsx") as book:
        build_table(12, seed=1).to_excel(book, sheet_name="Pilot", index=False)
        table.to_excel(book, sheet_name="Main", index=False)
    expected = compare(table, None).to_frame()
    pd.testing.assert_frame_equal(
        compare(save_table(tmp_path / "t.tsv", table), None).to_frame(), expected
    )
    pd.testing.assert_frame_equal(
        compare(tmp_path / "t.xlsx", None, sheet="Main").to_frame(), expected
    )
