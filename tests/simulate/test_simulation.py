from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from click.testing import CliRunner

from segment import InputError
from segment.cli import main
from segment.image.volume import Volume
from segment.io.images import read_image
from segment.simulate import Person, Protocol, anatomy_from, build_body, scan_body
from segment.simulate.cohort import draw_participants

COARSE = Protocol(voxel_mm=(2, 2, 2))
PLAIN = Person(1, warp_mm=0)


@pytest.fixture(scope="module")
def anatomy():
    return anatomy_from(seed=501)


@pytest.fixture(scope="module")
def body(anatomy):
    return build_body(anatomy, PLAIN)


def test_the_truth_is_the_same_in_any_pose_and_voxel_size(body):
    first, second = (
        scan_body(body, COARSE, 1).truth,
        scan_body(body, Protocol(voxel_mm=(1.5, 1.5, 5)), 2).truth,
    )
    for tissue, fractions in second.fractions.items():
        assert second.volume_ml[tissue] == pytest.approx(first.volume_ml[tissue], rel=0.003)
        assert fractions.sum() * second.grid.voxel_ml == pytest.approx(
            second.volume_ml[tissue], rel=1e-4
        )
    assert first.cavity.data.sum() * 0.008 == pytest.approx(first.volume_ml["icv"], rel=0.001)


def test_a_seed_gives_one_image_whose_air_has_rayleigh_noise(body):
    image, again = (scan_body(body, replace(COARSE, noise=0.05), 3).image.data for _ in range(2))
    assert np.array_equal(image, again)
    assert image[:8, :8, -8:].mean() == pytest.approx(50 * np.sqrt(np.pi / 2), rel=0.1)


def test_atrophy_converts_the_requested_volume_to_csf_in_the_requested_boxes(anatomy, body):
    before = scan_body(body, COARSE, 1).truth
    after = scan_body(
        build_body(anatomy, replace(PLAIN, atrophy_ml=40, atrophy_boxes=("front",))), COARSE, 1
    ).truth
    gain_ml = (after.fractions["csf"] - before.fractions["csf"]).sum(axis=(0, 2)) * 0.008
    assert gain_ml.sum() == pytest.approx(40, rel=0.15)
    assert gain_ml[len(gain_ml) // 2 :].sum() > 0.99 * gain_ml.sum()
    assert after.volume_ml["icv"] == before.volume_ml["icv"]


def test_a_label_map_without_a_skull_is_rejected():
    with pytest.raises(InputError, match="bone"):
        anatomy_from(Volume(np.arange(64).reshape(4, 4, 4), np.eye(4)))


def test_a_disease_that_names_no_box_is_rejected():
    with pytest.raises(InputError, match="names no box"):
        draw_participants(2, 0, ("temporal",))


def test_simulate_writes_a_scan_whose_maps_sum_to_its_table_and_keeps_earlier_files(tmp_path):
    command = ["simulate", "-o", str(tmp_path), "--voxel-mm", "3"]
    assert CliRunner().invoke(main, command).exit_code == 0
    csf = read_image(tmp_path / "truth/sub-001_label-CSF_probseg.nii.gz").volume
    table = pd.read_csv(tmp_path / "truth/volumes.tsv", sep="\t")
    assert csf.data.sum() * csf.voxel_ml == pytest.approx(table.csf_ml[0], rel=1e-4)
    assert "--overwrite" in CliRunner().invoke(main, command).output


@pytest.fixture(scope="module")
def demo_output():
    return CliRunner().invoke(main, ["demo"]).stdout


@pytest.mark.parametrize("index", [0, 1, 2, 3])
def test_the_demo_says_that_it_is_simulated_and_comes_near_its_truth(demo_output, index):
    rows = [line.split()[-4:] for line in demo_output.splitlines() if "+/-" in line]
    assert "simulated" in demo_output
    assert float(rows[index][0]) == pytest.approx(float(rows[index][3]), rel=0.05)
    assert len(rows) == 4
