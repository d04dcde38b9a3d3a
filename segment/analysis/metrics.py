"""Performance of held-out probabilities. Arrays have a row per participant, a column per class."""

import msgspec
import numpy as np
lazy from scipy import optimize
lazy from sklearn import metrics

from segment.image.volume import Array

Z_95 = 1.959963984540054
# In cross-validation each participant also trains the classifiers that test the others. That
# doubles the variance of the AUC under the null hypothesis, and adds less when there is an effect.
CROSS_VALIDATION_VARIANCE = 2.0
CALIBRATION_BIN_COUNT = 10
ROC_POINT_COUNT = 500  # more would not be visible in a plot


class Roc(msgspec.Struct, frozen=True, eq=False):
    """The ROC curve of one class against the rest."""

    auc: float
    false_positive_rate: Array
    true_positive_rate: Array


class Reliability(msgspec.Struct, frozen=True, eq=False):
    """The frequency of one class, in bins of its predicted probability."""

    predicted: Array
    observed: Array
    people: Array


def compute_auc(classes: Array, probabilities: Array) -> float:
    """Return the mean one-against-rest AUC, as scikit-learn does, for the permutation loop.

    >>> p = np.array([0.1, 0.6, 0.4, 0.9])
    >>> compute_auc(np.array([0, 0, 1, 1]), np.column_stack([1 - p, p]))
    0.75
    """
    placements = (
        _compute_placements(classes == k, p)[classes == k] for k, p in enumerate(probabilities.T)
    )
    return float(np.mean([values.mean() for values in placements]))


def compute_auc_interval(classes: Array, probabilities: Array) -> tuple[float, float]:
    """Return Newcombe's 95% score interval, which has a width even at an AUC of 1."""
    auc, count = compute_auc(classes, probabilities), len(classes)
    sizes = np.bincount(classes)
    per_pair = CROSS_VALIDATION_VARIANCE * np.mean(1 / (sizes * (count - sizes)))
    per_pair /= len(sizes) / 2  # the number of curves in the mean: two classes have the same one

    def compute_excess(a: float) -> float:
        pairs = 1 + (count / 2 - 1) * ((1 - a) / (2 - a) + a / (1 + a))
        return abs(auc - a) - Z_95 * np.sqrt(a * (1 - a) * pairs * per_pair)

    interior = min(max(auc, 1e-12), 1 - 1e-12)
    return (
        float(optimize.brentq(compute_excess, 0, interior)) if auc > 0 else 0.0,
        float(optimize.brentq(compute_excess, interior, 1)) if auc < 1 else 1.0,
    )


def compute_auc_gain_interval(classes: Array, first: Array, second: Array) -> tuple[float, float]:
    """Return DeLong's paired 95% interval for the AUC of `first` minus that of `second`."""
    influence = np.zeros(len(classes))
    for k, (a, b) in enumerate(zip(first.T, second.T, strict=True)):
        in_class = classes == k
        gain = _compute_placements(in_class, a) - _compute_placements(in_class, b)
        sizes = np.where(in_class, in_class.sum(), (~in_class).sum())
        influence += (gain - gain[in_class].mean()) / sizes
    half_width = Z_95 * np.sqrt(CROSS_VALIDATION_VARIANCE * (influence**2).sum()) / first.shape[1]
    difference = compute_auc(classes, first) - compute_auc(classes, second)
    return float(difference - half_width), float(difference + half_width)


def compute_roc(in_class: Array, p: Array) -> Roc:
    """Return at most ROC_POINT_COUNT points of the curve, and the area under all of them."""
    false, true, _ = metrics.roc_curve(in_class, p)
    kept = np.unique(np.linspace(0, len(true) - 1, ROC_POINT_COUNT).round().astype(int))
    return Roc(float(metrics.auc(false, true)), false[kept], true[kept])


def compute_reliability(in_class: Array, p: Array, weights: Array) -> Reliability:
    """Return a reliability curve. scikit-learn's `calibration_curve` takes no weights."""
    bins = np.minimum(p * CALIBRATION_BIN_COUNT, CALIBRATION_BIN_COUNT - 1).astype(int)
    bins = np.unique(bins, return_inverse=True)[1]
    total = np.bincount(bins, weights)
    predicted, observed = (np.bincount(bins, weights * values) / total for values in (p, in_class))
    return Reliability(predicted, observed, np.bincount(bins))


def _compute_placements(in_class: Array, p: Array) -> Array:
    """Return, for each participant, the fraction of the other side that is ranked correctly."""
    placements = np.empty(len(p))
    for side, sign in ((in_class, 1), (~in_class, -1)):
        others, scores = np.sort(sign * p[~side]), sign * p[side]
        below = np.searchsorted(others, scores, "left") + np.searchsorted(others, scores, "right")
        placements[side] = below / (2 * len(others))
    return placements
