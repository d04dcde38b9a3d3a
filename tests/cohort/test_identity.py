"""A cohort's outputs hold no input path and no face."""

import gzip
import zipfile

import nibabel as nib

from tests.builders import build_volume, files_in, segment_command
from tests.dicom_files import write_series


def read_all_outputs(directory):
    """Return the names and the decompressed content of every file, as one string."""
    files = files_in(directory)
    contents = [
        gzip.decompress(data) if name.endswith(".gz") else data for name, data in files.items()
    ]
    with zipfile.ZipFile(directory / "cohort.xlsx") as workbook:
        contents += map(workbook.read, workbook.namelist())
    return repr([*files, *contents])


def test_no_output_holds_the_path_of_a_measured_or_a_failed_scan(study):
    def name(number):
        return f"Doe_Jane_{number}/Doe_Jane"

    study.write_image(f"{name(1)}.nii.gz", 1)
    mask = nib.load(study.write_mask(f"{name(1)}_mask.nii", 2)).slicer[1:]  # flagged as resampled
    nib.save(mask, study.root / f"{name(1)}_icv.nii")
    study.write(f"{name(2)}.nii.gz", "damaged")
    study.write_image(f"{name(3)}.nii", 3)
    study.write(f"{name(3)}.json", "damaged")
    nib.save(nib.load(study.write_image(f"{name(4)}.nii", 4)), study.root / f"{name(4)}.hdr")
    (study.root / f"{name(4)}.img").unlink()
    write_series(study.root / name(5), build_volume())[4].unlink()
    study.write_image("raw/Doe_Jane.nii", 7)
    rows = [
        f"P1,{name(1)}.nii.gz,{name(1)}_icv.nii",
        f"P2,{name(2)}.nii.gz,",
        f"P3,{name(3)}.nii,",
        f"P4,{name(4)}.hdr,",
        f"P5,{name(5)},",
        f"P6,{name(6)}.nii,",
        "P7,raw/Doe_Jane.nii,",
        "P8,raw/1.nii.gz,Doe_Jane_mask.nii",
    ]
    study.write("scans.csv", "\n".join(["participant_id,image,mask", *rows]))
    masks = study.write_mask("masks/Doe_Jane_mask.nii", 3).parent
    study.run(exit_code=1)
    assert study.read_column("status") == ["flagged", *["failed"] * 5, "ok", "failed"]
    assert study.read_column("message")[5].startswith("The image of scans.csv, line 7 does not")
    command = ("cohort", study.root / "scans.csv", "-o", study.out, "--masks", masks, "--maps")
    assert segment_command(*command).exit_code == 1
    assert "Doe" not in read_all_outputs(study.out)


def test_a_dicom_head_is_written_only_on_request(study):
    write_series(study.root / "dicom", build_volume())
    study.write("scans.csv", "participant_id,image\n1,dicom\n")
    study.run("--maps")
    assert not list(study.out.rglob("*converted*"))
    study.run("--converted")
    assert (study.out / "sub-1/anat/sub-1_desc-converted_T1w.nii.gz").exists()


def test_an_image_that_is_unavailable_for_one_run_costs_no_finished_work(study):
    study.run()
    image = (study.root / "raw/1.nii.gz").rename(study.root / "aside")
    study.run(exit_code=1)
    image.rename(study.root / "raw/1.nii.gz")
    assert "Measured 0 of 3" in study.run()
