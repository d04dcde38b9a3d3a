import json

import numpy as np
import pandas as pd
import pytest

from segment.analysis.evaluate import evaluate
from segment.analysis.groups import compare_groups
from segment.analysis.study import Selection
from segment.report.findings import describe_differences, describe_evaluation
from tests.builders import segment_command
from tests.report.studies import BOX_FEATURES, build_study
from tests.report.texts import MARKUP, SCRIPT_END, assert_rows_are_printed, read_table_rows

LABEL = ("--label", "group")
FEATURES = ("--features", "*_csf_fraction,hippocampus_left_ml,evans_index")


def run_analysis(command, table, directory, *options):
    table.to_csv(directory / "t.tsv", sep="\t", index=False, na_rep="n/a")
    outcome = segment_command(command, directory / "t.tsv", "-o", directory, *options)
    assert outcome.exit_code == 0, outcome.output
    return outcome


@pytest.mark.parametrize("groups", [(MARKUP, SCRIPT_END), ("a", MARKUP, SCRIPT_END)])
def test_an_evaluation_shows_the_figures_of_its_json(tmp_path, open_report, read_pdf, groups):
    table = build_study(60, 2, groups)
    run_analysis("evaluate", table, tmp_path, *LABEL, "--covariates", "age", "--permutations", 0)
    expected = json.loads((tmp_path / "evaluation.json").read_text(encoding="utf-8"))
    page = open_report(tmp_path / "report.html")
    auc, _, p, _ = page.locator(".figures b").all_inner_texts()
    assert (auc, p) == (f"{expected['auc']:.2f}", "n/a")
    assert f"classifier predicts group better than chance (AUC {auc}," in page.inner_text(
        ".finding"
    )
    cells = [int(cell.split()[0]) for cell in page.locator("#confusion td").all_inner_texts()]
    assert cells == np.ravel(expected["confusion"]).tolist()
    assert page.locator("#confusion [scope=row]").all_inner_texts() == expected["classes"]
    assert page.locator("[data-chart=means] .legend span").all_inner_texts() == expected["classes"]
    regions = page.locator("[data-chart=importance] svg title").all_text_contents()
    assert len(regions) == 12 and regions[0].startswith("Front")
    assert_rows_are_printed(read_table_rows(page, "#baselines"), read_pdf(page))


def test_null_studies_are_described_as_such():
    table, selection = build_study(), Selection(label="group")
    assert describe_differences(compare_groups(table, selection)).startswith("None of ")
    sentence = describe_evaluation(evaluate(table, selection, permutations=0))
    assert "is not shown to predict group better than chance" in sentence


def test_groups_states_its_finding_and_prints_every_column(tmp_path, open_report, read_pdf):
    table = build_study(60, 2, ("control", MARKUP)).assign(**{BOX_FEATURES[-1]: np.nan})
    run_analysis("groups", table, tmp_path, *LABEL, *FEATURES, "--covariates", "age")
    page = open_report(tmp_path / "report.html")
    marked = page.locator("#differences .marked th").all_inner_texts()
    assert sorted(name.split()[0] for name in marked) == ["Front"] * 4 + ["Hippocampus"]
    finding = page.inner_text(".finding")
    assert finding.startswith(f"5 of 13 measures differ between {MARKUP} and control")
    assert "controlling for age" in finding and f"Hippocampus left: lower in {MARKUP}" in finding
    rows = read_table_rows(page)
    by_name = {row[0]: row for row in rows}
    assert by_name["Back right lower, CSF"][-1] == "n/a"
    for name, unit, difference in (
        ("Hippocampus left", "ml", -0.8),
        (marked[-2], "% of region", 4),
    ):
        assert by_name[name][1] == unit
        assert float(by_name[name][5]) == pytest.approx(difference, rel=0.35)
    assert page.inner_text(".legend") == f"{MARKUP} minus control"
    assert_rows_are_printed(rows, read_pdf(page))


def test_a_chart_that_omits_rows_says_so_and_keeps_the_significant_ones(tmp_path, open_report):
    table, rng = build_study(40), np.random.default_rng(1)
    columns = {f"custom_r{i}_gm_ml": rng.normal(5, 0.1, 40) for i in range(84)}
    columns["custom_r83_gm_ml"] += table["group"] == "patient"
    run_analysis("groups", table.assign(**columns), tmp_path, *LABEL, "--features", "custom_*")
    page = open_report(tmp_path / "report.html")
    chart_text = page.locator("[data-chart=differences]").text_content()
    assert "40 of 84" in chart_text and "Custom r83, GM" in chart_text
    assert page.locator("#differences tbody tr").count() == 84


def test_a_protocol_confound_comes_first_and_qualifies_the_finding(tmp_path, open_report):
    table = build_study(40, 2)
    table["protocol"] = np.where(table["group"] == "patient", "t1 1x1x6mm", "t1 2x2x2mm")
    table["age"] += 30 * (table["group"] == "patient")
    run_analysis("groups", table, tmp_path, *LABEL, "--covariates", "age")
    page = open_report(tmp_path / "report.html")
    assert page.inner_text("main").startswith("protocol_confounded")
    assert page.inner_text(".finding").startswith("Confounded by protocol")


def test_a_paired_report_shows_the_difference_within_participants(tmp_path, open_report):
    before = build_study(20, groups=("before",))
    change_ml = np.random.default_rng(1).normal(-0.1, 0.02, 20)
    after = before.assign(
        group="after", hippocampus_left_ml=before["hippocampus_left_ml"] + change_ml
    )
    options = ("--paired", "--reference", "before", "--features", "hippocampus_left_ml")
    run_analysis("groups", pd.concat([before, after]), tmp_path, *LABEL, *options)
    page = open_report(tmp_path / "report.html")
    assert page.inner_text("h1") == "Paired differences by group"
    assert f"a difference of {change_ml.mean():.3f}" in page.inner_text(".finding")


def test_a_longitudinal_report_shows_rates(tmp_path, open_report, read_pdf):
    table, rng = (
        pd.concat([build_study(30).assign(years=t) for t in range(3)]),
        np.random.default_rng(1),
    )
    rate = np.where(table["group"] == "patient", -0.15, -0.05)
    table["hippocampus_left_ml"] += rate * table["years"] + rng.normal(0, 0.01, len(table))
    options = ("--time", "years", "--features", "hippocampus_left_ml")
    run_analysis("groups", table, tmp_path, *LABEL, *options)
    page = open_report(tmp_path / "report.html")
    assert "differs in rate of change between patient and control" in page.inner_text(".finding")
    headings, row = rows = read_table_rows(page)
    assert headings[3:5] == ["Rate", "Reference rate"] and row[1].startswith("ml per ")
    np.testing.assert_allclose(np.array(row[3:6], float), [-0.15, -0.05, -0.1], atol=0.01)
    assert_rows_are_printed(rows, read_pdf(page))


def test_an_association_report_shows_slopes_per_displayed_unit(tmp_path, open_report, read_pdf):
    table = build_study(200)
    noise = np.random.default_rng(1).normal(0, 0.5, 200)
    table["mmse"] = 10 * table["hippocampus_left_ml"] - 50 * table[BOX_FEATURES[0]] + noise
    run_analysis("associate", table, tmp_path, "--outcome", "mmse", *FEATURES)
    page = open_report(tmp_path / "report.html")
    finding = page.inner_text(".finding")
    assert finding.startswith("2 of 14 measures are associated with mmse")
    assert "Hippocampus left: partial r = +0.8" in finding
    rows = read_table_rows(page)
    slopes = {row[0]: float(row[3]) for row in rows[1:]}
    assert slopes["Hippocampus left"] == pytest.approx(10, rel=0.15)
    assert slopes["Front left upper, CSF"] == pytest.approx(-0.5, rel=0.4)  # per percentage point
    assert_rows_are_printed(rows, read_pdf(page))


def test_a_report_replaces_its_own_kind_and_no_other_page(tmp_path):
    for _ in range(2):
        run_analysis("groups", build_study(20), tmp_path, *LABEL)
    before = (tmp_path / "report.html").read_bytes()
    outcome = run_analysis("evaluate", build_study(20), tmp_path, *LABEL, "--permutations", 0)
    assert (tmp_path / "report.html").read_bytes() == before
    actual = {page.name for page in tmp_path.glob("*.html")}
    assert actual == {"report.html", "evaluation_report.html"}
    assert "evaluation_report.html" in outcome.stderr
