"""Cross-validate a whole training run by patient."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from pipeline.inference.model import Model
from training.data.cases import Case, TrainingError, make_folds
from training.evaluation.figures import Evaluation
from training.evaluation.thresholds import compute_logit, shift_outcome
from training.progress import process_items
from training.recipes.context import TrainingContext
from training.recipes.run import RECIPES, train_model

_POOLED_THRESHOLD = 0.5
_TRAINING_TIME_FRACTION = 0.85


def cross_validate(
    context: TrainingContext, cases: Sequence[Case], fold_count: int, *, from_scratch: bool
) -> Evaluation:
    """Score each fold with a model that was trained, and had its operating point chosen, on the other folds.

    Each fold's scores are shifted so that its threshold is 0.5, and the folds can be pooled.
    """
    recipe, outcomes = RECIPES[context.parent_model.card.recipe], []
    for fold, patients in enumerate(make_folds(cases, fold_count)):
        fold_context = replace(
            context,
            directory=context.directory / str(fold),
            deadline=context.deadline.take_fraction(_TRAINING_TIME_FRACTION / (fold_count - fold)),
            reporter=context.reporter.with_prefix(f"Fold {fold + 1} of {fold_count}"),
        )
        training_cases = [replace(case, split="") for case in cases if case.patient not in patients]
        result = train_model(fold_context, training_cases, recipe_name=recipe.name, from_scratch=from_scratch)
        model = Model(result.bundle.directory, threshold=result.new.threshold)
        test_cases = [case for case in cases if case.patient in patients and case.is_labelled]
        offset = compute_logit(_POOLED_THRESHOLD) - compute_logit(model.thresholds.metastasis)
        outcomes += [
            shift_outcome(outcome, offset, _POOLED_THRESHOLD)
            for outcome in process_items(
                "Testing", test_cases, partial(recipe.score_case, model=model), fold_context.reporter
            )
        ]
    if not outcomes:
        raise TrainingError(f"none of {len(cases)} scans could be analysed")
    return Evaluation(model=f"{fold_count} folds", threshold=_POOLED_THRESHOLD, outcomes=outcomes)
