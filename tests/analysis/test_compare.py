from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats

from segment.analysis.compare import compare
from segment.errors import Flag, InputError
from segment.io.results import read_result
from segment.volumetry.uncertainty import get_degrees_of_freedom
from tests.builders import build_result

VERSION_1 = Path(__file__).parents[1] / "fixtures" / "v1"
QUALITY = {"bias": 1.4, "noise": 0.04, "smoothness": 1.2}
BEFORE = build_result(images=False, quality=QUALITY, model={"head_size_mm": [135, 170, 130]})


def tabulate(a, b, years=None):
    table = pd.DataFrame(compare(a, b, years).columns())
    return table.fillna({"tissue": ""}).set_index(["region", "tissue"])


def scale_result(factor, **changes):
    regions = tuple(replace(r, n_voxels=round(r.n_voxels * factor)) for r in BEFORE.regions)
    return replace(BEFORE, regions=regions, volume_ml=factor * BEFORE.volume_ml, **changes)


def test_whole_csf_is_adjusted_among_the_primary_quantities_alone():
    volume_ml = BEFORE.volume_ml.copy()
    volume_ml[0, 0] += 5 * np.sqrt(2) * BEFORE.rescan.se_ml[0, 0]
    table = tabulate(BEFORE, replace(BEFORE, volume_ml=volume_ml))
    dof, test_count = get_degrees_of_freedom(), 3 + (("brain", "") in table.index)
    p = 2 * stats.t(dof, scale=1 / stats.t(dof).std()).sf(5)
    assert table["p_adjusted"].iloc[0] == pytest.approx(2 * test_count * p)


def test_z_is_the_change_over_both_errors_and_p_follows_holm():
    volume_ml, se_ml = BEFORE.volume_ml.copy(), np.sqrt(2) * BEFORE.rescan.se_ml
    volume_ml[[1, 2], 0] += [30, 20] * se_ml[[1, 2], 0]
    table = tabulate(BEFORE, replace(BEFORE, volume_ml=volume_ml), years=2)
    rows = table.iloc[[4, 8]]
    is_primary = table.index.isin(
        [("brain", ""), *(("intracranial", t) for t in ("csf", "gm", "wm"))]
    )
    dof, test_count = get_degrees_of_freedom(), table["z"][~is_primary].count()
    unit_t = stats.t(dof, scale=1 / stats.t(dof).std())
    expected_p = 2 * unit_t.sf([30, 20]) * [2 * test_count, 2 * (test_count - 1)]
    np.testing.assert_allclose(rows["z"], [30, 20])
    np.testing.assert_allclose(rows["p_adjusted"], expected_p)
    expected_rate = 100 * 30 * se_ml[1, 0] / BEFORE.volume_ml[1, 0] / 2
    assert rows["change_percent_per_year"].iloc[0] == pytest.approx(expected_rate)
    assert set(table["error_used"]) == {"rescan"}


def test_measures_are_tested_in_their_own_units():
    before = {measure.name: measure for measure in BEFORE.scalars}["callosal_angle"]
    scalars = tuple(replace(m, value=m.value - 40) if m is before else m for m in BEFORE.scalars)
    row = tabulate(BEFORE, replace(BEFORE, scalars=scalars)).loc["callosal_angle", ""]
    assert (row["scheme"], row["unit"]) == ("measures", "deg")
    assert row["z"] == pytest.approx(-40 / (np.sqrt(2) * before.se_rescan))
    assert row["p_adjusted"] < 0.05


@settings(max_examples=10)
@given(st.integers(1, 1000))
def test_swapping_the_results_changes_only_the_sign(seed):
    after = build_result(seed=seed, images=False)
    forward, backward = compare(BEFORE, after), compare(after, BEFORE)
    np.testing.assert_allclose(forward.z, -backward.z)
    np.testing.assert_allclose(forward.p_adjusted, backward.p_adjusted)


@pytest.mark.parametrize(
    ("changes", "difference"),
    [
        ({"protocol": BEFORE.protocol | {"voxel_mm": [1.0, 0.99999, 1.0]}}, None),
        ({"protocol": BEFORE.protocol | {"shape": BEFORE.protocol["shape"][::-1]}}, None),
        ({"quality": {"bias": 1.42, "noise": 0.041, "smoothness": 1.22}}, None),
        ({"protocol": BEFORE.protocol | {"voxel_mm": [1.0, 1.0, 1.03]}}, "voxel_mm"),
        ({"protocol": BEFORE.protocol | {"shape": [256, 256, 256]}}, "shape"),
        ({"protocol": BEFORE.protocol | {"EchoTime": 0.003}}, "EchoTime"),
        ({"settings": {"mask_source": "supplied"}}, "mask_source"),
        ({"version": "0.0.1"}, "version"),
        ({"quality": QUALITY | {"bias": 1.05}}, "bias"),
        ({"quality": QUALITY | {"noise": 0.02}}, "noise"),
        ({"quality": QUALITY | {"smoothness": 2.0}}, "smoothness"),
    ],
)
def test_the_rescan_error_needs_the_same_protocol_and_image_quality(changes, difference):
    comparison = compare(BEFORE, replace(BEFORE, **changes))
    covariance = BEFORE.total if difference else BEFORE.rescan
    assert comparison.change_se[0] == pytest.approx(np.sqrt(2) * covariance.se_ml[0, 0])
    assert [text.split()[0] for text in comparison.differences] == [difference] * bool(difference)


def test_skull_stripped_scans_may_be_cropped_differently():
    stripped = replace(BEFORE, settings={"mask_source": "stripped"})
    cropped = replace(stripped, protocol=BEFORE.protocol | {"shape": [150, 180, 150]})
    assert compare(stripped, cropped).error_used == "rescan"


def test_other_tissue_means_need_the_total_error():
    a, b = (replace(BEFORE, model={"intensities": {"csf": 0.2, "gm": gm}}) for gm in (0.6, 0.7))
    assert compare(a, b).differences == ("gm intensity (0.6 against 0.7)",)


def test_a_tissue_is_tested_only_where_it_belongs():
    result = build_result(custom=("cortex",), images=False)
    result.volume_ml[-1] = 1, 90, 8, 1
    is_tested = tabulate(result, result)["p_adjusted"].notna()
    for region in ("third_ventricle", "ventricles", "sylvian_left"):
        assert is_tested[region].tolist() == [True, False, False, False]
    assert is_tested["frontal_left"].tolist() == [True, True, True, False]
    assert is_tested["cortex"].tolist() == [False, True, False, False]


def test_regions_that_the_field_of_view_cuts_are_not_compared():
    cut_regions = ["intracranial", "back_left_lower", "brain"]
    cut = replace(BEFORE, flags=(Flag("cut_view", ""),), model={"cut_regions": cut_regions})
    table = tabulate(BEFORE, cut).reset_index()
    assert set(table["region"][table["change_ml"].isna()]) == set(cut_regions)
    assert table["p_adjusted"][table["change_ml"].isna()].isna().all()
    assert tabulate(BEFORE, replace(cut, model={}))["change_ml"].isna().all()


def test_outer_csf_is_compared_only_if_both_scans_or_neither_are_stripped():
    stripped = replace(BEFORE, flags=(Flag("skull_stripped", ""),), whole_cavity=False)
    is_compared = tabulate(BEFORE, stripped)["change_ml"].notna()
    assert not is_compared["intracranial", "csf"]
    assert is_compared["intracranial", "gm"] and is_compared["ventricles", "csf"]
    assert tabulate(stripped, stripped)["change_ml"].notna().all()


@pytest.mark.parametrize(
    ("after", "codes"),
    [
        (scale_result(1.001), []),
        (scale_result(1.015), ["cavity_changed"]),
        (scale_result(1.1), ["different_person", "cavity_changed"]),
        (replace(BEFORE, model={"head_size_mm": [141, 163, 130]}), ["different_person"]),
        (scale_result(0.85, whole_cavity=False), ["cavity_changed"]),
    ],
)
def test_a_changed_icv_and_another_head_are_flagged(after, codes):
    assert [flag.code for flag in compare(BEFORE, after).flags] == codes


def test_different_custom_regions_raise_an_input_error():
    with pytest.raises(InputError, match=r"different regions.*pons"):
        compare(BEFORE, build_result(custom=("pons",), images=False))


def test_results_of_format_version_1_compare_with_each_other_and_with_new_ones():
    a, b = (read_result(VERSION_1 / "cohort" / name) for name in ("sub-001", "sub-002"))
    table = tabulate(a, b)
    np.testing.assert_allclose(table["change_ml"][:4], b.volume_ml[0] - a.volume_ml[0])
    mixed = tabulate(a, BEFORE)
    assert mixed.index.equals(table.index) and set(mixed["error_used"]) == {"total"}
