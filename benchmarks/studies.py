"""Whole studies: from raw scans to `evaluate`, and the error rates of each analysis.

python benchmarks/studies.py [age] [atrophy] [null] [sites]
"""

from pathlib import Path

import inputs
import numpy as np
import pandas as pd
from common import print_table, run_sections
from population import FEATURES, Population
from timing import (
    SMOKE,
    build_segment_command,
    create_scratch_directory,
    measure_cost,
    publish_table,
)

from segment.analysis.associate import associate
from segment.analysis.evaluate import evaluate
from segment.analysis.groups import compare_groups
from segment.analysis.harmonize import harmonize
from segment.analysis.study import Selection
from segment.simulate.cohort import CONTROL, Participant, draw_participants
from training.datasets import DATA, TEST_MAPS, map_in_processes

MAX_YOUNG_AGE, MIN_OLD_AGE = 40, 60
PARTICIPANT_COUNT = 18 if SMOKE else 36
DISEASES = ("front", "back")  # each removes the same volume of brain
AGES = (60, 80)
VOXEL_MM = 2
SEED = 2000
STUDY_COUNT = 10 if SMOKE else 300  # a rate of 5% then has a standard error of 1.3 points
EVALUATION_STEP = 2  # evaluate is slow, so it runs on every second study
STUDY_SIZE = 40  # participants in each null study
HEADER = [
    "Classes",
    "Participants",
    "AUC",
    "Its 95% interval",
    "Balanced accuracy",
    "p",
    "Total CSF alone: AUC",
    "Total CSF alone: balanced accuracy",
]


def measure_sheet(sheet: pd.DataFrame) -> pd.DataFrame:
    with create_scratch_directory() as directory:
        sheet.to_csv(directory / "scans.tsv", sep="\t", index=False)
        measure_cost(
            build_segment_command("cohort", "scans.tsv", "-o", "out", "--no-report"), directory
        )
        return pd.read_csv(directory / "out" / "cohort.tsv", sep="\t")


def evaluate_table(name: str, table: pd.DataFrame) -> list[object]:
    result = evaluate(table, Selection("group"))
    total = result.baselines["total_csf"]
    return [
        name,
        ", ".join(f"{count} {group}" for group, count in result.people.items()),
        result.auc,
        "{:.2f} to {:.2f}".format(*result.auc_interval),
        result.balanced_accuracy,
        result.permutation_p,
        total.auc,
        total.balanced_accuracy,
    ]


def classify_ages() -> None:
    directory = DATA / "ixi_reference"  # these heads have no labels, and tuned nothing
    sheet = pd.read_csv(directory / "participants.tsv", sep="\t")
    sheet["image"] = [directory / f"{name}_T1w.nii.gz" for name in sheet.participant_id]
    sheet["group"] = np.where(sheet.age < MAX_YOUNG_AGE, "young", "old")
    table = measure_sheet(sheet[~sheet.age.between(MAX_YOUNG_AGE, MIN_OLD_AGE)])
    title = f"IXI, under {MAX_YOUNG_AGE} against over {MIN_OLD_AGE}"
    publish_table(title, HEADER, [evaluate_table("All", table)])


def simulate_scan(item: tuple[int, Participant]) -> Path:
    index, participant = item
    number = TEST_MAPS[index // (1 + len(DISEASES)) % len(TEST_MAPS)]
    return inputs.get_scan(VOXEL_MM, number=number, seed=index, person=participant.person)


def classify_atrophy() -> None:
    """Each group has each label map equally often, so the maps do not identify the groups."""
    participants = draw_participants(PARTICIPANT_COUNT, SEED, DISEASES, ages=AGES)
    sheet = {
        "participant_id": [participant.participant_id for participant in participants],
        "image": map_in_processes(simulate_scan, enumerate(participants)),
        "group": [participant.group for participant in participants],
    }
    table = measure_sheet(pd.DataFrame(sheet))
    rows = [
        evaluate_table("All three", table),
        evaluate_table("The two diseases", table[table.group != CONTROL]),
    ]
    publish_table("Simulated frontal and posterior atrophy", HEADER, rows)


def add_visits(
    table: pd.DataFrame, population: Population, visit_count: int, mean_rate: float
) -> pd.DataFrame:
    """Repeat each row yearly, with individual rates of change in SDs a year, and noise."""
    rng = population.rng
    rates = (mean_rate + 0.1 * population.draw_deviations(len(table))).repeat(visit_count, axis=0)
    visits = table.loc[table.index.repeat(visit_count)].reset_index(drop=True)
    visits["visit"] = visits.index % visit_count
    visits["years"] = visits.visit + rng.uniform(-0.2, 0.2, len(visits))
    change = rates * visits[["years"]].to_numpy() + 0.1 * population.draw_deviations(len(visits))
    visits[FEATURES] += population.sd * change
    return visits


def add_sites(table: pd.DataFrame, population: Population) -> pd.DataFrame:
    """Assign three sites, balanced over the groups, that differ by about one SD."""
    site = np.arange(len(table)) // 2 % 3
    offsets = population.sd * population.rng.normal([[0], [0.5], [1]], 0.3, (3, 12))
    table = table.assign(site=site)
    table[FEATURES] += offsets[site]
    return table


def analyse_null_study(seed: int) -> dict[str, tuple[float, bool]]:
    """Return each command's fraction of p <= 0.05, and whether any adjusted p is."""
    population = Population(seed, best_auc=0.5)
    table, selection = population.draw_table(STUDY_SIZE, ageing=True), Selection("group", ["age"])
    table["score"] = population.rng.normal(30 - table.age / 10, table.age / 30)
    harmonized = harmonize(add_sites(table, population), "site", selection).to_frame()
    results = {
        "groups": compare_groups(table, selection),
        "groups --paired": compare_groups(
            add_visits(table, population, 2, 0), Selection("visit"), paired=True
        ),
        "groups --time": compare_groups(
            add_visits(table, population, 3, 0.1), selection, time="years"
        ),
        "associate": associate(table, "score", Selection(covariates=["age"])),
        "harmonize, then groups": compare_groups(harmonized, selection),
    }
    rates = {}
    for name, result in results.items():
        frame = result.to_frame()
        rates[name] = (frame.p <= 0.05).mean(), (frame.p_adjusted <= 0.05).any()
    if seed % EVALUATION_STEP == 0:
        is_significant = evaluate(table, selection, permutations=19).permutation_p <= 0.05
        rates["evaluate"] = is_significant, is_significant
    return rates


def measure_false_positives() -> None:
    studies = map_in_processes(analyse_null_study, range(STUDY_COUNT))
    rates = {name: [study[name] for study in studies if name in study] for name in studies[0]}
    rows = [[name, len(pairs), *100 * np.mean(pairs, axis=0)] for name, pairs in rates.items()]
    header = [
        "Command",
        "Studies",
        "Tests with p <= 0.05, %",
        "Studies with an adjusted p <= 0.05, %",
    ]
    print_table(f"Null studies of {STUDY_SIZE} participants", header, rows, digits=2)


def measure_harmonization() -> None:
    def estimate_effects(table: pd.DataFrame) -> np.ndarray:
        """Return the mean absolute effects of site, group and age in the frontal boxes."""
        x = np.column_stack(
            [table.site == 1, table.site == 2, table.group, table.age, np.ones(len(table))]
        )
        effects = np.abs(np.linalg.lstsq(x, table[FEATURES[:4]])[0]).mean(axis=1)
        return np.array([effects[:2].mean(), *effects[2:4]])

    def compute_ratios(seed: int, count: int) -> np.ndarray:
        population = Population(seed)
        table = add_sites(population.draw_table(3 * count, ageing=True), population)
        harmonized = harmonize(table, "site", Selection("group", ["age"])).to_frame()
        return 100 * estimate_effects(harmonized) / estimate_effects(table)

    seeds = range(2 if SMOKE else 20)
    rows = [
        [n, *np.mean([compute_ratios(seed, n) for seed in seeds], axis=0)] for n in (20, 50, 200)
    ]
    print_table("Effects after harmonize, % of before", ["Per site", "Site", "Group", "Age"], rows)


SECTIONS = {
    "age": classify_ages,
    "atrophy": classify_atrophy,
    "null": measure_false_positives,
    "sites": measure_harmonization,
}

if __name__ == "__main__":
    run_sections(SECTIONS, __doc__)
