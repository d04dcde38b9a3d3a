"""The bundled head atlas. Its coordinates are those of ICBM 2009a, in mm."""

from functools import cache

import numpy as np

from segment.image.volume import Array, Volume, apply_affine, build_translation
from segment.resources import DATA_DIRECTORY

FORAMEN_MAGNUM_MM = -70.0  # the z coordinate at which the ICV ends
CENTRE_MM = np.array([0.0, -20.0, 10.0])  # of the ICV

# The boxes' planes, as (axis, coordinate in mm): the midline, thirds of the ICV's length, and the
# height that halves its volume.
PLANES = ((0, 0.0), (1, 12.0), (1, -48.0), (2, 10.0))

GRID = Volume(
    np.empty((97, 121, 105), bool),
    build_translation(np.array([-96.0, -132.0, -104.0])) @ np.diag([2.0, 2, 2, 1]),
)
ABOVE_FORAMEN = GRID.affine[2, 3] + 2 * np.arange(GRID.shape[2]) > FORAMEN_MAGNUM_MM  # by slice
EVERY_SECOND_VOXEL = (slice(None, None, 2),) * 3


def get_box_index(atlas_mm: Array | list[Array]) -> Array:
    """Return the index in `BOXES` of atlas points, shaped (3, ...)."""
    right, front, not_back, upper = (atlas_mm[axis] > plane_mm for axis, plane_mm in PLANES)
    return (
        (~front).astype(np.uint8) * 4
        + (~not_back).astype(np.uint8) * 4
        + right * np.uint8(2)
        + ~upper
    )


def build_position_features(atlas_mm: Array) -> Array:
    """Encode (3, n) atlas points as (15, n) features: mirrored coordinates and their sinusoids."""
    x, y, z = atlas_mm
    folded = np.array([np.abs(x), y, z], np.float32)
    waves = [wave(folded / period) for period in (7, 18) for wave in (np.sin, np.cos)]
    return np.vstack([folded / 60, *waves])


@cache
def get_atlas_icv_mask() -> Volume:
    """Return the voxels that are intracranial in most heads, without the spinal canal."""
    return GRID.with_data((get_probability_map("cavity").data > 0.5) & ABOVE_FORAMEN)


@cache
def get_atlas_icv_points() -> Array:
    """Return the (3, n) coordinates of a 4 mm grid within the atlas's intracranial mask."""
    mask = get_atlas_icv_mask().crop(EVERY_SECOND_VOXEL)
    return apply_affine(mask.affine, np.array(np.nonzero(mask.data), np.float32))


@cache
def load_atlas_array(file: str, name: str) -> Array:
    """Load the array `name` from the bundled `file`.npz. The result is cached: do not modify it."""
    with np.load(DATA_DIRECTORY / f"{file}.npz") as arrays:
        array = arrays[name]
    return array.astype(np.float32) if array.dtype == np.float16 else array


def get_probability_map(name: str, stride: int = 1) -> Volume:
    """Return the fraction of heads, from 0 to 1, that have the structure `name` at each voxel.

    With a `stride` of 2, the voxels are 4 mm apart instead of 2 mm.
    """
    box = (slice(None, None, stride),) * 3
    half = load_atlas_array("atlas", name)[box]  # the atlas is symmetric: one side is stored
    return GRID.crop(box).with_data(np.concatenate([half, half[-2::-1]]) / np.float32(255))
