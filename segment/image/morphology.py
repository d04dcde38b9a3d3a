"""Dilation and erosion. Importing scipy.ndimage for them would add a tenth to a run."""

import math

import numpy as np

from segment.image.volume import Array, slice_axis


def reduce_neighbours(
    values: Array, operation: np.ufunc, axes: tuple[int, ...] = (0, 1, 2)
) -> Array:
    """Combine each voxel with its two neighbours along each of `axes`, as by `np.maximum`."""
    result = values.copy(order="K")
    for axis in axes:
        before, after = slice_axis(axis, slice(-1)), slice_axis(axis, slice(1, None))
        operation(result[before], values[after], out=result[before])
        operation(result[after], values[before], out=result[after])
    return result


def dilate_mask(mask: Array) -> Array:
    """Dilate a 3D boolean mask by a 3 x 3 x 3 cube."""
    for axis in range(3):
        mask = reduce_neighbours(mask, np.logical_or, (axis,))
    return mask


def dilate_by_ball(mask: Array, spacing_mm: Array, radius_mm: float) -> Array:
    """Dilate a 3D mask by a ball. It shifts rows that are packed as bits.

    >>> int(dilate_by_ball(np.pad(np.ones((1, 1, 1), bool), 2), np.ones(3), 1.0).sum())
    7
    """
    dz, dy, dx = spacing_mm
    nz, ny, nx = mask.shape
    rz, ry, rx = (int(radius_mm / step) for step in spacing_mm)
    widened, packed_rows = mask.copy(), [np.packbits(mask, axis=2)]
    for shift in range(1, rx + 1):
        widened[..., shift:] |= mask[..., :-shift]
        widened[..., :-shift] |= mask[..., shift:]
        packed_rows.append(np.packbits(widened, axis=2))
    dilated = np.zeros((nz + 2 * rz, ny + 2 * ry, packed_rows[0].shape[2]), np.uint8)
    for z, y in np.ndindex(2 * rz + 1, 2 * ry + 1):
        squared_mm = radius_mm**2 - ((z - rz) * dz) ** 2 - ((y - ry) * dy) ** 2
        if squared_mm >= 0:
            dilated[z : z + nz, y : y + ny] |= packed_rows[int(math.sqrt(squared_mm) / dx)]
    return np.unpackbits(dilated[rz : rz + nz, ry : ry + ny], axis=2, count=nx).view(bool)
