"""The result of one scan: volumes by region and tissue, scalars, their errors, and flags."""

from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any, Literal, NotRequired, Required, TypedDict

import numpy as np
lazy from scipy.linalg import block_diag

from segment.errors import Flag
from segment.image.volume import Array, Volume
from segment.version import __version__

TISSUES = ("csf", "gm", "wm", "other")
CONTRASTS = ("t1", "t2", "pd", "flair")
# A region's number in its label image is its index in the tuple, plus 1.
BOXES = tuple(
    f"{depth}_{side}_{level}"
    for depth in ("front", "middle", "back")
    for side in ("left", "right")
    for level in ("upper", "lower")
)
VENTRICLES = (
    "lateral_ventricle_left",
    "lateral_ventricle_right",
    "third_ventricle",
    "fourth_ventricle",
)
COMPARTMENTS = (*VENTRICLES, "supratentorial", "infratentorial")
TOTALS = ("ventricles", "extraventricular")
SIDES = ("left", "right")
LOBES = (
    *(
        f"{lobe}_{side}"
        for lobe in ("frontal", "parietal", "temporal", "occipital", "insula")
        for side in SIDES
    ),
    "central",
    "posterior_fossa",
)
CSF_SPACES = ("sylvian_left", "sylvian_right", "high_convexity", "basal_cisterns", "remainder")
# The built-in rows of a result, in order. Each scheme sums to the whole.
SCHEMES = {
    "whole": ("intracranial",),
    "boxes": BOXES,
    "compartments": COMPARTMENTS,
    "totals": TOTALS,
    "lobes": LOBES,
    "csf_spaces": CSF_SPACES,
}

# FreeSurfer's label numbers: left and right, or one for a midline structure.
BILATERAL_LABELS = {
    "hippocampus": (17, 53),
    "amygdala": (18, 54),
    "thalamus": (10, 49),
    "caudate": (11, 50),
    "putamen": (12, 51),
    "pallidum": (13, 52),
    "accumbens": (26, 58),
    "ventral_diencephalon": (28, 60),
    "cerebral_cortex": (3, 42),
    "cerebral_white_matter": (2, 41),
    "cerebellum_cortex": (8, 47),
    "cerebellum_white_matter": (7, 46),
    "temporal_horn": (5, 44),
    "lateral_ventricle": (4, 43),
}
MIDLINE_LABELS = {"third_ventricle": 14, "fourth_ventricle": 15, "brainstem": 16, "outer_csf": 24}
STRUCTURE_LABELS = MIDLINE_LABELS | {
    f"{name}_{side}": label
    for name, labels in BILATERAL_LABELS.items()
    for side, label in zip(SIDES, labels, strict=True)
}

NO_UNIT = "n/a"
STRUCTURE_MEASURES = (
    "brainstem",
    *(f"{n}_{side}" for n in BILATERAL_LABELS if n != "lateral_ventricle" for side in SIDES),
)
# The rows of `<stem>_measures.tsv`, in order.
MEASURE_UNITS = {
    **dict.fromkeys(("icv", "brain", "wmh", *STRUCTURE_MEASURES), "ml"),
    **dict.fromkeys(("evans_index", "z_evans_index", "sylvian_convexity_ratio"), NO_UNIT),
    "callosal_angle": "deg",
}

# Where the intracranial mask came from: estimated from a whole head; the non-zero voxels of a
# skull-stripped scan; supplied by the user; or an earlier mask that the user corrected in a cohort.
type MaskSource = Literal["automatic", "stripped", "supplied", "corrected"]


class NiftiGeometry(TypedDict):
    """The spatial fields of an input's header, in mm, which its outputs repeat."""

    qform: list[list[float]]  # 4 x 4
    qform_code: int
    sform: list[list[float]]  # 4 x 4
    sform_code: int


class InputRecord(TypedDict):
    """The provenance of one input."""

    path: str | None  # None for DICOM, and wherever the user named the result
    sha256: str
    format: NotRequired[str]  # of an image
    resampled: NotRequired[bool]  # of a mask or label image
    geometry: NotRequired[NiftiGeometry]  # of the scan


class Settings(TypedDict, total=False):
    """The options that affect a result's numbers."""

    mask_source: MaskSource
    contrast: str | None  # None if it was detected
    intensities: dict[str, float] | None  # pooled CSF and GM means, relative to WM
    longitudinal: bool  # True for a visit that was measured jointly with others


class ScannerTags(TypedDict, total=False):
    """Acquisition parameters under their BIDS names. None of them identifies the participant."""

    Manufacturer: str
    ManufacturersModelName: str
    SoftwareVersions: str
    MRAcquisitionType: str
    ReceiveCoilName: str
    DeviceHash: str  # a digest of DeviceSerialNumber
    ContrastBolusIngredient: str  # present only if a contrast agent was given
    NonlinearGradientCorrection: bool
    MagneticFieldStrength: float  # tesla
    FlipAngle: float  # degrees
    SliceThickness: float  # mm
    RepetitionTime: float  # seconds, as are the next two
    EchoTime: float
    InversionTime: float


class Acquisition(ScannerTags, total=False):
    """The scan's contrast, grid and scanner tags. Axes are in the order right, anterior, up."""

    contrast: Required[str]  # one of CONTRASTS; several are joined by "+"
    shape: Required[list[int]]
    voxel_mm: Required[list[float]]


class FittedModel(TypedDict, total=False):
    """The fitted parameters. Keys depend on the release that measured the scan."""

    intensities: dict[str, float]  # CSF and GM means, relative to WM
    white_level: float  # the WM mean, in the scan's units
    sigma: float  # the noise SD, relative to WM
    classes: list[dict[str, Any]]  # this and the next: only in results of release 0.1.0
    bias_order_weights: list[float]
    bias_coefficients: list[Any]
    atlas_to_scan: list[list[float]]  # 4 x 4, world coordinates in mm
    head_size_mm: list[float]
    cut_regions: list[str]  # regions and measures that are partly outside the field of view


@dataclass(frozen=True)
class Measure:
    """One scalar of a scan. `value` and its errors are NaN if it could not be measured."""

    name: str  # a key of MEASURE_UNITS
    value: float
    se: float
    se_rescan: float
    unit: str
    note: str = ""  # why the value is missing, or what qualifies it


@dataclass(frozen=True)
class IndexDrawing:
    """The lines from which an index was computed, on the plane in which they lie."""

    measure: str
    # 4 x 4, from (u, v, 0) in mm to the scan's world. On a page u runs right and v runs up.
    plane_to_world: tuple[tuple[float, ...], ...]
    lines_mm: tuple[tuple[float, float, float, float], ...]  # each (u0, v0, u1, v1)


@dataclass(frozen=True)
class Region:
    """A set of voxels whose count is fixed in the fit, with the model's goodness of fit there."""

    scheme: str
    name: str
    label_index: int | None
    n_voxels: int
    matusita: float  # distance between the region's histogram and the model: 0 (equal) to 2
    chi2_per_dof: float


@dataclass(frozen=True, eq=False)
class Covariance:
    """Covariance, in ml², of every region's four volumes, in a form that suits 1,000 regions.

    `shared[r, t, s]` is the change in volume (r, t) when the global error source `sources[s]` is
    off by one standard error. `local` holds the rest, as square blocks along the diagonal: one
    for all built-in regions together, then one for each custom region.
    """

    sources: tuple[str, ...]
    shared: Array
    local: tuple[Array, ...]

    @cached_property
    def within_regions(self) -> Array:
        """The covariance within each region, shaped (region_count, 4, 4)."""
        size = len(TISSUES)
        blocks = [
            np.einsum("rarb->rab", b.reshape(len(b) // size, size, -1, size)) for b in self.local
        ]
        return np.concatenate(blocks) + self.shared @ self.shared.transpose(0, 2, 1)

    @property
    def se_ml(self) -> Array:
        """The standard error of each volume, shaped (region_count, 4)."""
        return np.sqrt(np.maximum(np.einsum("rtt->rt", self.within_regions), 0))

    def matrix(self) -> Array:
        """Return the dense matrix, whose rows are those of the volumes table."""
        shared = self.shared.reshape(-1, len(self.sources))
        return block_diag(*self.local) + shared @ shared.T


@dataclass(frozen=True, eq=False)
class Histogram:
    """The bias-corrected intracranial intensities, and the expected counts of each class."""

    edges: Array
    counts: Array
    expected: dict[str, Array]


@dataclass(frozen=True, eq=False)
class MniImages:
    """Float32 images in MNI space, and the transforms between it and the scan.

    A transform holds (x, y, z, 3) displacements in RAS mm, on a grid in the space that it
    resamples into. It includes the affine.
    """

    fractions: dict[str, Volume]  # "csf", "gm", "wm"
    modulated: dict[str, Volume]  # the same, times the Jacobian determinant
    scan: Volume  # bias-corrected; 0 outside the intracranial mask
    scan_to_mni: Volume
    mni_to_scan: Volume


@dataclass(frozen=True, eq=False)
class Images:
    """The scan and its segmentation, all but `mni` on the scan's grid."""

    scan: Volume
    cavity: Volume  # the intracranial mask: uint8, 0 or 1
    fractions: dict[str, Volume]  # "csf", "gm", "wm": uint8, where 255 is a whole voxel
    tissues: Volume  # uint8, the largest fraction: 1 GM, 2 WM, 3 CSF; 0 outside or `other`
    boxes: Volume  # uint8, numbered as BOXES
    compartments: Volume  # uint8, numbered as COMPARTMENTS
    # Results of format version 1 have none of the following.
    structures: Volume | None = None  # uint8, numbered as STRUCTURE_LABELS
    lobes: Volume | None = None  # uint8, numbered as LOBES
    csf_spaces: Volume | None = None  # uint8, numbered as CSF_SPACES
    wmh: Volume | None = None  # uint8 lesion fraction, where 255 is a whole voxel
    custom: Volume | None = None  # the label image of the custom regions
    mni: MniImages | None = None  # only on request; written, but not read back


@dataclass(frozen=True, eq=False)
class Result:
    """One measured scan. Arrays have a row per region and a column per tissue; NaN is missing.

    The regions are those of SCHEMES, the intracranial volume first, and then any custom ones.
    """

    name: str
    regions: tuple[Region, ...]
    voxel_ml: float
    volume_ml: Array
    fraction_se_counting: Array
    total: Covariance  # against the truth
    rescan: Covariance  # test-retest, within one protocol
    whole_cavity: bool  # False if the mask is known not to be the intracranial volume
    flags: tuple[Flag, ...]
    inputs: dict[str, InputRecord]  # by role: "image", "mask", "regions", "with_1", ...
    settings: Settings
    protocol: Acquisition
    model: FittedModel
    quality: dict[str, float]  # metrics: "matusita", "noise", "contrast", "bias", ...
    histogram: Histogram
    images: Images | None = None
    version: str = __version__
    scalars: tuple[Measure, ...] = ()  # in the order of MEASURE_UNITS
    index_drawings: tuple[IndexDrawing, ...] = ()
    # Every file that was read, by role, so that none is overwritten. It is never stored.
    input_files: dict[str, tuple[Path, ...]] = field(default_factory=dict)

    @property
    def region_ml(self) -> Array:
        """The size of each region."""
        return np.array([region.n_voxels for region in self.regions]) * self.voxel_ml

    @property
    def fraction(self) -> Array:
        """The fraction of each region that each tissue fills."""
        return self.volume_ml / self.volume_ml.sum(axis=1, keepdims=True)

    @property
    def icv_ml(self) -> float:
        """The intracranial volume; NaN unless `whole_cavity`."""
        return float(self.region_ml[0]) if self.whole_cavity else np.nan

    def icv_se_ml(self, covariance: Covariance) -> float:
        """Compute the standard error of the ICV, given `self.total` or `self.rescan`."""
        variance = max(covariance.within_regions[0].sum(), 0)
        return float(np.sqrt(variance)) if self.whole_cavity else np.nan

    def fraction_se(self, covariance: Covariance) -> Array:
        """Propagate `covariance` to the fractions, including the error of each region's size."""
        jacobian = np.eye(len(TISSUES)) - self.fraction[:, :, None]
        variance = np.einsum("rta,rab,rtb->rt", jacobian, covariance.within_regions, jacobian)
        return np.sqrt(np.maximum(variance, 0)) / self.volume_ml.sum(axis=1, keepdims=True)

    def tabulate_measures(self) -> dict[str, list[Any]]:
        """Return the columns of `<stem>_measures.tsv`: one row per scalar."""
        fields = ("value", "se", "se_rescan", "unit")
        columns = {name: [getattr(measure, name) for measure in self.scalars] for name in fields}
        return {"measure": [measure.name for measure in self.scalars], **columns}

    def columns(self) -> dict[str, list[Any]]:
        """Return the columns of `<stem>_volumes.tsv`: one row per region and tissue."""
        measured = np.where(np.isnan(self.volume_ml), np.nan, 1)
        rows = [region for region in self.regions for _ in TISSUES]
        numbers = {
            "fraction": self.fraction,
            "fraction_se": self.fraction_se(self.total),
            "fraction_se_rescan": self.fraction_se(self.rescan),
            "fraction_se_counting": self.fraction_se_counting,
            "volume_ml": self.volume_ml,
            "volume_se_ml": self.total.se_ml,
            "volume_se_rescan_ml": self.rescan.se_ml,
            "percent_icv": 100 * self.volume_ml / self.icv_ml,
        }
        return {
            "scheme": [region.scheme for region in rows],
            "region": [region.name for region in rows],
            "label_index": [region.label_index for region in rows],
            "tissue": list(TISSUES) * len(self.regions),
            "n_voxels": [region.n_voxels for region in rows],
            "region_ml": np.repeat(self.region_ml, len(TISSUES)).tolist(),
            **{name: (values * measured).ravel().tolist() for name, values in numbers.items()},
        }
