"""The fitted uncertainty model: the scale of each source of error, from what the scan shows.

`training/uncertainty.py` fits it by maximum likelihood.
"""

from functools import cache

import msgspec
import numpy as np

from segment.image.volume import Array
from segment.io.documents import DocumentFormat
from segment.resources import DATA_DIRECTORY
from segment.segmentation.classes import GM, WM
from segment.segmentation.mixture import Channel, compute_rms_side
from segment.volumetry.error_sources import SOURCES

MODEL_PATH = DATA_DIRECTORY / "uncertainty.json"
FEATURES = (
    "log_voxel_mm",
    "log_noise_to_contrast",
    "log_upsampling",
    "is_skull_stripped",
    "log_smoothness",
)
# The surface model estimates its own error, which allows for contrast and resolution already.
EDGE_SOURCES = ("edge", "local_edge")
# Between rescans these vary with the head's pose on the network's grid, however clean the image is.
POSE_SOURCES = ("boxes", "compartments", "parcellation", "structure")
# (rescan or systematic, source): whether the scale depends on FEATURES.
HAS_FEATURES = ~np.array([np.isin(SOURCES, n) for n in (EDGE_SOURCES + POSE_SOURCES, EDGE_SOURCES)])
# A structure's pattern is summed over 2 mm cells, and so does not grow with the scan's voxels. This
# slope on the first feature is that of an error in the boundary which averages along it.
FIXED_SLOPES = np.array([0.5 * (source == "structure") for source in SOURCES])
TYPICAL_NOISE_TO_CONTRAST = 0.25  # of a 1 mm T1; it only centres the feature
NOISE_TO_CONTRAST_RANGE = (0.1, 3.0)  # beyond it the priors decide, whatever the intensities


class ErrorScales(msgspec.Struct, frozen=True):
    """A source's scale is `scales[source] * exp(slopes . features)`."""

    scales: dict[str, float]
    slopes: dict[str, float]

    def evaluate(self, features: Array, has_features: Array) -> Array:
        """Evaluate the scales of `SOURCES` at the `FEATURES` of a scan."""
        exponent = features @ [self.slopes[name] for name in FEATURES] * has_features
        return np.array([self.scales[name] for name in SOURCES]) * np.exp(
            exponent + features[0] * FIXED_SLOPES
        )


class UncertaintyModel(msgspec.Struct, frozen=True):
    """Errors follow a Student t distribution, whose SD is the stated error."""

    rescan: ErrorScales  # what differs between scans of one head under one protocol
    systematic: ErrorScales  # what they share
    degrees_of_freedom: float

    def compute_scales(self, features: Array) -> tuple[Array, Array]:
        """Compute the scales of the total error and of the rescan error."""
        rescan = self.rescan.evaluate(features, HAS_FEATURES[0])
        return np.hypot(rescan, self.systematic.evaluate(features, HAS_FEATURES[1])), rescan


MODEL_FORMAT = DocumentFormat(
    kind="uncertainty model", content_type=UncertaintyModel, remedy="Reinstall segment."
)


@cache
def load_uncertainty_model() -> UncertaintyModel:
    return MODEL_FORMAT.read(MODEL_PATH)


def get_degrees_of_freedom() -> float:
    """Get the degrees of freedom of the errors' Student t distribution."""
    return load_uncertainty_model().degrees_of_freedom


def compute_error_features(channel: Channel, spacing_mm: Array, is_skull_stripped: bool) -> Array:
    """Compute the `FEATURES` of a scan.

    Interpolation adds no detail, so the voxel size is multiplied by the smoothness of the noise.
    Skull-stripping cuts each scan of a head differently.
    """
    model, noise = channel.model, channel.noise
    voxel_mm = compute_rms_side(spacing_mm * noise.smoothness)
    upsampling = compute_rms_side(spacing_mm * noise.smoothness_by_axis) / compute_rms_side(
        spacing_mm
    )
    gap = np.abs(np.diff(model.tissue_means)).min() + 1e-6
    noise_to_contrast = np.clip(model.sds[[GM, WM]].mean() / gap, *NOISE_TO_CONTRAST_RANGE)
    return np.array(
        [
            np.log(voxel_mm),
            np.log(noise_to_contrast / TYPICAL_NOISE_TO_CONTRAST),
            np.log(max(upsampling, 1)),
            is_skull_stripped,
            np.log(max(noise.smoothness, 1)),
        ]
    )
