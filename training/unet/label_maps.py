"""Crop the training label maps, and find the atlas's frame in each."""

from pathlib import Path

import numpy as np

from segment.image.volume import Volume, apply_affine, find_bounding_box
from segment.io.images import read_image
from segment.results import BILATERAL_LABELS, MIDLINE_LABELS
from segment.simulate import anatomy_from
from segment.simulate.shapes import resample_to_millimetre_grid
from training.amygdala import trim_amygdalae
from training.unet.materials import M

MARGIN_MM = 14  # around the intracranial cavity
MAX_ASYMMETRY = 1 / 3  # difference over sum of the hippocampi: one is half the other
SEAM_MM = 4  # from the midline, within which a mirrored map keeps its labels
# SynthSeg's additions to FreeSurfer's numbers, left before right.
EXTRA_LABELS = {
    M.LESION: (25, 57),
    M.PERIVASCULAR: (30, 62),
    M.CHOROID_PLEXUS: (136, 163, 137, 164),
    M.OUTER_CSF: (72,),
    M.VENTRAL_DIENCEPHALON: (85,),
    M.SINUS: (514,),
    M.VESSEL: (502,),
}


def write_label_maps(paths: list[Path], output_path: Path) -> None:
    """Store each map's materials, its sides (-1 left, 1 right) and its atlas-to-index affine."""
    materials, sides = np.full(1000, M.BONE, np.uint8), np.zeros(1000, np.int8)
    for name, labels in (BILATERAL_LABELS | MIDLINE_LABELS).items():
        materials[np.array(labels)] = M[name.upper()]
    for material, labels in EXTRA_LABELS.items():
        materials[np.array(labels)] = material
    for labels in BILATERAL_LABELS.values():
        sides[np.array(labels)] = -1, 1
    arrays = {}
    for index, path in enumerate(paths):
        volume = read_image(path).volume
        atlas_to_world = anatomy_from(volume).to_head
        cropped = _crop_to_brain(resample_to_millimetre_grid(volume), sides)
        atlas_to_index = np.linalg.inv(cropped.affine) @ atlas_to_world
        labels = trim_amygdalae(cropped.data)
        repaired = _repair_hemisphere(materials[labels], sides[labels], atlas_to_index)
        arrays[f"materials_{index}"], arrays[f"sides_{index}"] = repaired
        arrays[f"atlas_to_index_{index}"] = atlas_to_index
    np.savez_compressed(output_path, **arrays)


def _repair_hemisphere(
    materials: np.ndarray, sides: np.ndarray, atlas_to_index: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Mirror one hemisphere over the other where the labelling lost most of a hippocampus."""
    hippocampi = sides[materials == M.HIPPOCAMPUS]
    if abs(hippocampi.mean()) < MAX_ASYMMETRY:
        return materials, sides
    grid = Volume(materials, np.linalg.inv(atlas_to_index))
    intact_side = int(np.sign(hippocampi.mean()))
    is_replaced = apply_affine(grid.affine, np.indices(grid.shape))[0] * intact_side < -SEAM_MM
    mirrored = Volume(materials, np.diag([-1, 1, 1, 1]) @ grid.affine).resample(grid).data
    is_lateral = Volume(sides, np.diag([-1, 1, 1, 1]) @ grid.affine).resample(grid).data
    return np.where(is_replaced, mirrored, materials), np.where(is_replaced, -is_lateral, sides)


def _crop_to_brain(labels: Volume, sides: np.ndarray) -> Volume:
    return labels.crop(find_bounding_box(sides[labels.data] != 0, MARGIN_MM))
