"""A fit that passes simulations can fail on real heads. benchmarks/real.py has them all."""

import numpy as np
import pytest

import segment
from segment import simulate
from segment.io.images import read_image
from segment.pipeline.measure import segment_scan
from segment.preprocessing.inputs import ScanInputs
from tests import known_misses


def test_ixi_heads_in_no_tuning_agree_with_dlmuse(shared):
    for path in sorted(shared.glob("ixi/*_T1w.nii.gz"))[-20::4]:
        labels = read_image(str(path).replace("T1w", "desc-dlmuse_dseg")).volume.data
        result = segment.measure(path)
        actual = result.images.cavity.data > 0
        assert 2 * (actual & (labels > 0)).sum() / (actual.sum() + (labels > 0).sum()) > 0.955
        lateral_ml = np.isin(labels, (49, 50, 51, 52)).sum() * result.voxel_ml
        assert result.volume_ml[13:15, 0].sum() == pytest.approx(lateral_ml, rel=0.15, abs=4)
        assert result.flags == ()


@pytest.mark.parametrize("name", ["T1w", "desc-noisy_T1w"])
@pytest.mark.parametrize("tissue", [pytest.param(0, marks=known_misses.DURA_AGAINST_CSF), 1, 2])
def test_brainweb_is_within_four_percent_of_its_truth(shared, name, tissue):
    result = segment.measure(
        shared / f"brainweb/res-2_{name}.nii.gz", shared / "brainweb/res-2_mask.nii.gz"
    )
    assert result.volume_ml[0, tissue] == pytest.approx([320, 879, 640][tissue], rel=0.04)


def test_brainweb_t2_is_recognised_and_gives_csf_within_six_percent(shared):
    result = segment.measure(
        shared / "brainweb/res-2_T2w.nii.gz", shared / "brainweb/res-2_mask.nii.gz"
    )
    assert result.protocol["contrast"] == "t2"
    assert result.volume_ml[0, 0] == pytest.approx(320, rel=0.06)


@pytest.fixture(scope="module")
def hydrocephalus(shared):
    anatomy = simulate.anatomy_from(read_image(shared / "anatomy/head-10_dseg.nii.gz").volume)
    body = simulate.build_body(anatomy, simulate.Person(ventricle_growth_ml=220))
    head = simulate.scan_body(body, simulate.Protocol(voxel_mm=(2, 2, 2)), 0)
    result = segment_scan(ScanInputs(head.image))
    lateral_ml = [head.truth.volume_ml[f"lateral_ventricle_{side}"] for side in ("left", "right")]
    return result, lateral_ml


def test_ventricles_that_fill_the_white_matter_leave_a_t1_a_t1(hydrocephalus):
    assert hydrocephalus[0].protocol["contrast"] == "t1"


@pytest.mark.parametrize("side", [0, 1])
def test_ventricles_that_fill_the_white_matter_are_measured(hydrocephalus, side):
    result, lateral_ml = hydrocephalus
    assert result.volume_ml[13 + side, 0] == pytest.approx(lateral_ml[side], rel=0.08)


def test_the_siemens_dicom_and_its_conversion_agree_in_every_region(shared):
    dicom, nifti = (
        segment.measure(shared / "dicom" / name)
        for name in ("siemens-enhanced", "siemens-enhanced_reference.nii.gz")
    )
    assert dicom.volume_ml[:, :3] == pytest.approx(nifti.volume_ml[:, :3], rel=0.002, abs=1e-3)


def test_the_philips_series_is_measured_unflagged(shared):
    assert segment.measure(shared / "dicom/philips-classic").flags == ()


def test_an_atlas_on_its_own_head_fits_and_on_another_is_flagged(shared):
    atlas = shared / "heads/colin27_seg-aal_dseg.nii.gz"
    native = segment.measure(shared / "heads/colin27_T1w.nii.gz", regions=atlas)
    other = segment.measure(shared / "heads/ds000031_T1w.nii.gz", regions=atlas)
    assert native.flags == ()
    assert "regions_misfit" in [flag.code for flag in other.flags]


@known_misses.IMPURE_MEANS
def test_smoothing_a_real_head_leaves_the_mean_of_csf(shared):
    scan = read_image(shared / "dicom/philips-classic").volume
    sharp, smooth = (
        segment_scan(ScanInputs(image)).model["intensities"]["csf"]
        for image in (scan, scan.smooth(0.6))
    )
    assert smooth == pytest.approx(sharp, abs=0.005)


def test_structures_of_a_stripped_scan_overlap_their_manual_labels(shared):
    result = segment.measure(shared / "miccai2012/sub-1002_ses-1_T1w.nii.gz")
    manual = read_image(shared / "miccai2012/sub-1002_ses-1_dseg.nii.gz").volume.data
    for label, manual_label, min_dice in ((17, 48, 0.72), (49, 59, 0.8), (12, 58, 0.78)):
        actual, expected = result.images.structures.data == label, manual == manual_label
        assert 2 * (actual & expected).sum() / (actual.sum() + expected.sum()) > min_dice


def test_one_persons_t1_t2_and_flair_are_recognised_and_agree_within_their_errors(shared):
    t1, t2, flair = (
        segment.measure(shared / f"ms_multicontrast/sub-04_ses-1_{suffix}.nii.gz")
        for suffix in ("T1w", "T2w", "FLAIR")
    )
    assert [r.protocol["contrast"] for r in (t1, t2, flair)] == ["t1", "t2", "flair"]
    for other in (t2, flair):
        se_ml = np.hypot(t1.total.se_ml[0, :3], other.total.se_ml[0, :3])
        assert np.all(np.abs(other.volume_ml[0, :3] - t1.volume_ml[0, :3]) < 3 * se_ml)


@pytest.mark.parametrize("name", ["sub-01", "sub-02"])
def test_a_flair_in_thick_slices_with_faint_cortex_is_recognised(shared, name):
    assert segment.measure(shared / f"ms_flair/{name}_FLAIR.nii.gz").protocol["contrast"] == "flair"


@pytest.mark.parametrize("factors", [(2, 2, 2), (1, 1, 3), (1, 1, 5)])
def test_merging_the_voxels_of_a_real_head_moves_csf_by_under_four_percent(shared, factors):
    scan = read_image(shared / "heads/ds000031_T1w.nii.gz").volume.to_canonical()
    fine, coarse = (
        segment_scan(ScanInputs(image)).volume_ml[0, 0]
        for image in (scan, scan.average_blocks(np.array(factors)))
    )
    assert coarse == pytest.approx(fine, rel=0.04)


def test_em_converges_in_the_smallest_subregions_of_an_ordinary_head(shared):
    assert segment.measure(shared / "ixi/sub-IXI094_T1w.nii.gz").flags == ()
