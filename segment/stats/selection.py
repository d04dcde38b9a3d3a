"""Model selection by the prediction of held-out data (Thacker, 2011)."""

import numpy as np
from numpy.typing import ArrayLike

from segment.image.volume import Array


def aic(log_likelihood: float, n_parameters: int) -> float:
    """Compute Akaike's criterion from a maximised `log_likelihood`; lower is better.

    >>> aic(-10.0, 2)
    24.0
    """
    return -2 * log_likelihood + 2 * n_parameters


def nic(log_likelihood: float, hessian: ArrayLike, scores: ArrayLike) -> float:
    """Compute the network information criterion: AIC with an effective number of parameters.

    For a correct, well-determined model it tends to the AIC.

    Parameters
    ----------
    log_likelihood
        At its maximum.
    hessian : (parameter_count, parameter_count)
        Of the negative log likelihood.
    scores : (observation_count, parameter_count)
        The gradient of each observation's log likelihood.
    """
    gradients = np.asarray(scores, float)
    effective_parameter_count = np.trace(
        np.linalg.pinv(np.asarray(hessian, float)) @ gradients.T @ gradients
    )
    return float(-2 * log_likelihood + 2 * effective_parameter_count)


def predictive_overlap(
    observed: ArrayLike,
    sigma: ArrayLike,
    predicted: ArrayLike,
    jacobian: ArrayLike,
    covariance: ArrayLike,
) -> float:
    """Compute the mean Bhattacharyya overlap of measurements and predictions; higher is better.

    Each prediction's variance includes that of the parameters, which penalises needless ones.

    Parameters
    ----------
    observed, sigma, predicted : (observation_count,)
        The measurements, their Gaussian SDs and the model's predictions.
    jacobian : (observation_count, parameter_count)
        The derivatives of the predictions.
    covariance : (parameter_count, parameter_count)
        Of the fitted parameters.

    Examples
    --------
    >>> predictive_overlap([1.0], 0.5, [1.0], [[1.0]], [[0.0]])
    1.0
    """
    gradients, measurement_variance = np.asarray(jacobian, float), np.asarray(sigma, float) ** 2
    prediction_variance = measurement_variance + np.einsum(
        "di,ij,dj->d", gradients, np.asarray(covariance, float), gradients
    )
    variance_sum = measurement_variance + prediction_variance
    squared_residuals = (np.asarray(observed, float) - np.asarray(predicted, float)) ** 2
    overlap = np.sqrt(
        2 * np.sqrt(measurement_variance * prediction_variance) / variance_sum
    ) * np.exp(-squared_residuals / (4 * variance_sum))
    return float(overlap.mean())


def held_out_weights(scores: ArrayLike) -> Array:
    """Compute weights for model averaging, which sum to 1.

    A model's weight is Gaussian in its mean difference from the best, in standard errors.

    Parameters
    ----------
    scores : (model_count, block_count)
        Each model's score on each held-out block; higher is better.

    Examples
    --------
    >>> held_out_weights([[1, 2, 3], [5, 6.1, 7], [5.1, 6, 7]]).round(2)
    array([0. , 0.5, 0.5])
    """
    block_scores = np.asarray(scores, float)
    differences = block_scores[block_scores.mean(axis=1).argmax()] - block_scores
    error = differences.std(axis=1, ddof=1) / np.sqrt(block_scores.shape[1])
    weights = np.exp(-0.5 * np.minimum(differences.mean(axis=1) / (error + 1e-12), 30) ** 2)
    return weights / weights.sum()


def combine_measurements(values: ArrayLike, errors: ArrayLike) -> tuple[float, float]:
    """Compute the inverse-variance weighted mean of measurements, and its standard error.

    Prior knowledge enters a fit this way, as one more measurement, so precise data outweigh it.

    Parameters
    ----------
    values, errors : (measurement_count,)
        Independent measurements and their standard errors.

    Examples
    --------
    >>> np.round(combine_measurements([1.0, 2.0], [0.3, 0.4]), 2)
    array([1.36, 0.24])
    """
    weights = 1 / np.square(np.asarray(errors, float))
    mean = np.average(np.asarray(values, float), weights=weights)
    return float(mean), float(weights.sum() ** -0.5)
