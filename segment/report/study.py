"""The reports of `evaluate`, `groups` and `associate`."""

from pathlib import Path
from typing import Any

from segment.analysis.significance import ALPHA
from segment.io.atomic import atomic_write
from segment.report import findings, study_charts
from segment.report.page import is_page, write_page
lazy from segment.analysis.associate import Associations
lazy from segment.analysis.evaluate import Evaluation
lazy from segment.analysis.groups import GroupDifferences

REPORT = "report.html"


def write_evaluation_report(found: Evaluation, folder: str | Path) -> Path:
    """Write the report of an evaluation into `folder`, and return its path."""
    charts = {
        "roc": study_charts.build_roc_chart(found),
        "calibration": study_charts.build_calibration_chart(found),
        "importance": study_charts.build_importance_chart(found),
        "means": study_charts.build_class_mean_chart(found),
    }
    finding = findings.describe_evaluation(found)
    return write_study_report(
        Path(folder), "evaluation", result=found, finding=finding, charts=charts
    )


def write_groups_report(found: GroupDifferences, folder: str | Path) -> Path:
    """Write the report of group differences, of any design, into `folder`, and return its path."""
    return write_study_report(
        Path(folder),
        "groups",
        result=found,
        finding=findings.describe_differences(found),
        alpha=ALPHA,
        charts={"differences": study_charts.build_difference_chart(found)},
    )


def write_association_report(result: Associations, output_directory: str | Path) -> Path:
    """Write the report of associations into `output_directory`, and return its path."""
    return write_study_report(
        Path(output_directory),
        "associations",
        result=result,
        finding=findings.describe_associations(result),
        alpha=ALPHA,
        charts={"associations": study_charts.build_association_chart(result)},
    )


def write_study_report(directory: Path, kind: str, **values: Any) -> Path:
    """Write a page atomically, without replacing a page of another kind, such as a cohort's.

    Parameters
    ----------
    directory
        Receives `report.html`, or `<kind>_report.html` if another kind of page has that name.
    kind, **values
        As in `write_page`.

    Returns
    -------
    The path of the page.
    """
    path = directory / REPORT
    if path.exists() and not is_page(path, kind):
        path = directory / f"{kind}_{REPORT}"
    with atomic_write(path) as temporary_path:
        write_page(temporary_path, kind, **values)
    return path
