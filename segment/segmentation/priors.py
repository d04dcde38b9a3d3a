"""Anatomical priors: the U-Net's prediction, brought to the scan's voxels."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from segment.image.kernels import build_box_weights, build_cubic_weights
from segment.image.volume import (
    Array,
    Volume,
    apply_separable,
    build_translation,
    slice_axis,
    upsample,
)
from segment.segmentation import classes, encoding
from segment.segmentation.classes import CSF, LESION, OTHER, WM
from segment.segmentation.unet import Prediction, SparseGrid, load_weights, run_unet
from segment.segmentation.ventricles import extend_ventricles
from segment.segmentation.voxels import MaskedVoxels
from segment.threads import map_in_threads, run_concurrently

GRID_STEP_MM = 2**encoding.LEVEL_COUNT
REFERENCE_BLOCK = np.full(3, 8)  # voxels of 1 mm, in which the local mean is smoothed
SPACING_DECIMALS = 4  # headers round 1 mm to 0.99999
MIN_PRIOR = 1e-6  # no class is impossible anywhere
PINHOLE_COVERAGE = 36  # of 64: beside a flat edge, a voxel has 16 to 28 from the mask


@dataclass(frozen=True, eq=False)
class Cells:
    """The prediction on cells of 2 mm. The last axis of its arrays is the cell's row."""

    rows: Volume  # the row of each cell; row 0 is empty
    indices: Array  # (3, row): each row's cell
    fractions: Array  # (class, row): of the cell, within the mask
    structure_shares: Array  # (structure, row): of the structure's tissue
    is_right: Array
    is_infratentorial: Array

    @cached_property
    def tissue_fractions(self) -> Array:
        """CSF, GM and WM by row, with lesions counted as white matter."""
        fractions = self.fractions[:OTHER].copy()
        fractions[WM] += self.fractions[LESION]
        return fractions

    @cached_property
    def structure_fractions(self) -> Array:
        return self.structure_shares * self.tissue_fractions[list(classes.STRUCTURE_TISSUES)]

    def unmask(self, values: Array) -> Volume:
        """Put a value per row on the grid."""
        return self.rows.with_data(values.take(self.rows.data))


@dataclass(frozen=True, eq=False)
class Priors:
    """What anatomy says of each voxel of a `MaskedVoxels`."""

    fractions: Array  # (class, voxel): expected fractions, which sum to 1
    cells: Cells
    voxel_cells: Array  # each voxel's nearest cell, into the flattened grid of cells

    @cached_property
    def voxel_rows(self) -> Array:
        return self.cells.rows.data.take(self.voxel_cells)


def predict_priors(
    image: Array, voxels: MaskedVoxels, is_valid: Array, contrast: Array | None = None
) -> Priors:
    """Run the U-Net on a scan of any contrast and resolution.

    Parameters
    ----------
    image : (x, y, z)
        The scan in the box of `voxels`. Its bias field need not be corrected.
    voxels
        The intracranial mask. The network sees nothing outside it.
    is_valid : (x, y, z)
        The voxels of the mask that have a value. Isolated gaps in it are filled.
    contrast : (1, 3), optional
        The codes of `encoding.encode_contrast`. By default the network estimates them, roughly.
    """
    scan, mask = _fill_pinholes(voxels.mask.with_data(image), is_valid)
    axes = [
        _Axis.from_box(box, mm)
        for box, mm in zip(voxels.box, scan.spacing_mm.round(SPACING_DECIMALS), strict=True)
    ]
    matrices = [axis.build_interpolation() for axis in axes]
    resampled, inside = map_in_threads(
        lambda data: apply_separable(data, matrices), [scan.data * mask, mask]
    )
    to_box = build_translation(np.array([axis.grid_positions[0] for axis in axes]))
    grid = Volume(resampled, scan.affine @ to_box @ np.diag([*(1 / a.spacing_mm for a in axes), 1]))
    resampled /= _compute_reference_intensity(grid, inside)
    grid_to_atlas = np.linalg.inv(voxels.atlas_to_scan) @ grid.affine
    sparse, prediction = run_unet(resampled, inside, grid_to_atlas, load_weights(), contrast)
    x, y, z = (axis.find_nearest_cells() for axis in axes)
    _, y_count, z_count = sparse.rows.shape
    fractions, cells = run_concurrently(
        lambda: _average_into_voxels(sparse, prediction, axes, voxels),
        lambda: _build_cells(sparse, prediction, grid, mask, axes),
    )
    return Priors(
        fractions=fractions,
        cells=cells,
        voxel_cells=np.add.outer(np.add.outer(x * y_count, y) * z_count, z)[voxels.mask.data],
    )


@dataclass(frozen=True)
class _Axis:
    """One axis of the scan's box and of the network's 1 mm grid, in mm from the scan's edge.

    The grid is tied to the scan and not to the mask, so that a changed outline cannot shift it.
    """

    box: slice
    spacing_mm: float
    start_mm: int
    length: int

    @classmethod
    def from_box(cls, box: slice, spacing_mm: float) -> _Axis:
        start = int(box.start * spacing_mm // GRID_STEP_MM)
        stop = int(np.ceil(box.stop * spacing_mm / GRID_STEP_MM))
        return cls(box, spacing_mm, start * GRID_STEP_MM, (stop - start) * GRID_STEP_MM)

    @property
    def grid_positions(self) -> Array:
        """The centres of the grid's voxels, as indices of the box."""
        centres_mm = self.start_mm + np.arange(self.length) + 0.5
        return centres_mm / self.spacing_mm - 0.5 - self.box.start

    @property
    def voxel_positions(self) -> Array:
        """The centres of the box's voxels, as indices of the grid."""
        centres_mm = (np.arange(self.box.start, self.box.stop) + 0.5) * self.spacing_mm
        return centres_mm - self.start_mm - 0.5

    def build_interpolation(self) -> Array:
        voxel_count = self.box.stop - self.box.start
        return build_cubic_weights(self.grid_positions, voxel_count, max(1, 1 / self.spacing_mm))

    def build_average(self, min_width_mm: float = 0) -> Array:
        width = max(self.spacing_mm, min_width_mm)
        return build_box_weights(self.voxel_positions, self.length, width)

    def find_nearest_cells(self) -> Array:
        return ((self.voxel_positions + 0.5) // 2).astype(np.int32)


def _fill_pinholes(scan: Volume, is_valid: Array) -> tuple[Volume, Array]:
    """Close the gaps that vessels or NaN leave in a mask, which would look like its edge."""
    coverage = is_valid.view(np.uint8)
    for axis in range(3):  # weights of 1, 2 and 1 along each axis
        before, after = slice_axis(axis, slice(-1)), slice_axis(axis, slice(1, None))
        summed = coverage + coverage
        summed[before] += coverage[after]
        summed[after] += coverage[before]
        coverage = summed
    pinholes = (coverage >= PINHOLE_COVERAGE) & ~is_valid
    if not pinholes.any():
        return scan, is_valid
    data, indices = scan.data * is_valid, np.flatnonzero(pinholes)
    neighbours = indices + np.outer([-1, 1], is_valid.strides).reshape(-1, 1)
    counts = is_valid.take(neighbours, mode="clip").sum(axis=0)
    np.put(data, indices, data.take(neighbours, mode="clip").sum(axis=0) / np.maximum(counts, 1))
    return scan.with_data(data), is_valid | pinholes


def _compute_reference_intensity(grid: Volume, inside: Array) -> Array:
    total, count = (
        grid.with_data(data).average_blocks(REFERENCE_BLOCK).smooth(encoding.REFERENCE_SIGMA_MM)
        for data in (grid.data, inside)
    )
    floor = 1e-6 * float(total.data.max())
    return upsample(total.with_data((total.data.clip(0) + floor) / (count.data + 1e-6)), grid)


def _average_into_voxels(
    sparse: SparseGrid, prediction: Prediction, axes: list[_Axis], voxels: MaskedVoxels
) -> Array:
    """Average the 1 mm fractions over each of the scan's voxels, as the scanner averaged signal."""
    shape = tuple(axis.length for axis in axes)
    # Of each voxel of the grid, the flat index into (8, row). Row 0 is zero.
    corners = len(sparse.is_active) * np.arange(8).reshape(2, 1, 2, 1, 2)
    sources = (sparse.rows[:, None, :, None, :, None] + corners).reshape(shape)
    matrices = [axis.build_average(min_width_mm=1) for axis in axes]
    fractions = np.empty((len(classes.CLASSES), len(voxels)), np.float32)
    is_aligned = all(axis.spacing_mm == 1 for axis in axes)
    if is_aligned:
        sources = sources[
            tuple(slice(a.box.start - a.start_mm, a.box.stop - a.start_mm) for a in axes)
        ][voxels.mask.data]

    def average_class(index: int) -> None:
        values = prediction.fractions[index].take(sources, mode="clip")
        if not is_aligned:
            values = apply_separable(values, matrices).take(voxels.indices)
        fractions[index] = values

    map_in_threads(average_class, range(len(fractions)))
    fractions[OTHER] += np.sqrt(MIN_PRIOR) * (fractions.sum(axis=0) == 0)
    fractions += MIN_PRIOR
    fractions /= fractions.sum(axis=0)
    return fractions


def _build_cells(
    sparse: SparseGrid, prediction: Prediction, grid: Volume, mask: Array, axes: list[_Axis]
) -> Cells:
    overlaps = [axis.build_average().T * axis.spacing_mm for axis in axes]
    inside = apply_separable(mask, overlaps).take(sparse.get_corner_indices(grid.shape).T)
    cell_to_grid = build_translation(np.full(3, 0.5)) @ np.diag([2, 2, 2, 1])
    cells = Cells(
        rows=Volume(sparse.rows, grid.affine @ cell_to_grid),
        indices=sparse.indices,
        fractions=np.einsum("kvr,vr->kr", prediction.fractions, inside / 8),
        structure_shares=prediction.structure_shares,
        is_right=prediction.is_right,
        is_infratentorial=prediction.is_infratentorial,
    )
    return _complete_ventricles(cells)


def _complete_ventricles(cells: Cells) -> Cells:
    shares, lateral = cells.structure_shares.copy(), classes.STRUCTURES.index("lateral_ventricle")
    csf = cells.unmask(cells.fractions[CSF]).data
    seeds = cells.unmask(shares[lateral : lateral + 2].sum(axis=0)).data  # with the temporal horn
    is_inside = cells.unmask(cells.fractions.sum(axis=0) > 0.5).data
    moved = shares[0] * extend_ventricles(csf, seeds, is_inside)[tuple(cells.indices)]
    shares[0] -= moved
    shares[lateral] += moved
    return replace(cells, structure_shares=shares)
