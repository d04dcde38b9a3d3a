"""Corrected masks: those edited in the output directory, and those imported with `--masks`."""

import gzip
import logging
import re
from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path

from segment.cohort.fingerprints import BACKUP_MARKER, Stamper, back_up_file, compute_checksum
from segment.cohort.records import Record, get_record_path
from segment.errors import InputError
from segment.io import names
from segment.io.atomic import atomic_write
from segment.io.bids import list_images
from segment.io.results import MASK, RESULT, is_mask_edited
from segment.io.scans import Scan, raise_if_errors
lazy from segment.io.images import read_image, write_image

IMPORTED_MASK = "_desc-corrected_mask.nii.gz"
MASK_NAME = re.compile(r"(.*?)(_desc-[A-Za-z0-9]+)?(_mask|_dseg|)$")
SUFFIX_PRIORITY = ("_mask", "", "_dseg")  # among files with one stem
OTHER_OUTPUT = re.compile(r"_(probseg|xfm|seg-\w+_dseg|desc-(converted|preproc)_\w+)\.")

logger = logging.getLogger("segment")


def find_corrected_mask(scan: Scan, output_directory: Path, record: Record | None) -> Path | None:
    """Return the scan's saved mask if it has been edited, or else its imported mask, if any."""
    saved, imported = _get_mask_paths(scan, output_directory)
    is_untouched = (
        record is not None
        and record.stamps.get("saved_mask") == Stamper().compute_stamp("saved_mask", saved)
        and record.settings.mask_source != "corrected"
    )
    if not is_untouched and saved.exists() and is_mask_edited(saved.parent, scan.scan_id):
        return saved
    if record and _is_unimported(record) and saved.exists() and not imported.exists():
        with atomic_write(imported) as temporary_path:
            saved.copy(temporary_path)
    return imported if imported.exists() else None


def match_masks(scans: list[Scan], directory: Path, output_directory: Path) -> dict[str, Path]:
    """Return, by scan ID, the masks in or below `directory` that have a scan's or its image's stem.

    A result's mask counts only if it has been edited. Those of `output_directory` need no import.
    """
    if not directory.is_dir():
        raise InputError(f"{directory} is not a directory. --masks takes one of corrected masks.")
    files, errors = _list_masks_by_stem(directory.absolute()), []
    matches, matched_stems = {}, set()
    for scan in scans:
        stems = {scan.scan_id, names.get_default_stem(scan.image.name) if scan.image else ""}
        matched_stems |= stems
        own_paths = {path.resolve() for path in _get_mask_paths(scan, output_directory)}
        candidates = sorted(
            (priority, path)
            for stem in stems
            for priority, path in files.get(stem, ())
            if path != scan.image and path.resolve() not in own_paths and not _is_unedited(path)
        )
        if len(candidates) > 1 and candidates[0][0] == candidates[1][0]:
            first, second = candidates[0][1], candidates[1][1]
            errors.append(f"{first} and {second} both match {scan.scan_id}. Keep one.")
        if candidates:
            matches[scan.scan_id] = candidates[0][1]
    raise_if_errors(errors)
    if not matched_stems & files.keys():
        raise NoMasksError(
            f"{directory} has no mask for any scan. Name them as {scans[0].scan_id}{MASK}."
        )
    for stem in sorted(files.keys() - matched_stems):
        logger.warning("Warning: %s matches no scan, and is not used.", min(files[stem])[1])
    return matches


class NoMasksError(InputError):
    """A directory of masks holds none for the scans."""


def import_masks(
    scans: list[Scan],
    matches: Mapping[str, Path],
    imported_checksums: Mapping[str, str],
    output_directory: Path,
    records: Mapping[str, Record],
) -> dict[str, str]:
    """Copy new and changed masks beside their results, so that they outlive their directory.

    Parameters
    ----------
    scans
        The scans of the source.
    matches
        From `match_masks`.
    imported_checksums
        By scan ID, the checksum of the file that was last imported.
    output_directory
        The cohort's output directory.
    records
        By scan ID.

    Returns
    -------
    The updated `imported_checksums`.
    """
    checksums = dict(imported_checksums)
    for scan in scans:
        if (source := matches.get(scan.scan_id)) is None:
            continue
        saved, imported = _get_mask_paths(scan, output_directory)
        checksum = compute_checksum("mask", source)
        if imported.exists() and checksums.get(scan.scan_id) == checksum:
            continue
        image = read_image(source)
        if is_mask_edited(saved.parent, scan.scan_id) and saved.read_bytes() != source.read_bytes():
            raise InputError(
                f"{scan.scan_id} has two corrected masks: {source}, and the edited {saved}. "
                "Delete one."
            )
        with atomic_write(imported) as temporary_path:  # whose name does not select compression
            write_image(image.volume, temporary_path, geometry=image.geometry)
            temporary_path.write_bytes(gzip.compress(temporary_path.read_bytes()))
        record = records.get(scan.scan_id)
        if record and not record.covers_dependencies and record.checksums.get("mask") != checksum:
            get_record_path(output_directory, scan).unlink(missing_ok=True)
        checksums[scan.scan_id] = checksum
    return checksums


def withdraw_masks(scan: Scan, output_directory: Path, record: Record | None) -> None:
    """Rename a scan's corrected masks, so that they are kept but no longer used."""
    while path := find_corrected_mask(scan, output_directory, record):
        logger.warning("%s is no longer used, and is kept as %s.", path, back_up_file(path).name)
        get_record_path(output_directory, scan).unlink(missing_ok=True)
        record = None


def _is_unimported(record: Record) -> bool:
    """Format version 1 imported no masks, so the saved mask is the only copy of a correction."""
    return not record.covers_dependencies and record.settings.mask_source == "corrected"


def _get_mask_paths(scan: Scan, output_directory: Path) -> tuple[Path, Path]:
    directory = output_directory / scan.directory
    return directory / (scan.scan_id + MASK), directory / (scan.scan_id + IMPORTED_MASK)


def _list_masks_by_stem(root: Path) -> dict[str, list[tuple[int, Path]]]:
    masks = defaultdict(list)
    visible = (d for d in root.rglob("*/") if "/." not in f"/{d.relative_to(root).as_posix()}")
    for file in (*list_images(directory) for directory in sorted({root, *visible})):
        stem, _, suffix = MASK_NAME.findall(names.strip_extension(file.name))[0]
        has_result = file.with_name(file.name.rpartition("_")[0] + RESULT).exists()
        is_other_output = has_result or OTHER_OUTPUT.search(file.name)
        if suffix == "_mask" or not (is_other_output or BACKUP_MARKER in file.name):
            masks[names.get_default_stem(stem)].append((SUFFIX_PRIORITY.index(suffix), file))
    return masks


def _is_unedited(mask: Path) -> bool:
    stem = mask.name.removesuffix(MASK)
    return mask.with_name(stem + RESULT).is_file() and not is_mask_edited(mask.parent, stem)
