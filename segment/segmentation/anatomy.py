"""The segmentation at 2 mm, which drives registration and parcellation in any contrast."""

from dataclasses import dataclass

from segment.image.volume import Array, Volume


@dataclass(frozen=True, eq=False)
class CoarseAnatomy:
    """Isotropic 2 mm maps whose axes are parallel to those of the preprocessed scan."""

    labels: Volume  # uint8, numbered as STRUCTURE_LABELS; 0 outside the intracranial mask
    # float32 in 0 to 1: "csf", "gm", "wm" (with lesions), "ventricles", "wmh" and "icv".
    fractions: dict[str, Array]
    atlas_to_scan: Array  # 4 x 4, from the atlas's frame (ICBM 2009a) to the scan's world
