"""The two papers on plain arrays. Nothing here knows of MRI."""

from segment.stats.comparison import (
    bhattacharyya,
    chi2_per_dof,
    interval_probabilities,
    matusita,
    robust_kernel,
    robust_weights,
)
from segment.stats.proportions import (
    ProportionFit,
    ambiguity_covariance,
    em_quantities,
    fit_proportions,
    paper_eml_variance,
    paper_ml_variance,
    quantity_covariance,
)
from segment.stats.selection import (
    aic,
    combine_measurements,
    held_out_weights,
    nic,
    predictive_overlap,
)
from segment.stats.transforms import (
    arcsin_sqrt_se,
    arcsin_sqrt_transform,
    sqrt_se,
    sqrt_transform,
)

__all__ = [
    "ProportionFit",
    "aic",
    "ambiguity_covariance",
    "arcsin_sqrt_se",
    "arcsin_sqrt_transform",
    "bhattacharyya",
    "chi2_per_dof",
    "combine_measurements",
    "em_quantities",
    "fit_proportions",
    "held_out_weights",
    "interval_probabilities",
    "matusita",
    "nic",
    "paper_eml_variance",
    "paper_ml_variance",
    "predictive_overlap",
    "quantity_covariance",
    "robust_kernel",
    "robust_weights",
    "sqrt_se",
    "sqrt_transform",
]
