import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import ndimage

from segment.errors import InputError
from segment.image.volume import Volume
from segment.preprocessing.intensity import preprocess_scan
from tests import alterations
from tests.simulated_head import get_head, get_scan, list_codes


def preprocess_data(data):
    return preprocess_scan(get_head().image.with_data(data), "scan.nii")


@pytest.mark.parametrize("value", [0, 7, np.nan])
def test_a_constant_image_is_rejected(value):
    with pytest.raises(InputError, match=r"scan\.nii is constant"):
        preprocess_data(np.full(get_head().image.shape, value))


def test_a_localiser_is_rejected_with_its_voxel_size():
    localiser = Volume(np.arange(192.0).reshape(8, 8, 3), np.diag([1, 1, 20, 1.0]))
    with pytest.raises(InputError, match="voxel size of 1 x 1 x 20 mm"):
        preprocess_scan(localiser, "scan.nii")


def test_an_offset_is_removed_and_the_input_is_not_modified():
    original = get_head().image.data.astype(float)
    shifted = original - 5000
    actual = preprocess_data(shifted).scan.data
    is_brain = get_head().truth.cavity.data
    assert actual[is_brain] == pytest.approx(original[is_brain], abs=15)  # white matter is 1000
    np.testing.assert_array_equal(shifted, original - 5000)


def test_nonfinite_voxels_become_zero_and_are_listed():
    data = get_head().image.data.astype(float)
    data[40, 50, 50:53] = np.nan, np.inf, -np.inf
    actual = preprocess_data(data)
    np.testing.assert_array_equal(actual.nonfinite_mask, ~np.isfinite(data))
    assert not actual.scan.data[40, 50, 50:53].any()


@settings(max_examples=8)
@given(st.floats(0.8, 1.3), st.sampled_from([(np.uint16, np.int16), (np.uint8, np.int8)]))
def test_unsigned_voxels_stored_as_signed_are_restored_exactly(wrap_level, types):
    unsigned, signed = types
    scan, limit = get_scan(), np.iinfo(unsigned).max
    data = np.clip(scan.data * limit / (2 * wrap_level * scan.wm_intensity), 0, limit)
    data = data.astype(unsigned)
    actual = preprocess_data(data.view(signed))
    np.testing.assert_array_equal(actual.scan.data, preprocess_data(data).scan.data)
    assert actual.flags == ()


def test_overflow_under_a_scale_factor_is_restored():
    wrapped = np.asarray(alterations.overflow_int16(get_scan(), 1.1).dataobj)
    expected = preprocess_data(0.37 * wrapped.view(np.uint16)).scan.data
    np.testing.assert_allclose(preprocess_data(0.37 * wrapped).scan.data, expected, rtol=0.01)


def test_overflow_that_was_interpolated_is_flagged():
    wrapped = np.asarray(alterations.overflow_int16(get_scan(), 1.1).dataobj, np.float32)
    resampled = ndimage.shift(wrapped, 0.3, order=1)
    assert list_codes(preprocess_data(resampled)) == ["intensity_overflow"]


@pytest.mark.parametrize("period", [256, 4096])
def test_unsigned_overflow_is_flagged_and_clipping_is_not(period):
    scan = get_scan()
    data = (scan.data * period / (1.2 * scan.wm_intensity)).astype(int)
    clipped = preprocess_data(np.minimum(data, period - 1))
    assert list_codes(preprocess_data(data % period)) == ["intensity_overflow"]
    assert (clipped.flags, clipped.saturation_intensity) == ((), period - 1)


def test_a_truly_signed_image_is_not_unwrapped():
    data = get_head().image.data
    full_range = np.rint(data / data.max() * 65535 - 32768).astype(np.int16)
    actual = preprocess_data(full_range)
    assert np.corrcoef(actual.scan.data.ravel(), data.ravel())[0, 1] > 0.999
    assert actual.flags == ()


def test_an_mp2rage_background_is_zeroed_in_the_foreground_only():
    scan = get_scan()
    actual = preprocess_data(alterations.add_mp2rage_background(scan).get_fdata())
    interior = ndimage.binary_erosion(scan.icv_mask, iterations=2)
    assert actual.foreground.data[:8, :8].mean() < 0.02 * actual.scan.data[:8, :8].mean()
    assert actual.foreground.data[interior].mean() > 0.99 * actual.scan.data[interior].mean()
    assert actual.flags == ()
