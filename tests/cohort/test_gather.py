"""The table, from built results."""

import json
import re

import numpy as np
import openpyxl
import pandas as pd
import pytest

from segment.cohort.checks import flag_outliers, pool_intensities
from segment.cohort.gather import Cohort, gather_table
from segment.cohort.output import write_tables
from segment.cohort.records import Record, Settings
from segment.errors import Flag, InputError
from segment.io.results import write_result
from segment.io.scans import Scan
from segment.io.workbook import write_workbook
from segment.results import MEASURE_UNITS, SCHEMES
from tests.builders import build_result

TEXTS = ['=HYPERLINK("x")', '<b>"x"&', "a\tb\nc"]
TYPICAL_QUALITY = {"contrast": 0.35, "noise": 0.04, "matusita": 0.01}


def build_cohort(out, results, contrasts=None, **states):
    scans = [
        Scan(
            r.name,
            r.name[4:],
            "",
            None,
            columns={"note": TEXTS[i % 3], "site": "01", "age": "61.5"},
        )
        for i, r in enumerate(results)
    ]
    records = {}
    for scan, result, contrast in zip(
        scans, results, contrasts or [None] * len(scans), strict=True
    ):
        write_result(result, out / scan.directory)
        settings = Settings(contrast, None, "automatic")
        records[scan.scan_id] = Record(
            version="",
            settings=settings,
            stamps={},
            checksums={},
            outputs={},
            extras=frozenset(),
            protocol="t1",
        )
    return Cohort(out, scans, records, states.get("failures", {}), states.get("excluded", {}))


def build_results(count, **changes):
    return [build_result(f"sub-{i:03}", i, images=False, **changes) for i in range(count)]


def read_cells(path):
    return pd.read_csv(path, sep="\t", dtype=str, keep_default_na=False)


def test_each_row_has_its_results_numbers_and_each_column_is_described(tmp_path):
    results = build_results(3)
    write_tables(build_cohort(tmp_path, results), report=False)
    table = pd.read_csv(tmp_path / "cohort.tsv", sep="\t")
    assert list(json.loads((tmp_path / "cohort.json").read_text())) == list(table.columns)
    assert table["icv_ml"].tolist() == [1440] * 3
    assert table.loc[:, "icv_ml":"callosal_angle_se_deg"].shape[1] == 2 * len(MEASURE_UNITS)
    for (_, row), result in zip(table.iterrows(), results, strict=True):
        assert row["brain_ml"] == pytest.approx(result.volume_ml[0, 1:3].sum())
        assert row["front_left_upper_gm_ml"] == pytest.approx(result.volume_ml[1, 1])
        names = [region.name for region in result.regions]
        for name in ("ventricles", "frontal_left", "sylvian_right"):
            assert row[f"{name}_csf_se_ml"] == pytest.approx(
                result.total.se_ml[names.index(name), 0]
            )
        scalars = {measure.name: measure for measure in result.scalars}
        for name, value, se in (
            ("hippocampus_left", "hippocampus_left_ml", "hippocampus_left_se_ml"),
            ("evans_index", "evans_index", "evans_index_se"),
            ("callosal_angle", "callosal_angle_deg", "callosal_angle_se_deg"),
        ):
            assert (row[value], row[se]) == pytest.approx((scalars[name].value, scalars[name].se))
        assert row["intracranial_wm_percent_icv"] == pytest.approx(result.volume_ml[0, 2] / 14.4)


def test_a_users_text_is_verbatim_in_the_tsv_and_never_a_formula_in_the_workbook(tmp_path):
    write_tables(build_cohort(tmp_path, build_results(3)), report=False)
    table = read_cells(tmp_path / "cohort.tsv")
    assert table["note"].tolist() == TEXTS
    assert table["participant_id"].tolist() == ["000", "001", "002"]
    header, first, *_ = openpyxl.load_workbook(tmp_path / "cohort.xlsx").active.iter_rows()
    cells = {name.value: (c.value, c.data_type) for name, c in zip(header, first, strict=True)}
    assert cells["note"] == (TEXTS[0], "s")
    assert (cells["participant_id"], cells["site"]) == (("000", "s"), ("01", "s"))
    assert (cells["age"], cells["icv_ml"]) == ((61.5, "n"), (1440, "n"))


def test_statuses_and_the_long_table_follow_flags_failures_and_exclusions(tmp_path, monkeypatch):
    monkeypatch.setattr("segment.cohort.output.ROWS_PER_CHUNK", 2)
    results = [*build_results(4), build_result("sub-004", flags=(Flag("a", "A."), Flag("b", "B.")))]
    failures, excluded = {"sub-001": "gone", "sub-003": "gone"}, {"sub-002": "moved", "sub-003": ""}
    write_tables(
        build_cohort(tmp_path, results, failures=failures, excluded=excluded), report=False
    )
    table = read_cells(tmp_path / "cohort.tsv")
    assert table["status"].tolist() == ["ok", "failed", "excluded", "excluded", "flagged"]
    assert table["message"].tolist() == ["n/a", "gone", "moved", "n/a", "A. B."]
    assert (table["flags"][4], table["icv_ml"][1]) == ("a,b", "n/a")
    long = read_cells(tmp_path / "volumes.tsv")
    row_count = 4 * sum(map(len, SCHEMES.values()))
    assert long["scan_id"].value_counts().to_dict() == {"sub-000": row_count, "sub-004": row_count}


def test_custom_regions_get_distinct_names_that_r_accepts(tmp_path):
    results = build_results(1, custom=("Left-WM", "Left WM", "Gyrus médian", "海馬"))
    frame = gather_table(build_cohort(tmp_path, [*results, build_result("sub-001")])).frame
    prefixes = [name[:-7] for name in frame.filter(regex="^custom.*_csf_ml")]
    assert prefixes == ["custom_Left_WM_1", "custom_Left_WM_2", "custom_Gyrus_median", "custom_4"]
    assert all(re.fullmatch(r"[a-z]\w*", name, re.ASCII) for name in frame)
    assert frame["custom_Left_WM_1_csf_ml"].isna().tolist() == [False, True]


def test_mixed_versions_or_settings_are_refused_and_no_table_is_written(tmp_path):
    versions = [*build_results(1), build_result("sub-001", 1, version="0.0.1")]
    with pytest.raises(InputError, match=r"mixed versions.*sub-001: 0\.0\.1"):
        write_tables(build_cohort(tmp_path, versions), report=False)
    with pytest.raises(InputError, match="mixed settings of --contrast"):
        write_tables(build_cohort(tmp_path, build_results(2), [None, "t2"]), report=False)
    assert not (tmp_path / "cohort.tsv").exists()


def test_a_table_too_wide_for_one_sheet_goes_on_in_the_next(tmp_path, monkeypatch):
    monkeypatch.setattr("segment.io.workbook.MAX_COLUMNS", 3)
    write_workbook(tmp_path / "t.xlsx", pd.DataFrame([[1, 2, 3, 4]], columns=list("abcd")), "t")
    sheets = pd.read_excel(tmp_path / "t.xlsx", sheet_name=None)
    assert [list(sheet) for sheet in sheets.values()] == [["a", "b", "c"], ["a", "d"]]


def test_a_scan_is_an_outlier_only_within_its_protocol():
    rng = np.random.default_rng(0)
    quality = {
        f"s{i}": {k: v * rng.lognormal(0, 0.1) for k, v in TYPICAL_QUALITY.items()}
        for i in range(200)
    }
    quality["noisy"] = quality["other_scanner"] = TYPICAL_QUALITY | {"noise": 0.12}
    quality["quiet"] = TYPICAL_QUALITY | {"noise": 0.01}
    quality["flat"] = TYPICAL_QUALITY | {"contrast": 0.1, "matusita": 0.05}
    flags = flag_outliers(dict.fromkeys(quality, "a") | {"other_scanner": "b"}, quality)
    assert {scan: [flag.code for flag in actual] for scan, actual in flags.items()} == {
        "noisy": ["cohort_noise"],
        "flat": ["cohort_contrast", "cohort_fit"],
    }


def test_pooled_intensities_are_the_median_of_a_protocols_included_scans():
    intensities = {
        scan: {"gm": gm} for scan, gm in zip("abcde", (0.6, 0.7, 0.9, 0.1, 0.5), strict=True)
    }
    actual = pool_intensities(dict(zip("abcde", "xxxxy", strict=True)), intensities, excluded={"d"})
    assert [actual[scan]["gm"] for scan in "abcde"] == [0.7, 0.7, 0.7, 0.7, 0.5]
