"""The steps of `segment cohort`, from a source to its tables."""

import copy
import io
import logging
import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass, replace
from pathlib import Path

import pandas as pd

from segment.cohort import masks, output, records
from segment.cohort.checks import pool_intensities
from segment.cohort.fingerprints import Stamper, compute_checksum, strip_dependencies
from segment.cohort.gather import Cohort, Table, convert_numeric_columns, gather_table
from segment.cohort.job import Job
from segment.cohort.longitudinal import format_change_table, parse_times, plan_visits
from segment.cohort.progress import track_progress
from segment.cohort.records import Record
from segment.cohort.review import Review, merge_exclusions, read_review, write_review
from segment.cohort.sources import list_user_columns, read_source, select_participants
from segment.cohort.tasks import Outcome, Task
from segment.errors import InputError
from segment.io.region_names import read_region_names
from segment.io.scans import Scan
from segment.io.tables import split_sheet
from segment.results import CONTRASTS
lazy from segment.cohort.cluster import run_on_cluster
lazy from segment.cohort.local import run_locally
lazy from segment.io.images import read_image
lazy from segment.pipeline.mni import validate_atlas

type OptionalPath = str | os.PathLike[str] | None

NOT_MEASURED = "Not measured yet, or an input has changed since. Run again without --gather-only."

logger = logging.getLogger("segment")


@dataclass(frozen=True, kw_only=True)
class Options:
    """The options of `segment cohort`, under the same names."""

    jobs: int | None = None  # None: every allotted core
    scheduler: str | None = None
    participant_labels: Sequence[str] = ()
    gather_only: bool = False
    bids_filter_file: OptionalPath = None
    masks: OptionalPath = None
    qc: OptionalPath = None
    reset_masks: bool = False
    reset_qc: bool = False
    overwrite: bool = False
    atlas: OptionalPath = None
    region_names: OptionalPath = None
    contrast: str | None = None
    pool_intensities: bool = False
    longitudinal: str | None = None  # the source's column of times
    maps: bool = False
    mni: bool = False
    converted: bool = False
    report: bool = True
    progress: bool = False
    tables: bool = True  # False: only measure, as one of many processes does

    @property
    def writes_tables(self) -> bool:
        """Whether this run writes the tables at the top of the output directory."""
        return self.gather_only or (self.tables and not self.participant_labels)


@dataclass(frozen=True, eq=False)
class Summary:
    """The end state of a run."""

    cohort: Cohort
    status_counts: output.StatusCounts
    measured_count: int  # scans measured in this run
    change_tsv: str | None  # the text of `change.tsv`, in a longitudinal run
    longitudinal_failures: Mapping[str, str]  # the message by participant
    table: Table | None = None  # None if the existing tables were current

    def to_frame(self) -> pd.DataFrame:
        """Return the rows of `cohort.tsv`, with any columns of `change.tsv` in `attrs`."""
        frame = convert_numeric_columns((self.table or gather_table(self.cohort)).frame)
        if self.change_tsv is not None:
            text = io.StringIO(self.change_tsv)
            change = pd.read_csv(text, sep="\t", converters={"participant_id": str})
            frame.attrs["change"] = change.to_dict("list")  # a DataFrame would break pd.concat
        return frame


def run_cohort(source: Path, output_directory: Path, options: Options) -> Summary:
    """Validate everything, measure the scans that are not current, and update the tables.

    Parameters
    ----------
    source
        A manifest, a sheet, a BIDS dataset or a directory of images.
    output_directory
        Created if it is missing.
    options
        The options of the command.
    """
    directory = output_directory.absolute()
    all_scans = read_source(source, _to_path(options.bids_filter_file))
    labels = options.participant_labels
    scans = select_participants(all_scans, [labels] if isinstance(labels, str) else labels)
    _validate_options(options, all_scans)
    times = parse_times(all_scans, options.longitudinal) if options.longitudinal else None
    inputs = (source, options.qc, options.region_names, options.bids_filter_file)
    output.check_output_directory(directory, [split_sheet(path)[0] for path in inputs if path])

    stored = {s.scan_id: r for s in scans if (r := records.read_record(directory, s))}
    replaced = _find_replaced_scans(scans, stored, directory, options)
    review = _update_review(all_scans, scans, stored, replaced, directory, options)
    withdrawn = stored.keys() if options.reset_masks else replaced
    jobs = _plan_jobs(
        scans, {s: r for s, r in stored.items() if s not in withdrawn}, directory, options
    )
    exclusions = {scan_id: exclusion.reason for scan_id, exclusion in review.exclusions.items()}
    states, measured_count = (
        (_recall_states(jobs), 0) if options.gather_only else _measure(jobs, exclusions, options)
    )
    cohort = Cohort(
        directory,
        scans,
        {scan_id: state for scan_id, state in states.items() if isinstance(state, Record)},
        {scan_id: state for scan_id, state in states.items() if isinstance(state, str)},
        exclusions,
        output.read_added_columns(directory, list_user_columns(all_scans), replaced),
    )
    change_tsv, failures = (
        (None, {}) if times is None else _measure_visits(cohort, jobs, times, options)
    )

    if not options.writes_tables:
        table = gather_table(cohort)
    elif not options.gather_only and (
        counts := output.read_current_counts(cohort, options.report, change_tsv)
    ):
        return Summary(cohort, counts, measured_count, change_tsv, failures)
    else:
        table = output.write_tables(cohort, options.report, change_tsv)
    counts = output.StatusCounts.from_table(table)
    return Summary(cohort, counts, measured_count, change_tsv, failures, table)


def _validate_options(options: Options, scans: list[Scan]) -> None:
    if options.contrast not in (None, *CONTRASTS):
        raise InputError(f"The contrast {options.contrast!r} is not one of {', '.join(CONTRASTS)}.")
    if options.jobs is not None and options.jobs < 1:
        raise InputError(f"--jobs is {options.jobs}, below 1. Omit it to use every allotted core.")
    if options.pool_intensities and options.participant_labels and not options.gather_only:
        raise InputError(
            "--pool-intensities needs the whole cohort in one run. Omit --participant-label; to "
            "use many machines, give --scheduler."
        )
    has_regions = any(scan.regions for scan in scans)
    if options.atlas:
        if has_regions:
            raise InputError("--atlas and the column 'regions' both give regions. Use one of them.")
        validate_atlas(read_image(options.atlas).volume, str(options.atlas))
    if options.region_names:
        read_region_names(Path(options.region_names))
        if not (has_regions or options.atlas):
            raise InputError(
                f"{options.region_names} names regions, but no scan has any. Add a column "
                "'regions', or --atlas."
            )


def _find_replaced_scans(
    scans: list[Scan], stored: Mapping[str, Record], directory: Path, options: Options
) -> set[str]:
    """Return the IDs whose result is of another image: one with another path and other content.

    Raises InputError, unless `options.overwrite`, if there are any or the tables are of other IDs.
    """
    replaced = set()
    for scan in scans:
        if (record := stored.get(scan.scan_id)) and scan.image:
            locations = records.compute_location_digests(scan.image, directory)
            if set(locations).isdisjoint(record.image_locations):
                checksum = strip_dependencies(compute_checksum("image", scan.image, scan.series))
                if checksum not in ("", strip_dependencies(record.checksums["image"])):
                    replaced.add(scan.scan_id)
    remedy = "Choose another output directory, or replace them with --overwrite."
    if replaced and (options.gather_only or not options.overwrite):
        raise InputError(
            f"{directory} holds results of other images under {len(replaced)} of these scan IDs, "
            f"such as {min(replaced)}. Are they another study's? {remedy}"
        )
    if not (stored or options.overwrite):
        listed = output.read_listed_scans(directory)
        if options.writes_tables and listed and listed.isdisjoint(s.scan_id for s in scans):
            raise InputError(
                f"{directory} holds the tables of other scans, such as {min(listed)}. {remedy}"
            )
    return replaced


def _update_review(
    all_scans: list[Scan],
    scans: list[Scan],
    stored: Mapping[str, Record],
    replaced: set[str],
    directory: Path,
    options: Options,
) -> Review:
    """Apply this run's QC options to the stored decisions. `scans` are those that it measures."""
    review = read_review(directory)
    exclusions = {s: e for s, e in review.exclusions.items() if s not in replaced}
    if options.reset_qc:
        exclusions = {}
    if options.qc:
        exclusions = merge_exclusions(exclusions, Path(options.qc), all_scans, directory)
    mask_directory = None if options.reset_masks or replaced else review.mask_directory
    matches: dict[str, Path] = {}
    if options.masks:
        matches = masks.match_masks(all_scans, Path(options.masks), directory)
        mask_directory = str(Path(options.masks).absolute())
        with suppress(ValueError):  # on another Windows drive
            mask_directory = os.path.relpath(Path(mask_directory).resolve(), directory.resolve())
    elif mask_directory and (directory / mask_directory).is_dir():
        with suppress(masks.NoMasksError):
            matches = masks.match_masks(all_scans, directory / mask_directory, directory)

    output.write_dataset_files(directory)
    for scan in scans:
        if options.reset_masks or scan.scan_id in replaced:
            masks.withdraw_masks(scan, directory, stored.get(scan.scan_id))
    imported = masks.import_masks(all_scans, matches, review.imported_masks, directory, stored)
    review = copy.replace(
        review, exclusions=exclusions, mask_directory=mask_directory, imported_masks=imported
    )
    write_review(directory, review)
    return review


def _plan_jobs(
    scans: list[Scan], stored: Mapping[str, Record], directory: Path, options: Options
) -> list[Job]:
    extras = frozenset(n for n in ("maps", "mni", "converted", "report") if getattr(options, n))
    return [
        Job(
            scan,
            directory,
            corrected_mask=masks.find_corrected_mask(scan, directory, stored.get(scan.scan_id)),
            contrast=options.contrast,
            region_names=_to_path(options.region_names),
            atlas=_to_path(options.atlas),
            extras=extras,
            is_pooling=options.pool_intensities,
        )
        for scan in scans
    ]


def _recall_states(jobs: list[Job]) -> dict[str, Record | str]:
    """Return each scan's record or failure as earlier runs left it. Images may be unavailable."""
    states, stamper = dict[str, Record | str](), Stamper()
    for job in jobs:
        record = records.read_record(job.output_directory, job.scan)
        failure = records.read_failure(job.output_directory, job.scan)
        is_current = record and not failure and not job.is_stale(record, stamper)
        states[job.scan.scan_id] = record if record and is_current else failure or NOT_MEASURED
    if all(state == NOT_MEASURED for state in states.values()):
        raise InputError(
            f"{jobs[0].output_directory} holds no current results. Run without --gather-only."
        )
    return states


def _measure(
    jobs: list[Job], exclusions: Mapping[str, str], options: Options
) -> tuple[dict[str, Record | str], int]:
    """Return each scan's record or failure, and the number of scans that had to be measured."""
    states, measured = _update_results(jobs, options, "Measuring")
    if options.pool_intensities:
        usable = {s: r for s, r in states.items() if isinstance(r, Record)}
        intensities = {
            s: r.unpooled_intensities for s, r in usable.items() if r.unpooled_intensities
        }
        pooled = pool_intensities(
            {s: usable[s].protocol for s in intensities}, intensities, exclusions
        )
        jobs = [
            replace(j, intensities=pooled[j.scan.scan_id]) for j in jobs if j.scan.scan_id in pooled
        ]
        updated, remeasured = _update_results(jobs, options, "Measuring with pooled intensities")
        states, measured = states | updated, measured | remeasured
    return states, len(measured)


def _update_results(
    jobs: list[Job], options: Options, title: str
) -> tuple[dict[str, Record | str], set[str]]:
    states, measured, pending, stamper = dict[str, Record | str](), set[str](), [], Stamper()

    def set_state(job: Job, state: Record | str) -> None:
        states[job.scan.scan_id] = state
        failure = state if isinstance(state, str) else None
        records.write_failure(job.output_directory, job.scan, failure)

    for job in jobs:
        record = records.read_record(job.output_directory, job.scan)
        if job.scan.error:
            set_state(job, job.scan.error)
        elif record and job.accepts(record) and record.stamps == job.compute_stamps(stamper):
            set_state(job, record)
        else:
            pending.append(job)
    for job, outcome in _execute_tasks(pending, options, title):
        set_state(
            job,
            outcome.failure
            or records.read_record(job.output_directory, job.scan)
            or f"Its result is not in {job.output_directory}. Do all machines share it?",
        )
        if outcome.measured:
            measured.add(job.scan.scan_id)
    return states, measured


def _measure_visits(
    cohort: Cohort, jobs: list[Job], times: Mapping[str, float], options: Options
) -> tuple[str, dict[str, str]]:
    """Return the text of `change.tsv`, and the message of each participant that failed."""
    visits_jobs = plan_visits(cohort, jobs, times)
    if options.gather_only:
        failures = {job.scan.subject: NOT_MEASURED for job in visits_jobs if not job.read_change()}
    else:
        pending = [job for job in visits_jobs if not job.is_current()]
        outcomes = _execute_tasks(pending, options, "Measuring change")
        failures = {job.scan.subject: o.failure for job, o in outcomes if o.failure}
    if not visits_jobs and options.writes_tables:
        logger.warning("Warning: no participant has two measured scans with a time.")
    return format_change_table(visits_jobs), failures


def _execute_tasks[T: Task](
    tasks: list[T], options: Options, title: str
) -> Iterator[tuple[T, Outcome]]:
    if not tasks:
        return
    scheduler = options.scheduler
    outcomes = run_on_cluster(tasks, scheduler) if scheduler else run_locally(tasks, options.jobs)
    with closing(outcomes):
        tracked = track_progress(outcomes, len(tasks), title) if options.progress else outcomes
        for task, outcome in tracked:
            for warning in outcome.warnings:
                logger.warning("Warning: %s", warning)
            yield task, outcome


def _to_path(path: OptionalPath) -> Path | None:
    return Path(path).absolute() if path else None
