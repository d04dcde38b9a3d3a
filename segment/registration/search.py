"""Multi-start, coarse-to-fine affine registration of the atlas's templates to a scan."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from itertools import permutations, product

import numpy as np

from segment.image.volume import (
    Array,
    Volume,
    apply_affine,
    build_rotation,
    build_translation,
    upsample,
)
from segment.registration.affine import MEAN_HEAD_SCALE, Target, extract_rotation, fit_affine
from segment.registration.atlas import CENTRE_MM, load_atlas_array
from segment.results import CONTRASTS

BLURS_MM = (6.0, 3.0, 1.8)  # Gaussian SD at each level of the pyramid
N_POINTS = (1500, 4000, 9000)  # of the templates at each level
BIAS_SD_MM = 20.0  # smoother variation of intensity is attributed to the bias field
MAX_RELATIVE_INTENSITY = 1.4  # of the local mean; fat would otherwise dominate the fit
CRANIUM_HEIGHT_MM = 140.0  # the top of an adult head, which is cranium however long the neck is
# The geometric mean of the horizontal SDs of that part, in a head and in a skull-stripped brain of
# MEAN_HEAD_SCALE. Measured on IXI and OASIS heads.
CRANIUM_SD_MM = {False: 43.6, True: 35.0}
START_SIZE_RANGE = (0.6, 1.3)  # relative to MEAN_HEAD_SCALE
MAX_REFINEMENT_STEPS = 25
MAX_LOG_SIZE = 0.12  # a larger fit has probably matched the inner table to the scalp
GOOD_CORRELATION = 0.6  # ends the search; ordinary T1 heads reach 0.66 to 0.85
FAIR_CORRELATION = 0.52  # ends it before other rotations are tried
MAX_INVERTED_RATIO = 0.85  # heads keep under 0.7 of their correlation upside down, phantoms all


@dataclass(frozen=True, eq=False)
class AffineFit:
    """An affine registration of one template to a scan."""

    atlas_to_scan: Array  # (4, 4), from atlas coordinates to the scan's world coordinates
    correlation: float
    template_contrast: str

    @property
    def rotation_degrees(self) -> float:
        """The angle between the head's axes and those that the header states."""
        cosine = (np.trace(extract_rotation(self.atlas_to_scan)) - 1) / 2
        return float(np.degrees(np.arccos(np.clip(cosine, -1, 1))))

    @property
    def scales(self) -> Array:
        """The head's width, length and height, relative to the atlas."""
        return np.linalg.norm(self.atlas_to_scan[:3, :3], axis=0)


def register_head(coarse: Volume, contrast: str) -> AffineFit:
    """Register the atlas to a whole head of known `contrast`, with voxels of about 2 mm."""
    pyramid = build_pyramid(normalise_local_intensity(coarse))
    initial = search_poses(pyramid, False, [contrast])
    return refine_registration(pyramid, initial, False, contrast)


def refine_registration(
    pyramid: list[Volume],
    initial: AffineFit,
    is_stripped: bool,
    contrast: str,
    excluded: Volume | None = None,
) -> AffineFit:
    """Converge on one template, so that the result does not depend on the search's path.

    Parameters
    ----------
    pyramid : list of Volume
        From `build_pyramid`.
    initial : AffineFit
    is_stripped : bool
        Use the skull-stripped template.
    contrast : str
        The template's contrast.
    excluded : Volume, optional
        A mask of the voxels to ignore.
    """
    target = _load_template(contrast, is_stripped, len(pyramid) - 1)
    if excluded is not None:
        points_mm = apply_affine(initial.atlas_to_scan, target.points_mm)
        is_clear = excluded.smooth(BLURS_MM[1]).sample(points_mm) < 0.1
        target = replace(target, weights=target.weights * is_clear)
    alignment = fit_affine(pyramid[-1], target, initial.atlas_to_scan, MAX_REFINEMENT_STEPS)
    return AffineFit(alignment.affine, alignment.score, contrast)


def search_poses(
    pyramid: list[Volume], is_stripped: bool, contrasts: Sequence[str] = CONTRASTS
) -> AffineFit:
    """Find the head, trying more starting poses the worse the fits are.

    Parameters
    ----------
    pyramid : list of Volume
        From `build_pyramid`.
    is_stripped : bool
        Use the skull-stripped templates.
    contrasts : sequence of str
        The templates to try.
    """
    foreground = pyramid[1].data >= 0.4 * pyramid[1].data.max()
    points_mm = apply_affine(pyramid[1].affine, np.array(np.nonzero(foreground), np.float32))
    size = _estimate_head_size(points_mm, is_stripped)

    def search(starts: list[Array], sizes: tuple[float, ...]) -> AffineFit:
        return _search_pyramid(pyramid, is_stripped, list(product(contrasts, starts)), sizes)

    fits = [search([_build_start(points_mm, np.eye(4), size)], (1, 0.9))]
    if fits[0].correlation >= GOOD_CORRELATION:
        return fits[0]
    pitches = [build_rotation((pitch, 0, 0)) for pitch in (0, -25, 25)]
    starts = [_build_start(points_mm, pitch, 1) for pitch in pitches]
    fits.append(search(starts, (1, 0.9)))
    # Where the skull is thin or the ventricles large, blur draws the atlas out to the scalp.
    starts = [_build_start(points_mm, pitch, min(size, 1)) for pitch in pitches]
    fits += _fit_templates(pyramid, is_stripped, 2, 10, product(contrasts, starts))
    if max(fit.correlation for fit in fits) < FAIR_CORRELATION:
        tilts = [build_rotation(angles) for angles in product((-25, 0, 25), (-25, 25), (-25, 25))]
        for rotations in (pitches + tilts, _list_axis_rotations()):
            starts = [_build_start(points_mm, rotation, min(size, 1)) for rotation in rotations]
            fits.append(search(starts, (1.06, 1, 0.93, 0.86)))
    return max(fits, key=_compute_penalised_correlation)


def fits_upside_down(pyramid: list[Volume], fit: AffineFit) -> bool:
    """Return whether a weak fit of a head is due to concentric shells alone, as in a phantom."""
    if fit.correlation >= GOOD_CORRELATION:
        return False
    affine = fit.atlas_to_scan @ _apply_about_centre(build_rotation((0, 180, 0)))
    for level in (1, 2):
        (inverted,) = _fit_templates(pyramid, False, level, 8, [(fit.template_contrast, affine)])
        affine = inverted.atlas_to_scan
    return inverted.correlation > MAX_INVERTED_RATIO * fit.correlation


def normalise_local_intensity(coarse: Volume) -> Volume:
    """Divide each voxel by the mean of the tissue around it, which cancels the bias field."""
    small = coarse.downsample(6)
    tissue_mean = float((small.data**1.5).sum() / (small.data**0.5).sum() + 1e-20)
    reference = np.full(small.shape, tissue_mean, np.float32)
    air = float(np.quantile(small.data, 0.1))
    min_reference = min(max(5 * air, 0.15 * tissue_mean), 0.7 * tissue_mean)  # keeps air dark
    for _ in range(3):  # each iteration weights fat near the coil less, and dim tissue more
        ratio = np.minimum(small.data / reference, 2)
        weights = np.clip(ratio / 0.3, 0, 1)
        local_mean = small.with_data(ratio * weights).smooth(BIAS_SD_MM).data
        local_mean /= small.with_data(weights).smooth(BIAS_SD_MM).data + 1e-3
        reference = np.maximum(reference * np.maximum(local_mean, 0.5), min_reference)
    reference = upsample(small.with_data(reference), coarse)
    return coarse.with_data(np.minimum(coarse.data / reference, MAX_RELATIVE_INTENSITY))


def build_pyramid(normalised: Volume) -> list[Volume]:
    """Smooth a locally normalised image of about 2 mm by each of `BLURS_MM`."""
    half = normalised.downsample(4)
    return [half.smooth(BLURS_MM[0]), half.smooth(BLURS_MM[1]), normalised.smooth(BLURS_MM[2])]


def get_template_name(contrast: str, is_stripped: bool, level: int) -> str:
    """Return a template's key in templates.npz."""
    return f"{contrast}_{'brain' if is_stripped else 'head'}_{level}"


def _load_template(contrast: str, is_stripped: bool, level: int) -> Target:
    values, weights = load_atlas_array("templates", get_template_name(contrast, is_stripped, level))
    return Target(load_atlas_array("templates", "points")[:, : len(values)], values, weights)


def _compute_penalised_correlation(fit: AffineFit) -> float:
    log_size = float(np.log(fit.scales / MEAN_HEAD_SCALE).mean())
    return fit.correlation - 2 * max(log_size - MAX_LOG_SIZE, 0)


def _search_pyramid(
    pyramid: list[Volume],
    is_stripped: bool,
    starts: list[tuple[str, Array]],
    sizes: tuple[float, ...],
) -> AffineFit:
    """Fit every (contrast, affine) start at the coarsest level, and refine the best."""
    fits = _fit_templates(pyramid, is_stripped, 0, 7, starts)
    # Blur hides which contrast is right, and lets the inner table match the scalp. So the best
    # pose of each contrast continues, at each of `sizes`.
    poses = {fit.template_contrast: fit.atlas_to_scan for fit in reversed(fits)}
    starts = [(c, pose @ _build_scaling(size)) for c, pose in poses.items() for size in sizes]
    fits = _fit_templates(pyramid, is_stripped, 1, 5, starts)[: len(sizes)]
    starts = [(fit.template_contrast, fit.atlas_to_scan) for fit in fits]
    return _fit_templates(pyramid, is_stripped, 2, 4, starts)[0]


def _fit_templates(
    pyramid: list[Volume],
    is_stripped: bool,
    level: int,
    step_count: int,
    starts: Iterable[tuple[str, Array]],
) -> list[AffineFit]:
    """Return the fit from each (contrast, affine) start, best first."""
    fits = []
    for contrast, start in starts:
        target = _load_template(contrast, is_stripped, level)
        alignment = fit_affine(pyramid[level], target, start, step_count)
        fits.append(AffineFit(alignment.affine, alignment.score, contrast))
    return sorted(fits, key=lambda fit: -fit.correlation)


def _apply_about_centre(transform: Array) -> Array:
    return build_translation(CENTRE_MM) @ transform @ build_translation(-CENTRE_MM)


def _build_scaling(factors: float | Array) -> Array:
    return _apply_about_centre(np.diag([*np.ones(3) * factors, 1]))


def _select_cranium(points_mm: Array, up: Array, size: float) -> Array:
    heights_mm = up.astype(np.float32) @ points_mm
    return points_mm[:, heights_mm > np.quantile(heights_mm, 0.998) - size * CRANIUM_HEIGHT_MM]


def _estimate_head_size(points_mm: Array, is_stripped: bool) -> float:
    """Estimate the linear size, relative to an adult's, from the foreground's horizontal spread."""
    size = 1.0
    for _ in range(2):
        sd_mm = _select_cranium(points_mm, np.array([0, 0, 1]), size)[:2].std(axis=1)
        size = float(np.clip(np.sqrt(sd_mm.prod()) / CRANIUM_SD_MM[is_stripped], *START_SIZE_RANGE))
    return size


def _build_start(points_mm: Array, rotation: Array, size: float) -> Array:
    """Rotate and scale the atlas, and centre it on the cranium."""
    centre_mm = _select_cranium(points_mm, rotation[:3, 2], size).mean(axis=1)
    translation = build_translation(centre_mm) @ rotation @ build_translation(-CENTRE_MM)
    return translation @ _build_scaling(size * MEAN_HEAD_SCALE)


def _list_axis_rotations() -> list[Array]:
    """List the 23 rotations by which a header can name the wrong axes."""
    matrices = [
        np.eye(4)[[*order, 3]] * [*signs, 1]
        for order in permutations(range(3))
        for signs in product((1, -1), repeat=3)
    ]
    return [matrix for matrix in matrices if np.linalg.det(matrix) > 0 and np.trace(matrix) < 4]
