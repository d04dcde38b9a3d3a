"""The first estimate of the tissues' intensities, before the whole head is segmented."""

from dataclasses import dataclass

import numpy as np

from segment.image.volume import Array
from segment.segmentation.classes import CLASSES, CSF, GM, OTHER, WM
from segment.segmentation.encoding import encode_contrast
from segment.segmentation.intensity_model import IntensityModel, fit_intensity_model
from segment.segmentation.priors import MIN_PRIOR, predict_priors
from segment.segmentation.voxels import MaskedVoxels

# A coronal slab of the atlas that holds both lateral ventricles, white matter and three lobes.
SLAB_CENTRE_MM, SLAB_HALF_WIDTH_MM = -8.0, 15.0
SLAB_QUANTILES = (0.25, 0.75)  # of the mask's extent, between which a cut scan's slab is kept
CUT_MARGIN_MM = 3.0  # the network is least reliable beside the slab's faces
SAMPLE_COUNT = 12_000
# The ranks of CSF, GM and WM, from dark to bright.
TISSUE_RANKS = {"t1": [0, 1, 2], "t2": [2, 1, 0], "pd": [2, 1, 0], "flair": [0, 2, 1]}
# CSF and GM over WM, and the quantile of the slab at which WM lies.
TYPICAL_CONTRASTS = {"t1": (0.3, 0.75, 0.85), "flair": (0.2, 1.2, 0.45), "t2": (3.0, 1.4, 0.15)}
TEMPLATE_DISCOUNT = 0.85  # the template also sees the scalp, and so decides near ties
MAX_T1_CSF_RATIO = 0.5  # of CSF over WM
MAX_TISSUE_SD = 0.12  # relative to WM; within GM and WM, a sound fit has 0.03 to 0.1
CLUSTER_ITERATIONS = 20
MIN_RATIO = 0.01  # of a tissue's intensity over white matter's


@dataclass(frozen=True, eq=False)
class Contrast:
    """`codes` are those of `encode_contrast`."""

    name: str
    codes: Array


def measure_contrast(
    image: Array,
    voxels: MaskedVoxels,
    is_valid: Array,
    fixed_means: dict[str, float] | None = None,
    template_contrast: str | None = None,
) -> Contrast:
    """Segment a slab with the network's own estimate of the contrast, and fit the tissue means.

    Parameters
    ----------
    image, is_valid : (x, y, z)
        The scan in the box of `voxels`, and the voxels of the mask that have a value.
    fixed_means
        "csf" and "gm" relative to white matter, to use in place of the fitted ones.
    template_contrast
        That of the best template. The network's estimate can fail, as with a faint cortex or very
        large ventricles. If the fit contradicts the template or is poor, the slab is also segmented
        as each typical contrast, and the fit with the smallest residuals is kept.
    """
    row = (np.linalg.inv(voxels.atlas_to_scan) @ voxels.mask.affine)[1].astype(np.float32)
    x, y, z = (
        step * np.arange(n, dtype=np.float32) for step, n in zip(row, image.shape, strict=False)
    )
    distances_mm = np.add.outer(np.add.outer(x, y) + row[3], z)
    sparse = (slice(None, None, 2),) * 3
    limits = np.quantile(distances_mm[sparse][is_valid[sparse]], SLAB_QUANTILES)
    distances_mm -= np.clip(SLAB_CENTRE_MM, *limits)
    np.abs(distances_mm, out=distances_mm)
    slab, box = voxels.select_part(is_valid & (distances_mm < SLAB_HALF_WIDTH_MM))
    image = np.ascontiguousarray(image[box])
    is_interior = distances_mm[box][slab.mask.data] < SLAB_HALF_WIDTH_MM - CUT_MARGIN_MM

    def fit_slab(codes: Array | None) -> IntensityModel:
        priors = predict_priors(image, slab, slab.mask.data, codes)
        return fit_intensity_model(image, slab, priors, is_interior, SAMPLE_COUNT)

    model = fit_slab(None)
    if model.contrast != template_contrast or model.sds[[GM, WM]].mean() > MAX_TISSUE_SD:
        candidates = [model, *map(fit_slab, _encode_typical_contrasts(image.take(slab.indices)))]
        model = min(candidates, key=lambda fit: _compute_cost(fit, template_contrast))
    wm_mean = 1 / model.correct_bias(image).take(slab.indices[is_interior]).mean()
    csf, gm, _ = (model.fix_means(fixed_means) if fixed_means else model).tissue_means.clip(
        MIN_RATIO
    )
    return Contrast(model.contrast, np.array([encode_contrast(csf, gm, wm_mean)], np.float32))


def _compute_cost(model: IntensityModel, template_contrast: str | None) -> float:
    """Sum the tissues' residual SDs, in the scan's units."""
    factor = TEMPLATE_DISCOUNT if model.contrast == template_contrast else 1.0
    if model.contrast == "t1":  # a PD with its tissues exchanged also fits, with too bright a CSF
        factor *= max(1, float(model.tissue_means[CSF]) / MAX_T1_CSF_RATIO)
    return factor * float(model.sds[:OTHER].sum()) * model.wm_intensity


def _encode_typical_contrasts(values: Array) -> list[Array]:
    relative = values[:: len(values) // SAMPLE_COUNT + 1] / values.mean()
    return [
        np.array([encode_contrast(csf, gm, np.quantile(relative, quantile))], np.float32)
        for csf, gm, quantile in TYPICAL_CONTRASTS.values()
    ]


def cluster_intensities(values: Array, contrast: str) -> Array:
    """Compute (class, voxel) priors by k-means, for an image whose anatomy is not a head's."""
    sample = values[:: len(values) // SAMPLE_COUNT + 1]
    low, high = np.quantile(sample, (0.02, 0.98))
    means: Array = np.linspace(low, high, 3)
    for _ in range(CLUSTER_ITERATIONS):
        distances: Array = sample - means[:, None]
        nearest = np.abs(distances).argmin(axis=0)
        sums: Array = np.bincount(nearest, sample, 3)
        counts: Array = np.bincount(nearest, None, 3)
        means = (sums + means) / (counts + 1)
    variance = np.mean((sample - means[nearest]) ** 2) + (MIN_RATIO * means.max()) ** 2
    costs = (values - means[TISSUE_RANKS[contrast], None]) ** 2 / (2 * variance)
    fractions = np.full((len(CLASSES), len(values)), MIN_PRIOR, np.float32)
    fractions[:3] += np.exp(costs.min(axis=0) - costs)
    return fractions / fractions.sum(axis=0)
