"""The summaries and reports of `compare` and `longitudinal`."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from itertools import groupby
from pathlib import Path
from typing import Any
from urllib.parse import quote

import numpy as np

from segment.analysis.change import MEASURES_SCHEME, Quantity
from segment.analysis.compare import Comparison
from segment.analysis.significance import ALPHA
from segment.errors import InputError
from segment.image.volume import Array
from segment.io.atomic import atomic_write, raise_if_overwriting
from segment.io.results import REPORT, RESULT, check_destination, write_result
from segment.io.tables import write_tsv
from segment.report import style
from segment.report.chart import Chart, Mark, build_interval_marks, build_zero_line
from segment.report.page import format_number, format_significant, is_page, write_page
from segment.results import NO_UNIT, Result
lazy from segment.analysis.longitudinal import LongitudinalChange
lazy from segment.preprocessing.inputs import ScanInputs
lazy from segment.report.boundary_map import render_boundary_map
lazy from segment.report.scan import write_scan_report
lazy from segment.report.study import write_study_report

CHANGE_TABLE = "change.tsv"
MAIN_QUANTITIES = {
    "brain": "Brain",
    "intracranial_gm": "Grey matter",
    "intracranial_wm": "White matter",
    "intracranial_csf": "CSF",
    "ventricles_csf": "CSF in the ventricles",
    "hippocampus_left": "Hippocampus left",
    "hippocampus_right": "Hippocampus right",
}
MAX_EXTRA_ROWS = 8  # of significant changes in a summary, so that it fits a terminal
Z_95 = 1.96


@dataclass(frozen=True)
class ChangeRow:
    """One tested quantity. Changes are per year in a longitudinal report."""

    quantity: Quantity
    value: float  # in A, or the mean over the visits
    change: float
    change_se: float
    percent: float
    percent_se: float
    z: float
    p_adjusted: float

    @property
    def title(self) -> str:
        quantity = self.quantity
        if quantity.scheme == "custom":
            return f"{quantity.region}, {style.format_label(quantity.tissue or '')}"
        default = style.format_feature(quantity.region, quantity.tissue)
        return MAIN_QUANTITIES.get(quantity.name, default)

    @property
    def is_significant(self) -> bool:
        return self.p_adjusted < ALPHA

    def format_cells(self) -> list[str]:
        """Format the row under the headings of its `ChangeSummary`."""
        unit = "" if self.quantity.unit == NO_UNIT else self.quantity.unit
        numbers = [format_significant(x) for x in (self.value, self.change, self.change_se)]
        percent, z = format_number(self.percent, "+.2f"), format_number(self.z, "+.1f")
        return [self.title, unit, *numbers, percent, z, format_number(self.p_adjusted, ".2g")]


@dataclass(frozen=True)
class ChangeSummary:
    """The tested quantities of a comparison or of a longitudinal measurement."""

    headings: tuple[str, ...]
    rows: tuple[ChangeRow, ...]

    def select_main_rows(self) -> list[ChangeRow]:
        """Select `MAIN_QUANTITIES`, and then the most significant of the other changes."""
        by_name = {row.quantity.name: row for row in self.rows}
        main = [by_name.pop(name) for name in MAIN_QUANTITIES if name in by_name]
        others = sorted((r for r in by_name.values() if r.is_significant), key=lambda r: -abs(r.z))
        return main + others[:MAX_EXTRA_ROWS]

    def group_by_scheme(self) -> list[tuple[str, list[ChangeRow]]]:
        rows = sorted(self.rows, key=lambda row: row.quantity.scheme != MEASURES_SCHEME)
        return [(key, list(group)) for key, group in groupby(rows, lambda r: r.quantity.scheme)]


def summarise_comparison(comparison: Comparison) -> ChangeSummary:
    """Summarise the changes from A to B, in percent of A."""
    headings = ("", "Unit", "A", "B - A", "SE", "%", "z", "Adjusted p")
    numbers = comparison.value_a, comparison.change, comparison.change_se
    return ChangeSummary(headings, _build_rows(comparison, *numbers))


def summarise_rates(change: LongitudinalChange) -> ChangeSummary:
    """Summarise the yearly changes, in percent of the mean over the visits."""
    headings = ("", "Unit", "Mean", "Per year", "SE", "% per year", "z", "Adjusted p")
    numbers = change.table.values.mean(axis=0), change.change_per_year, change.change_per_year_se
    return ChangeSummary(headings, _build_rows(change, *numbers))


def write_comparison_report(comparison: Comparison, path: Path) -> None:
    """Write the HTML report of a comparison. Raises InputError if `path` is any other file."""
    if path.exists() and not is_page(path, "comparison"):
        raise InputError(
            f"{path} exists and is not a report of segment compare. Choose another --out, or add "
            "--no-report."
        )
    values = _build_page_values(comparison, summarise_comparison(comparison), "Change in %")
    with atomic_write(path) as temporary_path:
        write_page(temporary_path, "comparison", **values)


def check_longitudinal_destination(
    visits: Sequence[ScanInputs | Result], output_directory: Path, *, overwrite: bool
) -> None:
    """Raise InputError if `write_longitudinal` would replace files that are not of these visits.

    `visits` are named as by `name_visits`; their results serve as well.
    """
    for visit in visits:
        check_destination(
            output_directory,
            visit.name,
            visit.inputs,
            input_files=visit.input_files,
            overwrite=overwrite,
        )
    table_path = output_directory / CHANGE_TABLE
    input_paths = [
        path for visit in visits for paths in visit.input_files.values() for path in paths
    ]
    raise_if_overwriting([table_path], input_paths)
    stored = [(output_directory / (visit.name + RESULT)).exists() for visit in visits]
    if table_path.exists() and not overwrite and sum(stored) < 2:
        raise InputError(
            f"{table_path} exists and is not of these visits. Choose another directory, or replace "
            "it with --overwrite."
        )


def write_longitudinal(
    change: LongitudinalChange,
    output_directory: str | Path,
    maps: bool = True,
    report: bool = True,
    overwrite: bool = False,
    converted: bool = True,
) -> Path | None:
    """Write each visit's result, `change.tsv` and the report, and return the report's path.

    Parameters
    ----------
    change : LongitudinalChange
    output_directory : path
    maps, overwrite, converted : bool
        As in `write_result`.
    report : bool
        Whether to write the HTML reports of the change and of each visit.
    """
    directory = Path(output_directory)
    check_longitudinal_destination(change.results, directory, overwrite=overwrite)
    for result in change.results:
        extras = {REPORT: partial(write_scan_report, result)} if report else {}
        write_result(
            result, directory, maps=maps, converted=converted, overwrite=overwrite, extras=extras
        )
    write_tsv(directory / CHANGE_TABLE, change.columns())
    if not report:
        for path in directory.glob("*report.html"):
            if is_page(path, "longitudinal"):
                path.unlink()  # it describes the table that was just replaced
        return None
    values = _build_page_values(change, summarise_rates(change), "Change in % per year")
    trajectories = _build_trajectory_charts(change)
    values["charts"] |= trajectories
    (speed, area), span_years = change.compute_boundary_speed(), float(np.ptp(change.years))
    return write_study_report(
        directory,
        "longitudinal",
        trajectories=list(trajectories),
        boundary_map=render_boundary_map(change.measurement.template, speed, area, span_years),
        links=[quote(os.fsencode(result.name + REPORT)) for result in change.results],
        **values,
    )


def _build_rows(
    result: Comparison | LongitudinalChange, values: Array, changes: Array, errors: Array
) -> tuple[ChangeRow, ...]:
    scale = 100 / np.where(values > 0, values, np.nan)
    columns = values, changes, errors, scale * changes, scale * errors, result.z, result.p_adjusted
    rows = zip(result.quantities, np.transpose(columns).tolist(), strict=True)
    return tuple(ChangeRow(quantity, *numbers) for quantity, numbers in rows if quantity.is_tested)


def _build_page_values(
    result: Comparison | LongitudinalChange, summary: ChangeSummary, axis_label: str
) -> dict[str, Any]:
    rows = summary.select_main_rows()
    x, margin = np.array([(r.percent, Z_95 * r.percent_se) for r in rows]).reshape(-1, 2).T
    intervals = build_interval_marks(x, x - margin, x + margin, np.arange(len(x)), style.BLUE)
    marks = [build_zero_line(len(x)), *intervals]
    chart = Chart(f"{axis_label}, with 95% CI", "", marks, [row.title for row in rows])
    return {"result": result, "summary": summary, "alpha": ALPHA, "charts": {"changes": chart}}


def _build_trajectory_charts(change: LongitudinalChange) -> dict[str, Chart]:
    order = np.argsort(change.years)
    years, charts = np.array(change.years)[order], {}
    indices = {quantity.name: index for index, quantity in enumerate(change.quantities)}
    for name, title in MAIN_QUANTITIES.items():
        if name in indices and not np.isnan(change.change_per_year[index := indices[name]]):
            values, errors = change.table.values[order, index], change.table.errors[order, index]
            line = values.mean() + change.change_per_year[index] * (years - years.mean())
            marks = [
                Mark("line", years, line, style.GREY, size=1, dashed=True),
                Mark("segments", years, values - errors, style.BLUE, x2=years, y2=values + errors),
                Mark("points", years, values, style.BLUE, size=7),
            ]
            charts[name] = Chart("Years", f"{title} (ml)", marks, aspect=0.75)
    return charts
