"""Each contrast of a head as priors and normalized intensities, on the first scan's grid."""

from dataclasses import dataclass, replace

import numpy as np

from segment.errors import InputError
from segment.image.volume import Array, Volume, apply_affine, upsample
from segment.preprocessing.inputs import ScanInputs
from segment.preprocessing.intensity import PreprocessedScan, preprocess_scan
from segment.registration.atlas import get_probability_map
from segment.registration.head import AtlasRegistration, register_to_atlas
from segment.registration.rigid import MIN_SCORE, get_interior_points, register_rigid
from segment.segmentation.classes import LESION, WM
from segment.segmentation.contrast import Contrast, cluster_intensities, measure_contrast
from segment.segmentation.icv import IcvMaskResult
from segment.segmentation.intensity_model import fit_intensity_model
from segment.segmentation.mixture import Channel
from segment.segmentation.priors import Priors, predict_priors
from segment.segmentation.user_mask import MIN_MASK_VOXELS
from segment.segmentation.voxels import MaskedVoxels

MIN_USABLE_FRACTION = 0.3  # of the mask; with less, the tissues' intensities are unknown
MAX_IGNORED_SHIFT_VOXELS = 0.25  # interpolation would cost more than it corrects
FIELD_STEP_MM = 8  # between the points at which a quadratic field is evaluated
# Spikes are clipped well above any tissue, so that they cannot pull a mean.
OUTLIER_FACTOR, OUTLIER_QUANTILE, OUTLIER_SAMPLES = 2.0, 0.995, 30_000
MIN_ICV_PROBABILITY = 0.1
LESION_CONTRASTS = ("flair", "t2", "pd", "t1")  # from the best at showing lesions to the worst


@dataclass(frozen=True, eq=False)
class ScanModel:
    """All that EM needs. Per-voxel arrays follow `voxels.indices`."""

    voxels: MaskedVoxels
    priors: Priors
    channels: tuple[Channel, ...]
    is_excluded: Array | None  # NaN, or under the lesion mask

    @property
    def lesion_contrast(self) -> str:
        """The contrast from which lesions are taken."""
        return min(
            (channel.model.contrast for channel in self.channels), key=LESION_CONTRASTS.index
        )


@dataclass(frozen=True, eq=False)
class MaskedScan:
    """One scan in the box of the mask."""

    voxels: MaskedVoxels
    image: Array
    flattened: Array  # the image without the field that registration estimated, for the network
    is_valid: Array  # (x, y, z): in the mask, and finite
    is_excluded: Array | None  # (voxel,): NaN, or under the lesion mask
    fits_atlas: bool
    template_contrast: str

    def measure_contrast(self, inputs: ScanInputs) -> Contrast:
        return measure_contrast(
            self.flattened, self.voxels, self.is_valid, inputs.intensities, self.template_contrast
        )

    def predict_priors(self, inputs: ScanInputs, contrast: Contrast) -> Priors:
        """Predict the priors by the network or, if the image is not a head's, by clustering."""
        priors = predict_priors(self.flattened, self.voxels, self.is_valid, contrast.codes)
        if self.fits_atlas:
            return priors
        values = self.image.take(self.voxels.indices)
        return replace(priors, fractions=cluster_intensities(values, inputs.contrast or "t1"))


def mask_scan(inputs: ScanInputs, preprocessed: PreprocessedScan, icv: IcvMaskResult) -> MaskedScan:
    """Crop the scan to its mask, and mark the voxels that count as `other`."""
    scan = preprocessed.scan
    voxels = MaskedVoxels.from_mask(scan.with_data(icv.mask), icv.registration.atlas_to_scan)
    is_valid, is_excluded = voxels.mask.data, None
    if preprocessed.nonfinite_mask is not None:
        nonfinite = voxels.crop(scan.with_data(preprocessed.nonfinite_mask))
        is_valid, is_excluded = voxels.mask.data & ~nonfinite, nonfinite.take(voxels.indices)
    if inputs.lesions is not None:
        is_lesion = voxels.crop(inputs.lesions).take(voxels.indices)
        is_excluded = is_lesion if is_excluded is None else is_excluded | is_lesion
    min_count = max(MIN_MASK_VOXELS, MIN_USABLE_FRACTION * len(voxels))
    if is_excluded is not None and np.count_nonzero(~is_excluded) < min_count:
        raise InputError(
            f"{is_excluded.mean():.0%} of the intracranial mask of {inputs.label} is NaN or under "
            "the lesion mask, so too little is left to measure. Is the lesion mask inverted?"
        )
    image, registration = _clip_outliers(voxels.crop(scan), voxels), icv.registration
    flattened = _flatten_image(image, voxels, registration)
    return MaskedScan(
        voxels,
        image,
        flattened,
        is_valid,
        is_excluded,
        registration.fits_atlas,
        registration.contrast,
    )


def _clip_outliers(image: Array, voxels: MaskedVoxels) -> Array:
    sample = image.take(voxels.indices[voxels.select_sample(OUTLIER_SAMPLES)])
    return np.minimum(image, np.float32(OUTLIER_FACTOR * np.quantile(sample, OUTLIER_QUANTILE)))


def _flatten_image(image: Array, voxels: MaskedVoxels, registration: AtlasRegistration) -> Array:
    if not registration.fits_atlas:
        return image
    knots = voxels.mask.crop(
        tuple(slice(0, None, n) for n in voxels.mask.get_block_factors(FIELD_STEP_MM))
    )
    to_atlas = np.linalg.inv(voxels.atlas_to_scan) @ knots.affine
    atlas_mm = apply_affine(to_atlas, np.indices([n + 1 for n in knots.shape], np.float32))
    reference = registration.intensities.compute_reference_intensity(atlas_mm)
    return image / upsample(knots.with_data(reference), voxels.mask)


def model_scan(inputs: ScanInputs, scan: MaskedScan, priors: Priors) -> ScanModel:
    """Fit the bias field and tissue means."""
    voxels, is_excluded = scan.voxels, scan.is_excluded
    is_usable = _find_intracranial_voxels(scan, priors)
    if is_excluded is not None:
        is_usable &= ~is_excluded
    model = fit_intensity_model(scan.image, voxels, priors, is_usable)
    model = model.fix_means(inputs.intensities) if inputs.intensities else model
    return ScanModel(
        voxels, priors, (Channel.from_image(scan.image, voxels, priors, model),), is_excluded
    )


def _find_intracranial_voxels(scan: MaskedScan, priors: Priors) -> Array:
    """Find the voxels within the atlas's ICV. A supplied mask may also hold bone, neck and air."""
    if not scan.fits_atlas:
        return np.ones(len(scan.voxels), bool)
    cells = priors.cells
    to_atlas = np.linalg.inv(scan.voxels.atlas_to_scan) @ cells.rows.affine
    centres_mm = apply_affine(to_atlas, cells.indices.astype(np.float32))
    probability = get_probability_map("cavity").sample(centres_mm, outside=0)
    return (probability > MIN_ICV_PROBABILITY).take(priors.voxel_rows)


def add_contrasts(
    first: ScanModel, inputs: ScanInputs, preprocessed: PreprocessedScan
) -> ScanModel:
    """Register each of `inputs.others`, and pool its priors with those of the first scan.

    Each contrast is weighted by its certainty. Lesions come from the one that shows them best.
    """
    if not inputs.others:
        return first
    voxels, channels, predictions = first.voxels, list(first.channels), [first.priors.fractions]
    for other in inputs.others:
        scan = _resample_contrast(first, preprocessed, other, inputs.label)
        model = model_scan(other, scan, scan.predict_priors(other, scan.measure_contrast(other)))
        is_observed = scan.is_valid.take(voxels.indices)
        (channel,) = model.channels
        channels.append(replace(channel, values=np.where(is_observed, channel.values, np.nan)))
        predictions.append(np.where(is_observed, model.priors.fractions, predictions[0]))
    weights = [float(np.mean(fractions * (1 - fractions))) ** -2 for fractions in predictions]
    pooled = np.tensordot(np.array(weights, np.float32), predictions, 1)
    combined = replace(first, channels=tuple(channels))
    best = [channel.model.contrast for channel in channels].index(combined.lesion_contrast)
    lesions = predictions[best][LESION]
    tissues = np.array(pooled[:LESION])
    tissues[WM] += np.maximum(pooled[LESION] - lesions * sum(weights), 0)
    tissues *= np.maximum(1 - lesions, 1e-6) / tissues.sum(axis=0)
    return replace(combined, priors=replace(first.priors, fractions=np.vstack([tissues, lesions])))


def _resample_contrast(
    first: ScanModel, preprocessed: PreprocessedScan, other: ScanInputs, first_label: str
) -> MaskedScan:
    """Bring a further scan into the box of the first. Voxels that it lacks are excluded."""
    voxels, second = first.voxels, preprocess_scan(other.scan, other.label)
    registration = register_to_atlas(second.foreground, other.contrast)
    points = apply_affine(voxels.atlas_to_scan, get_interior_points())
    start = registration.atlas_to_scan if registration.fits_atlas else voxels.atlas_to_scan
    fit = register_rigid(
        preprocessed.foreground, second.foreground, points, (voxels.atlas_to_scan, start)
    )
    if fit.score < MIN_SCORE:
        raise InputError(
            f"{other.label} cannot be aligned with {first_label} (correlation "
            f"{max(fit.score, 0):.2f}). --with is for further MR scans of the same person's head."
        )
    shifts = np.abs(apply_affine(fit.affine, points) - points).mean(axis=1)
    is_still = (shifts / preprocessed.scan.spacing_mm).max() < MAX_IGNORED_SHIFT_VOXELS
    if is_still and second.scan.has_same_grid(preprocessed.scan):
        image = voxels.crop(preprocessed.scan.with_data(second.scan.data)) * voxels.mask.data
    else:
        registered = Volume(second.scan.data, np.linalg.inv(fit.affine) @ second.scan.affine)
        centres = apply_affine(
            voxels.mask.affine, voxels.get_positions(slice(None)).astype(np.float32)
        )
        image = voxels.unmask(registered.sample(centres, outside=0)).data
    image = _clip_outliers(image, voxels)
    flattened, is_valid = _flatten_image(image, voxels, registration), image > 0
    return MaskedScan(
        voxels,
        image,
        flattened,
        is_valid,
        ~is_valid.take(voxels.indices),
        True,
        registration.contrast,
    )
