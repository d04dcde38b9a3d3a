"""The type that every image reader returns, and the validation that the readers share."""

import hashlib
import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from segment.errors import Flag, InputError
from segment.image.volume import Array, Volume
from segment.results import InputRecord, NiftiGeometry, ScannerTags

MAX_VOXELS = 1024**3  # a whole head at 0.25 mm
LPS_TO_RAS = np.diag([-1.0, -1, 1, 1])
ORIENTATION_UNKNOWN = "orientation_unknown"


@dataclass(frozen=True, eq=False)
class Image:
    """A volume and its provenance. For DICOM, only `files` can identify the participant."""

    volume: Volume  # in the stored type and native byte order, float32 if scaled; affine in mm
    format: str  # "nifti", "analyze", "mgh", "nrrd", "metaimage", "dicom" or "memory"
    label: str  # what flags and messages call it
    stem: str  # the default name of its result
    checksum: str  # SHA-256 of the file; of voxels and affine if there is no single file
    path: Path | None = None
    files: tuple[Path, ...] = ()  # every file that was read
    tags: ScannerTags = field(default_factory=ScannerTags)
    flags: tuple[Flag, ...] = ()
    geometry: NiftiGeometry | None = None  # for outputs on this grid; None for DICOM

    @property
    def is_oriented(self) -> bool:
        """Whether the file records which way its axes point."""
        return all(flag.code != ORIENTATION_UNKNOWN for flag in self.flags)

    @property
    def display_affine(self) -> Array:
        """The affine that viewers use. It is not `volume.affine` if the sform is a template's."""
        return np.array(self.geometry["sform"]) if self.geometry else self.volume.affine

    def to_record(self) -> InputRecord:
        """Return this image's entry in `Result.inputs`."""
        path = None if self.path is None else str(self.path.absolute())
        return {"path": path, "format": self.format, "sha256": self.checksum}


def check_shape(shape: Sequence[float], name: object) -> tuple[int, ...]:
    """Return a header's three sizes, or raise InputError unless it describes one 3D volume."""
    sizes = tuple(int(n) for n in shape)
    text = " x ".join(map(str, sizes))
    if len(sizes) < 3 or min(sizes[:3]) < 2:
        raise InputError(f"{name} is not a 3D image: it has {text} voxels. Give the whole scan.")
    if math.prod(sizes[3:]) != 1:
        raise InputError(
            f"{name} holds {math.prod(sizes[3:])} volumes ({text}), as a time series does. "
            "Give one anatomical volume."
        )
    if math.prod(sizes) > MAX_VOXELS:
        raise InputError(
            f"{name} claims {text} voxels, and the limit is 1024 x 1024 x 1024. "
            "If the header is not damaged, crop or downsample the image."
        )
    return sizes[:3]


def check_type(dtype: np.dtype, name: object, channel_count: int = 1) -> None:
    """Raise InputError unless each voxel is one real number."""
    if dtype.kind == "c":
        raise InputError(f"{name} holds complex numbers. Give the magnitude image.")
    if dtype.kind not in "biuf" or channel_count != 1:
        raise InputError(
            f"{name} is a colour or vector image. Give the scan itself, with one value per voxel."
        )


def build_volume(data: Array, affine_mm: Array, name: object) -> Volume:
    """Build a volume, with its affine rounded to float32 so that every format gives one result."""
    with np.errstate(over="ignore"):
        affine_mm = affine_mm.astype(np.float32).astype(np.float64)
    if not np.isfinite(affine_mm).all() or np.linalg.matrix_rank(affine_mm[:3, :3]) < 3:
        raise InputError(
            f"The header of {name} gives its voxels no size or no position. "
            "Convert it again from the scanner's files."
        )
    if not data.dtype.isnative:
        data = data.astype(data.dtype.newbyteorder("="))
    if data.dtype.kind == "b":
        data = data.view(np.uint8)
    if data.dtype.kind == "f" and data.dtype.itemsize not in (4, 8):
        data = data.astype(np.float32)
    return Volume(data, affine_mm)


def apply_scaling(data: Array, slope: Array | float, intercept: Array | float) -> Array:
    """Convert stored values to real ones. They keep their type if the scaling is the identity."""
    if np.all(slope == 1) and np.all(intercept == 0):
        return data
    scaled = np.multiply(data, np.asarray(slope, np.float32), dtype=np.float32)
    if np.any(intercept != 0):
        scaled += np.asarray(intercept, np.float32)
    return scaled


def build_orientation_flag(label: str) -> Flag:
    """Return the flag of an image whose orientation is unknown."""
    return Flag(
        ORIENTATION_UNKNOWN,
        f"{label} does not record its orientation, so left and right are unknown and may be "
        "swapped. To tell them apart, use the DICOM files or a NIfTI made from them.",
    )


def build_read_error(name: object, cause: object) -> InputError:
    """Return the error for a damaged image, with the last line of the library's message."""
    lines = str(cause).strip().splitlines() or [type(cause).__name__]
    return InputError(
        f"{name} cannot be read as an image; it may be truncated or damaged ({lines[-1]}). "
        "Copy or convert it again."
    )


def compute_file_checksum(path: Path) -> str:
    """Return the SHA-256 of a file, in hexadecimal."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def compute_volume_checksum(volume: Volume) -> str:
    """Return the SHA-256 of a volume's voxels and affine, in hexadecimal."""
    digest = hashlib.sha256(np.ascontiguousarray(volume.data.T).data)
    digest.update(volume.affine.tobytes())
    return digest.hexdigest()
