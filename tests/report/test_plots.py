from dataclasses import replace

import numpy as np
import pytest
from matplotlib import pyplot
from matplotlib.figure import Figure

import segment
from segment.analysis.associate import associate
from segment.analysis.evaluate import evaluate
from segment.analysis.groups import compare_groups
from segment.analysis.norms import fit_norms
from segment.analysis.study import Selection
from tests.builders import build_result
from tests.report.studies import BOX_FEATURES, build_study
from tests.report.texts import MARKUP

MEASUREMENT = segment.Measurement.from_result(build_result())
TABLE = build_study(30, 2, ("control", "$a_$" + MARKUP))  # a label that is invalid as mathtext


def draw_plot(result, kind=None):
    ax = Figure().subplots()
    assert segment.plot(result, ax, kind) is ax
    ax.figure.draw_without_rendering()
    return ax


def get_points(ax):
    return np.hstack([line.get_data() for line in ax.lines if line.get_marker() == "o"])


@pytest.fixture(scope="module")
def norms():
    """A hippocampus of 4 ml at age 50, which loses 0.02 ml a year, with an SD of 0.2 ml."""
    table = build_study(600)
    table["hippocampus_left_ml"] -= 0.02 * (table["age"] - 50)
    return fit_norms(table, Selection(covariates=["age"], features="hippocampus_left_ml"))


def test_without_axes_a_measurement_is_plotted_as_slices_in_a_new_figure():
    pyplot.switch_backend("agg")
    ax = MEASUREMENT.plot()
    pyplot.close(ax.figure)
    assert len(ax.images) == 1
    assert [text.get_text() for text in ax.texts] == list("LRLRPA")


def test_without_maps_the_default_is_the_csf_of_each_box():
    result = segment.Measurement.from_result(build_result(images=False))
    np.testing.assert_allclose(get_points(draw_plot(result))[0], 100 * result.fraction[1:13, 0])
    with pytest.raises(segment.InputError, match="no maps"):
        result.plot(kind="slices")


def test_the_lines_of_an_index_keep_their_lengths():
    lengths = [
        np.hypot(*np.ptp(line.get_data(), axis=1))
        for line in draw_plot(MEASUREMENT, "indices").lines
    ]
    expected = [
        np.hypot(u1 - u0, v1 - v0) for u0, v0, u1, v1 in MEASUREMENT.index_drawings[0].lines_mm
    ]
    np.testing.assert_allclose(lengths, expected)
    with pytest.raises(segment.InputError, match="no hydrocephalus index"):
        replace(MEASUREMENT, index_drawings=()).plot(kind="indices")


def test_the_fitted_histogram_and_its_residuals_sum_to_the_scan():
    fitted = draw_plot(MEASUREMENT, "histogram").lines[-1].get_ydata()
    residuals = draw_plot(MEASUREMENT, "residuals").lines[0].get_ydata()[1::3]
    counts = MEASUREMENT.histogram.counts
    np.testing.assert_allclose(fitted + residuals, 100 * counts / counts.sum(), atol=1e-12)


def test_norms_plot_the_simulated_median_and_range_against_age(norms):
    ax = draw_plot(norms)
    ages, median = ax.lines[0].get_data()
    np.testing.assert_allclose(median, 4 - 0.02 * (ages - 50), atol=0.08)
    x, y = ax.collections[0].get_paths()[0].vertices.T
    assert np.abs(y - (4 - 0.02 * (x - 50))).mean() == pytest.approx(1.96 * 0.2, rel=0.1)
    assert ax.get_ylabel() == "Hippocampus left (ml)"


def test_a_scored_measurement_is_plotted_on_its_centiles_and_as_z_scores(norms):
    scored = MEASUREMENT.against(norms, {"age": 70})
    value = next(m.value for m in scored.scalars if m.name == "hippocampus_left")
    np.testing.assert_allclose(
        get_points(draw_plot(scored, "hippocampus_left_ml")), [[70], [value]]
    )
    assert get_points(draw_plot(scored, "centiles"))[0] == pytest.approx(
        (value - 3.6) / 0.2, abs=0.3
    )
    with pytest.raises(segment.InputError, match="against"):
        MEASUREMENT.plot(kind="centiles")


def test_a_comparison_plots_the_change_in_the_requested_tissue():
    later = build_result(seed=1)
    ax = draw_plot(segment.compare(MEASUREMENT, later), "gm")
    expected = dict(
        zip(later.regions, (later.volume_ml - MEASUREMENT.volume_ml)[:, 1], strict=True)
    )
    expected = {region.name.replace("_", " "): change for region, change in expected.items()}
    labels = [label.get_text().lower() for label in ax.get_yticklabels()]
    assert len(labels) > 12
    np.testing.assert_allclose(get_points(ax)[0], [expected[label] for label in labels])


def test_a_cohort_plots_a_column_against_age_without_excluded_scans():
    table = build_study(6).assign(status=["excluded", *["ok"] * 5])
    x, y = get_points(draw_plot(table, "evans_index"))
    assert sorted(zip(x, y, strict=True)) == sorted(
        table[["age", "evans_index"]][1:].itertuples(False)
    )
    with pytest.raises(segment.InputError, match="no column 'age'"):
        segment.plot(table.drop(columns="age"))


def test_the_area_under_the_plotted_roc_is_the_auc():
    evaluation = evaluate(TABLE, Selection(label="group"), permutations=0)
    x, y = draw_plot(evaluation).lines[1].get_data()
    assert np.trapezoid(y, x) == pytest.approx(evaluation.auc)
    assert len(draw_plot(evaluation, "importance").get_yticklabels()) == len(BOX_FEATURES)


def test_group_differences_are_plotted_as_effect_sizes_and_shown_as_a_table():
    result = compare_groups(TABLE, Selection(label="group"))
    np.testing.assert_allclose(get_points(draw_plot(result))[0], result.to_frame()["effect_size"])
    assert "<table" in result._repr_html_() and MARKUP not in result._repr_html_()


def test_an_association_without_covariates_is_plotted_as_pearsons_r():
    result = associate(TABLE, "age", Selection(features="evans_index"))
    assert get_points(draw_plot(result))[0] == pytest.approx(
        TABLE["age"].corr(TABLE["evans_index"])
    )


def test_an_unknown_kind_or_type_raises_an_error_with_the_choices():
    with pytest.raises(segment.InputError, match="slices, boxes, histogram, residuals"):
        MEASUREMENT.plot(kind="pie")
    with pytest.raises(segment.InputError, match="cannot be plotted"):
        segment.plot("t1.nii.gz")
