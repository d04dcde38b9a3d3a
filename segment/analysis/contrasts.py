"""The estimators of `compare_groups`: one for each study design.

Each takes a study without missing values, the index of the reference class and that of every other
class, and yields the contrasts that can be estimated.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from segment.analysis.covariates import MIN_RESIDUAL_DF, build_design, fit_design, fit_terms
from segment.analysis.mixed import fit_mixed_model
from segment.analysis.participants import average_by_group, encode_values, find_first_rows
from segment.analysis.regression import Estimate, Regression, compute_basis, is_estimable
from segment.analysis.study import Study

MIN_GROUP_SIZE = 3  # the fewest participants that give a variance two degrees of freedom


@dataclass(frozen=True)
class Contrast:
    """One class minus the reference, in one feature. Pairs are (class, reference)."""

    feature: str
    class_index: int
    sizes: tuple[int, int]
    means: tuple[float, float]
    estimate: Estimate


def estimate_independent(study: Study, reference: int, others: Sequence[int]) -> Iterator[Contrast]:
    """Regress each participant's mean on class and covariates, with HC2 errors."""
    index = study.participant_index
    classes = study.classes[find_first_rows(index)]
    sizes = np.bincount(classes, minlength=len(study.class_names))
    others = [other for other in others if sizes[other] >= MIN_GROUP_SIZE]
    if sizes[reference] < MIN_GROUP_SIZE or not others:
        return
    rows = np.isin(classes, [reference, *others])
    classes, values = classes[rows], average_by_group(study.values, index)[rows]
    regression = Regression(average_by_group(fit_design(study.covariates, index).mean, index)[rows])
    indicators = (classes[:, None] == others).astype(float)
    for feature, response in zip(study.features, values.T, strict=True):
        estimates = regression.test_predictors(response, indicators, "HC2")
        for other, estimate in zip(others, estimates, strict=False):
            means = response[classes == other].mean(), response[classes == reference].mean()
            pair = int(sizes[other]), int(sizes[reference])
            yield Contrast(feature, other, pair, means, estimate)


def estimate_paired(study: Study, reference: int, others: Sequence[int]) -> Iterator[Contrast]:
    """Test the mean within-participant difference, adjusted for changes in the covariates."""
    index, class_count = study.participant_index, len(study.class_names)
    visit_index = encode_values(index * class_count + study.classes)
    visits = np.full((index.max() + 1, class_count), -1)
    visits[index, study.classes] = visit_index
    values = average_by_group(study.values, visit_index)
    covariates = average_by_group(fit_design(study.covariates, index).variance, visit_index)
    for other in others:
        pairs = visits[:, [other, reference]]
        pairs = pairs[(pairs >= 0).all(axis=1)]
        if len(pairs) < MIN_GROUP_SIZE:
            continue
        changes = covariates[pairs[:, 0]] - covariates[pairs[:, 1]]
        regression = Regression(changes[:, np.abs(changes).max(axis=0) > 1e-9])
        for feature, column in zip(study.features, values.T, strict=True):
            after, before = column[pairs.T]
            intercept = np.ones((len(pairs), 1))
            for estimate in regression.test_predictors(after - before, intercept, "nonrobust"):
                means = after.mean(), before.mean()
                yield Contrast(feature, other, (len(pairs), len(pairs)), means, estimate)


def estimate_rates(
    study: Study, reference: int, others: Sequence[int], time_column: str
) -> Iterator[Contrast]:
    """Test the interaction of class and time in a mixed model with random intercepts and slopes.

    A number enters at its value on the participant's first visit, so that a running age does not
    absorb time. Covariates that are constant within participants also act on the rate.
    """
    index, time = study.participant_index, study.variables[time_column]
    order = np.lexsort((time, index))
    first = order[find_first_rows(index[order])]
    has_rate = np.bincount(index, time != time[first][index]) > 0
    sizes = np.bincount(study.classes[first][has_rate], minlength=len(study.class_names))
    if sizes.min() < MIN_GROUP_SIZE:
        return
    covariates = {
        name: values[first][index] if values.dtype.kind == "f" else values
        for name, values in study.covariates.items()
    }
    design = build_design(fit_terms(covariates, index), covariates, len(index))
    is_constant = (design.variance == design.variance[first][index]).all(axis=0)
    rate_covariates = design.variance[:, 1:][:, is_constant[1:]]
    indicators = (study.classes[:, None] == others).astype(float)
    scaled_time = (time - time.mean())[:, None] / time.std()
    basis = compute_basis(np.hstack([design.mean, indicators, rate_covariates * scaled_time]))
    rates = np.hstack([indicators * scaled_time, scaled_time])  # the last is the reference's
    df = sizes.sum() - rates.shape[1] - compute_basis(rate_covariates).shape[1]
    for feature, response in zip(study.features, study.values.T, strict=True):
        if df < MIN_RESIDUAL_DF or not is_estimable(basis, np.column_stack([rates, response])):
            continue
        fixed = np.hstack([rates, basis * np.sqrt(len(basis))])
        coefficients, covariance = fit_mixed_model(response, fixed, time, index)
        coefficients, se = np.array([coefficients, np.sqrt(covariance.diagonal())]) / time.std()
        reference_rate = coefficients[len(others)]
        for other, difference, error in zip(others, coefficients, se, strict=False):
            pair = int(sizes[other]), int(sizes[reference])
            rate_sd = error / np.sqrt(1 / pair[0] + 1 / pair[1])  # of one participant's rate
            estimate = Estimate(float(difference), float(error), float(df), float(rate_sd))
            means = reference_rate + difference, reference_rate
            yield Contrast(feature, other, pair, means, estimate)
