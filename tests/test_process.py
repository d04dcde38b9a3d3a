"""The commands give the library's results under their own process settings."""

import subprocess
import sys

import segment
from tests.builders import V1_FIXTURES, build_volume
from tests.dicom_files import write_series

READ_SERIES = """
import sys
from segment.process import configure_process
configure_process()
from segment.io.images import read_image
print("pydicom.pixels.decoders" in sys.modules, int(read_image(sys.argv[1]).volume.data.sum()))
"""


def test_the_decoders_of_dicom_are_imported_when_a_series_is_read(tmp_path):
    volume = build_volume()
    write_series(tmp_path, volume)
    output = subprocess.check_output([sys.executable, "-c", READ_SERIES, tmp_path], text=True)
    assert output == f"False {int(volume.data.sum())}\n"


def test_a_process_of_the_command_gives_the_volumes_of_the_library(tmp_path):
    image = V1_FIXTURES / "images/sub-001_T1w.nii.gz"
    subprocess.run([sys.executable, "-m", "segment", "run", image, "-o", tmp_path], check=True)
    assert abs(segment.load(tmp_path).volume_ml - segment.measure(image).volume_ml).max() < 1e-4
