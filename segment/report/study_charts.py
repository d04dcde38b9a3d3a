"""The charts of evaluations, group differences, associations, change, norms and cohorts."""

import numpy as np
from numpy.typing import ArrayLike
lazy import pandas as pd

from segment.errors import InputError
from segment.io.columns import get_error_column
from segment.report import style
from segment.report.chart import (
    Z_95,
    Chart,
    Mark,
    build_interval_marks,
    build_zero_line,
    compute_row_offset,
)
from segment.report.scan_charts import CENTILES, build_centile_marks
lazy from segment.analysis.associate import Associations
lazy from segment.analysis.columns import parse_feature
lazy from segment.analysis.evaluate import Evaluation
lazy from segment.analysis.groups import GroupDifferences
lazy from segment.analysis.norms import Norms
lazy from segment.report.cohort import AGE_COLUMNS, GROUP_COLUMNS, find_column

DIAGONAL = Mark("line", [0, 1], [0, 1], style.GREY, size=1, dashed=True)
MAX_CHART_ROWS = 40  # fits a printed page; a chart that omits rows says so in its axis label


def format_column(column: str) -> str:
    """Format a column of a cohort table as its region, tissue and unit."""
    feature = parse_feature(column)
    unit = style.get_display_unit(feature.unit)[1]
    return style.format_feature(feature.region, feature.tissue) + f" ({unit})" * bool(unit)


def build_roc_chart(evaluation: Evaluation) -> Chart:
    """Chart the classifier and its baselines, or each of three or more classes against the rest."""
    curves, is_binary = evaluation.roc, len(evaluation.classes) == 2
    if is_binary:
        positive = evaluation.classes[-1]
        curves = {"Nearest neighbours": evaluation.roc[positive]}
        curves |= {style.format_label(n): b.roc[positive] for n, b in evaluation.baselines.items()}
    marks = [
        Mark(
            "line",
            roc.false_positive_rate,
            roc.true_positive_rate,
            style.get_series_colour(i),
            f"{name} ({roc.auc:.2f})",
            dashed=i > 0 and is_binary,
        )
        for i, (name, roc) in enumerate(curves.items())
    ]
    return Chart("False positive rate", "True positive rate", [DIAGONAL, *marks], aspect=0.8)


def build_calibration_chart(evaluation: Evaluation) -> Chart:
    """Chart the observed class frequency against the predicted probability."""
    marks, classes = [DIAGONAL], evaluation.classes
    for i, name in enumerate(classes[1:] if len(classes) == 2 else classes):
        bins, colour = evaluation.calibration[name], style.get_series_colour(i)
        marks.append(Mark("line", bins.predicted, bins.observed, colour, name, size=1))
        sizes = 4 + 12 * np.sqrt(bins.people / bins.people.sum())
        marks += [
            Mark("points", [x], [y], colour, size=float(size))
            for x, y, size in zip(bins.predicted, bins.observed, sizes, strict=True)
        ]
    return Chart("Predicted probability", "Observed frequency", marks, aspect=0.8)


def build_importance_chart(evaluation: Evaluation) -> Chart:
    """Chart the permutation importance of the most important features."""
    items = evaluation.importance[:MAX_CHART_ROWS]
    drops, y = [item.auc_drop for item in items], np.arange(len(items))
    bars = Mark("segments", 0 * y, y, style.BLUE, size=12, x2=drops, y2=y)
    label = "AUC lost when permuted" + _describe_omission(len(evaluation.importance), "top")
    rows = [_format_feature_name(item.feature) for item in items]
    return Chart(label, "", [bars, build_zero_line(len(y))], rows)


def build_class_mean_chart(evaluation: Evaluation) -> Chart:
    """Chart each class's standardised mean of the most important features."""
    items = evaluation.importance[:MAX_CHART_ROWS]
    marks = [
        Mark(
            "points",
            [item.class_means[name] for item in items],
            np.arange(len(items)) + compute_row_offset(i, len(evaluation.classes)),
            style.get_series_colour(i),
            name,
            size=7,
        )
        for i, name in enumerate(evaluation.classes)
    ]
    label = "Class mean, within-class SDs" + _describe_omission(len(evaluation.importance), "top")
    rows = [_format_feature_name(item.feature) for item in items]
    return Chart(label, "", [build_zero_line(len(rows)), *marks], rows)


def build_difference_chart(result: GroupDifferences) -> Chart:
    """Chart group differences as effect sizes, so that measures in any unit share an axis."""
    groups = list(dict.fromkeys(d.group for d in result.differences))
    by_group = [[d for d in result.differences if d.group == group] for group in groups]
    p_values = np.fmin.reduce([[d.p for d in differences] for differences in by_group])
    indices, marks = _select_rows(p_values), []
    for i, (group, differences) in enumerate(zip(groups, by_group, strict=True)):
        size, low, high, difference = np.array(
            [(d.effect_size, d.ci_low, d.ci_high, d.difference) for d in differences]
        )[indices].T
        scale = size / np.where(difference == 0, np.nan, difference)
        y = np.arange(len(indices)) + compute_row_offset(i, len(groups))
        colour, label = style.get_series_colour(i), f"{group} minus {differences[0].reference}"
        marks += build_interval_marks(size, low * scale, high * scale, y, colour, label)
    rows = [format_column(by_group[0][i].feature) for i in indices]
    label = "Difference in SDs, with 95% CI" + _describe_omission(len(p_values), "smallest p")
    return Chart(label, "", [build_zero_line(len(rows)), *marks], rows)


def build_association_chart(result: Associations) -> Chart:
    """Chart the partial correlation of each measure with the outcome."""
    items = [result.associations[i] for i in _select_rows([a.p for a in result.associations])]
    r, low, high = np.array([(a.partial_r, a.partial_r_low, a.partial_r_high) for a in items]).T
    marks = build_interval_marks(r, low, high, np.arange(len(items)), style.BLUE)
    label = "Partial r, with 95% CI" + _describe_omission(len(result.associations), "smallest p")
    rows = [format_column(a.feature) for a in items]
    return Chart(label, "", [build_zero_line(len(rows)), *marks], rows)


def build_change_chart(table: pd.DataFrame, tissue: str = "csf") -> Chart:
    """Chart the change in one tissue, from the table of `segment.compare`."""
    all_rows = table[table["tissue"] == tissue]
    rows = all_rows.iloc[_select_rows(-(all_rows["change_ml"] / all_rows["change_se_ml"]).abs())]
    x, margin = rows["change_ml"].to_numpy(), Z_95 * rows["change_se_ml"].to_numpy()
    colour = style.TISSUE_COLOURS[tissue]
    return Chart(
        f"{style.TISSUE_NAMES[tissue]}: change in ml, with 95% CI"
        + _describe_omission(len(all_rows), "largest z"),
        "",
        [
            build_zero_line(len(x)),
            *build_interval_marks(x, x - margin, x + margin, np.arange(len(x)), colour),
        ],
        [style.format_label(name) for name in rows["region"]],
    )


def build_norms_chart(norms: Norms, feature: str) -> Chart:
    """Chart the centiles of one feature against age, at the controls' typical covariates."""
    if (curves := norms.compute_age_curves(feature, CENTILES)) is None:
        raise InputError("These norms have no age covariate to plot against. Fit them with age.")
    factor = style.get_display_unit(parse_feature(feature).unit)[0]
    marks = build_centile_marks(curves[0], factor * curves[1], labelled=True)
    return Chart("Age", format_column(feature), marks)


def build_age_chart(table: pd.DataFrame, column: str) -> Chart:
    """Chart a column of a cohort table against age, by group, without the excluded scans."""
    age_index, group_index = (find_column(list(table), n) for n in (AGE_COLUMNS, GROUP_COLUMNS))
    if age_index < 0 or column not in table:
        raise InputError(f"The table has no column {'age' if age_index < 0 else column!r} to plot.")
    if "status" in table:
        table = table[table["status"] != "excluded"]
    groups = (
        table.groupby(table.columns[group_index], dropna=False)
        if group_index >= 0
        else [("", table)]
    )
    marks = []
    for i, (name, rows) in enumerate(groups):
        x, y = pd.to_numeric(rows.iloc[:, age_index], errors="coerce"), rows[column]
        se, colour = rows.get(get_error_column(column), 0), style.get_series_colour(i)
        marks.append(Mark("segments", x, y - se, colour, size=1, x2=x, y2=y + se))
        marks.append(Mark("points", x, y, colour, str(name), size=6))
    return Chart("Age", style.format_label(column), marks)


def _format_feature_name(column: str) -> str:
    feature = parse_feature(column)
    return style.format_feature(feature.region, feature.tissue)


def _select_rows(keys: ArrayLike) -> list[int]:
    """Return the indices of the MAX_CHART_ROWS smallest `keys`, in their original order."""
    return sorted(np.argsort(np.asarray(keys, float), kind="stable")[:MAX_CHART_ROWS].tolist())


def _describe_omission(row_count: int, criterion: str) -> str:
    return f" ({criterion}: {MAX_CHART_ROWS} of {row_count})" * (row_count > MAX_CHART_ROWS)
