import numpy as np
import pytest
from scipy import ndimage

from segment.errors import InputError
from tests import alterations
from tests.simulated_head import build_brain_mask, find_icv, get_head, get_scan, list_codes


def check_mask(mask):
    image = get_head().image
    return find_icv(image, mask=image.with_data(mask))


def test_the_true_mask_is_used_as_it_is():
    mask = get_head().truth.cavity.data
    actual = check_mask(mask)
    assert (actual.flags, actual.source, actual.has_valid_icv) == ((), "supplied", True)
    np.testing.assert_array_equal(actual.mask, mask)


def test_a_brain_mask_is_tight():
    actual = check_mask(build_brain_mask().data)
    assert (list_codes(actual), actual.has_valid_icv) == (["tight_mask"], False)


def test_a_dilated_mask_is_loose():
    actual = check_mask(ndimage.binary_dilation(get_head().truth.cavity.data, iterations=2))
    assert "loose_mask" in list_codes(actual)
    assert not actual.has_valid_icv


def test_a_shifted_mask_of_the_right_volume_is_a_mismatch():
    actual = check_mask(np.roll(get_head().truth.cavity.data, 5, axis=1))
    assert (list_codes(actual), actual.has_valid_icv) == (["mask_mismatch"], False)


def test_a_leak_into_the_face_is_a_mismatch():
    scan = get_scan()
    x, y, z = scan.compute_coordinates_mm()
    leak = (abs(x) < 25) & (abs(y - 50) < 25) & (abs(z + 45) < 22)
    assert list_codes(check_mask(scan.icv_mask | leak)) == ["mask_mismatch"]


def test_a_part_that_is_cut_away_is_a_mismatch_and_is_missing():
    scan = get_scan()
    is_kept = alterations.deface_into_brain(scan, 0.055, (0, -1, 0)).get_fdata() > 0
    actual = check_mask(scan.icv_mask & is_kept)
    assert list_codes(actual) == ["mask_mismatch"]
    assert np.median(actual.missing_points_mm[1]) < -80  # occipital


def test_a_real_head_accepts_its_own_mask_and_not_that_of_another_participant(shared):
    own, other = (
        alterations.load_scan(f"{stem}_T1w.nii.gz", f"{stem}_desc-dlmuse_dseg.nii.gz")
        for stem in (shared / "ixi/sub-IXI012", shared / "ixi/sub-IXI039")
    )
    image = alterations.convert_to_volume(own.build_image(own.data))
    assert find_icv(image, mask=image.with_data(own.icv_mask)).flags == ()
    assert "mask_mismatch" in list_codes(find_icv(image, mask=image.with_data(other.icv_mask)))


def test_a_mask_of_a_small_part_is_rejected():
    x, y, z = get_scan().compute_coordinates_mm()
    with pytest.raises(InputError, match=r"The mask covers \d% of the intracranial volume"):
        check_mask(x**2 + y**2 + z**2 < 18**2)


def test_an_image_that_is_constant_within_its_mask_is_rejected():
    mask = get_head().truth.cavity
    with pytest.raises(InputError, match="constant"):
        find_icv(mask.with_data(mask.data * 100.0), mask=mask)
