"""Intensity preprocessing: RAS voxel order, no signal at zero, and no extreme values."""

from dataclasses import dataclass

import numpy as np

from segment.errors import Flag, InputError
from segment.image.volume import Array, Volume
from segment.preprocessing.overflow import OVERFLOW_FLAG, has_unsigned_overflow, repair_overflow

MIN_AXIS_VOXELS = 4
MAX_VOXEL_MM = 12.0
SAMPLE_SPACING_MM = 3.0  # of the voxels from which the histogram is estimated
CT_AIR_HU = (-1100, -900)
CT_SOFT_TISSUE_HU = (-100, 100)
MAX_RELATIVE_INTENSITY = 3.0  # of the 99.8th percentile; brighter voxels are clipped
MIN_SATURATED_FRACTION = 0.002  # of the foreground at the maximum, for the scan to count as clipped
# Fractions of the intensity range. Air in a magnitude image stays under 0.1 of it, and the
# background of an MP2RAGE has a median of 0.5 and an SD of 0.29.
MIN_OFFSET = 0.03
MAX_AIR_INTENSITY = 0.15
MIN_NOISY_BACKGROUND_MEDIAN = 0.25
MIN_NOISY_BACKGROUND_SD = 0.1
# Local roughness, relative to that of a noisy background, over which a voxel fades to zero.
NOISE_ROUGHNESS_RANGE = (0.45, 0.7)


@dataclass(frozen=True, eq=False)
class PreprocessedScan:
    """A scan in RAS voxel order. No voxel was interpolated."""

    scan: Volume  # float32 and non-negative
    foreground: Volume  # `scan` itself, or a copy in which a noisy background is zero
    nonfinite_mask: Array | None  # where the file has NaN or infinity; `scan` has zero there
    saturation_intensity: float  # infinity if the scan is not clipped
    flags: tuple[Flag, ...] = ()


def preprocess_scan(original: Volume, label: str) -> PreprocessedScan:
    """Reorient a scan, repair integer overflow, and remove any intensity offset.

    Parameters
    ----------
    original : Volume
        The scan as read, of any real type.
    label : str
        The scan's name in error messages.

    Raises
    ------
    InputError
        If the grid is too coarse, or the image is constant or in Hounsfield units.
    """
    _validate_grid(original, label)
    scan, has_overflow = repair_overflow(original.to_canonical())
    nonfinite_mask = None
    if scan.data.dtype.kind == "f" and not (is_finite := np.isfinite(scan.data)).all():
        nonfinite_mask = ~is_finite
    strides = tuple(slice(None, None, n) for n in scan.get_block_factors(SAMPLE_SPACING_MM))
    sample = scan.data[strides].astype(float)
    values = np.sort(sample[np.isfinite(sample)])
    if not len(values) or values[0] == values[-1]:
        raise InputError(f"{label} is constant: it shows nothing. Was it exported correctly?")
    _reject_ct(values, label)
    above_minimum = values[values > values[0]]
    low, high = values[len(values) // 50], above_minimum[-1 - len(above_minimum) // 500]
    corners = np.nan_to_num(_extract_corners(sample), nan=low, posinf=low, neginf=low)
    offset, fill_value = _estimate_offset(values, float(np.median(corners)), low, high)
    data = np.empty_like(scan.data, np.float32)
    np.subtract(scan.data, offset, out=data, casting="unsafe", dtype=float if offset else None)
    if nonfinite_mask is not None:
        data[nonfinite_mask] = 0
    if fill_value is not None:
        data[scan.data == fill_value] = 0
    np.clip(data, 0, np.float32(MAX_RELATIVE_INTENSITY * (high - offset)), out=data)
    clean = scan.with_data(data)
    has_noisy_background = corners.std() > MIN_NOISY_BACKGROUND_SD * (high - low) and (
        np.median(corners) - low > MIN_NOISY_BACKGROUND_MEDIAN * (high - low)
    )
    has_overflow = not has_noisy_background and (
        has_overflow or has_unsigned_overflow(scan, values)
    )
    is_clipped = (above_minimum == values[-1]).mean() > MIN_SATURATED_FRACTION
    return PreprocessedScan(
        scan=clean,
        foreground=_suppress_noisy_background(clean) if has_noisy_background else clean,
        nonfinite_mask=nonfinite_mask,
        saturation_intensity=float(np.float32(values[-1] - offset)) if is_clipped else np.inf,
        flags=(OVERFLOW_FLAG,) if has_overflow else (),
    )


def format_voxel_size(scan: Volume) -> str:
    """Format the voxel size for a message.

    >>> format_voxel_size(Volume(np.zeros((1, 1, 1)), np.diag([0.9375, 0.9375, 5, 1])))
    '0.938 x 0.938 x 5 mm'
    """
    return " x ".join(f"{size:.3g}" for size in scan.spacing_mm) + " mm"


def _validate_grid(scan: Volume, label: str) -> None:
    if min(scan.shape) < MIN_AXIS_VOXELS or scan.spacing_mm.max() > MAX_VOXEL_MM:
        raise InputError(
            f"{label} has {' x '.join(map(str, scan.shape))} voxels with a voxel size of "
            f"{format_voxel_size(scan)}, which is too few or too coarse to measure. Is it a "
            "localiser, or are the header's units wrong?"
        )


def _extract_corners(data: Array) -> Array:
    """Return the voxels that are within a tenth of the grid's length of a corner."""
    ends = [np.r_[: max(n // 10, 1), -max(n // 10, 1) : 0] for n in data.shape]
    return data[np.ix_(*ends)].ravel()


def _reject_ct(sorted_values: Array, label: str) -> None:
    air_count, soft_tissue_count, body_count = (
        np.ptp(np.searchsorted(sorted_values, limits))
        for limits in (CT_AIR_HU, CT_SOFT_TISSUE_HU, (-500, np.inf))
    )
    if air_count > 0.1 * len(sorted_values) and soft_tissue_count > 0.5 * body_count:
        raise InputError(f"{label} has the Hounsfield units of a CT. Only MR can be measured.")


def _estimate_offset(
    sorted_values: Array, background: float, low: float, high: float
) -> tuple[float, float | None]:
    """Return the stored value of no signal, and any fill value that lies among the tissues'.

    The bias field multiplies the signal, so an offset must be removed first.
    """
    minimum = float(sorted_values[0])
    if background - low < MAX_AIR_INTENSITY * (high - low):
        return (float(low) if abs(low) > MIN_OFFSET * (high - low) else 0), None
    if (sorted_values == background).mean() > 0.2:  # z-scored within a mask, and zero outside it
        return minimum - 0.1 * (high - minimum), background
    return min(minimum, 0), None


def _suppress_noisy_background(scan: Volume) -> Volume:
    """Zero the noise with which MP2RAGE fills air and bone.

    Unlike an edge, noise has a large second derivative along every axis.
    """
    roughness = np.full(scan.shape, np.inf, np.float32)
    for axis in range(3):
        padding = [(1, 1) if index == axis else (0, 0) for index in range(3)]
        second_derivative = np.pad(np.abs(np.diff(scan.data, 2, axis)), padding, mode="edge")
        local_mean = scan.with_data(second_derivative).smooth(0.8 * float(scan.spacing_mm.min()))
        np.minimum(roughness, local_mean.data, out=roughness)
    roughness /= np.median(_extract_corners(roughness)) + 1e-20
    low, high = NOISE_ROUGHNESS_RANGE
    return scan.with_data(scan.data * np.clip((high - roughness) / (high - low), 0, 1))
