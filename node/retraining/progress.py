"""Show the steps of a long command on standard error, and turn its errors into one line."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskID, TaskProgressColumn, TextColumn, TimeElapsedColumn

from node.cli.terminal import sanitize_text
from node.errors import NodeError
from pipeline.inference.bundle import BundleError
from training.data.cases import TrainingError
from training.data.tables import TableError
from training.progress import ProgressReporter

_MAX_PRINTED_OMISSIONS = 20


@contextmanager
def open_reporter() -> Iterator[ProgressReporter]:
    """Yield a reporter that draws progress bars, and print its omissions on exit.

    Also makes the process's new files private, since they hold patients' pixels and identifiers.
    """
    os.umask(0o077)
    console = Console(stderr=True, highlight=False, markup=False, emoji=False, soft_wrap=True)
    columns = TextColumn("{task.description}"), BarColumn(), TaskProgressColumn(), TimeElapsedColumn()
    progress = Progress(*columns, console=console, disable=not console.is_terminal, redirect_stdout=False)
    task_ids: dict[str, TaskID] = {}
    logged_quarters: dict[str, int] = {}

    def show_progress(step: str, fraction: float) -> None:
        if step not in task_ids:
            task_ids[step] = progress.add_task(step, total=1)
        progress.update(task_ids[step], completed=fraction)
        # A log file gets one line per quarter.
        if progress.disable and logged_quarters.get(step) != (quarter := int(4 * fraction)):
            logged_quarters[step] = quarter
            console.print(f"{step}: {fraction:.0%}")

    reporter = ProgressReporter(
        show_progress=show_progress, show_message=lambda text: console.print(sanitize_text(text))
    )
    try:
        with progress:
            yield reporter
    except (TrainingError, TableError, BundleError, OSError) as error:
        raise NodeError(sanitize_text(str(error))) from error
    finally:
        for omission in reporter.omissions[:_MAX_PRINTED_OMISSIONS]:
            print(sanitize_text(omission), file=sys.stderr)
        if (remaining_count := len(reporter.omissions) - _MAX_PRINTED_OMISSIONS) > 0:
            print(f"{remaining_count} more were left out; a report lists all.", file=sys.stderr)
