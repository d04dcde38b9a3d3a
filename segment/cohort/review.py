"""The decisions of quality control, which persist in the output directory until they are reset."""

import os
from collections.abc import Collection
from pathlib import Path

import msgspec
from msgspec import field

from segment.cohort.records import compute_location_digests
from segment.io.documents import DocumentFormat
from segment.io.numbers import MISSING_SPELLINGS
from segment.io.scans import Scan, raise_if_errors
from segment.io.tables import read_table

REVIEW_FILE = ".cohort_review.json"
INCLUDE_VALUES = {
    **dict.fromkeys(("1", "1.0", "true", "t", "yes", "y", "include"), True),
    **dict.fromkeys(("0", "0.0", "false", "f", "no", "n", "exclude"), False),
}


class Exclusion(msgspec.Struct, frozen=True):
    """Why a scan is excluded, and digests of the path of the QC table that said so."""

    reason: str = field(name="reason")
    table_locations: tuple[str, ...] = field(name="table_locations", default=())


class Review(msgspec.Struct, frozen=True):
    """The exclusions and corrected masks of a cohort."""

    exclusions: dict[str, Exclusion] = field(name="exclusions", default_factory=dict)
    # The last `--masks`, relative to the output directory where that is possible.
    mask_directory: str | None = field(name="mask_directory", default=None)
    # By scan ID, the checksum of the file from which its corrected mask was imported.
    imported_masks: dict[str, str] = field(name="imported_masks", default_factory=dict)


REVIEW_FORMAT = DocumentFormat(
    kind="cohort-review",
    content_type=Review,
    remedy="Delete it to recover the exclusions from cohort.tsv.",
    indented_keys=("exclusions",),
)


def read_review(output_directory: Path) -> Review:
    """Read the stored decisions.

    Format version 1 had no such file, and a copy may lack hidden files. The exclusions are then
    recovered from `cohort.tsv`.
    """
    if os.path.lexists(output_directory / REVIEW_FILE):
        return REVIEW_FORMAT.read(output_directory / REVIEW_FILE)
    if not (output_directory / "cohort.tsv").exists():
        return Review()
    columns = ("scan_id", "status", "message")
    table = read_table(output_directory / "cohort.tsv", columns, keep_others=False)
    excluded = table[table["status"] == "excluded"]
    reasons = map(_parse_reason, excluded["message"])
    return Review(dict(zip(excluded["scan_id"], map(Exclusion, reasons), strict=True)))


def write_review(output_directory: Path, review: Review) -> None:
    """Store the decisions, unless they are stored already."""
    path = output_directory / REVIEW_FILE
    if not path.exists() or REVIEW_FORMAT.read(path) != review:
        REVIEW_FORMAT.write(path, review)


def merge_exclusions(
    exclusions: dict[str, Exclusion], path: Path, scans: list[Scan], output_directory: Path
) -> dict[str, Exclusion]:
    """Return `exclusions` updated by the QC table at `path`.

    The table decides for the scans that it lists, and replaces all that an earlier table at the
    same path said. Every other exclusion stays.
    """
    decisions = read_qc_table(path, {scan.scan_id for scan in scans})
    locations = compute_location_digests(path, output_directory)
    kept = {
        scan_id: exclusion
        for scan_id, exclusion in exclusions.items()
        if scan_id not in decisions and set(locations).isdisjoint(exclusion.table_locations)
    }
    return kept | {s: Exclusion(r, locations) for s, r in decisions.items() if r is not None}


def read_qc_table(path: Path, scan_ids: Collection[str]) -> dict[str, str | None]:
    """Read a QC table: by scan ID, the reason for excluding the scan, or None to include it."""
    table = read_table(path, ("scan_id", "include"), ("reason",), keep_others=False)
    errors, decisions = [], dict[str, str | None]()
    for line, row in zip(table.index, table.to_dict("records"), strict=True):
        location, scan_id = f"{path}, line {line}", row["scan_id"]
        include = INCLUDE_VALUES.get(row["include"].lower())
        reason = None if include else _parse_reason(row.get("reason", ""))
        if scan_id not in scan_ids:
            errors.append(
                f"{location}: the source has no scan {scan_id!r}. Use the scan_id of cohort.tsv, "
                f"such as {min(scan_ids)}."
            )
        elif include is None:
            errors.append(f"{location}: include is {row['include']!r}. Write yes or no.")
        elif (decisions.setdefault(scan_id, reason) is None) != include:
            errors.append(f"{location}: {scan_id} is both included and excluded. Keep one row.")
    raise_if_errors(errors)
    return decisions


def _parse_reason(cell: str) -> str:
    return "" if cell.lower() in MISSING_SPELLINGS else cell
