"""Sources that list their scans: a CSV, TSV or xlsx sheet, or a YAML manifest."""

import os
import re
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path, PureWindowsPath

lazy import pandas as pd
lazy import yaml

from segment.errors import InputError
from segment.io.numbers import MISSING, MISSING_SPELLINGS, is_number, to_numbers
from segment.io.scans import Scan, build_scan_id
from segment.io.tables import read_table
from segment.io.text import read_text

REQUIRED_COLUMNS = ("participant_id", "image")
OPTIONAL_COLUMNS = ("session_id", "run", "series", "mask", "regions")
SOURCE_COLUMNS = (*REQUIRED_COLUMNS, *OPTIONAL_COLUMNS)
PATH_COLUMNS = ("image", "mask", "regions")
DECIMAL_COMMA = re.compile(r"[+-]?\d+,\d+")
YAML_TAG = "tag:yaml.org,2002:"
YAML_SCALAR_TAGS = {YAML_TAG + t for t in ("str", "int", "float", "bool", "null", "timestamp")}

type Rows = list[tuple[int, dict[str, str]]]  # each row's line number, and its cells by column


def read_sheet(path: Path, errors: list[str]) -> list[Scan]:
    """Read the scans of a CSV, TSV or xlsx sheet.

    Parameters
    ----------
    path
        The sheet. Paths in it are relative to its directory.
    errors
        Receives a message for each invalid row.
    """
    table = read_table(path, REQUIRED_COLUMNS, OPTIONAL_COLUMNS)
    return _build_scans(path, list_rows(table, SOURCE_COLUMNS), errors)


def read_manifest(path: Path, errors: list[str]) -> list[Scan]:
    """Read the scans of a YAML manifest. The parameters are those of `read_sheet`."""
    rows = []
    for node in _read_manifest_entries(path):
        line = node.start_mark.line + 1
        try:
            rows.append((line, _parse_entry(node)))
        except (ValueError, yaml.YAMLError) as error:
            errors.append(f"{path}, line {line}: {error}")
    return _build_scans(path, rows, errors)


def list_rows(table: pd.DataFrame, text_columns: Sequence[str]) -> Rows:
    """Return the rows of a table from `read_table`, as text.

    Cells are verbatim, except that numbers with commas get decimal points and lose their thousands
    separators, outside `text_columns`.
    """
    rows = [dict(zip(table.columns, row, strict=True)) for row in table.to_numpy().tolist()]
    for column in table.columns.difference(text_columns):
        cells = table[column].tolist()
        if any(map(DECIMAL_COMMA.fullmatch, cells)):
            with suppress(InputError):  # text, or ambiguous numbers: the column stays as it is
                for row, cell, value in zip(rows, cells, to_numbers(table, column), strict=True):
                    if DECIMAL_COMMA.fullmatch(cell) and float(cell.replace(",", ".")) == value:
                        row[column] = cell.replace(",", ".")
                    elif re.search("[.,]", cell):  # beside 71.5, 1.204 would no longer be 1204
                        row[column] = f"{value:.15g}"
    return list(zip(table.index, rows, strict=True))


def _build_scans(source: Path, rows: Rows, errors: list[str]) -> list[Scan]:
    scans, base_directory = [], source.absolute().parent
    for line, row in rows:
        location, participant_id = f"{source.name}, line {line}", row["participant_id"]
        if participant_id in ("", MISSING):
            errors.append(f"{location}: participant_id is empty. Fill it in, or remove the row.")
            continue
        cells = {
            c: row[c] for c in SOURCE_COLUMNS if row.get(c, "").lower() not in MISSING_SPELLINGS
        }
        paths = {c: _resolve_path(base_directory, cells[c]) for c in PATH_COLUMNS if c in cells}
        session_id, run, series = (
            _strip_zero_decimal(cells.get(column, "")) for column in ("session_id", "run", "series")
        )
        scans.append(
            Scan(
                build_scan_id(participant_id, session_id, run),
                participant_id,
                location,
                image=paths.get("image"),
                session_id=session_id,
                run=run,
                series=series or None,
                mask=paths.get("mask"),
                regions=paths.get("regions"),
                columns={c: text for c, text in row.items() if c not in SOURCE_COLUMNS},
                error=_describe_path_error(location, cells),
            )
        )
    return scans


def _strip_zero_decimal(cell: str) -> str:
    """pandas writes the integers of a column with missing values as 5.0."""
    return cell.removesuffix(".0") if is_number(cell) else cell


def _resolve_path(base_directory: Path, cell: str) -> Path:
    # Path.expanduser raises for a file name such as "~scan.nii".
    return base_directory / os.path.expanduser(cell.replace("\\", "/"))  # noqa: PTH111


def _describe_path_error(location: str, cells: dict[str, str]) -> str:
    if "image" not in cells:
        return f"{location} names no image. Fill it in, or remove the row."
    for column in PATH_COLUMNS:
        cell = cells.get(column, "")
        if os.name != "nt" and re.search(r":|\\\\", cell) and PureWindowsPath(cell).is_absolute():
            return (
                f"{location}: the {column} is on a Windows drive, which this machine does not "
                "have. Write its path relative to the sheet."
            )
    return ""


def _read_manifest_entries(path: Path) -> list[yaml.Node]:
    """Return the nodes under `scans:`. They are never constructed, so `007` stays text."""
    try:
        root = yaml.compose(read_text(path), yaml.CSafeLoader)
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        mark = error.context_mark
        context = f" {error.context} from line {mark.line + 1}" if mark else ""
        raise InputError(
            f"{path}, line {line}: not valid YAML: {error.problem}{context}. Indent with spaces, "
            "and put text that holds a colon or a backslash in single quotes."
        ) from error
    except yaml.YAMLError as error:
        raise InputError(f"{path} is not YAML text. Save it as UTF-8.") from error
    pairs = root.value if isinstance(root, yaml.MappingNode) else []
    lists = [value for key, value in pairs if _normalise_key(str(key.value)) == "scans"]
    if len(lists) != 1 or not isinstance(lists[0], yaml.SequenceNode) or not lists[0].value:
        raise InputError(
            f"{path}, line {lists[-1].start_mark.line + 1 if lists else 1}: a manifest needs one "
            "list under 'scans:', with a participant_id and an image in each entry."
        )
    return lists[0].value


def _parse_entry(node: yaml.Node) -> dict[str, str]:
    if not isinstance(node, yaml.MappingNode):
        raise ValueError("an entry must have the form '- participant_id: ...', then 'image: ...'.")
    keys = [_normalise_key(str(key.value)) for key, _ in node.value]
    if duplicates := [key for key in keys if keys.count(key) > 1]:
        raise ValueError(
            f"the entry has {duplicates[0]} twice. Is a '-' missing before the next scan?"
        )
    yaml.constructor.SafeConstructor().flatten_mapping(node)  # `<<: *defaults`
    row = {}
    for key, value in node.value:
        if not all(
            isinstance(n, yaml.ScalarNode) and n.tag in YAML_SCALAR_TAGS for n in (key, value)
        ):
            raise ValueError(f"{key.value} must be one scalar, with no list and no !tag.")
        row[_normalise_key(key.value)] = (
            "" if value.tag == YAML_TAG + "null" else value.value.strip()
        )
    if missing := [column for column in REQUIRED_COLUMNS if column not in row]:
        raise ValueError(f"the entry has no {' or '.join(missing)}. Add it.")
    return row


def _normalise_key(key: str) -> str:
    """Return a key that segment knows in its standard spelling, and any other as it is."""
    normalised = re.sub(r"[\s-]+", "_", key.strip().lower())
    return normalised if normalised in ("scans", *SOURCE_COLUMNS) else key
