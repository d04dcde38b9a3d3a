"""Nested cross-validation of the classifier, counting each participant once."""

from collections.abc import Callable, Iterable, Sequence
from pathlib import Path

import msgspec
import numpy as np
lazy from sklearn.metrics import balanced_accuracy_score, brier_score_loss, confusion_matrix

from segment.analysis import metrics
from segment.analysis.features import (
    Method,
    fit_adjustment,
    flag_classifier_input,
    read_labelled_study,
)
from segment.analysis.folds import assign_outer_folds, build_cross_validation, predict_baselines
from segment.analysis.kernel import KernelClassifier, Sample
from segment.analysis.participants import (
    compute_row_weights,
    find_first_rows,
    sample_participants,
)
from segment.analysis.permutation import CrossValidation, start_permutations
from segment.analysis.study import NOTICE, RowCounts, Selection, Study
from segment.analysis.tabular import Tabular
from segment.errors import Flag
from segment.image.volume import Array
from segment.io.documents import DocumentFormat
from segment.io.tables import TableSource

EVALUATION_FILE = "evaluation.json"
PERMUTATIONS = 199  # the smallest p is then 0.005
# The permutation test and the feature importance repeat the work many times, so they use a sample
# of a larger study. This many participants detect an AUC of 0.56.
MAX_RESAMPLED_PARTICIPANTS = 1000
IMPORTANCE_REPEATS = 5  # permutations of each feature


class Baseline(msgspec.Struct, frozen=True, eq=False):
    """A simpler method on the same folds, and the classifier's gain in AUC over it."""

    description: str
    auc: float
    auc_interval: tuple[float, float]
    balanced_accuracy: float
    confusion: Array
    roc: dict[str, metrics.Roc]
    auc_gain: float
    auc_gain_interval: tuple[float, float]


class FoldSummary(msgspec.Struct, frozen=True):
    """One outer fold. Its AUC is NaN if it lacks a class."""

    name: str
    people: int
    auc: float
    space: str
    shrinkage: float
    width: float | None


class Importance(msgspec.Struct, frozen=True):
    """The permutation importance of one feature. Correlated features each seem less important."""

    feature: str
    auc_drop: float  # when its held-out values are permuted
    class_means: dict[str, float]  # minus the mean of the classes, in within-class SDs


class Evaluation(Tabular, frozen=True, eq=False):
    """Held-out performance, from each participant's mean probabilities."""

    auc: float
    auc_interval: tuple[float, float]
    balanced_accuracy: float
    permutation_p: float  # NaN without permutations
    confusion: Array  # true class by predicted class, in the order of `classes`
    classes: tuple[str, ...]
    people: dict[str, int]
    brier_score: float
    baselines: dict[str, Baseline]
    flags: tuple[Flag, ...]
    counts: RowCounts
    label: str
    covariates: tuple[str, ...]
    features: tuple[str, ...]
    holdout: str | None
    method: Method
    folds: tuple[FoldSummary, ...]
    importance: tuple[Importance, ...]  # the most important first
    calibration: dict[str, metrics.Reliability]
    roc: dict[str, metrics.Roc]
    permutation_people: int
    permutation_aucs: Array
    notice: str = NOTICE

    def save(self, folder: str | Path) -> None:
        """Write `evaluation.json` in the directory `folder`."""
        EVALUATION_FORMAT.write(Path(folder) / EVALUATION_FILE, self)

    def columns(self) -> dict[str, list[str] | list[float]]:
        """Return a row for the classifier, and one for each baseline."""
        rows: list[Evaluation | Baseline] = [self, *self.baselines.values()]
        return {
            "method": ["nearest_neighbours", *self.baselines],
            "auc": [round(row.auc, 3) for row in rows],
            "auc_low": [round(row.auc_interval[0], 3) for row in rows],
            "auc_high": [round(row.auc_interval[1], 3) for row in rows],
            "balanced_accuracy": [round(row.balanced_accuracy, 3) for row in rows],
        }


EVALUATION_FORMAT = DocumentFormat(
    kind="evaluation",
    content_type=Evaluation,
    remedy="Give a file written by `segment evaluate`.",
    allow_nan=True,
)


def load_evaluation(path: str | Path) -> Evaluation:
    """Read an `evaluation.json` of this or an earlier release."""
    return EVALUATION_FORMAT.read(path)


def evaluate(
    path: TableSource,
    selection: Selection,
    method: Method | None = None,
    *,
    holdout: str | None = None,
    permutations: int = PERMUTATIONS,
    progress: Callable[[range], Iterable[int]] = iter,
) -> Evaluation:
    """Cross-validate every step of `train`, with a permutation test and baselines.

    Parameters
    ----------
    path
        A table's file, or a DataFrame.
    selection
        `selection.label` names the column of classes.
    method
        By default `Method()`.
    holdout
        A column, such as the site, each value of which is a test fold.
    permutations
        The number of label permutations; 0 omits the test.
    progress
        Wraps the range of permutations, as a progress bar does.
    """
    method, label = method or Method(), str(selection.label)
    study = read_labelled_study(path, selection, method, holdout)
    fold_index = assign_outer_folds(study, holdout, method.seed)
    labels, names = _get_labels(study), study.class_names
    is_sampled = sample_participants(
        fold_index * len(names) + study.classes,
        study.participant_index,
        MAX_RESAMPLED_PARTICIPANTS,
        np.random.default_rng(method.seed),
    )
    sample = study.select_rows(is_sampled)
    resampled = build_cross_validation(sample, fold_index[is_sampled], method)
    pending_aucs = start_permutations(resampled, _get_labels(sample), permutations)

    validation = (
        resampled if is_sampled.all() else build_cross_validation(study, fold_index, method)
    )
    classifiers = validation.fit_classifiers(labels)
    p = validation.predict_probabilities(classifiers)
    baselines = predict_baselines(study, fold_index, validation, method)
    importance = _compute_importance(study, validation, classifiers, is_sampled, method)

    steps = zip(progress(range(permutations)), pending_aucs, strict=True)
    null_aucs, permutation_p = np.array([auc for _, auc in steps]), np.nan
    if permutations:
        observed = resampled.compute_auc(_get_labels(sample))
        permutation_p = float((1 + np.sum(null_aucs >= observed - 1e-12)) / (1 + permutations))

    weights = 1 / np.bincount(labels)[labels] if method.priors == "equal" else np.ones(len(labels))
    fold_names = np.unique(study.variables[holdout] if holdout else fold_index + 1).tolist()
    return Evaluation(
        auc=metrics.compute_auc(labels, p),
        auc_interval=metrics.compute_auc_interval(labels, p),
        balanced_accuracy=float(balanced_accuracy_score(labels, p.argmax(axis=1))),
        permutation_p=permutation_p,
        confusion=confusion_matrix(labels, p.argmax(axis=1)),
        classes=names,
        people=study.count_participants(),
        brier_score=float(brier_score_loss(labels, p, sample_weight=weights, scale_by_half=True)),
        baselines={name: _score_baseline(study, p, *pair) for name, pair in baselines.items()},
        flags=flag_classifier_input(study, label),
        counts=study.counts,
        label=label,
        covariates=tuple(selection.covariates),
        features=study.features,
        holdout=holdout,
        method=method,
        folds=tuple(
            _summarize_fold(str(name), labels[tested], p[tested], classifier)
            for name, tested, classifier in zip(
                fold_names, validation.list_test_participants(), classifiers, strict=True
            )
        ),
        importance=importance,
        calibration={
            name: metrics.compute_reliability(labels == k, p[:, k], weights)
            for k, name in enumerate(names)
        },
        roc=_compute_rocs(study, p),
        permutation_people=sum(sample.count_participants().values()),
        permutation_aucs=null_aucs,
    )


def _get_labels(study: Study) -> Array:
    """Return each participant's class."""
    return study.classes[find_first_rows(study.participant_index)]


def _compute_rocs(study: Study, p: Array) -> dict[str, metrics.Roc]:
    labels = _get_labels(study)
    return {n: metrics.compute_roc(labels == k, p[:, k]) for k, n in enumerate(study.class_names)}


def _score_baseline(study: Study, classifier_p: Array, inputs: str, p: Array) -> Baseline:
    labels = _get_labels(study)
    auc = metrics.compute_auc(labels, p)
    return Baseline(
        description=f"Logistic regression on {inputs}",
        auc=auc,
        auc_interval=metrics.compute_auc_interval(labels, p),
        balanced_accuracy=float(balanced_accuracy_score(labels, p.argmax(axis=1))),
        confusion=confusion_matrix(labels, p.argmax(axis=1)),
        roc=_compute_rocs(study, p),
        auc_gain=metrics.compute_auc(labels, classifier_p) - auc,
        auc_gain_interval=metrics.compute_auc_gain_interval(labels, classifier_p, p),
    )


def _summarize_fold(name: str, labels: Array, p: Array, fitted: KernelClassifier) -> FoldSummary:
    auc = metrics.compute_auc(labels, p) if len(np.unique(labels)) == p.shape[1] else np.nan
    space = fitted.space
    return FoldSummary(name, len(labels), auc, space.name, space.shrinkage, fitted.width)


def _compute_importance(
    study: Study,
    validation: CrossValidation,
    classifiers: Sequence[KernelClassifier],
    is_sampled: Array,
    method: Method,
) -> tuple[Importance, ...]:
    rng = np.random.default_rng([method.seed, 2])
    sampled = np.unique(study.participant_index[is_sampled])
    rows = validation.pool([fold.test_rows for fold in validation.folds])[sampled]
    labels = _get_labels(study)[sampled]
    tested = [participants[sampled] for participants in validation.list_test_participants()]

    def compute_auc(permuted_column: int | None) -> float:
        permuted, p = rows.copy(), np.empty((len(rows), len(study.class_names)))
        if permuted_column is not None:
            permuted[:, permuted_column] = rng.permutation(rows[:, permuted_column])
        for is_tested, classifier in zip(tested, classifiers, strict=True):
            if is_tested.any():
                p[is_tested] = classifier.predict_probabilities(permuted[is_tested])
        return metrics.compute_auc(labels, p)

    adjusted, _ = fit_adjustment(study, method).adjust_study(study)
    sample = Sample(adjusted, study.classes, compute_row_weights(study.participant_index))
    means = sample.compute_class_means()
    sd = np.sqrt(sample.compute_within_covariance().diagonal()) + 1e-9
    means = (means - means.mean(axis=0)) / sd
    unpermuted_auc = compute_auc(None)
    importances = [
        Importance(
            feature,
            unpermuted_auc
            - float(np.mean([compute_auc(index) for _ in range(IMPORTANCE_REPEATS)])),
            dict(zip(study.class_names, means[:, index].tolist(), strict=True)),
        )
        for index, feature in enumerate(study.features)
    ]
    return tuple(sorted(importances, key=lambda importance: -importance.auc_drop))
