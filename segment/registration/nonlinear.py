"""Nonlinear registration of tissue fractions to ICBM 2009a, by multichannel greedy demons.

Fractions look the same in every contrast. The iteration counts are fixed and every step is a
continuous function of the input, so a small change of the scan gives a small change of the warp.
"""

from dataclasses import dataclass
from functools import cache

import numpy as np

from segment.image.volume import (
    Array,
    Volume,
    apply_affine,
    apply_separable,
    build_translation,
    interpolate,
    slice_axis,
    upsample,
)
from segment.registration.atlas import load_atlas_array
from segment.threads import CHUNK_LENGTH, list_chunks, map_in_threads

TEMPLATE_GRID = Volume(
    np.empty((81, 101, 85), bool),
    build_translation(np.array([-80.0, -116.0, -76.0])) @ np.diag([2.0, 2, 2, 1]),
)
INVERSE_TOLERANCE_MM = 0.05
MAX_INVERSE_ITERATIONS = 40
MIN_JACOBIAN = 0.02  # 250 ml of ventricles map to the template's at about 0.1
MAX_STEP_VOXELS = 1.0  # bound on one update, before it is smoothed
# These three and the levels were set on training label maps, by overlap with the template.
GRADIENT_FLOOR = 0.01  # squared fraction per voxel: flatter regions follow their neighbours
VENTRICLE_WEIGHT = 0.7  # contrast of the ventricles' channel, where GM against WM is 1
VENTRICLE_GAIN = 2.0  # slope of that channel at zero, per unit of stride


@dataclass(frozen=True)
class Level:
    """One level of the pyramid. Widths are standard deviations in its own voxels."""

    stride: int  # voxels of TEMPLATE_GRID per voxel
    iteration_count: int
    update_sigma: float  # fluid-like regularization
    field_sigma: float  # diffusion-like regularization


QUICK_LEVELS = (Level(4, 10, 1.5, 0.5), Level(2, 5, 1.5, 0.7))
FINE_LEVELS = (Level(2, 10, 1.2, 0.7), Level(1, 5, 1.5, 1.0))


@dataclass(frozen=True, eq=False)
class Warp:
    """The mapping `mni = p + displacement(p)`, where `p = inverse(atlas_to_scan) @ scan`."""

    atlas_to_scan: Array  # 4 x 4
    displacement: Volume  # (x, y, z, 3) float32 in mm, constant beyond its grid

    def map_to_mni(self, scan_mm: Array) -> Array:
        """Map points of shape (3, ...) from the scan's world to MNI space, in mm."""
        points = apply_affine(np.linalg.inv(self.atlas_to_scan), scan_mm)
        return points + sample_channels(self.displacement, points)

    def map_to_scan(self, mni_mm: Array, initial_mm: Array | None = None) -> Array:
        """Map points of shape (3, ...) from MNI space to the scan's world, by Newton's method.

        `initial_mm` is a first estimate of the result; by default, that of the affine alone.
        """
        gradient = compute_gradient(np.moveaxis(self.displacement.data, -1, 0))
        step_mm = float(self.displacement.spacing_mm[0])
        jacobian = gradient.transpose(2, 3, 4, 1, 0) / step_mm + np.eye(3, dtype=np.float32)
        jacobian_field = self.displacement.with_data(jacobian.reshape(*jacobian.shape[:3], 9))
        targets = mni_mm.reshape(3, -1)
        points, active = targets.copy(), np.arange(targets.shape[1])
        if initial_mm is not None:
            points = apply_affine(np.linalg.inv(self.atlas_to_scan), initial_mm.reshape(3, -1))
        for iteration in range(MAX_INVERSE_ITERATIONS):
            current = points[:, active]
            residual = targets[:, active] - current - sample_channels(self.displacement, current)
            unconverged = np.abs(residual).max(axis=0) > INVERSE_TOLERANCE_MM
            active, current = active[unconverged], current[:, unconverged]
            if not active.size:
                break
            rows = sample_channels(jacobian_field, current).reshape(3, 3, -1)
            step = _solve_linear(rows, residual[:, unconverged])
            step /= np.maximum(np.linalg.norm(step, axis=0) / (2 * step_mm), 1)
            # The interpolated Jacobian is approximate: later steps are damped against cycles.
            points[:, active] = current + (step if iteration < 6 else step / 2)
        return apply_affine(self.atlas_to_scan, points).reshape(mni_mm.shape)


def register_to_mni(
    gm: Volume,
    wm: Volume,
    ventricles: Volume,
    atlas_to_scan: Array,
    field_of_view: Volume,
    levels: tuple[Level, ...] = QUICK_LEVELS,
    initial: Warp | None = None,
) -> Warp:
    """Register a segmentation to the tissue maps of ICBM 2009a.

    Parameters
    ----------
    gm, wm, ventricles
        Fractions in 0 to 1 on one grid of about 2 mm.
    atlas_to_scan : (4, 4)
        Affine from MNI space to the scan's world, in mm.
    field_of_view
        The scan, of which only the grid is used. Points outside it exert no force.
    levels
        The pyramid, from coarse to fine.
    initial
        A warp with the same affine to start from.

    Returns
    -------
    Warp
        Its Jacobian determinant is at least MIN_JACOBIAN at every node.
    """
    field = None if initial is None else initial.displacement
    for level in levels:
        moving = _load_template_level(level.stride)
        step_mm = np.float32(moving.spacing_mm[0])
        index = np.indices(moving.shape, np.float32)
        scan_mm = apply_affine(atlas_to_scan @ moving.affine, index)
        fixed = sample_channels(_build_channels(gm, wm, ventricles, level.stride), scan_mm)
        fixed *= _compute_coverage(gm, scan_mm, margin_mm=step_mm)
        weight = _compute_coverage(field_of_view, scan_mm, margin_mm=0)
        displacement = np.zeros_like(index)
        if field is not None:
            for axis in range(3):
                displacement[axis] = upsample(field.with_data(field.data[..., axis]), moving)
        displacement = _run_demons(fixed, moving.data, weight, displacement / step_mm, level)
        field = moving.with_data(_to_channels_last(displacement * step_mm))
    assert field is not None
    return Warp(atlas_to_scan, field)


def preload_templates() -> None:
    """Fill the cache that `register_to_mni` uses at its default levels."""
    for level in QUICK_LEVELS:
        _load_template_level(level.stride)


def load_template_map(name: str) -> Volume:
    """Load the fraction, in 0 to 1, of "gm", "wm" or "ventricles" on TEMPLATE_GRID."""
    left = load_atlas_array("mni", name) / np.float32(255)
    return TEMPLATE_GRID.with_data(np.concatenate([left, left[-2::-1]]))


def sample_channels(volume: Volume, points_mm: Array) -> Array:
    """Interpolate an (x, y, z, channel) volume at points (3, ...), giving (channel, ...)."""
    return _interpolate_channels(volume.data, apply_affine(np.linalg.inv(volume.affine), points_mm))


def compute_gradient(channels: Array) -> Array:
    """Differentiate (channel, x, y, z) per voxel, giving (axis, channel, x, y, z); 0 at faces."""
    gradient = np.zeros((3, *channels.shape), np.float32)
    for axis in range(3):
        before, inner, after = (
            slice_axis(axis + 1, slice(*s)) for s in ((-2,), (1, -1), (2, None))
        )
        np.subtract(channels[after], channels[before], out=gradient[axis][inner])
    gradient *= 0.5
    return gradient


def compute_jacobian_determinant(displacement: Array) -> Array:
    """Compute det(I + gradient) of a displacement of shape (3, x, y, z), in voxels."""
    rows = compute_gradient(displacement)
    for axis in range(3):
        rows[axis, axis] += 1
    return (rows[0] * _cross(rows[1], rows[2])).sum(axis=0)


def _run_demons(
    fixed: Array, moving: Array, weight: Array, displacement: Array, level: Level
) -> Array:
    """Refine `displacement` (3, x, y, z), in voxels, so that `moving` warps to `fixed`."""
    index = np.indices(weight.shape, np.float32)
    update_kernels = [build_gaussian_kernel(length, level.update_sigma) for length in weight.shape]
    field_kernels = [build_gaussian_kernel(length, level.field_sigma) for length in weight.shape]
    for _ in range(level.iteration_count):
        warped = _interpolate_channels(moving, index + displacement)
        residual = (fixed - warped) * weight
        gradient = compute_gradient(warped + residual / 2)  # symmetric forces
        force = np.einsum("ac...,c...->a...", gradient, residual)
        # This denominator bounds the update by MAX_STEP_VOXELS, as in Thirion's demons.
        curvature = np.einsum("ac...,ac...->...", gradient, gradient)
        curvature += np.einsum("c...,c...->...", residual, residual) / (4 * MAX_STEP_VOXELS**2)
        update = _smooth(force, update_kernels)
        update *= 2 / (_smooth(curvature, update_kernels) + GRADIENT_FLOOR)
        # The composition to first order, since the field is smooth over the length of an update.
        update += displacement + np.einsum(
            "ac...,a...->c...", compute_gradient(displacement), update
        )
        displacement = _smooth(update, field_kernels)
    return remove_folds(displacement)


def remove_folds(displacement: Array) -> Array:
    """Diffuse a (3, x, y, z) field, in voxels, wherever its Jacobian is under MIN_JACOBIAN."""
    kernels = [build_gaussian_kernel(length, 1.0) for length in displacement.shape[1:]]
    gain = 1.0
    while (determinant := compute_jacobian_determinant(displacement)).min() < MIN_JACOBIAN:
        deficit = np.clip(2 - determinant / MIN_JACOBIAN, 0, 1)
        blend = np.minimum(gain * apply_separable(deficit, kernels), 1)
        displacement = displacement + blend * (_smooth(displacement, kernels) - displacement)
        gain *= 2
    return displacement


@cache
def _load_template_level(stride: int) -> Volume:
    gm, wm, ventricles = map(load_template_map, ("gm", "wm", "ventricles"))
    return _build_channels(gm, wm, ventricles, stride)


def _build_channels(gm: Volume, wm: Volume, ventricles: Volume, stride: int) -> Volume:
    """Low-pass filter the fractions, keep every `stride`-th voxel, and code them as channels.

    GM, WM and outer CSF are the corners of a unit triangle. Ventricles count as WM there and have
    a saturating channel of their own. Otherwise the template's thin ventricles, once blurred,
    could never match large ones, and would draw in the tissue around them at every iteration.
    """
    kernels = [build_gaussian_kernel(length, stride / 2)[::stride] for length in gm.shape]
    grey, white, fluid = (apply_separable(v.data, kernels) for v in (gm, wm, ventricles))
    white += fluid
    saturated = VENTRICLE_WEIGHT * np.tanh(fluid * (stride * VENTRICLE_GAIN))
    data = np.stack([grey + white / 2, white * 0.75**0.5, saturated], axis=-1)
    return Volume(data, gm.affine @ np.diag([stride, stride, stride, 1.0]))


def _compute_coverage(grid: Volume, points_mm: Array, margin_mm: float) -> Array:
    """Weigh points by 1 inside `grid`, falling to 0 over 4 mm at `margin_mm` beyond its faces."""
    index = apply_affine(np.linalg.inv(grid.affine), points_mm)
    depths = [
        (length / 2 - np.abs(position - (length - 1) / 2)) * float(spacing)
        for position, length, spacing in zip(index, grid.shape, grid.spacing_mm, strict=True)
    ]
    return np.clip((np.minimum.reduce(depths) + margin_mm) / 4, 0, 1)


def build_gaussian_kernel(length: int, sigma: float) -> Array:
    """Build the (length, length) matrix that smooths an axis by `sigma` voxels; rows sum to 1."""
    distance = np.abs(np.subtract.outer(np.arange(length), np.arange(length))) / sigma
    kernel = np.exp(-0.5 * distance**2) * (distance < 4.5)
    return (kernel / kernel.sum(axis=1, keepdims=True)).astype(np.float32)


def _smooth(channels: Array, kernels: list[Array]) -> Array:
    """Smooth the last three axes. On grids this small, `apply_separable` is mostly overhead."""
    x, y, z = kernels
    return y @ (x @ channels.reshape(*channels.shape[:-2], -1)).reshape(channels.shape) @ z.T


def _to_channels_last(channels: Array) -> Array:
    return np.stack(list(channels), axis=-1)


def _interpolate_channels(data: Array, index: Array) -> Array:
    flat = index.reshape(3, -1)
    values = np.empty((data.shape[3], flat.shape[1]), np.float32)

    def fill_chunk(chunk: slice) -> None:
        values[:, chunk] = interpolate(data, flat[:, chunk]).T

    map_in_threads(fill_chunk, list_chunks(flat.shape[1], CHUNK_LENGTH // 4))
    return values.reshape(-1, *index.shape[1:])


def _cross(a: Array, b: Array) -> Array:
    return np.array([a[i - 2] * b[i - 1] - a[i - 1] * b[i - 2] for i in range(3)])


def _solve_linear(rows: Array, rhs: Array) -> Array:
    """Solve many 3 x 3 systems, of shapes (3, 3, n) and (3, n), by Cramer's rule."""
    cofactors = np.array([_cross(rows[i - 2], rows[i - 1]) for i in range(3)])
    determinant = np.maximum((rows[0] * cofactors[0]).sum(axis=0), MIN_JACOBIAN)
    return np.einsum("ian,in->an", cofactors, rhs) / determinant
