"""A cohort directory never loses a user's work."""

import shutil
from dataclasses import replace

import nibabel as nib
import pytest

from segment.cohort.masks import match_masks
from segment.cohort.review import read_qc_table
from segment.cohort.sources import read_source
from segment.errors import InputError
from tests.builders import files_in

SAVED_MASK = "out/sub-2/anat/sub-2_desc-icv_mask.nii.gz"
CORRECTED = ["automatic", "corrected", "automatic"]


def count_mask_voxels(path):
    return int(nib.load(path).get_fdata().sum())


def write_qc(study, name="qc.tsv", rows="sub-3\tno\tmotion\n"):
    return study.write(name, "scan_id\tinclude\treason\n" + rows)


def test_exclusions_and_corrected_masks_persist_until_they_are_reset(study):
    mask = study.write_mask("masks/sub-2_mask.nii", 4)
    expected_count = count_mask_voxels(mask)
    study.run("--masks", mask.parent, "--qc", write_qc(study))
    shutil.rmtree(mask.parent)
    for options, measured_count in (((), 0), (("--gather-only",), 0), (("--maps",), 3)):
        assert f"Measured {measured_count} of 3" in study.run(*options)
        assert study.read_column("status") == ["ok", "ok", "excluded"]
        assert study.read_column("mask_source") == CORRECTED
        assert count_mask_voxels(study.root / SAVED_MASK) == expected_count
    assert "Measured 1 of 3" in study.run("--reset-masks", "--reset-qc")
    study.run()
    assert study.read_column("status") == ["ok"] * 3
    assert study.read_column("mask_source") == ["automatic"] * 3
    assert count_mask_voxels(next(study.out.rglob("*_edited-1.nii.gz"))) == expected_count


def test_a_later_edit_in_the_directory_of_masks_is_picked_up_without_the_option(study):
    study.run("--masks", study.write_mask("masks/2.nii", 4).parent)
    mask = study.write_mask("masks/2.nii", 5)
    study.run("--gather-only", exit_code=1)
    assert "Measured 1 of 3" in study.run()
    assert count_mask_voxels(study.root / SAVED_MASK) == count_mask_voxels(mask)


@pytest.mark.parametrize("gives_option", [False, True])
def test_a_mask_that_is_edited_in_place_is_used_and_never_overwritten(study, gives_option, caplog):
    options = ("--masks", study.out) if gives_option else ()
    study.run("--maps")
    content = study.write_mask(SAVED_MASK, 4).read_bytes()
    assert "Measured 1 of 3" in study.run(*options)
    assert "Measured 0 of 3" in study.run(*options)
    assert "Measured 3 of 3" in study.run("--contrast", "t1")
    assert study.read_column("mask_source") == CORRECTED
    assert (study.root / SAVED_MASK).read_bytes() == content
    assert not caplog.text
    study.run("--reset-masks")
    assert study.read_column("mask_source") == ["automatic"] * 3
    assert content in files_in(study.out).values()


def test_two_different_corrections_of_one_scan_are_an_error(study):
    study.run()
    study.write_mask(SAVED_MASK, 4)
    directory = study.write_mask("masks/sub-2.nii.gz", 5).parent
    assert "sub-2 has two corrected masks" in study.run("--masks", directory, exit_code=2)


def test_masks_match_the_stem_of_the_scan_or_of_its_image(study, caplog):
    scans = read_source(study.root / "scans.csv")
    names = ("sub-1_desc-icv_mask.nii.gz", "deep/2.nii", "typo.nii")
    masks = [study.write(f"masks/{name}", "") for name in names]
    matches = match_masks(scans, study.root / "masks", study.out)
    assert matches == {"sub-1": masks[0], "sub-2": masks[1]}
    assert "typo.nii matches no scan" in caplog.text
    with pytest.raises(InputError, match="no mask for any scan"):
        match_masks(scans[2:], study.root / "masks", study.out)


def test_a_qc_table_replaces_its_own_decisions_and_keeps_those_of_others(study):
    study.run("--qc", write_qc(study))
    study.run("--qc", write_qc(study, "other.tsv", "sub-1\tno\t\n"))
    assert study.read_column("status") == ["excluded", "ok", "excluded"]
    study.run("--qc", write_qc(study, rows="sub-2\tno\t\n"))
    assert study.read_column("status") == ["excluded", "excluded", "ok"]
    study.run("--qc", write_qc(study, "third.tsv", "sub-1\tyes\t\n"))
    assert study.read_column("status") == ["ok", "excluded", "ok"]


def test_exclusions_survive_a_copy_without_hidden_files(study):
    study.run("--qc", write_qc(study))
    for hidden in study.out.rglob(".*"):
        hidden.unlink()
    study.run()
    assert study.read_column("message") == ["n/a", "n/a", "motion"]


def test_a_qc_table_is_read_as_saved_and_its_errors_are_listed(tmp_path):
    path, scan_ids = tmp_path / "qc.csv", {"sub-1", "sub-2"}
    path.write_text("Scan ID;Include;Reason\nsub-1;FALSE;Zürich\nsub-2;1;\n", encoding="cp1252")
    assert read_qc_table(path, scan_ids) == {"sub-1": "Zürich", "sub-2": None}
    path.write_text("scan_id,include\nsub-1,maybe\nsub-9,no\nsub-2,no\nsub-2,yes\n")
    with pytest.raises(InputError, match=r"(?s)2: include is 'maybe'.*3: .* no scan.*5: .* both"):
        read_qc_table(path, scan_ids)


def test_a_column_added_to_the_table_is_carried_over_and_the_edited_file_is_kept(study, caplog):
    study.run()
    path = study.out / "cohort.tsv"
    study.read_table().assign(rating=["a", "007", "c"])[::-1].to_csv(path, sep="\t", index=False)
    edited = path.read_bytes()
    study.run()
    assert path.read_bytes() == edited
    study.run("--qc", write_qc(study))
    assert (study.out / "cohort_edited-1.tsv").read_bytes() == edited
    assert "kept as cohort_edited-1.tsv" in caplog.text
    study.run("--reset-qc")
    assert study.read_column("rating") == ["a", "007", "c"]
    assert len(list(study.out.glob("*_edited-*"))) == 1


@pytest.mark.parametrize("name", ["cohort.xlsx", "volumes.tsv", "sub-1/anat/sub-1_measures.tsv"])
def test_an_edit_that_keeps_the_size_of_an_output_is_backed_up(study, name):
    study.run()
    edited = (study.out / name).read_bytes()[::-1]
    (study.out / name).write_bytes(edited)
    study.run("--contrast", "t1")
    assert edited in files_in(study.out).values()
    assert (study.out / name).read_bytes() != edited


def test_what_the_user_added_to_the_dataset_files_stays(study):
    study.write(
        "out/dataset_description.json", '{"GeneratedBy": [{"Name": "segment"}, {"Name": "x"}]}'
    )
    study.write("out/.bidsignore", "notes.txt\n")
    study.run()
    assert '"Name": "x"' in (study.out / "dataset_description.json").read_text()
    assert (study.out / ".bidsignore").read_text().startswith("notes.txt\ncohort.tsv\n")


@pytest.mark.parametrize("options", [(), ("--gather-only",), ("--participant-label", "2")])
def test_another_study_with_the_same_ids_is_refused(study, options):
    study.run()
    before = files_in(study.out)
    shutil.copytree(study.root, study.root / "b", ignore=shutil.ignore_patterns("out"))
    study.write_image("b/raw/2.nii.gz", 9)
    assert "such as sub-2" in study.run(*options, source="b/scans.csv", exit_code=2)
    assert files_in(study.out) == before


def test_overwriting_a_study_drops_the_decisions_about_its_scans(study):
    mask = study.write_mask("masks/sub-2_mask.nii", 4)
    study.run("--masks", mask.parent, "--qc", write_qc(study))
    shutil.copytree(study.root, study.root / "b", ignore=shutil.ignore_patterns("out"))
    for number in (2, 3):
        study.write_image(f"b/raw/{number}.nii.gz", 10 + number)
    assert "Measured 2 of 3" in study.run("--overwrite", source="b/scans.csv")
    assert "Measured 0 of 3" in study.run(source="b/scans.csv")
    assert study.read_column("status") == ["ok"] * 3
    assert study.read_column("mask_source") == ["automatic"] * 3


def test_the_tables_of_a_study_with_other_ids_are_not_replaced(study):
    study.run()
    study.write("other.csv", "participant_id,image\nA,raw/1.nii.gz\n")
    assert "tables of other scans" in study.run(source="other.csv", exit_code=2)
    study.run("--overwrite", source="other.csv")
    assert study.read_column("scan_id") == ["sub-A"]


def test_a_directory_that_holds_something_else_is_refused(study):
    study.write("out/volumes.tsv", "mine")
    assert "not from segment cohort" in study.run(exit_code=2)
    assert files_in(study.out) == {"volumes.tsv": b"mine"}
    study.write_image("other/out/a.nii", 0)
    assert "is an input" in replace(study, root=study.root / "other").run(source="out", exit_code=2)
