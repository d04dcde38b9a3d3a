from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from segment.image.volume import Volume
from segment.segmentation.intensity_model import fit_intensity_model
from segment.segmentation.mixture import Channel, fit_regions, observe_voxels, unmix_outside
from segment.segmentation.voxels import MaskedVoxels
from tests.segmentation.synthetic import build_phantom

TRUTH, SHIFTED = build_phantom(), build_phantom(offset=0.08)
# Priors are expected fractions, so they are never quite certain.
PRIORS = SHIFTED.build_priors(0.97 * SHIFTED.fractions + np.float32([[0.01]] * 3 + [[0]] * 2))
WHOLE = np.zeros(len(TRUTH.voxels), np.int16)


def observe(means, noise_sd, is_excluded=None):
    image = TRUTH.render_image(means, noise_sd)
    model = fit_intensity_model(image, TRUTH.voxels, PRIORS)
    return observe_voxels(
        PRIORS, [Channel.from_image(image, TRUTH.voxels, PRIORS, model)], is_excluded
    )[0]


def test_reliable_intensities_correct_most_of_the_error_of_the_priors():
    quantities = fit_regions(observe((0.2, 0.65, 1), 0.02), WHOLE, 1).quantities[0]
    expected, prior = TRUTH.fractions.sum(axis=1), PRIORS.fractions.sum(axis=1)
    for tissue in (0, 2):
        assert abs(quantities[tissue] - expected[tissue]) < 0.5 * abs(
            prior[tissue] - expected[tissue]
        )


def test_without_contrast_the_priors_stand():
    quantities = fit_regions(observe((1, 1, 1), 0.05), WHOLE, 1).quantities[0]
    assert quantities[:3] == pytest.approx(PRIORS.fractions[:3].sum(axis=1), rel=0.002)


@settings(max_examples=5)
@given(st.integers(1, 40), st.integers(0, 100))
def test_every_region_keeps_its_number_of_voxels(region_count, seed):
    labels = np.sort(np.random.default_rng(seed).integers(region_count, size=len(WHOLE)))
    fits = fit_regions(observe((0.2, 0.65, 1), 0.05), labels, region_count + 1)
    assert fits.quantities.sum(axis=1) == pytest.approx(np.bincount(labels, None, region_count + 1))
    assert fits.counting[:-1].sum(axis=2) == pytest.approx(0, abs=1e-3)
    assert fits.converged.all()


def test_the_counting_error_is_at_least_the_binomial_one():
    fits = fit_regions(observe((0.2, 0.65, 1), 0.02), WHOLE, 1)
    quantities = fits.quantities[0, :3]
    ratios = fits.counting[0].diagonal()[:3] / (quantities * (1 - quantities / len(WHOLE)))
    assert np.all((ratios > 1) & (ratios < 1.6))


def test_excluded_voxels_are_other():
    is_excluded = np.arange(len(WHOLE)) < 1000
    fits = fit_regions(observe((0.2, 0.65, 1), 0.05, is_excluded), WHOLE, 1)
    assert fits.fractions[3, is_excluded] == pytest.approx(1)
    assert fits.quantities[0, 3] == pytest.approx(1000, rel=1e-3)


@pytest.mark.parametrize(("outside", "edge"), [(0.5, 0.965), (0, 0.962)], ids=["bone", "masked"])
def test_bone_is_unmixed_from_the_edge_of_the_mask(outside, edge):
    mask = np.zeros((12, 6, 6), bool)
    mask[:8] = True
    image = np.where(mask, 1, outside).astype(np.float32)
    image[7] = edge  # a twentieth of it is bone, at 0.3 or at a typical 0.24
    voxels = MaskedVoxels.from_mask(Volume(mask, np.eye(4)), np.eye(4))
    assert unmix_outside(image[voxels.box], voxels) == pytest.approx(1)


def test_a_bright_voxel_in_a_likely_lesion_gains_lesion_and_not_grey_matter():
    image = TRUTH.render_image((0.2, 1.25, 1), 0.02)
    model = fit_intensity_model(image, TRUTH.voxels, PRIORS)
    model = replace(model, means=np.r_[model.means[:-1], 1.8])
    fractions, voxel = PRIORS.fractions.copy(), PRIORS.fractions[2].argmax()
    fractions[:, voxel] = 0, 0.1, 0.4, 0, 0.5
    channel = Channel.from_image(image, TRUTH.voxels, PRIORS, model)
    channel.values[voxel] = 1.8
    observations, _ = observe_voxels(replace(PRIORS, fractions=fractions), [channel])
    assert observations.evidence[1, voxel] < 0.1
    assert observations.lesion_shares[voxel] > 0.8


def test_a_region_of_one_voxel_converges_near_its_posterior_under_the_priors():
    labels = np.zeros_like(WHOLE)
    voxels = np.arange(200) * (len(WHOLE) // 200)
    labels[voxels] = np.arange(1, 201)
    observations = observe((0.2, 0.65, 1), 0.05)
    fits = fit_regions(observations, labels, 201)
    assert fits.converged.all()
    assert np.abs(fits.fractions - observations.evidence)[:, voxels].mean() < 0.02
