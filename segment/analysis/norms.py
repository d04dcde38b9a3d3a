"""Fit norms to a table of controls, calibrate them to a site, and score one result."""

import re
from collections.abc import Iterator, Mapping, Sequence
from copy import replace
from pathlib import Path

import numpy as np

from segment.analysis.columns import ICV, parse_feature, read_header, select_features
from segment.analysis.confounding import flag_harmonized_input, flag_protocol_confounding
from segment.analysis.covariates import Term, build_design, fit_terms
from segment.analysis.normative import (
    NORMS_FORMAT,
    Norm,
    Norms,
    calibrate_norm,
    fit_norm,
)
from segment.analysis.participants import encode_values
from segment.analysis.scores import NormativeScores, Score, score_result
from segment.analysis.study import (
    Roles,
    Selection,
    Study,
    flag_features_without_result,
    format_list,
    read_study,
)
from segment.analysis.values import MAX_AGE_YEARS, SEX_NAMES, is_age, normalize_sex
from segment.errors import InputError
from segment.image.volume import Array
from segment.io.tables import TableSource
from segment.resources import DATA_DIRECTORY
from segment.results import Result

__all__ = [
    "BUILTIN",
    "BUILTIN_PATH",
    "FLAG_CODES",
    "NormativeScores",
    "Norms",
    "Score",
    "apply_norms",
    "calibrate_norms",
    "check_covariates",
    "fit_norms",
    "load_builtin_norms",
    "load_norms",
]

BUILTIN = "builtin"
BUILTIN_PATH = DATA_DIRECTORY / "reference_ixi.json"
MIN_CONTROLS = 20  # with fewer, the SD itself is uncertain by over a sixth
MIN_CALIBRATION_CONTROLS = 10  # with fewer, the site's mean is uncertain by over a third of an SD
FLAG_CODES = ("outside_norms", "norms_incomplete", "other_protocol")


def fit_norms(path: TableSource, selection: Selection) -> Norms:
    """Fit a normative model of each feature to a table of controls.

    Parameters
    ----------
    path
        A table's file, or a DataFrame.
    selection
        The covariates, features and rows. If `icv_ml` is a covariate, its own norm depends on the
        other covariates.
    """
    features = select_features(read_header(path, selection.sheet), selection.features)
    if others := [name for name in features if parse_feature(name).measure == "value"]:
        raise InputError(f"No scan measures {format_list(others)}. Choose other --features.")
    study = read_study(path, selection, features, Roles(needs_errors=True, allows_icv_twice=True))
    terms = fit_terms(study.covariates, study.participant_index)
    design = build_design(terms, study.covariates, len(study.values))
    icv_free_terms = tuple(
        replace(term, scale=term.scale * np.inf) if term.name.lower() == ICV else term
        for term in terms
    )
    icv_free_design = build_design(icv_free_terms, study.covariates, len(study.values))
    norms = [
        fit_norm(
            name, values, se, (icv_free_design if name == ICV else design).select_rows(rows), index
        )
        for name, rows, values, se, index in _iterate_features(study, MIN_CONTROLS)
    ]
    return _build_norms(study, terms, norms, features, selection, MIN_CONTROLS)


def calibrate_norms(norms: Norms, path: TableSource, selection: Selection | None = None) -> Norms:
    """Adapt norms to a site, by refitting each feature's level and SD to local controls.

    Parameters
    ----------
    norms
        From `fit_norms` or `load_norms`. The effects of their covariates are kept.
    path
        A table's file or a DataFrame, with those covariates and at least ten controls.
    selection
        The rows, and optionally the features. It has no other covariates.
    """
    selection, names = selection or Selection(), [term.name for term in norms.terms]
    if extra := {name.lower() for name in selection.covariates} - set(map(str.lower, names)):
        raise InputError(
            f"Calibration keeps the covariates of the norms ({', '.join(names) or 'none'}), so it "
            f"cannot add {', '.join(sorted(extra))}. Omit --covariates."
        )
    header = read_header(path, selection.sheet)
    requested = (
        select_features(header, selection.features) if selection.features else norms.features
    )
    requested = [name for name in requested if name in norms.features]
    features = [name for name in requested if name in (*header.measurements, *header.derived)]
    if not features:
        raise InputError(
            f"{header.source} has none of the norms' features: {format_list(norms.features)}."
        )
    categorical = [term.name for term in norms.terms if term.levels]
    selection = replace(selection, covariates=names, categorical=categorical)
    study = read_study(path, selection, features, Roles(needs_errors=True, allows_icv_twice=True))
    terms = tuple(_add_local_levels(term, study) for term in norms.terms)
    if age := norms.age_term:
        study = study.leave_out(~norms.covers_ages(study.covariates[age.name]), "outside_norms")
    design = build_design(terms, study.covariates, len(study.values))
    by_feature = dict(zip(norms.features, norms.norms, strict=True))
    calibrated = [
        calibrate_norm(by_feature[name], values, se, design.select_rows(rows), index)
        for name, rows, values, se, index in _iterate_features(study, MIN_CALIBRATION_CONTROLS)
    ]
    local = _build_norms(study, terms, calibrated, requested, selection, MIN_CALIBRATION_CONTROLS)
    reference = replace(norms.reference, is_calibrated=True) if norms.reference else None
    return replace(local, reference=reference)


def load_norms(path: str | Path) -> Norms:
    """Read norms that this or an earlier release stored; "builtin" gives the IXI reference."""

    def validate(norms: Norms) -> None:
        design = norms.build_design({t.name: np.array([t.get_average()]) for t in norms.terms})
        for norm in norms.norms:
            norm.compute_z(0, design)

    return NORMS_FORMAT.read(BUILTIN_PATH if str(path) == BUILTIN else path, validate)


def load_builtin_norms() -> Norms:
    """Read the reference ranges by age, sex and ICV that ship with the package."""
    return load_norms(BUILTIN)


def check_covariates(norms: Norms, given: Mapping[str, float | str]) -> dict[str, float | str]:
    """Validate a participant's covariates, and return them under the names of the norms.

    This needs no result, so it can precede measuring. `icv_ml` is optional.
    """
    texts = {name.lower(): str(value).strip() for name, value in given.items()}
    covariates: dict[str, float | str] = {}
    for term in norms.terms:
        name = term.name.lower()
        if name in texts:
            covariates[term.name] = _parse_covariate(term, texts[name])
        elif name != ICV:
            shorthand = f"--{name} or " if name in ("age", "sex") else ""
            raise InputError(
                f"The norms need the participant's {term.name} (the controls have "
                f"{term.describe()}). Give it as {shorthand}--covariate {term.name}=VALUE."
            )
    return covariates


def apply_norms(
    result: Result, norms: Norms, covariates: Mapping[str, float | str]
) -> NormativeScores:
    """Compute the z-score and centile of each feature of the norms.

    The reference range is widened where the scan's standard error exceeds the controls', and by
    both errors if no control has its protocol.

    Parameters
    ----------
    result
    norms
    covariates
        The participant's value of each covariate. `icv_ml` defaults to the result's; if that is
        missing too, the ranges are those for any head size.
    """
    return score_result(result, norms, check_covariates(norms, covariates))


def _iterate_features(
    study: Study, min_count: int
) -> Iterator[tuple[str, Array, Array, Array, Array]]:
    """Yield name, rows, values, errors and participant index of each feature with enough data."""
    for name, values, se in zip(study.features, study.values.T, study.se.T, strict=True):
        rows = ~np.isnan(values)
        index = encode_values(study.participant_index[rows])
        if index.max(initial=-1) + 1 >= min_count and np.ptp(values[rows]):
            yield name, rows, values[rows], se[rows], index


def _build_norms(
    study: Study,
    terms: tuple[Term, ...],
    norms: Sequence[Norm],
    features: Sequence[str],
    selection: Selection,
    min_count: int,
) -> Norms:
    if not norms:
        raise InputError(
            f"{study.source}: too few controls. At least {min_count} participants are needed, with "
            f"values that vary. {study.counts.describe()}"
        )
    ages = {name: values for name, values in study.covariates.items() if is_age(name)}
    flags = (
        *flag_protocol_confounding(study, ages),
        *flag_harmonized_input(study, "The scans that are scored against these norms are not."),
        *flag_features_without_result(features, [norm.feature for norm in norms]),
    )
    keep_flags = tuple(selection.keep_flags)
    return Norms(study.counts, flags, study.list_protocols(), terms, tuple(norms), None, keep_flags)


def _add_local_levels(term: Term, study: Study) -> Term:
    """Accept the local controls' new levels, such as their site. A sex must be a known one."""
    values = study.covariates[term.name]
    if not term.levels and values.dtype.kind == "f":
        return term
    is_new = term.is_outside(values) if term.levels else np.ones(len(values), dtype=bool)
    levels = np.unique(values[is_new]).tolist()
    if levels and (term.name.lower() in SEX_NAMES or not term.levels):
        raise InputError(
            f"{study.source}: {term.name} is {format_list(levels)} on lines "
            f"{format_list(study.lines[is_new].tolist())}, but the norms have {term.describe()}."
        )
    return replace(term, average_levels=(*term.average_levels, *levels))


def _parse_covariate(term: Term, text: str) -> float | str:
    if term.levels:
        if term.is_outside(np.array([text]))[0]:
            raise InputError(
                f"The norms have no {term.name} {text!r}. Give one of: {term.describe()}."
            )
        return normalize_sex(np.array([text])).item() if term.name.lower() in SEX_NAMES else text
    number = re.sub(r"^(89|9\d)\+$", r"\1", text) if is_age(term.name) else text
    if not re.fullmatch(r"[+-]?(\d+\.?\d*|\.\d+)([eE][+-]?\d{1,2})?", number):
        raise InputError(
            f"{term.name} must be a number with a decimal point, not {text!r}. "
            f"The controls have {term.describe()}."
        )
    if is_age(term.name) and not 0 <= float(number) <= MAX_AGE_YEARS:
        raise InputError(f"{term.name}={text} is outside 0 to {MAX_AGE_YEARS}. Give it in years.")
    return float(number)
