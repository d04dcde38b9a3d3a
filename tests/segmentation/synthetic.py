"""Priors with known truth, for the stages that follow the U-Net."""

from dataclasses import dataclass

import numpy as np
from scipy import ndimage

from segment.image.volume import Volume
from segment.segmentation.classes import CLASSES, STRUCTURES
from segment.segmentation.intensity_model import MAIN_STRUCTURES
from segment.segmentation.priors import Cells, Priors
from segment.segmentation.voxels import MaskedVoxels

SIDE = 48


@dataclass(frozen=True)
class Phantom:
    """A cube of 1 mm voxels with smooth blobs of CSF, GM and WM. `fractions` is the truth."""

    voxels: MaskedVoxels
    fractions: np.ndarray

    def render_image(self, means, noise_sd=0.0):
        noise = np.random.default_rng(1).normal(0, noise_sd, len(self.voxels))
        return self.voxels.unmask(
            (np.dot(means, self.fractions[:3]) + noise).astype(np.float32)
        ).data

    def build_priors(self, fractions=None):
        """Build priors in which each tissue is one structure, and the half at high x is right."""
        fractions = self.fractions if fractions is None else fractions
        rows = np.arange((SIDE // 2) ** 3).reshape((SIDE // 2,) * 3)
        voxel_cells = rows.repeat(2, 0).repeat(2, 1).repeat(2, 2).ravel()
        shares = np.zeros((len(STRUCTURES), rows.size), np.float32)
        shares[MAIN_STRUCTURES] = 1
        indices = np.indices(rows.shape).reshape(3, -1)
        affine = self.voxels.mask.average_blocks(np.full(3, 2)).affine
        sums = np.array([np.bincount(voxel_cells, row) / 8 for row in fractions], np.float32)
        cells = Cells(
            Volume(rows, affine), indices, sums, shares, indices[0] >= SIDE // 4, indices[2] < 4
        )
        return Priors(fractions, cells, voxel_cells)


def build_phantom(offset=0.0):
    """`offset` moves both boundaries, so that CSF grows and WM shrinks."""
    field = ndimage.gaussian_filter(np.random.default_rng(0).normal(size=(SIDE,) * 3), 3).ravel()
    field = field / field.std() - offset
    csf, wm = np.clip(0.5 - 4 * (field + 0.9), 0, 1), np.clip(0.5 + 4 * (field - 0.4), 0, 1)
    fractions = np.zeros((len(CLASSES), len(field)), np.float32)
    fractions[:3] = csf, 1 - csf - wm, wm
    mask = Volume(np.ones((SIDE,) * 3, bool), np.eye(4))
    return Phantom(MaskedVoxels.from_mask(mask, np.eye(4)), fractions)
