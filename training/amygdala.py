"""Bring FreeSurfer's amygdala to the extent that histology and manual protocols give it."""

import numpy as np
from scipy import ndimage

from segment.image.volume import Array, find_bounding_box
from segment.results import BILATERAL_LABELS

# In the three training maps without atrophy this leaves 1.21 of 1.88 ml. In sections of adult
# brains the amygdala has 1.24 ml (Brabec et al., 2010).
SHELL_MM = 0.8
SMOOTHING_MM = 1.0


def trim_amygdalae(labels: Array) -> Array:
    """Relabel each amygdala's shell as cortex, except where it faces the hippocampus.

    Parameters
    ----------
    labels
        FreeSurfer's numbers, on a grid of 1 mm.
    """
    labels = labels.copy()
    names = ("amygdala", "hippocampus", "temporal_horn", "cerebral_cortex")
    for amygdala, hippocampus, horn, cortex in zip(*map(BILATERAL_LABELS.get, names), strict=True):
        local = labels[find_bounding_box(labels == amygdala, 4)]
        depth_mm = ndimage.distance_transform_edt(np.isin(local, (amygdala, hippocampus, horn)))
        depth_mm = ndimage.gaussian_filter(depth_mm, SMOOTHING_MM) - 0.5
        local[(local == amygdala) & (depth_mm < SHELL_MM)] = cortex
    return labels
