"""U-Net inference in numpy, on the cells of the mask alone. `training.unet.model` defines it.

Features are (row, channel). Rows follow the grid's last axis, so a 3 x 3 x 3 convolution gathers
nine neighbours, makes one matrix product, and adds three shifted parts of it.
"""

from dataclasses import dataclass
from functools import cache
from itertools import pairwise

import numpy as np

from segment.image.volume import Array, apply_affine
from segment.resources import DATA_DIRECTORY
from segment.segmentation import classes, encoding
from segment.threads import list_chunks, map_in_threads

CONVOLUTION_VALUES = 1 << 15  # rows x channels, whose gathered neighbours fit in a core's cache
POINTWISE_ROWS = 4096
CORNERS = np.indices((2, 2, 2)).reshape(3, -1)
type Weights = dict[str, Array]


@dataclass(frozen=True, eq=False)
class SparseGrid:
    """The active cells of one level. Each run along the last axis has an inactive row at each end.

    Row 0 is inactive, and stands for every cell that has no row.
    """

    rows: Array  # (x, y, z): the row of each cell
    indices: Array  # (3, row): the cell of each row
    is_active: Array  # (row, 1), as 0 or 1
    neighbours: Array  # (row, 9): the rows around it in the first two axes

    @classmethod
    def from_mask(cls, active: Array) -> SparseGrid:
        padded = np.pad(active, 1)
        stored = padded | np.roll(padded, 1, 2) | np.roll(padded, -1, 2)
        flat = np.flatnonzero(stored)
        flat = np.r_[flat[0], flat]
        rows = np.zeros(padded.shape, np.intp)
        np.put(rows, flat[1:], np.arange(1, len(flat)))
        steps = (np.indices((3, 3)).reshape(2, -1).T - 1) @ rows.strides[:2] // rows.itemsize
        indices = np.array(np.unravel_index(flat, padded.shape)) - 1
        return cls(
            rows=np.ascontiguousarray(rows[1:-1, 1:-1, 1:-1]),
            indices=np.clip(indices, 0, np.array(active.shape)[:, None] - 1),
            is_active=padded.take(flat).astype(np.float32)[:, None],
            neighbours=rows.take(flat[:, None] + steps),
        )

    def get_corner_indices(self, shape: tuple[int, ...]) -> Array:
        """Get (row, 8) flat indices of each row's children, in a grid of `shape`, twice as fine."""
        strides = np.array([shape[1] * shape[2], shape[2], 1])
        return np.add.outer(2 * strides @ self.indices, strides @ CORNERS)


@dataclass(frozen=True, eq=False)
class Prediction:
    """The last axis of each array is the row of a 2 mm cell. Inactive rows are zero."""

    fractions: Array  # (class, 8, row): of each 1 mm voxel
    structure_shares: Array  # (structure, row): of the structure's tissue
    is_right: Array
    is_infratentorial: Array


@cache
def load_weights() -> Weights:
    with np.load(DATA_DIRECTORY / "unet.npz") as stored:
        return {name: stored[name].astype(np.float32) for name in stored.files}


def pool_mask(mask: Array) -> Array:
    """Mark the cubes of 2 x 2 x 2 that hold any of a mask."""
    mask = mask[::2] | mask[1::2]
    mask = mask[:, ::2] | mask[:, 1::2]
    return mask[:, :, ::2] | mask[:, :, 1::2]


def run_unet(
    image: Array, mask: Array, grid_to_atlas: Array, weights: Weights, contrast: Array | None = None
) -> tuple[SparseGrid, Prediction]:
    """Predict tissue fractions at 1 mm and structures at 2 mm.

    Parameters
    ----------
    image : (x, y, z)
        Masked intensity divided by its local mean, at 1 mm. Each side is a multiple of 16.
    mask : (x, y, z)
        The mask, interpolated as the image was.
    grid_to_atlas : (4, 4)
        From voxel indices to the atlas's frame, in mm.
    weights
        From `load_weights`.
    contrast : (1, 3), optional
        The codes of `encoding.encode_contrast`. By default they are estimated.
    """
    active, grids = mask > encoding.ACTIVE_MASK, []
    for _ in range(encoding.LEVEL_COUNT):
        active = pool_mask(active)
        grids.append(SparseGrid.from_mask(active))
    layers, voxels = _Layers(weights), grids[0].get_corner_indices(image.shape).T.copy()
    relative, inside = map_in_threads(
        lambda pair: pair[0].take(voxels).clip(0, pair[1]) * grids[0].is_active.T,
        [(image, encoding.MAX_RELATIVE_INTENSITY), (mask, 1)],
    )
    children = [f.rows.take(c.get_corner_indices(f.rows.shape)) for f, c in pairwise(grids)]
    if contrast is None:
        contrast = _estimate_contrast(layers, relative, inside, children[0], grids[1])
    inputs, features, hidden_bias = layers.run_stem(relative, inside, contrast, grids[0])
    skips = [layers.run_block("encoder.0", features, grids[0])]
    for level, grid in enumerate(grids[1:], 1):
        features = layers.project(f"down.{level - 1}", skips[-1].take(children[level - 1], axis=0))
        if level == 1:
            positions = apply_affine(grid_to_atlas, (4 * grid.indices + 1.5).astype(np.float32))
            features += layers.run_perceptron("position", _encode_positions(positions))
        skips.append(layers.run_block(f"encoder.{level}", features * grid.is_active, grid))
    features = skips.pop()
    for level in reversed(range(len(skips))):
        grid, coarse = grids[level], features
        parents = grids[level + 1].rows[tuple(grid.indices >> 1)]
        expanded = layers.project(f"up.{level}", coarse).reshape(8 * len(coarse), -1)
        features = expanded.take(8 * parents + [4, 2, 1] @ (grid.indices & 1), axis=0)
        features += skips.pop()
        features *= grid.is_active
        features = layers.run_block(f"decoder.{level}", features, grid)
    context = layers.project("context", coarse) + hidden_bias
    return grids[0], layers.run_heads(features, inputs, context, parents, grids[0])


def _estimate_contrast(
    layers: _Layers, relative: Array, inside: Array, children: Array, grid: SparseGrid
) -> Array:
    cells = np.stack(encoding.compress_intensity(relative.mean(axis=0), inside.mean(axis=0)), -1)
    features = cells.take(children, axis=0).reshape(len(children), -1) * grid.is_active
    features = layers.convolve("contrast.first", features, grid, is_activated=True)
    features = layers.convolve("contrast.second", features, grid)
    totals = [grid.is_active.T @ np.maximum(sign * features, 0) for sign in (1, -1)]
    return layers.run_perceptron("contrast.head", np.hstack(totals) / grid.is_active.sum())


def _encode_positions(positions: Array) -> Array:
    folded = np.vstack([np.abs(positions[0]), positions[1:]])
    waves = [f(folded / mm) for mm in encoding.POSITION_WAVES_MM for f in (np.sin, np.cos)]
    side = np.tanh(positions[0] / encoding.POSITION_WAVES_MM[0])
    return np.vstack([side, folded / encoding.POSITION_SCALE_MM, *waves]).T


def _activate(features: Array) -> Array:
    return np.maximum(features, encoding.LEAKY_SLOPE * features, out=features)


def _apply_softmax(logits: Array, scale: Array) -> Array:
    odds = np.exp(np.maximum(logits - logits.max(axis=0), -30))  # no subnormal numbers
    odds *= scale / odds.sum(axis=0)
    return odds


@dataclass(frozen=True)
class _Layers:
    weights: Weights

    def get_layer(self, name: str) -> tuple[Array, Array]:
        return self.weights[f"{name}.weight"], self.weights[f"{name}.bias"]

    def project(self, name: str, features: Array) -> Array:
        weight, bias = self.get_layer(name)
        features = features.reshape(len(features), -1)
        output = np.empty((len(features), len(weight)), np.float32)

        def multiply(rows: slice) -> None:
            np.matmul(features[rows], weight.T, out=output[rows])
            output[rows] += bias

        map_in_threads(multiply, list_chunks(len(features), POINTWISE_ROWS))
        return output

    def run_perceptron(self, name: str, features: Array) -> Array:
        return self.project(f"{name}.2", _activate(self.project(f"{name}.0", features)))

    def convolve(
        self, name: str, features: Array, grid: SparseGrid, is_activated: bool = False
    ) -> Array:
        weight, bias = self.get_layer(name)
        width = len(weight)
        kernel = weight.reshape(width, 9, 3, -1).transpose(1, 3, 2, 0).reshape(-1, 3 * width)
        output = np.zeros((len(features), width), np.float32)

        def convolve_rows(rows: slice) -> None:
            neighbours = grid.neighbours[rows.start - 1 : rows.stop + 1]
            columns = features.take(neighbours, axis=0, mode="clip").reshape(len(neighbours), -1)
            products, total = columns @ kernel, output[rows]
            np.add(products[:-2, :width], products[1:-1, width:-width], out=total)
            total += products[2:, -width:]
            total += bias
            if is_activated:
                _activate(total)
            total[grid.is_active[rows, 0] == 0] = 0

        chunks = list_chunks(len(features) - 1, CONVOLUTION_VALUES // width, start=1)
        map_in_threads(convolve_rows, chunks)
        return output

    def run_block(self, name: str, features: Array, grid: SparseGrid) -> Array:
        update = self.convolve(f"{name}.0", features, grid, is_activated=True)
        update = self.convolve(f"{name}.1", update, grid)
        update += features
        return update

    def run_stem(
        self, relative: Array, inside: Array, contrast: Array, grid: SparseGrid
    ) -> tuple[Array, Array, Array]:
        """Return the (channel, row) inputs, the first features, and a bias for the last layer."""
        weight, bias = self.get_layer("stem")
        stem_bias, hidden_bias = np.split(
            self.run_perceptron("condition", contrast)[0], [len(bias)]
        )
        inputs = np.empty((weight.shape[1], relative.shape[1]), np.float32)
        features = np.empty((relative.shape[1], len(bias)), np.float32)

        def project_rows(rows: slice) -> None:
            channels = encoding.project_intensity(relative[:, rows], inside[:, rows], contrast[0])
            np.concatenate(channels, out=inputs[:, rows])
            features[rows] = (inputs[:, rows].T @ weight.T + (bias + stem_bias)) * grid.is_active[
                rows
            ]

        map_in_threads(project_rows, list_chunks(len(features), POINTWISE_ROWS))
        return inputs, features, hidden_bias

    def run_heads(
        self, features: Array, inputs: Array, context: Array, parents: Array, grid: SparseGrid
    ) -> Prediction:
        weight, bias = self.get_layer("hidden")
        context = context + bias
        heads = zip(self.get_layer("tissues"), self.get_layer("structures"), strict=True)
        head_weight, head_bias = map(np.concatenate, heads)
        class_count, row_count = len(classes.CLASSES), len(features)
        fractions = np.empty((class_count, 8, row_count), np.float32)
        shares = np.empty((len(classes.STRUCTURES), row_count), np.float32)
        regions = np.empty((2, row_count), bool)

        def predict(rows: slice) -> None:
            hidden = np.vstack([features[rows].T, inputs[:, rows]]).T @ weight.T
            hidden += context.take(parents[rows], axis=0)
            logits = head_weight @ _activate(hidden).T
            logits += head_bias[:, None]
            classifiers = logits[: 10 * class_count].reshape(class_count, 10, -1)
            tissues = classifiers[:, 8:9] * inputs[:8, rows]
            tissues += classifiers[:, 9:] * inputs[8:16, rows]
            tissues += classifiers[:, :8]
            structures, is_active = logits[10 * class_count :], grid.is_active[rows, 0]
            fractions[..., rows] = _apply_softmax(tissues, is_active)
            for part in classes.STRUCTURE_SLICES:
                shares[part, rows] = _apply_softmax(structures[part], is_active)
            regions[:, rows] = structures[-2:] > 0

        map_in_threads(predict, list_chunks(row_count, POINTWISE_ROWS // 2))
        return Prediction(fractions, shares, *regions)
