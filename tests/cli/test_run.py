import json
import shutil
import subprocess
import sys
from itertools import accumulate

import nibabel as nib
import numpy as np
import pandas as pd
import pytest
import SimpleITK as sitk

import segment
from segment.cli import COMMANDS
from segment.io.images import read_image
from tests.builders import build_result, files_in, save_nifti, segment_command
from tests.dicom_files import PATIENT, write_series

SLOW_IMPORTS = {
    "pandas",
    "SimpleITK",
    "rich",
    "statsmodels",
    "jinja2",
    "sklearn",
    "skimage",
    "matplotlib",
}
SLOW_IMPORTS |= {
    "scipy.linalg",
    "scipy.ndimage",
    "scipy.special",
}  # nibabel imports the light top level


def run_without_report(*args):
    return segment_command("run", *args, "--no-report")


def read_volumes(directory):
    return pd.read_csv(next(directory.glob("*_volumes.tsv")), sep="\t")


def list_packages(module):
    return accumulate(module.split("."), "{}.{}".format)


def list_imports(*args):
    command = [sys.executable, "-X", "importtime", "-m", "segment", *map(str, args)]
    lines = subprocess.run(
        command, capture_output=True, encoding="utf-8", check=True
    ).stderr.splitlines()
    # A failed import is listed too, so a package counts only once a module of it is there.
    return {*list_packages(line.rpartition("|")[2].strip()) for line in lines if "." in line}


@pytest.fixture(scope="module")
def scan(heads, tmp_path_factory):
    """A head in integers, which every format can hold."""
    volume = read_image(heads / "sub-001_T1w.nii.gz").volume
    integers = np.rint(np.maximum(volume.data, 0) * (2000 / volume.data.max())).astype(np.int16)
    return save_nifti(
        tmp_path_factory.mktemp("scan") / "sub-1_T1w.nii.gz", volume.with_data(integers)
    )


@pytest.fixture(scope="module")
def first_run(scan):
    outcome = run_without_report(scan, "-o", scan.parent / "out")
    assert outcome.exit_code == 0, outcome.output
    return scan.parent / "out", outcome


def test_a_run_ends_with_a_short_table_and_no_colour(first_run):
    out, outcome = first_run
    rows = {line[:22].strip(): line[22:].split() for line in outcome.stdout.splitlines()}
    value, _, error = rows["Grey matter"][:3]
    gm = read_volumes(out).query("scheme == 'whole' and tissue == 'gm'").iloc[0]
    assert float(error) == pytest.approx(gm["volume_se_ml"], rel=0.2)
    assert abs(float(value) - gm["volume_ml"]) < float(error) / 5
    measures = pd.read_csv(out / "sub-1_measures.tsv", sep="\t", index_col="measure")
    for title, name in (
        ("Left hippocampus (ml)", "hippocampus_left"),
        ("Evans index", "evans_index"),
    ):
        assert abs(float(rows[title][0]) - measures["value"][name]) < measures["se"][name] / 5
    assert "\x1b" not in outcome.output


def test_the_mask_passed_back_from_its_directory_gives_the_same_volumes(scan, first_run, tmp_path):
    out = shutil.copytree(first_run[0], tmp_path / "out")
    assert (
        run_without_report(scan, "--mask", out / "sub-1_desc-icv_mask.nii.gz", "-o", out).exit_code
        == 0
    )
    np.testing.assert_allclose(
        read_volumes(out)["volume_ml"], read_volumes(first_run[0])["volume_ml"], 1e-6
    )


@pytest.mark.parametrize("name", ["a.mgz", "a.nrrd"])
def test_one_head_in_each_format_gives_one_table(scan, first_run, tmp_path, name):
    if name == "a.nrrd":
        sitk.WriteImage(sitk.ReadImage(scan), tmp_path / name)
    else:
        nib.save(nib.load(scan), tmp_path / name)
    assert run_without_report(tmp_path / name, "-o", tmp_path / "out", "--no-maps").exit_code == 0
    actual, expected = (
        read_volumes(tmp_path / "out")["volume_ml"],
        read_volumes(first_run[0])["volume_ml"],
    )
    np.testing.assert_allclose(actual, expected, rtol=2e-3, atol=0.02)


def test_dicom_is_converted_and_nothing_written_names_the_patient(scan, first_run, tmp_path):
    write_series(tmp_path / "Zzyzx Quux", read_image(scan).volume)
    outcome = segment_command("run", tmp_path / "Zzyzx Quux", "-o", tmp_path / "out")
    written = files_in(tmp_path / "out")
    everything = repr(written) + outcome.output
    assert not [text for text in ("Zzyzx", *PATIENT.values()) if text in everything]
    converted = nib.load(next((tmp_path / "out").glob("series5-*_desc-converted_T1w.nii.gz")))
    np.testing.assert_array_equal(converted.get_fdata(), nib.load(scan).get_fdata())
    actual, expected = (
        read_volumes(tmp_path / "out")["volume_ml"],
        read_volumes(first_run[0])["volume_ml"],
    )
    np.testing.assert_allclose(actual, expected, rtol=2e-3, atol=0.02)


def test_the_siemens_dicom_and_its_reference_agree_in_every_region(shared):
    dicom = segment.measure(shared / "dicom/siemens-enhanced")
    reference = segment.measure(shared / "dicom/siemens-enhanced_reference.nii.gz")
    np.testing.assert_allclose(dicom.volume_ml[:, :3], reference.volume_ml[:, :3], 2e-3, 1e-3)


def test_the_philips_series_is_measured_unflagged(shared):
    assert segment.measure(shared / "dicom/philips-classic").flags == ()


def test_flags_go_to_standard_error_and_a_named_result_holds_no_path(scan, tmp_path, monkeypatch):
    def build_result_for(inputs):
        return build_result(inputs.name, flags=inputs.flags, inputs=inputs.inputs)

    monkeypatch.setattr("segment.cli.run.segment_scan", build_result_for)
    image = nib.load(scan)
    image.set_qform(np.eye(4), 1, update_affine=False)
    nib.save(image, tmp_path / "Doe_Jane.nii")
    outcome = segment_command(
        "run", tmp_path / "Doe_Jane.nii", "-o", tmp_path / "out", "--name", "x"
    )
    flag = json.loads((tmp_path / "out/x_volumes.json").read_text())["flags"][0]
    assert flag["code"] == "qform_sform_disagree"
    assert flag["message"] in outcome.stderr
    assert "qform" not in outcome.stdout
    assert "Doe_Jane" not in repr(files_in(tmp_path / "out"))


def test_bad_input_exits_2_and_leaves_earlier_results_intact(scan, heads, first_run, tmp_path):
    out, volume = shutil.copytree(first_run[0], tmp_path / "out"), read_image(scan).volume
    zeros = save_nifti(tmp_path / "zeros.nii", volume.with_data(0 * volume.data))
    for args, cause in (
        ([tmp_path / "gone.nii"], "gone.nii does not exist"),
        ([scan, "--mask", zeros], "zeros.nii is empty"),
        ([zeros], "zeros.nii"),
        ([heads / "sub-002_T1w.nii.gz", "--name", "sub-1"], "--overwrite"),
    ):
        outcome = run_without_report(*args, "-o", out)
        assert (outcome.exit_code, outcome.stdout) == (2, "")
        assert cause in outcome.stderr
    assert files_in(out) == files_in(first_run[0])


def test_an_unwritable_directory_is_found_before_the_work(scan, tmp_path, monkeypatch):
    monkeypatch.setattr("segment.cli.run.segment_scan", pytest.fail)
    (tmp_path / "file").touch()
    assert "Cannot write" in run_without_report(scan, "-o", tmp_path / "file/out").stderr


def test_a_nifti_run_imports_no_slow_library_and_help_not_even_numpy(scan, tmp_path):
    imported = list_imports("run", scan, "-o", tmp_path, "--no-report")
    assert "numpy" in imported
    assert not imported & SLOW_IMPORTS
    assert "numpy" not in list_imports("--help")


@pytest.mark.parametrize("command", COMMANDS)
def test_every_command_is_listed_and_has_help_with_examples(command):
    assert f"\n  {command} " in segment_command("--help").stdout
    assert f"  segment {command}" in segment_command(command, "--help").stdout


def test_version_is_the_packages():
    assert segment_command("--version").stdout == f"segment {segment.__version__}\n"
