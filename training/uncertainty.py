"""Fit the uncertainty model by maximum likelihood, and write it to segment/data.

python -m training.uncertainty

It learns from simulated heads with known truth, and from real pairs: rescans, contrasts and
preprocessed copies. Each difference is taken to follow a Student t distribution. Rows of one scan
are correlated, so the objective is a weighted sum of their marginal log likelihoods.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from importlib import import_module
from itertools import product

import numpy as np
from scipy import optimize, special
from threadpoolctl import threadpool_limits

from segment.image.volume import Array, apply_affine
from segment.pipeline.measure import build_result, fit_head
from segment.pipeline.tissues import summarise_volumes
from segment.preprocessing.inputs import ScanInputs
from segment.preprocessing.intensity import preprocess_scan
from segment.registration.atlas import get_box_index
from segment.results import BOXES, TISSUES, VENTRICLES, Result
from segment.simulate import Person, Protocol
from segment.volumetry.error_sources import SOURCES, VOLUME_MEASURES, ErrorPatterns
from segment.volumetry.regions import ROWS, get_rows
from segment.volumetry.uncertainty import (
    FEATURES,
    FIXED_SLOPES,
    HAS_FEATURES,
    MODEL_FORMAT,
    MODEL_PATH,
    ErrorScales,
    UncertaintyModel,
    compute_error_features,
)
from training import datasets
from training.datasets import Case, hash_pipeline, map_in_processes, memoize

# Contrast and voxel size of the simulated people, who each have one of the test maps.
PROTOCOLS = (
    *(("t1", (1, 1, 1)),) * 2,
    ("t1", (1.5, 1.5, 1.5)),
    ("t1", (2, 2, 2)),
    ("t1", (1, 1, 3)),
    ("t2", (1, 1, 3)),
    ("flair", (1, 1, 3)),
)
# No raw head of the data was scanned twice in one protocol, so each is given two new poses instead.
# Each entry is the number of slices that are averaged into one, and the seeds of the poses.
REPOSITIONINGS = ((1, (0, 1)), (3, (0, 2)), (4, (1, 2)))
OUTPUTS = (
    *((name, tissue) for _, name, _ in ROWS for tissue in TISSUES),
    *((name, None) for name in VOLUME_MEASURES),
)
IS_WHOLE = np.array(
    [name in ("intracranial", "icv", "brain") and tissue != "other" for name, tissue in OUTPUTS]
)
IS_STRUCTURE = np.array([tissue is None for _, tissue in OUTPUTS]) & ~IS_WHOLE
# The whole head, the structures and the regions weigh about the same.
WEIGHTS = np.select([IS_WHOLE, IS_STRUCTURE], [3, 0.5], 0.15)
REAL_RESCAN_WEIGHT = 5  # the five real rescans then weigh about as much as the 28 simulated ones
MIN_VOLUME_ML = 0.1
MIN_ROW_FRACTION = 0.1  # with less, a tissue does not belong in a region
INITIAL_SCALES = (0.02, 0.1)  # rescan and systematic
PRIOR_SD = 2.0  # of each parameter about its initial value; it only holds those that no data fix
# On FEATURES, for the rescan and the systematic error. No scan gets a smaller scale than a clean,
# raw 1 mm one. The data hold no scan without contrast and none that is upsampled, so two bounds
# stand for those. Fits that included PD gave the first; upsampling lowers the patterns by a third.
MIN_SLOPES = ((0, 0, 0, 0, 0), (0, 0.2, 0.5, 0, 0))
MIN_DEGREES = 3.0  # of the t distribution: with fewer, its SD says little of its width


@dataclass(frozen=True, eq=False)
class Observation:
    """One measured scan, with what is needed to scale its errors anew."""

    result: Result
    patterns: ErrorPatterns
    features: Array
    true_ml: Array | None = None  # of OUTPUTS; NaN where the truth is unknown

    @property
    def values(self) -> Array:
        """Those of `OUTPUTS`, and NaN for those that are not scored."""
        rows = np.where(self.result.fraction > MIN_ROW_FRACTION, self.result.volume_ml, np.nan)
        rows[0] = self.result.volume_ml[0]
        measures = {measure.name: measure.value for measure in self.result.scalars}
        values = np.r_[rows.ravel(), [measures[name] for name in VOLUME_MEASURES]]
        # As in `compare`, what the field of view cuts is not comparable.
        is_cut = any(flag.code == "cut_view" for flag in self.result.flags)
        cut = self.result.model["cut_regions"] if is_cut else ()
        is_complete = np.array([name not in cut for name, _ in OUTPUTS])
        return np.where((values > MIN_VOLUME_ML) & is_complete, values, np.nan)

    @property
    def variances(self) -> Array:
        """(source, output), at unit scale."""
        patterns = self.patterns
        return np.hstack([patterns.compute_row_variances(), patterns.compute_measure_variances()])

    def compute_errors(self, model: UncertaintyModel) -> Array:
        """Compute (total or rescan, output) standard errors."""
        return np.sqrt(np.square(model.compute_scales(self.features)) @ self.variances)


@dataclass(frozen=True, eq=False)
class Comparison:
    """A scan against its truth, or against another scan of the same head."""

    participant: str
    kind: str  # "truth", "contrast", "simulated rescan", "rescan", "repositioned" or "copy"
    scans: tuple[Observation, ...]

    @property
    def shares_systematic_error(self) -> bool:
        return self.kind not in ("truth", "contrast")

    @property
    def differences(self) -> Array:
        first = self.scans[0]
        return first.values - (first.true_ml if self.kind == "truth" else self.scans[1].values)

    def compute_z(self, model: UncertaintyModel) -> Array:
        errors = [s.compute_errors(model)[int(self.shares_systematic_error)] for s in self.scans]
        return self.differences / np.linalg.norm(errors, axis=0)


def list_simulated_cases() -> list[Case]:
    """List the first scan of each simulated person."""
    rng, cases = np.random.default_rng(4000), []
    people = product(PROTOCOLS, datasets.TEST_MAPS)
    for seed, ((contrast, voxel_mm), number) in enumerate(people, 4000):
        narrowing, sulcal_ml, lesion_ml = rng.uniform((0.2, 10, 3), (0.6, 50, 30)) * (
            rng.random(3) < 0.55
        )
        person = Person(seed, narrowing, sulcal_ml, rng.uniform(0.4, 1), lesion_ml=lesion_ml)
        noise, bias, window = rng.uniform((0.01, 0.1, 0), (0.05, 0.4, 0.6))
        protocol = Protocol(contrast, voxel_mm, noise, bias, 8, window, seed=seed)
        cases.append(Case(number, person, protocol, seed))
    return cases


def collect_comparisons() -> list[Comparison]:
    """Measure every scan, or load its cached measurement."""
    return [
        c for group in map_in_processes(_compare_case, list_simulated_cases()) for c in group
    ] + _compare_real_scans()


def observe_case(case: Case, is_masked: bool = False) -> Observation:
    return _observe_case(case, is_masked, hash_pipeline())


def _compare_case(case: Case) -> list[Comparison]:
    name, first = f"map {case.map_number}", observe_case(case)
    rescan = observe_case(replace(case, seed=case.seed + 1000))
    return [
        Comparison(name, "truth", (first,)),
        Comparison(name, "truth", (observe_case(case, is_masked=True),)),
        Comparison(name, "simulated rescan", (first, rescan)),
    ]


def _compare_real_scans() -> list[Comparison]:
    clinical = "ms_multicontrast/{}_{}.nii.gz".format
    pairs = [
        (visit[:6], "contrast", clinical(visit, "T1w"), clinical(visit, suffix))
        for visit, suffix in product(datasets.MULTICONTRAST_VISITS, ("T2w", "FLAIR"))
    ]
    pairs += [
        ("sub-01", "rescan", clinical("sub-01_ses-1", suffix), clinical("sub-01_ses-2", suffix))
        for suffix in ("T1w", "T2w", "FLAIR")
    ]
    pairs += [
        (name, "rescan", *(f"miccai2012/{name}_ses-{n}_T1w.nii.gz" for n in (1, 2)))
        for name in ("sub-1003", "sub-1018")
    ]
    siemens = "dicom/siemens-enhanced"
    pairs.append(("Siemens", "copy", siemens, f"{siemens}_second-reconstruction.nii.gz"))
    pairs += [
        (name, "copy", path, (name, step))
        for name, path in datasets.REAL_1MM.items()
        for step in datasets.PREPROCESSING
    ]
    pairs += [
        (name, "repositioned", *((name, (seed, slices)) for seed in seeds))
        for name in datasets.REAL_1MM
        for slices, seeds in REPOSITIONINGS
    ]
    sources = list(dict.fromkeys(source for pair in pairs for source in pair[2:]))
    observed = map_in_processes(lambda source: _observe_real(source, hash_pipeline()), sources)
    by_source = dict(zip(sources, observed, strict=True))
    return [Comparison(name, kind, (by_source[a], by_source[b])) for name, kind, a, b in pairs]


@memoize
def _observe_real(source: str | tuple, _pipeline_hash: str) -> Observation:
    match source:
        case (name, (seed, slice_count)):
            image = datasets.reposition_head(name, seed).average_blocks(
                np.array([1, 1, slice_count])
            )
        case (name, step):
            image = datasets.preprocess_head(name, step)
        case _:
            image = datasets.read_volume(source)
    return _observe(ScanInputs(image))


@memoize
def _observe_case(case: Case, is_masked: bool, _pipeline_hash: str) -> Observation:
    head = datasets.simulate_case(case)
    mask = head.image.with_data(head.icv_mask) if is_masked else None
    observation = _observe(ScanInputs(head.image, mask=mask))
    index = np.nonzero(head.fractions.any(axis=0))
    to_atlas = np.linalg.inv(observation.result.model["atlas_to_scan"]) @ head.image.affine
    boxes = get_box_index(apply_affine(to_atlas, np.array(index, np.float32)))
    rows = np.full((len(ROWS), len(TISSUES)), np.nan)
    rows[0] = [head.volume_ml[tissue] for tissue in TISSUES]
    for tissue, fractions in enumerate(head.fractions):
        sums = np.bincount(boxes, fractions[index], len(BOXES))
        rows[get_rows("boxes"), tissue] = rows[0, tissue] * sums / sums.sum()
    ventricles_ml = [head.volume_ml[name] for name in VENTRICLES]
    rows[get_rows("compartments")[: len(VENTRICLES)], 0] = ventricles_ml
    rows[get_rows("totals"), 0] = sum(ventricles_ml), rows[0, 0] - sum(ventricles_ml)
    measures = [head.volume_ml.get(name, np.nan) for name in VOLUME_MEASURES]
    return replace(observation, true_ml=np.r_[rows.ravel(), measures])


def _observe(inputs: ScanInputs) -> Observation:
    with threadpool_limits(1, "blas"):
        preprocessed = preprocess_scan(inputs.scan, inputs.label)
        icv, fit = fit_head(inputs, preprocessed)
        return Observation(
            build_result(inputs, preprocessed, icv, fit),
            summarise_volumes(icv, fit).patterns,
            compute_error_features(
                fit.model.channels[0],
                fit.model.voxels.mask.spacing_mm,
                icv.registration.is_skull_stripped,
            ),
        )


def fit_uncertainty_model(comparisons: Sequence[Comparison]) -> UncertaintyModel:
    """Maximise the likelihood of the differences over the scales, slopes and degrees of freedom."""
    differences = np.array([comparison.differences for comparison in comparisons])
    is_real_rescan = np.array([[comparison.kind == "rescan"] for comparison in comparisons])
    weights = WEIGHTS * np.isfinite(differences) * np.where(is_real_rescan, REAL_RESCAN_WEIGHT, 1)
    squares = np.nan_to_num(differences) ** 2
    owners = np.array([i for i, comparison in enumerate(comparisons) for _ in comparison.scans])
    scans = [scan for comparison in comparisons for scan in comparison.scans]
    variances, features = (
        np.array([s.variances for s in scans]),
        np.array([s.features for s in scans]),
    )
    is_systematic = np.array([not comparisons[i].shares_systematic_error for i in owners])
    applies = np.array([np.ones(len(scans)), is_systematic])[:, :, None]
    has_features = HAS_FEATURES[:, None]
    sums = (owners == np.arange(len(comparisons))[:, None]).astype(float)
    initial = np.r_[
        np.repeat(np.log(INITIAL_SCALES), len(SOURCES)), np.zeros(2 * len(FEATURES)), 1.0
    ]

    def unpack(parameters: Array) -> tuple[Array, Array, float]:
        log_scales, slopes = np.split(parameters[:-1], [2 * len(SOURCES)])
        return (
            log_scales.reshape(2, -1),
            slopes.reshape(2, -1),
            MIN_DEGREES + np.exp(parameters[-1]),
        )

    def compute_cost(parameters: Array) -> tuple[float, Array]:
        log_scales, slopes, degrees = unpack(parameters)
        exponents = log_scales[:, None] + (slopes @ features.T)[:, :, None] * has_features
        exponents += features[:, :1] * FIXED_SLOPES
        scales = np.exp(2 * exponents) * applies  # (part, scan, source), squared
        variance = sums @ np.einsum("ns,nso->no", scales.sum(axis=0), variances) + 1e-10

        def evaluate(nu: float) -> float:
            constant = special.betaln(nu / 2, 0.5) + np.log(nu - 2) / 2
            terms = np.log(variance) + (nu + 1) * np.log1p(squares / variance / (nu - 2))
            return float(np.sum(weights * (constant + terms / 2)))

        slope = weights * (1 - (degrees + 1) * squares / ((degrees - 2) * variance + squares))
        by_scale = scales * np.einsum("no,nso->ns", (slope / variance)[owners], variances)
        cost, offsets = evaluate(degrees), (parameters - initial) / PRIOR_SD
        by_degrees = (evaluate(degrees + 1e-5) - cost) / 1e-5 * (degrees - MIN_DEGREES)
        gradient = np.r_[
            by_scale.sum(axis=1).ravel(),
            ((by_scale * has_features).sum(axis=2) @ features).ravel(),
            by_degrees,
        ]
        return cost + offsets @ offsets / 2, gradient + offsets / PRIOR_SD

    lower = np.r_[np.full(2 * len(SOURCES), -np.inf), np.ravel(MIN_SLOPES), -np.inf]
    log_scales, slopes, degrees = unpack(
        optimize.minimize(compute_cost, initial, jac=True, bounds=optimize.Bounds(lower)).x
    )

    def name_values(names: Sequence[str], values: Array) -> dict[str, float]:
        return {name: float(f"{value:.3g}") for name, value in zip(names, values, strict=True)}

    rescan, systematic = (
        ErrorScales(name_values(SOURCES, np.exp(log_scales[i])), name_values(FEATURES, slopes[i]))
        for i in range(2)
    )
    return UncertaintyModel(rescan, systematic, round(float(degrees), 1))


def write_uncertainty_model() -> None:
    MODEL_FORMAT.write(MODEL_PATH, fit_uncertainty_model(collect_comparisons()))


if __name__ == "__main__":
    # Under its importable name, so that cached observations can be unpickled elsewhere.
    import_module("training.uncertainty").write_uncertainty_model()
