"""A linear model of the difference between a visit and the mean of all visits.

It separates what the scanner changed (bias field, contrast, blur) from what the anatomy changed
(shifts of the CSF boundary and of the white matter boundary). Both are fitted together: fitted
alone, the scanner's terms would absorb most of a uniform thinning of the cortex.
"""

from dataclasses import dataclass
from itertools import combinations_with_replacement

import numpy as np
from numpy.polynomial.legendre import legvander

from segment.image.volume import Array, Volume, apply_separable
from segment.stats import robust_weights

# Total degree of the differential bias field. It can be as steep as a whole bias field, when only
# one visit was normalised by the scanner. At degree 8 it absorbs a shift of the outer surface.
FIELD_DEGREE = 6
SHARED_FIELD_DEGREE = 4  # the field common to all visits only scales the change, so it is rough
MAX_LOG_FIELD = 2.0  # bounds the polynomials where they extrapolate, outside the mask
MIN_INTENSITY = 0.02  # relative to white matter, under the logarithm
SAMPLE_COUNT = 40_000  # voxels in the fit: over 400 for each coefficient
RIDGE = 1e-7  # relative to the diagonal of the normal equations
REWEIGHTING_COUNT = 2  # per fit, so that a large local change does not leak into the global terms
WALL_SIGMA_MM = 3.0  # over which both wide CSF and white matter lie near a ventricle's wall
MAD_TO_SD = 1.4826
MIN_SD = 1e-4  # relative to white matter; identical visits have no residual

type Weights = Array | np.float32


@dataclass(frozen=True, eq=False)
class DifferenceFit:
    """Each array has a first axis of visits. Intensities are relative to white matter."""

    log_fields: Array  # (visit_count, *shape): the differential bias that remained
    residuals: Array  # (visit_count, *shape): the difference, minus the scanner's terms
    boundary_coefficients: Array  # (visit_count, 2): intensity change per unit of `boundaries`
    residual_sd: float
    weights: Weights  # of the samples, for the next fit


class DifferenceModel:
    """The design of the regression, for one person's anatomy.

    Parameters
    ----------
    fractions : (3, *shape)
        Shared CSF, GM and WM fractions.
    boundaries : (2, *shape)
        Density of the boundary of CSF, and of that of WM.
    mask : Volume
        The voxels that may enter the fit, on an isotropic grid.
    """

    def __init__(self, fractions: Array, boundaries: Array, mask: Volume) -> None:
        index = np.flatnonzero(mask.data)
        self._index = index[:: max(1, round(len(index) / SAMPLE_COUNT))]
        self._fractions = fractions
        # The ventricles' walls get a term of their own. They move the most, and the CSF that they
        # enclose is what fixes the intensity offset.
        wide_csf = mask.with_data(fractions[0] > 0.5).smooth(WALL_SIGMA_MM).data
        wall = boundaries[0] * wide_csf * mask.with_data(fractions[2]).smooth(WALL_SIGMA_MM).data
        self._anatomy_terms = self._sample(np.array([*boundaries, wall]))
        self._spacing_mm = float(mask.spacing_mm[0])
        self._bases = [legvander(np.linspace(-1, 1, n), FIELD_DEGREE) for n in mask.shape]
        degrees = np.indices((FIELD_DEGREE + 1,) * 3).reshape(3, -1)
        self._degrees = degrees[:, degrees.sum(axis=0) <= FIELD_DEGREE]
        axes = zip(
            self._bases, self._degrees, np.unravel_index(self._index, mask.shape), strict=True
        )
        x, y, z = (basis.T.astype(np.float32)[degree].take(i, axis=1) for basis, degree, i in axes)
        self._polynomials = x * y * z

    def fit_tissue_means(self, template: Array) -> Array:
        """Return the intensities of pure CSF, GM and WM in `template`."""
        return _solve(self._sample(self._fractions), self._sample(template), np.float32(1))

    def fit_log_fields(self, images: Array) -> Array:
        """Fit each visit's whole bias field, such that white matter is 1 once it is removed.

        Parameters
        ----------
        images : (visit_count, *shape)

        Returns
        -------
        (visit_count, *shape)
        """
        samples, (csf, gm, wm) = self._sample(images), self._sample(self._fractions)
        floors = MIN_INTENSITY * np.average(samples, axis=1, weights=wm)
        logs = np.log(np.maximum(samples, floors[:, None]))
        mean = logs.mean(axis=0)
        coefficients = _solve(self._polynomials, logs - mean, wm**2 + gm**2 / 3)
        is_rough = self._degrees.sum(axis=0) <= SHARED_FIELD_DEGREE
        design = np.vstack([self._polynomials[is_rough], gm, csf])
        coefficients[:, is_rough] += _solve(design, mean, (1 - csf) ** 6)[:-2]
        return np.array([self._evaluate_field(visit) for visit in coefficients])

    def fit(
        self, images: Array, template: Array, gradient: Array, weights: Weights
    ) -> DifferenceFit:
        """Regress each of `images` minus `template` on the scanner's and the anatomy's terms.

        Parameters
        ----------
        images : (visit_count, *shape)
        template : (*shape,)
            Their mean.
        gradient : (3, *shape)
            Of `template`, per mm.
        weights : (sample_count,) or scalar
            The robust weights of the previous fit. All visits share them, which keeps the fit
            symmetric.
        """
        pairs = combinations_with_replacement(range(3), 2)
        blurs = [np.gradient(gradient[a], self._spacing_mm, axis=b) for a, b in pairs]
        # Those stencils are wide, and miss the finest detail, which is what interpolation removes.
        blurs.append(
            sum(np.roll(template, n, axis) - template for n in (-1, 1) for axis in range(3))
        )
        scanner_terms = np.array([np.ones_like(template), self._fractions[1], *blurs])
        gains = self._polynomials * self._sample(template)
        design = np.vstack([gains, self._sample(scanner_terms), self._anatomy_terms])
        differences = images - template
        samples = self._sample(differences)
        for _ in range(REWEIGHTING_COUNT):
            coefficients = _solve(design, samples, weights)
            errors = np.sqrt(np.mean((samples - coefficients @ design) ** 2, axis=0))
            sd = max(MAD_TO_SD * float(np.median(errors)), MIN_SD)
            weights = robust_weights(errors / sd).astype(np.float32)
        fields, scanner, boundary = np.split(coefficients, [len(gains), -3], axis=1)
        log_fields = np.array([self._evaluate_field(visit) for visit in fields])
        residuals = differences - log_fields * template - np.tensordot(scanner, scanner_terms, 1)
        return DifferenceFit(log_fields, residuals, boundary[:, :2], sd, weights)

    def _sample(self, data: Array) -> Array:
        return data.reshape(*data.shape[:-3], -1).take(self._index, axis=-1)

    def _evaluate_field(self, coefficients: Array) -> Array:
        cube = np.zeros((FIELD_DEGREE + 1,) * 3)
        cube[tuple(self._degrees)] = coefficients
        level = coefficients @ self._polynomials.mean(axis=1)
        return apply_separable(cube, self._bases).clip(level - MAX_LOG_FIELD, level + MAX_LOG_FIELD)


def _solve(design: Array, targets: Array, weights: Weights) -> Array:
    """Weighted least squares; `design` is (term_count, n) and `targets` is (..., n)."""
    root = np.sqrt(weights)
    scaled = design * root
    normal = (scaled @ scaled.T).astype(float)
    normal += RIDGE * np.diag(np.diag(normal) + 1)
    return np.linalg.solve(normal, scaled @ (targets * root).T).T.astype(np.float32)
