"""`node train`: gather the site's cases, train a model, and register it."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from datetime import date
from pathlib import Path
from typing import Literal

from node.cli.terminal import sanitize_text
from node.config import Config
from node.errors import NodeError
from node.models.registry import ModelRegistry
from node.retraining.progress import open_reporter
from node.retraining.sources import CaseSources, LabelledStudies, remove_duplicate_studies
from node.retraining.validation_set import ValidationSet
from node.retraining.work_directory import configure_training_process, open_work_directory, select_run_cases
from training.data.cases import Case
from training.progress import Deadline, ProgressReporter


@dataclass(frozen=True, kw_only=True)
class TrainingRequest:
    boxed_sets: Sequence[Path] = ()
    studies: LabelledStudies = field(default_factory=LabelledStudies)
    unlabelled: Sequence[Path] = ()
    since: date | None = None
    until: date | None = None
    """None for today, so that the request is unchanged when it is resumed tomorrow."""
    excluded_names: Sequence[str] = ()
    kept_normals: Sequence[str] = ()
    from_scratch: bool = False
    recipe: Literal["lean", "paper"] = "lean"
    max_steps: int | None = None
    seed: int = 0


def run_training(config: Config, request: TrainingRequest, deadline: Deadline) -> None:
    """Train from the active model, register the result without promoting it, and print the verdict."""
    with open_reporter() as reporter:
        configure_training_process()
        from training.recipes.context import TrainingContext
        from training.recipes.run import train_model

        registry = ModelRegistry(config.node.data_dir)
        parent = registry.get_active_directory()
        cases = gather_cases(config, request, CaseSources(config, parent, reporter, deadline), reporter)
        with open_work_directory(config.node.data_dir, parent.name, config.model.threshold, request) as directory:
            cases = select_run_cases(directory, cases, reporter)
            context = TrainingContext(
                parent=parent,
                threshold=config.model.threshold,
                directory=directory,
                deadline=deadline,
                max_steps=request.max_steps,
                seed=request.seed,
                kept_normals=request.kept_normals,
                reporter=reporter,
            )
            result = train_model(context, cases, recipe_name=request.recipe, from_scratch=request.from_scratch)
            entry = registry.add(result.bundle.directory, report=result.report)
    summary, statistics = result.summary, result.summary.statistics
    for normal in summary.rejected_normals:
        print(sanitize_text(f"left out {normal.name}, listed as normal: {normal.caption}"))
    if summary.rejected_normals:
        print("The report shows these studies. If one is truly normal, train again with --keep-normal NAME.")
    print(f"mined {len(statistics.mined_negatives)} negatives")
    print(
        f"took {statistics.pseudo_negative_count} pseudo-negatives from {statistics.unlabelled_count} unlabelled scans"
    )
    if statistics.positive_count:
        print(f"trained on {statistics.positive_count} positive scans without boxes")
    print(f"model: {entry.id}, listed and not active")
    if positive_count := len(result.old.metrics.positive_scores):
        print(
            f"Tested on {positive_count} positive and {len(result.old.metrics.negative_scores)} negative scans, "
            f"{summary.validation_count} of them from the validation list."
        )
    else:
        print("Real sensitivity was not measured: the check was on inserted lesions.")
    print(*summary.comparison.reasons, summary.recommendation, f"report: {entry.report}", sep="\n")


def gather_cases(
    config: Config, request: TrainingRequest, sources: CaseSources, reporter: ProgressReporter
) -> list[Case]:
    """Gather the cases to train on, and the site's validation cases, which have the split `validation`."""
    studies = sources.read_labelled_studies(request.studies)
    validation_set = ValidationSet(config.node.data_dir)
    validation_cases = sources.read_validation_set(validation_set)
    offered = remove_duplicate_studies(
        [
            *map(sources.read_boxed_set, request.boxed_sets),
            studies,
            *map(sources.read_directory, request.unlabelled),
            sources.retrieve_period(request.since, request.until or date.today()) if request.since else [],
        ]
    )
    signed = sources.read_signed_scans()
    known_names = {name for case in (*signed, *offered, *validation_cases) for name in (case.name, case.study_uid)}
    for option, names in (("--exclude", request.excluded_names), ("--keep-normal", request.kept_normals)):
        if unknown_names := set(names) - known_names:
            raise NodeError(f"{option}: no scan is named {', '.join(sorted(unknown_names))}")
    # A signed scan is kept although its study is withheld: it is the corrected resend, or the repeat acquisition.
    cases = remove_duplicate_studies([signed, sources.remove_withheld_studies(offered)])
    training_cases = [case for case in cases if not validation_set.contains_patient(case)]
    if kept_out_count := len(cases) - len(training_cases):
        reporter.omissions.append(
            f"Left out {kept_out_count} scans of patients on whom this site validates; "
            "`node evaluate --release` releases them for training."
        )
    excluded_names = set(request.excluded_names)
    return [case for case in (*validation_cases, *training_cases) if not excluded_names & {case.name, case.study_uid}]
