"""The brain's approximate intensity throughout a head, and the initial guess of its contrast."""

from dataclasses import dataclass
from functools import cache

import numpy as np

from segment.image.volume import Array, Volume, apply_affine
from segment.registration.atlas import CENTRE_MM, get_probability_map
from segment.stats import robust_weights

# Each limit lies midway between the contrasts that it separates, on simulated and real heads.
MAX_T1_CORTEX = 1.0  # the 85th percentile of the cortical zone, divided by white matter
MAX_FLAIR_CSF = 0.72  # its 3rd percentile, or the ventricles' 5th, divided by white matter
MIN_T2_CSF = 1.22  # its 97th percentile, divided by its median
MAX_WM_LOG_RESIDUAL = 0.5  # a point further from white matter's log intensity is CSF
ITERATION_COUNT = 8  # of the robust fit
CORTEX, OUTER_WM, INNER_WM, VENTRICLE = range(1, 5)  # zones of the atlas


@dataclass(frozen=True, eq=False)
class IntensitySummary:
    """A smooth reference intensity, and statistics of the atlas's zones relative to it."""

    coefficients: Array  # of a quadratic in atlas coordinates, for the log reference intensity
    wm_median: float
    cortex_percentiles: Array  # 3rd, 50th, 85th and 97th, where most heads have cortex and sulci
    cortex_iqr: float
    ventricle_percentile: float  # 5th, where most heads have lateral ventricles

    def compute_reference_intensity(self, atlas_mm: Array) -> Array:
        """Compute the mean intensity of brain tissue near atlas points, shaped (3, ...)."""
        basis = _build_quadratic_basis(atlas_mm)
        return np.exp(np.tensordot(self.coefficients.astype(np.float32), basis, 1))

    @property
    def features(self) -> Array:
        """The three inputs that describe the contrast to the surface perceptron."""
        darkest, *_, brightest = self.cortex_percentiles
        return np.sqrt(np.clip([darkest, brightest, self.wm_median], 0, 5))

    def guess_contrast(self) -> str:
        """Guess the contrast, which selects the template and the surface perceptron.

        The segmentation recognises the contrast from its tissues, and corrects a wrong guess.
        """
        darkest, median, bright, brightest = self.cortex_percentiles
        if bright < MAX_T1_CORTEX * self.wm_median:
            return "t1"
        if min(darkest, self.ventricle_percentile) < MAX_FLAIR_CSF * self.wm_median:
            return "flair"
        return "t2" if brightest > MIN_T2_CSF * median else "pd"


def summarise_intensities(coarse: Volume, atlas_to_scan: Array) -> IntensitySummary:
    """Sample a scan in the zones of the registered atlas.

    Parameters
    ----------
    coarse : Volume
        The scan, with voxels of about 2 mm. Zeros are ignored.
    atlas_to_scan : (4, 4)
    """
    points_mm, zones = get_zone_points()
    values = coarse.sample(apply_affine(atlas_to_scan, points_mm), outside=0)
    is_observed = values > 0
    is_observed[:: len(values) // 20] = True  # an empty field of view must still give a summary
    log_values = np.log(np.maximum(values, 1e-6 * values.max(initial=1e-20))[is_observed])
    zones, basis = zones[is_observed], _build_quadratic_basis(points_mm[:, is_observed])
    is_wm = (zones == OUTER_WM) | (zones == INNER_WM)
    coefficients, residuals = _fit_log_reference(basis, zones, is_wm, log_values)
    ratios = np.exp(log_values - coefficients @ basis)
    is_wm &= np.abs(residuals) < MAX_WM_LOG_RESIDUAL
    wm, cortex, ventricles = (
        ratios[zone] if zone.any() else np.ones(1)
        for zone in (is_wm, zones == CORTEX, zones == VENTRICLE)
    )
    *percentiles, lower_quartile, upper_quartile = np.percentile(cortex, (3, 50, 85, 97, 25, 75))
    return IntensitySummary(
        coefficients=coefficients,
        wm_median=float(np.median(wm)),
        cortex_percentiles=np.array(percentiles),
        cortex_iqr=float(upper_quartile - lower_quartile),
        ventricle_percentile=float(np.percentile(ventricles, 5)),
    )


def _fit_log_reference(
    basis: Array, zones: Array, is_wm: Array, log_values: Array
) -> tuple[Array, Array]:
    """Return the coefficients of `basis`, and the residuals."""
    is_brain = zones != VENTRICLE
    # White matter has its own intercept, or the quadratic would absorb the contrast.
    design = np.vstack([basis, is_wm - is_wm[is_brain].mean()]).astype(float)
    # Large ventricles replace the inner white matter, so it is left out of the first iteration.
    weights = (is_brain & (zones != INNER_WM)).astype(float)
    for _ in range(ITERATION_COUNT):
        weighted = design * weights
        normal_matrix = weighted @ design.T + 1e-3 * np.eye(len(design))
        coefficients = np.linalg.solve(normal_matrix, weighted @ log_values)
        residuals = log_values - coefficients @ design
        scale = np.median(np.abs(residuals[is_brain])) + 1e-3
        weights = is_brain * robust_weights(residuals, scale)
    return coefficients[:-1], residuals


@cache
def get_zone_points() -> tuple[Array, Array]:
    """Return (3, n) atlas points on a 4 mm grid, and the zone of each."""
    icv, brain, core, striatum, thalamus, lateral = (
        get_probability_map(name, stride=2)
        for name in ("cavity", "brain", "core", "striatum", "thalamus", "lateral")
    )
    is_wm = (core.data > 0.85) & (striatum.data + thalamus.data < 0.1) & (lateral.data < 0.02)
    zones = np.select(
        [
            is_wm & (lateral.smooth(7).data < 0.015),
            is_wm,
            (icv.data > 0.97) & (brain.data > 0.6) & (core.data < 0.4),
            lateral.data > 0.3,
        ],
        [OUTER_WM, INNER_WM, CORTEX, VENTRICLE],
    )
    index = np.nonzero(zones)
    return apply_affine(icv.affine, np.array(index, np.float32)), zones[index]


def _build_quadratic_basis(atlas_mm: Array) -> Array:
    x, y, z = (
        (axis - float(centre)) / 80 for axis, centre in zip(atlas_mm, CENTRE_MM, strict=True)
    )
    return np.array([np.ones_like(x), x, y, z, x * x, y * y, z * z, x * y, x * z, y * z])
