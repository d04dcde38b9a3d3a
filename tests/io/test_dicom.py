import json
import locale
import shutil

import numpy as np
import pydicom
import pytest
import SimpleITK as sitk

from segment.errors import InputError
from segment.image.volume import Volume
from segment.io.images import list_source_files, read_image
from tests.builders import AFFINE, build_volume, save_nifti
from tests.dicom_files import write_series

VOLUME = build_volume()
OTHER = build_volume(seed=1)


def assert_reads_as(source, expected, series=None):
    actual = read_image(source, series).volume
    assert actual.has_same_grid(expected)
    np.testing.assert_allclose(actual.data, expected.data, rtol=1e-6)


def test_the_siemens_multiframe_equals_its_conversion_by_dcm2niix(shared):
    image = read_image(shared / "dicom/siemens-enhanced")
    reference = read_image(shared / "dicom/siemens-enhanced_reference.nii.gz").volume
    assert_reads_as(
        shared / "dicom/siemens-enhanced/t1.dcm", reference.reorient(image.volume.affine)
    )
    assert image.tags["InversionTime"] == 0.9
    assert image.tags["MagneticFieldStrength"] == 3
    assert image.tags["ReceiveCoilName"] == "HeadNeck_64"  # as dcm2niix reports, like the next
    assert image.tags["NonlinearGradientCorrection"] is True


def test_the_philips_series_equals_that_of_itks_series_reader(shared, tmp_path):
    directory = shared / "dicom/philips-classic"
    series = sitk.ReadImage(
        sitk.ImageSeriesReader.GetGDCMSeriesFileNames(directory), sitk.sitkFloat32
    )
    sitk.WriteImage(series, tmp_path / "itk.nii")
    assert_reads_as(directory, read_image(tmp_path / "itk.nii").volume)
    assert read_image(directory).tags["InversionTime"] == 0.9  # as dcm2niix reports


def test_positions_decide_the_grid_despite_gaps_tilt_and_file_names(tmp_path):
    tilted = AFFINE.copy()
    tilted[:3, 2] += 0.2 * tilted[:3, 1]
    write_series(tmp_path, Volume(VOLUME.data, tilted))  # 1 mm thick, 3 mm apart
    assert_reads_as(tmp_path, Volume(VOLUME.data, tilted))


def test_one_file_stands_for_its_series(tmp_path):
    write_series(tmp_path, OTHER, number=6)
    assert_reads_as(write_series(tmp_path, VOLUME)[3], VOLUME)


@pytest.mark.parametrize("compression", [None, pydicom.uid.RLELossless])
def test_each_slice_is_rescaled_by_its_own_factors(tmp_path, compression):
    write_series(
        tmp_path, VOLUME, 5, compression, RescaleSlope=lambda k: 1 + k / 4, RescaleIntercept=-3
    )
    assert_reads_as(tmp_path, VOLUME.with_data(VOLUME.data * (1 + np.arange(12) / 4) - 3))


@pytest.mark.parametrize("codec", ["JPEG", "JPEG2000"])
def test_lossless_jpeg_gives_the_same_voxels(tmp_path, codec, request):
    before = locale.setlocale(locale.LC_ALL)  # ITK's DICOM writer leaves the process in ASCII
    request.addfinalizer(lambda: locale.setlocale(locale.LC_ALL, before))
    for path in write_series(tmp_path / "series", VOLUME):
        sitk.WriteImage(sitk.ReadImage(path), tmp_path / "coded.dcm", True, compressor=codec)
        coded, dataset = pydicom.dcmread(tmp_path / "coded.dcm"), pydicom.dcmread(path)
        assert coded.file_meta.TransferSyntaxUID.is_compressed
        dataset.file_meta.TransferSyntaxUID = coded.file_meta.TransferSyntaxUID
        dataset["PixelData"] = coded["PixelData"]
        dataset.save_as(path)
    assert_reads_as(tmp_path / "series", VOLUME)


def test_files_with_no_preamble_are_read(tmp_path):
    for path in write_series(tmp_path, VOLUME):
        dataset = pydicom.dcmread(path)
        dataset.preamble = None
        del dataset.file_meta
        dataset.save_as(path, implicit_vr=True)
    assert_reads_as(tmp_path, VOLUME)


def test_localisers_phase_images_and_strays_are_skipped(tmp_path):
    write_series(tmp_path / "a/b", VOLUME)
    write_series(tmp_path, OTHER.crop((slice(None), slice(None), slice(3))), number=1)
    write_series(tmp_path, OTHER, number=2, SeriesDescription="AAHead_Scout")
    write_series(tmp_path, OTHER, number=6, ImageType=["ORIGINAL", "PRIMARY", "P"])
    (tmp_path / "README.txt").write_text("burnt at the hospital")
    (tmp_path / "empty").touch()
    (tmp_path / "junk.dcm").write_bytes(bytes(128) + b"DICM" + bytes(range(256)))
    assert_reads_as(tmp_path, VOLUME)
    assert_reads_as(tmp_path, OTHER, series=2)
    with pytest.raises(InputError, match="magnitude"):
        read_image(tmp_path, 6)


@pytest.mark.parametrize("image_type", ["DERIVED", "", ["ORIGINAL", "PRIMARY", "R"]])
def test_sparse_headers_and_real_valued_scans_are_read(tmp_path, image_type):
    write_series(tmp_path, VOLUME, ImageType=image_type, EchoTime="", SeriesNumber=None)
    assert_reads_as(tmp_path, VOLUME)


def test_several_series_are_listed_to_choose_from(tmp_path):
    write_series(tmp_path, VOLUME, number=5, SeriesDescription="mprage")
    write_series(tmp_path, OTHER, number=7, SeriesDescription="tse")
    with pytest.raises(InputError, match=r"(?s)2 series.*--series 5 +mprage.*--series 7 +tse"):
        read_image(tmp_path)
    with pytest.raises(InputError, match=r"(?s)no series 9.*--series 5"):
        read_image(tmp_path, 9)
    assert_reads_as(tmp_path, OTHER, series="7")
    assert read_image(tmp_path, 5).stem != read_image(tmp_path, 7).stem


def test_the_echoes_of_one_series_are_distinguished(tmp_path):
    write_series(tmp_path, VOLUME, SeriesInstanceUID="1.2.3", EchoTime=12)
    write_series(tmp_path, OTHER, SeriesInstanceUID="1.2.3", EchoTime=100)
    with pytest.raises(InputError, match=r"(?s)5\.1 .*TE 12 .*5\.2 .*TE 100"):
        read_image(tmp_path, 5)
    assert_reads_as(tmp_path, OTHER, series="5.2")


def test_a_missing_slice_is_rejected_naming_its_neighbours(tmp_path):
    write_series(tmp_path, VOLUME)[6].unlink()
    with pytest.raises(InputError, match="missing slice: instance 6 and instance 8"):
        read_image(tmp_path)


def test_a_doubled_slice_is_rejected_naming_it(tmp_path):
    shutil.copy(write_series(tmp_path, VOLUME)[6], tmp_path / "copy")
    with pytest.raises(InputError, match="doubled slice: instance 7 and instance 7"):
        read_image(tmp_path)


def test_a_truncated_last_slice_is_rejected(tmp_path):
    last = write_series(tmp_path, VOLUME)[-1]
    last.write_bytes(last.read_bytes()[:-200])
    with pytest.raises(InputError, match=r"truncated.*instance 12"):
        read_image(tmp_path)


def test_one_slice_and_ct_are_rejected(tmp_path):
    write_series(tmp_path / "one", VOLUME.crop((slice(None), slice(None), slice(1))))
    write_series(tmp_path / "ct", VOLUME, Modality="CT")
    for name, cause in (("one", "not a 3D image"), ("ct", "CT series")):
        with pytest.raises(InputError, match=cause):
            read_image(tmp_path / name)


@pytest.mark.parametrize(
    "phase_tags",
    [
        {"ComplexImageComponent": "PHASE"},
        {"private": [(0x00430010, "LO", "GEMS_PARM_01"), (0x0043102F, "SS", 1)]},
    ],
)
def test_phase_slices_in_the_magnitude_series_are_split_off(tmp_path, phase_tags):
    tags = {"SeriesInstanceUID": "1.2.3", "Manufacturer": "GE MEDICAL SYSTEMS"}
    write_series(tmp_path, OTHER, **tags, **phase_tags)
    write_series(tmp_path, VOLUME, **tags)
    assert_reads_as(tmp_path, VOLUME)
    with pytest.raises(InputError, match="phase part"):
        read_image(tmp_path, "5.2")


def test_two_inversion_times_are_listed_and_a_file_chooses_its_own(tmp_path):
    files = write_series(tmp_path, OTHER, SeriesInstanceUID="1.2.3", InversionTime=2500)
    write_series(tmp_path, VOLUME, SeriesInstanceUID="1.2.3", InversionTime=700)
    with pytest.raises(InputError, match=r"(?s)5\.1 .*TI 700 .*5\.2 .*TI 2500"):
        read_image(tmp_path)
    assert_reads_as(tmp_path, VOLUME, series="5.1")
    assert_reads_as(files[0], OTHER)


@pytest.mark.parametrize("compression", [None, pydicom.uid.RLELossless])
def test_monochrome1_gives_the_stored_values_as_in_dcm2niix(tmp_path, compression):
    write_series(tmp_path, VOLUME, 5, compression, PhotometricInterpretation="MONOCHROME1")
    assert_reads_as(tmp_path, VOLUME)


def test_a_series_has_the_tags_of_its_bids_sidecar(tmp_path):
    protocol = b'asList[0].sCoilElementID.tCoilID = ""HeadMatrix""\n'
    write_series(
        tmp_path / "series",
        VOLUME,
        private=[(0x00290010, "LO", "SIEMENS CSA HEADER"), (0x00291020, "OB", protocol)],
        ImageType=["ORIGINAL", "PRIMARY", "M", "ND"],
        DeviceSerialNumber="35119",
        ContrastBolusIngredient="GADOLINIUM",
    )
    sidecar = {
        "ReceiveCoilName": "HeadMatrix",
        "CoilString": "T:HEA;HEP",
        "NonlinearGradientCorrection": False,
        "DeviceSerialNumber": "35119",
        "ContrastBolusIngredient": "GADOLINIUM",
        "SliceThickness": 1,
    }
    (tmp_path / "a.json").write_text(json.dumps(sidecar))
    expected = read_image(save_nifti(tmp_path / "a.nii", VOLUME)).tags
    assert read_image(tmp_path / "series").tags == expected
    assert len(expected) == 5


def test_one_file_lists_every_file_of_its_series_and_no_other(tmp_path):
    write_series(tmp_path, OTHER, number=6)
    files = write_series(tmp_path, VOLUME)
    assert list_source_files(files[0]) == sorted(read_image(files[0]).files) == sorted(files)
    assert len(list_source_files(tmp_path)) == 24


@pytest.mark.filterwarnings("ignore")
def test_a_damaged_header_is_read_or_raises_input_error(tmp_path):
    path = write_series(tmp_path, VOLUME.crop((slice(None), slice(None), slice(3))))[0]
    intact, rng, error_count = np.fromfile(path, np.uint8), np.random.default_rng(0), 0
    for _ in range(150):
        content = intact.copy()
        content[rng.integers(132, len(content) - VOLUME.data[..., 0].nbytes, 2)] = rng.integers(256)
        content.tofile(path)
        try:
            read_image(tmp_path)
        except InputError:
            error_count += 1
    assert 0 < error_count < 150
