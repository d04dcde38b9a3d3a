"""Which measures a scan's quality flags invalidate."""

from collections.abc import Callable, Collection, Sequence

import numpy as np

from segment.analysis.columns import ICV, Feature, parse_feature
from segment.image.volume import Array
from segment.results import VENTRICLES

_SKULL_INDICES = ("evans_index", "z_evans_index", "sylvian_convexity_ratio")
_WHOLE_HEAD = ("icv", "brain", "intracranial", "extraventricular", "supratentorial")


def _depends_on_icv_mask(feature: Feature) -> bool:
    """Whether a feature needs the inner skull surface, or the CSF between it and the brain."""
    if feature.measure == "percent_icv" or feature.name in (ICV, *_SKULL_INDICES):
        return True
    if feature.tissue is None or feature.region in ("ventricles", *VENTRICLES):
        return False
    return feature.measure == "fraction" or feature.tissue in ("csf", "other")


def _depends_on_whole_head(feature: Feature) -> bool:
    return feature.measure == "percent_icv" or feature.region in _WHOLE_HEAD


def _is_measurement(feature: Feature) -> bool:
    return feature.measure != "value"


# Other flags ask for a visual check, and leave the measures valid.
INVALIDATING_FLAGS: dict[str, Callable[[Feature], bool]] = {
    "skull_stripped": _depends_on_icv_mask,
    "tight_mask": _depends_on_icv_mask,
    "loose_mask": _depends_on_icv_mask,
    "contrast_agent": _depends_on_icv_mask,
    "cut_view": _depends_on_whole_head,
    "mask_mismatch": _is_measurement,
    "implausible_geometry": _is_measurement,
    "intensity_overflow": _is_measurement,
}


def find_invalidated(
    flags: Array, features: Sequence[str], keep_flags: Collection[str] = ()
) -> tuple[Array, dict[str, Array]]:
    """Find the values that the rows' flags invalidate.

    Parameters
    ----------
    flags : (row_count,) of str
        Each row's flag codes, as in the `flags` column of a cohort table.
    features
        Column names.
    keep_flags
        Codes to ignore.

    Returns
    -------
    is_invalidated : (row_count, feature_count) of bool
    rows_by_code : dict of str to (row_count,) of bool
        For each code that invalidates some value, the rows that have it.
    """
    is_invalidated = np.zeros((len(flags), len(features)), dtype=bool)
    rows_by_code = {}
    flags = np.char.lower(flags)
    for code, is_affected in INVALIDATING_FLAGS.items():
        rows = np.char.find(flags, code) >= 0
        columns = [is_affected(parse_feature(name.lower())) for name in features]
        if code not in keep_flags and rows.any() and any(columns):
            is_invalidated |= np.outer(rows, columns)
            rows_by_code[code] = rows
    return is_invalidated, rows_by_code
