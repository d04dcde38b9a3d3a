"""`segment longitudinal`: visits of one participant in, rates of change out."""

from pathlib import Path

import click

from segment.cli.options import print_flags, print_report
from segment.cli.shared import CONTRAST, PATH
from segment.process import configure_process
lazy from segment.analysis.longitudinal import measure_change, name_visits, validate_years
lazy from segment.cli.summary import print_table
lazy from segment.preprocessing.loading import load_inputs
lazy from segment.report.change import (
    CHANGE_TABLE,
    check_longitudinal_destination,
    summarise_rates,
    write_longitudinal,
)


def _parse_years(_: click.Context, __: click.Parameter, text: str) -> list[float]:
    try:
        return [float(time) for time in text.split(",")]
    except ValueError:
        raise click.BadParameter(f"{text!r} is not a list of numbers, such as 0,1.2,2.5.") from None


@click.command(
    epilog="""\b
Examples:
  segment longitudinal visit1.nii.gz visit2.nii.gz --years 0,1.2 -o change
  segment longitudinal dicom_2019 dicom_2021 dicom_2024 --years 0,2,5.5 --name sub-01 -o change"""
)
@click.argument("images", metavar="IMAGE IMAGE...", type=PATH, nargs=-1, required=True)
@click.option(
    "--years",
    metavar="T1,T2,...",
    required=True,
    callback=_parse_years,
    help="The time of each IMAGE, in years from any origin.",
)
@click.option("-o", "--out", "--output", type=PATH, required=True, help="Output directory.")
@click.option("--name", help="Name the visits NAME_visit-1, ...  [default: from each IMAGE]")
@click.option("--series", metavar="N", multiple=True, help="The DICOM series: once, or per IMAGE.")
@click.option("--contrast", type=CONTRAST, help="The contrast of every IMAGE.  [default: detect]")
@click.option("--no-maps", is_flag=True, help="Leave out the tissue and region maps.")
@click.option("--no-report", is_flag=True, help="Leave out the HTML reports.")
@click.option("--overwrite", is_flag=True, help="Replace the results of other inputs.")
def longitudinal(
    images: tuple[Path, ...],
    years: list[float],
    out: Path,
    name: str | None,
    series: tuple[str, ...],
    contrast: str | None,
    no_maps: bool,
    no_report: bool,
    overwrite: bool,
) -> None:
    """Measure two or more visits of one participant jointly, and give rates of change.

    Each IMAGE is a scan as for segment run. Writes each visit's result, change.tsv and a report.
    """
    configure_process()
    validate_years(years, len(images))
    if len(series) not in (0, 1, len(images)):
        raise click.UsageError(f"--series is given {len(series)} times for {len(images)} images.")
    visits = name_visits(
        [
            load_inputs(
                image,
                series=series[index % len(series)] if series else None,
                contrast=contrast,
                name=None if name is None else f"{name}_visit-{index + 1}",
            )
            for index, image in enumerate(images)
        ]
    )
    check_longitudinal_destination(visits, out, overwrite=overwrite)
    change = measure_change(visits, years)
    report_path = write_longitudinal(change, out, not no_maps, not no_report, overwrite)
    summary = summarise_rates(change)
    print_table(summary.headings, [row.format_cells() for row in summary.select_main_rows()])
    click.echo(change.describe(), err=True)
    print_flags(change.flags)
    click.echo(f"Wrote {click.format_filename(out / CHANGE_TABLE)}", err=True)
    if report_path:
        print_report(report_path)
