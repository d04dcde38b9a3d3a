"""The lines of the hydrocephalus indices, constructed on fraction maps in the AC-PC frame.

An edge is the mean position of the outermost level sets between two fractions. That is sub-voxel,
and continuous in the map even where a single threshold would gain or lose an island.
"""

from dataclasses import dataclass

import numpy as np

from segment.image.volume import Array, Volume, apply_affine, build_translation
from segment.registration.nonlinear import build_gaussian_kernel
from segment.volumetry.acpc import AcpcFrame

EDGE_FRACTIONS = (0.25, 0.75)
STEP_MM = 0.5  # between samples along a measured length
SOFT_MAXIMUM_MM = 0.7  # candidates within about this of the maximum share its position
MIN_LENGTH_MM = 4.0  # a shorter span is no measurement of a ventricle
# Search ranges in mm from AC, with room for ventricles of 400 ml and the largest skulls.
HORN_X_MM, HORN_Y_MM, HORN_Z_MM = (-55, 55), (0, 48), (-4, 44)
SKULL_X_MM, SKULL_Y_MM, SKULL_Z_MM = (-100, 100), (-80, 30), (-50, 110)
VENTRICLE_Z_MM = (0, 80)  # below AC, CSF belongs to the third ventricle
TEMPORAL_OFFSET_MM = 18.0  # where |x| exceeds z by this, CSF belongs to the temporal horn
MIDLINE_HALF_WIDTH_MM = 8.0  # spans the groove of the sagittal sinus, and not the middle fossa
# The part of a roof that is fitted, as fractions of the way from its medial end to its apex.
ROOF_SPAN = (0.1, 0.75)
CORE_SIGMA_MM = 3.0  # larger than the islands that a sulcus or a lesion adds
ROOF_RESIDUAL_MM = 1.5  # a curved roof stays within this of its line
ROBUST_ITERATION_COUNT = 4
MIN_APEX_FRACTION = 0.5  # of the ventricle's width: a flat roof has no apex

CORONAL_TO_ACPC = np.array([[1.0, 0, 0, 0], [0, 0, -1, 0], [0, 1, 0, 0], [0, 0, 0, 1]])


@dataclass(frozen=True, eq=False)
class Construction:
    """An index and its two lines. `value` is NaN if the ventricles were not found."""

    value: float
    plane_to_scan: Array  # 4 x 4, from (u, v, 0) in mm; u is the participant's right
    lines_mm: Array  # (2, 4): u0, v0, u1, v1. The ventricle then the skull, or left then right

    @property
    def lengths_mm(self) -> Array:
        spans_mm = self.lines_mm[:, 2:] - self.lines_mm[:, :2]
        return np.linalg.norm(spans_mm, axis=1)


def construct_evans_index(ventricles: Volume, icv: Volume, frame: AcpcFrame) -> Construction:
    """Divide the greatest width of the frontal horns by the skull's in the same axial plane."""
    x, y, z = _build_axis(HORN_X_MM), _build_axis(HORN_Y_MM, 1.5), _build_axis(HORN_Z_MM, 1)
    points = apply_affine(frame.to_scan, np.array(np.meshgrid(y, z, x, indexing="ij"))[[2, 0, 1]])
    centres, widths = _measure_spans(ventricles.sample(points, outside=0), x)
    row, level = np.unravel_index(widths.argmax(), widths.shape)
    horns = (centres[row, level], y[row], widths[row, level])
    # Where two planes tie, the skull is measured between them, so that the index does not jump.
    horn_plane, skull_plane = (
        frame.to_scan @ build_translation(np.array([0, 0, height]))
        for height in (z[level], _find_soft_maximum(widths.max(axis=0), z))
    )
    x, y = _build_axis(SKULL_X_MM), _build_axis(SKULL_Y_MM, 2)
    centres, widths = _measure_spans(_sample_plane(icv, skull_plane, x, y).T, x)
    spans = (horns, (centres[widths.argmax()], y[widths.argmax()], widths.max()))
    return _build_ratio(horn_plane, [[u - span / 2, v, u + span / 2, v] for u, v, span in spans])


def construct_z_evans_index(ventricles: Volume, icv: Volume, frame: AcpcFrame) -> Construction:
    """Divide the height of the taller frontal horn by the skull's midline height, through AC."""
    plane = frame.to_scan @ CORONAL_TO_ACPC
    horns, z = [], _build_axis(VENTRICLE_Z_MM)
    for side in (-1, 1):
        x = side * _build_axis((0, HORN_X_MM[1]), 1)
        section = _sample_plane(ventricles, plane, x, z)
        section *= z > np.abs(x)[:, None] - TEMPORAL_OFFSET_MM
        position = _find_soft_maximum(_measure_spans(section, z)[1], x)
        horns.append((position, *_measure_spans(section.max(axis=0), z)))
    x, z = _build_axis((-MIDLINE_HALF_WIDTH_MM, MIDLINE_HALF_WIDTH_MM), 2), _build_axis(SKULL_Z_MM)
    skull = (0, *_measure_spans(_sample_plane(icv, plane, x, z).max(axis=0), z))
    spans = (max(horns, key=lambda horn: horn[2]), skull)
    return _build_ratio(plane, [[u, v - span / 2, u, v + span / 2] for u, v, span in spans])


def construct_callosal_angle(ventricles: Volume, frame: AcpcFrame) -> Construction:
    """Measure the angle in degrees between the ventricles' roofs, in the coronal plane of PC."""
    plane = frame.to_scan @ build_translation(np.array([0, -frame.length_mm, 0])) @ CORONAL_TO_ACPC
    x, z = _build_axis((STEP_MM / 2, HORN_X_MM[1])), _build_axis(VENTRICLE_Z_MM)
    lines = np.array(
        [_fit_roof(_sample_plane(ventricles, plane, side * x, z), x, z) for side in (-1, 1)]
    )
    elevations = np.arctan2(lines[:, 3] - lines[:, 1], lines[:, 2] - lines[:, 0])
    lines[0, ::2] *= -1
    return Construction(float(180 - np.degrees(elevations.sum())), plane, lines)


def _fit_roof(section: Array, x: Array, z: Array) -> list[float]:
    """Fit a line to the medial roof in an (x, z) section; return its ends, medial first."""
    presence = _ramp(section.max(axis=1))
    width = presence.sum() * STEP_MM
    if width < MIN_LENGTH_MM:
        return [np.nan] * 4
    # The roof is the first edge above a column's thickest part, so islands of CSF do not count.
    inside = _ramp(section) / np.maximum(presence, 1e-6)[:, None]
    smoothed = inside @ build_gaussian_kernel(len(z), CORE_SIGMA_MM / STEP_MM).T
    core = z[(inside * smoothed).argmax(axis=1)]
    below_roof = np.minimum.accumulate(np.where(z > core[:, None], inside, 1), axis=1)
    roof = z[0] + (below_roof.sum(axis=1) - 0.5) * STEP_MM
    # Position across the ventricle, in mm; columns outside it do not count.
    across = (np.cumsum(presence) - presence / 2) * STEP_MM
    apex = max(_find_soft_maximum(roof, across, presence), MIN_APEX_FRACTION * width)
    start, stop = np.multiply(ROOF_SPAN, apex)
    weights = presence * np.clip(np.minimum(across - start, stop - across) / STEP_MM + 0.5, 0, 1)
    robust = weights
    for _ in range(ROBUST_ITERATION_COUNT):  # Cauchy weights, against columns that hit the fornix
        slope, intercept = np.polyfit(x, roof, 1, w=np.sqrt(robust))
        robust = weights / (1 + ((roof - slope * x - intercept) / ROOF_RESIDUAL_MM) ** 2)
    middle = np.average(x, weights=weights)
    run = np.sqrt(3 * np.cov(x, aweights=weights, ddof=0))  # half the length of a uniform span
    return [value for u in (middle - run, middle + run) for value in (u, slope * u + intercept)]


def _build_ratio(plane: Array, lines: list[list[float]]) -> Construction:
    ends = np.array(lines, float)
    lengths = np.linalg.norm(ends[:, 2:] - ends[:, :2], axis=1)
    ratio = lengths[0] / lengths[1] if lengths.min() >= MIN_LENGTH_MM else np.nan
    return Construction(float(ratio), plane, ends)


def _measure_spans(profiles: Array, positions: Array) -> tuple[Array, Array]:
    """Measure the centre and length between the outermost edges, along the last axis."""
    inside = _ramp(profiles)
    filled = np.minimum(
        np.maximum.accumulate(inside, axis=-1),
        np.maximum.accumulate(inside[..., ::-1], axis=-1)[..., ::-1],
    )
    count = filled.sum(axis=-1)
    return filled @ positions / np.maximum(count, 1e-9), count * abs(positions[1] - positions[0])


def _find_soft_maximum(values_mm: Array, positions: Array, prior: Array | float = 1.0) -> float:
    weights = prior * np.exp((values_mm.astype(float) - values_mm.max()) / SOFT_MAXIMUM_MM)
    return float(np.average(positions, weights=weights))


def _ramp(fractions: Array) -> Array:
    low, high = EDGE_FRACTIONS
    return np.clip((fractions - low) / (high - low), 0, 1)


def _build_axis(limits_mm: tuple[float, float], step_mm: float = STEP_MM) -> Array:
    return np.arange(limits_mm[0], limits_mm[1] + step_mm / 2, step_mm, dtype=np.float32)


def _sample_plane(volume: Volume, plane_to_scan: Array, u: Array, v: Array) -> Array:
    points = np.array(np.broadcast_arrays(u[:, None], v, np.float32(0)))
    return volume.sample(apply_affine(plane_to_scan, points), outside=0)
