"""Which of a NIfTI header's transforms gives the scanner's grid, and repeating them in outputs."""

from typing import Any

import nibabel as nib
import numpy as np

from segment.errors import Flag
from segment.image.volume import Array, apply_affine
from segment.io.image import build_orientation_flag
from segment.results import NiftiGeometry

MM_PER_UNIT = {1: 1000.0, 3: 0.001}  # by NIfTI's codes for metres and microns
SCANNER_CODE, ALIGNED_CODE, MNI_CODE = 1, 2, 4  # codes above 2 name a template
MAX_CORNER_DISTANCE_MM = 1.0  # a single-precision quaternion can move a corner by a third of this
SCALE_TOLERANCE = 0.005  # relative; above the rounding of a voxel size to three digits
# Registration to an adult template scales a head, even an infant's, by less than this. A larger
# ratio between sform and pixdim means that the voxels were resampled and pixdim was not updated.
MAX_TEMPLATE_SCALE = 1.8
# The `descrip` of outputs with both codes 0, whose unused sform holds the affine that was assumed.
UNORIENTED_DESCRIPTION = b"segment: orientation unknown"


def build_geometry(affine: Array, code: int = SCANNER_CODE) -> NiftiGeometry:
    """Build a geometry whose two forms are `affine`. `code` is 0 if the affine was assumed."""
    return NiftiGeometry(
        qform=affine.tolist(), qform_code=code, sform=affine.tolist(), sform_code=code
    )


def read_geometry(header: Any) -> NiftiGeometry:
    """Read the qform and sform of a NIfTI header, in mm. A qform that is not set gives pixdim."""
    to_mm = np.diag([*[get_mm_per_unit(header)] * 3, 1])
    try:
        qform, qform_code = header.get_qform(coded=True)
    except ValueError, nib.spatialimages.HeaderDataError:  # not a unit quaternion
        qform, qform_code = None, 0
    if qform is None or not np.isfinite(qform).all():
        qform, qform_code = np.diag([*header.get_zooms()[:3], 1]), 0
    has_sform = header["sform_code"] or header["descrip"] == UNORIENTED_DESCRIPTION
    sform = header.get_sform() if has_sform else header.get_best_affine()
    return {
        "qform": (to_mm @ qform).tolist(),
        "qform_code": qform_code,
        "sform": (to_mm @ sform).tolist(),
        "sform_code": int(header["sform_code"]),
    }


def write_geometry(header: Any, geometry: NiftiGeometry) -> None:
    """Set the transforms, their codes, pixdim and the unit of a NIfTI header."""
    header.set_qform(np.array(geometry["qform"]), geometry["qform_code"])
    header.set_sform(np.array(geometry["sform"]), geometry["sform_code"])
    header.set_xyzt_units("mm")
    if not (geometry["qform_code"] or geometry["sform_code"]):
        header["descrip"] = UNORIENTED_DESCRIPTION


def get_mm_per_unit(header: Any) -> float:
    """Return the length of a NIfTI header's spatial unit. An unknown unit is taken as mm."""
    return MM_PER_UNIT.get(int(header["xyzt_units"]) % 8, 1.0)


def choose_affine(
    geometry: NiftiGeometry, shape: tuple[int, ...], label: str
) -> tuple[Array, tuple[Flag, ...]]:
    """Choose the affine on which volumes are measured.

    It is the sform, unless that rescales the voxels to another image or a template. Then it is the
    qform, or without one the sform with its scale and shear replaced by pixdim.

    Returns
    -------
    affine : (4, 4)
        From voxel indices to RAS mm.
    flags
        Raised if the header has no orientation, or contradicts itself.
    """
    qform, sform = np.array(geometry["qform"]), np.array(geometry["sform"])
    qform_code, sform_code = geometry["qform_code"], geometry["sform_code"]
    if not sform_code or not np.isfinite(qform + sform).all():
        return sform, () if qform_code or sform_code else (build_orientation_flag(label),)
    pixdim = np.linalg.norm(qform[:3, :3], axis=0)
    relative = sform[:3, :3] / np.where(pixdim > 0, pixdim, 1)
    scales, determinant = np.linalg.norm(relative, axis=0), np.linalg.det(relative)
    is_scaled = min(np.abs(scales - 1).max(), abs(abs(determinant) - 1)) > SCALE_TOLERANCE
    is_plausible = 1 / MAX_TEMPLATE_SCALE < scales.min() <= scales.max() < MAX_TEMPLATE_SCALE
    if is_scaled and is_plausible and sform_code > SCANNER_CODE and qform_code <= ALIGNED_CODE:
        if not qform_code:
            left, _, right = np.linalg.svd(relative)
            qform[:3] = np.column_stack([left @ right * pixdim, sform[:3, 3]])
        if sform_code > ALIGNED_CODE and np.linalg.det(qform) * determinant > 0:
            return qform, ()
        affine, choice = qform, "The sform rescales the voxels, so the qform or pixdim is used"
    elif is_scaled or (
        qform_code and not _measure_corner_distance(qform, sform, shape) <= MAX_CORNER_DISTANCE_MM
    ):
        affine, choice = sform, "The sform is used"
    else:
        return sform, ()
    size = " x ".join(f"{mm:.3g}" for mm in np.linalg.norm(affine[:3, :3], axis=0))
    message = (
        f"The qform and sform of {label} disagree. {choice}, with voxels of {size} mm. Other "
        "programs may position the image differently. Check the voxel size, and left and right."
    )
    return affine, (Flag("qform_sform_disagree", message),)


def _measure_corner_distance(qform: Array, sform: Array, shape: tuple[int, ...]) -> float:
    """Return how far the forms put a corner apart, in mm, ignoring shear, which no qform holds."""
    unsheared = nib.Nifti1Header()
    try:
        with np.errstate(invalid="ignore"):
            unsheared.set_qform(sform)
    except ValueError, nib.spatialimages.HeaderDataError:
        return np.inf
    corners = np.indices((2, 2, 2)).reshape(3, -1) * np.array(shape[:3])[:, None]
    return float(np.abs(apply_affine(unsheared.get_qform() - qform, corners)).max())
