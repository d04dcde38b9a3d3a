"""One scan in, one result out: the stages, in order."""

from dataclasses import dataclass, replace

from threadpoolctl import threadpool_limits

from segment.errors import InputError
from segment.image.volume import Volume
from segment.pipeline.channels import mask_scan
from segment.pipeline.images import VoxelLabels, build_output_images, label_voxels
from segment.pipeline.mni import normalize_images, refine_warp, validate_atlas, warp_atlas
from segment.pipeline.record import build_volume_table, describe_acquisition, describe_model
from segment.pipeline.tissues import TissueFit, fit_tissues, summarise_volumes
from segment.pipeline.validity import find_invalid_measures, follows_skull
from segment.preprocessing.inputs import ScanInputs
from segment.preprocessing.intensity import PreprocessedScan, preprocess_scan
from segment.registration.intensity import get_zone_points
from segment.registration.nonlinear import Warp, preload_templates
from segment.results import IndexDrawing, Measure, Result
from segment.segmentation.classes import CSF
from segment.segmentation.field_of_view import get_point_properties
from segment.segmentation.icv import IcvMaskResult, compute_icv_mask, refit_icv_mask
from segment.segmentation.surface import get_mesh_shell
from segment.segmentation.unet import load_weights
from segment.threads import run_concurrently
from segment.volumetry.coverage import compute_missing_fractions
from segment.volumetry.custom import check_custom_regions, index_custom_regions
from segment.volumetry.indices import compute_indices, extract_lateral_ventricles
from segment.volumetry.measures import (
    collect_measures,
    compute_sylvian_ratio,
    compute_volume_measures,
)
from segment.volumetry.quality import FitStatistics, check_scan
from segment.volumetry.uncertainty import compute_error_features, load_uncertainty_model

ATLAS_LABEL = "The label image of --atlas"


def segment_scan(inputs: ScanInputs) -> Result:
    """Measure the tissues, structures and indices of one scan, with their errors."""
    if inputs.atlas is not None:
        validate_atlas(inputs.atlas, ATLAS_LABEL)
    # Threads within a matrix product change the order of its sums, and so the last digits.
    with threadpool_limits(1, "blas"):
        preprocessed = preprocess_scan(inputs.scan, inputs.label)
        summary = _summarise_fit(inputs, preprocessed, *fit_head(inputs, preprocessed))
        del preprocessed  # the images take its memory
        return _complete_result(inputs, summary)


def segment_within_mask(
    inputs: ScanInputs, preprocessed: PreprocessedScan, icv: IcvMaskResult
) -> Result:
    """Do what `segment_scan` does, within an intracranial mask that is already computed."""
    with threadpool_limits(1, "blas"):
        scan = mask_scan(inputs, preprocessed, icv)
        priors = scan.predict_priors(inputs, scan.measure_contrast(inputs))
        fit = fit_tissues(inputs, preprocessed, scan, priors)
        return _complete_result(inputs, _summarise_fit(inputs, preprocessed, icv, fit))


def fit_head(inputs: ScanInputs, preprocessed: PreprocessedScan) -> tuple[IcvMaskResult, TissueFit]:
    """Compute the mask, again if the tissues show another contrast, and then fit them."""
    icv, _ = run_concurrently(lambda: compute_icv_mask(inputs, preprocessed), _preload_data)
    scan = mask_scan(inputs, preprocessed, icv)
    contrast = scan.measure_contrast(inputs)
    name = inputs.contrast or contrast.name
    if name != icv.registration.contrast and icv.registration.fits_atlas:
        icv = refit_icv_mask(inputs, preprocessed, icv, name)
        scan = mask_scan(inputs, preprocessed, icv)
        contrast = scan.measure_contrast(inputs)
    return icv, fit_tissues(inputs, preprocessed, scan, scan.predict_priors(inputs, contrast))


def _preload_data() -> None:
    """Decompress what later stages need, on the core that registration leaves idle."""
    get_zone_points()
    get_point_properties()
    get_mesh_shell()
    load_weights()
    preload_templates()
    load_uncertainty_model()


@dataclass(frozen=True, eq=False)
class _Summary:
    """A result without images or linear indices, and what those are made from."""

    result: Result
    icv: IcvMaskResult
    fit: TissueFit
    labels: VoxelLabels
    regions: Volume | None
    fine_warp: Warp | None


def _summarise_fit(
    inputs: ScanInputs, preprocessed: PreprocessedScan, icv: IcvMaskResult, fit: TissueFit
) -> _Summary:
    fine_warp, regions = _refine_warp(inputs, preprocessed, fit), inputs.regions
    if inputs.atlas is not None and fine_warp is not None:
        validate_atlas(inputs.atlas, ATLAS_LABEL, inputs.scan, icv.registration.atlas_to_scan)
        regions = warp_atlas(inputs.atlas, fine_warp, inputs.scan)
    labels, result = run_concurrently(
        lambda: label_voxels(fit), lambda: build_result(inputs, preprocessed, icv, fit, regions)
    )
    return _Summary(result, icv, fit, labels, regions, fine_warp)


def _complete_result(inputs: ScanInputs, summary: _Summary) -> Result:
    """Add the images and the linear indices."""
    result, model = summary.result, summary.fit.model
    images, measured_indices = run_concurrently(
        lambda: build_output_images(inputs.scan, summary.fit, summary.labels, summary.regions),
        lambda: _measure_indices(inputs.scan, summary.icv, summary.fit, summary.labels),
    )
    if inputs.mni and summary.fine_warp is not None:
        corrected = model.voxels.unmask(model.channels[0].values * result.model["white_level"])
        images = replace(images, mni=normalize_images(images, corrected, summary.fine_warp))
    indices, drawings = measured_indices
    scalars = collect_measures([*result.scalars, *indices], {})
    return replace(result, images=images, scalars=scalars, index_drawings=drawings)


def _measure_indices(
    scan: Volume, icv: IcvMaskResult, fit: TissueFit, labels: VoxelLabels
) -> tuple[tuple[Measure, ...], tuple[IndexDrawing, ...]]:
    anatomy, warp, voxels = fit.localisation.anatomy, fit.localisation.warp, fit.model.voxels
    if anatomy is None or warp is None or not icv.has_valid_scale:
        return (), ()
    ventricles = extract_lateral_ventricles(
        *map(voxels.unmask, (labels.structures, fit.fractions[CSF]))
    )
    return compute_indices(
        anatomy, ventricles, scan, warp, follows_skull(icv), icv.missing_points_mm
    )


def _refine_warp(inputs: ScanInputs, preprocessed: PreprocessedScan, fit: TissueFit) -> Warp | None:
    """Refine the registration to MNI space, if an option needs it."""
    anatomy, warp = fit.localisation.anatomy, fit.localisation.warp
    if not inputs.mni and inputs.atlas is None:
        return None
    if anatomy is None or warp is None:
        raise InputError(
            f"The atlas does not fit {inputs.label}, so it cannot be registered to MNI space. "
            "Omit --mni and --atlas."
        )
    return refine_warp(anatomy, warp, preprocessed.scan)


def build_result(
    inputs: ScanInputs,
    preprocessed: PreprocessedScan,
    icv: IcvMaskResult,
    fit: TissueFit,
    regions: Volume | None = None,
) -> Result:
    """Sum, check and describe a fit. The result has no images and no linear indices yet."""
    model = fit.model
    voxels, channel, names = model.voxels, model.channels[0], inputs.region_names
    labels = index_custom_regions(regions, list(names), voxels) if regions and names else None
    summary = summarise_volumes(icv, fit, labels, len(names))
    statistics = FitStatistics(
        contrast=channel.model.contrast,
        tissue_means=channel.model.tissue_means,
        noise_sd=channel.noise.sd,
        bias_ratio=channel.model.bias_ratio,
        matusita=summary.matusita,
        converged=fit.converged,
    )
    quality = check_scan(preprocessed, icv, fit.localisation.anatomy, statistics)
    icv = replace(icv, has_valid_icv=quality.has_valid_icv)
    missing = compute_missing_fractions(icv.missing_points_mm, fit.localisation.warp)
    features = compute_error_features(
        channel, voxels.mask.spacing_mm, icv.registration.is_skull_stripped
    )
    scales = load_uncertainty_model().compute_scales(features)
    table = build_volume_table(summary, names, icv, missing, scales)
    measures = [
        *compute_volume_measures(summary.patterns, scales, model.lesion_contrast),
        compute_sylvian_ratio(table.volume_ml, table.total, table.rescan),
    ]
    flags = [*inputs.flags, *icv.flags, *quality.flags]
    if inputs.regions is not None:
        flags += check_custom_regions(
            inputs.regions, summary.custom.voxel_counts.sum(), len(voxels)
        )
    return Result(
        name=inputs.name,
        regions=table.regions,
        voxel_ml=voxels.mask.voxel_ml,
        volume_ml=table.volume_ml,
        fraction_se_counting=table.fraction_se_counting,
        total=table.total,
        rescan=table.rescan,
        whole_cavity=icv.has_valid_icv,
        flags=tuple(flags),
        inputs=inputs.inputs,
        input_files=inputs.input_files,
        settings={
            "mask_source": icv.source,
            "contrast": inputs.contrast,
            "intensities": inputs.intensities,
        },
        protocol=describe_acquisition(inputs, preprocessed.scan, model),
        model=describe_model(model, icv, missing),
        quality=quality.metrics | {"smoothness": channel.noise.smoothness},
        histogram=summary.histogram,
        scalars=collect_measures(measures, find_invalid_measures(icv, missing)),
    )
