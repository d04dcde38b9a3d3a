"""Which columns of a cohort table are features, and which of them a pattern selects."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from functools import cache

import numpy as np

from segment.errors import InputError
from segment.image.volume import Array
from segment.io.columns import format_measure_column, parse_column
from segment.io.tables import TableSource, is_missing, read_table
from segment.results import BOXES, LOBES, MEASURE_UNITS, NO_UNIT

PARTICIPANT = "participant_id"
ICV = "icv_ml"
UNITS = {
    "fraction": "fraction",
    "percent_icv": "% of ICV",
    "ml": "ml",
    "angle": "deg",
    "index": NO_UNIT,
    "value": NO_UNIT,  # any other numeric column
}
HEADER_ROW_COUNT = 200  # rows that are read to tell which columns are empty
_MEASURE_BY_UNIT = {"ml": "ml", "deg": "angle", NO_UNIT: "index"}
_FEATURE_PATTERNS = ("*_fraction", "*_percent_icv", "*_ml")
_ERROR_COLUMN = re.compile(r"_se(_rescan|_counting)?(_ml|_deg)?$")


@dataclass(frozen=True)
class Feature:
    """What a column measures."""

    name: str  # the column
    region: str  # a region, or a scalar measure such as "hippocampus_left"
    tissue: str | None  # None for a scalar measure
    measure: str  # a key of UNITS

    @property
    def unit(self) -> str:
        return UNITS[self.measure]

    @property
    def is_proportion(self) -> bool:
        return self.measure in ("fraction", "percent_icv")

    @property
    def volume_column(self) -> str:
        """The column of the same region and tissue in ml."""
        return self.name.removesuffix(f"_{self.measure}") + "_ml"


@dataclass(frozen=True)
class Header:
    """The columns of a table that can be analysed."""

    source: str  # names the table in messages
    measurements: tuple[str, ...]  # in the table's order
    derived: tuple[str, ...]  # percentages of ICV that follow from a scalar in ml and `icv_ml`
    others: tuple[str, ...]  # a pattern selects these only if it matches no measurement
    empty: frozenset[str]  # columns without a value in the first HEADER_ROW_COUNT rows


@cache
def parse_feature(column: str) -> Feature:
    """Split a column's name into region, tissue and measure.

    >>> parse_feature("third_ventricle_csf_percent_icv").region
    'third_ventricle'
    >>> parse_feature("hippocampus_left_ml")
    Feature(name='hippocampus_left_ml', region='hippocampus_left', tissue=None, measure='ml')
    """
    if (parts := parse_column(column)) and not parts.is_error:
        measure = parts.quantity if parts.tissue else _MEASURE_BY_UNIT[parts.unit]
        return Feature(column, parts.name, parts.tissue, measure)
    if match := re.fullmatch("(.+)_(fraction|percent_icv|ml)", column):
        return Feature(column, match[1], None, match[2])
    return Feature(column, column, None, "value")


def get_full_scale(features: Sequence[str]) -> Array:
    """Return the divisor that maps each proportion to 0 to 1; it is 1 for other features."""
    return np.array([100.0 if name.endswith("_percent_icv") else 1.0 for name in features])


def read_header(source: TableSource, sheet: str | None = None) -> Header:
    """Read the column names of a table, with measurements in lower case."""
    known = [*map(format_measure_column, MEASURE_UNITS), *_FEATURE_PATTERNS]
    table = read_table(source, [PARTICIPANT], known, max_rows=HEADER_ROW_COUNT, sheet=sheet)
    features = [parse_feature(name) for name in table if not _ERROR_COLUMN.search(name)]
    measurements = tuple(f.name for f in features if f.measure != "value")
    derived = (
        f"{f.region}_percent_icv"
        for f in features
        if f.measure == "ml" and f.name != ICV and ICV in measurements
    )
    return Header(
        source=table.attrs["path"],
        measurements=measurements,
        derived=tuple(name for name in derived if name not in measurements),
        others=tuple(f.name for f in features if f.measure == "value" and f.name != PARTICIPANT),
        empty=frozenset(name for name in measurements if is_missing(table[name]).all()),
    )


def select_classifier_features(
    header: Header, patterns: str | None, used: Sequence[str] = ()
) -> list[str]:
    """Select by `patterns`; by default the CSF fractions of the twelve boxes, or else all."""
    boxes = [f"{box}_csf_fraction" for box in BOXES]
    if patterns is None and set(boxes) <= set(header.measurements):
        return boxes
    return match_patterns(header, patterns or "*_csf_fraction", used)


def select_features(header: Header, patterns: str | None, used: Sequence[str] = ()) -> list[str]:
    """Select the features of a univariate analysis.

    Parameters
    ----------
    header
    patterns
        Globs, separated by commas. By default: every scalar measure, the CSF of every region, the
        tissues of the whole brain, and the grey matter of lobes and custom regions.
    used
        Columns with another role, such as covariates, which are left out.
    """
    if patterns is not None:
        return match_patterns(header, patterns, used)
    used_names = {name.lower() for name in used}
    names = [name for name in header.measurements if _is_default(parse_feature(name))]
    selected = _choose_quantities(header, [name for name in names if name not in used_names])
    return selected or match_patterns(header, "*_csf_fraction")


def match_patterns(header: Header, patterns: str, used: Sequence[str] = ()) -> list[str]:
    """Select one quantity of each region and tissue that a pattern matches.

    The columns in `used` are left out, unless a pattern matches nothing else.

    Raises
    ------
    InputError
        If one of the comma-separated `patterns` matches no column.
    """
    selected: list[str] = []
    used_names = {name.lower() for name in used}
    for pattern in (pattern.strip() for pattern in patterns.split(",")):
        glob = re.sub(r"\s+", "_", pattern.lower())
        names = [n for n in (*header.measurements, *header.derived) if fnmatchcase(n, glob)]
        others = [name for name in header.others if fnmatchcase(name.lower(), pattern.lower())]
        if not (names or others):
            examples = ", ".join(header.measurements[:: len(header.measurements) // 5 + 1])
            raise InputError(
                f"{header.source} has no measurement column matching {pattern}. Give --features a "
                f"pattern for columns such as {examples or '<region>_<tissue>_fraction or _ml'}."
            )
        matched = _choose_quantities(header, names) or others
        selected += [name for name in matched if name.lower() not in used_names] or matched
    return list(dict.fromkeys(selected))


def _is_default(feature: Feature) -> bool:
    if feature.tissue == "gm" and (feature.region in LOBES or feature.region.startswith("custom_")):
        return True
    whole_brain = feature.region == "intracranial" and feature.tissue != "other"
    return whole_brain or feature.tissue in ("csf", None)


def _choose_quantities(header: Header, names: Sequence[str]) -> list[str]:
    """Keep one column for each region and tissue.

    A box is fixed in space, so its composition is what varies. An anatomical region follows its
    tissue: a ventricle is nearly all CSF at any size, so its size is what varies.
    """

    def get_rank(feature: Feature) -> tuple[bool, bool, bool, bool]:
        is_fixed = feature.region in ("intracranial", *BOXES)
        is_empty = feature.name in header.empty or (
            feature.name in header.derived and ICV in header.empty
        )
        return (
            (feature.measure == "fraction") != is_fixed,
            is_empty,
            feature.name in header.derived,
            feature.measure == "ml",
        )

    quantities: dict[tuple[str, str | None], list[Feature]] = {}
    for feature in map(parse_feature, names):
        quantities.setdefault((feature.region, feature.tissue), []).append(feature)
    return [min(features, key=get_rank).name for features in quantities.values()]
