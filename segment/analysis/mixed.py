"""A linear mixed model with a random intercept and slope for each participant, fitted by REML.

It gives the estimates of statsmodels' MixedLM, which loops over participants in Python and takes
thousands of times as long: see `benchmarks/classifier.py libraries`. Here the
likelihood needs only 2 x 2 matrices, computed for all participants at once.
"""

import numpy as np
lazy from scipy import optimize

from segment.image.volume import Array

# The parameters are the log SDs of the random intercept and slope, relative to the residual SD,
# and their correlation. Time is standardised, so the bounds and the start suit any unit.
BOUNDS = ((-6.0, 9.0), (-6.0, 9.0), (-1.0, 1.0))
START = (1.5, 0.0, 0.0)


def fit_mixed_model(
    response: Array, fixed: Array, time: Array, participant_index: Array
) -> tuple[Array, Array]:
    """Fit the model with an unstructured covariance of the random effects.

    Parameters
    ----------
    response, time, participant_index : (row_count,)
    fixed : (row_count, coefficient_count)
        The design of the fixed effects, of full rank.

    Returns
    -------
    coefficients : (coefficient_count,)
    covariance : (coefficient_count, coefficient_count)
    """
    # Removing the least-squares fit first avoids cancellation in the cross-products.
    initial = np.linalg.solve(fixed.T @ fixed, fixed.T @ response)
    columns = np.vstack([fixed.T, response - fixed @ initial])
    random = (np.ones(len(time)), (time - time.mean()) / time.std())
    zz = np.array([[np.bincount(participant_index, a * b) for b in random] for a in random])
    zm = np.array([[np.bincount(participant_index, a * b) for b in columns] for a in random])
    products, residual_df = columns @ columns.T, len(response) - fixed.shape[1]

    def evaluate(parameters: Array) -> tuple[float, Array, Array, Array]:
        """Return the profiled deviance, its gradient, the coefficients and their covariance."""
        sd, correlation = np.exp(parameters[:2]), parameters[2]
        g = np.outer(sd, sd) * [[1, correlation], [correlation, 1]]
        (a, b), (c, d) = g @ zz + np.eye(2)[:, :, None]  # I + Z'Z G, for each participant
        determinant = a * d - b * c
        inverse = np.array([[d, -b], [-c, a]]) / determinant
        zvm = inverse[:, 0, None] * zm[0] + inverse[:, 1, None] * zm[1]  # Z' V^-1 [X y]
        mvm = products - (zm @ np.tensordot(g, zvm, 1).transpose(0, 2, 1)).sum(axis=0)
        precision_inverse = np.linalg.inv(mvm[:-1, :-1])
        coefficients = precision_inverse @ mvm[:-1, -1]
        contrast = np.append(-coefficients, 1)
        variance = max(contrast @ mvm @ contrast, 1e-12 * products[-1, -1]) / residual_df
        deviance = np.log(determinant).sum() + np.linalg.slogdet(mvm[:-1, :-1])[1]
        deviance += residual_df * np.log(variance)

        weights = np.outer(contrast, contrast) / variance
        weights[:-1, :-1] += precision_inverse
        by_g = np.einsum("abn,bcn->ac", inverse, zz)
        by_g -= (weights @ zvm).reshape(2, -1) @ zvm.reshape(2, -1).T
        gradient = 2 * np.append((by_g * g).sum(axis=1), by_g[0, 1] * sd.prod())
        scale = np.sqrt(len(response))
        return deviance / scale, gradient / scale, coefficients, variance * precision_inverse

    optimum = optimize.minimize(
        lambda parameters: evaluate(parameters)[:2], START, jac=True, bounds=BOUNDS
    )
    coefficients, covariance = evaluate(optimum.x)[2:]
    return initial + coefficients, covariance
