"""Trains the skeleton network into a bundle: `python -m training.skeleton DATA BUNDLE`."""

from pathlib import Path
from typing import Annotated

import numpy as np
import torch
import typer
from rich.progress import track

from pipeline.inference.bundle import Bundle, NetworkRecord
from pipeline.inference.model import Model
from pipeline.inference.skeleton import CHANNEL_COUNT
from pipeline.preprocessing.canvas import prepare_views
from training.detector.loop import flush_denormals
from training.export import export_network
from training.skeleton.masks import SkeletonExample, compute_dice_scores, read_masked_cases
from training.skeleton.network import SkeletonNetwork, compute_balanced_loss

_BATCH_SIZE = 4


def read_examples(data: Path) -> list[SkeletonExample]:
    """Read the masked views of the patients that are not held out."""
    examples = []
    for case, masks in read_masked_cases(data, held_out=False):
        views = prepare_views(case.read())
        for view, opposite in zip(views, views[::-1], strict=True):
            if view.view.aspect in masks:
                examples.append(SkeletonExample.from_views(view, opposite, masks[view.view.aspect]))
    return examples


@flush_denormals()
def train_network(examples: list[SkeletonExample], steps: int) -> SkeletonNetwork:
    torch.manual_seed(0)
    rng = np.random.default_rng(0)
    network = SkeletonNetwork().to(memory_format=torch.channels_last)
    optimiser = torch.optim.AdamW(network.parameters(), weight_decay=0.05, fused=True)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimiser, 6e-3, total_steps=steps, pct_start=0.05)
    for _ in track(range(steps), "Training"):
        crops = [examples[index].sample_crop(rng) for index in rng.integers(len(examples), size=_BATCH_SIZE)]
        channels, labels = (torch.from_numpy(np.stack(column)) for column in zip(*crops, strict=True))
        logits = network(channels.contiguous(memory_format=torch.channels_last))
        optimiser.zero_grad()
        compute_balanced_loss(logits, labels.long()).backward()
        optimiser.step()
        schedule.step()
    return network


def export_and_evaluate(network: SkeletonNetwork, data: Path, bundle: Path, record: NetworkRecord) -> dict[str, float]:
    """Write `network` and its record into `bundle`, and return its held-out Dice scores."""
    export_network(network, bundle, "skeleton", example=torch.zeros(1, CHANNEL_COUNT, 64, 64))
    # The exported network is what gets measured, and it loads only from a bundle with a card.
    Bundle.write_card(bundle)
    dice = compute_dice_scores(data, Model(bundle))
    Bundle.write_card(bundle, networks={"skeleton": record.model_copy(update={"figures": {"held_out_dice": dice}})})
    return dice


def main(data: Path, bundle: Path, steps: Annotated[int, typer.Option(min=100)] = 7000) -> None:
    """Train on the masks of DATA, a directory with the layout of BS-80K, and write the network into BUNDLE."""
    examples = read_examples(data)
    record = NetworkRecord(
        data=f"{len(examples)} views of BS-80K with model-labelled skeleton masks",
        command=f"python -m training.skeleton DATA BUNDLE --steps {steps}",
    )
    for bone, dice in export_and_evaluate(train_network(examples, steps), data, bundle, record).items():
        print(f"{bone}: {dice:.3f}")


if __name__ == "__main__":
    typer.run(main)
