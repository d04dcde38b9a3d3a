"""Ventricles grow through wide CSF, and through nothing else."""

import numpy as np
import pytest

from segment.segmentation.ventricles import extend_ventricles


@pytest.mark.parametrize(("passage_cells", "expected"), [(8, 1), (3, 0), (0, 0)])
def test_csf_joins_a_ventricle_only_through_a_wide_passage(passage_cells, expected):
    csf, share = np.zeros((2, 36, 14, 14), np.float32)
    csf[2:12, 3:11, 3:11] = csf[22:32, 3:11, 3:11] = share[2:12] = 1
    csf[12:22, 3 : 3 + passage_cells, 3:11] = 1
    membership = extend_ventricles(csf, share, np.ones(csf.shape, bool))
    assert membership[7, 7, 7] == 1
    assert np.all(membership[24:30, 5:9, 3:11] == expected)


def test_a_cavity_that_reaches_the_surface_is_not_added():
    csf, share = np.zeros((2, 36, 14, 14), np.float32)
    csf[2:32, 3:11, 3:11] = share[2:12] = 1
    is_inside = np.indices(csf.shape)[0] < 32
    assert not extend_ventricles(csf, share, is_inside).any()


def test_without_a_seed_nothing_is_a_ventricle():
    assert not extend_ventricles(
        np.ones((9, 9, 9)), np.full((9, 9, 9), 0.4), np.ones((9, 9, 9), bool)
    ).any()
