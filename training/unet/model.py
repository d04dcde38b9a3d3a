"""The U-Net in PyTorch. `segment.segmentation.unet` runs the same layers in numpy.

Features are zero outside the mask after every layer, so inference can skip those cells. Tensors
are (batch, x, y, z, channel), and every weight is a matrix.
"""

from itertools import pairwise

import torch
from torch import Tensor, nn
from torch.nn import functional

from segment.segmentation import encoding
from segment.segmentation.classes import CLASSES, CSF, GM, STRUCTURES, WM

WIDTHS = (16, 40, 64, 80)  # channels at 2, 4, 8 and 16 mm
CONTRAST_WIDTH = 24
HIDDEN_WIDTH = 64
INPUT_WIDTH = 24
POSITION_WIDTH = 4 + 6 * len(encoding.POSITION_WAVES_MM)
RESIDUAL_GAIN = 0.2  # of a residual branch's initial weights


def split_into_cells(volume: Tensor, side: int = 2) -> Tensor:
    """Move each cube of `side` voxels into the channels."""
    batch, x, y, z, width = volume.shape
    cubes = volume.reshape(batch, x // side, side, y // side, side, z // side, side, width)
    return cubes.permute(0, 1, 3, 5, 2, 4, 6, 7).flatten(4)


def merge_cells(cells: Tensor) -> Tensor:
    """Invert `split_into_cells`."""
    batch, x, y, z, _ = cells.shape
    cubes = cells.reshape(batch, x, y, z, 2, 2, 2, -1).permute(0, 1, 4, 2, 5, 3, 6, 7)
    return cubes.reshape(batch, 2 * x, 2 * y, 2 * z, -1)


def activate(features: Tensor) -> Tensor:
    return functional.leaky_relu(features, encoding.LEAKY_SLOPE)


class Convolution(nn.Linear):
    """A 3 x 3 x 3 convolution."""

    def __init__(self, input_width: int, output_width: int, gain: float = 1.0) -> None:
        super().__init__(27 * input_width, output_width)
        nn.init.normal_(self.weight, std=gain / self.in_features**0.5)

    def forward(self, features: Tensor, active: Tensor) -> Tensor:
        kernel = self.weight.view(self.out_features, 3, 3, 3, -1).permute(0, 4, 1, 2, 3)
        output = functional.conv3d(features.permute(0, 4, 1, 2, 3), kernel, self.bias, padding=1)
        return output.permute(0, 2, 3, 4, 1) * active


class ResidualBlock(nn.ModuleList):
    def __init__(self, width: int) -> None:
        super().__init__([Convolution(width, width, 1.3), Convolution(width, width, RESIDUAL_GAIN)])

    def forward(self, features: Tensor, active: Tensor) -> Tensor:
        return features + self[1](activate(self[0](features, active)), active)


def build_perceptron(input_width: int, output_width: int) -> nn.Sequential:
    return nn.Sequential(
        nn.Linear(input_width, HIDDEN_WIDTH),
        nn.LeakyReLU(encoding.LEAKY_SLOPE),
        nn.Linear(HIDDEN_WIDTH, output_width),
    )


class ContrastEncoder(nn.Module):
    """Estimates the relative intensities of CSF, GM and WM from local patterns at 2 mm."""

    def __init__(self) -> None:
        super().__init__()
        self.first = Convolution(16, CONTRAST_WIDTH, 1.5)
        self.second = Convolution(CONTRAST_WIDTH, HIDDEN_WIDTH // 2, 1.5)
        self.head = build_perceptron(HIDDEN_WIDTH, 3)

    def forward(self, relative: Tensor, mask: Tensor, active: Tensor) -> Tensor:
        means = (channel.mean(-1, keepdim=True) for channel in (relative, mask))
        cells = split_into_cells(torch.cat(encoding.compress_intensity(*means), -1))
        features = self.second(activate(self.first(cells * active, active)), active)
        totals = torch.cat([features.relu(), (-features).relu()], -1).sum((1, 2, 3))
        return self.head(totals / (active.sum((1, 2, 3), dtype=torch.float32) + 1e-6))


class UNet(nn.Module):
    """Sees intensities on the axes of the estimated tissue means, so that contrasts look alike.

    Each cell predicts a linear classifier of its own eight voxels' intensities.
    """

    def __init__(self) -> None:
        super().__init__()
        pairs = list(pairwise(WIDTHS))
        self.contrast = ContrastEncoder()
        self.condition = build_perceptron(3, WIDTHS[0] + HIDDEN_WIDTH)
        self.position = build_perceptron(POSITION_WIDTH, WIDTHS[1])
        self.stem = nn.Linear(INPUT_WIDTH, WIDTHS[0])
        self.down = nn.ModuleList(nn.Linear(8 * fine, coarse) for fine, coarse in pairs)
        self.encoder = nn.ModuleList(ResidualBlock(width) for width in WIDTHS)
        self.up = nn.ModuleList(nn.Linear(coarse, 8 * fine) for fine, coarse in pairs)
        self.decoder = nn.ModuleList(ResidualBlock(width) for width in WIDTHS[:-1])
        self.context = nn.Linear(WIDTHS[1], HIDDEN_WIDTH)
        self.hidden = nn.Linear(WIDTHS[0] + INPUT_WIDTH, HIDDEN_WIDTH)
        self.tissues = nn.Linear(HIDDEN_WIDTH, 10 * len(CLASSES))
        self.structures = nn.Linear(HIDDEN_WIDTH, len(STRUCTURES) + 2)
        with torch.no_grad():  # start as a plain classifier of intensity
            classifier = self.tissues.bias.zero_().view(len(CLASSES), 10)
            classifier[[CSF, -2, -1], :8] = torch.tensor([[-2.0], [-3], [-5]])
            classifier[[GM, WM, CSF], [8, 8, 9]] = torch.tensor([-0.7, 0.7, 2.5])

    def forward(
        self, relative: Tensor, mask: Tensor, positions: Tensor, contrast: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Return the logits of (class, voxel); those of structures and regions; and an estimate
        of `contrast` that does not use it."""
        actives = [(mask.amax(-1, keepdim=True) > encoding.ACTIVE_MASK).to(mask.dtype)]
        for _ in self.down:
            actives.append(split_into_cells(actives[-1]).amax(-1, keepdim=True))
        estimate = self.contrast(relative * actives[0], mask * actives[0], actives[1]).float()
        contrast = contrast[:, None, None, None]
        channels = encoding.project_intensity(relative, mask, contrast.split(1, -1))
        inputs = torch.cat(channels, -1)
        stem_bias, hidden_bias = self.condition(contrast).split([WIDTHS[0], HIDDEN_WIDTH], -1)
        skips = [self.encoder[0]((self.stem(inputs) + stem_bias) * actives[0], actives[0])]
        for level, down in enumerate(self.down, 1):
            features = down(split_into_cells(skips[-1]))
            if level == 1:
                features = features + self.position(_encode_positions(positions))
            skips.append(self.encoder[level](features * actives[level], actives[level]))
        features = skips.pop()
        for level in reversed(range(len(skips))):
            coarse, features = features, skips[level] + merge_cells(self.up[level](features))
            features = self.decoder[level](features * actives[level], actives[level])
        context = merge_cells((self.context(coarse) + hidden_bias).repeat(1, 1, 1, 1, 8))
        hidden = activate(self.hidden(torch.cat([features, inputs], -1)) + context)
        offsets, *slopes = self.tissues(hidden).unflatten(-1, (-1, 10)).split([8, 1, 1], -1)
        for slope, channel in zip(slopes, channels, strict=False):
            offsets = offsets + slope * channel[..., None, :]
        return offsets, self.structures(hidden), estimate


def _encode_positions(positions: Tensor) -> Tensor:
    folded = torch.cat([positions[..., :1].abs(), positions[..., 1:]], -1)
    waves = [f(folded / mm) for mm in encoding.POSITION_WAVES_MM for f in (torch.sin, torch.cos)]
    side = torch.tanh(positions[..., :1] / encoding.POSITION_WAVES_MM[0])
    return torch.cat([side, folded / encoding.POSITION_SCALE_MM, *waves], -1)
