"""Registration of the atlas to a scan, and whether the scan shows a head, a brain or neither."""

from dataclasses import dataclass, replace

import numpy as np

from segment.image.volume import Array, Volume, apply_affine, find_bounding_box
from segment.registration.atlas import CENTRE_MM, get_atlas_icv_mask, load_atlas_array
from segment.registration.intensity import IntensitySummary, summarise_intensities
from segment.registration.search import (
    AffineFit,
    build_pyramid,
    fits_upside_down,
    normalise_local_intensity,
    refine_registration,
    search_poses,
)

MIN_HEAD_CORRELATION = 0.4  # simulated limbs reach 0.3
MIN_BRAIN_CORRELATION = 0.91  # if skull-stripped; the outline alone reaches 0.89
SCALE_RANGE = (0.55, 1.25)  # relative to the atlas: from an infant to the largest adult
MIN_CORTEX_IQR = 0.035  # relative to the brain; PD, the flattest MR, has 0.065 or more and CT 0.01
MAX_BRAIN_ML = 2600.0  # a scan with more signal than this is not skull-stripped
# Relative to the brain: above the noise and ringing that processing adds to a stripped scan.
MIN_SIGNAL = 0.12
SCALP_OFFSETS_MM = np.arange(8, 21, 3, dtype=np.float32)  # from the atlas's inner table
MIN_SCALP_FRACTION = 0.25  # of the vault; fat-suppressed FLAIR, the faintest, has over 0.8


@dataclass(frozen=True, eq=False)
class AtlasRegistration:
    """The atlas's pose in a scan."""

    fit: AffineFit  # with the best correlation that any template reached
    intensities: IntensitySummary
    contrast: str  # given or guessed
    is_skull_stripped: bool  # the skull-stripped template was used
    fits_atlas: bool  # if False, the pose is not to be trusted

    @property
    def atlas_to_scan(self) -> Array:
        return self.fit.atlas_to_scan


def register_to_atlas(
    scan: Volume, contrast: str | None = None, mask: Array | None = None
) -> AtlasRegistration:
    """Register the atlas to a whole or skull-stripped head.

    Parameters
    ----------
    scan : Volume
        `PreprocessedScan.foreground`.
    contrast : str, optional
        The template to converge on. By default it is guessed.
    mask : bool array of the scan's shape, optional
        An intracranial mask, used only if the scan does not fit without it.
    """
    coarse = _downsample_scan(scan)
    brain = None
    if _compute_signal_ml(coarse) < MAX_BRAIN_ML:
        brain = _search_and_refine(coarse, contrast, is_stripped=True)
        if brain.fits_atlas and not _has_scalp(coarse, brain):
            return brain
    head = _search_and_refine(_crop_padding(coarse), contrast, is_stripped=False)
    if head.fits_atlas:
        if _has_scalp(coarse, head):
            return head
        brain = brain or _search_and_refine(coarse, contrast, is_stripped=True)
        return replace(brain, fits_atlas=True)
    if mask is None:
        return head
    masked = _downsample_scan(scan.with_data(scan.data * mask))
    return _search_and_refine(masked, contrast, is_stripped=True)


def update_registration(
    scan: Volume, previous: AtlasRegistration, contrast: str, excluded: Volume | None = None
) -> AtlasRegistration:
    """Converge again from a known pose, on the template of `contrast`, without a search.

    Parameters
    ----------
    scan : Volume
        The scan to which `previous` was registered.
    previous : AtlasRegistration
    contrast : str
    excluded : Volume, optional
        A mask of the voxels to ignore.
    """
    coarse = _downsample_scan(scan)
    coarse = coarse if previous.is_skull_stripped else _crop_padding(coarse)
    pyramid = build_pyramid(normalise_local_intensity(coarse))
    fit = refine_registration(pyramid, previous.fit, previous.is_skull_stripped, contrast, excluded)
    return replace(
        previous,
        fit=replace(fit, correlation=max(fit.correlation, previous.fit.correlation)),
        intensities=summarise_intensities(coarse, fit.atlas_to_scan),
        contrast=contrast,
    )


def _crop_padding(scan: Volume) -> Volume:
    """Remove the slices of zeros that pad a scan: they are not part of its field of view."""
    return scan.crop(find_bounding_box(scan.data > 0))


def fit_extent_affine(mask: Volume) -> Array:
    """Scale the atlas to a mask's bounding box along the world axes, where registration fails."""

    def compute_bounds(volume: Volume) -> Array:
        points_mm = apply_affine(volume.affine, np.array(np.nonzero(volume.data)))
        return np.array([points_mm.min(axis=1), points_mm.max(axis=1)])

    bounds = compute_bounds(mask.block_any(mask.get_block_factors(2)))
    atlas_bounds = compute_bounds(get_atlas_icv_mask())
    affine = np.diag([*((np.ptp(bounds, axis=0) + 2) / (np.ptp(atlas_bounds, axis=0) + 2)), 1])
    affine[:3, 3] = bounds.mean(axis=0) - affine[:3, :3] @ atlas_bounds.mean(axis=0)
    return affine


def get_vault_mask() -> Array:
    """Return which vertices of the atlas's mesh have only skull, scalp and air beyond them."""
    vertices, normals = (load_atlas_array("mesh", name) for name in ("vertices", "normals"))
    return (vertices[2] > CENTRE_MM[2]) & (normals[2] > 0)


def _downsample_scan(scan: Volume) -> Volume:
    coarse = scan.downsample(2)
    # In C order, sums do not depend on the file's voxel order.
    return coarse.with_data(np.ascontiguousarray(coarse.data))


def _compute_signal_ml(coarse: Volume) -> float:
    sample = coarse.data[::2, ::2, ::2]
    tissue_mean = (sample**2).sum(dtype=float) / (sample.sum(dtype=float) + 1e-20)
    return 8 * coarse.voxel_ml * np.count_nonzero(sample > MIN_SIGNAL * tissue_mean)


def _has_scalp(coarse: Volume, registration: AtlasRegistration) -> bool:
    vertices, normals = (
        load_atlas_array("mesh", name)[:, get_vault_mask()] for name in ("vertices", "normals")
    )
    points_mm = vertices[..., None] + normals[..., None] * SCALP_OFFSETS_MM
    brightest = coarse.sample(apply_affine(registration.atlas_to_scan, points_mm), outside=-1).max(
        1
    )
    threshold = MIN_SIGNAL * registration.intensities.compute_reference_intensity(vertices)
    in_fov_count = np.count_nonzero(brightest >= 0)
    return bool(np.count_nonzero(brightest > threshold) > MIN_SCALP_FRACTION * in_fov_count)


def _search_and_refine(
    coarse: Volume, contrast: str | None, is_stripped: bool
) -> AtlasRegistration:
    pyramid = build_pyramid(normalise_local_intensity(coarse))
    # Whether this is a head is decided by the best template, so a wrong contrast rejects nothing.
    best = search_poses(pyramid, is_stripped)
    initial_intensities = summarise_intensities(coarse, best.atlas_to_scan)
    contrast = contrast or initial_intensities.guess_contrast()
    fit = refine_registration(pyramid, best, is_stripped, contrast)
    fit = replace(fit, correlation=max(fit.correlation, best.correlation))
    fits_atlas = (
        fit.correlation > (MIN_BRAIN_CORRELATION if is_stripped else MIN_HEAD_CORRELATION)
        and SCALE_RANGE[0] < best.scales.min() <= best.scales.max() < SCALE_RANGE[1]
        and initial_intensities.cortex_iqr > MIN_CORTEX_IQR
        and (is_stripped or not fits_upside_down(pyramid, best))
    )
    intensities = summarise_intensities(coarse, fit.atlas_to_scan)
    return AtlasRegistration(fit, intensities, contrast, is_stripped, bool(fits_atlas))
