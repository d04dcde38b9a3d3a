"""Affine and rigid registration of weighted points to an image, by robust Gauss-Newton."""

from dataclasses import dataclass

import numpy as np

from segment.image.volume import Array, Volume, apply_affine, interpolate
from segment.stats import robust_weights

MEAN_HEAD_SCALE = np.array([0.93, 0.95, 0.88])  # of the training heads, relative to ICBM 2009a
SHAPE_SD = 0.08  # of a weak Gaussian prior on the scales, about that mean, and on the shears
EFFECTIVE_POINT_COUNT = 300  # neighbouring residuals are correlated: about this many are not
MIN_OVERLAP = 0.1  # of the target's weight that must be in the field of view
STEP_GAIN = 1.6  # image and target never match exactly, which makes Gauss-Newton steps too short
TOLERANCE_MM = 0.01  # the fit ends when a step moves no point of a head further
_HEAD_CORNER = np.array([70.0, 100, 80, 1])
_GENERATORS = np.eye(12).reshape(12, 3, 4)
_RIGID_GENERATORS = np.array(
    [_GENERATORS[4 * a + b] - _GENERATORS[4 * b + a] for a, b in ((0, 1), (0, 2), (1, 2))]
    + [_GENERATORS[i] for i in (3, 7, 11)]
).reshape(6, 12)
_STRETCH = ((_GENERATORS[:, :, :3] + _GENERATORS[:, :, :3].transpose(0, 2, 1)) / 2).reshape(12, 9).T
_SHAPE_PRECISION = _STRETCH.T @ _STRETCH / SHAPE_SD**2
# The unknowns are the 12 elements of the step, then the gain and the offset of the intensities.
_RIGID_BASIS = np.vstack([np.pad(_RIGID_GENERATORS, ((0, 0), (0, 2))), np.eye(14)[12:]])


@dataclass(frozen=True, eq=False)
class Target:
    """The fixed side of a registration."""

    points_mm: Array  # (3, point_count)
    values: Array  # (point_count,): what the image should show there, up to gain and offset
    weights: Array  # (point_count,)


@dataclass(frozen=True, eq=False)
class Alignment:
    """`affine` maps the target's points into the image; `score` is the correlation there."""

    affine: Array
    score: float


def fit_affine(
    image: Volume, target: Target, start: Array, n_steps: int, rigid: bool = False
) -> Alignment:
    """Refine a transform from the target's coordinates to the image's world coordinates.

    Parameters
    ----------
    image : Volume
        The moving image. Points outside its field of view are ignored.
    target : Target
    start : (4, 4)
        The initial transform.
    n_steps : int
        The maximum number of Gauss-Newton steps.
    rigid : bool
        Fit 6 parameters instead of 12, without the prior on head shape.

    Returns
    -------
    Alignment
        Its score is -1 if the points left the field of view or lie on a constant region.
    """
    affine, world_to_index = start, np.linalg.inv(image.affine)
    homogeneous = np.vstack([target.points_mm, np.ones_like(target.values)]).astype(np.float32)
    inlier_weights = np.ones_like(target.values)
    jacobian = np.ones((14, len(target.values)), np.float32)
    step_mm = np.inf
    for step_index in range(n_steps + 1):
        to_index = world_to_index @ affine
        index = apply_affine(to_index, homogeneous[:3])
        fov_weights = target.weights * image.contains_indices(index)
        # The interpolant's own gradient is discontinuous, so a fit by it would not converge.
        samples = interpolate(image.with_gradient, index).T.copy()
        observed, gradient = samples[0], samples[1:]
        has_overlap = fov_weights.sum() >= MIN_OVERLAP * target.weights.sum()
        if not has_overlap or np.ptp(observed[fov_weights > 0]) < 1e-6:
            return Alignment(affine, -1.0)
        if step_index == n_steps or step_mm < TOLERANCE_MM:
            break
        # The target is regressed on the image. In the other direction the affine would shrink
        # onto any uniform region.
        weights = fov_weights * inlier_weights
        observed, expected = (
            _centre_values(observed, weights),
            _centre_values(target.values, weights),
        )
        gain = np.sqrt((weights @ expected**2) / (weights @ observed**2 + 1e-12))
        residual = expected - gain * observed
        sigma = np.sqrt(weights @ residual**2 / weights.sum()) + 1e-6
        inlier_weights = robust_weights(residual, sigma)
        gradient = (gain * to_index[:3, :3].T).astype(np.float32) @ gradient
        np.multiply(gradient[:, None], homogeneous, out=jacobian[:12].reshape(3, 4, -1))
        jacobian[12] = observed
        precision = EFFECTIVE_POINT_COUNT / weights.sum() / sigma**2
        weighted = jacobian * (fov_weights * inlier_weights * precision)
        step = _solve_step(weighted @ jacobian.T, weighted @ residual, affine, rigid)
        step_mm = float((np.abs(step) @ _HEAD_CORNER).max())
        affine = affine + affine[:, :3] @ step
        if rigid:
            affine[:3, :3] = extract_rotation(affine)
    return Alignment(affine, compute_correlation(observed, target.values, fov_weights))


def extract_rotation(affine: Array) -> Array:
    """Return the (3, 3) orthogonal factor of the polar decomposition of a (4, 4) affine."""
    left, _, right = np.linalg.svd(affine[:3, :3])
    return left @ right


def compute_correlation(first: Array, second: Array, weights: Array) -> float:
    """Compute the weighted Pearson correlation of two vectors."""
    first, second = _centre_values(first, weights), _centre_values(second, weights)
    norm = np.sqrt((weights @ first**2) * (weights @ second**2))
    return float(weights @ (first * second) / (norm + 1e-12))


def _solve_step(normal_matrix: Array, rhs: Array, affine: Array, rigid: bool) -> Array:
    """Solve the normal equations for the (3, 4) step."""
    normal_matrix, rhs = normal_matrix.astype(float), rhs.astype(float)
    basis = _RIGID_BASIS if rigid else np.eye(14)
    if not rigid:
        strain = extract_rotation(affine).T @ affine[:3, :3] / MEAN_HEAD_SCALE - np.eye(3)
        normal_matrix[:12, :12] += _SHAPE_PRECISION
        rhs[:12] -= _STRETCH.T @ strain.ravel() / SHAPE_SD**2
    reduced = basis @ normal_matrix @ basis.T + 1e-6 * np.eye(len(basis))
    return STEP_GAIN * (basis.T @ np.linalg.solve(reduced, basis @ rhs))[:12].reshape(3, 4)


def _centre_values(values: Array, weights: Array) -> Array:
    return values - weights @ values / weights.sum()
