"""A 3D array with its affine; affine transforms; and resampling.

World coordinates are millimetres, RAS: x grows to the person's right, y to the front, z upwards.
"""

import math
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import NDArray
lazy from nibabel import orientations
lazy from scipy import ndimage

from segment.image.kernels import build_gaussian_weights
from segment.threads import list_chunks, map_in_threads

Array = NDArray  # any shape and type; the docstring says which

BAND_ROWS = 32  # of a banded matrix, multiplied at a time
THREAD_VALUES = 1 << 20  # a smaller array is not worth a thread
SAME_GRID_VOXELS = 0.02  # headers that move no corner further than this describe one grid
_CUBE = np.moveaxis(np.indices((2, 2, 2, 1))[:3], 0, -1)


@dataclass(frozen=True, eq=False)
class Volume:
    """`data[i, j, k]` lies at `affine @ (i, j, k, 1)`."""

    data: Array
    affine: Array

    @property
    def shape(self) -> tuple[int, ...]:
        return self.data.shape[:3]

    @property
    def spacing_mm(self) -> Array:
        return np.linalg.norm(self.affine[:3, :3], axis=0)

    @property
    def voxel_ml(self) -> float:
        return abs(float(np.linalg.det(self.affine[:3, :3]))) / 1000

    @cached_property
    def with_gradient(self) -> Array:
        """`data` with a last axis of four: the value, and its gradient along each voxel axis."""
        channels = np.zeros((*self.shape, 4), np.float32)
        channels[..., 0] = self.data
        for axis in range(3):
            before, after = (self.data[slice_axis(axis, s)] for s in (slice(-2), slice(2, None)))
            channels[..., axis + 1][slice_axis(axis, slice(1, -1))] = (after - before) / 2
        return channels

    def with_data(self, data: Array) -> Volume:
        return Volume(data, self.affine)

    def has_same_grid(self, other: Volume) -> bool:
        """Whether the two differ by no more than the rounding in a header."""
        if self.shape != other.shape:
            return False
        corners = np.indices((2, 2, 2)).reshape(3, -1) * (np.array(self.shape)[:, None] - 1)
        transformed = apply_affine(np.linalg.inv(other.affine) @ self.affine, corners)
        return bool(np.abs(transformed - corners).max() < SAME_GRID_VOXELS)

    def to_canonical(self) -> Volume:
        """A view whose axes run nearest to right, front and up. No value is changed."""
        return self.reorient(np.eye(4))

    def reorient(self, affine: Array) -> Volume:
        """A view with its axes swapped and flipped to run as those of `affine` do."""
        rotation = orientations.ornt_transform(
            orientations.io_orientation(self.affine), orientations.io_orientation(affine)
        )
        return Volume(
            orientations.apply_orientation(self.data, rotation),
            self.affine @ orientations.inv_ornt_aff(rotation, self.shape),
        )

    def crop(self, box: tuple[slice, ...]) -> Volume:
        """A view of the slices, each voxel staying where it is in the world."""
        steps = np.diag([*(s.step or 1 for s in box), 1.0])
        steps[:3, 3] = [s.start or 0 for s in box]
        return Volume(self.data[box], self.affine @ steps)

    def average_blocks(self, factors: Array) -> Volume:
        """Means over blocks of `factors` voxels. A last, partial block is left out."""
        data = self.data
        for axis, factor in enumerate(factors):
            end = data.shape[axis] // factor * factor
            parts = [data[slice_axis(axis, slice(i, end, factor))] for i in range(factor)]
            data = parts[0].astype(np.float32, order="K")
            for part in parts[1:]:
                data += part
        data /= np.float32(np.prod(factors))
        steps = np.diag([*factors, 1.0])
        steps[:3, 3] = (np.asarray(factors) - 1) / 2
        return Volume(data, self.affine @ steps)

    def block_any(self, factors: Array) -> Volume:
        """The blocks that hold any voxel of a mask."""
        means = self.average_blocks(factors)
        return means.with_data(means.data > 0)

    def get_block_factors(self, spacing_mm: float) -> Array:
        """The whole numbers of voxels that come nearest to `spacing_mm` along each axis."""
        return np.clip((spacing_mm / self.spacing_mm + 0.45).astype(int), 1, self.shape)

    def downsample(self, spacing_mm: float) -> Volume:
        return self.average_blocks(self.get_block_factors(spacing_mm))

    def smooth(self, sigma_mm: float) -> Volume:
        """Gaussian blur by a matrix product per axis; near a face, over the voxels that exist."""
        sizes = zip(self.shape, self.spacing_mm, strict=True)
        kernels = [build_gaussian_weights(np.arange(n), n, sigma_mm / mm) for n, mm in sizes]
        return self.with_data(apply_separable(self.data, kernels))

    def sample(self, points_mm: Array, outside: float | None = None) -> Array:
        """Values at world points, shaped (3, ...). Beyond the grid: `outside`, or the nearest."""
        axes = np.argsort(-np.abs(np.array(self.data.strides)), kind="stable")  # as in memory
        data = np.ascontiguousarray(self.data.transpose(axes), np.float32)
        to_index, points = np.linalg.inv(self.affine), points_mm.reshape(3, -1)
        values = np.empty(points.shape[1], np.float32)

        def fill(chunk: slice) -> None:
            index = apply_affine(to_index, points[:, chunk])
            sampled = interpolate(data, index[axes])
            if outside is not None:
                sampled[~self.contains_indices(index)] = outside
            values[chunk] = sampled

        map_in_threads(fill, list_chunks(len(values)))
        return values.reshape(points_mm.shape[1:])

    def contains_indices(self, index: Array) -> Array:
        """Whether each fractional voxel index, shaped (3, ...), is in the field of view."""
        inside = [np.abs(i - (n - 1) / 2) <= n / 2 for i, n in zip(index, self.shape, strict=True)]
        return inside[0] & inside[1] & inside[2]

    def resample(self, grid: Volume) -> Volume:
        """The nearest voxel of this volume for each of another's; zero where there is none."""
        to_index = np.linalg.inv(self.affine) @ grid.affine
        return grid.with_data(
            ndimage.affine_transform(
                self.data, to_index, output_shape=grid.shape, order=0, mode="grid-constant"
            )
        )


def interpolate(data: Array, index: Array, table: Array | None = None) -> Array:
    """Interpolate linearly, holding the values of the faces beyond them.

    This is twice as fast as scipy.ndimage, whose import alone would be a tenth of a run.

    Parameters
    ----------
    data : (x, y, z) or (x, y, z, channel)
        In C order.
    index : (3, n)
        Fractional voxel indices.
    table : (row, channel), optional
        If given, `data` holds rows of this table, and their values are interpolated.

    Examples
    --------
    >>> interpolate(np.arange(8.0).reshape(2, 2, 2), np.array([[0.5], [0], [9]]))
    array([3.])
    """
    index = np.clip(index, 0, (np.array(data.shape[:3])[:, None] - 1).astype(index.dtype))
    corner = np.floor(index)
    strides = np.array([data.shape[1] * data.shape[2], data.shape[2], 1])
    x, y, z = corner.astype(np.intp)
    flat_index = _CUBE @ strides + (x * strides[0] + y * strides[1] + z)
    cube = data.reshape(-1, *data.shape[3:]).take(flat_index, axis=0, mode="clip")
    cube = cube if table is None else table.take(cube, axis=0)
    channels = cube.shape[4:]
    for weight in (index - corner).astype(np.float32, copy=False):
        low, cube = cube
        cube -= low
        cube *= weight[:, None].repeat(channels, axis=1) if channels else weight
        cube += low
    return cube


def slice_axis(axis: int, part: slice) -> tuple[slice, ...]:
    """The index that takes `part` of one axis and all of the others."""
    return (*[slice(None)] * axis, part)


def apply_affine(affine: Array, points: Array) -> Array:
    """Apply a 4 x 4 affine to points shaped (3, ...). Single precision stays single.

    >>> apply_affine(np.diag([2.0, 2, 2, 1]), np.array([1, 2, 3]))
    array([2., 4., 6.])
    """
    affine = affine.astype(np.float32) if points.dtype == np.float32 else affine
    transformed = affine[:3, :3] @ points.reshape(3, -1)
    transformed += affine[:3, 3:]
    return transformed.reshape(points.shape)


def apply_separable(data: Array, matrices: list[Array]) -> Array:
    """Multiply each axis of a 3D array by its own matrix.

    Parameters
    ----------
    data : (x, y, z)
    matrices : three of (new length, old length)
        Zeros outside a band cost nothing, and a matrix that only shifts is a copy.

    Returns
    -------
    A new float32 array in C order.
    """
    result = np.ascontiguousarray(data, np.float32)
    sources, targets = [slice(None)] * 3, [slice(None)] * 3
    # Axes that shrink go first, so that the others have less to do.
    for axis in np.argsort([len(m) / m.shape[1] for m in matrices], kind="stable"):
        matrix = matrices[axis].astype(np.float32)
        row, column = np.unravel_index(matrix.argmax(), matrix.shape)
        if np.array_equal(matrix, np.eye(len(matrix), matrix.shape[1], column - row)):
            count = min(len(matrix) - row, matrix.shape[1] - column)
            targets[axis], sources[axis] = slice(row, row + count), slice(column, column + count)
        else:
            result = _multiply_axis(result, matrix, axis)
    if result is not data and targets == [slice(None)] * 3:
        return result
    shifted = np.zeros([len(matrix) for matrix in matrices], np.float32)
    shifted[tuple(targets)] = result[tuple(sources)]
    return shifted


def _multiply_axis(data: Array, matrix: Array, axis: int) -> Array:
    shape = (*data.shape[:axis], len(matrix), *data.shape[axis + 1 :])
    source = data.reshape(math.prod(shape[:axis]), data.shape[axis], -1)
    target = np.empty((len(source), len(matrix), source.shape[2]), np.float32)
    is_banded = np.count_nonzero(matrix) < matrix.size / 4
    bands = []
    for rows in list_chunks(len(matrix), BAND_ROWS if is_banded else len(matrix)):
        used = np.flatnonzero(matrix[rows].any(axis=0))
        bands.append((rows, slice(used[0], used[-1] + 1) if len(used) else slice(1)))

    def multiply(part: slice) -> None:
        index = (..., part) if axis == 0 else (part,)
        inputs, outputs = source[index], target[index]
        for rows, columns in bands:
            if axis == 2:
                np.matmul(inputs[:, columns, 0], matrix[rows, columns].T, out=outputs[:, rows, 0])
            else:
                np.matmul(matrix[rows, columns], inputs[:, columns], out=outputs[:, rows])

    length = source.shape[2 if axis == 0 else 0]
    width = math.ceil(length / math.ceil(max(source.size, target.size) / THREAD_VALUES))
    map_in_threads(multiply, list_chunks(length, width))
    return target.reshape(shape)


def build_linear_weights(positions: Array, n: int) -> Array:
    """The matrix that interpolates `n` samples at fractional `positions`, held at the ends.

    >>> build_linear_weights(np.array([0.25, 7]), 2)
    array([[0.75, 0.25],
           [0.  , 1.  ]])
    """
    return np.maximum(1 - np.abs(np.clip(positions, 0, n - 1)[:, None] - np.arange(n)), 0)


def upsample(coarse: Volume, grid: Volume) -> Array:
    """Linear interpolation onto a grid whose axes are parallel to those of `coarse`."""
    to_coarse = np.linalg.inv(coarse.affine) @ grid.affine
    weights = [
        build_linear_weights(np.arange(n) * to_coarse[axis, axis] + to_coarse[axis, 3], old)
        for axis, (n, old) in enumerate(zip(grid.shape, coarse.shape, strict=True))
    ]
    return apply_separable(coarse.data, weights)


def find_bounding_box(mask: Array, margin: Array | int = 0) -> tuple[slice, ...]:
    """The smallest slices that hold a mask that is not empty, widened within the grid."""
    plane = np.asarray(mask.any(axis=0))
    used = [mask.any(axis=(1, 2)), plane.any(axis=1), plane.any(axis=0)]
    return tuple(
        slice(max(int(i[0] - extra), 0), min(int(i[-1] + 1 + extra), n))
        for i, extra, n in zip(
            map(np.flatnonzero, used), np.broadcast_to(margin, 3), mask.shape, strict=True
        )
    )


def build_rotation(degrees: Array | tuple[float, float, float]) -> Array:
    """The 4 x 4 rotation about x (pitch), then y (roll), then z (yaw).

    >>> apply_affine(build_rotation((0, 0, 90)), np.array([1.0, 0, 0])).round()
    array([0., 1., 0.])
    """
    result = np.eye(4)
    for axis, angle in enumerate(np.radians(degrees)):
        rotation, a, b = np.eye(4), (axis + 1) % 3, (axis + 2) % 3
        rotation[a, a] = rotation[b, b] = np.cos(angle)
        rotation[b, a], rotation[a, b] = np.sin(angle), -np.sin(angle)
        result = rotation @ result
    return result


def build_translation(shift_mm: Array) -> Array:
    result = np.eye(4)
    result[:3, 3] = shift_mm
    return result
