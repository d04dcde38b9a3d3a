"""The report of one scan."""

import re
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from segment.io.atomic import atomic_write
from segment.report import methods, scan_charts, scan_tables, style
from segment.report.chart import Z_95
from segment.report.montage import draw_index_plane, draw_montage
from segment.report.page import encode_jpeg, render_template, to_jpeg_url, write_page
from segment.report.viewer import build_viewer
from segment.results import STRUCTURE_MEASURES, Result
lazy from segment.analysis.norms import NormativeScores

PRINT_PIXELS_PER_MM = 2.0
QUALITY_FORMATS = {  # by key of `Result.quality`; other keys are shown under their own name
    "matusita": ("Histogram misfit (Matusita distance, 0 to 2)", ".4f"),
    "noise": ("Noise, relative to white matter", ".1%"),
    "contrast": ("Smallest contrast between tissues", ".0%"),
    "bias": ("Bias field, maximum / minimum", ".2f"),
    "misfit": ("Misfit, relative to a typical scan", ".1f"),
    "noise_to_contrast": ("Noise, relative to that contrast", ".2f"),
    "saturated": ("Saturated voxels", ".1%"),
    "void_cm2": ("Signal void on the scalp, cm²", ".0f"),
    "asymmetric_ml": ("Asymmetric intensity, ml", ".0f"),
    "unexplained_ml": ("Intensity that the fit does not explain, ml", ".0f"),
    "registration": ("Correlation with the atlas", ".2f"),
}
# The comments in scan.html between which `update_cohort_status` writes. Escaping keeps "<" out of
# users' text, so they occur once.
STATUS_PATTERN = re.compile(b"<!--cohort-->(.*?)<!--/cohort-->", re.DOTALL)
STATUS_SEARCH_BYTES = 32_768  # the block follows the style sheet and the header


def write_scan_report(result: Result, path: Path, standing: NormativeScores | None = None) -> None:
    """Write one self-contained, defaced HTML page.

    Parameters
    ----------
    result
        Without images, the page has no slices.
    path
        The file to write.
    standing
        Normative scores, which add centiles and charts against age.
    """
    volumes = scan_tables.build_main_rows(result, standing)
    indices = scan_tables.build_scalar_rows(result, scan_tables.INDICES, standing)
    centile_charts = {
        row.name: chart
        for row in (*volumes, *indices)
        if standing
        and row.score
        and (chart := scan_charts.build_centile_chart(standing, row.score))
    }
    write_page(
        path,
        "scan",
        charts={
            "histogram": scan_charts.build_histogram_chart(result),
            "residuals": scan_charts.build_residual_chart(result),
            "boxes": scan_charts.build_box_chart(result, standing),
            **centile_charts,
        },
        result=result,
        standing=standing,
        acquisition=", ".join(methods.format_acquisition(result)),
        finding=scan_tables.describe_scores([*volumes, *indices]),
        volumes=volumes,
        indices=indices,
        structures=scan_tables.build_scalar_rows(result, STRUCTURE_MEASURES, standing),
        region_tables=scan_tables.build_region_tables(result),
        max_rows=scan_tables.MAX_REGION_ROWS,
        diagnostics=_format_diagnostics(result),
        methods=methods.build_methods_paragraph(result),
        references=methods.REFERENCES,
        style=style,
        z_limit=Z_95,
        **_build_pictures(result),
    )


def update_cohort_status(path: Path, **values: Any) -> None:
    """Show a scan's status in a cohort at the top of its report, rewriting it only on a change.

    Parameters
    ----------
    path
        The scan's report. Nothing is done if it is missing or has no block for the status.
    **values
        The variables of the template cohort_status.html.
    """
    block = render_template("cohort_status", **values)
    with suppress(FileNotFoundError):
        with path.open("rb") as file:
            match = STATUS_PATTERN.search(file.read(STATUS_SEARCH_BYTES))
        if match and match[1] == block:
            return
        content = path.read_bytes()
        if (match := STATUS_PATTERN.search(content)) and match[1] != block:
            with atomic_write(path) as temporary_path:
                temporary_path.write_bytes(
                    content[: match.start(1)] + block + content[match.end(1) :]
                )


def _build_pictures(result: Result) -> dict[str, Any]:
    if result.images is None:
        return {"viewer": None, "planes": {}}
    display, viewer = build_viewer(result)
    montage = draw_montage(display, PRINT_PIXELS_PER_MM, background=255)
    return {
        "viewer": viewer,
        "has_intensities": bool(display.intensity.any()),
        "montage_url": to_jpeg_url(encode_jpeg(montage)),
        "planes": {d.measure: draw_index_plane(display, d) for d in result.index_drawings},
    }


def _format_diagnostics(result: Result) -> list[tuple[str, str]]:
    rows = []
    for key, value in result.quality.items():
        title, format_spec = QUALITY_FORMATS.get(key, (style.format_label(key), ".3f"))
        if np.isfinite(value):
            rows.append((title, format(value, format_spec)))
    for tissue, mean in result.model.get("intensities", {}).items():
        rows.append((f"Mean intensity of {style.format_label(tissue)} (WM = 1)", f"{mean:.3f}"))
    return rows
