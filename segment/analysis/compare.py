"""The test of change between two results of one participant."""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from segment.analysis.change import (
    CAVEAT,
    Quantity,
    collect_flags,
    compute_adjusted_p_values,
    compute_z_scores,
    tabulate_visits,
)
from segment.analysis.protocol import list_protocol_differences
from segment.analysis.significance import ALPHA
from segment.errors import Flag, InputError
from segment.image.volume import Array
from segment.results import Result

# An adult's ICV does not change. A relative difference is flagged above the larger limit, and above
# the smaller one if it is also this many errors: 1% of the ICV is 7% of a thin CSF.
MIN_ICV_CHANGE, MAX_ICV_CHANGE, ICV_CHANGE_Z = 0.002, 0.01, 3.0
# The ICVs of two people differ by about 14% in volume and 8 mm in each dimension; those of one
# person by under 1%, and by about a voxel.
MAX_ICV_LOG_RATIO = 0.05
MAX_HEAD_SIZE_DIFFERENCE_MM = 3.0  # plus the longest side of a voxel
VOXEL_SIZE_TOLERANCE = 0.01  # relative: headers round a voxel size differently
# By key of `Result.quality`, the largest ratio between two scans that were made the same way. Real
# rescans reached 1.06, 1.04 and 1.07; bias correction gives 1.4, and denoising 3 and 1.9.
MAX_QUALITY_RATIOS = {"bias": 1.1, "noise": 1.25, "smoothness": 1.15}
MAX_TISSUE_MEAN_DIFFERENCE = 0.04  # relative to white matter; real rescans reached 0.03


@dataclass(frozen=True, eq=False)
class Comparison:
    """B minus A. Arrays have one value for each of `quantities`, in its unit; NaN is missing."""

    names: tuple[str, str]
    quantities: tuple[Quantity, ...]  # each tissue of each region, then the measures
    value_a: Array
    value_b: Array
    change_se: Array
    differences: tuple[str, ...]  # between the scans; with any, the total error is used
    years: float | None
    flags: tuple[Flag, ...]

    @property
    def error_used(self) -> str:
        return "total" if self.differences else "rescan"

    @property
    def change(self) -> Array:
        return self.value_b - self.value_a

    @property
    def change_percent(self) -> Array:
        return 100 * self.change / np.where(self.value_a > 0, self.value_a, np.nan)

    @property
    def z(self) -> Array:
        return compute_z_scores(self.quantities, self.change, self.change_se)

    @cached_property
    def p_adjusted(self) -> Array:
        return compute_adjusted_p_values(self.quantities, self.z)

    def columns(self) -> dict[str, list[Any]]:
        """Return the table of changes, with one row for each of `quantities`."""
        changes = {
            "change_ml": self.change,
            "change_se_ml": self.change_se,
            "change_percent": self.change_percent,
        }
        numbers = {"volume_a_ml": self.value_a, "volume_b_ml": self.value_b, **changes}
        numbers |= {"z": self.z, "p_adjusted": self.p_adjusted}
        rates = {f"{k}_per_year": v / self.years for k, v in changes.items()} if self.years else {}
        return {
            **{k: [getattr(q, k) for q in self.quantities] for k in ("scheme", "region", "tissue")},
            **{name: values.tolist() for name, values in numbers.items()},
            "error_used": [self.error_used] * len(self.quantities),
            **{name: values.tolist() for name, values in rates.items()},
            "unit": [quantity.unit for quantity in self.quantities],
        }

    def describe(self) -> str:
        """State how many quantities changed, and by which error."""
        p = self.p_adjusted
        reason = (
            f"the total error, as the scans differ in {', '.join(self.differences)}"
            if self.differences
            else "the rescan error, as protocol, settings and image quality agree"
        )
        return (
            f"{np.count_nonzero(p < ALPHA)} of {np.count_nonzero(~np.isnan(p))} volumes and "
            f"measures changed (adjusted p < {ALPHA}), judged by {reason}.\n{CAVEAT}"
        )


def compare(a: Result, b: Result, years: float | None = None) -> Comparison:
    """Test the change in each volume and measure from `a` to `b`.

    Parameters
    ----------
    a, b : Result
        Of one participant. Built-in regions and measures that only one has are left out.
    years : float, optional
        The interval from `a` to `b`, which adds yearly rates to the table.

    Raises
    ------
    InputError
        If `years` is not positive, or the custom regions differ.
    """
    if years is not None and not 0 < years < math.inf:
        raise InputError(f"The years between the scans must be above 0, not {years:g}.")
    differences = list_protocol_differences(a, b) or list_image_differences(a, b)
    table = tabulate_visits((a, b), use_rescan_error=not differences)
    return Comparison(
        names=(a.name, b.name),
        quantities=table.quantities,
        value_a=table.values[0],
        value_b=table.values[1],
        change_se=np.hypot(*table.errors),
        differences=tuple(differences),
        years=years,
        flags=(
            *_check_identity(a, b),
            *_check_icv(a, b, use_rescan_error=not differences),
            *collect_flags((a, b), "AB"),
        ),
    )


def list_image_differences(a: Result, b: Result) -> list[str]:
    """List the signs that two scans of one protocol were reconstructed or preprocessed differently.

    Resampling, bias correction and denoising leave the scanner's tags as they were.
    """
    shapes, voxels_mm = ([sorted(r.protocol[key]) for r in (a, b)] for key in ("shape", "voxel_mm"))
    pairs: dict[str, Any] = {}
    # A skull-stripped scan is usually cropped to its brain.
    is_stripped = all(result.settings.get("mask_source") == "stripped" for result in (a, b))
    if shapes[0] != shapes[1] and not is_stripped:
        pairs["shape"] = shapes
    if not np.allclose(voxels_mm[0], voxels_mm[1], rtol=VOXEL_SIZE_TOLERANCE):
        pairs["voxel_mm"] = voxels_mm
    for key, max_ratio in MAX_QUALITY_RATIOS.items():
        values = [result.quality.get(key, math.nan) for result in (a, b)]
        if np.max(values) > max_ratio * np.min(values):
            pairs[key] = values
    for tissue in ("csf", "gm"):
        means = [result.model.get("intensities", {}).get(tissue, math.nan) for result in (a, b)]
        if np.ptp(means) > MAX_TISSUE_MEAN_DIFFERENCE:
            pairs[f"{tissue} intensity"] = means
    return [
        f"{key} ({' against '.join('x'.join(f'{x:.3g}' for x in np.ravel(v)) for v in pair)})"
        for key, pair in pairs.items()
    ]


def _check_identity(a: Result, b: Result) -> list[Flag]:
    if not (a.whole_cavity and b.whole_cavity):
        return []
    evidence = []
    if abs(math.log(b.icv_ml / a.icv_ml)) > MAX_ICV_LOG_RATIO:
        evidence.append(f"volume ({a.icv_ml:.0f} and {b.icv_ml:.0f} ml)")
    size_a, size_b = (result.model.get("head_size_mm") for result in (a, b))
    if size_a is not None and size_b is not None:
        limit_mm = MAX_HEAD_SIZE_DIFFERENCE_MM + max(
            *a.protocol["voxel_mm"], *b.protocol["voxel_mm"]
        )
        for name, mm_a, mm_b in zip(("width", "length", "height"), size_a, size_b, strict=True):
            if abs(mm_a - mm_b) > limit_mm:
                evidence.append(f"{name} ({mm_a:.0f} and {mm_b:.0f} mm)")
    message = (
        "These are probably not the same person: the intracranial masks differ in "
        f"{', '.join(evidence)}. Check the files, and both masks."
    )
    return [Flag("different_person", message)] if evidence else []


def _check_icv(a: Result, b: Result, use_rescan_error: bool) -> list[Flag]:
    before, after = a.region_ml[0], b.region_ml[0]
    covariances = (result.rescan if use_rescan_error else result.total for result in (a, b))
    se = math.sqrt(sum(max(c.within_regions[0].sum(), 0) for c in covariances))
    limit_ml = np.clip(ICV_CHANGE_Z * se, MIN_ICV_CHANGE * before, MAX_ICV_CHANGE * before)
    message = (
        f"The intracranial volume changed by {after - before:+.1f} ml ({after / before - 1:+.1%}), "
        "which an adult's does not. The mask or the scanner's scale differs, and the other changes "
        "include that. Check both masks."
    )
    return [Flag("cavity_changed", message)] if abs(after - before) > limit_ml else []
