"""The scalar volumes of a scan, and the ratio of two CSF spaces, each with its errors."""

from collections.abc import Mapping

import numpy as np

from segment.image.volume import Array
from segment.results import CSF_SPACES, MEASURE_UNITS, TISSUES, Covariance, Measure
from segment.segmentation.classes import CSF, GM, WM
from segment.volumetry.error_sources import VOLUME_MEASURES, ErrorPatterns
from segment.volumetry.regions import get_rows

RATIO = "sylvian_convexity_ratio"
RATIO_SPACES = ("sylvian_left", "sylvian_right", "high_convexity")


def compute_volume_measures(
    patterns: ErrorPatterns, scales: tuple[Array, Array], lesion_contrast: str
) -> list[Measure]:
    """Compute each of `VOLUME_MEASURES`.

    Parameters
    ----------
    scales
        Of the sources of the total error, and of the rescan error.
    lesion_contrast
        The contrast from which lesions were segmented.
    """
    variances = patterns.compute_measure_variances()
    se, se_rescan = (np.sqrt(scale**2 @ variances).tolist() for scale in scales)
    values = get_measure_values(patterns).tolist()
    notes = {"wmh": "White-matter hypointensities, from T1." if lesion_contrast == "t1" else ""}
    return [
        Measure(name, value, error, rescan_error, MEASURE_UNITS[name], notes.get(name, ""))
        for name, value, error, rescan_error in zip(
            VOLUME_MEASURES, values, se, se_rescan, strict=True
        )
    ]


def get_measure_values(patterns: ErrorPatterns) -> Array:
    """Get the volumes of `VOLUME_MEASURES`, in ml."""
    whole = {"icv": patterns.tissue_ml.sum(), "brain": patterns.tissue_ml[[GM, WM]].sum()}
    volumes = patterns.structures.volume_ml | whole
    return np.array([volumes[name] for name in VOLUME_MEASURES])


def compute_sylvian_ratio(volume_ml: Array, total: Covariance, rescan: Covariance) -> Measure:
    """Compute Sylvian over high-convexity CSF, with its errors by the delta method."""
    rows = np.array(get_rows("csf_spaces"))[[CSF_SPACES.index(name) for name in RATIO_SPACES]]
    left, right, convexity = volume_ml[rows, CSF]
    if not convexity > 0:
        return Measure(
            RATIO,
            np.nan,
            np.nan,
            np.nan,
            MEASURE_UNITS[RATIO],
            "No CSF was measured at the high convexity.",
        )
    ratio = (left + right) / convexity
    gradient, flat = np.array([1, 1, -ratio]) / convexity, len(TISSUES) * rows + CSF
    se, se_rescan = (
        float(
            np.sqrt(
                gradient @ c.local[0][np.ix_(flat, flat)] @ gradient
                + np.sum((gradient @ c.shared[rows, CSF]) ** 2)
            )
        )
        for c in (total, rescan)
    )
    return Measure(RATIO, float(ratio), se, se_rescan, MEASURE_UNITS[RATIO])


def collect_measures(measures: list[Measure], invalid: Mapping[str, str]) -> tuple[Measure, ...]:
    """Put the measures in order, with NaN for each that `invalid` gives a reason against."""
    by_name = {measure.name: measure for measure in measures}
    by_name |= {
        name: Measure(name, np.nan, np.nan, np.nan, MEASURE_UNITS[name], reason)
        for name, reason in invalid.items()
    }
    return tuple(by_name[name] for name in MEASURE_UNITS if name in by_name)
