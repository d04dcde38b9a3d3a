"""Fit the built-in reference ranges to the IXI heads, and cross-validate them.

    python -m training.reference ../shared/data WORK_DIRECTORY

The heads are measured as a cohort in WORK_DIRECTORY, so an interrupted run resumes. Run it again
whenever the segmentation or the uncertainty model changes.
"""

import hashlib
from copy import replace
from pathlib import Path

import click
import numpy as np
import pandas as pd
from sklearn.model_selection import KFold

import segment
from segment.analysis.normative import Norms, Reference
from segment.analysis.norms import BUILTIN_PATH, fit_norms
from segment.analysis.study import Selection
from segment.analysis.validity import find_invalidated
from segment.io.columns import format_measure_column, get_error_column
from segment.results import BOXES, CSF_SPACES, LOBES, MEASURE_UNITS, TOTALS, VENTRICLES

DATASETS = ("ixi", "ixi_reference")
COVARIATES = ("age", "sex", "icv_ml")
FEATURES = (
    *map(format_measure_column, MEASURE_UNITS),
    *(f"intracranial_{tissue}_ml" for tissue in ("csf", "gm", "wm")),
    *(f"{region}_csf_ml" for region in (*TOTALS, *VENTRICLES, *CSF_SPACES)),
    *(f"{lobe}_{tissue}_ml" for lobe in LOBES for tissue in ("gm", "wm")),
    *(f"{box}_csf_fraction" for box in BOXES),
)
FOLD_COUNT = 10
MEASURING_PACKAGES = (
    "data",
    "preprocessing",
    "registration",
    "segmentation",
    "volumetry",
    "pipeline",
)
CREDIT = (
    "Derived from the IXI dataset (Imperial College London, "
    "https://brain-development.org/ixi-dataset/), as resampled in the test data of NiChart (CBICA)."
)
LICENCE = "Licence: CC BY-SA 3.0 (https://creativecommons.org/licenses/by-sa/3.0/)."


def measure_heads(
    data_directory: Path, work_directory: Path, step: int, jobs: int | None
) -> pd.DataFrame:
    """Measure every `step`-th head in order of age, and return the cohort table."""
    sheets = []
    for dataset in DATASETS:
        directory = data_directory.resolve() / dataset
        sheet = pd.read_csv(directory / "participants.tsv", sep="\t")
        sheets.append(
            sheet.assign(image=[directory / f"{name}_T1w.nii.gz" for name in sheet.participant_id])
        )
    directory = work_directory / compute_method_digest()
    directory.mkdir(parents=True, exist_ok=True)
    heads = pd.concat(sheets).sort_values("age")[::step]
    heads.to_csv(directory / "scans.tsv", sep="\t", index=False)
    options = {"jobs": jobs} if jobs else {}
    return segment.measure_cohort(
        directory / "scans.tsv", directory / "cohort", maps=False, report=False, **options
    )


def compute_method_digest() -> str:
    """Hash the code and weights that measure a scan, so that stale results are never reused."""
    root, digest = Path(segment.__file__).parent, hashlib.sha256()
    for path in sorted(*(root / package).glob("*.*") for package in MEASURING_PACKAGES):
        if path != BUILTIN_PATH:
            digest.update(path.read_bytes())
    return digest.hexdigest()[:12]


def fit_reference(table: pd.DataFrame) -> Norms:
    """Fit FEATURES by age, sex and ICV, and add the provenance."""
    norms = fit_norms(table, Selection(covariates=COVARIATES, features=",".join(FEATURES)))
    youngest, oldest = map(int, norms.age_term.limits)
    population = (
        f"{norms.counts.people} healthy adults of the IXI study in London, aged {youngest} to "
        f"{oldest}, in T1-weighted scans resampled to 2 mm. The ranges are adjusted for age, sex "
        "and ICV, and include the error between protocols."
    )
    # The file ships with the release that it describes, so it records no version of its own.
    protocol = {"protocol": (table.protocol.mode()[0],)}
    return replace(norms, protocol=protocol, reference=Reference(population, CREDIT, LICENCE))


def cross_validate(table: pd.DataFrame) -> pd.DataFrame:
    """Return each head's z-scores under norms that were fitted without it; NaN if it has none."""
    table = table[table.status.isin(["ok", "flagged"])].dropna(subset=COVARIATES)
    scores = []
    for train, test in KFold(FOLD_COUNT, shuffle=True, random_state=0).split(table):
        norms, heads = fit_reference(table.iloc[train]), table.iloc[test]
        heads = heads[norms.covers_ages(heads.age.to_numpy())]
        design = norms.build_design({name: np.array(heads[name].tolist()) for name in COVARIATES})
        z = {}
        for norm in norms.norms:
            values, se = heads[[norm.feature, get_error_column(norm.feature)]].to_numpy().T
            z[norm.feature] = norm.compute_z(
                values, design, norm.compute_extra_variance(values, se, design)
            )
        is_invalidated, _ = find_invalidated(heads["flags"].fillna("").to_numpy(str), list(z))
        scores.append(pd.DataFrame(z, index=heads.participant_id).mask(is_invalidated))
    return pd.concat(scores)


@click.command(help=__doc__)
@click.argument("data_directory", type=click.Path(exists=True, path_type=Path))
@click.argument("work_directory", type=click.Path(path_type=Path))
@click.option("--step", default=1, help="Use only every STEP-th head, for a trial.")
@click.option("--jobs", type=int, help="Worker processes.  [default: one for each core]")
def main(
    data_directory: Path, work_directory: Path, step: int = 1, jobs: int | None = None
) -> None:
    table = measure_heads(data_directory, work_directory, step, jobs)
    norms = fit_reference(table)
    norms.save(BUILTIN_PATH)
    print(norms.counts.describe(), *(flag.message for flag in norms.flags), sep="\n")
    z = cross_validate(table)
    rates = 100 * (z.abs() > 1.96).sum() / z.count()
    print(
        f"Cross-validated controls beyond z = 1.96: {np.average(rates, weights=z.count()):.1f}% "
        f"(target 3 to 8%), over {len(z)} heads and {len(rates)} measures. By measure: "
        f"{rates.min():.1f}% ({rates.idxmin()}) to {rates.max():.1f}% ({rates.idxmax()})."
    )


if __name__ == "__main__":
    main()
