"""The files at the top of a cohort's output directory, which is a BIDS derivative dataset."""

import json
import logging
from collections import Counter
from collections.abc import Collection, Mapping
from contextlib import suppress
from pathlib import Path

import msgspec
from msgspec import field

from segment.cohort import columns
from segment.cohort.fingerprints import (
    BACKUP_MARKER,
    OutputFile,
    back_up_edited,
    compute_digest,
    describe_outputs,
)
from segment.cohort.gather import Cohort, Table, convert_numeric_columns, gather_table
from segment.cohort.records import migrate_sizes
from segment.errors import InputError
from segment.io.atomic import check_writable, raise_if_overwriting, stage_files, write_text
from segment.io.bids import DATASET_DESCRIPTION
from segment.io.documents import DocumentFormat, read_json
from segment.io.results import MEASURES, REPORT, RESULT, TABLE, THUMBNAIL
from segment.io.tables import format_tsv, read_table
from segment.version import __version__
lazy from segment.io.workbook import write_workbook
lazy from segment.report.cohort import ScanFiles, write_cohort_report

TABLES_RECORD = ".cohort_record.json"
TABLES = ("cohort.tsv", "cohort.json", "cohort.xlsx", "volumes.tsv", "change.tsv", "report.html")
BIDS_VERSION = "1.10.1"  # the first that allows "+" in labels
BIDS_IGNORE = (
    *TABLES,
    *(f"*{suffix}" for suffix in (TABLE, RESULT, MEASURES, REPORT, THUMBNAIL, "_xfm.nii.gz")),
    f"*{BACKUP_MARKER}*",
    "longitudinal/",
)
ROWS_PER_CHUNK = 500  # of the table's text in memory

logger = logging.getLogger("segment")


class StatusCounts(msgspec.Struct, frozen=True):
    """How many scans have each status, and the message of each that failed and is not excluded."""

    counts: dict[str, int] = field(name="counts")
    failures: dict[str, str] = field(name="failures")

    @classmethod
    def from_table(cls, table: Table) -> StatusCounts:
        """Count the rows of the cohort table."""
        failed = table.frame[table.frame["status"] == "failed"]
        messages = zip(failed["scan_id"], failed["message"], strict=True)
        return cls(dict(Counter(table.frame["status"])), dict(messages))


class TablesRecord(msgspec.Struct, frozen=True):
    """The tables as they were written, with digests of the state that they were built from."""

    digest: str = field(name="digest")
    outputs: dict[str, OutputFile] = field(name="outputs")
    status_counts: StatusCounts = field(name="tally")
    change_digest: str | None = field(name="change_digest", default=None)


TABLES_FORMAT = DocumentFormat(
    kind="cohort-record",
    content_type=TablesRecord,
    remedy="Run segment cohort again.",
    migrations={1: migrate_sizes},
    version_1_key="tally",
)


def check_output_directory(directory: Path, inputs: list[Path]) -> None:
    """Raise InputError if `directory` is unwritable, is an input or holds another dataset."""
    check_writable(directory)
    raise_if_overwriting([directory, *(directory / name for name in TABLES)], inputs)
    existing = [name for name in (DATASET_DESCRIPTION, *TABLES) if (directory / name).exists()]
    if existing and not _is_segment_dataset(directory):
        raise InputError(
            f"{directory / existing[0]} is not from segment cohort. Choose another directory."
        )


def write_dataset_files(directory: Path) -> None:
    """Write the dataset's description and `.bidsignore`. What the user added to them stays."""
    path = directory / DATASET_DESCRIPTION
    description = {
        "Name": "CSF and brain tissue volumes",
        "BIDSVersion": BIDS_VERSION,
        "DatasetType": "derivative",
        "GeneratedBy": [{"Name": "segment"}],
        **(read_json(path) if path.exists() else {}),
    }
    description["GeneratedBy"][0]["Version"] = __version__
    _write_if_changed(path, json.dumps(description, indent=2) + "\n")
    path = directory / ".bidsignore"
    patterns = path.read_text("utf-8", "replace").splitlines() if path.exists() else []
    patterns += [pattern for pattern in BIDS_IGNORE if pattern not in patterns]
    _write_if_changed(path, "".join(f"{pattern}\n" for pattern in patterns))


def read_listed_scans(directory: Path) -> set[str]:
    """Read the scan IDs of the existing `cohort.tsv`; none if it is missing or damaged."""
    with suppress(InputError):
        return set(read_table(directory / "cohort.tsv", ["scan_id"], keep_others=False)["scan_id"])
    return set()


def read_added_columns(
    directory: Path, source_columns: Collection[str], ignored_scans: Collection[str]
) -> dict[str, dict[str, str]]:
    """Read the columns that the user added to `cohort.tsv`: by name, the cells by scan ID.

    A column that is now among `source_columns` is left out, as are the cells of `ignored_scans`.
    """
    path, record = directory / "cohort.tsv", _read_tables_record(directory)
    with suppress(InputError, OSError):  # a table that cannot be read is backed up as an edited one
        descriptions = read_json(directory / "cohort.json")
        is_same_size = record and record.outputs[path.name].size == path.stat().st_size
        if is_same_size and columns.ADDED_COLUMN not in descriptions.values():
            return {}  # without reading a table that may be large
        names = [
            name
            for name in read_table(path, ["scan_id"], max_rows=1)
            if descriptions.get(name, columns.ADDED_COLUMN) == columns.ADDED_COLUMN
            and name not in source_columns
            and not columns.is_reserved(name)
        ]
        if names:
            table = read_table(path, ["scan_id", *names], keep_others=False)
            table = table[~table["scan_id"].isin(ignored_scans)]
            return {name: dict(zip(table["scan_id"], table[name], strict=True)) for name in names}
    return {}


def write_tables(cohort: Cohort, report: bool, change_tsv: str | None = None) -> Table:
    """Gather the results, and replace all of the tables together. Edited ones are backed up.

    Parameters
    ----------
    cohort
        The scans and their state.
    report
        Whether to write `report.html`.
    change_tsv
        The text of `change.tsv`, for a longitudinal run.
    """
    directory = cohort.output_directory
    previous = _read_tables_record(directory)
    with stage_files(directory, "cohort", (TABLES_RECORD, *TABLES)) as staging:
        with (staging / "volumes.tsv").open("w", encoding="utf-8", newline="") as long_table:
            table = gather_table(cohort, long_table)
        with (staging / "cohort.tsv").open("w", encoding="utf-8", newline="") as file:
            header = format_tsv(table.frame[:0])
            file.write(header)
            for start in range(0, len(table.frame), ROWS_PER_CHUNK):
                chunk = table.frame.iloc[start : start + ROWS_PER_CHUNK]
                file.write(format_tsv(chunk).removeprefix(header))
        write_text(staging / "cohort.json", json.dumps(table.descriptions, indent=2))
        write_workbook(staging / "cohort.xlsx", convert_numeric_columns(table.frame), "cohort")
        if change_tsv is not None:
            write_text(staging / "change.tsv", change_tsv)
        elif previous and previous.change_digest:
            logger.warning("change.tsv is out of date, and is removed. --longitudinal restores it.")
        if report:
            _write_report(cohort, table, staging / "report.html")
        record = TablesRecord(
            _compute_state_digest(cohort, report),
            describe_outputs(staging.iterdir()),
            StatusCounts.from_table(table),
            None if change_tsv is None else compute_digest(change_tsv),
        )
        TABLES_FORMAT.write(staging / TABLES_RECORD, record)
        outputs: Mapping[str, OutputFile] = previous.outputs if previous else {}
        for warning in back_up_edited(directory, {name: outputs.get(name) for name in TABLES}):
            logger.warning("Warning: %s", warning)
    return table


def read_current_counts(
    cohort: Cohort, report: bool, change_tsv: str | None
) -> StatusCounts | None:
    """Return the existing tables' counts if `write_tables` would have nothing new to write."""
    directory = cohort.output_directory
    record = _read_tables_record(directory)
    if (
        record is None
        or record.digest != _compute_state_digest(cohort, report)
        or (change_tsv is not None and record.change_digest != compute_digest(change_tsv))
        or not all((directory / name).is_file() for name in record.outputs)
    ):
        return None
    for name, output in record.outputs.items():
        if (directory / name).stat().st_size != output.size:
            message = "Warning: %s has been edited, and is left as it is. Delete it to restore it."
            logger.warning(message, directory / name)
    return record.status_counts


def _read_tables_record(directory: Path) -> TablesRecord | None:
    with suppress(InputError):
        return TABLES_FORMAT.read(directory / TABLES_RECORD)
    return None


def _write_report(cohort: Cohort, table: Table, path: Path) -> None:
    files = {
        scan.scan_id: ScanFiles(
            *(f"{scan.directory}/{scan.scan_id}{s}" for s in (REPORT, THUMBNAIL))
        )
        for scan in cohort.scans
        if (record := cohort.records.get(scan.scan_id)) and "report" in record.extras
    }
    write_cohort_report(table.frame, cohort.user_columns, files, cohort.output_directory, path)


def _compute_state_digest(cohort: Cohort, report: bool) -> str:
    lines = [ascii((__version__, report, sorted(cohort.exclusions.items())))]
    for scan in cohort.scans:
        state: object = cohort.failures.get(scan.scan_id)
        if record := cohort.records.get(scan.scan_id):
            # A report that was written again has lost its cohort status.
            has_report = "report" in record.extras
            state = sorted(record.checksums.items()), record.settings, has_report and record.stamps
        ids = scan.scan_id, scan.participant_id, scan.session_id, scan.run
        lines.append(ascii((ids, scan.columns, state)))
    return compute_digest(*lines)


def _is_segment_dataset(directory: Path) -> bool:
    with suppress(InputError, LookupError, TypeError):
        return read_json(directory / DATASET_DESCRIPTION)["GeneratedBy"][0]["Name"] == "segment"
    return False


def _write_if_changed(path: Path, text: str) -> None:
    if not path.is_file() or path.read_bytes() != text.encode():
        write_text(path, text)
