import gzip
import hashlib
import itertools
import json

import nibabel as nib
import numpy as np
import pytest
import SimpleITK as sitk
from hypothesis import given, settings
from hypothesis import strategies as st

from segment.errors import InputError
from segment.image.volume import Volume, build_rotation
from segment.io.images import list_source_files, read_image, write_image
from segment.io.sizes import count_voxels
from tests.builders import AFFINE, SHAPE, build_volume, save_nifti

VOLUME = build_volume()


def assert_same(actual: Volume, expected: Volume):
    np.testing.assert_array_equal(actual.data, expected.data)
    np.testing.assert_allclose(actual.affine, expected.affine, atol=1e-4)


def get_flag_codes(image):
    return [flag.code for flag in image.flags]


@pytest.mark.parametrize(
    "name",
    [
        "a.nii",
        "a.nii.gz",
        "a.nii.bz2",
        "a.hdr",
        "a.img.gz",
        "a.mgz",
        "a.mgh",
        "A.NII.GZ",
        "é ü.nii",
    ],
)
def test_what_nibabel_writes_is_read_with_its_type_and_affine(tmp_path, name):
    image = read_image(save_nifti(tmp_path / name, VOLUME))
    assert_same(image.volume, VOLUME)
    assert image.volume.data.dtype == nib.load(tmp_path / name).get_data_dtype().name
    assert image.flags == ()
    assert count_voxels(tmp_path / name) == np.prod(SHAPE)


@pytest.mark.parametrize("name", ["a.nrrd", "a.nhdr", "a.mha", "a.mhd", "É ü.NRRD", "B.MHA"])
def test_what_itk_converts_lies_where_the_nifti_did(tmp_path, name):
    written = tmp_path / name.lower()
    sitk.WriteImage(sitk.ReadImage(save_nifti(tmp_path / "a.nii", VOLUME)), written, True)
    image = read_image(written.rename(tmp_path / name))
    assert_same(image.volume, VOLUME)
    assert image.flags == ()
    assert count_voxels(tmp_path / name) == np.prod(SHAPE)


@settings(max_examples=40)
@given(
    dtype=st.sampled_from(["u1", "i1", "i2", "u2", "i4", "i8", "f4", "f8"]),
    endianness=st.sampled_from("<>"),
    kind=st.sampled_from([nib.Nifti1Image, nib.Nifti2Image]),
    scaling=st.sampled_from([(1, 0), (0.25, 0), (-3, 7.5)]),
    axes=st.sampled_from(list(itertools.permutations(range(3)))),
    flips=st.tuples(*[st.sampled_from([1, -1])] * 3),
    degrees=st.tuples(*[st.floats(-180, 180)] * 3),
    shear=st.floats(-0.3, 0.3),
    unit=st.sampled_from([("mm", 1), ("meter", 1000), ("micron", 0.001)]),
)
def test_any_type_scaling_orientation_and_unit_gives_real_values_in_mm(
    tmp_path_factory, dtype, endianness, kind, scaling, axes, flips, degrees, shear, unit
):
    affine = build_rotation(degrees) @ AFFINE[:, [*axes, 3]] @ np.diag([*flips, 1])
    affine[:3, 2] += shear * affine[:3, 1]
    image = kind(
        VOLUME.data.astype(dtype), None, kind.header_class(endianness=endianness), dtype=dtype
    )
    in_units = np.diag([*[1 / unit[1]] * 3, 1]) @ affine
    image.set_qform(in_units, 1)
    image.set_sform(in_units, 1)
    image.header.set_xyzt_units(unit[0])
    image.header.set_slope_inter(*scaling)
    path = tmp_path_factory.getbasetemp() / "any.nii.gz"
    nib.save(image, path)
    read = read_image(path)
    assert_same(read.volume, Volume(VOLUME.data * scaling[0] + scaling[1], affine))
    assert read.volume.data.dtype.isnative
    assert read.flags == ()


@pytest.mark.parametrize("name", ["a.nii", "a.nii.gz"])
@pytest.mark.parametrize("order", "CF")
def test_nibabel_and_itk_read_what_is_written(tmp_path, name, order):
    write_image(VOLUME.with_data(VOLUME.data.copy(order)), tmp_path / name, scale=0.5)
    image = nib.load(tmp_path / name)
    assert_same(Volume(image.get_fdata() * 2, image.affine), VOLUME)
    np.testing.assert_allclose(sitk.ReadImage(tmp_path / name).GetSpacing(), [2, 2.5, 3], 1e-6)


def test_an_image_in_memory_is_read_as_its_file_is(tmp_path):
    path = save_nifti(tmp_path / "sub-1_T1w.nii.gz", VOLUME)
    assert_same(read_image(nib.load(path)).volume, VOLUME)
    assert_same(read_image(nib.Nifti1Image(VOLUME.data[..., None], AFFINE)).volume, VOLUME)
    assert read_image(nib.load(path)).stem == read_image(path).stem == "sub-1"


def test_the_checksum_is_that_of_sha256sum(tmp_path):
    path = save_nifti(tmp_path / "a.nii.gz", VOLUME)
    assert read_image(path).checksum == hashlib.sha256(path.read_bytes()).hexdigest()


def test_the_sform_wins_over_a_qform_that_disagrees_and_is_flagged(tmp_path):
    image = nib.Nifti1Image(VOLUME.data, AFFINE)
    image.set_qform(np.diag([-1, 1, 1, 1]) @ AFFINE, 1)
    nib.save(image, tmp_path / "a.nii")
    read = read_image(tmp_path / "a.nii")
    assert_same(read.volume, VOLUME)
    assert get_flag_codes(read) == ["qform_sform_disagree"]


def test_files_with_no_orientation_are_flagged(tmp_path):
    nib.save(nib.AnalyzeImage(VOLUME.data, AFFINE), tmp_path / "analyze.img")
    nib.save(nib.Nifti1Image(VOLUME.data, None), tmp_path / "bare.nii")
    header = (
        b"NRRD0004\ntype: short\ndimension: 3\nsizes: 20 24 12\nendian: little\nencoding: raw\n\n"
    )
    (tmp_path / "bare.nrrd").write_bytes(header + VOLUME.data.tobytes("F"))
    for name in ("analyze.hdr", "bare.nii", "bare.nrrd"):
        assert get_flag_codes(read_image(tmp_path / name)) == ["orientation_unknown"]


def test_sidecars_give_scanner_tags_and_nothing_about_the_participant(tmp_path):
    path = save_nifti(tmp_path / "sub-1/anat/sub-1_T1w.nii", VOLUME)
    (tmp_path / "dataset_description.json").write_text("{}")
    (tmp_path / "T1w.json").write_text(json.dumps({"FlipAngle": 8, "EchoTime": 0.001}))
    (tmp_path / "T2w.json").write_text(json.dumps({"RepetitionTime": 3}))
    path.with_suffix(".json").write_text(json.dumps({"EchoTime": 0.003, "PatientName": "Zzyzx"}))
    assert read_image(path).tags == {"FlipAngle": 8, "EchoTime": 0.003}


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (np.ones((9, 9), "i2"), "not a 3D image"),
        (np.ones((9, 9, 1), "i2"), "not a 3D image"),
        (np.ones((9, 9, 9, 3), "i2"), "3 volumes"),
        (np.ones((9, 9, 9), "c8"), "complex"),
        (np.zeros((9, 9, 9), [(c, "u1") for c in "RGB"]), "colour"),
    ],
)
def test_anything_but_one_real_volume_is_rejected(tmp_path, data, cause):
    with pytest.raises(InputError, match=rf"a\.nii .*{cause}"):
        read_image(save_nifti(tmp_path / "a.nii", Volume(data, np.eye(4))))


def test_colour_and_complex_nrrd_are_rejected(tmp_path):
    for kind, cause in ((sitk.sitkVectorUInt8, "colour"), (sitk.sitkComplexFloat32, "complex")):
        sitk.WriteImage(sitk.Image([9, 9, 9], kind), tmp_path / "a.nrrd")
        with pytest.raises(InputError, match=cause):
            read_image(tmp_path / "a.nrrd")


@pytest.mark.parametrize("name", ["a.nii", "a.nii.gz", "a.mgz", "a.nrrd", "a.mha"])
@pytest.mark.parametrize("kept", [0, 0.01, 0.6])
def test_a_truncated_file_is_rejected_by_name(tmp_path, name, kept):
    path = tmp_path / name
    if path.suffix in (".nrrd", ".mha"):
        sitk.WriteImage(sitk.GetImageFromArray(VOLUME.data), path)
    else:
        save_nifti(path, VOLUME)
    path.write_bytes(path.read_bytes()[: int(kept * path.stat().st_size)])
    with pytest.raises(InputError, match=f"{name} .*(truncated|empty)"):
        read_image(path)


def test_a_flipped_bit_in_a_compressed_file_is_noticed(tmp_path):
    content = bytearray(gzip.compress(nib.Nifti1Image(VOLUME.data, AFFINE).to_bytes(), 0))
    content[-100] ^= 1
    (tmp_path / "a.nii.gz").write_bytes(content)
    with pytest.raises(InputError, match="damaged"):
        read_image(tmp_path / "a.nii.gz")


def test_what_is_no_image_is_rejected_with_the_cause(tmp_path):
    (tmp_path / "notes.txt").write_text("hello")
    (tmp_path / "link.nii").symlink_to("gone")
    for name, cause in (("notes.txt", "not an image"), ("link.nii", "link"), ("x", "not exist")):
        with pytest.raises(InputError, match=cause):
            read_image(tmp_path / name)
    with pytest.raises(InputError, match="Nifti1Image"):
        read_image(VOLUME.data)


def test_voxels_with_no_size_are_rejected(tmp_path):
    image = nib.Nifti1Image(VOLUME.data, None)
    image.header.set_sform(np.diag([1, 0, 1, 1]), 1)
    nib.save(image, tmp_path / "a.nii")
    with pytest.raises(InputError, match="no size"):
        read_image(tmp_path / "a.nii")


def test_a_header_that_claims_over_1024_cubed_voxels_is_rejected_unread(tmp_path):
    header = nib.Nifti1Header()
    header.set_data_shape((30_000, 30_000, 30_000))
    header.set_data_offset(352)
    (tmp_path / "a.nii").write_bytes(header.binaryblock + bytes(100))
    (tmp_path / "a.nrrd").write_text(
        "NRRD0004\ntype: uchar\ndimension: 3\nsizes: 1025 1024 1024\nencoding: raw\n\n0"
    )
    for name in ("a.nii", "a.nrrd"):
        with pytest.raises(InputError, match="limit is 1024"):
            read_image(tmp_path / name)


def test_sidecars_and_names_give_the_tags_that_separate_protocols(tmp_path):
    def read_tags(name="sub-1_T1w", **metadata):
        (tmp_path / f"{name}.json").write_text(json.dumps(metadata))
        return read_image(save_nifti(tmp_path / f"{name}.nii", VOLUME)).tags

    assert read_tags(NonlinearGradientCorrection=False) == {"NonlinearGradientCorrection": False}
    assert read_tags(CoilString="8HRBRAIN") == {"ReceiveCoilName": "8HRBRAIN"}
    assert read_tags(ContrastBolusIngredient="IODINE") == {"ContrastBolusIngredient": "IODINE"}
    for label in ("gad", "gadolinium", "post", "contrast"):
        assert read_tags(f"sub-1_ce-{label}_T1w") == {"ContrastBolusIngredient": "UNKNOWN"}
    for label in ("none", "pre", "precontrast", "nogad"):
        assert read_tags(f"sub-1_ce-{label}_T1w", ContrastBolusIngredient="") == {}
    first, second = read_tags(DeviceSerialNumber="67093"), read_tags(DeviceSerialNumber="67094")
    assert first != second
    assert "67093" not in json.dumps(first)


def test_the_files_of_an_image_include_its_data_and_inherited_sidecars(tmp_path):
    header = tmp_path / "sub-1/anat/sub-1_T1w.mhd"
    header.parent.mkdir(parents=True)
    sitk.WriteImage(sitk.GetImageFromArray(VOLUME.data), header)
    voxels = header.with_suffix(".raw").rename(header.with_name("other name.bin"))
    header.write_text(header.read_text().replace("sub-1_T1w.raw", voxels.name))
    sidecars = [tmp_path / "T1w.json", header.with_suffix(".json")]
    for path in (*sidecars, tmp_path / "T2w.json", tmp_path / "dataset_description.json"):
        path.write_text("{}")
    assert (
        list_source_files(header) == list(read_image(header).files) == [header, voxels, *sidecars]
    )
    pair = save_nifti(tmp_path / "pair.hdr", VOLUME)
    assert list_source_files(pair) == [pair, tmp_path / "pair.img"]


@settings(max_examples=150)
@given(
    name=st.sampled_from(["a.nii", "a.mgh", "a.nrrd", "a.mha"]),
    changes=st.dictionaries(st.integers(0, 347), st.integers(0, 255), min_size=1, max_size=6),
)
@pytest.mark.filterwarnings("ignore")
def test_a_damaged_header_is_read_or_raises_input_error(tmp_path_factory, name, changes):
    path = tmp_path_factory.getbasetemp() / name
    if path.suffix in (".nrrd", ".mha"):
        sitk.WriteImage(sitk.GetImageFromArray(VOLUME.data), path)
    else:
        save_nifti(path, VOLUME)
    content = np.fromfile(path, np.uint8)
    content[list(changes)] = list(changes.values())
    content.tofile(path)
    try:
        assert np.isfinite(read_image(path).volume.affine).all()
    except InputError as error:
        assert name in str(error)
