import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from segment.segmentation.intensity_model import fit_intensity_model
from tests.segmentation.synthetic import SIDE, build_phantom

PHANTOM = build_phantom()
MEANS = {"t1": (0.2, 0.65, 1), "t2": (3, 1.4, 1), "pd": (1.3, 1.2, 1), "flair": (0.2, 1.25, 1)}


@pytest.mark.parametrize("contrast", MEANS)
def test_the_means_the_noise_and_the_contrast_are_recovered(contrast):
    image = 700 * PHANTOM.render_image(MEANS[contrast], 0.04)
    model = fit_intensity_model(image, PHANTOM.voxels, PHANTOM.build_priors())
    assert model.tissue_means == pytest.approx(MEANS[contrast], abs=0.01)
    assert model.sds[1:3] == pytest.approx(0.04, rel=0.15)
    assert model.wm_intensity == pytest.approx(700, rel=0.01)
    assert model.contrast == contrast


@settings(max_examples=8)
@given(st.tuples(*[st.floats(-0.5, 0.5)] * 3))
def test_a_smooth_bias_field_is_removed(amplitudes):
    x, y, z = np.indices((SIDE,) * 3) * 2 / (SIDE - 1) - 1
    field = np.exp(np.tensordot(amplitudes, [x, y * z, np.cos(1.5 * z)], 1)).astype(np.float32)
    expected = PHANTOM.render_image(MEANS["t1"])
    model = fit_intensity_model(expected * field, PHANTOM.voxels, PHANTOM.build_priors())
    assert model.correct_bias(expected * field) == pytest.approx(expected, abs=0.01)


def test_misplaced_boundaries_in_the_priors_hardly_move_the_means():
    image = PHANTOM.render_image(MEANS["t1"], 0.03)
    model = fit_intensity_model(image, PHANTOM.voxels, build_phantom(offset=0.08).build_priors())
    assert model.tissue_means == pytest.approx(MEANS["t1"], abs=0.015)


def test_fixed_means_replace_the_fitted_ones():
    image = PHANTOM.render_image(MEANS["t1"], 0.03)
    model = fit_intensity_model(image, PHANTOM.voxels, PHANTOM.build_priors())
    assert model.fix_means({"csf": 0.1, "gm": 0.7}).tissue_means == pytest.approx([0.1, 0.7, 1])
