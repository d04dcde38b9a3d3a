"""Group differences in each feature: between participants, between visits, or in rates."""

import re
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any, Literal

import msgspec
import numpy as np
lazy import pandas as pd

from segment.analysis import contrasts
from segment.analysis.columns import PARTICIPANT, parse_feature, read_header, select_features
from segment.analysis.confounding import flag_covariate_confounding, flag_protocol_confounding
from segment.analysis.significance import adjust_p_values
from segment.analysis.study import (
    NOTICE,
    Roles,
    RowCounts,
    Selection,
    Study,
    build_study,
    flag_features_without_result,
    format_list,
    read_study_table,
    validate_class_sizes,
)
from segment.analysis.tabular import Tabular, tabulate_rows
from segment.analysis.values import read_text
from segment.errors import Flag, InputError
from segment.io.documents import DocumentFormat, JsonObject
from segment.io.tables import TableSource, write_tsv
from segment.results import NO_UNIT

GROUPS_FILES = ("groups.tsv", "groups.json")
CONTROL_NAMES = ("control", "controls", "ctrl", "hc", "cn", "nc", "healthy", "normal")
BASELINE_NAMES = ("before", "pre", "preop", "baseline", "bl", "first", "initial", "test")


class Difference(msgspec.Struct, frozen=True, kw_only=True):
    """One group minus the reference, in one feature. NaN if it cannot be estimated."""

    region: str
    tissue: str | None
    measure: str
    group: str
    reference: str
    n_group: int
    n_reference: int
    mean_group: float = np.nan  # unadjusted means, or with `time` the fitted rates
    mean_reference: float = np.nan
    difference: float = np.nan
    difference_se: float = np.nan
    ci_low: float = np.nan
    ci_high: float = np.nan
    effect_size: float = np.nan  # the difference divided by the residual SD
    t: float = np.nan
    df: float = np.nan
    p: float = np.nan
    p_adjusted: float = np.nan
    feature: str  # the table's column
    unit: str  # of the means and the difference


class GroupDifferences(Tabular, frozen=True):
    """Every group against the reference in every feature; p is adjusted over all of them."""

    label: str
    reference: str
    people: dict[str, int]
    covariates: tuple[str, ...]
    counts: RowCounts
    flags: tuple[Flag, ...]
    differences: tuple[Difference, ...]
    design: Literal["independent", "paired", "longitudinal"] = "independent"
    time: str | None = None
    notice: str = NOTICE

    def columns(self) -> dict[str, list[Any]]:
        return tabulate_rows(self.differences)

    def save(self, folder: str | Path) -> None:
        """Write `groups.tsv` and `groups.json` in the directory `folder`."""
        write_tsv(Path(folder) / GROUPS_FILES[0], self.columns())
        GROUPS_FORMAT.write(Path(folder) / GROUPS_FILES[1], self)


def _add_features_and_units(document: JsonObject) -> JsonObject:
    rows = []
    for row in document["differences"]:
        feature = parse_feature(
            "_".join(filter(None, (row["region"], row["tissue"], row["measure"])))
        )
        rows.append(row | {"feature": feature.name, "unit": feature.unit})
    return document | {"differences": rows}


GROUPS_FORMAT = DocumentFormat(
    kind="groups",
    content_type=GroupDifferences,
    remedy="Give a file written by `segment groups`.",
    migrations={1: _add_features_and_units},
    allow_nan=True,
)


def load_groups(path: str | Path) -> GroupDifferences:
    """Read a `groups.json` of this or an earlier release."""
    return GROUPS_FORMAT.read(path)


def compare_groups(
    path: TableSource,
    selection: Selection,
    reference: str | None = None,
    *,
    paired: bool = False,
    complete_pairs: bool = False,
    time: str | None = None,
) -> GroupDifferences:
    """Test the difference between groups in each feature, with covariates held equal.

    Parameters
    ----------
    path
        A table's file, or a DataFrame.
    selection
        `selection.label` names the column of groups.
    reference
        The group that is subtracted. By default one that is named like controls or like a
        baseline visit, or else the first.
    paired
        Whether the label names the visits of each participant, which are compared within them.
    complete_pairs
        Whether participants without a row for some visit are left out; otherwise they are an error.
    time
        A numeric column. If given, the groups' rates of change per unit of it are compared.

    Raises
    ------
    InputError
        If the table is invalid, or no feature can be tested.
    """
    if not (label := selection.label):
        raise InputError("Comparing groups needs a label. Name the column that holds them.")
    if paired and time:
        raise InputError("--paired and --time are different designs. Give one of them.")
    roles = Roles(numbers=[time] if time else [], constant=[] if paired else [label])
    header = read_header(path, selection.sheet)
    features = select_features(header, selection.features, [*selection.covariates, *roles.numbers])
    table = read_study_table(path, selection, features, roles)
    study = build_study(table, selection, features, roles)
    validate_class_sizes(study, label, contrasts.MIN_GROUP_SIZE)
    base = _find_reference(study, label, reference, paired)
    others = [index for index in range(len(study.class_names)) if index != base]

    flags = flag_protocol_confounding(study, {label: study.classes, **study.variables})
    estimate = contrasts.estimate_independent
    cause = f"the covariates alone tell the groups of {label} apart"
    if paired:
        flags += _check_pairs(table, study, label, complete_pairs)
        estimate = contrasts.estimate_paired
        cause = f"a covariate changes with {label} equally in every participant"
    else:
        consequence = "The differences are adjusted for it, which widens their intervals."
        flags += flag_covariate_confounding(study, label, consequence)
    if time:
        estimate = partial(contrasts.estimate_rates, time_column=time)
        cause += f", or a group has under {contrasts.MIN_GROUP_SIZE} participants with two {time}"
    estimated = {
        (contrast.feature, contrast.class_index): contrast
        for part in study.split_by_missing_values()
        for contrast in estimate(part, base, others)
    }
    if not estimated:
        raise InputError(
            f"{study.source}: no feature can be tested. Either {cause}, or the values are missing "
            f"or constant. {study.counts.describe()}"
        )
    flags += flag_features_without_result(features, [feature for feature, _ in estimated])
    return GroupDifferences(
        label=label,
        reference=study.class_names[base],
        people=study.count_participants(),
        covariates=tuple(selection.covariates),
        counts=study.counts,
        flags=tuple(flags),
        differences=_build_differences(study, estimated, base, time),
        design="paired" if paired else "longitudinal" if time else "independent",
        time=time,
    )


def _find_reference(study: Study, label: str, requested: str | None, paired: bool) -> int:
    names = [name.lower() for name in study.class_names]
    if requested is not None:
        if str(requested).lower() not in names:
            raise InputError(
                f"{study.source}: {label} has no group {requested!r}. "
                f"Choose the reference from: {', '.join(study.class_names)}."
            )
        return names.index(str(requested).lower())
    if not paired:
        return next((names.index(name) for name in CONTROL_NAMES if name in names), 0)

    def get_order(name: str) -> tuple[bool, str]:
        """Sort `pre-op` before `post-op`, and `month6` before `month12`."""
        words = {*re.split(r"[\W_]+", name), re.sub(r"[\W_]+", "", name)}
        is_baseline = name.startswith("pre") or bool(words & {*BASELINE_NAMES, *CONTROL_NAMES})
        return not is_baseline, re.sub(r"\d+", lambda number: number[0].zfill(12), name)

    return names.index(min(names, key=get_order))


def _check_pairs(table: pd.DataFrame, study: Study, label: str, complete_pairs: bool) -> list[Flag]:
    """Raise InputError if a visit has no row at all, and flag the visits that are not usable."""
    shape = study.participant_index.max() + 1, len(study.class_names)
    is_usable = np.zeros(shape, dtype=bool)
    is_usable[study.participant_index, study.classes] = True
    rows = np.unique(study.participant_index, return_index=True)[1]
    listed = set(zip(read_text(table, PARTICIPANT), read_text(table, label), strict=True))
    absent, incomplete = [], []
    for participant, visit in np.argwhere(~is_usable):
        name, visit_name = study.participant_ids[rows[participant]], study.class_names[visit]
        incomplete.append(f"{name} (line {study.lines[rows[participant]]}) lacks {visit_name!r}")
        if (name, visit_name) not in listed:
            absent.append(incomplete[-1])
    if absent and not complete_pairs:
        raise InputError(
            f"{study.source}: not every {PARTICIPANT} has a row for each {label}: "
            f"{format_list(absent)}. Add the rows, or leave out these pairs with --complete-pairs."
        )
    message = f"Pairs with a missing {label} are left out: {format_list(incomplete)}."
    return [Flag("incomplete_pairs", message)] if incomplete else []


def _build_differences(
    study: Study,
    estimated: Mapping[tuple[str, int], contrasts.Contrast],
    base: int,
    time: str | None,
) -> tuple[Difference, ...]:
    p_values = adjust_p_values(np.array([contrast.estimate.p for contrast in estimated.values()]))
    p_adjusted = dict(zip(estimated, p_values.tolist(), strict=True))
    differences = []
    for feature, values in zip(map(parse_feature, study.features), study.values.T, strict=True):
        unit = feature.unit
        if time:
            unit = f"{unit} per {time}".removeprefix(f"{NO_UNIT} ")
        for index, group in enumerate(study.class_names):
            if index == base:
                continue
            statistics: dict[str, Any] = {}
            if contrast := estimated.get((feature.name, index)):
                estimate, sizes = contrast.estimate, list(contrast.sizes)
                statistics = {
                    "mean_group": float(contrast.means[0]),
                    "mean_reference": float(contrast.means[1]),
                    "difference": estimate.value,
                    "difference_se": estimate.se,
                    "ci_low": estimate.interval[0],
                    "ci_high": estimate.interval[1],
                    "effect_size": estimate.value / estimate.residual_sd,
                    "t": estimate.t,
                    "df": estimate.df,
                    "p": estimate.p,
                    "p_adjusted": p_adjusted[feature.name, index],
                }
            else:
                sizes = [
                    len(
                        np.unique(study.participant_index[(study.classes == k) & ~np.isnan(values)])
                    )
                    for k in (index, base)
                ]
            differences.append(
                Difference(
                    region=feature.region,
                    tissue=feature.tissue,
                    measure=feature.measure,
                    group=group,
                    reference=study.class_names[base],
                    n_group=int(sizes[0]),
                    n_reference=int(sizes[1]),
                    feature=feature.name,
                    unit=unit,
                    **statistics,
                )
            )
    return tuple(differences)
