"""Columns of a table as arrays, with the checks that their values are possible."""

import re
import unicodedata
from collections import Counter
from collections.abc import Sequence

import numpy as np
lazy import pandas as pd

from segment.analysis.columns import ICV, Feature, parse_feature
from segment.errors import InputError
from segment.image.volume import Array
from segment.io.columns import get_error_column
from segment.io.tables import describe_cell, is_missing, is_number, to_numbers
from segment.results import BOXES, STRUCTURE_MEASURES

SEX_NAMES = ("sex", "gender")
# These columns hold categories even where they are written as numbers.
CATEGORY_NAMES = ("site", "centre", "center", "scanner", "batch", *SEX_NAMES)
SEX_SPELLINGS = {
    **dict.fromkeys(("f", "female", "woman", "w"), "F"),
    **dict.fromkeys(("m", "male", "man"), "M"),
}
MAX_NUMBERED_LEVELS = 10  # such as "3T" or "60-69"; more than these are numbers with a unit
MAX_AGE_YEARS = 120
MISSING_CODES = (-9999, -999, -99, -9, 99, 999, 9999)  # as SPSS and REDCap users write them
# Over twice the largest volume in a human head, and under the smallest in mm³ where that can be.
MAX_VOLUME_ML, MAX_STRUCTURE_ML = 5000.0, 200.0
ICV_LIMITS_ML = (100.0, MAX_VOLUME_ML)
# A cohort's median percentage of ICV lies well above these, and the same as a fraction below.
MIN_MEDIAN_PERCENT = {
    "ventricles_csf": 0.15,
    **dict.fromkeys(("lateral_ventricle_left_csf", "lateral_ventricle_right_csf"), 0.07),
    **dict.fromkeys(("third_ventricle_csf", "fourth_ventricle_csf"), 0.006),
    **{f"{box}_csf": 0.05 for box in BOXES},
    **{f"{box}_gm": 0.2 for box in BOXES},
}
_WHOLE_BRAIN_PERCENT = re.compile(
    "((intracranial|supratentorial|extraventricular)_(csf|gm|wm)|brain)_percent_icv"
)
_AGE_COLUMN = re.compile(r"(?!.*(month|week|day|gap|centr|center))(.*[\W_])?age([\W_].*)?", re.I)


def raise_for_rows(table: pd.DataFrame, column: str, is_invalid: Array, problem: str) -> None:
    """Raise InputError if any row is invalid, naming the first five lines and their values."""
    rows = np.flatnonzero(is_invalid)
    if not len(rows):
        return
    cells = table[column].iloc[rows[1:5]]
    more = ", ".join(f"{table.index.name} {line} ({cell})" for line, cell in cells.items())
    if len(rows) > 5:
        more += f", and {len(rows) - 5} more rows"
    raise InputError(
        f"{describe_cell(table, column, int(rows[0]))} {problem}"
        + (f" Also: {more}." if more else "")
    )


def get_limits(feature: Feature) -> tuple[float, float]:
    """Return the smallest and largest possible value of a feature."""
    if feature.name == ICV:
        return ICV_LIMITS_ML
    if feature.measure == "ml":
        is_small = feature.region in STRUCTURE_MEASURES and not feature.region.startswith("cereb")
        return 0, MAX_STRUCTURE_ML if is_small else MAX_VOLUME_ML
    if feature.measure == "value":
        return -np.inf, np.inf
    if feature.measure == "index":
        return 0, 1 if feature.name.endswith("evans_index") else np.inf
    return 0, {"fraction": 1, "percent_icv": 100, "angle": 360}[feature.measure]


def read_numbers(table: pd.DataFrame, column: str, is_ignored: Array | bool = False) -> Array:
    """Read a numeric column, with NaN where a value is missing or `is_ignored`.

    Raises
    ------
    InputError
        If a value is impossible for what the column's name says that it holds.
    """
    feature = parse_feature(column.lower())
    if is_age(column):
        return _read_ages(table, column)
    values = np.where(is_ignored, np.nan, to_numbers(table, column))
    low, high = get_limits(feature)
    remedy = {
        "fraction": "If these are percentages, divide them by 100. ",
        "ml": "The unit is ml, not mm³ or litres. ",
    }.get(feature.measure, "")
    problem = f"is outside {low:g} to {high:g}. {remedy}Write n/a for a missing value."
    raise_for_rows(table, column, (values < low) | (values > high), problem)
    is_code = np.isin(values, MISSING_CODES)
    if is_code.any() and len(rest := values[~is_code & ~np.isnan(values)]) > 4:
        low, high = rest.min(), rest.max()
        problem = (
            f"is far outside the other values ({low:g} to {high:g}), and is a usual code for a "
            "missing value. Write n/a instead."
        )
        is_distant = (values < 2 * low - high) | (values > 2 * high - low)
        raise_for_rows(table, column, is_code & is_distant, problem)
    return values


def read_optional_numbers(table: pd.DataFrame, column: str) -> Array:
    """Read a numeric column without checks; all NaN if the table lacks it."""
    return to_numbers(table, column) if column in table else np.full(len(table), np.nan)


def read_features(
    table: pd.DataFrame, features: Sequence[str], is_invalidated: Array, *, check_units: bool = True
) -> Array:
    """Read the features in the table's units.

    Parameters
    ----------
    table
    features
        Column names. A percentage of ICV that the table lacks is derived from its volume in ml.
    is_invalidated : (row_count, feature_count) of bool
        These values become NaN, unchecked.
    check_units
        Whether to check percentages of ICV against the volumes in ml.

    Returns
    -------
    (row_count, feature_count)
    """
    values = np.empty((len(table), len(features)), order="F")
    icv_ml = read_optional_numbers(table, ICV)
    for index, feature in enumerate(map(parse_feature, features)):
        is_ignored = is_invalidated[:, index]
        if feature.name not in table:
            volume_ml = read_numbers(table, feature.volume_column, is_ignored)
            values[:, index] = 100 * volume_ml / read_numbers(table, ICV, is_ignored)
            continue
        values[:, index] = read_numbers(table, feature.name, is_ignored)
        if feature.measure == "percent_icv" and check_units:
            _validate_percentages(table, feature, values[:, index], icv_ml)
    return values


def read_errors(table: pd.DataFrame, features: Sequence[str]) -> Array:
    """Read the features' standard errors, shaped (row_count, feature_count); NaN if absent."""
    columns = list(map(get_error_column, features))
    se = np.column_stack([read_optional_numbers(table, column) for column in columns])
    for column, values in zip(columns, se.T, strict=True):
        raise_for_rows(table, column, values < 0, "is negative. Write n/a for a missing value.")
    return se


def read_text(table: pd.DataFrame, column: str) -> Array:
    """Read a column as NFC-normalised text, with "" for a missing or absent value."""
    if column not in table:
        return np.full(len(table), "")
    codes, cells = pd.factorize(table[column], use_na_sentinel=False)
    texts = np.array([unicodedata.normalize("NFC", str(cell)) for cell in cells], dtype=str)
    return np.where(is_missing(pd.Series(cells)), "", texts)[codes]


def read_categories(table: pd.DataFrame, column: str) -> Array:
    """Read a column as `read_text` does. Two spellings of one level are an error."""
    values = read_text(table, column)
    spellings: dict[str, str] = {}
    for value, _ in Counter(values.tolist()).most_common():
        if (usual := spellings.setdefault(_normalize_level(value), value)) != value:
            problem = (
                f"differs from {usual!r} only in letter case or punctuation. Use one spelling if "
                "they are the same, and distinct names if they are not."
            )
            raise_for_rows(table, column, values == value, problem)
    return values


def read_covariate(table: pd.DataFrame, column: str, is_categorical: bool = False) -> Array:
    """Read floats or text. A typing error or a unit in the cells does not make ages categorical."""
    if column.lower() in SEX_NAMES:
        return normalize_sex(read_text(table, column))
    cells = [cell for cell in read_text(table[:1000], column).tolist() if cell]
    is_numeric = sum(map(is_number, cells)) > len(cells) / 2
    has_units = len({cell for cell in cells if re.match(r"\d", cell)}) > MAX_NUMBERED_LEVELS
    if is_categorical or column.lower() in CATEGORY_NAMES or not (is_numeric or has_units):
        return read_categories(table, column)
    try:
        return read_numbers(table, column)
    except InputError as error:
        hint = f" If these are categories, add --categorical {column}."
        raise InputError(f"{error}{hint * ('not a number' in str(error))}") from error


def normalize_sex(values: Array) -> Array:
    """Map the usual spellings to "F" and "M", and other values to upper case.

    >>> normalize_sex(np.array(["female", "m", "2"])).tolist()
    ['F', 'M', '2']
    """
    levels, codes = np.unique(values, return_inverse=True)
    normalized = [
        SEX_SPELLINGS.get(_normalize_level(level), level.upper()) for level in levels.tolist()
    ]
    return np.array(normalized, dtype=str)[codes]


def is_age(column: str) -> bool:
    """Whether a column's name says that it holds ages in years.

    >>> [is_age(name) for name in ("Age", "age_at_scan", "age_months", "stage")]
    [True, True, False, False]
    """
    return bool(_AGE_COLUMN.fullmatch(column))


def is_absent(values: Array) -> Array:
    """Which values of a numeric or text column are missing."""
    return np.isnan(values) if values.dtype.kind == "f" else values == ""


def has_status(table: pd.DataFrame, status: str) -> Array:
    """Which rows have `status`, in any letter case."""
    return np.char.lower(read_text(table, "status")) == status


def _normalize_level(level: str) -> str:
    return unicodedata.normalize("NFKC", level).casefold().rstrip(" .,;")


def _read_ages(table: pd.DataFrame, column: str) -> Array:
    ages = to_numbers(table, column)
    problem = (
        f"is outside 0 to {MAX_AGE_YEARS} years. Give ages in years, not months or days, and write "
        "n/a for a missing age."
    )
    raise_for_rows(table, column, (ages < 0) | (ages > MAX_AGE_YEARS), problem)
    return ages


def _validate_percentages(
    table: pd.DataFrame, feature: Feature, values: Array, icv_ml: Array
) -> None:
    """Raise InputError for percentages of ICV that are stored as fractions."""
    volume_ml = read_optional_numbers(table, feature.volume_column)
    is_fraction = (values > 0) & np.isclose(values * icv_ml, volume_ml, rtol=0.2, atol=0)
    if _WHOLE_BRAIN_PERCENT.fullmatch(feature.name):
        is_fraction |= values <= 1
    minimum = MIN_MEDIAN_PERCENT.get(f"{feature.region}_{feature.tissue}", 0)
    unchecked = (values > 0) & np.isnan(volume_ml * icv_ml)
    if unchecked.any() and np.median(values[unchecked]) < minimum:
        is_fraction |= unchecked & (values < minimum)
    problem = "is a fraction of the ICV, not a percentage. Multiply such values by 100."
    raise_for_rows(table, feature.name, is_fraction, problem)
