import json

import numpy as np
import pandas as pd
import pytest
from click.testing import CliRunner

from segment.cli import main
from segment.io.results import write_result
from tests.analysis.tables import FEATURES, build_box_result, build_columns, save_table

TABLE = build_columns(40, effect=3)


@pytest.fixture
def run_command(tmp_path, monkeypatch):
    """Run a command on `t.tsv`, which is TABLE with `changes`. None removes a column."""
    monkeypatch.chdir(tmp_path)

    def run_command(line, exit_code=0, **changes):
        save_table("t.tsv", {name: v for name, v in (TABLE | changes).items() if v is not None})
        outcome = CliRunner().invoke(main, line.split(), catch_exceptions=False)
        assert outcome.exit_code == exit_code, outcome.output
        return outcome

    return run_command


def read_tsv(path, **options):
    return pd.read_csv(path, sep="\t", **options)


def test_evaluate_writes_the_documented_keys(run_command, tmp_path):
    outcome = run_command(
        "evaluate t.tsv --label Group --covariates age,sex --permutations 9 -o out"
    )
    actual = json.loads((tmp_path / "out" / "evaluation.json").read_text())
    assert (actual["auc"], actual["permutation_p"], actual["format_version"]) == (1, 0.1, 1)
    assert np.sum(actual["confusion"]) == 40 and actual["balanced_accuracy"] > 0.9
    assert actual["auc_interval"][0] < 1
    assert "not diagnosis" in outcome.stderr and outcome.stdout.startswith("method\tauc")


def test_predictions_keep_ids_and_have_no_class_for_incomplete_rows(run_command):
    run_command("train t.tsv --label group -o model.json")
    run_command(
        "classify model.json t.tsv -o p.tsv", **{FEATURES[0]: [None, *TABLE[FEATURES[0]][1:]]}
    )
    actual = read_tsv("p.tsv", dtype=str, keep_default_na=False)
    assert list(actual)[:5] == ["participant_id", "predicted", "p_control", "p_patient", "outlier"]
    assert actual.iloc[0, :5].tolist() == ["0000", "n/a", "n/a", "n/a", "n/a"]
    assert actual["predicted"][1:].tolist() == TABLE["group"][1:].tolist()
    outcome = run_command("classify model.json t.tsv -o q.tsv", 2, **{FEATURES[3]: None})
    assert f"lacks 1 of the model's 12 features: {FEATURES[3]}" in outcome.stderr


def test_classify_takes_the_directory_or_the_file_of_one_result(run_command, tmp_path):
    run_command("train t.tsv --label group --covariates age,sex -o model.json")
    write_result(build_box_result(0.15), tmp_path / "result")
    for source in ("result", "result/scan_volumes.json"):
        run_command(f"classify model.json {source} --age 60 --sex woman -o p.tsv")
        assert read_tsv("p.tsv")[["scan_id", "predicted"]].values.tolist() == [["scan", "control"]]
    assert (
        "--covariate sex=" in run_command("classify model.json result --age 60 -o p.tsv", 2).stderr
    )
    assert (
        "is an input"
        in run_command("classify model.json result -o result/scan_volumes.tsv", 2).stderr
    )


def test_norms_and_groups_use_the_selected_rows_and_features(run_command):
    outcome = run_command("norms t.tsv --where group=control --covariates age -o norms.json")
    assert "Used 20 of 40 rows" in outcome.stderr
    outcome = run_command("norms t.tsv --where group=patient --calibrate norms.json -o local.json")
    assert "20 not selected" in outcome.stderr
    run_command("groups t.tsv --label group --reference patient --features front_* -o out")
    actual = read_tsv("out/groups.tsv")
    assert len(actual) == 4 and (actual.ci_high < 0).all() and set(actual.unit) == {"fraction"}


def test_a_confounded_protocol_is_the_first_message(run_command):
    outcome = run_command("groups t.tsv --label group -o out", protocol=["t1 a", "t1 b"] * 20)
    assert outcome.stderr.startswith("Flag (protocol_confounded)")


def test_paired_and_longitudinal_designs_write_their_tables_and_reports(run_command, tmp_path):
    run_command("groups t.tsv --label group --paired -o a", participant_id=np.arange(40) // 2)
    visits = {"participant_id": np.arange(40) % 10, "years": np.arange(40) // 10}
    run_command("groups t.tsv --label group --time years --features back_left* -o b", **visits)
    assert (read_tsv("a/groups.tsv").p_adjusted < 0.05).sum() == 4
    assert set(read_tsv("b/groups.tsv").unit) == {"fraction per years"}
    assert (tmp_path / "a/report.html").is_file() and (tmp_path / "b/report.html").is_file()


def test_a_harmonized_table_is_valid_input_for_associate(run_command, tmp_path):
    changes = {
        "site": np.repeat(["a", "b"], 20),
        "score": 100 * TABLE[FEATURES[5]] + TABLE["age"] / 99,
    }
    run_command("harmonize t.tsv --batch site --covariates age,group -o h.tsv", **changes)
    run_command("associate h.tsv --outcome score --covariates sex -o out")
    actual = read_tsv("out/associations.tsv")
    assert actual.feature[actual.p_adjusted < 0.05].tolist() == [FEATURES[5]]
    assert (tmp_path / "out/report.html").is_file()


@pytest.mark.parametrize("command", ["evaluate", "train", "groups"])
@pytest.mark.parametrize(
    ("options", "changes", "message"),
    [
        ("", {"group": ["a"] * 40}, "one class only"),
        ("", {"group": ["a"] * 38 + ["b"] * 2}, "'b' has 2"),
        ("", {"group": ["a", "b", "B", "a"] * 10}, "line 4: group 'B' differs from 'b' only in"),
        ("", {"group": None}, "no column named group"),
        ("", {"participant_id": ["x", *range(38), "x"]}, "for the same person, x"),
        ("", {"participant_id": [*range(39), "Mean"]}, "summary row"),
        ("", {"status": ["failed"] * 40}, "no row that can be used"),
        ("", {FEATURES[2]: 100 * TABLE[FEATURES[2]]}, "percentages"),
        ("", dict.fromkeys(FEATURES), "no measurement column"),
        ("--covariates agee", {}, "Is it age?"),
        ("--covariates age", {"age": ["7O", *TABLE["age"][1:]]}, "line 2: age '7O' is not a"),
        ("--covariates age", {"age": [f"{a:03.0f}Y" for a in TABLE["age"]]}, "Y' is not a number"),
        ("--covariates group", {}, "is the label"),
        ("--features pons*", {}, "matching pons*"),
        ("--keep-flags noise", {}, "Choose from skull_stripped"),
        ("--sheet Main", {}, "not a workbook"),
    ],
)
def test_bad_input_names_its_cause_and_writes_nothing(
    run_command, tmp_path, command, options, changes, message
):
    outcome = run_command(f"{command} t.tsv --label group {options} -o out", 2, **changes)
    assert message in outcome.stderr
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("command", ["train t.tsv --label group", "harmonize t.tsv --batch sex"])
def test_the_table_is_never_overwritten(run_command, command):
    assert "is an input" in run_command(f"{command} -o t.tsv", 2).stderr
