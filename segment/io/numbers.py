"""The text cells of a table as numbers, in the spellings of any locale."""

import math
import re
from collections.abc import Iterable
from contextlib import suppress

import numpy as np
lazy import pandas as pd

from segment.errors import InputError
from segment.image.volume import Array

MISSING = "n/a"
MISSING_SPELLINGS = frozenset({"", "n/a", "na", "nan", "#n/a", "<na>", "null"})
DECIMAL_MARK_ROWS = 200  # of the whole table, searched if a column does not show its decimal mark

_NUMBER = {
    mark: re.compile(
        rf"[+-]?((\d+|[1-9]\d{{0,2}}([{group}\s'\u2019]\d{{3}})+)([{mark}]\d*)?|[{mark}]\d+)"
        r"([eE][+-]?\d+)?"
    )
    for mark, group in (".,", ",.")
}
_NOT_DIGITS = {mark: re.compile(rf"[^\d{mark}eE+-]") for mark in _NUMBER}
_CERTAIN_DECIMAL_POINT = re.compile(r"\.(\d{1,2}|\d{4,})\b|\b0\.")  # not a thousands separator
_AGE_COLUMN = re.compile(r"(?<![a-z])age(?![a-z])", re.IGNORECASE)
_CENSORED_AGE = re.compile(r"(89|9\d) ?\+")  # BIDS caps ages at "89+"; "60+" is a category


def is_missing(cells: pd.Series) -> Array:
    """Return which cells are empty, or say `n/a` in one of its usual spellings."""
    return np.array([cell.lower() in MISSING_SPELLINGS for cell in cells.tolist()], dtype=bool)


def is_number(cell: str) -> bool:
    """Return whether a cell is a number in any spelling that `to_numbers` reads."""
    return bool(_parse_number(cell))


def to_numbers(table: pd.DataFrame, column: str) -> Array:
    """Convert a column of `read_table` to floats, with NaN where a value is missing.

    Decimal commas and thousands separators are read. `1,234` could be either, so it follows the
    rest of its column, or else of the table. In an age column, `89+` is 89.

    Raises
    ------
    InputError
        If a cell is not a number, or if nothing settles its decimal mark.
    """
    cells = table[column].tolist()
    if (values := _parse_plain_column(cells)) is not None:
        return values
    if _AGE_COLUMN.search(column):
        cells = [match[1] if (match := _CENSORED_AGE.fullmatch(cell)) else cell for cell in cells]
    values, mark = np.full(len(cells), np.nan), None
    for row, cell in enumerate(cells):
        if cell.lower() in MISSING_SPELLINGS:
            continue
        readings = _parse_number(cell)
        if len(set(readings.values())) > 1:
            mark = mark or _detect_decimal_mark(cells)
            mark = mark or _detect_decimal_mark(table[:DECIMAL_MARK_ROWS].values.flat) or "none"
            if "." in cell and (mark == "none" or table.attrs.get("has_typed_cells")):
                readings = {".": readings["."]}
            elif mark in readings:
                readings = {mark: readings[mark]}
        if len(set(readings.values())) != 1:
            problem = (
                f"could be {readings['.']:g} or {readings[',']:g}. Write the column with decimal "
                "points and no thousands separators"
                if readings
                else f"is not a number. Write a plain number, or {MISSING} if it is missing"
            )
            raise InputError(f"{describe_cell(table, column, row)} {problem}.")
        values[row] = next(iter(readings.values()))
    return values


def count_censored(table: pd.DataFrame, column: str) -> int:
    """Count the cells of an age column, such as `89+`, that `to_numbers` reads as their bound."""
    cells = table[column].tolist() if _AGE_COLUMN.search(column) else []
    return sum(bool(_CENSORED_AGE.fullmatch(cell)) for cell in cells)


def describe_cell(table: pd.DataFrame, column: str, row: int) -> str:
    """Return the file, line, column and value of a cell, for a message. `row` counts from 0."""
    location = f"{table.attrs['path']}, {table.index.name or 'line'} {table.index[row]}"
    return f"{location}: {column} {table[column].iloc[row]!r}"


def _parse_plain_column(cells: list[str]) -> Array | None:
    """The fast path: None unless every cell is missing or is a finite number in C notation."""
    text = "\n".join(cells)
    if re.search(r"[^\d.e\n+-]", text.replace(MISSING, "")):
        return None
    if "." not in text or _CERTAIN_DECIMAL_POINT.search(text):
        with suppress(ValueError):
            values = np.array([math.nan if c in ("", MISSING) else float(c) for c in cells])
            return None if np.isinf(values).any() else values
    return None


def _parse_number(cell: str) -> dict[str, float]:
    """Return a cell's value under each decimal mark that makes it a number."""
    cell = cell.replace("\N{MINUS SIGN}", "-")
    values = {
        mark: float(_NOT_DIGITS[mark].sub("", cell).replace(",", "."))
        for mark, pattern in _NUMBER.items()
        if pattern.fullmatch(cell)
    }
    return {mark: value for mark, value in values.items() if math.isfinite(value)}


def _detect_decimal_mark(cells: Iterable[str]) -> str | None:
    """Return the mark of the cells that have only one reading: ".", ",", "both" or None."""
    readings = map(_parse_number, set(cells))
    marks = {mark for reading in readings if len(reading) == 1 for mark in reading}
    return "both" if len(marks) > 1 else next(iter(marks), None)
