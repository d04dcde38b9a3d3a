"""A label map as signed distance fields, whose surfaces can move by less than a voxel."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
lazy from scipy import ndimage

from segment.errors import InputError
from segment.image.volume import Array, Volume, apply_affine, build_translation, find_bounding_box
from segment.simulate.fields import compute_distance, compute_signed_distance
from segment.simulate.materials import HINDBRAIN_LABELS, VENTRICLES, M, map_labels_to_materials
from segment.threads import map_in_threads, run_concurrently

BOX_MARGIN_MM = 8  # around the ICV; holds the inner table and marrow of the skull
# Of the distances to cavity, pial and white surface, and ventricles: further than each can move.
DISTANCE_LIMITS_MM = (20, 20, 12, 42)
AIR_MARGIN_MM = 10  # around the head, so that samples beyond the grid are air


@dataclass(frozen=True, eq=False)
class AnatomySurfaces:
    """A head on a 1 mm grid. Arrays other than `materials` cover `box`, around the ICV.

    Distances are signed, in mm, negative inside, and limited to `DISTANCE_LIMITS_MM`.
    """

    materials: Volume
    to_head: Array  # 4 x 4, from the atlas's world coordinates to the label map's
    box: tuple[slice, ...]
    cavity: Array  # distance to the inner table of the skull
    pial: Array  # to the surface of the brain, ventricles included in it
    white: Array  # to the surface of all that lies under the cortex
    ventricles: Array
    nearest_ventricle: Array  # its material
    is_hindbrain: Array
    is_forebrain: Array
    atlas_mm: Array  # (3, ...): each voxel's coordinates in the atlas

    @cached_property
    def infratentorial(self) -> Array:
        """Whether the nearest brain is the cerebellum or the brain stem."""
        return compute_distance(self.is_hindbrain) < compute_distance(self.is_forebrain)


def extract_surfaces(labels: Volume, to_head: Array) -> AnatomySurfaces:
    """Extract the surfaces of a whole-head label map.

    Parameters
    ----------
    labels
        On a 1 mm grid, numbered as in `materials.LABELS`.
    to_head : (4, 4)
        From the atlas's world coordinates to those of `labels`, in mm.
    """
    materials = Volume(map_labels_to_materials(labels.data), labels.affine)
    box = find_bounding_box(materials.data >= M.CSF, BOX_MARGIN_MM)
    inner = materials.crop(box)
    inner_materials = inner.data
    ventricles = np.isin(inner_materials, VENTRICLES)
    cavity = inner.with_data(inner_materials >= M.CSF).smooth(1.3).data > 0.5
    outside, _ = ndimage.label(np.pad(~cavity, 1, constant_values=True))
    cavity = outside[1:-1, 1:-1, 1:-1] != 1  # fills the holes, in one pass
    brain = (inner_materials > M.CSF) & cavity
    hindbrain = np.isin(labels.data[box], HINDBRAIN_LABELS)
    to_atlas = np.linalg.inv(to_head) @ inner.affine
    masks = (cavity, brain, brain & (inner_materials != M.CORTEX), ventricles)
    distances, nearest = run_concurrently(
        lambda: map_in_threads(
            lambda pair: compute_signed_distance(*pair), zip(masks, DISTANCE_LIMITS_MM, strict=True)
        ),
        lambda: ndimage.distance_transform_edt(
            ~ventricles, return_distances=False, return_indices=True
        ),
    )
    cavity_mm, pial_mm, white_mm, ventricles_mm = distances
    return AnatomySurfaces(
        materials=materials,
        to_head=to_head,
        box=box,
        cavity=inner.with_data(cavity_mm).smooth(0.8).data,
        pial=pial_mm,
        white=white_mm,
        ventricles=ventricles_mm,
        nearest_ventricle=inner_materials[tuple(nearest)],
        is_hindbrain=hindbrain,
        is_forebrain=brain & ~hindbrain,
        atlas_mm=apply_affine(to_atlas, np.indices(inner.shape, np.float32)),
    )


def resample_to_millimetre_grid(labels: Volume) -> Volume:
    """Resample a whole-head label map to a 1 mm RAS grid, with a margin of air."""
    present = set(np.unique(map_labels_to_materials(labels.data)))
    required = (M.CSF, M.CORTEX, M.WHITE, M.LEFT_VENTRICLE, M.BONE)
    if missing := [m.name.lower().replace("_", " ") for m in required if m not in present]:
        raise InputError(
            f"The label map has no {', '.join(missing)}. It must cover the whole head, with "
            "FreeSurfer's numbers inside the skull, 515 for bone and 507 for soft tissue."
        )
    head = labels.crop(find_bounding_box(labels.data > 0))
    corner_indices = np.indices((2, 2, 2)).reshape(3, -1) * (np.array(head.shape)[:, None] - 1)
    corners = apply_affine(head.affine, corner_indices)
    shape = np.ceil(np.ptp(corners, axis=1)).astype(int) + 1 + 2 * AIR_MARGIN_MM
    grid = Volume(np.empty(shape, bool), build_translation(corners.min(axis=1) - AIR_MARGIN_MM))
    return head.with_data(head.data.astype(np.int16)).resample(grid)
