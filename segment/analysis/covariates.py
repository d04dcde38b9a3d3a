"""The effects of covariates on a feature's mean and variance, and their removal.

Covariates are arrays by column name: floats for numbers, text for categories.
"""

from collections.abc import Mapping
from dataclasses import dataclass

import msgspec
import numpy as np

from segment.analysis.participants import average_by_group, compute_row_weights
from segment.analysis.values import SEX_NAMES, normalize_sex
from segment.errors import InputError
from segment.image.volume import Array

type Covariates = Mapping[str, Array]

# Knots of a number's natural cubic spline, by the participants needed; with fewer, it is linear.
# The quantiles are the customary ones for restricted cubic splines.
KNOT_QUANTILES = {
    500: (0.05, 0.275, 0.5, 0.725, 0.95),
    120: (0.05, 0.35, 0.65, 0.95),
    30: (0.1, 0.5, 0.9),
}
MIN_RESIDUAL_DF = 3  # participants beyond one for each term: the fewest that give a variance
# The prior SD of an effect on the log variance, per SD or level. With it, a site of two
# participants gets about the common variance.
LOG_VARIANCE_PRIOR_SD = 0.7
MAX_SCORING_STEPS = 50


class Term(msgspec.Struct, frozen=True, eq=False):
    """The encoding of one covariate as centred columns of a design matrix."""

    name: str
    levels: tuple[str, ...]  # empty for a number
    limits: tuple[float, ...]  # the smallest and largest fitted number
    knots: Array
    centre: Array
    scale: Array
    average_levels: tuple[str, ...] = ()  # added by calibration, and encoded as the average level

    def encode(self, values: Array) -> Array:
        """Return (row_count, column_count). An unknown level is encoded as the average level."""
        if not self.levels:
            return (_build_spline_basis(values, self.knots) - self.centre) / self.scale
        indicators = _build_indicators(self.name, values, self.levels)
        return (indicators - self.centre) * indicators.any(axis=1, keepdims=True)

    def is_outside(self, values: Array) -> Array:
        """Which values are beyond the fitted numbers, or of an unknown level."""
        if self.levels:
            levels = (*self.levels, *self.average_levels)
            return ~_build_indicators(self.name, values, levels).any(axis=1)
        return (values < self.limits[0]) | (values > self.limits[1])

    def get_average(self) -> float | str:
        """Return the mean of a number, or a level that is encoded as the average one."""
        return "" if self.levels else float(self.centre[0])

    def describe(self) -> str:
        """Return the fitted levels or range, for messages."""
        levels = ", ".join((*self.levels, *self.average_levels))
        return levels or f"{self.limits[0]:.4g} to {self.limits[1]:.4g}"


@dataclass(frozen=True, eq=False)
class Design:
    """Design matrices for the mean and for the log variance. Each starts with the intercept."""

    mean: Array
    variance: Array

    def select_rows(self, selection: Array) -> Design:
        return Design(self.mean[selection], self.variance[selection])


class LocationScaleModel(msgspec.Struct, frozen=True, eq=False):
    """The mean and log variance of each feature, as linear functions of a `Design`."""

    mean: Array  # (design column, feature)
    log_variance: Array
    mean_covariance: Array  # of the coefficients, divided by the residual variance
    log_variance_covariance: Array

    def predict_mean(self, design: Design) -> Array:
        return design.mean @ self.mean

    def predict_sd(self, design: Design) -> Array:
        return np.exp(design.variance @ self.log_variance / 2)

    def predict_relative_sd(self, design: Design) -> Array:
        """Return the SD divided by that at average covariates."""
        return self.predict_sd(design) / np.exp(self.log_variance[0] / 2)

    def residualise(self, values: Array, design: Design) -> Array:
        """Return the values that the same participants would have with average covariates."""
        residuals = values - self.predict_mean(design)
        return self.mean[0] + residuals / self.predict_relative_sd(design)


def fit_terms(covariates: Covariates, participant_index: Array) -> tuple[Term, ...]:
    """Choose each covariate's levels or knots, and its centring, counting participants."""
    return tuple(_fit_term(name, values, participant_index) for name, values in covariates.items())


def build_design(terms: tuple[Term, ...], covariates: Covariates, row_count: int) -> Design:
    """Encode `covariates`. A number acts on the mean by a spline, on the log variance linearly."""
    blocks = [term.encode(covariates[term.name]) for term in terms]
    linear = [b if term.levels else b[:, :1] for term, b in zip(terms, blocks, strict=True)]
    intercept = np.ones((row_count, 1))
    return Design(np.hstack([intercept, *blocks]), np.hstack([intercept, *linear]))


def fit_design(covariates: Covariates, participant_index: Array) -> Design:
    """Return the design of `covariates` under terms that are fitted to them."""
    terms = fit_terms(covariates, participant_index)
    return build_design(terms, covariates, len(participant_index))


def fit_location_scale(
    values: Array, design: Design, participant_index: Array
) -> LocationScaleModel:
    """Fit the mean by least squares, then the variance by a penalised gamma regression.

    All features are fitted at once, because this runs in every fold and for every Box-Cox power.

    Parameters
    ----------
    values : (row_count, feature_count)
        No value is missing.
    design
    participant_index : (row_count,)
    """
    weights = compute_row_weights(participant_index)
    inverse = invert_information(design.mean, weights)
    mean = inverse @ ((design.mean.T * weights) @ values)
    one_minus_leverage = (1 - compute_leverage(design.mean, inverse)).clip(min=1e-9)
    squares = (values - design.mean @ mean) ** 2 / one_minus_leverage[:, None]
    squares += 1e-18 * (values**2).mean(axis=0) + 1e-30  # a constant has a finite log variance
    weights = weights * one_minus_leverage

    x, weighted_x = design.variance, design.variance.T * weights
    prior = np.diag([0] + [LOG_VARIANCE_PRIOR_SD**-2] * (x.shape[1] - 1))
    covariance = np.linalg.inv(weighted_x @ x / 2 + prior)
    log_variance = np.zeros((x.shape[1], values.shape[1]))
    log_variance[0] = np.log(np.average(squares, axis=0, weights=weights))
    for iteration in range(MAX_SCORING_STEPS):
        score = weighted_x @ (squares / np.exp(x @ log_variance) - 1) / 2
        step = covariance @ (score - prior @ log_variance)
        log_variance += step.clip(-1, 1) / (1 + iteration // 10)  # outliers make it oscillate
        if np.abs(step).max() < 1e-6:
            break
    return LocationScaleModel(mean, log_variance, inverse, covariance)


def invert_information(x: Array, weights: Array) -> Array:
    """Return the pseudo-inverse of X'WX, so that collinear columns are allowed.

    Raises
    ------
    InputError
        If the `weights`, which count participants, are too few for the rank of `x`.
    """
    inverse = np.linalg.pinv((x.T * weights) @ x, rcond=1e-10, hermitian=True)
    term_count = round(weights @ compute_leverage(x, inverse))
    participant_count = round(weights.sum())
    if participant_count < term_count + MIN_RESIDUAL_DF:
        raise InputError(
            f"{participant_count} participants are too few to fit {term_count} terms. "
            "Use fewer covariates, merge rare levels, or add participants."
        )
    return inverse


def compute_leverage(x: Array, covariance: Array) -> Array:
    """Return the variance of each row's fitted value, given the coefficients' `covariance`."""
    return np.einsum("ij,ij->i", x @ covariance, x)


def _fit_term(name: str, values: Array, participant_index: Array) -> Term:
    weights = compute_row_weights(participant_index)
    if values.dtype.kind != "f":
        levels = tuple(np.unique(values).tolist())
        frequencies = np.average(_build_indicators(name, values, levels), axis=0, weights=weights)
        return Term(name, levels, (), np.empty(0), frequencies, np.ones(len(levels)))
    means = average_by_group(values, participant_index)
    quantiles = next((q for count, q in KNOT_QUANTILES.items() if len(means) >= count), ())
    knots = np.unique(np.quantile(means, quantiles, method="nearest")) if quantiles else means[:0]
    basis = _build_spline_basis(values, knots)
    centre = np.average(basis, axis=0, weights=weights)
    sd = np.sqrt(np.average((basis - centre) ** 2, axis=0, weights=weights))
    scale = np.where(np.ptp(basis, axis=0) > 0, sd, 1)
    return Term(name, (), (float(values.min()), float(values.max())), knots, centre, scale)


def _build_indicators(name: str, values: Array, levels: tuple[str, ...]) -> Array:
    def normalize(texts: Array) -> Array:
        return normalize_sex(texts) if name.lower() in SEX_NAMES else np.char.lower(texts)

    distinct, codes = np.unique(values.astype(str), return_inverse=True)
    return (normalize(distinct)[:, None] == normalize(np.array(levels)))[codes]


def _build_spline_basis(values: Array, knots: Array) -> Array:
    """Return a natural cubic spline basis, whose first column is `values`."""
    if len(knots) < 3:
        return values[:, None]
    cubes = np.maximum(values[:, None] - knots, 0) ** 3
    ramps = (cubes[:, :-1] - cubes[:, -1:]) / (knots[-1] - knots[:-1])
    return np.column_stack([values, ramps[:, :-1] - ramps[:, -1:]])
