"""Train a classifier on one table, store it, and apply it to another table or to one result."""

import os
import re
from collections import Counter
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
lazy import pandas as pd

from segment.analysis import values as cells
from segment.analysis.columns import ICV, PARTICIPANT, parse_feature, read_header
from segment.analysis.features import (
    Adjustment,
    Method,
    build_training_set,
    fit_adjustment,
    flag_classifier_input,
    read_labelled_study,
)
from segment.analysis.kernel import (
    KernelClassifier,
    Sample,
    Space,
    compute_metrics,
    fit_kernel_classifier,
    iterate_similarities,
    select_neighbours,
    split_search_folds,
)
from segment.analysis.participants import compute_row_weights
from segment.analysis.protocol import PROTOCOL_COLUMNS, get_protocol_label
from segment.analysis.study import NOTICE, RowCounts, Selection, format_list
from segment.analysis.tabular import Tabular
from segment.analysis.validity import find_invalidated
from segment.errors import Flag, InputError
from segment.image.volume import Array
from segment.io.columns import flatten_result, get_error_column
from segment.io.documents import DocumentFormat, JsonObject
from segment.io.tables import TableSource, read_table, write_tsv
from segment.results import Result
lazy from segment.io.results import read_result

ID_COLUMNS = ("scan_id", PARTICIPANT, "session_id", "run")
# Outliers are found with all directions weighted equally, whichever space separates the classes.
OUTLIER_SPACE = Space("whitened", shrinkage=0.1)
# An outlier is this much further from its nearest neighbour than 99% of held-out training rows
# are. With the margin, under 1% of ordinary rows are outliers even with 40 training participants.
OUTLIER_QUANTILE, OUTLIER_MARGIN = 0.99, 1.2


class Model(msgspec.Struct, frozen=True, eq=False):
    """A trained classifier. `classifier.training` holds the adjusted training rows."""

    label: str
    classes: tuple[str, ...]
    people: dict[str, int]
    counts: RowCounts
    flags: tuple[Flag, ...]
    adjustment: Adjustment
    classifier: KernelClassifier = msgspec.field(name="rule")
    outlier_distance: float
    participant_ids: tuple[str, ...] | None  # of the training rows, only if requested
    protocol: dict[str, tuple[str, ...]]  # the training rows' values of PROTOCOL_COLUMNS
    keep_flags: tuple[str, ...] = ()
    notice: str = NOTICE

    def save(self, path: str | Path) -> None:
        """Write the model as JSON."""
        MODEL_FORMAT.write(path, self)


def _add_protocol(document: JsonObject) -> JsonObject:
    """Version 1 has no protocols, but the release that trained it measured its scans."""
    return document | {"protocol": {"version": [document["version"]]}}


MODEL_FORMAT = DocumentFormat(
    kind="model",
    content_type=Model,
    remedy="Give a file written by `segment train`.",
    migrations={1: _add_protocol},
)


class Predictions(Tabular, frozen=True, eq=False):
    """One row for each input row. A row that cannot be classified has NaN, and a note."""

    ids: dict[str, list[str]]
    classes: tuple[str, ...]
    probabilities: Array  # (row_count, class_count)
    outlier: Array
    nearest: list[str | None] | None  # the nearest training participant, if the model has IDs
    notes: list[str]

    @property
    def classified(self) -> Array:
        return ~np.isnan(self.probabilities[:, 0])

    def columns(self) -> dict[str, Any]:
        names = [re.sub(r"\W+", "_", name) for name in self.classes]
        names = names if len(set(names)) == len(names) else list(self.classes)
        predicted = np.array(self.classes, dtype=object)[self.probabilities.argmax(axis=1)]
        return {
            **self.ids,
            "predicted": np.where(self.classified, predicted, np.nan),
            **{f"p_{name}": p for name, p in zip(names, self.probabilities.T, strict=True)},
            "outlier": np.where(self.classified, self.outlier.astype(object), np.nan),
            **({} if self.nearest is None else {"nearest_participant": self.nearest}),
            "note": self.notes,
        }

    def describe(self) -> str:
        """Return the numbers of classified rows and outliers, and the commonest notes."""
        notes = Counter(filter(None, self.notes)).most_common(5)
        return (
            f"Classified {self.classified.sum()} of {len(self.notes)} rows; "
            f"{self.outlier.sum()} are outliers, far from all training rows."
        ) + "".join(f"\n{count} with the note: {note}." for note, count in notes)

    def save(self, path: str | Path) -> None:
        """Write the predictions as TSV."""
        write_tsv(path, self.columns())


def train(
    path: TableSource, selection: Selection, method: Method | None = None, *, keep_ids: bool = False
) -> Model:
    """Fit a classifier to a table. `evaluate`, with the same arguments, estimates its accuracy.

    Parameters
    ----------
    path
        A table's file, or a DataFrame.
    selection
        `selection.label` names the column of classes.
    method
        By default `Method()`.
    keep_ids
        Whether the model stores the `participant_id` of each training row.
    """
    method, label = method or Method(), str(selection.label)
    study = read_labelled_study(path, selection, method)
    study = study.select_rows(np.lexsort(study.values.T))  # the table's order identifies rows
    classes, index = study.classes, study.participant_index
    adjustment = fit_adjustment(study, method)
    training = build_training_set(study, adjustment)
    sample = Sample(training.rows, classes, compute_row_weights(index))
    distances = [
        _find_nearest(sample.rows[test], sample.select_rows(reference))[1]
        for reference, test in split_search_folds(classes, index, method.seed)
    ]
    ids = study.participant_ids[select_neighbours(classes, index, method.seed)]
    return Model(
        label=label,
        classes=study.class_names,
        people=study.count_participants(),
        counts=study.counts,
        flags=flag_classifier_input(study, label),
        adjustment=adjustment,
        classifier=fit_kernel_classifier(training, classes, priors=method.priors, seed=method.seed),
        outlier_distance=OUTLIER_MARGIN
        * float(np.quantile(np.hstack(distances), OUTLIER_QUANTILE)),
        participant_ids=tuple(ids.tolist()) if keep_ids else None,
        protocol=study.list_protocols(),
        keep_flags=tuple(selection.keep_flags),
    )


def load_model(path: str | Path) -> Model:
    """Read a model that this or an earlier release stored."""
    return MODEL_FORMAT.read(path, _validate_model)


def classify(
    model: Model,
    path: TableSource | Result,
    covariates: Mapping[str, float | str] | None = None,
    *,
    sheet: str | None = None,
) -> Predictions:
    """Classify each row of a table, or one result.

    Parameters
    ----------
    model
        From `train` or `load_model`.
    path
        A table's file or a DataFrame; or a measurement, its JSON file or its directory.
    covariates
        For one result: the participant's value of each of the model's covariates.
    sheet
        The sheet of a workbook.
    """
    table = _read_rows(model, path, covariates or {}, sheet)
    notes, values, variables = _read_inputs(model, table)
    indices = np.flatnonzero(notes == "")
    probabilities = np.full((len(table), len(model.classes)), np.nan)
    outlier, nearest = np.zeros(len(table), dtype=bool), np.full(len(table), None)
    if len(indices):
        measured = table.iloc[indices]
        notes[indices] = _note_differences(model, measured, variables)
        se = cells.read_errors(measured, model.adjustment.features)
        rows, se = model.adjustment.adjust_values(values, se, variables)
        probabilities[indices] = model.classifier.predict_probabilities(rows, se)
        neighbour, distance = _find_nearest(rows, model.classifier.training)
        outlier[indices] = distance > model.outlier_distance
        if model.participant_ids:
            nearest[indices] = np.array(model.participant_ids, dtype=object)[neighbour]
    return Predictions(
        ids={name: table[name].tolist() for name in ID_COLUMNS if name in table},
        classes=model.classes,
        probabilities=probabilities,
        outlier=outlier,
        nearest=nearest.tolist() if model.participant_ids else None,
        notes=[note.removesuffix("; ") for note in notes],
    )


def _read_rows(
    model: Model, source: TableSource | Result, given: Mapping[str, float | str], sheet: str | None
) -> pd.DataFrame:
    """Read the columns that the model needs from a table, or build them from one result."""
    adjustment, features = model.adjustment, model.adjustment.features
    variables = [term.name for term in adjustment.terms]
    variables += [adjustment.combat.column] if adjustment.combat else []
    name = None
    if isinstance(source, str | os.PathLike) and (
        Path(source).is_dir() or Path(source).suffix.lower() == ".json"
    ):
        source = read_result(Path(source))
    if isinstance(source, Result):
        name, source = f"The result {source.name}", _tabulate_result(source, variables, given)
    elif given:
        raise InputError("--age, --sex and --covariate are for one result. A table has its own.")
    header = read_header(source, sheet)
    available = {*header.measurements, *header.derived, *header.others}
    if absent := [feature for feature in features if feature not in available]:
        raise InputError(
            f"{name or header.source} lacks {len(absent)} of the model's {len(features)} features: "
            f"{format_list(absent, 4)}. Measure the scans as the training scans were measured, or "
            "train with --features that both have."
        )
    optional = [*ID_COLUMNS, "status", "flags", ICV, *PROTOCOL_COLUMNS, *features]
    optional += map(get_error_column, features)
    optional += [
        f.volume_column for f in map(parse_feature, features) if f.measure == "percent_icv"
    ]
    table = read_table(source, [PARTICIPANT, *variables], optional, keep_others=False, sheet=sheet)
    table.attrs["path"] = name or header.source
    return table


def _tabulate_result(
    result: Result, variables: list[str], given: Mapping[str, float | str]
) -> pd.DataFrame:
    row = {
        "scan_id": result.name,
        PARTICIPANT: result.name,
        "flags": ",".join(flag.code for flag in result.flags),
        "protocol": get_protocol_label(result),
        "version": result.version,
        **flatten_result(result),
        **{name.lower(): value for name, value in given.items()},
    }
    for name in variables:
        if name.lower() not in row:
            raise InputError(
                f"The model needs the participant's {name}. Give it as --covariate {name}=VALUE."
            )
    return pd.DataFrame([row])


def _read_inputs(model: Model, table: pd.DataFrame) -> tuple[Array, Array, dict[str, Array]]:
    """Return why each row cannot be classified, then the features and variables of the others."""
    features, terms = model.adjustment.features, model.adjustment.terms
    notes = np.full(len(table), "", dtype=object)
    for status in ("failed", "excluded"):
        notes[cells.has_status(table, status)] = f"{status}; "
    is_measured = notes == ""
    flags = np.where(is_measured, cells.read_text(table, "flags"), "")
    names = [*features, *(term.name for term in terms)]
    is_invalidated, rows_by_code = find_invalidated(flags, names, model.keep_flags)
    for code, rows in rows_by_code.items():
        notes[rows] += f"the flag {code} invalidates the model's inputs; "
    is_measured &= ~is_invalidated.any(axis=1)

    measured = table[is_measured]
    values = cells.read_features(measured, features, is_invalidated[is_measured])
    variables = {
        term.name: (
            cells.read_covariate(measured, term.name, is_categorical=True)
            if term.levels
            else cells.read_numbers(measured, term.name)
        )
        for term in terms
    }
    if combat := model.adjustment.combat:
        variables[combat.column] = cells.read_categories(measured, combat.column)
    is_complete = np.ones(len(measured), dtype=bool)
    indices = np.flatnonzero(is_measured)
    for name, column in (dict(zip(features, values.T, strict=True)) | variables).items():
        notes[indices[is_complete & cells.is_absent(column)]] = f"{name} is missing; "
        is_complete &= ~cells.is_absent(column)
    return notes, values[is_complete], {n: column[is_complete] for n, column in variables.items()}


def _note_differences(model: Model, table: pd.DataFrame, variables: Mapping[str, Array]) -> Array:
    """Note in each row the protocols and covariates that the training data did not have."""
    notes = np.full(len(table), "", dtype=object)
    levels = {name: (cells.read_text(table, name), known) for name, known in model.protocol.items()}
    if combat := model.adjustment.combat:
        levels[combat.column] = variables[combat.column], combat.batches
    for name, (values, known) in levels.items():
        is_unknown = ~np.isin(values, ["", *known])
        notes[is_unknown] += f"{name} differs from the training data ({format_list(known, 3)}); "
    for term in model.adjustment.terms:
        is_outside = term.is_outside(variables[term.name])
        notes[is_outside] += f"{term.name} is outside the training data ({term.describe()}); "
    return notes


def _find_nearest(rows: Array, reference: Sample) -> tuple[Array, Array]:
    """Return the index of each row's nearest reference row, and the distance to it."""
    metrics = compute_metrics([OUTLIER_SPACE], reference.compute_within_covariance(), None)
    blocks = iterate_similarities(rows, reference.rows, metrics)
    index = np.concatenate([block[0].argmax(axis=1) for block in blocks])
    return index, np.linalg.norm((rows - reference.rows[index]) @ metrics[0], axis=1)


def _validate_model(model: Model) -> None:
    """Classify a dummy row, which raises an error if the stored arrays are inconsistent."""
    adjustment = model.adjustment
    row = np.zeros((1, len(adjustment.features)))
    variables = {term.name: np.array([term.get_average()]) for term in adjustment.terms}
    if adjustment.combat:
        variables[adjustment.combat.column] = np.array(adjustment.combat.batches[:1])
    probabilities = model.classifier.predict_probabilities(
        *adjustment.adjust_values(row, row, variables)
    )
    probabilities.reshape(len(model.classes))
    if model.participant_ids:
        np.reshape(model.participant_ids, len(model.classifier.training.rows))
