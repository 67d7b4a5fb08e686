"""Calibrates the shipped detector: its spots on BS-80K's validation patients, and its scans on Paraguay's diagnoses."""

from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy.special import expit
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import RepeatedStratifiedKFold

from pipeline.analyse import measure_scan
from pipeline.inference.bundle import Bundle, NetworkRecord, ScanCalibration, Thresholds
from pipeline.inference.model import Model
from pipeline.measurement.classification import compute_log_evidence
from training.data import bs80k, paraguay
from training.evaluation.calibration import fit_platt_scaling
from training.evaluation.figures import Evaluation
from training.evaluation.metrics import DetectionMetrics
from training.evaluation.scoring import score_case

_SPECIFICITY = 0.87
_EQUIVOCAL_SCORE = 0.125
_DATA = (
    "For research use. BS-80K (Huang et al., 2022): 397 patients with boxes, and 864 with model-labelled boxes. "
    "IICS-UNA Paraguay (Zenodo 13900966): 146 patients with model-labelled boxes, whose diagnoses chose the threshold"
)


class ScanFit(NamedTuple):
    calibration: ScanCalibration
    threshold: float

    def classify_scans(self, log_evidence: NDArray[np.float64]) -> NDArray[np.bool_]:
        return np.asarray(expit(self.calibration.slope * log_evidence + self.calibration.intercept) >= self.threshold)


def calibrate_bundle(directory: Path, bs80k_directory: Path, paraguay_directory: Path, command: str) -> Bundle:
    """Write the thresholds and the figures into the card of an uncalibrated bundle."""
    validation = [case for case in bs80k.read_cases(bs80k_directory) if case.split == "validation"]
    uncalibrated = Model(directory)
    calibration = fit_platt_scaling(DetectionMetrics([score_case(case, uncalibrated) for case in validation]))
    thresholds = Thresholds(calibration=calibration, metastasis=0.25, equivocal=_EQUIVOCAL_SCORE)

    cases, model = (
        paraguay.read_cases(paraguay_directory),
        Model(Bundle.write_card(directory, thresholds=thresholds).directory),
    )
    scans = (measure_scan(case.read(), model) for case in cases)
    log_evidence = np.array([compute_log_evidence(scan.marks, len(scan.views)) for scan in scans])
    labels = np.array([case.is_positive for case in cases])
    fit = fit_scan_score(log_evidence, labels)
    thresholds = thresholds.model_copy(update={"scan": fit.calibration, "metastasis": fit.threshold})

    model = Model(Bundle.write_card(directory, thresholds=thresholds).directory)
    figures = Evaluation.from_model(model, [score_case(case, model) for case in cases]).measured_figures
    record = NetworkRecord(
        data=_DATA,
        command=command,
        figures={"patients": "Paraguay, which chose the scan score and the threshold"}
        | {name: str(estimate) for name, estimate in figures.items() if name.startswith("Patient")}
        | cross_validate_threshold(log_evidence, labels),
    )
    return Bundle.write_card(directory, networks={"detector": record})


def fit_scan_score(log_evidence: NDArray[np.float64], labels: NDArray[np.bool_]) -> ScanFit:
    """Fit the probability of metastases, and choose the threshold that clears `_SPECIFICITY` of the negatives."""
    regression = LogisticRegression(C=10).fit(log_evidence[:, None], labels)
    calibration = ScanCalibration(
        slope=round(regression.coef_.item(), 3), intercept=round(regression.intercept_.item(), 3)
    )
    threshold = expit(calibration.slope * np.quantile(log_evidence[~labels], _SPECIFICITY) + calibration.intercept)
    return ScanFit(calibration, round(float(threshold), 2))


def cross_validate_threshold(log_evidence: NDArray[np.float64], labels: NDArray[np.bool_]) -> dict[str, str]:
    """Judge each patient by a fit to the others, in five folds repeated twenty times."""
    predictions, truths = [], []
    for train, test in RepeatedStratifiedKFold(n_splits=5, n_repeats=20, random_state=0).split(log_evidence, labels):
        predictions.append(fit_scan_score(log_evidence[train], labels[train]).classify_scans(log_evidence[test]))
        truths.append(labels[test])
    predicted, truth = np.concatenate(predictions), np.concatenate(truths)
    return {
        "Cross-validated sensitivity": f"{predicted[truth].mean():.2f}",
        "Cross-validated specificity": f"{1 - predicted[~truth].mean():.2f}",
    }
