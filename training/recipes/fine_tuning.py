"""Fine-tune the active detector against its own false positives, without letting it forget lesions.

Normals alone would teach it to mark nothing. So the augmentation adds synthetic disease to them, and the detector is
held to its own detections wherever those are probably right: in positive scans, and in suspicious unlabelled ones.
"""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import torch
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn

from pipeline.scan import ViewPosition
from training.data.cases import Case, TrainingError
from training.detector.samples import Spot
from training.evaluation.report import TrainingStatistics
from training.export import load_weights
from training.recipes.context import TrainingContext
from training.recipes.examples import Example, ExampleSource, PreparedScan, SpotsByView, focus_on_spots
from training.recipes.lean import LeanRecipe
from training.recipes.mining import (
    focus_on_negatives,
    has_suspicious_spot,
    overlaps_any,
    render_mined_negatives,
    select_pseudo_negatives,
)
from training.recipes.trainer import Trainer

_LEARNING_RATE = 5e-4
_STEPS_PER_SCAN, _MAX_DEFAULT_STEPS = 5, 4000
"""More steps only overfit a small archive."""
_PARENT_WEIGHT = 0.5
"""The parent's training data is not available here. Averaging with its weights keeps most of what that data taught."""


def fine_tune(context: TrainingContext, cases: Sequence[Case]) -> tuple[torch.nn.Module, TrainingStatistics]:
    """Fine-tune the parent's detector on `cases`."""
    recipe, model = LeanRecipe(), context.parent_model
    prepare_scans = partial(recipe.prepare_scans, context, model=model)
    labelled = prepare_scans("Mining false positives", [case for case in cases if case.labels], time_fraction=0.2)
    if not labelled:
        raise TrainingError("no normal or labelled scan could be read in the time given")
    positives = prepare_scans("Reading positives", [case for case in cases if case.positive], time_fraction=0.15)
    unlabelled_cases = [case for case in cases if not case.is_labelled]
    unlabelled = prepare_scans("Finding pseudo-negatives", unlabelled_cases, time_fraction=0.3)
    pseudo_negatives = select_pseudo_negatives(context, unlabelled, model)

    corrected = [correct_detections(scan, scan.annotations.labels) for scan in labelled]
    cleared = [correct_detections(scan, dict.fromkeys(scan.annotations.detections, ())) for scan in pseudo_negatives]
    retained = [retain_detections(scan) for scan in unlabelled if has_suspicious_spot(scan, model)]
    weakly_labelled = list(map(label_strongest_spot, positives))
    sources = [
        ExampleSource(25, focus_on_spots(corrected, lambda spot: spot.metastasis > 0)),
        ExampleSource(35, focus_on_negatives(corrected)),
        ExampleSource(20, corrected),
        ExampleSource(10, cleared),
        ExampleSource(30, focus_on_spots(retained, lambda spot: spot.metastasis > 0.3)),
        ExampleSource(25, weakly_labelled),
        ExampleSource(30, focus_on_spots(weakly_labelled, lambda spot: spot.metastasis > 0.3)),
    ]
    trainer = Trainer(context, _load_parent_network(context), _LEARNING_RATE, freeze_batch_norm=True)
    steps = context.max_steps or min(_STEPS_PER_SCAN * (len(labelled) + len(positives)), _MAX_DEFAULT_STEPS)
    trainer.run_stage("Training", recipe.make_loss(sources), steps=steps)
    statistics = TrainingStatistics(
        step_count=trainer.step_count,
        labelled_count=len(labelled),
        positive_count=len(positives),
        unlabelled_count=len(unlabelled),
        pseudo_negative_count=len(pseudo_negatives),
        mined_negatives=render_mined_negatives(recipe, labelled),
    )
    return interpolate_weights(_load_parent_network(context), trainer.network, _PARENT_WEIGHT), statistics


def correct_detections(scan: PreparedScan, labels: SpotsByView) -> Example:
    """Make `labels` the only metastases. Benign outputs elsewhere are retained, since a normal has no boxes."""
    targets = {
        position: [
            *spots,
            *(
                spot._replace(metastasis=0)
                for spot, _ in scan.annotations.detections[position]
                if not overlaps_any(spot.box, spots)
            ),
        ]
        for position, spots in labels.items()
    }
    return Example(scan, targets)


def retain_detections(scan: PreparedScan) -> Example:
    """Make the model's own outputs the targets."""
    targets = {position: [spot for spot, _ in view] for position, view in scan.annotations.detections.items()}
    return Example(scan, targets, is_model_labelled=True)


def label_strongest_spot(scan: PreparedScan) -> Example:
    """Make the strongest spot in either view of a positive scan a lesion, and retain the other detections."""
    example = retain_detections(scan)
    strongest: tuple[ViewPosition, Spot] | None = max(
        ((position, spots[0]) for position, spots in example.targets.items() if spots),
        key=lambda entry: entry[1].metastasis,
        default=None,
    )
    if strongest is None:
        return replace(example, is_positive=True)
    position, spot = strongest
    targets = {**example.targets, position: [Spot(spot.box, metastasis=1), *example.targets[position][1:]]}
    return replace(example, targets=targets, focus=[spot], is_positive=True)


def interpolate_weights(first: torch.nn.Module, second: torch.nn.Module, first_weight: float) -> torch.nn.Module:
    """Return a network whose parameters are the weighted mean of both networks', with the buffers of `second`."""
    average = AveragedModel(first, multi_avg_fn=get_ema_multi_avg_fn(first_weight))
    average.update_parameters(first)
    average.update_parameters(second)
    return average.module


def _load_parent_network(context: TrainingContext) -> torch.nn.Module:
    network = LeanRecipe().make_network(context.parent_model.card.detector)
    load_weights(network, context.parent, "detector")
    return network
