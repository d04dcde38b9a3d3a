"""NRRD and MetaImage, through SimpleITK."""

import re
from pathlib import Path

import numpy as np
lazy import SimpleITK as sitk

from segment.errors import InputError
from segment.image.volume import Array
from segment.io import names
from segment.io.image import (
    LPS_TO_RAS,
    Image,
    build_orientation_flag,
    build_read_error,
    build_volume,
    check_shape,
    check_type,
    compute_file_checksum,
    compute_volume_checksum,
)
from segment.io.nifti_geometry import SCANNER_CODE, build_geometry

READERS = {"nrrd": "NrrdImageIO", "metaimage": "MetaImageIO"}
MAX_HEADER_BYTES = 1 << 18  # enough for a list of a thousand data files
MM_PER_UNIT = {
    **dict.fromkeys(("", "?", "???", "mm", "millimeter", "millimetre"), 1.0),
    **dict.fromkeys(("cm", "centimeter", "centimetre"), 10.0),
    **dict.fromkeys(("m", "meter", "metre"), 1000.0),
    **dict.fromkeys(("um", "µm", "micron", "micrometer", "micrometre"), 0.001),
}
ANATOMICAL_SPACE = re.compile(r"(left|right)-(anterior|posterior)-superior.*|(ras|las|lps)t?")


def read_header(path: Path) -> sitk.ImageFileReader:
    """Return a reader that has read the header and none of the voxels."""
    reader = sitk.ImageFileReader()
    reader.SetImageIO(READERS[names.get_format(path)])
    reader.SetFileName(str(path))
    reader.ReadImageInformation()
    return reader


def read_itk(path: Path, label: str | None = None) -> Image:
    """Read an NRRD or MetaImage file. Flags call it `label` if that is given."""
    try:
        reader = read_header(path)
        is_complex = reader.GetPixelID() in (sitk.sitkComplexFloat32, sitk.sitkComplexFloat64)
        check_type(np.dtype(complex if is_complex else float), path, reader.GetNumberOfComponents())
        shape = check_shape(reader.GetSize(), path)
        data = sitk.GetArrayFromImage(reader.Execute()).T.reshape(shape, order="F")
    except (RuntimeError, TypeError) as error:  # TypeError: a path that is not valid UTF-8
        raise build_read_error(path, error) from error
    fields, dimension = _parse_fields(_read_header_text(path)), reader.GetDimension()
    directions = np.reshape(reader.GetDirection(), (dimension, dimension))
    affine = np.eye(4)
    affine[:3, :3] = (directions * reader.GetSpacing())[:3, :3]
    affine[:3, 3] = reader.GetOrigin()[:3]
    affine[:3] *= _get_mm_per_unit(fields, path)[:, None]
    volume, label = build_volume(data, LPS_TO_RAS @ affine, path), label or path.name
    # ITK assumes LPS axes without saying so, if the header has no directions in anatomical terms.
    is_oriented = bool(
        fields.keys() & {"transformmatrix", "orientation", "rotation"}
        or (
            "spacedirections" in fields
            and ANATOMICAL_SPACE.fullmatch(fields.get("space", "").lower())
        )
    )
    is_detached = bool(list_data_files(path))
    return Image(
        volume,
        format=names.get_format(path),
        label=label,
        stem=names.get_default_stem(path.name),
        checksum=compute_volume_checksum(volume) if is_detached else compute_file_checksum(path),
        path=path,
        flags=() if is_oriented else (build_orientation_flag(label),),
        geometry=build_geometry(volume.affine, SCANNER_CODE if is_oriented else 0),
    )


def list_data_files(path: Path) -> list[Path]:
    """List the files in which a detached NRRD or MetaImage header says that its voxels are."""
    text = _read_header_text(path)
    fields = _parse_fields(text)
    name = fields.get("datafile", fields.get("elementdatafile", "LOCAL"))
    if name.upper() == "LOCAL":
        return []
    if name.split()[:1] == ["LIST"]:
        listed = text.partition("LIST")[2].splitlines()[1:]
        return [path.parent / line.strip() for line in listed if line.strip()]
    if pattern := re.match(r"(.*)%\d*d(\S*)\s", name):
        template = path.parent / f"{pattern[1]}*{pattern[2]}"
        return sorted(template.parent.glob(template.name))
    return [path.parent / name]


def decode_dicom(path: Path) -> Array:
    """Decode the rescaled frames of a compressed DICOM file, shaped (frames, rows, columns)."""
    return sitk.GetArrayFromImage(sitk.ReadImage(str(path), imageIO="GDCMImageIO"))


def _read_header_text(path: Path) -> str:
    """Read the text before the voxels, for the fields that ITK does not report."""
    with path.open("rb") as file:
        text = file.read(MAX_HEADER_BYTES).decode(errors="surrogateescape")
    end = r"\r?\n\r?\n" if names.get_format(path) == "nrrd" else r"(?i)ElementDataFile\s*=\s*LOCAL"
    return re.split(end, text, maxsplit=1)[0]


def _parse_fields(text: str) -> dict[str, str]:
    pairs = re.findall(r"^([\w ]+?)\s*(?::(?!=)|=)(.*)$", text, re.MULTILINE)
    return {key.replace(" ", "").lower(): value.strip() for key, value in pairs}


def _get_mm_per_unit(fields: dict[str, str], path: Path) -> Array:
    """Return the factors of the three axes, or one for all."""
    text = next((fields[k] for k in ("spaceunits", "units", "distanceunits") if k in fields), "")
    units = re.findall(r'"([^"]*)"', text)[:3] or [text]
    try:
        return np.array([MM_PER_UNIT[unit.lower().removesuffix("s")] for unit in units])
    except KeyError as error:
        raise InputError(
            f"{path} gives its voxel size in {text}, which is not a known unit of length. "
            "Convert it to mm."
        ) from error
