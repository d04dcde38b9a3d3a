"""The bundled multilayer perceptrons, evaluated with numpy."""

from dataclasses import dataclass
from functools import cache

import numpy as np

from segment.image.volume import Array
from segment.resources import DATA_DIRECTORY
from segment.threads import map_in_threads

CHUNK_SAMPLES = 1024  # whose activations fit in a core's cache


@dataclass(frozen=True, eq=False)
class Perceptron:
    """A perceptron with ReLU hidden layers. The last column of each layer is its bias."""

    layers: tuple[Array, ...]

    def __call__(self, features: Array) -> Array:
        """Map (input_count, sample_count) features to (output_count, sample_count) outputs."""
        starts = range(0, features.shape[1], CHUNK_SAMPLES)
        chunks = [features[:, start : start + CHUNK_SAMPLES] for start in starts]
        return np.hstack(map_in_threads(self._evaluate, chunks))

    def _evaluate(self, features: Array) -> Array:
        for depth, layer in enumerate(self.layers, 1):
            features = layer[:, :-1] @ features
            features += layer[:, -1:]
            if depth < len(self.layers):
                np.maximum(features, 0, out=features)
        return features


@cache
def load_perceptron(name: str) -> Perceptron:
    """Load the bundled file `name`.npz."""
    with np.load(DATA_DIRECTORY / f"{name}.npz") as arrays:
        return Perceptron(tuple(arrays[key].astype(np.float32) for key in arrays.files))
