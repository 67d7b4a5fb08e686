"""Mine a model's false positives on labelled scans, and select pseudo-negatives among unlabelled ones."""

from collections.abc import Sequence
from typing import NamedTuple

from pipeline.analyse import analyse_scan
from pipeline.analysis import RefusalError, Status
from pipeline.inference.model import Model
from pipeline.scan import Box, ViewPosition
from training.detector.samples import Spot
from training.evaluation.images import render_crop
from training.evaluation.report import MAX_MINED_IMAGES, CaptionedImage
from training.evaluation.scoring import compute_iou
from training.recipes.context import TrainingContext
from training.recipes.examples import Example, PreparedScan
from training.recipes.label_check import describe_gross_abnormality
from training.recipes.recipe import Recipe

MINING_SCORE = 0.1
"""A detection from this score up, where there is known to be no metastasis, is a mined negative."""


class MinedNegative(NamedTuple):
    scan: PreparedScan
    position: ViewPosition
    spot: Spot
    score: float


def mine_negatives(scan: PreparedScan) -> list[MinedNegative]:
    """List the detections on the scan's labelled views that touch no metastasis or equivocal box."""
    return [
        MinedNegative(scan, position, spot, score)
        for position, labels in scan.annotations.labels.items()
        for spot, score in scan.annotations.detections[position]
        if score >= MINING_SCORE and not overlaps_any(spot.box, [label for label in labels if label.metastasis])
    ]


def focus_on_negatives(examples: Sequence[Example]) -> list[Example]:
    """Focus on the mined negatives of each example's scan, each in proportion to its score."""
    return [
        Example(example.scan, example.targets, [negative.spot])
        for example in examples
        for negative in mine_negatives(example.scan)
        for _ in range(round(negative.score / MINING_SCORE))
    ]


def has_suspicious_spot(scan: PreparedScan, model: Model) -> bool:
    detections = scan.annotations.detections.values()
    return any(score >= model.thresholds.metastasis for view in detections for _, score in view)


def select_pseudo_negatives(
    context: TrainingContext, scans: Sequence[PreparedScan], model: Model
) -> list[PreparedScan]:
    """Select the unlabelled scans in which `model` detected nothing suspicious.

    A superscan or confluent disease may give no detection, so the parent's whole analysis must agree.
    """

    def check_scan(scan: PreparedScan) -> PreparedScan:
        if reason := describe_gross_abnormality(analyse_scan(scan.case.read(), context.parent_model)):
            raise RefusalError(Status.SKIPPED, reason)
        return scan

    candidates = [scan for scan in scans if not scan.case.is_labelled and not has_suspicious_spot(scan, model)]
    return context.process_items("Checking pseudo-negatives", candidates, check_scan, time_fraction=0.2)


def render_mined_negatives(recipe: Recipe, scans: Sequence[PreparedScan]) -> list[CaptionedImage]:
    """List the mined negatives of `scans` by descending score. Those beyond the report's limit get no image."""
    negatives = sorted((negative for scan in scans for negative in mine_negatives(scan)), key=lambda n: -n.score)
    return [
        CaptionedImage(
            scan.case.name,
            f"{position}, {score:.2f}",
            render_crop(*recipe.locate_box(scan.load_arrays(), position, spot.box)) if rank < MAX_MINED_IMAGES else b"",
        )
        for rank, (scan, position, spot, score) in enumerate(negatives)
    ]


def overlaps_any(box: Box, spots: Sequence[Spot]) -> bool:
    return bool(compute_iou(box, [spot.box for spot in spots]).any())
