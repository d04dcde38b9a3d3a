"""The inner table of the skull: the atlas's mesh, displaced along its normals by a perceptron."""

from dataclasses import dataclass
from functools import cache, cached_property

import numpy as np

from segment.image.volume import Array, Volume, apply_affine, upsample
from segment.registration.atlas import (
    GRID,
    build_position_features,
    get_atlas_icv_mask,
    get_box_index,
    load_atlas_array,
)
from segment.registration.intensity import IntensitySummary
from segment.segmentation.field_of_view import FieldOfView
from segment.segmentation.perceptron import load_perceptron

RAY_MM = np.arange(-26, 27, dtype=np.float32)  # where each ray samples the scan
# The perceptron's samples, relative to the current surface: dense near it and sparse further away.
_OUTWARD_MM = np.array([0.75, 1.5, 2.25, 3, 4, 5, 6, 7.5, 9, 11, 13, 16], np.float32)
PROFILE_OFFSETS_MM = np.concatenate([-_OUTWARD_MM[::-1], [0], _OUTWARD_MM]).astype(np.float32)
MAX_OFFSET_MM = 14.0
MAX_DISTANCE_MM = 8.0  # the signed distance is clipped to this
SCALP_OFFSET_MM = 12.0  # from the inner table
STIFFNESS = (30.0, 15.0, 8.0, 5.0)  # of the surface in each iteration, in 1 / mm²
JACOBI_STEP_COUNT = 25


@dataclass(frozen=True, eq=False)
class Rays:
    """The scan, sampled along each normal of the atlas's mesh."""

    values: Array  # (vertex_count, len(RAY_MM)): square root of the relative intensity
    vertex_in_fov: Array  # (vertex_count,), as are the next two
    scalp_in_fov: Array
    end_in_fov: Array  # the outer end of the ray
    static_features: Array  # (feature_count, vertex_count): independent of the surface's position

    def extract_profiles(self, offsets_mm: Array) -> Array:
        """Interpolate each ray at `PROFILE_OFFSETS_MM` from its entry in `offsets_mm`."""
        positions = offsets_mm[:, None] + (PROFILE_OFFSETS_MM - RAY_MM[0])
        positions = np.clip(positions, 0, len(RAY_MM) - 1.001)
        index = positions.astype(np.int32)
        weights = (positions - index).astype(np.float32)
        index += np.arange(0, self.values.size, len(RAY_MM), dtype=np.int32)[:, None]
        return self.values.take(index) * (1 - weights) + self.values.take(index + 1) * weights

    def extract_features(self, offsets_mm: Array) -> Array:
        """Return the perceptron's (feature_count, vertex_count) inputs for a surface."""
        profiles = self.extract_profiles(offsets_mm)
        narrow_mean = wide_mean = (profiles + 6 * average_neighbours(profiles)) / 7
        for _ in range(4):
            wide_mean = average_neighbours(wide_mean)
        deviation = average_neighbours(np.abs(profiles - narrow_mean)[:, ::2].copy())
        columns = [profiles, narrow_mean, wide_mean, deviation, offsets_mm[:, None] / 5]
        return np.vstack([np.hstack(columns, dtype=np.float32).T, self.static_features])


@dataclass(frozen=True, eq=False)
class Surface:
    """The inner table. Lengths are in the atlas's millimetres."""

    atlas_to_scan: Array
    offsets_mm: Array  # (vertex_count,), along the outward normals
    errors_mm: Array  # the perceptron's estimate of its mean absolute error at each vertex
    rays: Rays

    @property
    def volume_ml(self) -> float:
        """The enclosed volume, including any part outside the field of view."""
        fractions = np.clip(0.5 - self.distance.data / 2, 0, 1)
        return float(fractions.sum(dtype=float)) * self.distance.voxel_ml

    @property
    def mean_error_mm(self) -> float:
        return float(self.errors_mm[self.rays.vertex_in_fov].mean())

    @property
    def errors_by_box_mm(self) -> Array:
        """The mean error in each of `BOXES`; outside the field of view, the overall mean."""
        boxes, in_fov = get_box_index(load_atlas_array("mesh", "vertices")), self.rays.vertex_in_fov
        sums = np.bincount(boxes, self.errors_mm * in_fov) + self.mean_error_mm
        return sums / (np.bincount(boxes, in_fov) + 1)

    @cached_property
    def distance(self) -> Volume:
        """The signed distance, negative inside, on the atlas's grid registered to the scan."""
        shell, vertex, heights_mm = get_mesh_shell()
        heights_mm = heights_mm - self.offsets_mm[vertex]
        limit = np.float32(MAX_DISTANCE_MM)
        distance = np.where(get_atlas_icv_mask().data, -limit, limit)
        np.put(distance, shell, np.clip(heights_mm, -limit, limit))
        return Volume(distance, self.atlas_to_scan @ GRID.affine)


@cache
def get_mesh_shell() -> tuple[Array, Array, Array]:
    """Get the flat indices of `GRID` near the mesh, their nearest vertices, and heights in mm."""
    nearest, normals, vertices = (
        load_atlas_array("mesh", name) for name in ("nearest", "normals", "vertices")
    )
    shell = np.flatnonzero(nearest >= 0)
    vertex = nearest.take(shell)
    index = np.array(np.unravel_index(shell, GRID.shape), np.float32)
    heights_mm = (apply_affine(GRID.affine, index) * normals.take(vertex, axis=1)).sum(axis=0)
    return shell, vertex, heights_mm - (normals * vertices).sum(axis=0)[vertex]


def cast_rays(
    scan: Volume,
    atlas_to_scan: Array,
    intensities: IntensitySummary,
    fov: FieldOfView | None = None,
) -> Rays:
    """Sample a scan along the normals of the registered mesh.

    Parameters
    ----------
    scan : Volume
        Voxels finer than 1 mm are averaged first.
    atlas_to_scan : (4, 4)
    intensities : IntensitySummary
        Gives the reference by which the samples are divided.
    fov : FieldOfView, optional
        On the scan's grid. By default it is the whole grid.
    """
    fov = fov or FieldOfView(scan, tuple(slice(0, size) for size in scan.shape))
    scan = scan.crop(fov.box)
    if scan.get_block_factors(1).max() > 1:
        scan = scan.downsample(1)
    vertices, normals = load_atlas_array("mesh", "vertices"), load_atlas_array("mesh", "normals")
    reference = intensities.compute_reference_intensity(vertices)
    relative = sample_rays(scan, atlas_to_scan) / reference[:, None]
    values = np.sqrt(relative.clip(0, 5))
    # A thick slice blurs the edge where the normal crosses it.
    atlas_to_index = np.linalg.inv(scan.affine) @ atlas_to_scan
    directions = scan.spacing_mm[:, None] * (atlas_to_index[:3, :3] @ normals)
    blur_mm = np.linalg.norm(scan.spacing_mm[:, None] * directions, axis=0)
    constants = [*intensities.features, np.log(scan.voxel_ml * 1000) / 3]
    static_features = [
        *build_position_features(vertices),
        *normals[1:],
        np.log(blur_mm),
        *np.outer(constants, np.ones_like(blur_mm)),
    ]
    vertex_in_fov, scalp_in_fov, end_in_fov = (
        fov.contains(apply_affine(atlas_to_scan, vertices + offset_mm * normals))
        for offset_mm in (0, SCALP_OFFSET_MM, RAY_MM[-1])
    )
    return Rays(
        values, vertex_in_fov, scalp_in_fov, end_in_fov, np.array(static_features, np.float32)
    )


def sample_rays(volume: Volume, atlas_to_scan: Array) -> Array:
    """Return the (vertex_count, len(RAY_MM)) values of `volume` along the mesh's normals."""
    vertices, normals = load_atlas_array("mesh", "vertices"), load_atlas_array("mesh", "normals")
    in_atlas = Volume(volume.data, np.linalg.inv(atlas_to_scan) @ volume.affine)
    return in_atlas.sample(vertices[..., None] + normals[..., None] * RAY_MM)


def find_surface(
    rays: Rays, atlas_to_scan: Array, contrast: str, iteration_count: int = len(STIFFNESS)
) -> Surface:
    """Alternate between predicting each vertex's distance to the inner table and smoothing.

    Parameters
    ----------
    rays : Rays
    atlas_to_scan : (4, 4)
    contrast : str
        Selects the perceptron.
    iteration_count : int
        Two are enough to check a mask against the surface.
    """
    perceptron = load_perceptron(f"cavity_{contrast}")
    offsets_mm = np.zeros(len(rays.values), np.float32)
    for stiffness in STIFFNESS[:iteration_count]:
        steps_mm, log_errors = perceptron(rays.extract_features(offsets_mm))
        errors_mm = np.exp(np.clip(log_errors, -3, 3))
        precision = np.where(rays.vertex_in_fov, 1 / (errors_mm**2 + 0.1), 0)
        rhs = precision * (offsets_mm + steps_mm)
        for _ in range(JACOBI_STEP_COUNT):  # solves (precision + stiffness x Laplacian) u = rhs
            offsets_mm = (rhs + stiffness * average_neighbours(offsets_mm)) / (
                precision + stiffness
            )
        offsets_mm = np.clip(offsets_mm, -MAX_OFFSET_MM, MAX_OFFSET_MM)
    return Surface(atlas_to_scan, offsets_mm, errors_mm, rays)


def average_neighbours(values: Array) -> Array:
    """Average `values`, shaped (vertex_count, ...), over the six neighbours of each vertex."""
    first, *others = load_atlas_array("mesh", "neighbours")
    total = values.take(first, axis=0)
    for neighbour in others:
        total += values.take(neighbour, axis=0)
    return total / (1 + len(others))


def rasterise_surface(distance: Volume, scan: Volume) -> Array:
    """Return the mask of the scan's voxels whose centres have a negative signed `distance`."""
    mask = np.zeros(scan.shape, bool)
    inside = np.array(np.nonzero(distance.data[::2, ::2, ::2] < 3)) * 2
    index = apply_affine(np.linalg.inv(scan.affine) @ distance.affine, inside)
    margin = 4 / scan.spacing_mm
    low = np.clip(index.min(axis=1) - margin, 0, np.array(scan.shape) - 1).astype(int)
    high = np.clip(index.max(axis=1) + margin, low + 1, scan.shape).astype(int)
    box = tuple(map(slice, low, high, strict=True))
    sparse = scan.crop(tuple(map(slice, low, high, scan.get_block_factors(2), strict=True)))
    points_mm = apply_affine(sparse.affine, np.indices(sparse.shape, np.float32))
    sparse = sparse.with_data(distance.sample(points_mm, outside=MAX_DISTANCE_MM))
    np.less(upsample(sparse, scan.crop(box)), 0, out=mask[box])
    return mask
