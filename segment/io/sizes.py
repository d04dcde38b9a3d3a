"""The size of an image, from its header alone."""

import math
from contextlib import suppress
from pathlib import Path

import nibabel as nib

from segment.io import names
from segment.io.image import MAX_VOXELS
from segment.io.itk import READERS, read_header
from segment.io.nifti import read_mgh_header

MIN_SERIES_VOXELS = 256**3  # the usual matrix; compressed files understate it
MAX_SERIES_VOXELS = 512 * 512 * 320  # a DICOM directory may hold many other series


def count_voxels(path: Path) -> int:
    """Count an image's voxels: an estimate for DICOM, and 0 if reading it will fail at once."""
    with suppress(Exception):  # `read_image` reports the cause
        count = _read_voxel_count(path)
        return count if count <= MAX_VOXELS else 0
    return 0


def _read_voxel_count(path: Path) -> int:
    match names.get_format(path):
        case "dicom":
            byte_count = sum(file.stat().st_size for file in (path, *path.rglob("*")))
            return min(max(byte_count // 2, MIN_SERIES_VOXELS), MAX_SERIES_VOXELS)
        case "mgh":
            shape = read_mgh_header(path)["dims"]
        case image_format if image_format in READERS:
            shape = read_header(path).GetSize()
        case _:
            shape = nib.load(path).shape  # type: ignore[attr-defined]
    return math.prod(map(int, shape))
