"""Whether the header's voxel size gives the head a plausible size and shape."""

import numpy as np

from segment.errors import Flag
from segment.image.volume import Array, Volume
from segment.preprocessing.intensity import format_voxel_size

# From a one-month-old infant to 4 SD above the mean of 60 IXI adults.
ICV_RANGE_ML = (500.0, 2150.0)
# The same adults' geometric mean width, length and height, relative to the atlas.
ADULT_SCALES = np.array([0.911, 0.949, 0.838])
# Their SD of the log ratio of one dimension to the other two. That of the length is widened from
# 0.052, because it differs most between populations.
LOG_ASPECT_SD = np.array([0.04, 0.06, 0.036])
MAX_ASPECT_Z = 4.5
# Two header faults are common enough for a closer limit, and both shorten the head: a slice
# thickness stored as the slice spacing, and a voxel size reset to 1 mm.
MIN_SLICE_AXIS_Z = -3.0
MIN_UNIT_VOXEL_Z = -3.5
MIN_SLICE_RATIO = 1.5  # of the slice spacing to the in-plane voxel size
DIMENSIONS = ("width", "length", "height")


def check_geometry(scan: Volume, icv_ml: float, atlas_to_scan: Array | None) -> Flag | None:
    """Return `implausible_geometry` if no head has this size or these proportions.

    A head that is small in proportion, as a child's is, passes.

    Parameters
    ----------
    scan : Volume
        Only its grid is used.
    icv_ml : float
        The intracranial volume, including any part outside the field of view.
    atlas_to_scan : (4, 4) or None
        None if the proportions are unknown.
    """
    cause = None
    if not ICV_RANGE_ML[0] <= icv_ml <= ICV_RANGE_ML[1]:
        low, high = ICV_RANGE_ML
        cause = f"an intracranial volume of {icv_ml:.0f} ml (plausible: {low:.0f} to {high:.0f})"
    if atlas_to_scan is not None:
        cause = _describe_distortion(scan, atlas_to_scan) or cause
    if cause is None:
        return None
    return Flag(
        "implausible_geometry",
        f"The header's voxel size, {format_voxel_size(scan)}, gives the head {cause}. The voxel "
        "size is probably wrong, or omits a slice gap. Volumes are n/a; tissue fractions hold. "
        "Correct the header, or convert the scan again.",
    )


def _describe_distortion(scan: Volume, atlas_to_scan: Array) -> str | None:
    spacing_mm = scan.spacing_mm
    # Each voxel axis as a vector in the mean adult head: it is long where the header shrinks it.
    axes = np.linalg.solve(atlas_to_scan[:3, :3] / ADULT_SCALES, scan.affine[:3, :3] / spacing_mm)
    log_scales = -np.log(np.linalg.norm(axes, axis=0))
    log_aspects = 1.5 * (log_scales - log_scales.mean())
    dimensions = np.abs(axes).argmax(axis=0)
    z_scores = log_aspects / LOG_ASPECT_SD[dimensions]
    min_z = np.where(
        spacing_mm > MIN_SLICE_RATIO * np.median(spacing_mm),
        MIN_SLICE_AXIS_Z,
        MIN_UNIT_VOXEL_Z if np.allclose(spacing_mm, 1) else -MAX_ASPECT_Z,
    )
    excess = np.maximum(z_scores / min_z, z_scores / MAX_ASPECT_Z)
    if excess[axis := excess.argmax()] <= 1:
        return None
    return (
        f"a {DIMENSIONS[dimensions[axis]]} that is {np.exp(log_aspects[axis]):.0%} of what its "
        "other dimensions predict"
    )
