import numpy as np
import pytest

from segment.segmentation.structures import (
    build_coarse_anatomy,
    label_structures,
    measure_structures,
)
from tests.segmentation.synthetic import SIDE, build_phantom

PHANTOM = build_phantom()
PRIORS = PHANTOM.build_priors()
IS_RIGHT = np.indices((SIDE,) * 3)[0].ravel() >= SIDE // 2


def test_structures_follow_the_fitted_fractions_and_not_the_priors():
    fitted = build_phantom(offset=0.2).fractions[:4]
    volume_ml = measure_structures(PRIORS, fitted, fitted[2] / 4, 0.001).volume_ml
    assert volume_ml["wmh"] == pytest.approx(fitted[2].sum() / 4000)
    assert volume_ml["cerebral_cortex_right"] == pytest.approx(
        fitted[1, IS_RIGHT].sum() / 1000, rel=1e-3
    )
    assert volume_ml["cerebral_white_matter_left"] == pytest.approx(
        fitted[2, ~IS_RIGHT].sum() / 1000, rel=1e-3
    )
    assert volume_ml["hippocampus_left"] == 0


def test_labels_are_freesurfers_numbers():
    tissues = PHANTOM.fractions.argmax(axis=0).astype(np.uint8)
    expected = np.array([[4, 43], [3, 42], [2, 41]])[tissues, IS_RIGHT.astype(int)]
    assert np.array_equal(
        label_structures(PRIORS, PHANTOM.voxels, PHANTOM.fractions, tissues), expected
    )


def test_the_coarse_anatomy_holds_the_same_tissue_volumes():
    anatomy = build_coarse_anatomy(PRIORS.cells, np.eye(4))
    actual = [8 * anatomy.fractions[name].sum() for name in ("csf", "gm", "wm")]
    assert actual == pytest.approx(PHANTOM.fractions[:3].sum(axis=1), rel=1e-4)
