"""Random anatomy at 0.5 mm from a label map.

The literals are the limits of uniform or Gaussian draws, in mm unless they are probabilities.
They are set wider than adult anatomy varies, so that no real head lies outside them.
"""

from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from scipy.spatial.transform import Rotation
from torch import Tensor
from torch.nn import functional

from segment.segmentation.classes import CLASSES, STRUCTURES
from training.unet.materials import MATERIAL_CLASSES, MATERIAL_STRUCTURES, M
from training.unet.model import split_into_cells
from training.unet.sampler import Sampler
from training.unet.surfaces import FIELDS, Surfaces

HEAD_CENTRE_MM = np.array([0.0, -18.0, 8.0])  # in the atlas
HEAD_EXTENT_MM = np.array([160, 192, 160])  # a smaller grid is a patch from within this
FORAMEN_MAGNUM_MM = -70.0
HIPPOCAMPUS_MM = (27.0, -20.0, -16.0)  # its centre, on the right
Fields = dict[str, Tensor]


@dataclass(frozen=True)
class Detail:
    """The probability of each fine structure. A real head has all, and a digital phantom few."""

    dura: float
    falx: float
    vessels: float
    sulci: float
    ridge_limits: tuple[float, float]  # the higher, the fewer sulci are open
    uniform_tissues: float


REAL_HEAD = Detail(0.97, 0.92, 0.8, 0.97, (0.08, 0.4), 0.08)
DIGITAL_PHANTOM = Detail(0.6, 0.1, 0.08, 0.45, (0.2, 0.5), 0.85)
REAL_HEAD_PROBABILITY = 0.62


@dataclass(frozen=True)
class Phantom:
    """One head. Its channels are the last axis."""

    materials: Tensor  # at 0.5 mm
    fractions: Tensor  # at 1 mm: CLASSES within the mask; the rest of the voxel is outside it
    structures: Tensor  # at 2 mm: the fraction of each of STRUCTURES
    regions: Tensor  # at 2 mm: the probabilities of right and of infratentorial
    grid_to_atlas: np.ndarray  # 4 x 4, from 1 mm indices
    has_uniform_tissues: bool


class PhantomFactory:
    """Holds the label maps on the sampler's device."""

    def __init__(self, maps: list[Surfaces], sampler: Sampler) -> None:
        self.sampler, self.affines = sampler, [m.atlas_to_index for m in maps]
        self.fields = [sampler.to_tensor(m.fields) for m in maps]
        self.growth = [sampler.to_tensor(m.growth) for m in maps]
        self.materials = [sampler.to_tensor(m.materials.view(np.int32), torch.int32) for m in maps]
        self.classes = sampler.to_tensor(MATERIAL_CLASSES, torch.uint8)
        self.structures = sampler.to_tensor(MATERIAL_STRUCTURES, torch.uint8)
        self.indices = sampler.to_tensor(np.indices(sampler.shape))

    def draw_phantom(self) -> Phantom:
        sampler = self.sampler
        index, is_mirrored = sampler.rng.integers(len(self.fields)), sampler.draw_event(0.5)
        grid_to_map = self._draw_pose(self.affines[index], is_mirrored)
        points = self._deform(self._apply(grid_to_map, self.indices), self.growth[index])
        fields = dict(zip(FIELDS, self._sample(self.fields[index], points), strict=True))
        map_to_atlas = np.linalg.inv(self.affines[index])
        fields |= dict(zip("xyz", self._apply(map_to_atlas, points), strict=True))
        detail = REAL_HEAD if sampler.draw_event(REAL_HEAD_PROBABILITY) else DIGITAL_PHANTOM
        add_sulci = partial(_add_sulci, detail=detail)
        for vary in (_vary_skull, _vary_cortex, add_sulci, _vary_ventricles, _shrink_hippocampi):
            fields |= vary(fields, sampler)
        if sampler.draw_event(detail.falx):
            fields |= _add_meninges(fields, sampler)
        has_dura, has_vessels = map(sampler.draw_event, (detail.dura, detail.vessels))
        nearest = self._look_up(index, points)
        materials = _assign_materials(fields, nearest, sampler, has_dura, has_vessels)
        is_inside = sampler.refine(_draw_mask(fields, sampler, has_dura)) < 0
        classes = self.classes[materials.int()].masked_fill_(~is_inside, len(CLASSES))
        structures = self.structures[materials.int()].masked_fill_(~is_inside, len(STRUCTURES))
        regions = torch.stack([fields["falx"] * (1 - 2 * is_mirrored), fields["tentorium"]])
        return Phantom(
            materials,
            _count_labels(classes, 2, len(CLASSES)),
            _count_labels(structures, 4, len(STRUCTURES)),
            functional.avg_pool3d((regions + 0.5).clamp(0, 1), 2).permute(1, 2, 3, 0),
            np.diag([1 - 2 * is_mirrored, 1, 1, 1]) @ map_to_atlas @ grid_to_map,
            sampler.draw_event(detail.uniform_tissues),
        )

    def _draw_pose(self, atlas_to_index: np.ndarray, is_mirrored: bool) -> np.ndarray:
        rng, shape = self.sampler.rng, np.array(self.sampler.shape)
        left, _, right = np.linalg.svd(atlas_to_index[:3, :3])
        degrees = rng.normal(0, [11, 5, 5]) * (1 + self.sampler.draw_event(0.2))
        rotation = Rotation.from_rotvec(degrees, degrees=True).as_matrix()
        size = rng.uniform(0.9, 1.08) - self.sampler.draw_sometimes(0.06, 0, 0.2)
        stretch = (np.eye(3) + rng.normal(0, 0.025, (3, 3))) / size
        affine = np.eye(4)
        affine[:3, :3] = left @ right @ (stretch * [1 - 2 * is_mirrored, 1, 1]) @ rotation
        centre = shape / 2 + rng.uniform(-1, 1, 3) * (4 + (HEAD_EXTENT_MM - shape) / 2.5)
        affine[:3, 3] = (atlas_to_index @ [*HEAD_CENTRE_MM, 1])[:3] - affine[:3, :3] @ centre
        return affine

    def _apply(self, affine: np.ndarray, points: Tensor) -> Tensor:
        rows = self.sampler.to_tensor(affine[:3, :, None, None, None])
        return rows[:, 3] + sum(rows[:, axis] * points[axis] for axis in range(3))

    def _deform(self, points: Tensor, growth: Tensor) -> Tensor:
        """Warp at three scales, then push the tissue around the ventricles in or out."""
        sampler, uniform = self.sampler, self.sampler.rng.uniform
        for scale_mm, amplitude_mm in ((40, 3), (16, 1.8), (7, 0.7)):
            points += uniform(0, amplitude_mm) * sampler.draw_field(scale_mm, 3)
        near, far = sampler.draw_sometimes(0.6, -3.5, 3.5), sampler.draw_sometimes(0.15, 0, 13)
        for amplitude_mm, field in zip((near, far), growth, strict=True):
            if amplitude_mm:
                points += amplitude_mm * self._sample(field, points)
        return points

    def _sample(self, channels: Tensor, points: Tensor) -> Tensor:
        scale = self.sampler.to_tensor(2 / (np.array(channels.shape[1:]) - 1))
        grid = (points.permute(1, 2, 3, 0) * scale - 1).flip(-1)
        return functional.grid_sample(
            channels[None], grid[None], padding_mode="border", align_corners=True
        )[0]

    def _look_up(self, index: int, points: Tensor) -> tuple[Tensor, ...]:
        packed, flat = self.materials[index], 0
        for coordinate, length in zip(points, packed.shape, strict=False):
            centred = self.sampler.refine(coordinate - length / 2)  # keeps TF32 precise
            flat = flat * length + centred.add_(length / 2 + 0.5).clamp_(0, length - 1).int()
        return packed.flatten()[flat][..., None].view(torch.uint8).unbind(-1)


def _vary_skull(fields: Fields, sampler: Sampler) -> Fields:
    """Bring the skull as close to the brain as in a young head."""
    if not sampler.draw_event(0.55):
        return {}
    limit = sampler.rng.uniform(0.8, 4.5) * torch.exp(0.35 * sampler.draw_field(40))
    tight = (
        fields["envelope"]
        - limit
        - 6 * torch.sigmoid((-25 - fields["z"]) / 8) * (fields["x"].abs() < 25)
    )
    return {name: torch.maximum(fields[name], tight) for name in ("cavity", "smooth_cavity")}


def _vary_cortex(fields: Fields, sampler: Sampler) -> Fields:
    """Narrow or widen the sulci, and change the thickness of the cortex."""
    rng = sampler.rng
    regional, thickness, local = sampler.draw_field(40), *sampler.draw_field(16, 2)
    outward = sampler.draw_sometimes(0.55, 0.1, 0.7) * fields["csf_width"]
    outward = torch.minimum(outward, (fields["pial"] - fields["cavity"] - 0.8).clamp(min=0))
    outward -= sampler.draw_sometimes(0.3, 0, 0.9) * (1 + 0.7 * regional).clamp(min=0)
    is_cortical = ((fields["ventricles"] - 3) / 3).clamp(0, 1)
    white = rng.uniform(0.4, 1) * outward + rng.normal(0, 0.22) + rng.uniform(0, 0.2) * thickness
    pial = outward + rng.normal(0, 0.12) + rng.uniform(0, 0.15) * local
    return {"pial": fields["pial"] - pial, "white": fields["white"] - is_cortical * white}


def _add_sulci(fields: Fields, sampler: Sampler, detail: Detail) -> Fields:
    """Open the sulci and the cerebellar folia that are too thin for a label map to show."""
    rng, pial, white = sampler.rng, fields["pial"], fields["white"]
    if sampler.draw_event(detail.sulci):
        limit = rng.uniform(*detail.ridge_limits) + rng.uniform(0, 0.08) * sampler.draw_field(16)
        pial = torch.where(white > 0.6, torch.maximum(pial, 4 * (fields["ridge"] - limit)), pial)
    branches = torch.ones_like(white)
    if sampler.draw_event(detail.sulci):
        angle = torch.atan2(fields["z"] + 35, -45 - fields["y"])
        wave = torch.sin(rng.uniform(22, 40) * angle + rng.uniform(0.7, 2) * sampler.draw_field(12))
        is_folium = (fields["tentorium"] > 0) & (white > 0.6)
        branches = torch.where(is_folium & (pial < -1.5), 2 * (rng.uniform(0.8, 1.05) + wave), 1)
        pial = torch.where(is_folium, torch.maximum(pial, 2 * (wave - rng.uniform(0.75, 1))), pial)
    return {"pial": pial, "branches": branches}


def _vary_ventricles(fields: Fields, sampler: Sampler) -> Fields:
    """Move the ventricles' walls into the tissue, and sometimes add an infarct or a cyst."""
    rng, ventricles, pial = sampler.rng, fields["ventricles"], fields["pial"]
    step = sampler.draw_sometimes(0.13, 0, 3.8) ** 2 + sampler.draw_sometimes(0.6, -0.7, 0.9)
    is_lateral = torch.sigmoid((fields["x"].abs() - 6) / 2) + torch.sigmoid((fields["z"] - 14) / 3)
    step = step * (0.2 + 0.8 * is_lateral.clamp(max=1) * (fields["tentorium"] < 0))
    step = step + rng.uniform(0, 0.35) * sampler.draw_field(16)
    mantle = torch.minimum(pial + ventricles.clamp(1, 3), ventricles)
    if sampler.draw_event(0.1):
        centre = rng.choice([-1, 1]) * rng.uniform(30, 60), *rng.uniform((-70, -10), (35, 50))
        distance = sum((fields[a] - c) ** 2 for a, c in zip("xyz", centre, strict=True)).sqrt()
        pial = torch.maximum(pial, rng.uniform(5, 27) - distance + 1.5 * sampler.draw_field(12))
    return {"ventricles": torch.maximum(ventricles - step, mantle), "pial": pial}


def _shrink_hippocampi(fields: Fields, sampler: Sampler) -> Fields:
    """Turn the surface of the medial temporal lobes into CSF, independently of other atrophy."""
    if not sampler.draw_event(0.45):
        return {}
    x, y, z = HIPPOCAMPUS_MM
    distance = torch.hypot(
        torch.hypot(fields["x"].abs() - x, fields["z"] - z), (fields["y"] - y) / 2
    )
    step = sampler.rng.uniform(0, 1.4) * (1 + 0.5 * sampler.draw_field(40)).clamp(min=0)
    step *= torch.sigmoid((14 - distance) / 2) * (fields["white"] + 0.5).clamp(0, 1)
    return {"pial": fields["pial"] + step, "ventricles": fields["ventricles"] - step}


def _add_meninges(fields: Fields, sampler: Sampler) -> Fields:
    """Add the half thicknesses of falx and tentorium, and the sinuses along their edges."""
    uniform, (x, y, z) = sampler.rng.uniform, (fields[axis] for axis in "xyz")
    falx, tentorium, depth = fields["falx"].abs(), fields["tentorium"].abs(), -fields["cavity"]
    variation = 1 + 0.25 * sampler.draw_field(16)
    is_vault = (fields["tentorium"] < 0) & ((z > 0) | (y < -55))
    has_falx = is_vault & (fields["ventricles"] > uniform(9, 20) + (y + 20).clamp(min=0) / 6)
    has_tentorium = (torch.hypot(x, y + 25) > 27) & (y < -15) & (z > -45)
    radius = uniform(3, 7) * variation
    sagittal = torch.where(is_vault, falx + 0.6 * depth - radius * (0.85 - y / 250), 1)
    transverse = torch.where((y < -40) & (z > -50), tentorium + 0.7 * depth - radius, 1)
    straight = torch.where(y < -42, torch.hypot(falx, tentorium) - 0.5 * radius, 1)
    sheet_mm = torch.minimum(falx + 9 * ~has_falx, tentorium + 9 * ~has_tentorium)
    half_mm = uniform(0.2, 0.7) * variation
    return {
        "pial": torch.maximum(fields["pial"], half_mm + uniform(0, 0.6) - sheet_mm),
        "falx_mm": torch.where(has_falx, half_mm, -1),
        "tentorium_mm": torch.where(has_tentorium, half_mm, -1),
        "sinus": torch.minimum(torch.minimum(sagittal, transverse), straight).maximum(
            2 - fields["white"]
        ),
    }


def _assign_materials(
    fields: Fields, nearest: tuple[Tensor, ...], sampler: Sampler, has_dura: bool, has_vessels: bool
) -> Tensor:
    """Fill the spaces between the surfaces, from the inside out."""
    refine, uniform = sampler.refine, sampler.rng.uniform
    inner, outer, ventricle, original = nearest
    white, pial, ventricles, cavity = (
        refine(fields[name]) for name in ("white", "pial", "ventricles", "cavity")
    )
    materials = torch.where(white < 0, inner, outer)

    def replace(old: M, new: M, where: Tensor) -> None:
        materials.masked_fill_((materials == old) & where, new)

    third = (white - pial).clamp_(0.5, 2.7) / 3
    replace(M.CEREBRAL_CORTEX, M.INNER_CORTEX, white < third)
    replace(M.CEREBRAL_CORTEX, M.OUTER_CORTEX, white > 2 * third)
    replace(M.CEREBELLUM_CORTEX, M.CEREBELLAR_BRANCH, refine(fields["branches"]) < 0)
    replace(M.THALAMUS, M.LATERAL_THALAMUS, ventricles > uniform(7, 13))
    if sampler.draw_event(0.4):  # so that the image, and not the map, says where the putamen ends
        replace(M.EXTERNAL_CAPSULE, M.PUTAMEN, white < 0)
    if sampler.draw_event(0.25):
        replace(M.LESION, M.CEREBRAL_WHITE_MATTER, white < 0)
    if sampler.draw_event(0.7):
        lesions, diffuse = map(refine, _draw_lesions(fields, sampler))
        if sampler.draw_event(0.8):
            replace(M.CEREBRAL_WHITE_MATTER, M.LESION, lesions < 0)
        replace(M.CEREBRAL_WHITE_MATTER, M.DIFFUSE_CHANGE, diffuse < 0)
    replace(M.CEREBRAL_WHITE_MATTER, M.JUXTACORTICAL, white > -0.8)
    replace(M.CEREBRAL_WHITE_MATTER, M.EPENDYMA, ventricles < uniform(0.3, 1.3))
    spots = refine(sampler.draw_field(2)) > uniform(2.1, 4)
    replace(M.CEREBRAL_WHITE_MATTER, M.PERIVASCULAR, spots)
    materials.masked_fill_(pial > 0, M.OUTER_CSF)
    if has_vessels:  # two zero crossings meet along a curve
        first, second = map(refine, sampler.draw_field(7, 2))
        replace(M.OUTER_CSF, M.VESSEL, torch.hypot(first, second) < uniform(0.1, 0.3))
    materials = torch.where(ventricles < 0, ventricle, materials)
    if "sinus" in fields:
        for name in ("falx", "tentorium"):
            replace(M.OUTER_CSF, M.DURA, refine(fields[name]).abs_() < refine(fields[f"{name}_mm"]))
        materials.masked_fill_(refine(fields["sinus"]) < 0, M.SINUS)
    dura_mm = has_dura * uniform(0.4, 1.3) * (1 + 0.3 * sampler.draw_field(16))
    materials.masked_fill_(refine(fields["cavity"] + dura_mm.clamp(min=0)) > 0, M.DURA)
    materials.masked_fill_(cavity > 0, M.BONE)
    table_mm = uniform(1, 5) + sampler.draw_field(12)
    replace(M.BONE, M.EXTRACRANIAL, refine(fields["cavity"] - table_mm) > 0)
    for vessel in (M.SINUS, M.VESSEL):
        materials.masked_fill_((original == vessel) & (pial > 0), vessel)
    return materials


def _draw_lesions(fields: Fields, sampler: Sampler) -> tuple[Tensor, Tensor]:
    """Draw fields that are negative in lesions, and in the diffuse change around the ventricles."""
    uniform = sampler.rng.uniform
    angle = uniform(0.2, 1.4)
    noise = np.cos(angle) * sampler.draw_field(3.5) + np.sin(angle) * sampler.draw_field(7)
    propensity = uniform(0.5, 3.5) * torch.exp(-fields["ventricles"].clamp(min=0) / uniform(3, 14))
    propensity *= torch.sigmoid((fields["z"] + 3) / 4) * torch.sigmoid((fields["x"].abs() - 9) / 2)
    lesions = uniform(1.7, 3.2) - noise - propensity
    diffuse = uniform(0.2, 1.2) - 0.4 * noise - propensity
    return lesions.maximum(fields["white"] + uniform(0, 1.5)), diffuse.maximum(
        fields["white"] + 1.5
    )


def _draw_mask(fields: Fields, sampler: Sampler, has_dura: bool) -> Tensor:
    """Draw the distance to a mask: exact, as the surface model finds it, or skull-stripped."""
    rng, kind = sampler.rng, sampler.rng.random()
    mask = fields["cavity"]
    if kind > 0.92:
        mask = torch.minimum(fields["pial"] - rng.uniform(0, 1.2), fields["envelope"] + 5)
    elif kind > 0.85:
        mask = torch.maximum(mask, fields["envelope"] - rng.uniform(-0.7, 2))
    elif kind > 0.35 and has_dura:  # without dura, bone could not be told from dark CSF
        offset_mm = rng.normal(0, 0.35) + sampler.draw_sometimes(0.08, 0, 2.5)
        mask = fields["smooth_cavity"] - offset_mm + rng.uniform(0, 0.6) * sampler.draw_field(16)
    mask = torch.maximum(mask, FORAMEN_MAGNUM_MM + rng.normal(0, 2) - fields["z"])
    if sampler.draw_event(0.12):  # a short field of view
        axis, sign = rng.choice(list("xyzzz")), rng.choice([-1, 1])
        centre = HEAD_CENTRE_MM["xyz".index(axis)]
        mask = torch.maximum(mask, sign * (fields[axis] - centre) - rng.uniform(25, 70))
    return mask


def _count_labels(labels: Tensor, side: int, label_count: int) -> Tensor:
    """Compute each label's fraction in blocks of `side` samples, leaving out `label_count`."""
    blocks = split_into_cells(labels[None, ..., None], side)[0].long()
    counts = torch.zeros(*blocks.shape[:3], label_count + 1, device=labels.device)
    weights = torch.full((1,), side**-3, device=labels.device).expand(blocks.shape)
    return counts.scatter_add_(3, blocks, weights)[..., :-1]
