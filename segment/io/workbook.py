"""xlsx workbooks: their cells as text, and tables written so that text is never a formula."""

import datetime
import re
import warnings
from collections.abc import Generator
from contextlib import closing, contextmanager
from itertools import repeat
from pathlib import Path
from typing import Any
from zipfile import ZipFile

lazy import pandas as pd
lazy import xlsxwriter
lazy from openpyxl import load_workbook
lazy from openpyxl.utils import range_boundaries

from segment.errors import InputError

MAX_COLUMNS = 16_384  # of one sheet; a fine atlas needs more

# These report dropped styles and extensions, which do not affect the cells' values.
warnings.filterwarnings("ignore", category=UserWarning, module=r"openpyxl\.")


def list_sheets(path: Path) -> list[str]:
    """List the titles of a workbook's visible worksheets."""
    with _open_workbook(path) as book:
        return [sheet.title for sheet in book.worksheets if sheet.sheet_state == "visible"]


def read_sheet(path: Path, title: str, strict: bool = False) -> Generator[tuple[int, list[str]]]:
    """Yield the number and the cells, as text, of each row of a sheet that is not empty.

    Every cell of a merged range has the range's value. If `strict`, a formula whose result was not
    saved raises InputError.
    """
    with _open_workbook(path) as book, _open_workbook(path, data_only=False) as formula_book:
        with ZipFile(path) as archive:  # openpyxl's streaming reader reports none of these three
            xml = archive.read(book[title]._worksheet_path)
            is_stale = b'fullCalcOnLoad="1"' in archive.read("xl/workbook.xml")
        references = re.findall(rb'mergeCell ref="(\w+:\w+)"', xml)
        merged_ranges = [range_boundaries(reference.decode()) for reference in references]
        checks_formulas = strict and re.search(rb"<(\w+:)?f[ >]", xml)
        del xml
        formula_rows = _iterate_rows(formula_book[title]) if checks_formulas else repeat(())
        anchors: dict[tuple[int, int], str] = {}
        rows = zip(_iterate_rows(book[title]), formula_rows, strict=False)
        for line, (row, formula_row) in enumerate(rows, start=1):
            for cell, formula in zip(row, formula_row, strict=False):
                # Libraries that do not calculate save no result, or 0 and a request to recalculate.
                is_blank = cell.value is None and cell.data_type == "n"
                if formula.data_type == "f" and (is_blank or (is_stale and cell.value == 0)):
                    raise InputError(
                        f"{path}, sheet {title!r}: cell {formula.coordinate} holds a formula with "
                        "no saved result. Open the workbook in a spreadsheet program, recalculate "
                        "it and save it."
                    )
            cells = [_format_cell(cell.value, cell.number_format) for cell in row]
            is_title = sum(map(bool, cells)) == 1
            for left, top, right, bottom in merged_ranges:
                if top <= line <= bottom and not (is_title and top == bottom):
                    cells += [""] * (right - len(cells))
                    value = anchors.setdefault((left, top), cells[left - 1])
                    cells[left - 1 : right] = [value] * (right - left + 1)
            if any(cell.strip() for cell in cells):
                yield line, cells


@contextmanager
def _open_workbook(path: Path, data_only: bool = True) -> Generator[Any]:
    with path.open("rb") as file:
        try:
            with closing(load_workbook(file, read_only=True, data_only=data_only)) as book:
                yield book
        except InputError, MemoryError:
            raise
        except Exception as error:  # damage raises a dozen unrelated types, also while iterating
            raise InputError(
                f"{path} is not a readable .xlsx workbook; it may be damaged. Save it again, "
                "without a password."
            ) from error


def _iterate_rows(sheet: Any) -> Any:
    sheet.reset_dimensions()  # some programs record a wrong size
    return sheet.iter_rows()


def _format_cell(value: Any, number_format: str | None) -> str:
    if isinstance(value, datetime.datetime):
        return value.isoformat().removesuffix("T00:00:00")
    if type(value) is int and re.fullmatch("00+", number_format or ""):
        return str(value).zfill(len(number_format or ""))  # the sheet shows 7 as 007
    return "" if value is None else str(value)


def write_workbook(path: Path, table: pd.DataFrame, title: str) -> None:
    """Write a table, with missing cells empty. Surplus columns continue in the next sheet."""
    try:
        options = {"constant_memory": True, "tmpdir": str(path.parent), "use_zip64": True}
        with xlsxwriter.Workbook(path, options) as book:
            for n, start in enumerate(range(1, table.shape[1], MAX_COLUMNS - 1), start=1):
                columns = [0, *range(start, min(start + MAX_COLUMNS - 1, table.shape[1]))]
                _write_sheet(book, title if n == 1 else f"{title} {n}", table.iloc[:, columns])
    except xlsxwriter.exceptions.FileCreateError as error:
        raise error.args[0] from error  # the OSError that it wraps


def _write_sheet(book: xlsxwriter.Workbook, title: str, table: pd.DataFrame) -> None:
    sheet, bold = book.add_worksheet(title), book.add_format({"bold": True})
    sheet.freeze_panes(1, 1)
    sheet.set_column(0, table.shape[1] - 1, 16)
    for column, name in enumerate(table.columns):
        sheet.write_string(0, column, name, bold)
    for row, cells in enumerate(table.itertuples(index=False, name=None), start=1):
        for column, cell in enumerate(cells):
            if isinstance(cell, str):
                sheet.write_string(row, column, cell)
            elif cell is not None and abs(cell) < float("inf"):
                sheet.write_number(row, column, cell)
