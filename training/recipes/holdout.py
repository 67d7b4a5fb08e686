"""The test scans of a training run, on which the new model's operating point is chosen and judged by cross-fitting."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Self

from pipeline.inference.bundle import Bundle, Thresholds
from pipeline.inference.model import Model
from training.data.cases import Case, TrainingError
from training.data.synthetic import insert_lesions
from training.evaluation.calibration import calibrate_thresholds, choose_default_threshold
from training.evaluation.figures import Evaluation
from training.evaluation.metrics import DetectionMetrics
from training.evaluation.scoring import ScanOutcome
from training.evaluation.thresholds import compute_logit, cross_fit_outcomes, find_score_offset
from training.progress import process_items
from training.recipes.context import TrainingContext
from training.recipes.recipe import Recipe

_MIN_REAL_COUNT = 10
"""With fewer positive scans and fewer boxed lesions than this, sensitivity is also tested on inserted lesions."""
_AMPLE_POSITIVE_COUNT, _AMPLE_LESION_COUNT = 30, 100
"""With fewer of both, lowering the scores without losing any of them may still lose other patients' lesions."""


@dataclass(frozen=True, kw_only=True)
class Holdout:
    context: TrainingContext
    recipe: Recipe
    cases: Sequence[Case]
    inserted_cases: Sequence[Case]
    """Copies of the negative `cases` with synthetic lesions, if real ones are too few."""
    parent_evaluation: Evaluation
    """On `cases`, then on `inserted_cases`."""

    @classmethod
    def from_cases(cls, context: TrainingContext, recipe: Recipe, cases: Sequence[Case]) -> Self:
        """Score the parent on as many of `cases` as the time allows, and keep those."""
        model = context.parent_model
        real = context.process_items(
            "Testing the active model", cases, lambda case: (case, recipe.score_case(case, model)), time_fraction=0.15
        )
        if not real:
            raise TrainingError("no held-out scan could be tested. " + " ".join(context.reporter.omissions[:3]))

        def score_with_lesions(case: Case) -> tuple[Case, ScanOutcome]:
            inserted = insert_lesions(case, model, count=4, contrast=(0.5, 3), seed=context.seed)
            return inserted, _keep_lesions_only(recipe.score_case(inserted, model))

        metrics, inserted = DetectionMetrics([outcome for _, outcome in real]), []
        if max(len(metrics.positive_scores), len(metrics.lesion_scores)) < _MIN_REAL_COUNT:
            hosts = [case for case, outcome in real if not outcome.positive]
            inserted = context.process_items(
                "Testing on inserted lesions", hosts, score_with_lesions, time_fraction=0.08
            )
        return cls(
            context=context,
            recipe=recipe,
            cases=[case for case, _ in real],
            inserted_cases=[case for case, _ in inserted],
            parent_evaluation=Evaluation.from_model(model, [outcome for _, outcome in (*real, *inserted)]),
        )

    def match_parent(self, directory: Path) -> tuple[Thresholds, Evaluation]:
        """Offset a fine-tuned bundle's scores to the parent's sensitivity, at the site's threshold.

        Returns the thresholds that all test patients give, and the evaluation of that procedure by cross-fitting.
        """
        model = Model(directory, threshold=self.context.threshold)
        old, new = self.parent_evaluation, self._evaluate_model("Testing the new model", model)
        # Inserted lesions are easier to learn than real ones, so they never justify lowering the scores.
        is_ample = not self.inserted_cases and (
            len(old.metrics.positive_scores) >= _AMPLE_POSITIVE_COUNT
            or len(old.metrics.lesion_scores) >= _AMPLE_LESION_COUNT
        )
        find_offset = partial(find_score_offset, threshold=old.threshold, allow_negative=is_ample)
        outcomes = cross_fit_outcomes(old.outcomes, new.outcomes, new.threshold, find_offset)
        thresholds = model.card.thresholds.shift_scores(find_offset(old.metrics, new.metrics))
        return thresholds, replace(new, outcomes=outcomes)

    def calibrate_model(self, directory: Path) -> tuple[Thresholds, Evaluation]:
        """Calibrate a bundle that was trained from scratch and choose its threshold. Returns as `match_parent` does."""
        uncalibrated = Model(Bundle.write_card(directory, thresholds=Thresholds()).directory)
        thresholds = calibrate_thresholds(self._evaluate_model("Calibrating", uncalibrated).metrics)
        model = Model(Bundle.write_card(directory, thresholds=thresholds).directory)
        new = self._evaluate_model("Testing the new model", model)

        def find_offset(_: DetectionMetrics, metrics: DetectionMetrics) -> float:
            return compute_logit(new.threshold) - compute_logit(choose_default_threshold(metrics.positive_scores))

        outcomes = cross_fit_outcomes(self.parent_evaluation.outcomes, new.outcomes, new.threshold, find_offset)
        return thresholds, replace(new, outcomes=outcomes)

    def _evaluate_model(self, step: str, model: Model) -> Evaluation:
        cases = [*self.cases, *self.inserted_cases]
        outcomes = process_items(step, cases, lambda case: self.recipe.score_case(case, model), self.context.reporter)
        if len(outcomes) < len(cases):
            raise TrainingError(f"{len(cases) - len(outcomes)} test scans could no longer be read; train again")
        real_count = len(self.cases)
        return Evaluation.from_model(model, [*outcomes[:real_count], *map(_keep_lesions_only, outcomes[real_count:])])


def _keep_lesions_only(outcome: ScanOutcome) -> ScanOutcome:
    """Drop all but the lesion scores: the scan itself is already counted, without its inserted lesions."""
    return ScanOutcome(
        patient=outcome.patient, score=0, suspicious=False, positive=None, lesion_scores=outcome.lesion_scores
    )
