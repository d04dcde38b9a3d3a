"""The kernel nearest-neighbour classifier on arrays, and its hyperparameter search."""

from collections.abc import Iterator, Sequence

import numpy as np
from msgspec import Struct

from segment.analysis.calibration import fit_calibration, softmax
from segment.analysis.participants import (
    assign_stratified_folds,
    compute_row_weights,
    encode_values,
    sample_participants,
)
from segment.errors import InputError
from segment.image.volume import Array

SPACES = ("plain", "counting", "whitened")
PRIORS = ("equal", "observed")
# The shrinkage of the within-class covariance towards its diagonal.
SHRINKAGES = (0.05, 0.3, 0.7)
# In units of the RMS distance from a row to its class mean. The widest kernel approximates a
# linear discriminant, and the narrowest the single nearest neighbour.
WIDTHS = (3.0, 0.8, 0.4, 0.2, 0.1)
# The one-standard-error rule: the widest kernel is kept unless another has a log loss that is
# lower by this many standard errors.
MARGIN_SE = 1.0
SEARCH_FOLD_COUNT = 5
MAX_SEARCH_PARTICIPANTS = 2000  # the search is quadratic, and its choice has converged by here
# Prediction is linear in the neighbours kept. `benchmarks/classifier.py large` gives the AUC lost.
MAX_NEIGHBOUR_PARTICIPANTS = 5000
BLOCK_PAIR_COUNT = 60_000  # distances computed at once: they fit a 1 MB processor cache
MIN_EXPONENT = -60.0  # a class with no neighbour in range keeps a finite score


class Space(Struct, frozen=True):
    """A linear transform of the features, after which distance is Euclidean."""

    name: str  # one of SPACES
    shrinkage: float = 0.0


class Sample(Struct, frozen=True, eq=False):
    """Labelled rows. Classes are numbered from 0, and each participant's weights sum to 1."""

    rows: Array  # (row_count, feature_count)
    classes: Array
    weights: Array

    def select_rows(self, selection: Array) -> Sample:
        return Sample(self.rows[selection], self.classes[selection], self.weights[selection])

    def compute_class_weights(self) -> Array:
        """Return weights shaped (class_count, row_count) that sum to 1 within each class."""
        class_sizes = np.bincount(self.classes, self.weights)[:, None]
        return (np.arange(len(class_sizes))[:, None] == self.classes) * self.weights / class_sizes

    def compute_class_means(self) -> Array:
        return self.compute_class_weights() @ self.rows

    def compute_within_covariance(self) -> Array:
        """Pool the within-class covariance; it is positive for a feature that differs by class."""
        means = self.compute_class_means()
        residuals = self.rows - means[self.classes]
        floor = np.diag(1e-6 * (means.max(axis=0) - means.min(axis=0)) ** 2)
        return (residuals.T * self.weights) @ residuals / self.weights.sum() + floor


class TrainingSet(Struct, frozen=True, eq=False):
    """What `fit_kernel_classifier` needs besides the labels."""

    rows: Array  # (row_count, feature_count)
    participant_index: Array  # numbered from 0 without gaps
    typical_se: Array  # (feature_count,), from `compute_typical_se`
    region_sizes: Array | None  # (feature_count,), in any unit


class KernelClassifier(Struct, frozen=True, eq=False):
    """A fitted classifier. It has either a kernel `width` or a number of neighbours."""

    training: Sample
    space: Space
    metric: Array  # (feature_count, feature_count): the transform of `space`
    width: float | None
    n_neighbors: int | None
    slope: float
    offsets: Array
    priors: Array
    typical_se: Array  # each feature's median standard error in training; 0 if none was given

    def predict_probabilities(self, rows: Array, se: Array | None = None) -> Array:
        """Return probabilities shaped (row_count, class_count).

        They are shrunk towards the priors where the standard errors `se` exceed `typical_se`.
        """
        class_weights = self.training.compute_class_weights()
        scores = _compute_scores(
            rows,
            self.training.rows,
            class_weights,
            self.metric[None],
            [self.width],
            self.n_neighbors,
        )
        log_odds = self.slope * scores[0].T + self.offsets
        if se is not None and (excess := np.fmax(se**2 - self.typical_se**2, 0)).any():
            log_odds /= 1 + self._compute_relative_variance(excess)[:, None]
        return softmax(log_odds + np.log(self.priors), axis=1)

    def _compute_relative_variance(self, variances: Array) -> Array:
        """Project `variances` on the discriminant axes, relative to the within-class variance.

        Noise that multiplies this variance by 1 + v divides the log odds of Gaussian classes by
        1 + v. Typical errors are already in the training rows, and so in the calibration.
        """
        means = self.training.compute_class_means()
        axes = (means - means.mean(axis=0)) @ self.metric @ self.metric.T
        within_variance = (axes @ self.training.compute_within_covariance() * axes).sum()
        return variances @ (axes**2).sum(axis=0) / (within_variance or 1)


def fit_kernel_classifier(
    training: TrainingSet,
    classes: Array,
    *,
    space: str = "auto",
    width: float | None = None,
    n_neighbors: int | None = None,
    priors: str = "equal",
    seed: int = 0,
) -> KernelClassifier:
    """Choose the open hyperparameters by cross-validation within these rows, and calibrate.

    Parameters
    ----------
    training
        The metric and the priors use all of its rows. The neighbours are `select_neighbours`.
    classes : (row_count,)
        Numbered from 0 without gaps.
    space, width, n_neighbors, priors, seed
        As in `NearestNeighbours`.
    """
    rows, participant_index = training.rows, training.participant_index
    region_sizes = training.region_sizes
    if priors not in PRIORS:
        raise InputError(f"priors is {priors!r}. Choose from {', '.join(PRIORS)}.")
    spaces = _list_spaces(space, region_sizes)
    widths: Sequence[float | None] = [width] if width or n_neighbors else WIDTHS
    sample = Sample(rows, classes, compute_row_weights(participant_index))
    class_sizes = np.bincount(classes, sample.weights)

    best, slope, offsets = 0, 1.0, np.zeros(len(class_sizes))
    if class_sizes.min() > 1.5:  # cross-validation needs two participants in each class
        splits = split_search_folds(classes, participant_index, seed)
        scores = np.concatenate(
            [
                _score_candidates(
                    sample.select_rows(train), rows[test], spaces, widths, n_neighbors, region_sizes
                )
                for train, test in splits
            ],
            axis=2,
        )
        tested = np.concatenate([test for _, test in splits])
        calibration = fit_calibration(scores, classes[tested], sample.weights[tested])
        best = _choose_candidate(calibration.loss, sample.weights[tested], len(widths))
        if n_neighbors is None:
            slope, offsets = float(calibration.slope[best]), calibration.offsets[best]

    best_space = spaces[best // len(widths)]
    prior_sizes = class_sizes if priors == "observed" else np.ones_like(class_sizes)
    neighbours = select_neighbours(classes, participant_index, seed)
    return KernelClassifier(
        training=sample if n_neighbors else sample.select_rows(neighbours),
        space=best_space,
        metric=compute_metrics([best_space], sample.compute_within_covariance(), region_sizes)[0],
        width=widths[best % len(widths)],
        n_neighbors=n_neighbors,
        slope=slope,
        offsets=offsets,
        priors=prior_sizes / prior_sizes.sum(),
        typical_se=training.typical_se,
    )


def select_neighbours(classes: Array, participant_index: Array, seed: int) -> Array:
    """Return which rows a kernel classifier keeps: all, or a sample from each class if many."""
    rng = np.random.default_rng([seed, 3])
    return sample_participants(classes, participant_index, MAX_NEIGHBOUR_PARTICIPANTS, rng)


def compute_typical_se(se: Array) -> Array:
    """Return the median of each column of `se`, ignoring NaN; 0 for a column of NaN."""
    return np.ma.median(np.ma.masked_invalid(se), axis=0).filled(0)


def split_search_folds(
    classes: Array, participant_index: Array, seed: int
) -> list[tuple[Array, Array]]:
    """Return the indices of the training and test rows of each fold of the search."""
    rng = np.random.default_rng(seed)
    sampled = np.flatnonzero(
        sample_participants(classes, participant_index, MAX_SEARCH_PARTICIPANTS, rng)
    )
    folds = assign_stratified_folds(
        classes[sampled], encode_values(participant_index[sampled]), SEARCH_FOLD_COUNT, rng
    )
    return [(sampled[folds != fold], sampled[folds == fold]) for fold in range(folds.max() + 1)]


def compute_metrics(spaces: Sequence[Space], within: Array, region_sizes: Array | None) -> Array:
    """Compute each space's transform, scaled so that the within-class variances sum to 1.

    Parameters
    ----------
    spaces
    within : (feature_count, feature_count)
        The pooled within-class covariance.
    region_sizes : (feature_count,), optional
        Required by the counting space: a transformed proportion of N voxels has variance 1 / 4N.

    Returns
    -------
    (space_count, feature_count, feature_count)
        Matrices that multiply rows from the right.
    """
    variance, identity = within.diagonal(), np.eye(len(within))
    diagonal = identity * np.where(variance > 1e-20 * variance.max(), variance, 1)
    covariances = np.empty((len(spaces), *within.shape))
    for index, space in enumerate(spaces):
        if space.name == "whitened":
            covariances[index] = within + space.shrinkage * (diagonal - within)
        elif space.name == "counting" and region_sizes is not None:
            covariances[index] = identity / region_sizes
        else:
            covariances[index] = identity
    metrics = np.linalg.inv(np.linalg.cholesky(covariances, upper=True))
    total_variance = (within @ metrics * metrics).sum(axis=(1, 2), keepdims=True)
    return metrics / np.sqrt(np.where(total_variance > 0, total_variance, 1))


def iterate_similarities(rows: Array, reference: Array, metrics: Array) -> Iterator[Array]:
    """Yield minus half the squared distances, plus a constant for each row, in blocks of rows.

    Each block is shaped (metric_count, block_row_count, reference_row_count).
    """
    metric_count, feature_count, _ = metrics.shape
    left = np.ones((metric_count, len(rows), feature_count + 1))
    right = np.empty((metric_count, feature_count + 1, len(reference)))
    origin = reference[0]  # any nearby origin avoids cancellation
    np.matmul(rows - origin, metrics, out=left[:, :, :-1])
    projected = np.matmul(metrics.transpose(0, 2, 1), (reference - origin).T, out=right[:, :-1])
    right[:, -1] = -0.5 * np.einsum("mfr,mfr->mr", projected, projected)
    step = max(BLOCK_PAIR_COUNT // (metric_count * len(reference)), 16)
    for start in range(0, len(rows), step):
        yield left[:, start : start + step] @ right


def _list_spaces(name: str, region_sizes: Array | None) -> list[Space]:
    if name not in ("auto", *SPACES):
        raise InputError(f"space is {name!r}. Choose from auto, {', '.join(SPACES)}.")
    if name == "counting" and region_sizes is None:
        raise InputError("space='counting' needs region_sizes. Give them, or choose another space.")
    spaces = [Space("plain"), *(Space("whitened", shrinkage) for shrinkage in SHRINKAGES)]
    if region_sizes is not None:
        spaces.append(Space("counting"))
    return [space for space in spaces if name in ("auto", space.name)]


def _compute_scores(
    rows: Array,
    reference: Array,
    class_weights: Array,
    metrics: Array,
    widths: Sequence[float | None],
    n_neighbors: int | None,
) -> Array:
    """Return log kernel densities, shaped (metric_count * width_count, class, row)."""
    densities = []
    for similarities in iterate_similarities(rows, reference, metrics):
        if n_neighbors:
            rank = -min(n_neighbors, len(reference))
            threshold = np.partition(similarities, rank, axis=2)[:, :, rank, None]
            densities.append(((similarities >= threshold) @ class_weights.T)[:, None])
            continue
        similarities -= similarities.max(axis=2, keepdims=True)
        exponents = similarities.astype(np.float32)  # without AVX-512, float64 exp is slow
        kernel = np.empty_like(exponents)
        block = np.empty((len(metrics), len(widths), kernel.shape[1], len(class_weights)))
        for index, width in enumerate(widths):
            np.divide(exponents, (width or 1) ** 2, out=kernel)
            np.exp(kernel.clip(MIN_EXPONENT, 0, out=kernel), out=kernel)
            block[:, index] = kernel @ class_weights.T
        densities.append(block)
    density = np.concatenate(densities, axis=2).reshape(-1, len(rows), len(class_weights))
    return np.log(np.maximum(density.transpose(0, 2, 1), np.exp(MIN_EXPONENT), order="C"))


def _score_candidates(
    training: Sample,
    rows: Array,
    spaces: Sequence[Space],
    widths: Sequence[float | None],
    n_neighbors: int | None,
    region_sizes: Array | None,
) -> Array:
    metrics = compute_metrics(spaces, training.compute_within_covariance(), region_sizes)
    class_weights = training.compute_class_weights()
    scores = _compute_scores(rows, training.rows, class_weights, metrics, widths, n_neighbors)
    if n_neighbors:  # a class without a vote gets half of one
        return np.log(np.exp(scores) + 0.5 / len(training.rows))
    return scores


def _choose_candidate(loss: Array, weights: Array, width_count: int) -> int:
    """Return the best space at the widest kernel, unless another candidate is clearly better."""
    total = loss.sum(axis=1)
    widest = width_count * int(total[::width_count].argmin())
    best = int(total.argmin())
    gain = (loss[widest] - loss[best]) / weights
    variance = weights @ (gain - weights @ gain / weights.sum()) ** 2
    return best if total[widest] - total[best] > MARGIN_SE * np.sqrt(variance) else widest
