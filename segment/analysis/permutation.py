"""Cross-validation on adjusted arrays, and its permutation test.

The worker processes import this module, so it depends on numpy alone.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
lazy from joblib import Parallel, cpu_count, delayed

from segment.analysis.kernel import KernelClassifier, TrainingSet, fit_kernel_classifier
from segment.analysis.metrics import compute_auc
from segment.analysis.participants import average_by_group, find_first_rows
from segment.image.volume import Array

PERMUTATIONS_PER_WORKER = 40  # the fewest that repay the start of a worker process


@dataclass(frozen=True, eq=False)
class Fold:
    """Training and test rows, both adjusted by what was fitted to the training rows alone."""

    is_test: Array  # over the rows of the whole study
    training: TrainingSet
    test_rows: Array
    test_se: Array


@dataclass(frozen=True, eq=False)
class CrossValidation:
    """The outer folds of a study. Labels are given for each participant."""

    folds: Sequence[Fold]
    participant_index: Array
    priors: str
    seed: int

    def fit_classifiers(self, labels: Array) -> list[KernelClassifier]:
        classes = labels[self.participant_index]
        return [
            fit_kernel_classifier(
                fold.training, classes[~fold.is_test], priors=self.priors, seed=self.seed
            )
            for fold in self.folds
        ]

    def predict_probabilities(self, classifiers: Sequence[KernelClassifier]) -> Array:
        """Return each participant's mean held-out probabilities."""
        pairs = zip(self.folds, classifiers, strict=True)
        return self.pool([c.predict_probabilities(f.test_rows, f.test_se) for f, c in pairs])

    def pool(self, values_by_fold: Sequence[Array]) -> Array:
        """Average the values of the folds' test rows for each participant."""
        rows = np.empty((len(self.participant_index), values_by_fold[0].shape[1]))
        for fold, values in zip(self.folds, values_by_fold, strict=True):
            rows[fold.is_test] = values
        return average_by_group(rows, self.participant_index)

    def list_test_participants(self) -> list[Array]:
        """Return, for each fold, which participants it tests."""
        first_rows = find_first_rows(self.participant_index)
        return [fold.is_test[first_rows] for fold in self.folds]

    def compute_auc(self, labels: Array) -> float:
        return compute_auc(labels, self.predict_probabilities(self.fit_classifiers(labels)))


def start_permutations(validation: CrossValidation, labels: Array, count: int) -> Iterator[float]:
    """Start the whole search on labels that are permuted within each fold, and yield the AUCs.

    Permuting within folds keeps their class sizes, and the adjustment, which uses no label. The
    AUCs do not depend on the number of worker processes, which run while the caller continues.
    """
    rng, labels = np.random.default_rng([validation.seed, 1]), labels.copy()
    tasks = []
    for _ in range(count):
        for is_tested in validation.list_test_participants():
            labels[is_tested] = rng.permutation(labels[is_tested])
        tasks.append(delayed(validation.compute_auc)(labels.copy()))
    worker_count = max(min(cpu_count(), count // PERMUTATIONS_PER_WORKER), 1)
    return Parallel(worker_count, return_as="generator", batch_size=5, pre_dispatch="all")(tasks)
