"""ComBat: the empirical Bayes removal of batch effects in mean and variance.

The method is that of Johnson, Li and Rabinovic (2007), with covariates as in neuroCombat, against
which it is tested. The packages for it reject missing values, count a participant's scans
separately, and have no fitted state that can be stored as plain data.
"""

from collections.abc import Sequence

import msgspec
import numpy as np

from segment.analysis.columns import parse_feature
from segment.analysis.covariates import invert_information
from segment.analysis.participants import compute_row_weights
from segment.analysis.study import Study, format_list, group_columns_by_missing_values
from segment.errors import InputError
from segment.image.volume import Array

MIN_BATCH_SIZE = 5  # participants: with fewer, a batch's variance is mostly the prior's
MIN_FAMILY_SIZE = 3  # features: the fewest from which a prior is estimated
MAX_ITERATIONS, TOLERANCE = 200, 1e-6  # of the posterior means, in SDs


class Combat(msgspec.Struct, frozen=True, eq=False):
    """Fitted batch effects. The last axis of every array is the feature."""

    column: str
    batches: tuple[str, ...]
    coefficients: Array  # (design column, feature): the mean without any batch effect
    shift: Array  # (batch, feature), in the features' units
    scale: Array  # (batch, feature): the batch's residual SD divided by the pooled one

    def remove_batch_effects(self, values: Array, design: Array, batches: Array) -> Array:
        """Adjust `values`, shaped (row_count, feature_count). An unknown batch is unchanged."""
        expected, adjusted = design @ self.coefficients, values.copy()
        for name, shift, scale in zip(self.batches, self.shift, self.scale, strict=True):
            rows = batches == name
            adjusted[rows] = expected[rows] + (values[rows] - expected[rows] - shift) / scale
        return adjusted


def fit_combat(study: Study, values: Array, design: Array, column: str) -> Combat:
    """Fit ComBat with parametric priors, counting each participant once.

    Parameters
    ----------
    study
        It gives the features' names, the participants, and the batches in `variables[column]`.
    values : (row_count, feature_count)
        NaN is missing. A constant feature is not adjusted.
    design : (row_count, column_count)
        The intercept, then the covariates whose effects are preserved.
    column
        The name of the batch column.
    """
    batches, batch_index = np.unique(study.variables[column], return_inverse=True)
    indicators = (batch_index[:, None] == np.arange(len(batches))).astype(float)
    coefficients = np.zeros((design.shape[1], values.shape[1]))
    sd = np.zeros(values.shape[1])
    counts, means, squares = np.zeros((3, len(batches), values.shape[1]))
    for rows, features in group_columns_by_missing_values(values):
        weights = compute_row_weights(study.participant_index[rows])
        x, y = np.hstack([indicators[rows], design[rows, 1:]]), values[np.ix_(rows, features)]
        fitted = np.linalg.pinv((x.T * weights) @ x, 1e-10, True) @ ((x.T * weights) @ y)
        sizes = weights @ indicators[rows]
        intercept = sizes @ fitted[: len(batches)] / sizes.sum()
        coefficients[:, features] = np.vstack([intercept, fitted[len(batches) :]])
        counts[:, features] = sizes[:, None]
        means[:, features] = fitted[: len(batches)] - intercept
        squares[:, features] = (indicators[rows].T * weights) @ (y - x @ fitted) ** 2
        pooled_sd = np.sqrt(squares[:, features].sum(axis=0) / sizes.sum())
        sd[features] = np.where(pooled_sd > 1e-9 * np.abs(intercept), pooled_sd, 0)

    shift, scale = np.zeros_like(means), np.ones_like(means)
    for family in _group_features(study.features):
        for batch in range(len(batches)):
            features = [index for index in family if sd[index] > 0 and counts[batch, index] > 1]
            key, unit = (batch, features), sd[features]
            mean, variance = _shrink(counts[key], means[key] / unit, squares[key] / unit**2)
            shift[key], scale[key] = mean * unit, np.sqrt(np.where(variance > 1e-12, variance, 1))
    return Combat(column, tuple(batches.tolist()), coefficients, shift, scale)


def validate_batches(study: Study, column: str, design: Array) -> None:
    """Raise InputError unless `column` has two or more batches, all large enough for `design`."""
    batches = study.variables[column]
    names = np.unique(batches).tolist()
    if len(names) < 2:
        raise InputError(f"{study.source}: {column} is {names[0]!r} throughout: one batch only.")
    small = [
        f"{name!r} has {size} (lines {format_list(study.lines[batches == name].tolist())})"
        for name in names
        if (size := len(np.unique(study.participant_index[batches == name]))) < MIN_BATCH_SIZE
    ]
    if small:
        raise InputError(
            f"{study.source}: each {column} needs at least {MIN_BATCH_SIZE} participants, but "
            f"{format_list(small)}. Merge these batches with others, or remove their rows."
        )
    columns = np.hstack([batches[:, None] == names, design])
    invert_information(columns, compute_row_weights(study.participant_index))


def _group_features(features: Sequence[str]) -> list[list[int]]:
    """Group the features of one tissue and unit, whose batch effects share a prior."""
    families: dict[tuple[str | None, str], list[int]] = {}
    for index, feature in enumerate(map(parse_feature, features)):
        families.setdefault((feature.tissue, feature.measure), []).append(index)
    return list(families.values())


def _shrink(counts: Array, means: Array, squares: Array) -> tuple[Array, Array]:
    """Return one batch's posterior mean and variance for standardised features.

    The priors are normal and inverse gamma, with the moments of the features' own estimates.
    """
    variances = squares / (counts - 1)
    if len(means) < MIN_FAMILY_SIZE or min(means.var(), variances.var()) < 1e-12:
        return means, variances
    prior_mean, prior_variance = means.mean(), means.var(ddof=1)
    shape = 2 + variances.mean() ** 2 / variances.var(ddof=1)
    rate = variances.mean() * (shape - 1)
    posterior = means
    for _ in range(MAX_ITERATIONS):
        weight = counts * prior_variance / (counts * prior_variance + variances)
        previous, posterior = posterior, weight * means + (1 - weight) * prior_mean
        residual = squares + counts * (means - posterior) ** 2
        variances = (rate + residual / 2) / (counts / 2 + shape - 1)
        if np.abs(posterior - previous).max() < TOLERANCE:
            break
    return posterior, variances
