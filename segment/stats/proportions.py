"""Class quantities by EM, and their errors (Tar, 2011)."""

from dataclasses import dataclass
from typing import Literal

import numpy as np
from numpy.typing import ArrayLike

from segment.errors import InputError
from segment.image.volume import Array

Total = Literal["fixed", "poisson"]

TINY = 1e-300
MAX_STEP_LENGTH = 1e4  # of an extrapolation, in EM steps
MIN_RETAINED = 0.05  # of a class's proportion, by one extrapolation


@dataclass(frozen=True, eq=False)
class ProportionFit:
    """The quantities Q(k), which sum to N, and how well they are known.

    `covariance` is for what could have been in the data. `ambiguity_covariance` leaves out its
    multinomial or Poisson part: it is the error in counting what is there.
    """

    quantities: Array
    covariance: Array
    ambiguity_covariance: Array
    converged: bool
    log_likelihood: float

    @property
    def proportions(self) -> Array:
        return self.quantities / self.quantities.sum()


def fit_proportions(
    likelihoods: ArrayLike, counts: ArrayLike | None = None, total: Total = "fixed"
) -> ProportionFit:
    """Fit how many of the observations each class made.

    `likelihoods[d, k]` is P(X_d | k). `counts` weights the rows, for histograms. `total` says
    whether N was fixed in advance or is itself a Poisson count.

    >>> fit = fit_proportions(np.eye(2), counts=[20, 80])     # no overlap: binomial
    >>> fit.quantities.round(), fit.covariance[0, 0].round(6)
    (array([20., 80.]), np.float64(16.0))
    """
    if total not in ("fixed", "poisson"):
        raise InputError(f'total is {total!r}. Use "fixed" or "poisson".')
    rows, weights = _validate_observations(likelihoods, counts)
    scale = rows.max(axis=1, keepdims=True)
    rows = rows / scale
    quantities, converged = em_quantities(rows, weights[None], tolerance=1e-11, max_cycles=3000)
    covariance = quantity_covariance(rows, weights[None], quantities, total)
    return ProportionFit(
        quantities=quantities[0],
        covariance=covariance[0],
        ambiguity_covariance=ambiguity_covariance(covariance, quantities, total)[0],
        converged=bool(converged[0]),
        log_likelihood=float(
            weights @ (np.log(rows @ quantities[0] / weights.sum()) + np.log(scale[:, 0]))
        ),
    )


def em_quantities(
    likelihoods: Array,
    counts: Array,
    tolerance: float,
    max_cycles: int,
    start: Array | None = None,
    scales: Array | None = None,
) -> tuple[Array, Array]:
    """Fit class quantities to many histograms at once, each with its own fixed N.

    EM is accelerated by squared extrapolation (Varadhan and Roland, 2008).

    Parameters
    ----------
    likelihoods : (observation, class)
        P(observation | class).
    counts : (histogram, observation)
    tolerance
        A fit stops once its log likelihood per observation is provably this near the maximum.
    max_cycles
        Each cycle is three EM steps.
    start : (class,) or (histogram, class), optional
        Initial quantities, on any scale.
    scales : (histogram, class), optional
        Factors on the likelihoods of each class, which differ between histograms.

    Returns
    -------
    quantities : (histogram, class)
    converged : (histogram,)
    """
    totals = counts.sum(axis=1, keepdims=True)
    fitted = np.ones((len(counts), likelihoods.shape[1])) * (1 if start is None else start)
    fitted /= np.maximum(fitted.sum(axis=1, keepdims=True), TINY)
    frequencies = counts / np.maximum(totals, TINY)
    scales = np.ones_like(fitted) if scales is None else scales
    active = np.flatnonzero(totals[:, 0] > 0)
    for _ in range(max_cycles):
        before = fitted[active]
        gain = _Objective(likelihoods, frequencies[active], scales[active]).compute_gain(before)
        unconverged = gain.max(axis=1) - 1 > tolerance
        fitted[active] *= gain
        active = active[unconverged]
        if not active.size:
            break
        objective = _Objective(likelihoods, frequencies[active], scales[active])
        fitted[active] = _extrapolate_steps(objective, before[unconverged], fitted[active])
    return fitted * totals, ~np.isin(np.arange(len(counts)), active)


@dataclass(frozen=True, eq=False)
class _Objective:
    """The log likelihood per observation of several histograms."""

    likelihoods: Array
    frequencies: Array
    scales: Array

    def predict(self, proportions: Array) -> Array:
        return (proportions * self.scales) @ self.likelihoods.T + TINY

    def compute_gain(self, proportions: Array) -> Array:
        """Compute the factor by which one EM step multiplies each proportion."""
        return (self.frequencies / self.predict(proportions)) @ self.likelihoods * self.scales

    def evaluate(self, proportions: Array) -> Array:
        return (self.frequencies * np.log(self.predict(proportions))).sum(axis=1)


def _extrapolate_steps(objective: _Objective, start: Array, first: Array) -> Array:
    """Take a long step along two EM steps; or those two alone, where the long one is worse."""
    second = first * objective.compute_gain(first)
    step, curvature = first - start, second - 2 * first + start
    length = np.sqrt((step**2).sum(axis=1) / ((curvature**2).sum(axis=1) + TINY))
    length = np.clip(length, 1, MAX_STEP_LENGTH)[:, None]
    # EM cannot bring a class back from zero, so no step may take it there.
    candidate = np.maximum(start + 2 * length * step + length**2 * curvature, MIN_RETAINED * second)
    candidate *= objective.compute_gain(candidate)
    is_better = objective.evaluate(candidate) >= objective.evaluate(start) - 1e-14
    return np.where(is_better[:, None], candidate, second)


def quantity_covariance(
    likelihoods: Array,
    counts: Array,
    quantities: Array,
    total: Total = "fixed",
    scales: Array | None = None,
) -> Array:
    """Compute the covariance of each row of `quantities`, from the full information matrix.

    The arguments are as in `em_quantities` and `fit_proportions`. The result is shaped
    (histogram, class, class).
    """
    class_count = likelihoods.shape[1]
    scales = np.ones_like(quantities) if scales is None else scales
    expected = np.where(counts > 0, (quantities * scales) @ likelihoods.T, 1)
    pairs = _compute_outer_products(likelihoods).reshape(len(likelihoods), -1)
    information = ((counts / expected**2) @ pairs).reshape(-1, class_count, class_count)
    information *= _compute_outer_products(scales)
    # At an absent class the log likelihood has a slope, not a peak. It falls off like an
    # exponential, whose variance is one over the slope squared. Elsewhere the slope is zero.
    slope = 1 - (counts / expected) @ likelihoods * scales
    information += slope[:, :, None] ** 2 * np.eye(class_count)
    # Classes that cannot be distinguished could each be anything from 0 to N.
    floor = 1 / np.maximum(quantities.sum(axis=1, keepdims=True), 1) ** 2
    values, vectors = np.linalg.eigh(information)
    covariance = (vectors / np.maximum(values, floor)[:, None, :]) @ vectors.transpose(0, 2, 1)
    if total == "poisson":
        return covariance
    # Fixing N removes the one direction in which all classes grow together: Q Q' / N.
    with_total = covariance.sum(axis=2)
    return covariance - _compute_outer_products(with_total) / with_total.sum(axis=1)[:, None, None]


def ambiguity_covariance(covariance: Array, quantities: Array, total: Total = "fixed") -> Array:
    """The error in counting what is there: each covariance less its multinomial or Poisson part."""
    sampling = quantities[:, :, None] * np.eye(quantities.shape[1])
    if total == "fixed":
        sampling -= (
            _compute_outer_products(quantities)
            / np.maximum(quantities.sum(axis=1), TINY)[:, None, None]
        )
    values, vectors = np.linalg.eigh(covariance - sampling)
    return (vectors * np.maximum(values, 0)[:, None, :]) @ vectors.transpose(0, 2, 1)


def _compute_outer_products(rows: Array) -> Array:
    return rows[:, :, None] * rows[:, None, :]


def paper_eml_variance(
    likelihoods: ArrayLike, quantities: ArrayLike, counts: ArrayLike | None = None
) -> Array:
    """The paper's variance for a Poisson N: Q² / sum of P(k|X)². Too small if classes overlap.

    >>> paper_eml_variance(np.eye(2), [20, 80], counts=[20, 80])
    array([20., 80.])
    """
    return np.asarray(quantities, float) ** 2 / _sum_squared_posteriors(
        likelihoods, quantities, counts
    )


def paper_ml_variance(
    likelihoods: ArrayLike, quantities: ArrayLike, counts: ArrayLike | None = None
) -> Array:
    """The paper's variance for a fixed N: exact for two classes, a little low for more.

    >>> paper_ml_variance(np.eye(2), [20, 80], counts=[20, 80])
    array([16., 16.])
    """
    q = np.asarray(quantities, float)
    n = q.sum()
    return (q * (n - q)) ** 2 / (n**2 * _sum_squared_posteriors(likelihoods, q, counts) - n * q**2)


def _sum_squared_posteriors(
    likelihoods: ArrayLike, quantities: ArrayLike, counts: ArrayLike | None
) -> Array:
    rows, weights = _validate_observations(likelihoods, counts)
    joint = rows * np.asarray(quantities)
    return weights @ (joint / joint.sum(axis=1, keepdims=True)) ** 2


def _validate_observations(likelihoods: ArrayLike, counts: ArrayLike | None) -> tuple[Array, Array]:
    """The rows that were observed, and their counts."""
    rows = np.asarray(likelihoods, float)
    if rows.ndim != 2 or not rows.size:
        raise InputError(f"likelihoods has shape {rows.shape}. Give (observations, classes).")
    weights = np.ones(len(rows)) if counts is None else np.asarray(counts, float)
    if weights.shape != (len(rows),):
        raise InputError(f"counts has shape {weights.shape}, for {len(rows)} rows of likelihoods.")
    for name, values in (("likelihoods", rows), ("counts", weights)):
        if not (np.isfinite(values).all() and (values >= 0).all()):
            raise InputError(f"{name} must be finite and not negative. Are they logarithms?")
    if not weights.any():
        raise InputError("Every count is zero: there is nothing to fit.")
    rows, weights = rows[weights > 0], weights[weights > 0]
    if not rows.any(axis=1).all():
        raise InputError("An observation is impossible in every class. Add an outlier class.")
    return rows, weights
