"""The settings that all steps of one training run share."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

from pipeline.inference.model import Model
from training.progress import NO_DEADLINE, Deadline, Item, ProgressReporter, Value, process_items


@dataclass(frozen=True, kw_only=True)
class TrainingContext:
    parent: Path
    """The bundle that supplies the detector to fine-tune, and the other networks."""
    threshold: float | None = None
    """The site's own threshold, if it has one."""
    directory: Path
    """Holds the examples and checkpoints, from which an interrupted run resumes."""
    deadline: Deadline = NO_DEADLINE
    max_steps: int | None = None
    """None lets the recipe choose by the number of scans."""
    seed: int = 0
    kept_normals: Collection[str] = ()
    """Names or study UIDs of normals that are exempt from the label check."""
    reporter: ProgressReporter = field(default_factory=ProgressReporter)

    @cached_property
    def parent_model(self) -> Model:
        return Model(self.parent, threshold=self.threshold)

    def process_items(
        self, step: str, items: Sequence[Item], function: Callable[[Item], Value], *, time_fraction: float
    ) -> list[Value]:
        """Apply `function` to each item, for at most `time_fraction` of the remaining time."""
        return process_items(step, items, function, self.reporter, self.deadline.take_fraction(time_fraction))
