"""Small synthetic objects, for tests that need no segmentation."""

from dataclasses import replace
from pathlib import Path

import nibabel as nib
import numpy as np
from click.testing import CliRunner

from segment.cli import main
from segment.image.volume import Volume, build_rotation, build_translation
from segment.results import (
    BOXES,
    COMPARTMENTS,
    CSF_SPACES,
    LOBES,
    MEASURE_UNITS,
    STRUCTURE_LABELS,
    TOTALS,
    Covariance,
    Histogram,
    Images,
    IndexDrawing,
    Measure,
    Region,
    Result,
)

AFFINE = (
    build_translation(np.array([-20.0, -31, -17]))
    @ build_rotation((9, -4, 6))
    @ np.diag([2, 2.5, 3, 1])
)
SHAPE = (20, 24, 12)
V1_FIXTURES = Path(__file__).parent / "fixtures/v1"


def build_volume(dtype="int16", seed=0, affine=AFFINE) -> Volume:
    """Random voxels from 0 to 99 on an oblique grid with three different spacings."""
    data = np.random.default_rng(seed).integers(0, 100, SHAPE).astype(dtype)
    return Volume(np.asfortranarray(data), affine)


def save_nifti(path: Path, volume: Volume) -> Path:
    """Write with nibabel, so that a test of the reader does not depend on segment's writer."""
    path.parent.mkdir(parents=True, exist_ok=True)
    nib.save(nib.Nifti1Image(volume.data, volume.affine, dtype=volume.data.dtype), path)
    return path


def build_images(seed=0) -> Images:
    scan, rng = build_volume(seed=seed), np.random.default_rng(seed)
    inside = np.zeros(SHAPE, np.uint8)
    inside[2:-2, 2:-2, 2:-2] = 1
    fractions = rng.multinomial(255, [0.2, 0.45, 0.35], SHAPE).astype(np.uint8) * inside[..., None]
    fractions[5, 5, 5] = 255, 0, 0

    def build_labels(values):
        return scan.with_data(values.astype(np.uint8) * inside)

    return Images(
        scan=scan,
        cavity=scan.with_data(inside),
        fractions={t: scan.with_data(fractions[..., i]) for i, t in enumerate(("csf", "gm", "wm"))},
        tissues=build_labels(fractions[..., [1, 2, 0]].argmax(axis=-1) + 1),
        boxes=build_labels(rng.integers(1, len(BOXES) + 1, SHAPE)),
        compartments=build_labels(rng.integers(1, len(COMPARTMENTS) + 1, SHAPE)),
        structures=build_labels(rng.choice(list(STRUCTURE_LABELS.values()), SHAPE)),
        lobes=build_labels(rng.integers(1, len(LOBES) + 1, SHAPE)),
        csf_spaces=build_labels(rng.integers(1, len(CSF_SPACES) + 1, SHAPE)),
        wmh=build_labels(fractions[..., 2] * (rng.random(SHAPE) < 0.05)),
    )


def build_result(name="scan", seed=0, custom=(), images=True, **changes) -> Result:
    """A 1,440 ml head whose schemes each sum to the whole. `changes` replace fields.

    `custom` names further regions; the last of two or more lies outside the mask.
    """
    rng = np.random.default_rng(seed)
    subregion_voxels = np.tile([1000, 1000, 100, 200, 102_700, 15_000], len(BOXES))
    subregion_ml = (
        rng.dirichlet([150, 480, 360, 10], len(subregion_voxels)) * subregion_voxels[:, None] / 1000
    )
    box, compartment = np.divmod(np.arange(len(subregion_voxels)), len(COMPARTMENTS))
    members = {
        ("whole", "intracranial", None): box >= 0,
        **{("boxes", n, None): box == i for i, n in enumerate(BOXES)},
        **{("compartments", n, None): compartment == i for i, n in enumerate(COMPARTMENTS)},
        **{("totals", n, None): (compartment >= 4) == i for i, n in enumerate(TOTALS)},
        **{("lobes", n, None): (box + compartment) % len(LOBES) == i for i, n in enumerate(LOBES)},
        **{("csf_spaces", n, None): box % len(CSF_SPACES) == i for i, n in enumerate(CSF_SPACES)},
    }
    built_in_count = len(members)
    for i, region in enumerate(custom):
        members["custom", region, i + 1] = (box == i % len(BOXES)) & (i + 1 < len(custom) or not i)
    sums = np.array(list(members.values()), float)
    n_voxels = (sums @ subregion_voxels).astype(int)
    volume_ml = np.where(n_voxels[:, None] > 0, sums @ subregion_ml, np.nan)

    def build_covariance(scale):
        counting = 0.01 * (np.eye(4) - 0.25)
        blocks = (sums[:built_in_count], *sums[built_in_count:, None])
        relative_errors = np.array([[0.05, -0.015, 0, 0], [0.04, 0.001, 0, 0]]).T
        shared = scale * np.nan_to_num(volume_ml)[:, :, None] * relative_errors
        return Covariance(
            ("csf", "edge"), shared, tuple(np.kron(b @ b.T, counting) for b in blocks)
        )

    edges = np.linspace(0, 1.4, 141)
    expected = {
        tissue: proportion * 1.44e6 * np.exp(-0.5 * ((edges[1:] - mean) / 0.06) ** 2) / 15
        for tissue, mean, proportion in (("csf", 0.25, 0.15), ("gm", 0.65, 0.49), ("wm", 1, 0.36))
    }
    nominal = {"icv": 1440.0, "brain": float(volume_ml[0, 1:3].sum()), "callosal_angle": 115.0}
    values = {
        name: nominal.get(name, rng.normal(4, 0.2) if unit == "ml" else rng.normal(0.27, 0.01))
        for name, unit in MEASURE_UNITS.items()
    }
    result = Result(
        name=name,
        regions=tuple(
            Region(*key, int(n), 0.01 if n else np.nan, 1.1 if n else np.nan)
            for key, n in zip(members, n_voxels, strict=True)
        ),
        voxel_ml=0.001,
        volume_ml=volume_ml,
        fraction_se_counting=np.where(np.isnan(volume_ml), np.nan, 2e-4),
        total=build_covariance(1),
        rescan=build_covariance(0.2),
        whole_cavity=True,
        flags=(),
        inputs={"image": {"path": None, "format": "memory", "sha256": f"{seed:064x}"}},
        settings={},
        protocol={"contrast": "t1", "shape": list(SHAPE), "voxel_mm": [1.0, 1.0, 1.0]},
        model={"intensities": {"csf": 0.25, "gm": 0.65}},
        quality={"matusita": 0.01, "noise": 0.04, "contrast": 0.35},
        histogram=Histogram(edges, rng.poisson(sum(expected.values())), expected),
        scalars=tuple(
            Measure(name, value, 0.04 * value, 0.01 * value, MEASURE_UNITS[name])
            for name, value in values.items()
        ),
        index_drawings=(
            IndexDrawing(
                "evans_index",
                tuple(map(tuple, np.eye(4).tolist())),
                ((-4.0, 10.0, 4.0, 10.0), (-15.0, 0.0, 15.0, 0.0)),
            ),
        ),
        images=build_images(seed) if images else None,
    )
    return replace(result, **changes)


def segment_command(*args):
    """Run the command line in this process. An exception that would be a traceback is raised."""
    return CliRunner().invoke(main, list(map(str, args)), catch_exceptions=False)


def files_in(directory: Path) -> dict[str, bytes]:
    """Read every file below a directory, including hidden ones."""
    files = (file for file in directory.rglob("*") if file.is_file())
    return {file.relative_to(directory).as_posix(): file.read_bytes() for file in files}
