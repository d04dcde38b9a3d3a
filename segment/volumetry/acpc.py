"""The AC-PC frame: origin at the anterior commissure, x to the right, y from PC towards AC."""

from dataclasses import dataclass

import numpy as np

from segment.image.volume import Array, apply_affine
from segment.registration.nonlinear import Warp

# Centres of the commissures, read from the midsagittal slice of ICBM 2009a's T1 template.
AC_MNI_MM, PC_MNI_MM = (0.0, 3.0, -4.5), (0.0, -25.0, -2.0)
# Lattices in MNI space, as (first, last, count) in mm along each axis. Enlarged ventricles displace
# what is above the commissures, so these are located from the brainstem and temporal lobes.
BASAL_LATTICE = ((-28, 28, 9), (-36, 14, 9), (-34, -14, 5))
MIDLINE_LATTICE = ((0, 0, 1), (-70, 45, 12), (-10, 45, 6))
# The affine alone places the commissures of real heads within about this, whatever the ventricles.
MAX_CORRECTION_MM = 3.0


@dataclass(frozen=True, eq=False)
class AcpcFrame:
    to_scan: Array  # 4 x 4 rigid transform to the scan's world, in mm
    length_mm: float  # PC is at y = -length_mm


def locate_acpc(warp: Warp) -> AcpcFrame:
    """Locate the commissures and the midsagittal plane in the scan that `warp` registers.

    The plane is fitted to the warped midline of the template. The commissures are placed by the
    affine, corrected by a linear fit to the warp below them, and projected onto that plane.
    """
    midline, basal = map(_build_lattice, (MIDLINE_LATTICE, BASAL_LATTICE))
    midline_mm, basal_mm = np.split(
        warp.map_to_scan(np.hstack([midline, basal])), [midline.shape[1]], axis=1
    )
    design = np.vstack([basal, np.ones(basal.shape[1])])
    local_affine = np.linalg.lstsq(design.T, basal_mm.T)[0].T
    landmarks = np.array([AC_MNI_MM, PC_MNI_MM]).T
    commissures = apply_affine(warp.atlas_to_scan, landmarks)
    correction = apply_affine(local_affine, landmarks) - commissures
    commissures += correction / np.hypot(1, np.linalg.norm(correction, axis=0) / MAX_CORRECTION_MM)

    centre = midline_mm.mean(axis=1, keepdims=True)
    right = np.linalg.svd(midline_mm - centre, full_matrices=False)[0][:, 2]
    right *= np.sign(right @ warp.atlas_to_scan[:3, 0])
    offsets_mm = right @ (commissures - centre)
    ac, pc = commissures.T - offsets_mm[:, None] * right
    length_mm = float(np.linalg.norm(ac - pc))
    anterior = (ac - pc) / length_mm
    to_scan = np.eye(4)
    to_scan[:3] = np.column_stack([right, anterior, np.cross(right, anterior), ac])
    return AcpcFrame(to_scan, length_mm)


def _build_lattice(axes: tuple[tuple[int, int, int], ...]) -> Array:
    return np.array(np.meshgrid(*(np.linspace(*axis) for axis in axes))).reshape(3, -1)
