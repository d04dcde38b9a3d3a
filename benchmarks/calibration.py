"""Whether the stated errors hold: against truth, between contrasts and rescans, and in `compare`.

Each participant is scored by an uncertainty model that was fitted without their data. Intervals are
95%, from resampling scans.
"""

from dataclasses import replace

import matplotlib.pyplot as plt
import numpy as np
from common import format_interval, print_table, run_sections
from scipy.stats import norm

from segment.analysis.compare import compare
from segment.analysis.protocol import list_protocol_differences
from segment.analysis.significance import ALPHA
from segment.volumetry.measures import compute_sylvian_ratio, compute_volume_measures
from training.datasets import ROOT, map_in_processes, simulate_case
from training.uncertainty import (
    IS_STRUCTURE,
    IS_WHOLE,
    OUTPUTS,
    collect_comparisons,
    fit_uncertainty_model,
    list_simulated_cases,
    observe_case,
)

BRAIN_LOSSES = (0.01, 0.005)
GROUPS = {
    "whole tissues": IS_WHOLE,
    "structures": IS_STRUCTURE,
    "regions": ~IS_WHOLE & ~IS_STRUCTURE,
}
WHOLE_GM, BRAIN = OUTPUTS.index(("intracranial", "gm")), OUTPUTS.index(("brain", None))


def rescale_errors(observation, model):
    """Give a result the errors of another uncertainty model."""
    result, patterns = observation.result, observation.patterns
    scales = model.compute_scales(observation.features)
    total, rescan = map(patterns.build_covariance, scales)
    measures = [
        *compute_volume_measures(patterns, scales, ""),
        compute_sylvian_ratio(result.volume_ml, total, rescan),
    ]
    is_valid = {measure.name: np.isfinite(measure.value) for measure in result.scalars}
    return replace(
        result, total=total, rescan=rescan, scalars=tuple(m for m in measures if is_valid[m.name])
    )


def is_change_found(scans, model):
    return bool(
        np.nanmin(compare(*(rescale_errors(scan, model) for scan in scans)).p_adjusted) < ALPHA
    )


def compute_coverage(z):
    return 100 * np.mean(np.abs(z[np.isfinite(z)]) < 2)


def compute_rms(z):
    return float(np.sqrt(np.nanmean(np.square(z))))


def observe_losses(case):
    brain_ml = simulate_case(case).volume_ml["brain"]
    return [
        observe_case(
            replace(
                case,
                person=replace(case.person, atrophy_ml=round(loss * brain_ml, 1)),
                seed=case.seed + 2000 + i,
            )
        )
        for i, loss in enumerate(BRAIN_LOSSES)
    ]


def benchmark_calibration():
    comparisons = collect_comparisons()
    names = sorted({comparison.participant for comparison in comparisons})
    models = {
        n: fit_uncertainty_model([c for c in comparisons if c.participant != n]) for n in names
    }

    def select(*kinds):
        return [comparison for comparison in comparisons if comparison.kind in kinds]

    def compute_z(kind):
        return np.array([c.compute_z(models[c.participant]) for c in select(kind)])

    def count_changes(*kinds):
        changes = [is_change_found(c.scans, models[c.participant]) for c in select(*kinds)]
        return f"{sum(changes)} of {len(changes)}"

    truth, contrasts, rescans = map(compute_z, ("truth", "contrast", "rescan"))
    has_one_protocol = np.array(
        [not list_protocol_differences(*(s.result for s in c.scans)) for c in select("rescan")]
    )
    second_scans = [(c.scans[1], models[c.participant]) for c in select("contrast")]
    gm_se = [100 * s.compute_errors(m)[0, WHOLE_GM] / s.values[WHOLE_GM] for s, m in second_scans]
    brain_changes = [
        100 * abs(c.differences[BRAIN]) / c.scans[0].values[BRAIN] for c in select("rescan")
    ]
    rows = [
        *(
            (
                f"Simulations: truth within 2 se, {name}, %",
                format_interval(compute_coverage, truth[:, group]),
            )
            for name, group in GROUPS.items()
        ),
        *(
            (
                f"Real contrast pairs: worst and RMS z, {name}",
                np.array(
                    [np.nanmax(np.abs(contrasts[:, group])), compute_rms(contrasts[:, group])]
                ),
            )
            for name, group in GROUPS.items()
        ),
        ("Real T2 and FLAIR: median se of GM, %", np.median(gm_se)),
        ("RMS z: real rescans in one protocol", compute_rms(rescans[has_one_protocol])),
        ("RMS z: real rescans in two protocols", compute_rms(rescans[~has_one_protocol])),
        ("RMS z: all real rescans", compute_rms(rescans)),
        *(
            (f"RMS z: {kind}", compute_rms(compute_z(kind)))
            for kind in ("repositioned", "copy", "simulated rescan")
        ),
        ("Real rescans: mean absolute change of brain volume, %", np.nanmean(brain_changes)),
        ("Real rescans and copies with any significant row", count_changes("rescan", "copy")),
        ("Repositioned heads with any significant row", count_changes("repositioned")),
        ("Simulated rescans with any significant row", count_changes("simulated rescan")),
        *score_detection(models),
    ]
    print_table("Calibration, leaving out each participant", ("", "Figure"), rows)
    plot_errors({name: truth[:, group] for name, group in GROUPS.items()})


def score_detection(models):
    """Compare each simulated T1 with a rescan after a loss of brain."""
    cases = [case for case in list_simulated_cases() if case.protocol.contrast == "t1"]
    detected = np.array(
        [
            [
                is_change_found((observe_case(case), after), models[f"map {case.map_number}"])
                for after in scans
            ]
            for case, scans in zip(cases, map_in_processes(observe_losses, cases), strict=True)
        ]
    )
    is_fine = np.array([max(case.protocol.voxel_mm) == 1 for case in cases])
    return [
        (
            f"A loss of {loss:.1%} of the brain is found; at 1 mm",
            f"{hits.sum()} of {len(hits)}; {hits[is_fine].sum()} of {is_fine.sum()}",
        )
        for loss, hits in zip(BRAIN_LOSSES, detected.T, strict=True)
    ]


def plot_errors(z_by_group):
    figure, (left, right) = plt.subplots(1, 2, figsize=(9, 3.4), layout="constrained")
    edges, limits = np.linspace(-4, 4, 33), np.linspace(0, 4, 41)
    for (name, z), colour in zip(
        z_by_group.items(), ("#0072B2", "#E69F00", "#009E73"), strict=True
    ):
        z = z[np.isfinite(z)]
        left.hist(z, edges, density=True, histtype="step", color=colour, label=name.capitalize())
        right.plot(limits, [100 * np.mean(np.abs(z) < limit) for limit in limits], color=colour)
    left.plot(edges, norm.pdf(edges), "k:", label="Unit Gaussian")
    right.plot(limits, 100 * (2 * norm.cdf(limits) - 1), "k:")
    left.set(xlabel="(estimate - truth) / se", ylabel="Density")
    right.set(xlabel="Number of se", ylabel="Truth within them, %")
    left.legend(frameon=False, fontsize="small")
    figure.savefig(ROOT / "docs" / "images" / "calibration.png", dpi=100)


if __name__ == "__main__":
    run_sections({"calibration": benchmark_calibration}, __doc__)
