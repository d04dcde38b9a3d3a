from copy import replace

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats

from segment.analysis.normative import convert_t_to_z, convert_z_to_t
from segment.analysis.norms import (
    apply_norms,
    calibrate_norms,
    check_covariates,
    fit_norms,
    load_norms,
)
from segment.analysis.study import Selection
from segment.errors import Flag, InputError
from tests.analysis.tables import (
    BOX_SD,
    FEATURES,
    build_box_result,
    build_cohort,
    build_table,
    get_codes,
    repeat_rows,
)
from tests.builders import build_result

THICK_SLICES = {"contrast": "t1", "shape": [256, 256, 50], "voxel_mm": [1.0, 1.0, 3.0]}


@pytest.fixture(scope="module")
def norms(tmp_path_factory):
    path = tmp_path_factory.mktemp("norms") / "norms.json"
    controls = build_table(1000, per_year=0.05).assign(protocol="t1 1x1x1mm")
    fit_norms(controls, Selection(covariates=["age", "sex"])).save(path)
    return load_norms(path)


def compute_z(norms, table):
    design = norms.build_design(
        {term.name: np.array(table[term.name].tolist()) for term in norms.terms}
    )
    return np.array(
        [norm.compute_z(table[norm.feature].to_numpy(), design) for norm in norms.norms]
    )


@settings(max_examples=50)
@given(st.floats(-6, 6), st.floats(5, 1e5))
def test_the_conversion_between_t_and_z_equals_scipys(z, df):
    t = stats.t.isf(stats.norm.sf(z), df)
    assert convert_t_to_z(t, np.array(df)) == pytest.approx(z, abs=2e-3 if df < 15 else 1e-5)
    assert convert_t_to_z(convert_z_to_t(z, np.array(df)), df) == pytest.approx(z, abs=1e-6)


def test_a_participant_two_sd_above_their_age_has_a_z_of_two(norms):
    result = build_box_result(np.sin(0.4 + BOX_SD * (0.05 * 20 + 2)) ** 2)
    actual = apply_norms(result, norms, {"Age": "70", "sex": "female"})
    assert actual.to_frame().z.mean() == pytest.approx(2, abs=0.1)
    assert actual.to_frame().centile.mean() == pytest.approx(97.7, abs=0.7)
    assert (actual.flags, actual.covariates) == ((), {"age": 70, "sex": "F"})
    ages, curves = actual.compute_age_curves(FEATURES[0])
    expected = np.sin(0.4 + BOX_SD * (0.05 * (ages - 50) + np.array([[-1.96], [0], [1.96]]))) ** 2
    np.testing.assert_allclose(curves, expected, atol=0.008)


@pytest.mark.parametrize(("age", "has_centile"), [(82, True), (95, False), (8, False)])
def test_an_age_outside_the_controls_is_flagged_and_far_outside_has_no_centile(
    norms, age, has_centile
):
    actual = apply_norms(
        build_box_result(0.15, protocol=THICK_SLICES), norms, {"age": age, "sex": "M"}
    )
    assert get_codes(actual) == ["outside_norms", "other_protocol"]
    assert actual.to_frame()[["z", "centile", "expected"]].notna().eq(has_centile).all(axis=None)
    assert actual.scores[0].value == pytest.approx(0.15)


def test_a_flag_that_invalidates_a_feature_leaves_it_without_z(norms):
    result = build_box_result(0.05, flags=(Flag("skull_stripped", ""),))
    actual = apply_norms(result, norms, {"age": 50, "sex": "M"})
    assert actual.to_frame().z.isna().all() and get_codes(actual) == ["norms_incomplete"]


@pytest.mark.parametrize(
    ("covariates", "message"),
    [
        ({"sex": "F"}, "--covariate age=VALUE"),
        ({"sex": "1", "age": 70}, "one of: F, M"),
        ({"sex": "F", "age": "nan"}, "must be a number"),
        ({"sex": "F", "age": 840}, "outside 0 to 120"),
    ],
)
def test_a_missing_or_invalid_covariate_is_named(norms, covariates, message):
    with pytest.raises(InputError, match=message):
        check_covariates(norms, covariates)


def test_every_kind_of_measure_is_scored_with_its_unit_whatever_the_regions_name():
    custom = ("海马", "Left-Insula", "outside")
    controls = build_cohort(60, custom=custom)
    patterns = "icv_ml,hippocampus_left*,evans_index,callosal*,brain_percent_icv,custom_[1l]*gm*"
    norms = fit_norms(controls, Selection(covariates=["icv_ml"], features=patterns))
    actual = apply_norms(build_result(images=False, custom=custom), norms, {}).to_frame()
    assert actual.region.tolist()[-2:] == ["海马", "Left-Insula"]
    assert actual.unit.tolist() == ["ml", "ml", "n/a", "deg", *["% of ICV"] * 3]
    assert (actual.z.abs() < 0.5).all()  # the result is the controls' mean
    icv_range = actual.range_high[0] - actual.range_low[0]  # not conditional on itself
    assert icv_range == pytest.approx(4 * controls.icv_ml.std(), rel=0.05)


def test_the_range_includes_excess_error_and_the_error_between_protocols():
    values = stats.norm.ppf(np.linspace(0.001, 0.999, 999), 1000, 30)
    controls = pd.DataFrame({"participant_id": range(999), "brain_ml": values, "brain_se_ml": 20})
    norms = fit_norms(controls.assign(protocol="t1 1x1x1mm"), Selection())

    def compute_sd(se, **changes):
        brain = replace(build_result(images=False).scalars[1], value=1000.0, se=se)
        (score,) = apply_norms(
            build_result(images=False, scalars=(brain,), **changes), norms, {}
        ).scores
        return (score.range_high - score.range_low) / (2 * 1.96)

    assert compute_sd(10.0) == pytest.approx(30, rel=0.01)
    assert compute_sd(40.0) == pytest.approx(np.sqrt(30**2 + 40**2 - 20**2), rel=0.01)
    assert compute_sd(10.0, protocol=THICK_SLICES) == pytest.approx(
        np.sqrt(30**2 + 10**2 + 20**2), rel=0.01
    )


def test_skewed_ventricles_have_the_nominal_rate_in_each_tail():
    rng = np.random.default_rng(0)

    def draw_table(count):
        age = rng.uniform(20, 80, count)
        percent = np.exp(rng.normal(age / 60 - 1, 0.2 + age / 300))
        return pd.DataFrame(
            {"participant_id": range(count), "age": age, "ventricles_csf_percent_icv": percent}
        )

    norms, new = fit_norms(draw_table(2000), Selection(covariates=["age"])), draw_table(20_000)
    (z,) = compute_z(norms, new)
    for part in (z[new.age < 50], z[new.age > 50]):
        rates = [np.mean(part < -1.96), np.mean(part > 1.96)]
        assert rates == pytest.approx([0.025] * 2, abs=0.012)


def test_the_range_is_students_prediction_interval_however_often_rows_repeat():
    values = 0.2 + 0.01 * stats.norm.ppf(np.linspace(0.02, 0.98, 25))
    controls = pd.DataFrame({"participant_id": range(25), "a_csf_fraction": values})
    norms = fit_norms(repeat_rows(controls, 4), Selection())
    expected = 0.2 + stats.t.ppf(0.975, 24) * values.std(ddof=1) * np.sqrt(1 + 1 / 25)
    assert norms.norms[0].compute_centile(97.5, norms.build_design({})) == pytest.approx(
        expected, abs=2e-4
    )


def test_ten_local_controls_restore_the_false_positive_rate_at_a_shifted_site(norms):
    def build_site(count, seed):
        table = build_table(count, per_year=0.05, seed=seed).assign(protocol="t1 1x1x3mm")
        table[FEATURES] = np.sin(np.arcsin(np.sqrt(table[FEATURES])) + 2 * BOX_SD) ** 2
        return table

    new = build_site(500, 100)
    assert np.mean(np.abs(compute_z(norms, new)) > 1.96) > 0.4
    calibrated = [calibrate_norms(norms, build_site(10, seed)) for seed in range(1, 9)]
    assert 0.03 < np.mean([np.abs(compute_z(local, new)) > 1.96 for local in calibrated]) < 0.07
    result = build_box_result(0.2, protocol=THICK_SLICES)
    assert apply_norms(result, calibrated[0], {"age": 50, "sex": "F"}).flags == ()


@pytest.mark.parametrize(
    ("table", "message"),
    [
        (build_table(9), "At least 10 participants"),
        (build_table(12).assign(age=10), "12 outside norms"),
        (build_table(12).assign(sex=[1, 2] * 6), "sex is 1, 2 on lines"),
        (build_table(12).drop(columns=FEATURES), "none of the norms' features"),
    ],
)
def test_unusable_local_controls_raise_an_error(norms, table, message):
    with pytest.raises(InputError, match=message):
        calibrate_norms(norms, table)


def test_calibration_adds_a_new_site_to_norms_that_have_sites():
    controls = build_table(60).assign(site=["a", "b"] * 30)
    norms = fit_norms(controls, Selection(covariates=["site"], features=FEATURES[0]))
    local = calibrate_norms(norms, build_table(12, seed=1).assign(site="c"))
    assert np.isfinite(apply_norms(build_box_result(0.15), local, {"site": "c"}).scores[0].z)


def test_without_an_icv_the_range_is_that_for_any_head_size():
    rng = np.random.default_rng(0)
    icv_ml = rng.normal(1500, 120, 2000)
    controls = pd.DataFrame({"icv_ml": icv_ml, "brain_ml": rng.normal(0.8 * icv_ml, 30)})
    norms = fit_norms(controls.assign(participant_id=range(2000)), Selection(covariates=["icv_ml"]))
    whole, stripped = (
        apply_norms(build_result(images=False, whole_cavity=has_icv), norms, {})
        for has_icv in (True, False)
    )
    for actual, sd in ((whole, 30), (stripped, np.hypot(30, 0.8 * 120))):
        assert actual.scores[1].range_high - actual.scores[1].range_low == pytest.approx(
            2 * 1.96 * sd, rel=0.06
        )
    assert (get_codes(whole), get_codes(stripped)) == ([], ["norms_incomplete"])
