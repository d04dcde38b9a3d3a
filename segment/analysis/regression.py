"""Tests of regression coefficients with covariates held equal, by statsmodels."""

from dataclasses import dataclass
from typing import Literal

import numpy as np
lazy from scipy import special
lazy from statsmodels.regression.linear_model import OLS

from segment.analysis.covariates import compute_leverage, invert_information
from segment.analysis.significance import ALPHA
from segment.image.volume import Array

RANK_TOLERANCE = 1e-7  # a direction under this fraction of its column's norm is collinear


@dataclass(frozen=True)
class Estimate:
    """A coefficient with its standard error, and Student's degrees of freedom."""

    value: float
    se: float
    df: float
    residual_sd: float

    @property
    def t(self) -> float:
        return self.value / self.se

    @property
    def p(self) -> float:
        """The two-sided p value."""
        return float(2 * special.stdtr(self.df, -abs(self.t)))

    @property
    def interval(self) -> tuple[float, float]:
        """The 95% confidence interval."""
        half_width = float(special.stdtrit(self.df, 1 - ALPHA / 2)) * self.se
        return self.value - half_width, self.value + half_width


class Regression:
    """Least squares on fixed nuisance columns, and on predictors that are tested.

    Parameters
    ----------
    nuisance : (observation_count, column_count)
        The intercept and covariates. Collinear columns are allowed.
    """

    def __init__(self, nuisance: Array) -> None:
        if nuisance.size:
            invert_information(nuisance, np.ones(len(nuisance)))  # validates the sample size
        # An observation with a level of its own tells nothing, and has no robust variance.
        self.rows = (compute_basis(nuisance) ** 2).sum(axis=1) < 1 - RANK_TOLERANCE
        self.basis = compute_basis(nuisance[self.rows])

    def residualise(self, values: Array) -> Array:
        """Return the residuals of `values` on the nuisance columns, for the usable rows."""
        return values[self.rows] - self.basis @ (self.basis.T @ values[self.rows])

    def test_predictors(
        self, response: Array, predictors: Array, errors: Literal["nonrobust", "HC2", "HC3"]
    ) -> list[Estimate]:
        """Estimate the coefficient of each predictor.

        Parameters
        ----------
        response : (observation_count,)
        predictors : (observation_count, predictor_count)
        errors
            statsmodels' `cov_type`. HC2 has Satterthwaite's degrees of freedom, so that two groups
            give Welch's test; the others have the residual degrees of freedom.

        Returns
        -------
        list of Estimate
            Empty if the nuisance columns determine a predictor or the response.
        """
        if not is_estimable(self.basis, np.column_stack([predictors, response])[self.rows]):
            return []
        x = np.column_stack([predictors[self.rows], self.basis])
        model = OLS(response[self.rows], x, hasconst=True)
        with np.errstate(divide="ignore", invalid="ignore"):
            fit = model.fit(cov_type=errors)
        count = predictors.shape[1]
        df = np.full(count, fit.df_resid)
        if errors == "HC2":
            squares = model.pinv_wexog[:count] ** 2
            leverage = compute_leverage(x, fit.normalized_cov_params)
            df = squares.sum(axis=1) ** 2 / (squares**2 @ (1 / (1 - leverage).clip(min=1e-9)))
        if not (np.isfinite(fit.bse[:count]) & (fit.bse[:count] > 0)).all():
            return []
        residual_sd = float(np.sqrt(fit.scale))
        return [
            Estimate(float(fit.params[index]), float(fit.bse[index]), float(df[index]), residual_sd)
            for index in range(count)
        ]


def compute_basis(columns: Array) -> Array:
    """Return an orthonormal basis of the span of `columns`, which have comparable scales."""
    vectors, singular_values, _ = np.linalg.svd(columns, full_matrices=False)
    return vectors[:, singular_values > RANK_TOLERANCE * singular_values.max(initial=0)]


def is_estimable(basis: Array, columns: Array) -> bool:
    """Whether `columns` are linearly independent of each other and of an orthonormal `basis`."""
    norms = np.linalg.norm(columns, axis=0)
    if len(columns) < basis.shape[1] + columns.shape[1] or not norms.all():
        return False
    residuals = (columns - basis @ (basis.T @ columns)) / norms
    return bool(np.linalg.eigvalsh(residuals.T @ residuals)[0] > RANK_TOLERANCE**2)
