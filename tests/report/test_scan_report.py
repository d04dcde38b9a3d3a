import shutil
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from PIL import Image

import segment
from segment.analysis.norms import apply_norms, fit_norms
from segment.analysis.study import Selection
from segment.errors import Flag
from segment.image.volume import Volume, build_translation
from segment.io.columns import flatten_result
from segment.report.scan import write_scan_report
from segment.report.summary import format_with_error
from segment.results import STRUCTURE_LABELS, Images
from tests.builders import V1_FIXTURES, build_result, segment_command
from tests.report.texts import MARKUP, SCRIPT_END, assert_rows_are_printed, read_table_rows

HIPPOCAMPUS = np.s_[10:18, 22:36, 14:20]  # left and inferior, in the phantom's 1 mm voxels
CUSTOM_REGION = np.s_[40:46, 40:46, 40:46]  # right, anterior and superior


def write_report(result, directory, standing=None):
    write_scan_report(result, directory / "scan.html", standing)
    return directory / "scan.html"


def get_canvas_url(page, view_index=0):
    return page.locator("canvas").nth(view_index).evaluate("canvas => canvas.toDataURL()")


def replace_scalar(result, name, **changes):
    scalars = (replace(m, **changes) if m.name == name else m for m in result.scalars)
    return replace(result, scalars=tuple(scalars))


def build_phantom_result(custom_count=3):
    """A cube of white matter with one hippocampus, one lesion and the last custom region."""

    def build_labels(index=np.s_[:0], label=0, background=0):
        data = np.zeros((60, 60, 60), np.uint16)
        data[6:54, 6:54, 6:54] = background
        data[index] = label
        return Volume(data, build_translation(np.full(3, -30.0)))

    mask = build_labels(background=1)
    images = Images(
        scan=build_labels(HIPPOCAMPUS, 60, 100),
        cavity=mask,
        fractions={},
        tissues=build_labels(HIPPOCAMPUS, 1, 2),
        boxes=mask,
        compartments=build_labels(background=5),
        structures=build_labels(HIPPOCAMPUS, STRUCTURE_LABELS["hippocampus_left"], 2),
        lobes=build_labels(np.s_[30:54, 6:54, 6:54], 2, 1),
        wmh=build_labels(np.s_[20:26, 40:46, 40:46], 255),
        custom=build_labels(CUSTOM_REGION, custom_count),
    )
    names = [*(f"region {i}" for i in range(1, custom_count)), "海马"]
    return replace(build_result(custom=names), images=images)


@pytest.fixture(scope="module")
def run_directory(heads, tmp_path_factory):
    directory = tmp_path_factory.mktemp("run")
    image = heads / "sub-001_T1w.nii.gz"
    outcome = segment_command("run", image, "--age", 74, "--sex", "F", "-o", directory)
    assert f"Open {directory / 'sub-001_report.html'}" in outcome.stderr
    return directory


@pytest.fixture(scope="module")
def norms():
    """From 120 controls whose measures have a 5% SD about those of `build_result()`."""
    rng, row = np.random.default_rng(0), flatten_result(build_result())
    features = ["brain_ml", "hippocampus_left_ml", "evans_index", "front_left_upper_csf_fraction"]
    table = pd.DataFrame({name: row[name] * rng.normal(1, 0.05, 120) for name in features})
    table = table.assign(participant_id=[f"p{i}" for i in range(120)], age=np.linspace(20, 85, 120))
    return fit_norms(table, Selection(covariates=["age"], features=",".join(features)))


def test_a_run_reports_the_values_and_centiles_of_its_files(run_directory, heads, open_report):
    page, result = open_report(run_directory / "sub-001_report.html"), segment.load(run_directory)
    summary, regions = page.inner_text("#summary"), page.inner_text("#regions")
    for row in result.to_frame().itertuples():
        expected = format_with_error(row.volume_ml, row.volume_se_ml)
        assert expected in (summary if row.scheme == "whole" else regions)
    for measure in result.scalars:
        assert format_with_error(measure.value, measure.se) in summary + regions
    scores = pd.read_csv(run_directory / "sub-001_norms.tsv", sep="\t").set_index("region")
    rows = {row[0]: row for row in read_table_rows(page, "#volumes")}
    assert rows["Hippocampus left"][-2] == f"{scores['z']['hippocampus_left']:+.1f}"
    assert "IXI" in page.inner_text("#reference") and "Age 74" in page.inner_text("header")
    assert page.locator("#planes svg").count() == len(result.index_drawings) > 0
    sections = page.locator("section[id]").evaluate_all("all => all.map(section => section.id)")
    assert sections == ["summary", "centiles", "planes", "viewer", "regions", "diagnostics"]
    assert str(heads) not in page.content()

    page.click("#copy")
    methods = page.evaluate("getSelection().toString()")
    assert "T1-weighted" in methods and f"segment {segment.__version__}" in methods
    assert "2.5 \N{MULTIPLICATION SIGN} 2.5" in methods and "U-Net" in methods


@pytest.mark.parametrize("paper", ["A4", "Letter"])
def test_the_pdf_holds_every_table_column_and_no_black_panel(
    run_directory, tmp_path, open_report, read_pdf, paper
):
    page = open_report(run_directory / "sub-001_report.html")
    rows, text = read_table_rows(page), read_pdf(page, paper)
    assert len(rows) > 100
    assert_rows_are_printed(rows, text)
    first_page = text.split("\f")[0]
    assert all(part in first_page for part in ("Hippocampus", "Callosal angle", "Reference."))
    subprocess.run(["pdftoppm", "-gray", "-r", "30", "page.pdf", "page"], cwd=tmp_path, check=True)
    black_fractions = [np.mean(np.asarray(Image.open(p)) < 30) for p in tmp_path.glob("*.pgm")]
    assert max(black_fractions) < 0.05


def test_each_control_changes_the_picture(tmp_path, open_report):
    result = build_result()
    result.images.wmh.data[4:8, 4:8] = 255  # a lesion in every axial slice
    page = open_report(write_report(result, tmp_path))
    pictures = []
    for layer in (
        "structures",
        "tissues",
        "wmh",
        "lobes",
        "csf_spaces",
        "compartments",
        "",
        "boxes",
    ):
        page.select_option("[name=layer]", layer)
        pictures.append(get_canvas_url(page))
    for name, value in (("opacity", "1"), ("zoom", "2"), ("brightness", "2")):
        page.fill(f"[name={name}]", value)
        pictures.append(get_canvas_url(page))
    page.fill("[name=zoom]", "1")
    for name in ("outlines", "mask", "crosshair"):
        page.click(f"[name={name}]")
        pictures.append(get_canvas_url(page))
    assert len(set(pictures)) == len(pictures)


def test_a_hippocampus_can_be_zoomed_to_and_stepped_through_in_every_voxel(tmp_path, open_report):
    page = open_report(write_report(build_phantom_result(), tmp_path))
    page.locator("#key").get_by_text("Hippocampus left").click()
    assert page.inner_text("#readout").startswith("Hippocampus left · Grey matter · Frontal left")
    assert float(page.input_value("[name=zoom]")) > 1
    axial, _, sagittal = page.locator("#viewer figcaption").all_inner_texts()
    assert axial.endswith("inferior") and sagittal.endswith("left")
    coronal_slider, slice_count = page.get_by_role("slider", name="Coronal slice"), 0
    for index in range(20, 38):
        coronal_slider.fill(str(index))
        slice_count += "Hippocampus" in page.inner_text("#readout")
    assert slice_count == 14

    coronal_slider.fill("28")
    page.select_option("[name=layer]", "")
    page.fill("[name=zoom]", "1")
    read_row = """canvas => [...canvas.getContext("2d").getImageData(
        0, (1 - 18.5 / 60) * canvas.height, canvas.width, 1).data]"""
    row = page.locator("canvas").nth(1).evaluate(read_row)[::4]
    left, right = (row[int(x * len(row))] for x in (0.2, 0.8))
    assert left / right == pytest.approx(0.6, abs=0.05)  # the hippocampus is drawn on the left


def test_a_click_moves_the_crosshair_and_the_other_views(tmp_path, open_report):
    page = open_report(write_report(build_phantom_result(), tmp_path))
    axial = page.locator("canvas").first
    box = axial.bounding_box()
    assert page.locator(".picture").get_by_text("L").first.bounding_box()["x"] < box["x"]
    axial.click(position={"x": 0.75 * box["width"], "y": 0.75 * box["height"]})
    _, coronal, sagittal = page.locator("#viewer figcaption").all_inner_texts()
    assert coronal.endswith("mm posterior") and sagittal.endswith("mm right")
    assert "Frontal right" in page.inner_text("#readout")
    axial.hover(position={"x": 23 / 60 * box["width"], "y": 17 / 60 * box["height"]})
    assert "Lesion" in page.inner_text("#readout")


@pytest.mark.parametrize("custom_count", [60, 300])
def test_a_custom_region_is_drawn_and_found_with_its_total_under_fixed_headings(
    tmp_path, open_report, custom_count
):
    result = build_phantom_result(custom_count)
    page = open_report(write_report(result, tmp_path))
    page.locator("#custom tr").nth(50).scroll_into_view_if_needed()
    assert page.locator("#custom thead th").first.bounding_box()["y"] == pytest.approx(0, abs=1)
    rows = {row[0]: row for row in read_table_rows(page, "#custom")}
    region = next(r for r in result.regions if r.name == "region 7")
    assert float(rows["region 7"][1]) == pytest.approx(region.n_voxels / 1000, abs=0.05)
    page.fill("#search", "海马")
    assert page.locator("#regions tbody tr:visible").count() == 1
    page.locator("#custom").get_by_text("海马").click()
    assert page.input_value("[name=layer]") == "custom"
    assert page.inner_text("#readout").endswith("海马")
    directions = [text.split()[-1] for text in page.locator("#viewer figcaption").all_inner_texts()]
    assert directions == ["superior", "anterior", "right"]


def test_flags_come_first_and_user_text_is_escaped(tmp_path, open_report):
    flags = (Flag("resampled", f"{MARKUP}.nii {SCRIPT_END}"),)
    result = build_result(MARKUP, custom=(MARKUP, SCRIPT_END), flags=flags)
    result = replace(result, images=replace(result.images, custom=result.images.boxes))
    page = open_report(write_report(result, tmp_path))
    assert page.inner_text("h1") == MARKUP and page.title().startswith(MARKUP)
    assert page.inner_text("main").startswith(f"resampled {flags[0].message}")
    _, measured, outside = read_table_rows(page, "#custom")
    assert measured[0] == MARKUP and outside == [SCRIPT_END, *["n/a"] * 6]
    page.select_option("[name=layer]", "custom")
    assert page.locator("#key button").all_inner_texts() == [MARKUP, SCRIPT_END]


def test_a_missing_value_has_its_reason_and_t1_lesions_are_hypointensities(tmp_path, open_report):
    result = build_result(images=False, whole_cavity=False)
    result = replace_scalar(result, "callosal_angle", value=np.nan, note="Slices of 8 mm.")
    result = replace_scalar(result, "wmh", note="T1 hypointensities")
    result.volume_ml[1:] = np.nan
    page = open_report(write_report(result, tmp_path))
    title, value, *_ = read_table_rows(page, "#indices")[3]
    assert " ".join(title.split()) == "Callosal angle Slices of 8 mm." and value == "n/a"
    text = page.inner_text("main")
    assert "White-matter hypointensities" in text and "hyperintensities" not in text
    assert "no slices" in text and "Inside the mask" in text and "nan" not in text.lower().split()


def test_a_result_of_format_version_1_gets_a_report_of_its_own_method(tmp_path, open_report):
    result = segment.load(shutil.copytree(V1_FIXTURES / "result", tmp_path / "result"))
    page = open_report(write_report(result, tmp_path))
    expected = format_with_error(result.volume_ml[0, 0], result.total.se_ml[0, 0])
    assert ["CSF", expected] in [row[:2] for row in read_table_rows(page, "#volumes")]
    assert "U-Net" not in page.inner_text("#methods")
    assert "only the maps are shown" in page.inner_text("#viewer")
    assert page.locator("#indices, #structures").count() == 0


def test_norms_add_centiles_charts_and_a_finding(norms, tmp_path, open_report):
    result = build_result()
    result = replace_scalar(result, "hippocampus_left", value=2.8)  # 6 SDs below the controls
    result.volume_ml[1] = 40, 40, 39, 1  # a third is CSF, where controls have 15 ± 1%
    standing = apply_norms(result, norms, {"age": 50})
    page = open_report(write_report(result, tmp_path, standing))
    assert page.inner_text(".finding").endswith("1 of 3 main measures: Hippocampus left (low).")
    assert read_table_rows(page, "#volumes")[8][-1] == "<0.1"
    assert page.locator("#centiles figcaption").all_inner_texts() == [
        "Brain, ml",
        "Hippocampus left, ml",
        "Evans index",
    ]
    paths = page.locator("[data-chart=hippocampus_left] path")
    band, point = paths.nth(paths.count() - 5).bounding_box(), paths.last.bounding_box()
    assert point["y"] > band["y"] + band["height"]
    assert (point["x"] - band["x"]) / band["width"] == pytest.approx(30 / 65, abs=0.04)
    assert standing.population in page.inner_text("#reference")
    assert page.locator("#norms .marked th").all_inner_texts() == ["Front left upper, CSF"]


def test_an_age_outside_the_reference_gets_volumes_but_no_centile(norms, tmp_path, open_report):
    measurement = segment.Measurement.from_result(build_result()).against(norms, {"age": 9})
    page = open_report(write_report(measurement, tmp_path, measurement.standing))
    assert "outside_norms" in page.inner_text("#flags")
    assert page.locator(".finding, #centiles").count() == 0
    title, value, *_, centile = read_table_rows(page, "#volumes")[2]
    assert (title, centile) == ("Brain", "n/a") and "±" in value


def test_a_page_of_incompressible_images_is_under_two_megabytes(tmp_path):
    noise = np.random.default_rng(0).integers(0, 256, (170, 190, 160), np.uint8)
    scan, ones = Volume(noise, np.eye(4)), Volume(np.ones_like(noise), np.eye(4))
    images = Images(scan, ones, {}, scan.with_data(noise % 4), ones, ones, custom=scan)
    names = [f"ctx-lh-region-with-a-long-name-{i}" for i in range(1500)]
    registration = {"quality": {"registration": 1}, "model": {"atlas_to_scan": np.eye(4)}}
    result = replace(build_result(custom=names), images=images, **registration)
    result.model["atlas_to_scan"][:3, 3] = 85, 110, 70
    assert 0.5e6 < write_report(result, tmp_path).stat().st_size < 2e6


def test_saving_without_a_report_removes_the_earlier_one(tmp_path):
    measurement = segment.Measurement.from_result(build_result())
    for report in (True, False):
        measurement.save(tmp_path, report=report)
        assert (tmp_path / "scan_report.html").exists() == report


def test_a_report_imports_no_large_library(run_directory, tmp_path):
    code = """import sys, segment
from segment.analysis.norms import load_norms
segment.load(sys.argv[1]).against(load_norms("builtin"), {"age": 74, "sex": "F"}).save(sys.argv[2])
print(*sys.modules)"""
    command = [sys.executable, "-c", code, run_directory, tmp_path]
    modules = set(subprocess.check_output(command, text=True).split())
    assert "jinja2" in modules
    assert not {"matplotlib", "pandas", "scipy.special", "scipy.ndimage", "scipy.linalg"} & modules
