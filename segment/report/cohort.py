"""The report of a cohort. The page draws its table and charts from columns of data."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from urllib.parse import quote

import pandas as pd

from segment.io.columns import get_error_column
from segment.io.tables import is_missing
from segment.report.chart import to_json_numbers
from segment.report.page import to_jpeg_url, write_page
from segment.report.scan import update_cohort_status
from segment.report.style import SERIES
from segment.report.summary import format_with_error

STATUSES = ("failed", "flagged", "excluded", "ok")  # in order of review priority
MEASURES = {  # by column: its title, and the factor that converts it to the title's unit
    "intracranial_csf_fraction": ("CSF, % of ICV", 100),
    "ventricles_csf_ml": ("Ventricles, ml", 1),
    "brain_ml": ("Brain, ml", 1),
    "icv_ml": ("ICV, ml", 1),
    "intracranial_csf_ml": ("CSF, ml", 1),
    "intracranial_gm_ml": ("Grey matter, ml", 1),
    "intracranial_wm_ml": ("White matter, ml", 1),
    "hippocampus_left_ml": ("Hippocampus left, ml", 1),
    "hippocampus_right_ml": ("Hippocampus right, ml", 1),
    "wmh_ml": ("White-matter lesions, ml", 1),
    "evans_index": ("Evans index", 1),
    "z_evans_index": ("z-Evans index", 1),
    "callosal_angle_deg": ("Callosal angle, deg", 1),
    "sylvian_convexity_ratio": ("Sylvian / high-convexity CSF", 1),
    "fit_noise": ("Noise, % of WM", 100),
    "fit_contrast": ("Contrast, % of WM", 100),
    "fit_matusita": ("Misfit (Matusita)", 1),
}
GROUP_COLUMNS = ("group", "diagnosis", "dx", "arm", "condition")
SITE_COLUMNS = ("site", "centre", "center", "scanner", "protocol")
AGE_COLUMNS = ("age", "age_years", "age_at_scan")
# Any other column is included only if participants share its values, which keeps names and dates
# of birth out of the page.
MAX_LEVELS, MIN_PARTICIPANTS_PER_LEVEL = 12, 3
MAX_LEVELS_OF_KNOWN_COLUMN = 100
MAX_EMBEDDED_THUMBNAILS = 200  # at about 20 kB each; the others load from their files


@dataclass(frozen=True)
class ScanFiles:
    """A scan's report and thumbnail, as POSIX paths relative to the cohort's output directory."""

    report: str
    thumbnail: str


def write_cohort_report(
    table: pd.DataFrame,
    user_columns: list[str],
    files: Mapping[str, ScanFiles],
    output_directory: Path,
    path: Path,
) -> None:
    """Write the cohort's page, and update the cohort status in each scan's report.

    Parameters
    ----------
    table
        One row per scan, with the columns of `cohort.tsv`.
    user_columns
        The columns of `table` that came from the user's source.
    files
        By scan ID, for the scans that have a report.
    output_directory
        The directory in which the page will be, and to which `files` are relative.
    path
        The file to write, which may be in a staging directory.
    """
    text_columns = ["scan_id", "participant_id", "status", "message", "flags"]
    candidates = [*user_columns, *(n for n in ("protocol", "session_id") if n in table)]
    used = [*text_columns, *candidates, *MEASURES, *map(get_error_column, MEASURES)]
    order = table["status"].map(STATUSES.index).argsort(kind="stable")
    table = table[[name for name in used if name in table]].iloc[order]
    scans = {name: table[name].fillna("").tolist() for name in text_columns}
    scans["flags"] = [cell.split(",") if cell else [] for cell in scans["flags"]]
    scan_files = [files.get(scan_id) for scan_id in scans["scan_id"]]
    scans["report"] = [f and quote(f.report) for f in scan_files]
    scans["thumbnail"] = [
        f and _get_thumbnail_url(output_directory, f.thumbnail, i < MAX_EMBEDDED_THUMBNAILS)
        for i, f in enumerate(scan_files)
    ]
    groupings = _find_groupings(table, candidates)
    grouping_names = [grouping["name"] for grouping in groupings]
    age_index = find_column(user_columns, AGE_COLUMNS)
    ages = pd.to_numeric(table[user_columns[age_index]], "coerce") if age_index >= 0 else None
    write_page(
        path,
        "cohort",
        data={
            "scans": scans,
            "ages": to_json_numbers(ages) if ages is not None and ages.notna().any() else None,
            "measures": _build_measures(table),
            "groupings": groupings,
            "colours": SERIES,
        },
        counts={status: scans["status"].count(status) for status in STATUSES},
        participant_count=table["participant_id"].nunique(),
        flag_counts=Counter(*codes for codes in scans["flags"]).most_common(),
        group_index=find_column(grouping_names, GROUP_COLUMNS),
        site_index=find_column(grouping_names, SITE_COLUMNS),
    )
    for i, scan_file in enumerate(scan_files):
        if scan_file:
            update_cohort_status(
                output_directory / scan_file.report,
                status=scans["status"][i],
                codes=scans["flags"][i],
                message=scans["message"][i],
                cohort_url="../" * (len(Path(scan_file.report).parts) - 1) + quote(path.name),
            )


def find_column(columns: Sequence[str], candidates: Sequence[str]) -> int:
    """Return the index in `columns` of the first of `candidates`, in any letter case; else -1."""
    lowercase = [str(name).lower() for name in columns]
    return next((lowercase.index(name) for name in candidates if name in lowercase), -1)


def _get_thumbnail_url(directory: Path, relative_path: str, embed: bool) -> str | None:
    try:
        return (
            to_jpeg_url((directory / relative_path).read_bytes()) if embed else quote(relative_path)
        )
    except OSError:
        return None


def _build_measures(table: pd.DataFrame) -> list[dict[str, Any]]:
    measures = []
    for column, (title, factor) in MEASURES.items():
        if column in table and table[column].notna().any():
            values = factor * table[column]
            measure: dict[str, Any] = {"name": title, "values": to_json_numbers(values)}
            if (error_column := get_error_column(column)) in table:
                se = factor * table[error_column]
                texts = list(map(format_with_error, values, se, strict=True))
                measure |= {"se": to_json_numbers(se), "texts": texts}
            measures.append(measure)
    return measures


def _find_groupings(table: pd.DataFrame, columns: list[str]) -> list[dict[str, Any]]:
    """Return the categorical `columns`: their levels, and each scan's level index (-1: missing)."""
    max_levels = min(table["participant_id"].nunique() // MIN_PARTICIPANTS_PER_LEVEL, MAX_LEVELS)
    groupings = []
    for name in columns:
        cells = table[name].fillna("").astype(str)
        codes, levels = pd.factorize(cells.mask(is_missing(cells)), sort=True)
        is_known = name.lower() in (*GROUP_COLUMNS, *SITE_COLUMNS, "sex", "gender")
        if (
            0 < len(levels) <= MAX_LEVELS_OF_KNOWN_COLUMN
            if is_known
            else 1 < len(levels) <= max_levels
        ):
            groupings.append({"name": name, "levels": list(levels), "codes": codes.tolist()})
    return groupings
