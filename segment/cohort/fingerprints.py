"""Digests that tell whether an input or an output has changed since it was recorded.

A stamp comes from paths, sizes and times: it is quick, and a mere copy changes it. A checksum comes
from content, and is computed only when a stamp has changed. Both are "" for an unreadable input.
"""

import hashlib
import os
from collections.abc import Iterable, Mapping
from functools import cache
from itertools import count
from pathlib import Path

import msgspec

from segment.errors import InputError
from segment.io import names
from segment.io.image import compute_file_checksum
lazy from segment.io.images import list_source_files

IMAGE_ROLES = ("image", "mask", "regions", "atlas")
BACKUP_MARKER = "_edited-"


class OutputFile(msgspec.Struct, frozen=True):
    """A file as segment wrote it."""

    size: int = msgspec.field(name="size")
    sha256: str | None = msgspec.field(name="sha256", default=None)  # version 1 stored none

    def matches(self, path: Path) -> bool:
        """Return whether the file at `path` still has this content."""
        return path.stat().st_size == self.size and (
            self.sha256 is None or self.sha256 == compute_file_checksum(path)
        )


class Stamper:
    """Computes stamps. It lists a directory only once, so use a new instance for each pass."""

    def __init__(self) -> None:
        self._list_json_files = cache(lambda directory: list(directory.glob("*.json")))
        self._stamp_siblings = cache(lambda directory: _stamp_files(directory.iterdir()))

    def compute_stamp(self, role: str, path: Path) -> str:
        """Return a stamp that covers every file that is read for an input. No DICOM is parsed."""
        try:
            if role not in IMAGE_ROLES:
                return compute_digest(_describe_file(path))
            if path.is_dir() or path.name.upper() == "DICOMDIR":
                return _stamp_files((path if path.is_dir() else path.parent).rglob("*"))
            if names.get_extension(path.name):
                files = list_source_files(path, list_json_files=self._list_json_files)
                return compute_digest(*sorted(map(_describe_file, files)))
            return compute_digest(_describe_file(path), self._stamp_siblings(path.parent))
        except OSError, ValueError, InputError:
            return ""


def compute_checksum(role: str, path: Path, series: str | None = None) -> str:
    """Return the checksum of an input's own files, then ":" and that of any others it depends on.

    The others are inherited sidecars, and the rest of the series of one DICOM file.
    """
    try:
        if role not in IMAGE_ROLES:
            return _checksum_files([path])
        if path.is_dir():
            return _checksum_files(file for file in path.rglob("*") if file.is_file())
        files = set(list_source_files(path, series))
        own_prefix = str(path.with_name(names.strip_extension(path.name))) + "."
        own_files = {path, *(file for file in files if str(file).startswith(own_prefix))}
        return ":".join(_checksum_files(group) for group in (own_files, files - own_files) if group)
    except OSError, ValueError, InputError:
        return ""


def strip_dependencies(checksum: str) -> str:
    """Return the part of a checksum that identifies the input itself."""
    return checksum.partition(":")[0]


def compute_digest(*lines: str) -> str:
    """Return 32 hexadecimal digits that identify the lines of text."""
    return hashlib.sha256(os.fsencode("\n".join(lines))).hexdigest()[:32]


def describe_outputs(paths: Iterable[Path]) -> dict[str, OutputFile]:
    """Return the size and checksum of each file, by name."""
    return {p.name: OutputFile(p.stat().st_size, compute_file_checksum(p)) for p in paths}


def back_up_edited(directory: Path, outputs: Mapping[str, OutputFile | None]) -> list[str]:
    """Rename the files that differ from their description, or have none, and return warnings."""
    return [
        f"{path} has been edited, and is kept as {back_up_file(path).name}."
        for name, output in outputs.items()
        if (path := directory / name).is_file() and not (output and output.matches(path))
    ]


def back_up_file(path: Path) -> Path:
    """Rename `cohort.tsv` to the first free name of the form `cohort_edited-1.tsv`."""
    stem, _, extension = path.name.partition(".")
    candidates = (path.with_name(f"{stem}{BACKUP_MARKER}{n}.{extension}") for n in count(1))
    return path.rename(next(file for file in candidates if not os.path.lexists(file)))


def _describe_file(path: Path) -> str:
    status = path.stat()
    return f"{path} {status.st_size} {status.st_mtime_ns} {status.st_ctime_ns}"


def _stamp_files(paths: Iterable[Path]) -> str:
    return compute_digest(*sorted(_describe_file(path) for path in paths if path.is_file()))


def _checksum_files(paths: Iterable[Path]) -> str:
    return compute_digest(*sorted(map(compute_file_checksum, paths)))
