"""The rows, errors and descriptions that a result keeps of a fit."""

from dataclasses import dataclass

import numpy as np

from segment import stats
from segment.image.volume import Array, Volume
from segment.pipeline.channels import ScanModel
from segment.pipeline.tissues import VolumeSummary
from segment.pipeline.validity import MAX_MISSING_ROW, find_invalid_rows, list_cut_regions
from segment.preprocessing.inputs import ScanInputs
from segment.registration.atlas import get_atlas_icv_points
from segment.results import TISSUES, Acquisition, Covariance, FittedModel, Region
from segment.segmentation.classes import CSF, GM, OTHER
from segment.segmentation.icv import IcvMaskResult
from segment.volumetry.coverage import MissingFractions
from segment.volumetry.regions import ROWS

ATLAS_POINT_SPACING_MM = 4


@dataclass(frozen=True, eq=False)
class VolumeTable:
    """The built-in rows, then the custom ones."""

    regions: tuple[Region, ...]
    volume_ml: Array
    fraction_se_counting: Array
    total: Covariance
    rescan: Covariance


def build_volume_table(
    summary: VolumeSummary,
    custom_names: dict[int, str],
    icv: IcvMaskResult,
    missing: MissingFractions,
    scales: tuple[Array, Array],
) -> VolumeTable:
    """Name the rows, blank those that are invalid, and scale their errors."""
    counts, volume_ml, counting, observed, expected = (
        np.concatenate([getattr(summary.built_in, name), getattr(summary.custom, name)])
        for name in ("voxel_counts", "volume_ml", "counting", "observed", "expected")
    )
    missing_ml = None
    if missing.rows.any():
        lost = np.pad(missing.rows.clip(max=MAX_MISSING_ROW), (0, len(custom_names)))
        missing_ml = volume_ml * (lost / (1 - lost))[:, None]
    region_ml = np.maximum(volume_ml.sum(axis=1, keepdims=True), 1e-12)
    is_invalid = (counts == 0) | (not icv.has_valid_scale)
    is_invalid[: len(ROWS)] |= find_invalid_rows(icv, missing)
    observed[is_invalid] = np.nan
    names = [*ROWS, *(("custom", name, int(label)) for label, name in custom_names.items())]
    matusita = stats.matusita(observed, expected)
    chi2 = stats.chi2_per_dof(observed, expected, len(TISSUES) - 1)
    numbers = zip(counts.astype(int).tolist(), matusita.tolist(), chi2.tolist(), strict=True)
    return VolumeTable(
        regions=tuple(Region(*name, *row) for name, row in zip(names, numbers, strict=True)),
        volume_ml=np.where(is_invalid[:, None], np.nan, volume_ml),
        fraction_se_counting=np.sqrt(np.einsum("rtt->rt", counting).clip(0)) / region_ml,
        total=summary.patterns.build_covariance(scales[0], missing_ml),
        rescan=summary.patterns.build_covariance(scales[1]),
    )


def describe_acquisition(inputs: ScanInputs, scan: Volume, model: ScanModel) -> Acquisition:
    """Shape and voxel size run along the right, front and up axes, whatever the file's order."""
    contrasts = [
        source.contrast or channel.model.contrast
        for source, channel in zip((inputs, *inputs.others), model.channels, strict=True)
    ]
    return {
        "contrast": "+".join(contrasts),
        "shape": list(scan.shape),
        "voxel_mm": scan.spacing_mm.round(3).tolist(),
        **inputs.tags,
    }


def describe_model(model: ScanModel, icv: IcvMaskResult, missing: MissingFractions) -> FittedModel:
    intensities, registration = model.channels[0].model, icv.registration
    atlas_size_mm = np.ptp(get_atlas_icv_points(), axis=1) + ATLAS_POINT_SPACING_MM
    return {
        "intensities": {TISSUES[t]: float(intensities.tissue_means[t]) for t in (CSF, GM)},
        "white_level": intensities.wm_intensity,
        "sigma": float(intensities.sds[:OTHER].mean()),
        "bias_coefficients": intensities.bias_coefficients.tolist(),
        "atlas_to_scan": registration.atlas_to_scan.tolist(),
        "head_size_mm": (atlas_size_mm * registration.fit.scales).tolist(),
        "cut_regions": list_cut_regions(missing),
    }
