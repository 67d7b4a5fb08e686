"""Write a network into a bundle directory: ONNX for serving, safetensors for further training."""

import copy
import shutil
import warnings
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file

from pipeline.inference.bundle import CARD_FILE_NAME, Bundle


def export_network(network: torch.nn.Module, directory: Path, name: str, *, example: torch.Tensor) -> None:
    """Write `name`.onnx and `name`.safetensors.

    `example` is one input of shape (batch, channels, rows, columns); only its channel count is fixed in the graph.
    """
    network = copy.deepcopy(network).cpu().eval()
    # Half precision halves the stored weights. The graph gets the same rounded values, so that the two files agree.
    weights = {
        key: tensor.half().contiguous() if tensor.ndim > 1 else tensor for key, tensor in network.state_dict().items()
    }
    network.load_state_dict(weights)
    directory.mkdir(parents=True, exist_ok=True)
    save_file(weights, directory / f"{name}.safetensors")
    with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
        # The tracing exporter is ten times as fast as the dynamo exporter, and writes no source paths into the graph.
        torch.onnx.export(
            network,
            (example,),
            directory / f"{name}.onnx",
            input_names=["planes"],
            dynamic_axes={"planes": {0: "batch", 2: "rows", 3: "columns"}},
            dynamo=False,
        )


def load_weights(network: torch.nn.Module, directory: Path, name: str) -> None:
    """Load `name`.safetensors of a bundle into `network`."""
    network.load_state_dict(load_file(directory / f"{name}.safetensors"))


def export_detector(network: torch.nn.Module, directory: Path, *, channel_count: int, parent: Path) -> None:
    """Write a detector beside copies of the other networks and the card of `parent`. The caller updates the card."""
    directory.mkdir(parents=True, exist_ok=True)
    for name in (CARD_FILE_NAME, *Bundle.open(parent).card.sha256):
        shutil.copyfile(parent / name, directory / name)
    export_network(network, directory, "detector", example=torch.zeros(1, channel_count, 64, 64))
