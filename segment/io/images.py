"""Reading an image of any format as a volume, and writing a volume as NIfTI."""

import os
from dataclasses import replace
from pathlib import Path

from nibabel.filebasedimages import FileBasedImage

from segment.errors import InputError
from segment.io import names
from segment.io.image import Image
from segment.io.itk import READERS, list_data_files, read_itk
from segment.io.nifti import read_nibabel, write_image
from segment.io.sidecar import JsonLister, list_sidecars, read_sidecar_tags
lazy from segment.io.dicom import read_dicom
lazy from segment.io.dicom_series import find_frames

__all__ = ["Image", "ImageSource", "list_source_files", "read_image", "write_image"]

type ImageSource = str | os.PathLike[str] | FileBasedImage


def read_image(
    source: ImageSource,
    series: int | str | None = None,
    *,
    label: str | None = None,
    series_option: str = "--series",
) -> Image:
    """Read one 3D image.

    Parameters
    ----------
    source
        An image file, a DICOM directory or one file of a series, or a nibabel image.
    series
        The number or UID of a DICOM series, if there are several.
    label
        What flags call the image. By default its file name, or its DICOM series number.
    series_option
        The option that error messages name for choosing a series.

    Raises
    ------
    InputError
        If the source is missing or damaged, or is not one real-valued 3D volume.
    """
    if isinstance(source, FileBasedImage):
        image = read_nibabel(source, label)
        return replace(image, files=(image.path,) if image.path else ())
    if not isinstance(source, str | os.PathLike):
        raise InputError(
            f"An image must be a path or a nibabel image, not {type(source).__name__}. "
            "Wrap an array as nibabel.Nifti1Image(array, affine)."
        )
    path = Path(source)
    _check_readable(path)
    image_format = names.get_format(path)
    if image_format == "dicom":
        return read_dicom(path, series, series_option)
    if series is not None:
        raise InputError(
            f"{path} is not DICOM, so it has no series {series}. Omit {series_option}."
        )
    image = read_itk(path, label) if image_format in READERS else read_nibabel(path, label)
    sidecars = list_sidecars(path)
    files = (*_list_image_files(path), *sidecars)
    return replace(image, files=files, tags=read_sidecar_tags(path, sidecars))


def list_source_files(
    path: Path, series: int | str | None = None, list_json_files: JsonLister | None = None
) -> list[Path]:
    """List every file on which `read_image(path, series)` depends, without reading voxels.

    These are the header and data files and the own and inherited sidecars; every file below a
    DICOM directory; or every file of the series to which one DICOM file belongs. `series` does not
    shorten the list, since any file could change which series it chooses. `list_json_files` is as
    in `list_sidecars`. Raises OSError if a header cannot be read.
    """
    if names.get_format(path) != "dicom":
        return [*_list_image_files(path), *list_sidecars(path, list_json_files)]
    if path.is_dir() or path.name.upper() == "DICOMDIR":
        return sorted(f for f in (path if path.is_dir() else path.parent).rglob("*") if f.is_file())
    return sorted({path, *(frame.path for frame in find_frames(path))})


def _list_image_files(path: Path) -> list[Path]:
    image_format = names.get_format(path)
    if image_format != "analyze":
        return [path, *(list_data_files(path) if image_format in READERS else ())]
    stem = names.strip_extension(path.name)
    extensions = (".hdr", ".img", ".mat", ".hdr.gz", ".img.gz", ".mat.gz")
    siblings = (path.with_name(stem + case(e)) for e in extensions for case in (str, str.upper))
    return sorted({path, *(file for file in siblings if file.exists())})


def _check_readable(path: Path) -> None:
    if not os.path.lexists(path):
        raise InputError(f"{path} does not exist. Check the path.")
    if not os.access(path, os.F_OK):
        raise InputError(f"{path} is a link to a file that is not there. Fetch the file first.")
    if not os.access(path, os.R_OK):
        raise InputError(f"{path} cannot be read: permission denied. Ask for access to it.")
    if not path.is_dir() and not (path.is_file() and path.stat().st_size):
        raise InputError(f"{path} is empty. Copy or convert it again.")
