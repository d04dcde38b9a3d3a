"""MR acquisition of a digital phantom. The segmentation shares none of this forward model.

The literals of the bias field and the artefacts were set for a realistic appearance.
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from segment.image.volume import (
    Array,
    Volume,
    apply_affine,
    apply_separable,
    build_linear_weights,
    build_rotation,
    build_translation,
    find_bounding_box,
    slice_axis,
    upsample,
)
from segment.registration.affine import extract_rotation
from segment.results import CONTRASTS, TISSUES
from segment.results import VENTRICLES as VENTRICLE_NAMES
from segment.simulate.body import SAMPLES_PER_MM, DigitalPhantom
from segment.simulate.fields import draw_random_field
from segment.simulate.materials import TISSUE_MATERIALS, VENTRICLES, M, draw_intensities
from segment.threads import map_in_threads, run_concurrently

FOV_MM = (176, 228, 204)  # holds the largest simulated head
FOV_CENTRE_MM = (0, -12, -6)  # in the atlas
SAMPLE_MM = 0.7  # the body is sampled at least this finely within each voxel
KNOT_MM = 8  # spacing of the grid on which the warp is drawn
WM_INTENSITY = 1000  # in the stored integers
TEXTURE = {"gm": 0.03, "wm": 0.018, "outside": 0.14}  # relative SD within a tissue


@dataclass(frozen=True)
class Protocol:
    """The acquisition. `seed` draws the materials' intensities; None gives typical ones."""

    contrast: str = "t1"
    voxel_mm: tuple[float, float, float] = (1.0, 1.0, 1.0)
    noise: float = 0.03  # SD in each channel, relative to WM
    bias: float = 0.2  # range of the log bias field over the ICV
    tilt_degrees: float = 6.0  # largest rotation about each axis
    # The window on k-space, from 0 (none: sharp, with ringing) to 1 (Hann). None: plain voxel
    # means, as in thick slices, whose profile is always taken to be a box.
    apodisation: float | None = 0.3
    gap: float = 0.0  # fraction of a box-shaped voxel's width that is not imaged
    ghosts: float = 0.0  # strength of motion ghosts
    noisy_background: bool = False  # as in MP2RAGE: noise as bright as tissue, in air and bone
    void_mm: float = 0.0  # radius of the signal void of a shunt valve
    seed: int | None = None


@dataclass(frozen=True, eq=False)
class Pose:
    """A phantom positioned in the scanner, and the truth about each voxel."""

    body: DigitalPhantom
    protocol: Protocol
    grid: Volume
    samples: Array  # the material at several points in each voxel
    knot_indices: Array  # (3, knots...): label-map indices of a coarse grid over the scan

    @property
    def per_voxel(self) -> Array:
        """The number of samples along each axis of a voxel."""
        return np.array(self.samples.shape) // self.grid.shape

    @cached_property
    def fractions(self) -> dict[str, Array]:
        """The fraction of each voxel that is CSF, GM, WM and `other`. The rest is outside."""
        # One sum counts all four tissues, each in its own 16 bits.
        packing = np.zeros(len(M), np.uint64)
        for index, tissue in enumerate(TISSUES):
            packing[list(TISSUE_MATERIALS[tissue])] = 1 << 16 * index
        imaged = [_select_imaged_samples(n, size, self.protocol) for n, size in self._axes]

        sample_count = np.float32(np.prod([len(t) for t in imaged]))
        fractions = np.zeros((len(TISSUES), *self.grid.shape), np.float32)
        nx, ny, nz = self.per_voxel

        def count_plane(i: int) -> None:
            block = self.samples[i * nx + imaged[0]]
            if block.max() < M.CSF:
                return
            _, y, z = find_bounding_box(block >= np.uint8(M.CSF))
            y, z = slice(y.start // ny, -(-y.stop // ny)), slice(z.start // nz, -(-z.stop // nz))
            block = block[:, y.start * ny : y.stop * ny, z.start * nz : z.stop * nz]
            plane = packing.take(block).sum(axis=0)
            plane = np.asarray(sum(plane[j::ny] for j in imaged[1]))
            packed = np.asarray(sum(plane[:, k::nz] for k in imaged[2]))
            counts = packed.view(np.uint16).reshape(*packed.shape, len(TISSUES))
            fractions[:, i, y, z] = np.moveaxis(counts, -1, 0) / sample_count

        map_in_threads(count_plane, range(self.grid.shape[0]))
        return dict(zip(TISSUES, fractions, strict=True))

    @property
    def _axes(self) -> list[tuple[int, float]]:
        return list(zip(self.per_voxel, self.protocol.voxel_mm, strict=True))

    @cached_property
    def icv_fraction(self) -> Array:
        """The fraction of each voxel that is intracranial."""
        return np.asarray(sum(self.fractions.values()))

    @cached_property
    def cavity(self) -> Volume:
        """The true intracranial mask."""
        # Half-filled voxels are included by the parity of their indices, so the ICV is unbiased.
        i, j, k = np.indices(self.grid.shape, sparse=True)
        is_odd = (i % 2 == 1) ^ (j % 2 == 1) ^ (k % 2 == 1)
        fraction = self.icv_fraction
        return self.grid.with_data((fraction > 0.501) | (is_odd & (fraction > 0.499)))

    @cached_property
    def volume_ml(self) -> dict[str, float]:
        """True volumes of the tissues, the ICV (`icv`) and each ventricle's CSF, in ml."""
        inner = np.uint8(M.CSF)
        counts = sum(np.bincount(plane[plane >= inner], minlength=len(M)) for plane in self.samples)
        ml = np.asarray(counts) * self.grid.voxel_ml / self.per_voxel.prod()
        tissues = {
            name: float(ml[list(materials)].sum()) for name, materials in TISSUE_MATERIALS.items()
        }
        ventricles = dict(zip(VENTRICLE_NAMES, ml[list(VENTRICLES)].tolist(), strict=True))
        return {**tissues, "icv": sum(tissues.values()), **ventricles}

    @cached_property
    def compartments(self) -> Volume:
        """The compartment of every voxel; a voxel with any ventricle in it is that ventricle's."""
        shapes = self.body.shapes
        is_infratentorial = np.zeros(shapes.materials.shape, bool)
        is_infratentorial[shapes.box] = shapes.infratentorial
        code = np.zeros(len(M), np.uint8)
        code[list(VENTRICLES)] = np.arange(1, 5)
        ventricle = code.take(self.samples)
        for axis, n in enumerate(self.per_voxel):
            ventricle = np.maximum.reduce(
                [ventricle[slice_axis(axis, slice(i, None, n))] for i in range(n)]
            )
        return self.grid.with_data(
            np.where(ventricle > 0, ventricle, 5 + self.at_voxels(is_infratentorial)).astype(
                np.uint8
            )
        )

    def at_voxels(self, values: Array) -> Array:
        """Sample an array on the label map's grid at the centre of each voxel of the scan."""
        return _sample_nearest(values, self.knot_indices, self.grid.shape)


def position_in_scanner(body: DigitalPhantom, protocol: Protocol, seed: int) -> Pose:
    """Position a phantom in a random pose, drawn by `seed`, near the centre of the FOV."""
    rng = np.random.default_rng([seed, 2])
    spacing = np.array(protocol.voxel_mm)
    shape = np.ceil(FOV_MM / spacing).astype(int)
    affine = np.diag([*spacing, 1.0])
    affine[:3, 3] = -(shape - 1) / 2 * spacing
    knots = np.meshgrid(
        *(np.linspace(-n / 2, n / 2, int(n / KNOT_MM)) for n in shape * spacing), indexing="ij"
    )
    upright = build_translation(apply_affine(body.shapes.to_head, np.array(FOV_CENTRE_MM, float)))
    upright[:3, :3] = extract_rotation(body.shapes.to_head) / body.person.size
    motion = build_rotation(rng.uniform(-1, 1, 3) * protocol.tilt_degrees) @ build_translation(
        rng.uniform(-3, 3, 3)
    )
    labels = body.shapes.materials
    knot_indices = apply_affine(np.linalg.inv(labels.affine) @ upright @ motion, np.array(knots))
    # The warp is drawn in the label map's frame: it belongs to the person, not to the pose.
    warp_rng = np.random.default_rng([body.person.seed, 3])
    coarse = tuple(n // KNOT_MM + 1 for n in labels.shape)
    warp = [
        Volume(draw_random_field(coarse, 5.5, warp_rng), np.diag([KNOT_MM] * 3 + [1]))
        for _ in "xyz"
    ]
    knot_indices += body.person.warp_mm * np.array([field.sample(knot_indices) for field in warp])
    per_voxel = np.ceil(spacing / SAMPLE_MM).astype(int)
    samples = _sample_nearest(
        body.materials.data, (knot_indices + 0.5) * SAMPLES_PER_MM - 0.5, tuple(shape * per_voxel)
    )
    return Pose(body, protocol, Volume(np.empty(shape, bool), affine), samples, knot_indices)


def _sample_nearest(values: Array, knot_indices: Array, shape: tuple[int, ...]) -> Array:
    """Sample the nearest of `values` on a grid that divides the field of view into `shape`."""
    x, y, z = (
        build_linear_weights((np.arange(n) + 0.5) / n * (old - 1), old).astype(np.float32)
        for n, old in zip(shape, knot_indices.shape[1:], strict=True)
    )
    planes = np.einsum("ia,cajk->icjk", x, knot_indices.astype(np.float32) + 0.5)
    values, sampled = np.ascontiguousarray(values), np.empty(shape, values.dtype)

    def fill_plane(i: int) -> None:
        flat = np.zeros(shape[1:], np.int32)
        for knots, length in zip(planes[i], values.shape, strict=True):
            index = y @ knots @ z.T
            if knots.min() < 0 or knots.max() > length - 1:
                np.clip(index, 0, length - 1, out=index)
            flat *= length
            flat += index.astype(np.int32)
        values.take(flat, out=sampled[i], mode="clip")

    map_in_threads(fill_plane, range(shape[0]))
    return sampled


def get_material_intensities(protocol: Protocol, contrast: str) -> Array:
    """Return each material's intensity relative to WM, for one of CONTRASTS."""
    index, seed = CONTRASTS.index(contrast), protocol.seed
    return draw_intensities(index, None if seed is None else np.random.default_rng([seed, index]))


def acquire_image(pose: Pose, seed: int, contrast: str | None = None) -> Volume:
    """Acquire an int16 magnitude image, with limited k-space, texture, bias and Rician noise.

    Parameters
    ----------
    pose
        From `position_in_scanner`.
    seed
        Draws the bias field, artefacts and noise.
    contrast
        Replaces the protocol's, for a further contrast in the same pose.
    """
    protocol, shape = pose.protocol, pose.grid.shape
    contrast = contrast or protocol.contrast
    rng = np.random.default_rng([seed, 4, CONTRASTS.index(contrast)])
    intensities = get_material_intensities(protocol, contrast)
    signal, factors = run_concurrently(
        lambda: _blur_samples(pose, intensities),
        lambda: (_build_texture(pose), _draw_bias_field(pose, rng) * _build_signal_void(pose)),
    )
    for factor in factors:
        signal *= factor
    if protocol.ghosts:
        lines = (
            1
            + protocol.ghosts
            * rng.standard_normal((shape[1], 1))
            * (np.abs(np.fft.fftfreq(shape[1])) > 0.02)[:, None]
        )
        signal = np.abs(np.fft.ifft(np.fft.fft(signal, axis=1) * lines, axis=1))
    window = [
        _build_noise_filter(n, size, protocol)
        for n, size in zip(shape, protocol.voxel_mm, strict=True)
    ]
    real, imaginary = (
        apply_separable(rng.standard_normal(shape, np.float32), window) for _ in "ri"
    )
    image: Array = np.empty(shape, np.float32)

    def compute_magnitude(i: int) -> None:
        squares = (signal[i] + protocol.noise * real[i]) ** 2 + (protocol.noise * imaginary[i]) ** 2
        image[i] = WM_INTENSITY * np.sqrt(squares)

    map_in_threads(compute_magnitude, range(len(image)))
    if protocol.noisy_background:
        noise_probability = np.exp(-((signal / 0.07) ** 4)) * (pose.icv_fraction == 0)
        image = np.where(
            rng.random(shape) < noise_probability, rng.uniform(0, 1.2 * WM_INTENSITY, shape), image
        )
    return pose.grid.with_data(np.rint(image).astype(np.int16))


def _blur_samples(pose: Pose, intensities: Array) -> Array:
    """Apply the point-spread function to the materials' intensities."""
    x, y, z = (
        _build_point_spread(n, per, size, pose.protocol)
        for n, (per, size) in zip(pose.grid.shape, pose._axes, strict=True)
    )

    def blur_plane(plane: Array) -> Array:
        is_head = plane > 0  # air has no signal
        if not is_head.any():
            return np.zeros(pose.grid.shape[1:], np.float32)
        _, rows, columns = find_bounding_box(is_head[None])
        return y[:, rows] @ intensities.take(plane[rows, columns]) @ z[:, columns].T

    planes = np.stack(map_in_threads(blur_plane, pose.samples))
    return (x @ planes.reshape(len(planes), -1)).reshape(pose.grid.shape)


def _build_texture(pose: Pose) -> Array:
    """Build the factor by which intensity varies within each tissue."""
    texture_sd = np.float32(TEXTURE["outside"]) * (pose.icv_fraction == 0)
    for tissue in ("gm", "wm"):
        texture_sd = texture_sd + TEXTURE[tissue] * pose.fractions[tissue]
    return 1 + texture_sd * pose.at_voxels(pose.body.texture)


def _is_box(size_mm: float, protocol: Protocol) -> bool:
    return protocol.apodisation is None or size_mm > 2 * min(protocol.voxel_mm)


def _select_imaged_samples(per_voxel: int, size_mm: float, protocol: Protocol) -> Array:
    """Return which of a voxel's samples along one axis lie outside the gap."""
    skipped = int(per_voxel * protocol.gap / 2 + 0.5) if _is_box(size_mm, protocol) else 0
    skipped = min(skipped, (per_voxel - 1) // 2)
    return np.arange(skipped, per_voxel - skipped)


def _compute_k_space_response(n: int, positions: Array, protocol: Protocol) -> Array:
    """Compute the response of `n` voxels to points at `positions`, through windowed k-space."""
    frequency = np.fft.fftfreq(n)
    window = 1 - (protocol.apodisation or 0) * np.sin(np.pi * frequency) ** 2
    voxels, points = (
        np.exp(2j * np.pi * np.outer(p, frequency)) for p in (np.arange(n), positions)
    )
    return ((voxels * window) @ points.conj().T).real


def _build_point_spread(n: int, per_voxel: int, size_mm: float, protocol: Protocol) -> Array:
    if _is_box(size_mm, protocol):
        imaged = np.isin(np.arange(per_voxel), _select_imaged_samples(per_voxel, size_mm, protocol))
        response = np.kron(np.eye(n), imaged)
    else:
        response = _compute_k_space_response(
            n, (np.arange(n * per_voxel) + 0.5) / per_voxel - 0.5, protocol
        )
    return (response / response.sum(axis=1, keepdims=True)).astype(np.float32)


def _build_noise_filter(n: int, size_mm: float, protocol: Protocol) -> Array:
    response = (
        np.eye(n)
        if _is_box(size_mm, protocol)
        else _compute_k_space_response(n, np.arange(n), protocol)
    )
    response = response.round(9)  # it has three taps, and exact zeros cost nothing
    return response / np.linalg.norm(response, axis=1, keepdims=True)


def _compute_distance_mm(grid: Volume, point_mm: Array) -> Array:
    axes = np.indices(grid.shape, np.float32, sparse=True)
    offsets = (grid.affine[:3, 3] - point_mm).tolist()
    steps = grid.spacing_mm.tolist()
    x, y, z = (i * s + o for i, s, o in zip(axes, steps, offsets, strict=True))
    return np.sqrt(x**2 + y**2 + z**2)


def _draw_bias_field(pose: Pose, rng: np.random.Generator) -> Array:
    """Draw the sensitivity of three loop coils and a bright centre. It is not a polynomial."""
    grid = pose.cavity.crop(tuple(slice(0, None, int(n)) for n in pose.grid.get_block_factors(4)))
    field = rng.uniform(0, 1) * np.exp(
        -((_compute_distance_mm(grid, rng.normal(0, 12, 3)) / 90) ** 2)
    )
    for direction in rng.standard_normal((3, 3)):
        distance_mm = _compute_distance_mm(grid, 150 * direction / np.linalg.norm(direction))
        field += rng.uniform(1, 4) / (1 + (distance_mm / 110) ** 2) ** 1.5
    inside = field[grid.data]
    field = np.exp(pose.protocol.bias * (field - inside.mean()) / np.ptp(inside))
    return upsample(grid.with_data(field), pose.grid)


def _build_signal_void(pose: Pose) -> Array | float:
    """Build the attenuation by a shunt valve, above and behind the right ear."""
    if not pose.protocol.void_mm:
        return 1.0
    cavity = apply_affine(pose.grid.affine, np.array(np.nonzero(pose.cavity.data)))
    outward = np.array([0.75, -0.4, 0.53])
    valve = cavity[:, (outward @ cavity).argmax()] + 8 * outward
    return np.clip((_compute_distance_mm(pose.grid, valve) - pose.protocol.void_mm) / 4 + 0.5, 0, 1)
