"""The likeliest structure at each point of the atlas, which says what a cut scan is missing."""

from pathlib import Path

import numpy as np

from segment.image.volume import Volume, apply_affine
from segment.registration.atlas import EVERY_SECOND_VOXEL, GRID, get_atlas_icv_mask
from segment.resources import DATA_DIRECTORY
from segment.segmentation.classes import STRUCTURES
from segment.segmentation.structures import LABELS
from training.unet.materials import MATERIAL_STRUCTURES

SIZE_EXPONENT = 0.15  # favours small structures, which a plain majority would erase


def build_structure_atlas(maps_path: Path) -> None:
    """Vote over the maps that `write_label_maps` stored, and over their mirror images."""
    votes = np.zeros((len(STRUCTURES) + 1, *GRID.shape))
    with np.load(maps_path) as stored:
        for name in (name for name in stored.files if name.startswith("materials")):
            index_to_atlas = np.linalg.inv(stored[name.replace("materials", "atlas_to_index")])
            shifted = Volume(MATERIAL_STRUCTURES[stored[name]] + 1, index_to_atlas).resample(GRID)
            votes += shifted.data - 1 == np.arange(len(votes)).reshape(-1, 1, 1, 1)
    votes = (votes + votes[:, ::-1])[(slice(-1), *EVERY_SECOND_VOXEL)]
    likeliest = (votes / votes.sum(axis=(1, 2, 3), keepdims=True) ** SIZE_EXPONENT).argmax(axis=0)
    mask = get_atlas_icv_mask().crop(EVERY_SECOND_VOXEL)
    is_right = apply_affine(mask.affine, np.indices(mask.shape))[0] > 0
    labels = LABELS[likeliest, is_right.astype(int)] * mask.data
    np.savez_compressed(DATA_DIRECTORY / "structures.npz", labels=labels)
