"""What `compare` and `longitudinal` share: one participant's values over visits, and their test."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
lazy from scipy.special import stdtr

from segment.analysis.significance import adjust_p_values
from segment.analysis.validity import find_invalidated
from segment.errors import Flag, InputError
from segment.image.volume import Array
from segment.io.columns import build_region_prefixes, format_measure_column
from segment.results import TISSUES, VENTRICLES, Region, Result
from segment.volumetry.uncertainty import get_degrees_of_freedom

CAVEAT = "z means beyond measurement noise, not beyond normal ageing or scanner drift."
MEASURES_SCHEME = "measures"
VENTRICULAR_REGIONS = (*VENTRICLES, "ventricles")
# A smaller fraction of a custom region is taken to be partial volume at its edge.
MIN_CUSTOM_FRACTION = 0.1
# By region and tissue. Diffuse atrophy shows in these, and would be lost among a hundred tests.
PRIMARY_QUANTITIES = {("brain", None), *(("intracranial", t) for t in ("csf", "gm", "wm"))}


@dataclass(frozen=True)
class Quantity:
    """One tissue of one region, or one scalar measure."""

    scheme: str  # MEASURES_SCHEME for a measure
    region: str  # or the measure's name
    tissue: str | None  # None for a measure
    unit: str
    name: str  # unique: the measure, or the region's column prefix and the tissue
    is_tested: bool  # False for a tissue that does not belong in its region


@dataclass(frozen=True, eq=False)
class VisitTable:
    """Arrays are shaped (visit_count, quantity_count). NaN is missing."""

    quantities: tuple[Quantity, ...]
    values: Array
    errors: Array


def tabulate_visits(
    results: Sequence[Result], use_rescan_error: bool, keep_cut: bool = False
) -> VisitTable:
    """Collect the volumes and then the measures that all `results` have.

    Parameters
    ----------
    results : sequence of Result
        Of one participant.
    use_rescan_error : bool
        Whether `errors` are the test-retest errors, or the total ones.
    keep_cut : bool
        Whether regions that a field of view cuts are comparable, as after joint measurement.

    Returns
    -------
    VisitTable
        A value is NaN where a limited field of view or mask makes it incomparable.

    Raises
    ------
    InputError
        If the results have different custom regions.
    """
    _validate_custom_regions(results)
    keys = [[(r.scheme, r.name) for r in result.regions] for result in results]
    shared_keys = [key for key in keys[0] if all(key in others for others in keys[1:])]
    indices = [[own.index(key) for key in shared_keys] for own in keys]
    measures = [{measure.name: measure for measure in result.scalars} for result in results]
    names = [name for name in measures[0] if all(name in others for others in measures)]

    regions = [results[0].regions[i] for i in indices[0]]
    fractions = np.mean([r.fraction[i] for r, i in zip(results, indices, strict=True)], axis=0)
    quantities = (
        *(
            Quantity(r.scheme, r.name, t, "ml", f"{prefix}_{t}", _belongs(t, r, fraction))
            for r, prefix, row in zip(
                regions, build_region_prefixes(regions), fractions, strict=True
            )
            for t, fraction in zip(TISSUES, row, strict=True)
        ),
        *(Quantity(MEASURES_SCHEME, n, None, measures[0][n].unit, n, True) for n in names),
    )
    values, errors = np.empty((2, len(results), len(quantities)))
    for visit, (result, index, own) in enumerate(zip(results, indices, measures, strict=True)):
        covariance = result.rescan if use_rescan_error else result.total
        measure_errors = [own[n].se_rescan if use_rescan_error else own[n].se for n in names]
        values[visit] = np.r_[result.volume_ml[index].ravel(), [own[n].value for n in names]]
        errors[visit] = np.r_[covariance.se_ml[index].ravel(), measure_errors]
        values[visit, _find_incomparable(quantities, result, results, keep_cut)] = np.nan
    return VisitTable(quantities, values, np.where(np.isnan(values), np.nan, errors))


def compute_z_scores(quantities: Sequence[Quantity], changes: Array, errors: Array) -> Array:
    """Divide each change by its error. NaN for a quantity that is not tested or has no error."""
    is_tested = np.array([quantity.is_tested for quantity in quantities]) & (errors > 0)
    return changes / np.where(is_tested, errors, np.nan)


def compute_adjusted_p_values(quantities: Sequence[Quantity], z: Array) -> Array:
    """Compute two-sided p-values, adjusted over every `z` that is not NaN.

    `PRIMARY_QUANTITIES` and the others each get half of alpha, and Holm's method within it.
    Errors are the standard deviations of a Student t distribution, as in the uncertainty model.
    """
    dof = get_degrees_of_freedom()
    p = 2 * stdtr(dof, -np.abs(z) * np.sqrt(dof / (dof - 2)))
    is_primary = np.array([(q.region, q.tissue) in PRIMARY_QUANTITIES for q in quantities])
    for family in (is_primary, ~is_primary):
        p[family] = np.minimum(2 * adjust_p_values(p[family]), 1)
    return p


def collect_flags(results: Sequence[Result], labels: Sequence[str]) -> list[Flag]:
    """Repeat the flags of each result, with its label and name."""
    return [
        Flag(flag.code, f"In {label} ({result.name}): {flag.message}")
        for label, result in zip(labels, results, strict=True)
        for flag in result.flags
    ]


def _belongs(tissue: str, region: Region, fraction: float) -> bool:
    if tissue == "other":
        return False
    if region.scheme == "custom":
        return bool(fraction >= MIN_CUSTOM_FRACTION)
    return tissue == "csf" or not (
        region.scheme == "csf_spaces" or region.name in VENTRICULAR_REGIONS
    )


def _find_incomparable(
    quantities: Sequence[Quantity], result: Result, results: Sequence[Result], keep_cut: bool
) -> Array:
    """Mark the quantities that the flags of `result` make incomparable with the other `results`."""
    codes = [flag.code for flag in result.flags]
    columns = [f"{q.name}_ml" if q.tissue else format_measure_column(q.name) for q in quantities]
    # Scans that are all stripped lack the same CSF, and what is left of it can be compared.
    is_stripped = all(any(f.code == "skull_stripped" for f in r.flags) for r in results)
    ignored = ["cut_view", *["skull_stripped"] * is_stripped]
    is_incomparable = find_invalidated(np.array([",".join(codes)]), columns, ignored)[0][0]
    if "cut_view" in codes and not keep_cut:
        # Format version 1 does not record what was cut, and no result does for custom regions.
        cut = result.model.get("cut_regions")
        is_incomparable |= [
            cut is None or q.scheme == "custom" or q.region in cut for q in quantities
        ]
    return is_incomparable


def _validate_custom_regions(results: Sequence[Result]) -> None:
    first, *others = (
        {(r.label_index, r.name) for r in result.regions if r.scheme == "custom"}
        for result in results
    )
    for result, regions in zip(results[1:], others, strict=True):
        if unmatched := first ^ regions:
            label_index, name = min(unmatched, key=str)
            raise InputError(
                f"{results[0].name} and {result.name} have different regions ({len(first)} and "
                f"{len(regions)} custom ones): only one has {name} as label {label_index}. "
                "Measure both with the same --regions and --region-names."
            )
