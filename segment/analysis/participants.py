"""Weights, means, folds and samples in which each participant counts once.

`participant_index` has one entry per row, and numbers the participants from 0 without gaps.
"""

import numpy as np

from segment.image.volume import Array


def encode_values(values: Array) -> Array:
    """Return the index of each value among the sorted distinct values."""
    return np.unique(values, return_inverse=True)[1]


def compute_row_weights(participant_index: Array) -> Array:
    """Compute row weights that sum to 1 for each participant.

    >>> compute_row_weights(np.array([0, 1, 1]))
    array([1. , 0.5, 0.5])
    """
    return 1 / np.bincount(participant_index)[participant_index]


def average_by_group(values: Array, group_index: Array) -> Array:
    """Return the mean of `values`, shaped (row_count, ...), over the rows of each group."""
    counts = np.bincount(group_index)
    sums = [np.bincount(group_index, column) for column in values.reshape(len(values), -1).T]
    return (np.reshape(sums, (-1, len(counts))) / counts).T.reshape(len(counts), *values.shape[1:])


def find_first_rows(participant_index: Array) -> Array:
    """Return the index of each participant's first row."""
    return np.unique(participant_index, return_index=True)[1]


def assign_stratified_folds(
    classes: Array, participant_index: Array, fold_count: int, rng: np.random.Generator
) -> Array:
    """Assign each row to a fold, stratified by class and grouped by participant.

    The permutation test calls this a thousand times, where scikit-learn's StratifiedGroupKFold
    would take longer than the test itself: see `benchmarks/classifier.py libraries`.
    """
    participant_classes = classes[find_first_rows(participant_index)]
    order = np.lexsort((rng.random(len(participant_classes)), participant_classes))
    return (np.argsort(order) % fold_count)[participant_index]


def sample_participants(
    strata: Array, participant_index: Array, max_count: int, rng: np.random.Generator
) -> Array:
    """Draw participants at random, equally many from each stratum until it is exhausted.

    Parameters
    ----------
    strata, participant_index : (row_count,)
    max_count
        The most participants to draw. It is lowered where they have over two rows on average, so
        that the sample has about `2 * max_count` rows at most.
    rng

    Returns
    -------
    (row_count,) of bool
        The rows of the sampled participants.
    """
    participant_count = participant_index.max() + 1
    max_count = min(max_count, 2 * max_count * participant_count // len(participant_index))
    if participant_count <= max_count:
        return np.ones(len(participant_index), dtype=bool)
    participant_strata = strata[find_first_rows(participant_index)]
    rank = np.empty(participant_count)
    for stratum in np.unique(participant_strata):
        in_stratum = participant_strata == stratum
        rank[in_stratum] = rng.permutation(np.count_nonzero(in_stratum))
    return np.isin(participant_index, np.argsort(rank, kind="stable")[:max_count])
