"""Variance-stabilising transforms of counted proportions.

After them, Euclidean distance between sets of proportions is proportional to standard errors.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike
from numpy.typing import NDArray as Array

from segment.errors import InputError


def sqrt_transform(proportions: ArrayLike) -> Array:
    """Apply the paper's transform: variance 1 / 4N for Poisson counts, or proportions under 10%.

    Parameters
    ----------
    proportions
        From 0 to 1, of any shape. NaN passes through.

    Examples
    --------
    >>> sqrt_transform([0.04, 0.25])
    array([0.2, 0.5])
    """
    return np.sqrt(_validate_proportions(proportions))


def arcsin_sqrt_transform(proportions: ArrayLike) -> Array:
    """Apply the binomial form, in radians: variance 1 / 4N at any proportion.

    Parameters
    ----------
    proportions
        From 0 to 1, of any shape. NaN passes through.

    Examples
    --------
    >>> np.degrees(arcsin_sqrt_transform([0, 0.5, 1]))
    array([ 0., 45., 90.])
    """
    return np.arcsin(sqrt_transform(proportions))


def sqrt_se(proportions: ArrayLike, se: ArrayLike) -> Array:
    """Propagate errors through `sqrt_transform`: se / 2 sqrt(p), but finite at p = 0.

    Parameters
    ----------
    proportions
        From 0 to 1, of any shape. NaN passes through.
    se
        Their standard errors.

    Examples
    --------
    >>> sqrt_se(0.25, 0.01).round(4)
    np.float64(0.01)
    """
    return _propagate_error(_validate_proportions(proportions), se)


def arcsin_sqrt_se(proportions: ArrayLike, se: ArrayLike) -> Array:
    """Propagate errors through `arcsin_sqrt_transform`: se / 2 sqrt(p (1 - p)), but finite.

    Parameters
    ----------
    proportions
        From 0 to 1, of any shape. NaN passes through.
    se
        Their standard errors.

    Examples
    --------
    >>> p = np.array([0.1, 0.5, 0.9])
    >>> arcsin_sqrt_se(p, np.sqrt(p * (1 - p) / 100))      # binomial, N = 100
    array([0.05, 0.05, 0.05])
    """
    p = _validate_proportions(proportions)
    return _propagate_error(p * (1 - p), se)


@dataclass(frozen=True)
class Transform:
    """A transform, the propagation of errors through it, and its inverse."""

    values: Callable[[ArrayLike], Array]
    se: Callable[[ArrayLike, ArrayLike], Array]
    inverse: Callable[[Array], Array]


TRANSFORMS = {
    "arcsine": Transform(arcsin_sqrt_transform, arcsin_sqrt_se, lambda angle: np.sin(angle) ** 2),
    "sqrt": Transform(sqrt_transform, sqrt_se, np.square),
}


def get_transform(name: str) -> Transform:
    """Return the transform called "arcsine" or "sqrt"."""
    if name not in TRANSFORMS:
        raise InputError(f"There is no transform {name!r}. Choose from {', '.join(TRANSFORMS)}.")
    return TRANSFORMS[name]


def _propagate_error(variance_function: Array, se: ArrayLike) -> Array:
    """Propagate to first order, up to sqrt(se), which is the transform of 0 + se."""
    error = np.asarray(se, dtype=float)
    return error / np.sqrt(np.maximum(4 * variance_function, error).clip(np.finfo(float).tiny))


def _validate_proportions(values: ArrayLike) -> Array:
    """Return the values as floats. NaN passes through; nothing is clipped."""
    p = np.asarray(values, dtype=float)
    if np.any(p < 0):
        raise InputError(f"Negative values in data (down to {np.nanmin(p):g}) are not proportions.")
    if np.any(p > 1):
        raise InputError(
            f"Proportions lie between 0 and 1, but these reach {np.nanmax(p):g}. "
            "If they are percentages, divide them by 100."
        )
    return p
