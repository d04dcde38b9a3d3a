"""Sums over the voxels of each region: its volumes, and what its errors are computed from."""

from dataclasses import dataclass, fields

import numpy as np

from segment.image.volume import Array
from segment.results import TISSUES, Histogram
from segment.segmentation.classes import CSF, GM, WM
from segment.segmentation.mixture import Channel, IntensityMoments, RegionFits, count_pairs
from segment.segmentation.voxels import MaskedVoxels, sum_by_label

BIN_COUNT = 80
HISTOGRAM_SAMPLES = 200_000
STAIRCASE_EXCESS = 1.5  # area of voxel faces over that of a smooth surface, averaged over normals


@dataclass(frozen=True, eq=False)
class RegionStatistics:
    """What adds up from region to region. The first axis is the region; volumes are in ml."""

    voxel_counts: Array
    volume_ml: Array  # (region, tissue)
    prior_ml: Array  # the same before EM
    counting: Array  # (region, tissue, tissue), in ml squared
    pial_mixed_ml: Array  # the sum of CSF fraction x brain fraction
    white_mixed_ml: Array  # the sum of GM fraction x WM fraction
    edge_ml_per_mm: Array  # the region's part of the mask's surface
    observed: Array  # (region, bin): the histogram of intensities
    expected: Array  # that of the model

    def combine(self, membership: Array) -> RegionStatistics:
        """Sum into other regions, by a (new region, region) matrix."""
        arrays = (getattr(self, field.name) for field in fields(self))
        return RegionStatistics(*(np.tensordot(membership, array, 1) for array in arrays))

    def select(self, regions: slice) -> RegionStatistics:
        return RegionStatistics(*(getattr(self, field.name)[regions] for field in fields(self)))


@dataclass(frozen=True, eq=False)
class IntensityBins:
    """Each voxel's observed and expected intensity, as bins. The end bins are open."""

    edges: Array
    observed: Array
    expected: Array
    kernel: Array  # (expected bin, observed bin): the scatter about the expected intensity

    @classmethod
    def from_channel(cls, channel: Channel, moments: IntensityMoments) -> IntensityBins:
        means, sd = channel.model.tissue_means, float(channel.model.sds[: WM + 1].max())
        margin = 0.2 * np.ptp(means) + 3 * sd
        edges = np.linspace(means.min() - margin, means.max() + margin, BIN_COUNT + 1)
        start, width = float(edges[0]), float(edges[1] - edges[0])
        observed, expected = (
            np.clip((np.nan_to_num(values) - start) / width, 0, BIN_COUNT - 1).astype(np.uint8)
            for values in (channel.values, moments.expected)
        )
        step = len(expected) // HISTOGRAM_SAMPLES + 1
        totals = np.bincount(expected[::step], moments.variances[::step], BIN_COUNT) + sd**2
        variances = totals / (np.bincount(expected[::step], minlength=BIN_COUNT) + 1) / width**2
        distances = np.arange(-BIN_COUNT, 2 * BIN_COUNT) - np.arange(BIN_COUNT)[:, None]
        density = np.exp(-0.5 * np.minimum(distances**2 / variances[:, None], 200))
        kernel = np.add.reduceat(density, np.r_[0, BIN_COUNT + 1 : 2 * BIN_COUNT], axis=1)
        return cls(edges, observed, expected, kernel / kernel.sum(axis=1, keepdims=True))

    def build_histogram(self, fractions: Array) -> Histogram:
        """Build the whole mask's histogram, with the counts that each tissue expects."""
        counts = np.bincount(self.observed, minlength=BIN_COUNT).astype(float)
        step = len(self.expected) // HISTOGRAM_SAMPLES + 1
        sums = sum_by_label(self.expected[::step], BIN_COUNT, fractions[:, ::step]).T
        expected = sums @ self.kernel * (counts.sum() / sums.sum())
        return Histogram(self.edges, counts, dict(zip(TISSUES, expected, strict=True)))


def compute_region_statistics(
    fits: RegionFits, labels: Array, voxels: MaskedVoxels, bins: IntensityBins
) -> RegionStatistics:
    """Sum the voxels of each region that `fits` was fitted to, numbered by `labels`."""
    region_count, voxel_ml = len(fits.voxel_counts), voxels.mask.voxel_ml
    csf, gm, wm = fits.fractions[CSF], fits.fractions[GM], fits.fractions[WM]
    mixed_ml = voxel_ml * sum_by_label(labels, region_count, [csf * (gm + wm), gm * wm])
    observed, expected = (
        count_pairs(labels, region_count, values, BIN_COUNT)
        for values in (bins.observed, bins.expected)
    )
    return RegionStatistics(
        voxel_counts=fits.voxel_counts,
        volume_ml=fits.quantities * voxel_ml,
        prior_ml=fits.prior_quantities * voxel_ml,
        counting=fits.counting * voxel_ml**2,
        pial_mixed_ml=mixed_ml[:, 0],
        white_mixed_ml=mixed_ml[:, 1],
        edge_ml_per_mm=_compute_edge_areas(voxels, labels, region_count),
        observed=observed,
        expected=expected @ bins.kernel,
    )


def _compute_edge_areas(voxels: MaskedVoxels, labels: Array, region_count: int) -> Array:
    areas = np.zeros(region_count)
    for (inside, _), spacing_mm in zip(voxels.faces, voxels.mask.spacing_mm, strict=True):
        face_ml_per_mm = voxels.mask.voxel_ml / spacing_mm
        areas += np.bincount(labels[inside], minlength=region_count) * face_ml_per_mm
    return areas / STAIRCASE_EXCESS
