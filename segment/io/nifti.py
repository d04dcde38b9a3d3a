"""NIfTI, Analyze and MGH, through nibabel. Their voxels are inflated by ISA-L, which is faster."""

import math
from pathlib import Path
from typing import Any, cast

import nibabel as nib
import numpy as np
from isal import igzip
from nibabel.arrayproxy import ArrayProxy

from segment.errors import InputError
from segment.image.volume import Array, Volume
from segment.io import names
from segment.io.image import (
    Image,
    apply_scaling,
    build_read_error,
    build_volume,
    check_shape,
    check_type,
    compute_file_checksum,
    compute_volume_checksum,
)
from segment.io.nifti_geometry import (
    SCANNER_CODE,
    build_geometry,
    choose_affine,
    get_mm_per_unit,
    read_geometry,
    write_geometry,
)
from segment.results import NiftiGeometry

CHUNK_BYTES = 1 << 20


def read_nibabel(source: Any, label: str | None = None) -> Image:
    """Read a path, or a nibabel image without modifying it. Flags call it `label` if given."""
    is_file = isinstance(source, Path)
    path = source if is_file else Path(filename) if (filename := source.get_filename()) else None
    label = label or (path.name if path else "<image in memory>")
    name = source if is_file else label
    try:
        image: Any = nib.load(source) if is_file else source
        if not isinstance(image, nib.spatialimages.SpatialImage):
            raise InputError(f"{name} holds surface data, not voxels. Give the anatomical scan.")
        check_type(image.get_data_dtype(), name)
        shape = check_shape(image.shape, name)
        data = _read_voxels(image.dataobj).reshape(shape, order="A")
        check_type(data.dtype, name)
        geometry = _read_any_geometry(image)
    except InputError, MemoryError:
        raise
    except Exception as error:  # damage raises a dozen unrelated types
        raise build_read_error(name, error) from error
    affine, flags = choose_affine(geometry, shape, label)
    volume = build_volume(data, affine, name)
    is_nifti, is_one_file = isinstance(image, nib.Nifti1Pair), is_file and len(image.file_map) == 1
    return Image(
        volume,
        format="memory" if not is_file else "nifti" if is_nifti else names.get_format(source),
        label=label,
        stem=names.get_default_stem(path.name) if path else "scan",
        checksum=compute_file_checksum(source) if is_one_file else compute_volume_checksum(volume),
        path=path,
        flags=flags,
        geometry=geometry,
    )


def read_mgh_header(path: str | Path) -> Any:
    """Read the fixed fields of an MGH header as stored. nibabel would inflate the whole file."""
    fields = nib.freesurfer.mghformat.header_dtype
    with nib.openers.ImageOpener(str(path)) as file:
        return np.frombuffer(file.read(fields.itemsize), fields)[0]


def build_nifti_image(volume: Volume, geometry: NiftiGeometry | None = None) -> nib.Nifti1Image:
    """Build a nibabel image with the header that `write_image` would give it."""
    header = _build_header(volume, geometry)
    return nib.Nifti1Image(volume.data, header.get_best_affine(), header)


def write_image(
    volume: Volume, path: str | Path, scale: float = 1.0, geometry: NiftiGeometry | None = None
) -> None:
    """Write a volume as NIfTI. The same volume always gives the same bytes.

    Parameters
    ----------
    volume
        Of any real type, which is kept. Data shaped (x, y, z, 1, 3) is a vector field.
    path
        Compressed if it ends in `.gz`.
    scale
        The factor by which readers multiply the voxels.
    geometry
        The transforms of the input whose grid the volume is on, so that the two overlay in every
        program. By default both forms are the volume's affine, in scanner coordinates.
    """
    path = Path(path)
    data = volume.data.view(np.uint8) if volume.data.dtype == bool else volume.data
    header = _build_header(volume.with_data(data), geometry)
    header.set_slope_inter(scale, 0)
    header.set_intent("vector" if data.ndim == 5 else "none")
    with path.open("wb") as file:
        compress = path.suffix.lower() == ".gz"
        with igzip.IGzipFile("", "wb", 1, file, mtime=0) if compress else file as stream:
            header.write_to(stream)
            plane_count = max(1, CHUNK_BYTES // data[..., 0].nbytes)
            for start in range(0, data.shape[-1], plane_count):
                slab = data[..., start : start + plane_count].T
                stream.write(np.ascontiguousarray(slab, data.dtype.name).data.cast("B"))


def _build_header(volume: Volume, geometry: NiftiGeometry | None) -> nib.Nifti1Header:
    header = nib.Nifti1Header()
    header.set_data_dtype(volume.data.dtype)
    header.set_data_shape(volume.data.shape)
    write_geometry(header, geometry or build_geometry(volume.affine))
    return header


def _read_any_geometry(image: Any) -> NiftiGeometry:
    header, is_oriented = image.header, True
    affine = header.get_best_affine() if image.affine is None else image.affine
    if isinstance(image, nib.Nifti1Pair):
        if np.allclose(affine, header.get_best_affine(), atol=1e-4, equal_nan=True):
            return read_geometry(header)
        affine = np.diag([*[get_mm_per_unit(header)] * 3, 1]) @ affine  # changed in memory
    elif isinstance(image, nib.AnalyzeImage):
        matrix = image.file_map.get("mat")  # SPM keeps the orientation in a third file
        is_oriented = bool(matrix and matrix.filename and Path(matrix.filename).exists())
    elif isinstance(image, nib.MGHImage) and _is_file_proxy(image.dataobj):
        stored = read_mgh_header(cast("ArrayProxy", image.dataobj).file_like)
        is_oriented = stored["goodRASFlag"] > 0
        if not stored["goodRASFlag"] and (stored["delta"] > 0).all():  # nibabel resets it to 1 mm
            affine = affine @ np.diag([*stored["delta"], 1])
    return build_geometry(affine, SCANNER_CODE if is_oriented else 0)


def _is_file_proxy(data: Any) -> bool:
    return type(data) is nib.arrayproxy.ArrayProxy and isinstance(data.file_like, str)


def _read_voxels(proxy: Any) -> Array:
    if not _is_file_proxy(proxy):
        return np.asarray(proxy)
    if proxy.file_like.lower().endswith((".gz", ".mgz")):
        with igzip.open(proxy.file_like) as stream:
            stored = _read_array(stream, proxy)
            stream.read(CHUNK_BYTES)  # the CRC is checked at the end of the stream
    else:
        with nib.openers.ImageOpener(proxy.file_like) as opener:
            stored = _read_array(opener.fobj, proxy)
    return apply_scaling(stored, proxy.slope, proxy.inter)


def _read_array(stream: Any, proxy: Any) -> Array:
    """Fill the array chunk by chunk, so that there is never a second copy."""
    raw = np.empty(math.prod(map(int, proxy.shape)) * proxy.dtype.itemsize, np.uint8)
    stream.seek(proxy.offset)
    for start in range(0, raw.size, CHUNK_BYTES):
        chunk = raw[start : start + CHUNK_BYTES]
        if stream.readinto(chunk.data) != chunk.size:
            raise EOFError("the file ends before its last voxel")
    return raw.view(proxy.dtype).reshape(proxy.shape, order="F")
