import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from segment.image.volume import Volume, build_rotation
from segment.segmentation.voxels import MaskedVoxels, sum_by_label


@given(st.permutations(range(3)), st.sampled_from([0, 90, 180]), st.integers(0, 9))
def test_cropping_and_file_indices_keep_every_voxel_in_any_orientation(order, degrees, seed):
    rng = np.random.default_rng(seed)
    volume = Volume(rng.integers(1, 99, (7, 9, 11)), np.eye(4)[:, [*order, 3]])
    mask = np.pad(rng.random((3, 2, 5)) < 0.7, ((1, 3), (4, 3), (6, 0)))
    voxels = MaskedVoxels.from_mask(volume.with_data(mask), build_rotation((degrees, 0, 0)))
    values = voxels.crop(volume.to_canonical()).take(voxels.indices)
    assert np.array_equal(volume.data.ravel("F")[voxels.get_file_indices(volume)], values)
    assert np.array_equal(np.sort(voxels.get_file_indices(volume)), np.flatnonzero(mask.T))


@given(st.integers(1, 20), st.integers(0, 9))
def test_sums_by_label_equal_bincount_for_long_and_short_runs(run_length, seed):
    rng = np.random.default_rng(seed)
    labels = rng.integers(5, size=30).repeat(run_length)
    values = rng.random((2, len(labels)))
    expected = np.transpose([np.bincount(labels, row, 6) for row in values])
    assert sum_by_label(labels, 6, values) == pytest.approx(expected)
