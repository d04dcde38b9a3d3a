import io
from dataclasses import replace
from pathlib import Path

import pandas as pd
import pytest

from segment.io.results import write_result
from tests.builders import build_result, segment_command

RELEASED_COLUMNS = [
    *("scheme", "region", "tissue", "volume_a_ml", "volume_b_ml", "change_ml", "change_se_ml"),
    *("change_percent", "z", "p_adjusted", "error_used", "change_ml_per_year"),
    *("change_se_ml_per_year", "change_percent_per_year"),
]


@pytest.fixture(autouse=True)
def _write_two_results(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    before = build_result(images=False)
    volume_ml = before.volume_ml.copy()
    volume_ml[0, :2] += 12, -12
    write_result(before, "a")
    write_result(replace(before, volume_ml=volume_ml), "b")


def test_compare_prints_a_short_table_and_writes_the_full_one_with_a_report():
    outcome = segment_command("compare", "a", "b", "--years", 2, "-o", "change.tsv")
    table = pd.read_csv("change.tsv", sep="\t")
    assert list(table) == [*RELEASED_COLUMNS, "unit"]
    assert table["change_ml"][:2].tolist() == pytest.approx([12, -12])
    assert "Hippocampus left" in outcome.stdout and len(outcome.stdout.splitlines()) < 20
    assert "not beyond normal ageing" in outcome.stderr
    assert "Open change.html" in outcome.stderr and Path("change.html").is_file()


def test_a_dash_prints_the_full_table_and_writes_no_file():
    outcome = segment_command("compare", "a", "b", "-o", "-")
    assert pd.read_csv(io.StringIO(outcome.stdout), sep="\t")["change_ml"][0] == pytest.approx(12)
    assert sorted(path.name for path in Path().iterdir()) == ["a", "b"]


def test_the_report_replaces_only_a_report_of_compare():
    Path("notes.html").write_text("notes")
    outcome = segment_command("compare", "a", "b", "-o", "notes.tsv")
    assert outcome.exit_code == 2 and not Path("notes.tsv").exists()
    assert segment_command("compare", "a", "b", "-o", "notes.tsv", "--no-report").exit_code == 0
    assert Path("notes.html").read_text() == "notes"
    assert [segment_command("compare", "a", "b", "-o", "c.tsv").exit_code for _ in "12"] == [0, 0]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("a nowhere", "does not exist"),
        ("a b --years 0", "above 0"),
        ("a b -o a", "is a directory"),
        ("a b -o a/scan_volumes.tsv", "would be overwritten"),
    ],
)
def test_bad_input_exits_2_with_its_cause(arguments, message):
    outcome = segment_command("compare", *arguments.split())
    assert outcome.exit_code == 2 and message in outcome.stderr
