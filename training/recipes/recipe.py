"""The interface between a training procedure and the input, network and loss that it trains."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import ClassVar, Literal

import torch

from pipeline.inference.bundle import Bundle, DetectorDescription, Thresholds
from pipeline.inference.model import Model
from pipeline.scan import Box, Image, ViewPosition
from training.data.cases import Case
from training.detector.loop import LossFunction
from training.evaluation.scoring import ScanOutcome
from training.export import export_detector
from training.recipes.context import TrainingContext
from training.recipes.examples import Annotations, Arrays, ExampleSource, PreparedScan, store_scan


class Recipe(ABC):
    name: ClassVar[Literal["lean", "paper"]]
    channel_count: ClassVar[int]

    @abstractmethod
    def prepare_scan(self, case: Case, model: Model) -> tuple[Arrays, Annotations]:
        """Compute the arrays to train on, and map the case's labels and the model's detections onto them."""

    @abstractmethod
    def make_network(self, description: DetectorDescription) -> torch.nn.Module:
        """Make a detector with random weights."""

    @abstractmethod
    def make_loss(self, sources: Sequence[ExampleSource]) -> LossFunction:
        """Make the function that draws an augmented batch from `sources` and computes a network's loss on it."""

    @abstractmethod
    def score_case(self, case: Case, model: Model) -> ScanOutcome:
        """Score the case on the region that this recipe reads."""

    @abstractmethod
    def locate_box(self, arrays: Arrays, position: ViewPosition, box: Box) -> tuple[Image, Box]:
        """Return an image of counts that shows `box` of the view at `position`, and the box in that image."""

    def prepare_scans(
        self, context: TrainingContext, step: str, cases: Sequence[Case], model: Model, *, time_fraction: float
    ) -> list[PreparedScan]:
        """Prepare and store as many of `cases` as `time_fraction` of the remaining time allows."""
        directory = context.directory / "examples"
        return context.process_items(
            step, cases, lambda case: store_scan(case, model, directory, self.prepare_scan), time_fraction=time_fraction
        )

    def write_bundle(
        self, context: TrainingContext, name: str, network: torch.nn.Module, thresholds: Thresholds
    ) -> Bundle:
        """Write a bundle of `network` and the parent's other networks into the run's directory."""
        directory = context.directory / name
        export_detector(network, directory, channel_count=self.channel_count, parent=context.parent)
        return Bundle.write_card(
            directory, parent=context.parent_model.id, recipe=self.name, thresholds=thresholds, measured_worse=False
        )
