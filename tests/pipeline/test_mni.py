from dataclasses import replace

import nibabel as nib
import numpy as np
import pytest
import SimpleITK as sitk

from segment.errors import InputError
from segment.image.volume import Volume, build_rotation, build_translation
from segment.io.images import read_image
from segment.io.results import write_result
from segment.pipeline.mni import MNI_GRID, normalize_images, refine_warp, validate_atlas, warp_atlas
from segment.registration.nonlinear import TEMPLATE_GRID, load_template_map
from segment.results import Images
from tests.builders import build_result
from tests.template_head import (
    ATLAS_TO_SCAN,
    GRID,
    build_affine_warp,
    build_anatomy,
    compute_coordinates,
    map_to_template,
    register_anatomy,
)

SPACE = "MNI152NLin2009aSym"
SCALP_INTENSITY = 1000
TRUE_MNI_MM = map_to_template(compute_coordinates(GRID))
BRAIN = TEMPLATE_GRID.with_data(load_template_map("gm").data + load_template_map("wm").data > 0.5)


@pytest.fixture(scope="module")
def anatomy():
    return build_anatomy(TRUE_MNI_MM)


@pytest.fixture(scope="module")
def warp(anatomy):
    return refine_warp(anatomy, register_anatomy(anatomy), GRID)


@pytest.fixture(scope="module")
def images(anatomy, warp):
    icv = GRID.with_data(anatomy.fractions["icv"].astype(np.uint8))
    fractions = {
        tissue: GRID.with_data(np.rint(255 * anatomy.fractions[tissue] * icv.data).astype(np.uint8))
        for tissue in ("csf", "gm", "wm")
    }
    intensity = 60 * anatomy.fractions["gm"] + 100 * anatomy.fractions["wm"]
    scan = GRID.with_data(intensity + SCALP_INTENSITY * (icv.smooth(2).data < 0.01))
    native = Images(scan, icv, fractions, icv, icv, icv)
    return replace(native, mni=normalize_images(native, scan, warp))


@pytest.fixture(scope="module")
def output_directory(images, tmp_path_factory):
    directory = tmp_path_factory.mktemp("mni")
    write_result(replace(build_result(), images=images), directory)
    return directory


def apply_with_itk(directory, moving, reference, source, target):
    field = sitk.ReadImage(directory / f"scan_from-{source}_to-{target}_mode-image_xfm.nii.gz")
    transform = sitk.DisplacementFieldTransform(sitk.Cast(field, sitk.sitkVectorFloat64))
    moving, reference = (sitk.ReadImage(path, sitk.sitkFloat32) for path in (moving, reference))
    return sitk.GetArrayFromImage(sitk.Resample(moving, reference, transform)).T


def test_normalized_maps_match_the_template(images):
    for tissue in ("gm", "wm"):
        expected = load_template_map(tissue).sample(compute_coordinates(MNI_GRID), 0)
        actual = images.mni.fractions[tissue].data
        assert np.corrcoef(actual.ravel(), expected.ravel())[0, 1] > 0.98


@pytest.mark.parametrize("tissue", ["csf", "gm", "wm"])
def test_modulated_maps_hold_the_native_volume_of_any_region(images, tissue):
    modulated_ml = images.mni.modulated[tissue].data * MNI_GRID.voxel_ml
    native_ml = images.fractions[tissue].data / 255 * GRID.voxel_ml
    assert modulated_ml.sum() == pytest.approx(native_ml.sum(), rel=0.001)
    front = compute_coordinates(MNI_GRID)[1] > 0.75
    expected = native_ml[TRUE_MNI_MM[1] > 0.75].sum()
    assert modulated_ml[front].sum() == pytest.approx(expected, rel=0.015)


def test_the_normalized_scan_shows_nothing_outside_the_skull(images):
    assert 90 < images.mni.scan.data.max() < SCALP_INTENSITY / 5


def test_neither_transform_folds(images):
    for field in (images.mni.scan_to_mni, images.mni.mni_to_scan):
        gradient = np.gradient(field.data, *field.spacing_mm, axis=(0, 1, 2))
        assert np.linalg.det(np.stack(gradient, axis=-1) + np.eye(3, dtype=np.float32)).min() > 0


def test_itk_applies_both_transforms(images, output_directory):
    native = output_directory / "scan_label-GM_probseg.nii.gz"
    normalized = output_directory / f"scan_space-{SPACE}_label-GM_probseg.nii.gz"
    forward = apply_with_itk(output_directory, native, normalized, "scan", SPACE)
    np.testing.assert_allclose(forward, nib.load(normalized).get_fdata(), atol=0.02)
    backward = apply_with_itk(output_directory, normalized, native, SPACE, "scan")
    assert np.corrcoef(backward.ravel(), nib.load(native).get_fdata().ravel())[0, 1] > 0.99


def test_the_modulated_file_keeps_the_native_volume(images, output_directory):
    path = output_directory / f"scan_space-{SPACE}_label-CSF_desc-modulated_probseg.nii.gz"
    actual = nib.load(path).get_fdata().sum() * MNI_GRID.voxel_ml
    expected = images.fractions["csf"].data.sum() / 255 * GRID.voxel_ml
    assert actual == pytest.approx(expected, rel=0.001)


@pytest.mark.parametrize("voxel_mm", [(2, 2, 2), (-1, 1.5, 3)])
def test_an_atlas_on_any_grid_lands_on_its_true_position(warp, voxel_mm):
    def label_sphere(mni_mm):
        return 1001 * (np.linalg.norm(mni_mm.T - (-30, -20, 20), axis=-1).T < 20)

    shape = (60 / np.abs(voxel_mm)).astype(int)
    corner_mm = np.array([-30, -20, 20]) - 30 * np.sign(voxel_mm)
    atlas = Volume(np.empty(shape), build_translation(corner_mm) @ np.diag([*voxel_mm, 1]))
    actual = warp_atlas(atlas.with_data(label_sphere(compute_coordinates(atlas))), warp, GRID).data
    expected = label_sphere(TRUE_MNI_MM)
    assert set(np.unique(actual)) == {0, 1001}
    assert 2 * np.minimum(actual, expected).sum() / (actual + expected).sum() > 0.93


def test_an_atlas_is_interpolated_between_the_nodes_of_a_fine_grid():
    atlas = Volume(np.arange(1, 61).reshape(3, 4, 5), np.diag([3.0, 3, 3, 1]))
    grid = Volume(
        np.empty((15, 19, 23)), build_translation(np.full(3, -2.1)) @ np.diag([0.7] * 3 + [1])
    )
    actual = warp_atlas(atlas, build_affine_warp(np.eye(4)), grid)
    assert np.array_equal(actual.data, atlas.resample(grid).data)


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        (build_translation(np.array([90, 126, 72])), "outside the template's brain"),
        (build_translation(np.array([0, 18, 0])), "outside the template's brain"),
        (build_rotation((90, 0, 0)), "outside the template's brain"),
        (np.diag([0.91, 0.93, 0.88, 1]), "its outline lies"),  # AC-PC aligned, at native size
    ],
)
def test_an_atlas_in_another_space_is_rejected(change, reason):
    validate_atlas(BRAIN, "atlas.nii")
    with pytest.raises(InputError, match=f"atlas.nii is not in MNI space: .*{reason}"):
        validate_atlas(Volume(BRAIN.data, change @ BRAIN.affine), "atlas.nii")


def test_a_small_region_drawn_on_the_scan_is_rejected():
    region = GRID.with_data(np.linalg.norm(compute_coordinates(GRID), axis=0) < 10)
    validate_atlas(region, "roi.nii", GRID, np.eye(4))
    with pytest.raises(InputError, match="on the grid of the scan"):
        validate_atlas(region, "roi.nii", GRID, ATLAS_TO_SCAN)


def test_an_empty_atlas_is_rejected():
    with pytest.raises(InputError, match="no labelled voxel"):
        validate_atlas(BRAIN.with_data(np.zeros_like(BRAIN.data)), "atlas.nii")


def test_published_atlases_are_accepted_and_native_labels_are_not(shared):
    for name in ("heads/colin27_seg-aal_dseg.nii.gz", "cerebra/cerebra_dseg.mgz"):
        validate_atlas(read_image(shared / name).volume, name)
    with pytest.raises(InputError, match="not in MNI space"):
        validate_atlas(read_image(shared / "ixi/sub-IXI012_desc-dlmuse_dseg.nii.gz").volume, "ixi")
