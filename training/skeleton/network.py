"""A small U-Net that segments the skeleton into bones, and its loss."""

from itertools import pairwise

import torch
from torch import Tensor, nn
from torch.nn import functional

from pipeline.inference.skeleton import BONES, CHANNEL_COUNT

LABEL_COUNT = len(BONES) + 1
_WIDTHS = (32, 48, 64, 96)


class SkeletonNetwork(nn.Module):
    """A U-Net at half its input's resolution, with a pixel shuffle. Rows and columns must be multiples of 16."""

    def __init__(self) -> None:
        super().__init__()
        self.down = nn.ModuleList(
            nn.Sequential(
                _make_convolution(in_channels, out_channels, stride=2), _make_convolution(out_channels, out_channels)
            )
            for in_channels, out_channels in pairwise((CHANNEL_COUNT, *_WIDTHS))
        )
        self.bottom = _make_convolution(_WIDTHS[-1], _WIDTHS[-1])
        self.narrow = nn.ModuleList(
            nn.Conv2d(in_channels, out_channels, 1) for in_channels, out_channels in pairwise(_WIDTHS[::-1])
        )
        self.up = nn.ModuleList(_make_convolution(width, width) for width in _WIDTHS[-2::-1])
        self.head = nn.Sequential(nn.Conv2d(_WIDTHS[0], 4 * LABEL_COUNT, 1), nn.PixelShuffle(2))

    def forward(self, features: Tensor) -> Tensor:
        skips = []
        for stage in self.down:
            features = stage(features)
            skips.append(features)
        features = self.bottom(skips.pop())
        for narrow, stage in zip(self.narrow, self.up, strict=True):
            features = stage(skips.pop() + functional.interpolate(narrow(features), scale_factor=2.0))
        logits: Tensor = self.head(features)
        return logits


def compute_balanced_loss(logits: Tensor, labels: Tensor) -> Tensor:
    """Return cross-entropy plus one minus the mean soft Dice, in which a clavicle weighs as much as the rib cage."""
    # Neighbouring pixels are redundant, and the loss over all of them would cost as much as the network.
    probabilities = logits.permute(0, 2, 3, 1).reshape(-1, LABEL_COUNT)[::3].float().softmax(1)
    labels = labels.flatten()[::3]
    true_probabilities = probabilities.gather(1, labels[:, None]).flatten()
    overlap = logits.new_zeros(LABEL_COUNT, dtype=torch.float32).index_add(0, labels, true_probabilities)
    sizes = probabilities.sum(0) + labels.bincount(minlength=LABEL_COUNT)
    dice = (2 * overlap + 1) / (sizes + 1)
    return 1 - dice[1:].mean() - (true_probabilities + 1e-7).log().mean()


def _make_convolution(in_channels: int, out_channels: int, stride: int = 1) -> nn.Module:
    return nn.Sequential(
        nn.Conv2d(in_channels, out_channels, 3, stride, 1, bias=False), nn.BatchNorm2d(out_channels), nn.ReLU(True)
    )
