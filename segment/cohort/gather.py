"""Aggregation of the scans' results into the cohort table."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO

import numpy as np
import pandas as pd

from segment.analysis.protocol import get_protocol_label
from segment.cohort import columns
from segment.cohort.checks import flag_outliers
from segment.cohort.columns import ColumnDescription
from segment.cohort.records import Record, get_record_path
from segment.cohort.sources import list_user_columns
from segment.errors import Flag, InputError
from segment.image.volume import Array
from segment.io.columns import flatten_result
from segment.io.results import RESULT, read_result
from segment.io.scans import Scan, escape_undecodable
from segment.io.tables import format_tsv, is_missing

ID_COLUMNS = ("scan_id", "participant_id", "session_id")
PLAIN_NUMBER = r"-?(0|[1-9]\d{0,14})(\.\d+)?"  # no leading zero, and exact in double precision


@dataclass(frozen=True)
class Cohort:
    """The scans of a source, and the state of each by scan ID."""

    output_directory: Path
    scans: list[Scan]
    records: Mapping[str, Record]  # of the measured scans
    failures: Mapping[str, str]  # the message of every other scan
    exclusions: Mapping[str, str] = field(default_factory=dict)  # the reason of each excluded scan
    # Columns that the user added to cohort.tsv: by name, the cells by scan ID.
    added_columns: Mapping[str, Mapping[str, str]] = field(default_factory=dict)

    @property
    def user_columns(self) -> list[str]:
        """The source's own columns, then those added to the table."""
        return [*list_user_columns(self.scans), *self.added_columns]


@dataclass(frozen=True, eq=False)
class Table:
    """One row per scan. The user's columns are text; None and NaN are missing."""

    frame: pd.DataFrame
    descriptions: dict[str, ColumnDescription]


@dataclass(frozen=True, eq=False)
class _Row:
    """The part of a result that is kept, so that memory grows little with the cohort."""

    names: tuple[str, ...]  # shared between rows
    values: Array
    texts: dict[str, str]
    flags: tuple[Flag, ...]
    quality: dict[str, float]


def gather_table(cohort: Cohort, long_table: IO[str] | None = None) -> Table:
    """Read the results one at a time, and build the table.

    The volumes of each scan that is not excluded are also written to `long_table`.

    Raises
    ------
    InputError
        If the results are of mixed versions or settings.
    """
    layouts = dict[tuple[str, ...], tuple[str, ...]]()
    descriptions = columns.describe_measures()
    rows, failures = dict[str, _Row](), dict(cohort.failures)
    for scan in cohort.scans:
        if scan.scan_id in failures:
            continue
        try:
            result = read_result(cohort.output_directory / scan.directory / (scan.scan_id + RESULT))
        except InputError as error:
            failures[scan.scan_id] = str(error)
            get_record_path(cohort.output_directory, scan).unlink(missing_ok=True)
            continue
        quality = {name: name.removeprefix("fit_") for name in columns.QUALITY_COLUMNS}
        numbers = flatten_result(result)
        numbers |= {name: result.quality.get(key, np.nan) for name, key in quality.items()}
        if (names := tuple(numbers)) not in layouts:
            descriptions |= columns.describe_regions(result.regions)
        mask_source = cohort.records[scan.scan_id].settings.mask_source
        rows[scan.scan_id] = _Row(
            layouts.setdefault(names, names),
            np.array(list(numbers.values()), float),
            {
                "mask_source": (
                    result.settings.get("mask_source", mask_source)
                    if mask_source == "automatic"
                    else mask_source
                ),
                "protocol": get_protocol_label(result),
                "version": result.version,
            },
            result.flags,
            {key: numbers[name] for name, key in quality.items()},
        )
        if long_table and scan.scan_id not in cohort.exclusions:
            volumes = result.columns()
            ids = {name: [getattr(scan, name)] * len(volumes["tissue"]) for name in ID_COLUMNS}
            text = format_tsv(ids | volumes)
            long_table.write(text.partition("\n")[2] if long_table.tell() else text)
    _raise_if_mixed(cohort, rows)
    for name, text in columns.QUALITY_COLUMNS.items():
        descriptions[name] = ColumnDescription(Description=text, Units="1")
    return _build_table(cohort, rows, failures, descriptions)


def convert_numeric_columns(frame: pd.DataFrame) -> pd.DataFrame:
    """Convert each of the user's columns that holds only plain numbers; `007` is not one."""
    numeric = {}
    for name in frame.columns:
        if name not in columns.LEADING_COLUMNS and frame[name].dtype == object:
            cells = frame[name].fillna("").astype(str)
            present = cells[~is_missing(cells)]
            if present.str.fullmatch(PLAIN_NUMBER).all():
                numeric[name] = pd.to_numeric(present).reindex(frame.index)
    return frame.assign(**numeric)


def _build_table(
    cohort: Cohort,
    rows: dict[str, _Row],
    failures: dict[str, str],
    number_columns: dict[str, ColumnDescription],
) -> Table:
    text_columns = {
        **{name: ColumnDescription(Description=t) for name, t in columns.LEADING_COLUMNS.items()},
        **dict.fromkeys(list_user_columns(cohort.scans), columns.SOURCE_COLUMN),
        **dict.fromkeys(cohort.added_columns, columns.ADDED_COLUMN),
    }
    column_index = {name: index for index, name in enumerate(number_columns)}
    outliers = flag_outliers(
        {scan_id: cohort.records[scan_id].protocol for scan_id in rows},
        {scan_id: row.quality for scan_id, row in rows.items()},
        cohort.exclusions,
    )
    numbers, texts = np.full((len(cohort.scans), len(number_columns)), np.nan), []
    for index, scan in enumerate(cohort.scans):
        cells = {name: getattr(scan, name) for name in (*ID_COLUMNS, "run")} | scan.columns
        cells |= {name: added.get(scan.scan_id, "") for name, added in cohort.added_columns.items()}
        if row := rows.get(scan.scan_id):
            flags = (*row.flags, *outliers.get(scan.scan_id, ()))
            numbers[index, [column_index[name] for name in row.names]] = row.values
            cells |= row.texts | {
                "status": "flagged" if flags else "ok",
                "flags": ",".join(dict.fromkeys(flag.code for flag in flags)),
                "message": " ".join(flag.message for flag in flags),
            }
        else:
            cells |= {"status": "failed", "message": failures[scan.scan_id]}
        if scan.scan_id in cohort.exclusions:
            cells |= {"status": "excluded", "message": cohort.exclusions[scan.scan_id]}
        texts.append([escape_undecodable(cells.get(name, "")) or None for name in text_columns])
    parts = (
        pd.DataFrame(texts, columns=list(text_columns), dtype=object),
        pd.DataFrame(numbers, columns=list(number_columns), copy=False),
    )
    return Table(pd.concat(parts, axis=1), text_columns | number_columns)


def _raise_if_mixed(cohort: Cohort, rows: Mapping[str, _Row]) -> None:
    """Volumes that were measured in different ways must not share a table."""
    examples: dict[str, dict[str, str]] = defaultdict(dict)  # by setting and value: one scan ID
    for scan_id, row in rows.items():
        record = cohort.records[scan_id]
        settings = {
            "versions": row.texts["version"],
            "settings of --contrast": record.settings.contrast or "not given",
            "settings of --atlas": record.checksums.get("atlas", "not given"),
            "settings of --pool-intensities": "on" if record.pooled_intensities else "off",
            f"pooled intensities for {record.protocol}": str(record.pooled_intensities),
        }
        if record.checksums.keys() & {"regions", "atlas"}:
            names_checksum = record.checksums.get("region_names", "not given")
            settings["settings of --region-names"] = names_checksum
        for setting, value in settings.items():
            examples[setting].setdefault(value, scan_id)
    for setting, values in examples.items():
        if len(values) > 1:
            listing = "; ".join(f"{scan_id}: {value}" for value, scan_id in values.items())
            raise InputError(
                f"The results in {cohort.output_directory} have mixed {setting} ({listing}). Run "
                "again without --gather-only, which measures the scans that differ."
            )
