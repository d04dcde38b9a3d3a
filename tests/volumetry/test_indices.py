"""The indices on a geometric phantom, whose true values follow from its dimensions."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from segment.image.volume import Volume, apply_affine, build_rotation, build_translation
from segment.segmentation.anatomy import CoarseAnatomy
from segment.volumetry.acpc import AC_MNI_MM, PC_MNI_MM, locate_acpc
from segment.volumetry.indices import INDEX_NAMES, compute_indices, extract_lateral_ventricles
from tests.template_head import build_affine_warp, compute_coordinates

MNI_TO_ACPC = np.linalg.inv(locate_acpc(build_affine_warp(np.eye(4))).to_scan)
SKULL_WIDTH_MM, SKULL_Z_MM = 136, (-25, 75)
HORN_Z_MM = (2, 30)


def measure_phantom(
    horn_width_mm=44.0,
    angle=90.0,
    degrees=(0, 0, 0),
    voxel_mm=(1.5, 1.5, 1.5),
    box=(slice(None),) * 3,
    island_mm=0.0,
    **options,
):
    """Box-shaped frontal horns and bodies with a V-shaped roof, in a cylindrical skull."""
    acpc_to_scan = build_translation(np.array([0.3, 10.2, -20.4])) @ build_rotation(degrees)

    def build_fractions(spacing_mm):
        shape = (np.array([170, 190, 160]) / spacing_mm).astype(int)
        affine = build_translation(np.array([-85.0, -105, -75])) @ np.diag([*spacing_mm, 1])
        grid = Volume(np.empty(shape, bool), affine)
        x, y, z = apply_affine(np.linalg.inv(acpc_to_scan), compute_coordinates(grid))
        x, half = np.abs(x), np.radians(angle / 2)
        horns = [horn_width_mm / 2 - x, y + 10, 30 - y, z - HORN_Z_MM[0], HORN_Z_MM[1] - z]
        bodies = [18 - x, y + 45, -14 - y, z - 6, x * np.cos(half) - (z - 16) * np.sin(half)]
        skull = [SKULL_WIDTH_MM / 2 - np.hypot(x, y + 20), z - SKULL_Z_MM[0], SKULL_Z_MM[1] - z]
        island = np.minimum(island_mm - np.hypot(x - 4, z - 30), -14 - y) - 1
        parts = [np.min(horns, axis=0), np.min(bodies, axis=0), island]
        depths = np.max(parts, axis=0), np.min(skull, axis=0)
        return (grid.with_data(np.clip(0.5 + d / min(spacing_mm), 0, 1)) for d in depths)

    ventricles, icv = build_fractions(voxel_mm)
    ventricles, icv = ventricles.crop(box), icv.crop(box)
    structures = icv.with_data(np.where(ventricles.data > 0.5, 4, 2).astype(np.uint8))
    lateral = extract_lateral_ventricles(structures, ventricles)
    warp = build_affine_warp(acpc_to_scan @ MNI_TO_ACPC)
    anatomy = CoarseAnatomy(icv, {"icv": icv.data}, warp.atlas_to_scan)
    measures, drawings = compute_indices(anatomy, lateral, icv, warp, **options)
    assert tuple(measure.name for measure in measures) == INDEX_NAMES
    assert [d.measure for d in drawings] == [m.name for m in measures if np.isfinite(m.value)]
    return measures, drawings


def test_the_frame_passes_through_both_commissures():
    atlas_to_scan = build_rotation((20, -10, 30)) @ np.diag([0.9, 0.9, 0.9, 1])
    frame = locate_acpc(build_affine_warp(atlas_to_scan))
    actual = apply_affine(frame.to_scan, np.array([[0, 0, 0], [0, -frame.length_mm, 0]]).T)
    expected = apply_affine(atlas_to_scan, np.array([AC_MNI_MM, PC_MNI_MM]).T)
    np.testing.assert_allclose(actual, expected, atol=1e-3)
    np.testing.assert_allclose(frame.to_scan[:3, 0], atlas_to_scan[:3, 0] / 0.9, atol=1e-5)


@settings(max_examples=12)
@given(st.floats(28, 75), st.floats(50, 140), st.tuples(*[st.floats(-15, 15)] * 3))
def test_the_indices_match_the_geometry_in_any_pose(horn_width_mm, angle, degrees):
    (evans, z_evans, callosal), _ = measure_phantom(horn_width_mm, angle, degrees)
    assert evans.value == pytest.approx(horn_width_mm / SKULL_WIDTH_MM, abs=0.003)
    assert z_evans.value == pytest.approx(np.ptp(HORN_Z_MM) / np.ptp(SKULL_Z_MM), abs=0.004)
    assert callosal.value == pytest.approx(angle, abs=2)


def test_a_tenth_of_a_voxel_is_resolved():
    narrow, wide = (measure_phantom(width)[0][0].value for width in (44.0, 44.15))
    assert wide - narrow == pytest.approx(0.15 / SKULL_WIDTH_MM, rel=0.35)


def test_csf_above_the_roof_does_not_change_the_angle():
    assert measure_phantom(angle=100, island_mm=4)[0][2].value == pytest.approx(100, abs=2)


def test_the_drawings_reproduce_the_values():
    measures, drawings = measure_phantom(degrees=(10, 5, -8))
    lines = np.array([drawing.lines_mm for drawing in drawings])
    vectors = lines[..., 2:] - lines[..., :2]
    lengths = np.linalg.norm(vectors, axis=-1)
    angle = np.degrees(np.arccos(vectors[2, 0] @ vectors[2, 1] / lengths[2].prod()))
    actual = [*(lengths[:2, 0] / lengths[:2, 1]), angle]
    assert actual == pytest.approx([measure.value for measure in measures])
    assert lines[2, 0, :2] == pytest.approx(lines[2, 1, :2])
    assert lines[2, 0, :2] == pytest.approx((0, 16), abs=0.5)


def test_errors_grow_with_the_voxel_size_and_exceed_those_of_a_rescan():
    fine, coarse = (measure_phantom(voxel_mm=(size,) * 3)[0] for size in (1.5, 3.0))
    for a, b in zip(fine, coarse, strict=True):
        assert 0 < a.se_rescan < a.se < b.se
        assert a.se_rescan < b.se_rescan


TOP_POINTS_MM = apply_affine(np.linalg.inv(MNI_TO_ACPC), np.array([[0.0], [0], [73]]))


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"has_skull": False}, ("skull", "skull", "")),
        ({"voxel_mm": (1.5, 1.5, 5)}, ("", "5.0 mm along", "5.0 mm along")),
        ({"voxel_mm": (5, 1.5, 1.5)}, ("5.0 mm along", "", "5.0 mm along")),
        ({"voxel_mm": (1.5, 5, 1.5)}, ("", "", "")),
        ({"voxel_mm": (1.5, 10, 1.5)}, ("too thick",) * 3),
        ({"box": (slice(None), slice(None), slice(75))}, ("", "field of view", "")),
        ({"box": (slice(20, None), slice(None), slice(None))}, ("field of view", "", "")),
        ({"box": (slice(None), slice(None), slice(42, None))}, ("commissures",) * 3),
        ({"missing_points_mm": TOP_POINTS_MM}, ("", "field of view", "")),
        ({"horn_width_mm": 0}, ("too narrow", "too narrow", "")),
    ],
)
def test_an_unsupported_index_is_missing_with_its_reason(options, expected):
    for measure, reason in zip(measure_phantom(**options)[0], expected, strict=True):
        assert reason in measure.note
        assert bool(measure.note) == bool(reason)
        assert (
            np.isnan([measure.value, measure.se, measure.se_rescan]).tolist() == [bool(reason)] * 3
        )
