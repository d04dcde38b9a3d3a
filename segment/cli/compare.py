"""`segment compare`: two results of one participant in, their differences out."""

from pathlib import Path

import click

from segment.cli.options import print_flags, print_report
from segment.cli.shared import PATH
lazy from segment.analysis.compare import compare as compare_results
lazy from segment.cli.summary import print_table
lazy from segment.io.atomic import raise_if_overwriting
lazy from segment.io.results import RESULT, RESULT_SUFFIXES, find_result, read_result
lazy from segment.io.tables import format_tsv, write_tsv
lazy from segment.report.change import summarise_comparison, write_comparison_report

STANDARD_OUTPUT = Path("-")


@click.command(
    epilog="""\b
Examples:
  segment compare baseline follow_up
  segment compare out/visit1_volumes.json out/visit2_volumes.json --years 2.5 -o change.tsv"""
)
@click.argument("a", type=PATH)
@click.argument("b", type=PATH)
@click.option("--years", type=float, metavar="Y", help="Years from A to B, for yearly rates.")
@click.option(
    "-o",
    "--out",
    "--output",
    type=PATH,
    help="Write the full table to this TSV file, and an HTML report beside it; - prints the table.",
)
@click.option("--no-report", is_flag=True, help="Leave out the HTML report.")
def compare(a: Path, b: Path, years: float | None, out: Path | None, no_report: bool) -> None:
    """Test the change in each volume and measure from result A to result B.

    A and B are *_volumes.json files, or directories that hold one. The rescan error is used if
    protocol, settings and image quality agree, and otherwise the larger total error. With the
    scans at hand, segment longitudinal is more precise.
    """
    paths = find_result(a), find_result(b)
    comparison = compare_results(read_result(paths[0]), read_result(paths[1]), years)
    report_path = None
    if out is not None and out != STANDARD_OUTPUT:
        if out.is_dir():
            raise click.BadParameter(f"{out} is a directory. Name a TSV file.", param_hint="--out")
        table_path = out.with_suffix(".tsv") if out.suffix.lower() == ".html" else out
        report_path = None if no_report else out.with_suffix(".html")
        inputs = [str(p).removesuffix(RESULT) + suffix for p in paths for suffix in RESULT_SUFFIXES]
        raise_if_overwriting([table_path, report_path or table_path], [*paths, *inputs])
        if report_path:
            write_comparison_report(comparison, report_path)
        write_tsv(table_path, comparison.columns())
    if out == STANDARD_OUTPUT:
        click.echo(format_tsv(comparison.columns()), nl=False)
    else:
        summary = summarise_comparison(comparison)
        print_table(summary.headings, [row.format_cells() for row in summary.select_main_rows()])
    click.echo(comparison.describe(), err=True)
    print_flags(comparison.flags)
    if report_path:
        print_report(report_path)
