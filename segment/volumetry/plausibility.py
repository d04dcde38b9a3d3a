"""Metrics of how far a brain's intensities and structures depart from ordinary anatomy.

Atrophy and hydrocephalus are symmetric, and the segmentation explains their intensities, so none
of these metrics responds to them.
"""

import numpy as np

from segment.image.volume import Array, Volume, apply_affine
from segment.registration.atlas import EVERY_SECOND_VOXEL
from segment.registration.intensity import IntensitySummary
from segment.results import BILATERAL_LABELS
from segment.segmentation.anatomy import CoarseAnatomy

MIN_ICV_FRACTION = 0.99  # of a cell, for it to be used
FOCAL_SD_MM = 6.0  # of the Gaussian that averages over sulci, and keeps a lesion of 10 ml
BIAS_SD_MM = 30.0  # smoother differences are attributed to the bias field
POCKET_SD_MM = 8.0
MIN_LOCAL_COVERAGE = 0.6  # of the Gaussian's weight in usable cells
INTENSITY_FLOOR = 0.3  # relative to white matter; added before a logarithm, to steady dark CSF
# Log ratios that ordinary IXI heads exceed in few cells.
MIN_LOG_ASYMMETRY = 0.25
MIN_LOG_RESIDUAL = 0.2
MIN_VESSEL_INTENSITY = 1.35  # relative to white matter, in T1; no unenhanced tissue is as bright
LARGE_STRUCTURES = (
    "cerebral_cortex",
    "cerebral_white_matter",
    "cerebellum_cortex",
    "thalamus",
    "putamen",
    "hippocampus",
)


def compute_intensity_metrics(
    scan: Volume, intensities: IntensitySummary, anatomy: CoarseAnatomy, tissue_means: Array
) -> dict[str, float]:
    """Compare a scan with its mirror image and with its segmentation, on a grid of 4 mm.

    Parameters
    ----------
    scan : Volume
        The preprocessed scan. Zeros are ignored.
    intensities : IntensitySummary
    anatomy : CoarseAnatomy
    tissue_means : (3,)
        Of CSF, grey and white matter, relative to white matter.

    Returns
    -------
    dict
        `asymmetric_ml`: the volume whose local mean differs from that of the other hemisphere.
        `unexplained_ml`: the volume whose local mean differs from what its tissues predict.
        `hyperintense`: the fraction of the ICV that is much brighter than white matter.
        `csf_pocket`: the highest local fraction of CSF outside the ventricles.
    """
    grid = anatomy.labels.crop(EVERY_SECOND_VOXEL)
    fractions = {name: data[EVERY_SECOND_VOXEL] for name, data in anatomy.fractions.items()}
    points_mm = apply_affine(grid.affine, np.indices(grid.shape, np.float32))
    atlas_mm = apply_affine(np.linalg.inv(anatomy.atlas_to_scan), points_mm)
    is_usable = fractions["icv"] > MIN_ICV_FRACTION
    observed = np.zeros(grid.shape, np.float32)
    observed[is_usable] = scan.sample(points_mm[:, is_usable])
    observed[is_usable] /= intensities.compute_reference_intensity(atlas_mm[:, is_usable])
    is_usable &= observed > 0
    wm_weights = (fractions["wm"] * is_usable) ** 4 + 1e-9 * is_usable
    observed /= np.average(observed, weights=wm_weights)

    def average_locally(values: Array, weights: Array, sd_mm: float) -> Array:
        total, weight = (
            grid.with_data(data).smooth(sd_mm).data for data in (values * weights, weights)
        )
        return total / (weight + 1e-6)

    def compute_local_log(values: Array, weights: Array) -> Array:
        return np.log(average_locally(values, weights, FOCAL_SD_MM) + INTENSITY_FLOOR)

    def compute_outlier_ml(log_ratios: Array, weights: Array, limit: float) -> float:
        is_covered = grid.with_data(weights).smooth(FOCAL_SD_MM).data > MIN_LOCAL_COVERAGE
        log_ratios = log_ratios - average_locally(log_ratios, is_covered, BIAS_SD_MM)
        return grid.voxel_ml * np.count_nonzero(is_covered & (np.abs(log_ratios) > limit))

    atlas_mm[0] *= -1
    mirror_mm = apply_affine(anatomy.atlas_to_scan, atlas_mm)
    local_log = compute_local_log(observed, is_usable)
    asymmetry = local_log - grid.with_data(local_log).sample(mirror_mm)
    is_paired = is_usable & (grid.with_data(is_usable).sample(mirror_mm, outside=0) > 0.5)
    tissues = np.array([fractions[name] for name in ("csf", "gm", "wm")])
    expected = np.tensordot(tissue_means, tissues, 1) / np.maximum(tissues.sum(axis=0), 1e-3)
    weights = is_usable * (1 - fractions["wmh"])
    residuals = compute_local_log(observed, weights) - compute_local_log(expected, weights)
    outer_csf = grid.with_data(fractions["csf"] - fractions["ventricles"])
    return {
        "asymmetric_ml": compute_outlier_ml(asymmetry, is_paired, MIN_LOG_ASYMMETRY) / 2,
        "unexplained_ml": compute_outlier_ml(residuals, weights, MIN_LOG_RESIDUAL),
        "hyperintense": float((observed[is_usable] > MIN_VESSEL_INTENSITY).mean()),
        "csf_pocket": float(outer_csf.smooth(POCKET_SD_MM).data.max()),
    }


def compute_structure_metrics(anatomy: CoarseAnatomy) -> dict[str, float]:
    """Measure the structures of a brain that is wholly in the field of view.

    Returns
    -------
    dict
        `structure_asymmetry`: the largest ratio between the sides of a large structure.
        `cerebellum_fraction`: the cerebellum's fraction of the brain.
    """
    counts = np.bincount(anatomy.labels.data.ravel(), minlength=256) + 1
    sides = np.array([counts[list(BILATERAL_LABELS[name])] for name in LARGE_STRUCTURES])
    cerebellum = [
        *BILATERAL_LABELS["cerebellum_cortex"],
        *BILATERAL_LABELS["cerebellum_white_matter"],
    ]
    brain_count = (anatomy.fractions["gm"] + anatomy.fractions["wm"]).sum(dtype=float) + 1
    return {
        "structure_asymmetry": float((sides.max(axis=1) / sides.min(axis=1)).max()),
        "cerebellum_fraction": float(counts[cerebellum].sum() / brain_count),
    }
