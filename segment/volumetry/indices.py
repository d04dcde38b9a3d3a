"""Evans index, z-Evans index and callosal angle, with their errors and drawings."""

from dataclasses import dataclass, replace

import numpy as np

from segment.image.morphology import dilate_mask
from segment.image.volume import (
    Array,
    Volume,
    apply_affine,
    build_rotation,
    build_translation,
    find_bounding_box,
)
from segment.registration.nonlinear import Warp
from segment.results import (
    BILATERAL_LABELS,
    MEASURE_UNITS,
    MIDLINE_LABELS,
    IndexDrawing,
    Measure,
)
from segment.segmentation.anatomy import CoarseAnatomy
from segment.volumetry import calipers
from segment.volumetry.acpc import AcpcFrame, locate_acpc
from segment.volumetry.calipers import Construction

INDEX_NAMES = ("evans_index", "z_evans_index", "callosal_angle")
# Evans' index is read from axial slices of 5 mm in practice, but no length is read across them.
MAX_IN_PLANE_MM = 4.5  # voxel extent along a measured direction
MAX_THROUGH_PLANE_MM = 8.5  # voxel extent along any direction
FOV_MARGIN_MM = 1.5  # a line that ends nearer to a face of the scan may be cut off by it
MISSING_RADIUS_MM = 6.0  # the same for the atlas's missing points, which lie 4 mm apart
MAX_EXTENSION_MM = 15.0  # of a roof's line at each end, in the drawing
OTHER_CSF_LABELS = (
    MIDLINE_LABELS["outer_csf"],
    MIDLINE_LABELS["third_ventricle"],
    *BILATERAL_LABELS["temporal_horn"],
)


@dataclass(frozen=True)
class GeometricErrors:
    """Standard deviations of the independent sources of error in an index."""

    pitch_degrees: float  # of the AC-PC line
    position_mm: float  # of the commissures, along that line
    edge_mm: float  # of each edge, at any resolution
    edge_voxels: float  # of each edge, in voxel extents along the measured direction
    skull_mm: float  # of each end of a line across the skull
    skull_base_mm: float  # of the floor of the ICV, which has no bone to follow above the sella
    roof_degrees: float  # of the choice of a straight part of each curved roof


# Judged from the geometry; benchmarks/clinical.py compares them with the observed errors.
TOTAL_ERRORS = GeometricErrors(2.5, 1.2, 0.5, 0.25, 0.8, 3.0, 2.5)
RESCAN_ERRORS = GeometricErrors(0.6, 0.3, 0.15, 0.12, 0.25, 0.8, 0.7)


def compute_indices(
    anatomy: CoarseAnatomy,
    ventricles: Volume,
    scan: Volume,
    warp: Warp,
    has_skull: bool = True,
    missing_points_mm: Array | None = None,
) -> tuple[tuple[Measure, ...], tuple[IndexDrawing, ...]]:
    """Measure the three linear indices of hydrocephalus on AC-PC aligned planes.

    Parameters
    ----------
    anatomy
        Its "icv" fraction gives the inner table of the skull.
    ventricles
        From `extract_lateral_ventricles`.
    scan
        Its grid gives the resolution and the field of view.
    warp
        Registration of the scan to MNI space, which locates the commissures.
    has_skull
        False if the mask does not follow the skull, as in a skull-stripped scan.
    missing_points_mm : (3, n)
        Intracranial points of the atlas that the scan does not show.

    Returns
    -------
    measures
        In the order of INDEX_NAMES. One that the scan cannot support is NaN, with the reason.
    drawings
        One for each measure that has a value.
    """
    frame = locate_acpc(warp)
    icv = anatomy.labels.with_data(anatomy.fractions["icv"])
    missing_mm = np.empty((3, 0)) if missing_points_mm is None else missing_points_mm
    missing_mm = apply_affine(warp.atlas_to_scan, missing_mm)
    measures, drawings = [], []
    for name in INDEX_NAMES:
        construction = construct_index(name, ventricles, icv, frame)
        note = _find_obstacle(name, construction, frame, scan, has_skull, missing_mm)
        if note:
            measures.append(build_missing_index(name, note))
            continue
        slopes = _compute_frame_sensitivity(name, ventricles, icv, frame)
        se, se_rescan = (
            _propagate_errors(name, construction, slopes, scan, errors)
            for errors in (TOTAL_ERRORS, RESCAN_ERRORS)
        )
        measures.append(Measure(name, construction.value, se, se_rescan, MEASURE_UNITS[name]))
        drawings.append(_build_drawing(name, construction))
    return tuple(measures), tuple(drawings)


def build_missing_index(name: str, note: str) -> Measure:
    """Build the measure of an index that cannot be given, with `note` as the reason."""
    return Measure(name, np.nan, np.nan, np.nan, MEASURE_UNITS[name], note)


def construct_index(name: str, ventricles: Volume, icv: Volume, frame: AcpcFrame) -> Construction:
    """Construct one of INDEX_NAMES on the fraction maps of the lateral ventricles and the ICV."""
    if name == "callosal_angle":
        return calipers.construct_callosal_angle(ventricles, frame)
    if name == "z_evans_index":
        return calipers.construct_z_evans_index(ventricles, icv, frame)
    return calipers.construct_evans_index(ventricles, icv, frame)


def extract_lateral_ventricles(structures: Volume, csf: Volume) -> Volume:
    """Extract the CSF fraction in and next to the lateral ventricles.

    The labels and the fractions are on one grid. The result is cropped.
    """
    left, right = BILATERAL_LABELS["lateral_ventricle"]
    is_ventricle = (structures.data == left) | (structures.data == right)
    box = find_bounding_box(is_ventricle, 2) if is_ventricle.any() else (slice(2),) * 3
    selection = dilate_mask(is_ventricle[box])
    for label in OTHER_CSF_LABELS:
        selection &= structures.data[box] != label
    cropped = csf.crop(box)
    return cropped.with_data(cropped.data * selection)


def _find_obstacle(
    name: str,
    construction: Construction,
    frame: AcpcFrame,
    scan: Volume,
    has_skull: bool,
    missing_mm: Array,
) -> str:
    """Give the reason why the scan cannot support an index, or "" if it can."""
    if not has_skull and name != "callosal_angle":
        return "the inner table of the skull was not found: the scan is stripped or masked"
    extents = _compute_voxel_extents(construction, scan)
    in_plane = {"evans_index": extents[0], "z_evans_index": extents[1]}.get(name, extents.max())
    for extent, limit, direction in (
        (in_plane, MAX_IN_PLANE_MM, " along the measured direction"),
        (scan.spacing_mm.max(), MAX_THROUGH_PLANE_MM, ""),
    ):
        if extent > limit:
            return f"the slices are too thick: {extent:.1f} mm{direction} (maximum {limit} mm)"
    commissures = apply_affine(frame.to_scan, np.array([[0, 0], [0, -frame.length_mm], [0, 0]]))
    if not _is_in_view(commissures, scan, missing_mm):
        return "the field of view does not include the anterior and posterior commissures"
    if np.isnan(construction.value):
        return "the lateral ventricles are too narrow in the plane of measurement, or out of view"
    ends = np.vstack([construction.lines_mm.reshape(4, 2).T, np.zeros(4)])
    if not _is_in_view(apply_affine(construction.plane_to_scan, ends), scan, missing_mm):
        return "the field of view cuts the ventricles or the skull in the plane of measurement"
    return ""


def _is_in_view(points_mm: Array, scan: Volume, missing_mm: Array) -> bool:
    index = apply_affine(np.linalg.inv(scan.affine), points_mm).T
    depth_mm = np.minimum(index + 0.5, np.array(scan.shape) - 0.5 - index) * scan.spacing_mm
    offsets_mm = points_mm[:, :, None] - missing_mm[:, None]
    distance_mm = np.linalg.norm(offsets_mm, axis=0)
    return bool(depth_mm.min() > FOV_MARGIN_MM and (distance_mm > MISSING_RADIUS_MM).all())


def _compute_voxel_extents(construction: Construction, scan: Volume) -> Array:
    """Compute a voxel's extent in mm along the plane's u and v axes."""
    projected = construction.plane_to_scan[:3, :2].T @ scan.affine[:3, :3]
    return np.linalg.norm(projected, axis=1)


def _compute_frame_sensitivity(
    name: str, ventricles: Volume, icv: Volume, frame: AcpcFrame
) -> Array:
    """Differentiate an index by the frame's pitch (per degree) and y position (per mm)."""
    if name == "evans_index":  # a maximum over planes is stationary
        return np.zeros(2)

    def compute_value(change: Array) -> float:
        moved = replace(frame, to_scan=frame.to_scan @ change)
        return construct_index(name, ventricles, icv, moved).value

    steps = np.array([TOTAL_ERRORS.pitch_degrees, TOTAL_ERRORS.position_mm])
    changes = (build_rotation((steps[0], 0, 0)), build_translation(np.array([0, steps[1], 0])))
    differences = [compute_value(c) - compute_value(np.linalg.inv(c)) for c in changes]
    return np.nan_to_num(differences / (2 * steps))


def _propagate_errors(
    name: str, construction: Construction, slopes: Array, scan: Volume, errors: GeometricErrors
) -> float:
    """Add the errors of the frame and of the lines' ends in quadrature."""
    edge_mm = np.hypot(
        errors.edge_mm, errors.edge_voxels * _compute_voxel_extents(construction, scan)
    )
    lengths = construction.lengths_mm
    if name == "callosal_angle":
        # A shift of a whole roof does not turn it, so each end has half an edge's variance.
        terms = np.hypot(np.degrees(edge_mm[1] / lengths), errors.roof_degrees)
    else:
        axis = INDEX_NAMES.index(name)  # Evans' lines run along u, and those of z-Evans along v
        far_end_mm = errors.skull_base_mm if axis else errors.skull_mm
        skull_mm = construction.value * np.array([errors.skull_mm, far_end_mm])
        terms = np.array([edge_mm[axis], edge_mm[axis], *skull_mm]) / lengths[1]
    frame_terms = slopes * (errors.pitch_degrees, errors.position_mm)
    return float(np.linalg.norm([*terms, *frame_terms]))


def _build_drawing(name: str, construction: Construction) -> IndexDrawing:
    lines = construction.lines_mm.copy()
    if name == "callosal_angle":  # lengthen the roofs' lines, and join them at the vertex
        directions = (lines[:, 2:] - lines[:, :2]) / construction.lengths_mm[:, None]
        design, gap = directions.T * (1, -1), lines[1, :2] - lines[0, :2]
        distances = np.linalg.lstsq(design, gap)[0]
        extensions: Array = distances.clip(-MAX_EXTENSION_MM, 0)[:, None] * directions
        lines[:, :2] += extensions
        lines[:, 2:] += MAX_EXTENSION_MM * directions
    plane = tuple(map(tuple, construction.plane_to_scan.tolist()))
    return IndexDrawing(name, plane, tuple(map(tuple, lines.tolist())))
