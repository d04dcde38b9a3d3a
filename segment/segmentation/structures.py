"""Named structures: their volumes, and their label images."""

from dataclasses import dataclass

import numpy as np

from segment.image.volume import Array, apply_affine, interpolate
from segment.results import BILATERAL_LABELS, MIDLINE_LABELS, SIDES
from segment.segmentation.anatomy import CoarseAnatomy
from segment.segmentation.classes import (
    CSF,
    GM,
    LESION,
    OTHER,
    STRUCTURE_SLICES,
    STRUCTURE_TISSUES,
    STRUCTURES,
    WM,
)
from segment.segmentation.priors import Cells, Priors
from segment.segmentation.voxels import MaskedVoxels, sum_by_label
from segment.threads import list_chunks, map_in_threads

VENTRICLES = slice(STRUCTURES.index("lateral_ventricle"), STRUCTURE_SLICES[CSF].stop)
# (structure, side): FreeSurfer's number.
LABELS = np.array(
    [BILATERAL_LABELS.get(name) or (MIDLINE_LABELS[name],) * 2 for name in STRUCTURES], np.uint8
)
CERTAIN_SHARE = 0.9  # a cell with more of one structure needs no interpolation to label its voxels
INTERPOLATED_VOXELS = 2048  # at a time: the shares at their corners fit in a core's cache
_TISSUES = list(STRUCTURE_TISSUES)


@dataclass(frozen=True, eq=False)
class StructureVolumes:
    """By name: "brainstem", "hippocampus_left" and so on; and "wmh"."""

    volume_ml: dict[str, float]
    # The sum of p (1 - p) over cells. It grows with a structure's surface, and with the network's
    # uncertainty of where that lies.
    ambiguous_ml: dict[str, float]


def build_coarse_anatomy(cells: Cells, atlas_to_scan: Array) -> CoarseAnatomy:
    """Summarise the priors at 2 mm."""
    tissues, structures = cells.tissue_fractions, cells.structure_fractions
    inside = cells.fractions.sum(axis=0)
    labels = LABELS[structures.argmax(axis=0), cells.is_right.view(np.uint8)] * (inside > 0.5)
    maps = {
        "csf": tissues[CSF],
        "gm": tissues[GM],
        "wm": tissues[WM],
        "ventricles": structures[VENTRICLES].sum(axis=0),
        "wmh": cells.fractions[LESION],
        "icv": inside,
    }
    fractions = {name: cells.unmask(values).data for name, values in maps.items()}
    return CoarseAnatomy(cells.unmask(labels), fractions, atlas_to_scan)


def measure_structures(
    priors: Priors, fractions: Array, lesions: Array, voxel_ml: float
) -> StructureVolumes:
    """Divide each tissue that EM fitted among its structures.

    A thick slice spans several cells. So a structure is summed over cells, and then scaled as EM
    scaled the priors of the voxels in it.

    Parameters
    ----------
    fractions : (tissue, voxel)
        The posterior of EM.
    lesions : (voxel,)
        The part of its white matter that is lesion.
    """
    cells, row_count = priors.cells, len(priors.cells.is_right)
    sides = np.array([~cells.is_right, cells.is_right], np.float32).T
    fitted = sum_by_label(priors.voxel_rows, row_count, fractions[:OTHER]).T.astype(np.float32)
    initial = sum_by_label(
        priors.voxel_rows,
        row_count,
        [*priors.fractions[:WM], priors.fractions[WM] + priors.fractions[LESION]],
    ).T.astype(np.float32)
    after, before = (
        (cells.structure_shares * s[_TISSUES]) @ sides + 0.1 for s in (fitted, initial)
    )
    volumes = (cells.structure_fractions @ sides) * (after / before).astype(float)
    for tissue, part in enumerate(STRUCTURE_SLICES):
        volumes[part] *= voxel_ml * fitted[tissue].sum(dtype=float) / (volumes[part].sum() + 1e-12)
    ambiguous = (cells.structure_fractions * (1 - cells.structure_fractions)) @ sides
    cell_lesions = cells.fractions[LESION]

    def name_values(values: Array, lesion_value: float) -> dict[str, float]:
        named = {"wmh": lesion_value}
        for name, pair in zip(STRUCTURES, values.tolist(), strict=True):
            by_side = {f"{name}_{side}": value for side, value in zip(SIDES, pair, strict=True)}
            named |= by_side if name in BILATERAL_LABELS else {name: sum(pair)}
        return named

    cell_ml = cells.rows.voxel_ml
    return StructureVolumes(
        name_values(volumes, float(lesions.sum(dtype=float)) * voxel_ml),
        name_values(ambiguous * cell_ml, float(cell_lesions @ (1 - cell_lesions)) * cell_ml),
    )


def label_structures(
    priors: Priors, voxels: MaskedVoxels, fractions: Array, tissues: Array
) -> Array:
    """Give each voxel FreeSurfer's number of its likeliest structure.

    Parameters
    ----------
    fractions : (tissue, voxel)
        The posterior of EM.
    tissues : (voxel,)
        The index of each voxel's largest tissue. `other` gets 0, except in a ventricle, where it
        is the choroid plexus.
    """
    cells, rows = priors.cells, priors.voxel_rows
    shares, sides = cells.structure_shares, cells.is_right.view(np.uint8)
    likeliest = [part.start + shares[part].argmax(axis=0) for part in STRUCTURE_SLICES]
    table = LABELS[np.array([*likeliest, likeliest[CSF]]), sides]
    table[OTHER] *= shares[VENTRICLES].sum(axis=0) > CERTAIN_SHARE
    keys = tissues.astype(np.intp) * len(sides) + rows
    labels = table.take(keys)
    is_uncertain = np.zeros(table.shape, bool)
    is_uncertain[:OTHER] = [shares[part].max(axis=0) < CERTAIN_SHARE for part in STRUCTURE_SLICES]
    uncertain = np.flatnonzero(is_uncertain.take(keys))
    to_cells = np.linalg.inv(cells.rows.affine) @ voxels.mask.affine
    shares_by_row = np.ascontiguousarray(shares.T)

    def relabel(chunk: slice) -> None:
        selection = uncertain[chunk]
        positions = apply_affine(to_cells, voxels.get_positions(selection).astype(np.float32))
        amounts = interpolate(cells.rows.data, positions, shares_by_row)
        amounts *= fractions.take(selection, axis=1)[_TISSUES].T
        best, side = amounts.argmax(axis=1), sides.take(rows.take(selection))
        np.put(labels, selection, LABELS.take(len(SIDES) * best + side))

    map_in_threads(relabel, list_chunks(len(uncertain), INTERPOLATED_VOXELS))
    return labels
