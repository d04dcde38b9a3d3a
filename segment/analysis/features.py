"""From a table's measurements to the classifier's inputs: transformed and adjusted."""

from collections.abc import Mapping
from dataclasses import dataclass

import msgspec
import numpy as np

from segment.analysis.columns import (
    get_full_scale,
    parse_feature,
    read_header,
    select_classifier_features,
)
from segment.analysis.combat import Combat, fit_combat, validate_batches
from segment.analysis.confounding import (
    flag_covariate_confounding,
    flag_harmonized_input,
    flag_protocol_confounding,
    measure_association,
)
from segment.analysis.covariates import (
    LocationScaleModel,
    Term,
    build_design,
    fit_design,
    fit_location_scale,
    fit_terms,
)
from segment.analysis.kernel import TrainingSet, compute_typical_se
from segment.analysis.study import Roles, Selection, Study, read_study, validate_class_sizes
from segment.errors import Flag, InputError
from segment.image.volume import Array
from segment.io.tables import TableSource
from segment.stats.transforms import get_transform

MIN_CLASS_SIZE = 5  # participants: one for each fold of a cross-validation


@dataclass(frozen=True)
class Method:
    """The options that `evaluate` and `train` share.

    Parameters
    ----------
    transform
        "arcsine" or "sqrt": the variance-stabilising transform of proportions.
    priors
        "equal", or "observed" for the table's class frequencies.
    seed
        Seeds the folds.
    batch
        A column whose effects ComBat removes. It is fitted to training rows, without the label.
    """

    transform: str = "arcsine"
    priors: str = "equal"
    seed: int = 0
    batch: str | None = None


class Adjustment(msgspec.Struct, frozen=True, eq=False):
    """The transform, and the effects of batches and covariates as fitted without the label."""

    features: tuple[str, ...]
    transform: str
    terms: tuple[Term, ...]
    model: LocationScaleModel = msgspec.field(name="trend")
    combat: Combat | None = None

    def adjust_values(
        self, values: Array, se: Array, variables: Mapping[str, Array]
    ) -> tuple[Array, Array]:
        """Return the adjusted values and their standard errors.

        Parameters
        ----------
        values, se : (row_count, feature_count)
            In the table's units.
        variables
            The covariates and the batch, by column name.
        """
        design = build_design(self.terms, variables, len(values))
        values, se = _transform_proportions(self.features, self.transform, values, se)
        if self.combat:
            batches = variables[self.combat.column]
            values = self.combat.remove_batch_effects(values, design.mean, batches)
        return self.model.residualise(values, design), se / self.model.predict_relative_sd(design)

    def adjust_study(self, study: Study) -> tuple[Array, Array]:
        """Return `adjust_values` of a study's rows."""
        return self.adjust_values(study.values, study.se, study.variables | study.covariates)


def fit_adjustment(study: Study, method: Method) -> Adjustment:
    """Fit the removal of the batch, if any, and then of the covariates."""
    terms = fit_terms(study.covariates, study.participant_index)
    design = build_design(terms, study.covariates, len(study.values))
    values, _ = _transform_proportions(study.features, method.transform, study.values, study.se)
    combat = fit_combat(study, values, design.mean, method.batch) if method.batch else None
    if combat:
        values = combat.remove_batch_effects(values, design.mean, study.variables[combat.column])
    model = fit_location_scale(values, design, study.participant_index)
    return Adjustment(study.features, method.transform, terms, model, combat)


def build_training_set(study: Study, adjustment: Adjustment) -> TrainingSet:
    """Adjust a study's rows for `fit_kernel_classifier`."""
    rows, se = adjustment.adjust_study(study)
    typical_se, region_sizes = compute_typical_se(se), compute_region_sizes(study)
    return TrainingSet(rows, study.participant_index, typical_se, region_sizes)


def read_labelled_study(
    source: TableSource, selection: Selection, method: Method, holdout: str | None = None
) -> Study:
    """Read the rows of a table that a classifier can be trained on."""
    if not (label := selection.label):
        raise InputError("A classifier needs a label. Name the column that holds the classes.")
    if method.batch and method.batch in selection.covariates:
        raise InputError(f"{method.batch} is the batch, so it cannot also be a covariate.")
    header = read_header(source, selection.sheet)
    features = select_classifier_features(header, selection.features, selection.covariates)
    roles = Roles(
        categories=[name for name in (holdout, method.batch) if name],
        constant=[name for name in (label, holdout) if name],
        needs_complete_rows=True,
        needs_errors=True,
        needs_region_sizes=True,
    )
    study = read_study(source, selection, features, roles)
    validate_class_sizes(study, label, MIN_CLASS_SIZE)
    if not np.ptp(study.values, axis=0).any():
        raise InputError(f"{study.source}: the features are the same in every row. Choose others.")
    if method.batch:
        index = study.participant_index
        validate_batches(study, method.batch, fit_design(study.covariates, index).mean)
        strength, _ = measure_association(study.variables[method.batch], study.classes, index)
        if np.isclose(strength, 1):
            raise InputError(
                f"{study.source}: {method.batch} coincides with {label}, so removing its effects "
                "would remove the difference between the classes."
            )
    return study


def flag_classifier_input(study: Study, label: str) -> tuple[Flag, ...]:
    """Return the flags for confounded protocols and covariates, and for a harmonized table."""
    confounded = (
        "Removing it also removes part of the difference between the classes, and keeping it "
        "would let the classifier learn it instead. Matched groups avoid both."
    )
    harmonized = (
        "That used the test rows, and perhaps their labels, so accuracy is overstated and new "
        "scans are not comparable. Give the original table with --batch instead."
    )
    return (
        *flag_protocol_confounding(study, {label: study.classes}),
        *flag_harmonized_input(study, harmonized),
        *flag_covariate_confounding(study, label, confounded),
    )


def compute_region_sizes(study: Study) -> Array | None:
    """Return the median volume of each feature's region in ml, if the table gives them all."""
    has_size = (study.region_ml > 0).any(axis=0)
    return np.nanmedian(study.region_ml, axis=0) if has_size.all() else None


def _transform_proportions(
    features: tuple[str, ...], name: str, values: Array, se: Array
) -> tuple[Array, Array]:
    """Transform fractions and percentages of ICV. Volumes and indices are unchanged."""
    transform, scale = get_transform(name), get_full_scale(features)
    values, se = values / scale, se / scale
    columns = [parse_feature(feature).is_proportion for feature in features]
    se[:, columns] = transform.se(values[:, columns], se[:, columns])
    values[:, columns] = transform.values(values[:, columns])
    return values, se
