from dataclasses import fields, replace

import nibabel as nib
import numpy as np
import pytest
from scipy import ndimage

import segment
from segment.image.volume import Volume, apply_affine, build_rotation
from segment.report.display import build_display_volume
from segment.report.montage import PLANE_PIXEL_MM, get_orientation_labels, sample_index_plane
from segment.results import IndexDrawing
from tests.builders import build_result


@pytest.fixture(scope="module")
def ixi(shared):
    """A real head, its result, a mask of the whole head, and the voxels of its face."""
    image = nib.load(shared / "ixi/sub-IXI012_T1w.nii.gz")
    data = image.get_fdata()
    head = ndimage.binary_fill_holes(ndimage.gaussian_filter(data, 1.5) > 0.4 * data.mean())
    brain = nib.load(shared / "ixi/sub-IXI012_desc-dlmuse_dseg.nii.gz").get_fdata() > 0
    _, y, z = apply_affine(image.affine, np.indices(data.shape))
    face = head & (y > y[brain].max() - 15) & (z < z[brain].mean() - 25)
    assert face.sum() > 2000
    return segment.measure(image), head, face


def extract_voxels(display, result, data):
    return display.extract(result.images.scan.with_data(data))


def test_a_margin_of_skull_is_shown_and_nothing_beyond_it(ixi):
    result, _, face = ixi
    mask, display = result.images.cavity, build_display_volume(result, 1)
    distance_mm = ndimage.distance_transform_edt(mask.data == 0, mask.spacing_mm)
    distance_mm = extract_voxels(display, result, distance_mm)
    assert display.mask.sum() == np.count_nonzero(mask.data)
    assert display.visible[(distance_mm > 0) & (distance_mm < 4)].mean() > 0.5
    assert not display.intensity[distance_mm > 6.01].any()
    assert not display.intensity[extract_voxels(display, result, face)].any()


@pytest.mark.parametrize("is_registered", [True, False])
def test_a_whole_head_mask_is_outlined_entirely_but_shows_no_face(ixi, is_registered):
    result, head, face = ixi
    result = replace(
        result,
        images=replace(result.images, cavity=result.images.cavity.with_data(head.astype(np.uint8))),
        settings={"mask_source": "supplied"},
        quality=result.quality if is_registered else {},
    )
    display = build_display_volume(result, 1)
    outlined = display.mask | display.face_leak
    assert np.count_nonzero(outlined & extract_voxels(display, result, head)) == head.sum()
    face = extract_voxels(display, result, face)
    assert not display.intensity[face].any() and not display.mask[face].any()
    blocks = display.face_leak[::3, ::3, ::3].repeat(3, 0).repeat(3, 1).repeat(3, 2)  # 6 mm
    np.testing.assert_array_equal(blocks[tuple(map(slice, face.shape))], display.face_leak)


def test_the_voxel_order_of_the_file_does_not_affect_the_display():
    def reorder_axes(volume):
        return volume.reorient(np.array([[0, 0, -1, 0], [-1, 0, 0, 0], [0, 1, 0, 0], [0, 0, 0, 1]]))

    result = build_result()
    volumes = {f.name: getattr(result.images, f.name) for f in fields(result.images)}
    reordered = {name: reorder_axes(v) for name, v in volumes.items() if isinstance(v, Volume)}
    assert reordered["scan"].shape != result.images.scan.shape
    actual = build_display_volume(replace(result, images=replace(result.images, **reordered)), 1)
    expected = build_display_volume(result, 1)
    np.testing.assert_array_equal(actual.intensity, expected.intensity)
    np.testing.assert_array_equal(actual.tissues, expected.tissues)


@pytest.mark.parametrize("min_spacing_mm", [1.0, 2.7, 6.0])
def test_the_affine_locates_each_displayed_voxel_within_half_a_voxel(min_spacing_mm):
    result = build_result()
    scan, display = result.images.scan, build_display_volume(result, min_spacing_mm)
    actual = apply_affine(
        np.linalg.inv(scan.affine) @ display.affine, np.indices(display.mask.shape)
    )
    expected = [extract_voxels(display, result, index) for index in np.indices(scan.shape)]
    np.testing.assert_allclose(actual, expected, atol=0.501)


def test_the_lines_of_an_index_end_on_their_landmarks_in_an_oblique_plane():
    plane_to_world, landmarks_mm = build_rotation((80, 10, -15)), np.array([[-12.0, 5], [9, -8]])
    plane_to_world[:3, 3] = 30
    result, shape = build_result(), (60, 60, 60)
    world_mm = apply_affine(plane_to_world, np.vstack([landmarks_mm.T, [0, 0]]))
    offsets_mm = np.indices(shape)[..., None] - world_mm[:, None, None, None]
    scan = Volume(100.0 * (np.linalg.norm(offsets_mm, axis=0).min(axis=-1) > 2.5), np.eye(4))
    ones = scan.with_data(np.ones(shape, np.uint8))
    images = replace(result.images, scan=scan, cavity=ones, tissues=ones)
    display = build_display_volume(replace(result, images=images), 1)
    drawing = IndexDrawing("evans_index", plane_to_world.tolist(), (tuple(landmarks_mm.flat),))
    picture, lines_mm = sample_index_plane(display, drawing)
    components, count = ndimage.label(picture < 100)
    rows, columns = np.transpose(ndimage.center_of_mass(components > 0, components, [1, 2]))
    assert count == 2 and get_orientation_labels(drawing) == "LR"
    expected = (np.column_stack([columns, rows]).ravel() + 0.5) * PLANE_PIXEL_MM
    np.testing.assert_allclose(lines_mm[0], expected, atol=0.4)
