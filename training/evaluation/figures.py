"""The named figures by which a model is judged."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Self

from pipeline.inference.model import Model
from training.evaluation.intervals import (
    MetricEstimate,
    bootstrap_metrics,
    estimate_auc,
    estimate_proportion,
    estimate_rate,
)
from training.evaluation.metrics import DetectionMetrics, count_at_least
from training.evaluation.scoring import ScanOutcome


@dataclass(frozen=True, kw_only=True)
class Evaluation:
    """One model's outcomes on a set of scans."""

    model: str
    threshold: float
    outcomes: Sequence[ScanOutcome]

    @classmethod
    def from_model(cls, model: Model, outcomes: Sequence[ScanOutcome]) -> Self:
        return cls(model=model.id, threshold=model.thresholds.metastasis, outcomes=outcomes)

    @cached_property
    def metrics(self) -> DetectionMetrics:
        return DetectionMetrics(self.outcomes)

    @cached_property
    def figures(self) -> dict[str, MetricEstimate]:
        """Every figure by name. The names are keys of `node evaluate --json`."""
        return self._estimate_scan_figures() | self._estimate_lesion_figures()

    @property
    def measured_figures(self) -> dict[str, MetricEstimate]:
        """The figures that the labels can give."""
        return {name: estimate for name, estimate in self.figures.items() if estimate.is_measured}

    def _estimate_scan_figures(self) -> dict[str, MetricEstimate]:
        metrics = self.metrics
        positive_count, negative_count = len(metrics.positive_scores), len(metrics.negative_scores)
        view_counts = len(metrics.positive_view_scores), len(metrics.negative_view_scores)
        return {
            "Patient sensitivity": estimate_proportion(metrics.get_patient_sensitivity(), positive_count),
            "Patient specificity": estimate_proportion(metrics.get_patient_specificity(), negative_count),
            "Patient AUC": estimate_auc(metrics.get_patient_auc(), positive_count, negative_count),
            "View AUC": estimate_auc(metrics.get_view_auc(), *view_counts),
        }

    def _estimate_lesion_figures(self) -> dict[str, MetricEstimate]:
        """Widen each score interval to the bootstrap's, since the lesions of one patient are not independent."""
        resampled = bootstrap_metrics(
            lambda metrics: [estimate.value for estimate in self._estimate_as_independent(metrics).values()],
            self.outcomes,
        )
        return {
            name: MetricEstimate(estimate.value, min(estimate.low, other.low), max(estimate.high, other.high))
            for (name, estimate), other in zip(
                self._estimate_as_independent(self.metrics).items(), resampled, strict=True
            )
        }

    def _estimate_as_independent(self, metrics: DetectionMetrics) -> dict[str, MetricEstimate]:
        threshold, lesion_count = self.threshold, len(metrics.lesion_scores)
        detection_count = sum(
            count_at_least(scores, threshold) for scores in (metrics.lesion_scores, metrics.false_positive_scores)
        )
        return {
            "False marks a patient": estimate_rate(
                metrics.get_false_positives_per_scan(threshold), metrics.labelled_scan_count
            ),
            "Lesion sensitivity": estimate_proportion(metrics.get_lesion_sensitivity(threshold), lesion_count),
            "Lesion precision": estimate_proportion(metrics.get_lesion_precision(threshold), detection_count),
            "Lesion sensitivity at 0.5 false marks a patient": estimate_proportion(
                metrics.get_sensitivity_at(0.5), lesion_count
            ),
            "Average precision": estimate_proportion(metrics.get_average_precision(), lesion_count),
        }
