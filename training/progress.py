"""Time limits and progress reporting for the steps of a long run."""

import math
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Self, TypeVar

from pipeline.analysis import RefusalError

Item = TypeVar("Item")
Value = TypeVar("Value")


@dataclass(frozen=True)
class Deadline:
    """A point in time on the clock of `time.monotonic`. The default never expires."""

    end: float = math.inf

    @classmethod
    def from_seconds(cls, seconds: float) -> Self:
        return cls(time.monotonic() + seconds)

    @property
    def remaining_seconds(self) -> float:
        return max(self.end - time.monotonic(), 0)

    def take_fraction(self, fraction: float) -> Self:
        """Return the deadline that expires after `fraction` of the remaining time."""
        return self.from_seconds(fraction * self.remaining_seconds)

    def reserve_seconds(self, seconds: float) -> Self:
        """Return the deadline that expires `seconds` earlier."""
        return replace(self, end=self.end - seconds)


NO_DEADLINE = Deadline()


@dataclass(frozen=True, kw_only=True)
class ProgressReporter:
    """Where a run reports to its user. The default shows nothing."""

    show_progress: Callable[[str, float], None] = lambda step, fraction: None
    """Called with the name of the current step and its completed fraction."""
    show_message: Callable[[str], None] = lambda message: None
    omissions: list[str] = field(default_factory=list)
    """One sentence for each input that was left out."""

    def with_prefix(self, prefix: str) -> Self:
        """Return a reporter that prefixes the name of each step, and shares `omissions` with this one."""
        return replace(self, show_progress=lambda step, fraction: self.show_progress(f"{prefix}: {step}", fraction))


def process_items(
    step: str,
    items: Sequence[Item],
    function: Callable[[Item], Value],
    reporter: ProgressReporter,
    deadline: Deadline = NO_DEADLINE,
) -> list[Value]:
    """Apply `function` to each item until `deadline`, and report the progress.

    An item that raises `RefusalError` gives no result. It is recorded as an omission, as are the unprocessed items.
    """
    results = []
    for index, item in enumerate(items):
        if not deadline.remaining_seconds:
            reporter.omissions.append(f"{step}: time ran out with {len(items) - index} of {len(items)} not done.")
            break
        try:
            results.append(function(item))
        except RefusalError as error:
            reporter.omissions.append(f"Left out {getattr(item, 'name', item)}: {error.reason}.")
        reporter.show_progress(step, (index + 1) / len(items))
    return results
