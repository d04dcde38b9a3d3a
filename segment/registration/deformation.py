"""Small deformations between registered scans of one person, by Lucas-Kanade optical flow."""

from itertools import combinations_with_replacement

import numpy as np

from segment.image.volume import Array, Volume, upsample

WINDOW_SIGMA_MM = 4.0  # about the width of a gyrus, so that a window holds edges of any direction
DAMPING = 0.02  # relative to the mean structure tensor; stops drift where the image is flat
BLOCK_FACTORS = np.array([2, 2, 2])  # the flow is smooth, so it is solved on every second voxel


def compute_gradient(data: Array, grid: Volume) -> Array:
    """Return central differences per mm, shaped (3, *shape), on an isotropic grid."""
    return np.array(np.gradient(data, float(grid.spacing_mm[0])))


def compute_flow(residuals: Array, gradient: Array, weights: Array, grid: Volume) -> Array:
    """Compute the smooth displacement of each image that best cancels its residual.

    Parameters
    ----------
    residuals : (image_count, *shape)
        Each image minus the template.
    gradient : (3, *shape)
        Of the template, per mm.
    weights : (*shape,)
        Zero where the images are not compared.
    grid : Volume
        Isotropic, with an even number of voxels along each axis.

    Returns
    -------
    (image_count, 3, *shape)
        In mm. The template's point x matches the image's point x + displacement.
    """
    blocks = grid.average_blocks(BLOCK_FACTORS)

    def sum_in_window(data: Array) -> Array:
        return grid.with_data(data).average_blocks(BLOCK_FACTORS).smooth(WINDOW_SIGMA_MM).data

    weighted = gradient * weights
    tensor = np.empty((*blocks.shape, 3, 3), np.float32)
    for a, b in combinations_with_replacement(range(3), 2):
        tensor[..., a, b] = tensor[..., b, a] = sum_in_window(weighted[a] * gradient[b])
    mean_eigenvalue = np.vdot(weighted, gradient) / (3 * weights.sum())
    tensor += np.float32(DAMPING * mean_eigenvalue) * np.eye(3, dtype=np.float32)
    rhs = np.array([[sum_in_window(g * residual) for g in weighted] for residual in residuals])
    flow = -np.linalg.solve(tensor, rhs.transpose(2, 3, 4, 1, 0)).transpose(4, 3, 0, 1, 2)
    return np.array([[upsample(blocks.with_data(axis), grid) for axis in image] for image in flow])


def compute_jacobian_determinant(displacement_mm: Array, grid: Volume) -> Array:
    """Return the local volume ratio of x -> x + displacement, which is shaped (3, *shape).

    >>> grid = Volume(np.zeros((4, 4, 4)), np.eye(4))
    >>> float(compute_jacobian_determinant(0.1 * np.indices(grid.shape), grid).mean().round(3))
    1.331
    """
    x, y, z = (compute_gradient(component, grid) for component in displacement_mm)
    for axis, row in enumerate((x, y, z)):
        row[axis] += 1
    return np.sum([x[i] * (y[i - 2] * z[i - 1] - y[i - 1] * z[i - 2]) for i in range(3)], axis=0)
