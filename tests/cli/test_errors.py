"""No command ends in a traceback for lack of memory or disk, or for a damaged file."""

import errno
import subprocess
import sys

import pytest

from tests.builders import V1_FIXTURES, segment_command

IMAGE = V1_FIXTURES / "images/sub-001_T1w.nii.gz"
TABLE = V1_FIXTURES / "table.tsv"
linux_only = pytest.mark.skipif(sys.platform != "linux", reason="needs /dev/full and ulimit")


def run_in_shell(script, *args):
    command = ["sh", "-c", script, "sh", sys.executable, "-m", "segment", *map(str, args)]
    return subprocess.run(command, stderr=subprocess.PIPE, text=True)


@linux_only
@pytest.mark.parametrize(
    "args", [["--help"], ["compare", *[V1_FIXTURES / "result"] * 2]], ids=["help", "compare"]
)
def test_a_full_standard_output_is_a_message(args):
    process = run_in_shell('exec "$@" >/dev/full', *args)
    assert process.returncode == 2
    assert process.stderr.startswith("Error: ")
    assert process.stderr.count("\n") == 1
    assert "No space left" in process.stderr


@linux_only
@pytest.mark.parametrize("limit_kb", [60_000, 90_000, 200_000])
def test_a_run_beyond_the_memory_limit_is_a_message(tmp_path, limit_kb):
    process = run_in_shell(f'ulimit -v {limit_kb}; exec "$@"', "run", IMAGE, "-o", tmp_path)
    assert process.returncode == 2
    assert process.stderr.startswith("Error: Not enough memory")


@pytest.mark.parametrize(
    ("error", "message"),
    [
        (MemoryError(), "Not enough memory"),
        (ImportError("failed to map segment from shared object"), "Not enough memory"),
        (RuntimeError("can't start new thread"), "Not enough memory"),
        (OSError(errno.EIO, "Input/output error", "x.nii"), "x.nii: Input/output error"),
    ],
)
def test_an_exhausted_resource_exits_with_status_2(tmp_path, monkeypatch, error, message):
    def raise_error(_):
        raise error

    monkeypatch.setattr("segment.cli.run.segment_scan", raise_error)
    outcome = segment_command("run", IMAGE, "-o", tmp_path)
    assert outcome.exit_code == 2
    assert message in outcome.stderr


def test_a_bug_keeps_its_traceback(tmp_path, monkeypatch):
    monkeypatch.setattr("segment.cli.run.segment_scan", lambda _: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        segment_command("run", IMAGE, "-o", tmp_path)


@pytest.mark.parametrize("extension", ["xlsx", "tsv", "json", "yaml", "nii.gz"])
@pytest.mark.parametrize(
    "line",
    [
        "run {bad}",
        "run {image} --norms {bad} --age 60",
        "run {image} --atlas {bad}",
        "run {image} --regions {image} --region-names {bad}",
        "longitudinal {bad} {bad} --years 0,1",
        "compare {bad} {bad}",
        "cohort {bad}",
        "cohort {sheet} --qc {bad}",
        "cohort {sheet} --atlas {bad}",
        "cohort {images} --bids-filter-file {bad}",
        "evaluate {bad} --label diagnosis",
        "train {bad} --label diagnosis",
        "classify {bad} {table}",
        "classify {model} {bad}",
        "norms {bad}",
        "groups {bad} --label diagnosis",
        "associate {bad} --outcome age",
        "harmonize {bad} --batch site",
        "simulate --labels {bad}",
    ],
)
def test_a_damaged_file_is_named_and_nothing_is_written(tmp_path, line, extension):
    bad = tmp_path / f"damaged.{extension}"
    bad.write_bytes((V1_FIXTURES / "cohort/cohort.xlsx").read_bytes()[:3000])
    paths = {
        "bad": bad,
        "image": IMAGE,
        "images": IMAGE.parent,
        "sheet": IMAGE.with_name("participants.tsv"),
        "table": TABLE,
        "model": V1_FIXTURES / "model.json",
    }
    arguments = [word.format(**paths) for word in line.split()]
    outcome = segment_command(*arguments, "-o", tmp_path / "out")
    assert outcome.exit_code == 2
    assert bad.name in outcome.stderr
    assert list(tmp_path.iterdir()) == [bad]
