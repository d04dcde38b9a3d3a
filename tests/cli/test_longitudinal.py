import shutil

import pandas as pd
import pytest

from segment.io.results import read_result
from tests.builders import build_volume, save_nifti, segment_command

COLUMNS = [
    *("measure", "percent_per_year", "percent_per_year_se", "change_per_year"),
    *("change_per_year_se", "z", "p_adjusted"),
]


def test_three_visits_with_one_file_name_give_three_results_a_table_and_a_report(heads, tmp_path):
    paths = [tmp_path / f"visit{n}" / "t1.nii.gz" for n in (1, 2, 3)]
    for n, path in enumerate(paths, start=1):
        path.parent.mkdir()
        shutil.copy(heads / f"sub-{n:03}_T1w.nii.gz", path)
    out = tmp_path / "out"
    outcome = segment_command(
        "longitudinal", *paths, "--years", "0,1.2,2.5", "-o", out, "--no-maps"
    )
    assert outcome.exit_code == 0 and "Brain" in outcome.stdout
    table = pd.read_csv(out / "change.tsv", sep="\t")
    assert list(table)[: len(COLUMNS)] == COLUMNS and table["measure"].is_unique
    assert not (table["p_adjusted"] < 0.05).any()  # they are rescans of one simulated head
    results = [read_result(out / f"t1_visit-{n}_volumes.json") for n in (1, 2, 3)]
    assert all(result.settings["longitudinal"] for result in results)
    report = (out / "report.html").read_text(encoding="utf-8")
    assert report.count("data:image/jpeg") == 2 and 'href="t1_visit-3_report.html"' in report
    assert (out / "t1_visit-3_report.html").is_file()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("a.nii --years 0", "two or more visits"),
        ("a.nii b.nii --years 0,1,2", "3 times for 2 images"),
        ("a.nii b.nii --years 0,1,5", "decimal point"),
        ("a.nii b.nii --years 2,2", "all equal"),
        ("a.nii b.nii --years 0,nan", "not a finite number"),
        ("a.nii b.nii --years 0,365", "Convert days"),
        ("a.nii b.nii --years 0;1", "not a list of numbers"),
        ("a.nii c.nii --years 0,1", "c.nii"),
        ("a.nii b.nii --years 0,1", "change.tsv exists"),
    ],
)
def test_bad_input_exits_2_and_changes_no_file(arguments, message, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for seed, name in enumerate(("a.nii", "b.nii")):
        save_nifti(tmp_path / name, build_volume(seed=seed))
    (tmp_path / "change.tsv").write_text("another study")
    outcome = segment_command("longitudinal", *arguments.split(), "-o", ".")
    assert outcome.exit_code == 2 and message in outcome.stderr
    assert sorted(path.name for path in tmp_path.iterdir()) == ["a.nii", "b.nii", "change.tsv"]
    assert (tmp_path / "change.tsv").read_text() == "another study"
