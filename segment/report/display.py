"""The defaced, cropped, 8-bit volume from which every picture of a scan is drawn.

Its voxels are voxels of the scan, without interpolation, so labels and intensities correspond
exactly. Arrays are indexed (superior, anterior, right).
"""

from dataclasses import dataclass
from functools import cache

import numpy as np

from segment.image.morphology import dilate_by_ball
from segment.image.volume import Array, Volume, apply_affine, build_translation, find_bounding_box
from segment.io.results import require_images
from segment.registration.atlas import get_atlas_icv_mask
from segment.results import Result

# Intensities are kept up to this distance from the mask: enough skull to judge the outline, but
# no skin. The narrow margin applies near the orbits and the forehead.
MARGIN_MM, NEAR_FACE_MARGIN_MM = 6.0, 2.0
# The zones are constant over blocks of this size. A mask that leaks into the face is outlined in
# these blocks, which shows the whole leak but not the shape of the face.
BLOCK_MM = 6.0
FAR_FROM_FACE, NEAR_FACE, FACE = range(3)
# The mean intracranial mask is dilated by about 9 mm (1.5 sigma) by smoothing and thresholding.
DILATION_SIGMA_MM, DILATION_THRESHOLD = 6.0, 0.06
# Posterior and superior limits of the mean intracranial mask, in atlas coordinates. Without a
# registration, the atlas is aligned with those of the scan's mask.
ATLAS_BACK_MM, ATLAS_TOP_MM = -110.0, 88.0
MAX_ICV_ML = 2300.0  # above any adult's; a mask of the whole head exceeds 3000 ml
WINDOW_QUANTILE, WINDOW_HEADROOM = 0.995, 1.1  # of the intensities in the mask: displayed as white


@dataclass(frozen=True, eq=False)
class DisplayVolume:
    """A scan as reports show it.

    Attributes
    ----------
    intensity : (nz, ny, nx) uint8
        Zero wherever `visible` is False.
    visible : (nz, ny, nx) bool
        The mask and its margin, without the face.
    mask : (nz, ny, nx) bool
        The measured voxels outside the face.
    face_leak : (nz, ny, nx) bool
        The blocks of the face that contain measured voxels.
    tissues : (nz, ny, nx) uint8
        `Images.tissues`.
    indices
        For each array axis, the indices into the scan in RAS orientation.
    affine : (4, 4)
        From array indices to world coordinates in mm, exact to half a voxel of the scan.
    """

    intensity: Array
    visible: Array
    mask: Array
    face_leak: Array
    tissues: Array
    indices: tuple[Array, ...]
    affine: Array

    @property
    def spacing_mm(self) -> Array:
        return np.linalg.norm(self.affine[:3, :3], axis=0)

    def extract(self, volume: Volume, stride: int = 1) -> Array:
        """Return every `stride`-th displayed voxel of a volume on the scan's grid."""
        return _take_voxels(volume, tuple(index[::stride] for index in self.indices))


def build_display_volume(result: Result, min_spacing_mm: float) -> DisplayVolume:
    """Crop, subsample, window and deface the scan of a result.

    Parameters
    ----------
    result
        A result with images.
    min_spacing_mm
        Axes with finer voxels are subsampled to this spacing.
    """
    images = require_images(result)
    indices, affine = _select_voxels(images.cavity.to_canonical(), min_spacing_mm)
    spacing_mm = np.linalg.norm(affine[:3, :3], axis=0)
    full_mask = _take_voxels(images.cavity, indices) > 0

    block_shape = np.maximum(np.round(BLOCK_MM / spacing_mm), 1).astype(int)
    blocks = Volume(_pad_to_multiple(full_mask, block_shape), affine).block_any(block_shape)
    block_zones = _locate_face(result, blocks)
    zones = _expand_blocks(block_zones, block_shape, full_mask.shape)
    mask = full_mask & (zones != FACE)
    visible = dilate_by_ball(mask, spacing_mm, MARGIN_MM) & (zones == FAR_FROM_FACE)
    visible |= dilate_by_ball(mask, spacing_mm, NEAR_FACE_MARGIN_MM) & (zones == NEAR_FACE)
    face_leak = _expand_blocks(blocks.data & (block_zones == FACE), block_shape, mask.shape)

    scan = _take_voxels(images.scan, indices)
    scale = 255 / _compute_window(scan[::3, ::3, ::3][mask[::3, ::3, ::3]])
    scaled = np.multiply(scan, scale, dtype=np.float32)
    intensity = np.fmin(np.fmax(scaled, 0, out=scaled), 255, out=scaled).astype(np.uint8)
    tissues = _take_voxels(images.tissues, indices).astype(np.uint8, copy=False)
    return DisplayVolume(intensity * visible, visible, mask, face_leak, tissues, indices, affine)


def _select_voxels(mask: Volume, min_spacing_mm: float) -> tuple[tuple[Array, ...], Array]:
    """Return `DisplayVolume.indices` and `.affine` for a mask in RAS orientation."""
    box = find_bounding_box(mask.data, np.ceil(MARGIN_MM / mask.spacing_mm).astype(int))
    steps = np.maximum((min_spacing_mm / mask.spacing_mm).round(2), 1)
    indices = [
        np.arange(axis.start, axis.stop - 0.5, step).round().astype(int)
        for axis, step in zip(box, steps, strict=True)
    ]
    to_scan_indices = build_translation(np.array([axis.start for axis in box]))
    affine = mask.affine @ to_scan_indices @ np.diag([*steps, 1])
    return tuple(indices[::-1]), affine[:, [2, 1, 0, 3]]


def _take_voxels(volume: Volume, indices: tuple[Array, ...]) -> Array:
    """Compute `data[np.ix_(*indices)]`, by slicing where indices are evenly spaced."""
    data = volume.to_canonical().data.T
    for axis in np.argsort([-abs(n) for n in data.strides]):  # memory order copies long runs
        index, steps = indices[axis], np.unique(np.diff(indices[axis]))
        selection = slice(index[0], index[-1] + 1, steps[0]) if len(steps) == 1 else index
        data = data[(slice(None),) * axis + (selection,)]
    return np.ascontiguousarray(data)


def _expand_blocks(blocks: Array, block_shape: Array, shape: tuple[int, ...]) -> Array:
    for axis in (2, 1, 0):
        blocks = blocks.take(np.arange(shape[axis]) // block_shape[axis], axis)
    return blocks


def _pad_to_multiple(data: Array, block_shape: Array) -> Array:
    return np.pad(data, [(0, -n % k) for n, k in zip(data.shape, block_shape, strict=True)])


def _compute_window(values: Array) -> float:
    finite = values[np.isfinite(values)].astype(float)
    maximum = WINDOW_HEADROOM * float(np.quantile(finite, WINDOW_QUANTILE)) if finite.size else 0
    return maximum if maximum > 0 else 1.0


def _locate_face(result: Result, mask: Volume) -> Array:
    """Return the zone of each block of a downsampled mask."""
    if "registration" in result.quality:
        zones = _classify_face_zones(mask, np.array(result.model["atlas_to_scan"]))
        if result.settings.get("mask_source") == "automatic":  # it ends at the inner table
            zones[mask.data & (zones == FACE)] = NEAR_FACE
        return zones
    images = require_images(result)
    if np.count_nonzero(images.cavity.data) * images.cavity.voxel_ml > MAX_ICV_ML:
        return np.full(mask.shape, FACE, np.uint8)  # it includes the face, at an unknown position
    x, y, z = apply_affine(mask.affine, np.array(np.nonzero(mask.data), float))
    offset_mm = np.array([x.mean(), y.min() - ATLAS_BACK_MM, z.max() - ATLAS_TOP_MM])
    return _classify_face_zones(mask, build_translation(offset_mm))


def _classify_face_zones(grid: Volume, atlas_to_scan: Array) -> Array:
    """Label each voxel of `grid` as FAR_FROM_FACE, NEAR_FACE or FACE by its atlas coordinates."""
    to_atlas = np.linalg.inv(atlas_to_scan) @ grid.affine
    _, y, z = atlas_mm = apply_affine(to_atlas, np.indices(grid.shape, np.float32))
    is_extracranial = _get_smoothed_atlas_mask().sample(atlas_mm, outside=0) < DILATION_THRESHOLD
    # Planes in ICBM 2009a mm, read from the template: the skull base, forehead and orbits.
    is_near = (z < -55) | (y > 60) | ((y > -25) & (z < 5))
    is_face = ((y > 36) & (z < -38)) | ((y > 0) & (z < -62))
    is_face |= is_extracranial & ((y > 20) | (z < 0))  # with the forehead and the ears
    return np.where(is_face, FACE, is_near * NEAR_FACE).astype(np.uint8)


@cache
def _get_smoothed_atlas_mask() -> Volume:
    return get_atlas_icv_mask().downsample(4).smooth(DILATION_SIGMA_MM)
