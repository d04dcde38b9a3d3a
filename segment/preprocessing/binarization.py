"""Converting any image that a user gives as a mask to a binary one."""

import numpy as np

from segment.image.volume import Array, slice_axis

MAX_OVERSHOOT = 1.6  # cubic or sinc interpolation overshoots a step by up to 16% along each axis
PLATEAU_TOLERANCE = 0.1  # relative to the full value; covers a network's saturated probabilities
MIN_PLATEAU_FRACTION = 0.5  # a head's mask exceeds it after blurring with a sigma of up to 3 mm
TAIL_PROBABILITY = 0.02  # below the CSF of a skull-stripped scan that is scaled to 1
MIN_TAIL_FRACTION = 0.1  # of the positive voxels; a blurred mask has more under TAIL_PROBABILITY
MIN_INTEGER_SCALE = 100  # fractions are stored as 0 to 100, 255 or more; smaller values are labels
MAX_FLAT_FRACTION = 0.05  # of the intermediate voxels: an interpolated edge has no flat interior
TIE_TOLERANCE = 1e-4  # relative; above the rounding of single-precision interpolation


def binarize_mask(data: Array, is_sparse: bool = False) -> Array:
    """Threshold a fractional mask at one half of its full value, and any other image at zero.

    A fractional mask is a probability map or an interpolated binary mask, on any scale. Label
    images and skull-stripped scans are not fractional, so all their positive voxels count.

    Parameters
    ----------
    data : (x, y, z)
        Of any real type. NaN is outside.
    is_sparse
        Whether the objects may be too small to reach the full value, as lesions are. The scale is
        then taken to be 1 or 255 if the values fit it.

    Returns
    -------
    (x, y, z) bool
    """
    is_positive = data > 0
    values = data[is_positive]
    full_value = _estimate_full_value(data, values, is_sparse) if values.size else None
    if full_value is None:
        return is_positive
    tolerance = TIE_TOLERANCE * full_value if data.dtype.kind == "f" else 0.5
    mask = data > full_value / 2 + tolerance
    # A shift of half a voxel puts entire faces at one half. Keeping every second voxel of them
    # preserves the volume.
    ties = np.nonzero(~mask & (data >= full_value / 2 - tolerance))
    mask[ties] = sum(ties) % 2 == 0
    return mask


def _estimate_full_value(data: Array, values: Array, is_sparse: bool) -> float | None:
    """Return the value of a full voxel, or None if the positive `values` are not fractions."""
    maximum = float(values.max())
    if values.min() == maximum or not np.isfinite(maximum):
        return None
    is_integer = data.dtype.kind != "f" or np.array_equal(values, np.rint(values))
    if is_integer and (maximum < MIN_INTEGER_SCALE or len(np.unique(values)) < 3):
        return None
    has_tails = np.count_nonzero(values < TAIL_PROBABILITY) > MIN_TAIL_FRACTION * values.size
    if maximum <= MAX_OVERSHOOT and (is_sparse or has_tails):
        return 1.0
    if is_sparse and (maximum == 255 if is_integer else 255 / 2 < maximum < 255 * MAX_OVERSHOOT):
        full_value = 255.0
    else:
        full_value = float(np.median(values[values > maximum / 2]))
        on_plateau = np.abs(values - full_value) < PLATEAU_TOLERANCE * full_value
        support = values if is_integer else values[values > PLATEAU_TOLERANCE * full_value]
        has_plateau = np.count_nonzero(on_plateau) > MIN_PLATEAU_FRACTION * support.size
        if not has_plateau or maximum > MAX_OVERSHOOT * full_value:
            return None
    return None if is_integer and _has_flat_regions(data, full_value) else full_value


def _has_flat_regions(data: Array, full_value: float) -> bool:
    """Return whether values under the plateau fill regions, as labels do, and not only an edge."""
    is_intermediate = (data > 0) & (data < (1 - PLATEAU_TOLERANCE) * full_value)
    is_flat = is_intermediate.copy()
    for axis in range(3):
        before, after = slice_axis(axis, slice(-1)), slice_axis(axis, slice(1, None))
        is_equal = data[before] == data[after]
        is_flat[before] &= is_equal
        is_flat[after] &= is_equal
    return bool(np.count_nonzero(is_flat) > MAX_FLAT_FRACTION * np.count_nonzero(is_intermediate))
