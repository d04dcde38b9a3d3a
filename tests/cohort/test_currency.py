"""A result is current only if everything that was read for it is unchanged."""

import json
import shutil
from dataclasses import replace

import numpy as np
import pytest
import SimpleITK as sitk

import segment
from segment.cohort import job as job_module
from segment.cohort.job import Job
from segment.cohort.records import read_record
from segment.cohort.sources import read_source
from segment.image.volume import Volume
from segment.registration.nonlinear import load_template_map
from tests.builders import V1_FIXTURES, build_volume, files_in, save_nifti
from tests.dicom_files import write_series


def test_running_again_starts_no_worker_and_writes_nothing(study, monkeypatch):
    study.run()
    monkeypatch.setattr("segment.cohort.run.run_locally", pytest.fail)
    before = {file: file.stat().st_mtime_ns for file in study.root.rglob("*.*")}
    assert "Measured 0 of 3" in study.run()
    frame = segment.measure_cohort(study.root / "scans.csv", study.out, report=False)
    assert (frame["participant_id"][0], frame["age"][0]) == ("1", 61)
    assert {file: file.stat().st_mtime_ns for file in study.root.rglob("*.*")} == before


def test_only_changed_or_damaged_scans_are_measured_again_even_in_a_moved_study(study, tmp_path):
    study.run()
    first, second, third = study.read_column("brain_ml")
    moved = replace(study, root=shutil.copytree(study.root, tmp_path / "moved"))
    moved.write_image("raw/1.nii.gz", 3)
    moved.write("out/sub-2/anat/sub-2_volumes.tsv", "truncated")
    assert "Measured 2 of 3" in moved.run()
    assert moved.read_column("brain_ml") == [third, second, third] != [first, second, third]


def test_images_that_moved_without_their_results_are_not_measured_again(study):
    study.run()
    (study.root / "raw").rename(study.root / "archive")
    study.write("scans.csv", (study.root / "scans.csv").read_text().replace("raw/", "archive/"))
    assert "Measured 0 of 3" in study.run()


@pytest.mark.parametrize(
    "change",
    [{"version": "0"}, {"contrast": "t2"}, {"extras": {"maps"}}, {"extras": {"mni"}}],
    ids=str,
)
def test_another_version_setting_or_output_is_not_current(study, change):
    study.run()
    job = Job(read_source(study.root / "scans.csv")[0], study.out)
    record = read_record(study.out, job.scan)
    assert job.accepts(record)
    assert not replace(job, **change).accepts(record)


def assert_change_is_noticed(study, source="scans.csv"):
    study.run("--gather-only", source=source, exit_code=1)
    assert study.read_column("status").count("failed") == 1
    assert "input has changed" in study.read_column("message")[0]
    assert "Measured 1 of" in study.run(source=source)


@pytest.mark.parametrize("column", ["mask", "regions"])
def test_an_edited_overlay_makes_its_result_stale(study, column):
    study.write(
        "scans.csv", f"participant_id,image,{column}\n1,raw/1.nii.gz,m.nii\n2,raw/2.nii.gz,"
    )
    study.write_mask("m.nii", 2)
    study.run()
    study.write_mask("m.nii", 3)
    assert_change_is_noticed(study)


def test_a_mask_that_was_edited_in_the_output_directory_makes_its_result_stale(study):
    study.run()
    study.write_mask("out/sub-1/anat/sub-1_desc-icv_mask.nii.gz", 3)
    assert_change_is_noticed(study)


def test_completing_a_series_that_is_named_by_one_file_makes_its_result_stale(study):
    files = write_series(study.root / "dicom", build_volume())
    last_slice = files[-1].rename(study.root / "aside")
    study.write("scans.csv", f"participant_id,image\n1,{files[0]}\n2,raw/2.nii.gz\n")
    study.run()
    last_slice.rename(files[-1])
    assert_change_is_noticed(study)


def test_an_edited_data_file_behind_a_detached_header_makes_its_result_stale(study):
    sitk.WriteImage(sitk.ReadImage(study.root / "raw/1.nii.gz"), study.root / "a.mhd")
    data_file = (study.root / "a.raw").rename(study.root / "voxels.bin")
    study.write("a.mhd", (study.root / "a.mhd").read_text().replace("a.raw", "voxels.bin"))
    study.write("scans.csv", "participant_id,image\n1,a.mhd\n2,raw/2.nii.gz\n")
    study.run()
    data_file.write_bytes(np.roll(np.fromfile(data_file, np.int16), 1).tobytes())
    assert_change_is_noticed(study)


def test_an_edited_inherited_sidecar_makes_its_result_stale(study):
    study.write("bids/dataset_description.json", "{}")
    for number in (1, 2):
        study.write_image(f"bids/sub-{number}/anat/sub-{number}_T1w.nii.gz", number)
    study.write("bids/sub-1/sub-1_T1w.json", '{"MagneticFieldStrength": 3}')
    study.run(source="bids")
    study.write("bids/sub-1/sub-1_T1w.json", '{"MagneticFieldStrength": 7}')
    assert_change_is_noticed(study, "bids")
    study.write("bids/T1w.json", '{"FlipAngle": 8}')
    assert "Measured 2 of 2" in study.run(source="bids")


def test_mni_and_an_atlas_reach_each_scan_and_another_atlas_is_not_mixed_in(study, monkeypatch):
    segmented, stub = [], job_module.segment_scan
    monkeypatch.setattr(job_module, "segment_scan", lambda i: segmented.append(i) or stub(i))
    brain = load_template_map("gm")
    labels = np.uint8(brain.data + load_template_map("wm").data > 0.5)
    atlas = save_nifti(study.root / "atlas.nii", brain.with_data(labels))
    study.run("--mni", "--atlas", atlas, "--region-names", study.write("names.txt", "1 Brain\n"))
    assert [(i.mni, i.atlas.shape, i.region_names) for i in segmented] == [
        (True, brain.shape, {1: "Brain"})
    ] * 3
    save_nifti(atlas, brain.with_data(2 * labels))
    assert "Measured 1 of 1" in study.run("--atlas", atlas, "--participant-label", "1")
    assert "mixed settings of --atlas" in study.run("--gather-only", exit_code=2)
    save_nifti(atlas, Volume(labels, np.diag([2, 2, 2, 1])))  # its origin is lost
    assert "not in MNI space" in study.run("--atlas", atlas, exit_code=2)
    assert len(segmented) == 4


def test_gathering_needs_no_images(study):
    study.run("--participant-label", "1", "sub-2")
    assert not (study.out / "cohort.tsv").exists()
    shutil.rmtree(study.root / "raw")
    study.run("--gather-only", exit_code=1)
    assert study.read_column("status") == ["ok", "ok", "failed"]


def test_pooling_gives_a_protocol_the_median_of_its_intensities(study):
    def read_csf_means():
        files = sorted(study.out.glob("sub-*/anat/*_volumes.json"))
        return [segment.load(file, maps=False).model["intensities"]["csf"] for file in files]

    study.run()
    unpooled = read_csf_means()
    study.run("--pool-intensities")
    assert read_csf_means() == [np.median(unpooled)] * 3 != unpooled
    assert "Measured 0" in study.run("--pool-intensities")


def test_a_full_disk_fails_the_scan_and_leaves_no_partial_result(study, monkeypatch):
    def write_partially(volume, path, **_):
        path.write_bytes(b"partial")
        raise OSError(28, "No space left on device")

    job = Job(read_source(study.root / "scans.csv")[0], study.out)
    with monkeypatch.context() as patch:
        patch.setattr("segment.io.results.write_image", write_partially)
        assert "No space left" in job.run().failure
    assert not files_in(study.out)
    assert job.run().measured


@pytest.mark.parametrize(
    "name",
    [".cohort_record.json", "sub-1/anat/.sub-1_record.json", "sub-1/anat/sub-1_volumes.json"],
)
def test_a_damaged_record_or_result_is_rebuilt(study, name):
    study.run()
    expected = study.read_table()
    study.write(f"out/{name}", '{"stamps": 1')
    study.run()
    assert study.read_table().equals(expected)


@pytest.fixture
def version_1_study(study):
    shutil.copytree(V1_FIXTURES / "images", study.root / "images")
    shutil.copytree(V1_FIXTURES / "cohort", study.out)
    return study


V1_SOURCE = "images/participants.tsv"


def test_a_directory_of_format_version_1_is_gathered_with_its_numbers(version_1_study):
    study = version_1_study
    expected = study.read_table().drop(columns="protocol")
    study.run("--gather-only", source=V1_SOURCE)
    assert study.read_table()[expected.columns].equals(expected)
    assert study.read_column("hippocampus_left_ml") == ["n/a"] * 2
    assert not list(study.out.rglob("*_edited-*"))


def test_results_of_an_earlier_version_are_measured_again_and_never_mixed(version_1_study):
    study = version_1_study
    assert "Measured 1 of 1" in study.run("--participant-label", "001", source=V1_SOURCE)
    assert "mixed versions" in study.run("--gather-only", source=V1_SOURCE, exit_code=2)
    assert "Measured 1 of 2" in study.run(source=V1_SOURCE)
    assert study.read_column("version") == [segment.__version__] * 2


def test_exclusions_and_corrected_masks_of_format_version_1_survive(version_1_study):
    study = version_1_study
    table = study.read_table()
    table.loc[0, ["status", "message"]] = "excluded", "motion"
    table.to_csv(study.out / "cohort.tsv", sep="\t", index=False)
    path = study.out / "sub-002/anat/.sub-002_record.json"
    record = json.loads(path.read_text())
    record["settings"]["mask_source"] = "corrected"
    path.write_text(json.dumps(record))
    for _ in range(2):
        study.run(source=V1_SOURCE)
        assert (study.read_column("status")[0], study.read_column("message")[0]) == (
            "excluded",
            "motion",
        )
        assert study.read_column("mask_source") == ["automatic", "corrected"]


@pytest.mark.parametrize("option", ["--reset-masks", "--overwrite"])
def test_a_corrected_mask_of_format_version_1_can_be_withdrawn(version_1_study, option):
    study = version_1_study
    path = study.out / "sub-002/anat/.sub-002_record.json"
    path.write_text(path.read_text().replace("automatic", "corrected"))
    if option == "--overwrite":
        study.write_image("images/sub-002_T1w.nii.gz", 0)
        assert "other images" in study.run(source=V1_SOURCE, exit_code=2)
    study.run(option, source=V1_SOURCE)
    assert study.read_column("mask_source") == ["automatic"] * 2
