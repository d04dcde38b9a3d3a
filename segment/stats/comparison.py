"""Probabilities from densities, and the similarity of two distributions (Thacker, 2011)."""

from collections.abc import Callable

import numpy as np
from numpy.typing import ArrayLike

from segment.image.volume import Array


def interval_probabilities(cdf: Callable[[Array], Array], edges: ArrayLike) -> Array:
    """Compute the probability of a measurement in each interval, shaped (..., bin_count).

    Unlike a density, it does not change when the measurement is transformed.

    Parameters
    ----------
    cdf
        Maps the edges to cumulative probabilities, along the last axis.
    edges : (bin_count + 1,)
        Increasing.

    Examples
    --------
    >>> interval_probabilities(lambda x: x**2, [0, 0.5, 1])
    array([0.25, 0.75])
    """
    return np.maximum(np.diff(cdf(np.asarray(edges, float)), axis=-1), 0)


def bhattacharyya(first: ArrayLike, second: ArrayLike) -> Array:
    """Compute the overlap of two histograms: 1 if they are proportional, 0 if disjoint.

    Parameters
    ----------
    first, second : (..., bin_count)
        Counts or probabilities. Each is normalised to a sum of 1.

    Examples
    --------
    >>> bhattacharyya([1, 1, 0], [0, 5, 5])
    np.float64(0.5)
    """
    p, q = np.asarray(first, float), np.asarray(second, float)
    return np.sqrt(p * q).sum(axis=-1) / np.sqrt(p.sum(axis=-1) * q.sum(axis=-1))


def matusita(first: ArrayLike, second: ArrayLike) -> Array:
    """Compute the summed squared difference of square-root probabilities, from 0 to 2.

    Parameters
    ----------
    first, second : (..., bin_count)
        As in `bhattacharyya`.

    Examples
    --------
    >>> matusita([1, 0], [0, 1])
    np.float64(2.0)
    """
    return np.maximum(2 - 2 * bhattacharyya(first, second), 0)


def chi2_per_dof(observed: ArrayLike, expected: ArrayLike, n_parameters: int = 0) -> Array:
    """Compute chi-squared per degree of freedom on square-root counts, whose variance is 1/4.

    Parameters
    ----------
    observed, expected : (..., bin_count)
        Counts. A bin in which both are under 1 gives no degree of freedom.
    n_parameters
        The number of parameters that were fitted to `observed`.

    Examples
    --------
    >>> chi2_per_dof([121, 81], [100, 100])
    np.float64(4.0)
    """
    observed_counts, expected_counts = np.asarray(observed, float), np.asarray(expected, float)
    chi2 = 4 * ((np.sqrt(observed_counts) - np.sqrt(expected_counts)) ** 2).sum(axis=-1)
    return chi2 / np.maximum(
        (np.maximum(observed_counts, expected_counts) >= 1).sum(axis=-1) - n_parameters, 1
    )


def robust_kernel(residuals: ArrayLike, sigma: ArrayLike = 1.0) -> Array:
    """Compute the cost of appendix C: (residual / sigma)² when that is small, and at most 8.

    Parameters
    ----------
    residuals, sigma
        Residuals and their SDs, in one unit and of shapes that broadcast.

    Examples
    --------
    >>> robust_kernel([0.1, 100]).round(3)
    array([0.01, 8.  ])
    """
    return 8 * (1 - robust_weights(residuals, sigma))


def robust_weights(residuals: ArrayLike, sigma: ArrayLike = 1.0) -> Array:
    """Compute the weights with which least squares minimises `robust_kernel(residuals, sigma)`."""
    return np.exp(-np.square(np.asarray(residuals) / np.asarray(sigma)) / 8)
