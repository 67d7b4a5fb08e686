"""`node evaluate`: measure one or two models on labelled scans."""

import json
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from node.cli.terminal import format_table, sanitize_text
from node.config import Config
from node.retraining.progress import open_reporter
from node.retraining.scoring import evaluate_models, find_model_directory
from node.retraining.sources import CaseSources, LabelledStudies, remove_duplicate_studies
from node.retraining.validation_set import ValidationSet
from node.retraining.work_directory import configure_training_process, open_work_directory
from training.data.cases import Case
from training.evaluation.figures import Evaluation
from training.evaluation.intervals import MetricEstimate
from training.evaluation.report import classify_outcome, sort_studies, write_evaluation_report
from training.evaluation.thresholds import OperatingPoint, tabulate_thresholds
from training.progress import Deadline, ProgressReporter

_MAX_PRINTED_ERRORS = 40
_MAX_REPORT_IMAGES = 2000


@dataclass(frozen=True, kw_only=True)
class CrossValidationOptions:
    fold_count: int
    seconds: float
    max_steps: int | None
    from_scratch: bool


@dataclass(frozen=True, kw_only=True)
class EvaluationRequest:
    models: Sequence[str]
    """IDs or bundle directories; empty for the active model."""
    boxed_sets: Sequence[Path]
    studies: LabelledStudies
    cross_validation: CrossValidationOptions | None
    report: Path | None
    as_json: bool


def run_evaluation(config: Config, request: EvaluationRequest) -> None:
    """Evaluate, write the report if one is requested, and print the results."""
    options = request.cross_validation
    deadline = Deadline.from_seconds(options.seconds if options else math.inf)
    with open_reporter() as reporter:
        directories = [find_model_directory(config, name) for name in request.models] or [find_model_directory(config)]
        sources = CaseSources(config, directories[0], reporter, deadline)
        studies = read_validation_studies(config, sources, request.studies, reporter)
        boxed_sets = [sources.read_boxed_set(directory) for directory in request.boxed_sets]
        if options:
            cases = remove_duplicate_studies([*boxed_sets, studies])
            evaluations = [_cross_validate(config, cases, directories[0], options, deadline, reporter)]
        else:
            # A set that names its validation patients is judged on those, since models are trained on the others.
            boxed_sets = [[case for case in cases if case.split == "validation"] or cases for cases in boxed_sets]
            cases = [case for case in remove_duplicate_studies([*boxed_sets, studies]) if case.is_labelled]
            with_images = bool(request.report) and len(cases) <= _MAX_REPORT_IMAGES
            if request.report and not with_images:
                reporter.omissions.append(
                    f"Left out the images: a report has them for {_MAX_REPORT_IMAGES} scans at most."
                )
            evaluations = evaluate_models(config, directories, cases, reporter, with_images=with_images)
        if request.report:
            write_evaluation_report(request.report, evaluations, reporter.omissions)
    if request.as_json:
        records = list(map(_convert_to_json, evaluations))
        second_record = records[1] if len(records) > 1 else None
        print(json.dumps(records[0] | {"left_out": reporter.omissions, "second_model": second_record}))
    else:
        print(*_format_results(evaluations), sep="\n")
        print(f"report: {request.report}" if request.report else "--report FILE shows each study with its image.")


def read_validation_studies(
    config: Config, sources: CaseSources, studies: LabelledStudies, reporter: ProgressReporter
) -> list[Case]:
    """Read `studies`, and add them to the site's validation set."""
    cases = sources.read_labelled_studies(studies)
    if cases:
        ValidationSet(config.node.data_dir).add_cases(cases)
        reporter.show_message(
            f"These {len({case.patient for case in cases})} patients are now kept out of training, and `node train` is "
            "judged on them. To release them for training, run `node evaluate --release` with the same studies."
        )
    return cases


def release_patients(config: Config, studies: LabelledStudies) -> None:
    """Remove the patients of `studies` from the validation set, or all patients if no studies are given."""
    with open_reporter() as reporter:
        sources = CaseSources(config, find_model_directory(config), reporter)
        cases = sources.read_labelled_studies(studies) if studies else None
        released_count = ValidationSet(config.node.data_dir).release_patients(cases)
    print(f"Released {released_count} patients for training. Do not validate on them a model that is trained on them.")


def convert_point_to_json(point: OperatingPoint) -> dict[str, object]:
    return {
        "threshold": point.threshold,
        "sensitivity": _convert_estimate_to_json(point.sensitivity),
        "specificity": _convert_estimate_to_json(point.specificity),
    } | point.confusion_matrix._asdict()


def _cross_validate(
    config: Config,
    cases: Sequence[Case],
    parent: Path,
    options: CrossValidationOptions,
    deadline: Deadline,
    reporter: ProgressReporter,
) -> Evaluation:
    configure_training_process()
    from training.recipes.context import TrainingContext
    from training.recipes.cross_validation import cross_validate

    identity = str(parent), options.fold_count, options.from_scratch, options.max_steps, config.model.threshold
    with open_work_directory(config.node.data_dir, identity, sorted(case.cache_key for case in cases)) as directory:
        context = TrainingContext(
            parent=parent,
            threshold=config.model.threshold,
            directory=directory,
            deadline=deadline,
            max_steps=options.max_steps,
            reporter=reporter,
        )
        return cross_validate(context, cases, options.fold_count, from_scratch=options.from_scratch)


def _format_results(evaluations: Sequence[Evaluation]) -> Iterator[str]:
    for evaluation in evaluations:
        metrics = evaluation.metrics
        yield (
            f"Model {evaluation.model}, threshold {evaluation.threshold:g}: {len(evaluation.outcomes)} scans, "
            f"{len(metrics.positive_scores)} positive, {len(metrics.negative_scores)} negative, "
            f"{len(metrics.lesion_scores)} boxed lesions"
        )
    rows = [["", *(evaluation.model for evaluation in evaluations)]] if len(evaluations) > 1 else []
    for name in evaluations[0].figures:
        if any(name in evaluation.measured_figures for evaluation in evaluations):
            rows.append([name, *(str(evaluation.measured_figures.get(name, "no marks")) for evaluation in evaluations)])
    yield from format_table(rows)
    yield "In brackets: 95% intervals. Figures are optimistic on patients that trained a model or chose its threshold."
    for evaluation in evaluations:
        matrix = evaluation.metrics.get_confusion_matrix()
        yield ""
        yield from format_table(
            [
                [evaluation.model, "Suspicious", "Not suspicious"],
                ["Positive", str(matrix.true_positives), str(matrix.false_negatives)],
                ["Negative", str(matrix.false_positives), str(matrix.true_negatives)],
            ]
        )
        errors = [outcome for (outcome,) in sort_studies([evaluation]) if outcome.positive is (not outcome.suspicious)]
        for outcome in errors[:_MAX_PRINTED_ERRORS]:
            yield f"{classify_outcome(outcome)}: {sanitize_text(outcome.name)}, score {outcome.score:.3f}"
        if len(errors) > _MAX_PRINTED_ERRORS:
            yield f"{len(errors) - _MAX_PRINTED_ERRORS} more misses and false alarms are listed by --report and --json."


def _convert_to_json(evaluation: Evaluation) -> dict[str, object]:
    return {
        "model": evaluation.model,
        "threshold": evaluation.threshold,
        "scans": len(evaluation.outcomes),
        "figures": {name: _convert_estimate_to_json(estimate) for name, estimate in evaluation.figures.items()},
        "confusion_matrix": evaluation.metrics.get_confusion_matrix()._asdict(),
        "thresholds": list(map(convert_point_to_json, tabulate_thresholds(evaluation.metrics, evaluation.threshold))),
        "studies": [
            {
                "name": outcome.name,
                "positive": outcome.positive,
                "score": outcome.score,
                "suspicious": outcome.suspicious,
            }
            for (outcome,) in sort_studies([evaluation])
        ],
    }


def _convert_estimate_to_json(estimate: MetricEstimate) -> dict[str, float] | None:
    return estimate._asdict() if estimate.is_measured else None
