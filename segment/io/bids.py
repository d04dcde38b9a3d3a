"""Sources that contain their scans: a BIDS dataset, or a flat directory of images."""

import logging
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from segment.errors import InputError
from segment.io import names
from segment.io.documents import read_json
from segment.io.manifest import SOURCE_COLUMNS, list_rows
from segment.io.numbers import MISSING_SPELLINGS
from segment.io.scans import Scan, build_scan_id, escape_undecodable
from segment.io.tables import read_table

DATASET_DESCRIPTION = "dataset_description.json"
DERIVED_SUFFIXES = ("mask", "dseg", "probseg")
BIDS_STEM = re.compile(r"sub-[A-Za-z0-9+]+(_[a-z]+-[A-Za-z0-9+]+)*")
# From the entity names of PyBIDS, which filter files use, to those in file names.
ENTITIES = {
    "subject": "sub",
    "session": "ses",
    "acquisition": "acq",
    "ceagent": "ce",
    "reconstruction": "rec",
    **{key: key for key in ("task", "run", "echo", "inv", "flip", "mt", "part", "desc", "space")},
    **{key: key for key in ("suffix", "datatype", "extension")},
}

type Query = dict[str, list[Any]]  # allowed values by entity: None is absent, "*" is any

DEFAULT_QUERY: Query = {"suffix": ["T1w"], "part": [None, "mag"]}

logger = logging.getLogger("segment")


def read_directory(root: Path, filter_file: Path | None, errors: list[str]) -> list[Scan]:
    """List the scans of a BIDS dataset or a flat directory, with the columns of its tables.

    Parameters
    ----------
    root
        The directory.
    filter_file
        A JSON query that selects images by entity. The default selects T1w images.
    errors
        Receives a message for each invalid table or row.
    """
    root = root.absolute()
    query = DEFAULT_QUERY | (_read_query(filter_file) if filter_file else {})
    flat = [
        image
        for image in list_images(root)
        if names.parse_entities(image.name)["suffix"] not in DERIVED_SUFFIXES
    ]
    nested = list(_list_anatomical_images(root))
    is_bids = bool(nested) and (not flat or _is_raw_dataset(root))
    if is_bids or filter_file:
        images = [image for image in (nested if is_bids else flat) if _matches_query(image, query)]
    else:
        images = _prefer_t1(flat)
    if not images:
        raise InputError(
            f"{root} has no image that matches {query}. Select others with --bids-filter-file."
            if nested or flat
            else f"{root} holds no images and is not a BIDS dataset. For DICOM, or images in "
            "subdirectories, give a sheet with the columns participant_id and image."
        )
    tables = _TableCache(errors)
    scans = [_build_scan(root, image, tables) for image in images]
    listed = tables.read_rows(root / "participants.tsv", "participant_id")
    if unmatched := sorted(listed.keys() - {_normalise_key(s.participant_id) for s in scans}):
        logger.warning(
            "Warning: participants.tsv lists %d with no matching image, such as %s.",
            *(len(unmatched), unmatched[0]),
        )
    return scans


def list_images(directory: Path) -> list[Path]:
    """List the image files in one directory, if it exists. A header and its data count once."""
    try:
        file_names = sorted(entry.name for entry in os.scandir(directory) if not entry.is_dir())
    except FileNotFoundError, NotADirectoryError:
        return []
    except OSError as error:
        raise InputError(f"Cannot read {directory}: {error.strerror}. Ask for access.") from error
    headers = {names.strip_extension(n) for n in file_names if ".hdr" in names.get_extension(n)}
    return [
        directory / name
        for name in file_names
        if (extension := names.get_extension(name))
        and not name.startswith(".")
        and not (".img" in extension and names.strip_extension(name) in headers)
    ]


class _TableCache:
    """Reads each of a dataset's participants, sessions and scans tables once."""

    def __init__(self, errors: list[str]) -> None:
        self.errors = errors
        self.tables: dict[Path, dict[str, dict[str, str]]] = {}

    def read_rows(self, path: Path, key_column: str) -> dict[str, dict[str, str]]:
        """Return the user's columns by normalised key; nothing if there is no such table."""
        if path not in self.tables:
            self.tables[path] = {}
            try:
                if os.path.lexists(path):
                    self._parse_table(path, key_column)
            except InputError as error:
                self.errors.append(str(error))
        return self.tables[path]

    def _parse_table(self, path: Path, key_column: str) -> None:
        raise_if_dangling(path)
        reserved, rows = (key_column, *SOURCE_COLUMNS), self.tables[path]
        for line, row in list_rows(read_table(path, [key_column], reserved), reserved):
            if (key := _normalise_key(row[key_column])) in rows:
                self.errors.append(f"{path}, line {line}: {key} is listed twice. Keep one.")
            rows[key] = {column: text for column, text in row.items() if column not in reserved}


def raise_if_dangling(path: Path) -> None:
    """Raise InputError if `path` is a link with no target, as unfetched DataLad files are."""
    if path.is_symlink() and not path.exists():
        raise InputError(f"{path} is a link to a file that is not there. Fetch it first.")


def _normalise_key(value: str) -> str:
    return re.sub("^(sub|ses)-", "", value.replace("\\", "/").rpartition("/")[2])


def _build_scan(root: Path, image: Path, tables: _TableCache) -> Scan:
    stem = escape_undecodable(names.get_default_stem(image.name))
    has_bids_name = bool(BIDS_STEM.fullmatch(stem))
    entities = names.parse_entities(stem) if has_bids_name or image.parent != root else {}
    participant = f"sub-{entities['sub']}" if "sub" in entities else stem
    session = f"ses-{entities['ses']}" if "ses" in entities else ""
    prefix = f"{participant}_{session}" if session else participant
    columns: dict[str, str] = {}
    for path, key_column, key in (  # from the general to the specific
        ("participants.tsv", "participant_id", participant),
        (f"{participant}/{participant}_sessions.tsv", "session_id", session),
        (f"{participant}/{session}/{prefix}_scans.tsv", "filename", image.name),
    ):
        row = tables.read_rows(root / path, key_column).get(_normalise_key(key), {})
        for column, text in row.items():
            if column not in columns or text.lower() not in MISSING_SPELLINGS:
                columns[column] = text
    run = entities.get("run", "")
    scan_id = stem if has_bids_name else build_scan_id(participant, session, run)
    return Scan(scan_id, participant, image.name, image, session, run, columns=columns)


def _is_raw_dataset(root: Path) -> bool:
    path = root / DATASET_DESCRIPTION
    raise_if_dangling(path)
    return path.is_file() and read_json(path).get("DatasetType") != "derivative"


def _list_anatomical_images(root: Path) -> Iterator[Path]:
    for subject in sorted(root.glob("sub-*/")):
        for directory in (subject, *sorted(subject.glob("ses-*/"))):
            raise_if_dangling(directory / "anat")
            yield from list_images(directory / "anat")


def _prefer_t1(images: list[Path]) -> list[Path]:
    """Of several contrasts with one stem, keep only the T1w."""
    bare_names = {image: names.strip_extension(image.name) for image in images}
    t1_stems = {name.removesuffix("_T1w") for name in bare_names.values() if name.endswith("_T1w")}
    kept = [
        image
        for image, name in bare_names.items()
        if names.get_default_stem(image.name) not in t1_stems
        or name.endswith("_T1w")
        or name in t1_stems
    ]
    if skipped_count := len(images) - len(kept):
        logger.warning("Skipping %d images that have a T1w of the same stem.", skipped_count)
    return kept


def _read_query(path: Path) -> Query:
    """Read `{"session": "1"}`, or fMRIPrep's form `{"t1w": {...}}`."""
    content = read_json(path)
    queries = {key.lower(): value for key, value in content.items() if isinstance(value, dict)}
    if queries:
        suffixes = {suffix.lower(): suffix for suffix in names.CONTRAST_SUFFIXES.values()}
        key = next((key for key in suffixes if key in queries), None)
        if key is None:
            raise InputError(f"{path} has no query for {', '.join(suffixes)}. Add one.")
        content = {"suffix": suffixes[key], **queries[key]}
    if unknown := [key for key in content if key not in (*ENTITIES, *ENTITIES.values())]:
        raise InputError(f"{path}: {unknown[0]} is not one of {', '.join(ENTITIES)}. Correct it.")
    return {ENTITIES.get(k, k): v if isinstance(v, list) else [v] for k, v in content.items()}


def _matches_query(image: Path, query: Query) -> bool:
    entities = names.parse_entities(image.name)
    entities |= {"datatype": "anat", "extension": names.get_extension(image.name)}

    def is_match(entity: str, expected: Any) -> bool:
        actual = entities.get(entity)
        if expected is None or actual is None:
            return expected is actual
        if entity == "run" or isinstance(expected, int):
            return expected == "*" or str(expected).lstrip("0") == actual.lstrip("0")
        return str(expected).removeprefix(f"{entity}-").lstrip(".") in ("*", actual.lstrip("."))

    return all(any(is_match(key, value) for value in values) for key, values in query.items())
