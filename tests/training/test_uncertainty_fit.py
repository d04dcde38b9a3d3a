from dataclasses import dataclass

import numpy as np
import pytest

from segment.volumetry.error_sources import SOURCES
from training.uncertainty import OUTPUTS, fit_uncertainty_model


@dataclass
class Scan:
    variances: np.ndarray
    features: np.ndarray


@dataclass
class Comparison:
    scans: tuple[Scan, ...]
    differences: np.ndarray
    shares_systematic_error: bool
    kind: str = "truth"


def test_the_fit_recovers_the_scales_slope_and_tails_that_made_the_data():
    rng, comparisons = np.random.default_rng(0), []
    variances = np.eye(len(SOURCES))[:, np.arange(len(OUTPUTS)) % 2]  # two sources alone
    for index in range(400):
        scan, is_pair = Scan(variances, np.r_[rng.normal(0, 0.5, 3), 0, 0]), index % 2 == 0
        sd = 0.05 * 2**0.5 if is_pair else np.hypot(0.05, 0.3 * np.exp(0.6 * scan.features[0]))
        errors = sd * rng.standard_t(6, len(OUTPUTS)) / np.sqrt(6 / 4)
        comparisons.append(Comparison((scan,) * (1 + is_pair), errors, is_pair))
    model = fit_uncertainty_model(comparisons)
    assert model.rescan.scales[SOURCES[0]] == pytest.approx(0.05, rel=0.06)
    assert model.systematic.scales[SOURCES[1]] == pytest.approx(0.3, rel=0.06)
    assert model.systematic.slopes["log_voxel_mm"] == pytest.approx(0.6, abs=0.06)
    assert model.degrees_of_freedom == pytest.approx(6, abs=1)
