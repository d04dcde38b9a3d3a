"""Reading any source into a validated list of scans."""

import logging
from collections.abc import Sequence
from pathlib import Path

from segment.cohort.columns import is_reserved
from segment.errors import InputError
from segment.io import names
from segment.io.bids import raise_if_dangling, read_directory
from segment.io.manifest import read_manifest, read_sheet
from segment.io.scans import Scan, format_label, raise_if_errors
from segment.io.tables import split_sheet

logger = logging.getLogger("segment")


def read_source(source: Path, bids_filter_file: Path | None = None) -> list[Scan]:
    """List the scans of a source, without opening an image.

    Parameters
    ----------
    source
        A YAML manifest, a CSV, TSV or xlsx sheet, a BIDS dataset or a directory of images.
    bids_filter_file
        For a directory, a JSON query that selects its images.

    Raises
    ------
    InputError
        With all of the source's errors.
    """
    errors: list[str] = []
    raise_if_dangling(source)
    if not split_sheet(source)[0].exists():
        raise InputError(f"{source} does not exist. Check the path.")
    if source.is_dir():
        scans = read_directory(source, bids_filter_file, errors)
    elif bids_filter_file:
        raise InputError(f"{source} is not a BIDS dataset. Omit --bids-filter-file.")
    elif names.get_extension(source.name):
        raise InputError(f"{source} is one image. Use segment run, or give its directory.")
    elif source.suffix.lower() in (".yaml", ".yml"):
        scans = read_manifest(source, errors)
    else:
        scans = read_sheet(source, errors)
    errors += [
        f"{source}: the column {column} clashes with one that segment writes. Rename it."
        for column in list_user_columns(scans)
        if is_reserved(column)
    ]
    raise_if_errors([*errors, *_list_duplicates(scans)])
    _warn_of_shared_images(scans)
    return scans


def list_user_columns(scans: Sequence[Scan]) -> list[str]:
    """List the user's columns in order of first use."""
    return list(dict.fromkeys(*scan.columns for scan in scans))


def select_participants(scans: list[Scan], participant_labels: Sequence[str]) -> list[Scan]:
    """Return the scans of these participants, with or without `sub-`; all, if none is given."""
    requested = {f"sub-{format_label(text, 'sub')}": text for text in participant_labels}
    selected = [scan for scan in scans if not requested or scan.subject in requested]
    subjects = {scan.subject for scan in selected}
    raise_if_errors(
        [
            f"The source has no participant {text}. Its first is {scans[0].participant_id}."
            for subject, text in requested.items()
            if subject not in subjects
        ]
    )
    return selected


def _list_duplicates(scans: list[Scan]) -> list[str]:
    """Letter case is ignored, as the file systems of macOS and Windows ignore it."""
    errors = []
    by_subject: dict[str, Scan] = {}
    by_id: dict[str, Scan] = {}
    for scan in scans:
        first = by_subject.setdefault(scan.subject.lower(), scan)
        if first.participant_id != scan.participant_id:
            errors.append(
                f"{scan.location}: {scan.participant_id} would share a directory with "
                f"{first.participant_id} ({first.location}). Spell one participant's ID one way, "
                "and make two IDs differ by more than letter case or 'sub-'."
            )
        elif (first := by_id.setdefault(scan.scan_id.lower(), scan)) is not scan:
            errors.append(
                f"{scan.location}: the scan {scan.scan_id} is listed twice (first at "
                f"{first.location}). Remove one, or distinguish them by session_id or run."
            )
    return errors


def _warn_of_shared_images(scans: list[Scan]) -> None:
    first_use: dict[tuple[Path, str | None], Scan] = {}
    pairs = [(first_use.setdefault((s.image, s.series), s), s) for s in scans if s.image]
    if shared := [(first, scan) for first, scan in pairs if first is not scan]:
        first, scan = shared[0]
        logger.warning(
            "Warning: %s names the same image as %s. Rows that repeat an image: %d.",
            *(scan.location, first.location, len(shared)),
        )
