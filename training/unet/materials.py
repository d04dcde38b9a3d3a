"""What synthetic heads are made of, and the intensity of each material under a random protocol."""

from dataclasses import dataclass
from enum import IntEnum

import numpy as np

from segment.segmentation.classes import LESION, OTHER, STRUCTURE_TISSUES, STRUCTURES

# Materials that are rendered apart, and the structure that each counts as.
VARIANTS = {
    "outer_cortex": "cerebral_cortex",
    "inner_cortex": "cerebral_cortex",
    "lateral_thalamus": "thalamus",
    "juxtacortical": "cerebral_white_matter",
    "claustrum": "cerebral_white_matter",
    "perivascular": "cerebral_white_matter",
    "ependyma": "cerebral_white_matter",
    "lesion": "cerebral_white_matter",
    "choroid_plexus": "lateral_ventricle",
    "cerebellar_branch": "cerebellum_white_matter",
    "external_capsule": "cerebral_white_matter",
    "diffuse_change": "cerebral_white_matter",  # faintly abnormal, and not outlined as a lesion
}
NON_BRAIN = ("dura", "sinus", "vessel", "bone", "extracranial")
Material = IntEnum("Material", [n.upper() for n in (*STRUCTURES, *VARIANTS, *NON_BRAIN)], start=0)
M = Material

# Non-brain materials have the index after the last structure.
MATERIAL_STRUCTURES = np.array(
    [*range(len(STRUCTURES)), *map(STRUCTURES.index, VARIANTS.values())]
    + [len(STRUCTURES)] * len(NON_BRAIN)
)
MATERIAL_CLASSES = np.array([*STRUCTURE_TISSUES, OTHER])[MATERIAL_STRUCTURES]
MATERIAL_CLASSES[[M.LESION, M.CHOROID_PLEXUS]] = LESION, OTHER

CONTRAST_PROBABILITIES = {"t1": 0.48, "t2": 0.2, "pd": 0.06, "flair": 0.2, "random": 0.06}
MIN_MENINGES_CONTRAST = 0.12
GADOLINIUM_PROBABILITY = 0.12  # of a T1
# Intensity relative to white matter in T1, T2, PD and FLAIR, from spin echo to inversion recovery.
INTENSITY_RANGES = {
    M.OUTER_CSF: ((0.02, 0.48), (1.8, 4.6), (0.95, 1.6), (0.03, 0.5)),
    M.LESION: ((0.4, 0.9), (1.4, 2.5), (1.15, 1.5), (1.35, 2.3)),
    M.DURA: ((0.36, 0.72), (0.25, 1.2), (0.45, 1.1), (0.4, 1.3)),
    M.SINUS: ((0.3, 0.85), (0.05, 1.3), (0.1, 1.2), (0.05, 1.0)),
    M.VESSEL: ((0.4, 1.3), (0.05, 0.9), (0.05, 0.8), (0.05, 0.8)),
    M.BONE: ((0.0, 0.2), (0.0, 0.35), (0.0, 0.3), (0.0, 0.3)),
    M.EXTRACRANIAL: ((0.1, 1.3), (0.2, 1.8), (0.3, 1.3), (0.2, 1.4)),
}
# Position on the way from cortex (0) to white matter (1): in T1, and where iron darkens nuclei.
MYELINATION_RANGES = {
    M.THALAMUS: ((0.15, 0.65), (0.1, 0.9)),
    M.CAUDATE: ((0.0, 0.5), (-0.1, 0.7)),
    M.PUTAMEN: ((0.05, 0.6), (0.0, 1.2)),
    M.PALLIDUM: ((0.55, 1.1), (0.7, 2.0)),
    M.HIPPOCAMPUS: ((-0.12, 0.2), (-0.35, 0.15)),
    M.AMYGDALA: ((-0.12, 0.2), (-0.35, 0.15)),
    M.ACCUMBENS: ((-0.1, 0.3), (-0.2, 0.3)),
    M.VENTRAL_DIENCEPHALON: ((0.6, 1.05), (0.6, 1.4)),
    M.CEREBELLUM_CORTEX: ((-0.1, 0.35), (-0.15, 0.45)),
    M.CEREBELLUM_WHITE_MATTER: ((0.75, 1.1), (0.55, 1.15)),
    M.BRAINSTEM: ((0.6, 1.1), (0.5, 1.15)),
    M.CLAUSTRUM: ((0.25, 1.0), (0.25, 1.0)),
    M.EXTERNAL_CAPSULE: ((0.65, 1.0), (0.6, 1.0)),
}


@dataclass(frozen=True)
class Contrast:
    """`intensities` has an entry per material, relative to white matter."""

    name: str
    intensities: np.ndarray


def draw_contrast(rng: np.random.Generator, has_uniform_tissues: bool) -> Contrast:
    """Draw the mean intensity of each material."""
    uniform = rng.uniform
    index = rng.choice(len(CONTRAST_PROBABILITIES), p=list(CONTRAST_PROBABILITIES.values()))
    name = list(CONTRAST_PROBABILITIES)[index]
    table = np.ones(len(M))
    for material, ranges in INTENSITY_RANGES.items():
        table[material] = uniform(0.02, 2.2) if name == "random" else uniform(*ranges[index])
    csf = table[M.OUTER_CSF]
    cortex = {
        "t1": csf + uniform(0.36, 0.82) * (1 - csf),
        "t2": 1 + uniform(0.07, 0.32) * (csf - 1),
        "pd": uniform(1.1, 1.42),
        "flair": uniform(1.06, 1.55),
        "random": np.exp(rng.choice([-1, 1]) * uniform(0.15, 0.8)),
    }[name]
    table[: M.CEREBRAL_CORTEX] = csf
    heterogeneity = float(not has_uniform_tissues)
    myelination = {m: uniform(*ranges[name != "t1"]) for m, ranges in MYELINATION_RANGES.items()}
    if not heterogeneity:
        for material in set(myelination) - {M.THALAMUS, M.CAUDATE, M.PUTAMEN}:
            myelination[material] = float(myelination[material] > 0.4 or material == M.CLAUSTRUM)
    grading = max(uniform(-0.12, 0.28), 0)
    thalamus = myelination[M.THALAMUS]
    myelination |= {
        M.CEREBRAL_CORTEX: 0,
        M.OUTER_CORTEX: -grading,
        M.INNER_CORTEX: grading,
        M.JUXTACORTICAL: 1 - heterogeneity * uniform(0, 0.2),
        M.LATERAL_THALAMUS: thalamus + heterogeneity * uniform(0, 0.7) * (1 - thalamus),
        M.CEREBELLAR_BRANCH: myelination[M.CEREBELLUM_WHITE_MATTER] * uniform(0.8, 1),
    }
    for material, position in myelination.items():
        table[material] = cortex + position * (1 - cortex)
    if name in ("t1", "flair"):  # what looks exactly like CSF counts as CSF
        meninges = [M.DURA, M.SINUS, M.VESSEL]
        table[meninges] = np.maximum(table[meninges], csf + MIN_MENINGES_CONTRAST)
    if name == "flair":
        table[M.LESION] = max(table[M.LESION], cortex + 0.15)
    table[M.EPENDYMA] = 1 + heterogeneity * uniform(0, 0.7) * (table[M.LESION] - 1)
    table[M.DIFFUSE_CHANGE] = 1 + heterogeneity * uniform(0, 0.33) * (table[M.LESION] - 1)
    table[M.PERIVASCULAR] = 1 + heterogeneity * uniform(0, 0.7) * (csf - 1)
    table[M.CHOROID_PLEXUS] = csf + uniform(0.3, 1.15) * (cortex - csf)
    if name == "t1" and rng.random() < GADOLINIUM_PROBABILITY:
        table[[M.DURA, M.SINUS, M.VESSEL, M.CHOROID_PLEXUS]] = uniform(0.8, 2.4, 4)
    return Contrast(name, np.abs(table))
