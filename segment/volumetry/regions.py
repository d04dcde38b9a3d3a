"""The built-in regions. Subregions are intersections of all schemes, and rows are their sums."""

from dataclasses import dataclass

import numpy as np

from segment.image.kernels import build_box_weights
from segment.image.volume import Array, apply_separable
from segment.registration.atlas import get_box_index
from segment.results import BOXES, COMPARTMENTS, CSF_SPACES, LOBES, SCHEMES, VENTRICLES
from segment.segmentation import structures
from segment.segmentation.classes import CSF
from segment.segmentation.priors import Priors
from segment.segmentation.voxels import MaskedVoxels, renumber_labels
from segment.volumetry.parcellation import REMAINDER, Parcellation

# (scheme, name, number in the scheme's label image) of each built-in row.
ROWS = tuple(
    (scheme, name, None if scheme in ("whole", "totals") else number)
    for scheme, names in SCHEMES.items()
    for number, name in enumerate(names, 1)
)
SUPRATENTORIAL = COMPARTMENTS.index("supratentorial")
CODE_SHAPE = (len(BOXES), len(COMPARTMENTS), len(LOBES), len(CSF_SPACES))
MIN_VENTRICLE_CSF = 0.1  # a voxel with less is in the ventricle's wall
# 1 / g and 1 / g**2 for the plastic number g, which give a low-discrepancy dither.
DITHER_STEPS = (0.7548777, 0.5698403)


@dataclass(frozen=True, eq=False)
class Subregions:
    """The subregions that occur in one head."""

    labels: Array  # of each voxel, from 0
    indices: Array  # (4, subregion): its box, compartment, lobe and CSF space

    @classmethod
    def from_codes(cls, codes: Array) -> Subregions:
        """Number the codes that occur, which are flat indices into `CODE_SHAPE`."""
        labels, used = renumber_labels(codes)
        return cls(labels, np.array(np.unravel_index(used, CODE_SHAPE)))

    def __len__(self) -> int:
        return self.indices.shape[1]

    def build_membership(self) -> Array:
        """Build the (row, subregion) matrix that sums subregions into `ROWS`."""
        box, compartment, lobe, space = self.indices
        by_scheme = {
            "whole": np.zeros_like(box),
            "boxes": box,
            "compartments": compartment,
            "totals": compartment >= len(VENTRICLES),
            "lobes": lobe,
            "csf_spaces": space,
        }
        blocks = [by_scheme[s] == np.arange(len(names))[:, None] for s, names in SCHEMES.items()]
        return np.vstack(blocks).astype(float)


def get_rows(scheme: str) -> list[int]:
    """Get the indices in `ROWS` of a scheme."""
    return [index for index, row in enumerate(ROWS) if row[0] == scheme]


def assign_subregions(
    voxels: MaskedVoxels, priors: Priors, parcellation: Parcellation | None
) -> Subregions:
    """Assign each voxel its subregion. Without a `parcellation`, only the boxes divide the mask."""
    codes = _assign_boxes(voxels).astype(np.int16) * np.int16(np.prod(CODE_SHAPE[1:]))
    if parcellation is None:
        return Subregions.from_codes(codes + _encode(SUPRATENTORIAL, 0, REMAINDER))
    cells, lobes = priors.cells, parcellation.lobes.data
    solid = SUPRATENTORIAL + cells.unmask(cells.is_infratentorial).data
    ventricles = _find_ventricles(priors, voxels)
    is_ventricle = (ventricles >= 0).take(priors.voxel_cells)
    is_ventricle &= priors.fractions[CSF] > MIN_VENTRICLE_CSF
    within = _encode(solid, lobes, parcellation.csf_spaces.data).take(priors.voxel_cells)
    selected = priors.voxel_cells[is_ventricle]
    within[is_ventricle] = _encode(ventricles.take(selected), lobes.take(selected), REMAINDER)
    return Subregions.from_codes(codes + within)


def _encode(compartment: Array | int, lobe: Array | int, space: Array | int) -> Array:
    return (np.asarray(compartment, np.int16) * len(LOBES) + lobe) * len(CSF_SPACES) + space


def _find_ventricles(priors: Priors, voxels: MaskedVoxels) -> Array:
    """Find, for each cell, the ventricle that holds most of the CSF of a voxel there, or -1."""
    cells = priors.cells
    lateral, temporal, third, fourth = cells.structure_fractions[structures.VENTRICLES]
    lateral = lateral + temporal
    amounts = [
        cells.structure_fractions[0],
        lateral * ~cells.is_right,
        lateral * cells.is_right,
        third,
        fourth,
    ]
    widths = np.maximum(voxels.mask.spacing_mm.round(2) / cells.rows.spacing_mm.round(2), 1)
    if widths.max() == 1:
        return cells.unmask(np.argmax(amounts, axis=0).astype(np.int8) - 1).data
    sizes = zip(cells.rows.shape, widths, strict=True)
    averages = [build_box_weights(np.arange(n), n, width) for n, width in sizes]
    maps = [apply_separable(cells.unmask(amount).data, averages) for amount in amounts]
    return np.argmax(maps, axis=0).astype(np.int8) - 1


def _assign_boxes(voxels: MaskedVoxels) -> Array:
    """Assign the voxels that a plane cuts to both of its sides, in proportion.

    Otherwise a plane along the grid would give one side a whole slice of interhemispheric CSF.
    """
    to_atlas = (np.linalg.inv(voxels.atlas_to_scan) @ voxels.mask.affine).astype(np.float32)
    index = np.indices(voxels.mask.shape, np.float32, sparse=True)
    sheets, ramps = [], []
    for row in to_atlas[:3]:
        *in_plane, normal = np.argsort(np.abs(row[:3]))
        steps = zip(in_plane, DITHER_STEPS, strict=True)
        dither = sum((index[axis] + voxels.box[axis].start) * step for axis, step in steps) % 1
        sheet = row[3] + sum(row[a] * index[a] for a in in_plane) + row[normal] * (dither - 0.5)
        sheets.append(np.broadcast_to(sheet, voxels.mask.shape))
        ramps.append(np.broadcast_to(row[normal] * index[normal], voxels.mask.shape))
    planes = [
        get_box_index([sheet[i] + ramp[i] for sheet, ramp in zip(sheets, ramps, strict=True)])[mask]
        for i, mask in enumerate(voxels.mask.data)
    ]
    return np.concatenate(planes)
