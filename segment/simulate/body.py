"""A digital phantom: one simulated participant's anatomy, at 0.5 mm.

The literals here are parameters of the generative model, in mm unless they are quantiles of a
unit-variance random field. They were set for a realistic appearance, and are not fitted.
"""

from dataclasses import dataclass

import numpy as np
lazy from scipy import ndimage, optimize

from segment.image.volume import Array, Volume, find_bounding_box, slice_axis
from segment.registration.atlas import FORAMEN_MAGNUM_MM, get_box_index
from segment.results import BOXES
from segment.simulate.fields import draw_random_field
from segment.simulate.materials import VENTRICLES, M
from segment.simulate.shapes import AnatomySurfaces
from segment.threads import map_in_threads

SAMPLES_PER_MM = 2
MAX_STEP_MM = 40.0  # moves a surface through any mantle of brain


@dataclass(frozen=True)
class Person:
    """How a simulated participant differs from the label map."""

    seed: int = 0
    narrowing: float = 0.0  # fraction of the extra-axial CSF that the brain fills: 0.55 is thin CSF
    sulcal_ml: float = 0.0  # CSF in sulci too thin for the label map to show
    dura_mm: float = 0.7
    atrophy_ml: float = 0.0  # brain lost from the outer surface
    atrophy_boxes: tuple[str, ...] = ()  # where, by words in the boxes' names; empty is all
    ventricle_growth_ml: float = 0.0
    lesion_ml: float = 0.0  # further white-matter lesions
    stroke_mm: float = 0.0  # radius of a CSF-filled infarct in one hemisphere
    warp_mm: float = 2.0  # SD of a smooth random deformation
    size: float = 1.0  # linear scale factor


@dataclass(frozen=True, eq=False)
class DigitalPhantom:
    """The material at every point of a head, before image acquisition."""

    shapes: AnatomySurfaces
    person: Person
    materials: Volume  # at SAMPLES_PER_MM
    texture: Array  # unit variance, on the label map's grid


def build_body(shapes: AnatomySurfaces, person: Person) -> DigitalPhantom:
    """Move the label map's surfaces as `person` specifies, and fill them with materials.

    Parameters
    ----------
    shapes
        From `anatomy_from`.
    person
        Atrophy, lesions and the seed of every random draw.
    """
    rng = np.random.default_rng([person.seed, 1])
    shape = shapes.materials.shape
    texture = sum(draw_random_field(shape, scale, rng) for scale in (2.5, 7, 20)) / 3**0.5
    outer = _build_extracranial_tissues(shapes, rng)
    fine = outer.repeat(SAMPLES_PER_MM, 2).repeat(SAMPLES_PER_MM, 1).repeat(SAMPLES_PER_MM, 0)
    _fill_intracranial_volume(
        fine[tuple(slice(s.start * SAMPLES_PER_MM, s.stop * SAMPLES_PER_MM) for s in shapes.box)],
        shapes,
        person,
        rng,
    )
    to_label_index = np.diag([1 / SAMPLES_PER_MM] * 3 + [1.0])
    to_label_index[:3, 3] = (1 / SAMPLES_PER_MM - 1) / 2
    return DigitalPhantom(
        shapes, person, Volume(fine, shapes.materials.affine @ to_label_index), np.asarray(texture)
    )


def _build_extracranial_tissues(shapes: AnatomySurfaces, rng: np.random.Generator) -> Array:
    """Build skull and scalp, with the fat, marrow and thin bone that label maps omit."""
    head = shapes.materials.data.copy()
    local = head[shapes.box]
    local[local >= M.CSF] = M.BONE
    skull_mm = rng.uniform(4, 12) + 2 * draw_random_field(local.shape, 25, rng)
    local[(local == M.BONE) & (shapes.cavity > np.maximum(skull_mm, 1.5))] = M.MUSCLE
    bone = shapes.materials.with_data((head == M.BONE) | (head == M.MARROW)).smooth(1.3).data
    patches = draw_random_field(head.shape, 9, rng)
    head[(bone > rng.uniform(0.75, 0.95)) & (patches > rng.uniform(-2, 1))] = M.MARROW
    if rng.random() < 0.5:  # an even layer of marrow, under an outer table of any thickness
        layer = shapes.cavity + 0.4 * patches[shapes.box] < rng.uniform(3, 6.5)
        local[(local == M.BONE) & layer & (bone[shapes.box] > 0.5)] = M.MARROW
        local[(local == M.MARROW) & ~layer & (shapes.atlas_mm[2] > -20)] = M.BONE
    local[(local == M.MARROW) & (shapes.cavity < rng.uniform(0.6, 2))] = M.BONE
    under_skin = shapes.materials.with_data(head == M.SKIN).smooth(3).data > rng.uniform(0.03, 0.2)
    orbit = shapes.materials.with_data(head == M.EYE).smooth(10).data > 0.004
    streaks = draw_random_field(head.shape, 4, rng)
    head[(head == M.MUSCLE) & (under_skin | (streaks > np.where(orbit, -0.7, 0.9)))] = M.FAT
    return head


def _fill_intracranial_volume(
    fine: Array, shapes: AnatomySurfaces, person: Person, rng: np.random.Generator
) -> None:
    grid = shapes.materials.crop(shapes.box)
    dura = person.dura_mm * np.clip(1 + 0.3 * draw_random_field(grid.shape, 20, rng), 0.2, 2)
    pial, white = _move_brain_surfaces(shapes, person, dura, rng)
    ventricles = _grow_ventricles(shapes, person, pial)
    core = np.where(np.isin(grid.data, (M.STRIATUM, M.THALAMUS, M.LESION)), grid.data, M.WHITE)
    core = np.where(
        _draw_lesions(shapes, person, ventricles, rng) & (core == M.WHITE), M.LESION, core
    )
    stroke = _draw_stroke(shapes, person, rng) if person.stroke_mm else None

    def fill_plane(i: int) -> None:
        local = np.clip([i - 1, i, i + 1], 0, len(core) - 1)
        outer, inner, cavity = pial[local], white[local], shapes.cavity[local]
        third = np.clip(inner - outer, 0.5, 2.7) / 3  # of the cortex's thickness
        inside = np.full(
            (SAMPLES_PER_MM, SAMPLES_PER_MM, SAMPLES_PER_MM, *core.shape[1:]),
            M.OUTER_CORTEX,
            np.uint8,
        )
        inside[_supersample_inside(inner - 2 * third)] = M.CORTEX
        inside[_supersample_inside(inner - third)] = M.INNER_CORTEX
        inside[~_supersample_inside(outer)] = M.CSF
        np.copyto(
            inside, core[i].astype(np.uint8), where=_supersample_inside(np.maximum(inner, outer))
        )
        if stroke is not None:
            inside[_supersample_inside(stroke[local])] = M.CSF
        np.copyto(inside, shapes.nearest_ventricle[i], where=_supersample_inside(ventricles[local]))
        inside[~_supersample_inside(cavity + dura[local])] = M.DURA
        spinal = _supersample_inside(shapes.atlas_mm[2][local] - FORAMEN_MAGNUM_MM)
        inside[spinal] = np.where(inside[spinal] < M.CORTEX, M.SPINAL_FLUID, M.CORD)
        in_cavity = _supersample_inside(cavity)
        for x, y, z in np.ndindex(inside.shape[:3]):
            samples = fine[SAMPLES_PER_MM * i + x, y::SAMPLES_PER_MM, z::SAMPLES_PER_MM]
            np.copyto(samples, inside[x, y, z], where=in_cavity[x, y, z])

    map_in_threads(fill_plane, range(len(core)))


def _supersample_inside(distance: Array) -> Array:
    """Return which octants of each voxel of the middle of 3 planes are inside: (2, 2, 2, y, z)."""
    is_inside, is_near = np.zeros((2, 2, 2, *distance.shape[1:]), bool), distance.min(axis=0) < 0
    if not is_near.any():
        return is_inside
    box = find_bounding_box(is_near[None], 1)[1:]  # interpolation reaches only the next voxel
    samples = distance
    for axis, part in enumerate(box, 1):
        samples = samples.take(np.arange(part.start - 1, part.stop + 1), axis, mode="clip")
    for axis in range(3):
        before, middle, after = (
            samples[slice_axis(2 * axis, part)]
            for part in (slice(-2), slice(1, -1), slice(2, None))
        )
        middle = 3 * middle
        samples = np.empty((*middle.shape[:axis], 2, *middle.shape[axis:]), middle.dtype)
        for half, neighbour in enumerate((before, after)):
            np.add(
                middle,
                neighbour,
                out=samples[slice_axis(axis, slice(half, half + 1))].squeeze(axis),
            )
    is_inside[:, :, :, box[0], box[1]] = samples[:, :, :, 0] < 0
    return is_inside


def _draw_stroke(shapes: AnatomySurfaces, person: Person, rng: np.random.Generator) -> Array:
    centre = np.array([rng.choice([-48, 48]), rng.uniform(-60, 20), rng.uniform(10, 35)])
    offsets = shapes.atlas_mm - centre[:, None, None, None]
    distance_mm = np.linalg.norm(offsets, axis=0)
    return distance_mm - person.stroke_mm + 2 * draw_random_field(distance_mm.shape, 8, rng)


def _move_brain_surfaces(
    shapes: AnatomySurfaces, person: Person, dura: Array, rng: np.random.Generator
) -> tuple[Array, Array]:
    """Move the pial and white surfaces together, so that the cortex keeps its thickness."""
    grid = shapes.materials.crop(shapes.box)
    is_subdural = shapes.cavity < -dura
    pial, white = shapes.pial, shapes.white
    coupling = 0.7 * np.clip((shapes.ventricles - 3) / 3, 0, 1)
    if person.narrowing:
        # A space narrows in proportion to its width, so that sulci thin but do not vanish.
        width = ndimage.maximum_filter(np.clip(pial, 0, 3) * is_subdural, 5)
        width = grid.with_data(width).smooth(1).data
        outer_ml = is_subdural.sum() / 1000 - _measure_inside_ml(pial[is_subdural])
        outward = width * _solve_step(
            pial[is_subdural], width[is_subdural], person.narrowing * outer_ml
        )
        pial, white = pial - outward, white - coupling * grid.with_data(outward).smooth(3).data
    if person.sulcal_ml:
        # Two banks of cortex meet along a ridge of the distance from white matter.
        ridge = (white - grid.with_data(white).smooth(1).data) * np.clip(white - 0.6, 0, 1)
        ridge = grid.with_data(ridge).smooth(0.5).data
        limit = np.quantile(ridge[pial < 0], 1 - person.sulcal_ml * 1000 / (pial < 0).sum())
        pial = np.where(white > 0.6, np.maximum(pial, 4 * (ridge - limit)), pial)
        # The cerebellum's folia: alternating CSF and white matter, radiating from the peduncles.
        _, y, z = shapes.atlas_mm
        wave = np.sin(34 * np.arctan2(z + 35, -45 - y) + draw_random_field(grid.shape, 12, rng))
        folia, threshold = shapes.infratentorial & (white > 0.6), 0.97 - person.sulcal_ml / 450
        white = np.where(folia & (pial < -1), np.minimum(white, 2 * (threshold + wave)), white)
        pial = np.where(folia, np.maximum(pial, 2 * (wave - threshold)), pial)
    if person.atrophy_ml:
        where = grid.with_data(_select_boxes(shapes, person.atrophy_boxes)).smooth(5).data
        inward = where * _solve_step(-pial[is_subdural], where[is_subdural], person.atrophy_ml)
        pial, white = pial + inward, white + coupling * inward
    return pial, white


def _grow_ventricles(shapes: AnatomySurfaces, person: Person, pial: Array) -> Array:
    """Grow the ventricles, the lateral ones most, and leave a mantle of brain over them."""
    if not person.ventricle_growth_ml:
        return shapes.ventricles
    lateral = np.isin(shapes.nearest_ventricle, VENTRICLES[:2])
    weight = shapes.materials.crop(shapes.box).with_data(np.where(lateral, 1, 0.2)).smooth(2).data
    mantle = np.minimum(pial + np.clip(shapes.ventricles, 1, 3), shapes.ventricles)
    is_available = mantle < 0
    step = _solve_step(
        shapes.ventricles[is_available], weight[is_available], person.ventricle_growth_ml
    )
    return np.maximum(shapes.ventricles - step * weight, mantle)


def _draw_lesions(
    shapes: AnatomySurfaces, person: Person, ventricles: Array, rng: np.random.Generator
) -> Array:
    """Draw patches of deep white matter, most of them periventricular."""
    propensity = draw_random_field(ventricles.shape, 5, rng) - 0.2 * ventricles
    if not person.lesion_ml:
        return np.zeros(ventricles.shape, bool)
    is_eligible = (shapes.white < -1.5) & (ventricles > 0) & ~shapes.infratentorial
    is_eligible &= (shapes.materials.data[shapes.box] == M.WHITE) & (shapes.atlas_mm[2] > 0)
    fraction = min(person.lesion_ml * 1000 / max(is_eligible.sum(), 1), 1)
    return is_eligible & (propensity > np.quantile(propensity[is_eligible], 1 - fraction))


def _select_boxes(shapes: AnatomySurfaces, words: tuple[str, ...]) -> Array:
    is_selected = [
        not words or any(set(w.split("_")) <= set(b.split("_")) for w in words) for b in BOXES
    ]
    return np.array(is_selected)[get_box_index(shapes.atlas_mm)]


def _measure_inside_ml(distance: Array) -> float:
    return float(np.clip(0.5 - distance, 0, 1).sum(dtype=float)) / 1000


def _solve_step(distance: Array, weight: Array, gain_ml: float) -> float:
    """Find the step at which `distance - step * weight` encloses `gain_ml` more, if it can."""
    distance, weight = distance[::3], weight[::3]
    target_ml = _measure_inside_ml(distance) + gain_ml / 3

    def compute_excess_ml(step: float) -> float:
        return _measure_inside_ml(distance - step * weight) - target_ml

    if compute_excess_ml(MAX_STEP_MM) <= 0:
        return MAX_STEP_MM
    return float(optimize.brentq(compute_excess_ml, 0, MAX_STEP_MM, xtol=1e-4))
