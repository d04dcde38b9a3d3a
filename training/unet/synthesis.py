"""A random scan of a phantom, prepared as `segment.segmentation.priors` prepares a real one.

The literals are the limits of random draws, set wider than clinical protocols vary.
"""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from segment.image.kernels import build_box_weights, build_cubic_weights, build_gaussian_weights
from segment.segmentation import encoding
from training.unet.materials import Contrast, M, draw_contrast
from training.unet.model import split_into_cells
from training.unet.phantom import Phantom
from training.unet.sampler import Sampler, apply_separable

CLASS_MATERIALS = [M.OUTER_CSF, M.CEREBRAL_CORTEX, M.CEREBRAL_WHITE_MATTER, M.DURA, M.LESION]
CONTRAST_ERRORS = (0.07, 0.09, 0.13)  # SD of each code: 0.035 of CSF in T1, 3% of GM, 4% of WM
EXCHANGE_SIGMA_MM = 4.0  # over which tissue that a voxelised mask loses is counted inside it


@dataclass(frozen=True)
class Example:
    """Inputs and targets on the grid of 2 mm cells. Channels are the last axes."""

    relative: Tensor  # of the cell's 8 voxels: intensity over its local mean
    mask: Tensor
    contrast: Tensor  # the tissues' relative intensities, as `encoding.encode_contrast` gives them
    measured_contrast: Tensor  # the same, with the error of a first pass
    positions: Tensor  # at 4 mm: atlas coordinates, with the error of a registration
    fractions: Tensor  # (class, voxel of the cell), weighted by the mask
    structures: Tensor
    regions: Tensor


def synthesise_example(phantom: Phantom, sampler: Sampler) -> Example:
    """Acquire the phantom under a random protocol, mask it, and interpolate it to 1 mm."""
    axes = [_Axis(n, *drawn) for n, drawn in zip(sampler.shape, _draw_grid(sampler), strict=True)]

    def apply(volume: Tensor, matrices: list[np.ndarray]) -> Tensor:
        return apply_separable(volume, [sampler.to_tensor(matrix) for matrix in matrices])

    contrast = draw_contrast(sampler.rng, phantom.has_uniform_tissues)
    profiles = [axis.build_profile() for axis in axes]
    image = apply(sampler.to_tensor(contrast.intensities)[phantom.materials.int()], profiles)
    coarse_profiles = [profile[:, ::2] + profile[:, 1::2] for profile in profiles]
    texture, field = apply(_draw_variations(phantom, contrast, sampler), coarse_profiles)
    gamma = float(np.exp(sampler.rng.normal(0, 0.1) * sampler.draw_event(0.3)))
    image = _add_noise((image + texture) * field.exp(), sampler) ** gamma

    fractions = phantom.fractions.permute(3, 0, 1, 2)
    inside = fractions.sum(0)
    mask = apply(inside, [axis.build_average() for axis in axes])
    mask = (mask + 1e-3 * sampler.draw_noise(*mask.shape) > 0.5).float()
    weights = apply(mask, [axis.build_average().T * axis.spacing_mm for axis in axes])
    image, mask = apply(torch.stack([image * mask, mask]), [a.build_cubic() for a in axes])
    image, mask = image.clamp(min=0), mask.clamp(0, 1)

    def smooth(volume: Tensor, sigma_mm: float) -> Tensor:
        matrices = [build_gaussian_weights(np.arange(n), n, sigma_mm) for n in sampler.shape]
        return apply(volume, matrices)

    total, count = smooth(torch.stack([image, mask]), encoding.REFERENCE_SIGMA_MM)
    relative = (image * count / (total + 1e-12)).clamp(0, encoding.MAX_RELATIVE_INTENSITY)
    # A mask of whole voxels loses some tissue and takes in as much from outside. That part is
    # given the lost tissue, so that sums over the mask are unbiased.
    lost = smooth(fractions * (1.001 - weights), EXCHANGE_SIGMA_MM).clamp(min=0) + 1e-12
    fractions = weights * (fractions + (1 - inside) * lost / lost.sum(0))
    ratios = sampler.to_tensor(contrast.intensities[CLASS_MATERIALS] ** gamma)
    wm_mean = (relative.sum() + 1) / (fractions.sum((1, 2, 3)) @ ratios + 1)
    relative, mask = _split_channels(torch.stack([relative, mask])).unbind(-2)
    codes = torch.stack(encoding.encode_contrast(ratios[0], ratios[1], wm_mean))
    errors = sampler.rng.normal(0, CONTRAST_ERRORS) * (1 + 2 * sampler.draw_event(0.15))
    return Example(
        relative=relative,
        mask=mask,
        contrast=codes,
        measured_contrast=codes + sampler.to_tensor(errors),
        positions=_draw_positions(phantom, sampler),
        fractions=_split_channels(fractions),
        structures=phantom.structures,
        regions=phantom.regions,
    )


@dataclass(frozen=True)
class _Axis:
    """One axis of an acquisition, over `length` voxels of 1 mm."""

    length: int
    spacing_mm: float
    offset_mm: float
    profile: str
    parameter: float  # from 0 to 1: the slice gap, the k-space window or the blur

    @property
    def centres_mm(self) -> np.ndarray:
        return np.arange(self.spacing_mm / 2 - self.offset_mm, self.length, self.spacing_mm)

    def build_profile(self) -> np.ndarray:
        """Build the point-spread function, from samples at 0.5 mm."""
        positions, length, width = 2 * self.centres_mm - 0.5, 2 * self.length, 2 * self.spacing_mm
        if self.profile == "box":
            return build_box_weights(positions, length, width * (1 - self.parameter / 2))
        if self.profile == "gaussian":
            return build_gaussian_weights(positions, length, width * (0.3 + 0.3 * self.parameter))
        distance = (positions[:, None] - np.arange(length)) / width
        side_lobes = self.parameter / 4 * (np.sinc(distance - 1) + np.sinc(distance + 1))
        return ((1 - self.parameter / 2) * np.sinc(distance) + side_lobes) / width

    def build_average(self) -> np.ndarray:
        return build_box_weights(self.centres_mm - 0.5, self.length, self.spacing_mm)

    def build_cubic(self) -> np.ndarray:
        positions = (np.arange(self.length) + 0.5 - self.centres_mm[0]) / self.spacing_mm
        return build_cubic_weights(positions, len(self.centres_mm), max(1, 1 / self.spacing_mm))


def _draw_grid(sampler: Sampler) -> list[tuple[float, float, str, float]]:
    rng, kind = sampler.rng, sampler.rng.random()
    spacing_mm = np.ones(3) if sampler.draw_event(0.45) else rng.uniform(0.8, 1.25, 3)
    profile = rng.choice(["sinc", "box", "gaussian"], p=[0.5, 0.25, 0.25])
    profiles, parameters = [profile] * 3, np.full(3, max(rng.uniform(-0.4, 1), 0))
    if kind < 0.3:
        axis = rng.choice(3, p=[0.2, 0.15, 0.65])
        spacing_mm[axis] = rng.choice([3, rng.uniform(1.5, 5), rng.uniform(3, 8)])
        profiles[axis] = rng.choice(["box", "gaussian"], p=[0.7, 0.3])
        parameters[axis] = max(rng.uniform(-1, 1), 0)
    elif kind < 0.53:
        spacing_mm[:] = 2 if sampler.draw_event(0.55) else rng.uniform(1.3, 3.2)
        if sampler.draw_event(0.25):  # resampled from 1 mm without averaging
            profiles, parameters = ["box"] * 3, np.full(3, rng.uniform(0.6, 1))
    is_whole = spacing_mm % 1 == 0  # such voxels share their faces with the 1 mm grid
    offsets_mm = np.where(is_whole, rng.integers(8, size=3), rng.uniform(0, 8, 3)) % spacing_mm
    return list(zip(spacing_mm, offsets_mm, profiles, parameters, strict=True))


def _draw_variations(phantom: Phantom, contrast: Contrast, sampler: Sampler) -> Tensor:
    """Draw the intensity variation within each tissue, and the logarithm of the bias field."""
    uniform, table = sampler.rng.uniform, contrast.intensities
    csf, gm, wm, other, lesion = phantom.fractions.unbind(-1)
    gm_contrast = abs(table[M.CEREBRAL_CORTEX] - 1) + 0.05
    is_t1, strength = contrast.name == "t1", uniform(0.1, 1)
    amplitudes = (
        (csf, uniform(0, 0.09) * table[M.OUTER_CSF] + 0.05 * (contrast.name == "flair")),
        (gm, uniform(0.04, 0.17 if is_t1 else 0.25) * gm_contrast),
        (wm, uniform(0.03, 0.11 if is_t1 else 0.22) * gm_contrast),
        (other, 0.2 * table[M.DURA]),
        (lesion, 0.25 * abs(table[M.LESION] - 1)),
    )
    fields = sum(
        uniform(0.3, 1) * sampler.draw_field(scale_mm, len(amplitudes)) for scale_mm in (2, 7, 16)
    )
    texture = sum(
        strength * amplitude * fraction * field
        for (fraction, amplitude), field in zip(amplitudes, fields, strict=True)
    )
    severity = 1 + sampler.draw_sometimes(0.15, 0, 1.5)
    bias = uniform(0, 0.16) * sampler.draw_field(90) + uniform(0, 0.05) * sampler.draw_field(40)
    return torch.stack([texture, severity * bias])


def _add_noise(image: Tensor, sampler: Sampler) -> Tensor:
    """Add Rician noise, and sometimes the blur of resampling."""
    rng = sampler.rng
    real, imaginary = 0.11 * rng.uniform(0.15, 1) ** 2 * sampler.draw_noise(2, *image.shape)
    image = torch.hypot(image + real, imaginary)
    if sampler.draw_event(0.25):
        sigmas = rng.uniform(0.3, 0.58, 3)
        matrices = [
            sampler.to_tensor(build_gaussian_weights(np.arange(n), n, sigma))
            for n, sigma in zip(image.shape, sigmas, strict=True)
        ]
        image = apply_separable(image, matrices)
    return image


def _draw_positions(phantom: Phantom, sampler: Sampler) -> Tensor:
    error = np.column_stack([sampler.rng.normal(0, 0.02, (3, 3)), sampler.rng.normal(0, 2, 3)])
    affine = sampler.to_tensor((np.eye(3, 4) + error) @ phantom.grid_to_atlas)
    axes = [torch.arange(1.5, n, 4, device=sampler.device) for n in sampler.shape]
    grids = torch.meshgrid(*axes, indexing="ij")
    return affine[:, 3] + sum(grid[..., None] * affine[:, i] for i, grid in enumerate(grids))


def _split_channels(volume: Tensor) -> Tensor:
    """Rearrange (channel, x, y, z) as (x / 2, y / 2, z / 2, channel, 8)."""
    return split_into_cells(volume[..., None]).permute(1, 2, 3, 0, 4)
