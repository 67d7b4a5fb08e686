"""95% confidence intervals: score intervals for proportions, rates and AUCs, and a bootstrap over patients."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from math import isnan, nan, sqrt
from typing import NamedTuple

import numpy as np

from training.evaluation.metrics import DetectionMetrics
from training.evaluation.scoring import ScanOutcome

Z_95 = 1.959964
_BOOTSTRAP_ROUNDS = 300


class MetricEstimate(NamedTuple):
    """A value with its 95% interval."""

    value: float
    low: float
    high: float

    @property
    def is_measured(self) -> bool:
        return not isnan(self.value)

    def __str__(self) -> str:
        return f"{self.value:.2f} ({self.low:.2f} to {self.high:.2f})" if self.is_measured else "not measured"


NOT_MEASURED = MetricEstimate(nan, nan, nan)


def estimate_proportion(proportion: float, sample_size: float) -> MetricEstimate:
    """Attach the Wilson score interval to a proportion."""
    if isnan(proportion) or not sample_size:
        return NOT_MEASURED
    correction = Z_95**2 / sample_size
    centre = (proportion + correction / 2) / (1 + correction)
    radius = sqrt(correction * proportion * (1 - proportion) + correction**2 / 4) / (1 + correction)
    return MetricEstimate(proportion, max(centre - radius, 0), min(centre + radius, 1))


def estimate_rate(rate: float, scan_count: float) -> MetricEstimate:
    """Attach the Poisson score interval to a count per scan."""
    if isnan(rate):
        return NOT_MEASURED
    correction = Z_95**2 / scan_count
    centre, radius = rate + correction / 2, sqrt(correction * rate + correction**2 / 4)
    return MetricEstimate(rate, max(centre - radius, 0), centre + radius)


def estimate_auc(auc: float, positive_count: int, negative_count: int) -> MetricEstimate:
    """Attach a score interval to an AUC: all values within 1.96 of their own Hanley-McNeil standard error of it."""
    if isnan(auc):
        return NOT_MEASURED
    values = np.append(np.linspace(0, 1, 1001), auc)
    terms = (positive_count - 1) * (1 - values) / (2 - values) + (negative_count - 1) * values / (1 + values)
    variances = values * (1 - values) * (1 + terms) / (positive_count * negative_count)
    accepted = values[(values - auc) ** 2 <= Z_95**2 * variances]
    return MetricEstimate(auc, float(accepted.min()), float(accepted.max()))


def bootstrap_metrics(
    measure: Callable[..., Sequence[float]], *outcomes_by_model: Sequence[ScanOutcome]
) -> list[MetricEstimate]:
    """Estimate each value that `measure` returns, with a percentile interval from resampling the patients.

    `measure` gets one `DetectionMetrics` per model, all of the same resampled patients.
    """
    indexes_by_patient = defaultdict(list)
    for index, outcome in enumerate(outcomes_by_model[0]):
        indexes_by_patient[outcome.patient].append(index)
    groups = list(indexes_by_patient.values())
    random = np.random.default_rng(0)
    samples = []
    for _ in range(_BOOTSTRAP_ROUNDS):
        indexes = [index for group in random.integers(len(groups), size=len(groups)) for index in groups[group]]
        samples.append(measure(*(DetectionMetrics([outcomes[i] for i in indexes]) for outcomes in outcomes_by_model)))
    values = measure(*map(DetectionMetrics, outcomes_by_model))
    return [
        NOT_MEASURED
        if np.isnan(column).all()
        else MetricEstimate(value, *np.nanquantile(column, [0.025, 0.975]).tolist())
        for value, column in zip(values, np.transpose(samples), strict=True)
    ]
