"""Normative models: each feature is Box-Cox normal, with mean and SD that follow covariates.

Scoring needs numpy alone, since `segment run` does it and scipy takes long to import.
"""

import math
from collections.abc import Mapping, Sequence
from copy import replace
from pathlib import Path
from statistics import NormalDist

import msgspec
import numpy as np
from numpy.typing import ArrayLike

from segment.analysis.covariates import (
    Covariates,
    Design,
    LocationScaleModel,
    Term,
    build_design,
    compute_leverage,
    fit_location_scale,
)
from segment.analysis.participants import compute_row_weights
from segment.analysis.study import NOTICE, RowCounts, format_list
from segment.analysis.values import is_age
from segment.errors import Flag, InputError
from segment.image.volume import Array
from segment.io.documents import DocumentFormat

POWERS = (1.0, 0.75, 0.5, 0.25, 0.0)  # Box-Cox: from normal to log-normal, as ventricles are
RELATIVE_SHIFT = 0.01  # of the mean, added first, so that an empty region has a logarithm
# In calibration the original variance has the weight of this many controls. That corresponds to
# residual SDs that differ between sites by about a quarter.
CALIBRATION_PRIOR_DF = 10
CENTILES = (2.5, 50.0, 97.5)
AGE_EXTRAPOLATION = 0.1  # of the controls' age range: how far a user's own norms are extrapolated
CURVE_POINT_COUNT = 60
MIN_DF = 2.0  # far extrapolation would give fewer, where the conversion from t to z is inexact


class Norm(msgspec.Struct, frozen=True, eq=False):
    """The distribution of one feature among controls.

    The methods take `extra_variance`, a further variance on the Box-Cox scale.
    """

    feature: str
    control_count: int = msgspec.field(name="people")
    power: float
    shift: float
    model: LocationScaleModel = msgspec.field(name="trend")
    typical_se: float | None = None  # the controls' median standard error, on the Box-Cox scale

    def compute_z(self, values: ArrayLike, design: Design, extra_variance: ArrayLike = 0) -> Array:
        """Return the normal deviates that have the centiles of `values`, one for each row."""
        centre, scale, df = self._predict(design, extra_variance)
        return convert_t_to_z((self.transform(values) - centre) / scale, df)

    def compute_centile(self, centile: float, design: Design, extra_variance: float = 0) -> Array:
        """Return the value below which `centile` percent of controls lie, for each row."""
        centre, scale, df = self._predict(design, extra_variance)
        y = centre + scale * convert_z_to_t(NormalDist().inv_cdf(centile / 100), df)
        values = np.maximum(1 + self.power * y, 0) ** (1 / self.power) if self.power else np.exp(y)
        return np.maximum(values - self.shift, 0)

    def compute_extra_variance(
        self, values: ArrayLike, se: ArrayLike, design: Design, is_other_protocol: bool = False
    ) -> Array:
        """Return the variance of measurement error that the controls' scatter does not include.

        Within a protocol, that is the excess of a scan's error `se` over theirs. Between protocols
        the systematic errors of both add, as in a comparison of two scans. It is 0 without errors.
        """
        typical_se = np.nan if self.typical_se is None else self.typical_se
        sign = 1 if is_other_protocol else -1
        return np.fmax(self.transform_se(values, se, design) ** 2 + sign * typical_se**2, 0)

    def transform(self, values: ArrayLike) -> Array:
        """Apply the Box-Cox transform."""
        shifted = np.maximum(np.add(values, self.shift), 1e-6 * self.shift)
        return (shifted**self.power - 1) / self.power if self.power else np.log(shifted)

    def transform_se(self, values: ArrayLike, se: ArrayLike, design: Design) -> Array:
        """Convert standard errors to the Box-Cox scale.

        Below the median, the slope at the median is used: it is unbounded towards zero.
        """
        values = np.maximum(values, self.compute_centile(50, design))
        return self.transform(np.add(values, se)) - self.transform(values)

    def _predict(self, design: Design, extra_variance: ArrayLike) -> tuple[Array, Array, Array]:
        """Return the centre, scale and degrees of freedom of Student's t for a new participant."""
        model = self.model
        inflation = 1 + compute_leverage(design.mean, model.mean_covariance)
        variance = model.predict_sd(design)[:, 0] ** 2 * inflation + extra_variance
        # A variance with n degrees of freedom has a log whose variance is 2 / n.
        df = 2 / compute_leverage(design.variance, model.log_variance_covariance)
        return model.predict_mean(design)[:, 0], np.sqrt(variance), np.maximum(df, MIN_DF)


class Reference(msgspec.Struct, frozen=True):
    """The provenance of published norms."""

    population: str
    credit: str
    licence: str
    is_calibrated: bool = False  # to one site; until then the norms are meant for any protocol


class Norms(msgspec.Struct, frozen=True, eq=False):
    """A norm for each feature. It holds coefficients and ranges, and no control's row."""

    counts: RowCounts
    flags: tuple[Flag, ...]
    protocol: dict[str, tuple[str, ...]]  # the controls' values of PROTOCOL_COLUMNS
    terms: tuple[Term, ...]
    norms: tuple[Norm, ...] = msgspec.field(name="regions")
    reference: Reference | None = None
    keep_flags: tuple[str, ...] = ()
    notice: str = NOTICE

    @property
    def features(self) -> tuple[str, ...]:
        return tuple(norm.feature for norm in self.norms)

    @property
    def population(self) -> str:
        """Whom the norms describe, as sentences."""
        terms = "; ".join(f"{term.name} {term.describe()}" for term in self.terms)
        if not self.reference:
            return f"{self.counts.people} controls" + (f" ({terms})." if terms else ".")
        calibration = f" Calibrated with {self.counts.people} local controls."
        return self.reference.population + calibration * self.reference.is_calibrated

    @property
    def credit(self) -> str:
        """The source and licence of published norms; empty for a user's own."""
        return f"{self.reference.credit} {self.reference.licence}" if self.reference else ""

    @property
    def age_term(self) -> Term | None:
        return next((term for term in self.terms if is_age(term.name) and not term.levels), None)

    def build_design(self, covariates: Covariates) -> Design:
        return build_design(self.terms, covariates, max(map(len, covariates.values()), default=1))

    def covers_ages(self, ages: Array) -> Array:
        """Which ages get a centile: those in the whole years that the controls span."""
        low, high = self.age_term.limits if self.age_term else (-1e9, 1e9)
        margin = 0 if self.reference else AGE_EXTRAPOLATION * (high - low)
        return (ages >= math.floor(low - margin)) & (ages < math.floor(high + margin) + 1)

    def compute_age_curves(
        self,
        feature: str,
        centiles: Sequence[float] = CENTILES,
        covariates: Mapping[str, float | str] | None = None,
        extra_variance: float = 0,
    ) -> tuple[Array, Array] | None:
        """Compute centile curves over the controls' ages.

        Parameters
        ----------
        feature
            One of `features`.
        centiles
            In percent.
        covariates
            The values of the other covariates; by default their averages.
        extra_variance
            As in `Norm`.

        Returns
        -------
        ages : (age_count,)
        values : (centile_count, age_count)
            In the feature's unit. The result is None if age is not a covariate.
        """
        if feature not in self.features:
            raise InputError(f"The norms lack {feature}. They have {format_list(self.features)}.")
        if not (age := self.age_term):
            return None
        ages = np.linspace(age.limits[0], age.limits[1], CURVE_POINT_COUNT)
        fixed = {t.name: (covariates or {}).get(t.name, t.get_average()) for t in self.terms}
        arrays = {name: np.full(len(ages), value) for name, value in fixed.items()}
        design = self.build_design(arrays | {age.name: ages})
        norm = self.norms[self.features.index(feature)]
        return ages, np.array([norm.compute_centile(c, design, extra_variance) for c in centiles])

    def save(self, path: str | Path) -> None:
        """Write the norms as JSON."""
        NORMS_FORMAT.write(path, self)


NORMS_FORMAT = DocumentFormat(
    kind="norms",
    content_type=Norms,
    remedy="Give a file written by `segment norms`.",
    migrations={1: dict},  # version 2 adds optional keys, without which a reader would be wrong
)


def fit_norm(feature: str, values: Array, se: Array, design: Design, participants: Array) -> Norm:
    """Fit one feature at each of POWERS, and return the fit of greatest likelihood.

    Parameters
    ----------
    feature
    values, se : (row_count,)
        No value is missing or negative. `se` may be NaN.
    design
        A column of zeros is left out, whatever it later holds.
    participants : (row_count,)
        The participant index of each row.
    """
    weights = compute_row_weights(participants)
    shift = RELATIVE_SHIFT * float(np.average(values, weights=weights))
    logs = np.log(values + shift)
    y = np.column_stack([np.expm1(power * logs) / power if power else logs for power in POWERS])
    model = fit_location_scale(y, design, participants)
    sd = model.predict_sd(design)
    loss = weights @ (((y - model.predict_mean(design)) / sd) ** 2 / 2 + np.log(sd))
    best = int(np.argmin(loss - np.array(POWERS) * (weights @ logs)))  # with the Jacobian
    is_used = design.variance.any(axis=0)
    model = LocationScaleModel(
        model.mean[:, [best]],
        model.log_variance[:, [best]],
        model.mean_covariance,
        model.log_variance_covariance * np.outer(is_used, is_used),
    )
    norm = Norm(feature, int(participants.max()) + 1, POWERS[best], shift, model)
    return _with_typical_se(norm, values, se, design)


def calibrate_norm(
    norm: Norm, values: Array, se: Array, design: Design, participants: Array
) -> Norm:
    """Refit the intercepts of the mean and log variance to local controls.

    The effects of the covariates are kept. The parameters are those of `fit_norm`.
    """
    model, count = norm.model, int(participants.max()) + 1
    weights, sd = compute_row_weights(participants), model.predict_sd(design)[:, 0]
    precisions = weights / sd**2
    residuals = norm.transform(values) - model.predict_mean(design)[:, 0]
    offset = np.average(residuals, weights=precisions)
    df = CALIBRATION_PRIOR_DF + count - 1
    variance_ratio = (CALIBRATION_PRIOR_DF + precisions @ (residuals - offset) ** 2) / df

    def shift_intercept(coefficients: Array, change: float) -> Array:
        return coefficients + change * np.eye(len(coefficients), 1)

    def anchor(covariance: Array, centre: Array, intercept_variance: float) -> Array:
        """Return the covariance once the fitted value at `centre` has been estimated anew."""
        intercept = np.eye(len(covariance), 1)
        update = np.eye(len(covariance)) - intercept * centre
        return update @ covariance @ update.T + intercept_variance * intercept @ intercept.T

    calibrated = LocationScaleModel(
        shift_intercept(model.mean, offset),
        shift_intercept(model.log_variance, np.log(variance_ratio)),
        anchor(model.mean_covariance, np.average(design.mean, 0, precisions), 1 / count),
        anchor(model.log_variance_covariance, np.average(design.variance, 0, weights), 2 / df),
    )
    return _with_typical_se(replace(norm, model=calibrated), values, se, design)


def convert_t_to_z(t: Array, df: Array) -> Array:
    """Return the normal deviate with the centile of Student's `t`, by Hill's algorithm 395.

    >>> convert_t_to_z(np.array(2.228139), np.array(10)).round(4)
    np.float64(1.96)
    """
    y = (df - 0.5) * np.log1p(t**2 / df)
    return np.sign(t) * np.sqrt(y) * _compute_hill_factor(y, df)


def convert_z_to_t(z: float, df: Array) -> Array:
    """Invert `convert_t_to_z`. The factor is near 1, so fixed-point iteration converges fast."""
    y = np.full_like(df, z**2)
    for _ in range(6):
        y = (z / _compute_hill_factor(y, df)) ** 2
    return np.sign(z) * np.sqrt(df * np.expm1(y / (df - 0.5)))


def _compute_hill_factor(y: Array, df: Array) -> Array:
    b = 48 * (df - 0.5) ** 2
    return 1 + ((((-0.4 * y - 3.3) * y - 24) * y - 85.5) / (0.8 * y**2 + 100 + b) + y + 3) / b


def _with_typical_se(norm: Norm, values: Array, se: Array, design: Design) -> Norm:
    if np.isnan(se).all():
        return replace(norm, typical_se=None)
    return replace(norm, typical_se=float(np.nanmedian(norm.transform_se(values, se, design))))
