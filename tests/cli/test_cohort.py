"""Cohorts that are really measured, in worker processes. tests/cohort covers the bookkeeping."""

import json
import os
import shutil
import signal
import subprocess
import sys
import time
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pandas as pd
import psutil
import pytest
from click.testing import CliRunner

import segment
from segment.cli.cohort import bids_app
from segment.cohort.sources import read_source
from tests.builders import segment_command

MANIFEST = Path(__file__).parents[2] / "data_manifest.yaml"
TIMEOUT_SECONDS = 120
OPTIONS = ("--no-report", "-j", 1)


def read_table(directory, name="cohort.tsv"):
    return pd.read_csv(directory / name, sep="\t", dtype={"participant_id": str})


def list_records(directory):
    return {file: file.stat().st_mtime_ns for file in directory.rglob(".sub-*_record.json")}


def wait_until(condition):
    deadline = time.monotonic() + TIMEOUT_SECONDS
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def is_running(process):
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


@contextmanager
def start_cohort(source, output_directory):
    arguments = map(str, ("cohort", source, "-o", output_directory, *OPTIONS))
    with psutil.Popen(
        [sys.executable, "-m", "segment", *arguments],
        stderr=subprocess.PIPE,
        text=True,
        start_new_session=True,
        # A shell's background job ignores Ctrl-C, and its children would inherit that.
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as process:
        try:
            yield process
        finally:
            if process.poll() is None:
                process.kill()


@pytest.fixture(scope="module")
def study(heads, tmp_path_factory):
    """A BIDS dataset `raw` of two visits of one head, and `out`, from an undisturbed run."""
    root = tmp_path_factory.mktemp("study")
    for number in (1, 2):
        image = root / f"raw/sub-007/ses-{number}/anat/sub-007_ses-{number}_T1w.nii.gz"
        image.parent.mkdir(parents=True)
        shutil.copy(heads / f"sub-00{number}_T1w.nii.gz", image)
    sessions = "session_id\tacq_time\nses-1\t2020-01-01T09:00:00\nses-2\t2022-01-01\n"
    (root / "raw/sub-007/sub-007_sessions.tsv").write_text(sessions)
    outcome = segment_command("cohort", root / "raw", "-o", root / "out", *OPTIONS)
    assert outcome.exit_code == 0, outcome.output
    return root


def test_a_row_has_the_numbers_of_a_single_run(study, heads):
    row = read_table(study / "out").iloc[0]
    expected = segment.measure(heads / "sub-001_T1w.nii.gz")
    for cell in expected.to_frame().itertuples():
        actual = row[[f"{cell.region}_{cell.tissue}_{suffix}" for suffix in ("ml", "se_ml")]]
        np.testing.assert_allclose(actual.tolist(), [cell.volume_ml, cell.volume_se_ml], 1e-8)
    for volume in expected.measures.query("unit == 'ml'").itertuples():
        actual = row[[f"{volume.measure}_ml", f"{volume.measure}_se_ml"]]
        np.testing.assert_allclose(actual.tolist(), [volume.value, volume.se], 1e-8)


def test_a_killed_run_leaves_no_worker_and_resumes_to_the_same_table(study, tmp_path):
    with start_cohort(study / "raw", tmp_path) as process:
        wait_until(lambda: list_records(tmp_path))
        children = process.children()
        process.kill()
    wait_until(lambda: not any(map(is_running, children)))
    finished = list_records(tmp_path)
    outcome = segment_command("cohort", study / "raw", "-o", tmp_path, *OPTIONS)
    assert f"Measured {2 - len(finished)} of 2" in outcome.stderr
    assert finished.items() <= list_records(tmp_path).items()
    assert (tmp_path / "cohort.tsv").read_text() == (study / "out/cohort.tsv").read_text()


def test_ctrl_c_stops_without_a_traceback(study, tmp_path):
    with start_cohort(study / "raw", tmp_path) as process:
        wait_until(lambda: list_records(tmp_path))
        os.killpg(process.pid, signal.SIGINT)
        messages = process.communicate()[1]
    assert process.returncode == 130
    assert "run again" in messages
    assert "Traceback" not in messages
    assert not (tmp_path / "cohort.tsv").exists()


def test_a_dask_worker_gives_the_same_table(study, tmp_path):
    distributed = pytest.importorskip("distributed")
    directory = shutil.copytree(study / "out", tmp_path / "out")
    shutil.rmtree(directory / "sub-007/ses-2")
    options = {"host": "127.0.0.1", "dashboard_address": None, "local_directory": tmp_path}
    with distributed.LocalCluster(n_workers=1, threads_per_worker=1, **options) as cluster:
        address = cluster.scheduler_address
        segment.measure_cohort(study / "raw", directory, scheduler=address, report=False)
    assert (directory / "cohort.tsv").read_text() == (study / "out/cohort.tsv").read_text()


def test_the_bids_app_writes_no_table_until_the_group_level(study, tmp_path):
    def run_app(*args):
        arguments = [str(study / "raw"), str(tmp_path), *args, "--no_report"]
        return CliRunner().invoke(bids_app, arguments).exit_code

    assert run_app("group") == 2
    shutil.copytree(study / "out/sub-007", tmp_path / "sub-007")
    assert run_app("participant", "--participant_label", "007", "sub-007", "--n_cpus", "1") == 0
    assert not (tmp_path / "cohort.tsv").exists()
    assert run_app("group") == 0
    assert (tmp_path / "cohort.tsv").read_text() == (study / "out/cohort.tsv").read_text()
    description = json.loads((tmp_path / "dataset_description.json").read_text())
    assert description["DatasetType"] == "derivative"
    assert run_app("participant", "--participant-label", "03") == 2


def test_two_scans_of_one_head_show_no_change_and_are_measured_jointly_once(
    study, tmp_path, monkeypatch
):
    directory = shutil.copytree(study / "out", tmp_path / "out")
    options = {"longitudinal": "acq_time", "report": False, "jobs": 1}
    frame = segment.measure_cohort(study / "raw", directory, **options)
    change = read_table(directory, "change.tsv").set_index("measure")
    assert frame.attrs["change"]["measure"] == change.index.tolist()
    assert change.loc["brain", ["participant_id", "visit_count"]].tolist() == ["sub-007", 2]
    assert abs(change.loc["brain", "percent_per_year"]) < 0.5  # the truth is 0
    assert (directory / "longitudinal/sub-007/sub-007_ses-2_volumes.json").exists()
    monkeypatch.setattr("segment.cohort.run.run_locally", pytest.fail)
    (directory / "change.tsv").unlink()
    segment.measure_cohort(study / "raw", directory, **options)
    pd.testing.assert_frame_equal(read_table(directory, "change.tsv").set_index("measure"), change)


def test_the_example_manifest_lists_what_its_simulate_command_writes(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    line = next(line for line in MANIFEST.read_text().splitlines() if "segment simulate" in line)
    *command, count = line.split()[2:]
    assert segment_command(*command, 1, "--voxel-mm", 4).exit_code == 0  # only one, for speed
    scans = read_source(Path(shutil.copy(MANIFEST, tmp_path)))
    assert scans[0].image.is_file()
    expected = [tmp_path / f"example/sub-{i + 1:03}_T1w.nii.gz" for i in range(int(count))]
    assert [scan.image for scan in scans] == expected
