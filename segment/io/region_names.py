"""The names of a label image's regions: a table, or a FreeSurfer, ITK-SNAP or MRIcron list."""

import csv
import re
from pathlib import Path

from segment.errors import InputError
from segment.io.tables import (
    WORKBOOK_EXTENSIONS,
    is_missing,
    is_number,
    read_table,
    split_sheet,
    to_numbers,
)
from segment.io.text import read_text

# `label` is a number in some tables and a name in others.
INDEX_COLUMNS = ("index", "label_index", "label_id", "id", "value", "number", "label")
NAME_COLUMNS = ("name", "label_name", "region_name", "region", "structure", "label")  # by priority
ENTRY = re.compile(r'"?(\d+)"?(?:\s*([,;|])|[ \t])\s*(\S.*)')
ITK_SNAP_ENTRY = re.compile(r'(\d+)(?:\s+[\d.]+){6}\s+"(.*)"')  # R, G, B, A and two switches
RGB, RGBA = (re.compile(rf"(\s+\d+){{{count}}}\s*(#.*)?$") for count in (3, 4))  # at a line's end
MIN_CODE = 1000  # the AAL codes that end MRIcron's lines start at 2001; an area's number is smaller

type Entry = tuple[int, int, str]  # line, label, name


def read_region_names(path: str | Path) -> dict[int, str]:
    """Read the name of each label. Raises InputError if the file is faulty or ambiguous."""
    path, region_names = Path(path), dict[int, str]()
    is_workbook = split_sheet(path)[0].suffix.lower() in WORKBOOK_EXTENSIONS
    entries = [] if is_workbook else _parse_list(read_text(path))
    for line, label, name in entries or _read_table_entries(path):
        if region_names.setdefault(label, name) != name:
            raise InputError(
                f"{path}, line {line}: label {label} is named both {region_names[label]!r} and "
                f"{name!r}. Keep one."
            )
    return region_names


def _parse_list(text: str) -> list[Entry]:
    """Parse a file in which every line starts with a label. Any other file gives no entries."""
    entries, is_space_delimited = [], True
    lines = dict(enumerate(map(str.strip, text.split("\n")), start=1))
    lines = {n: content for n, content in lines.items() if content.strip(",;")[:1] not in "#"}
    is_rgb = all(map(RGB.search, lines.values())) and not all(map(RGBA.search, lines.values()))
    for line, content in lines.items():
        if match := ITK_SNAP_ENTRY.fullmatch(content):
            label, name = match.groups()
            is_space_delimited = False
        elif match := ENTRY.fullmatch(content):
            label, delimiter, rest = match.groups()
            rest = rest if delimiter else (RGB if is_rgb else RGBA).sub("", rest)
            name = next(csv.reader([rest], delimiter=delimiter or "\t"))[0].strip()
            is_space_delimited &= content.startswith(f"{label} ") and rest == match[3] == name
        else:
            return []
        if is_number(name) or re.match(r"([\d.]+\s+){2}", name):
            return []  # further numeric columns, which need a header
        if name:
            entries.append((line, int(label), name))
    return _strip_codes(entries) if is_space_delimited else entries


def _strip_codes(entries: list[Entry]) -> list[Entry]:
    """Remove the last number of each name, if on every line it is an MRIcron code."""
    stripped = []
    for line, label, text in entries:
        name, _, code = text.rpartition(" ")
        is_code = name and code.isdecimal() and (int(code) >= MIN_CODE or int(code) == label)
        if label and not is_code:
            return entries
        stripped.append((line, label, name.strip() if is_code else text))
    return stripped if len({name for _, _, name in stripped}) == len(entries) else entries


def _read_table_entries(path: Path) -> list[Entry]:
    table = read_table(path, known=(*INDEX_COLUMNS, *NAME_COLUMNS))
    present = [column for column in INDEX_COLUMNS if column in table]
    numeric = [column for column in present if sum(map(is_number, table[column])) > len(table) / 2]
    index = next(iter(numeric or present), None)
    name = next((c for c in NAME_COLUMNS if c in table and c not in (index, *numeric)), None)
    if index is None or name is None:
        raise InputError(
            f"{path} has no columns named index and name. Add that header, or start every line "
            "with a label's number and its name."
        )
    if conflicting := [column for column in numeric if not table[column].equals(table[index])]:
        raise InputError(
            f"{path}: the columns {index} and {conflicting[0]} hold different numbers, and either "
            "could be the image's labels. Name the right one index, and remove the other."
        )
    table = table[~is_missing(table[name])]
    entries = []
    for line, label, text in zip(table.index, to_numbers(table, index), table[name], strict=True):
        if not label.is_integer():
            raise InputError(
                f"{path}, line {line}: {index} {table[index][line]!r} is not a whole number. "
                f"Give the label that {text!r} has in the image."
            )
        entries.append((line, int(label), text))
    return entries
