"""The voxels of the intracranial mask, on the scan's own grid."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from segment.image.volume import Array, Volume, find_bounding_box, slice_axis
from segment.threads import map_in_threads

# 2**16 divided by powers of the root of x**4 = x + 1, which give a low-discrepancy lattice.
LATTICE_STEPS = (53685, 43977, 36025)
MARGIN_VOXELS = 2
MIN_RUN_LENGTH = 6  # on average, for summing runs to be faster than one bincount


@dataclass(frozen=True, eq=False)
class MaskedVoxels:
    """A box around the mask, with its axes in the order and direction of the atlas's.

    Every per-voxel array of the segmentation follows `indices`.
    """

    mask: Volume  # bool, in C order
    indices: Array  # of the mask's voxels, into the flattened box
    box: tuple[slice, ...]  # in the reoriented scan
    atlas_to_scan: Array
    scan_grid: Volume  # the mask before it was cropped

    @classmethod
    def from_mask(cls, mask: Volume, atlas_to_scan: Array) -> MaskedVoxels:
        upright = _reorient(mask, atlas_to_scan)
        box = find_bounding_box(upright.data, MARGIN_VOXELS)
        cropped = upright.crop(box)
        cropped = cropped.with_data(np.ascontiguousarray(cropped.data))
        return cls(cropped, np.flatnonzero(cropped.data), box, atlas_to_scan, mask)

    def __len__(self) -> int:
        return len(self.indices)

    def select_part(self, mask: Array) -> tuple[MaskedVoxels, tuple[slice, ...]]:
        """Select part of the mask, and return it with its own box within this one."""
        box = find_bounding_box(mask, MARGIN_VOXELS)
        cropped = self.mask.crop(box).with_data(np.ascontiguousarray(mask[box]))
        in_scan = tuple(
            slice(outer.start + inner.start, outer.start + inner.stop)
            for outer, inner in zip(self.box, box, strict=True)
        )
        return replace(self, mask=cropped, indices=np.flatnonzero(cropped.data), box=in_scan), box

    def crop(self, volume: Volume) -> Array:
        """Copy the box, in C order, from a volume on the scan's grid in any voxel order."""
        return np.array(_reorient(volume, self.atlas_to_scan).data[self.box], order="C")

    def unmask(self, values: Array) -> Volume:
        """Put per-voxel values in the box, with zero outside the mask."""
        data = np.zeros(self.mask.shape, values.dtype)
        data[self.mask.data] = values
        return self.mask.with_data(data)

    def get_file_indices(self, original: Volume) -> Array:
        """Get each voxel's index into a Fortran-ordered array on the grid of `original`."""
        to_file = np.rint(np.linalg.inv(original.affine) @ self.mask.affine).astype(np.intp)
        *steps, offset = np.cumprod([1, *original.shape[:2]]) @ to_file[:3]
        x, y, z = (step * np.arange(n) for step, n in zip(steps, self.mask.shape, strict=True))
        return np.add.outer(np.add.outer(x + offset, y), z).take(self.indices)

    def get_positions(self, selection: Array | slice) -> Array:
        """Get (3, n) indices in the box of the selected voxels."""
        selected = self.indices[selection]
        positions = np.unravel_index(selected, self.mask.shape)
        return np.array(positions)

    def select_sample(self, sample_count: int) -> Array:
        """Select about `sample_count` evenly spread voxels, whatever the mask's exact outline."""
        return np.flatnonzero(self._ranks < 2**16 * sample_count // len(self) + 1)

    @cached_property
    def faces(self) -> list[tuple[Array, Array]]:
        """The mask's faces across each axis: the voxel inside, and the box's flat index outside."""
        mask, faces = self.mask.data, []
        for axis in range(3):
            stride = mask.strides[axis] // mask.itemsize
            changes = np.zeros_like(mask)
            before, after = slice_axis(axis, slice(-1)), slice_axis(axis, slice(1, None))
            np.not_equal(mask[before], mask[after], out=changes[before])
            first = np.flatnonzero(changes)
            is_inside = mask.take(first)
            inside = np.searchsorted(self.indices, first + stride * ~is_inside)
            faces.append((inside, first + stride * is_inside))
        return faces

    @cached_property
    def _ranks(self) -> Array:
        x, y, z = (
            (np.arange(axis.start, axis.stop) * step).astype(np.uint16)
            for axis, step in zip(self.box, LATTICE_STEPS, strict=True)
        )
        return np.add.outer(np.add.outer(x, y), z)[self.mask.data]


def renumber_labels(labels: Array) -> tuple[Array, Array]:
    """Number the int16 labels that occur from 0, and return the old label of each new one.

    >>> [part.tolist() for part in renumber_labels(np.array([7, 2, 7], np.int16))]
    [[1, 0, 1], [2, 7]]
    """
    is_used = np.zeros(int(labels.max()) + 1, bool)
    is_used[labels] = True
    return (np.cumsum(is_used) - 1).astype(np.int16).take(labels), np.flatnonzero(is_used)


def sum_by_label(labels: Array, label_count: int, values: Iterable[Array]) -> Array:
    """Sum each row of `values`, shaped (quantity, voxel), into (label, quantity).

    Where neighbours mostly share a label, each run of equal labels is summed first.

    >>> sum_by_label(np.array([0, 0, 2, 0]), 3, np.array([[1, 2, 4, 8]])).ravel()
    array([11.,  0.,  4.])
    """
    is_start = np.r_[True, labels[1:] != labels[:-1]]
    if np.count_nonzero(is_start) * MIN_RUN_LENGTH < len(labels):
        starts = np.flatnonzero(is_start)
        labels, values = (
            labels[starts],
            map_in_threads(lambda v: np.add.reduceat(v, starts), values),
        )
    indices = labels.astype(np.intp, copy=False)
    return np.array(map_in_threads(lambda row: np.bincount(indices, row, label_count), values)).T


def _reorient(volume: Volume, atlas_to_scan: Array) -> Volume:
    in_atlas = Volume(volume.data, np.linalg.inv(atlas_to_scan) @ volume.affine).to_canonical()
    return Volume(in_atlas.data, atlas_to_scan @ in_atlas.affine)
