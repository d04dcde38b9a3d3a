"""Fit the perceptrons that move the atlas's mesh to the inner table of the skull."""

from collections.abc import Iterable
from itertools import pairwise
from pathlib import Path

import numpy as np
import torch

from segment.image.volume import Array, Volume, build_rotation, build_translation
from segment.registration.intensity import summarise_intensities
from segment.registration.search import register_head
from segment.segmentation.surface import (
    MAX_OFFSET_MM,
    RAY_MM,
    average_neighbours,
    cast_rays,
    sample_rays,
)
from training.heads import Example

VERTICES_PER_DRAW = 1300
CONTRAST_FEATURES = slice(-4, -1)
WIDTHS = (128, 64, 32, 2)  # the outputs are the step and the logarithm of its error
STEP_COUNT = 16_000
BATCH_SIZE = 1024
LEARNING_RATE = 4e-3
WEIGHT_DECAY = 0.03
# SDs of the noise on all features, and on those of the contrast, which would identify each head.
FEATURE_NOISE, CONTRAST_NOISE = 0.015, 0.04
type Samples = tuple[Array, Array]  # features and targets, with one row per sample


def fit_surface_model(
    examples: Iterable[Example], contrast: str, output_path: Path, step_count: int = STEP_COUNT
) -> None:
    """Fit the perceptron of one contrast, and store its layers."""
    rng, samples = np.random.default_rng(6), list[Samples]()
    for example in examples:
        image = example.images[contrast]
        atlas_to_scan = register_head(image.downsample(2), contrast=contrast).atlas_to_scan
        for variant, jitter in [
            *((v, 0.3) for v in [*_coarsen_image(image, rng), image]),
            (image, 1),
        ]:
            perturbed = atlas_to_scan @ _draw_perturbation(jitter, rng)
            samples += _extract_samples(example, variant, perturbed, rng)
    features, targets = (
        torch.from_numpy(np.concatenate(part)) for part in zip(*samples, strict=True)
    )
    np.savez_compressed(output_path, *_fit_layers(features, targets, step_count))


def _coarsen_image(image: Volume, rng: np.random.Generator) -> list[Volume]:
    """Average a fine scan to 2 mm and to thick slices, so that voxel size cannot move the edge."""
    if image.spacing_mm.max() > 1.3:
        return []
    slices = np.roll([1, 1, rng.choice([2, 3, 3, 4])], rng.integers(3))
    return [image.average_blocks(factors) for factors in (np.full(3, 2), slices)]


def _draw_perturbation(size: float, rng: np.random.Generator) -> Array:
    stretch = np.diag([*(1 + size * rng.normal(0, 0.015, 3)), 1])
    translation = build_translation(size * rng.normal(0, 1, 3))
    return translation @ build_rotation(size * rng.normal(0, 1.2, 3)) @ stretch


def _draw_mesh_noise(vertex_count: int, smoothing_steps: int, rng: np.random.Generator) -> Array:
    noise = rng.standard_normal(vertex_count, np.float32)
    for _ in range(smoothing_steps):
        noise = average_neighbours(noise)
    return noise / noise.std()


def _extract_samples(
    example: Example, image: Volume, atlas_to_scan: Array, rng: np.random.Generator
) -> list[Samples]:
    """Extract features at the atlas's surface, and at surfaces ever nearer the true one."""
    inside = sample_rays(
        example.icv_fraction.with_data(example.icv_fraction.data / np.float32(255)), atlas_to_scan
    )
    exits = (inside[:, :-1] >= 0.5) & (inside[:, 1:] < 0.5)
    step = np.where(exits, np.abs(RAY_MM[:-1] + 0.5), np.inf).argmin(axis=1)
    before, after = (inside[np.arange(len(step)), step + i] for i in (0, 1))
    true_mm = RAY_MM[step] + (before - 0.5) / np.maximum(before - after, 1e-3)
    is_valid, count = exits.any(axis=1) & (np.abs(true_mm) < MAX_OFFSET_MM), len(true_mm)
    smooth_mm = average_neighbours(average_neighbours(np.where(is_valid, true_mm, 0)))
    rays = cast_rays(
        image, atlas_to_scan, summarise_intensities(image.downsample(2), atlas_to_scan)
    )
    # Real intensities differ from simulated ones: vary each ray's gamma, gain and gradient.
    rays.values[:] **= np.exp(rng.normal(0, 0.1))
    rays.values[:] *= np.exp(0.04 * _draw_mesh_noise(count, 30, rng))[:, None]
    rays.values[:] *= np.exp(
        np.outer(_draw_mesh_noise(count, 30, rng) + rng.normal(), RAY_MM / 400)
    )
    samples = []
    for progress, error_mm in ((rng.uniform(0, 0.6), 1.5), (1, 1.2), (1, 0.4)):
        offsets = progress * smooth_mm + error_mm * (
            _draw_mesh_noise(count, 15, rng) + rng.normal(0, 0.6)
        )
        vertices = rng.choice(np.flatnonzero(is_valid & rays.vertex_in_fov), VERTICES_PER_DRAW)
        features = rays.extract_features(offsets.astype(np.float32))[:, vertices].T
        samples.append(
            (features.astype(np.float16), (true_mm - offsets)[vertices].astype(np.float32))
        )
    return samples


def _fit_layers(features: torch.Tensor, targets: torch.Tensor, step_count: int) -> list[Array]:
    """Maximise a Laplace likelihood. Each layer's last column is its bias."""
    torch.manual_seed(0)
    mean, sd = features[::7].float().mean(0), features[::7].float().std(0) + 0.02
    layers = torch.nn.ModuleList(torch.nn.Linear(*pair) for pair in pairwise((len(mean), *WIDTHS)))
    layers[-1].weight.data *= 0.1
    optimiser = torch.optim.AdamW(
        layers.parameters(), LEARNING_RATE, weight_decay=WEIGHT_DECAY, fused=True
    )
    schedule = torch.optim.lr_scheduler.OneCycleLR(
        optimiser, LEARNING_RATE, step_count, pct_start=0.1
    )
    for _ in range(step_count):
        batch = torch.randint(len(targets), (BATCH_SIZE,))
        values = features[batch].float()
        values += FEATURE_NOISE * torch.randn(BATCH_SIZE, 1) * torch.randn(values.shape[1])
        values[:, CONTRAST_FEATURES] += CONTRAST_NOISE * torch.randn(BATCH_SIZE, 3)
        values = (values - mean) / sd
        for layer in layers[:-1]:
            values = torch.relu(layer(values))
        step_mm, log_error = layers[-1](values).T
        optimiser.zero_grad()
        ((step_mm - targets[batch]).abs() * torch.exp(-log_error) + log_error).mean().backward()
        torch.nn.utils.clip_grad_norm_(layers.parameters(), 1)
        optimiser.step()
        schedule.step()
    layers[0].weight.data /= sd
    layers[0].bias.data -= layers[0].weight.data @ mean
    return [torch.column_stack([a.weight, a.bias]).detach().half().numpy() for a in layers]
