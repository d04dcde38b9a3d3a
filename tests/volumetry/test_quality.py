"""The check on its own, with the simulated truth in place of a segmentation."""

from dataclasses import replace

import numpy as np
import pytest
from scipy import ndimage

from segment.preprocessing.intensity import preprocess_scan
from segment.results import BILATERAL_LABELS
from segment.segmentation.anatomy import CoarseAnatomy
from segment.segmentation.icv import compute_icv_mask
from segment.volumetry.plausibility import LARGE_STRUCTURES
from segment.volumetry.quality import LIMITS, FitStatistics, check_scan
from tests import alterations
from tests.simulated_head import build_inputs, get_head, get_scan, get_unaltered_icv, list_codes


def build_true_anatomy():
    """Use the true fractions, and label equal slabs of each hemisphere as the large structures."""
    truth = get_head().truth
    x, _, _ = get_scan().compute_coordinates_mm()
    numbers = np.array([BILATERAL_LABELS[name] for name in LARGE_STRUCTURES], np.uint8)
    slabs = np.indices(truth.cavity.shape)[2] % len(numbers)
    labels = numbers[slabs, (x > 0).astype(int)] * truth.cavity.data
    is_ventricle = np.isin(truth.compartments.data, (1, 2, 3, 4))
    fractions = {name: truth.fractions[name].astype(np.float32) for name in ("csf", "gm", "wm")}
    fractions["ventricles"] = fractions["csf"] * is_ventricle
    fractions["icv"] = sum(truth.fractions.values())
    fractions["wmh"] = np.zeros_like(fractions["csf"])
    atlas_to_scan = get_unaltered_icv().registration.atlas_to_scan
    return CoarseAnatomy(truth.cavity.with_data(labels), fractions, atlas_to_scan)


def check_image(image=None, anatomy=None, icv=None, **statistics):
    head = get_head()
    inputs = build_inputs(head.image if image is None else image)
    preprocessed = preprocess_scan(inputs.scan, inputs.label)
    icv = icv or (get_unaltered_icv() if image is None else compute_icv_mask(inputs, preprocessed))
    means = np.array(
        [np.median(head.image.data[head.truth.fractions[t] > 0.99]) for t in ("csf", "gm", "wm")]
    )
    fit = FitStatistics("t1", means / means[2], 0.03, 1.2, 0.01, converged=True)
    return check_scan(
        preprocessed, icv, anatomy or build_true_anatomy(), replace(fit, **statistics)
    )


def test_an_ordinary_head_has_every_metric_and_no_flag():
    actual = check_image()
    assert {limit.metric for limit in LIMITS} <= actual.metrics.keys()
    assert (actual.flags, actual.has_valid_icv) == ((), True)


@pytest.mark.parametrize(
    ("statistics", "code"),
    [
        ({"matusita": 0.8}, "poor_fit"),
        ({"contrast": "t2"}, "poor_fit"),
        ({"noise_sd": 0.25}, "heavy_noise"),
        ({"bias_ratio": 4}, "strong_bias"),
        ({"converged": False}, "no_convergence"),
    ],
)
def test_a_poor_fit_statistic_raises_its_flag_alone(statistics, code):
    assert list_codes(check_image(**statistics)) == [code]


def test_similar_tissue_means_are_low_contrast():
    assert "low_contrast" in list_codes(check_image(tissue_means=np.array([0.25, 0.95, 1])))


def test_a_weak_correlation_is_poor_registration():
    icv = get_unaltered_icv()
    registration = replace(icv.registration, fit=replace(icv.registration.fit, correlation=0.42))
    actual = check_image(icv=replace(icv, registration=registration))
    assert list_codes(actual) == ["poor_registration"]


@pytest.mark.parametrize(
    ("protocol", "code"), [({"ghosts": 0.6}, "motion_ghosts"), ({"void_mm": 22}, "signal_void")]
)
def test_a_simulated_artefact_raises_its_flag(protocol, code):
    assert code in list_codes(check_image(get_head(**protocol).image))


def test_an_mp2rage_background_and_a_defaced_forehead_are_not_voids():
    scan = get_scan()
    _, y, _ = scan.compute_coordinates_mm()
    is_forehead = (y > 45) & ~ndimage.binary_dilation(scan.icv_mask, iterations=2)
    assert check_image(alterations.add_mp2rage_background(scan)).flags == ()
    assert check_image(scan.build_image(scan.data * ~is_forehead)).flags == ()


def test_clipping_is_flagged_with_its_fraction():
    scan = get_scan()
    actual = check_image(scan.build_image(np.minimum(scan.data, scan.wm_intensity)))
    assert list_codes(actual) == ["clipped_intensities"]
    assert actual.metrics["saturated"] == pytest.approx(0.2, abs=0.01)


def test_nan_voxels_are_counted():
    scan = get_scan()
    scan.data[40:42, 50:53, 60] = np.nan
    (flag,) = check_image(scan.build_image(scan.data)).flags
    assert (flag.code, flag.message.split()[0]) == ("nan_voxels", "6")


def test_enhanced_dura_is_a_contrast_agent_and_invalidates_the_icv():
    actual = check_image(alterations.enhance_dura(get_scan()))
    assert "contrast_agent" in list_codes(actual)
    assert not actual.has_valid_icv


def test_enhanced_vessels_are_a_contrast_agent_and_leave_the_icv():
    scan = get_scan()
    x, y, _ = scan.compute_coordinates_mm()
    is_vessel = (x % 18 < 2) & (y % 18 < 2) & scan.icv_mask
    actual = check_image(scan.build_image(np.where(is_vessel, 2 * scan.wm_intensity, scan.data)))
    assert (list_codes(actual), actual.has_valid_icv) == (["contrast_agent"], True)


@pytest.mark.parametrize(
    ("sphere", "metric"),
    [
        ({"volume_ml": 56}, "asymmetric_ml"),
        ({"volume_ml": 35, "offset_mm": (0, 35, 25), "relative_intensity": 1.25}, "unexplained_ml"),
    ],
)
def test_a_cyst_or_a_midline_mass_is_atypical(sphere, metric):
    actual = check_image(alterations.insert_sphere(get_scan(), **sphere))
    assert "atypical_anatomy" in list_codes(actual)
    assert actual.metrics[metric] == pytest.approx(sphere["volume_ml"], rel=0.6)


@pytest.mark.parametrize("is_ventricle", [False, True])
def test_a_central_csf_space_is_atypical_unless_it_is_the_ventricles(is_ventricle):
    scan, anatomy = get_scan(), build_true_anatomy()
    x, y, z = scan.compute_coordinates_mm()
    is_inside = x**2 + y**2 + (z - 10) ** 2 < 28**2
    contents = {"csf": 1, "gm": 0, "wm": 0, "ventricles": is_ventricle}
    for name, fraction in contents.items():
        anatomy.fractions[name][is_inside] = fraction
    csf_intensity = np.median(scan.data[get_head().truth.fractions["csf"] > 0.99])
    actual = check_image(scan.build_image(np.where(is_inside, csf_intensity, scan.data)), anatomy)
    assert list_codes(actual) == ([] if is_ventricle else ["atypical_anatomy"])


@pytest.mark.parametrize("labels", [(17,), BILATERAL_LABELS["cerebellum_cortex"]])
def test_a_missing_hippocampus_or_cerebellum_is_atypical(labels):
    anatomy = build_true_anatomy()
    anatomy.labels.data[np.isin(anatomy.labels.data, labels)] = 24
    assert list_codes(check_image(anatomy=anatomy)) == ["atypical_anatomy"]
