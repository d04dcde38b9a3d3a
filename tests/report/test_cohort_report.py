import re
import shutil

import numpy as np
import pandas as pd
import pytest

from segment.io.tables import write_tsv
from segment.report.cohort import ScanFiles, write_cohort_report
from segment.report.montage import write_thumbnail
from segment.report.scan import write_scan_report
from tests.builders import build_result, segment_command
from tests.report.texts import MARKUP, SCRIPT_END, assert_rows_are_printed, read_table_rows


def run_cohort(directory, *options):
    return segment_command(
        "cohort", directory / "scans.tsv", "-o", directory / "out", "-j", 1, *options
    )


def read_column(page, title):
    titles = page.locator("#scans th").all_inner_texts()
    return page.locator(f"#scans td:nth-child({titles.index(title) + 1})").all_inner_texts()


def export_qc(page, path):
    with page.expect_download() as download:
        page.click("#export")
    download.value.save_as(path)
    return path


def build_table(row_count):
    rng = np.random.default_rng(0)
    age, ids = rng.uniform(20, 90, row_count).round(1), [f"{i:05}" for i in range(row_count)]
    table = pd.DataFrame(
        {
            "scan_id": [f"sub-{i}" for i in ids],
            "participant_id": ids,
            "status": "ok",
            "flags": None,
            "message": None,
            "protocol": "t1 2x2x2mm",
            "sex": rng.choice(["F", "M"], row_count),
            "age": age.astype(str),
            "group": rng.choice(["control", "patient", "n/a"], row_count),
            "site": rng.choice(list("ABCDEFGH"), row_count),
            "intracranial_csf_fraction": 0.08 + age / 700 + rng.normal(0, 0.02, row_count),
            "intracranial_csf_fraction_se": 0.005,
            **{f"{part}_ml": rng.normal(1400, 99, row_count) for part in ("icv", "brain")},
            **{f"{part}_se_ml": 9.0 for part in ("icv", "brain")},
        }
    )
    table.loc[row_count - 2, ["status", "flags", "message"]] = "flagged", "poor_fit", "Look."
    table.loc[row_count - 1, ["status", "message"]] = "failed", "Gone."
    table.loc[row_count - 1, "intracranial_csf_fraction":] = np.nan
    return table


def write_report(table, directory, user_columns=("age", "group", "site", "sex"), files=None):
    write_cohort_report(
        table, list(user_columns), files or {}, directory, directory / "report.html"
    )
    return directory / "report.html"


@pytest.fixture(scope="module")
def study(heads, tmp_path_factory):
    """Two scans that are measured, and one whose file is not there."""
    directory = tmp_path_factory.mktemp("study")
    sheet = {
        "participant_id": [MARKUP, "002", SCRIPT_END],
        "image": [heads / "sub-001_T1w.nii.gz", heads / "sub-002_T1w.nii.gz", f"{MARKUP}.nii"],
        "age": [71, 34, 50],
        "group": [MARKUP, SCRIPT_END, MARKUP],
    }
    write_tsv(directory / "scans.tsv", sheet)
    assert run_cohort(directory).exit_code == 1
    return directory


def test_the_failed_scan_is_first_and_user_text_is_escaped(study, open_report):
    page = open_report(study / "out/report.html")
    status = read_column(page, "Status")[0]
    assert status.startswith("failed") and "does not exist" in status
    assert SCRIPT_END in read_column(page, "Scan")[0] and MARKUP in "".join(
        read_column(page, "Scan")[1:]
    )
    assert page.locator("#by-age .legend span").all_inner_texts() == [SCRIPT_END, MARKUP]


def test_a_thumbnail_leads_to_its_scans_report(study, open_report):
    page = open_report(study / "out/report.html")
    with page.context.expect_page() as opened:
        page.get_by_alt_text("Outline of sub-002").click()
    opened.value.wait_for_selector("#viewer[data-ready]")
    assert opened.value.inner_text("h1") == "sub-002"
    opened.value.get_by_text("Back to the cohort").click()
    opened.value.wait_for_url(page.url)


def test_the_exported_marks_are_read_back_by_qc(study, tmp_path, open_report):
    directory, reason = shutil.copytree(study, tmp_path / "copy"), f'"{MARKUP}\t{SCRIPT_END}, é'
    page = open_report(directory / "out/report.html")
    page.locator("#scans [type=checkbox]").first.uncheck()
    page.get_by_label("Include sub-002").uncheck()
    page.get_by_label("Reason for sub-002").fill(reason)
    page.reload()
    first = export_qc(page, directory / "qc.tsv")
    assert run_cohort(directory, "--qc", first).exit_code == 0
    table = pd.read_csv(directory / "out/cohort.tsv", sep="\t", keep_default_na=False)
    assert (table["status"] == "excluded").tolist() == [False, True, True]
    assert table["message"][1:].tolist() == [reason, "n/a"]
    second = export_qc(open_report(directory / "out/report.html"), directory / "again.tsv")
    assert sorted(second.read_bytes().splitlines()) == sorted(first.read_bytes().splitlines())


def test_no_report_leaves_none_and_a_later_run_makes_them_all(heads, tmp_path):
    write_tsv(tmp_path / "scans.tsv", {"participant_id": [1], "image": [next(heads.iterdir())]})
    run_cohort(tmp_path, "--no-report")
    assert not [*tmp_path.rglob("*.html"), *tmp_path.rglob("*.jpg")]
    run_cohort(tmp_path, "--gather-only")
    assert "sub-1_report.html" not in (tmp_path / "out/report.html").read_text(encoding="utf-8")
    run_cohort(tmp_path)
    assert "sub-1_report.html" in (tmp_path / "out/report.html").read_text(encoding="utf-8")


def test_five_thousand_scans_can_be_sorted_searched_and_exported(tmp_path, open_report):
    table = build_table(5000)
    write_thumbnail(build_result(), tmp_path / "small.jpg")
    files = dict.fromkeys(table["scan_id"], ScanFiles("scan.html", "small.jpg"))
    path = write_report(table, tmp_path, files=files)
    assert path.stat().st_size < 6e6
    page = open_report(path)
    assert [cell.split()[0] for cell in read_column(page, "Status")[:3]] == [
        "failed",
        "flagged",
        "ok",
    ]
    for _ in range(2):
        page.get_by_role("button", name="Age").click()
    page.click("#next")
    assert page.inner_text("#page") == "51 to 100 of 5000"
    ages = sorted(table["age"].astype(float), reverse=True)
    assert list(map(float, read_column(page, "Age"))) == ages[50:100]
    page.fill("#search", "sub-04321")
    page.locator("#scans img").scroll_into_view_if_needed()
    page.wait_for_function("document.querySelector('#scans img').naturalWidth > 0")
    page.get_by_label("Include sub-04321").uncheck()
    qc = pd.read_csv(export_qc(page, tmp_path / "qc.tsv"), sep="\t")
    assert len(qc) == 5000 and qc.query("include == 'no'")["scan_id"].tolist() == ["sub-04321"]
    assert page.evaluate("document.querySelectorAll('*').length") < 2000


def test_the_charts_follow_the_choices_and_a_point_leads_to_its_row(tmp_path, open_report):
    table = build_table(30)
    page = open_report(write_report(table, tmp_path))
    site_count = (table["site"][:-1] == "A").sum()
    assert f"A ({site_count})" in page.locator("#by-site").text_content()
    page.select_option("#measure", label="ICV, ml")
    page.select_option("#group", label="nothing")
    assert "All scans (29)" in page.locator("#by-group").text_content()
    assert "ICV, ml" in page.locator("#by-age").text_content()
    x, y = re.findall(r"[\d.]+", page.locator("#by-age path").last.get_attribute("d"))[:2]
    page.locator("#by-age svg").click(position={"x": float(x), "y": float(y)})
    assert read_column(page, "Scan") == ["sub-00028"]  # the first that has a value
    page.fill("#search", "")
    page.get_by_label("Filter by Status").select_option("failed")
    assert read_column(page, "Scan") == ["sub-00029"]


def test_a_cohort_with_no_ages_or_no_result_gives_a_complete_report(tmp_path, open_report):
    page = open_report(write_report(build_table(5), tmp_path, user_columns=()))
    assert "No ages were given" in page.inner_text("main")
    assert len(read_column(page, "Scan")) == 5 and page.locator("#by-group svg").is_visible()
    page = open_report(write_report(build_table(5)[-1:], tmp_path))
    assert read_column(page, "Status")[0].split() == ["failed", "Gone."]


def read_excluded(page, directory):
    qc = pd.read_csv(export_qc(page, directory / "qc.tsv"), sep="\t", keep_default_na=False)
    return dict(qc.query("include == 'no'")[["scan_id", "reason"]].to_numpy())


def test_marks_stay_with_their_scans_after_a_rerun_with_more_scans(tmp_path, open_report):
    page = open_report(write_report(build_table(6), tmp_path))
    page.get_by_label("Include sub-00002").uncheck()
    page.get_by_label("Reason for sub-00002").fill("motion")
    table = build_table(7)[::-1]
    table.loc[0, ["status", "message"]] = "excluded", "implant"
    page = open_report(write_report(table, tmp_path))
    assert read_excluded(page, tmp_path) == {"sub-00000": "implant", "sub-00002": "motion"}
    assert page.inner_text("#marks") == "Excluded: 2. Marks not yet applied: 1."
    page.on("dialog", lambda dialog: dialog.accept())
    page.click("#discard")
    page.reload()
    assert read_excluded(page, tmp_path) == {"sub-00000": "implant"}


def test_marks_from_two_tabs_are_merged_and_another_cohort_has_none(tmp_path, open_report):
    path = write_report(build_table(6), tmp_path)
    tabs = open_report(path), open_report(path)
    for index, tab in enumerate(tabs):
        tab.get_by_label(f"Include sub-0000{index}").uncheck()
    for tab in tabs:
        tab.get_by_text("Excluded: 2.").wait_for()
        assert list(read_excluded(tab, tmp_path)) == ["sub-00000", "sub-00001"]
    (tmp_path / "other").mkdir()
    assert not read_excluded(
        open_report(write_report(build_table(6), tmp_path / "other")), tmp_path
    )


def test_scans_are_filtered_by_column_and_by_flag(tmp_path, open_report):
    table = build_table(30)
    table.loc[3, ["status", "flags", "message"]] = "flagged", "cut_view,poor_fit", "Some message."
    page = open_report(write_report(table, tmp_path))

    def assert_shown(query):
        assert sorted(read_column(page, "Scan")) == table.query(query)["scan_id"].tolist()

    page.fill("#search", "M")
    assert_shown("sex == 'M'")
    page.fill("#search", "cut_view")
    assert_shown("index == 3")
    page.fill("#search", "")
    page.get_by_label("Filter by Flag").select_option("poor_fit")
    assert_shown("index in (3, 28)")
    page.get_by_label("Filter by Flag").select_option("any")
    page.get_by_label("Filter by sex").select_option("M")
    page.get_by_label("Filter by group").select_option("n/a")
    assert_shown("sex == 'M' and group == 'n/a'")


@pytest.mark.parametrize("paper", ["A4", "Letter"])
def test_the_pdf_holds_every_row_and_column_with_headings_on_each_page(
    tmp_path, open_report, read_pdf, paper
):
    table = build_table(60)
    table.loc[58, "message"] = "The fitted classes do not explain the histogram. " * 3
    write_thumbnail(build_result(), tmp_path / "small.jpg")
    files = dict.fromkeys(table["scan_id"], ScanFiles("scan.html", "small.jpg"))
    page = open_report(write_report(table, tmp_path, files=files))
    page.select_option("#measure", label="ICV, ml")
    rows = read_table_rows(page)
    page.click("#next")
    rows += read_table_rows(page)[1:]
    text = read_pdf(page, paper)
    assert len(rows) == 61
    assert_rows_are_printed(rows, text)
    pages = [page_text for page_text in text.split("\f") if "sub-000" in page_text]
    assert len(pages) > 1 and all("Status" in page_text for page_text in pages)


def test_a_scans_report_shows_its_cohort_status_and_is_rewritten_only_on_a_change(
    tmp_path, open_report
):
    table, path = build_table(3), tmp_path / "sub 1/anat/scan.html"
    path.parent.mkdir(parents=True)
    write_scan_report(build_result(), path)
    files = {"sub-00001": ScanFiles("sub 1/anat/scan.html", "missing.jpg")}
    cohort_path = write_report(table, tmp_path, files=files)
    page = open_report(path)
    assert "flagged poor_fit Look." in page.inner_text("#cohort-status")
    assert "passed the automatic" not in page.inner_text("main")
    page.get_by_text("Back to the cohort").click()
    page.wait_for_url(cohort_path.as_uri())

    reason = f"{MARKUP} <!--/cohort--> {SCRIPT_END}"
    table.loc[1, ["status", "flags", "message"]] = "excluded", None, reason
    write_report(table, tmp_path, files=files)
    assert f"excluded {reason}" in open_report(path).inner_text("#cohort-status")
    inode = path.stat().st_ino
    write_report(table, tmp_path, files=files)
    assert path.stat().st_ino == inode
