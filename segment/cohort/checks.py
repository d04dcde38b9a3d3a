"""Statistics over the scans of one protocol: quality outliers, and pooled intensities."""

from collections import defaultdict
from collections.abc import Collection, Mapping

import numpy as np

from segment.errors import Flag

MIN_SCAN_COUNT = 8  # with fewer, the spread within a protocol is too uncertain
OUTLIER_Z = 5.0  # robust SDs of the logarithm: under one false positive in a million, if normal
MIN_LOG_SD = 0.05  # so that an outlier differs from the median by at least about a quarter
MAD_TO_SD = 1.4826  # for a normal distribution
# By key of `Result.quality`: the flag's code, the metric's name, and whether the test is two-sided.
CHECKS = {
    "contrast": ("cohort_contrast", "tissue contrast", True),
    "noise": ("cohort_noise", "noise", False),
    "matusita": ("cohort_fit", "misfit of the model", False),
}


def flag_outliers(
    protocols: Mapping[str, str],
    quality: Mapping[str, Mapping[str, float]],
    excluded: Collection[str] = (),
) -> dict[str, list[Flag]]:
    """Flag the scans whose quality metrics are outliers within their protocol.

    Parameters
    ----------
    protocols, quality
        By scan ID: the label of the acquisition, and `Result.quality`.
    excluded
        IDs of the scans that do not count towards the median and spread.

    Returns
    -------
    The flags by scan ID.
    """
    flags = defaultdict(list)
    for group in _group_by_protocol(protocols):
        for key, (code, metric_name, is_two_sided) in CHECKS.items():
            values = {s: quality[s][key] for s in group if 0 < quality[s].get(key, 0) < np.inf}
            reference = np.log([value for s, value in values.items() if s not in excluded])
            if len(reference) < MIN_SCAN_COUNT:
                continue
            median = np.median(reference)
            sd = max(MAD_TO_SD * np.median(np.abs(reference - median)), MIN_LOG_SD)
            for scan_id, value in values.items():
                z = (np.log(value) - median) / sd
                if (abs(z) if is_two_sided else z) > OUTLIER_Z:
                    message = (
                        f"The {metric_name} is {value:.3g}, where this protocol's median is "
                        f"{np.exp(median):.3g}. Inspect the scan."
                    )
                    flags[scan_id].append(Flag(code, message))
    return dict(flags)


def pool_intensities(
    protocols: Mapping[str, str],
    intensities: Mapping[str, Mapping[str, float]],
    excluded: Collection[str] = (),
) -> dict[str, dict[str, float]]:
    """Return, by scan ID, the median tissue intensities of the scan's protocol.

    `intensities` holds each scan's tissue means relative to white matter. The other parameters
    are those of `flag_outliers`.
    """
    pooled: dict[str, dict[str, float]] = {}
    for group in _group_by_protocol(protocols):
        included = [intensities[s] for s in [s for s in group if s not in excluded] or group]
        median = {tissue: float(np.median([i[tissue] for i in included])) for tissue in included[0]}
        pooled |= dict.fromkeys(group, median)
    return pooled


def _group_by_protocol(protocols: Mapping[str, str]) -> list[list[str]]:
    groups = defaultdict(list)
    for scan_id, protocol in protocols.items():
        groups[protocol].append(scan_id)
    return list(groups.values())
