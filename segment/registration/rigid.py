"""Symmetric rigid registration of two scans of one person, in any contrasts."""

from collections.abc import Sequence

import numpy as np

from segment.image.volume import Array, Volume, apply_affine
from segment.registration.affine import (
    Alignment,
    Target,
    compute_correlation,
    extract_rotation,
    fit_affine,
)
from segment.registration.atlas import CENTRE_MM, get_probability_map
from segment.registration.search import normalise_local_intensity
from segment.threads import map_in_threads

VOXEL_MM = 2.0  # finer voxels are averaged: the fit is then still good to about 0.05 mm
PYRAMID_SIGMAS_MM = (2.5, 1.2)
ROUND_COUNT, STEP_COUNT = 2, 4  # per level: updates of the intensity mapping, steps after each
BIN_COUNT = 24  # of one scan's intensity, in each of which the other's mean is its prediction
DETAIL_SIGMA_MM = 3.0  # all heads are alike at coarser scales, so only finer ones are scored
INTERIOR_SIGMA_MM, INTERIOR_LEVEL = 9.0, 0.97  # leave the atlas's ICV minus about 17 mm
# Scores at the interior points. Real scans of two people gave up to 0.47; those of one person gave
# at least 0.64 in two contrasts, and 0.9 in one.
MIN_SCORE, MIN_SCORE_SAME_CONTRAST = 0.55, 0.68


def register_rigid(
    first: Volume, second: Volume, points_mm: Array, frames: tuple[Array, Array]
) -> Alignment:
    """Find the rigid transform from the world of `first` to that of `second`.

    Each scan is registered to the other and the two transforms are averaged, so that swapping the
    scans inverts the result.

    Parameters
    ----------
    first, second : Volume
        Non-negative intensities.
    points_mm : (3, point_count)
        Where the scans are compared, in the world of `first`. They should lie within the brain:
        near the skull, bone and CSF are alike in one contrast and opposite in another.
    frames : pair of (4, 4)
        The affine from the atlas to each scan, which gives the starting pose.

    Returns
    -------
    Alignment
        Its `score` is the correlation of fine detail, which tells one person from two. It is the
        better of the two directions, as only one contrast may be a function of the other.
    """
    scans = [normalise_local_intensity(scan.downsample(VOXEL_MM)) for scan in (first, second)]
    poses = [compute_mean_pose([frame], CENTRE_MM) for frame in frames]
    affine = poses[1] @ np.linalg.inv(poses[0])
    for sigma_mm in PYRAMID_SIGMAS_MM:
        a, b = (scan.smooth(sigma_mm) for scan in scans)
        directions = [
            (a, b, points_mm, affine),
            (b, a, apply_affine(affine, points_mm), np.linalg.inv(affine)),
        ]
        forward, backward = map_in_threads(lambda d: _register_one_way(*d), directions)
        affine = compute_mean_pose([forward, np.linalg.inv(backward)], points_mm.mean(axis=1))
    moved_mm = apply_affine(affine, points_mm)
    scores = _score_detail(a, b, points_mm, moved_mm), _score_detail(b, a, moved_mm, points_mm)
    return Alignment(affine, max(scores))


def get_interior_points() -> Array:
    """Return points of the atlas, 4 mm apart and shaped (3, n), that are well inside the skull."""
    interior = get_probability_map("cavity").smooth(INTERIOR_SIGMA_MM)
    sparse = interior.crop((slice(None, None, 2),) * 3)
    return apply_affine(
        sparse.affine, np.array(np.nonzero(sparse.data > INTERIOR_LEVEL), np.float32)
    )


def compute_mean_pose(affines: Sequence[Array], centre_mm: Array) -> Array:
    """Average the rigid parts of affines. The mean of two is halfway between them.

    Parameters
    ----------
    affines : sequence of (4, 4)
    centre_mm : (3,)
        The point that the result maps to the mean of its images.

    Returns
    -------
    (4, 4)

    Examples
    --------
    >>> from segment.image.volume import build_rotation
    >>> mean = compute_mean_pose([np.eye(4), build_rotation((0, 0, 40))], np.zeros(3))
    >>> np.allclose(mean, build_rotation((0, 0, 20)))
    True
    """
    mean, pose = np.mean(affines, axis=0), np.eye(4)
    pose[:3, :3] = extract_rotation(mean)
    pose[:3, 3] = apply_affine(mean, centre_mm) - pose[:3, :3] @ centre_mm
    return pose


def _register_one_way(fixed: Volume, moving: Volume, points_mm: Array, affine: Array) -> Array:
    values = fixed.sample(points_mm)
    in_fov = fixed.contains_indices(apply_affine(np.linalg.inv(fixed.affine), points_mm))
    for _ in range(ROUND_COUNT):
        mapping = _fit_intensity_mapping(values, moving.sample(apply_affine(affine, points_mm)))
        predicted = np.interp(values, *mapping).astype(np.float32)
        target = Target(points_mm, predicted, in_fov.astype(np.float32))
        affine = fit_affine(moving, target, affine, STEP_COUNT, rigid=True).affine
    return affine


def _fit_intensity_mapping(source: Array, target: Array) -> tuple[Array, Array]:
    """Return bin centres of `source`, and the mean of `target` in each bin that is not empty."""
    low, high = np.quantile(source, (0.005, 0.995))
    centres = np.linspace(low, high, BIN_COUNT)
    bin_index = np.digitize(source, (centres[1:] + centres[:-1]) / 2)
    counts, sums = (np.bincount(bin_index, weights, BIN_COUNT) for weights in (None, target))
    return centres[counts > 0], sums[counts > 0] / counts[counts > 0]


def _score_detail(fixed: Volume, moving: Volume, fixed_mm: Array, moving_mm: Array) -> float:
    """Correlate the high-pass part of `moving` with its prediction from `fixed`."""
    mapping = _fit_intensity_mapping(fixed.sample(fixed_mm), moving.sample(moving_mm))
    predicted = fixed.with_data(np.interp(fixed.data, *mapping).astype(np.float32))
    details = (
        image.sample(points) - image.smooth(DETAIL_SIGMA_MM).sample(points)
        for image, points in ((predicted, fixed_mm), (moving, moving_mm))
    )
    return compute_correlation(next(details), next(details), np.ones(fixed_mm.shape[1]))
