"""The outer folds of an evaluation, and the baseline methods on the same folds."""

from collections.abc import Sequence
from copy import replace

import numpy as np
from threadpoolctl import threadpool_limits
lazy from sklearn.linear_model import LogisticRegressionCV

from segment.analysis.columns import get_full_scale, parse_feature
from segment.analysis.covariates import build_design, fit_terms
from segment.analysis.features import (
    Method,
    build_training_set,
    compute_region_sizes,
    fit_adjustment,
)
from segment.analysis.kernel import split_search_folds
from segment.analysis.participants import (
    assign_stratified_folds,
    compute_row_weights,
    encode_values,
)
from segment.analysis.permutation import CrossValidation, Fold
from segment.analysis.study import WHOLE_CSF, Study
from segment.errors import InputError
from segment.image.volume import Array

OUTER_FOLD_COUNT = 5
MIN_TRAINING_CLASS_SIZE = 3  # participants, when a site is held out
PENALTIES = (100.0, 10.0, 1.0, 0.1)  # logistic regression's alpha, on standardised features


def assign_outer_folds(study: Study, holdout: str | None, seed: int) -> Array:
    """Return each row's fold: stratified by class, or one fold for each value of `holdout`."""
    if holdout is None:
        rng = np.random.default_rng(seed)
        return assign_stratified_folds(
            study.classes, study.participant_index, OUTER_FOLD_COUNT, rng
        )
    sites = study.variables[holdout]
    names = np.unique(sites).tolist()
    if len(names) < 2:
        raise InputError(
            f"{study.source}: {holdout} is {names[0]!r} throughout, so none can be held out."
        )
    for site in names:
        for name, count in study.select_rows(sites != site).count_participants().items():
            if count < MIN_TRAINING_CLASS_SIZE:
                raise InputError(
                    f"{study.source}: without {holdout} {site!r}, class {name!r} has {count} "
                    f"participants to train on, and needs {MIN_TRAINING_CLASS_SIZE}. The class is "
                    f"confounded with {holdout}, so it cannot be tested on an unseen one."
                )
    return encode_values(sites)


def build_cross_validation(study: Study, fold_index: Array, method: Method) -> CrossValidation:
    """Fit the adjustment to the training rows of each fold, and apply it to all rows."""
    folds = []
    for number in np.unique(fold_index):
        is_test = fold_index == number
        training = study.select_rows(~is_test)
        adjustment = fit_adjustment(training, method)
        test = adjustment.adjust_study(study.select_rows(is_test))
        folds.append(Fold(is_test, build_training_set(training, adjustment), *test))
    return CrossValidation(folds, study.participant_index, method.priors, method.seed)


def predict_baselines(
    study: Study, fold_index: Array, validation: CrossValidation, method: Method
) -> dict[str, tuple[str, Array]]:
    """Run logistic regression on the folds of `validation`, with simpler inputs.

    Returns
    -------
    dict
        By name: a description of the inputs, and each participant's held-out probabilities.
    """

    def predict(folds: Sequence[Fold]) -> Array:
        return validation.pool([_predict_logistic(f, study.classes, method) for f in folds])

    description, total = _build_total_study(study)
    total_folds = build_cross_validation(total, fold_index, method).folds
    baselines = {
        "logistic_regression": ("the same features", predict(validation.folds)),
        "total_csf": (f"{description} alone", predict(total_folds)),
    }
    if study.covariates:
        folds = [_build_covariate_fold(study, fold) for fold in validation.folds]
        baselines["covariates"] = f"{', '.join(study.covariates)} alone", predict(folds)
    return baselines


def _build_total_study(study: Study) -> tuple[str, Study]:
    """Reduce a study to one feature: the CSF fraction of the ICV, or else the features' mean."""
    description, name, values = "the CSF fraction of the ICV", WHOLE_CSF, study.whole_csf
    if np.isnan(values).any():
        description = "the mean of the features"
        scaled = study.values / get_full_scale(study.features)
        values = np.average(scaled, axis=1, weights=compute_region_sizes(study))
        if not all(parse_feature(feature).is_proportion for feature in study.features):
            name = "mean"
    unknown = np.full((len(values), 1), np.nan)
    return description, replace(
        study, features=(name,), values=values[:, None], se=unknown, region_ml=unknown
    )


def _build_covariate_fold(study: Study, fold: Fold) -> Fold:
    covariates = {name: values[~fold.is_test] for name, values in study.covariates.items()}
    terms = fit_terms(covariates, fold.training.participant_index)
    rows = build_design(terms, study.covariates, len(study.values)).mean[:, 1:]
    training = replace(fold.training, rows=rows[~fold.is_test])
    return replace(fold, training=training, test_rows=rows[fold.is_test])


def _predict_logistic(fold: Fold, classes: Array, method: Method) -> Array:
    """Choose the penalty on the folds of the classifier's search, and predict the test rows."""
    rows, participant_index = fold.training.rows, fold.training.participant_index
    classes, weights = classes[~fold.is_test], compute_row_weights(participant_index)
    mean = np.average(rows, axis=0, weights=weights)
    sd = np.sqrt(np.average((rows - mean) ** 2, axis=0, weights=weights)) + 1e-9
    if method.priors == "equal":
        class_sizes = np.bincount(classes, weights)
        weights = weights * class_sizes.mean() / class_sizes[classes]
    model = LogisticRegressionCV(
        alphas=PENALTIES,
        cv=split_search_folds(classes, participant_index, method.seed),
        scoring=_score_log_likelihood,
        max_iter=1000,
    )
    with threadpool_limits(1):  # idle threads would spin on the cores of the permutation test
        model.fit((rows - mean) / sd, classes, sample_weight=weights)
    return model.predict_proba((fold.test_rows - mean) / sd)


def _score_log_likelihood(
    model: LogisticRegressionCV, rows: Array, classes: Array, sample_weight: Array
) -> float:
    """As "neg_log_loss", but a fold may lack a class."""
    p = model.predict_proba(rows)[np.arange(len(rows)), classes.astype(int)]
    return float(sample_weight @ np.log(p + 1e-12))
