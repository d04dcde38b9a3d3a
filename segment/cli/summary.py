"""The short tables that end a run."""

import math
from collections.abc import Mapping, Sequence

import click

from segment.cli.options import print_flags
from segment.io.columns import format_measure_column
from segment.report.summary import HEADINGS, build_summary_rows, format_with_error
from segment.results import Result

MAIN_MEASURES = {
    "brain": "Brain (ml)",
    "hippocampus_left": "Left hippocampus (ml)",
    "hippocampus_right": "Right hippocampus (ml)",
    "wmh": "WM lesions (ml)",
    "evans_index": "Evans index",
    "callosal_angle": "Callosal angle (deg)",
}
CENTILE_COLUMNS = {  # the feature of the norms, for the rows of `build_summary_rows`
    "Intracranial volume": "icv_ml",
    "Grey matter": "intracranial_gm_ml",
    "White matter": "intracranial_wm_ml",
    "CSF": "intracranial_csf_ml",
    "CSF in the ventricles": "ventricles_csf_ml",
}


def print_summary(result: Result, centiles: Mapping[str, float] | None = None) -> None:
    """Print the main volumes and measures on standard output, and the flags on standard error.

    `centiles` holds the normative centiles, from 0 to 100, by column of the cohort table.
    """
    volumes = {CENTILE_COLUMNS.get(row[0], row[0]): row for row in build_summary_rows(result)}
    scalars = {measure.name: measure for measure in result.scalars}
    measures = {
        format_measure_column(name): (title, format_with_error(measure.value, measure.se))
        for name, title in MAIN_MEASURES.items()
        if (measure := scalars.get(name))
    }
    _print_with_centiles(HEADINGS, volumes, centiles or {})
    if measures:
        click.echo()
        _print_with_centiles(("", "Value"), measures, centiles or {})
    print_flags(result.flags)


def print_table(headings: Sequence[str], rows: Sequence[Sequence[str]]) -> None:
    """Print a table whose first column is aligned left, and whose others are aligned right."""
    widths = [max(map(len, column)) for column in zip(headings, *rows, strict=True)]
    for index, (title, *cells) in enumerate([headings, *rows]):
        line = "   ".join([title.ljust(widths[0]), *map(str.rjust, cells, widths[1:], strict=True)])
        click.secho(line.rstrip(), bold=index == 0 or None)


def _print_with_centiles(
    headings: Sequence[str], rows: Mapping[str, Sequence[str]], centiles: Mapping[str, float]
) -> None:
    if rows.keys() & centiles.keys():
        headings = [*headings, "Centile"]
        rows = {key: [*row, _format_centile(centiles.get(key))] for key, row in rows.items()}
    print_table(headings, list(rows.values()))


def _format_centile(centile: float | None) -> str:
    """
    >>> [_format_centile(centile) for centile in (0.2, 48.6, 99.7, math.nan, None)]
    ['<1', '49', '>99', 'n/a', '']
    """
    if centile is None or math.isnan(centile):
        return "" if centile is None else "n/a"
    return "<1" if centile < 1 else ">99" if centile > 99 else f"{centile:.0f}"
