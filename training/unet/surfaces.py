"""A label map as signed distance fields, which synthesis can move by less than a voxel."""

import os
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from joblib import Parallel, delayed
from scipy import ndimage

from training.unet.materials import M

# Distances are in mm and negative inside. `falx` is positive on the right, `tentorium` below it.
FIELDS = (
    "white",
    "pial",
    "ventricles",
    "cavity",
    "smooth_cavity",
    "envelope",
    "ridge",
    "csf_width",
    "falx",
    "tentorium",
)
VENTRICLES = (M.LATERAL_VENTRICLE, M.TEMPORAL_HORN, M.THIRD_VENTRICLE, M.FOURTH_VENTRICLE)
CORTICES = (M.CEREBRAL_CORTEX, M.CEREBELLUM_CORTEX)
HINDBRAIN = (M.CEREBELLUM_CORTEX, M.CEREBELLUM_WHITE_MATTER, M.BRAINSTEM, M.FOURTH_VENTRICLE)
CLOSING_MM = 8  # radius of the ball that closes the sulci
MAX_CSF_DEPTH_MM = 12  # CSF labels further from the brain than this are errors of the maps
MAX_CAPSULE_DEPTH_MM = 8  # under the insula; the internal capsule is deeper
GROWTH_SIGMAS_MM = (5, 12)  # of the displacements that enlarge the ventricles


@dataclass(frozen=True)
class Surfaces:
    """One label map on its 1 mm grid."""

    fields: np.ndarray  # (len(FIELDS), ...)
    growth: np.ndarray  # (len(GROWTH_SIGMAS_MM), 3, ...): towards the ventricles, at most 1 mm
    # (..., 4): the nearest material under the cortex, at the surface and in a ventricle; its own.
    materials: np.ndarray
    atlas_to_index: np.ndarray


def load_surfaces(path: Path) -> list[Surfaces]:
    """Compute the surfaces of every map that `write_label_maps` stored."""
    with np.load(path) as stored:
        names = ("materials", "sides", "atlas_to_index")
        maps = [[stored[f"{n}_{i}"] for n in names] for i in range(len(stored.files) // len(names))]
    job_count = min(len(maps), os.cpu_count() or 1)
    return Parallel(job_count)(delayed(compute_surfaces)(*arrays) for arrays in maps)


def compute_surfaces(
    materials: np.ndarray, sides: np.ndarray, atlas_to_index: np.ndarray
) -> Surfaces:
    """Compute the distance fields and the nearest materials of one map."""
    smooth = ndimage.gaussian_filter
    ventricles = np.isin(materials, (*VENTRICLES, M.CHOROID_PLEXUS))
    brain = _keep_largest((materials != M.OUTER_CSF) & (materials < M.DURA))
    cortex = brain & np.isin(materials, CORTICES)
    core = brain & ~cortex
    pial, white = _compute_signed_distance(brain), _compute_signed_distance(core)
    envelope = _compute_signed_distance(ndimage.binary_fill_holes(pial < CLOSING_MM)) + CLOSING_MM
    cavity = smooth(1.0 * (materials < M.DURA) * (envelope < MAX_CSF_DEPTH_MM), 1.3) > 0.5
    cavity = _keep_largest(ndimage.binary_opening(cavity, iterations=3) | brain)
    cavity = _compute_signed_distance(ndimage.binary_fill_holes(cavity))
    hindbrain = np.isin(materials, HINDBRAIN) & brain
    tentorium = _compute_distance(brain & ~hindbrain) - _compute_distance(hindbrain)
    falx = _compute_distance(sides < 0) - _compute_distance(sides > 0)
    fields = {
        "white": white,
        "pial": pial,
        "ventricles": _compute_signed_distance(ventricles),
        "cavity": smooth(cavity, 0.8),
        "smooth_cavity": smooth(cavity, 3),
        "envelope": smooth(envelope, 1),
        # Two banks of cortex meet along a ridge of the distance from white matter.
        "ridge": smooth((white - smooth(white, 1)) * np.clip(white - 0.6, 0, 1), 0.5),
        "csf_width": smooth(ndimage.maximum_filter(np.clip(pial, 0, 3) * (cavity < 0), 5), 1),
        "falx": smooth(falx, 1.5) / 2,
        "tentorium": smooth(tentorium, 1.5) / 2,
    }
    lateral = (materials == M.LATERAL_VENTRICLE).astype(np.float32)
    growth = np.array([np.gradient(smooth(lateral, sigma)) for sigma in GROWTH_SIGMAS_MM])
    growth /= np.linalg.norm(growth, axis=1).max(axis=(1, 2, 3)).reshape(-1, 1, 1, 1, 1)

    inner, cortex_mm = _fill_nearest(materials, core & ~ventricles), _compute_distance(cortex)
    _separate_claustrum(inner, cortex_mm)
    outer = _fill_nearest(materials, brain & ~ventricles)
    is_white = np.isin(outer, (M.CEREBRAL_WHITE_MATTER, M.CEREBELLUM_WHITE_MATTER))
    outer = np.where(is_white & (cortex_mm < 2.5), _fill_nearest(materials, cortex), outer)
    fluid = _fill_nearest(materials, np.isin(materials, VENTRICLES))
    fluid[materials == M.CHOROID_PLEXUS] = M.CHOROID_PLEXUS
    nearest = np.stack([inner, outer, fluid, materials], axis=-1)
    stacked = np.array([fields[name] for name in FIELDS], np.float16)
    return Surfaces(stacked, growth.astype(np.float16), nearest, atlas_to_index)


def _separate_claustrum(materials: np.ndarray, cortex_mm: np.ndarray) -> None:
    """Draw the external capsule, which FreeSurfer's putamen reaches into, and the claustrum."""
    is_white = materials == M.CEREBRAL_WHITE_MATTER
    is_face = ndimage.binary_dilation(is_white) & (materials == M.PUTAMEN)
    materials[is_face & (cortex_mm < MAX_CAPSULE_DEPTH_MM)] = M.EXTERNAL_CAPSULE
    putamen_mm = _compute_distance(materials == M.PUTAMEN)
    is_claustrum = (np.abs(putamen_mm - 2.6) < 0.8) & (cortex_mm > 1) & (cortex_mm < 6)
    materials[is_claustrum & is_white] = M.CLAUSTRUM


def _keep_largest(mask: np.ndarray) -> np.ndarray:
    components, _ = ndimage.label(mask)
    return components == np.bincount(components.ravel())[1:].argmax() + 1


def _compute_distance(mask: np.ndarray) -> np.ndarray:
    return ndimage.distance_transform_edt(~mask).astype(np.float32)


def _compute_signed_distance(mask: np.ndarray) -> np.ndarray:
    return np.where(mask, 0.5 - _compute_distance(~mask), _compute_distance(mask) - 0.5)


def _fill_nearest(values: np.ndarray, mask: np.ndarray) -> np.ndarray:
    indices = ndimage.distance_transform_edt(~mask, return_distances=False, return_indices=True)
    return values[tuple(indices)]
