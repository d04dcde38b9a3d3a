"""Normative scores in `segment run`, for a scan whose result is built and not measured."""

import json
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest

from tests.analysis.tables import BOX_SD, build_box_result, build_columns, save_table
from tests.builders import build_images, build_volume, save_nifti, segment_command

RUN = "run scan.nii -o out --no-report"


def run_command(line):
    return segment_command(*line.split())


@pytest.fixture(autouse=True)
def norms_and_scan(tmp_path, monkeypatch):
    """Norms of controls, and a scan whose CSF is two SDs above them."""
    monkeypatch.chdir(tmp_path)
    fraction = np.sin(0.4 + 2 * BOX_SD) ** 2
    result = replace(build_box_result(fraction), images=build_images())
    monkeypatch.setattr(
        "segment.cli.run.segment_scan", lambda scan: replace(result, inputs=scan.inputs)
    )
    save_nifti(tmp_path / "scan.nii", build_volume())
    save_table("controls.tsv", build_columns(400))
    assert run_command("norms controls.tsv --covariates age,sex -o norms.json").exit_code == 0


def test_a_run_with_norms_writes_z_and_a_later_one_without_leaves_none(tmp_path):
    outcome = run_command(f"{RUN} --norms norms.json --age 81 --covariate sex=F")
    assert outcome.exit_code == 0, outcome.output
    assert pd.read_csv("out/scan_norms.tsv", sep="\t")["z"].mean() == pytest.approx(2, abs=0.2)
    flags = json.loads((tmp_path / "out/scan_volumes.json").read_text())["flags"]
    assert [flag["code"] for flag in flags] == ["outside_norms"]
    assert run_command(RUN).exit_code == 0
    assert not (tmp_path / "out/scan_norms.tsv").exists()


def test_age_and_sex_alone_use_the_built_in_reference(tmp_path):
    outcome = run_command(f"{RUN} --age 60 --sex F")
    assert outcome.exit_code == 0, outcome.output
    assert outcome.stdout.count("Centile") == 2
    scores = (tmp_path / "out/scan_norms.tsv").read_text()
    assert "hippocampus_left" in scores
    assert run_command(f"{RUN} --age 60 --sex F --norms builtin").stdout == outcome.stdout
    assert (tmp_path / "out/scan_norms.tsv").read_text() == scores


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--norms norms.json --age 70", "sex"),
        ("--norms controls.tsv --age 70", "not valid JSON"),
        ("--norms norms.json --covariate age", "NAME=VALUE"),
        ("--norms norms.json --age 70 --covariate age=71", "contradicts"),
        ("--norms norms.json --age 999 --sex F", "999"),
    ],
)
def test_norms_that_cannot_be_applied_stop_the_run(tmp_path, options, message):
    outcome = run_command(f"{RUN} {options}")
    assert outcome.exit_code == 2
    assert message in outcome.stderr
    assert not (tmp_path / "out").exists()
