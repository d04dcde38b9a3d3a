"""A cohort table with its site or scanner effects removed by ComBat."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
lazy import pandas as pd

from segment.analysis.columns import match_patterns, parse_feature, read_header
from segment.analysis.combat import fit_combat, validate_batches
from segment.analysis.confounding import MIN_COVARIATE_STRENGTH, measure_association
from segment.analysis.covariates import fit_design
from segment.analysis.regression import compute_basis
from segment.analysis.significance import ALPHA
from segment.analysis.study import (
    HARMONIZED,
    Roles,
    RowCounts,
    Selection,
    Study,
    build_study,
    read_study_table,
)
from segment.analysis.tabular import Tabular
from segment.analysis.values import get_limits, read_text
from segment.errors import Flag, InputError
from segment.image.volume import Array
from segment.io.tables import TableSource, read_table, write_tsv

# Columns of these names are checked against the batch even if the user does not name them.
LABEL_NAMES = ("diagnosis", "dx", "group", "label", "class", "arm", "condition")


class HarmonizedTable(Tabular, frozen=True, eq=False):
    """The input's rows and columns, with the features adjusted and the column `harmonized`."""

    table: dict[str, Any]
    features: tuple[str, ...]
    counts: RowCounts
    flags: tuple[Flag, ...]

    def columns(self) -> Mapping[str, Any]:
        return self.table

    def save(self, path: str | Path) -> None:
        """Write the table as TSV."""
        write_tsv(path, self.table)


def harmonize(path: TableSource, batch: str, selection: Selection | None = None) -> HarmonizedTable:
    """Remove each batch's effect on the mean and variance of every measurement.

    Parameters
    ----------
    path
        A table's file, or a DataFrame.
    batch
        The column of sites, scanners or protocols.
    selection
        The effects of its covariates and label are preserved. By default the features are all
        measurements. A value that cannot be adjusted becomes NaN, so that none stays unadjusted.

    Raises
    ------
    InputError
        If a batch has fewer than five participants, or coincides with the label or a covariate.
    """
    selection = selection or Selection()
    if label := selection.label:
        selection = replace(
            selection,
            label=None,
            covariates=list(dict.fromkeys([*selection.covariates, label])),
            categorical=[*selection.categorical, label],
        )
    preserved = [name.lower() for name in selection.covariates]
    if batch.lower() in preserved:
        raise InputError(f"{batch} is the batch, so it cannot also be a covariate or the label.")
    header = read_header(path, selection.sheet)
    features = [name for name in header.measurements if name not in preserved]
    if selection.features or not features:
        features = match_patterns(header, selection.features or "*_fraction", preserved)
    roles = Roles(categories=[batch])
    table = read_study_table(path, selection, features, roles, keep_others=True)
    if HARMONIZED in table:
        raise InputError(f"{header.source} is already harmonized. Give the original table.")
    study = build_study(table, selection, features, roles)
    design = fit_design(study.covariates, study.participant_index).mean
    validate_batches(study, batch, design)
    flags = _check_confounding(table, study, batch)

    combat = fit_combat(study, study.values, design, batch)
    adjusted = combat.remove_batch_effects(study.values, design, study.variables[batch])
    limited = adjusted.clip(*np.transpose([get_limits(parse_feature(name)) for name in features]))
    if count := np.count_nonzero(np.abs(limited - adjusted) > 1e-9):
        message = f"{count} adjusted values, such as negative volumes, were set to their limit."
        flags.append(Flag("values_clipped", message))
    values = np.full((len(table), len(features)), np.nan, order="F")
    values[table.index.get_indexer(study.lines)] = limited

    # The reader respells the columns that it was asked for; the output keeps the user's spelling.
    original = read_table(path, ["participant_id"], max_rows=1, sheet=selection.sheet)
    titles = {title.lower(): title for title in original}
    columns = {title: table[title].to_numpy() for title in table}
    columns |= dict(zip(features, values.T, strict=True))
    columns = {titles.get(title.lower(), title): column for title, column in columns.items()}
    if isinstance(path, pd.DataFrame):
        unchanged = (n for n in columns if n in path and n.lower() not in features)
        columns |= {name: path[name].to_numpy() for name in unchanged}
    columns[HARMONIZED] = np.full(len(table), batch)
    return HarmonizedTable(columns, tuple(features), study.counts, tuple(flags))


def _check_confounding(table: pd.DataFrame, study: Study, batch: str) -> list[Flag]:
    """Raise InputError if the batch determines a covariate or label; flag an association."""
    batches, flags = study.variables[batch], []
    rows = table.index.get_indexer(study.lines)
    unnamed = {
        name: read_text(table, name)[rows]
        for name in table
        if name.lower() in LABEL_NAMES and name not in (batch, *study.covariates)
    }
    for name, values in (study.covariates | unnamed).items():
        known = values != "" if name in unnamed else slice(None)
        if len(np.unique(values[known])) < 2:
            continue
        if _is_determined(values[known], batches[known]):
            raise InputError(
                f"{study.source}: {batch} coincides with {name}, so their effects cannot be told "
                f"apart, and removing one would remove the other. Each value of {name} needs a "
                f"{batch} in common with another."
            )
        strength, p = measure_association(
            batches[known], values[known], study.participant_index[known]
        )
        if p < ALPHA and strength >= MIN_COVARIATE_STRENGTH:
            consequence = (
                f"Part of its effect is removed; add --covariates {name} to preserve it."
                if name in unnamed
                else f"Later tests of it give p values that are too small, unless they also have "
                f"{batch} as a covariate."
            )
            message = (
                f"{name} differs with {batch} (association {strength:.2f} of 1). {consequence}"
            )
            flags.append(Flag("confounded", message))
    return flags


def _is_determined(values: Array, batches: Array) -> bool:
    """Whether some contrast of `values` is also a contrast of `batches`."""
    indicators = batches[:, None] == np.unique(batches)
    if values.dtype.kind == "f":
        columns = ((values - values.mean()) / values.std())[:, None]
    else:
        columns = values[:, None] == np.unique(values)[1:]
    joint = np.hstack([indicators, columns]).astype(float)
    return compute_basis(joint).shape[1] < joint.shape[1]
