"""Decide whether a new model should replace the active one."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from enum import StrEnum

from training.evaluation.figures import Evaluation
from training.evaluation.intervals import Z_95, MetricEstimate, bootstrap_metrics
from training.evaluation.metrics import DetectionMetrics

MAX_LOSS = 0.05
"""The non-inferiority margin for lesion sensitivity, patient sensitivity and patient specificity."""
_MAX_LOST_MARK_FRACTION = 0.25
_MIN_MARKS_IN_POSITIVES = 20
_Z_POWER_80 = 0.8416
_RULE_OF_THREE_SCANS = 60
"""No event in this many scans bounds its rate below 1 in 20, with 95% confidence."""


class Verdict(StrEnum):
    BETTER = "Promote the new model."
    UNCLEAR = "Keep the active model: the new one is not clearly better."
    WORSE = "Keep the active model: the new one measured worse."


@dataclass(frozen=True, kw_only=True)
class Comparison:
    change: MetricEstimate
    """In false positives per scan: the new model's minus the old model's."""
    verdict: Verdict
    reasons: Sequence[str] = ()
    """Why the new model is worse, or what would settle an unclear verdict."""


def compare_models(old: Evaluation, new: Evaluation, safety_failures: Sequence[str] = ()) -> Comparison:
    """Compare two models on the same scans. `new` must not have had its operating point chosen on them."""

    def measure_change(old_metrics: DetectionMetrics, new_metrics: DetectionMetrics) -> list[float]:
        old_rate = old_metrics.get_false_positives_per_scan(old.threshold)
        return [new_metrics.get_false_positives_per_scan(new.threshold) - old_rate]

    (change,) = bootstrap_metrics(measure_change, old.outcomes, new.outcomes)
    differences = {
        name: new.figures[name].value - old.figures[name].value
        for name in ("Lesion sensitivity", "Patient sensitivity", "Patient specificity")
    }
    is_more_sensitive = differences["Lesion sensitivity"] > 0 or differences["Patient sensitivity"] > 0
    if is_more_sensitive:
        # A model that trades specificity for sensitivity is at another operating point, which is not worse.
        del differences["Patient specificity"]
    failures = [
        f"{name} fell from {old.figures[name].value:.2f} to {new.figures[name].value:.2f}."
        for name, difference in differences.items()
        if difference < -MAX_LOSS - 1e-9
    ]
    old_count, new_count = (
        evaluation.metrics.count_marks_in_positives(evaluation.threshold) for evaluation in (old, new)
    )
    if old_count >= _MIN_MARKS_IN_POSITIVES and new_count < (1 - _MAX_LOST_MARK_FRACTION) * old_count:
        failures.append(f"Marks in the positive studies fell from {old_count} to {new_count}.")
    if change.value > 0 and not is_more_sensitive:
        failures.append(f"False positives a scan rose by {change.value:.2f}, with no gain in sensitivity.")
    if reasons := [*safety_failures, *failures]:
        return Comparison(change=change, verdict=Verdict.WORSE, reasons=reasons)
    if change.high < 0:
        return Comparison(change=change, verdict=Verdict.BETTER)
    advice = _describe_required_studies(change, round(old.metrics.labelled_scan_count))
    return Comparison(change=change, verdict=Verdict.UNCLEAR, reasons=[advice])


def estimate_additional_scans(change: MetricEstimate, scan_count: int) -> int:
    """Estimate how many more scans give 80% power to show a change of the observed size, at a two-sided 5% level."""
    if not change.value or not change.is_measured:
        return max(_RULE_OF_THREE_SCANS - scan_count, 0)
    standard_error = (change.high - change.low) / (2 * Z_95)
    required_count = scan_count * ((Z_95 + _Z_POWER_80) * standard_error / change.value) ** 2
    return max(math.ceil(required_count) - scan_count, 1)


def _describe_required_studies(change: MetricEstimate, scan_count: int) -> str:
    if change.value > 0 and change.low > 0:
        return (
            "The new model is more sensitive and has more false positives. "
            "`node threshold --model ID` gives each model's specificity at one sensitivity."
        )
    count = 10 * math.ceil(estimate_additional_scans(change, scan_count) / 10)
    if not count:
        return f"The models have equally many false positives in {scan_count} studies; more studies would not help."
    return f"About {count:,} more negative studies in the validation list would settle it; this rests on {scan_count}."
