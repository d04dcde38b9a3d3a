"""Reading tables as people save them (CSV, TSV, xlsx) or hold them (DataFrames); writing TSV.

Cells stay text until `to_numbers` converts a column, so the ID `007` stays `007`.
"""

import csv
import difflib
import math
import os
import re
import unicodedata
from collections import Counter
from collections.abc import Callable, Generator, Iterable, Mapping, Sequence
from contextlib import closing
from fnmatch import translate
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
lazy import pandas as pd

from segment.errors import InputError
from segment.io.atomic import write_text
from segment.io.numbers import (
    MISSING,
    count_censored,
    describe_cell,
    is_missing,
    is_number,
    to_numbers,
)
from segment.io.text import detect_encoding, translate_read_errors
lazy from segment.io.workbook import list_sheets, read_sheet

__all__ = [
    "MISSING",
    "TableSource",
    "check_identifiers",
    "count_censored",
    "describe_cell",
    "format_tsv",
    "is_missing",
    "is_number",
    "read_table",
    "split_sheet",
    "to_numbers",
    "write_tsv",
]

DELIMITERS = "\t,;|"
WORKBOOK_EXTENSIONS = (".xlsx", ".xlsm")
HEADER_WITHIN_ROWS = 30  # more than any title and notes above a header take
SIGNIFICANT_DIGITS = 9  # far finer than any error, and coarser than rounding between machines
_STATISTIC = (
    r"(?:(?:grand|sub|group|overall)\W*)?(?:means?|average|avg|median|totals?|sum|count|overall"
    r"|sd|sem|std?\W*dev|std|standard\W*(?:deviation|error)|variance|iqr|range|(?:min|max)(?:imum)?)"
)
_SUMMARY_LABEL = re.compile(rf"(?:{_STATISTIC}\W*)+(?:\(?n ?=.*)?", re.IGNORECASE)

type TableSource = str | os.PathLike[str] | pd.DataFrame
type Rows = Generator[tuple[int, list[str]]]  # the line on which each row starts, and its cells
type RowReader = Callable[..., Rows]


def read_table(
    source: TableSource,
    required: Sequence[str] = (),
    known: Sequence[str] = (),
    *,
    keep_others: bool = True,
    max_rows: int | None = None,
    sheet: str | None = None,
) -> pd.DataFrame:
    """Read a table as text, without empty rows or the spaces around cells.

    Parameters
    ----------
    source
        A CSV, TSV or xlsx file, or a DataFrame. `book.xlsx#Visit 2` chooses a sheet.
    required, known
        Columns that must be present, and that may be. They match in any letter case, with spaces
        or hyphens for underscores, and take the spelling given here. `known` may hold patterns
        such as `*_ml`.
    keep_others
        Whether to keep the remaining columns, under their own names.
    max_rows
        The number of rows to read at most.
    sheet
        The title of the sheet to read. It is needed if several sheets hold a table.

    Returns
    -------
    Strings, indexed by line number, or for a DataFrame by row position. `attrs["path"]` is what
    messages call the source. A `participant_id` column has passed `check_identifiers`.
    """
    if isinstance(source, pd.DataFrame):
        table = _convert_frame(source[:max_rows], required, known, keep_others)
    else:
        path, sheet_in_path = split_sheet(source)
        rows = _read_rows_from_header(path, sheet or sheet_in_path, required, known)
        with translate_read_errors(path), closing(rows):
            table = _collect_rows(path, rows, required, known, keep_others, max_rows)
        table.attrs = {"path": str(source), "has_typed_cells": _is_workbook(path)}
    if "participant_id" in table:
        check_identifiers(table, "participant_id")
    return table


def split_sheet(source: str | os.PathLike[str]) -> tuple[Path, str | None]:
    """Split a path into its file and the sheet that it names, if any.

    >>> path, sheet = split_sheet("study.xlsx#Visit 2")
    >>> path.name, sheet
    ('study.xlsx', 'Visit 2')
    """
    match = re.fullmatch(r"(.*?\.xls[xm])#([^/\\]+)", os.fspath(source), re.IGNORECASE)
    if match and not os.path.lexists(source):
        return Path(match[1]), match[2]
    return Path(source), None


def check_identifiers(table: pd.DataFrame, column: str) -> None:
    """Raise InputError if `column` names summary rows, or has IDs that differ only in case."""
    cells = table[column].tolist()
    if rows := [row for row, cell in enumerate(cells) if _SUMMARY_LABEL.fullmatch(cell)]:
        others = "".join(f", and {cells[row]!r} on line {table.index[row]}" for row in rows[1:10])
        raise InputError(
            f"{describe_cell(table, column, rows[0])}{others}: a summary row is not a participant. "
            "Delete such rows, or change the ID if it is one."
        )
    first_rows: dict[str, int] = {}
    for row in np.flatnonzero(~is_missing(table[column])).tolist():
        first = first_rows.setdefault(unicodedata.normalize("NFC", cells[row]).casefold(), row)
        if cells[first] != cells[row]:
            raise InputError(
                f"{describe_cell(table, column, row)} differs from {cells[first]!r} on line "
                f"{table.index[first]} only in letter case or in how an accent is encoded. Spell "
                "them identically if they are one participant, and distinctly if they are two."
            )


def format_tsv(columns: Mapping[str, Iterable[Any]] | pd.DataFrame) -> str:
    r"""Format columns as TSV. Text is verbatim, in quotes if it holds a tab, line break or quote.

    >>> format_tsv({"id": ["007", None], "ml": [1.5, float("nan")]})
    'id\tml\n007\t1.5\nn/a\tn/a\n'
    """
    cells = ([name, *_to_list(columns[name])] for name in columns)
    return "".join("\t".join(map(_format_cell, row)) + "\n" for row in zip(*cells, strict=True))


def write_tsv(path: str | Path, columns: Mapping[str, Iterable[Any]] | pd.DataFrame) -> None:
    """Write columns as UTF-8 TSV, atomically."""
    write_text(path, format_tsv(columns))


def _to_list(values: Any) -> Iterable[Any]:
    return values.tolist() if hasattr(values, "tolist") else values


def _format_cell(value: Any, number_format: str = f"%.{SIGNIFICANT_DIGITS}g") -> str:
    if isinstance(value, (float, np.floating)):
        return MISSING if math.isnan(value) else number_format % (value + 0.0)
    if isinstance(value, str):
        needs_quotes = re.search('[\t\n\r"]', value)  # csv.writer would leave a lone \r bare
        return '"' + value.replace('"', '""') + '"' if needs_quotes else value or MISSING
    if isinstance(value, bool | np.bool_):
        return "true" if value else "false"
    return MISSING if value is None or str(value) in ("<NA>", "NaT") else str(value)


def _convert_frame(
    frame: pd.DataFrame, required: Sequence[str], known: Sequence[str], keep_others: bool
) -> pd.DataFrame:
    frame = frame.reset_index([name for name in frame.index.names if name and name not in frame])
    header = [str(name) for name in frame.columns]
    titles = _select_columns("The DataFrame", header, required, known, keep_others)
    if not len(frame):
        raise InputError("The DataFrame has no rows.")

    def convert(column: pd.Series) -> list[str]:
        suffix = ".0" if column.dtype.kind == "f" else ""  # NaN makes floats of integer codes
        pairs = zip(column.tolist(), column.isna().tolist(), strict=True)
        return ["" if is_nan else str(v).strip().removesuffix(suffix) for v, is_nan in pairs]

    columns = {title: convert(frame.iloc[:, index]) for index, title in titles.items()}
    table = pd.DataFrame(columns, index=pd.RangeIndex(len(frame), name="row"), dtype=object)
    table.attrs = {"path": "The DataFrame", "has_typed_cells": True}
    return table


def _collect_rows(
    path: Path,
    rows: Rows,
    required: Sequence[str],
    known: Sequence[str],
    keep_others: bool,
    max_rows: int | None,
) -> pd.DataFrame:
    """Build the table from its header and body, skipping repeated headers, as joined files have."""
    header_line, header = next(rows)
    titles = _select_columns(f"{path}, line {header_line}", header, required, known, keep_others)
    body = {}
    for line, cells in islice((row for row in rows if row[1] != header), max_rows):
        if any(cell.strip() for cell in cells[len(header) :]):
            raise InputError(
                f"{path}, line {line}: {len(cells)} cells under a header of {len(header)}. "
                "Name every column, and put values that hold the separator in quotes."
            )
        cells += [""] * (len(header) - len(cells))
        body[line] = [cells[index].strip() for index in titles]
    if not body:
        raise InputError(f"{path} has a header on line {header_line} but no rows under it.")
    lines = pd.Index(list(body), name="line")
    table = pd.DataFrame(list(body.values()), lines, list(titles.values()), dtype=object)
    unnamed = [title for index, title in titles.items() if not header[index].strip()]
    return table.drop(columns=[title for title in unnamed if not table[title].any()])


def _normalise_name(name: str) -> str:
    return re.sub(r"[\s_-]+", "_", unicodedata.normalize("NFKC", name).strip().casefold())


def _match_columns(header: Sequence[str], requested: Sequence[str]) -> list[str | None]:
    """Return the caller's name for each cell of a header, or None if it was not requested."""
    cells, exact = [cell.strip() for cell in header], set(requested)
    absent = exact.difference(cells)
    loose = {_normalise_name(name): name for name in reversed(requested) if name in absent}
    patterns = [translate(name.casefold()) for name in exact if set(name) & set("*?[")]
    pattern = re.compile("|".join(patterns) or "(?!)")

    def match_cell(cell: str) -> str | None:
        if cell in exact:
            return cell
        if cell.replace(".", "").isdecimal():  # most cells of the rows that are searched
            return None
        name = _normalise_name(cell)
        return loose.get(name, name if pattern.match(name) else None)

    return [match_cell(cell) if cell else None for cell in cells]


def _select_columns(
    location: str,
    header: Sequence[str],
    required: Sequence[str],
    known: Sequence[str],
    keep_others: bool,
) -> dict[int, str]:
    """Validate a header, and return the title of each column to keep, by its index."""
    matches = _match_columns(header, [*required, *known])
    titles = [name or cell.strip() for name, cell in zip(matches, header, strict=True)]
    named = [title for title in titles if title]
    if absent := [name for name in required if name not in matches]:
        similar = difflib.get_close_matches(absent[0], named, n=1)
        listed = ", ".join(title[:40] for title in named[:12]) + (", ..." * (len(named) > 12))
        raise InputError(
            f"{location}: no column named {' or '.join(absent)}. The columns are: {listed}. "
            + (f"Is it {similar[0]}?" if similar else "Add the column, or correct the name.")
        )
    if duplicates := [title for title, count in Counter(named).items() if count > 1]:
        raise InputError(
            f"{location}: two columns are named {duplicates[0]}. Rename or remove one."
        )
    return {i: t or f"column_{i + 1}" for i, t in enumerate(titles) if matches[i] or keep_others}


def _read_rows_from_header(
    path: Path, sheet: str | None, required: Sequence[str], known: Sequence[str]
) -> Rows:
    """Yield the rows from the header on, with the delimiter that gives the best header.

    The header is the first row with the most of the requested names. Without any, it is the first
    that is over half as wide as the widest, because a title fills only a cell or two.
    """
    readers: list[RowReader]
    if _is_workbook(path):
        readers = [partial(read_sheet, path, t) for t in _choose_sheets(path, sheet, required)]
    elif sheet is not None:
        raise InputError(f"{path} is not a workbook, so it has no sheet {sheet!r}.")
    else:
        encoding = detect_encoding(path)
        readers = [partial(_read_text_rows, path, encoding, d) for d in DELIMITERS]
    candidates: list[tuple[tuple[int, int, int], int, RowReader]] = []
    for reader in readers:
        top = _read_top_rows(reader)
        widths = [_count_filled(cells) for cells in top]
        for index, cells in enumerate(top):
            names = set(_match_columns(cells, [*required, *known])) - {None}
            is_wide = widths[index] > max(widths) / 2
            if is_wide or (required and names.issuperset(required)):
                score = len(names.intersection(required)), len(names), widths[index]
                candidates.append((score, index, reader))
                if is_wide and not (required or known):
                    break
    if not candidates:
        raise InputError(f"{path} is empty. It needs a header and at least one row.")
    best, _, reader = max(candidates, key=lambda candidate: candidate[0])
    start = min(i for score, i, other in candidates if other is reader and score[:2] == best[:2])
    with closing(reader(strict=True)) as rows:
        yield from islice(rows, start, None)


def _choose_sheets(path: Path, sheet: str | None, required: Sequence[str]) -> list[str]:
    """Return the sheet that was asked for, or the only one with a table, or else all of them."""

    def holds_table(title: str) -> bool:  # a sheet of notes has one cell in a row
        top = _read_top_rows(partial(read_sheet, path, title))
        has_header = any(any(_match_columns(cells, required)) for cells in top[:-1])
        return has_header or sum(_count_filled(cells) > 1 for cells in top) > 1

    titles = list_sheets(path)
    if sheet is None:
        selected = list(filter(holds_table, titles)) if len(titles) > 1 else titles
        if len(selected) < 2:
            return selected or titles
        problem, titles = f"has {len(selected)} sheets with a table", selected
    elif selected := [title for title in titles if title.strip().lower() == sheet.strip().lower()]:
        return selected
    else:
        problem = f"has no sheet {sheet!r}"
    raise InputError(
        f"{path} {problem}. Its sheets are {', '.join(map(repr, titles))}. Choose one by adding "
        f"its title to the path, as in '{path}#{next(iter(titles), 'Sheet1')}'."
    )


def _is_workbook(path: Path) -> bool:
    return path.suffix.lower() in WORKBOOK_EXTENSIONS


def _read_top_rows(reader: RowReader) -> list[list[str]]:
    with closing(reader()) as rows:
        return [cells for _, cells in islice(rows, HEADER_WITHIN_ROWS)]


def _count_filled(cells: Iterable[str]) -> int:
    return sum(bool(cell.strip()) for cell in cells)


def _read_text_rows(path: Path, encoding: str, delimiter: str, strict: bool = False) -> Rows:
    """Yield the rows, but no empty one or code fence. If `strict`, an open quote is an error."""
    with path.open(encoding=encoding, newline="") as file:
        is_exhausted = False

        def iterate_lines() -> Iterable[str]:
            nonlocal is_exhausted
            yield from file
            is_exhausted = True

        reader = csv.reader(iterate_lines(), delimiter=delimiter, skipinitialspace=True)
        line = 1
        try:
            for cells in reader:
                if is_exhausted and strict:  # only an open quote reads past the last line
                    raise csv.Error
                if any(cell.strip() for cell in cells) and not cells[0].startswith("```"):
                    yield line, cells
                line = reader.line_num + 1
        except csv.Error as error:
            if strict:
                raise InputError(
                    f"{path}, line {line}: a quote is opened and never closed. Close or remove it."
                ) from error
