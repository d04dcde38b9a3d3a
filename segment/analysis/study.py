"""The usable rows of a cohort table as arrays, with counts of the rows that are left out."""

from collections.abc import Iterator, Mapping, Sequence
from copy import replace
from dataclasses import dataclass, field
from typing import Any

import msgspec
import numpy as np
lazy import pandas as pd

from segment.analysis import values as cells
from segment.analysis.columns import ICV, PARTICIPANT, get_full_scale, parse_feature
from segment.analysis.participants import encode_values, find_first_rows
from segment.analysis.protocol import PROTOCOL_COLUMNS
from segment.analysis.validity import INVALIDATING_FLAGS, find_invalidated
from segment.errors import Flag, InputError
from segment.image.volume import Array
from segment.io.columns import get_error_column
from segment.io.tables import TableSource, count_censored, describe_cell, read_table

NOTICE = "For research, not diagnosis."
WHOLE_CSF = "intracranial_csf_fraction"
HARMONIZED = "harmonized"  # the column that `harmonize` adds
ACQUISITION_COLUMNS = (*PROTOCOL_COLUMNS, "contrast", "mask_source", "site", "scanner")


@dataclass(frozen=True)
class Selection:
    """The columns and rows of a table that an analysis uses.

    Parameters
    ----------
    label
        The column of classes or groups.
    covariates
        Columns to adjust for.
    features
        Glob patterns for the measurement columns, separated by commas.
    categorical
        Covariates whose numbers name categories.
    where
        Only the rows with these values are used.
    sheet
        The sheet of a workbook.
    keep_flags
        Flag codes whose rows are used even for the measures that the flag invalidates.
    """

    label: str | None = None
    covariates: Sequence[str] = ()
    features: str | None = None
    categorical: Sequence[str] = ()
    where: Mapping[str, str] = field(default_factory=dict)
    sheet: str | None = None
    keep_flags: Sequence[str] = ()


class RowCounts(msgspec.Struct, frozen=True):
    """The rows of a table by outcome. A row that is left out is counted under one reason."""

    total: int
    used: int
    people: int
    flagged: int  # among the used rows
    left_out: dict[str, int]
    invalidated: dict[str, int] = {}  # by flag code: rows with a value that was left out
    censored_ages: int = 0

    def describe(self) -> str:
        """Return the counts as sentences."""
        reasons = [f"{n} {reason.replace('_', ' ')}" for reason, n in self.left_out.items() if n]
        sentences = [
            f"Used {self.used} of {self.total} rows, from {self.people} participants; "
            f"{self.flagged} flagged and kept. Left out: {', '.join(reasons) or 'none'}."
        ]
        sentences += [
            f"{count} rows with the flag {code} are left out of the measures that it invalidates "
            f"(--keep-flags {code} uses them)."
            for code, count in self.invalidated.items()
        ]
        if self.censored_ages:
            sentences.append(f"{self.censored_ages} ages such as 89+ were read as their number.")
        return " ".join(sentences)


@dataclass(frozen=True)
class Roles:
    """Further columns that an analysis needs, and how it treats the rows."""

    numbers: Sequence[str] = ()  # such as an outcome or a time
    categories: Sequence[str] = ()  # such as a batch
    constant: Sequence[str] = ()  # categories that each participant has one value of
    needs_complete_rows: bool = False  # whether a row that lacks any feature is left out
    needs_errors: bool = False
    needs_region_sizes: bool = False  # and the CSF fraction of the ICV, for the classifier
    allows_icv_twice: bool = False  # as a feature and as a covariate


@dataclass(frozen=True, eq=False)
class Study:
    """The usable rows. Every array has one row per scan."""

    source: str  # names the table in messages
    features: tuple[str, ...]
    values: Array  # (row_count, feature_count), in the table's units; NaN is missing
    se: Array  # as `values`; no columns unless Roles.needs_errors
    region_ml: Array  # as `values`; no columns unless Roles.needs_region_sizes
    whole_csf: Array  # the CSF fraction of the ICV
    lines: Array  # the rows' line numbers
    participant_ids: Array
    participant_index: Array
    class_names: tuple[str, ...]  # empty without a label
    classes: Array
    covariates: dict[str, Array]
    variables: dict[str, Array]  # the columns of Roles
    acquisition: dict[str, Array]  # those of ACQUISITION_COLUMNS and HARMONIZED that exist
    counts: RowCounts

    def select_rows(self, selection: Array) -> Study:
        """Return the study of some rows, with its participants renumbered."""
        arrays = ("values", "se", "region_ml", "whole_csf", "lines", "participant_ids", "classes")
        mappings = ("covariates", "variables", "acquisition")
        changes: dict[str, Any] = {name: getattr(self, name)[selection] for name in arrays}
        changes |= {
            name: {key: values[selection] for key, values in getattr(self, name).items()}
            for name in mappings
        }
        participant_index = encode_values(self.participant_index[selection])
        return replace(self, participant_index=participant_index, **changes)

    def leave_out(self, rows: Array, reason: str) -> Study:
        """Return the study without `rows`, which are counted under `reason`."""
        remaining = self.select_rows(~rows)
        counts = replace(
            self.counts,
            used=len(remaining.values),
            people=len(np.unique(remaining.participant_index)),
            left_out=self.counts.left_out | {reason: int(rows.sum())},
        )
        return replace(remaining, counts=counts)

    def count_participants(self) -> dict[str, int]:
        """Count the participants who have a row in each class."""
        return {
            name: len(np.unique(self.participant_index[self.classes == index]))
            for index, name in enumerate(self.class_names)
        }

    def split_by_missing_values(self) -> Iterator[Study]:
        """Yield studies without missing values, each of the features that share their rows."""
        for rows, columns in group_columns_by_missing_values(self.values):
            features = tuple(self.features[index] for index in columns)
            no_columns = self.values[:, :0]
            yield replace(
                self,
                features=features,
                values=self.values[:, columns],
                se=self.se[:, columns] if self.se.size else no_columns,
                region_ml=no_columns,
            ).select_rows(rows)

    def list_protocols(self) -> dict[str, tuple[str, ...]]:
        """Return the distinct values of each of PROTOCOL_COLUMNS that the table records."""
        return {
            name: levels
            for name in PROTOCOL_COLUMNS
            if (levels := tuple(filter(None, np.unique(self.acquisition.get(name, [])).tolist())))
        }


def group_columns_by_missing_values(values: Array) -> list[tuple[Array, list[int]]]:
    """Return each distinct, non-empty mask of the rows that have a value, with its columns."""
    groups: dict[bytes, tuple[Array, list[int]]] = {}
    for index, column in enumerate(values.T):
        if (rows := ~np.isnan(column)).any():
            groups.setdefault(rows.tobytes(), (rows, []))[1].append(index)
    return list(groups.values())


def read_study_table(
    source: TableSource,
    selection: Selection,
    features: Sequence[str],
    roles: Roles,
    *,
    keep_others: bool = False,
) -> pd.DataFrame:
    """Read the columns that `build_study` needs; with `keep_others`, every column."""
    _validate_roles(selection, features, roles)
    parsed = list(map(parse_feature, features))
    required = [selection.label, *selection.covariates, *selection.where]
    required += [*roles.numbers, *roles.categories]
    optional = ["status", "flags", ICV, HARMONIZED, *ACQUISITION_COLUMNS, *features]
    optional += [f.volume_column for f in parsed if f.measure == "percent_icv"]
    if roles.needs_errors:
        optional += map(get_error_column, features)
    if roles.needs_region_sizes:
        optional += [WHOLE_CSF, *(f.volume_column for f in parsed if f.is_proportion)]
    names = list(dict.fromkeys([PARTICIPANT, *filter(None, required)]))
    # A column such as "ICV_ml" or "Site" can have a role, and also be needed under its usual name.
    respelled = {n.lower(): n for n in names if n.lower() in optional and n.lower() not in names}
    optional = [name for name in optional if name not in respelled]
    table = read_table(source, names, optional, keep_others=keep_others, sheet=selection.sheet)
    if not keep_others:
        for name, spelling in respelled.items():
            table[name] = table[spelling]
    return table


def read_study(
    source: TableSource, selection: Selection, features: Sequence[str], roles: Roles
) -> Study:
    """Read a table, and return `build_study` of it."""
    table = read_study_table(source, selection, features, roles)
    return build_study(table, selection, features, roles)


def build_study(
    table: pd.DataFrame, selection: Selection, features: Sequence[str], roles: Roles
) -> Study:
    """Validate a table from `read_study_table`, and convert its usable rows to arrays.

    Raises
    ------
    InputError
        If a value is impossible, or no row is usable.
    """
    total, left_out = len(table), dict[str, int]()
    table = _select_rows(table, _count_left_out(_find_unselected(table, selection), left_out))
    ids = cells.read_text(table, PARTICIPANT)
    cells.raise_for_rows(table, PARTICIPANT, ids == "", "is missing. Give every row one.")

    label = [selection.label] if selection.label else []
    variables = {name: cells.read_categories(table, name) for name in (*label, *roles.categories)}
    variables |= {name: cells.read_numbers(table, name) for name in roles.numbers}
    categorical = (*selection.categorical, *roles.categories)
    measured = (*features, *selection.covariates, WHOLE_CSF)
    flags = cells.read_text(table, "flags")
    is_invalidated = find_invalidated(flags, measured, selection.keep_flags)[0]
    values = cells.read_features(
        table, features, is_invalidated, check_units=HARMONIZED not in table
    )
    covariates = {
        name: cells.read_numbers(table, name, is_invalidated[:, index])
        if is_invalidated[:, index].any()
        else cells.read_covariate(table, name, name in categorical)
        for index, name in enumerate(selection.covariates, start=len(features))
    }

    combine = np.any if roles.needs_complete_rows else np.all
    reasons = {"invalidated_by_flag": combine(is_invalidated[:, : len(features)], axis=1)}
    reasons = {reason: rows for reason, rows in reasons.items() if rows.any()}
    reasons |= {f"without_{n}": cells.is_absent(v) for n, v in (variables | covariates).items()}
    reasons["missing_feature"] = combine(np.isnan(values), axis=1)
    is_used = _count_left_out(reasons, left_out)
    table, values, ids = _select_rows(table, is_used), values[is_used], ids[is_used]
    rows_by_code = find_invalidated(flags, measured[:-1], selection.keep_flags)[1]
    numeric = {name for name, v in (variables | covariates).items() if v.dtype.kind == "f"}
    counts = RowCounts(
        total=total,
        used=len(table),
        people=len(np.unique(ids)),
        flagged=int(cells.has_status(table, "flagged").sum()),
        left_out=left_out,
        invalidated={code: int(rows.sum()) for code, rows in rows_by_code.items()},
        censored_ages=sum(count_censored(table, name) for name in numeric),
    )
    if not counts.used:
        raise InputError(f"{table.attrs['path']} has no row that can be used. {counts.describe()}")

    participant_index = encode_values(ids)
    variables = {name: column[is_used] for name, column in variables.items()}
    for name in roles.constant:
        _validate_constant(table, name, variables[name], participant_index)
    class_names, classes = np.unique(
        variables.pop(label[0]) if label else np.full(len(ids), ""), return_inverse=True
    )
    whole_csf = np.full(len(ids), np.nan)
    if roles.needs_region_sizes and WHOLE_CSF in table:
        whole_csf = cells.read_numbers(table, WHOLE_CSF, is_invalidated[is_used, -1])
    return Study(
        source=table.attrs["path"],
        features=tuple(features),
        values=values,
        se=cells.read_errors(table, features) if roles.needs_errors else values[:, :0],
        region_ml=_read_region_ml(table, features, values)
        if roles.needs_region_sizes
        else values[:, :0],
        whole_csf=whole_csf,
        lines=table.index.to_numpy(),
        participant_ids=ids,
        participant_index=participant_index,
        class_names=tuple(class_names.tolist()) if label else (),
        classes=classes,
        covariates={name: column[is_used] for name, column in covariates.items()},
        variables=variables,
        acquisition={
            name: cells.read_text(table, name)
            for name in (*ACQUISITION_COLUMNS, HARMONIZED)
            if name in table
        },
        counts=counts,
    )


def validate_class_sizes(study: Study, label: str, min_count: int) -> None:
    """Raise InputError unless there are two or more classes of at least `min_count` each."""
    sizes = study.count_participants()
    if len(sizes) < 2:
        raise InputError(
            f"{study.source}: {label} has one class only, {study.class_names[0]!r}. "
            f"At least two are needed. {study.counts.describe()}"
        )
    if small := [f"{name!r} has {count}" for name, count in sizes.items() if count < min_count]:
        raise InputError(
            f"{study.source}: a class of {label} is too small. Each needs at least {min_count} "
            f"participants, but {format_list(small)}. Merge small classes, or leave them out. "
            + study.counts.describe()
        )


def flag_features_without_result(features: Sequence[str], usable: Sequence[str]) -> list[Flag]:
    """Return a flag that names the `features` which are not `usable`, if there are any."""
    names = format_list(sorted(set(features) - set(usable), key=list(features).index), 12)
    message = f"No result for {names}: too few participants have a valid value, or none differs."
    return [Flag("region_left_out", message)] if names else []


def format_list(items: Sequence[object], max_count: int = 5) -> str:
    """Join the first items for a message.

    >>> format_list([1, 2, 3, 4], 2)
    '1, 2 and 2 more'
    """
    more = f" and {len(items) - max_count} more" if len(items) > max_count else ""
    return ", ".join(map(str, items[:max_count])) + more


def _select_rows(table: pd.DataFrame, rows: Array) -> pd.DataFrame:
    return table if rows.all() else table[rows]


def _find_unselected(table: pd.DataFrame, selection: Selection) -> dict[str, Array]:
    reasons = {status: cells.has_status(table, status) for status in ("failed", "excluded")}
    for name, value in selection.where.items():
        is_other = np.char.lower(cells.read_text(table, name)) != str(value).lower()
        reasons["not_selected"] = is_other | reasons.get("not_selected", False)
    return reasons


def _count_left_out(reasons: Mapping[str, Array], left_out: dict[str, int]) -> Array:
    """Count each row under its first reason in `left_out`, and return the remaining rows."""
    remaining = np.ones_like(next(iter(reasons.values())))
    for reason, rows in reasons.items():
        left_out[reason] = int(np.count_nonzero(remaining & rows))
        remaining &= ~rows
    return remaining


def _read_region_ml(table: pd.DataFrame, features: Sequence[str], values: Array) -> Array:
    """Return the volume that each proportion is a proportion of; NaN for other features."""
    tissue_ml = np.full_like(values, np.nan)
    for index, feature in enumerate(map(parse_feature, features)):
        if feature.is_proportion:
            tissue_ml[:, index] = cells.read_optional_numbers(table, feature.volume_column)
    return tissue_ml * get_full_scale(features) / np.where(values > 0, values, np.nan)


def _validate_roles(selection: Selection, features: Sequence[str], roles: Roles) -> None:
    label = (selection.label or "").lower()
    covariates = [name.lower() for name in selection.covariates]
    if label in (*covariates, *(name.lower() for name in roles.categories)):
        raise InputError(
            f"{selection.label} is the label, so it cannot be a covariate, a batch or held out."
        )
    names = [PARTICIPANT, label, *covariates, *map(str.lower, (*roles.numbers, *features))]
    for name in (*covariates, *map(str.lower, roles.numbers), label):
        if names.count(name) > 1 + (name == ICV and roles.allows_icv_twice):
            raise InputError(f"{name} is used twice. Give each column one role in the analysis.")
    for name in selection.categorical:
        if name not in selection.covariates:
            raise InputError(f"{name} is in --categorical but not in --covariates.")
    for code in set(selection.keep_flags) - set(INVALIDATING_FLAGS):
        raise InputError(f"--keep-flags is {code!r}. Choose from {', '.join(INVALIDATING_FLAGS)}.")


def _validate_constant(
    table: pd.DataFrame, column: str, values: Array, participant_index: Array
) -> None:
    first = find_first_rows(participant_index)[participant_index]
    for row in np.flatnonzero(values != values[first])[:1].tolist():
        raise InputError(
            f"{describe_cell(table, column, row)} differs from {str(values[first[row]])!r} on line "
            f"{table.index[first[row]]}, for the same person, {table[PARTICIPANT].iloc[row]}. Keep "
            f"one {column} for each participant; to compare visits, use groups --paired."
        )
