"""The columns of the cohort table that segment writes, and their descriptions."""

from typing import NotRequired, TypedDict

from segment.io.columns import (
    QUANTITIES,
    build_region_prefixes,
    format_measure_column,
    format_region_column,
    parse_column,
)
from segment.results import MEASURE_UNITS, NO_UNIT, SCHEMES, TISSUES, Region


class ColumnDescription(TypedDict):
    """An entry of `cohort.json`, as in a BIDS sidecar."""

    Description: str
    Units: NotRequired[str]


LEADING_COLUMNS = {
    "scan_id": "The key: the stem of this scan's files",
    "participant_id": "The participant, as in the source",
    "session_id": "The session, as in the source",
    "run": "The repeat within the session",
    "status": "ok; flagged (inspect before use); failed (no volumes); excluded (by --qc)",
    "flags": "Codes of the flags, separated by commas",
    "message": "Why the scan is flagged, failed or excluded",
    "mask_source": "automatic; stripped (skull-stripped scan); supplied (in the source); corrected",
    "protocol": "Contrast, voxel size, scanner and settings; compare volumes within one protocol",
    "version": "The version of segment that measured the scan",
}
QUALITY_COLUMNS = {  # "fit_" and a key of `Result.quality`
    "fit_contrast": "Contrast between the tissues",
    "fit_noise": "Noise, relative to the tissues' intensities",
    "fit_matusita": "Distance between the histogram and the fitted model; 0 is a perfect fit",
}
SOURCE_COLUMN = ColumnDescription(Description="From the source, unchanged")
ADDED_COLUMN = ColumnDescription(Description="Added to cohort.tsv by the user")
MEASURE_DESCRIPTIONS = {  # every other measure is the volume of the structure that it names
    "icv": "intracranial volume",
    "brain": "volume of grey and white matter together",
    "wmh": "volume of white-matter lesions",
    "evans_index": "Evans index",
    "z_evans_index": "z-Evans index",
    "sylvian_convexity_ratio": "ratio of Sylvian to high-convexity CSF",
    "callosal_angle": "callosal angle",
}
QUANTITY_DESCRIPTIONS = {
    "fraction": "Fraction of {region} that is {tissue}",
    "fraction_se": "Standard error of the fraction of {region} that is {tissue}",
    "ml": "Volume of {tissue} in {region}",
    "se_ml": "Standard error of the volume of {tissue} in {region}",
    "percent_icv": "Volume of {tissue} in {region}, relative to the intracranial volume",
}
TISSUE_NAMES = {"csf": "CSF", "gm": "grey matter", "wm": "white matter", "other": "other tissue"}
BUILT_IN_REGIONS = frozenset(*regions for regions in SCHEMES.values())


def is_reserved(column: str) -> bool:
    """Return whether segment may write a column of this name, in any letter case.

    >>> is_reserved("Status"), is_reserved("ventricles_csf_ml"), is_reserved("fsl_gm_ml")
    (True, True, False)
    """
    name = column.lower()
    if (parts := parse_column(name)) is None:
        return name in LEADING_COLUMNS or name in QUALITY_COLUMNS
    return parts.tissue is None or parts.name in BUILT_IN_REGIONS or name.startswith("custom_")


def describe_measures() -> dict[str, ColumnDescription]:
    """Describe the value and standard error of every measure, in the table's order."""
    descriptions = {}
    for name, unit in MEASURE_UNITS.items():
        text = MEASURE_DESCRIPTIONS.get(name, f"volume of {name}")
        for quantity, start in (("value", "The"), ("se", "Standard error of the")):
            descriptions[format_measure_column(name, quantity)] = ColumnDescription(
                Description=f"{start} {text}", Units="1" if unit == NO_UNIT else unit
            )
    return descriptions


def describe_regions(regions: tuple[Region, ...]) -> dict[str, ColumnDescription]:
    """Describe the columns of a result's regions, in the table's order."""
    return {
        format_region_column(prefix, tissue, quantity): ColumnDescription(
            Description=text.format(region=region.name, tissue=TISSUE_NAMES[tissue]),
            Units=QUANTITIES[quantity][1],
        )
        for prefix, region in zip(build_region_prefixes(regions), regions, strict=True)
        for tissue in TISSUES
        for quantity, text in QUANTITY_DESCRIPTIONS.items()
    }
