import subprocess
import sys

import numpy as np
import pytest
from scipy import ndimage

from segment.errors import InputError
from segment.image.volume import Volume, build_rotation
from segment.io.images import write_image
from segment.preprocessing.intensity import preprocess_scan
from segment.registration.atlas import get_atlas_icv_points
from segment.segmentation.icv import refit_icv_mask
from tests import alterations
from tests.simulated_head import (
    build_brain_mask,
    build_inputs,
    find_icv,
    get_head,
    get_scan,
    get_unaltered_icv,
    list_codes,
)


def compute_dice(first, second):
    return 2 * (first & second).sum() / (first.sum() + second.sum())


def compute_missing_fraction(icv):
    return icv.missing_points_mm.shape[1] / get_atlas_icv_points().shape[1]


def test_the_mask_matches_the_simulated_truth():
    icv, truth = get_unaltered_icv(), get_head().truth
    assert compute_dice(icv.mask, truth.cavity.data) > 0.975
    assert icv.surface.volume_ml == pytest.approx(truth.volume_ml["icv"], rel=0.02)
    assert (icv.source, icv.flags, icv.has_valid_icv) == ("automatic", (), True)


@pytest.mark.parametrize(
    "alter",
    [
        alterations.shift_subvoxel,
        alterations.add_noise,
        alterations.add_7t_bias_field,
        alterations.add_mp2rage_background,
        lambda scan: alterations.overflow_int16(scan, 1.1),
        lambda scan: scan.build_image(scan.data * (scan.data > 0.15 * scan.wm_intensity)),
    ],
    ids=["shift", "noise", "7t", "mp2rage", "overflow", "thresholded"],
)
def test_a_harmless_alteration_leaves_the_icv_and_raises_no_flag(alter):
    actual = find_icv(alter(get_scan()))
    assert actual.mask.sum() == pytest.approx(get_unaltered_icv().mask.sum(), rel=0.01)
    assert actual.flags == ()


def test_the_mask_does_not_depend_on_the_first_guess_of_the_contrast():
    inputs = build_inputs(get_head().image)
    wrong = find_icv(inputs.scan, contrast="flair")
    actual = refit_icv_mask(inputs, preprocess_scan(inputs.scan, "scan"), wrong, "t1")
    assert actual.registration.contrast == "t1"
    assert compute_dice(actual.mask, get_unaltered_icv().mask) > 0.9995


def test_a_whole_head_needs_no_scipy(tmp_path):
    write_image(get_head().image, path := tmp_path / "head.nii.gz")
    script = f"""
import sys, nibabel, numpy
from segment.image.volume import Volume
from segment.preprocessing.inputs import ScanInputs
from segment.preprocessing.intensity import preprocess_scan
from segment.segmentation.icv import compute_icv_mask
image = nibabel.load({str(path)!r})
scan = Volume(numpy.asarray(image.dataobj), image.affine)
compute_icv_mask(ScanInputs(scan), preprocess_scan(scan, "scan"))
print("scipy.ndimage" in sys.modules)
"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True).strip() == "False"


@pytest.mark.parametrize("size", [0.85, 0.74])
def test_the_head_of_a_child_is_measured_without_a_flag(size):
    actual = find_icv(alterations.scale_voxel_size(get_scan(), size))
    assert actual.mask.sum() == pytest.approx(get_head().truth.cavity.data.sum(), rel=0.02)
    assert actual.flags == ()


def test_an_omitted_slice_gap_invalidates_the_scale_and_the_right_spacing_does_not(shared):
    stem = shared / "ixi/sub-IXI034"
    scan = alterations.load_scan(f"{stem}_T1w.nii.gz", f"{stem}_desc-dlmuse_dseg.nii.gz")
    actual = find_icv(alterations.omit_slice_gap(scan))
    assert list_codes(actual) == ["implausible_geometry"]
    assert "2 x 2 x 5 mm" in actual.flags[0].message
    assert (actual.has_valid_icv, actual.has_valid_scale) == (False, False)
    assert find_icv(alterations.thicken_slices(scan)).flags == ()


def test_a_head_of_impossible_size_is_rejected_with_its_voxel_size():
    with pytest.raises(InputError, match=r"voxel size, 4 x 4 x 4 mm, gives the object a size of 3"):
        find_icv(alterations.scale_voxel_size(get_scan(), 2))


@pytest.mark.parametrize("is_padded", [False, True])
def test_a_cut_field_of_view_is_flagged_with_the_missing_fraction(is_padded):
    head = get_head()
    image = head.image.crop((slice(None), slice(None), slice(42, None)))
    if is_padded:
        image = head.image.with_data(np.pad(image.data, ((0, 0), (0, 0), (42, 0))))
    actual = find_icv(image)
    expected = head.truth.cavity.data[..., :42].sum() / head.truth.cavity.data.sum()
    assert (list_codes(actual), actual.has_valid_icv) == (["cut_view"], False)
    assert compute_missing_fraction(actual) == pytest.approx(expected, abs=0.02)


@pytest.mark.parametrize(
    ("fraction", "normal", "fill_value"),
    [(0.02, (0, 0.75, -0.66), 0), (0.08, (0.7, -0.7, 0), 0), (0.04, (0, 0.75, -0.66), np.nan)],
)
def test_an_erased_part_of_the_brain_counts_as_out_of_view(fraction, normal, fill_value):
    scan = get_scan()
    data = alterations.deface_into_brain(scan, fraction, normal).get_fdata()
    actual = find_icv(scan.build_image(np.where(data > 0, data, fill_value)))
    assert (list_codes(actual), actual.has_valid_icv) == (["cut_view"], False)
    assert compute_missing_fraction(actual) == pytest.approx(fraction, rel=0.25, abs=0.01)
    assert (data[actual.mask] == 0).mean() < 0.001


def test_a_zeroed_block_is_missing_unless_it_is_a_masked_lesion_or_nan():
    scan = get_scan()
    x, y, z = scan.compute_coordinates_mm()
    block = (abs(x - 32) < 17) & (abs(y + 20) < 17) & (abs(z - 15) < 17)
    image = scan.build_image(scan.data * ~block)
    assert list_codes(find_icv(image)) == ["cut_view"]
    assert find_icv(image, lesions=Volume(block, scan.affine)).flags == ()
    assert find_icv(scan.build_image(np.where(block, np.nan, scan.data))).flags == ()


def test_ventricles_that_are_stored_as_zero_are_not_erased():
    head = get_head()
    ventricles = ndimage.binary_dilation(np.isin(head.truth.compartments.data, (1, 2)))
    assert find_icv(head.image.with_data(head.image.data * ~ventricles)).flags == ()


@pytest.mark.parametrize("background", ["zero", "ringing", "noise"])
def test_a_stripped_scan_is_flagged_whatever_its_background(background):
    scan, brain_mask = get_scan(), build_brain_mask().data
    stripped = alterations.Scan(scan.data * brain_mask, scan.affine, brain_mask)
    alter = {
        "zero": lambda scan: scan.build_image(scan.data),
        "ringing": alterations.shift_subvoxel,
        "noise": lambda scan: alterations.add_noise(scan, 0.02),
    }[background]
    actual = find_icv(alter(stripped))
    assert (list_codes(actual), actual.source) == (["skull_stripped"], "stripped")
    assert not actual.has_valid_icv
    assert compute_dice(actual.mask, brain_mask) > 0.97


def test_the_wide_sulci_of_a_real_stripped_scan_are_not_erased(shared):
    path = shared / "miccai2012/sub-1116_ses-1_T1w.nii.gz"
    scan = alterations.load_scan(path, path)
    assert list_codes(find_icv(scan.build_image(scan.data))) == ["skull_stripped"]
    assert "cut_view" in list_codes(find_icv(alterations.deface_into_brain(scan)))


@pytest.mark.parametrize("degrees", [(90, 0, 0), (0, 180, 0), (0, 90, 0)])
def test_a_header_with_the_wrong_axes_is_flagged_and_keeps_its_icv(degrees):
    image = get_head().image
    actual = find_icv(Volume(image.data, build_rotation(degrees) @ image.affine))
    assert (list_codes(actual), actual.has_valid_icv) == (["wrong_orientation"], True)
    assert actual.mask.sum() == pytest.approx(get_unaltered_icv().mask.sum(), rel=0.003)


def compute_radius(shape, half_axes):
    offsets = np.indices(shape) - np.reshape(shape, (3, 1, 1, 1)) / 2
    return np.linalg.norm(offsets / np.reshape(half_axes, (3, 1, 1, 1)), axis=0)


def build_shells(shape, radii, intensities, half_axes=(37, 46, 36)):
    return np.array([*intensities, 0.0])[np.digitize(compute_radius(shape, half_axes), radii)]


def build_ct(air_value):
    head = get_head()
    icv_mask, fractions = head.truth.cavity.data, head.truth.fractions
    skull = ndimage.binary_dilation(icv_mask, iterations=3) & ~icv_mask
    outside = np.where(ndimage.gaussian_filter(head.image.data, 1.5) > 150, 40, -1000)
    brain = sum(hu * fractions[t] for t, hu in {"csf": 8, "gm": 38, "wm": 28, "other": 50}.items())
    return np.where(icv_mask, brain, np.where(skull, 1200, outside)) + 1000 + air_value


def build_limb(shape, rng):
    roughness = 2 * ndimage.gaussian_filter(rng.normal(size=shape), 4)
    radius = compute_radius(shape, (30, 34, 1e9)) + roughness
    return np.array([900, 50, 450, 1200, 0.0])[np.digitize(radius, (0.25, 0.35, 0.85, 1))]


NON_HEADS = {
    "noise": lambda shape, rng: rng.random(shape) * 1000,
    "clouds": lambda shape, rng: np.abs(ndimage.gaussian_filter(rng.normal(size=shape), 5)) * 5e4,
    "ball": lambda shape, rng: build_shells(shape, [1], [800], (42, 42, 42)),
    "shells": lambda shape, rng: build_shells(shape, [0.2, 0.75, 0.9, 1], [250, 1000, 700, 250]),
    "shells in a skull": lambda shape, rng: build_shells(
        shape, [0.2, 0.7, 0.85, 0.92, 1.04, 1.16], [250, 1000, 700, 250, 60, 1100]
    ),
    "limb": build_limb,
    "CT": lambda shape, rng: build_ct(-1000),
    "unsigned CT": lambda shape, rng: build_ct(24),
}


@pytest.mark.parametrize(
    ("name", "noise_sd"),
    [
        *((name, 8) for name in NON_HEADS),
        ("shells", 0),
        ("shells in a skull", 0),
        ("unsigned CT", 0),
    ],
)
def test_an_image_that_is_not_an_mr_of_a_head_is_rejected(name, noise_sd):
    rng, grid = np.random.default_rng(0), get_head().image
    data = NON_HEADS[name](grid.shape, rng) + rng.normal(0, noise_sd, grid.shape)
    with pytest.raises(InputError, match="CT"):
        find_icv(grid.with_data(data))
