"""Lobes and CSF spaces: the template's regions, warped to the scan and corrected by its labels."""

from dataclasses import dataclass

import numpy as np

from segment.image.morphology import dilate_mask
from segment.image.volume import Array, Volume, apply_affine
from segment.registration.atlas import load_atlas_array
from segment.registration.nonlinear import TEMPLATE_GRID, Warp
from segment.results import BILATERAL_LABELS, CSF_SPACES, LOBES, MIDLINE_LABELS

CENTRAL, POSTERIOR_FOSSA = LOBES.index("central"), LOBES.index("posterior_fossa")
SYLVIAN_LEFT, REMAINDER = CSF_SPACES.index("sylvian_left"), CSF_SPACES.index("remainder")
VENTRICLE_NAMES = ("lateral_ventricle", "temporal_horn", "third_ventricle", "fourth_ventricle")
NUCLEUS_NAMES = ("thalamus", "caudate", "putamen", "pallidum", "accumbens", "ventral_diencephalon")
HINDBRAIN_NAMES = ("brainstem", "cerebellum_cortex", "cerebellum_white_matter", "fourth_ventricle")


@dataclass(frozen=True, eq=False)
class Parcellation:
    """Two uint8 maps on the grid of the labels. Every voxel has a valid index in each."""

    lobes: Volume  # index into LOBES, from 0
    csf_spaces: Volume  # index into CSF_SPACES, from 0


def parcellate_anatomy(labels: Volume, warp: Warp) -> Parcellation:
    """Assign each voxel to a lobe and to a CSF space.

    A CSF space is a territory that includes the tissue on its banks, so its CSF volume follows
    the width of the space. Ventricles belong to "central" or "posterior_fossa", and "remainder".

    Parameters
    ----------
    labels
        uint8 structures at about 2 mm, numbered as STRUCTURE_LABELS; 0 outside the ICV.
    warp
        Registration of the same scan to MNI space.

    Returns
    -------
    Parcellation
        Voxels up to two steps outside the ICV are assigned too; the others are "central" and
        "remainder".
    """
    selection = dilate_mask(dilate_mask(labels.data > 0))
    structures = labels.data[selection]
    mni_mm = warp.map_to_mni(apply_affine(labels.affine, np.array(selection.nonzero(), np.float32)))
    is_right = (mni_mm[0] > 0) & ~_select(structures, *BILATERAL_LABELS, side=0)
    is_right |= _select(structures, *BILATERAL_LABELS, side=1)
    mni_mm[0] = -np.abs(mni_mm[0])  # only the left hemisphere is stored
    index = np.rint(apply_affine(np.linalg.inv(TEMPLATE_GRID.affine), mni_mm)).astype(np.intp)
    maps = [load_atlas_array("mni", name) for name in ("lobes", "cortical_lobes", "csf_spaces")]
    flat_index = np.ravel_multi_index(tuple(index), maps[0].shape, mode="clip")
    lobes, cortical_lobes, spaces = (array.take(flat_index) for array in maps)

    is_cortical = _select(structures, "cerebral_cortex")
    is_cortical |= _select(structures, "cerebral_white_matter") & (lobes == POSTERIOR_FOSSA)
    lobes[is_cortical] = cortical_lobes[is_cortical]
    lobes[_select(structures, "hippocampus", "amygdala")] = LOBES.index("temporal_left")
    lobes[_select(structures, *NUCLEUS_NAMES, *VENTRICLE_NAMES)] = CENTRAL
    lobes[_select(structures, *HINDBRAIN_NAMES)] = POSTERIOR_FOSSA
    lobes += is_right & (lobes < CENTRAL)  # each right region follows its left one
    spaces += is_right & (spaces == SYLVIAN_LEFT)
    # The margin keeps out the partial-volume CSF of the ventricles' walls.
    near_ventricles = dilate_mask(_select(labels.data, *VENTRICLE_NAMES))[selection]
    spaces[near_ventricles & (structures != MIDLINE_LABELS["outer_csf"])] = REMAINDER

    def build_volume(values: Array, background: int) -> Volume:
        data = np.full(labels.shape, background, np.uint8)
        data[selection] = values
        return labels.with_data(data)

    return Parcellation(build_volume(lobes, CENTRAL), build_volume(spaces, REMAINDER))


def _select(structures: Array, *names: str, side: int | slice = slice(None)) -> Array:
    """Mark the voxels of the named structures, on one side (0 left, 1 right) or on both."""
    table = np.zeros(256, bool)
    for name in names:
        table[MIDLINE_LABELS.get(name) or np.array(BILATERAL_LABELS[name])[side]] = True
    return table.take(structures)
