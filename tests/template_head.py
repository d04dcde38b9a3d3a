"""Segmentations made from the MNI template by a known mapping, so that their true warp is known."""

import numpy as np

from segment.image.volume import Volume, apply_affine, build_rotation, build_translation
from segment.registration.nonlinear import Warp, load_template_map, register_to_mni
from segment.segmentation.anatomy import CoarseAnatomy

ATLAS_TO_SCAN = (
    build_translation(np.array([7.0, 21, -12]))
    @ build_rotation((12, -5, 8))
    @ np.diag([0.92, 0.95, 0.9, 1])
)
GRID = Volume(
    np.empty((88, 104, 88), bool),
    build_translation(np.array([-80.0, -100, -98])) @ np.diag([2.0, 2, 2, 1]),
)
REGISTERED_NAMES = ("gm", "wm", "ventricles")


def compute_coordinates(grid):
    return apply_affine(grid.affine, np.indices(grid.shape, np.float32))


def map_to_template(scan_mm, amplitude_mm=4.0):
    """The true mapping: the inverse of ATLAS_TO_SCAN, plus sine waves of 125 mm."""
    atlas_mm = apply_affine(np.linalg.inv(ATLAS_TO_SCAN), scan_mm)
    return atlas_mm + amplitude_mm * np.sin(atlas_mm[[1, 2, 0]] / 20)


def build_anatomy(mni_mm):
    """Sample the template at `mni_mm`, the MNI position of each voxel of GRID."""
    fractions = {name: load_template_map(name).sample(mni_mm, 0) for name in REGISTERED_NAMES}
    brain = GRID.with_data(sum(fractions.values()))
    icv = brain.smooth(3).data > 0.25
    fractions |= {"icv": icv.astype(np.float32)}
    fractions["csf"] = np.clip(icv - fractions["gm"] - fractions["wm"], 0, 1)
    return CoarseAnatomy(GRID.with_data(24 * icv.astype(np.uint8)), fractions, ATLAS_TO_SCAN)


def register_anatomy(anatomy, field_of_view=GRID):
    volumes = (anatomy.labels.with_data(anatomy.fractions[name]) for name in REGISTERED_NAMES)
    return register_to_mni(*volumes, anatomy.atlas_to_scan, field_of_view)


def build_affine_warp(atlas_to_scan):
    return Warp(atlas_to_scan, Volume(np.zeros((3, 3, 3, 3), np.float32), np.eye(4)))
