"""Flags on ordinary real heads, and on damaged copies of them."""

from collections import Counter
from functools import partial

import nibabel as nib
import numpy as np

from benchmarks.common import print_table, run_sections
from segment.errors import InputError
from segment.pipeline.measure import segment_scan
from segment.preprocessing.inputs import ScanInputs
from segment.results import Result
from tests import alterations
from training.datasets import DATA, map_in_processes, read_volume

# The limits were chosen on ixi/ and on simulations, and on none of the other sets.
ORDINARY_SETS = {
    "IXI, used for the limits": ["ixi/*_T1w.nii.gz"],
    "IXI, held out": ["ixi_reference/*_T1w.nii.gz"],
    "Other T1": ["heads/colin27_T1w.nii.gz", "heads/ds*", "dicom/*-classic", "dicom/*-enhanced"],
    "Clinical T1, T2 and FLAIR": ["ms_multicontrast/*.nii.gz", "ms_flair/*_FLAIR.nii.gz"],
}
DAMAGED_HEAD_COUNT = 10
# By case: the alteration, and the flag that it should raise.
IMAGE_CASES = {
    "Signed overflow": (alterations.overflow_int16, None),
    "MP2RAGE background": (alterations.add_mp2rage_background, None),
    "Slices 6 mm apart": (alterations.thicken_slices, None),
    "A child's size (0.8)": (partial(alterations.scale_voxel_size, factors=0.8), None),
    "Slice gap omitted": (alterations.omit_slice_gap, "implausible_geometry"),
    "Defaced into the brain": (alterations.deface_into_brain, "cut_view"),
    "Stripped and resampled": (alterations.strip_and_resample, "skull_stripped"),
    "Enhanced dura": (alterations.enhance_dura, "contrast_agent"),
    "A 56 ml cyst": (alterations.insert_sphere, "atypical_anatomy"),
    "A bright 30 ml mass": (
        partial(alterations.insert_sphere, volume_ml=30, relative_intensity=1.3),
        "atypical_anatomy",
    ),
}


def measure_image(image: nib.Nifti1Image, mask: np.ndarray | None = None) -> Result | None:
    """Return None if the image is rejected."""
    scan = alterations.convert_to_volume(image)
    try:
        return segment_scan(ScanInputs(scan, mask=None if mask is None else scan.with_data(mask)))
    except InputError:
        return None


def list_codes(result: Result | None) -> list[str]:
    return ["rejected"] if result is None else [flag.code for flag in result.flags]


def format_counts(codes_by_scan: list[list[str]]) -> str:
    counts = Counter(code for codes in codes_by_scan for code in codes)
    return ", ".join(f"`{code}` {count}" for code, count in counts.most_common()) or "none"


def flag_file(name: str) -> list[str]:
    return list_codes(segment_scan(ScanInputs(read_volume(name))))


def report_ordinary_heads() -> None:
    rows = []
    for title, patterns in ORDINARY_SETS.items():
        names = [str(path) for pattern in patterns for path in sorted(DATA.glob(pattern))]
        codes = map_in_processes(flag_file, names)
        rows.append([title, len(names), sum(map(bool, codes)), format_counts(codes)])
    print_table("Flags on ordinary heads", ["Set", "Scans", "Flagged", "Flags"], rows)


def load_ixi_scan(index: int) -> alterations.Scan:
    path = sorted(DATA.glob("ixi/*_T1w.nii.gz"))[index]
    return alterations.load_scan(path, str(path).replace("T1w", "desc-dlmuse_dseg"))


def damage_head(index: int) -> dict[str, tuple[list[str], float]]:
    """Return each case's flag codes, and the change in the ICV in percent."""
    scan = load_ixi_scan(-1 - index)
    image = scan.build_image(scan.data)
    original = measure_image(image)
    outcomes = {}
    for case, (alter, _) in IMAGE_CASES.items():
        altered = alter(scan)
        result = measure_image(altered)
        # A resized head keeps its voxels, so its ICV is compared at the original voxel size.
        scale = (
            original.voxel_ml / result.voxel_ml if result and altered.shape == image.shape else 1
        )
        change = 100 * (scale * result.icv_ml / original.icv_ml - 1) if result else np.nan
        outcomes[case] = list_codes(result), change
    x, y, z = scan.compute_coordinates_mm()
    masks = {
        "Its own mask": scan.icv_mask,
        "Another head's mask": load_ixi_scan(index).icv_mask,
        "A mask with a leak": scan.icv_mask
        | (abs(x) < 25) & (abs(y - 50) < 25) & (abs(z + 50) < 22),
        "A mask with 7% cut off": scan.icv_mask
        & (alterations.deface_into_brain(scan, 0.07, (0, -1, 0)).get_fdata() > 0),
    }
    return outcomes | {
        case: (list_codes(measure_image(image, m)), np.nan) for case, m in masks.items()
    }


def report_damaged_heads() -> None:
    heads = map_in_processes(damage_head, range(DAMAGED_HEAD_COUNT))
    expected_codes = {case: code for case, (_, code) in IMAGE_CASES.items()} | {
        "Its own mask": None
    }
    rows = []
    for case in heads[0]:
        codes, changes = zip(*(head[case] for head in heads), strict=True)
        expected = expected_codes.get(case, "mask_mismatch")
        right_count = sum(expected in actual if expected else not actual for actual in codes)
        worst = np.fmax.reduce(np.abs(changes))
        rows.append([case, expected or "no flag", right_count, format_counts(codes), worst])
    header = ["Case", "Expected", f"Right, of {len(heads)}", "Flags", "Worst ICV change, %"]
    print_table("Damaged IXI heads", header, rows, digits=2)


if __name__ == "__main__":
    run_sections({"ordinary": report_ordinary_heads, "damaged": report_damaged_heads}, __doc__)
