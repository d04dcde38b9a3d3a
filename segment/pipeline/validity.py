"""Which rows and measures a scan cannot support, and why."""

import numpy as np

from segment.image.volume import Array
from segment.results import MEASURE_UNITS
from segment.segmentation.icv import IcvMaskResult
from segment.volumetry.coverage import MissingFractions
from segment.volumetry.measures import RATIO, RATIO_SPACES
from segment.volumetry.regions import ROWS

MAX_MISSING_ROW = 0.5  # with less, a row is kept, and what is missing widens its error
MAX_MISSING_MEASURE = 0.02  # about a structure's test-retest error
CUT_FRACTION = 0.005  # a region that loses more cannot be compared with another scan's


def find_invalid_rows(icv: IcvMaskResult, missing: MissingFractions) -> Array:
    """Mark the built-in rows that are `n/a`."""
    is_invalid = missing.rows > MAX_MISSING_ROW
    is_invalid[0] = False
    if not icv.registration.fits_atlas:
        is_invalid |= [scheme not in ("whole", "boxes") for scheme, _, _ in ROWS]
    return is_invalid


def find_invalid_measures(icv: IcvMaskResult, missing: MissingFractions) -> dict[str, str]:
    """Give the reason for each measure that is `n/a`."""
    by_row = {name: fraction for (_, name, _), fraction in zip(ROWS, missing.rows, strict=True)}
    fractions = missing.measures | {RATIO: max(by_row[name] for name in RATIO_SPACES)}
    reasons = {
        name: f"About {fraction:.0%} of it is outside the field of view or the mask."
        for name, fraction in fractions.items()
        if fraction > MAX_MISSING_MEASURE
    }
    if not icv.has_valid_icv:
        reasons["icv"] = "The mask is not the whole intracranial cavity."
    if not follows_skull(icv):
        reasons[RATIO] = "The mask does not follow the skull, so outer CSF is incomplete."
    if not icv.registration.fits_atlas:
        anatomical = MEASURE_UNITS.keys() - {"icv", "brain"}
        reasons |= dict.fromkeys(anatomical, "The atlas does not fit this image.")
    if not icv.has_valid_scale:
        reasons = dict.fromkeys(MEASURE_UNITS, "The header's voxel size is implausible.")
    return reasons


def follows_skull(icv: IcvMaskResult) -> bool:
    """Return whether the mask ends at the inner table wherever the scan shows it."""
    return icv.has_valid_icv or (icv.source == "automatic" and icv.surface is not None)


def list_cut_regions(missing: MissingFractions) -> list[str]:
    """List the rows and measures that the field of view cuts at all."""
    names = [*(name for _, name, _ in ROWS), *missing.measures]
    fractions = np.r_[missing.rows, list(missing.measures.values())]
    return [
        name for name, fraction in zip(names, fractions, strict=True) if fraction > CUT_FRACTION
    ]
