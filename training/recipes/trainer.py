"""Optimise a network within a run's limits, with a checkpoint for each stage."""

from dataclasses import dataclass
from functools import partial

import cv2
import torch

from training.detector.loop import LossFunction, Schedule, fit_network
from training.recipes.context import TrainingContext


@dataclass
class Trainer:
    context: TrainingContext
    network: torch.nn.Module
    learning_rate: float
    freeze_batch_norm: bool = False
    step_count: int = 0
    """Over all stages so far."""

    def run_stage(self, name: str, loss: LossFunction, *, steps: int, time_fraction: float = 1) -> None:
        """Train for `steps`, or until `time_fraction` of the remaining time is spent."""
        context = self.context
        seconds = context.deadline.take_fraction(time_fraction).remaining_seconds
        self.step_count += fit_network(
            self.network,
            loss,
            Schedule(
                steps=max(steps, 1),
                seconds=seconds,
                learning_rate=self.learning_rate,
                seed=context.seed,
                freeze_batch_norm=self.freeze_batch_norm,
            ),
            checkpoint=context.directory / f"{'-'.join(name.lower().split())}.safetensors",
            on_progress=partial(context.reporter.show_progress, name),
        )


def limit_threads() -> None:
    """Leave one core unused."""
    cv2.setNumThreads(1)
    torch.set_num_threads(max(1, torch.get_num_threads() - 1))
