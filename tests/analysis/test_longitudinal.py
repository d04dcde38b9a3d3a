from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from hypothesis import given
from hypothesis import strategies as st

from segment.analysis.longitudinal import fit_rates, measure_change
from segment.errors import InputError
from segment.io.images import read_image
from segment.preprocessing.inputs import ScanInputs
from segment.results import MEASURE_UNITS, SCHEMES
from tests.alterations import convert_to_volume, deface_into_brain, denoise_image
from tests.atrophy import compute_contraction, simulate_follow_up, simulate_rescan
from tests.simulated_head import get_head, get_scan

LOSS = 0.01


def tabulate(change):
    return pd.DataFrame(change.columns()).set_index("measure")


def read_visits(directory, *names):
    return [ScanInputs(read_image(directory / f"{n}_T1w.nii.gz").volume, label=n) for n in names]


@pytest.fixture(scope="module")
def visits():
    """A simulated head, and the same head with 1% less brain. One region covers each."""
    head = get_head()
    brain = head.truth.fractions["gm"] + head.truth.fractions["wm"]
    displacement = compute_contraction(head.truth.cavity, brain)
    scans = head.image, simulate_follow_up(head.image, displacement, brain, LOSS, seed=1)
    return [
        ScanInputs(
            scan,
            regions=scan.with_data(np.full(scan.shape, 4_000_000_000, np.uint32)),
            region_names={4_000_000_000: "all"},
        )
        for scan in scans
    ]


@pytest.fixture(scope="module")
def change(visits):
    return measure_change(visits, [0, 2])


def test_a_true_loss_is_measured_and_found_in_csf(change):
    table = tabulate(change)
    assert table.loc["brain", "percent_per_year"] == pytest.approx(-100 * LOSS / 2, rel=0.25)
    assert table.loc["intracranial_csf", "z"] > 2
    assert table.index[: len(MEASURE_UNITS)].tolist() == list(MEASURE_UNITS)
    assert (change.error_used, change.differences) == ("joint", ())


def test_the_visits_have_one_icv_and_their_volumes_add_up(change):
    first, second = change.results
    assert first.icv_ml == pytest.approx(second.icv_ml, abs=first.voxel_ml)
    masks_ml = [np.count_nonzero(r.images.cavity.data) * r.voxel_ml for r in change.results]
    assert masks_ml == pytest.approx([first.icv_ml] * 2, abs=first.voxel_ml)
    for scheme in SCHEMES:
        is_member = [region.scheme == scheme for region in second.regions]
        np.testing.assert_allclose(
            second.volume_ml[is_member].sum(0), second.volume_ml[0], atol=0.1
        )
    rate_ml = (second.volume_ml[0, 0] - first.volume_ml[0, 0]) / 2
    rates_ml = tabulate(change)["change_per_year"]
    assert rates_ml[["intracranial_csf", "custom_all_csf"]].tolist() == pytest.approx([rate_ml] * 2)


def test_the_boundary_of_the_brain_recedes(change):
    speed, area = change.compute_boundary_speed()
    swept_ml = (speed.data * area).sum() * speed.voxel_ml
    assert swept_ml == pytest.approx(tabulate(change).loc["brain", "change_per_year"], rel=0.5)


def test_reversing_the_visits_reverses_the_change(visits, change):
    names = ["brain", "intracranial_csf", "intracranial_gm", "intracranial_wm"]
    forward, backward = (tabulate(c) for c in (change, measure_change(visits[::-1], [0, 2])))
    total_percent = 2 * (forward["percent_per_year"] + backward["percent_per_year"])
    np.testing.assert_allclose(total_percent[names], 0, atol=0.05)


def test_visits_in_two_contrasts_are_flagged_and_get_the_total_error(change):
    mixed = measure_change([ScanInputs(get_head(contrast=c).image) for c in ("t1", "t2")], [0, 2])
    (message,) = (flag.message for flag in mixed.flags if flag.code == "other_protocol")
    assert "contrast (t1 against t2)" in message and mixed.error_used == "total"
    expected_se = np.hypot(*(result.total.se_ml[0, 0] for result in mixed.results)) / 2
    assert mixed.change_per_year_se[0] == pytest.approx(expected_se)
    assert not (mixed.p_adjusted < 0.05).any()


def test_a_denoised_and_cut_copy_shows_no_change_and_leaves_the_other_visit_whole():
    denoised = replace(get_scan(), data=convert_to_volume(denoise_image(get_scan())).data)
    scans = get_head().image, convert_to_volume(deface_into_brain(denoised))
    change = measure_change([ScanInputs(scan) for scan in scans], [0, 1])
    assert "cut_view" in [flag.code for flag in change.flags]
    assert abs(tabulate(change).loc["intracranial_gm", "z"]) < 2
    assert not (change.p_adjusted < 0.05).any()
    whole = change.results[0]
    mask_ml = np.count_nonzero(whole.images.cavity.data) * whole.voxel_ml
    assert whole.icv_ml == pytest.approx(mask_ml)


def test_a_real_rescan_shows_no_change(shared):
    visits = read_visits(shared / "miccai2012", "sub-1018_ses-1", "sub-1018_ses-2")
    table = tabulate(measure_change(visits, [0, 1]))
    assert abs(table.loc["brain", "percent_per_year"]) < 0.4
    assert not (table["p_adjusted"] < 0.05).any()


def test_two_people_raise_an_input_error_with_the_evidence(shared):
    visits = read_visits(shared / "ixi", "sub-IXI012", "sub-IXI034")
    with pytest.raises(
        InputError, match=r"IXI012 and .*IXI034 are not the same.*correlation.*ICVs"
    ):
        measure_change(visits, [0, 1])


@given(st.integers(0, 1000), st.integers(2, 6))
def test_rates_agree_with_weighted_least_squares(seed, visit_count):
    rng = np.random.default_rng(seed)
    years, errors = rng.uniform(2000, 2020, visit_count), rng.uniform(0.5, 2, visit_count)
    values = 100 + 3 * years + rng.normal(0, errors)
    fit = sm.WLS(values, sm.add_constant(years - 2010), errors**-2).fit()
    inflation = max(fit.scale, 1) if visit_count > 2 else 1
    slope, se = fit_rates(years, values[:, None], errors[:, None])
    assert slope[0] == pytest.approx(fit.params[1])
    assert se[0] == pytest.approx(np.sqrt(inflation * fit.normalized_cov_params[1, 1]))


def test_structures_of_a_real_pair_in_two_protocols_change_little(shared):
    visits = read_visits(shared / "ms_multicontrast", "sub-01_ses-1", "sub-01_ses-2")
    table = tabulate(measure_change(visits, [0, 1]))
    assert table.loc[["hippocampus_left", "hippocampus_right"], "percent_per_year"].abs().max() < 8


def test_interpolating_one_coarse_visit_is_no_loss_of_brain(shared):
    scan = read_image(shared / "ixi" / "sub-IXI012_T1w.nii.gz").volume
    rescan = simulate_rescan(scan, scan.data > scan.data.mean(), seed=0)
    table = tabulate(measure_change([ScanInputs(scan), ScanInputs(rescan)], [0, 1]))
    assert abs(table.loc["brain", "percent_per_year"]) < 0.2
