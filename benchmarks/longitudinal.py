"""Change over time: test-retest reliability, sensitivity to a known loss, symmetry and speed.

`separately` is `segment run` on each visit and then `compare`; `jointly` is `segment longitudinal`.
The section `rescans` also draws docs/images/bland_altman.png.
"""

import resource
import subprocess
import sys
import tempfile

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from benchmarks.common import measure_volume, print_table, run_sections
from segment.analysis.compare import compare
from segment.analysis.longitudinal import measure_change
from segment.analysis.significance import ALPHA
from segment.image.volume import Volume
from segment.io.images import write_image
from segment.preprocessing.inputs import ScanInputs
from segment.report.change import MAIN_QUANTITIES, Z_95
from segment.report.style import BLUE, ORANGE
from tests.atrophy import (
    compute_contraction,
    compute_csf_expansion,
    simulate_follow_up,
    simulate_rescan,
)
from training.datasets import DATA, REAL_1MM, ROOT, read_volume

RESCANS = {
    **{
        f"OASIS {n}": [f"miccai2012/sub-{n}_ses-{session}_T1w.nii.gz" for session in (1, 2)]
        for n in (1003, 1018)
    },
    "MS, 203 days": [f"ms_multicontrast/sub-01_ses-{session}_T1w.nii.gz" for session in (1, 2)],
    "Second reconstruction": [
        f"dicom/siemens-enhanced_{name}.nii.gz" for name in ("reference", "second-reconstruction")
    ],
}
WARPS = {"Contraction": compute_contraction, "CSF expansion": compute_csf_expansion}
LOSS = 0.01
METHODS = ("separately", "jointly")


def tabulate_change(change, values) -> pd.DataFrame:
    """Tabulate a comparison or a joint measurement; `values` is (2, quantity_count)."""
    columns = {"a": values[0], "b": values[1], "z": change.z, "p": change.p_adjusted}
    table = pd.DataFrame(columns, index=[quantity.name for quantity in change.quantities])
    percent = 200 * (table["b"] - table["a"]) / (table["b"] + table["a"])
    return table.assign(percent=percent, error=change.error_used)


def measure_jointly(first: Volume, second: Volume) -> pd.DataFrame:
    change = measure_change([ScanInputs(first), ScanInputs(second)], [0, 1])
    return tabulate_change(change, change.table.values)


def measure_pair(first: Volume, second: Volume, baseline=None) -> dict[str, pd.DataFrame]:
    comparison = compare(baseline or measure_volume(first), measure_volume(second))
    separate = tabulate_change(comparison, (comparison.value_a, comparison.value_b))
    return dict(zip(METHODS, (separate, measure_jointly(first, second)), strict=True))


def compute_reliability(values: np.ndarray) -> tuple[float, float, float]:
    """Return ICC(1,1), the within-participant CV in %, and the smallest detectable change in %.

    `values` is (participant_count, 2).
    """
    values = values[~np.isnan(values).any(axis=1)]  # a field of view may cut the region
    within, between = values.var(axis=1, ddof=1), 2 * values.mean(axis=1).var(ddof=1)
    cv_percent = 100 * np.sqrt(np.mean(within / values.mean(axis=1) ** 2))
    icc = (between - within.mean()) / (between + within.mean())
    return icc, cv_percent, Z_95 * np.sqrt(2) * cv_percent


def draw_bland_altman(pairs: list[dict[str, pd.DataFrame]]) -> None:
    figure = Figure((9, 3), layout="constrained")
    names = ("brain", "ventricles_csf", "hippocampus_left")
    for axes, name in zip(figure.subplots(ncols=len(names)), names, strict=True):
        for method, colour, marker in zip(METHODS, (ORANGE, BLUE), "so", strict=True):
            rows = pd.DataFrame([pair[method].loc[name] for pair in pairs])
            percent = rows["percent"]
            axes.scatter(
                (rows["a"] + rows["b"]) / 2, percent, c=colour, marker=marker, label=method
            )
            for k, linestyle in ((0, "-"), (-Z_95, ":"), (Z_95, ":")):
                axes.axhline(percent.mean() + k * percent.std(), c=colour, ls=linestyle, lw=1)
        axes.set(title=MAIN_QUANTITIES[name], xlabel="Mean (ml)", ylabel="Second minus first (%)")
        axes.spines[["top", "right"]].set_visible(False)
    figure.legend(*axes.get_legend_handles_labels(), loc="outside right upper", frameon=False)
    figure.savefig(ROOT / "docs" / "images" / "bland_altman.png", dpi=110)


def report_rescans() -> None:
    pairs = {name: measure_pair(*map(read_volume, paths)) for name, paths in RESCANS.items()}
    rows = []
    for name, pair in pairs.items():
        for method, table in pair.items():
            brain, rms_z = table.loc["brain"], np.sqrt((table["z"] ** 2).mean())
            rows.append(
                (name, method, brain["error"], brain["percent"], rms_z, (table["p"] < ALPHA).sum())
            )
    print_table(
        "Unchanged pairs", ("Pair", "", "Error", "Brain, %", "RMS z", "Significant"), rows, 2
    )
    rescans = [pair for name, pair in pairs.items() if name != "Second reconstruction"]
    means = [
        np.nanmean([abs(p[method].loc["brain", "percent"]) for p in rescans]) for method in METHODS
    ]
    print_table("Real rescans: mean absolute change in brain volume, %", METHODS, [means], 2)
    rows = [[title] for title in MAIN_QUANTITIES.values()]
    for row, name in zip(rows, MAIN_QUANTITIES, strict=True):
        for method in METHODS:
            values = np.array([pair[method].loc[name, ["a", "b"]] for pair in rescans], float)
            row.append(np.array(compute_reliability(values)))
    print_table("Real rescans: ICC, CV in %, smallest detectable change in %", ("", *METHODS), rows)
    draw_bland_altman(rescans)


def report_loss() -> None:
    heads = {"MyConnectome": REAL_1MM["MyConnectome"]}
    for path in sorted(DATA.glob("ixi/*_T1w.nii.gz"))[-2:]:
        heads[path.name.partition("_")[0]] = f"ixi/{path.name}"
    rows = []
    for seed, (name, path) in enumerate(heads.items()):
        scan = read_volume(path)
        baseline = measure_volume(scan)
        maps = baseline.images.fractions
        brain = (maps["gm"].data.astype(np.float32) + maps["wm"].data) / 255
        repositioned = simulate_rescan(scan, brain, seed + len(heads))
        first_visits = {
            "Original": (scan, baseline),
            "Repositioned": (repositioned, measure_volume(repositioned)),
        }
        for warp, compute_displacement in WARPS.items():
            displacement = compute_displacement(baseline.images.cavity, brain)
            follow_up = simulate_follow_up(scan, displacement, brain, LOSS, seed)
            for kind, (first, result) in first_visits.items():
                tables = measure_pair(first, follow_up, result).values()
                ratios = [-t.loc["brain", "percent"] / (100 * LOSS) for t in tables]
                z_scores = [t.loc["intracranial_csf", "z"] for t in tables]
                rows.append([kind, name, warp, *ratios, *z_scores])
    headings = [f"{figure}, {m}" for figure in ("Measured / true", "z of CSF") for m in METHODS]
    header = ("First visit", "Head", "Warp", *headings)
    print_table("Heads that lose 1% of their brain", header, sorted(rows), 2)


def report_reversal() -> None:
    first, second = map(read_volume, RESCANS["OASIS 1003"])
    sums = (
        measure_jointly(first, second)["percent"] + measure_jointly(second, first)["percent"]
    ).abs()
    rows = [(title, sums[name]) for name, title in MAIN_QUANTITIES.items()]
    print_table("Forward plus reversed change, percentage points", ("", "Sum"), rows, 2)


def time_command(*arguments) -> float:
    """Return the CPU seconds of one call of the command line."""
    before = resource.getrusage(resource.RUSAGE_CHILDREN)
    subprocess.run([sys.executable, "-m", "segment", *arguments], check=True, capture_output=True)
    after = resource.getrusage(resource.RUSAGE_CHILDREN)
    return after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime


def report_speed() -> None:
    scan = read_volume(REAL_1MM["Colin27"])
    with tempfile.TemporaryDirectory() as directory:
        paths = [f"{directory}/visit{n}.nii.gz" for n in (1, 2)]
        for path, data in zip(paths, (scan.data, np.roll(scan.data, 1, 0)), strict=True):
            write_image(scan.with_data(data), path)
        run_s = time_command("run", paths[0], "-o", f"{directory}/run")
        joint_s = time_command("longitudinal", *paths, "--years", "0,1", "-o", f"{directory}/joint")
    print_table(
        "1 mm, CPU seconds", ("run", "Two visits", "Ratio"), [(run_s, joint_s, joint_s / run_s)]
    )


if __name__ == "__main__":
    sections = {
        "rescans": report_rescans,
        "loss": report_loss,
        "reversal": report_reversal,
        "speed": report_speed,
    }
    run_sections(sections, __doc__)
