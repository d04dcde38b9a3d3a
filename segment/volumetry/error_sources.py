"""How each source of error moves the volumes, at unit scale. `uncertainty` gives the scales.

Patterns are sums over this scan's voxels, so they grow with partial volume, with surface, and with
the network's own uncertainty.
"""

from dataclasses import dataclass

import numpy as np

from segment.image.volume import Array
from segment.results import STRUCTURE_MEASURES, TISSUES, VENTRICLES, Covariance
from segment.segmentation.classes import GM, STRUCTURE_TISSUES, STRUCTURES, WM
from segment.segmentation.structures import StructureVolumes
from segment.volumetry.regions import ROWS, Subregions, get_rows
from segment.volumetry.volumes import RegionStatistics

SHARED_SOURCES = ("pial_boundary", "white_boundary", "dura", "disagreement", "edge")
LOCAL_SOURCES = ("local_mixing", "local_edge", "boxes", "compartments", "parcellation")
SOURCES = (*SHARED_SOURCES, *LOCAL_SOURCES, "structure", "lesions")
VOLUME_MEASURES = ("icv", "brain", "wmh", *STRUCTURE_MEASURES)

CSF_FOR_GM = np.array([1.0, -1, 0, 0])
GM_FOR_WM = np.array([0.0, 1, -1, 0])
OTHER_FOR_CSF = np.array([-0.85, -0.15, 0, 1])  # dura borders on CSF, and less often on cortex
EDGE_COMPOSITION = np.array([0.45, 0.05, 0, 0.5])  # of the outermost mm, on the training maps
# A boundary's local errors average out, so a structure's error grows as a power of its surface.
SURFACE_EXPONENT = 0.75


@dataclass(frozen=True, eq=False)
class ErrorPatterns:
    """The covariance that each source adds when its scale is 1."""

    shared: Array  # (region, tissue, SHARED_SOURCES), in ml
    built_in: Array  # (LOCAL_SOURCES, row x tissue, row x tissue), in ml squared
    custom: Array  # (LOCAL_SOURCES, custom region, tissue, tissue)
    structures: StructureVolumes
    tissue_ml: Array  # of the whole mask

    def build_covariance(self, scales: Array, missing_ml: Array | None = None) -> Covariance:
        """Combine the sources. `missing_ml`, by region and tissue, is one more shared source."""
        shared_scales, local_scales, _ = np.split(scales, [len(SHARED_SOURCES), -2])
        built_in, custom = (
            np.tensordot(local_scales**2, p, 1) for p in (self.built_in, self.custom)
        )
        shared = self.shared * shared_scales
        if missing_ml is None:
            return Covariance(SHARED_SOURCES, shared, (built_in, *custom))
        return Covariance(
            (*SHARED_SOURCES, "missing"), np.dstack([shared, missing_ml]), (built_in, *custom)
        )

    def compute_row_variances(self) -> Array:
        """Compute (source, row x tissue) variances of the built-in rows."""
        shared = self.shared[: len(ROWS)].reshape(-1, len(SHARED_SOURCES)).T ** 2
        local = np.einsum("sii->si", self.built_in)
        return np.vstack([shared, local, np.zeros((2, local.shape[1]))])

    def compute_measure_variances(self) -> Array:
        """Compute (source, measure) variances of `VOLUME_MEASURES`."""
        weights, individual = np.zeros((len(VOLUME_MEASURES), len(TISSUES))), []
        weights[0], weights[1, [GM, WM]] = 1, 1
        for row, name in zip(weights, VOLUME_MEASURES, strict=True):
            ambiguous_ml = self.structures.ambiguous_ml.get(name, 0.0)
            individual.append([0, ambiguous_ml] if name == "wmh" else [ambiguous_ml, 0])
            if name in STRUCTURE_MEASURES:  # it shares its tissue's relative error
                kind = name.removesuffix("_left").removesuffix("_right")
                tissue = STRUCTURE_TISSUES[STRUCTURES.index(kind)]
                row[tissue] = self.structures.volume_ml[name] / (self.tissue_ml[tissue] + 1e-9)
        whole = self.built_in[:, : len(TISSUES), : len(TISSUES)]
        return np.vstack(
            [
                (weights @ self.shared[0]).T ** 2,
                np.einsum("ma,sab,mb->sm", weights, whole, weights).clip(0),
                np.transpose(individual) ** (2 * SURFACE_EXPONENT),
            ]
        )


def build_error_patterns(
    subregions: Subregions,
    statistics: RegionStatistics,
    custom: RegionStatistics,
    structures: StructureVolumes,
    edge_errors_mm: Array,
) -> ErrorPatterns:
    """Build the patterns of one scan.

    Parameters
    ----------
    statistics, custom
        Of the subregions, and of the custom regions, of which there may be none.
    edge_errors_mm : (box,)
        The expected error of the mask's surface in each box.
    """
    membership, mean_edge_mm = subregions.build_membership(), float(edge_errors_mm.mean())
    rows = statistics.combine(membership)

    def sum_blocks(blocks: Array) -> Array:
        weighted = membership[:, None, :] * membership
        summed = weighted.reshape(-1, len(blocks)) @ blocks.reshape(len(blocks), -1)
        size = len(ROWS) * len(TISSUES)
        return (
            summed.reshape(len(ROWS), len(ROWS), *blocks.shape[1:])
            .swapaxes(1, 2)
            .reshape(size, size)
        )

    local = _build_local_blocks(statistics, edge_errors_mm[subregions.indices[0]])
    transfers = [
        _build_transfers(rows, "boxes"),
        _build_transfers(rows, "compartments"),
        _build_transfers(rows, "lobes") + _build_transfers(rows, "csf_spaces"),
    ]
    custom_blocks = _build_local_blocks(custom, mean_edge_mm)
    return ErrorPatterns(
        shared=np.concatenate([_build_shared(part, mean_edge_mm) for part in (rows, custom)]),
        built_in=np.array([*map(sum_blocks, local), *transfers]),
        custom=np.concatenate([custom_blocks, np.zeros((len(transfers), *custom.counting.shape))]),
        structures=structures,
        tissue_ml=rows.volume_ml[0],
    )


def _build_shared(regions: RegionStatistics, edge_error_mm: float) -> Array:
    patterns: list[Array] = [
        np.outer(regions.pial_mixed_ml, CSF_FOR_GM),
        np.outer(regions.white_mixed_ml, GM_FOR_WM),
        np.outer(regions.edge_ml_per_mm + regions.volume_ml[:, -1], OTHER_FOR_CSF),
        regions.volume_ml - regions.prior_ml,
        np.outer(regions.edge_ml_per_mm * edge_error_mm, EDGE_COMPOSITION),
    ]
    return np.stack(patterns, axis=-1)


def _build_local_blocks(regions: RegionStatistics, edge_error_mm: Array | float) -> Array:
    """Build (2, region, tissue, tissue): mixing and edge errors, independent between regions."""

    def build_block(size_ml: Array, direction: Array) -> Array:
        variances = np.maximum(size_ml, 0) ** (2 * SURFACE_EXPONENT)
        return np.multiply.outer(variances, np.outer(direction, direction))

    mixing = build_block(regions.pial_mixed_ml, CSF_FOR_GM)
    mixing += build_block(regions.white_mixed_ml, GM_FOR_WM)
    mixing += build_block(regions.volume_ml[:, -1], OTHER_FOR_CSF)
    return np.array([mixing, build_block(regions.edge_ml_per_mm * edge_error_mm, EDGE_COMPOSITION)])


def _build_transfers(rows: RegionStatistics, scheme: str) -> Array:
    """Build the covariance of volume that passes between the regions of a scheme."""
    indices = get_rows(scheme)
    to_rows = np.eye(len(ROWS))[:, indices]
    if scheme == "compartments":
        is_ventricle = np.arange(len(indices)) < len(VENTRICLES)
        to_rows[get_rows("totals")] = [is_ventricle, ~is_ventricle]
    covariance = np.zeros((len(ROWS), len(TISSUES)) * 2)
    for tissue, volumes_ml in enumerate(rows.volume_ml[indices].T):
        # Each region errs as its surface does, conditional on the sum of the errors being zero.
        variances = np.maximum(volumes_ml, 0) ** (4 / 3 * SURFACE_EXPONENT)
        block = np.diag(variances) - np.outer(variances, variances) / (variances.sum() + 1e-12)
        covariance[:, tissue, :, tissue] = to_rows @ block @ to_rows.T
    return covariance.reshape(len(ROWS) * len(TISSUES), -1)
