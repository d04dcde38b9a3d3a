"""The paper's classifier as scikit-learn estimators: a transform and a classifier."""

from numbers import Integral
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike
from sklearn.base import BaseEstimator, ClassifierMixin, OneToOneFeatureMixin, TransformerMixin
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_consistent_length, check_is_fitted, validate_data

from segment.analysis.kernel import TrainingSet, compute_typical_se, fit_kernel_classifier
from segment.analysis.participants import encode_values
from segment.errors import InputError
from segment.image.volume import Array
from segment.stats.transforms import get_transform


class ArcsinSqrt(OneToOneFeatureMixin, TransformerMixin, BaseEstimator):
    """Stabilise the counting variance of proportions.

    `method` is "arcsine", the arcsine of the square root, or "sqrt", the paper's plain root.
    Values outside 0 to 1 raise InputError and are never clipped; NaN passes through.

    >>> ArcsinSqrt(method="sqrt").fit_transform([[0.04, 0.25]])
    array([[0.2, 0.5]])
    """

    def __init__(self, method: str = "arcsine") -> None:
        self.method = method

    def fit(self, X: ArrayLike, y: Any = None) -> Self:
        """Validate the proportions and record their columns. There is nothing to fit."""
        get_transform(self.method).values(self._validate(X, reset=True))
        return self

    def transform(self, X: ArrayLike) -> Array:
        return get_transform(self.method).values(self._validate(X))

    def transform_se(self, X: ArrayLike, se: ArrayLike) -> Array:
        """The standard errors of `transform(X)`, from those of `X`."""
        return get_transform(self.method).se(self._validate(X), se)

    def inverse_transform(self, X: ArrayLike) -> Array:
        return get_transform(self.method).inverse(np.asarray(X, dtype=float))

    def _validate(self, X: ArrayLike, reset: bool = False) -> Array:
        return validate_data(self, X, reset=reset, ensure_all_finite="allow-nan")

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.requires_fit = False
        tags.input_tags.allow_nan = True
        tags.input_tags.positive_only = True
        return tags


class NearestNeighbours(ClassifierMixin, BaseEstimator):
    """Classify by the training rows nearby, in a space where distance is Euclidean.

    Whatever is not fixed here is chosen by cross-validation within the training data.

    Parameters
    ----------
    n_neighbors
        Let this many neighbours vote, as in the paper; the probabilities are then fractions of the
        vote. By default every row votes through a Gaussian kernel, and they are calibrated.
    width
        The kernel's width, in units of a row's RMS distance from the centre of its class.
    space
        "plain"; "counting", weighted to equal counting variance; "whitened", by the shrunken
        covariance within classes; or "auto".
    region_sizes
        The size of each feature's region, in any unit. The counting space needs them.
    priors
        "equal", so that a large class does not outvote a small one, or "observed".
    random_state
        Seeds the folds of the search.

    Attributes
    ----------
    classes_, space_, width_
        The classes, and what was chosen.

    >>> rows, labels = [[0.1], [0.2], [0.3], [0.7], [0.8]], list("aaabb")
    >>> NearestNeighbours(n_neighbors=1).fit(rows, labels).predict([[0.6]]).tolist()
    ['b']
    """

    def __init__(
        self,
        n_neighbors: int | None = None,
        *,
        width: float | None = None,
        space: str = "auto",
        region_sizes: ArrayLike | None = None,
        priors: str = "equal",
        random_state: int = 0,
    ) -> None:
        self.n_neighbors = n_neighbors
        self.width = width
        self.space = space
        self.region_sizes = region_sizes
        self.priors = priors
        self.random_state = random_state

    def fit(
        self,
        X: ArrayLike,
        y: ArrayLike,
        groups: ArrayLike | None = None,
        se: ArrayLike | None = None,
    ) -> Self:
        """Fit. The rows of each of `groups` count once; `se` are the standard errors of `X`."""
        rows, labels = validate_data(self, X, y, dtype=np.float64, copy=True)
        check_classification_targets(labels)
        check_consistent_length(rows, groups)
        self.classes_, classes = np.unique(labels, return_inverse=True)
        if len(self.classes_) < 2:
            raise InputError("The labels hold one class only. Classifying needs two or more.")
        self._validate_neighbourhood(len(rows))
        training = TrainingSet(
            rows,
            np.arange(len(rows)) if groups is None else encode_values(np.asarray(groups)),
            compute_typical_se(_broadcast_errors(se, rows)),
            self._get_region_sizes(),
        )
        self.rule_ = fit_kernel_classifier(
            training,
            classes,
            space=self.space,
            width=self.width,
            n_neighbors=self.n_neighbors,
            priors=self.priors,
            seed=self.random_state,
        )
        self.space_, self.width_ = self.rule_.space.name, self.rule_.width
        return self

    def predict_proba(self, X: ArrayLike, se: ArrayLike | None = None) -> Array:
        """Return class probabilities, nearer the priors where `se` exceeds that in training."""
        check_is_fitted(self)
        rows = validate_data(self, X, dtype=np.float64, reset=False)
        return self.rule_.predict_probabilities(rows, _broadcast_errors(se, rows))

    def predict(self, X: ArrayLike, se: ArrayLike | None = None) -> Array:
        class_index = self.predict_proba(X, se).argmax(axis=1)
        return self.classes_[class_index]

    def _validate_neighbourhood(self, row_count: int) -> None:
        k = self.n_neighbors
        if k is not None and self.width is not None:
            raise InputError("Give n_neighbors or width, not both.")
        if k is not None and not (isinstance(k, Integral) and 1 <= k <= row_count):
            raise InputError(f"n_neighbors is {k!r}. Give an integer from 1 to {row_count}.")
        if self.width is not None and not self.width > 0:
            raise InputError(f"width is {self.width!r}. Give a number above 0.")

    def _get_region_sizes(self) -> Array | None:
        if self.region_sizes is None:
            return None
        sizes = np.asarray(self.region_sizes, dtype=float)
        if sizes.shape != (self.n_features_in_,) or not np.all(sizes > 0):
            raise InputError(f"region_sizes must be {self.n_features_in_} numbers above 0.")
        return sizes


def _broadcast_errors(se: ArrayLike | None, rows: Array) -> Array:
    return np.broadcast_to(np.asarray(np.nan if se is None else se, dtype=float), rows.shape)
