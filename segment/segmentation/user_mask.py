"""Checks of a user's intracranial mask against the scan and its inner table."""

from dataclasses import dataclass

import numpy as np

from segment.errors import Flag, InputError
from segment.image.volume import Array, Volume, apply_affine
from segment.segmentation.field_of_view import FieldOfView
from segment.segmentation.surface import MAX_DISTANCE_MM, Surface

MIN_MASK_VOXELS = 200
# The mask's volume over the ICV. One inside the dura has 0.96, and a brain mask under 0.92.
MIN_VOLUME_RATIO = 0.3
TIGHT_VOLUME_RATIO = 0.93
LOOSE_VOLUME_RATIO = 1.12
MARGIN_MM = 4.0  # masks from other tools stay this close to the surface almost everywhere
GAP_SD_MM = 3.0  # the mask is smoothed by this much, which fills the sulci of a brain mask
MAX_GAP_COVERAGE = 0.25  # where less of the smoothed mask remains, it has a gap
# The limit on leaks plus gaps, as a fraction of the ICV. On IXI heads, DLMUSE's masks reach 0.003
# and those of other participants exceed 0.029. Within this range it is a multiple of the volume's
# error: a uniformly tight or loose mask has up to 0.11 of it, and a cut or a leak over 0.3.
MISMATCH_LIMIT_RANGE = (0.012, 0.025)
MISMATCH_PER_VOLUME_ERROR = 0.18
REMEDY = "Leave out --mask to find the intracranial mask automatically."
NO_ICV = "The ICV and percent_icv are n/a."


@dataclass(frozen=True)
class MaskOverlap:
    """How a mask agrees with the surface. All are fractions of the ICV in the field of view."""

    volume_ratio: float
    leak_fraction: float  # in the mask, and over MARGIN_MM outside the surface
    gap_fraction: float  # in a gap of the mask, and over MARGIN_MM inside the surface


def validate_mask_contents(values: Array, label: str) -> None:
    """Raise InputError if `values`, the scan's voxels in the mask, hold no usable signal."""
    signal = values[values > 0]
    if len(signal) < max(MIN_MASK_VOXELS, len(values) / 2):
        raise InputError(
            f"The mask holds little or none of {label}. Is it from another scan? {REMEDY}"
        )
    if signal.min() == signal.max():
        raise InputError(f"{label} is constant within the mask. Is it a mask itself?")


def compute_mask_overlap(mask: Volume, surface: Surface, fov: FieldOfView) -> MaskOverlap:
    """Compare a mask on the scan's grid with the inner table, on a grid of about 4 mm."""
    coarse = mask.downsample(2)
    strides = tuple(slice(None, None, n) for n in coarse.get_block_factors(4))
    sparse, coverage = coarse.crop(strides), coarse.smooth(GAP_SD_MM).data[strides]
    points_mm = apply_affine(sparse.affine, np.indices(sparse.shape, np.float32))
    distance_mm = surface.distance.sample(points_mm, outside=MAX_DISTANCE_MM)
    in_fov = fov.contains(points_mm)
    icv_count = max(int(np.count_nonzero((distance_mm < 0) & in_fov)), 1)
    is_gap = (distance_mm < -MARGIN_MM) & (coverage < MAX_GAP_COVERAGE)
    return MaskOverlap(
        volume_ratio=float(sparse.data[in_fov].sum() / icv_count),
        leak_fraction=float(sparse.data[(distance_mm > MARGIN_MM) & in_fov].sum() / icv_count),
        gap_fraction=float(np.count_nonzero(is_gap & in_fov)) / icv_count,
    )


def build_mask_flags(overlap: MaskOverlap, label: str) -> list[Flag]:
    """Return the flags of a mask that is not the intracranial mask of the scan `label`.

    Raises
    ------
    InputError
        If the mask covers too little of the ICV to estimate the tissues' intensities.
    """
    ratio = overlap.volume_ratio
    if ratio < MIN_VOLUME_RATIO:
        raise InputError(
            f"The mask covers {ratio:.0%} of the intracranial volume of {label} (minimum "
            f"{MIN_VOLUME_RATIO:.0%}). Is it from another scan? {REMEDY} To measure a part of the "
            "head, give it with --regions."
        )
    messages = {}
    limit = np.clip(MISMATCH_PER_VOLUME_ERROR * abs(ratio - 1), *MISMATCH_LIMIT_RANGE)
    if overlap.leak_fraction + overlap.gap_fraction > limit:
        messages["mask_mismatch"] = (
            f"The mask does not match this head: {overlap.leak_fraction:.1%} of the ICV lies well "
            f"outside the skull, and {overlap.gap_fraction:.1%} well inside it is left out. It "
            "leaks, is cut, or belongs to another scan, so the volumes within it are wrong."
        )
    if ratio < TIGHT_VOLUME_RATIO:
        messages["tight_mask"] = (
            f"The mask is tighter than the skull: it holds {ratio:.0%} of the ICV. It excludes "
            "outer CSF, which is therefore too low."
        )
    if ratio > LOOSE_VOLUME_RATIO:
        messages["loose_mask"] = (
            f"The mask is {ratio - 1:.0%} larger than the ICV. Bone and scalp within it can count "
            "as CSF or brain."
        )
    return [Flag(code, f"{message} {NO_ICV} {REMEDY}") for code, message in messages.items()]
