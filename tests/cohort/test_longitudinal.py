"""Which visits are measured jointly, at which times, and when again."""

from types import SimpleNamespace

import pytest

from segment.cohort.longitudinal import parse_times
from segment.errors import Flag, InputError
from segment.io.scans import Scan
from segment.io.tables import write_tsv

SHEET = """participant_id,session_id,image,Age
a,late,raw/1.nii.gz,62.5
a,early,raw/2.nii.gz,60
a,middle,raw/3.nii.gz,61
a,undated,raw/4.nii.gz,n/a
b,only,raw/5.nii.gz,70
"""


@pytest.fixture
def calls(study, monkeypatch):
    """The names and times of the visits in each joint measurement."""
    calls = []

    def measure_change(visits, years):
        calls.append(([visit.name for visit in visits], list(years)))
        if max(years) > 50:
            raise InputError(f"{study.root}/raw/1.nii.gz is of another head.")
        return SimpleNamespace(results=(), flags=(Flag("code", ""),), span=max(years))

    def write_longitudinal(change, directory, converted, **_):
        assert not converted
        write_tsv(directory / "change.tsv", {"measure": ["icv", "brain"], "z": [0, change.span]})

    monkeypatch.setattr("segment.cohort.longitudinal.measure_change", measure_change)
    monkeypatch.setattr("segment.cohort.longitudinal.write_longitudinal", write_longitudinal)
    study.write("scans.csv", SHEET)
    for number in (4, 5):
        study.write_image(f"raw/{number}.nii.gz", number)
    return calls


def test_dated_visits_are_measured_in_order_and_again_only_if_one_changes(study, calls, caplog):
    for _ in range(2):
        study.run("--longitudinal", "age")
    assert calls == [(["sub-a_ses-early", "sub-a_ses-middle", "sub-a_ses-late"], [0, 1, 2.5])]
    assert "such as sub-a_ses-undated, have no time" in caplog.text
    rows = study.read_table("change.tsv").to_numpy().tolist()
    assert rows == [["a", "3", "code", "icv", "0"], ["a", "3", "code", "brain", "2.5"]]
    study.write_image("raw/3.nii.gz", 9)
    study.run("--longitudinal", "age")
    qc = study.write("qc.csv", "scan_id,include\nsub-a_ses-early,no\n")
    study.run("--longitudinal", "age", "--qc", qc, "--gather-only", exit_code=1)
    assert study.read_table("change.tsv").empty
    study.run("--longitudinal", "age")
    assert [years for _, years in calls[1:]] == [[0, 1, 2.5], [0, 1.5]]


def test_a_job_array_measures_visits_and_gathering_stacks_them(study, calls):
    study.run("--longitudinal", "age", "--participant-label", "a", "b")
    study.run("--longitudinal", "age", "--gather-only")
    assert (len(calls), len(study.read_table("change.tsv"))) == (1, 2)


def test_a_participant_whose_visits_fail_keeps_the_single_results(study, calls):
    study.write("scans.csv", SHEET.replace("62.5", "162.5"))
    messages = study.run("--longitudinal", "age", exit_code=1)
    assert "Failed sub-a (longitudinal): The image of scans.csv, line 2 is of another" in messages
    assert study.read_column("status") == ["ok"] * 5


def parse_cells(*cells, column="time"):
    scans = [
        Scan(f"sub-{i}", "", "", None, columns={"time": cell, "age_months": cell})
        for i, cell in enumerate(cells)
    ]
    return list(parse_times(scans, column).values())


def test_times_are_years_or_iso_dates():
    assert parse_cells("0", "", "1,5") == [0, 1.5]
    start, end = parse_cells("2020-03-01", "2024-03-01T00:00:00")
    assert end - start == pytest.approx(4)


@pytest.mark.parametrize(
    ("cells", "column", "cause"),
    [
        (["0", "1"], "visit", "no such column.*time"),
        (["01/02/2020", "01/03/2021"], "time", "YYYY-MM-DD.*sub-0.*01/02/2020"),
        (["2020-01-01", "2020-13-01"], "time", "2020-13-01"),
        (["43904", "43950"], "time", "serial dates"),
        (["6", "18"], "age_months", "days, weeks or months"),
        (["2020-01-01", "1.5"], "time", "2020-01-01"),
    ],
)
def test_other_times_are_an_error(cells, column, cause):
    with pytest.raises(InputError, match=cause):
        parse_cells(*cells, column=column)
