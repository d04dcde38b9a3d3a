"""The table analyses on simulated tables: accuracy, leaks, coverage, and speed against libraries.

python benchmarks/classifier.py [accuracy] [large] [leaks] [intervals] [norms] [libraries] [speed]
"""

import time
import warnings
from unittest.mock import patch

import numpy as np
import pandas as pd
import statsmodels.formula.api as smf
from common import print_table, run_sections
from population import BEST_AUC, FEATURES, Population
from scipy import stats
from sklearn.base import BaseEstimator, TransformerMixin
from sklearn.covariance import shrunk_covariance
from sklearn.ensemble import RandomForestClassifier
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import roc_auc_score
from sklearn.model_selection import (
    GridSearchCV,
    StratifiedGroupKFold,
    StratifiedKFold,
    cross_val_predict,
)
from sklearn.neighbors import KNeighborsClassifier
from sklearn.pipeline import Pipeline, make_pipeline
from sklearn.preprocessing import StandardScaler
from timing import (
    ROUNDS,
    SMOKE,
    build_segment_command,
    create_scratch_directory,
    measure_cost,
    publish_table,
)

from segment.analysis import kernel
from segment.analysis.evaluate import PERMUTATIONS, evaluate
from segment.analysis.metrics import compute_auc
from segment.analysis.mixed import fit_mixed_model
from segment.analysis.neighbours import ArcsinSqrt, NearestNeighbours
from segment.analysis.norms import calibrate_norms, fit_norms
from segment.analysis.participants import assign_stratified_folds
from segment.analysis.study import Selection
from segment.io.tables import write_tsv

PARTICIPANT_COUNT = 200
SEEDS = range(2 if SMOKE else 40)  # one simulated table for each
EFFECTS = ("frontal", "diffuse", "scattered", "frontal, larger SD")


def format_mean(values):
    return f"{np.mean(values):.3f} ± {stats.sem(values):.3f}"


def compute_test_auc(steps, training, test):
    pipeline = make_pipeline(ArcsinSqrt(), *steps).fit(training[FEATURES], training.group)
    return roc_auc_score(test.group, pipeline.predict_proba(test[FEATURES])[:, 1])


def measure_accuracy():
    penalties, neighbour_counts = {"alpha": [100, 10, 1, 0.1]}, {"n_neighbors": [5, 15, 31, 61]}
    methods = {
        "Default": [NearestNeighbours()],
        "Logistic": [StandardScaler(), LogisticRegression()],
        "Tuned logistic": [
            StandardScaler(),
            GridSearchCV(LogisticRegression(), penalties, scoring="neg_log_loss"),
        ],
        "Forest": [RandomForestClassifier(200, min_samples_leaf=3, random_state=0)],
        "Tuned k-NN": [
            StandardScaler(),
            GridSearchCV(KNeighborsClassifier(), neighbour_counts, scoring="roc_auc"),
        ],
    }

    def compute_aucs(population):
        training, test = population.draw_table(PARTICIPANT_COUNT), population.draw_table(2000)
        return [compute_test_auc(steps, training, test) for steps in methods.values()]

    tables = {e: np.array([compute_aucs(Population(seed, e)) for seed in SEEDS]) for e in EFFECTS}
    rows = []
    for effect, aucs in (tables | {"all": np.vstack(list(tables.values()))}).items():
        gain = aucs[:, 0] - aucs[:, 1 + aucs[:, 1:].mean(axis=0).argmax()]
        rows.append([effect, *aucs.mean(axis=0), format_mean(gain)])
    print_table("AUC on new participants", ["Effect", *methods, "Default minus the best"], rows)


def measure_sampling_loss():
    rows = []
    for effect in EFFECTS[:: len(EFFECTS) if SMOKE else 1]:
        population = Population(0, effect)
        training, test = (
            population.draw_table(6000 if SMOKE else 50_000),
            population.draw_table(5000),
        )
        sampled = compute_test_auc([NearestNeighbours()], training, test)
        with patch.object(kernel, "MAX_NEIGHBOUR_PARTICIPANTS", len(training)):
            rows.append([effect, sampled, compute_test_auc([NearestNeighbours()], training, test)])
    print_table("AUC after training on a large table", ["Effect", "Sampled", "All rows"], rows)


def measure_leaks():
    """Nothing can be learnt from these tables, so the mean AUC should be 0.5."""

    def permute_labels(population, count=PARTICIPANT_COUNT):
        table = population.draw_table(count)
        return table.assign(group=population.rng.permutation(table.group))

    def repeat_scans(population):
        table = permute_labels(population, PARTICIPANT_COUNT // 2)
        table = table.loc[table.index.repeat(4)]
        table[FEATURES] *= population.rng.normal(1, 0.005, (len(table), 12))
        return table

    def label_by_age(population):
        table = population.draw_table(PARTICIPANT_COUNT, ageing=True)
        return table.assign(group=table.age > 52)

    rows = []
    for name, draw, best_auc, covariates in (
        ("Permuted labels", permute_labels, BEST_AUC, []),
        ("The same, four scans each", repeat_scans, BEST_AUC, []),
        ("The label is age, which is removed", label_by_age, 0.5, ["age"]),
    ):
        tables = (draw(Population(seed, best_auc=best_auc)) for seed in SEEDS)
        results = [evaluate(t, Selection("group", covariates), permutations=19) for t in tables]
        covered = sum(e.auc_interval[0] <= 0.5 <= e.auc_interval[1] for e in results)
        positives = sum(e.permutation_p <= 0.05 for e in results)
        rows.append([name, format_mean([e.auc for e in results]), covered, positives])
    header = ["Table", "Mean AUC", "Interval holds 0.5", "p <= 0.05"]
    print_table(f"evaluate on {len(SEEDS)} null tables", header, rows)


def measure_interval_coverage():
    def is_covered(population):
        training, test = population.draw_table(PARTICIPANT_COUNT), population.draw_table(5000)
        low, high = evaluate(training, Selection("group"), permutations=0).auc_interval
        return low <= compute_test_auc([NearestNeighbours()], training, test) <= high

    rows = [
        [best_auc, sum(is_covered(Population(seed, best_auc=best_auc)) for seed in SEEDS)]
        for best_auc in (0.6, 0.75, 0.95)
    ]
    print_table("Intervals that hold the AUC on new data", ["Best AUC", f"Of {len(SEEDS)}"], rows)


def measure_norms():
    def compute_rate(seed, count, local_count):
        population = Population(seed, best_auc=0.5)
        norms = fit_norms(population.draw_table(count, ageing=True), Selection(covariates=["age"]))
        if local_count:
            population.mean += population.sd  # the site reads about one SD higher
            norms = calibrate_norms(norms, population.draw_table(local_count, ageing=True))
        new = population.draw_table(1000, ageing=True)
        design = norms.build_design({"age": new.age.to_numpy()})
        return np.mean(
            [abs(n.compute_z(new[n.feature].to_numpy(), design)) > 1.96 for n in norms.norms]
        )

    sizes = ((30, 0), (60, 0), (200, 0), (1000, 0), (120, 10), (120, 30))
    rows = [[*size, format_mean([compute_rate(seed, *size) for seed in SEEDS])] for size in sizes]
    print_table("New controls with |z| > 1.96", ["Controls", "Local controls", "Fraction"], rows)


def time_call(function, repeats):
    """Return the CPU time of one call, in ms."""
    start = time.process_time()
    for _ in range(repeats):
        function()
    return 1000 * (time.process_time() - start) / repeats


def compare_libraries():
    """Time the routines that are written here although a library has them."""
    rng, count = np.random.default_rng(0), 100 if SMOKE else 1000
    index, classes, p = np.arange(160), np.arange(160) % 2, rng.dirichlet([1, 1], 160)
    visits = pd.DataFrame({"id": np.arange(3 * count) // 3, "t": np.arange(3 * count) % 3.0})
    intercept, slope = rng.normal(0, [[20], [1]], (2, count))[:, visits.id]
    visits["y"] = rng.normal(intercept + slope * visits.t)
    y, t, ids = (visits[name].to_numpy() for name in ("y", "t", "id"))
    pairs = {
        "Folds of 160 participants": (
            lambda: assign_stratified_folds(classes, index, 5, rng),
            lambda: list(StratifiedGroupKFold(5, shuffle=True).split(p, classes, index)),
            20,
        ),
        "AUC of 160 participants": (
            lambda: compute_auc(classes, p),
            lambda: roc_auc_score(classes, p[:, 1]),
            20,
        ),
        f"Mixed model of {count} participants": (
            lambda: fit_mixed_model(y, np.column_stack([np.ones(len(t)), t]), t, ids),
            lambda: smf.mixedlm("y ~ t", visits, groups="id", re_formula="~t").fit(),
            1,
        ),
    }
    with warnings.catch_warnings(action="ignore"):
        rows = [[name, time_call(a, n), time_call(b, n)] for name, (a, b, n) in pairs.items()]
    print_table("Own routines against libraries", ["Routine", "Here, ms", "Library, ms"], rows)


class Whitening(TransformerMixin, BaseEstimator):
    """The classifier's spaces from scikit-learn's parts; no shrinkage stands for the plain one."""

    def __init__(self, shrinkage=None):
        self.shrinkage = shrinkage

    def fit(self, x, y):
        within = np.cov((x - np.array([x[y == k].mean(axis=0) for k in (0, 1)])[y]).T)
        self.metric_ = np.eye(len(within))
        if self.shrinkage:
            sd = np.sqrt(within.diagonal())
            shrunk = shrunk_covariance(within / np.outer(sd, sd), self.shrinkage) * np.outer(sd, sd)
            self.metric_ = np.linalg.inv(np.linalg.cholesky(shrunk)).T
        self.metric_ /= np.sqrt(np.trace(self.metric_.T @ within @ self.metric_))
        return self

    def transform(self, x):
        return x @ self.metric_


def compare_grid_search():
    """Time `evaluate` against the same search by GridSearchCV, whose permutations are counted."""
    population = Population(0)
    table = population.draw_table(PARTICIPANT_COUNT)
    with create_scratch_directory() as directory:
        write_tsv(directory / "table.tsv", table)
        command = build_segment_command("evaluate", "table.tsv", "--label", "group", "-o", "out")
        seconds = measure_cost(command, directory).seconds

    def build_kernel(width):
        return lambda d: np.exp((d[:, :1] ** 2 - d**2) / (2 * width**2))

    vote = KNeighborsClassifier(PARTICIPANT_COUNT * 16 // 25, algorithm="brute")  # an inner fold
    grid = {
        "space__shrinkage": [None, *kernel.SHRINKAGES],
        "vote__weights": list(map(build_kernel, kernel.WIDTHS)),
    }
    search = GridSearchCV(
        Pipeline([("space", Whitening()), ("vote", vote)]), grid, scoring="roc_auc"
    )
    rows = ArcsinSqrt().fit_transform(table[FEATURES].to_numpy())

    def run_search():
        labels = population.rng.permutation(table.group)
        cross_val_predict(search, rows, labels, cv=StratifiedKFold(5), method="predict_proba")

    peer_seconds = min(time_call(run_search, 1) for _ in range(ROUNDS)) * (1 + PERMUTATIONS) / 1000
    header = ["Participants", "evaluate, s", "GridSearchCV, s", "GridSearchCV / evaluate"]
    row = [PARTICIPANT_COUNT, seconds, peer_seconds, peer_seconds / seconds]
    publish_table("Nested search with permutations", header, [row])


SECTIONS = {
    "accuracy": measure_accuracy,
    "large": measure_sampling_loss,
    "leaks": measure_leaks,
    "intervals": measure_interval_coverage,
    "norms": measure_norms,
    "libraries": compare_libraries,
    "speed": compare_grid_search,
}

if __name__ == "__main__":
    run_sections(SECTIONS, __doc__)
