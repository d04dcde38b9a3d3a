"""Change in tissue volume between visits, from how their images differ over a shared anatomy.

A smooth deformation takes each visit to the mean of all, and its Jacobian gives the bulk of the
change. The intensity difference that remains on the tissue boundaries is converted to volume, as
in the boundary shift integral. That part finds the widening of sulci, which no smooth deformation
can follow.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from segment.image.volume import Array, Volume, apply_affine
from segment.registration.deformation import (
    compute_flow,
    compute_gradient,
    compute_jacobian_determinant,
)
from segment.volumetry.difference import DifferenceFit, DifferenceModel, Weights

MIN_FLOW_STEPS, MAX_FLOW_STEPS = 2, 8
# The flow has converged when all but this percentage of the voxels move by less than a fraction of
# a voxel: the boundary integral is linear over such a remainder.
MOVING_PERCENT, CONVERGED_VOXELS = 0.5, 0.15
SAMPLED_MARGIN_MM = 2.0  # SD of the blur that widens the mask to where images are sampled
EDGE_SIGMA_MM, EDGE_LEVEL = 1.0, 0.8  # the model is fitted about 1 mm inside the mask, off the dura
BOUNDARY_SIGMA_MM = 0.6
BOUNDARY_EXPONENT = 0.75  # of f (1 - f): the slope of a Gaussian-blurred edge goes as this power
MIN_BOUNDARY_DENSITY = 0.02  # below this a voxel is pure tissue, where a difference is not a shift
MIN_CONTRAST = 0.03  # between two tissues, relative to WM: a fainter boundary cannot be followed
FLOW_OUTLIER_SD = 5.0  # scale of the flow's Cauchy weights: new lesions and ghosts are not motion
FLOW_OUTLIER_MM = 1.0  # the same on an edge, as the shift that would explain the residual
ASSIGNMENT_SIGMA_MM = 1.5  # a boundary's gain goes to the voxels of that tissue this near
MIN_FRACTION = 0.01  # regularises that assignment where a tissue is absent


@dataclass(frozen=True, eq=False)
class SharedAnatomy:
    """The mean of the visits' segmentations, on an isotropic grid at their mean pose."""

    icv: Volume  # the fraction of each voxel that is intracranial
    fractions: Array  # (3, *shape): CSF, GM and WM, as fractions of the voxel
    is_observed: Array  # (*shape,): the voxels that every visit shows


@dataclass(frozen=True, eq=False)
class BoundaryShift:
    """How each visit differs from the mean of all, on the grid of the shared anatomy."""

    template: Volume  # the mean of the bias-corrected visits; white matter is 1
    displacement_mm: Array  # (visit_count, 3, *shape), from the template's point to the visit's
    relative_change: Array  # (visit_count, 3, *shape): of the CSF, GM and WM in each voxel
    brain_gain: Array  # (visit_count, *shape): the fraction of a voxel that became brain


def measure_boundary_shift(scans: Sequence[Volume], anatomy: SharedAnatomy) -> BoundaryShift:
    """Measure how each visit's tissues differ from those of the shared anatomy.

    Parameters
    ----------
    scans : sequence of Volume
        The visits, in one contrast, lightly smoothed, and with affines that register them to the
        world of `anatomy`.
    anatomy : SharedAnatomy

    Returns
    -------
    BoundaryShift
        Reordering `scans` only reorders its first axes.
    """
    grid = anatomy.icv
    is_compared = anatomy.is_observed & (grid.data > 0.5)
    fractions = anatomy.fractions / np.maximum(anatomy.fractions.sum(axis=0), MIN_FRACTION)
    brain = anatomy.fractions[1] + anatomy.fractions[2]  # where it touches the skull it has no CSF
    boundaries = np.array([_compute_boundary_density(f, grid) for f in (brain, fractions[2])])
    interior = grid.with_data(is_compared & (grid.smooth(EDGE_SIGMA_MM).data > EDGE_LEVEL))
    model = DifferenceModel(fractions, boundaries, interior)

    index = np.flatnonzero(grid.smooth(SAMPLED_MARGIN_MM).data > MIN_FRACTION)
    points_mm = apply_affine(grid.affine, np.array(np.unravel_index(index, grid.shape), np.float32))
    displacement_mm = np.zeros((len(scans), 3, *grid.shape), np.float32)
    weights: Weights = np.float32(1)
    log_fields, has_converged = None, False
    for step in range(MAX_FLOW_STEPS + 1):
        images = np.zeros((len(scans), *grid.shape), np.float32)
        for image, scan, shift_mm in zip(images, scans, displacement_mm, strict=True):
            image.put(index, scan.sample(points_mm + shift_mm.reshape(3, -1).take(index, axis=1)))
        if log_fields is None:
            log_fields = model.fit_log_fields(images)
        images *= np.exp(-log_fields)
        template = images.mean(axis=0)
        gradient = compute_gradient(template, grid)
        fit = model.fit(images, template, gradient, weights)
        log_fields, weights = log_fields + fit.log_fields, fit.weights
        if step == MAX_FLOW_STEPS or (has_converged and step >= MIN_FLOW_STEPS):
            break
        flow_weights = interior.data * _compute_flow_weights(fit, gradient)
        flow_mm = compute_flow(fit.residuals, gradient, flow_weights, grid)
        displacement_mm += flow_mm
        lengths_mm = np.linalg.norm(flow_mm[:, :, interior.data], axis=1)
        tolerance_mm = CONVERGED_VOXELS * grid.spacing_mm[0]
        has_converged = 100 * np.mean(lengths_mm > tolerance_mm) < MOVING_PERCENT

    gains = _integrate_boundaries(fit, boundaries, is_compared, model.fit_tissue_means(template))
    brain_gradient = compute_gradient(brain, grid)
    return BoundaryShift(
        template=grid.with_data(template),
        displacement_mm=displacement_mm,
        relative_change=_compute_relative_change(gains, displacement_mm, anatomy),
        brain_gain=-gains[:, 0] - (displacement_mm * brain_gradient).sum(axis=1),
    )


def _compute_boundary_density(fraction: Array, grid: Volume) -> Array:
    density = np.maximum(fraction * (1 - fraction), 0) ** BOUNDARY_EXPONENT * (grid.data > 0.5)
    return grid.with_data(density).smooth(BOUNDARY_SIGMA_MM).data


def _compute_flow_weights(fit: DifferenceFit, gradient: Array) -> Array:
    edge_variance = FLOW_OUTLIER_MM**2 * (gradient**2).sum(axis=0)
    variance = (FLOW_OUTLIER_SD * fit.residual_sd) ** 2 + edge_variance
    return 1 / (1 + (fit.residuals**2).mean(axis=0) / variance)


def _integrate_boundaries(
    fit: DifferenceFit, boundaries: Array, is_compared: Array, tissue_means: Array
) -> Array:
    """Return the fraction of each voxel that CSF, GM and WM gain: (visit_count, 3, *shape).

    The fitted uniform shift of each boundary counts in full. The local remainder is divided between
    the two boundaries in proportion to their densities.
    """
    uniform = fit.boundary_coefficients[:, :, None, None, None] * boundaries
    remainder = (fit.residuals - uniform.sum(axis=1)) * is_compared
    proportions = boundaries / (boundaries.sum(axis=0) + MIN_BOUNDARY_DENSITY)
    contrasts = tissue_means[::2] - tissue_means[1]
    slopes = contrasts / (contrasts**2 + MIN_CONTRAST**2)
    csf, wm = np.moveaxis(uniform + proportions * remainder[:, None], 1, 0)
    csf, wm = csf * slopes[0], wm * slopes[1]
    return np.stack([csf, -csf - wm, wm], axis=1)


def _compute_relative_change(gains: Array, displacement_mm: Array, anatomy: SharedAnatomy) -> Array:
    """Add the expansion of each voxel to its share of the gains of the boundaries near it."""
    grid = anatomy.icv

    def smooth(data: Array) -> Array:
        return grid.with_data(data).smooth(ASSIGNMENT_SIGMA_MM).data

    # The skull is fixed: where the deformation draws the mask's edge inwards, CSF fills the gap.
    gains = gains.copy()
    gains[:, 0] += (displacement_mm * compute_gradient(grid.data, grid)).sum(axis=1)
    nearby = np.array([np.maximum(smooth(f), MIN_FRACTION) for f in anatomy.fractions])
    assigned = np.array([[smooth(tissue) for tissue in visit / nearby] for visit in gains])
    jacobians = np.array([compute_jacobian_determinant(u, grid) for u in displacement_mm])
    return assigned + (jacobians - jacobians.mean(axis=0))[:, None]
