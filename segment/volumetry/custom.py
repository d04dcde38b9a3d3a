"""The user's own regions."""

import numpy as np

from segment.errors import Flag
from segment.image.volume import Array, Volume
from segment.segmentation.voxels import MaskedVoxels

MAX_OUTSIDE_FRACTION = 0.04  # a brain atlas that fits has under 1% of its volume outside the ICV
WHOLE_HEAD_COVERAGE = 0.985  # of the ICV: labels that fill it are a map of the head, or slabs


def index_custom_regions(regions: Volume, label_numbers: list[int], voxels: MaskedVoxels) -> Array:
    """Give each voxel the index of its label in `label_numbers`, or their count if it has none."""
    numbers, values = np.array(label_numbers), voxels.crop(regions).take(voxels.indices)
    order = np.argsort(numbers)
    indices = order[np.clip(np.searchsorted(numbers, values, sorter=order), 0, len(order) - 1)]
    return np.where(numbers[indices] == values, indices, len(numbers)).astype(np.int16)


def check_custom_regions(regions: Volume, inside_count: float, mask_count: int) -> list[Flag]:
    """Flag regions that were drawn on another head, and so extend beyond this one's ICV."""
    outside = 1 - inside_count / max(int(np.count_nonzero(regions.data)), 1)
    if outside <= MAX_OUTSIDE_FRACTION or inside_count > WHOLE_HEAD_COVERAGE * mask_count:
        return []
    message = (
        f"{outside:.0%} of the custom regions lies outside the intracranial mask, and is not "
        "measured. Give labels in MNI space with --atlas, and register others to this scan first."
    )
    return [Flag("regions_misfit", message)]
