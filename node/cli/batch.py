"""Runs `node analyse`, with its progress bar and its output."""

import sys
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress

from node.cli.listing import format_json_line, render_outcome
from node.config import Config
from node.errors import NodeError
from node.models.registry import ModelRegistry
from node.processing.batch import FileGroup, group_files, list_files, process_groups
from node.processing.pool import WorkerPool, count_usable_cores
from node.processing.settings import load_result_settings
from node.processing.tasks import ModelSpec, ScanJob
from pipeline.analysis import Status
from pipeline.inference.bundle import SHIPPED_BUNDLE, Bundle, BundleError
from sr_templates.result import ResultSettings


def analyse_files(
    paths: Sequence[Path],
    prior_paths: Sequence[Path],
    config_path: Path | None,
    output_directory: Path | None,
    *,
    as_json: bool,
    with_faint: bool,
) -> bool:
    """Print the outcome of each scan in `paths`, and return whether none failed."""
    config = Config.load(config_path) if config_path else None
    node = (config or Config()).node
    job_template = _prepare_job(config, output_directory)
    files, prior_files = list_files(paths), list_files(prior_paths) if prior_paths else []
    console = Console(soft_wrap=True, highlight=False)
    counts: Counter[Status] = Counter()
    pool = WorkerPool(min(count_usable_cores(), len(files)), node.analysis_timeout_seconds)
    with pool, _make_progress_bar(console, len(files)) as progress:
        priors = _select_analysable(group_files(pool, prior_files, node.skip_descriptions, lambda: None))
        bar = progress.add_task("Reading", total=len(files))
        groups = group_files(pool, files, node.skip_descriptions, lambda: progress.advance(bar))
        progress.reset(bar, total=len(groups), description="Analysing")
        for outcome in process_groups(pool, groups, priors, job_template, output_directory):
            if as_json:
                print(format_json_line(outcome, with_faint=with_faint), flush=True)
            else:
                console.print(render_outcome(outcome, with_faint=with_faint))
            counts[outcome.analysis.status] += 1
            progress.advance(bar)
    if counts.total() > 1 and not as_json:
        console.print(", ".join(f"{counts[status]} {status.replace('_', ' ')}" for status in Status if counts[status]))
    return not counts[Status.FAILED]


def _prepare_job(config: Config | None, output_directory: Path | None) -> ScanJob:
    """Verify the model, create `output_directory`, and return a job without files."""
    directory = ModelRegistry(config.node.data_dir).get_active_directory() if config else SHIPPED_BUNDLE
    try:
        model_id = Bundle.open(directory).card.id
        if output_directory:
            output_directory.mkdir(parents=True, exist_ok=True)
    except (BundleError, OSError) as error:
        raise NodeError(str(error)) from error
    return ScanJob(
        paths=(),
        model=ModelSpec(directory, config.model.threshold if config else None),
        model_id=model_id,
        settings=load_result_settings(config) if config else ResultSettings(),
        with_objects=output_directory is not None,
    )


def _select_analysable(priors: Sequence[FileGroup]) -> list[FileGroup]:
    refusals = [group.refusal for group in priors if group.refusal]
    if priors and len(refusals) == len(priors):
        raise NodeError(f"--prior holds no whole-body scan: {refusals[0].reason}")
    return [group for group in priors if not group.refusal]


def _make_progress_bar(console: Console, file_count: int) -> Progress:
    """Make a bar that shows on the terminal only, never among piped results."""
    terminal = console if console.is_terminal else Console(stderr=True)
    return Progress(
        *Progress.get_default_columns(),
        MofNCompleteColumn(),
        console=terminal,
        transient=True,
        redirect_stdout=sys.stdout.isatty(),
        disable=file_count == 1 or not terminal.is_terminal,
    )
