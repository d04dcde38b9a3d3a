"""The materials of a simulated head, and their intensities in each contrast."""

from enum import IntEnum

import numpy as np

from segment.image.volume import Array


class Material(IntEnum):
    """A tissue class of the phantom. Those from CSF on are intracranial."""

    AIR = 0
    BONE = 1
    MARROW = 2
    FAT = 3
    MUSCLE = 4
    SKIN = 5
    MUCOSA = 6
    EYE = 7
    ARTERY = 8
    VEIN = 9
    CORD = 10
    SPINAL_FLUID = 11
    CSF = 12
    LEFT_VENTRICLE = 13
    RIGHT_VENTRICLE = 14
    THIRD_VENTRICLE = 15
    FOURTH_VENTRICLE = 16
    CORTEX = 17
    STRIATUM = 18
    THALAMUS = 19
    WHITE = 20
    LESION = 21
    DURA = 22
    OUTER_CORTEX = 23
    INNER_CORTEX = 24


M = Material
VENTRICLES = (M.LEFT_VENTRICLE, M.RIGHT_VENTRICLE, M.THIRD_VENTRICLE, M.FOURTH_VENTRICLE)
TISSUE_MATERIALS = {
    "csf": (M.CSF, *VENTRICLES),
    "gm": (M.CORTEX, M.OUTER_CORTEX, M.INNER_CORTEX, M.STRIATUM, M.THALAMUS),
    "wm": (M.WHITE, M.LESION),
    "other": (M.DURA,),
}

# FreeSurfer's numbers inside the skull, and SynthSeg's outside it.
LABELS = {
    M.CSF: (24, 30, 62, 72),
    M.LEFT_VENTRICLE: (4, 5, 31),
    M.RIGHT_VENTRICLE: (43, 44, 63),
    M.THIRD_VENTRICLE: (14,),
    M.FOURTH_VENTRICLE: (15,),
    M.CORTEX: (3, 42, 8, 47, 17, 18, 26, 53, 54, 58, 136, 137, 163, 164),
    M.STRIATUM: (11, 12, 50, 51),
    M.THALAMUS: (10, 49),
    M.WHITE: (2, 41, 7, 46, 13, 52, 16, 28, 60, 85, 251, 252, 253, 254, 255),
    M.LESION: (25, 57, 77),
    M.BONE: (515,),
    M.MARROW: (516,),
    M.MUSCLE: (507, 508, 530),
    M.MUCOSA: (509,),
    M.SKIN: (511,),
    M.EYE: (506,),
    M.ARTERY: (502,),
    M.VEIN: (514,),
    M.CORD: (512,),
}
HINDBRAIN_LABELS = (7, 8, 46, 47, 15, 16)

# Lowest and highest intensity relative to WM, in T1, T2, PD and FLAIR. The ranges span
# spin echo to inversion recovery, with and without fat suppression.
_INTENSITY_RANGES = {
    M.CSF: ((0.08, 0.4), (2.1, 4.0), (1.25, 1.5), (0.08, 0.4)),
    M.BONE: ((0.02, 0.16), (0.03, 0.3), (0.03, 0.25), (0.03, 0.25)),
    M.MARROW: ((0.2, 1.3), (0.4, 1.6), (0.4, 1.3), (0.3, 1.4)),
    M.FAT: ((0.7, 2.0), (0.7, 2.8), (0.8, 1.7), (0.6, 2.0)),
    M.MUSCLE: ((0.35, 0.7), (0.35, 0.9), (0.7, 1.15), (0.45, 0.9)),
    M.SKIN: ((0.35, 0.9), (0.5, 1.6), (0.6, 1.2), (0.4, 1.1)),
    M.MUCOSA: ((0.35, 0.8), (0.9, 2.2), (0.9, 1.3), (0.8, 1.5)),
    M.ARTERY: ((0.1, 1.3), (0.1, 0.6), (0.1, 0.6), (0.1, 0.5)),
    M.VEIN: ((0.25, 0.7), (0.1, 1.0), (0.2, 1.1), (0.1, 0.8)),
    M.LESION: ((0.6, 0.85), (1.5, 2.1), (1.2, 1.4), (1.5, 2.0)),
    M.DURA: ((0.36, 0.68), (0.4, 1.1), (0.6, 1.05), (0.6, 1.2)),
}
# Where cortex lies on the way from CSF (0) to white matter (1); in FLAIR, its own intensity.
_CORTEX = ((0.46, 0.73), (0.72, 0.86), (0.1, 0.45), (1.15, 1.4))


def draw_intensities(contrast_index: int, rng: np.random.Generator | None = None) -> Array:
    """Draw each material's intensity relative to WM, indexed by `Material`.

    Parameters
    ----------
    contrast_index
        The index of the contrast in `CONTRASTS`.
    rng
        Without it, each intensity is the middle of its range.
    """

    def draw_uniform(limits: tuple[float, float]) -> float:
        return float(rng.uniform(*limits) if rng else np.mean(limits))

    intensities: Array = np.zeros(len(Material), np.float32)
    for material, limits in _INTENSITY_RANGES.items():
        intensities[material] = draw_uniform(limits[contrast_index])
    csf, cortex = intensities[M.CSF], draw_uniform(_CORTEX[contrast_index])
    intensities[M.CORTEX] = cortex = cortex if cortex > 1 else csf + cortex * (1 - csf)
    intensities[[*VENTRICLES, M.SPINAL_FLUID, M.EYE]] = csf
    intensities[[M.WHITE, M.CORD]] = 1
    # The lower of two draws, because adult marrow is often haematopoietic, and so dark.
    intensities[M.MARROW] = min(
        intensities[M.MARROW], draw_uniform(_INTENSITY_RANGES[M.MARROW][contrast_index])
    )
    # Myelin grades the cortex from its surface inwards. Half of all draws show none of that.
    grading = max(draw_uniform((-0.25, 0.25)), 0) * (1 - cortex)
    intensities[M.OUTER_CORTEX], intensities[M.INNER_CORTEX] = cortex - grading, cortex + grading
    intensities[M.STRIATUM] = cortex + draw_uniform((0.05, 0.5)) * (1 - cortex)
    intensities[M.THALAMUS] = cortex + draw_uniform((0.2, 0.65)) * (1 - cortex)
    return intensities


def map_labels_to_materials(labels: Array) -> Array:
    """Return the material of each label. Numbers from 1000 on are FreeSurfer's cortical parcels."""
    table = np.zeros(1001, np.uint8)
    table[1000] = M.CORTEX
    for material, numbers in LABELS.items():
        table[list(numbers)] = material
    return table[np.clip(labels, 0, 1000).astype(np.intp)]
