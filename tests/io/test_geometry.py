"""Voxel sizes and orientation, from the input's header to the outputs."""

from dataclasses import replace

import nibabel as nib
import numpy as np
import pytest
import SimpleITK as sitk

from segment.errors import InputError
from segment.image.volume import build_rotation, build_translation
from segment.io.images import read_image
from segment.io.nifti import build_nifti_image
from segment.io.results import write_result
from segment.preprocessing.loading import load_inputs
from tests.builders import AFFINE, build_result, build_volume

VOLUME = build_volume()
TO_TEMPLATE = build_translation(np.array([3.0, -20, 9])) @ build_rotation((8, 0, -3))
TO_TEMPLATE = TO_TEMPLATE @ np.diag([1.08, 1.03, 1.15, 1])
DIRECTIONS = "space directions: (2,0,0) (0,2.5,0) (0,0,3)"


def save_with_forms(path, qform_code, sform_code, sform=AFFINE, data=VOLUME.data):
    image = nib.Nifti1Image(data, None)
    image.set_qform(AFFINE, qform_code)
    image.set_sform(sform, sform_code)
    nib.save(image, path)
    return path


def save_with_header(path, fields):
    header = {
        ".nrrd": "NRRD0004\ntype: short\ndimension: 3\nsizes: 20 24 12\nendian: little\n"
        f"encoding: raw\n{fields}\n\n",
        ".mha": f"ObjectType = Image\nNDims = 3\n{fields}\nDimSize = 20 24 12\n"
        "ElementType = MET_SHORT\nElementDataFile = LOCAL\n",
    }
    path.write_bytes(header[path.suffix].encode() + VOLUME.data.tobytes("F"))
    return path


def save_unoriented_mgh(path):
    content = bytearray(nib.MGHImage(VOLUME.data, AFFINE).to_bytes())
    content[28:30] = bytes(2)  # goodRASFlag
    path.write_bytes(content)
    return path


def write_outputs(path, directory):
    """Write a result for the scan at `path`, as if it had been measured."""
    inputs, result = load_inputs(path, name="s"), build_result("s")
    images = replace(
        result.images, scan=inputs.scan, cavity=inputs.scan.with_data(result.images.cavity.data)
    )
    write_result(replace(result, inputs=inputs.inputs, images=images), directory, maps=False)
    return inputs


def get_flag_codes(image):
    return [flag.code for flag in image.flags]


@pytest.mark.parametrize(("qform_code", "sform_code"), [(1, 4), (2, 3), (0, 4), (1, 2), (0, 2)])
def test_a_template_scaled_sform_does_not_change_the_voxel_volume(tmp_path, qform_code, sform_code):
    path = save_with_forms(tmp_path / "a.nii", qform_code, sform_code, TO_TEMPLATE @ AFFINE)
    for image in (read_image(path), read_image(nib.load(path))):
        assert image.volume.voxel_ml == pytest.approx(2 * 2.5 * 3 / 1000)
        assert nib.aff2axcodes(image.volume.affine) == ("R", "A", "S")
        assert get_flag_codes(image) == ["qform_sform_disagree"] * (sform_code == 2)


def test_a_stale_pixdim_gives_way_to_the_sform_and_is_flagged(tmp_path):
    image = read_image(save_with_forms(tmp_path / "a.nii", 1, 2, AFFINE @ np.diag([2, 2, 2, 1])))
    assert image.volume.voxel_ml == pytest.approx(4 * 5 * 6 / 1000)
    assert get_flag_codes(image) == ["qform_sform_disagree"]


@pytest.mark.parametrize("affine", [AFFINE, TO_TEMPLATE @ AFFINE])
def test_a_mask_in_scanner_or_template_space_matches_a_scan_with_both(tmp_path, affine):
    scan = save_with_forms(tmp_path / "a.nii", 1, 4, TO_TEMPLATE @ AFFINE)
    mask = (VOLUME.data > 50).view(np.uint8)
    inputs = load_inputs(scan, nib.Nifti1Image(mask, affine))
    np.testing.assert_array_equal(inputs.mask.data, mask)
    assert inputs.flags == ()


@pytest.mark.parametrize(
    ("qform_code", "sform_code", "sform"),
    [
        (0, 0, AFFINE),
        (1, 0, AFFINE),
        (0, 2, AFFINE),
        (1, 1, AFFINE),
        (1, 2, build_rotation((20, 0, 0)) @ AFFINE),
        (1, 4, TO_TEMPLATE @ AFFINE),
    ],
)
def test_outputs_overlay_their_input_in_nibabel_and_itk(tmp_path, qform_code, sform_code, sform):
    scan = save_with_forms(tmp_path / "a.nii", qform_code, sform_code, sform)
    inputs = write_outputs(scan, tmp_path)
    mask = tmp_path / "s_desc-icv_mask.nii.gz"
    in_memory = build_nifti_image(inputs.scan, inputs.inputs["image"]["geometry"])
    for image in (nib.load(mask), in_memory):
        np.testing.assert_allclose(image.affine, nib.load(scan).affine, atol=1e-4)
        assert (image.header["qform_code"], image.header["sform_code"]) == (qform_code, sform_code)
    assert sitk.ReadImage(mask).IsSameImageGeometryAs(sitk.ReadImage(scan), 1e-4, 1e-4)
    assert not load_inputs(scan, mask).inputs["mask"]["resampled"]


@pytest.mark.parametrize(
    ("name", "fields"),
    [
        ("a.mha", "ElementSpacing = 2 2.5 3\nOffset = 5 6 7"),
        ("a.mha", "ElementSpacing = 2 2.5 3\nAnatomicalOrientation = LPI"),
        ("a.nrrd", f"space: scanner-xyz\n{DIRECTIONS}"),
        ("a.nrrd", f"space: 3D-right-handed\n{DIRECTIONS}"),
        ("a.nrrd", "spacings: 2 2.5 3"),
        ("a.mgh", None),
    ],
)
def test_an_unknown_orientation_is_flagged_and_survives_conversion(tmp_path, name, fields):
    path = tmp_path / name
    inputs = write_outputs(
        save_with_header(path, fields) if fields else save_unoriented_mgh(path), tmp_path
    )
    converted = read_image(tmp_path / "s_desc-converted_T1w.nii.gz")
    assert get_flag_codes(inputs) == get_flag_codes(converted) == ["orientation_unknown"]
    assert converted.geometry["qform_code"] == converted.geometry["sform_code"] == 0
    assert converted.volume.has_same_grid(inputs.scan)
    np.testing.assert_allclose(inputs.scan.spacing_mm, [2, 2.5, 3], rtol=1e-6)


@pytest.mark.parametrize(
    ("name", "fields", "mm_per_unit"),
    [
        ("a.nrrd", f'space: RAS\n{DIRECTIONS}\nspace units: "cm" "cm" "cm"', 10),
        ("a.nrrd", f'space: RAS\n{DIRECTIONS}\nspace units: "microns" "um" "um"', 0.001),
        ("a.nrrd", 'spacings: 2 2.5 3\nunits: "m" "m" "m"', 1000),
        ("a.mha", "ElementSpacing = 2 2.5 3\nDistanceUnits = cm", 10),
    ],
)
def test_units_are_converted_to_mm(tmp_path, name, fields, mm_per_unit):
    actual = read_image(save_with_header(tmp_path / name, fields)).volume.spacing_mm
    np.testing.assert_allclose(actual / mm_per_unit, [2, 2.5, 3], rtol=1e-6)


def test_an_unknown_unit_is_an_error(tmp_path):
    fields = f'space: RAS\n{DIRECTIONS}\nspace units: "in" "in" "in"'
    with pytest.raises(InputError, match="not a known unit"):
        read_image(save_with_header(tmp_path / "a.nrrd", fields))
