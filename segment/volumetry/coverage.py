"""How much of each region and structure a scan does not show."""

from dataclasses import dataclass

import numpy as np

from segment.image.volume import Array, Volume, apply_affine
from segment.registration.atlas import (
    EVERY_SECOND_VOXEL,
    GRID,
    get_atlas_icv_points,
    get_box_index,
    get_probability_map,
    load_atlas_array,
)
from segment.registration.nonlinear import Warp
from segment.results import MEASURE_UNITS, STRUCTURE_LABELS, VENTRICLES
from segment.volumetry.parcellation import parcellate_anatomy
from segment.volumetry.regions import CODE_SHAPE, ROWS, SUPRATENTORIAL, Subregions

MIN_MISSING_POINTS = 20  # 1.3 ml: fewer are the error of the registration


@dataclass(frozen=True, eq=False)
class MissingFractions:
    """The fraction of each part, in the atlas, that is outside the field of view or erased."""

    rows: Array  # in the order of ROWS
    measures: dict[str, float]


def compute_missing_fractions(missing_points_mm: Array, warp: Warp | None) -> MissingFractions:
    """Count the atlas's points that are missing, by region and by structure.

    Parameters
    ----------
    missing_points_mm : (3, n)
        A subset of `get_atlas_icv_points`.
    warp
        The scan's registration to MNI space; None if the atlas does not fit.
    """
    if warp is None or missing_points_mm.shape[1] < MIN_MISSING_POINTS:
        return MissingFractions(np.zeros(len(ROWS)), dict.fromkeys(MEASURE_UNITS, 0.0))
    atlas = Volume(load_atlas_array("structures", "labels"), GRID.crop(EVERY_SECOND_VOXEL).affine)
    points = get_atlas_icv_points()
    index, missing_index = (
        tuple(np.rint(apply_affine(np.linalg.inv(atlas.affine), p)).astype(int))
        for p in (points, missing_points_mm)
    )
    missing = np.zeros(atlas.shape, bool)
    missing[missing_index] = True
    is_missing, labels = missing[index], atlas.data[index]
    parcellation = parcellate_anatomy(Volume(atlas.data, warp.atlas_to_scan @ atlas.affine), warp)
    compartments = SUPRATENTORIAL + (get_probability_map("infratentorial").sample(points) > 0.5)
    for ventricle, name in enumerate(VENTRICLES):
        compartments[labels == STRUCTURE_LABELS[name]] = ventricle
    schemes = (parcellation.lobes.data[index], parcellation.csf_spaces.data[index])
    codes = np.ravel_multi_index((get_box_index(points), compartments, *schemes), CODE_SHAPE)
    subregions = Subregions.from_codes(codes)
    membership = subregions.build_membership()
    lost, total = (membership @ np.bincount(subregions.labels, w) for w in (is_missing, None))
    selections = {name: labels == label for name, label in STRUCTURE_LABELS.items()}
    selections["brain"] = (labels > 0) & ~selections["outer_csf"]
    selections["wmh"] = np.logical_or(
        selections["cerebral_white_matter_left"], selections["cerebral_white_matter_right"]
    )
    measures = {
        name: float(is_missing[s].mean()) for name, s in selections.items() if name in MEASURE_UNITS
    }
    return MissingFractions(
        lost / np.maximum(total, 1), dict.fromkeys(MEASURE_UNITS, 0.0) | measures
    )
