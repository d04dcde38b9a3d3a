"""The check of a scan against its segmentation: image quality metrics, and their flags."""

from dataclasses import dataclass

import numpy as np

from segment.errors import Flag
from segment.image.volume import Array
from segment.preprocessing.intensity import PreprocessedScan
from segment.registration.atlas import get_atlas_icv_points
from segment.segmentation.anatomy import CoarseAnatomy
from segment.segmentation.icv import IcvMaskResult
from segment.segmentation.user_mask import NO_ICV
from segment.volumetry.artefacts import (
    compute_dura_intensity,
    compute_ghosting,
    compute_void_area_cm2,
)
from segment.volumetry.plausibility import compute_intensity_metrics, compute_structure_metrics

# The median distance on IXI and simulated heads.
TYPICAL_MATUSITA = {"t1": 0.015, "t2": 0.06, "pd": 0.05, "flair": 0.06}
# In SDs of the noise. The priors follow the noise a little, which moves the fitted means apart.
SELECTION_BIAS = 0.5
BRIGHT_CSF_CONTRASTS = ("t2", "pd")
MAX_DURA_INTENSITY = 1.0  # relative to white matter; unenhanced T1 scans reach 0.87
CHECK_OVERLAY = "The anatomy is unusual or the segmentation failed: check it on the slices."


@dataclass(frozen=True)
class Limit:
    """The range of a metric outside which a flag is raised."""

    metric: str
    low: float
    high: float
    code: str
    message: str  # formatted with the metric's value


# Each range holds all of 60 IXI heads, and simulated heads with atrophy and hydrocephalus. Of
# several limits with one code, the first that is exceeded gives the message.
LIMITS = (
    Limit("misfit", 0, 5, "poor_fit",
          "The model fits the intensities poorly ({:.0f} times the usual Matusita distance), so "
          "the tissues may be wrong by more than their errors. Check the mask and the contrast."),
    Limit("contrast", 0.12, np.inf, "low_contrast",
          "Grey matter differs from white matter or from CSF by only {:.0%} of white matter's "
          "intensity, so anatomy separates them more than the image does. The errors are wider."),
    Limit("noise_to_contrast", 0, 0.6, "heavy_noise",
          "The noise is {:.0%} of the smallest difference between tissues. The maps are "
          "unreliable, and the errors are wider."),
    *(Limit(metric, 0, 2.8, "strong_bias",
            "The bias field varies {:.1f}-fold over the head. It was corrected, but regions far "
            "from the coil, or very near it, may be wrong.")
      for metric in ("bias", "initial_bias")),
    Limit("ghosts", 0, 0.08, "motion_ghosts",
          "The air around the head holds up to {:.0%} of the brain's signal, as with motion "
          "ghosts. Motion blurs the cortex and can change all three tissues."),
    Limit("registration", 0.45, np.inf, "poor_registration",
          "The atlas fits this head poorly (correlation {:.2f}). Check the intracranial mask and "
          "the regions."),
    Limit("void_cm2", 0, 3, "signal_void",
          "About {:.0f} cm² of scalp and the head under it give no signal, as near a shunt valve "
          "or other metal. The mask is interpolated there, and the void can count as CSF."),
    Limit("saturated", 0, 0.02, "clipped_intensities",
          "{:.0%} of the ICV is at the highest value that the file holds. The partial-volume "
          "voxels of a clipped tissue count as pure, so its volume is too large."),
    Limit("dura", 0, MAX_DURA_INTENSITY, "contrast_agent",
          "The dura is {:.1f} times as bright as white matter, as after gadolinium. It can be "
          "taken for marrow or for brain, so outer CSF and the cortex may be wrong. "
          f"{NO_ICV} Use an unenhanced scan."),
    Limit("asymmetric_ml", 0, 10, "atypical_anatomy",
          "About {:.0f} ml of the brain differs markedly from the other hemisphere, as with a "
          f"cyst, a mass or an infarct. {CHECK_OVERLAY}"),
    Limit("unexplained_ml", 0, 10, "atypical_anatomy",
          "In about {:.0f} ml the intensities do not fit the tissues that were found, as with a "
          f"mass, a haemorrhage or an artefact. {CHECK_OVERLAY}"),
    Limit("csf_pocket", 0, 0.85, "atypical_anatomy",
          "A large space outside the ventricles is {:.0%} CSF, as with a cyst or a resection "
          f"cavity. {CHECK_OVERLAY}"),
    Limit("structure_asymmetry", 0, 2, "atypical_anatomy",
          f"A large structure is {{:.1f}} times the size of its counterpart. {CHECK_OVERLAY}"),
    Limit("cerebellum_fraction", 0.05, np.inf, "atypical_anatomy",
          f"The cerebellum is {{:.0%}} of the brain instead of about 11%. {CHECK_OVERLAY}"),
    Limit("hyperintense", 0, 0.005, "contrast_agent",
          "{:.1%} of the ICV is much brighter than white matter, as vessels are after gadolinium "
          "(or blood, or fat). It can count as white matter. Use an unenhanced scan."),
)  # fmt: skip


@dataclass(frozen=True, eq=False)
class FitStatistics:
    """What the check needs of the tissue fit. Intensities are relative to white matter."""

    contrast: str
    tissue_means: Array  # of CSF, grey and white matter
    noise_sd: float
    bias_ratio: float  # the field's maximum over its minimum, within the mask
    matusita: float  # the distance between the histogram of the whole ICV and its model
    converged: bool  # in every region


@dataclass(frozen=True, eq=False)
class QualityAssessment:
    """The outcome of `check_scan`."""

    metrics: dict[str, float]  # those that could be computed, by the names that results store
    flags: tuple[Flag, ...]  # in addition to those of the intracranial mask
    has_valid_icv: bool  # as in IcvMaskResult, and also False if enhanced dura misled the surface


def check_scan(
    preprocessed: PreprocessedScan,
    icv: IcvMaskResult,
    anatomy: CoarseAnatomy | None,
    fit: FitStatistics,
) -> QualityAssessment:
    """Compute a scan's quality metrics, and flag those that are out of range.

    Parameters
    ----------
    preprocessed : PreprocessedScan
    icv : IcvMaskResult
    anatomy : CoarseAnatomy or None
        Ignored if the atlas does not fit the scan.
    fit : FitStatistics
    """
    metrics = _compute_fit_metrics(fit, preprocessed.scan.spacing_mm) | _compute_image_metrics(
        preprocessed, icv, fit.contrast
    )
    if anatomy is not None and icv.registration.fits_atlas:
        metrics |= _compute_anatomy_metrics(preprocessed, icv, anatomy, fit)
    flags = build_quality_flags(metrics)
    flags += _check_contrast(icv, fit.contrast, flags)
    nonfinite_mask = preprocessed.nonfinite_mask
    if nonfinite_mask is not None and (count := np.count_nonzero(nonfinite_mask & icv.mask)):
        message = f"{count} voxels in the ICV are NaN or infinite. They count as other."
        flags.append(Flag("nan_voxels", message))
    if not fit.converged:
        message = "EM did not converge in some regions, so their volumes may be wrong."
        flags.append(Flag("no_convergence", message))
    has_valid_icv = icv.has_valid_icv and metrics.get("dura", 0) <= MAX_DURA_INTENSITY
    return QualityAssessment(metrics, tuple(flags), has_valid_icv)


def build_quality_flags(metrics: dict[str, float]) -> list[Flag]:
    """Return one flag for each code of `LIMITS` that has a metric out of range."""
    flags: dict[str, Flag] = {}
    for limit in LIMITS:
        value = metrics.get(limit.metric)
        if value is not None and not limit.low <= value <= limit.high:
            flags.setdefault(limit.code, Flag(limit.code, limit.message.format(value)))
    return list(flags.values())


def _check_contrast(icv: IcvMaskResult, contrast: str, flags: list[Flag]) -> list[Flag]:
    """Flag a mask that was computed for bright CSF where it is dark, or the reverse."""
    assumed = icv.registration.contrast
    is_consistent = (assumed in BRIGHT_CSF_CONTRASTS) == (contrast in BRIGHT_CSF_CONTRASTS)
    if is_consistent or icv.source != "automatic" or any(f.code == "poor_fit" for f in flags):
        return []
    message = (
        f"The tissues have {contrast.upper()} contrast, but the intracranial mask was computed for "
        f"{assumed.upper()}, so it may be wrong. Leave out --contrast."
    )
    return [Flag("poor_fit", message)]


def _compute_fit_metrics(fit: FitStatistics, spacing_mm: Array) -> dict[str, float]:
    # The priors have voxels of 1 mm, so finer voxels are purer than the model's histogram expects.
    typical = TYPICAL_MATUSITA[fit.contrast] / min(float(spacing_mm.max()), 1) ** 2
    gap = float(np.abs(np.diff(fit.tissue_means)).min())
    contrast = max(gap - SELECTION_BIAS * float(fit.noise_sd), 0)
    return {
        "matusita": float(fit.matusita),
        "misfit": float(fit.matusita) / typical,
        "contrast": contrast,
        "noise": float(fit.noise_sd),
        "noise_to_contrast": float(fit.noise_sd) / max(gap, 1e-3),
        "bias": float(fit.bias_ratio),
    }


def _compute_image_metrics(
    preprocessed: PreprocessedScan, icv: IcvMaskResult, contrast: str
) -> dict[str, float]:
    metrics = {"saturated": 0.0}
    if np.isfinite(saturation := preprocessed.saturation_intensity):
        metrics["saturated"] = float((preprocessed.scan.data[icv.mask] >= saturation).mean())
    if icv.registration.fits_atlas:
        metrics["registration"] = icv.registration.fit.correlation
        # A strong field misleads the priors, and the fit under them then underestimates it.
        field = icv.registration.intensities.compute_reference_intensity(get_atlas_icv_points())
        metrics["initial_bias"] = float(np.divide(*np.quantile(field, (0.99, 0.01))))
    if icv.surface is None:
        return metrics
    # Suppressing a noisy background also removes ghosts, and parts of the scalp.
    if preprocessed.foreground is preprocessed.scan:
        metrics["ghosts"] = compute_ghosting(icv.surface)
        metrics["void_cm2"] = compute_void_area_cm2(icv.surface)
    if contrast == "t1":
        wm_intensity = icv.registration.intensities.wm_median
        metrics["dura"] = compute_dura_intensity(icv.surface) / wm_intensity
    return metrics


def _compute_anatomy_metrics(
    preprocessed: PreprocessedScan, icv: IcvMaskResult, anatomy: CoarseAnatomy, fit: FitStatistics
) -> dict[str, float]:
    metrics = compute_intensity_metrics(
        preprocessed.scan, icv.registration.intensities, anatomy, fit.tissue_means
    )
    codes = {flag.code for flag in icv.flags}
    # Other contrasts have tissues brighter than white matter, and a mask that leaks holds fat.
    if fit.contrast != "t1" or codes & {"loose_mask", "mask_mismatch"}:
        del metrics["hyperintense"]
    if not codes & {"cut_view", "mask_mismatch"}:
        metrics |= compute_structure_metrics(anatomy)
    return metrics
