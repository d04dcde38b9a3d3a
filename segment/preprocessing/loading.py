"""Reading and validating one participant's input files."""

import os
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from segment.errors import Flag, InputError
from segment.image.volume import Array, Volume
from segment.io.image import compute_file_checksum
from segment.io.images import Image, ImageSource, read_image
from segment.io.names import format_input_label
from segment.io.region_names import read_region_names
from segment.io.tables import split_sheet
from segment.preprocessing.binarization import binarize_mask
from segment.preprocessing.inputs import ScanInputs
from segment.results import CONTRASTS
from segment.threads import map_in_threads

type Series = int | str | None
type OtherSource = ImageSource | tuple[ImageSource, Series]
type NamesSource = str | os.PathLike[str] | Mapping[int, str]

MAX_REGIONS = 5000  # the finest atlases have about 1,000; a scan given by mistake has more values
LABEL_TOLERANCE = 1e-3  # the error that a single-precision scale factor can give a label
MIN_MASK_OVERLAP = 0.5  # the fraction of a mask in the field of view; less implies another scan


@dataclass(frozen=True, eq=False)
class Overlay:
    """A mask or label image on the scan's grid."""

    volume: Volume
    is_resampled: bool
    flags: tuple[Flag, ...]


def load_inputs(
    image: ImageSource,
    mask: ImageSource | None = None,
    regions: ImageSource | None = None,
    region_names: NamesSource | None = None,
    *,
    lesion_mask: ImageSource | None = None,
    others: Sequence[OtherSource] = (),
    series: Series = None,
    contrast: str | None = None,
    name: str | None = None,
    mni: bool = False,
    atlas: ImageSource | None = None,
) -> ScanInputs:
    """Read and validate one participant's inputs, and bring masks and labels to the scan's grid.

    Parameters
    ----------
    image
        The scan.
    mask, lesion_mask
        The intracranial volume, and voxels to count as `other`; see `binarize_mask`.
    regions, region_names
        A label image, and a file or mapping that names its labels.
    others
        Further contrasts: each an image, or a DICOM directory and its series.
    series
        The number or UID of the scan's DICOM series.
    contrast
        One of CONTRASTS, or None to detect it.
    name
        The stem of the result. If it is given, no record or flag holds a path or a file name.
    mni
        Whether to normalize the maps to MNI space.
    atlas
        A label image in MNI space, instead of `regions`. It stays on its own grid.
    """
    if contrast not in (None, *CONTRASTS):
        raise InputError(f"The contrast {contrast!r} is not one of {', '.join(CONTRASTS)}.")
    if region_names is not None and regions is None and atlas is None:
        raise InputError("Region names were given without a label image. Add --regions or --atlas.")
    if regions is not None and atlas is not None:
        raise InputError("Both --regions and --atlas were given. Use one of them in each run.")
    other_sources = {f"with_{n}": other for n, other in enumerate(others, start=1)}
    sources = {"image": (image, series), "mask": mask, "regions": regions, "atlas": atlas}
    images = _read_images(sources | {"lesion_mask": lesion_mask, **other_sources}, name)
    scan, overlays, label_names = images["image"], {}, {}
    if mask is not None:
        overlays["mask"] = _load_mask(images["mask"], scan)
    if lesion_mask is not None:
        overlays["lesion_mask"] = _load_lesions(images["lesion_mask"], scan)
    atlas_volume = None
    if label_image := images.get("regions") or images.get("atlas"):
        label_data, labels = _load_labels(label_image)
        if atlas is None:
            overlays["regions"] = _move_to_scan_grid(label_data, label_image, scan)
            _check_overlap(overlays["regions"], label_image, scan)
        else:
            atlas_volume = Volume(label_data, label_image.display_affine)
        label_names = _name_labels(labels, region_names, label_image.label)

    records = {role: input_image.to_record() for role, input_image in images.items()}
    input_files = {role: tuple(map(Path.absolute, i.files)) for role, i in images.items()}
    if scan.geometry:
        records["image"]["geometry"] = scan.geometry
    for role, overlay in overlays.items():
        records[role]["resampled"] = overlay.is_resampled
    if isinstance(region_names, str | os.PathLike):
        path = split_sheet(region_names)[0].absolute()
        records["region_names"] = {"path": str(path), "sha256": compute_file_checksum(path)}
        input_files["region_names"] = (path,)
    if name is not None or scan.format == "dicom":  # such paths often hold the patient's name
        for record in records.values():
            record["path"] = None

    volumes = {role: overlay.volume for role, overlay in overlays.items()}
    other_images = [images[role] for role in other_sources]
    return ScanInputs(
        scan=scan.volume,
        name=scan.stem if name is None else name,
        label=scan.label,
        mask=volumes.get("mask"),
        regions=volumes.get("regions"),
        atlas=atlas_volume,
        region_names=label_names,
        lesions=volumes.get("lesion_mask"),
        others=tuple(ScanInputs(i.volume, label=i.label, tags=i.tags) for i in other_images),
        contrast=contrast,
        mni=mni,
        inputs=records,
        input_files=input_files,
        tags=scan.tags,
        flags=(
            *scan.flags,
            *(flag for overlay in overlays.values() for flag in overlay.flags),
            *(flag for image in other_images for flag in image.flags),
        ),
    )


def _read_images(sources: Mapping[str, OtherSource | None], name: str | None) -> dict[str, Image]:
    supplied = {role: source for role, source in sources.items() if source is not None}

    def read_role(role: str) -> Image:
        source = supplied[role]
        image, series = source if isinstance(source, tuple) else (source, None)
        label = None if name is None else format_input_label(role, name)
        option = "--with-series" if role.startswith("with") else "--series"
        return read_image(image, series, label=label, series_option=option)

    return dict(zip(supplied, map_in_threads(read_role, supplied), strict=True))


def _load_mask(image: Image, scan: Image) -> Overlay:
    remedy = "Omit --mask to estimate the intracranial mask."
    mask = binarize_mask(image.volume.data)
    if not mask.any():
        raise InputError(f"The mask {image.label} is empty: no voxel is above zero. {remedy}")
    overlay = _move_to_scan_grid(mask, image, scan)
    if overlay.is_resampled:
        overlap_ml = np.count_nonzero(overlay.volume.data) * scan.volume.voxel_ml
        overlap = overlap_ml / (np.count_nonzero(mask) * image.volume.voxel_ml)
        if overlap < MIN_MASK_OVERLAP:
            raise InputError(
                f"The mask {image.label} misses the image: {overlap:.0%} of it overlaps "
                f"{scan.label} (minimum {MIN_MASK_OVERLAP:.0%}). Is it from another scan? {remedy}"
            )
    return overlay


def _load_lesions(image: Image, scan: Image) -> Overlay:
    """An empty lesion mask is valid: the participant has no lesions."""
    mask = binarize_mask(image.volume.data, is_sparse=True)
    overlay = _move_to_scan_grid(mask, image, scan)
    if mask.any():
        _check_overlap(overlay, image, scan)
    return overlay


def _load_labels(image: Image) -> tuple[Array, list[int]]:
    """Return a label image's voxels in the smallest integer type, and its labels."""
    data = _convert_to_labels(image)
    flat = data.ravel(order="K")
    is_start = flat[1:] != flat[:-1]
    later_starts = flat[1:][is_start]
    run_starts = np.append(later_starts, flat[0])  # far fewer values to sort
    labels = [label for label in np.unique(run_starts).tolist() if label]
    if not labels:
        raise InputError(f"The label image {image.label} is empty. Check the file.")
    if len(labels) > MAX_REGIONS:
        raise InputError(
            f"{image.label} has {len(labels):,} different values, and the limit is "
            f"{MAX_REGIONS:,} regions. Is it a scan? Give a label image."
        )
    return data.astype(np.min_scalar_type(labels[-1]), copy=False), labels


def _convert_to_labels(image: Image) -> Array:
    data = image.volume.data
    if data.dtype.kind == "f":
        data = np.where(np.isnan(data), 0, data)  # SPM marks "no region" with NaN
        rounded = np.rint(data)
        if not np.isfinite(data).all() or np.abs(data - rounded).max() > LABEL_TOLERANCE:
            raise InputError(
                f"The label image {image.label} holds values that are not whole numbers. If it "
                "was resampled, do that again with nearest-neighbour interpolation."
            )
        data = rounded
    if data.min() < 0 or float(data.max()) >= 2**32:
        raise InputError(
            f"The label image {image.label} has values from {data.min():g} to {data.max():g}. "
            "Number the regions from 1, with 0 for no region."
        )
    return data.astype(np.uint32) if data.dtype.kind == "f" else data


def _check_overlap(overlay: Overlay, image: Image, scan: Image) -> None:
    if not overlay.volume.data.any():
        raise InputError(
            f"{image.label} misses the image: none of it overlaps {scan.label}. "
            "Is it from another scan? Register it to this one first."
        )


def _move_to_scan_grid(data: Array, image: Image, scan: Image) -> Overlay:
    """Bring `data`, which is on the grid of `image`, to the scan's. A lossy step is flagged."""
    source, grid = _get_world_grids(image, scan)
    volume, flags = source.with_data(data), image.flags
    if volume.has_same_grid(grid):
        return Overlay(scan.volume.with_data(data), False, ())
    if not (image.is_oriented and scan.is_oriented) and volume.shape == grid.shape:
        message = (
            f"{image.label} was matched to {scan.label} voxel by voxel. Check their alignment."
        )
        flags = (*flags, Flag("matched_by_voxel", message))
    elif (reoriented := volume.reorient(grid.affine)).has_same_grid(grid):
        data = reoriented.data
    else:
        data = volume.resample(grid).data
        message = (
            f"{image.label} is on another grid than {scan.label}, and was resampled through "
            "world coordinates. Check their alignment."
        )
        flags = (*flags, Flag("resampled", message))
    data = np.asarray(data, order="F" if grid.data.flags.fnc else "C")
    return Overlay(scan.volume.with_data(data), True, flags)


def _get_world_grids(image: Image, scan: Image) -> tuple[Volume, Volume]:
    """Return the two volumes in a world space that they share.

    If the scan's sform is a template's, an image made from the scan carries that sform, often
    without the qform. An image made before the registration is still in scanner coordinates.
    """
    own, grid = (Volume(i.volume.data, i.display_affine) for i in (image, scan))
    sform_code = image.geometry["sform_code"] if image.geometry else 0
    shares_template = scan.geometry and sform_code >= scan.geometry["sform_code"]
    if image.volume.reorient(scan.volume.affine).has_same_grid(scan.volume):
        return image.volume, scan.volume
    if shares_template or own.reorient(grid.affine).has_same_grid(grid):
        return own, grid
    return own, scan.volume


def _name_labels(labels: list[int], source: NamesSource | None, image_label: str) -> dict[int, str]:
    """Return a unique name for each label. Labels that would share one get their number added."""
    supplied = read_region_names(Path(source)) if isinstance(source, str | os.PathLike) else source
    if supplied is not None and not any(label in supplied for label in labels):
        raise InputError(
            f"{'region_names' if supplied is source else source} names none of the labels in "
            f"{image_label}, which run from {labels[0]} to {labels[-1]}. Is it for another atlas?"
        )
    names = {label: str((supplied or {}).get(label) or f"label_{label}") for label in labels}
    while len(counts := Counter(names.values())) < len(names):
        names = {k: f"{name}_{k}" if counts[name] > 1 else name for k, name in names.items()}
    return names
