"""What a damaged scan's result flags, and which of its values are missing."""

from functools import cache

import numpy as np
import pytest

from segment import InputError
from segment.image.volume import Volume
from segment.pipeline.measure import segment_scan
from tests import alterations
from tests.simulated_head import build_brain_mask, build_inputs, get_head, get_scan, list_codes


def measure_image(image, **options):
    return segment_scan(build_inputs(image, **options))


@cache
def measure_unaltered_head():
    return measure_image(get_head().image)


def get_values(result):
    return {measure.name: measure.value for measure in result.scalars}


def list_missing_regions(result):
    is_missing = np.isnan(result.volume_ml[:, 0])
    return [region.name for region, gone in zip(result.regions, is_missing, strict=True) if gone]


def test_a_phantom_with_a_mask_is_measured_without_anatomical_regions():
    offsets = np.indices((60, 70, 60)) - np.reshape((30, 35, 30), (3, 1, 1, 1))
    radii = np.linalg.norm(offsets / np.reshape((27, 32, 27), (3, 1, 1, 1)), axis=0)
    clean = np.array([250.0, 1000, 700, 250, 0])[np.digitize(radii, [0.3, 0.7, 0.9, 1])]
    noise = np.random.default_rng(0).normal(0, 25, clean.shape)
    image = Volume((clean + noise) * (clean > 0), np.diag([2.0, 2, 2, 1]))
    result = measure_image(image, mask=image.with_data(clean > 0))
    expected_ml = [(clean == intensity).sum() * 0.008 for intensity in (250, 700, 1000)]
    assert result.volume_ml[0, :3] == pytest.approx(expected_ml, rel=0.01)
    assert list_codes(result) == ["poor_registration"]
    assert np.isfinite(result.volume_ml[:13]).all()
    assert np.isnan(result.volume_ml[13:]).all()


def test_a_stripped_scan_has_no_icv_and_keeps_its_ventricles():
    image, original = get_head().image, measure_unaltered_head()
    result = measure_image(image.with_data(image.data * build_brain_mask().data))
    assert list_codes(result) == ["skull_stripped"]
    assert np.isnan(result.columns()["percent_icv"]).all()
    change_ml = result.volume_ml[13:15, 0] - original.volume_ml[13:15, 0]
    assert np.all(np.abs(change_ml) < 2 * result.total.se_ml[13:15, 0])


def test_a_mask_that_leaks_into_the_neck_has_no_icv_and_keeps_the_tissue_means():
    head = get_head()
    mask = head.truth.cavity.data.copy()
    mask[20:70, 30:90, :30] = True
    result = measure_image(head.image, mask=head.image.with_data(mask))
    expected = measure_unaltered_head().model["intensities"]
    assert {"loose_mask", "mask_mismatch"} <= set(list_codes(result))
    assert np.isnan(result.icv_ml)
    assert result.model["intensities"] == pytest.approx(expected, abs=0.02)


def test_regions_and_structures_in_an_erased_part_are_missing():
    result = measure_image(alterations.deface_into_brain(get_scan(), 0.12, (0, -0.5, -0.87)))
    values = get_values(result)
    assert list_codes(result) == ["cut_view"]
    assert "infratentorial" in list_missing_regions(result)
    assert not any("upper" in name for name in list_missing_regions(result))
    assert np.isnan([values["icv"], values["cerebellum_cortex_left"]]).all()
    assert np.isfinite(values["caudate_left"])


def test_a_wrong_voxel_size_leaves_no_volume():
    result = measure_image(alterations.scale_voxel_size(get_scan(), (1, 1, 0.72)))
    assert list_codes(result) == ["implausible_geometry"]
    assert np.isnan([*result.volume_ml.ravel(), *get_values(result).values()]).all()


def test_enhanced_dura_leaves_no_icv():
    result = measure_image(alterations.enhance_dura(get_scan()))
    assert "contrast_agent" in list_codes(result)
    assert np.isnan([result.icv_ml, get_values(result)["icv"]]).all()


def test_a_cyst_is_atypical_and_the_same_head_without_it_is_not():
    assert "atypical_anatomy" in list_codes(measure_image(alterations.insert_sphere(get_scan())))
    assert measure_unaltered_head().flags == ()


@pytest.mark.parametrize(
    ("protocol", "code"), [({"noise": 0.2}, "heavy_noise"), ({"bias": 1.5}, "strong_bias")]
)
def test_a_poor_acquisition_raises_its_flag(protocol, code):
    assert code in list_codes(measure_image(get_head(**protocol).image))


def test_similar_grey_and_white_matter_are_flagged_and_widen_the_errors():
    head = get_head()
    data = head.image.data * (1 - 0.26 * head.truth.fractions["wm"])
    result = measure_image(head.image.with_data(data), contrast="t1")
    assert "low_contrast" in list_codes(result)
    assert result.total.se_ml[0, 2] > 2 * measure_unaltered_head().total.se_ml[0, 2]


def test_a_wrong_contrast_option_is_flagged():
    assert "poor_fit" in list_codes(measure_image(get_head().image, contrast="t2"))


def test_regions_from_another_space_are_flagged():
    image = get_head().image
    labels = image.with_data(np.roll(build_brain_mask().data, (7, 6), (1, 2)).astype(np.uint8))
    result = measure_image(image, regions=labels, region_names={1: "brain"})
    assert list_codes(result) == ["regions_misfit"]


def test_a_further_contrast_that_is_not_a_head_is_rejected():
    image = get_head().image
    noise = image.with_data(np.random.default_rng(0).random(image.shape))
    with pytest.raises(InputError, match="cannot be aligned"):
        measure_image(image, others=(build_inputs(noise),))
