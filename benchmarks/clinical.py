"""Hydrocephalus indices, lobes and MNI space.

    python benchmarks/clinical.py [indices] [rotation] [hydrocephalus] [lobes] [mni]

The simulated heads come from the label maps that no training or tuning saw.
"""

import resource
import subprocess
import tempfile
from dataclasses import dataclass, replace
from functools import cache, lru_cache
from pathlib import Path

import nibabel as nib
import numpy as np
from common import (
    compute_dice,
    measure_volume,
    print_table,
    run_sections,
    transform_head,
)
from sklearn.metrics import roc_auc_score
from timing import build_segment_command

from segment.image.volume import Array, Volume, apply_affine, build_rotation, find_bounding_box
from segment.registration.nonlinear import register_to_mni
from segment.results import BILATERAL_LABELS, LOBES, SIDES, VENTRICLES, Result
from segment.simulate import Person, Protocol, anatomy_from, build_body, scan_body
from segment.simulate.fields import compute_distance
from segment.simulate.scanner import Pose
from segment.simulate.shapes import AnatomySurfaces
from segment.volumetry.acpc import locate_acpc
from segment.volumetry.indices import INDEX_NAMES, construct_index
from training.datasets import DATA, TEST_MAPS, memoize, read_volume

# (pattern, ventricular volume in ml); 0 leaves the label map's ventricles as they are.
CONDITIONS = (
    ("normal", 0),
    ("atrophy", 120),
    ("hydrocephalus", 120),
    ("atrophy", 250),
    ("hydrocephalus", 250),
)
ATROPHY_ML = 60.0  # lost evenly from the brain's surface
# Hydrocephalus moves the brain's surface within ellipsoids: (centre, semi-axes, inward shift), mm.
SYLVIAN_WIDENING = ((46, -6, 4), (16, 32, 18), 2.0)
CONVEXITY_TIGHTENING = ((0, -20, 75), (50, 65, 35), -2.0)
ROTATIONS = ((15, 0, 0), (0, 15, 0), (0, 0, 15), (-9, 9, -9))  # degrees; one for each label map
# Neuromorphometrics' right-hand labels; the left is one more. The cingulate gyrus is left out,
# as that protocol does not divide it where the frontal and parietal lobes meet.
MANUAL_LOBES = {
    "frontal": (104, 112, 118, 120, 124, 136, 140, 142, 146, 150,
                152, 162, 164, 178, 182, 186, 190, 192, 204),
    "parietal": (106, 148, 168, 174, 176, 194, 198),
    "temporal": (116, 122, 132, 154, 170, 180, 184, 200, 202, 206),
    "occipital": (108, 114, 128, 134, 144, 156, 160, 196),
    "insula": (102, 172),
}  # fmt: skip


@dataclass(frozen=True, eq=False)
class Patient:
    """A simulated 1 mm T1 scan, and the indices constructed on its true fractions."""

    image: Volume
    true_indices: Array  # in the order of INDEX_NAMES
    ventricle_ml: float


@lru_cache(1)
def load_surfaces(map_number: int) -> tuple[AnatomySurfaces, Array]:
    """Load a label map's surfaces, and mark where a temporal horn is the nearest ventricle."""
    labels = read_volume(f"anatomy/head-{map_number:02}_dseg.nii.gz")
    surfaces = anatomy_from(labels)
    inner = labels.resample(surfaces.materials.crop(surfaces.box)).data
    horn_mm, body_mm = (
        compute_distance(np.isin(inner, BILATERAL_LABELS[name]))
        for name in ("temporal_horn", "lateral_ventricle")
    )
    return surfaces, horn_mm < body_mm


def apply_hydrocephalus(surfaces: AnatomySurfaces) -> AnatomySurfaces:
    """Widen the Sylvian fissures and tighten the convexity, without the product's regions."""
    x, y, z = surfaces.atlas_mm
    shift_mm = np.zeros_like(x)
    for centre, axes, inward_mm in (SYLVIAN_WIDENING, CONVEXITY_TIGHTENING):
        squares = [((p - c) / a) ** 2 for p, c, a in zip((abs(x), y, z), centre, axes, strict=True)]
        shift_mm += inward_mm * np.clip(3 * (1 - np.sqrt(sum(squares))), 0, 1)
    return replace(surfaces, pial=surfaces.pial + shift_mm, white=surfaces.white + 0.7 * shift_mm)


@memoize
def simulate_patient(map_number: int, pattern: str, ventricle_ml: float) -> Patient:
    surfaces, is_temporal = load_surfaces(map_number)
    growth_ml = max(ventricle_ml - np.count_nonzero(surfaces.ventricles < 0) / 1000, 0)
    seed = 100 * map_number + CONDITIONS.index((pattern, ventricle_ml))
    person = Person(
        seed, ventricle_growth_ml=growth_ml, atrophy_ml=ATROPHY_ML * (pattern == "atrophy")
    )
    body = build_body(
        apply_hydrocephalus(surfaces) if pattern == "hydrocephalus" else surfaces, person
    )
    head = scan_body(body, Protocol("t1"), seed)
    true_indices = construct_true_indices(head.truth, surfaces, is_temporal)
    return Patient(head.image, true_indices, sum(head.truth.volume_ml[n] for n in VENTRICLES))


def construct_true_indices(truth: Pose, surfaces: AnatomySurfaces, is_temporal: Array) -> Array:
    """Locate the commissures and construct the indices on the true fractions alone."""
    grid, fractions, compartments = truth.grid, truth.fractions, truth.compartments.data

    def resample_to_scan(values: Array) -> Array:
        padded = np.zeros(surfaces.materials.shape, values.dtype)
        padded[surfaces.box] = values
        return truth.at_voxels(padded)

    # The true affine: a least-squares fit to the positions of white matter in the atlas.
    index = np.array(np.nonzero(fractions["wm"] > 0.5))[:, ::50]
    atlas_mm = [resample_to_scan(axis)[tuple(index)] for axis in surfaces.atlas_mm]
    design = np.vstack([atlas_mm, np.ones(index.shape[1])]).T
    affine = np.eye(4)
    affine[:3] = np.linalg.lstsq(design, apply_affine(grid.affine, index).T)[0].T
    ventricles = fractions["csf"] * (compartments <= len(VENTRICLES))
    maps = (fractions["gm"], fractions["wm"], ventricles, sum(fractions.values()))
    *tissues, icv = (grid.with_data(fraction).downsample(2) for fraction in maps)
    frame = locate_acpc(register_to_mni(*tissues, affine, grid))
    is_lateral = (compartments <= len(SIDES)) & ~resample_to_scan(is_temporal)
    lateral = grid.with_data(ventricles * is_lateral).crop(find_bounding_box(is_lateral, 2))
    return np.array([construct_index(name, lateral, icv, frame).value for name in INDEX_NAMES])


def tabulate_scalars(result: Result, names: tuple[str, ...] = INDEX_NAMES) -> Array:
    """Give (value, se, se_rescan) by name."""
    scalars = {scalar.name: scalar for scalar in result.scalars}
    return np.array([[getattr(scalars[n], f) for n in names] for f in ("value", "se", "se_rescan")])


@cache
def measure_patient(map_number: int, pattern: str, ventricle_ml: float) -> Array:
    result = measure_volume(simulate_patient(map_number, pattern, ventricle_ml).image)
    return tabulate_scalars(result, (*INDEX_NAMES, "sylvian_convexity_ratio"))


def print_differences(title: str, differences: Array, errors: Array) -> None:
    """Summarize (scan, index) differences, and their size in stated errors."""
    columns = (
        differences.mean(axis=0),
        np.abs(differences).mean(axis=0),
        np.abs(differences).max(axis=0),
        np.sqrt(np.mean((differences / errors) ** 2, axis=0)),
    )
    header = ("Index", "Mean", "Mean absolute", "Largest", "RMS z")
    print_table(f"{title}, n = {len(errors)}", header, zip(INDEX_NAMES, *columns, strict=True), 2)


def benchmark_indices() -> None:
    cases = [(number, *condition) for number in TEST_MAPS for condition in CONDITIONS]
    patients = [simulate_patient(*case) for case in cases]
    actual = np.array([measure_patient(*case)[:, :3] for case in cases])
    expected = np.array([patient.true_indices for patient in patients])
    rows = [
        (number, pattern, patient.ventricle_ml, patient.true_indices, values)
        for (number, pattern, _), patient, values in zip(cases, patients, actual[:, 0], strict=True)
    ]
    print_table("Indices", ("Map", "Pattern", "Ventricles, ml", "True", "Measured"), rows)
    print_differences("Measured minus true", actual[:, 0] - expected, actual[:, 1])


def benchmark_rotation() -> None:
    differences, errors = [], []
    for number, degrees in zip(TEST_MAPS, ROTATIONS, strict=True):
        for condition in (CONDITIONS[0], CONDITIONS[-1]):
            image = transform_head(
                simulate_patient(number, *condition).image, build_rotation(degrees)
            )
            before, after = (
                measure_patient(number, *condition)[:, :3],
                tabulate_scalars(measure_volume(image)),
            )
            differences.append(after[0] - before[0])
            errors.append(np.hypot(before[2], after[2]))
    print_differences(
        "After minus before a rotation of 15 degrees", np.array(differences), np.array(errors)
    )


def benchmark_hydrocephalus() -> None:
    cases = [(number, *condition) for number in TEST_MAPS for condition in CONDITIONS[1:]]
    values = np.array([measure_patient(*case)[0] for case in cases])
    is_positive = np.array([pattern == "hydrocephalus" for _, pattern, _ in cases])
    rows = [
        (name, np.median(v[~is_positive]), np.median(v[is_positive]), roc_auc_score(is_positive, v))
        for name, v in (("evans_index", values[:, 0]), ("sylvian_convexity_ratio", values[:, 3]))
    ]
    title = f"Hydrocephalus against atrophy with equal ventricles, n = {len(cases)}"
    print_table(title, ("Index", "Median in atrophy", "Median in hydrocephalus", "AUC"), rows)


def benchmark_lobes() -> None:
    """Compute Dice within the manually labelled cortex, so that only the boundaries count."""
    names = [f"{lobe}_{side}" for lobe in MANUAL_LOBES for side in SIDES]
    table = np.zeros(256, np.uint8)
    for lobe, labels in MANUAL_LOBES.items():
        for side, offset in (("right", 0), ("left", 1)):
            table[np.add(labels, offset)] = LOBES.index(f"{lobe}_{side}") + 1
    scores = []
    for path in sorted((DATA / "miccai2012").glob("*_ses-1_T1w.nii.gz")):
        name = f"miccai2012/{path.name}"
        expected = table[read_volume(name.replace("T1w", "dseg")).data.astype(int)]
        actual = measure_volume(read_volume(name)).images.lobes.data * (expected > 0)
        scores.append([compute_dice(actual == n, expected == n) for n in range(1, len(names) + 1)])
    by_lobe = np.reshape(scores, (len(scores), -1, 2)).mean(axis=(0, 2))
    title = f"Lobes against manual labels: Dice in cortex, n = {len(scores)}"
    print_table(title, (*MANUAL_LOBES, "Mean"), [(*by_lobe, by_lobe.mean())])


def time_run(image_path: Path, output_directory: Path, *options: str) -> float:
    """Run the command, and return its CPU time in seconds."""
    before = resource.getrusage(resource.RUSAGE_CHILDREN)
    command = build_segment_command("run", image_path, "-o", output_directory, *options)
    subprocess.run(command, check=True, capture_output=True)
    after = resource.getrusage(resource.RUSAGE_CHILDREN)
    return after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime


def compute_map_volume(directory: Path, pattern: str) -> float:
    image = nib.load(min(directory.glob(pattern), key=lambda path: len(path.name)))
    return image.get_fdata().sum() * np.prod(image.header.get_zooms())


def compute_min_jacobian(path: Path) -> float:
    image = nib.load(path)
    field = image.get_fdata(dtype=np.float32)[:, :, :, 0] * np.float32([-1, -1, 1])  # LPS to RAS
    gradient = np.gradient(field, *image.header.get_zooms()[:3], axis=(0, 1, 2))
    return float(np.linalg.det(np.stack(gradient, axis=-1) + np.eye(3, dtype=np.float32)).min())


def benchmark_mni() -> None:
    rows = []
    with tempfile.TemporaryDirectory() as name:
        simulated_path = Path(name) / "simulated_T1w.nii.gz"
        image = simulate_patient(TEST_MAPS[0], *CONDITIONS[-1]).image
        nib.save(nib.Nifti1Image(image.data, image.affine), simulated_path)
        for path in (*sorted(DATA.glob("heads/*[0-9]_T1w.nii.gz")), simulated_path):
            plain, directory = (Path(name) / kind / path.stem for kind in ("plain", "mni"))
            seconds = np.array([time_run(path, plain), time_run(path, directory, "--mni")])
            ratios = [
                compute_map_volume(directory, f"*label-{tissue}_desc-modulated_probseg.nii.gz")
                / compute_map_volume(plain, f"*label-{tissue}_probseg.nii.gz")
                for tissue in ("CSF", "GM", "WM")
            ]
            jacobian = min(map(compute_min_jacobian, directory.glob("*_xfm.nii.gz")))
            percent = 100 * (np.array(ratios) - 1)
            rows.append((path.name, percent, jacobian, seconds, seconds[1] / seconds[0]))
    header = ("Scan", "Modulated minus native CSF, GM, WM, %", "Least Jacobian", "CPU s", "Ratio")
    print_table("--mni against a plain run", header, rows, 2)


if __name__ == "__main__":
    run_sections(
        {
            "indices": benchmark_indices,
            "rotation": benchmark_rotation,
            "hydrocephalus": benchmark_hydrocephalus,
            "lobes": benchmark_lobes,
            "mni": benchmark_mni,
        },
        __doc__,
    )
