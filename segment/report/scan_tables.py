"""The rows of the tables in a scan's report."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from segment.io.columns import format_measure_column, format_region_column
from segment.report.chart import Z_95
from segment.report.style import format_label
from segment.report.summary import MAIN_VOLUMES, format_with_error
from segment.report.viewer import SCHEME_TITLES
from segment.results import STRUCTURE_LABELS, STRUCTURE_MEASURES, TISSUES, Measure, Result
lazy from segment.analysis.norms import NormativeScores, Score

MAX_REGION_ROWS = 1000  # per scheme, which keeps the page under 2 MB
MAIN_MEASURES = ("hippocampus_left", "hippocampus_right", "wmh")
INDICES = ("evans_index", "z_evans_index", "callosal_angle", "sylvian_convexity_ratio")

# A dataclass evaluates its annotations, which would import the normative model; an alias is lazy.
type OptionalScore = Score | None


@dataclass(frozen=True)
class MeasureRow:
    """One measure of a scan, with its normative score if there is one."""

    name: str  # a key of MEASURE_UNITS, or a column of the cohort table
    title: str
    value: float
    se: float
    unit: str
    percent_icv: float
    score: OptionalScore
    note: str = ""
    structure_number: int | None = None  # its label in the viewer

    @property
    def text(self) -> str:
        return format_with_error(self.value, self.se)


@dataclass(frozen=True)
class RegionTable:
    """The regions of one scheme. Each row is a name, then the texts of the volume columns."""

    scheme: str
    title: str
    rows: list[list[str]]
    omitted_count: int


def build_main_rows(result: Result, standing: NormativeScores | None) -> list[MeasureRow]:
    """Build the rows of the main volumes: ICV, brain, tissues, ventricles, hippocampi, lesions."""
    scalars = {measure.name: measure for measure in result.scalars}
    if result.whole_cavity:
        icv = Measure("icv", result.icv_ml, result.icv_se_ml(result.total), math.nan, "ml")
        rows = [_build_scalar_row(result, scalars.get("icv", icv), standing)]
    else:
        mask_ml, note = float(result.region_ml[0]), "This is not the intracranial volume."
        rows = [MeasureRow("mask", "Inside the mask", mask_ml, 0, "ml", math.nan, None, note)]
    rows += build_scalar_rows(result, ["brain"], standing)
    row_index = {(region.scheme, region.name): i for i, region in enumerate(result.regions)}
    for title, scheme, region, tissue in MAIN_VOLUMES:
        if (scheme, region) in row_index:
            index = row_index[scheme, region], TISSUES.index(tissue)
            ml, se_ml = float(result.volume_ml[index]), float(result.total.se_ml[index])
            columns = [
                format_region_column(region, tissue, q) for q in ("ml", "percent_icv", "fraction")
            ]
            # The CSF fraction of a ventricle measures its purity, not its size.
            score = _find_score(standing, columns if scheme == "whole" else columns[:2])
            rows.append(
                MeasureRow(columns[0], title, ml, se_ml, "ml", 100 * ml / result.icv_ml, score)
            )
    return rows + build_scalar_rows(result, MAIN_MEASURES, standing)


def build_scalar_rows(
    result: Result, names: Sequence[str], standing: NormativeScores | None
) -> list[MeasureRow]:
    """Build a row for each of `names`, keys of MEASURE_UNITS, that `result` has."""
    scalars = {measure.name: measure for measure in result.scalars}
    return [_build_scalar_row(result, scalars[n], standing) for n in names if n in scalars]


def build_region_tables(result: Result) -> list[RegionTable]:
    """Format each region's total volume, tissue volumes and CSF percentage, by scheme.

    The total of a custom region has no error, as the user's labels define it.
    """
    volume_ml, se_ml = result.volume_ml.tolist(), result.total.se_ml.tolist()
    total_se_ml = np.sqrt(np.maximum(result.total.within_regions.sum(axis=(1, 2)), 0))
    csf_percent = 100 * result.fraction[:, 0], 100 * result.fraction_se(result.total)[:, 0]
    tables = []
    for scheme in ("custom", *(name for name in SCHEME_TITLES if name != "custom")):
        regions = [(i, r.name) for i, r in enumerate(result.regions) if r.scheme == scheme]
        rows = [
            [
                name if scheme == "custom" else format_label(name),
                format_with_error(sum(volume_ml[i]), total_se_ml[i] * (scheme != "custom")),
                *map(format_with_error, volume_ml[i], se_ml[i], strict=True),
                format_with_error(csf_percent[0][i], csf_percent[1][i]),
            ]
            for i, name in regions[:MAX_REGION_ROWS]
        ]
        if rows:
            tables.append(
                RegionTable(scheme, SCHEME_TITLES[scheme], rows, len(regions) - len(rows))
            )
    return tables


def describe_scores(rows: Sequence[MeasureRow]) -> str:
    """State in one sentence which of `rows` lie outside the 95% reference range."""
    scored = [(row.title, row.score.z) for row in rows if row.score and not math.isnan(row.score.z)]
    outliers = [f"{title} ({'high' if z > 0 else 'low'})" for title, z in scored if abs(z) > Z_95]
    if not scored:
        return ""
    if not outliers:
        return f"No main measure is outside the 95% reference range; {len(scored)} compared."
    return (
        f"Outside the 95% reference range, in {len(outliers)} of {len(scored)} main measures: "
        f"{', '.join(outliers)}."
    )


def _build_scalar_row(
    result: Result, measure: Measure, standing: NormativeScores | None
) -> MeasureRow:
    name, title = measure.name, format_label(measure.name)
    if name == "wmh" and "hypointens" in measure.note.lower():
        title = "White-matter hypointensities"
    is_part = measure.unit == "ml" and name != "icv"
    return MeasureRow(
        name,
        title,
        measure.value,
        measure.se,
        measure.unit,
        100 * measure.value / result.icv_ml if is_part else math.nan,
        _find_score(standing, [format_measure_column(name)]),
        measure.note.removeprefix(f"{title}, "),
        list(STRUCTURE_LABELS).index(name) + 1 if name in STRUCTURE_MEASURES else None,
    )


def _find_score(standing: NormativeScores | None, features: Sequence[str]) -> Score | None:
    scores = {score.feature: score for score in standing.scores} if standing else {}
    return next((scores[feature] for feature in features if feature in scores), None)
