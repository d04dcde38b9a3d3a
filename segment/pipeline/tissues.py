"""EM in the built-in and the custom regions, and the sums that follow from it."""

from dataclasses import dataclass

import numpy as np

from segment import stats
from segment.image.volume import Array
from segment.pipeline.channels import MaskedScan, ScanModel, add_contrasts, model_scan
from segment.preprocessing.inputs import ScanInputs
from segment.preprocessing.intensity import PreprocessedScan
from segment.registration.nonlinear import Warp, register_to_mni
from segment.results import BOXES, Histogram
from segment.segmentation.anatomy import CoarseAnatomy
from segment.segmentation.classes import WM
from segment.segmentation.icv import IcvMaskResult
from segment.segmentation.mixture import Observations, fit_regions, observe_voxels
from segment.segmentation.priors import Priors
from segment.segmentation.structures import build_coarse_anatomy, measure_structures
from segment.threads import run_concurrently
from segment.volumetry.error_sources import ErrorPatterns, build_error_patterns
from segment.volumetry.parcellation import parcellate_anatomy
from segment.volumetry.regions import Subregions, assign_subregions
from segment.volumetry.volumes import IntensityBins, RegionStatistics, compute_region_statistics

# A supplied mask is taken as the true ICV, up to its rounding to whole voxels.
MASK_ROUNDING_VOXELS = 0.02


@dataclass(frozen=True, eq=False)
class Localisation:
    """Where the head's parts are. Both are None if the atlas does not fit."""

    anatomy: CoarseAnatomy | None
    warp: Warp | None
    subregions: Subregions


@dataclass(frozen=True, eq=False)
class TissueFit:
    """The fit of one scan."""

    model: ScanModel
    localisation: Localisation
    observations: Observations | None  # kept only if there are custom regions to fit
    bins: IntensityBins
    fractions: Array  # (tissue, voxel)
    lesions: Array  # (voxel,): the fraction that is lesion, which is part of the white matter
    converged: bool
    statistics: RegionStatistics  # of the subregions


@dataclass(frozen=True, eq=False)
class VolumeSummary:
    """The sums of one scan, before its errors are scaled."""

    built_in: RegionStatistics
    custom: RegionStatistics
    patterns: ErrorPatterns
    histogram: Histogram

    @property
    def matusita(self) -> float:
        """The distance between the whole mask's histogram and the model's."""
        return float(stats.matusita(self.built_in.observed[0], self.built_in.expected[0]))


def fit_tissues(
    inputs: ScanInputs, preprocessed: PreprocessedScan, scan: MaskedScan, priors: Priors
) -> TissueFit:
    """Model the intensities, divide the mask into subregions, and fit the proportions in each."""

    def observe() -> tuple[ScanModel, Observations, IntensityBins]:
        model = add_contrasts(model_scan(inputs, scan, priors), inputs, preprocessed)
        observations, moments = observe_voxels(model.priors, model.channels, model.is_excluded)
        return model, observations, IntensityBins.from_channel(model.channels[0], moments)

    observed, localisation = run_concurrently(observe, lambda: _localise(scan, priors))
    model, observations, bins = observed
    labels = localisation.subregions.labels
    fits = fit_regions(observations, labels, len(localisation.subregions))
    statistics = compute_region_statistics(fits, labels, model.voxels, bins)
    lesions = fits.fractions[WM] * observations.lesion_shares
    has_regions = inputs.regions is not None or inputs.atlas is not None
    return TissueFit(
        model,
        localisation,
        observations if has_regions else None,
        bins,
        fits.fractions,
        lesions,
        bool(fits.converged.all()),
        statistics,
    )


def summarise_volumes(
    icv: IcvMaskResult,
    fit: TissueFit,
    custom_labels: Array | None = None,
    custom_count: int = 0,
) -> VolumeSummary:
    """Sum the rows and the structures, and fit each custom region.

    Parameters
    ----------
    custom_labels : (voxel,), optional
        Each voxel's custom region, from 0; `custom_count` for a voxel that is in none.
    """
    voxels, subregions = fit.model.voxels, fit.localisation.subregions
    custom = fit.statistics.select(slice(0))
    if custom_labels is not None:
        assert fit.observations is not None
        fits = fit_regions(fit.observations, custom_labels, custom_count + 1)
        custom = compute_region_statistics(fits, custom_labels, voxels, fit.bins)
        custom = custom.select(slice(custom_count))
    edge_errors_mm = np.full(len(BOXES), MASK_ROUNDING_VOXELS * voxels.mask.spacing_mm.mean())
    if icv.surface is not None and icv.source == "automatic":
        edge_errors_mm = icv.surface.errors_by_box_mm
    structures = measure_structures(
        fit.model.priors, fit.fractions, fit.lesions, voxels.mask.voxel_ml
    )
    return VolumeSummary(
        built_in=fit.statistics.combine(subregions.build_membership()),
        custom=custom,
        patterns=build_error_patterns(
            subregions, fit.statistics, custom, structures, edge_errors_mm
        ),
        histogram=fit.bins.build_histogram(fit.fractions),
    )


def _localise(scan: MaskedScan, priors: Priors) -> Localisation:
    voxels = scan.voxels
    if not scan.fits_atlas:
        return Localisation(None, None, assign_subregions(voxels, priors, None))
    anatomy = build_coarse_anatomy(priors.cells, voxels.atlas_to_scan)
    gm, wm, ventricles = (
        anatomy.labels.with_data(anatomy.fractions[name]) for name in ("gm", "wm", "ventricles")
    )
    warp = register_to_mni(gm, wm, ventricles, voxels.atlas_to_scan, field_of_view=voxels.scan_grid)
    parcellation = parcellate_anatomy(anatomy.labels, warp)
    return Localisation(anatomy, warp, assign_subregions(voxels, priors, parcellation))
