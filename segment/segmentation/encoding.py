"""How a scan is presented to the U-Net. Training applies the same functions to its tensors."""

from collections.abc import Sequence
from typing import Any

type Values = Any  # a numpy array or a PyTorch tensor: only their common operators are used

LEVEL_COUNT = 4  # cells of 2, 4, 8 and 16 mm
LEAKY_SLOPE = 0.1
ACTIVE_MASK = 0.1  # a cell is computed if the interpolated mask exceeds this in any of its voxels
REFERENCE_SIGMA_MM = 24.0  # of the local mean by which intensities are divided
MAX_RELATIVE_INTENSITY = 6.0  # times that mean; CSF in T2 reaches about 3
MIN_CONTRAST = 0.1  # a smaller difference of relative intensity is not amplified further
POSITION_SCALE_MM = 60.0  # about the SD of atlas coordinates in the head
POSITION_WAVES_MM = (4.0, 9.0, 20.0)  # wavelengths, divided by 2 pi, of the position features
# The other factors below bring each channel to about unit variance over the training scans.


def compress_intensity(relative: Values, mask: Values) -> tuple[Values, Values]:
    """Code relative intensity and mask so that both are zero in average brain tissue."""
    return 8 * (relative / (1 + relative) - mask / 2), 2 * (1 - mask)


def encode_contrast(csf_ratio: Values, gm_ratio: Values, wm_mean: Values) -> tuple[Values, ...]:
    """Code CSF and GM over WM, and WM's relative intensity, as three numbers of order 1."""
    return 2 * (csf_ratio**0.5 - 1), 6 * (gm_ratio**0.5 - 1), 6 * (wm_mean**0.5 - 1)


def project_intensity(
    relative: Values, mask: Values, contrast: Sequence[Values]
) -> tuple[Values, ...]:
    """Code relative intensity on two axes that mean the same in every contrast.

    Parameters
    ----------
    contrast
        The three numbers of `encode_contrast`.

    Returns
    -------
    From GM (-1) to WM (1), saturating at 3; from brain (0) to CSF (2); and the coded mask.
    """
    csf_ratio, gm_ratio, wm_mean = (
        (code / k + 1) ** 2 for code, k in zip(contrast, (2, 6, 6), strict=True)
    )
    brain_mean = wm_mean * (1 + gm_ratio) / 2
    centred = 2 * (relative - mask * brain_mean)
    wm_axis, csf_axis = (
        centred * (gap / (gap**2 + MIN_CONTRAST**2))
        for gap in (wm_mean * (1 - gm_ratio), wm_mean * csf_ratio - brain_mean)
    )
    return wm_axis / (1 + wm_axis**2 / 9) ** 0.5, csf_axis.clip(-3, 4), 2 * (1 - mask)
