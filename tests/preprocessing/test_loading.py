import itertools
from dataclasses import replace

import nibabel as nib
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import ndimage

from segment.errors import InputError
from segment.image.volume import build_translation
from segment.io.results import read_result, rename_result, write_result
from segment.preprocessing.loading import load_inputs
from tests.builders import AFFINE, SHAPE, build_result, build_volume, files_in, save_nifti
from tests.dicom_files import write_series

SCAN = nib.Nifti1Image(build_volume().data, AFFINE)
LABELS = np.zeros(SHAPE, np.int16)
LABELS[2:9, 3:20, 2:9], LABELS[9:15, 5:12, 4:10] = 3, 1017
HALF_SIZE = AFFINE @ build_translation(np.full(3, -0.25)) @ np.diag([0.5, 0.5, 0.5, 1])


def build_image(data, affine=AFFINE):
    return nib.Nifti1Image(data, affine, dtype=data.dtype)


def upsample_twice(data):
    return data.repeat(2, 0).repeat(2, 1).repeat(2, 2)


def test_a_mask_is_every_voxel_above_zero():
    values = np.where(LABELS == 3, 0.01, np.where(LABELS, -1, np.nan))
    np.testing.assert_array_equal(load_inputs(SCAN, build_image(values)).mask.data, LABELS == 3)


def test_a_tiny_header_difference_passes_silently():
    inputs = load_inputs(SCAN, build_image(LABELS, build_translation(np.full(3, 0.001)) @ AFFINE))
    assert (inputs.flags, inputs.inputs["mask"]["resampled"]) == ((), False)


@settings(max_examples=20)
@given(st.sampled_from(list(itertools.permutations(range(3)))), st.tuples(*[st.booleans()] * 3))
def test_labels_in_any_voxel_order_land_on_the_same_voxels(axes, flips):
    reoriented = build_image(LABELS).as_reoriented(np.column_stack([axes, np.where(flips, -1, 1)]))
    inputs = load_inputs(SCAN, reoriented, reoriented)
    np.testing.assert_array_equal(inputs.regions.data, LABELS)
    np.testing.assert_array_equal(inputs.mask.data, LABELS > 0)
    assert inputs.flags == ()


def test_another_grid_is_resampled_through_the_world_and_flagged():
    fine = build_image(upsample_twice(LABELS), HALF_SIZE)
    inputs = load_inputs(SCAN, fine, lesion_mask=fine)
    np.testing.assert_array_equal(inputs.mask.data, LABELS > 0)
    np.testing.assert_array_equal(inputs.lesions.data, LABELS > 0)
    assert [flag.code for flag in inputs.flags] == ["resampled"] * 2


def test_a_label_lost_in_resampling_is_still_listed():
    fine = np.pad(upsample_twice(LABELS), ((0, 6), (0, 0), (0, 0)))
    fine[-1, 0, 0] = 40
    inputs = load_inputs(
        SCAN, regions=build_image(fine, HALF_SIZE), region_names={3: "a", 99: "absent"}
    )
    assert inputs.region_names == {3: "a", 40: "label_40", 1017: "label_1017"}
    assert 40 not in inputs.regions.data


def test_labels_that_share_a_name_are_told_apart():
    inputs = load_inputs(
        SCAN, regions=build_image(LABELS.astype("f4")), region_names={3: "a", 1017: "a"}
    )
    assert inputs.region_names == {3: "a_3", 1017: "a_1017"}


def test_a_mask_with_no_orientation_is_matched_by_voxel_and_flagged():
    inputs = load_inputs(SCAN, nib.AnalyzeImage(LABELS, None))
    np.testing.assert_array_equal(inputs.mask.data, LABELS > 0)
    assert "matched_by_voxel" in [flag.code for flag in inputs.flags]


def test_an_empty_lesion_mask_means_no_lesions():
    assert not load_inputs(SCAN, lesion_mask=build_image(0 * LABELS)).lesions.data.any()


def test_two_series_of_one_directory_can_be_two_contrasts(tmp_path):
    write_series(tmp_path, build_volume(seed=1), number=1)
    write_series(tmp_path, build_volume(seed=2), number=2)
    inputs = load_inputs(tmp_path, series=1, others=[(tmp_path, 2)])
    np.testing.assert_array_equal(inputs.others[0].scan.data, build_volume(seed=2).data)
    with pytest.raises(InputError, match="--with-series 2"):
        load_inputs(tmp_path, series=1, others=[tmp_path])


ELSEWHERE = build_image(LABELS, build_translation(np.array([500.0, 0, 0])) @ AFFINE)


@pytest.mark.parametrize(
    ("inputs", "cause"),
    [
        ({"mask": build_image(0 * LABELS)}, "empty"),
        ({"regions": build_image(0 * LABELS)}, "empty"),
        ({"mask": ELSEWHERE}, "misses the image"),
        ({"regions": ELSEWHERE}, "misses the image"),
        ({"lesion_mask": ELSEWHERE}, "misses the image"),
        ({"regions": build_image(LABELS / 2)}, "not whole numbers"),
        ({"regions": build_image(-LABELS)}, "from -1017"),
        ({"regions": build_image(np.arange(LABELS.size).reshape(SHAPE))}, "Is it a scan"),
        ({"regions": build_image(LABELS), "region_names": {1: "a"}}, "names none of the labels"),
        ({"region_names": {1: "a"}}, "Add --regions"),
        (
            {"regions": build_image(LABELS), "atlas": build_image(LABELS)},
            "Both --regions and --atlas",
        ),
        ({"contrast": "ct"}, "not one of"),
    ],
)
def test_bad_input_raises_with_its_cause(inputs, cause):
    with pytest.raises(InputError, match=cause):
        load_inputs(SCAN, **inputs)


RADIUS_VOXELS = np.linalg.norm(np.indices((48, 48, 48)) - 23.6, axis=0)
BALL = RADIUS_VOXELS < 20


def load_mask(data, role="mask"):
    scan = build_image(np.zeros(data.shape, np.uint8))
    inputs = load_inputs(scan, **{role: build_image(data)})
    return (inputs.mask if role == "mask" else inputs.lesions).data


@settings(max_examples=25)
@given(
    shift=st.sampled_from([(0.3, 0, 0), (0.5, 0, 0), (0.3, 0.2, -0.4), (0.5, 0.5, 0.5)]),
    order=st.sampled_from([1, 3]),
    scaling=st.sampled_from([("f4", 1), ("f4", 255), ("f4", 7), ("i2", 100), ("i2", 255)]),
    role=st.sampled_from(["mask", "lesion_mask"]),
)
def test_an_interpolated_mask_keeps_its_volume_on_any_scale(shift, order, scaling, role):
    dtype, full_value = scaling
    shifted = ndimage.shift(BALL * float(full_value), shift, order=order)
    data = (shifted if dtype == "f4" else np.rint(shifted)).astype(dtype)
    assert load_mask(data, role).sum() == pytest.approx(BALL.sum(), rel=0.01)


def test_a_heavily_blurred_mask_is_thresholded_at_one_half():
    probability = ndimage.gaussian_filter(BALL.astype(float), 4)
    assert load_mask(probability).sum() == pytest.approx((probability > 0.5).sum(), rel=0.001)


@pytest.mark.parametrize("full_value", [1, 255])
def test_lesion_probabilities_are_thresholded_at_one_half(full_value):
    probability = 0.8 * np.exp(-((RADIUS_VOXELS / 4) ** 2))
    actual = load_mask(full_value * probability, "lesion_mask")
    np.testing.assert_array_equal(actual, probability > 0.5)
    assert not load_mask(probability / 2, "lesion_mask").any()


@pytest.mark.parametrize("values", [(1, 2, 3), (85, 170, 255), (1, 1, 255), (24, 42, 2035)])
def test_every_label_of_a_label_image_is_inside_a_mask(values):
    labels = np.select([r > RADIUS_VOXELS for r in (17, 18, 20)], values[::-1]).astype("i2")
    np.testing.assert_array_equal(load_mask(labels), BALL)


@pytest.mark.parametrize("maximum", [1, 255])
def test_every_voxel_of_a_stripped_scan_is_inside_a_mask(maximum):
    tissues = np.select([r > RADIUS_VOXELS for r in (14, 19, 20)], [1, 0.65, 0.25])
    scan = tissues * np.random.default_rng(0).normal(1, 0.05, BALL.shape)
    np.testing.assert_array_equal(load_mask(scan * maximum / scan.max()), BALL)


def test_an_atlas_stays_on_its_own_grid():
    inputs = load_inputs(SCAN, atlas=ELSEWHERE, region_names={3: "a"})
    np.testing.assert_allclose(inputs.atlas.affine, ELSEWHERE.affine, atol=1e-4)
    assert (inputs.regions, inputs.region_names) == (None, {3: "a", 1017: "label_1017"})
    assert "atlas" in inputs.inputs


def build_result_for(inputs):
    fields = ("name", "inputs", "input_files", "flags")
    return replace(build_result(), **{field: getattr(inputs, field) for field in fields})


@pytest.mark.parametrize("is_named_when_loading", [True, False])
def test_no_output_of_a_named_result_holds_a_path(tmp_path, is_named_when_loading):
    directory = tmp_path / "Doe_Jane_1954"
    scan = save_nifti(directory / "Doe_Jane.nii.gz", build_volume())
    nib.save(nib.AnalyzeImage(LABELS, None), mask := directory / "Doe_mask.hdr")
    (names := directory / "Doe_names.txt").write_text("3 pons")
    inputs = load_inputs(scan, mask, mask, names, name="P01" if is_named_when_loading else None)
    result = build_result_for(inputs)
    write_result(
        result if is_named_when_loading else rename_result(result, "P01"), tmp_path / "out"
    )
    assert not any(b"Doe" in content for content in files_in(tmp_path / "out").values())
    assert "P01 (mask) was matched to P01" in str(read_result(tmp_path / "out").flags)


def test_the_inputs_of_a_named_result_are_never_replaced_or_removed(tmp_path):
    scan = save_nifti(tmp_path / "P01_desc-converted_T1w.nii.gz", build_volume())
    (tmp_path / "P01_desc-converted_T1w.json").write_text('{"EchoTime": 0.003}')
    mask = save_nifti(tmp_path / "P01_desc-icv_mask.nii.gz", build_volume(seed=1))
    labels = save_nifti(tmp_path / "P01_dseg.nii.gz", build_volume(seed=2))
    before, result = (
        files_in(tmp_path),
        build_result_for(load_inputs(scan, mask, labels, name="P01")),
    )
    with pytest.raises(InputError, match="is an input"):
        write_result(result, tmp_path, overwrite=True)
    write_result(result, tmp_path, maps=False, overwrite=True)
    assert before.items() <= files_in(tmp_path).items()
