"""Seeded random numbers, smooth random fields and separable operators on one device."""

import numpy as np
import torch
from torch import Tensor

from segment.image.kernels import build_gaussian_weights


class Sampler:
    """Draws on a 1 mm grid of `shape`. Scalars come from `rng`, and arrays from `generator`."""

    def __init__(self, shape: tuple[int, ...], device: str) -> None:
        self.shape, self.device = shape, device
        self.generator = torch.Generator(device)
        self._interpolators: dict[float, list[Tensor]] = {}
        self._refiners = [self.to_tensor(_build_refiner(n)) for n in shape]
        self.set_seed(0)

    def set_seed(self, *seed: int) -> None:
        self.rng = np.random.default_rng(seed)
        self.generator.manual_seed(int(self.rng.integers(1 << 62)))

    def to_tensor(self, array: np.ndarray, dtype: torch.dtype = torch.float32) -> Tensor:
        tensor = torch.as_tensor(np.ascontiguousarray(array), dtype=dtype)
        if self.device == "cpu":
            return tensor
        return tensor.pin_memory().to(self.device, non_blocking=True)

    def draw_event(self, probability: float) -> bool:
        return bool(self.rng.random() < probability)

    def draw_sometimes(self, probability: float, low: float, high: float) -> float:
        """Draw uniformly from `low` to `high` with this probability, and return 0 otherwise."""
        return self.rng.uniform(low, high) * self.draw_event(probability)

    def draw_noise(self, *shape: int) -> Tensor:
        return torch.randn(shape, generator=self.generator, device=self.device)

    def draw_field(self, scale_mm: float, *leading: int) -> Tensor:
        """Draw Gaussian fields of unit variance, from knots that are `scale_mm` apart."""
        if scale_mm not in self._interpolators:
            self._interpolators[scale_mm] = [
                self.to_tensor(_build_interpolator(n, scale_mm)) for n in self.shape
            ]
        matrices = self._interpolators[scale_mm]
        return apply_separable(self.draw_noise(*leading, *(m.shape[1] for m in matrices)), matrices)

    def refine(self, field: Tensor) -> Tensor:
        """Interpolate linearly from 1 mm to 0.5 mm."""
        return apply_separable(field, self._refiners)


def apply_separable(volume: Tensor, matrices: list[Tensor]) -> Tensor:
    """Multiply each of the last three axes by its (new length, old length) matrix."""
    x, y, z = matrices
    volume = (x @ volume.flatten(-2)).unflatten(-1, volume.shape[-2:])
    return (y @ volume) @ z.T


def _build_interpolator(length: int, scale_mm: float) -> np.ndarray:
    weights = build_gaussian_weights(
        np.arange(length) / scale_mm + 1, int(length / scale_mm) + 4, 0.7
    )
    return weights / np.linalg.norm(weights, axis=1, keepdims=True)


def _build_refiner(length: int) -> np.ndarray:
    positions = np.clip(np.arange(2 * length) / 2 - 0.25, 0, length - 1)
    return np.maximum(1 - np.abs(positions[:, None] - np.arange(length)), 0)
