"""Correction for multiple testing."""

import numpy as np
lazy from statsmodels.stats.multitest import multipletests

from segment.image.volume import Array

ALPHA = 0.05


def adjust_p_values(p: Array) -> Array:
    """Apply Holm's correction, which holds for any dependence. NaN is outside the family.

    >>> adjust_p_values(np.array([0.01, np.nan, 0.04, 0.03]))
    array([0.03,  nan, 0.06, 0.06])
    """
    adjusted, is_tested = np.full(len(p), np.nan), ~np.isnan(p)
    if is_tested.any():
        adjusted[is_tested] = multipletests(p[is_tested], method="holm")[1]
    return adjusted
