"""The charts of one scan, and of normative models."""

import math
from collections.abc import Sequence

import numpy as np

from segment.image.volume import Array
from segment.report import style
from segment.report.chart import Z_95, Chart, Mark, build_interval_marks, build_zero_line
from segment.results import TISSUES, Result
lazy from segment.analysis.norms import NormativeScores, Score

CENTILES = (2.5, 25, 50, 75, 97.5)
# Results of format version 1 have these classes as well as the tissues.
MIXTURE_CLASSES = {
    "csf-gm": ("CSF / GM partial volume", style.SKY),
    "gm-wm": ("GM / WM partial volume", style.VERMILION),
    "outlier": ("Outliers", style.PINK),
}
INTENSITY_LABEL = "Bias-corrected intensity (WM = 1)"


def build_histogram_chart(result: Result) -> Chart:
    """Chart the observed histogram and the counts that each fitted class predicts."""
    histogram = result.histogram
    x, to_percent = _compute_bin_centres(result), 100 / histogram.counts.sum()
    marks = [Mark("area", x, histogram.counts * to_percent, style.PALE, "Scan")]
    for name, counts in histogram.expected.items():
        label, colour = MIXTURE_CLASSES.get(name) or (
            style.TISSUE_NAMES.get(name, style.format_label(name)),
            style.TISSUE_COLOURS.get(name, style.GREY),
        )
        marks.append(
            Mark("line", x, counts * to_percent, colour, label, dashed=name not in TISSUES)
        )
    fitted = np.sum(list(histogram.expected.values()), axis=0)
    marks.append(Mark("line", x, fitted * to_percent, style.INK, "All classes", size=1.3))
    return Chart(INTENSITY_LABEL, "% of voxels", marks, aspect=0.5)


def build_residual_chart(result: Result) -> Chart:
    """Chart the observed minus the fitted histogram."""
    histogram, x = result.histogram, _compute_bin_centres(result)
    residuals = histogram.counts - np.sum(list(histogram.expected.values()), axis=0)
    y = 100 * residuals / histogram.counts.sum()
    bars = Mark("segments", x, np.zeros(len(x)), style.GREY, size=3, x2=x, y2=y)
    return Chart(INTENSITY_LABEL, "Residual, %", [bars], aspect=0.3)


def build_box_chart(result: Result, standing: NormativeScores | None = None) -> Chart:
    """Chart the CSF percentage of each box, over its reference range if `standing` has one."""
    boxes = [i for i, region in enumerate(result.regions) if region.scheme == "boxes"]
    names, y = [result.regions[i].name for i in boxes], np.arange(len(boxes))
    x = 100 * result.fraction[boxes, TISSUES.index("csf")]
    se = 100 * result.fraction_se(result.total)[boxes, TISSUES.index("csf")]
    scores = [
        score
        for score in (standing.scores if standing else ())
        if (score.scheme, score.tissue, score.measure) == ("boxes", "csf", "fraction")
    ]
    marks = []
    if scores:
        rows = np.array([names.index(score.region) for score in scores])
        low, median, high = (
            100 * np.array([(s.range_low, s.expected, s.range_high) for s in scores]).T
        )
        marks = [
            Mark("segments", low, rows, style.PALE, "95% reference range", 13, x2=high, y2=rows),
            Mark("segments", median, rows - 0.3, style.GREY, "Median", x2=median, y2=rows + 0.3),
        ]
    marks += build_interval_marks(x, x - se, x + se, y, style.BLUE, "This scan ± SE")
    return Chart("CSF, % of the box", "", marks, [style.format_label(name) for name in names])


def build_z_chart(titles: Sequence[str], scores: Sequence[Score]) -> Chart:
    """Chart the z-score of each of `scores` over the 95% reference range."""
    z, rows = np.array([score.z for score in scores]), np.arange(len(scores))
    is_outside, limit = np.abs(z) > Z_95, np.full(len(z), Z_95)
    marks = [
        Mark("segments", -limit, rows, style.PALE, size=13, x2=limit, y2=rows),
        build_zero_line(len(z)),
        Mark("points", z[~is_outside], rows[~is_outside], style.BLUE, size=8),
        Mark("points", z[is_outside], rows[is_outside], style.VERMILION, size=8),
    ]
    return Chart("z-score, over the 95% reference range", "", marks, titles)


def build_centile_marks(ages: Array, curves: Array, labelled: bool = False) -> list[Mark]:
    """Build the bands and the median from `curves[centile, age]`, at CENTILES."""
    low, lower_quartile, median, upper_quartile, high = curves
    return [
        Mark("band", ages, low, style.FAINT, "Centiles 2.5 to 97.5" * labelled, y2=high),
        Mark("band", ages, lower_quartile, style.PALE, "25 to 75" * labelled, y2=upper_quartile),
        Mark("line", ages, median, style.GREY, "Median" * labelled, size=1.5),
    ]


def build_centile_chart(
    standing: NormativeScores, score: Score, title: str = "", labelled: bool = False
) -> Chart | None:
    """Chart one participant's value on the reference centiles by age.

    Parameters
    ----------
    standing, score
        The participant's scores, and the one to chart.
    title
        Precedes the unit in the label of the y axis. Without it that axis has no label.
    labelled
        Whether the chart has a legend.

    Returns
    -------
    The chart; None if the norms have no age term or `score` has no z.
    """
    age = next((v for name, v in standing.covariates.items() if name.lower() == "age"), None)
    curves = standing.compute_age_curves(score.feature, CENTILES)
    if curves is None or age is None or math.isnan(score.z):
        return None
    factor, unit = style.get_display_unit(score.unit)
    value, se = factor * score.value, factor * score.se
    colour = style.VERMILION if abs(score.z) > Z_95 else style.BLUE
    marks = [
        *build_centile_marks(curves[0], factor * curves[1], labelled),
        Mark("segments", [age], [value - se], colour, x2=[age], y2=[value + se]),
        Mark("points", [age], [value], colour, "This scan ± SE" * labelled, size=9),
    ]
    return Chart("Age", title and ", ".join(filter(None, (title, unit))), marks, aspect=0.78)


def _compute_bin_centres(result: Result) -> Array:
    return (result.histogram.edges[1:] + result.histogram.edges[:-1]) / 2
