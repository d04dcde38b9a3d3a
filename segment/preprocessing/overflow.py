"""Detection and repair of intensities that wrapped around the range of an integer type."""

import numpy as np

from segment.errors import Flag
from segment.image.volume import Array, Volume

# Each limit lies between the values of real heads, clipped or not, and of their wrapped copies.
MIN_NEGATIVE_EXTENT = 0.5  # of the maximum; the minimum of a wrapped signed image is about 1
MIN_WRAP_EDGE_FRACTION = 2e-5  # of neighbouring pairs; fewer wrapped voxels change no volume
MAX_REMAINING_EDGES = 0.2  # of the wrap edges, after a repair that is taken to be exact
TOP_BIN_WIDTH = 1 / 32  # of the range of an unsigned type
MIN_TOP_BIN_FRACTION = 5e-4  # of the non-zero voxels; a natural histogram has tailed off there
MIN_TOP_BIN_DARK_NEIGHBOURS = 0.3  # of the voxels in the top bin
MAX_PEAK_RATIO = 4.0  # count at the maximum over the top bin's mean; clipping gives far more

OVERFLOW_FLAG = Flag(
    "intensity_overflow",
    "The brightest voxels overflowed the file's integer type and wrapped around to dark values, "
    "which cannot be undone. The volumes may be wrong, and the ICV and percent_icv are n/a. "
    "Convert the scan again to a wider data type.",
)


def repair_overflow(scan: Volume) -> tuple[Volume, bool]:
    """Undo the storage of unsigned integers as signed ones.

    Wrapping shows as neighbouring voxels that differ by most of the range. An image that is
    truly signed, such as a phase-sensitive inversion recovery, would gain such edges by a repair.

    Returns
    -------
    scan : Volume
        The repaired scan, or the input if there is nothing that can be repaired.
    has_overflow : bool
        Whether wrapped voxels remain, because they were interpolated afterwards.
    """
    if scan.data.dtype.kind in "ub":
        return scan, False
    low = float(np.fmin.reduce(scan.data, axis=None))
    if not -np.inf < low < 0:
        return scan, False
    high = float(np.fmax.reduce(scan.data, axis=None))
    if not 0 < MIN_NEGATIVE_EXTENT * high < -low:
        return scan, False
    # Without a scale factor, the period is that of the integer type that just holds the values.
    period = float(2 ** np.ceil(np.log2(2 * max(high + 1, -low))))
    if high - low < 0.75 * period:
        period = high - low
    signed = scan.data.astype(np.float32)
    unsigned = np.where(signed < 0, signed + np.float32(period), signed)
    before, after = (_count_edges(data, period / 2) for data in (signed, unsigned))
    if before < MIN_WRAP_EDGE_FRACTION * 3 * signed.size:
        return scan, False
    if after < MAX_REMAINING_EDGES * before:
        return scan.with_data(unsigned), False
    return scan, _is_mostly_positive(signed, period)


def has_unsigned_overflow(scan: Volume, sorted_sample: Array) -> bool:
    """Return whether values wrapped modulo 2ⁿ, which loses information.

    The histogram of such an image ends abruptly at 2ⁿ - 1, without the peak that clipping leaves,
    and its brightest voxels are adjacent to very dark ones.

    Parameters
    ----------
    scan : Volume
        The stored values.
    sorted_sample : (sample_count,)
        A regular sample of its finite values, in ascending order.
    """
    period = 2.0 ** np.ceil(np.log2(max(sorted_sample[-1], 0) + 1))
    threshold = period * (1 - TOP_BIN_WIDTH)
    top = sorted_sample[np.searchsorted(sorted_sample, threshold) :]
    if period < 256 or len(top) <= MIN_TOP_BIN_FRACTION * np.count_nonzero(sorted_sample):
        return False
    mean_count = max(len(top) / (period * TOP_BIN_WIDTH), 1)
    if np.count_nonzero(top == top[-1]) > MAX_PEAK_RATIO * mean_count:
        return False
    is_top = scan.data >= threshold
    is_dark = scan.data < period / 4
    has_dark_neighbour = np.logical_or.reduce(
        [np.roll(is_dark, step, axis) for axis in range(3) for step in (-1, 1)]
    )
    return bool(has_dark_neighbour[is_top].mean() > MIN_TOP_BIN_DARK_NEIGHBOURS)


def _is_mostly_positive(data: Array, period: float) -> bool:
    return bool(np.count_nonzero(data > period / 16) > 3 * np.count_nonzero(data < -period / 16))


def _count_edges(data: Array, min_step: float) -> int:
    """Count the pairs of neighbouring voxels that differ by more than `min_step`."""
    steps = (np.abs(np.diff(data, axis=axis)) for axis in range(3))
    return sum(int(np.count_nonzero(step > min_step)) for step in steps)
