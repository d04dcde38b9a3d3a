"""Volumes of several visits from one shared anatomy, and each visit's difference from it."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from segment.image.volume import Array, Volume, apply_affine, find_bounding_box
from segment.io.results import require_images
from segment.results import SCHEMES, STRUCTURE_LABELS, VENTRICLES, Images, Result
from segment.threads import map_in_threads
from segment.volumetry.boundary_shift import BoundaryShift, SharedAnatomy
from segment.volumetry.measures import RATIO, compute_sylvian_ratio

GRID_MM = 2.0  # or any visit's smallest voxel side, if larger; 1.5 mm measured the same changes
GRID_MARGIN_MM = 6.0
# The scans' blur prevents aliasing on that grid, and outweighs the blur of interpolation.
MIN_SCAN_SIGMA_MM, SCAN_SIGMA_VOXELS = 0.8, 0.55
FRACTION_SIGMA_MM = 0.6  # less, as the maps are smoother than the scans
MIN_COVERAGE = 0.97  # of a smoothed voxel by a stripped or cut scan's mask, for it to be compared
TISSUES = ("csf", "gm", "wm")
# The tissues whose change is a structure's, as slices of TISSUES. All other structures are mixtures
# of GM and WM, within which a shift from one to the other is no change.
STRUCTURE_TISSUES = {
    "temporal_horn": slice(0, 1),
    "cerebral_cortex": slice(1, 2),
    "cerebellum_cortex": slice(1, 2),
    "cerebral_white_matter": slice(2, 3),
    "cerebellum_white_matter": slice(2, 3),
}


def prepare_scans(
    scans: Sequence[Volume], results: Sequence[Result], poses: Sequence[Array]
) -> list[Volume]:
    """Crop and smooth the visits' scans for `measure_boundary_shift`, in the midpoint's world."""
    voxel_mm = max(float(scan.spacing_mm.min()) for scan in scans)
    sigma_mm, prepared = max(MIN_SCAN_SIGMA_MM, SCAN_SIGMA_VOXELS * voxel_mm), []
    for scan, result, pose in zip(scans, results, poses, strict=True):
        mask = require_images(result).cavity.to_canonical()
        box = find_bounding_box(mask.data, np.ceil(2 * GRID_MARGIN_MM / mask.spacing_mm))
        prepared.append(_smooth_in_midpoint(scan.crop(box), sigma_mm, pose))
    return prepared


def average_anatomy(
    results: Sequence[Result], poses: Sequence[Array]
) -> tuple[SharedAnatomy, Array]:
    """Average the visits' segmentations at their midpoint.

    Parameters
    ----------
    results : sequence of Result
        With their images.
    poses : sequence of (4, 4)
        From the midpoint's world to that of each visit.

    Returns
    -------
    anatomy : SharedAnatomy
    brain_gain : (visit_count, *shape)
        Each visit's own brain fraction minus the mean.
    """
    images = [require_images(result) for result in results]
    grid = _build_grid([own.cavity for own in images], poses)
    points_mm = apply_affine(grid.affine, np.indices(grid.shape, np.float32))
    maps = np.array(
        map_in_threads(lambda i: _sample_maps(images[i], poses[i], points_mm), range(len(poses)))
    )
    # Where stripping or the field of view ends a scan, its edge is not an anatomical boundary.
    min_coverage = np.array([0 if result.whole_cavity else MIN_COVERAGE for result in results])
    is_observed = (maps[:, 0] > min_coverage[:, None, None, None]).all(axis=0)
    mean, brains = maps.mean(axis=0), maps[:, 2:].sum(axis=1)
    return SharedAnatomy(grid.with_data(mean[0]), mean[1:], is_observed), brains - brains.mean(
        axis=0
    )


def apply_boundary_shift(
    results: Sequence[Result], poses: Sequence[Array], shift: BoundaryShift, has_one_protocol: bool
) -> list[Result]:
    """Replace each visit's volumes by their mean over the visits plus its measured difference.

    Parameters
    ----------
    results, poses
        As in `average_anatomy`. The results have the same regions.
    shift : BoundaryShift
    has_one_protocol : bool
        If False, the structures stay each visit's own: the flow would follow the difference in
        slice position and distortion, which is large beside a small structure.

    Returns
    -------
    list of Result
        Maps, errors, lesion volume and the caliper indices stay each visit's own.
    """
    visits = zip(results, poses, shift.displacement_mm, strict=True)
    sums = map_in_threads(lambda visit: _sum_changes(*visit, shift), visits)
    volumes_ml = np.mean([r.volume_ml for r in results], axis=0) + np.mean([s[0] for s in sums], 0)
    ratios = {name: 1 + np.mean([s[1][name] for s in sums], axis=0) for name in sums[0][1]}
    mean_values = np.mean([[measure.value for measure in r.scalars] for r in results], axis=0)
    joint = []
    for visit, (result, volume_ml) in enumerate(zip(results, volumes_ml.clip(min=0), strict=True)):
        ratio = compute_sylvian_ratio(volume_ml, result.total, result.rescan)
        values = {"brain": volume_ml[0, 1:3].sum(), RATIO: ratio.value}
        for measure, mean in zip(result.scalars, mean_values, strict=True):
            if has_one_protocol and measure.name in ratios:
                values[measure.name] = mean * ratios[measure.name][visit]
        scalars = tuple(
            m if np.isnan(m.value) else replace(m, value=float(values.get(m.name, m.value)))
            for m in result.scalars
        )
        regions = tuple(
            region if np.isnan(ml) else replace(region, n_voxels=round(ml / result.voxel_ml))
            for region, ml in zip(result.regions, volume_ml.sum(axis=1), strict=True)
        )
        joint.append(replace(result, regions=regions, volume_ml=volume_ml, scalars=scalars))
    return joint


def _sample_maps(images: Images, pose: Array, points_mm: Array) -> Array:
    """Sample a visit's mask and its CSF, GM and WM fractions at points of the midpoint."""
    box = find_bounding_box(images.cavity.data, np.ceil(GRID_MARGIN_MM / images.cavity.spacing_mm))
    maps = np.zeros((1 + len(TISSUES), *points_mm.shape[1:]), np.float32)
    maps[0] = _smooth_in_midpoint(images.cavity.crop(box), FRACTION_SIGMA_MM, pose).sample(
        points_mm, 0
    )
    is_near = maps[0] > 0
    for output, tissue in zip(maps[1:], TISSUES, strict=True):
        fraction = _smooth_in_midpoint(images.fractions[tissue].crop(box), FRACTION_SIGMA_MM, pose)
        output[is_near] = fraction.sample(points_mm[:, is_near]) / 255
    return maps


def _smooth_in_midpoint(volume: Volume, sigma_mm: float, midpoint_to_scan: Array) -> Volume:
    smooth = volume.downsample(1).smooth(sigma_mm)
    return Volume(smooth.data, np.linalg.inv(midpoint_to_scan) @ smooth.affine)


def _build_grid(masks: Sequence[Volume], poses: Sequence[Array]) -> Volume:
    """Return an isotropic grid with even dimensions around the masks, whatever their order."""
    coarse = [mask.block_any(mask.get_block_factors(3)) for mask in masks]
    points_mm = np.hstack(
        [
            apply_affine(np.linalg.inv(pose) @ mask.affine, np.array(np.nonzero(mask.data)))
            for mask, pose in zip(coarse, poses, strict=True)
        ]
    )
    step_mm = max(GRID_MM, round(min(mask.spacing_mm.min() for mask in masks), 1))
    low = np.floor((points_mm.min(axis=1) - GRID_MARGIN_MM) / (2 * step_mm))
    high = np.ceil((points_mm.max(axis=1) + GRID_MARGIN_MM) / (2 * step_mm))
    affine = np.diag([step_mm, step_mm, step_mm, 1])
    affine[:3, 3] = 2 * step_mm * low
    return Volume(np.zeros(2 * (high - low).astype(int), bool), affine)


def _sum_changes(
    result: Result, pose: Array, displacement_mm: Array, shift: BoundaryShift
) -> tuple[Array, dict[str, Array]]:
    """Sum every visit's change over the regions and structures of one visit's segmentation.

    Returns the change in ml, shaped (visit_count, region_count, 4), and by structure the relative
    change, shaped (visit_count,).
    """
    images, grid = require_images(result), shift.template
    points_mm = apply_affine(grid.affine, np.indices(grid.shape, np.float32)) + displacement_mm
    index = apply_affine(np.linalg.inv(images.cavity.affine) @ pose, points_mm)
    is_inside = images.cavity.contains_indices(index)
    nearest = np.rint(index[:, is_inside]).astype(np.intp)
    nearest = tuple(nearest.clip(0, np.array(images.cavity.shape)[:, None] - 1))
    is_inside[is_inside] = in_mask = images.cavity.data[nearest] > 0
    nearest = tuple(axis[in_mask] for axis in nearest)

    volumes_ml = np.array([images.fractions[t].data[nearest] for t in TISSUES]) * (
        grid.voxel_ml / 255
    )
    changes_ml = shift.relative_change[:, :, is_inside] * volumes_ml
    # The ICV is constant. The small remainder of the sum goes to the CSF outside the ventricles.
    outer_csf_ml = volumes_ml[0] * (images.compartments.data[nearest] > len(VENTRICLES))
    changes_ml[:, 0] -= np.outer(changes_ml.sum(axis=(1, 2)), outer_csf_ml / outer_csf_ml.sum())

    sums_ml = {
        scheme: _sum_by_label(changes_ml, volume.data[nearest], len(SCHEMES[scheme]))
        for scheme, volume in _get_label_images(images).items()
    }
    ventricles_ml, rest_ml = np.split(sums_ml["compartments"], [len(VENTRICLES)])
    sums_ml["totals"] = np.array([ventricles_ml.sum(axis=0), rest_ml.sum(axis=0)])
    sums_ml["whole"] = sums_ml["totals"].sum(axis=0, keepdims=True)
    rows_ml = [
        sums_ml[region.scheme][SCHEMES[region.scheme].index(region.name)]
        for region in result.regions
        if region.scheme != "custom"
    ]
    if images.custom is not None:
        labels, positions = np.unique(images.custom.data[nearest], return_inverse=True)
        by_label = dict(
            zip(labels, _sum_by_label(changes_ml, positions + 1, len(labels)), strict=True)
        )
        absent = np.zeros(changes_ml.shape[:2])
        rows_ml += [by_label.get(r.label_index, absent) for r in result.regions[len(rows_ml) :]]
    regional_ml = np.pad(np.stack(rows_ml, axis=1), ((0, 0), (0, 0), (0, 1)))  # `other` is constant

    relative = {}
    if images.structures is not None:
        stacked_ml = np.concatenate([volumes_ml[None], changes_ml])
        by_structure = _sum_by_label(
            stacked_ml, images.structures.data[nearest], max(STRUCTURE_LABELS.values())
        )
        for name, label in STRUCTURE_LABELS.items():
            tissues = STRUCTURE_TISSUES.get(name.rpartition("_")[0], slice(1, 3))
            size_ml, *change_ml = by_structure[label - 1, :, tissues].sum(axis=1)
            relative[name] = np.array(change_ml) / max(size_ml, grid.voxel_ml)
    return regional_ml, relative


def _get_label_images(images: Images) -> dict[str, Volume]:
    schemes = ("boxes", "compartments", "lobes", "csf_spaces")
    return {name: volume for name in schemes if (volume := getattr(images, name)) is not None}


def _sum_by_label(values: Array, labels: Array, label_count: int) -> Array:
    """Sum `values`, shaped (a, b, n), over the labels 1 to `label_count`: (label_count, a, b)."""
    labels = labels.astype(np.intp)
    sums = [np.bincount(labels, row, label_count + 1) for row in values.reshape(-1, len(labels))]
    return np.array(sums).T[1 : label_count + 1].reshape(-1, *values.shape[:2])
