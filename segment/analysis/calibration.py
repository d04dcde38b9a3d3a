"""Platt scaling from class scores to probabilities: a common slope, and an offset per class.

Every candidate of the hyperparameter search is fitted in one batch, inside the permutation loop.
"""

from dataclasses import dataclass

import numpy as np

from segment.image.volume import Array

MIN_SLOPE = 0.05  # log odds per SD of score: uninformative scores keep their order
RIDGE = 0.1  # in participants: keeps Newton's step finite, and is otherwise negligible
MAX_ITERATIONS = 20
MAX_STEP, TOLERANCE = 2.0, 0.01  # of a Newton step, in log odds


@dataclass(frozen=True, eq=False)
class Calibration:
    """For each candidate, the probabilities are `softmax(slope * scores + offsets)`."""

    slope: Array  # (candidate_count,)
    offsets: Array  # (candidate_count, class_count)
    loss: Array  # (candidate_count, row_count): the weighted log loss


def softmax(logits: Array, axis: int) -> Array:
    """As scipy's, whose argument handling costs more than the arithmetic on small arrays."""
    exponentials = np.exp(logits - logits.max(axis=axis, keepdims=True))
    return exponentials / exponentials.sum(axis=axis, keepdims=True)


def fit_calibration(scores: Array, classes: Array, weights: Array) -> Calibration:
    """Fit Platt scaling to held-out scores, for classes of equal prior probability.

    The labels are smoothed as in Platt's method, so that separable classes get a finite slope.

    Parameters
    ----------
    scores : (candidate_count, class_count, row_count)
    classes : (row_count,)
        The true class indices.
    weights : (row_count,)
        They sum to 1 over each participant's rows.
    """
    candidate_count, class_count, _ = scores.shape
    class_sizes = np.bincount(classes, weights, class_count)
    weights = weights * class_sizes.mean() / class_sizes[classes]
    smoothing = 1 / (class_sizes[classes] + 2)
    in_class = np.arange(class_count)[:, None] == classes
    targets = np.where(in_class, 1 - smoothing, smoothing / (class_count - 1))

    centre = scores @ weights / weights.sum()
    z = scores - centre[:, :, None]
    z -= z.mean(axis=1, keepdims=True)
    scale = np.sqrt((z**2 @ weights).mean(axis=1) / weights.sum()) + 1e-12
    z /= scale[:, None, None]
    weighted_targets = targets * weights
    observed = np.empty((candidate_count, 1 + class_count))  # the sufficient statistics
    observed[:, 0] = (z * weighted_targets).sum(axis=(1, 2))
    observed[:, 1:] = targets @ weights

    def compute_probabilities(parameters: Array) -> Array:
        return softmax(parameters[:, :1, None] * z + parameters[:, 1:, None], axis=1)

    parameters = np.zeros_like(observed)  # the slope, then the offsets
    parameters[:, 0] = MIN_SLOPE
    for _ in range(MAX_ITERATIONS):
        expected, hessian = _compute_moments(z, compute_probabilities(parameters), weights)
        gradient = observed - expected - RIDGE * parameters
        step = np.linalg.solve(hessian, gradient[:, :, None])[:, :, 0].clip(-MAX_STEP, MAX_STEP)
        step[:, 0] = np.maximum(step[:, 0], MIN_SLOPE - parameters[:, 0])
        parameters += step
        if np.abs(step).max() < TOLERANCE:
            break
    slope = parameters[:, 0] / scale
    log_p = np.log(compute_probabilities(parameters) + np.finfo(float).tiny)
    loss = -(weighted_targets * log_p).sum(axis=1)
    return Calibration(slope, parameters[:, 1:] - slope[:, None] * centre, loss)


def _compute_moments(z: Array, p: Array, weights: Array) -> tuple[Array, Array]:
    """Return the expected sufficient statistics, and their covariance plus the ridge."""
    pz = p * z
    means = np.concatenate([pz.sum(axis=1, keepdims=True), p], axis=1)
    expected = means @ weights
    hessian = -(means * weights) @ means.transpose(0, 2, 1)
    hessian[:, 0, 0] += (pz * z @ weights).sum(axis=1) + RIDGE
    hessian[:, 0, 1:] += pz @ weights
    hessian[:, 1:, 0] = hessian[:, 0, 1:]
    diagonal = np.arange(1, means.shape[1])
    hessian[:, diagonal, diagonal] += expected[:, 1:] + RIDGE
    return expected, hessian
