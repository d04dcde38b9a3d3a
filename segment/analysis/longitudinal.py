"""Rates of change from two or more visits of one participant, measured jointly."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from segment.analysis.change import (
    CAVEAT,
    Quantity,
    VisitTable,
    collect_flags,
    compute_adjusted_p_values,
    compute_z_scores,
    tabulate_visits,
)
from segment.analysis.compare import MAX_QUALITY_RATIOS, list_image_differences
from segment.analysis.protocol import list_protocol_differences
from segment.analysis.significance import ALPHA
from segment.errors import Flag, InputError
from segment.image.volume import Array, Volume
from segment.pipeline.longitudinal import JointMeasurement, measure_visits, segment_visits
from segment.preprocessing.inputs import ScanInputs
from segment.results import Result

# The joint error of the whole brain, relative to the rescan error of separate measurements.
# It is a round, cautious value: the real rescans of benchmarks/longitudinal.py gave under 0.2.
JOINT_ERROR_RATIO = 0.5
PER_VISIT_MEASURES = ("wmh", "evans_index", "z_evans_index", "callosal_angle")  # not joint
# Denoising erases thin sulci, which reads as a gain of brain: 0.95% in a head whose noise it made
# 1.9 times as smooth. This much log smoothness beyond a rescan's adds one more joint error.
LOG_SMOOTHNESS_PER_ERROR = 0.15
MAX_VOXEL_RATIO = 1.5  # along any axis; a larger difference in blur is not linear
MAX_ICV_RANGE = 0.02  # relative: twice what masks of one head differ by between rescans
MAX_SPAN_YEARS = 80.0  # a longer span is in months or days
BOUNDARY_SIGMA_MM = 2.0  # over which the map of displacement is averaged


@dataclass(frozen=True, eq=False)
class LongitudinalChange:
    """Rates of change. Arrays have one value for each of `table.quantities`; NaN is missing."""

    years: tuple[float, ...]
    measurement: JointMeasurement
    table: VisitTable  # each visit's values, and their errors as a part of a change
    change_per_year: Array
    change_per_year_se: Array
    differences: tuple[str, ...]  # in protocol; with any, the total error is used
    error_used: str  # "joint", "rescan" or "total"
    flags: tuple[Flag, ...]

    @property
    def results(self) -> tuple[Result, ...]:
        return self.measurement.results

    @property
    def quantities(self) -> tuple[Quantity, ...]:
        return self.table.quantities

    @property
    def percent_per_unit(self) -> Array:
        """100 over the mean of the visits: unlike a baseline, the mean is the same in any order."""
        mean = self.table.values.mean(axis=0)
        return 100 / np.where(mean > 0, mean, np.nan)

    @property
    def z(self) -> Array:
        return compute_z_scores(self.quantities, self.change_per_year, self.change_per_year_se)

    @cached_property
    def p_adjusted(self) -> Array:
        return compute_adjusted_p_values(self.quantities, self.z)

    def columns(self) -> dict[str, list[Any]]:
        """Return the table of `change.tsv`: the measures, then each tissue of each region."""
        columns = {
            "measure": [quantity.name for quantity in self.quantities],
            "percent_per_year": (self.change_per_year * self.percent_per_unit).tolist(),
            "percent_per_year_se": (self.change_per_year_se * self.percent_per_unit).tolist(),
            "change_per_year": self.change_per_year.tolist(),
            "change_per_year_se": self.change_per_year_se.tolist(),
            "z": self.z.tolist(),
            "p_adjusted": self.p_adjusted.tolist(),
            "mean": self.table.values.mean(axis=0).tolist(),
            "unit": [quantity.unit for quantity in self.quantities],
            "error_used": [self.error_used] * len(self.quantities),
            **{k: [getattr(q, k) for q in self.quantities] for k in ("scheme", "region", "tissue")},
        }
        start = sum(quantity.tissue is not None for quantity in self.quantities)
        return {name: values[start:] + values[:start] for name, values in columns.items()}

    def describe(self) -> str:
        """State how many quantities changed, and by which error."""
        p = self.p_adjusted
        return (
            f"{np.count_nonzero(p < ALPHA)} of {np.count_nonzero(~np.isnan(p))} volumes and "
            f"measures changed (adjusted p < {ALPHA}) between the "
            f"{len(self.years)} visits, judged by the {self.error_used} error.\n{CAVEAT}"
        )

    def compute_boundary_speed(self) -> tuple[Volume, Array]:
        """Compute how fast the brain's boundary with CSF moves.

        Returns
        -------
        speed : Volume
            In mm per year, at the visits' midpoint. Negative where the brain recedes.
        area : ndarray
            The boundary's area in each voxel, in mm² per mm³.
        """
        grid, offsets = self.measurement.template, np.array(self.years) - np.mean(self.years)
        gain = np.tensordot(offsets / (offsets @ offsets), self.measurement.brain_gain, 1)
        gradient = np.gradient(self.measurement.brain_fraction, float(grid.spacing_mm[0]))
        area = np.linalg.norm(gradient, axis=0)
        gain, local_area = (grid.with_data(x).smooth(BOUNDARY_SIGMA_MM).data for x in (gain, area))
        return grid.with_data(gain / np.maximum(local_area, area.mean())), area


def measure_change(visits: Sequence[ScanInputs], years: Sequence[float]) -> LongitudinalChange:
    """Measure visits of one participant jointly, and fit a rate of change to every measure.

    Parameters
    ----------
    visits : sequence of ScanInputs
        Two or more, in any order. Those with the same name get `_visit-N` appended to it.
    years : sequence of float
        The time of each visit, from any origin.

    Raises
    ------
    InputError
        If the visits are of different people, or `years` does not give each a time.
    """
    validate_years(years, len(visits))
    segmented = segment_visits(name_visits(visits))
    first, *others = (visit.result for visit in segmented)
    differences = tuple(
        dict.fromkeys(d for r in others for d in list_protocol_differences(first, r))
    )
    # A lesion mask moves voxels between tissues and `other`, which intensities cannot show.
    is_joint = _are_alike([first, *others]) and all(visit.lesions is None for visit in visits)
    measurement = measure_visits(segmented, is_joint, has_one_protocol=not differences)
    results = measurement.comparable_results
    table = tabulate_visits(results, use_rescan_error=not differences, keep_cut=is_joint)
    if is_joint and not differences:
        table = _assign_joint_errors(table, results)
    flags = _check_icvs(np.array([visit.own_icv_ml for visit in segmented]))
    if differences:
        message = (
            f"The visits differ in {', '.join(differences)}, which can look like change. Changes "
            "are judged by the wider, total error."
        )
        flags.append(Flag("other_protocol", message))
    flags += collect_flags(measurement.results, [f"visit {i + 1}" for i in range(len(visits))])
    return LongitudinalChange(
        tuple(map(float, years)),
        measurement,
        table,
        *fit_rates(np.array(years, float), table.values, table.errors),
        differences=differences,
        error_used="total" if differences else "joint" if is_joint else "rescan",
        flags=tuple(flags),
    )


def validate_years(years: Sequence[float], visit_count: int) -> None:
    """Raise InputError unless `years` gives a time to each of two or more visits."""
    text = ",".join(f"{time:g}" for time in years)
    if visit_count < 2:
        raise InputError(
            f"Change needs two or more visits, not {visit_count}. Use segment run for one."
        )
    if len(years) != visit_count:
        raise InputError(
            f"years={text} has {len(years)} times for {visit_count} images. Give one time for each "
            "image, with a decimal point and joined by commas, as in 0,1.2,2.5."
        )
    if not np.isfinite(years).all():
        raise InputError(f"years={text} has a time that is not a finite number.")
    if np.ptp(years) == 0:
        raise InputError(
            f"The times in years={text} are all equal, so there is no rate. For scans of one day, "
            "give 0,1: the rate is then the difference between them."
        )
    if np.ptp(years) > MAX_SPAN_YEARS:
        raise InputError(
            f"years={text} spans {np.ptp(years):g} years (maximum {MAX_SPAN_YEARS:g}). "
            "Convert days, months or dates to years."
        )


def name_visits(visits: Sequence[ScanInputs]) -> list[ScanInputs]:
    """Give the visits names that differ in any letter case, as their files share a directory."""
    if max(Counter(visit.name.casefold() for visit in visits).values()) == 1:
        return list(visits)
    return [replace(v, name=f"{v.name}_visit-{i}") for i, v in enumerate(visits, start=1)]


def fit_rates(years: Array, values: Array, errors: Array) -> tuple[Array, Array]:
    """Fit a line through each column of `values` by weighted least squares.

    Parameters
    ----------
    years : (visit_count,)
    values, errors : (visit_count, quantity_count)

    Returns
    -------
    slope, slope_se : (quantity_count,)
        Per year. If three or more visits scatter about the line by more than their errors,
        `slope_se` grows in proportion.

    Examples
    --------
    >>> fit_rates(np.array([0.0, 2]), np.array([[10.0], [14]]), np.array([[3.0], [4]]))
    (array([2.]), array([2.5]))
    """
    has_error = (errors > 0).all(axis=0)
    weights = np.where(has_error, errors, 1.0) ** -2
    offsets = years[:, None] - years @ weights / weights.sum(axis=0)
    deviations = values - (weights * values).sum(axis=0) / weights.sum(axis=0)
    information = (weights * offsets**2).sum(axis=0)
    slope = (weights * offsets * deviations).sum(axis=0) / information
    chi_square = (weights * (deviations - slope * offsets) ** 2).sum(axis=0)
    inflation = np.maximum(chi_square / max(len(years) - 2, 1), 1)
    return slope, np.where(has_error, np.sqrt(inflation / information), np.nan)


def _are_alike(results: Sequence[Result]) -> bool:
    """Test whether the scans' intensities can be compared voxel by voxel."""
    voxels_mm = np.array([result.protocol["voxel_mm"] for result in results])
    is_similar = (voxels_mm.max(axis=0) < MAX_VOXEL_RATIO * voxels_mm.min(axis=0)).all()
    return bool(is_similar) and len({result.protocol["contrast"] for result in results}) == 1


def _assign_joint_errors(table: VisitTable, results: Sequence[Result]) -> VisitTable:
    """Replace the rescan errors of `table` where joint measurement changes them."""
    names, errors = [quantity.name for quantity in table.quantities], table.errors.copy()
    # Within one ICV, the change in CSF is minus that in the brain, and has its error.
    brain, csf = names.index("brain"), names.index("intracranial_csf")
    errors[:, [brain, csf]] = JOINT_ERROR_RATIO * errors[:, [brain]]
    log_range = np.ptp(np.log([result.quality["smoothness"] for result in results]))
    excess = max(log_range - np.log(MAX_QUALITY_RATIOS["smoothness"]), 0)
    errors *= np.hypot(1, excess / LOG_SMOOTHNESS_PER_ERROR)
    if any(list_image_differences(results[0], other) for other in results[1:]):
        is_per_visit = np.isin(names, PER_VISIT_MEASURES)
        errors[:, is_per_visit] = tabulate_visits(results, False).errors[:, is_per_visit]
    return replace(table, errors=errors)


def _check_icvs(icvs_ml: Array) -> list[Flag]:
    message = (
        f"On their own, the visits have intracranial volumes of {icvs_ml.min():.0f} to "
        f"{icvs_ml.max():.0f} ml, and an adult's does not change. Check the mask; if the scanner's "
        "scale differs, or the head has grown, the changes in CSF and brain include that."
    )
    has_changed = np.ptp(icvs_ml) > MAX_ICV_RANGE * icvs_ml.mean()
    return [Flag("cavity_changed", message)] if has_changed else []
