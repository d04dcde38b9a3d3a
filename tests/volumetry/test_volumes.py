"""Regions, their sums and the patterns of their errors, on priors with known truth."""

import numpy as np
import pytest

from segment import stats
from segment.results import CSF_SPACES, LOBES, SCHEMES
from segment.segmentation import mixture
from segment.segmentation.intensity_model import fit_intensity_model
from segment.segmentation.mixture import Channel, fit_regions, observe_voxels
from segment.segmentation.structures import measure_structures
from segment.volumetry.error_sources import SOURCES, VOLUME_MEASURES, build_error_patterns
from segment.volumetry.parcellation import Parcellation
from segment.volumetry.regions import ROWS, assign_subregions, get_rows
from segment.volumetry.volumes import IntensityBins, compute_region_statistics
from tests.segmentation.synthetic import SIDE, build_phantom

PHANTOM = build_phantom()


@pytest.fixture(scope="module")
def fitted():
    return fit_phantom()


def fit_phantom():
    priors, voxels, image = (
        PHANTOM.build_priors(),
        PHANTOM.voxels,
        PHANTOM.render_image((0.2, 0.65, 1), 0.04),
    )
    _, y, z = np.indices(priors.cells.rows.shape, np.uint8)
    parcellation = Parcellation(
        *map(priors.cells.rows.with_data, (y % len(LOBES), z % len(CSF_SPACES)))
    )
    subregions = assign_subregions(voxels, priors, parcellation)
    channel = Channel.from_image(image, voxels, priors, fit_intensity_model(image, voxels, priors))
    observations, moments = observe_voxels(priors, [channel])
    fits = fit_regions(observations, subregions.labels, len(subregions))
    bins = IntensityBins.from_channel(channel, moments)
    statistics = compute_region_statistics(fits, subregions.labels, voxels, bins)
    structures = measure_structures(priors, fits.fractions, priors.fractions[4], 0.001)
    patterns = build_error_patterns(
        subregions, statistics, statistics.select(slice(0)), structures, np.ones(12)
    )
    return statistics.combine(subregions.build_membership()), patterns


@pytest.mark.parametrize("scheme", SCHEMES)
def test_each_scheme_sums_to_the_whole_in_volume_and_in_covariance(fitted, scheme):
    rows, patterns = fitted
    indices = get_rows(scheme)
    assert rows.voxel_counts[indices].sum() == SIDE**3
    assert rows.volume_ml[indices].sum(axis=0) == pytest.approx(rows.volume_ml[0])
    covariance = (
        patterns.build_covariance(np.ones(len(SOURCES))).matrix().reshape(len(ROWS), 4, -1, 4)
    )
    assert covariance[indices][:, :, indices].sum(axis=(0, 2)) == pytest.approx(covariance[0, :, 0])


def test_a_model_that_made_the_image_fits_its_histogram(monkeypatch):
    monkeypatch.setattr(mixture, "PRIOR_DISPERSION", 0.0)  # the phantom's priors are exact
    rows, _ = fit_phantom()
    assert stats.matusita(rows.observed[0], rows.expected[0]) < 0.003


def test_the_error_of_the_brain_is_that_of_the_sum_of_its_tissues(fitted):
    _, patterns = fitted
    scales = np.linspace(0.5, 2, len(SOURCES))
    expected = patterns.build_covariance(scales).within_regions[0, 1:3, 1:3].sum()
    actual = scales**2 @ patterns.compute_measure_variances()
    assert actual[VOLUME_MEASURES.index("brain")] == pytest.approx(expected, rel=1e-3)
