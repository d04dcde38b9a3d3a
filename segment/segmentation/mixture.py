"""Tissue proportions by EM with a fixed N per region, under the anatomical priors.

A draw is a random point of a region, and its class is the tissue at that point. What is observed is
the prior `f` and the intensity `y` of the point's voxel, so that in a region

    P(f, y | class k) = n(f) f[k] / sum of f[k] over the region  x  P(y | f, k).

A voxel's true fractions scatter about `f` as a Dirichlet distribution does. Given that one of its
points is tissue k, its expected intensity then moves by `PRIOR_DISPERSION` of the way from that of
`f` to that of k. Where tissues vary more than that, intensity says little and the priors stand.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from segment import stats
from segment.image.volume import Array
from segment.preprocessing.noise import NoiseEstimate, estimate_noise
from segment.results import TISSUES
from segment.segmentation.classes import CSF, LESION, OTHER, WM
from segment.segmentation.intensity_model import IntensityModel
from segment.segmentation.priors import Priors
from segment.segmentation.voxels import MaskedVoxels, renumber_labels, sum_by_label
from segment.threads import list_chunks, map_in_threads

# Variance of a true fraction about its prior f, over f (1 - f), in a voxel of 1 mm. A misplaced
# boundary changes less of a larger voxel, so it falls as this power of the voxel's RMS side. They
# were chosen on simulations of the training maps: by the volumes' error, and by its change when
# voxels are merged.
PRIOR_DISPERSION, DISPERSION_EXPONENT = 0.4, 0.9
# Of a voxel at the mask's edge: the part that is outside, and its intensity over that of the next
# voxel, which may be marrow. They were chosen with the dispersion.
OUTSIDE_FRACTION_PER_FACE, OUTSIDE_INTENSITY_RATIO = 0.05, 0.6
# Relative to white matter, for a scan that was set to zero outside. It lies between the skull's
# 0.25 and the 0.6 that would leave CSF as it is, which suits the edge of a stripped brain.
TYPICAL_OUTSIDE_INTENSITY = 0.4
TAIL_DEGREES = 20.0  # of the Student t distribution of intensity about its expectation
MAX_LOG_RATIO = 20.0  # of a likelihood ratio; keeps their products within single precision
# The priors also enter as this many unambiguous observations per voxel. Without them a class that
# is nearly absent from a region would be decided by the misfit of the intensity model.
PSEUDOCOUNTS_PER_VOXEL = 0.05
PSEUDOCOUNTS_PER_REGION = 2.0  # a region of a few voxels cannot decide four proportions
LIKELIHOOD_LEVELS = 8  # per class, even in the square root, by which observations are binned
LIKELIHOOD_SAMPLES = 150_000
TOLERANCE = 1e-5  # of EM, in nats per voxel
MAX_CYCLES = 4000  # a subregion of a few voxels can take a thousand, each of which costs little
COUNTED_VOXELS = 1 << 20  # at a time, which bounds the memory of their keys
NOISE_SAMPLES = 100_000
PURE_WM_QUANTILE = 0.9  # white matter is a third of the mask, and a third of it is deep
TISSUE_COUNT = len(TISSUES)
LEVEL_STRIDES = np.float32(LIKELIHOOD_LEVELS) ** np.arange(TISSUE_COUNT, dtype=np.float32)[::-1]


@dataclass(frozen=True, eq=False)
class Channel:
    """One contrast of the head."""

    values: Array  # (voxel,): bias-corrected, relative to white matter; NaN where not observed
    model: IntensityModel
    noise: NoiseEstimate
    dispersion: float  # see PRIOR_DISPERSION

    @classmethod
    def from_image(
        cls, image: Array, voxels: MaskedVoxels, priors: Priors, model: IntensityModel
    ) -> Channel:
        """Normalize a scan, given in the box of `voxels`."""
        corrected, sample = model.correct_bias(image), voxels.select_sample(NOISE_SAMPLES)
        wm = priors.fractions[WM, sample]
        purest = voxels.indices[sample[wm >= np.quantile(wm, PURE_WM_QUANTILE)]]
        side_mm = compute_rms_side(voxels.mask.spacing_mm)
        # Bright CSF stands so far from the brain that the network has resolved its fraction.
        csf_ratio = max(model.tissue_means[CSF], 1)
        dispersion = float(PRIOR_DISPERSION / side_mm**DISPERSION_EXPONENT / csf_ratio)
        noise = estimate_noise(corrected, purest)
        return cls(unmix_outside(corrected, voxels), model, noise, dispersion)


def compute_rms_side(spacing_mm: Array) -> float:
    """Compute a voxel's RMS side in mm. A side under 1 mm counts as 1 mm, as for the network."""
    return float(np.sqrt(np.mean(np.maximum(spacing_mm, 1) ** 2)))


def unmix_outside(image: Array, voxels: MaskedVoxels) -> Array:
    """Get each voxel's intensity, without the partial volume of bone at the edge of the mask.

    Dura mixed with bone would pass for CSF.
    """
    values = image.take(voxels.indices)
    inside, outside = map(np.concatenate, zip(*voxels.faces, strict=True))
    edge, face_owners = np.unique(inside, return_inverse=True)
    neighbours = image.take(outside)
    neighbours[neighbours == 0] = TYPICAL_OUTSIDE_INTENSITY
    signal = (
        OUTSIDE_FRACTION_PER_FACE * OUTSIDE_INTENSITY_RATIO * np.bincount(face_owners, neighbours)
    )
    fraction = OUTSIDE_FRACTION_PER_FACE * np.bincount(face_owners)
    values[edge] = (values[edge] - signal) / (1 - fraction)
    return values


@dataclass(frozen=True, eq=False)
class Observations:
    """The voxels as EM sees them. The last axis of `priors` and `evidence` is the voxel."""

    priors: Array  # by class
    evidence: Array  # by tissue: f[k] P(y | f, k), scaled to sum to 1
    bins: Array  # of each voxel: a row of `likelihoods`
    likelihoods: Array  # (bin, tissue): the mean evidence
    lesion_shares: Array  # of the evidence for white matter


@dataclass(frozen=True, eq=False)
class IntensityMoments:
    """Of each voxel's intensity in the first channel, under the priors."""

    expected: Array
    variances: Array


@dataclass(frozen=True, eq=False)
class RegionFits:
    """EM fits of disjoint regions. Quantities are in voxels, and the first axis is the region."""

    voxel_counts: Array
    prior_quantities: Array  # (region, tissue)
    fractions: Array  # (tissue, voxel): the posterior, whose sums are the fitted quantities
    quantities: Array
    counting: Array  # (region, tissue, tissue): the fixed-N covariance
    converged: Array


def observe_voxels(
    priors: Priors, channels: Sequence[Channel], is_excluded: Array | None = None
) -> tuple[Observations, IntensityMoments]:
    """Compute each voxel's likelihoods. Those of `is_excluded` are certainly `other`."""
    voxel_count = priors.fractions.shape[1]
    class_priors = priors.fractions
    if is_excluded is not None:
        class_priors = np.where(is_excluded, np.arange(LESION + 1)[:, None] == OTHER, class_priors)
    evidence = np.empty((TISSUE_COUNT, voxel_count), np.float32)
    expected, variances = np.empty((2, voxel_count), np.float32)
    lesion_shares = np.empty(voxel_count, np.float32)
    keys, rows, shares = (
        np.empty(voxel_count, np.int16),
        priors.voxel_rows,
        priors.cells.structure_shares,
    )
    local_means = [channel.model.compute_local_means(shares) for channel in channels]

    def observe(chunk: slice) -> None:
        fractions = priors.fractions[:, chunk]
        by_class = class_priors[:, chunk].copy()
        # In reverse, so that the first channel's moments are the ones kept.
        for channel, means in zip(channels[::-1], local_means[::-1], strict=True):
            ratios, expected[chunk], variances[chunk] = _compute_likelihood_ratios(
                fractions, channel.values[chunk], means.take(rows[chunk], axis=1), channel
            )
            by_class *= ratios
        by_class[WM] += by_class[LESION]
        np.divide(by_class[LESION], by_class[WM] + 1e-30, out=lesion_shares[chunk])
        weights = np.divide(
            by_class[:LESION], by_class[:LESION].sum(axis=0), out=evidence[:, chunk]
        )
        levels = np.floor(np.sqrt(weights) * np.float32(LIKELIHOOD_LEVELS - 0.01))
        keys[chunk] = LEVEL_STRIDES @ levels

    map_in_threads(observe, list_chunks(voxel_count))
    bins, used = renumber_labels(keys)
    # The mean over a sample, with the bin's centre as one more voxel for a bin that it misses.
    centres = np.transpose(np.unravel_index(used, (LIKELIHOOD_LEVELS,) * TISSUE_COUNT)) + 0.5
    sample = slice(None, None, voxel_count // LIKELIHOOD_SAMPLES + 1)
    sums = (
        sum_by_label(bins[sample], len(used), evidence[:, sample])
        + (centres / LIKELIHOOD_LEVELS) ** 2
    )
    likelihoods = sums / sums.sum(axis=1, keepdims=True)
    observations = Observations(class_priors, evidence, bins, likelihoods, lesion_shares)
    return observations, IntensityMoments(expected, variances)


def _compute_likelihood_ratios(
    fractions: Array, values: Array, means: Array, channel: Channel
) -> tuple[Array, Array, Array]:
    """Compute P(y | f, k) / P(y | f) for each class; and the mean and variance of y."""
    expected = np.einsum("kv,kv->v", fractions, means)
    offsets = means - expected
    mixing = np.einsum("kv,kv,kv->v", fractions, offsets, offsets)
    variance = channel.model.sds**2 @ fractions + channel.dispersion * mixing
    residuals = values - expected
    # The Student t weight: an outlier counts as a voxel with a large variance.
    precision = (TAIL_DEGREES + 1) / (TAIL_DEGREES * variance + residuals**2)
    offsets *= channel.dispersion
    log_ratios = offsets * (residuals - offsets / 2) * precision
    log_ratios[:, np.isnan(values)] = 0
    np.clip(log_ratios, -MAX_LOG_RATIO, MAX_LOG_RATIO, out=log_ratios)
    return np.exp(log_ratios, out=log_ratios), expected, variance


def fit_regions(observations: Observations, labels: Array, region_count: int) -> RegionFits:
    """Fit the proportions in each region, with its number of voxels fixed.

    Parameters
    ----------
    labels : (voxel,)
        The region of each voxel, from 0 to `region_count` - 1.
    """
    likelihoods, bin_count = observations.likelihoods, len(observations.likelihoods)
    counts = count_pairs(labels, region_count, observations.bins, bin_count)
    priors, evidence = (
        sum_by_label(labels, region_count, values) + 1e-9
        for values in (observations.priors, observations.evidence)
    )
    priors[:, WM] += priors[:, LESION]
    priors = priors[:, :LESION]
    # The first factor undoes the rounding of the bins, which are shared by all regions.
    unrounding = evidence / (counts @ likelihoods + 1e-9)
    scales = unrounding / priors
    voxel_counts = counts.sum(axis=1)
    likelihoods = np.vstack([likelihoods, np.eye(TISSUE_COUNT)])
    pseudocounts = PSEUDOCOUNTS_PER_VOXEL + PSEUDOCOUNTS_PER_REGION / np.maximum(voxel_counts, 1)
    counts = np.hstack([counts, pseudocounts[:, None] * priors])
    augmented, converged = stats.em_quantities(
        likelihoods, counts, TOLERANCE, MAX_CYCLES, priors, scales
    )
    weights = (augmented / priors).T.astype(np.float32) + np.float32(1e-9)
    fractions = np.empty_like(observations.evidence)

    def compute_posterior(chunk: slice) -> None:
        posterior = fractions[:, chunk]
        np.multiply(observations.evidence[:, chunk], weights.take(labels[chunk], 1), out=posterior)
        posterior /= posterior.sum(axis=0)

    map_in_threads(compute_posterior, list_chunks(len(labels)))
    quantities = sum_by_label(labels, region_count, fractions)
    # Sums in single precision fill a region only to about seven digits.
    quantities *= (voxel_counts / np.maximum(quantities.sum(axis=1), 1e-12))[:, None]
    counting = stats.quantity_covariance(likelihoods, counts, augmented, scales=scales)
    counting /= 1 + pseudocounts[:, None, None]  # to the N of the voxels alone
    return RegionFits(voxel_counts, priors, fractions, quantities, counting, converged)


def count_pairs(labels: Array, label_count: int, bins: Array, bin_count: int) -> Array:
    """Count the voxels of each (label, bin)."""
    counts = np.zeros(label_count * bin_count)
    for chunk in list_chunks(len(labels), COUNTED_VOXELS):
        keys = labels[chunk].astype(np.intp)
        keys *= bin_count
        keys += bins[chunk]
        counts += np.bincount(keys, minlength=len(counts))
    return counts.reshape(-1, bin_count)
