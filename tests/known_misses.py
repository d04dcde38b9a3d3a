"""Targets that the pipeline misses, as docs/limits.md describes. Meeting one fails its mark."""

import pytest


def mark_miss(reason):
    return pytest.mark.xfail(strict=True, raises=AssertionError, reason=reason)


DURA_AGAINST_CSF = mark_miss("CSF is confused with dura at the rim.")
IMPURE_MEANS = mark_miss("Where few voxels are pure, partial volume shifts a tissue's mean.")
UPSAMPLED_ERRORS = mark_miss(
    "Upsampling lowers the partial volume, and WM's se by up to a quarter."
)
