"""Simulated cohort tables with effects of known size."""

import numpy as np
import pandas as pd
from scipy import stats

from segment.io.columns import format_measure_column, format_region_column
from segment.io.tables import write_tsv
from segment.results import BOXES, MEASURE_UNITS, SCHEMES, TISSUES

FEATURES = [f"{box}_csf_fraction" for box in BOXES]
BEST_AUC = 0.75
FIRST_SEED = 1000  # the classifier's constants were chosen on other tables


class Population:
    """Twelve correlated boxes, with an effect whose best linear rule has the AUC `best_auc`."""

    def __init__(self, seed, effect="frontal", best_auc=BEST_AUC):
        self.rng = rng = np.random.default_rng(FIRST_SEED + seed)
        box = np.arange(12)
        common = rng.uniform(0.2, 0.6)
        self.correlation = common + (1 - common) * 0.5 ** np.abs(box[:, None] - box)
        patterns = {"diffuse": np.ones(12), "scattered": rng.normal(size=12)}
        pattern = patterns.get(effect, 1.0 * (box < 4))
        distance = np.sqrt(2) * stats.norm.ppf(best_auc)
        self.shift = (
            pattern * distance / np.sqrt(pattern @ np.linalg.solve(self.correlation, pattern))
        )
        self.sd_increase = 0.2 if "larger" in effect else 0
        self.mean, self.sd = rng.uniform(0.3, 0.45, 12), rng.uniform(0.02, 0.04, 12)

    def draw_table(self, count, ageing=False):
        """Return IDs, `group`, `age` and FEATURES. With `ageing`, mean and SD grow with age."""
        group, age = np.arange(count) % 2, self.rng.uniform(20, 85, count)
        z = self.draw_deviations(count) * (1 + self.sd_increase * group[:, None])
        z += group[:, None] * self.shift
        if ageing:
            z = z * np.exp((age[:, None] - 50) / 100) + ((age[:, None] - 20) / 35) ** 2
        features = dict(zip(FEATURES, np.sin(self.mean + self.sd * z).T ** 2, strict=True))
        return pd.DataFrame(
            {"participant_id": range(count), "group": group, "age": age, **features}
        )

    def draw_deviations(self, count):
        return self.rng.multivariate_normal(np.zeros(12), self.correlation, count)


def write_cohort_table(directory, row_count):
    """Write a table with every measurement of a cohort's, and return its path.

    Only the boxes differ by `group`. `score` and `site` are random.
    """
    population = Population(0)
    table, rng = population.draw_table(row_count, ageing=True), population.rng
    columns = {"score": rng.normal(25, 3, row_count), "site": rng.choice(list("abc"), row_count)}
    typical = {"fraction": 0.2, "fraction_se": 0.01, "ml": 45, "se_ml": 1, "percent_icv": 3}
    means = {
        format_region_column(region, tissue, quantity): mean
        for regions in SCHEMES.values()
        for region in regions
        for tissue in TISSUES
        for quantity, mean in typical.items()
    }
    for name, unit in MEASURE_UNITS.items():
        mean = 1500 if name == "icv" else {"ml": 45, "deg": 110}.get(unit, 0.3)
        means |= {format_measure_column(name): mean, format_measure_column(name, "se"): mean / 50}
    columns |= {n: rng.normal(m, m / 20, row_count) for n, m in means.items() if n not in FEATURES}
    write_tsv(directory / "table.tsv", dict(table) | columns)
    return directory / "table.tsv"
