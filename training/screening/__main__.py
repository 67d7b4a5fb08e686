"""Trains the screening network into the shipped bundle: `python -m training.screening ../shared/bs80k`."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch
import typer
from rich.progress import track
from torch import nn

from pipeline.inference.bundle import SHIPPED_BUNDLE, Bundle, NetworkRecord
from pipeline.inference.screening import THUMBNAIL_COLUMNS, THUMBNAIL_ROWS
from training.data.bs80k import read_cases
from training.data.cases import Case
from training.detector.loop import flush_denormals
from training.export import export_network, load_weights
from training.screening.bodies import Body
from training.screening.examples import make_example

BATCH_SIZE = 32
NEGATIVE_WEIGHT = 2.0
"""Of an example that is no bone scan. Synthetic positives are far harder than real ones, which biases the logit."""


class ScreeningNetwork(nn.Module):
    """Maps a thumbnail to the three logits of `pipeline.inference.screening.Screening`."""

    def __init__(self) -> None:
        super().__init__()
        layers: list[nn.Module] = []
        channels = 1
        for width, stride in ((16, 2), (24, 2), (32, 2), (32, 1), (48, 2), (64, 2)):
            layers += nn.Conv2d(channels, width, 3, stride, 1, bias=False), nn.BatchNorm2d(width), nn.ReLU(inplace=True)
            channels = width
        self.trunk = nn.Sequential(*layers)
        self.head = nn.Linear(2 * channels, 3)

    def forward(self, thumbnails: torch.Tensor) -> torch.Tensor:
        features = self.trunk(thumbnails)
        logits: torch.Tensor = self.head(torch.cat([features.mean((2, 3)), features.amax((2, 3))], 1))
        return logits


def is_held_out(case: Case) -> bool:
    """Select the validation patients and a third of the unlabelled, enough to measure a refusal rate under 1%."""
    return case.split == "validation" or (case.split == "unlabelled" and int(case.patient) % 3 == 0)


@flush_denormals()
def train_network(bodies: Sequence[Body], *, step_count: int, initial_bundle: Path | None = None) -> ScreeningNetwork:
    """Train on examples generated from `bodies`, from the weights in `initial_bundle` or else from random ones."""
    torch.manual_seed(0)
    rng = np.random.default_rng(0)
    network = ScreeningNetwork().to(memory_format=torch.channels_last)
    if initial_bundle:
        load_weights(network, initial_bundle, "screening")
    optimiser = torch.optim.AdamW(network.parameters(), weight_decay=0.05, fused=True)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimiser, 5e-3, total_steps=step_count, pct_start=0.1)
    for _ in track(range(step_count), "Training"):
        batch = [make_example(bodies[index], rng) for index in rng.integers(len(bodies), size=BATCH_SIZE)]
        thumbnails, labels = (torch.from_numpy(np.array(column, np.float32)) for column in zip(*batch, strict=True))
        optimiser.zero_grad()
        _compute_loss(network(thumbnails[:, None]), labels).backward()
        optimiser.step()
        schedule.step()
    return network


def _compute_loss(logits: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
    """Return the cross-entropy of the three outputs. View position and mirroring count only for bone scans."""
    losses = nn.functional.binary_cross_entropy_with_logits(logits, labels, reduction="none")
    return torch.where(labels[:, 0] > 0, losses.sum(1), NEGATIVE_WEIGHT * losses[:, 0]).mean()


def main(data: Path, bundle: Path = SHIPPED_BUNDLE, steps: int = 4200, initial_bundle: Path | None = None) -> None:
    """Train on DATA, a directory with the layout of BS-80K, and write the network into the bundle."""
    cases = [case for case in read_cases(data) if not is_held_out(case)]
    bodies = [Body.from_view(view) for case in cases for view in case.read().views]
    command = f"python -m training.screening ../shared/bs80k --steps {steps}"
    if initial_bundle:
        command += f" --initial-bundle MODEL_{Bundle.open(initial_bundle).card.id}"
    network = train_network(bodies, step_count=steps, initial_bundle=initial_bundle)
    export_network(network, bundle, "screening", example=torch.zeros(1, 1, THUMBNAIL_ROWS, THUMBNAIL_COLUMNS))
    description = f"{len(cases)} patients of BS-80K, and other builds, poses, diseases and tracers made from them"
    Bundle.write_card(bundle, networks={"screening": NetworkRecord(data=description, command=command)})


if __name__ == "__main__":
    typer.run(main)
