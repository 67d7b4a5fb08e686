"""Write the report of an evaluation or of a training run, as one self-contained HTML file."""

import base64
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np
from jinja2 import Environment, PackageLoader, StrictUndefined

from training.evaluation.comparison import MAX_LOSS, Comparison
from training.evaluation.figures import Evaluation
from training.evaluation.scoring import ScanOutcome
from training.evaluation.thresholds import OperatingPoint, tabulate_thresholds

MAX_MINED_IMAGES = 400
_MAX_FROC_FALSE_POSITIVES = 3
_RESULT_NAMES = {
    (True, False): "Miss",
    (False, True): "False alarm",
    (True, True): "True positive",
    (False, False): "True negative",
}
"""By label and prediction, in the order of the report."""

Point = tuple[float, float]


class CaptionedImage(NamedTuple):
    name: str
    """Of the case that it shows."""
    caption: str
    jpeg: bytes


@dataclass(frozen=True, kw_only=True)
class TrainingStatistics:
    """What a recipe trained on."""

    step_count: int
    labelled_count: int
    """Normal, boxed and signed scans."""
    positive_count: int = 0
    """Positive scans without boxes."""
    unlabelled_count: int
    pseudo_negative_count: int
    mined_negatives: Sequence[CaptionedImage]
    """By descending score."""


@dataclass(frozen=True, kw_only=True)
class TrainingSummary:
    statistics: TrainingStatistics
    rejected_normals: Sequence[CaptionedImage]
    validation_count: int
    """The test scans that came from a validation list or split."""
    has_inserted_lesions: bool
    """The lesion-level figures include lesions that were inserted into the test scans."""
    passed_safety_check: bool
    comparison: Comparison
    recommendation: str


class Curve(NamedTuple):
    """Coordinates are fractions of the axes."""

    points: Sequence[Point]
    operating_point: Point


def write_evaluation_report(path: Path, evaluations: Sequence[Evaluation], omissions: Sequence[str]) -> None:
    """Write the report of one or two models on the same scans."""
    _render_report(path, "evaluation.html", evaluations, omissions, titles=["Model"] * len(evaluations))


def write_training_report(
    path: Path, old: Evaluation, new: Evaluation, summary: TrainingSummary, omissions: Sequence[str]
) -> None:
    """Write the report that compares a new model with the active one."""
    mined_negatives = summary.statistics.mined_negatives
    _render_report(
        path,
        "training.html",
        [old, new],
        omissions,
        titles=["Active model", "New model"],
        summary=summary,
        mined_images=mined_negatives[:MAX_MINED_IMAGES],
        main_sources=Counter(negative.name for negative in mined_negatives).most_common(5),
        max_loss=MAX_LOSS,
    )


def classify_outcome(outcome: ScanOutcome) -> str:
    """Name the cell of the 2 x 2 table that a scan falls in."""
    return "Partly labelled" if outcome.positive is None else _RESULT_NAMES[outcome.positive, outcome.suspicious]


def sort_studies(evaluations: Sequence[Evaluation]) -> list[tuple[ScanOutcome, ...]]:
    """List each scan's outcomes, one per model: any model's misses first, then false alarms, the worst first."""
    ranks = {name: rank for rank, name in enumerate(_RESULT_NAMES.values())}

    def rank_study(outcomes: tuple[ScanOutcome, ...]) -> tuple[int, float]:
        return min(
            (ranks.get(classify_outcome(outcome), len(ranks)), outcome.score if outcome.positive else -outcome.score)
            for outcome in outcomes
        )

    studies = zip(*(evaluation.outcomes for evaluation in evaluations), strict=True)
    # An outcome without a name holds only the lesions that were inserted into another listed scan.
    return sorted((outcomes for outcomes in studies if outcomes[0].name), key=rank_study)


def _render_report(
    path: Path, template: str, evaluations: Sequence[Evaluation], omissions: Sequence[str], **variables: object
) -> None:
    environment = Environment(loader=PackageLoader("training.evaluation"), autoescape=True, undefined=StrictUndefined)
    environment.filters["data_url"] = lambda jpeg: f"data:image/jpeg;base64,{base64.b64encode(jpeg).decode()}"
    environment.filters["result_name"] = classify_outcome
    metrics = evaluations[0].metrics
    has_both_labels = len(metrics.positive_scores) and len(metrics.negative_scores)
    page = environment.get_template(template).render(
        evaluations=evaluations,
        metrics=metrics,
        patient_count=len({outcome.patient for outcome in evaluations[0].outcomes}),
        figure_names=[name for name in evaluations[0].figures if any(name in e.measured_figures for e in evaluations)],
        roc_curves=[_make_roc_curve(evaluation) for evaluation in evaluations if has_both_labels],
        froc_curves=[_make_froc_curve(evaluation) for evaluation in evaluations if len(metrics.lesion_scores)],
        max_froc_false_positives=_MAX_FROC_FALSE_POSITIVES,
        threshold_tables=[tabulate_thresholds(evaluation.metrics, evaluation.threshold) for evaluation in evaluations],
        studies=sort_studies(evaluations),
        omissions=omissions,
        **variables,
    )
    path.write_text(page, encoding="utf-8")


def _make_roc_curve(evaluation: Evaluation) -> Curve:
    metrics = evaluation.metrics

    def compute_point(threshold: float) -> Point:
        point = OperatingPoint(threshold, metrics.get_confusion_matrix(threshold))
        return 1 - point.specificity.value, point.sensitivity.value

    # The curve turns only at a positive's score: just above it, and at it.
    scores = np.unique(metrics.positive_scores)[::-1].tolist()
    points = [compute_point(threshold) for score in scores for threshold in (score + 1e-9, score)]
    return Curve([(0, 0), *points, (1, 1)], (1 - metrics.get_patient_specificity(), metrics.get_patient_sensitivity()))


def _make_froc_curve(evaluation: Evaluation) -> Curve:
    metrics, threshold = evaluation.metrics, evaluation.threshold
    points = [(x, metrics.get_sensitivity_at(x * _MAX_FROC_FALSE_POSITIVES)) for x in np.linspace(0, 1, 151).tolist()]
    operating_x = metrics.get_false_positives_per_scan(threshold) / _MAX_FROC_FALSE_POSITIVES
    return Curve(points, (operating_x, metrics.get_lesion_sensitivity(threshold)))
