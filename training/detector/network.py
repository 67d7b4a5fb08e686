"""The detector: a centre-point head at stride 4 on Ultralytics' modules, since lesions are about 10 pixels wide."""

import os
import tempfile
from collections.abc import Mapping
from typing import Any

import torch

from pipeline.inference.bundle import DetectorDescription
from pipeline.inference.detector import CHANNEL_COUNT

# Ultralytics reads these on import. Without them it reports usage, installs packages and writes to the home directory.
_SETTINGS = tempfile.TemporaryDirectory(prefix="bonescan-yolo-")
os.environ.update(YOLO_OFFLINE="1", YOLO_AUTOINSTALL="false", YOLO_CONFIG_DIR=_SETTINGS.name, YOLO_VERBOSE="false")
from ultralytics.cfg import get_cfg  # noqa: E402
from ultralytics.nn.tasks import DetectionModel  # noqa: E402

OUTPUT_BIASES = (0.0, 0.0, 1.0, 1.0, -5.0, -5.0, -6.0, -6.0)
"""The initial value of each map of `pipeline.inference.detector.Output`."""

Layer = list[Any]


def _make_convolution(width: int, kernel: int, stride: int = 1) -> Layer:
    return [-1, 1, "Conv", [width, kernel, stride]]


def _make_stage(width: int, repeats: int = 1, expansion: float = 1.0) -> list[Layer]:
    return [_make_convolution(width, 3, 2), [-1, repeats, "Bottleneck", [width, True, 1, [3, 3], expansion]]]


def _make_merge(skip_index: int) -> list[Layer]:
    return [[-1, 1, "nn.Upsample", [None, 2, "nearest"]], [[-1, skip_index], 1, "Concat", [1]]]


_LAYERS = [
    _make_convolution(16, 3, 2), *_make_stage(32, 1, 0.5), *_make_stage(64), *_make_stage(96, 2),
    _make_convolution(32, 1), *_make_merge(4), _make_convolution(32, 3),
    *_make_merge(2), _make_convolution(32, 1), _make_convolution(32, 3),
]  # fmt: skip


def build_yolo(
    backbone: list[Layer], head: list[Layer], *, channel_count: int, box_bin_count: int = 1
) -> DetectionModel:
    """Build an Ultralytics model of three classes. `box_bin_count` is the `reg_max` of a `Detect` layer in `head`."""
    config = {"nc": 3, "reg_max": box_bin_count, "activation": "torch.nn.ReLU(inplace=True)"}
    model = DetectionModel(config | {"backbone": backbone, "head": head}, ch=channel_count, verbose=False)
    # Its own loss reads the weights of its terms from here.
    model.args = get_cfg()  # type: ignore[assignment]
    return model


class Detector(torch.nn.Module):
    """Maps the channels of `make_input` to the maps that `decode_maps` reads."""

    def __init__(self, channel_count: int = CHANNEL_COUNT, description: DetectorDescription | None = None) -> None:
        super().__init__()
        self.description = description or DetectorDescription(has_segmentation=True)
        biases = OUTPUT_BIASES if self.description.has_segmentation else OUTPUT_BIASES[:-1]
        head = [[-1, 1, "nn.Conv2d", [_LAYERS[-1][3][0], len(biases), 1]]]
        self.yolo = build_yolo(_LAYERS, head, channel_count=channel_count)
        initialise_head(list(self.yolo.modules())[-1])

    def forward(self, channels: torch.Tensor) -> torch.Tensor:
        maps: torch.Tensor = self.yolo(channels)
        return maps


@torch.no_grad()
def initialise_head(head: torch.nn.Module) -> None:
    """Make the last convolution predict no lesion at first, so that the background does not swamp early gradients."""
    assert isinstance(head, torch.nn.Conv2d) and head.bias is not None
    head.weight.mul_(0.1)
    head.bias.copy_(torch.tensor(OUTPUT_BIASES[: head.out_channels]))


def restore_detector(weights: Mapping[str, torch.Tensor]) -> Detector:
    """Build a detector around `weights`. It segments lesions only if the last layer of `weights` does."""
    last_bias = max((key for key in weights if key.endswith(".bias")), key=lambda key: int(key.split(".")[2]))
    has_segmentation = len(weights[last_bias]) == len(OUTPUT_BIASES)
    network = Detector(description=DetectorDescription(has_segmentation=has_segmentation))
    network.load_state_dict(weights)
    return network
