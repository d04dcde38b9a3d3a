"""The intracranial mask, and which of a scan's measures it leaves valid."""

from dataclasses import dataclass, replace

import numpy as np
lazy from scipy import ndimage

from segment.errors import Flag, InputError
from segment.image.volume import Array, Volume, apply_affine, find_bounding_box, upsample
from segment.preprocessing.inputs import ScanInputs
from segment.preprocessing.intensity import PreprocessedScan, format_voxel_size
from segment.registration.atlas import CENTRE_MM, get_atlas_icv_points
from segment.registration.geometry import check_geometry
from segment.registration.head import (
    MIN_SIGNAL,
    AtlasRegistration,
    fit_extent_affine,
    register_to_atlas,
    update_registration,
)
from segment.results import MaskSource
from segment.segmentation.field_of_view import FieldOfView, find_field_of_view
from segment.segmentation.surface import Surface, cast_rays, find_surface, rasterise_surface
from segment.segmentation.user_mask import (
    NO_ICV,
    build_mask_flags,
    compute_mask_overlap,
    validate_mask_contents,
)

# Fractions of the ICV outside the field of view. One that ends at the foramen magnum loses 0.003.
MAX_MISSING_FOR_ICV = 0.01
MAX_MISSING_FOR_SHAPE = 0.15  # with more, the head's proportions are poorly determined
MAX_MISSING = 0.6
MAX_ROTATION_DEGREES = 55.0  # a head coil leaves no room for more
ATLAS_POINT_ML = 0.064
ERASED_REFIT_COUNT = 2

SKULL_STRIPPED_FLAG = Flag(
    "skull_stripped",
    "The image is already skull-stripped. Stripping removes the CSF around the brain, so outer "
    f"CSF is too low; the ventricles are hardly affected. {NO_ICV} Use the unstripped scan.",
)
SKULL_NOT_FOUND_FLAG = Flag(
    "poor_registration",
    "The skull was not found, so the mask could not be checked against it. If the mask is tight, "
    f"outer CSF is too low. {NO_ICV}",
)
WRONG_ORIENTATION_FLAG = Flag(
    "wrong_orientation",
    "By its header the head lies on its side or upside down, so the header is wrong. The volumes "
    "hold, but left and right cannot be known and may be swapped.",
)


@dataclass(frozen=True, eq=False)
class IcvMaskResult:
    """The mask within which tissues are measured."""

    registration: AtlasRegistration
    mask: Array  # bool, on the preprocessed scan's grid
    source: MaskSource
    surface: Surface | None  # None if the skull was not found
    # (3, n): those of `get_atlas_icv_points` that are outside the field of view, erased, or
    # left out by a mask that does not match the head.
    missing_points_mm: Array
    has_valid_icv: bool  # if False, the mask's volume is not the ICV
    flags: tuple[Flag, ...]  # including those of preprocessing
    has_valid_scale: bool = True  # if False, no volume or length is valid, but fractions are


def compute_icv_mask(inputs: ScanInputs, preprocessed: PreprocessedScan) -> IcvMaskResult:
    """Register the atlas, then find the intracranial mask or check the user's.

    Parameters
    ----------
    inputs : ScanInputs
        Gives any mask, lesion mask and contrast.
    preprocessed : PreprocessedScan
        Of `inputs.scan`.

    Raises
    ------
    InputError
        If the scan is not a head or shows too little of one, or the mask is not in it.
    """
    user_mask = _get_canonical_data(inputs.mask)
    if user_mask is not None:
        validate_mask_contents(preprocessed.foreground.data[user_mask], inputs.label)
    registration = register_to_atlas(preprocessed.foreground, inputs.contrast, user_mask)
    if registration.fits_atlas:
        return _build_result(inputs, preprocessed, registration)
    if user_mask is None:
        raise InputError(_describe_failed_registration(inputs.label, preprocessed, registration))
    registration = replace(registration, contrast=inputs.contrast or "t1")
    return _build_unregistered_result(preprocessed, registration, user_mask)


def refit_icv_mask(
    inputs: ScanInputs, preprocessed: PreprocessedScan, previous: IcvMaskResult, contrast: str
) -> IcvMaskResult:
    """Repeat `compute_icv_mask` for another `contrast`, from the pose in `previous`."""
    registration = replace(previous.registration, contrast=contrast)
    if previous.surface is None and previous.source == "supplied":
        return replace(previous, registration=registration)
    registration = update_registration(preprocessed.foreground, registration, contrast)
    return _build_result(replace(inputs, contrast=contrast), preprocessed, registration)


def _get_canonical_data(mask: Volume | None) -> Array | None:
    return None if mask is None else mask.to_canonical().data


def _build_result(
    inputs: ScanInputs, preprocessed: PreprocessedScan, registration: AtlasRegistration
) -> IcvMaskResult:
    scan, mask = preprocessed.foreground, _get_canonical_data(inputs.mask)
    fov, registration = _register_around_erased_regions(inputs, preprocessed, registration)
    atlas_to_scan = registration.atlas_to_scan
    points_mm = apply_affine(atlas_to_scan, get_atlas_icv_points())
    is_missing = ~fov.contains(points_mm)
    missing_fraction = float(is_missing.mean())
    flags = [*preprocessed.flags, *_check_coverage(missing_fraction, fov, inputs.label)]
    source: MaskSource
    if registration.is_skull_stripped:
        source, surface = "stripped", None
        threshold = MIN_SIGNAL * registration.intensities.compute_reference_intensity(CENTRE_MM)
        has_skull = mask is not None and (scan.data[~mask] > threshold).mean() > 0.2
        flags.append(SKULL_NOT_FOUND_FLAG if has_skull else SKULL_STRIPPED_FLAG)
        mask = _extract_stripped_mask(scan, threshold) if mask is None else mask
        icv_ml = len(is_missing) * ATLAS_POINT_ML * abs(np.linalg.det(atlas_to_scan))
    else:
        source = "automatic"
        rays = cast_rays(scan, atlas_to_scan, registration.intensities, fov)
        surface = find_surface(rays, atlas_to_scan, registration.contrast, 4 if mask is None else 2)
        icv_ml = surface.volume_ml
        if mask is None:
            mask = np.zeros(scan.shape, bool)
            mask[fov.box] = rasterise_surface(surface.distance, scan.crop(fov.box))
        else:
            overlap = compute_mask_overlap(scan.with_data(mask), surface, fov)
            flags += build_mask_flags(overlap, inputs.label)
            if any(flag.code == "mask_mismatch" for flag in flags):
                is_missing |= scan.with_data(mask).sample(points_mm) < 0.5
    if fov.erased is not None:
        near_erased = upsample(fov.erased, scan)
        mask = mask & (near_erased < 0.9) & ((near_erased == 0) | (scan.data > 0))
    has_known_shape = missing_fraction < MAX_MISSING_FOR_SHAPE
    geometry_flag = check_geometry(scan, icv_ml, atlas_to_scan if has_known_shape else None)
    flags += filter(None, [geometry_flag])
    is_rotated = registration.fit.rotation_degrees > MAX_ROTATION_DEGREES
    return IcvMaskResult(
        registration=registration,
        mask=mask,
        source=source if inputs.mask is None else "supplied",
        surface=surface,
        missing_points_mm=get_atlas_icv_points()[:, is_missing],
        has_valid_icv=not flags,
        flags=(*flags, WRONG_ORIENTATION_FLAG) if is_rotated else tuple(flags),
        has_valid_scale=geometry_flag is None,
    )


def _register_around_erased_regions(
    inputs: ScanInputs, preprocessed: PreprocessedScan, registration: AtlasRegistration
) -> tuple[FieldOfView, AtlasRegistration]:
    """The atlas shrinks away from an erased region until that region is excluded from the fit."""
    lesion_mask = _get_canonical_data(inputs.lesions)
    fov = find_field_of_view(preprocessed, registration, lesion_mask)
    for _ in range(ERASED_REFIT_COUNT):
        if fov.erased is None:
            break
        contrast = inputs.contrast or registration.intensities.guess_contrast()
        registration = update_registration(
            preprocessed.foreground, registration, contrast, fov.erased
        )
        fov = find_field_of_view(preprocessed, registration, lesion_mask)
    return fov, registration


def _check_coverage(missing_fraction: float, fov: FieldOfView, label: str) -> list[Flag]:
    if missing_fraction > MAX_MISSING:
        raise InputError(
            f"{label} shows only {1 - missing_fraction:.0%} of the intracranial volume (minimum "
            f"{1 - MAX_MISSING:.0%}) at its voxel size of {format_voxel_size(fov.scan)}. Use a "
            "series that covers the head."
        )
    if missing_fraction <= MAX_MISSING_FOR_ICV:
        return []
    cause = "outside the field of view" if fov.erased is None else "erased, as by defacing"
    message = (
        f"About {missing_fraction:.0%} of the intracranial volume is {cause}, so CSF and brain "
        f"are too low in the regions concerned. {NO_ICV}"
    )
    return [Flag("cut_view", message)]


def _describe_failed_registration(
    label: str, preprocessed: PreprocessedScan, registration: AtlasRegistration
) -> str:
    coarse = preprocessed.foreground.downsample(2)
    is_object = coarse.data >= coarse.data.mean()
    extent_mm = np.array(coarse.crop(find_bounding_box(is_object)).shape) * coarse.spacing_mm
    return " ".join(
        [
            f"{label} does not look like an MR scan of a head (its correlation with the atlas is "
            f"{max(registration.fit.correlation, 0):.2f}). Is it a CT, a phantom or another part "
            f"of the body? Its voxel size, {format_voxel_size(preprocessed.scan)}, gives the "
            f"object a size of {' x '.join(f'{mm:.0f}' for mm in extent_mm)} mm, and an adult "
            "head is about 160 mm wide: correct the header if that is wrong. Otherwise, if it is "
            "a head, give its intracranial mask with --mask.",
            *(flag.message for flag in preprocessed.flags),
        ]
    )


def _build_unregistered_result(
    preprocessed: PreprocessedScan, registration: AtlasRegistration, mask: Array
) -> IcvMaskResult:
    scan = preprocessed.scan
    unregistered_flag = Flag(
        "poor_registration",
        "The atlas does not fit this image. The boxes follow the scanner's axes and the mask's "
        "extent, anatomical regions are n/a, and the mask is not checked.",
    )
    geometry_flag = check_geometry(scan, np.count_nonzero(mask) * scan.voxel_ml, None)
    invalidating_flags = (*preprocessed.flags, *filter(None, [geometry_flag]))
    affine = fit_extent_affine(scan.with_data(mask))
    fit = replace(registration.fit, atlas_to_scan=affine, correlation=0)
    return IcvMaskResult(
        registration=replace(registration, fit=fit),
        mask=mask,
        source="supplied",
        surface=None,
        missing_points_mm=np.empty((3, 0)),
        has_valid_icv=not invalidating_flags,
        flags=(unregistered_flag, *invalidating_flags),
        has_valid_scale=geometry_flag is None,
    )


def _extract_stripped_mask(scan: Volume, min_signal: Array) -> Array:
    """Return the non-zero voxels or, if the background is not zero, those above `min_signal`."""
    mask, is_signal = scan.data > 0, scan.data > min_signal
    if np.count_nonzero(mask) > 1.15 * np.count_nonzero(is_signal):
        labels, _ = ndimage.label(is_signal)
        mask = labels == 1 + np.bincount(labels[is_signal] - 1).argmax()
    box = find_bounding_box(mask)
    mask[box] = ndimage.binary_fill_holes(mask[box])  # CSF can be as dark as the background
    return mask
