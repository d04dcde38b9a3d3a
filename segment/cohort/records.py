"""The record of each finished scan, in a hidden file beside its result.

A record is written after its result and removed before the result is replaced, so a result with
no record is never trusted. Each scan has its own, so any number of processes can work at once.
Records hold digests of paths, never paths.
"""

import os
from contextlib import suppress
from pathlib import Path

import msgspec
from msgspec import field

from segment.cohort.fingerprints import OutputFile, compute_digest
from segment.errors import InputError
from segment.io.atomic import write_text
from segment.io.documents import DocumentFormat, JsonObject
from segment.io.results import MASK, REPORT
from segment.io.scans import Scan
from segment.results import MaskSource

type Intensities = dict[str, float]  # "csf" and "gm", relative to white matter

# Users edit the mask in place, and the cohort's report updates the status in each scan's report.
MUTABLE_SUFFIXES = (MASK, REPORT)


class Settings(msgspec.Struct, frozen=True):
    """The settings of a job that affect its numbers."""

    contrast: str | None = field(name="contrast")
    series: str | None = field(name="series")
    mask_source: MaskSource = field(name="mask_source")


class Record(msgspec.Struct, frozen=True, kw_only=True):
    """A finished scan. `stamps` and `checksums` are by role, and cover inputs and the result."""

    version: str = field(name="version")
    settings: Settings = field(name="settings")
    stamps: dict[str, str] = field(name="stamps")
    checksums: dict[str, str] = field(name="checksums")
    outputs: dict[str, OutputFile] = field(name="outputs")
    extras: frozenset[str] = field(name="extras")  # among "maps", "report", "mni", "converted"
    protocol: str = field(name="protocol")  # the label of the acquisition
    # Digests of the image's absolute path, and of its path from the output directory.
    image_locations: tuple[str, ...] = field(name="image_locations", default=())
    unpooled_intensities: Intensities | None = field(name="own_intensities", default=None)
    pooled_intensities: Intensities | None = field(name="pooled_intensities", default=None)
    # Version 1 did not cover inherited sidecars, or the series of one DICOM file.
    covers_dependencies: bool = field(name="covers_dependencies", default=True)

    def is_complete(self, directory: Path) -> bool:
        """Return whether all of the result's files exist, with their sizes unchanged."""
        try:
            sizes = {name: (directory / name).stat().st_size for name in self.outputs}
        except OSError:
            return False
        return all(
            size == self.outputs[name].size or name.endswith(MUTABLE_SUFFIXES)
            for name, size in sizes.items()
        )


def migrate_sizes(document: JsonObject) -> JsonObject:
    """Convert the `sizes` of format version 1 to `outputs`."""
    return document | {"outputs": {name: {"size": n} for name, n in document["sizes"].items()}}


def _migrate_version_1(document: JsonObject) -> JsonObject:
    extras = [name for name in ("maps", "report") if document[name]]
    return migrate_sizes(document) | {"extras": extras, "covers_dependencies": False}


RECORD_FORMAT = DocumentFormat(
    kind="scan-record",
    content_type=Record,
    remedy="Run segment cohort again.",
    migrations={1: _migrate_version_1},
    version_1_key="stamps",
)


def get_record_path(output_directory: Path, scan: Scan) -> Path:
    """Return the path of a scan's record."""
    return output_directory / f"{scan.directory}/.{scan.scan_id}_record.json"


def read_record(output_directory: Path, scan: Scan) -> Record | None:
    """Read a scan's record; None if it is missing or damaged."""
    with suppress(InputError):
        return RECORD_FORMAT.read(get_record_path(output_directory, scan))
    return None


def write_record(output_directory: Path, scan: Scan, record: Record) -> None:
    """Write a scan's record atomically."""
    RECORD_FORMAT.write(get_record_path(output_directory, scan), record)


def compute_location_digests(path: Path, output_directory: Path) -> tuple[str, ...]:
    """Return digests of a path, one of which survives moving it with `output_directory`."""
    locations = [os.path.normpath(path.absolute())]
    with suppress(ValueError):  # on another Windows drive
        locations.append(os.path.relpath(path, output_directory))
    return tuple(map(compute_digest, locations))


def read_failure(output_directory: Path, scan: Scan) -> str | None:
    """Read why the last attempt at a scan failed; None if it did not."""
    with suppress(OSError):
        return _get_failure_path(output_directory, scan).read_text("utf-8", errors="replace")
    return None


def write_failure(output_directory: Path, scan: Scan, message: str | None) -> None:
    """Store the last attempt's failure for `--gather-only`, or with None remove it.

    The record stays, so that a drive that was unavailable for one run costs no finished work.
    """
    path = _get_failure_path(output_directory, scan)
    with suppress(OSError, InputError):  # on a full disk, this run's table still has the message
        if message is None:
            path.unlink(missing_ok=True)
        else:
            write_text(path, message)


def _get_failure_path(output_directory: Path, scan: Scan) -> Path:
    return output_directory / f"{scan.directory}/.{scan.scan_id}_failure.txt"
