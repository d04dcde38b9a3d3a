from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from segment.image.volume import Volume, apply_affine
from segment.results import BILATERAL_LABELS, CSF_SPACES, LOBES, STRUCTURE_LABELS
from segment.volumetry.parcellation import parcellate_anatomy
from tests.template_head import (
    ATLAS_TO_SCAN,
    GRID,
    build_affine_warp,
    build_anatomy,
    compute_coordinates,
    map_to_template,
    register_anatomy,
)


def parcellate_point(mni_mm, structure):
    affine = np.diag([2.0, 2, 2, 1])
    affine[:3, 3] = apply_affine(ATLAS_TO_SCAN, np.array(mni_mm, float))
    labels = Volume(np.full((1, 1, 1), STRUCTURE_LABELS[structure], np.uint8), affine)
    actual = parcellate_anatomy(labels, build_affine_warp(ATLAS_TO_SCAN))
    return LOBES[actual.lobes.data.item()], CSF_SPACES[actual.csf_spaces.data.item()]


@pytest.mark.parametrize(
    ("mni_mm", "structure", "expected"),
    [
        ((-30, 50, 20), "cerebral_cortex_left", "frontal_left"),
        ((45, -58, 45), "cerebral_cortex_right", "parietal_right"),
        ((-60, -20, -15), "cerebral_cortex_left", "temporal_left"),
        ((15, -95, 5), "cerebral_cortex_right", "occipital_right"),
        ((-38, 4, 0), "cerebral_cortex_left", "insula_left"),
        ((26, -10, 32), "cerebral_white_matter_right", "central"),
        ((0, -20, 85), "outer_csf", "frontal_left"),
        ((30, -70, -62), "outer_csf", "posterior_fossa"),
        # Where the warp and the label disagree, the label decides.
        ((2, 40, 30), "cerebral_cortex_left", "frontal_left"),
        ((20, -80, -24), "cerebral_cortex_right", "occipital_right"),
        ((20, -80, -8), "cerebellum_cortex_right", "posterior_fossa"),
        ((-38, 4, 0), "putamen_left", "central"),
        ((20, -20, -5), "hippocampus_right", "temporal_right"),
    ],
)
def test_landmarks_lie_in_their_lobes(mni_mm, structure, expected):
    assert parcellate_point(mni_mm, structure)[0] == expected


@pytest.mark.parametrize(
    ("mni_mm", "structure", "expected"),
    [
        ((-44, 8, -4), "outer_csf", "sylvian_left"),
        ((52, -20, 13), "outer_csf", "sylvian_right"),
        ((10, -30, 78), "outer_csf", "high_convexity"),
        ((0, -10, -28), "outer_csf", "basal_cisterns"),
        ((30, 62, 10), "outer_csf", "remainder"),
        ((10, -30, 50), "lateral_ventricle_right", "remainder"),
        ((-36, -4, -14), "temporal_horn_left", "remainder"),
        ((0, -42, -32), "fourth_ventricle", "remainder"),
    ],
)
def test_landmarks_lie_in_their_csf_spaces(mni_mm, structure, expected):
    assert parcellate_point(mni_mm, structure)[1] == expected


@settings(max_examples=50)
@given(st.tuples(*[st.integers(-200, 200)] * 3), st.sampled_from(list(BILATERAL_LABELS)))
def test_a_labelled_voxel_is_never_given_to_the_other_side(mni_mm, name):
    for side, other in (("left", "right"), ("right", "left")):
        assert not any(r.endswith(other) for r in parcellate_point(mni_mm, f"{name}_{side}"))


def test_the_sylvian_space_follows_a_widened_fissure():
    mni_mm = map_to_template(compute_coordinates(GRID))
    anatomy = build_anatomy(mni_mm)
    offsets = (mni_mm.T - (-46, -4, 2)) / (9, 24, 13)
    fissure = np.linalg.norm(offsets, axis=-1).T < 1
    fractions = {name: f * ~fissure for name, f in anatomy.fractions.items()}
    widened = replace(anatomy, fractions=fractions | {"csf": fractions["csf"] + fissure})

    def measure_spaces(head):
        spaces = parcellate_anatomy(head.labels, register_anatomy(head)).csf_spaces
        return np.bincount(spaces.data.ravel(), head.fractions["csf"].ravel())

    gain = measure_spaces(widened) - measure_spaces(anatomy)
    assert gain[CSF_SPACES.index("sylvian_left")] == pytest.approx(gain.sum(), rel=0.15)
    assert abs(gain[CSF_SPACES.index("sylvian_right")]) < 0.02 * gain.sum()
