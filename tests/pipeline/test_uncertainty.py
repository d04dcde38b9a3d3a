import numpy as np
import pytest
from scipy import ndimage

from segment.image.volume import Volume, build_translation
from segment.pipeline.measure import segment_scan
from segment.preprocessing.inputs import ScanInputs
from tests import known_misses


def test_rescans_scatter_as_the_rescan_error_says(scan):
    results = [segment_scan(ScanInputs(scan(seed).image)) for seed in range(10, 18)]
    variance = np.var([result.volume_ml[:13, :3] for result in results], axis=0, ddof=1)
    stated = np.mean([result.rescan.se_ml[:13, :3] ** 2 for result in results], axis=0)
    assert (
        0.6 < np.sqrt(np.mean(variance / stated)) < 1.4
    )  # 0.75 to 1.2, and the error of eight scans


def test_the_total_error_holds_the_rescan_error_and_is_shared_between_regions(raw):
    assert np.all(raw.total.se_ml >= raw.rescan.se_ml)
    assert np.all(raw.rescan.se_ml[:, :3] > 0)
    assert np.linalg.eigvalsh(raw.total.matrix()).min() > -1e-8
    assert raw.total.se_ml[0, 0] > 1.5 * np.linalg.norm(raw.total.se_ml[1:13, 0])


@pytest.mark.parametrize("worse", [{"noise": 0.09}, {"voxel_mm": (2, 2, 5)}])
def test_errors_grow_with_noise_and_thick_slices(scan, raw, worse):
    result = segment_scan(ScanInputs(scan(**worse).image))
    assert np.all(result.total.se_ml[0, :3] > raw.total.se_ml[0, :3])
    assert np.all(result.rescan.se_ml[0, :3] > raw.rescan.se_ml[0, :3])


@known_misses.UPSAMPLED_ERRORS
@pytest.mark.parametrize("order", [0, 1, 3])
def test_an_upsampled_scan_gets_no_smaller_errors(head, raw, order):
    data = ndimage.zoom(head.image.data, 2, np.float32, order, "nearest", grid_mode=True)
    affine = head.image.affine @ build_translation([-0.25] * 3) @ np.diag([0.5, 0.5, 0.5, 1])
    result = segment_scan(ScanInputs(Volume(data, affine)))
    assert np.all(result.total.se_ml[0, :3] >= raw.total.se_ml[0, :3])
    assert np.all(result.rescan.se_ml[0, :3] >= raw.rescan.se_ml[0, :3])


def test_the_counting_error_is_near_the_binomial_and_far_below_the_total(raw):
    p, n = raw.fraction[0, :3], raw.regions[0].n_voxels
    assert raw.fraction_se_counting[0, :3] == pytest.approx(np.sqrt(p * (1 - p) / n), rel=0.5)
    assert np.all(raw.fraction_se_counting[0, :3] < raw.fraction_se(raw.total)[0, :3] / 3)


def test_thick_slices_widen_the_error_of_the_hippocampus(scan, raw):
    thick = segment_scan(ScanInputs(scan(voxel_mm=(2, 2, 6)).image))
    wide, narrow = (
        next(m.se for m in r.scalars if m.name == "hippocampus_left") for r in (thick, raw)
    )
    assert wide > 1.2 * narrow
