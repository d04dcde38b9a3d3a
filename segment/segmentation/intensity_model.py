"""The bias field, and the mean and variance of each tissue's intensity, given the priors.

One weighted regression of intensity on the prior fractions gives the means. A voxel's weight falls
with its partial volume, so pure voxels decide where the scan has any, and mixed ones where it has
none. Nothing is chosen by a threshold, so the model is a continuous function of the image.
"""

from dataclasses import dataclass, replace

import numpy as np
from numpy.polynomial import legendre

from segment.image.volume import Array, apply_separable
from segment.segmentation.classes import (
    CLASSES,
    CSF,
    GM,
    OTHER,
    STRUCTURE_SLICES,
    STRUCTURE_TISSUES,
    STRUCTURES,
    WM,
)
from segment.segmentation.priors import Priors
from segment.segmentation.voxels import MaskedVoxels

SAMPLE_COUNT = 30_000
ITERATION_COUNT = 6
BIAS_ORDER = 4  # total degree of the polynomial; a 7 T field needs the fourth
# The next four were chosen by the error of the volumes, on simulations of the training maps.
# An expected fraction of 0.9 is mostly a pure voxel that the network is unsure of. Taken at face
# value, it would put the tissue's mean beyond its pure voxels, so fractions are raised to a power.
SHARPENING = 4.0
PURITY_EXPONENT = 6.0  # of the largest fractions of a voxel and of its cell, in its weight
MIXING_PENALTY = 1.0  # variance given to a mixed voxel, as a multiple of that between its tissues
KERNEL_WIDTH = 1.5  # in SDs, of the Gaussian weight on a residual
# The pure voxels at which a structure's own mean weighs as much as its tissue's. CSF is one fluid.
SHRINKAGE_SAMPLES = np.where(np.array(STRUCTURE_TISSUES) == CSF, 1e4, 5)
DAMPING = 0.05  # in voxels, for terms of the field that a slab or a cut scan leaves open
# No voxel is pure dura, so its fitted mean is too near that of CSF. Where CSF is dark, the mean is
# at least this fraction of GM's, and this far above CSF's: anything darker counts as CSF.
MIN_OTHER_OVER_GM, MIN_OTHER_CONTRAST = 0.62, 0.12
MIN_RELATIVE_SD = 0.01  # of white matter's intensity; keeps a noise-free image finite
# CSF over white matter is at most 1.6 in PD and at least 1.8 in T2, in published protocols.
T2_CSF_RATIO = 1.7
MAIN_STRUCTURES = [
    STRUCTURES.index(name)
    for name in ("lateral_ventricle", "cerebral_cortex", "cerebral_white_matter")
]
_TISSUES = np.array(STRUCTURE_TISSUES)
_DEGREES = np.array(
    [d for d in np.ndindex((BIAS_ORDER + 1,) * 3) if sum(d) <= BIAS_ORDER], np.intp
).T


@dataclass(frozen=True, eq=False)
class IntensityModel:
    """Means and SDs are relative to cerebral white matter, after bias correction."""

    means: Array  # of each of STRUCTURES, then of `other` and of lesions
    sds: Array  # within each of CLASSES: noise and the tissue's own variation
    bias_coefficients: Array  # of the Legendre polynomial of the log field, over the box
    bias_ratio: float  # the field's 99th over its 1st centile, within the mask
    wm_intensity: float  # in the scan's units, at the field's geometric mean

    @property
    def tissue_means(self) -> Array:
        """Of CSF, cortex and cerebral white matter."""
        return self.means[MAIN_STRUCTURES]

    @property
    def contrast(self) -> str:
        """The name of the order of the tissues' intensities."""
        csf, gm, wm = self.tissue_means
        if csf < 0.75 * min(gm, wm):
            return "t1" if gm < wm else "flair"
        return "t2" if csf > T2_CSF_RATIO * wm else "pd" if gm > wm else "t1"

    def compute_local_means(self, structure_shares: Array) -> Array:
        """Compute the (class, cell) means, from each cell's structures."""
        tissues = [self.means[part] @ structure_shares[part] for part in STRUCTURE_SLICES]
        (csf, gm, wm), other = self.tissue_means, self.means[-2]
        if csf < wm:
            other = max(other, MIN_OTHER_OVER_GM * gm, csf + MIN_OTHER_CONTRAST)
        # In a ventricle, `other` is choroid plexus, which looks like grey matter.
        others = gm + (other - gm) * structure_shares[STRUCTURES.index("outer_csf")]
        return np.array([*tissues, others, np.full_like(others, self.means[-1])], np.float32)

    def fix_means(self, fixed_means: dict[str, float]) -> IntensityModel:
        """Move the structures of "csf" and "gm" so that those tissues have the given means."""
        means = self.means.copy()
        for tissue in (CSF, GM):
            means[STRUCTURE_SLICES[tissue]] += (
                fixed_means[CLASSES[tissue]] - self.tissue_means[tissue]
            )
        return replace(self, means=means)

    def correct_bias(self, image: Array) -> Array:
        """Divide the scan, in its box, by the field and by white matter's intensity."""
        tensor = np.zeros((BIAS_ORDER + 1,) * 3)
        tensor[tuple(_DEGREES)] = -self.bias_coefficients
        gain = apply_separable(tensor, [_build_polynomials(n) for n in image.shape])
        np.exp(np.clip(gain, -5, 5, out=gain), out=gain)
        gain *= image
        gain /= np.float32(self.wm_intensity)
        return gain


def fit_intensity_model(
    image: Array,
    voxels: MaskedVoxels,
    priors: Priors,
    is_usable: Array | None = None,
    sample_count: int = SAMPLE_COUNT,
) -> IntensityModel:
    """Fit the model to a sample of the voxels, by robust Gauss-Newton steps.

    Parameters
    ----------
    image : (x, y, z)
        The scan in the box of `voxels`.
    is_usable : (voxel,), optional
        The voxels that may enter the fit.
    """
    sample = voxels.select_sample(sample_count)
    sample = sample if is_usable is None else sample[is_usable[sample]]
    fractions = priors.fractions[:, sample]
    rows = priors.voxel_rows[sample]
    shares, cell_fractions = (
        priors.cells.structure_shares[:, rows],
        priors.cells.fractions[:OTHER, rows],
    )
    sharpened = fractions[:OTHER] ** SHARPENING
    design = shares * (sharpened / (sharpened.sum(axis=0) + 1e-30))[_TISSUES]
    x, y, z = (
        _build_polynomials(n).T.astype(np.float32).take(position, axis=1)
        for n, position in zip(image.shape, voxels.get_positions(sample), strict=True)
    )
    basis = x[_DEGREES[0]] * y[_DEGREES[1]] * z[_DEGREES[2]]
    observed = image.take(voxels.indices[sample])
    scale = float(observed.mean(dtype=float))
    coefficients, values = np.zeros(len(basis)), observed / np.float32(scale)
    purity = fractions[:OTHER].max(axis=0) ** PURITY_EXPONENT + 1e-6
    purity *= (cell_fractions.max(axis=0) + 1e-3) ** PURITY_EXPONENT
    composition = shares * (fractions[:OTHER] / (fractions[:OTHER].sum(axis=0) + 1e-30))[_TISSUES]
    weights, means = purity, np.ones(len(STRUCTURES), np.float32)
    for _ in range(ITERATION_COUNT):
        step = _solve_step(design, basis[1:], values, weights, means)
        means += step[: len(means)]
        coefficients[1:] += step[len(means) :]
        log_field = np.clip(coefficients.astype(np.float32) @ basis, -5, 5)
        values = observed * np.exp(-log_field) / np.float32(scale)
        residuals = values - means @ design
        mixing = np.maximum(means**2 @ composition - (means @ composition) ** 2, 0)
        variances = _fit_variances(fractions, residuals, mixing)
        variance = variances @ fractions
        weights = purity / (variance + MIXING_PENALTY * mixing)
        weights *= np.exp(-np.minimum(residuals**2 / (2 * KERNEL_WIDTH**2 * variance), 10))
    # Dura, vessels and lesions have no single intensity, so they stay out of the regression.
    irregular = fractions[OTHER:] ** SHARPENING + 1e-12
    irregular_means, variances[OTHER:] = irregular @ values / irregular.sum(axis=1), variances[WM]
    wm_mean, offset = max(float(means[MAIN_STRUCTURES[WM]]), 0.05), float(log_field.mean())
    coefficients[0] -= offset
    return IntensityModel(
        means=np.r_[means, irregular_means] / wm_mean,
        sds=np.sqrt(variances) / wm_mean,
        bias_coefficients=coefficients,
        bias_ratio=float(np.exp(np.ptp(np.quantile(log_field, (0.01, 0.99))))),
        wm_intensity=scale * wm_mean * float(np.exp(offset)),
    )


def _solve_step(design: Array, basis: Array, values: Array, weights: Array, means: Array) -> Array:
    """Solve one Gauss-Newton step of means and field, with each mean shrunk to its tissue's."""
    roots, count, expected = np.sqrt(weights / weights.mean()), len(means), means @ design
    jacobian = np.vstack([design * roots, basis * (expected * roots)])
    normal = (jacobian @ jacobian.T).astype(float)
    rhs = (jacobian @ (roots * (values - expected))).astype(float)
    membership = np.eye(OTHER)[_TISSUES]
    sizes = membership * (normal.diagonal()[:count, None] + 1e-9)
    deviation = np.eye(count) - membership @ (sizes / sizes.sum(axis=0)).T
    penalty = deviation.T @ (SHRINKAGE_SAMPLES[:, None] * deviation)
    normal[:count, :count] += penalty
    rhs[:count] -= penalty @ means
    return np.linalg.solve(normal + DAMPING * np.eye(len(normal)), rhs)


def _fit_variances(fractions: Array, residuals: Array, mixing: Array) -> Array:
    """Estimate each class's variance from the mean absolute residual of its purest voxels."""
    purity = np.square(np.square(fractions))
    purity *= purity / (1 + mixing / np.float32(np.mean(residuals**2) + 1e-12))
    pooled = float(np.abs(residuals).mean())
    deviations = (purity @ np.abs(residuals) + pooled) / (purity.sum(axis=1) + 1)
    return (np.pi / 2 * deviations**2 + MIN_RELATIVE_SD**2).astype(np.float32)


def _build_polynomials(length: int) -> Array:
    return legendre.legvander(np.linspace(-1, 1, length), BIAS_ORDER)
