"""The column names of a cohort table, which norms, models and reports also use as feature names.

A region's column is `<prefix>_<tissue>_<quantity>`, such as `ventricles_csf_ml`. A measure's is
`<measure>_<unit>`, such as `hippocampus_left_ml`, or only `<measure>` if it has no unit. Names are
ASCII, and valid identifiers in R and pandas.
"""

import re
import unicodedata
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from segment.results import MEASURE_UNITS, NO_UNIT, TISSUES, Region, Result

# For each suffix of a region's columns: the column of `<stem>_volumes.tsv`, and its unit.
QUANTITIES = {
    "fraction": ("fraction", "1"),
    "fraction_se": ("fraction_se", "1"),
    "ml": ("volume_ml", "ml"),
    "se_ml": ("volume_se_ml", "ml"),
    "percent_icv": ("percent_icv", "%"),
}
_REGION_COLUMN = re.compile(f"(.+)_({'|'.join(TISSUES)})_({'|'.join(QUANTITIES)})")


@dataclass(frozen=True)
class ColumnName:
    """The parts of a measurement column's name."""

    name: str  # a region's prefix, or a key of MEASURE_UNITS
    tissue: str | None  # None for a measure
    quantity: str  # a key of QUANTITIES; for a measure, "value" or "se"
    unit: str  # "1", "ml" or "%"; for a measure, as in MEASURE_UNITS

    @property
    def is_error(self) -> bool:
        """Whether the column holds a standard error."""
        return "se" in self.quantity.split("_")


def build_region_prefixes(regions: Sequence[Region]) -> list[str]:
    """Return the column prefix of each of a result's regions.

    A built-in region's prefix is its name. A custom region's is `custom_` and its name in ASCII.
    The label index is appended if the name has letters with no ASCII form, or if two regions would
    otherwise share a prefix, in any letter case.

    Examples
    --------
    >>> names = {17: "Left-Hippocampus", 18: "Thalamus médian", 53: "海马"}
    >>> build_region_prefixes([Region("custom", n, i, 1, 0, 0) for i, n in names.items()])
    ['custom_Left_Hippocampus', 'custom_Thalamus_median', 'custom_53']
    """
    prefixes = [_format_custom_prefix(r) if r.scheme == "custom" else r.name for r in regions]
    while len(counts := Counter(map(str.lower, prefixes))) < len(prefixes):
        prefixes = [
            f"{prefix}_{region.label_index or index}" if counts[prefix.lower()] > 1 else prefix
            for index, (prefix, region) in enumerate(zip(prefixes, regions, strict=True))
        ]
    return prefixes


def format_region_column(prefix: str, tissue: str, quantity: str) -> str:
    """Return the column of a region's prefix, one of TISSUES and a key of QUANTITIES."""
    return f"{prefix}_{tissue}_{quantity}"


def format_measure_column(name: str, quantity: str = "value") -> str:
    """Return the column of a key of MEASURE_UNITS; `quantity` is "value", "se" or "se_rescan".

    >>> format_measure_column("icv", "se"), format_measure_column("evans_index")
    ('icv_se_ml', 'evans_index')
    """
    parts = (name, quantity, MEASURE_UNITS[name])
    return "_".join(part for part in parts if part not in ("value", NO_UNIT))


_MEASURE_COLUMNS = {
    format_measure_column(name, quantity): ColumnName(name, None, quantity, unit)
    for name, unit in MEASURE_UNITS.items()
    for quantity in ("value", "se")
}


def parse_column(column: str) -> ColumnName | None:
    """Split a column's name into its parts; None if it does not name a measurement.

    >>> parse_column("third_ventricle_csf_percent_icv")
    ColumnName(name='third_ventricle', tissue='csf', quantity='percent_icv', unit='%')
    """
    if match := _REGION_COLUMN.fullmatch(column):
        return ColumnName(match[1], match[2], match[3], QUANTITIES[match[3]][1])
    return _MEASURE_COLUMNS.get(column)


def get_error_column(column: str) -> str:
    """Return the name of the column that holds the standard error of `column`.

    >>> get_error_column("ventricles_csf_ml"), get_error_column("callosal_angle_deg")
    ('ventricles_csf_se_ml', 'callosal_angle_se_deg')
    """
    return re.sub(r"(_ml|_deg|)$", r"_se\1", column, count=1)


def flatten_result(result: Result) -> dict[str, float]:
    """Return a result's measures, then its regional volumes, by column name. NaN is missing."""
    row = {
        format_measure_column(measure.name, quantity): getattr(measure, quantity)
        for measure in result.scalars
        for quantity in ("value", "se")
    }
    table = result.columns()
    keys = ((p, tissue) for p in build_region_prefixes(result.regions) for tissue in TISSUES)
    for index, key in enumerate(keys):
        for quantity, (source_column, _) in QUANTITIES.items():
            row[format_region_column(*key, quantity)] = table[source_column][index]
    return row


def _format_custom_prefix(region: Region) -> str:
    letters = unicodedata.normalize("NFKD", region.name)
    words = re.findall("[A-Za-z0-9]+", letters.encode("ascii", "ignore").decode())
    if not words or any(letter.isalnum() and not letter.isascii() for letter in letters):
        words.append(str(region.label_index))
    return "_".join(["custom", *words])
