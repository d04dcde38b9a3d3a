"""The training loss. Its voxel terms are proper scores, so predictions are expected fractions."""

import torch
from torch import Tensor
from torch.nn import functional

from segment.segmentation.classes import CSF, LESION, OTHER, STRUCTURE_SLICES, STRUCTURE_TISSUES, WM
from training.unet.synthesis import Example

# Set so that the gradient of each term is of the order of that of the tissues' cross-entropy.
WEIGHTS = {
    "tissue_entropy": 1.0,
    "tissue_volume": 8.0,
    "lesion_error": 0.04,
    "structure_entropy": 1.0,
    "structure_error": 0.7,
    "region_entropy": 0.2,
    "contrast_error": 0.3,
}
MIN_STRUCTURE_CELLS = 250  # 2 ml: smaller structures weigh no more than this size does
CSF_EXTRA_WEIGHT = 2.0  # CSF is the smallest tissue, so its volume has the largest relative error
RIM_EXTRA_WEIGHT = 1.5  # most of the error in CSF is dura, in the outermost cells
MIN_LESION_VOXELS = 4000
CELL_AXES = (1, 2, 3)


def compute_losses(
    tissue_logits: Tensor, logits: Tensor, contrast: Tensor, batch: Example
) -> dict[str, Tensor]:
    """Compute each term of `WEIGHTS` for a batch of examples."""
    log_fractions, logits = tissue_logits.float().log_softmax(-2), logits.float()
    weights = batch.fractions.sum(-2, keepdim=True)
    fractions, voxel_count = log_fractions.exp() * weights, weights.sum() + 1
    cell_fractions, cell_weights = fractions.mean(-1), weights.mean(-1)
    is_rim = functional.max_pool3d(1 - cell_weights.permute(0, 4, 1, 2, 3), 3, 1, 1) > 0.5
    emphasis = 1 + RIM_EXTRA_WEIGHT * is_rim.permute(0, 2, 3, 4, 1)[..., None]
    # Lesions count as white matter.
    tissues, true_tissues = (
        torch.cat([f[..., :WM], f[..., WM:OTHER] + f[..., LESION:]], -1)
        for f in (cell_fractions, batch.fractions.mean(-1))
    )
    log_shares = torch.cat([logits[..., part].log_softmax(-1) for part in STRUCTURE_SLICES], -1)
    by_structure = torch.cat([tissues[..., i : i + 1] for i in STRUCTURE_TISSUES], -1)
    structures = log_shares.exp() * by_structure
    # The choroid plexus has a ventricle's label and is no CSF, so only brain structures are scored.
    brain = slice(STRUCTURE_SLICES[1].start, None)
    errors = (structures - batch.structures)[..., brain]
    sizes = batch.structures[..., brain].sum(CELL_AXES) + MIN_STRUCTURE_CELLS
    lesions, true_lesions = fractions[..., LESION, :], batch.fractions[..., LESION, :]
    biases = (tissues - true_tissues).sum(CELL_AXES) / (voxel_count / 8 / len(tissues))
    regions = functional.binary_cross_entropy_with_logits(
        logits[..., -2:], batch.regions, cell_weights, reduction="sum"
    )
    return {
        "tissue_entropy": -(emphasis * batch.fractions * log_fractions).sum() / voxel_count,
        "tissue_volume": (biases.square().sum(-1) + CSF_EXTRA_WEIGHT * biases[:, CSF] ** 2).mean(),
        "lesion_error": (lesions - true_lesions).square().sum()
        / (MIN_LESION_VOXELS * len(lesions)),
        "structure_entropy": -8 * (batch.structures * log_shares).sum() / voxel_count,
        "structure_error": (errors.square().sum(CELL_AXES) / sizes).mean(),
        "region_entropy": 8 * regions / voxel_count,
        "contrast_error": functional.smooth_l1_loss(contrast, batch.contrast, beta=0.1),
    }
