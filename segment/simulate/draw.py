"""A random label map drawn from the probabilistic atlas. It is no real person's anatomy.

The thresholds on the atlas's probabilities were set for a realistic appearance, and are not fitted.
"""

from functools import partial

import numpy as np

from segment.image.volume import Array, Volume, build_translation, find_bounding_box, upsample
from segment.registration.affine import MEAN_HEAD_SCALE
from segment.registration.atlas import GRID, get_probability_map
from segment.simulate.fields import compute_signed_distance, draw_random_field
from segment.simulate.materials import HINDBRAIN_LABELS, LABELS, M

FOLD_MM = 5.5  # scale of the noise that folds the cortex: sulci come out about 16 mm apart
CORTEX_MM = 2.7  # a typical adult thickness
MAX_DEPTH_MM = 8  # under the brain's outline; all that is deeper is under the cortex
LABEL_NUMBERS = np.array([LABELS.get(material, (0,))[0] for material in M], np.int16)


def draw_labels(seed: int) -> tuple[Volume, Array]:
    """Draw a whole-head label map at 1 mm. Also returns the 4 x 4 affine from the atlas to it."""
    rng = np.random.default_rng([seed, 0])
    to_head = np.diag([*MEAN_HEAD_SCALE * rng.normal(1, 0.02, 3), 1])
    extent = (np.array(GRID.shape) - 1) * GRID.spacing_mm * np.diag(to_head)[:3]
    origin = (to_head @ GRID.affine)[:3, 3]
    grid = Volume(np.empty(extent.astype(int), bool), build_translation(origin))

    sample_atlas = partial(_sample_atlas, to_head=to_head, grid=grid)
    icv_mask = sample_atlas("cavity") > 0.5
    head = sample_atlas("head") > 0.5
    head[[0, -1]], head[:, [0, -1]], head[:, :, [0, -1]] = False, False, False
    materials = np.where(head, M.MUSCLE, M.AIR).astype(np.uint8)
    materials[head & (grid.with_data(head).smooth(2).data < 0.9)] = M.SKIN
    materials[(sample_atlas("bone") > 0.4) | (grid.with_data(icv_mask).smooth(3).data > 0.05)] = (
        M.BONE
    )
    materials[sample_atlas("eye") > 0.4] = M.EYE
    materials[icv_mask] = M.CSF
    labels = LABEL_NUMBERS.take(materials)
    box = find_bounding_box(icv_mask, 3)
    noise = draw_random_field(grid.shape, FOLD_MM, rng)[box]
    labels[box] = _draw_brain(grid.with_data(materials).crop(box), to_head, noise, rng)
    return grid.with_data(labels), to_head


def _sample_atlas(name: str, to_head: Array, grid: Volume) -> Array:
    return upsample(Volume(get_probability_map(name).data, to_head @ GRID.affine), grid)


def _draw_brain(grid: Volume, to_head: Array, noise: Array, rng: np.random.Generator) -> Array:
    """Draw a brain in the CSF of the materials in `grid`, and return their labels."""
    sample_atlas = partial(_sample_atlas, to_head=to_head, grid=grid)
    materials = grid.data.copy()
    # Sulci are the zero crossings of smooth noise. White matter is what lies under the cortex.
    sulcus_mm = np.abs(noise) / np.sqrt(sum(slope**2 for slope in np.gradient(noise)) + 1e-3)
    sulcus_mm += 30 * np.maximum(sample_atlas("core") - 0.55, 0)
    is_infratentorial = sample_atlas("infratentorial") > 0.5
    brain = (materials == M.CSF) & (sample_atlas("brain") > 0.35)
    outer_mm, box = np.zeros(grid.shape, np.float32), find_bounding_box(brain, 3)
    outer_mm[box] = -compute_signed_distance(brain[box], MAX_DEPTH_MM) - 1.5
    depth_mm = np.minimum(np.where(is_infratentorial, 9, sulcus_mm - 0.6), outer_mm)
    core = np.where(
        is_infratentorial,
        sample_atlas("core") > 0.5,
        (depth_mm > CORTEX_MM) & (sample_atlas("core") > 0.1),
    )
    materials[depth_mm > 0] = M.CORTEX
    materials[core] = M.WHITE
    materials[sample_atlas("striatum") > 0.45] = M.STRIATUM
    materials[sample_atlas("thalamus") > 0.45] = M.THALAMUS
    x_mm = (np.arange(grid.shape[0]) + grid.affine[0, 3])[:, None, None]
    lateral = sample_atlas("lateral") > rng.uniform(0.45, 0.6)
    materials[lateral & (x_mm < -0.7)], materials[lateral & (x_mm > 0.7)] = (
        M.LEFT_VENTRICLE,
        M.RIGHT_VENTRICLE,
    )
    materials[sample_atlas("third") > 0.4], materials[sample_atlas("fourth") > 0.4] = (
        M.THIRD_VENTRICLE,
        M.FOURTH_VENTRICLE,
    )

    labels = LABEL_NUMBERS.take(materials)
    labels[is_infratentorial & (materials == M.WHITE)] = HINDBRAIN_LABELS[0]
    labels[is_infratentorial & (materials == M.CORTEX)] = HINDBRAIN_LABELS[1]
    return labels
