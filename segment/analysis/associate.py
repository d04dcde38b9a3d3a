"""The association of each feature with a continuous outcome, with covariates held equal."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import msgspec
import numpy as np

from segment.analysis.columns import parse_feature, read_header, select_features
from segment.analysis.confounding import flag_protocol_confounding
from segment.analysis.covariates import fit_design
from segment.analysis.participants import average_by_group
from segment.analysis.regression import Regression
from segment.analysis.significance import adjust_p_values
from segment.analysis.study import (
    NOTICE,
    Roles,
    RowCounts,
    Selection,
    Study,
    flag_features_without_result,
    read_study,
)
from segment.analysis.tabular import Tabular, tabulate_rows
from segment.errors import Flag, InputError
from segment.io.documents import DocumentFormat
from segment.io.tables import TableSource, write_tsv

ASSOCIATIONS_FILES = ("associations.tsv", "associations.json")
MIN_PARTICIPANTS = 8  # robust standard errors are unreliable with fewer


class Association(msgspec.Struct, frozen=True):
    """The regression of the outcome on one feature. NaN if it cannot be estimated."""

    feature: str  # the table's column
    region: str
    tissue: str | None
    measure: str
    unit: str  # of the feature
    n: int  # participants
    slope: float = np.nan  # the change in the outcome per `unit`
    slope_se: float = np.nan
    ci_low: float = np.nan
    ci_high: float = np.nan
    partial_r: float = np.nan  # the slope with both variables in residual SDs
    partial_r_low: float = np.nan  # the slope's interval, in the same unit
    partial_r_high: float = np.nan
    t: float = np.nan
    df: float = np.nan
    p: float = np.nan
    p_adjusted: float = np.nan


class Associations(Tabular, frozen=True):
    """Every feature against one outcome; p is adjusted over all of them."""

    outcome: str
    covariates: tuple[str, ...]
    counts: RowCounts
    flags: tuple[Flag, ...]
    associations: tuple[Association, ...]
    notice: str = NOTICE

    def columns(self) -> dict[str, list[Any]]:
        return tabulate_rows(self.associations)

    def save(self, directory: str | Path) -> None:
        """Write `associations.tsv` and `associations.json` in `directory`."""
        write_tsv(Path(directory) / ASSOCIATIONS_FILES[0], self.columns())
        ASSOCIATIONS_FORMAT.write(Path(directory) / ASSOCIATIONS_FILES[1], self)


ASSOCIATIONS_FORMAT = DocumentFormat(
    kind="associations",
    content_type=Associations,
    remedy="Give a file written by `segment associate`.",
    allow_nan=True,
)


def load_associations(path: str | Path) -> Associations:
    """Read an `associations.json`."""
    return ASSOCIATIONS_FORMAT.read(path)


def associate(path: TableSource, outcome: str, selection: Selection | None = None) -> Associations:
    """Regress an outcome on each feature and the covariates, with HC3 standard errors.

    Parameters
    ----------
    path
        A table's file, or a DataFrame. A participant's rows are averaged.
    outcome
        A numeric column, such as a test score.
    selection
        The covariates, features and rows. It has no label.

    Raises
    ------
    InputError
        If the outcome is not numeric, or no feature can be tested.
    """
    selection = selection or Selection()
    header = read_header(path, selection.sheet)
    features = select_features(header, selection.features, [outcome, *selection.covariates])
    study = read_study(path, selection, features, Roles(numbers=[outcome]))
    tested = {
        association.feature: association
        for part in study.split_by_missing_values()
        for association in _test_features(part, outcome)
    }
    if not tested:
        raise InputError(
            f"{study.source}: no feature can be tested against {outcome}. That needs "
            f"{MIN_PARTICIPANTS} participants, and values that vary once the covariates are held "
            f"equal. {study.counts.describe()}"
        )
    associations = [
        tested.get(name) or _build_association(name, len(set(study.participant_index[has_value])))
        for name, has_value in zip(features, ~np.isnan(study.values.T), strict=True)
    ]
    p_values = adjust_p_values(np.array([association.p for association in associations]))
    flags = flag_protocol_confounding(study, study.variables)
    return Associations(
        outcome=outcome,
        covariates=tuple(selection.covariates),
        counts=study.counts,
        flags=(*flags, *flag_features_without_result(features, list(tested))),
        associations=tuple(
            msgspec.structs.replace(association, p_adjusted=p)
            for association, p in zip(associations, p_values.tolist(), strict=True)
        ),
    )


def _build_association(name: str, count: int, *statistics: float) -> Association:
    feature = parse_feature(name)
    description = feature.region, feature.tissue, feature.measure, feature.unit
    return Association(name, *description, count, *map(float, statistics))


def _test_features(study: Study, outcome: str) -> Iterator[Association]:
    index = study.participant_index
    response = average_by_group(study.variables[outcome], index)
    if len(response) < MIN_PARTICIPANTS:
        return
    regression = Regression(average_by_group(fit_design(study.covariates, index).mean, index))
    response_sd = regression.residualise(response).std()
    for name, values in zip(study.features, average_by_group(study.values, index).T, strict=True):
        for estimate in regression.test_predictors(response, values[:, None], "HC3"):
            slopes = np.array([estimate.value, *estimate.interval])
            correlations = (slopes * regression.residualise(values).std() / response_sd).clip(-1, 1)
            yield _build_association(
                name,
                len(response),
                estimate.value,
                estimate.se,
                *estimate.interval,
                *correlations,
                estimate.t,
                estimate.df,
                estimate.p,
            )
