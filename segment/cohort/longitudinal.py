"""Joint measurement of each participant's visits, and the cohort's table of change."""

import logging
import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

import msgspec
import numpy as np
import pandas as pd
from msgspec import field

from segment.cohort.fingerprints import (
    OutputFile,
    back_up_edited,
    compute_digest,
    describe_outputs,
)
from segment.cohort.gather import Cohort
from segment.cohort.job import Job, run_safely
from segment.cohort.sources import list_user_columns
from segment.cohort.tasks import Outcome
from segment.errors import InputError
from segment.io.documents import DocumentFormat
from segment.io.results import RESULT_SUFFIXES
from segment.io.scans import Scan
from segment.io.tables import format_tsv, is_missing, to_numbers
lazy from segment.analysis.longitudinal import measure_change
lazy from segment.report.change import write_longitudinal

RECORD_FILE = ".record.json"
ISO_DATE = r"\d{4}-\d\d-\d\d([T ].*)?"
DAYS_PER_YEAR = 365.25
MAX_YEAR = 3000  # above any age or calendar year; serial dates since 1909 are higher
OTHER_TIME_UNIT = re.compile(r"(?<![a-z])(day|week|month)s?(?![a-z])", re.IGNORECASE)

logger = logging.getLogger("segment")


class VisitsRecord(msgspec.Struct, frozen=True):
    """A finished participant."""

    digest: str = field(name="digest")  # of all that the result depends on
    outputs: dict[str, OutputFile] = field(name="outputs")
    flag_codes: str = field(name="flags")  # separated by commas


VISITS_FORMAT = DocumentFormat(
    kind="visits-record", content_type=VisitsRecord, remedy="Run segment cohort again."
)


@dataclass(frozen=True)
class VisitsJob:
    """The visits of one participant, in order of time."""

    jobs: tuple[Job, ...]
    years: tuple[float, ...]
    digest: str

    @property
    def scan(self) -> Scan:
        """The first visit."""
        return self.jobs[0].scan

    @property
    def directory(self) -> Path:
        """The directory of the participant's joint results."""
        return self.jobs[0].output_directory / "longitudinal" / self.scan.subject

    def read_record(self) -> VisitsRecord | None:
        """Read the participant's record; None if it is missing or damaged."""
        with suppress(InputError):
            return VISITS_FORMAT.read(self.directory / RECORD_FILE)
        return None

    def read_change(self) -> list[str] | None:
        """Read the participant's `change.tsv`, with the cohort's columns; None unless current."""
        record, path = self.read_record(), self.directory / "change.tsv"
        with suppress(OSError, KeyError):
            if record and record.digest == self.digest and record.outputs[path.name].matches(path):
                ids = {
                    "participant_id": [self.scan.participant_id],
                    "visit_count": [len(self.jobs)],
                    "flags": [record.flag_codes],
                }
                id_header, _, id_cells = format_tsv(ids).removesuffix("\n").partition("\n")
                header, *rows = path.read_text("utf-8").splitlines()
                return [f"{id_header}\t{header}\n", *(f"{id_cells}\t{row}\n" for row in rows)]
        return None

    def is_current(self) -> bool:
        """Return whether the results exist, with the optional outputs that are requested."""
        has_report = (
            "report" not in self.jobs[0].extras or (self.directory / "report.html").exists()
        )
        return has_report and self.read_change() is not None

    def estimate_memory_bytes(self) -> int:
        """Estimate the worker's peak memory: all visits are in memory together."""
        return sum(job.estimate_memory_bytes() for job in self.jobs)

    def run(self) -> Outcome:
        """Measure the visits jointly."""
        return run_safely(self._measure, self.jobs)

    def _measure(self) -> Outcome:
        extras = self.jobs[0].extras
        visits = [replace(job, extras=frozenset()).load_inputs() for job in self.jobs]
        change = measure_change(visits, self.years)
        previous = self.read_record()
        warnings = back_up_edited(self.directory, previous.outputs if previous else {})
        (self.directory / RECORD_FILE).unlink(missing_ok=True)
        for name in previous.outputs if previous else ():  # a visit may have been excluded since
            (self.directory / Path(name).name).unlink(missing_ok=True)
        options = {"maps": "maps" in extras, "report": "report" in extras, "converted": False}
        write_longitudinal(change, self.directory, overwrite=True, **options)
        names = [result.name + suffix for result in change.results for suffix in RESULT_SUFFIXES]
        paths = (self.directory / name for name in ("change.tsv", "report.html", *names))
        written = filter(Path.exists, paths)
        codes = ",".join(dict.fromkeys(flag.code for flag in change.flags))
        record = VisitsRecord(self.digest, describe_outputs(written), codes)
        VISITS_FORMAT.write(self.directory / RECORD_FILE, record)
        return Outcome(measured=True, warnings=tuple(warnings))


def parse_times(scans: list[Scan], column: str) -> dict[str, float]:
    """Return each scan's time in years, by scan ID. Scans with no time are left out.

    `column` is one of the source's, in any letter case. It holds years, or ISO 8601 dates.
    """
    names = list_user_columns(scans)
    name = next((n for n in (column, *names) if n in names and n.lower() == column.lower()), None)
    if name is None:
        raise InputError(
            f"--longitudinal {column}: the source has no such column. "
            f"Its own columns are: {', '.join(names) or 'none'}."
        )
    cells = {scan.scan_id: scan.columns.get(name, "") for scan in scans}
    table = pd.DataFrame({name: cells}, dtype=object).rename_axis("scan")
    table = table[~is_missing(table[name])]
    table.attrs["path"] = "--longitudinal takes years, or dates as YYYY-MM-DD"
    if len(table) and table[name].str.fullmatch(ISO_DATE).all():
        try:
            dates = pd.to_datetime(table[name], format="ISO8601", utc=True)
        except ValueError as error:
            raise InputError(f"{name}: {str(error).splitlines()[0]}") from error
        years = (dates - pd.Timestamp(0, tz="UTC")) / pd.Timedelta(days=DAYS_PER_YEAR)
    else:
        years = to_numbers(table, name)
        if OTHER_TIME_UNIT.search(name) or (years > MAX_YEAR).any():
            raise InputError(
                f"--longitudinal {name}: the column seems to be in days, weeks or months, or to "
                "hold a spreadsheet's serial dates. Give years, or dates as YYYY-MM-DD."
            )
    return dict(zip(table.index, np.asarray(years).tolist(), strict=True))


def plan_visits(cohort: Cohort, jobs: Sequence[Job], times: Mapping[str, float]) -> list[VisitsJob]:
    """Group the measured scans that are not excluded by participant; keep those with two or more.

    `times` is from `parse_times`. Only times since the first visit reach the outputs.
    """
    usable_ids = cohort.records.keys() - cohort.exclusions.keys()
    usable = [job for job in jobs if job.scan.scan_id in usable_ids]
    if untimed := [job.scan.scan_id for job in usable if job.scan.scan_id not in times]:
        message = "Warning: %d scans, such as %s, have no time and are left out of change.tsv."
        logger.warning(message, len(untimed), untimed[0])
    by_subject = defaultdict(list)
    for job in sorted(usable, key=lambda job: times.get(job.scan.scan_id, 0)):
        if job.scan.scan_id in times:
            by_subject[job.scan.subject].append(job)
    visits_jobs = []
    for _, visits in sorted(by_subject.items()):
        scan_ids = [job.scan.scan_id for job in visits]
        years = tuple(round(times[scan_id] - times[scan_ids[0]], 6) for scan_id in scan_ids)
        # Each result's checksum stands for the inputs, settings and version that it came from.
        checksums = [cohort.records[scan_id].checksums["result"] for scan_id in scan_ids]
        if len(visits) > 1:
            digest = compute_digest(ascii(years), *checksums)
            visits_jobs.append(VisitsJob(tuple(visits), years, digest))
    return visits_jobs


def format_change_table(visits_jobs: Sequence[VisitsJob]) -> str:
    """Return the text of the cohort's `change.tsv`, from the participants that are current."""
    tables = [lines for job in visits_jobs if (lines := job.read_change())]
    header = tables[0][0] if tables else "participant_id\tvisit_count\tflags\tmeasure\n"
    return "".join([header, *(*lines[1:] for lines in tables)])
