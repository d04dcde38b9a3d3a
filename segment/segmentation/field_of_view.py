"""The part of space that a scan shows: its grid, without zero padding and erased regions."""

from dataclasses import dataclass
from functools import cache

import numpy as np
lazy from scipy import ndimage

from segment.image.volume import Array, Volume, apply_affine, find_bounding_box
from segment.preprocessing.intensity import PreprocessedScan
from segment.registration.atlas import (
    CENTRE_MM,
    EVERY_SECOND_VOXEL,
    get_atlas_icv_mask,
    get_atlas_icv_points,
    get_probability_map,
)
from segment.registration.head import AtlasRegistration

MAX_BLANK_INTENSITY = 0.01  # relative to the brain; under the noise floor of any scan tried
DEPTH_SD_MM = 6.0  # of the Gaussian that turns the atlas's mask into a measure of depth
# Values of that smoothed mask, about 5 and 10 mm deep. Bone that a scanner has thresholded to zero
# stays above the first, and the background of a skull-stripped scan above the second.
MIN_DEPTH = {False: 0.78, True: 0.95}
# Of the ICV, at that depth. The widest sulci of stripped OASIS scans reach 0.002.
MIN_ERASED_FRACTION = {False: 0.001, True: 0.004}
GROWTH_MM = {False: 30.0, True: 10.0}  # how far an erased region is followed out from that depth
MAX_BLANK_VENTRICLE_FRACTION = 0.3  # with more, CSF itself is stored as zero


@dataclass(frozen=True, eq=False)
class FieldOfView:
    """Where a scan holds data."""

    scan: Volume
    box: tuple[slice, ...]  # of the scan, without the slices of zeros that pad it
    erased: Volume | None = None  # a mask of about 2 mm: zeroed regions that reach into the brain

    def contains(self, points_mm: Array) -> Array:
        """Return whether each world point, shaped (3, ...), was observed."""
        cropped = self.scan.crop(self.box)
        in_fov = cropped.contains_indices(apply_affine(np.linalg.inv(cropped.affine), points_mm))
        return in_fov if self.erased is None else in_fov & (self.erased.sample(points_mm) < 0.5)


def find_field_of_view(
    preprocessed: PreprocessedScan, registration: AtlasRegistration, lesion_mask: Array | None
) -> FieldOfView:
    """Find the padding of a scan, and any region of the brain that defacing or editing erased.

    Parameters
    ----------
    preprocessed : PreprocessedScan
    registration : AtlasRegistration
    lesion_mask : bool array of the scan's shape, or None
        Zeros within it are not taken as erased.
    """
    scan, is_stripped = preprocessed.scan, registration.is_skull_stripped
    whole_grid = tuple(slice(0, size) for size in scan.shape)
    fov = FieldOfView(scan, whole_grid if is_stripped else find_bounding_box(scan.data > 0))
    reference = registration.intensities.compute_reference_intensity(CENTRE_MM)
    threshold = np.float32(MAX_BLANK_INTENSITY * reference)
    depths, ventricle_probabilities, is_near_ventricle = get_point_properties()
    points_mm = apply_affine(registration.atlas_to_scan, get_atlas_icv_points())
    is_blank = (scan.sample(points_mm) <= threshold) & fov.contains(points_mm)
    is_seed = is_blank & (depths > MIN_DEPTH[is_stripped])
    if is_blank[ventricle_probabilities > 0.5].mean() > MAX_BLANK_VENTRICLE_FRACTION:
        is_seed &= ~is_near_ventricle
    if is_seed.mean() < MIN_ERASED_FRACTION[is_stripped]:
        return fov

    factors = scan.get_block_factors(2)
    has_data = scan.data > threshold
    if lesion_mask is not None:
        has_data |= lesion_mask
    if preprocessed.nonfinite_mask is not None:  # enclosed NaN is reported as `nan_voxels`
        has_data |= preprocessed.nonfinite_mask & ndimage.binary_fill_holes(has_data)
    coarse = scan.with_data(has_data).average_blocks(factors)
    # An opening removes sulci and noise that were clipped to zero.
    blank = ndimage.grey_opening(coarse.data < 0.5, 3)
    seed_index = np.rint(apply_affine(np.linalg.inv(coarse.affine), points_mm[:, is_seed]))
    seeds = np.zeros(coarse.shape, bool)
    seeds.flat[np.ravel_multi_index(tuple(seed_index.astype(int)), seeds.shape, mode="clip")] = True
    seeds &= blank
    if seeds.sum() < MIN_ERASED_FRACTION[is_stripped] * len(is_seed):
        return fov
    iterations = round(GROWTH_MM[is_stripped] / coarse.spacing_mm.min())
    erased = ndimage.binary_dilation(seeds, np.ones((3, 3, 3)), iterations, mask=blank)
    return FieldOfView(scan, fov.box, coarse.with_data(erased))


@cache
def get_point_properties() -> tuple[Array, Array, Array]:
    """Return the depth, ventricle probability and ventricle proximity of the atlas's ICV points."""
    mask = get_atlas_icv_mask().crop(EVERY_SECOND_VOXEL)
    lateral, reach = (
        get_probability_map(name, stride=2).data[mask.data]
        for name in ("lateral", "ventricle_reach")
    )
    return mask.smooth(DEPTH_SD_MM).data[mask.data], lateral, reach > 0.5
