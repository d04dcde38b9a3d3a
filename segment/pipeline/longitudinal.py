"""The stages that measure several visits of one participant jointly."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
from threadpoolctl import threadpool_limits

from segment.errors import InputError
from segment.image.volume import Array, Volume, apply_affine, find_bounding_box, upsample
from segment.pipeline.measure import segment_within_mask
from segment.preprocessing.inputs import ScanInputs
from segment.preprocessing.intensity import PreprocessedScan, preprocess_scan
from segment.registration.atlas import CENTRE_MM
from segment.registration.rigid import (
    MIN_SCORE,
    MIN_SCORE_SAME_CONTRAST,
    compute_mean_pose,
    get_interior_points,
    register_rigid,
)
from segment.results import Result
from segment.segmentation.icv import IcvMaskResult, compute_icv_mask, refit_icv_mask
from segment.volumetry.boundary_shift import measure_boundary_shift
from segment.volumetry.joint import apply_boundary_shift, average_anatomy, prepare_scans

MASK_VOXEL_MM, MASK_SIGMA_MM = 2.0, 1.0  # of the level sets by which binary masks are averaged
MASK_MARGIN_MM = 12.0  # around a visit's own mask; no other visit's mask reaches further
DISPLAY_INTENSITIES = (0.2, 0.65, 1.0)  # CSF, GM and WM, as in a T1-weighted scan


@dataclass(frozen=True, eq=False)
class Visit:
    """One segmented visit, and where it lies relative to the others."""

    result: Result
    scan: Volume  # preprocessed
    midpoint_to_scan: Array  # (4, 4), rigid. The midpoint's axes are those of the atlas.
    own_icv_ml: float  # before the masks were merged; NaN if it could not be measured


@dataclass(frozen=True, eq=False)
class JointMeasurement:
    """The visits' results, and maps on an isotropic grid at their midpoint."""

    results: tuple[Result, ...]
    # Those whose differences are the change. They are `results` unless the visits show different
    # parts of the head: a mean over such visits is no visit's volume.
    comparable_results: tuple[Result, ...]
    template: Volume  # the scans' mean, or the tissue maps' if they were not compared; 0 outside
    brain_fraction: Array  # (*shape,): the mean over the visits
    brain_gain: Array  # (visit_count, *shape): each visit's brain fraction minus that mean


def segment_visits(inputs: Sequence[ScanInputs]) -> list[Visit]:
    """Register the visits to their midpoint, and segment each within one intracranial mask.

    Parameters
    ----------
    inputs : sequence of ScanInputs
        Two or more scans of one participant. Unless each shows the whole intracranial volume, each
        keeps its own mask.

    Raises
    ------
    InputError
        If the scans are of different people.
    """
    with threadpool_limits(1, "blas"):
        scans = [preprocess_scan(visit.scan, visit.label) for visit in inputs]
        icvs = [compute_icv_mask(visit, scan) for visit, scan in zip(inputs, scans, strict=True)]
        visits = _segment_within_shared_mask(inputs, scans, icvs)
        # As in `segment_scan`, the tissues may show another contrast than the registration took.
        contrasts = [visit.result.protocol["contrast"].partition("+")[0] for visit in visits]
        if contrasts == [icv.registration.contrast for icv in icvs]:
            return visits
        icvs = [refit_icv_mask(*args) for args in zip(inputs, scans, icvs, contrasts, strict=True)]
        return _segment_within_shared_mask(inputs, scans, icvs)


def measure_visits(
    visits: Sequence[Visit], compare_intensities: bool, has_one_protocol: bool
) -> JointMeasurement:
    """Measure how the visits differ over their shared anatomy.

    Parameters
    ----------
    visits : sequence of Visit
    compare_intensities : bool
        Whether the scans are alike enough for `measure_boundary_shift`. If not, each visit keeps
        the volumes of its own segmentation.
    has_one_protocol : bool
        As in `apply_boundary_shift`.
    """
    separate_results = [
        replace(v.result, settings={**v.result.settings, "longitudinal": True}) for v in visits
    ]
    results, poses = separate_results, [visit.midpoint_to_scan for visit in visits]
    with threadpool_limits(1, "blas"):
        anatomy, brain_gain = average_anatomy(results, poses)
        template = np.tensordot(DISPLAY_INTENSITIES, anatomy.fractions, 1)
        if compare_intensities:
            scans = prepare_scans([visit.scan for visit in visits], results, poses)
            shift = measure_boundary_shift(scans, anatomy)
            results = apply_boundary_shift(results, poses, shift, has_one_protocol)
            template, brain_gain = shift.template.data * anatomy.icv.data, shift.brain_gain
    is_cut = any(flag.code == "cut_view" for result in separate_results for flag in result.flags)
    has_one_extent = not is_cut and len({result.whole_cavity for result in separate_results}) == 1
    return JointMeasurement(
        tuple(results if has_one_extent else separate_results),
        tuple(results),
        anatomy.icv.with_data(template),
        anatomy.fractions[1:].sum(axis=0),
        brain_gain,
    )


def merge_masks(masks: Sequence[Volume], poses: Sequence[Array], weights: Array) -> list[Array]:
    """Average binary masks, and return the mean on the grid of each.

    Parameters
    ----------
    masks : sequence of Volume
    poses : sequence of (4, 4)
        From a common world to that of each mask.
    weights : (mask_count,)

    Returns
    -------
    list of ndarray
        Each has the mean volume of `masks`, to within one voxel.
    """
    boxes = [find_bounding_box(m.data, np.ceil(MASK_MARGIN_MM / m.spacing_mm)) for m in masks]
    crops = [mask.crop(box) for mask, box in zip(masks, boxes, strict=True)]
    levels = [crop.downsample(MASK_VOXEL_MM).smooth(MASK_SIGMA_MM) for crop in crops]
    mean_ml = np.average([np.count_nonzero(m.data) * m.voxel_ml for m in crops], weights=weights)
    merged = [np.zeros_like(mask.data) for mask in masks]
    for output, box, crop, level, pose in zip(merged, boxes, crops, levels, poses, strict=True):
        index = np.indices(level.shape, np.float32)
        points_mm = apply_affine(np.linalg.inv(pose) @ level.affine, index)
        votes = sum(
            weight * other.sample(apply_affine(other_pose, points_mm))
            for other, other_pose, weight in zip(levels, poses, weights, strict=True)
        )
        fine = upsample(level.with_data(np.asarray(votes)), crop).ravel()
        count = min(round(mean_ml / crop.voxel_ml), fine.size)
        threshold = np.partition(fine, -count)[-count]
        inside = fine > threshold
        inside[np.flatnonzero(fine == threshold)[: count - np.count_nonzero(inside)]] = True
        output[box] = inside.reshape(crop.shape)
    return merged


def _segment_within_shared_mask(
    inputs: Sequence[ScanInputs], scans: Sequence[PreprocessedScan], icvs: Sequence[IcvMaskResult]
) -> list[Visit]:
    masks = [scan.scan.with_data(icv.mask) for scan, icv in zip(scans, icvs, strict=True)]
    icvs_ml = [
        np.count_nonzero(mask.data) * mask.voxel_ml if icv.has_valid_icv else np.nan
        for mask, icv in zip(masks, icvs, strict=True)
    ]
    poses = _register_to_midpoint(inputs, scans, icvs, icvs_ml)
    if np.isfinite(icvs_ml).all():
        icvs = _share_mask(icvs, masks, poses)
    return [
        Visit(segment_within_mask(visit, scan, icv), scan.scan, pose, icv_ml)
        for visit, scan, icv, pose, icv_ml in zip(inputs, scans, icvs, poses, icvs_ml, strict=True)
    ]


def _share_mask(
    icvs: Sequence[IcvMaskResult], masks: Sequence[Volume], poses: Sequence[Array]
) -> list[IcvMaskResult]:
    """Give every visit the mean of the user's masks or, without any, of the automatic ones."""
    user_sources = [icv.source for icv in icvs if icv.source != "automatic"]
    weights = np.array([not user_sources or icv.source != "automatic" for icv in icvs], np.float32)
    return [
        replace(icv, mask=mask, source=min(user_sources, default=icv.source))
        for icv, mask in zip(icvs, merge_masks(masks, poses, weights), strict=True)
    ]


def _register_to_midpoint(
    inputs: Sequence[ScanInputs],
    scans: Sequence[PreprocessedScan],
    icvs: Sequence[IcvMaskResult],
    icvs_ml: Sequence[float],
) -> list[Array]:
    """Return the rigid transform from the midpoint to each visit."""
    for visit, icv in zip(inputs, icvs, strict=True):
        if not (icv.registration.fits_atlas and icv.has_valid_scale):
            raise InputError(
                f"{visit.label} cannot be registered to the other visits: it does not have the "
                "shape and size of a head. Check it, and its voxel size, with segment run."
            )
    frames = [icv.registration.atlas_to_scan for icv in icvs]
    # The reference is chosen by its fit to the atlas, so that the visits' order has no effect.
    reference = int(np.argmax([icv.registration.fit.correlation for icv in icvs]))
    points_mm = apply_affine(frames[reference], get_interior_points())

    def register_visit(index: int) -> Array:
        pair = scans[reference].foreground, scans[index].foreground
        alignment = register_rigid(*pair, points_mm, (frames[reference], frames[index]))
        a, b = sorted((reference, index))
        is_same_contrast = icvs[a].registration.contrast == icvs[b].registration.contrast
        minimum = MIN_SCORE_SAME_CONTRAST if is_same_contrast else MIN_SCORE
        if alignment.score < minimum:
            evidence = (
                f"their anatomy has a correlation of {alignment.score:.2f} (minimum {minimum})"
            )
            if np.isfinite(icvs_ml[a] + icvs_ml[b]):
                evidence += f", and their ICVs are {icvs_ml[a]:.0f} and {icvs_ml[b]:.0f} ml"
            raise InputError(
                f"{inputs[a].label} and {inputs[b].label} are not the same person: after rigid "
                f"registration {evidence}. Check the files, and that neither is mirrored."
            )
        return alignment.affine

    transforms = [np.eye(4) if i == reference else register_visit(i) for i in range(len(inputs))]
    in_reference = [np.linalg.inv(t) @ frame for t, frame in zip(transforms, frames, strict=True)]
    midpoint_to_reference = compute_mean_pose(in_reference, CENTRE_MM)
    return [transform @ midpoint_to_reference for transform in transforms]
