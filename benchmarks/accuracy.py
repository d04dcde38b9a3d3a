"""Accuracy on simulated heads, beside N4 + Atropos and N4 + multi-Otsu.

Errors are in percent, for CSF, GM and WM in that order.
"""

from dataclasses import replace
from itertools import product

import numpy as np
from common import (
    compute_dice,
    compute_percent_error,
    get_measure,
    measure_volume,
    print_table,
    run_sections,
)
from timing import build_peer_command, create_scratch_directory, measure_cost

from segment.io.images import read_image, write_image
from segment.preprocessing.inputs import ScanInputs
from segment.results import SIDES, VENTRICLES
from segment.simulate import Person, Protocol
from segment.volumetry.regions import get_rows
from training.datasets import TEST_MAPS, Case, map_in_processes, memoize, read_volume, simulate_case

VOXELS_MM = ((1, 1, 1), (2, 2, 2), (1, 1, 3))
PEERS = {"N4 + Atropos": "atropos", "N4 + multi-Otsu": "otsu"}
LATERAL_ROWS = get_rows("compartments")[:2]
HARD_CASES = {
    "T2": ({}, {"contrast": "t2"}),
    "FLAIR": ({}, {"contrast": "flair"}),
    "PD": ({}, {"contrast": "pd"}),
    "T1, 5 mm slices": ({}, {"voxel_mm": (1, 1, 5)}),
    "T2, 5 mm slices": ({}, {"contrast": "t2", "voxel_mm": (1, 1, 5)}),
    "T1, 3 mm": ({}, {"voxel_mm": (3, 3, 3)}),
    "Ventricles of 250 ml": ({"ventricle_growth_ml": 220}, {}),
    "Severe atrophy": ({"atrophy_ml": 160}, {}),
    "Stroke cavity": ({"stroke_mm": 24}, {}),
}
LESION_ML = (0, 8, 30)


def list_ordinary_cases(maps=TEST_MAPS, first_seed=1000):
    """List each map with thin and with wide CSF, at each voxel size."""
    rng, cases = np.random.default_rng(first_seed), []
    for number, is_thin in product(maps, (True, False)):
        seed = first_seed + len(cases)
        dura_mm = 0.0 if (number + is_thin) % 4 == 0 else rng.uniform(0.5, 1)
        person = Person(seed, 0.5 * is_thin, rng.choice([0, 30]), dura_mm)
        for scan, voxel_mm in enumerate(VOXELS_MM, seed):
            noise, bias, window = rng.uniform((0.01, 0.1, 0), (0.06, 0.45, 0.6))
            protocol = Protocol("t1", voxel_mm, noise, bias, 10, window, seed=scan)
            cases.append(Case(number, person, protocol, scan))
    return cases


def get_fraction_maps(result):
    return np.array([volume.data for volume in result.images.fractions.values()]) / np.float32(255)


def score_maps(maps, mask, true_maps, true_ml, voxel_ml):
    """Compute the three volume errors, and the RMSE of the fractions."""
    rmse = np.sqrt(np.mean((maps[:, mask] - true_maps[:, mask]) ** 2))
    return np.r_[compute_percent_error(maps.sum((1, 2, 3), float) * voxel_ml, true_ml), rmse]


def run_peer(method, image, mask):
    with create_scratch_directory() as directory:
        paths = directory / "scan.nii", directory / "mask.nii"
        write_image(image, paths[0])
        write_image(image.with_data(mask.astype(np.uint8)), paths[1])
        measure_cost(build_peer_command(method, *paths), directory)
        return np.array([read_image(directory / f"{i}.nii.gz").volume.data for i in range(3)]) / 255


@memoize
def score_peer(method, case):
    head = simulate_case(case)
    maps = run_peer(method, head.image, head.icv_mask)
    return score_maps(
        maps, head.icv_mask, head.fractions / 255, head.tissue_ml, head.image.voxel_ml
    )


def score_masked(case):
    head = simulate_case(case)
    maps = get_fraction_maps(measure_volume(head.image, head.icv_mask))
    return score_maps(
        maps, head.icv_mask, head.fractions / 255, head.tissue_ml, head.image.voxel_ml
    )


def print_masked_scores(title, groups):
    rows = [(n, g[:, :3].mean(axis=0), g[:, :3].mean(), g[:, 3].mean()) for n, g in groups.items()]
    print_table(title, ("", "Mean absolute error", "Of the three", "RMSE"), rows, 2)


def benchmark_masked():
    cases = list_ordinary_cases()
    table = np.abs(map_in_processes(score_masked, cases))
    is_thin = np.array([case.person.narrowing > 0 for case in cases])
    groups = {"All": table, "Thin CSF": table[is_thin], "Wide CSF": table[~is_thin]}
    groups |= {f"{' x '.join(map(str, mm))} mm": table[i::3] for i, mm in enumerate(VOXELS_MM)}
    print_masked_scores(f"{len(cases)} simulated heads in their true mask", groups)


def benchmark_peers():
    cases = list_ordinary_cases()
    groups = {
        name: np.abs(map_in_processes(lambda case, m=method: score_peer(m, case), cases))
        for name, method in PEERS.items()
    }
    print_masked_scores("The peers on the same heads", groups)


def benchmark_brainweb():
    mask = read_volume("brainweb/res-2_mask.nii.gz").data > 0
    truth = np.array(
        [read_volume(f"brainweb/res-2_label-{t}_probseg.nii.gz").data for t in ("CSF", "GM", "WM")],
        float,
    )
    truth *= mask / truth.max()
    names = ("T1w", "desc-noisy_T1w", "T2w", "PDw")
    images = {name: read_volume(f"brainweb/res-2_{name}.nii.gz") for name in names}
    voxel_ml, rows = images["T1w"].voxel_ml, []
    true_ml = truth.sum(axis=(1, 2, 3)) * voxel_ml
    for first, *others in [*([name] for name in names), ["T1w", "T2w", "PDw"]]:
        result = measure_volume(
            images[first], mask, others=tuple(ScanInputs(images[n]) for n in others)
        )
        scores = score_maps(get_fraction_maps(result), mask, truth, true_ml, voxel_ml)
        z = (result.volume_ml[0, :3] - true_ml) / result.total.se_ml[0, :3]
        rows.append(
            (" + ".join([first, *others]), result.protocol["contrast"], scores[:3], z, scores[3])
        )
    print_table(
        "BrainWeb in its own mask", ("", "Recognised as", "Error", "In se", "RMSE"), rows, 2
    )


def score_raw(case):
    """Compute the figures of `print_raw_scores` for one head."""
    head = simulate_case(case)
    result = measure_volume(head.image)
    actual = [
        result.region_ml[0],
        *result.volume_ml[0, :3],
        result.volume_ml[LATERAL_ROWS, 0].sum(),
    ]
    expected = [
        head.volume_ml["icv"],
        *head.tissue_ml,
        sum(head.volume_ml[v] for v in VENTRICLES[:2]),
    ]
    dice = compute_dice(result.images.cavity.data > 0, head.icv_mask)
    is_recognised = result.protocol["contrast"] == case.protocol.contrast
    return [dice, *np.abs(compute_percent_error(actual, expected)), is_recognised]


def print_raw_scores(title, groups):
    header = ("", "Dice of the ICV", "ICV", "Tissues", "Lateral ventricles", "Contrast recognised")
    means = {name: table.mean(axis=0) for name, table in groups.items()}
    print_table(title, header, [(n, m[0], m[1], m[2:5], m[5], m[6]) for n, m in means.items()])


def benchmark_raw():
    cases = list_ordinary_cases()
    table = np.array(map_in_processes(score_raw, cases))
    is_thin = np.array([case.person.narrowing > 0 for case in cases])
    print_raw_scores(
        "Simulated raw heads", {"Wide CSF": table[~is_thin], "Thin CSF": table[is_thin]}
    )


def build_hard_case(number, anatomy, settings):
    seed = 3000 + number
    protocol = Protocol(**{"voxel_mm": (1.2, 1.2, 1.2), "seed": seed, **settings})
    return Case(number, Person(seed, sulcal_ml=15, **anatomy), protocol, seed)


def benchmark_hard():
    cases = [build_hard_case(n, *kind) for n in TEST_MAPS for kind in HARD_CASES.values()]
    table = np.array(map_in_processes(score_raw, cases))
    groups = {name: table[i :: len(HARD_CASES)] for i, name in enumerate(HARD_CASES)}
    print_raw_scores("Hard raw heads", groups)


def score_sensitivity(number):
    """Compute the figures of `benchmark_sensitivity` for one label map."""
    baseline = Case(number, Person(2000 + number, narrowing=0.3), Protocol(seed=2000 + number), 1)
    first = simulate_case(baseline)
    before, scores = measure_volume(first.image), []
    for loss, structure in (("hippocampus", "hippocampus"), ("cortex", "cerebral_cortex")):
        second, names = (
            simulate_case(replace(baseline, loss=loss)),
            [f"{structure}_{s}" for s in SIDES],
        )
        measured = get_measure(measure_volume(second.image), *names) / get_measure(before, *names)
        true = np.divide(*(sum(head.volume_ml[name] for name in names) for head in (second, first)))
        scores += [100 * (1 - true), 100 * (1 - measured) / (1 - true)]
    atrophic = replace(baseline.person, atrophy_ml=round(0.08 * first.volume_ml["brain"]))
    after = measure_volume(simulate_case(replace(baseline, person=atrophic)).image)
    return [*scores, compute_percent_error(after.region_ml[0], before.region_ml[0])]


def benchmark_sensitivity():
    table = np.array(map_in_processes(score_sensitivity, TEST_MAPS))
    names = (
        "True loss of hippocampus, %",
        "Measured, % of that",
        "True loss of cortex, %",
        "Measured, % of that",
        "Change of the ICV when the brain shrinks by 8%, %",
    )
    rows = zip(names, table.T, table.mean(axis=0), strict=True)
    print_table("Simulated losses at 1 mm", ("", "Each test map", "Mean"), rows)


def score_lesions(case):
    head = simulate_case(case)
    result = measure_volume(head.image)
    return head.volume_ml["wmh"], get_measure(result, "wmh"), *result.volume_ml[0, :2]


def benchmark_lesions():
    rows = []
    for contrast in ("flair", "t1"):
        settings = {"contrast": contrast, "voxel_mm": (1, 1, 3)}
        cases = [
            build_hard_case(n, {"lesion_ml": ml}, settings) for n in TEST_MAPS for ml in LESION_ML
        ]
        table = np.array(map_in_processes(score_lesions, cases))
        added = (table[2::3] - table[::3]).mean(axis=0)
        rows.append((contrast, np.corrcoef(table[:, 0], table[:, 1])[0, 1], added[1], added[2:]))
    header = ("", "r of wmh", f"wmh of {LESION_ML[-1]} ml added", "ml added to CSF, GM")
    print_table("Simulated lesions in 3 mm slices", header, rows)


SECTIONS = {
    "masked": benchmark_masked,
    "peers": benchmark_peers,
    "brainweb": benchmark_brainweb,
    "raw": benchmark_raw,
    "hard": benchmark_hard,
    "sensitivity": benchmark_sensitivity,
    "lesions": benchmark_lesions,
}

if __name__ == "__main__":
    run_sections(SECTIONS, __doc__)
