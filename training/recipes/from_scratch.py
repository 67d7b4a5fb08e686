"""Train a new detector in the three stages of Cheng et al. (2021), with pseudo-negatives added in the last."""

from collections.abc import Sequence

import torch

from pipeline.inference.model import Model
from pipeline.scan import ViewPosition
from training.data.cases import Case, TrainingError
from training.detector.samples import Spot
from training.evaluation.calibration import UNCALIBRATED_THRESHOLDS
from training.evaluation.report import TrainingStatistics
from training.recipes.context import TrainingContext
from training.recipes.examples import Example, ExampleSource, PreparedScan, focus_on_spots
from training.recipes.mining import focus_on_negatives, mine_negatives, render_mined_negatives, select_pseudo_negatives
from training.recipes.recipe import Recipe
from training.recipes.trainer import Trainer

_LEARNING_RATE = 3e-3
_STEPS_PER_SCAN = 8
"""Over all stages. More steps only overfit a few hundred lesions."""


def train_from_scratch(
    context: TrainingContext, recipe: Recipe, cases: Sequence[Case]
) -> tuple[torch.nn.Module, TrainingStatistics]:
    """Train on one class, then on two with the mined negatives, then on all labels and the pseudo-negatives."""
    labelled_cases = [case for case in cases if case.labels]
    labelled = recipe.prepare_scans(context, "Reading", labelled_cases, context.parent_model, time_fraction=0.15)
    first_class = _make_metastasis_sources(labelled)
    if not first_class[0].examples:
        raise TrainingError("training from scratch needs scans with boxed metastases: give --data, or sign some")
    if unboxed_count := sum(bool(case.positive) for case in cases):
        context.reporter.omissions.append(f"Left out {unboxed_count} positives: training from scratch needs boxes.")
    torch.manual_seed(context.seed)
    trainer = Trainer(context, recipe.make_network(context.parent_model.card.detector), _LEARNING_RATE)
    steps = context.max_steps or _STEPS_PER_SCAN * len(labelled)

    def export_model(name: str) -> Model:
        return Model(recipe.write_bundle(context, name, trainer.network, UNCALIBRATED_THRESHOLDS).directory)

    trainer.run_stage("Stage 1 of 3", recipe.make_loss(first_class), steps=steps // 4, time_fraction=0.2)

    normal_cases = [scan.case for scan in labelled if scan.annotations.labels and not scan.case.metastasis_count]
    mined = recipe.prepare_scans(
        context, "Mining false positives", normal_cases, export_model("stage-1"), time_fraction=0.15
    )
    second_class = _make_mined_sources(mined)
    trainer.run_stage(
        "Stage 2 of 3", recipe.make_loss(first_class + second_class), steps=steps // 4, time_fraction=0.25
    )

    model, unlabelled_cases = export_model("stage-2"), [case for case in cases if not case.is_labelled]
    unlabelled = recipe.prepare_scans(context, "Finding pseudo-negatives", unlabelled_cases, model, time_fraction=0.35)
    pseudo_negatives = select_pseudo_negatives(context, unlabelled, model)
    examples = [Example(scan, scan.annotations.labels) for scan in labelled if scan.annotations.labels]
    sources = [
        ExampleSource(40, focus_on_spots(examples, lambda spot: spot.metastasis > 0)),
        ExampleSource(10, focus_on_spots(examples, lambda spot: spot.benign > 0)),
        ExampleSource(25, examples),
        ExampleSource(15, focus_on_negatives([Example(scan, scan.annotations.labels) for scan in mined])),
        ExampleSource(10, list(map(_label_as_negative, pseudo_negatives))),
    ]
    trainer.run_stage("Stage 3 of 3", recipe.make_loss(sources), steps=steps - 2 * (steps // 4))
    return trainer.network, TrainingStatistics(
        step_count=trainer.step_count,
        labelled_count=len(labelled),
        unlabelled_count=len(unlabelled),
        pseudo_negative_count=len(pseudo_negatives),
        mined_negatives=render_mined_negatives(recipe, mined),
    )


def _make_metastasis_sources(scans: Sequence[PreparedScan]) -> list[ExampleSource]:
    """Make the first class: the views that contain a metastasis, with the metastases as their only targets."""
    examples = []
    for scan in scans:
        targets = {
            position: metastases
            for position, spots in scan.annotations.labels.items()
            if (metastases := [spot for spot in spots if spot.metastasis > 0.5])
        }
        if targets:
            examples.append(Example(scan, targets))
    return [ExampleSource(35, focus_on_spots(examples, lambda spot: True)), ExampleSource(25, examples)]


def _make_mined_sources(normals: Sequence[PreparedScan]) -> list[ExampleSource]:
    """Make the second class: the normals, with each mined negative as a benign target."""
    examples = []
    for scan in normals:
        targets: dict[ViewPosition, list[Spot]] = {position: [] for position in scan.annotations.labels}
        for negative in mine_negatives(scan):
            targets[negative.position].append(Spot(negative.spot.box, benign=1))
        examples.append(Example(scan, targets))
    return [ExampleSource(30, focus_on_negatives(examples)), ExampleSource(10, examples)]


def _label_as_negative(scan: PreparedScan) -> Example:
    return Example(scan, dict.fromkeys(scan.annotations.detections, ()))
