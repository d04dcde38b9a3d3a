"""`segment cohort`, and the same work in the form of a BIDS App, `segment-bids`."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import click

from segment.cli.options import ATLAS_OPTION, MNI_OPTION, OUTPUT_DIRECTORY_OPTION, print_report
from segment.cli.shared import CONTEXT_SETTINGS, CONTRAST, PATH, Program
from segment.version import __version__
lazy from segment.cohort.run import Options, run_cohort

STATUSES = ("ok", "flagged", "failed", "excluded")
MAX_FAILURES_SHOWN = 20
LABEL_OPTION = "--participant-label"
INTERRUPTED_EXIT_STATUS = 130  # 128 + SIGINT, as shells report it
# BIDS Apps spell options with hyphens or underscores.
SETTINGS = CONTEXT_SETTINGS | {"token_normalize_func": lambda token: token.replace("_", "-")}
OPTIONS = (
    click.option(
        *("-j", "--jobs", "--nprocs", "--n-cpus", "jobs"),
        type=click.IntRange(min=1),
        metavar="N",
        help="Scans at once.  [default: every allotted core]",
    ),
    click.option("--scheduler", metavar="ADDRESS", help="Run on this Dask scheduler's workers."),
    click.option(
        LABEL_OPTION,
        "participant_labels",
        metavar="ID...",
        multiple=True,
        help="Measure only these participants, and write no table.",
    ),
    click.option("--bids-filter-file", type=PATH, help="JSON that selects images.  [default: T1w]"),
    click.option("--masks", type=PATH, help="Directory of corrected masks, which then persist."),
    click.option("--qc", type=PATH, help="Table of scan_id, include, reason. Exclusions persist."),
    click.option("--reset-masks", is_flag=True, help="Stop using all earlier corrected masks."),
    click.option("--reset-qc", is_flag=True, help="Withdraw all earlier exclusions."),
    click.option("--overwrite", is_flag=True, help="Replace results of other images or studies."),
    ATLAS_OPTION,
    click.option("--region-names", type=PATH, help="Names of the labels in --atlas or 'regions'."),
    click.option("--contrast", type=CONTRAST, help="Of every scan.  [default: detect it]"),
    click.option(
        "--pool-intensities",
        is_flag=True,
        help="Share tissue intensities within a protocol. Volumes then depend on the cohort.",
    ),
    click.option(
        "--longitudinal",
        metavar="TIME_COLUMN",
        help="Also measure each participant's visits jointly. The column holds years or dates.",
    ),
    click.option("--maps", is_flag=True, help="Also write each scan's tissue and region maps."),
    MNI_OPTION,
    click.option("--converted", is_flag=True, help="Also write DICOM scans as NIfTI, with faces."),
    click.option("--no-report", is_flag=True, help="Omit the HTML reports."),
)


class CommandWithLabels(Program):
    """Lets one --participant-label take many IDs, as BIDS Apps do and click does not."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        expanded: list[str] = []
        is_in_labels = False
        for arg in args:
            if arg.startswith("-"):
                is_in_labels = arg.replace("_", "-") == LABEL_OPTION
            elif is_in_labels and not expanded[-1].startswith("-"):
                expanded.append(LABEL_OPTION)
            expanded.append(arg)
        return super().parse_args(ctx, expanded)


def add_shared_options(command: Callable[..., None]) -> Callable[..., None]:
    """Add the options that both entry points have."""
    for option in reversed(OPTIONS):
        command = option(command)
    return command


@click.command(
    cls=CommandWithLabels,
    context_settings=SETTINGS,
    epilog="""\b
Examples:
  segment cohort bids_dataset -o results
  segment cohort scans.xlsx -o results --masks corrected --qc qc.tsv
  segment cohort visits.tsv -o results --longitudinal age
  segment cohort scans.tsv -o results --participant-label 001 002
  segment cohort scans.tsv -o results --gather-only""",
)
@click.argument("source", type=PATH)
@OUTPUT_DIRECTORY_OPTION
@click.option(
    "--gather-only", is_flag=True, help="Measure nothing; make the table of what is done."
)
@add_shared_options
def cohort(source: Path, output_directory: Path, **options: Any) -> None:
    """Measure many scans, and make one table. Running again does only what is left.

    SOURCE is a BIDS dataset, a directory of images, or a CSV, TSV, xlsx or YAML file that lists
    participant_id and image.
    """
    _run_and_print(source, output_directory, **options)


@click.command(
    "segment-bids",
    cls=CommandWithLabels,
    context_settings=SETTINGS,
    epilog="""\b
Examples:
  segment-bids bids_dataset results participant --participant_label 01 02
  segment-bids bids_dataset results group""",
)
@click.argument("bids_dir", type=PATH)
@click.argument("output_directory", metavar="OUT", type=PATH)
@click.argument("level", type=click.Choice(["participant", "group"]))
@add_shared_options
@click.version_option(__version__, prog_name="segment", message="%(prog)s %(version)s")
def bids_app(bids_dir: Path, output_directory: Path, level: str, **options: Any) -> None:
    """segment cohort as a BIDS App: 'participant' measures, and 'group' makes the table."""
    _run_and_print(
        bids_dir, output_directory, gather_only=level == "group", tables=False, **options
    )


def _run_and_print(source: Path, output_directory: Path, no_report: bool, **values: Any) -> None:
    options = Options(report=not no_report, progress=True, **values)
    try:
        summary = run_cohort(source, output_directory, options)
    except KeyboardInterrupt:
        click.echo("\nStopped. Finished scans are kept: run again to do the rest.", err=True)
        raise SystemExit(INTERRUPTED_EXIT_STATUS) from None
    failures = summary.status_counts.failures | {
        f"{subject} (longitudinal)": text for subject, text in summary.longitudinal_failures.items()
    }
    for name, message in list(failures.items())[:MAX_FAILURES_SHOWN]:
        click.echo(f"{click.style('Failed', fg='red')} {name}: {message}", err=True)
    for status in STATUSES:
        click.echo(f"{status:<10}{summary.status_counts.counts.get(status, 0):>6}")
    message = f"Measured {summary.measured_count} of {len(summary.cohort.scans)} now."
    if options.writes_tables:
        message += f" The table is {click.format_filename(output_directory / 'cohort.tsv')}"
    click.echo(message, err=True)
    if options.writes_tables and options.longitudinal:
        click.echo(f"Wrote {click.format_filename(output_directory / 'change.tsv')}", err=True)
    if options.writes_tables and options.report:
        print_report(output_directory / "report.html")
    if failures:
        raise SystemExit(1)
