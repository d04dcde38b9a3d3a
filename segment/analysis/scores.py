"""The z-scores and centiles of one result under a normative model."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import msgspec
import numpy as np

from segment.analysis.columns import ICV, parse_feature
from segment.analysis.covariates import Design
from segment.analysis.normative import (
    CENTILES,
    Norms,
)
from segment.analysis.protocol import get_protocol_label
from segment.analysis.study import (
    format_list,
)
from segment.analysis.tabular import Tabular, tabulate_rows
from segment.analysis.validity import find_invalidated
from segment.errors import Flag
from segment.image.volume import Array
from segment.io.columns import build_region_prefixes, flatten_result, get_error_column
from segment.results import Result


class Score(msgspec.Struct, frozen=True):
    """One feature of one participant. The range holds 95% of controls; NaN is missing."""

    scheme: str | None  # "measures" for a scalar; None if the result lacks the region
    region: str
    tissue: str | None
    measure: str
    value: float
    expected: float  # the controls' median
    range_low: float
    range_high: float
    z: float
    centile: float
    feature: str  # the column of a cohort table
    unit: str  # of the value, its error, the median and the range
    se: float


class NormativeScores(Tabular, frozen=True, eq=False):
    """One participant's z-scores and centiles, with the norms that gave them."""

    scores: tuple[Score, ...]
    covariates: dict[str, float | str]
    flags: tuple[Flag, ...]
    norms: Norms
    extra_variances: dict[str, float]  # by feature: the scan's errors beyond the controls'

    @property
    def population(self) -> str:
        return self.norms.population

    @property
    def credit(self) -> str:
        return self.norms.credit

    def columns(self) -> dict[str, list[Any]]:
        return tabulate_rows(self.scores)

    def compute_age_curves(
        self, feature: str, centiles: Sequence[float] = CENTILES
    ) -> tuple[Array, Array] | None:
        """Return `Norms.compute_age_curves` at this participant's other covariates and errors."""
        extra_variance = self.extra_variances.get(feature, 0)
        return self.norms.compute_age_curves(feature, centiles, self.covariates, extra_variance)

    def __repr__(self) -> str:
        return f"<NormativeScores: {len(self.scores)} features at {self.covariates}>"


def score_result(
    result: Result, norms: Norms, covariates: Mapping[str, float | str]
) -> NormativeScores:
    """Do the work of `apply_norms`, for `covariates` that `check_covariates` has returned."""
    values = {term.name: covariates.get(term.name, result.icv_ml) for term in norms.terms}
    age = norms.age_term
    is_covered = not age or bool(norms.covers_ages(np.array(values[age.name])))
    flags = _flag_extrapolation(norms, values, is_covered)
    values, icv_variances = _marginalise_missing_icv(norms, values)
    design, row = _build_design(norms, values), _tabulate_result(result, norms)
    prefixes = map(str.lower, build_region_prefixes(result.regions))
    regions = dict(zip(prefixes, result.regions, strict=True))
    differences = _list_protocol_differences(result, norms)

    scores, extra_variances = [], {}
    for norm in norms.norms:
        feature = parse_feature(norm.feature)
        value, se = (row.get(c, np.nan) for c in (feature.name, get_error_column(feature.name)))
        extra = norm.compute_extra_variance(value, se, design, bool(differences)).item()
        extra_variances[feature.name] = extra = extra + icv_variances.get(feature.name, 0)
        low = median = high = z = math.nan
        if is_covered:
            low, median, high = (norm.compute_centile(c, design, extra).item() for c in CENTILES)
            z = norm.compute_z(value, design, extra).item()
        scheme, name = None if feature.tissue else "measures", feature.region
        if feature.tissue and (region := regions.get(name)):
            scheme, name = region.scheme, region.name
        statistics = value, median, low, high, z, 50 * math.erfc(-z / math.sqrt(2))
        description = scheme, name, feature.tissue, feature.measure
        scores.append(Score(*description, *statistics, feature.name, feature.unit, se))

    if is_covered:
        flags += _flag_missing_scores(scores, norms, lacks_icv=bool(icv_variances))
    flags += _flag_other_protocol(result, norms, differences)
    return NormativeScores(tuple(scores), values, tuple(flags), norms, extra_variances)


def _build_design(norms: Norms, covariates: Mapping[str, float | str]) -> Design:
    return norms.build_design({name: np.array([value]) for name, value in covariates.items()})


def _marginalise_missing_icv(
    norms: Norms, covariates: dict[str, float | str]
) -> tuple[dict[str, float | str], dict[str, float]]:
    """Replace a missing ICV by its median, and return the variance that it adds to each feature."""
    column = next((name for name in covariates if name.lower() == ICV), None)
    if not column or not math.isnan(float(covariates[column])) or ICV not in norms.features:
        return covariates, {}
    icv_norm, design = (
        norms.norms[norms.features.index(ICV)],
        _build_design(norms, covariates | {column: 0.0}),
    )
    small, median, large = (
        covariates | {column: icv_norm.compute_centile(centile, design).item()}
        for centile in (15.87, 50, 84.13)  # one SD on either side
    )
    step = _build_design(norms, large).mean - _build_design(norms, small).mean
    return median, {norm.feature: (step @ norm.model.mean).item() ** 2 / 4 for norm in norms.norms}


def _flag_extrapolation(
    norms: Norms, covariates: Mapping[str, float | str], is_covered: bool
) -> list[Flag]:
    consequence = "z and centile are extrapolated" if is_covered else "no centile is given"
    return [
        Flag(
            "outside_norms",
            f"The participant's {term.name}, {covariates[term.name]:.4g}, is outside the controls' "
            f"range ({term.describe()}), so {consequence}.",
        )
        for term in norms.terms
        if term.is_outside(np.array([covariates[term.name]]))[0]
        and (is_covered or term is norms.age_term)
    ]


def _tabulate_result(result: Result, norms: Norms) -> dict[str, float]:
    """Return the result's values by lower-case column, without those that cannot be scored."""
    row = {column.lower(): float(value) for column, value in flatten_result(result).items()}
    for feature in map(parse_feature, norms.features):
        if feature.measure == "percent_icv" and feature.volume_column in row:
            row[feature.name] = 100 * row[feature.volume_column] / result.icv_ml
    codes = np.array([",".join(flag.code for flag in result.flags)])
    is_invalidated = find_invalidated(codes, norms.features, norms.keep_flags)[0][0]
    unscored = {name for name, is_bad in zip(norms.features, is_invalidated, strict=True) if is_bad}
    if result.protocol["contrast"] not in (_list_contrasts(norms) or [result.protocol["contrast"]]):
        unscored.add("wmh_ml")  # T1 hypointensities and FLAIR hyperintensities are not comparable
    return {column: value for column, value in row.items() if column not in unscored}


def _list_contrasts(norms: Norms) -> list[str]:
    return [label.partition(" ")[0] for label in norms.protocol.get("protocol", ())]


def _list_protocol_differences(result: Result, norms: Norms) -> list[str]:
    scan = {"protocol": get_protocol_label(result), "version": result.version}
    return [
        f"{key} ({scan[key]} against {format_list(values, 4)})"
        for key, values in norms.protocol.items()
        if key in scan and scan[key] not in values
    ]


def _flag_missing_scores(scores: Sequence[Score], norms: Norms, lacks_icv: bool) -> list[Flag]:
    """A published reference covers every measure, so a few missing ones need no flag."""
    missing = [score.feature for score in scores if math.isnan(score.z)]
    if not lacks_icv and len(missing) < (len(scores) / 2 if norms.reference else 1):
        return []
    message = (
        f"{len(missing)} features of the norms have no z ({format_list(missing, 3)}): the result "
        "lacks them or the ICV, or one of its flags invalidates them."
    )
    message += " The other ranges are not adjusted for head size." * lacks_icv
    return [Flag("norms_incomplete", message)]


def _flag_other_protocol(result: Result, norms: Norms, differences: Sequence[str]) -> list[Flag]:
    is_general = norms.reference and not norms.reference.is_calibrated
    contrast = result.protocol["contrast"].partition("+")[0]
    if not differences or (is_general and contrast in _list_contrasts(norms)):
        return []
    message = (
        f"This scan differs from the controls' in {', '.join(differences)}. "
        "Its z and centile may reflect the protocol rather than the participant."
    )
    return [Flag("other_protocol", message)]
