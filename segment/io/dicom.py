"""A DICOM series as a volume. No tag that identifies the participant is read."""

import re
import tempfile
import warnings
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np
from pydicom.multival import MultiValue
from pydicom.pixels import pixel_array

from segment.errors import InputError
from segment.image.volume import Array
from segment.io.dicom_series import (
    PHILIPS_PREPULSE_DELAY,
    SIEMENS_IMAGE_TYPE,
    SIEMENS_SERIES_HEADER,
    Frame,
    Stack,
    find_stack,
)
from segment.io.image import (
    LPS_TO_RAS,
    Image,
    apply_scaling,
    build_read_error,
    build_volume,
    check_shape,
    check_type,
    compute_volume_checksum,
)
from segment.io.sidecar import NUMBER_TAGS, TEXT_TAGS, TIME_TAGS, select_scanner_tags
from segment.results import ScannerTags
lazy from segment.io.itk import decode_dicom

STEP_TOLERANCE = 0.15  # in slice steps; covers positions rounded to 0.1 mm in a 1 mm series
SIEMENS_COIL = re.compile(rb'sCoilElementID\.tCoilID\s*=\s*"+([^"]+)')

# Scanners break the standard in harmless ways, and these warnings quote header values.
warnings.filterwarnings("ignore", module=r"pydicom\.(valuerep|filereader|charset)")


def read_dicom(path: Path, series: int | str | None, series_option: str) -> Image:
    """Read the series that `find_stack` chooses with these arguments."""
    stack = find_stack(path, series, series_option)
    name, first = f"Series {stack.number} in {path}", stack.frames[0]
    _check_kind(stack, name)
    check_shape(
        (first.get_number("Columns", 0), first.get_number("Rows", 0), len(stack.frames)), name
    )
    frames, affine = _compute_geometry(stack, name)
    volume = build_volume(_read_voxels(frames, name), LPS_TO_RAS @ affine, name)
    checksum = compute_volume_checksum(volume)
    return Image(
        volume,
        format="dicom",
        label=f"DICOM series {stack.number}",
        stem=f"series{stack.number}-{checksum[:8]}",
        checksum=checksum,
        files=tuple(dict.fromkeys(frame.path for frame in frames)),
        tags=_read_tags(first),
    )


def _check_kind(stack: Stack, name: str) -> None:
    first = stack.frames[0]
    palette = first.get("PhotometricInterpretation") == "PALETTE COLOR"
    check_type(np.dtype(float), name, 3 if palette else int(first.get_number("SamplesPerPixel", 1)))
    if first.component in ("phase", "imaginary"):
        raise InputError(
            f"{name} is the {first.component} part of a complex image. Give the magnitude series."
        )
    if first.get("Modality") in ("CT", "PT", "NM", "US"):
        raise InputError(f"{name} is a {first.get('Modality')} series. Give an MR scan.")


def _compute_geometry(stack: Stack, name: str) -> tuple[list[Frame], Array]:
    """Return the frames in order, and their LPS affine, which keeps slice gaps and tilt."""
    row, column = stack.directions.reshape(2, 3)
    positions = np.array([frame.get_numbers("ImagePositionPatient") for frame in stack.frames])
    heights = positions @ np.cross(row, column)
    order = np.argsort(heights, kind="stable")
    frames, positions = [stack.frames[i] for i in order], positions[order]
    _check_slice_steps(frames, positions, name)
    between_rows, between_columns = frames[0].get_numbers("PixelSpacing")
    step = (positions[-1] - positions[0]) / (len(frames) - 1)
    affine = np.eye(4)
    affine[:3] = np.column_stack([row * between_columns, column * between_rows, step, positions[0]])
    return frames, affine


def _check_slice_steps(frames: list[Frame], positions: Array, name: str) -> None:
    steps = np.linalg.norm(np.diff(positions, axis=0), axis=1)
    median_step = np.quantile(steps, 0.5, method="lower")
    doubled = np.flatnonzero(steps <= STEP_TOLERANCE * median_step)
    uneven = np.flatnonzero(np.abs(steps - median_step) > STEP_TOLERANCE * median_step)
    if not len(doubled) and not len(uneven):
        return
    i = (doubled if len(doubled) else uneven)[0]
    pair = f"{frames[i].name} and {frames[i + 1].name}"
    position = "({:.1f}, {:.1f}, {:.1f}) mm".format(*positions[i])
    if len(doubled):
        raise InputError(
            f"{name} has a doubled slice: {pair} both lie at {position}. Remove the copies; "
            "if this is a time series, give an anatomical scan instead."
        )
    fault = "a missing slice" if steps[i] > 1.5 * median_step else "unevenly spaced slices"
    raise InputError(
        f"{name} has {fault}: {pair}, at {position}, are {steps[i]:.3g} mm apart and the others "
        f"{median_step:.3g} mm. Export the whole series again."
    )


def _read_voxels(frames: list[Frame], name: str) -> Array:
    files: dict[Path, Array] = {}
    for frame in frames:
        try:
            if frame.path not in files:
                files[frame.path] = _read_stored_values(frame)
            files[frame.path][frame.index]  # a file may describe more frames than it holds
        except MemoryError:
            raise
        except Exception as error:  # each decoder has errors of its own, which quote the path
            raise build_read_error(name, f"the pixels of {frame.name} do not decode") from error
    stored = np.stack([files[frame.path][frame.index] for frame in frames]).T
    return apply_scaling(stored, *_get_scaling(frames))


def _read_stored_values(frame: Frame) -> Array:
    """Read the values of this frame's file, before rescaling, shaped (frames, rows, columns)."""
    dataset = frame.dataset
    if not dataset.file_meta.TransferSyntaxUID.is_compressed:
        return pixel_array(dataset, raw=True).reshape(-1, dataset.Rows, dataset.Columns)
    # ITK has the codecs that pydicom lacks, but scales every frame as the file's first.
    slope, intercept = _get_scaling([Frame(frame.path, dataset, 0)])
    if dataset.get("PhotometricInterpretation") == "MONOCHROME1":
        # It says only how to display the values. GDCM would invert them; dcm2niix does not.
        dataset.PhotometricInterpretation = "MONOCHROME2"
        with tempfile.TemporaryDirectory() as directory:
            dataset.save_as(Path(directory, "slice.dcm"))
            real = decode_dicom(Path(directory, "slice.dcm"))
    else:
        real = decode_dicom(frame.path)
    return real if (slope, intercept) == (1, 0) else ((real - intercept) / slope).astype(np.float32)


def _get_scaling(frames: Iterable[Frame]) -> Array:
    """Return the slopes, then the intercepts."""
    pairs = [
        (f.get_number("RescaleSlope", 1) or 1, f.get_number("RescaleIntercept", 0)) for f in frames
    ]
    return np.transpose(pairs)


def _read_tags(frame: Frame) -> ScannerTags:
    """Read the scanner tags from where dcm2niix does, so that a conversion has the same ones."""
    metadata: dict[str, Any] = {key: frame.get_number(key) for key in NUMBER_TAGS}
    if not metadata["InversionTime"] > 0 and "PHILIPS" in frame.get_words("Manufacturer"):
        metadata["InversionTime"] = frame.get_number(PHILIPS_PREPULSE_DELAY)
    metadata |= {key: metadata[key] / 1000 or None for key in TIME_TAGS}
    for key in (*TEXT_TAGS, "DeviceSerialNumber", "ContrastBolusAgent"):
        value = frame.get(key.replace("Manufacturers", "Manufacturer"))
        metadata[key] = "\\".join(value) if isinstance(value, MultiValue) else value
    for agent in frame.get("ContrastBolusAgentSequence") or ():
        metadata["ContrastBolusAgent"] = agent.get("CodeMeaning")
    series_header = frame.get(SIEMENS_SERIES_HEADER)
    if isinstance(series_header, bytes) and (coil := SIEMENS_COIL.search(series_header)):
        metadata["ReceiveCoilName"] = coil[1].decode("latin-1")
    image_type = {*frame.get_words("ImageType"), *frame.get_words(SIEMENS_IMAGE_TYPE)}
    if image_type & {"DIS2D", "DIS3D", "ND"}:
        metadata["NonlinearGradientCorrection"] = bool(image_type & {"DIS2D", "DIS3D"})
    return select_scanner_tags(metadata)
