"""Average the training label maps into the atlas, its templates and its ICV mesh."""

from pathlib import Path

import numpy as np
from scipy.spatial import KDTree
from skimage.measure import marching_cubes

from segment.image.volume import Array, Volume, apply_affine, build_rotation, build_translation
from segment.io.images import read_image
from segment.registration.affine import Target, fit_affine
from segment.registration.atlas import CENTRE_MM, FORAMEN_MAGNUM_MM, GRID
from segment.registration.search import (
    N_POINTS,
    build_pyramid,
    get_template_name,
    normalise_local_intensity,
)
from segment.resources import DATA_DIRECTORY
from segment.results import CONTRASTS
from segment.simulate.body import Person, build_body
from segment.simulate.fields import compute_signed_distance
from segment.simulate.materials import VENTRICLES, M, draw_intensities, map_labels_to_materials
from segment.simulate.shapes import AnatomySurfaces, extract_surfaces, resample_to_millimetre_grid

VERTEX_MM = 2.7  # spacing of the ICV's mesh
NEIGHBOUR_COUNT = 6
SHELL_MM = 17  # how far a head's inner table can lie from the mean one
GRID_POINTS_MM = apply_affine(GRID.affine, np.indices(GRID.shape, np.float32))
MIRROR = np.array([-1, 1, 1], np.float32)[:, None]


def align_label_maps(label_paths: list[Path], rng: np.random.Generator) -> list[AnatomySurfaces]:
    maps = [resample_to_millimetre_grid(read_image(path).volume) for path in label_paths]
    return [extract_surfaces(m, pose) for m, pose in zip(maps, _fit_poses(maps, rng), strict=True)]


def build_atlas(heads: list[AnatomySurfaces], rng: np.random.Generator) -> None:
    probabilities = _average_masks(heads)
    half = len(GRID.data) // 2 + 1
    # Sixty-four levels are finer than sixteen hemispheres can resolve, and they compress well.
    levels = {name: np.rint(np.rint(p[:half] * 63) * 255 / 63) for name, p in probabilities.items()}
    np.savez_compressed(
        DATA_DIRECTORY / "atlas.npz", **{k: v.astype(np.uint8) for k, v in levels.items()}
    )
    np.savez_compressed(DATA_DIRECTORY / "mesh.npz", **_build_mesh(probabilities["cavity"]))
    np.savez_compressed(
        DATA_DIRECTORY / "templates.npz", **_build_templates(heads, probabilities["cavity"], rng)
    )


def _draw_points_near(mask: Array, point_count: int, rng: np.random.Generator) -> Array:
    """Draw points in a mask on the atlas's grid or within 12 mm, twice as dense at its edge."""
    distance = 2 * compute_signed_distance(mask)
    density = ((distance < 12) * (1.0 + (distance > -10))).ravel()
    indices = rng.choice(density.size, point_count, replace=False, p=density / density.sum())
    points = GRID_POINTS_MM.reshape(3, -1)[:, indices] + rng.uniform(-1, 1, (3, point_count))
    return (np.rint(points * 4) / 4).astype(np.float32)


def _fit_poses(maps: list[Volume], rng: np.random.Generator) -> list[Array]:
    """Align each map's brain to ICBM 2009a, then each whole head twice to their mean."""
    from nilearn.datasets import load_mni152_template

    icbm = read_image(load_mni152_template(resolution=1)).volume
    points = _draw_points_near(icbm.sample(GRID_POINTS_MM, outside=0) > 0.1, 20000, rng)
    intensities = draw_intensities(0)
    poses, heads = [], []
    for labels in maps:
        materials = map_labels_to_materials(labels.data)
        brain = labels.with_data(intensities[materials] * (materials > M.CSF))
        centre = apply_affine(labels.affine, np.array(np.nonzero(brain.data)).mean(axis=1))
        starts = [
            build_translation(centre) @ build_rotation((a, 0, 0)) @ build_translation(-CENTRE_MM)
            for a in (-20, 0, 20)
        ]
        for blur in (6, 3):
            target = Target(
                points, icbm.downsample(2).smooth(blur).sample(points), np.ones(len(points.T))
            )
            image = brain.downsample(2).smooth(blur)
            fits = [fit_affine(image, target, start, 20) for start in starts]
            starts = [max(fits, key=lambda fit: fit.score).affine]
        poses.append(starts[0])
        heads.append(
            labels.with_data(intensities[materials] + (materials >= M.CSF)).downsample(2).smooth(2)
        )
    for _ in range(2):
        sides = (points, points * MIRROR)
        samples = [
            h.sample(apply_affine(a, p)) for h, a in zip(heads, poses, strict=True) for p in sides
        ]
        target = Target(points, np.mean(samples, axis=0), (points[2] > FORAMEN_MAGNUM_MM) * 1.0)
        poses = [fit_affine(h, target, a, 15).affine for h, a in zip(heads, poses, strict=True)]
    return poses


def _average_masks(heads: list[AnatomySurfaces]) -> dict[str, Array]:
    sums: dict[str, Array] = {}
    for head in heads:
        materials, inner = head.materials.data, head.materials.crop(head.box)
        masks = {
            "head": head.materials.with_data(materials > 0),
            "bone": head.materials.with_data(np.isin(materials, (M.BONE, M.MARROW))),
            "eye": head.materials.with_data(materials == M.EYE),
            "cavity": inner.with_data(head.cavity < 0),
            "brain": inner.with_data(head.pial < 0),
            "core": inner.with_data(head.white < 0),
            "striatum": inner.with_data(inner.data == M.STRIATUM),
            "thalamus": inner.with_data(inner.data == M.THALAMUS),
            "lateral": inner.with_data(np.isin(inner.data, VENTRICLES[:2])),
            "third": inner.with_data(inner.data == M.THIRD_VENTRICLE),
            "fourth": inner.with_data(inner.data == M.FOURTH_VENTRICLE),
            "infratentorial": inner.with_data(head.infratentorial & (head.cavity < 8)),
        }
        for name, mask in masks.items():
            probability = mask.smooth(1).sample(
                apply_affine(head.to_head, GRID_POINTS_MM), outside=0
            )
            sums[name] = sums.get(name, 0) + (probability + probability[::-1]) / (2 * len(heads))
    return sums


def _build_mesh(cavity: Array) -> dict[str, Array]:
    """Space vertices evenly on the mean ICV, and find the nearest one to each atlas voxel."""
    inside = GRID.with_data(
        cavity * np.clip((GRID_POINTS_MM[2] - FORAMEN_MAGNUM_MM) / 2 + 0.5, 0, 1)
    )
    corners = apply_affine(GRID.affine, marching_cubes(inside.smooth(2).data, 0.5)[0].T).T
    tree, is_available = KDTree(corners), np.ones(len(corners), bool)
    selected = []
    for i, neighbours in enumerate(tree.query_ball_point(corners, 0.8 * VERTEX_MM)):
        if is_available[i]:
            selected.append(i)
            is_available[neighbours] = False
    vertices = corners[selected].T
    gradients = np.gradient(inside.smooth(4).data)
    normals = -np.array([GRID.with_data(gradient).sample(vertices) for gradient in gradients])
    tree = KDTree(vertices.T)
    distance, nearest = tree.query(GRID_POINTS_MM.reshape(3, -1).T, distance_upper_bound=SHELL_MM)
    return {
        "vertices": vertices.astype(np.float32),
        "normals": (normals / np.linalg.norm(normals, axis=0)).astype(np.float16),
        "neighbours": tree.query(vertices.T, NEIGHBOUR_COUNT + 1)[1][:, 1:].T.astype(np.int16),
        "nearest": np.where(np.isfinite(distance), nearest, -1)
        .astype(np.int16)
        .reshape(GRID.shape),
    }


def _build_templates(
    heads: list[AnatomySurfaces], cavity: Array, rng: np.random.Generator
) -> dict[str, Array]:
    """Average normalized heads at fixed points, with a low weight where they differ."""
    points = _draw_points_near((cavity > 0.5) & (GRID_POINTS_MM[2] > -62), N_POINTS[-1], rng)
    samples: dict[str, list[Array]] = {}
    for head in heads:
        for narrowing in (0.15, 0.6):
            person = Person(int(rng.integers(1 << 30)), narrowing)
            fine = build_body(head, person).materials.crop((slice(0, None, 2),) * 3)
            sides = [apply_affine(head.to_head, p) for p in (points, points * MIRROR)]
            brain = fine.with_data(fine.data > M.CSF).smooth(2).data > rng.uniform(0.05, 0.4)
            for index, contrast in enumerate(CONTRASTS):
                image = draw_intensities(index, rng)[fine.data]
                for stripped, visible_mask in ((False, 1), (True, brain & (fine.data >= M.CSF))):
                    levels = build_pyramid(
                        normalise_local_intensity(
                            fine.with_data(image * visible_mask).downsample(2)
                        )
                    )
                    for level, blurred in enumerate(levels):
                        values = [blurred.sample(side[:, : N_POINTS[level]]) for side in sides]
                        samples.setdefault(get_template_name(contrast, stripped, level), []).extend(
                            values
                        )
    arrays = {"points": points}
    for name, values in samples.items():
        variance = np.var(values, axis=0)
        weights = 1 / (1 + variance / np.median(variance) / 2)
        arrays[name] = np.array([np.mean(values, axis=0), weights], np.float16)
    return arrays
