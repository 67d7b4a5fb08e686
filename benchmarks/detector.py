"""Measures a bundle on both hospitals, and on added disease: `python -m benchmarks.detector BS80K PARAGUAY`."""

from collections import Counter
from enum import StrEnum
from pathlib import Path

import cv2
import numpy as np
import typer

from pipeline.analyse import analyse_scan
from pipeline.analysis import LesionClass
from pipeline.dicom.reading import read_scan
from pipeline.inference.bundle import SHIPPED_BUNDLE
from pipeline.inference.model import Model
from pipeline.synthetic.datasets import make_nm_dataset
from tests.added_disease import HostScan
from training.data import bs80k, paraguay
from training.evaluation.figures import Evaluation
from training.evaluation.metrics import DetectionMetrics
from training.evaluation.scoring import ScoredView, make_outcome, score_analysis


class Part(StrEnum):
    PARAGUAY = "paraguay"
    BS80K = "bs80k"
    LARGE = "large"
    BURDEN = "burden"


def measure_second_hospital(cases, model):
    analyses = [analyse_scan(read_scan([make_nm_dataset(case.read())], model), model) for case in cases]
    for name, estimate in Evaluation.from_model(model, list(map(score_analysis, cases, analyses))).figures.items():
        if name.startswith("Patient"):
            print(f"Paraguay, {name}: {estimate}")
    labels, scores = np.array(
        [(case.is_positive, analysis.score) for case, analysis in zip(cases, analyses, strict=True)]
    ).T
    for threshold in (0.1, 0.2, 0.3, 0.5, 0.7):
        sensitivity, specificity = (scores[labels == 1] >= threshold).mean(), (scores[labels == 0] < threshold).mean()
        print(f"  threshold {threshold}: sensitivity {sensitivity:.2f}, specificity {specificity:.2f}")
    negatives = [analysis for analysis, label in zip(analyses, labels, strict=True) if not label]
    for kind in (LesionClass.METASTASIS, LesionClass.EQUIVOCAL):
        count = sum(lesion.kind is kind for analysis in negatives for lesion in analysis.lesions)
        print(f"  {kind} lesions a negative: {count / len(negatives):.2f}")
    print(f"  with a warning: {sum(bool(analysis.warnings) for analysis in analyses)} of {len(cases)}")
    print("  ", dict(Counter(warning[:45] for analysis in analyses for warning in analysis.warnings)))


def measure_focal_lesions(cases, model):
    """BS-80K's boxes are focal lesions of any cause, so they are matched by focal score, and by both classes."""
    by_score, by_class = [], []
    for case in cases:
        analysis = analyse_scan(case.read(), model)
        scored, marked = [], []
        for view in analysis.views:
            labels = case.labels[view.aspect]
            scored.append(ScoredView(view.score, [(x.box, x.focal_score) for x in view.findings + view.faint], labels))
            marked.append(
                ScoredView(0, [(x.box, 1) for x in view.findings if x.kind is not LesionClass.BENIGN], labels)
            )
        by_score.append(make_outcome(case, scored, score=analysis.score, suspicious=analysis.suspicious))
        is_marked = any(view.detections for view in marked)
        by_class.append(make_outcome(case, marked, score=is_marked, suspicious=is_marked))
    figures = Evaluation.from_model(model, by_score).figures
    for name in ("View AUC", "Average precision", "Patient sensitivity", "Patient specificity"):
        print(f"BS-80K, {name}: {figures[name]}")
    both = DetectionMetrics(by_class)
    print(
        f"  suspicious or equivocal: patient sensitivity {both.get_patient_sensitivity():.2f}, lesion sensitivity "
        f"{both.get_lesion_sensitivity(1):.2f}, {both.get_false_positives_per_scan(1):.2f} false positives a patient"
    )


def measure_large_lesions(hosts, model, rng):
    for factor in (4, 8, 16):
        coverages, missed = [], []
        for host in hosts:
            for name, region in host.select_large_lesions().items():
                coverages.append(
                    host.measure_coverage(analyse_scan(host.raise_uptake(region, factor, rng), model), region)
                )
                missed += [name] * bool(coverages[-1] < 0.5)
        print(
            f"large lesions at {factor} times: {len(coverages) - len(missed)} of {len(coverages)} at least half "
            f"outlined as metastasis, median {np.median(coverages):.0%}; missed {missed}"
        )


def measure_burden(hosts, model, rng):
    for is_focal in (True, False):
        pairs = []
        for index, percent in enumerate(np.r_[np.geomspace(0.1, 2, 10), np.linspace(3, 15, 20)]):
            host = hosts[index % len(hosts)]
            region = host.draw_region(percent, rng, is_focal=is_focal)
            analysis = analyse_scan(host.raise_uptake(region, rng.uniform(3, 8), rng), model)
            pairs.append((host.compute_involvement(region), analysis.burden.involvement_percent))
        slope, intercept = np.polyfit(*np.transpose(pairs), 1)
        print(
            f"{'focal' if is_focal else 'confluent'} burden, {len(pairs)} scans: slope {slope:.2f}, intercept "
            f"{intercept:.2f}, r {np.corrcoef(np.transpose(pairs))[0, 1]:.3f}"
        )


def main(bs80k_directory: Path, paraguay_directory: Path, bundle: Path = SHIPPED_BUNDLE, only: Part | None = None):
    cv2.setNumThreads(1)
    model, rng = Model(bundle), np.random.default_rng(0)
    validation = [case for case in bs80k.read_cases(bs80k_directory) if case.split == "validation"]
    second_hospital = paraguay.read_cases(paraguay_directory)
    print(f"model {model.id}")
    if only in (None, Part.PARAGUAY):
        measure_second_hospital(second_hospital, model)
    if only in (None, Part.BS80K):
        measure_focal_lesions(validation, model)
    negatives = [
        case for cases in (validation, second_hospital) for case in [x for x in cases if not x.is_positive][:4]
    ]
    if only in (None, Part.LARGE):
        measure_large_lesions([HostScan(case.read(), model) for case in negatives], model, rng)
    if only in (None, Part.BURDEN):
        measure_burden([HostScan(case.read(), model, index % 2) for index, case in enumerate(negatives)], model, rng)


if __name__ == "__main__":
    typer.run(main)
