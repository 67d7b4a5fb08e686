"""What a second hospital gains from retraining, by cross-validation over its patients.

    python -m benchmarks.hospital ../shared/paraguay ../shared/bs80k runs/hospital --bundle BUNDLE

BUNDLE must never have seen the hospital's patients. Each fold's model is fine-tuned as by `node train`, with its check
of the normals. Finished folds are kept in the work directory, so the same command resumes.
"""

import time
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from statistics import fmean
from typing import Annotated

import numpy as np
import typer
from pydantic import TypeAdapter

from pipeline.inference.model import Model
from training.data import bs80k, paraguay
from training.data.cases import make_folds
from training.evaluation.metrics import DetectionMetrics, count_at_least
from training.evaluation.scoring import ScanOutcome, score_case
from training.progress import ProgressReporter, process_items
from training.recipes.context import TrainingContext
from training.recipes.fine_tuning import fine_tune
from training.recipes.label_check import check_normals
from training.recipes.lean import LeanRecipe
from training.recipes.trainer import limit_threads

MISLABELLED_FRACTION = 0.08


@dataclass(frozen=True)
class Arm:
    title: str
    uses_positives: bool
    is_mislabelled: bool


@dataclass(frozen=True)
class FoldResult:
    hospital: list[ScanOutcome]
    source: list[ScanOutcome]
    """On BS-80K's validation patients; only for the first fold."""
    training_seconds: float = 0
    mislabelled_count: int = 0
    caught_count: int = 0


ARMS = {
    "normals": Arm("Mining on normals", uses_positives=False, is_mislabelled=False),
    "positives": Arm("And positives", uses_positives=True, is_mislabelled=False),
    "normals-mislabelled": Arm("Mining on normals, 8% mislabelled", uses_positives=False, is_mislabelled=True),
    "positives-mislabelled": Arm("And positives, 8% mislabelled", uses_positives=True, is_mislabelled=True),
}


def load_or_compute(path, value_type, compute):
    adapter = TypeAdapter(value_type)
    if not path.exists():
        path.write_bytes(adapter.dump_json(compute()))
    return adapter.validate_json(path.read_bytes())


def score_cases(cases, model):
    return process_items("Scoring", cases, lambda case: score_case(case, model), ProgressReporter())


class Experiment:
    def __init__(self, hospital_directory, bs80k_directory, work_directory, bundle):
        self.cases = paraguay.read_cases(hospital_directory)
        self.source_cases = [case for case in bs80k.read_cases(bs80k_directory) if case.split == "validation"]
        self.bundle, self.model = bundle, Model(bundle)
        self.directory = work_directory.absolute() / self.model.id
        (self.directory / "examples").mkdir(parents=True, exist_ok=True)
        self.rejected_names = load_or_compute(self.directory / "rejected.json", set[str], self.find_rejected_names)
        self.baseline = load_or_compute(self.directory / "baseline.json", FoldResult, self.score_baseline)

    def find_rejected_names(self):
        """Find the scans that the check would reject if they were listed as normal."""
        context = TrainingContext(parent=self.bundle, directory=self.directory)
        _, rejected = check_normals(context, [case.with_scan_label(False) for case in self.cases])
        return {image.name for image in rejected}

    def score_baseline(self):
        return FoldResult(score_cases(self.cases, self.model), score_cases(self.source_cases, self.model))

    def run_fold(self, arm, test_patients, source_cases, directory, seed, steps):
        training_cases = [case for case in self.cases if case.patient not in test_patients]
        normals, positives = ([case for case in training_cases if case.positive is label] for label in (False, True))
        count = round(MISLABELLED_FRACTION * len(normals)) if arm.is_mislabelled else 0
        random = np.random.default_rng(seed)
        normals, positives = ([cases[i] for i in random.permutation(len(cases))] for cases in (normals, positives))
        mislabelled = [case.with_scan_label(False) for case in positives[:count]]
        accepted = [case for case in normals[count:] + mislabelled if case.name not in self.rejected_names]

        directory.mkdir(exist_ok=True)
        if not (directory / "examples").exists():
            (directory / "examples").symlink_to(self.directory / "examples")
        context = TrainingContext(parent=self.bundle, directory=directory, max_steps=steps, seed=seed)
        start_time = time.process_time()
        network, _ = fine_tune(context, accepted + positives[count:] * arm.uses_positives)
        training_seconds = time.process_time() - start_time
        model = Model(LeanRecipe().write_bundle(context, "bundle", network, self.model.thresholds).directory)
        outcomes = score_cases([case for case in self.cases if case.patient in test_patients], model)
        caught_count = sum(case.name in self.rejected_names for case in mislabelled)
        return FoldResult(outcomes, score_cases(source_cases, model), training_seconds, len(mislabelled), caught_count)

    def run_arm(self, name, fold_count, seed, steps):
        results = []
        for fold, patients in enumerate(make_folds(self.cases, fold_count)):
            directory = self.directory / f"{name}-{steps}-steps-seed-{seed}-fold-{fold + 1}-of-{fold_count}"
            source_cases = self.source_cases if fold == 0 else []
            run = partial(self.run_fold, ARMS[name], patients, source_cases, directory, seed, steps)
            results.append(load_or_compute(directory.with_suffix(".json"), FoldResult, run))
        return results


def measure_row(folds, thresholds_by_fold):
    """Pool the false positives and true negatives at each fold's thresholds, and average the folds' AUCs."""
    metrics = [DetectionMetrics(fold.hospital) for fold in folds]
    negative_count = sum(len(fold.negative_scores) for fold in metrics)
    values = []
    for thresholds in zip(*thresholds_by_fold, strict=True):
        pairs = list(zip(metrics, thresholds, strict=True))
        false_count = sum(count_at_least(fold.false_positive_scores, threshold) for fold, threshold in pairs)
        true_negatives = sum(fold.get_confusion_matrix(threshold).true_negatives for fold, threshold in pairs)
        values += [false_count / negative_count, true_negatives / negative_count]
    source, auc = DetectionMetrics(folds[0].source), fmean(fold.get_patient_auc() for fold in metrics)
    return [*values, auc, source.get_average_precision(), source.get_view_auc()]


def find_thresholds(folds, sensitivities_by_fold):
    """Find the highest threshold at which each fold's model reaches each of the fold's sensitivities."""
    return [
        list(map(DetectionMetrics(fold.hospital).find_patient_threshold, sensitivities))
        for fold, sensitivities in zip(folds, sensitivities_by_fold, strict=True)
    ]


def print_row(title, rows):
    """Print one table row, with each seed's value in each cell."""
    cells = (", ".join(f"{value:.2f}" for value in column) for column in zip(*rows, strict=True))
    print(f"| {title} | {' | '.join(cells)} |", flush=True)


def main(
    hospital_directory: Path,
    bs80k_directory: Path,
    work_directory: Path,
    bundle: Annotated[Path, typer.Option(help="The model to start from.")],
    folds: int = 5,
    seeds: int = 2,
    steps: int = 500,
    sensitivity: Annotated[float, typer.Option(help="A second patient sensitivity, beside the model's own.")] = 0.8,
    arm: Annotated[list[str] | None, typer.Option(help=f"Any of {', '.join(ARMS)}; all if none.")] = None,
):
    limit_threads()
    experiment = Experiment(hospital_directory, bs80k_directory, work_directory, bundle)
    baseline, threshold = experiment.baseline, experiment.model.thresholds.metastasis
    baseline_folds = [
        FoldResult([outcome for outcome in baseline.hospital if outcome.patient in patients], baseline.source)
        for patients in make_folds(experiment.cases, folds)
    ]
    targets = [(DetectionMetrics(fold.hospital).get_patient_sensitivity(), sensitivity) for fold in baseline_folds]
    sensitivities = DetectionMetrics(baseline.hospital).get_patient_sensitivity(), sensitivity
    for label, name in ((True, "positives"), (False, "negatives")):
        names = [outcome.name for outcome in baseline.hospital if outcome.positive is label]
        print(f"The check of normals rejects {len(experiment.rejected_names & set(names))} of {len(names)} {name}.")
    headings = [f"{figure} at {value:.2f}" for value in sensitivities for figure in ("False positives", "Specificity")]
    print(f"\n| | {' | '.join(headings)} | Patient AUC | BS-80K AP | BS-80K view AUC |\n{'|---' * 8}|")
    print_row("Before", [measure_row(baseline_folds, [(threshold, threshold)] * folds)])
    print_row("A new threshold alone", [measure_row(baseline_folds, find_thresholds(baseline_folds, targets))])
    results = []
    for name in arm or ARMS:
        results_by_seed = [experiment.run_arm(name, folds, seed, steps) for seed in range(seeds)]
        print_row(
            ARMS[name].title,
            [measure_row(seed_folds, find_thresholds(seed_folds, targets)) for seed_folds in results_by_seed],
        )
        results += [fold for seed_folds in results_by_seed for fold in seed_folds]
    print(
        f"\nThe check left out {sum(fold.caught_count for fold in results)} of "
        f"{sum(fold.mislabelled_count for fold in results)} mislabelled scans. "
        f"The longest training took {max(fold.training_seconds for fold in results):.0f} core-seconds."
    )


if __name__ == "__main__":
    typer.run(main)
