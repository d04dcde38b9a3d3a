"""Results on matplotlib axes."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.lines import Line2D
from matplotlib.patches import Patch
lazy from matplotlib import pyplot

from segment.analysis.study import WHOLE_CSF
from segment.errors import InputError
from segment.report import montage, scan_charts, scan_tables, study_charts, style
from segment.report.chart import Chart, Mark
from segment.report.display import build_display_volume
from segment.report.viewer import MIN_SPACING_MM
from segment.results import TISSUES, Result
lazy from segment.analysis.associate import Associations
lazy from segment.analysis.evaluate import Evaluation
lazy from segment.analysis.groups import GroupDifferences
lazy from segment.analysis.norms import NormativeScores, Norms, Score

POINTS_PER_PIXEL = 0.75
PIXELS_PER_MM = 2.0
MAX_LISTED_KINDS = 12  # in an error message

# Returns a chart to draw, or the axes on which it has drawn.
type Plotter = Callable[[], Chart | Axes]


def plot(result: Any, ax: Axes | None = None, kind: str | None = None) -> Axes:
    """Draw one kind of plot of a result.

    Parameters
    ----------
    result
        A measurement, norms, an evaluation, group differences, associations, or the table of a
        cohort or of a comparison.
    ax
        The axes to draw on; by default, those of a new figure.
    kind
        One of the kinds that docs/reports.md lists for `result`; by default, the first.
    """
    if isinstance(result, pd.DataFrame) and "change_ml" not in result:
        return draw_chart(study_charts.build_age_chart(result, kind or WHOLE_CSF), ax)
    if isinstance(result, Result):
        plotters = _get_measurement_plotters(result, ax)
        kind = kind or ("slices" if result.images else "boxes")
    else:
        plotters = _get_study_plotters(result)
    if kind is not None and kind not in plotters:
        kinds = [*plotters][:MAX_LISTED_KINDS] + ["..."] * (len(plotters) > MAX_LISTED_KINDS)
        raise InputError(
            f"kind={kind!r} is not a plot of this {type(result).__name__}. "
            f"Choose from {', '.join(kinds)}."
        )
    output = plotters[kind or next(iter(plotters))]()
    return draw_chart(output, ax) if isinstance(output, Chart) else output


def draw_chart(chart: Chart, ax: Axes | None = None) -> Axes:
    """Draw a chart specification on `ax`, or on the axes of a new figure."""
    height = 1.2 + 0.25 * len(chart.rows) if chart.rows else 1 + 5 * chart.aspect
    ax = ax or _create_axes(6.4, height)
    for mark in chart.marks:
        _draw_mark(mark, ax)
    ax.set(xlabel=_escape_mathtext(chart.x_label), ylabel=_escape_mathtext(chart.y_label))
    if chart.rows:
        ax.set_yticks(range(len(chart.rows)), [_escape_mathtext(row) for row in chart.rows])
        ax.set_ylim(len(chart.rows) - 0.5, -0.5)
    ax.spines[["top", "right"]].set_visible(False)
    if any(mark.label for mark in chart.marks):
        ax.legend(fontsize="small", framealpha=0.7, edgecolor="none")
    return ax


def _get_measurement_plotters(result: Result, ax: Axes | None) -> dict[str, Plotter]:
    standing = getattr(result, "standing", None)
    return {
        "slices": partial(_draw_slices, result, ax),
        "boxes": partial(scan_charts.build_box_chart, result, standing),
        "histogram": partial(scan_charts.build_histogram_chart, result),
        "residuals": partial(scan_charts.build_residual_chart, result),
        "indices": partial(_draw_indices, result, ax),
        "centiles": partial(_build_z_chart, result, standing),
        **{
            score.feature: partial(_build_centile_chart, standing, score)
            for standing in filter(None, [standing])
            for score in standing.scores
        },
    }


def _get_study_plotters(result: Any) -> dict[str, Plotter]:
    builders: dict[str, Callable[[Any], Chart]]
    if isinstance(result, pd.DataFrame):
        builders = {t: partial(study_charts.build_change_chart, tissue=t) for t in TISSUES}
    elif isinstance(result, Evaluation):
        builders = {
            "roc": study_charts.build_roc_chart,
            "calibration": study_charts.build_calibration_chart,
            "importance": study_charts.build_importance_chart,
            "means": study_charts.build_class_mean_chart,
        }
    elif isinstance(result, GroupDifferences):
        builders = {"differences": study_charts.build_difference_chart}
    elif isinstance(result, Norms):
        builders = {f: partial(study_charts.build_norms_chart, feature=f) for f in result.features}
    elif isinstance(result, Associations):
        builders = {"associations": study_charts.build_association_chart}
    else:
        raise InputError(
            f"A {type(result).__name__} cannot be plotted. Pass a measurement, norms, an "
            "evaluation, group differences, associations, or the table of a cohort or comparison."
        )
    return {kind: partial(build_chart, result) for kind, build_chart in builders.items()}


def _build_z_chart(result: Result, standing: NormativeScores | None) -> Chart:
    rows = scan_tables.build_main_rows(result, standing)
    rows += scan_tables.build_scalar_rows(result, scan_tables.INDICES, standing)
    if not (scores := {row.title: row.score for row in rows if row.score}):
        raise InputError(
            f"{result.name} has no normative score of a main measure. "
            "Call against(norms, covariates) first."
        )
    return scan_charts.build_z_chart(list(scores), list(scores.values()))


def _build_centile_chart(standing: NormativeScores, score: Score) -> Chart:
    title = style.format_feature(score.region, score.tissue)
    if chart := scan_charts.build_centile_chart(standing, score, title, labelled=True):
        return chart
    raise InputError(
        f"kind={score.feature!r} has no centile by age: the norms lack an age covariate, the age "
        "is outside their range, or the measure is n/a."
    )


def _draw_mark(mark: Mark, ax: Axes) -> None:
    x, y = np.asarray(mark.x, float), np.asarray(mark.y, float)
    options: dict[str, Any] = {"color": mark.colour, "label": _escape_mathtext(mark.label)}
    size = mark.size * POINTS_PER_PIXEL
    if mark.kind in ("area", "band"):
        ax.fill_between(x, y, mark.y2 if mark.kind == "band" else 0, linewidth=0, **options)
    elif mark.kind == "points":
        ax.plot(x, y, "o", markersize=size, markeredgewidth=0, **options)
    else:
        if mark.kind == "segments":  # matplotlib breaks a line at NaN
            x, y = (
                np.column_stack([start, end, start * np.nan]).ravel()
                for start, end in ((x, mark.x2), (y, mark.y2))
            )
        ax.plot(
            x, y, "--" if mark.dashed else "-", linewidth=size, solid_capstyle="butt", **options
        )


def _draw_slices(result: Result, ax: Axes | None) -> Axes:
    display = build_display_volume(result, MIN_SPACING_MM)
    ax = ax or _create_axes(9, 4)
    ax.imshow(montage.draw_montage(display, PIXELS_PER_MM))
    left = 0.0
    for view in montage.VIEWS:
        right = left + view.get_size_mm(display)[0] * PIXELS_PER_MM
        ax.text(left + 12, 8, view.orientation_labels[0], color="white", ha="left", va="top")
        ax.text(right - 12, 8, view.orientation_labels[1], color="white", ha="right", va="top")
        left = right
    handles = [
        *(Patch(color=c, label=style.TISSUE_NAMES[t]) for t, c in style.TISSUE_COLOURS.items()),
        Line2D([], [], color=style.OUTLINE_COLOUR, label="Intracranial mask"),
    ]
    ax.legend(handles=handles, loc="upper center", bbox_to_anchor=(0.5, 0), ncols=5, frameon=False)
    ax.set_axis_off()
    return ax


def _draw_indices(result: Result, ax: Axes | None) -> Axes:
    if not result.index_drawings:
        raise InputError(f"{result.name} has no hydrocephalus index to draw.")
    display = build_display_volume(result, MIN_SPACING_MM)
    ax, left = ax or _create_axes(9, 4), 0.0
    for drawing in result.index_drawings:
        picture, lines_mm = montage.sample_index_plane(display, drawing)
        height, width = (n * montage.PLANE_PIXEL_MM for n in picture.shape)
        ax.imshow(picture, "gray", vmin=0, vmax=255, extent=(left, left + width, height, 0))
        ax.plot(left + lines_mm[:, ::2].T, lines_mm[:, 1::2].T, color=style.YELLOW)
        for row in scan_tables.build_scalar_rows(result, [drawing.measure], None):
            title = f"{row.title}\n{row.text} {style.get_display_unit(row.unit)[1]}"
            ax.text(left + width / 2, -4, title, ha="center", va="bottom")
        ax.text(left, 0, montage.get_orientation_labels(drawing)[0], va="top")
        left += width + 10
    ax.autoscale()
    ax.set_axis_off()
    return ax


def _create_axes(width: float, height: float) -> Axes:
    return pyplot.subplots(figsize=(width, height), layout="constrained")[1]


def _escape_mathtext(text: str) -> str:
    return text.replace("$", r"\$")
