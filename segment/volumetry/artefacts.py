"""Image quality metrics that are read from the rays through the skull, the scalp and the air."""

import numpy as np

from segment.image.volume import Array
from segment.registration.atlas import load_atlas_array
from segment.registration.head import get_vault_mask
from segment.segmentation.surface import (
    PROFILE_OFFSETS_MM,
    RAY_MM,
    SCALP_OFFSET_MM,
    Surface,
    average_neighbours,
)

VERTEX_CM2 = 0.07  # the mean area of the mesh per vertex
MAX_AIR_OFFSET_MM = 3.0  # where the surface lies further out, the ray can end within the scalp
MIN_AIR_VERTICES = 200
MIN_NONZERO_AIR = 0.8  # with less, the background has been set to zero
SKULL_OFFSET_MM = 3.0  # beyond the inner table
MAX_VOID_INTENSITY = 0.2  # relative to the brain; any scalp is brighter
FOREHEAD_Y_MM = 20.0  # defacing can zero the scalp anterior to this atlas coordinate
DURA_RANGE_MM = (-4.0, 2.5)  # about the surface; marrow lies further out


def compute_ghosting(surface: Surface) -> float:
    """Compute how uneven the air beyond the scalp is, relative to the brain's intensity.

    Noise is uniform, whereas ghosts lie along the phase-encoding axis.
    """
    rays = surface.rays
    air = average_neighbours(average_neighbours((rays.values[:, -2:] ** 2).mean(axis=1)))
    is_usable = rays.vertex_in_fov & rays.end_in_fov & (surface.offsets_mm < MAX_AIR_OFFSET_MM)
    air = air[get_vault_mask() & is_usable]
    if np.count_nonzero(air) < max(MIN_AIR_VERTICES, MIN_NONZERO_AIR * len(air)):
        return 0.0
    return float(np.ptp(np.quantile(air[air > 0], (0.1, 0.75))))


def compute_void_area_cm2(surface: Surface) -> float:
    """Compute the area of the vault over which neither skull nor scalp gives a signal."""
    rays = surface.rays
    is_beyond: Array = surface.offsets_mm[:, None] + SKULL_OFFSET_MM < RAY_MM
    brightest = average_neighbours((rays.values**2 * is_beyond).max(axis=1))
    is_forehead = load_atlas_array("mesh", "vertices")[1] > FOREHEAD_Y_MM
    is_defaced = is_forehead & ~rays.values[:, RAY_MM >= SCALP_OFFSET_MM].any(axis=1)
    is_usable = get_vault_mask() & rays.vertex_in_fov & rays.scalp_in_fov & ~is_defaced
    return VERTEX_CM2 * int(np.count_nonzero(is_usable & (brightest < MAX_VOID_INTENSITY)))


def compute_dura_intensity(surface: Surface) -> float:
    """Compute the median peak intensity at the inner table, relative to the brain's."""
    low_mm, high_mm = DURA_RANGE_MM
    is_near = (low_mm <= PROFILE_OFFSETS_MM) & (high_mm >= PROFILE_OFFSETS_MM)
    profiles = surface.rays.extract_profiles(surface.offsets_mm)[surface.rays.vertex_in_fov]
    return float(np.median(profiles[:, is_near].max(axis=1)) ** 2)
