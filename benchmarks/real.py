"""Real heads: manual labels, agreement between contrasts, preprocessing, and a second opinion.

Three figures in a cell are CSF, GM and WM, in percent.
"""

import numpy as np
import pandas as pd
from common import (
    compute_dice,
    compute_percent_error,
    get_measure,
    measure_volume,
    print_table,
    run_sections,
    transform_head,
)

from segment.image.volume import build_rotation
from segment.results import BILATERAL_LABELS, SIDES
from segment.volumetry.regions import get_rows
from tests.alterations import convert_to_volume, shift_subvoxel, thicken_slices
from training.datasets import (
    DATA,
    MULTICONTRAST_VISITS,
    PREPROCESSING,
    REAL_1MM,
    load_real_head,
    map_in_processes,
    memoize,
    preprocess_head,
    read_volume,
)

# Left and right, as Neuromorphometrics and DLMUSE number them.
REFERENCE_LABELS = {
    "hippocampus": (48, 47),
    "amygdala": (32, 31),
    "thalamus": (60, 59),
    "caudate": (37, 36),
    "putamen": (58, 57),
    "lateral_ventricle": (52, 51),
}
CORRELATED_STRUCTURES = ("hippocampus", "thalamus", "caudate", "putamen")
DLMUSE_CSF, DLMUSE_WM = (1, 4, 11, 49, 50, 51, 52), (35, 40, 41, 61, 62, *range(81, 96))
GEOMETRY_STEPS = (
    "Pitch 15°",
    "Roll 15°",
    "Yaw 15°",
    "2 mm",
    "1 x 1 x 3 mm",
    "5 mm slices",
    "Shift",
)


def score_manual_labels(path):
    labels = read_volume(f"miccai2012/{path.name.replace('T1w', 'dseg')}").data
    actual = measure_volume(read_volume(f"miccai2012/{path.name}")).images.structures.data
    return [
        np.mean(
            [
                compute_dice(actual == a, labels == b)
                for a, b in zip(BILATERAL_LABELS[name], numbers, strict=True)
            ]
        )
        for name, numbers in REFERENCE_LABELS.items()
    ]


def benchmark_manual_labels():
    table = np.array(
        map_in_processes(score_manual_labels, sorted(DATA.glob("miccai2012/*_T1w.nii.gz")))
    )
    rows = [(*table.mean(axis=0), table.mean())]
    print_table(f"Dice with manual labels, {len(table)} scans", (*REFERENCE_LABELS, "Mean"), rows)


def measure_whole_head(image):
    """Measure CSF, GM, WM and the mask's volume; and give the contrast and the flags."""
    result = measure_volume(image)
    notes = " ".join([result.protocol["contrast"], *(flag.code for flag in result.flags)])
    return np.r_[result.volume_ml[0, :3], result.region_ml[0]], notes


def benchmark_contrasts():
    suffixes = ("T1w", "T2w", "FLAIR")
    names = [f"ms_multicontrast/{v}_{s}.nii.gz" for v in MULTICONTRAST_VISITS for s in suffixes]
    volumes, notes = zip(
        *map_in_processes(lambda n: measure_whole_head(read_volume(n)), names), strict=True
    )
    volumes, rows = np.reshape(volumes, (-1, len(suffixes), 4)), []
    for index, suffix in enumerate(suffixes):
        differences = compute_percent_error(volumes[:, index], volumes[:, 0])
        means = np.abs(differences).mean(axis=0)
        rows.append(
            (suffix, means[:3], means[3], differences.mean(axis=0), "; ".join(notes[index::3]))
        )
    header = ("", "Mean absolute difference", "ICV", "Signed", "Recognised as, and flags")
    print_table(f"Each contrast against T1, {len(volumes)} visits", header, rows, 2)


@memoize
def alter_geometry(name, step):
    scan, index = load_real_head(name), GEOMETRY_STEPS.index(step)
    image = read_volume(REAL_1MM[name]).to_canonical()
    if index < 3:
        return transform_head(image, build_rotation(15 * np.eye(3)[index]))
    if step.endswith("mm"):
        return image.average_blocks(np.array([2, 2, 2] if step == "2 mm" else [1, 1, 3]))
    return convert_to_volume(shift_subvoxel(scan) if step == "Shift" else thicken_slices(scan))


def compute_changes(alter, steps):
    """Compute the (head, step, tissue) change from each original."""

    def compute_head_changes(name):
        original, _ = measure_whole_head(read_volume(REAL_1MM[name]))
        return [
            compute_percent_error(measure_whole_head(alter(name, s))[0], original) for s in steps
        ]

    return np.array(map_in_processes(compute_head_changes, REAL_1MM))


def benchmark_preprocessing():
    changes = np.abs(compute_changes(preprocess_head, PREPROCESSING))[..., :3]
    parts = dict(zip(PREPROCESSING, changes.swapaxes(0, 1), strict=True)) | {
        "All": changes.reshape(-1, 3)
    }
    rows = [(name, part.mean(axis=0), part.max()) for name, part in parts.items()]
    print_table("Preprocessed copies of three real heads", ("", "Mean change", "Worst"), rows, 2)


def benchmark_geometry():
    changes = compute_changes(alter_geometry, GEOMETRY_STEPS)
    rows = zip(GEOMETRY_STEPS, changes[..., 0].T, np.abs(changes).max(axis=0), strict=True)
    header = ("", f"CSF of {', '.join(REAL_1MM)}", "Worst CSF, GM, WM, ICV")
    print_table("Real heads rotated, coarsened and shifted", header, rows, 2)


def score_ixi_head(name):
    image = read_volume(f"ixi/{name}_T1w.nii.gz")
    labels, result = read_volume(f"ixi/{name}_desc-dlmuse_dseg.nii.gz").data, measure_volume(image)

    def sum_labels(numbers):
        return np.isin(labels, numbers).sum() * image.voxel_ml

    icv, csf, wm = (
        np.count_nonzero(labels) * image.voxel_ml,
        sum_labels(DLMUSE_CSF),
        sum_labels(DLMUSE_WM),
    )
    pairs = {
        "ICV": (result.region_ml[0], icv),
        "lateral ventricles": (
            result.volume_ml[get_rows("compartments")[:2], 0].sum(),
            sum_labels((49, 50, 51, 52)),
        ),
        **{
            f"{tissue} fraction": (result.fraction[0, index], ml / icv)
            for index, (tissue, ml) in enumerate(
                {"CSF": csf, "GM": icv - csf - wm, "WM": wm}.items()
            )
        },
        **{
            name: (
                get_measure(result, *(f"{name}_{side}" for side in SIDES)),
                sum_labels(REFERENCE_LABELS[name]),
            )
            for name in CORRELATED_STRUCTURES
        },
    }
    return pairs, compute_dice(result.images.cavity.data > 0, labels > 0)


def benchmark_ixi():
    participants = pd.read_csv(DATA / "ixi" / "participants.tsv", sep="\t")
    pairs, dice = zip(*map_in_processes(score_ixi_head, participants.participant_id), strict=True)
    columns = {name: np.array([head[name] for head in pairs]).T for name in pairs[0]}
    rows = [(f"r of {name}", np.corrcoef(values)[0, 1]) for name, values in columns.items()]
    rows += [
        ("Median and worst Dice of the ICV", np.array([np.median(dice), min(dice)])),
        (
            "r of CSF fraction with age; DLMUSE's",
            np.corrcoef(participants.age, columns["CSF fraction"])[0, 1:],
        ),
    ]
    print_table(f"{len(dice)} raw IXI heads against DLMUSE", ("", "Figure"), rows)


def benchmark_lesions():
    rows = []
    for name in ("sub-01", "sub-02"):
        image, lesions, ventricles = (
            read_volume(f"ms_flair/{name}_{suffix}.nii.gz")
            for suffix in ("FLAIR", "label-lesions_mask", "label-ventricles_mask")
        )
        result, is_lesion = measure_volume(image), lesions.data > 0
        is_ventricle = np.isin(result.images.structures.data, BILATERAL_LABELS["lateral_ventricle"])
        rows.append(
            (
                name,
                compute_dice(result.images.wmh.data > 127, is_lesion),
                np.array([get_measure(result, "wmh"), is_lesion.sum() * image.voxel_ml]),
                compute_dice(is_ventricle, ventricles.data > 0),
            )
        )
    header = ("", "Dice of lesions", "ml, and the neuroradiologist's", "Dice of ventricles")
    print_table("Real FLAIR in thick slices", header, rows)


SECTIONS = {
    "labels": benchmark_manual_labels,
    "contrasts": benchmark_contrasts,
    "preprocessing": benchmark_preprocessing,
    "geometry": benchmark_geometry,
    "ixi": benchmark_ixi,
    "lesions": benchmark_lesions,
}

if __name__ == "__main__":
    run_sections(SECTIONS, __doc__)
