"""The heads with known truth, and the real pairs, that calibration and the benchmarks share."""

import hashlib
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from functools import cache, lru_cache
from pathlib import Path

import numpy as np
from joblib import Memory, Parallel, delayed
from scipy import ndimage

import segment
from segment.image.volume import Array, Volume
from segment.io.images import read_image
from segment.results import BILATERAL_LABELS, SIDES, STRUCTURE_LABELS
from segment.segmentation.classes import GM, STRUCTURE_SLICES, STRUCTURES, WM
from segment.segmentation.structures import LABELS
from segment.simulate import Person, Protocol, anatomy_from, build_body, scan_body
from segment.simulate.body import SAMPLES_PER_MM
from segment.simulate.materials import TISSUE_MATERIALS, M
from segment.simulate.scanner import position_in_scanner
from segment.simulate.shapes import resample_to_millimetre_grid
from tests import alterations
from tests.atrophy import simulate_rescan
from training.amygdala import trim_amygdalae

ROOT = Path(__file__).resolve().parents[1]
DATA = ROOT.parent / "shared" / "data"
OUTPUT_DIRECTORY = ROOT / "benchmarks" / "out"
TRAINING_MAPS, TEST_MAPS = range(1, 9), (9, 10, 11, 12)
REAL_1MM = {
    "Colin27": "heads/colin27_T1w.nii.gz",
    "MyConnectome": "heads/ds000031_T1w.nii.gz",
    "Philips": "dicom/philips-classic",
}
MULTICONTRAST_VISITS = ("sub-01_ses-1", "sub-01_ses-2", "sub-04_ses-1")
PREPROCESSING = {
    "N4": alterations.apply_n4,
    "Denoising": alterations.denoise_image,
    "Conforming": alterations.conform_to_uint8,
    "Noise": alterations.add_noise,
    "7 T field": alterations.add_7t_bias_field,
    "MP2RAGE background": alterations.add_mp2rage_background,
}
LOSSES = {"hippocampus": ("hippocampus", 0.1), "cortex": ("cerebral_cortex", 0.05)}
LOSS_ITERATIONS = 4
DEEP_GM_LABELS = LABELS[STRUCTURES.index("hippocampus") : STRUCTURE_SLICES[GM].stop]
MAX_GROWTH_MM = 1.5  # of a deep structure beyond its label, where the simulator narrows CSF

# Inputs are kept between runs. Delete the directory after changing the simulator.
memoize = Memory(OUTPUT_DIRECTORY / "cache", verbose=0).cache


@cache
def hash_pipeline() -> str:
    """Hash the code and data that decide a volume, as a key for cached measurements."""
    package = Path(segment.__file__).parent
    packages = ("image", "preprocessing", "registration", "segmentation", "volumetry", "pipeline")
    paths = [path for name in packages for path in (package / name).glob("*.py")]
    digest = hashlib.sha256()
    for path in sorted([*paths, *package.glob("data/*.npz")]):
        digest.update(path.read_bytes())
    return digest.hexdigest()


def map_in_processes(function: Callable, items: Iterable) -> list:
    return Parallel(n_jobs=-1)(delayed(function)(item) for item in items)


def read_volume(name: str) -> Volume:
    return read_image(DATA / name).volume


@memoize
def preprocess_head(name: str, step: str) -> Volume:
    """Apply one of `PREPROCESSING` to one of `REAL_1MM`."""
    return alterations.convert_to_volume(PREPROCESSING[step](load_real_head(name)))


@memoize
def reposition_head(name: str, seed: int) -> Volume:
    """Give one of `REAL_1MM` a new pose and new noise."""
    head = load_real_head(name)
    return simulate_rescan(
        alterations.convert_to_volume(head.build_image(head.data)), head.icv_mask, seed
    )


@memoize
def load_real_head(name: str) -> alterations.Scan:
    images = segment.measure(DATA / REAL_1MM[name]).images
    return alterations.build_scan(images.scan, images.cavity)


@dataclass(frozen=True)
class Case:
    """A simulated scan: which label map, which person, which protocol, and which pose."""

    map_number: int
    person: Person
    protocol: Protocol
    seed: int
    loss: str | None = None  # a key of LOSSES


@dataclass(frozen=True, eq=False)
class KnownHead:
    """A simulated scan and its truth."""

    image: Volume
    icv_mask: Array
    fractions: Array  # (CSF, GM or WM, ...), where 255 is a whole voxel
    compartments: Array
    volume_ml: dict[str, float]  # of tissues, ventricles, structures, "icv", "brain" and "wmh"

    @property
    def tissue_ml(self) -> Array:
        return np.array([self.volume_ml[tissue] for tissue in ("csf", "gm", "wm")])


@memoize
def simulate_case(case: Case) -> KnownHead:
    head = scan_body(
        _build_phantom(case.map_number, case.person, case.loss), case.protocol, case.seed
    )
    truth = head.truth
    fractions = np.rint(255 * np.array(list(truth.fractions.values())[:3])).astype(np.uint8)
    volume_ml = truth.volume_ml | _measure_structures(case.map_number, case.person, case.loss)
    volume_ml["brain"] = volume_ml["gm"] + volume_ml["wm"]
    return KnownHead(head.image, truth.cavity.data, fractions, truth.compartments.data, volume_ml)


@memoize
def _load_anatomy(map_number: int):
    """Load a map's surfaces, and for GM and WM the nearest structure of that tissue."""
    labels = read_volume(f"anatomy/head-{map_number:02}_dseg.nii.gz")
    surfaces = anatomy_from(labels)
    regular = trim_amygdalae(resample_to_millimetre_grid(labels).data)
    nearest = np.zeros((2, *regular.shape), np.uint8)
    inner = regular[surfaces.box]
    for target, tissue in zip(nearest, (GM, WM), strict=True):
        is_elsewhere = ~np.isin(inner, LABELS[STRUCTURE_SLICES[tissue]])
        distances_mm, indices = ndimage.distance_transform_edt(is_elsewhere, return_indices=True)
        labels = inner[tuple(indices)]
        # The simulator wraps bare white matter, such as the optic tract, in a film of cortex.
        is_film = np.isin(labels, DEEP_GM_LABELS) & (distances_mm > MAX_GROWTH_MM)
        is_right = surfaces.atlas_mm[0] > 0
        labels[is_film] = np.take(BILATERAL_LABELS["cerebral_cortex"], is_right[is_film])
        target[surfaces.box] = labels
    return surfaces, nearest


@lru_cache(1)
def _build_phantom(map_number: int, person: Person, loss: str | None):
    surfaces, nearest = _load_anatomy(map_number)
    if loss is None:
        return build_body(surfaces, person)
    # The part of the structure that is nearest to CSF becomes CSF.
    name, fraction = LOSSES[loss]
    is_nearest = np.isin(nearest[0], [STRUCTURE_LABELS[f"{name}_{side}"] for side in SIDES])
    territory = is_nearest[surfaces.box] & (surfaces.white > 0)
    depth_mm = ndimage.gaussian_filter(np.minimum(-surfaces.pial, surfaces.ventricles), 0.6)
    is_counted = np.kron(is_nearest, np.ones((SAMPLES_PER_MM,) * 3, bool))

    def count_samples(body) -> int:
        return np.count_nonzero(np.isin(body.materials.data[is_counted], TISSUE_MATERIALS["gm"]))

    initial_count, quantile = count_samples(build_body(surfaces, person)), fraction
    for _ in range(LOSS_ITERATIONS):  # the phantom's own sulci and sampling change the loss
        limit_mm = np.quantile(depth_mm[territory & (surfaces.pial < 0)], quantile)
        pial = np.where(territory, np.maximum(surfaces.pial, limit_mm - depth_mm), surfaces.pial)
        body = build_body(replace(surfaces, pial=pial), person)
        quantile *= (fraction / (1 - count_samples(body) / initial_count)) ** 0.8
    return body


@memoize
def _measure_structures(map_number: int, person: Person, loss: str | None) -> dict[str, float]:
    """Measure the true volumes in a 1 mm scan. They do not depend on the pose."""
    pose = position_in_scanner(_build_phantom(map_number, person, loss), Protocol(), 0)
    by_label = sum(
        np.bincount(pose.at_voxels(labels).ravel(), pose.fractions[tissue].ravel(), 256)
        for labels, tissue in zip(_load_anatomy(map_number)[1], ("gm", "wm"), strict=True)
    )
    brain_labels = LABELS[STRUCTURE_SLICES[GM].start :]
    volumes = {n: by_label[i] / 1000 for n, i in STRUCTURE_LABELS.items() if i in brain_labels}
    return volumes | {"wmh": float(np.mean(pose.samples == M.LESION)) * pose.grid.data.size / 1000}
