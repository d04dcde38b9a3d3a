"""The smooth fields that shape a simulated head: distance transforms and Gaussian noise."""

from itertools import pairwise

import numpy as np

from segment.image.volume import Array, Volume, apply_separable, find_bounding_box
from segment.threads import map_in_threads

MAX_DISTANCE = 99  # voxels; the sum of three squares fits in 16 bits
SLAB_PLANES = 4  # a slab and its copies fit in a core's cache
MIN_KERNEL_WEIGHT = 1e-4  # weights near underflow slow a matrix product a hundredfold


def compute_signed_distance(mask: Array, limit: int = MAX_DISTANCE) -> Array:
    """Compute the smoothed distance to a 3D mask's edge, up to `limit` voxels; negative inside."""
    if mask.all() or not mask.any():
        return np.full(mask.shape, -limit if mask.any() else limit, np.float32)
    distance, box = compute_distance(mask, limit) - 0.5, find_bounding_box(mask, 1)
    distance[box] -= np.maximum(compute_distance(~mask[box], limit) - 1, 0)
    return Volume(distance, np.eye(4)).smooth(0.5).data


def compute_distance(mask: Array, limit: int = MAX_DISTANCE) -> Array:
    """Compute the distance to the nearest voxel of a 3D mask, up to `limit` voxels.

    The transform is exact, and its time grows with `limit`. On a head's masks it takes at most half
    the time of ITK's, which would be a third of a simulation.

    >>> compute_distance(np.array([[[True, False, False]]]))
    array([[[0., 1., 2.]]], dtype=float32)
    """
    along_x = ~mask * np.uint8(limit)
    for planes in (along_x, along_x[::-1]):
        for previous, plane in pairwise(planes):
            np.minimum(plane, previous + 1, out=plane)
    box = find_bounding_box(mask) if mask.any() else (slice(0, 0),) * 3
    distance = np.empty(mask.shape, np.float32)

    def transform_slab(start: int) -> None:
        slab = slice(start, start + SLAB_PLANES)
        squared = np.square(along_x[slab], dtype=np.uint16)
        squared[..., box[2]] = _minimise_along_axis(squared[..., box[2]], 1)
        np.sqrt(_minimise_along_axis(squared, 2), out=distance[slab])

    map_in_threads(transform_slab, range(0, len(mask), SLAB_PLANES))
    return distance


def draw_random_field(shape: tuple[int, ...], scale: float, rng: np.random.Generator) -> Array:
    """Draw a float32 Gaussian field of unit variance, correlated over about `scale` voxels."""
    kernels = []
    for length in shape:
        knots = np.arange(-2 * scale, length + 2 * scale, scale)
        kernel = np.exp(-((np.subtract.outer(np.arange(length), knots) / scale) ** 2))
        kernel[kernel < MIN_KERNEL_WEIGHT] = 0
        kernels.append(kernel / np.linalg.norm(kernel, axis=1, keepdims=True))
    return apply_separable(rng.standard_normal([k.shape[1] for k in kernels], np.float32), kernels)


def _minimise_along_axis(squared: Array, axis: int) -> Array:
    """Return the minimum over j of `squared[j] + (i - j)²`, for each index i along `axis`."""
    source = np.ascontiguousarray(squared.swapaxes(0, axis))
    minimum, shifted = source.copy(), np.empty_like(source)
    for offset in range(1, len(source)):
        if offset % 4 == 1 and offset**2 >= minimum.max(initial=0):  # no further voxel is nearer
            break
        np.add(source, np.uint16(offset**2), out=shifted)
        np.minimum(minimum[offset:], shifted[:-offset], out=minimum[offset:])
        np.minimum(minimum[:-offset], shifted[offset:], out=minimum[:-offset])
    return minimum.swapaxes(0, axis)
