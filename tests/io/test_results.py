import errno
import json
from dataclasses import replace
from pathlib import Path

import nibabel as nib
import numpy as np
import pandas as pd
import pytest

from segment.errors import Flag, InputError
from segment.io.columns import flatten_result
from segment.io.images import read_image
from segment.io.results import check_destination, read_result, write_result
from segment.io.tables import format_tsv
from segment.results import Measure
from tests.builders import AFFINE, V1_FIXTURES, build_result, build_volume, files_in, save_nifti

RESULT = build_result("s", custom=("left <b>", "outside"), flags=(Flag("odd", "Look."),))
ALWAYS = {"s_volumes.json", "s_volumes.tsv", "s_measures.tsv", "s_desc-icv_mask.nii.gz"}
SEG_LABELS = ("boxes", "compartments", "structures", "lobes", "csfspaces")
MAPS = {f"s_label-{tissue}_probseg.nii.gz" for tissue in ("CSF", "GM", "WM", "WMH")} | {
    f"s{scheme}_dseg.{kind}"
    for scheme in ("", *(f"_seg-{label}" for label in SEG_LABELS))
    for kind in ("nii.gz", "tsv")
}


def add_input(result, role, path):
    return replace(result, inputs=result.inputs | {role: read_image(path).to_record()})


def test_a_result_is_the_documented_set_of_files_and_always_the_same_bytes(tmp_path):
    write_result(RESULT, tmp_path / "a")
    write_result(RESULT, tmp_path / "b")
    assert set(files_in(tmp_path / "a")) == ALWAYS | MAPS
    assert files_in(tmp_path / "a") == files_in(tmp_path / "b")


def test_a_result_is_read_back_without_loss(tmp_path):
    write_result(RESULT, tmp_path / "deep/below")
    read = read_result(tmp_path)
    np.testing.assert_equal(read.columns(), RESULT.columns())
    np.testing.assert_array_equal(read.rescan.matrix(), RESULT.rescan.matrix())
    np.testing.assert_equal(vars(read.histogram), vars(RESULT.histogram))
    assert (read.flags, read.model, read.quality) == (RESULT.flags, RESULT.model, RESULT.quality)
    assert read.images is None


def test_maps_are_read_when_asked_with_the_scan_if_it_is_still_there(tmp_path):
    scan = save_nifti(tmp_path / "t1.nii", RESULT.images.scan)
    write_result(add_input(RESULT, "image", scan), tmp_path)
    images = read_result(tmp_path, maps=True).images
    np.testing.assert_array_equal(images.fractions["gm"].data, RESULT.images.fractions["gm"].data)
    np.testing.assert_array_equal(images.scan.data, RESULT.images.scan.data)
    save_nifti(scan, build_volume(seed=9))
    assert np.isnan(read_result(tmp_path, maps=True).images.scan.data).all()


def test_the_json_is_strict_and_missing_is_never_zero(tmp_path):
    write_result(
        replace(RESULT, model={"x": np.array([np.inf, 1], "f4"), "n": np.int8(3)}), tmp_path
    )
    content = json.loads((tmp_path / "s_volumes.json").read_text(), parse_constant=pytest.fail)
    assert content["model"] == {"x": [None, 1], "n": 3}
    assert content["flags"] == [{"code": "odd", "message": "Look."}]
    table = pd.read_csv(tmp_path / "s_volumes.tsv", sep="\t", keep_default_na=False)
    assert set(table.query("region == 'outside'")["volume_ml"]) == {"n/a"}


def test_nibabel_reads_a_map_as_fractions_on_the_scans_grid(tmp_path):
    write_result(RESULT, tmp_path)
    image = nib.load(tmp_path / "s_label-CSF_probseg.nii.gz")
    assert image.get_data_dtype() == np.uint8
    assert 0.999999 < image.get_fdata().max() <= 1
    np.testing.assert_allclose(image.get_fdata(), RESULT.images.fractions["csf"].data / 255, 1e-6)
    np.testing.assert_allclose(image.affine, AFFINE, atol=1e-5)


def test_a_converted_scan_is_saved_with_its_scanner_tags(tmp_path):
    protocol = RESULT.protocol | {"contrast": "t2+pd", "EchoTime": 0.1}
    inputs = {"image": {"path": None, "format": "dicom", "sha256": "0"}}
    write_result(replace(RESULT, protocol=protocol, inputs=inputs), tmp_path, maps=False)
    converted = read_image(tmp_path / "s_desc-converted_T2w.nii.gz")
    np.testing.assert_array_equal(converted.volume.data, RESULT.images.scan.data)
    assert converted.tags == {"EchoTime": 0.1}


def test_stale_files_of_the_stem_go_and_no_others(tmp_path):
    write_result(RESULT, tmp_path, extras={"_report.html": Path.touch})
    (tmp_path / "s_notes.txt").touch()
    write_result(RESULT, tmp_path, maps=False)
    assert set(files_in(tmp_path)) == ALWAYS | {"s_notes.txt"}


def test_saving_a_result_read_without_maps_keeps_its_maps(tmp_path):
    write_result(RESULT, tmp_path)
    before = files_in(tmp_path)
    write_result(read_result(tmp_path), tmp_path)
    assert set(files_in(tmp_path)) == set(before)
    write_result(RESULT, tmp_path)  # nor does the mask now pass for an edited one


def test_another_inputs_result_is_replaced_only_with_overwrite(tmp_path):
    write_result(RESULT, tmp_path)
    other = build_result("s", seed=1)
    with pytest.raises(InputError, match=r"another input.*--overwrite"):
        write_result(other, tmp_path)
    write_result(other, tmp_path, overwrite=True)
    np.testing.assert_array_equal(read_result(tmp_path).volume_ml, other.volume_ml)


def test_another_programs_file_is_not_replaced(tmp_path):
    (tmp_path / "s_dseg.nii.gz").write_text("theirs")
    with pytest.raises(InputError, match="belongs to no result"):
        write_result(RESULT, tmp_path, maps=False)


def test_an_edited_mask_can_be_passed_back_and_is_never_lost(tmp_path):
    write_result(RESULT, tmp_path)
    mask = save_nifti(tmp_path / "s_desc-icv_mask.nii.gz", build_volume("u1"))
    edited = mask.read_bytes()
    for _ in range(2):
        with pytest.raises(InputError, match="has been edited"):
            write_result(RESULT, tmp_path)
        write_result(add_input(RESULT, "mask", mask), tmp_path)
    assert mask.read_bytes() == edited


def test_an_input_is_not_overwritten_even_with_overwrite(tmp_path):
    write_result(RESULT, tmp_path)
    before = files_in(tmp_path)
    again = add_input(RESULT, "regions", tmp_path / "s_dseg.nii.gz")
    with pytest.raises(InputError, match="is an input"):
        write_result(again, tmp_path, overwrite=True)
    write_result(again, tmp_path, maps=False)
    assert files_in(tmp_path)["s_dseg.nii.gz"] == before["s_dseg.nii.gz"]


def test_a_full_disk_leaves_the_earlier_result_intact(tmp_path):
    def raise_no_space(path):
        raise OSError(errno.ENOSPC, "No space left on device")

    write_result(RESULT, tmp_path)
    before = files_in(tmp_path)
    with pytest.raises(InputError, match="No space left"):
        write_result(build_result("s", 1), tmp_path, overwrite=True, extras={"_x": raise_no_space})
    assert files_in(tmp_path) == before


@pytest.mark.parametrize("step", [0, 5, 12, 23])
def test_an_interruption_among_the_renames_is_undone(tmp_path, monkeypatch, step):
    write_result(RESULT, tmp_path)
    before, steps, rename = files_in(tmp_path), iter(range(99)), Path.replace

    def rename_or_interrupt(source, target):
        if next(steps) == step:
            raise KeyboardInterrupt
        return rename(source, target)

    monkeypatch.setattr(Path, "replace", rename_or_interrupt)
    with pytest.raises(KeyboardInterrupt):
        write_result(build_result("s", seed=1), tmp_path, overwrite=True)
    assert files_in(tmp_path) == before


def test_a_bad_destination_is_found_with_nothing_written(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(InputError, match="a file has the name"):
        check_destination(tmp_path / "file/out", "s", {}, overwrite=False)
    for stem in ("../s", "", "s" * 300):
        with pytest.raises(InputError, match="cannot start a file name"):
            check_destination(tmp_path / "out", stem, {}, overwrite=False)
    assert [path.name for path in tmp_path.iterdir()] == ["file"]


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda text: text.replace('"format_version": 2', '"format_version": 3'), "Upgrade"),
        (lambda text: text[:500], "not valid JSON"),
        (lambda text: '{"name": "another program"}', "not a result"),
    ],
)
def test_a_newer_damaged_or_foreign_file_is_rejected(tmp_path, change, cause):
    path = write_result(RESULT, tmp_path)[0]
    path.write_text(change(path.read_text()))
    with pytest.raises(InputError, match=cause):
        read_result(path)


def test_a_directory_must_hold_exactly_one_result(tmp_path):
    with pytest.raises(InputError, match="holds no"):
        read_result(tmp_path)
    for name in "ab":
        write_result(build_result(name), tmp_path, maps=False)
    with pytest.raises(InputError, match="holds 2 results"):
        read_result(tmp_path)


def test_scalars_drawings_and_new_maps_are_read_back(tmp_path):
    missing = Measure("callosal_angle", np.nan, np.nan, np.nan, "deg", "No ventricles.")
    result = replace(RESULT, scalars=(*RESULT.scalars[:-1], missing))
    write_result(result, tmp_path)
    actual = read_result(tmp_path / "s_measures.tsv", maps=True)
    np.testing.assert_equal(list(map(vars, actual.scalars)), list(map(vars, result.scalars)))
    assert actual.index_drawings == result.index_drawings
    for field in ("structures", "lobes", "csf_spaces", "wmh"):
        expected = getattr(result.images, field).data
        np.testing.assert_array_equal(getattr(actual.images, field).data, expected, strict=True)
    lines = (tmp_path / "s_measures.tsv").read_text().splitlines()
    assert lines[0] == "measure\tvalue\tse\tse_rescan\tunit"
    assert lines[1] == "icv\t1440\t57.6\t14.4\tml"
    assert lines[-1] == "callosal_angle\tn/a\tn/a\tn/a\tdeg"
    assert "\n17\thippocampus_left\n" in (tmp_path / "s_seg-structures_dseg.tsv").read_text()


def test_a_version_1_result_loads_with_its_maps_and_gives_the_released_table():
    actual = read_result(V1_FIXTURES / "result", maps=True)
    released = (V1_FIXTURES / "result/sub-001_volumes.tsv").read_text()
    assert format_tsv(actual.columns()) == released
    assert actual.settings["mask_source"] == "supplied"
    assert actual.images.cavity.data.sum() == actual.regions[0].n_voxels
    assert actual.images.structures is None
    stored = json.loads((V1_FIXTURES / "result/sub-001_volumes.json").read_text())
    for key in ("version", "inputs", "protocol", "model", "quality"):
        assert getattr(actual, key) == stored[key]


def test_a_version_1_result_gains_the_icv_and_brain_of_its_cohort_table(tmp_path):
    expected = pd.read_csv(V1_FIXTURES / "cohort/cohort.tsv", sep="\t").iloc[0]
    migrated = read_result(V1_FIXTURES / "cohort/sub-001")
    saved_again = read_result(write_result(migrated, tmp_path)[0])
    assert [measure.name for measure in migrated.scalars] == ["icv", "brain"]
    assert saved_again.scalars == migrated.scalars
    for column, value in flatten_result(migrated).items():
        assert value == pytest.approx(expected[column], rel=1e-6, abs=1e-9), column
