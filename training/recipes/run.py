"""One training run: check the labels, hold patients out, train, judge the new model, and write the report."""

import time
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

from pipeline.inference.bundle import Bundle, NetworkRecord
from pipeline.inference.model import Model
from training.data.cases import Case, TrainingError, select_held_out_patients, split_cases
from training.evaluation.comparison import Comparison, Verdict, compare_models
from training.evaluation.figures import Evaluation
from training.evaluation.report import TrainingSummary, write_training_report
from training.evaluation.safety import check_safety
from training.recipes.context import TrainingContext
from training.recipes.fine_tuning import fine_tune
from training.recipes.from_scratch import train_from_scratch
from training.recipes.holdout import Holdout
from training.recipes.label_check import check_normals
from training.recipes.lean import LeanRecipe
from training.recipes.paper import PaperRecipe
from training.recipes.recipe import Recipe

RECIPES: dict[str, Recipe] = {recipe.name: recipe for recipe in (LeanRecipe(), PaperRecipe())}
_CLOSING_SECONDS = 10
"""For the export, the safety check and the report."""


@dataclass(frozen=True, kw_only=True)
class TrainingResult:
    bundle: Bundle
    report: Path
    old: Evaluation
    new: Evaluation
    summary: TrainingSummary


def train_model(
    context: TrainingContext,
    cases: Sequence[Case],
    *,
    recipe_name: Literal["lean", "paper"] = "lean",
    from_scratch: bool = False,
) -> TrainingResult:
    """Train a bundle in `context.directory`, and compare it with the parent on the held-out and validation patients."""
    recipe = RECIPES[recipe_name]
    from_scratch = from_scratch or recipe_name == "paper"
    context.directory.mkdir(parents=True, exist_ok=True)
    # In hash order, running out of time favours no source and no period. Validation scans are tested first.
    cases = sorted(cases, key=lambda case: (case.split != "validation", case.split_hash, case.name, case.study_uid))
    cases, rejected_normals = check_normals(context, cases)
    training_cases, test_cases = split_cases(cases, select_held_out_patients(cases))
    if not test_cases or not any(case.labels for case in training_cases):
        raise TrainingError(
            "training needs normal or labelled scans of at least two patients: give --normals or --data, or sign scans"
        )
    start_time = time.monotonic()
    holdout = Holdout.from_cases(context, recipe, test_cases)
    # A detector from scratch is scored twice: to calibrate it, and to judge it.
    reserved_seconds = (2.8 if from_scratch else 1.4) * (time.monotonic() - start_time) + _CLOSING_SECONDS
    training_context = replace(context, deadline=context.deadline.reserve_seconds(reserved_seconds))
    if from_scratch:
        network, statistics = train_from_scratch(training_context, recipe, training_cases)
    else:
        network, statistics = fine_tune(training_context, training_cases)
    if not statistics.step_count:
        raise TrainingError("the time ran out before training began: give more --minutes")

    directory = recipe.write_bundle(context, "bundle", network, context.parent_model.card.thresholds).directory
    thresholds, cross_fitted = holdout.calibrate_model(directory) if from_scratch else holdout.match_parent(directory)
    model = Model(Bundle.write_card(directory, thresholds=thresholds).directory)
    new = replace(cross_fitted, model=model.id)
    is_servable = recipe_name == "lean"
    safety_failures = check_safety(model) if is_servable else []
    comparison = compare_models(holdout.parent_evaluation, new, safety_failures)

    record = NetworkRecord(
        data=(
            f"{statistics.labelled_count} labelled or normal, {statistics.positive_count} positive and "
            f"{statistics.unlabelled_count} unlabelled scans"
        ),
        command=(
            f"node train --recipe {recipe_name} --seed {context.seed} --steps {statistics.step_count}"
            + " --from-scratch" * from_scratch
        ),
        figures={"lesions": "inserted" if holdout.inserted_cases else "real"}
        | {name: str(estimate) for name, estimate in new.measured_figures.items()},
    )
    is_worse = comparison.verdict is Verdict.WORSE
    bundle = Bundle.write_card(directory, networks={"detector": record}, measured_worse=is_worse)
    summary = TrainingSummary(
        statistics=statistics,
        rejected_normals=rejected_normals,
        validation_count=sum(case.split == "validation" for case in holdout.cases),
        has_inserted_lesions=bool(holdout.inserted_cases),
        passed_safety_check=is_servable and not safety_failures,
        comparison=comparison,
        recommendation=_format_recommendation(comparison, model.id, is_servable=is_servable),
    )
    report = context.directory / "report.html"
    write_training_report(report, holdout.parent_evaluation, new, summary, context.reporter.omissions)
    return TrainingResult(bundle=bundle, report=report, old=holdout.parent_evaluation, new=new, summary=summary)


def _format_recommendation(comparison: Comparison, model_id: str, *, is_servable: bool) -> str:
    if not is_servable:
        return "Keep the active model: the new one reads only the chest, and is for comparison."
    if comparison.verdict is Verdict.BETTER:
        return f"{Verdict.BETTER} The command is: node models promote {model_id}"
    return comparison.verdict
