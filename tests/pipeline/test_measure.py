"""The volumes of a simulated head, and what must not change them."""

from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import ndimage

from segment.image.volume import Volume, apply_affine, build_rotation, build_translation
from segment.pipeline.measure import segment_scan
from segment.preprocessing.inputs import ScanInputs
from segment.results import (
    CONTRASTS,
    MEASURE_UNITS,
    SCHEMES,
    STRUCTURE_LABELS,
    STRUCTURE_MEASURES,
    TISSUES,
    VENTRICLES,
)
from segment.segmentation.icv import compute_icv_mask
from segment.simulate.materials import M, draw_intensities
from segment.volumetry.regions import get_rows
from tests import known_misses


def get_true_ml(head):
    return [head.truth.volume_ml[tissue] for tissue in TISSUES[:3]]


def remeasure_in_mask(head, data, **options):
    return segment_scan(ScanInputs(head.image.with_data(data), mask=head.truth.cavity, **options))


def test_with_the_true_mask_every_tissue_is_within_three_percent(head, masked):
    assert masked.volume_ml[0, :3] == pytest.approx(get_true_ml(head), rel=0.03)
    assert masked.flags == ()


def test_a_raw_head_gives_its_icv_and_ventricles(head, raw):
    actual, expected = raw.images.cavity.data > 0, head.truth.cavity.data
    assert 2 * (actual & expected).sum() / (actual.sum() + expected.sum()) > 0.975
    assert raw.icv_ml == pytest.approx(head.truth.volume_ml["icv"], rel=0.025)
    assert raw.volume_ml[13:15, 0] == pytest.approx(
        [head.truth.volume_ml[v] for v in VENTRICLES[:2]], rel=0.08
    )
    assert np.all(np.abs(raw.volume_ml[0, :3] - get_true_ml(head)) < 3 * raw.total.se_ml[0, :3])
    assert raw.flags == ()


def test_schemes_maps_and_covariances_add_up_to_the_whole(raw):
    covariance = raw.total.matrix().reshape(len(raw.regions), 4, -1, 4)
    for scheme in SCHEMES:
        rows = get_rows(scheme)
        assert raw.volume_ml[rows].sum(axis=0) == pytest.approx(raw.volume_ml[0], rel=1e-6)
        assert covariance[rows][:, :, rows].sum(axis=(0, 2)) == pytest.approx(
            covariance[0, :, 0], abs=1e-6
        )
    assert raw.volume_ml.sum(axis=1) == pytest.approx(raw.region_ml)
    maps_ml = [volume.data.sum() / 255 * raw.voxel_ml for volume in raw.images.fractions.values()]
    assert maps_ml == pytest.approx(raw.volume_ml[0, :3], rel=0.002)


def test_the_icv_passed_back_gives_the_same_volumes(head, raw):
    cavity = raw.images.cavity
    repeated = segment_scan(ScanInputs(head.image, mask=cavity.with_data(cavity.data > 0)))
    assert np.array_equal(repeated.volume_ml, raw.volume_ml)
    assert repeated.flags == ()


@settings(max_examples=4)
@given(st.permutations(range(3)), st.tuples(*[st.sampled_from([1, -1])] * 3))
def test_the_order_of_the_voxels_changes_nothing(head, raw, order, signs):
    reordered = head.image.reorient(np.eye(4)[:, [*order, 3]] * [*signs, 1])
    result = segment_scan(ScanInputs(reordered.with_data(reordered.data.copy())))
    assert result.volume_ml == pytest.approx(raw.volume_ml, rel=1e-3, abs=0.01)
    assert np.mean(result.images.tissues.to_canonical().data != raw.images.tissues.data) < 1e-4


def test_left_is_the_persons_left(raw):
    for volume, lefts in ((raw.images.boxes, (1, 2, 5, 6, 9, 10)), (raw.images.compartments, (1,))):
        for left in lefts:
            centre = apply_affine(
                volume.affine, np.array(ndimage.center_of_mass(volume.data == left))
            )
            assert centre[0] < -3


@pytest.mark.parametrize("factor", [1e-6, 7.3, 1e6])
def test_scaling_the_intensities_moves_no_volume(head, masked, factor):
    assert remeasure_in_mask(head, head.image.data * factor).volume_ml[:, :3] == pytest.approx(
        masked.volume_ml[:, :3], rel=0.005, abs=0.02
    )


def test_twenty_hot_voxels_move_no_tissue(head, masked):
    data = head.image.data.astype(np.float32)
    data.flat[np.random.default_rng(0).choice(np.flatnonzero(head.truth.cavity.data), 20)] *= 1000
    assert remeasure_in_mask(head, data).volume_ml[:13, :3] == pytest.approx(
        masked.volume_ml[:13, :3], rel=0.005
    )


STORAGE_FORMS = {
    "z-scored": lambda data, _: (data - data.mean()) / data.std(),
    "negative": lambda data, _: data - 5000.0,
    "offset": lambda data, _: data + 2000.0,
    "z-scored in the mask": lambda data, mask: (data - data[mask].mean()) / data[mask].std() * mask,
    "32 levels": lambda data, _: np.rint(data / 60).astype(np.uint8),
    "fat clipped": lambda data, _: np.minimum(data, 1200),
    "zeroed background": lambda data, _: (
        data * ndimage.binary_fill_holes(ndimage.gaussian_filter(data, 1.5) > 150)
    ),
}


@pytest.mark.parametrize("name", STORAGE_FORMS)
def test_however_intensities_are_stored_the_volumes_stay(head, masked, name):
    result = remeasure_in_mask(head, STORAGE_FORMS[name](head.image.data, head.truth.cavity.data))
    assert result.volume_ml[0, :3] == pytest.approx(masked.volume_ml[0, :3], rel=0.02)


def test_the_number_of_threads_changes_no_digit(head, raw, monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "3")
    result = segment_scan(ScanInputs(head.image))
    assert np.array_equal(result.volume_ml, raw.volume_ml)
    assert np.array_equal(result.total.se_ml, raw.total.se_ml)


def test_a_far_origin_and_an_oblique_header_keep_the_boxes(head, raw):
    transform = build_translation([900, -400, 2000]) @ build_rotation((28, -20, 25))
    result = segment_scan(ScanInputs(Volume(head.image.data, transform @ head.image.affine)))
    assert result.volume_ml[:13, 0] == pytest.approx(raw.volume_ml[:13, 0], rel=0.03)
    assert result.flags == ()


def test_a_head_tilted_in_the_scanner_with_no_face_and_a_strong_field_is_found(scan):
    head = scan(4, tilt_degrees=30, bias=0.8)
    data = head.image.data.copy()
    data[:, 85:, :35] *= head.truth.cavity.data[:, 85:, :35]
    result = segment_scan(ScanInputs(head.image.with_data(data)))
    assert result.region_ml[0] == pytest.approx(head.truth.volume_ml["icv"], rel=0.025)


def test_the_icv_stays_while_the_brain_shrinks(scan, raw):
    assert segment_scan(ScanInputs(scan(person={"atrophy_ml": 100}).image)).icv_ml == pytest.approx(
        raw.icv_ml, rel=0.0075
    )


@pytest.mark.parametrize("voxel_mm", [(3, 3, 3), (1, 1, 5)])
def test_a_thin_cortex_in_coarse_voxels_keeps_its_intensity(scan, voxel_mm):
    head = scan(person={"narrowing": 0, "sulcal_ml": 40, "atrophy_ml": 200}, voxel_mm=voxel_mm)
    result = segment_scan(ScanInputs(head.image, mask=head.truth.cavity))
    assert result.model["intensities"]["gm"] == pytest.approx(
        draw_intensities(0)[M.CORTEX], abs=0.04
    )
    error_ml = abs(result.volume_ml[0, 0] - head.truth.volume_ml["csf"])
    assert error_ml < min(0.12 * head.truth.volume_ml["csf"], 2 * result.total.se_ml[0, 0])


def test_ventricles_of_250_ml_are_followed(scan):
    head = scan(person={"ventricle_growth_ml": 220})
    expected = sum(head.truth.volume_ml[name] for name in VENTRICLES)
    assert segment_scan(ScanInputs(head.image)).volume_ml[19, 0] == pytest.approx(
        expected, rel=0.08
    )


@pytest.mark.parametrize("growth_ml", [0, 220])
@pytest.mark.parametrize("contrast", CONTRASTS)
def test_each_contrast_is_recognised_whatever_the_ventricles(scan, contrast, growth_ml):
    head = scan(contrast=contrast, person={"ventricle_growth_ml": growth_ml})
    assert segment_scan(ScanInputs(head.image)).protocol["contrast"] == contrast


@pytest.mark.parametrize(
    ("contrast", "mm"),
    [("t2", 2), ("flair", 1), ("flair", 2)],
)
def test_t2_and_flair_give_the_icv_and_csf(scan, contrast, mm):
    head = scan(contrast=contrast, voxel_mm=(mm, mm, mm))
    result = segment_scan(ScanInputs(head.image))
    assert result.volume_ml[0, 0] == pytest.approx(get_true_ml(head)[0], rel=0.12)
    assert result.region_ml[0] == pytest.approx(head.truth.volume_ml["icv"], rel=0.03)


def test_pd_gives_the_icv_and_tissues_within_their_errors(scan):
    head = scan(contrast="pd")
    result = segment_scan(ScanInputs(head.image))
    assert result.region_ml[0] == pytest.approx(head.truth.volume_ml["icv"], rel=0.03)
    assert np.all(
        np.abs(result.volume_ml[0, :3] - get_true_ml(head)) < 2 * result.total.se_ml[0, :3]
    )


def test_pd_is_flagged_because_csf_looks_like_grey_matter(scan):
    result = segment_scan(ScanInputs(scan(contrast="pd").image))
    assert [flag.code for flag in result.flags] == ["low_contrast"]


def test_the_noisy_background_of_mp2rage_does_not_hide_the_head(scan):
    head = scan(noisy_background=True, voxel_mm=(1.3, 1.3, 1.3))
    result = segment_scan(ScanInputs(head.image))
    assert result.region_ml[0] == pytest.approx(head.truth.volume_ml["icv"], rel=0.03)
    assert result.volume_ml[0, 0] == pytest.approx(get_true_ml(head)[0], rel=0.12)


def test_a_second_contrast_in_another_pose_improves_a_noisy_map(scan):
    first, second = (
        scan(2, noise=0.09),
        scan(3, contrast="t2", noise=0.02, voxel_mm=(1.3, 1.3, 1.3)),
    )

    def error(*others):
        result = segment_scan(ScanInputs(first.image, mask=first.truth.cavity, others=others))
        maps = result.images.fractions
        return np.mean([(maps[t].data / 255 - first.truth.fractions[t]) ** 2 for t in maps])

    assert error(ScanInputs(second.image)) < 0.9 * error()


@pytest.mark.parametrize("tissue", [pytest.param(0, marks=known_misses.DURA_AGAINST_CSF), 1, 2])
def test_custom_regions_get_their_truth_and_change_no_other_row(head, masked, tissue):
    labels = (1 + np.indices(head.image.shape)[1] // 30) * head.truth.cavity.data
    names = {3: "c", 1: "a", 2: "b", 4: "d", 77: "absent"}
    result = remeasure_in_mask(
        head, head.image.data, regions=head.image.with_data(labels), region_names=names
    )
    built_in = len(masked.regions)
    assert np.array_equal(result.volume_ml[:built_in], masked.volume_ml)
    expected = [
        head.truth.fractions[TISSUES[tissue]][labels == i].sum() * 0.008 for i in (3, 1, 2, 4)
    ]
    assert result.volume_ml[built_in:-1, tissue] == pytest.approx(expected, rel=0.07, abs=0.5)
    assert np.isnan(result.volume_ml[-1]).all()
    assert result.flags == ()


def test_nan_and_masked_lesions_count_as_other_and_stay_in_the_icv(head, masked):
    block = np.zeros(head.image.shape, bool)
    block[52:58, 55:65, 62:68] = True
    region = {"regions": head.image.with_data(block.astype(np.uint8)), "region_names": {1: "block"}}
    with_nan = remeasure_in_mask(head, np.where(block, np.nan, head.image.data), **region)
    with_lesion = remeasure_in_mask(
        head, head.image.data, lesions=head.image.with_data(block), **region
    )
    for result in (with_nan, with_lesion):
        assert result.regions[0].n_voxels == masked.regions[0].n_voxels
        assert result.icv_ml == pytest.approx(masked.icv_ml, rel=1e-12)  # a sum of four floats
        assert result.images.cavity.data[block].all()
        assert result.volume_ml[-1] == pytest.approx([0, 0, 0, block.sum() * 0.008])
    assert [flag.code for flag in with_nan.flags] == ["nan_voxels"]
    assert with_lesion.flags == ()


def test_the_icv_is_in_one_piece(raw):
    assert ndimage.label(raw.images.cavity.data)[1] == 1


def test_rounding_in_a_header_moves_no_volume(head, raw):
    affine = build_translation(np.full(3, 1e-4)) @ head.image.affine @ np.diag([1 + 5e-7, 1, 1, 1])
    repeated = segment_scan(ScanInputs(Volume(head.image.data, affine)))
    assert repeated.volume_ml[:13, :3] == pytest.approx(raw.volume_ml[:13, :3], rel=0.001)


def test_one_voxel_less_in_the_mask_moves_no_volume(head, masked):
    mask = head.truth.cavity.data.copy()
    mask[tuple(np.argwhere(mask)[1000])] = False
    repeated = segment_scan(ScanInputs(head.image, mask=head.image.with_data(mask)))
    assert repeated.volume_ml[0, :3] == pytest.approx(masked.volume_ml[0, :3], rel=0.0005)


def test_structures_and_their_label_image_add_up_to_the_brain(raw):
    values = {measure.name: measure.value for measure in raw.scalars}
    assert list(values) == list(MEASURE_UNITS)
    assert sum(values[name] for name in STRUCTURE_MEASURES if "horn" not in name) == pytest.approx(
        values["brain"]
    )
    for name in ("thalamus_left", "cerebral_white_matter_right", "cerebellum_cortex_left"):
        labelled_ml = np.sum(raw.images.structures.data == STRUCTURE_LABELS[name]) * raw.voxel_ml
        assert labelled_ml == pytest.approx(values[name], rel=0.15)


def test_a_structure_outside_the_field_of_view_is_missing_and_the_others_stay(head, raw):
    result = segment_scan(ScanInputs(head.image.crop((slice(None), slice(None), slice(42, None)))))
    actual, expected = ({m.name: m for m in r.scalars} for r in (result, raw))
    for name in ("icv", "brain", "brainstem", "cerebellum_cortex_left"):
        assert np.isnan(actual[name].value)
        assert actual[name].note
    assert actual["caudate_left"].value == pytest.approx(expected["caudate_left"].value, rel=0.1)
    lost_ml = raw.volume_ml[0, 1] - result.volume_ml[0, 1]
    assert result.total.se_ml[0, 1] > lost_ml / 2


def test_a_wrong_first_guess_of_the_contrast_changes_nothing(head, raw, monkeypatch):
    monkeypatch.setattr(
        "segment.pipeline.measure.compute_icv_mask",
        lambda inputs, scan: compute_icv_mask(replace(inputs, contrast="flair"), scan),
    )
    result = segment_scan(ScanInputs(head.image))
    assert result.protocol["contrast"] == "t1"
    assert result.icv_ml == pytest.approx(raw.icv_ml, rel=0.002)


def test_lesions_in_flair_are_measured_and_count_as_white_matter(scan):
    clean, lesioned = (
        segment_scan(ScanInputs(head.image, mask=head.truth.cavity))
        for head in (scan(contrast="flair", person={"lesion_ml": ml}) for ml in (0, 30))
    )
    wmh = [next(m for m in result.scalars if m.name == "wmh") for result in (clean, lesioned)]
    assert wmh[1].value - wmh[0].value == pytest.approx(30, rel=0.35)
    assert not wmh[1].note
    assert np.all(lesioned.volume_ml[0, :2] - clean.volume_ml[0, :2] < 10)


def test_lesions_from_t1_are_called_hypointensities(raw):
    assert "hypointensities" in next(m for m in raw.scalars if m.name == "wmh").note
