"""The files that are timed. Scans are simulated from label maps in no tuning, and are kept."""

import shutil
from collections.abc import Callable
from pathlib import Path

import nibabel as nib
import numpy as np
from timing import build_segment_command, create_scratch_directory, measure_cost

from segment.io.images import read_image, write_image
from segment.io.names import CONTRAST_SUFFIXES
from segment.io.results import MASK
from segment.simulate import Person, Protocol
from training.datasets import OUTPUT_DIRECTORY, TEST_MAPS, Case, simulate_case

DIRECTORY = OUTPUT_DIRECTORY / "cache" / "inputs"
PERSON = Person(seed=77, narrowing=0.3)
FORMATS = {
    "DICOM": "dicom",
    "MGZ": "scan.mgz",
    "NRRD": "scan.nrrd",
}


def get_scan(
    voxel_mm: float,
    contrast: str = "t1",
    number: int = TEST_MAPS[0],
    seed: int = 0,
    person: Person = PERSON,
) -> Path:
    """A raw head in 16-bit integers, as scanners store it. Another `seed` is another pose."""

    def write(path: Path) -> None:
        protocol = Protocol(contrast, (voxel_mm,) * 3)
        image = simulate_case.func(Case(number, person, protocol, seed)).image  # keeps no truth
        write_image(image.with_data(np.rint(image.data).astype(np.int16)), path)

    name = f"sub-{number}x{person.seed}_run-{seed}_{CONTRAST_SUFFIXES[contrast]}.nii.gz"
    return _make_once(DIRECTORY / f"{voxel_mm:g}mm" / name, write)


def get_icv_mask(image: Path) -> Path:
    """The mask that `segment run` writes for this image."""

    def write(path: Path) -> None:
        with create_scratch_directory() as work:
            measure_cost(
                build_segment_command("run", image, "-o", ".", "--no-maps", "--no-report"), work
            )
            shutil.move(next(work.glob(f"*{MASK}")), path)

    return _make_once(_get_derived_path(image, "mask.nii.gz"), write)


def get_regions(image: Path, region_count: int) -> Path:
    """A label image that cuts the ICV into `region_count` compact regions."""

    def write(path: Path) -> None:
        from scipy.spatial import KDTree

        mask = read_image(get_icv_mask(image)).volume
        inside = np.argwhere(mask.data)
        centres = np.random.default_rng(0).choice(inside, region_count, replace=False)
        labels = np.zeros(mask.shape, np.int16)
        labels[tuple(inside.T)] = 1 + KDTree(centres).query(inside)[1]
        write_image(mask.with_data(labels), path)

    return _make_once(_get_derived_path(image, f"regions{region_count}.nii.gz"), write)


def convert_scan(image: Path, kind: str) -> Path:
    """The image in one of `FORMATS`, each as its usual writer saves it."""

    def write(path: Path) -> None:
        if kind == "DICOM":
            from tests.dicom_files import write_series

            write_series(path, read_image(image).volume)
        elif kind == "NRRD":
            import SimpleITK as sitk

            loaded = sitk.ReadImage(image)
            for key in loaded.GetMetaDataKeys():  # NIfTI's own fields, which NRRD cannot hold
                loaded.EraseMetaData(key)
            sitk.WriteImage(loaded, path)
        else:
            nib.save(nib.load(image), path)

    return _make_once(_get_derived_path(image, FORMATS[kind]), write)


def _get_derived_path(image: Path, name: str) -> Path:
    return DIRECTORY / image.parent.name / image.name.partition(".")[0] / name


def _make_once(path: Path, write: Callable[[Path], None]) -> Path:
    """Make the file unless it is there. An interrupted run leaves none half-written."""
    if not path.exists():
        draft = path.parent / f".{path.name}"
        shutil.rmtree(draft, ignore_errors=True)
        draft.mkdir(parents=True)
        write(draft / path.name)
        (draft / path.name).replace(path)
        draft.rmdir()
    return path
