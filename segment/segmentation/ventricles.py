"""Lateral ventricles that are larger than any on which the network was trained.

The network finds their CSF, but takes the far ends for sulci. A wide body of CSF that is
continuous with a ventricle is part of it, since fissures and foramina are narrow. A body that
reaches the surface, as an old infarct does, is left as the network found it.
"""

import numpy as np

from segment.image.morphology import reduce_neighbours
from segment.image.volume import Array, find_bounding_box

CORE_RADIUS_CELLS = 2  # a passage must be about 10 mm wide
CORE_CSF_RANGE = (0.5, 0.8)  # between these fractions, a cell passes from wall to CSF
SURFACE_CELLS = CORE_RADIUS_CELLS + 2
MAX_STEPS = 100
TOLERANCE = 0.01


def extend_ventricles(csf: Array, ventricle_share: Array, is_inside: Array) -> Array:
    """Compute each cell's membership of a ventricle, by morphological reconstruction.

    Parameters
    ----------
    csf, ventricle_share : (x, y, z)
        On 2 mm cells: the fraction of CSF, and the share of it that the network gave the ventricle.
    is_inside : (x, y, z)
        The cells of the intracranial mask.
    """
    core = is_csf = np.clip((csf - CORE_CSF_RANGE[0]) / np.float32(np.ptp(CORE_CSF_RANGE)), 0, 1)
    for _ in range(CORE_RADIUS_CELLS):
        core = reduce_neighbours(core, np.minimum)
    membership = _reconstruct(np.maximum(2 * ventricle_share - 1, 0), core)
    is_superficial = ~is_inside
    for _ in range(SURFACE_CELLS):
        is_superficial = reduce_neighbours(is_superficial, np.maximum)
    membership -= _reconstruct(is_superficial, membership)
    for _ in range(CORE_RADIUS_CELLS + 1):  # back to the wall, through CSF alone
        membership = np.minimum(reduce_neighbours(membership, np.maximum), is_csf)
    return reduce_neighbours(membership, np.maximum)


def _reconstruct(marker: Array, limit: Array) -> Array:
    """Dilate `marker` under `limit` until it stops growing."""
    values = np.minimum(marker, limit)
    for _ in range(MAX_STEPS if values.any() else 0):
        box = find_bounding_box(values > 0, 1)
        current, ceiling = values[box], limit[box]
        grown = reduce_neighbours(current, np.maximum).clip(max=ceiling)
        change = (grown - current).max()
        values[box] = grown
        if change < TOLERANCE:
            break
    return values
