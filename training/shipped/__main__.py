"""The steps that rebuild the shipped detector. docs/model-card.md has the commands that made it."""

from pathlib import Path
from typing import Annotated

import numpy as np
import torch
import typer
from safetensors.torch import load_file, save_file

from pipeline.inference.bundle import (
    SHIPPED_BUNDLE,
    Bundle,
    NetworkRecord,
    Thresholds,
)
from pipeline.inference.detector import CHANNEL_COUNT
from training.detector.augmentation import Augmentation
from training.detector.loop import Schedule, fit_network
from training.detector.losses import DetectionLoss
from training.detector.network import Detector, restore_detector
from training.detector.samples import Request, Source
from training.export import export_detector
from training.shipped.calibration import calibrate_bundle
from training.shipped.dataset import pack_scans, read_pack
from training.shipped.model_labels import apply_model_labels, write_model_labels
from training.shipped.skeleton_loss import make_skeleton_loss
from training.skeleton.__main__ import export_and_evaluate
from training.skeleton.network import SkeletonNetwork

_SKELETON_RECORD = NetworkRecord(
    data="485 views of BS-80K with model-labelled masks; then its own labels of both sets, under synthetic disease",
    command="python -m training.shipped skeleton PACK START OUTPUT, where START is from model cbcd98e659d7",
)

app = typer.Typer(help=__doc__, pretty_exceptions_enable=False)


@app.command("pack")
def pack_datasets(bs80k: Path, paraguay: Path, pack: Path) -> None:
    """Put the scans of both data sets on the canvas, and write them to PACK."""
    pack_scans(bs80k, paraguay, pack)


@app.command("label")
def label_scans(pack: Path, labels: Path, networks: list[Path]) -> None:
    """Write the mean predictions of NETWORKS to LABELS."""
    write_model_labels([load_detector(path) for path in networks], list(read_pack(pack)), labels)


@app.command("interpolate")
def interpolate_weights(first: Path, second: Path, output: Path, weight: float = 0.5) -> None:
    """Move SECOND, which was fine-tuned from FIRST, back by WEIGHT. An output that FIRST lacks stays SECOND's."""
    weights = {key: tensor.float() if tensor.ndim else tensor for key, tensor in load_file(second).items()}
    for key, tensor in load_file(first).items():
        if tensor.ndim:
            weights[key][: len(tensor)].lerp_(tensor.float(), weight)
    save_file(weights, output)


@app.command("train")
def train_detector(
    pack: Path, labels: Path, start: Path, output: Path, steps: int = 2600, learning_rate: float = 3e-4
) -> None:
    """Fine-tune START on the published boxes and LABELS, without the validation patients. The run can be resumed."""
    network = load_detector(start)
    loss = DetectionLoss(sources=make_sources(pack, labels), augmentation=Augmentation())
    schedule = Schedule(steps=steps, learning_rate=learning_rate, freeze_batch_norm=True)
    fit_network(network, loss, schedule, checkpoint=output.with_suffix(".checkpoint"))
    save_weights(network, output)


@app.command("skeleton")
def train_skeleton(pack: Path, start: Path, output: Path, steps: int = 1200, batch_size: int = 2) -> None:
    """Train the skeleton network START further, to keep its labels when synthetic disease is added."""
    network = load_skeleton(start)
    fit_network(
        network, make_skeleton_loss(pack, batch_size), Schedule(steps=steps, learning_rate=4e-4, freeze_batch_norm=True)
    )
    save_weights(network, output)


@app.command("bundle")
def write_bundle(
    bs80k: Path,
    paraguay: Path,
    weights: Path,
    bundle: Path,
    command: Annotated[str, typer.Option(help="For the card: how WEIGHTS were made.")],
    skeleton: Annotated[Path | None, typer.Option(help="Weights to replace the shipped skeleton network's.")] = None,
) -> None:
    """Export the detector WEIGHTS beside the shipped networks, calibrate it, and record its figures in the card."""
    network = load_detector(weights)
    export_detector(network, bundle, channel_count=CHANNEL_COUNT, parent=SHIPPED_BUNDLE)
    Bundle.write_card(bundle, detector=network.description, thresholds=Thresholds())
    if skeleton:
        export_and_evaluate(load_skeleton(skeleton), bs80k, bundle, _SKELETON_RECORD)
    print(calibrate_bundle(bundle, bs80k, paraguay, command).card.model_dump_json(indent=2))


def load_skeleton(path: Path) -> SkeletonNetwork:
    network = SkeletonNetwork()
    network.load_state_dict(load_file(path))
    return network


def load_detector(path: Path) -> Detector:
    return restore_detector(load_file(path))


def save_weights(network: torch.nn.Module, path: Path) -> None:
    save_file({key: tensor.contiguous() for key, tensor in network.state_dict().items()}, path)


def make_sources(pack: Path, labels: Path) -> list[Source]:
    scans = [(record, sample) for record, sample in read_pack(pack) if record.split != "validation"]
    splits = [record.split for record, _ in scans]
    samples = apply_model_labels(scans, labels)

    def make_requests(split: str, *, min_score: float | None = None) -> list[Request]:
        """Request the split's scans anywhere, or around their spots whose lesion target exceeds `min_score`."""
        requests = []
        for sample in (sample for sample, name in zip(samples, splits, strict=True) if name == split):
            rows = () if min_score is None else sample.spots[sample.spots[..., 4] > min_score][:, 1].tolist()
            if min_score is None or rows:
                requests.append(Request.from_sample(sample, rows))
        return requests

    abnormal_ribs = [
        Request.from_sample(sample, [np.interp(0.27, [0, 1], sample.geometry[:2])])
        for sample in samples
        if (sample.ribs == 1).any()
    ]
    return [
        Source(20, make_requests("train", min_score=0.6)),
        Source(20, make_requests("train")),
        Source(10, abnormal_ribs),
        Source(20, make_requests("unlabelled", min_score=0.3)),
        Source(20, make_requests("unlabelled")),
        Source(16, make_requests("paraguay")),
    ]


if __name__ == "__main__":
    app()
