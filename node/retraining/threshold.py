"""`node threshold`: choose the site's threshold for a target sensitivity."""

import json

from node.cli.terminal import format_table
from node.config import Config
from node.errors import NodeError
from node.retraining.evaluate import convert_point_to_json, read_validation_studies
from node.retraining.progress import open_reporter
from node.retraining.scoring import evaluate_models, find_model_directory
from node.retraining.sources import CaseSources, LabelledStudies
from node.retraining.validation_set import ValidationSet
from training.evaluation.thresholds import OperatingPoint, choose_threshold


def run_threshold_selection(
    config: Config, studies: LabelledStudies, *, sensitivity: float, model: str | None, as_json: bool
) -> None:
    """Choose the threshold on `studies`, or on the site's validation set if none are given, and print it."""
    with open_reporter() as reporter:
        directory = find_model_directory(config, model)
        sources = CaseSources(config, directory, reporter)
        validation_set = ValidationSet(config.node.data_dir)
        if studies:
            cases = read_validation_studies(config, sources, studies, reporter)
        elif validation_set.studies:
            cases = sources.read_validation_set(validation_set)
        else:
            raise NodeError("this site has no validation studies yet: give --studies, or --positives and --normals")
        (evaluation,) = evaluate_models(config, [directory], cases, reporter)
        chosen = choose_threshold(evaluation.metrics, sensitivity)
    current = OperatingPoint(evaluation.threshold, evaluation.metrics.get_confusion_matrix())
    if as_json:
        record = {"model": evaluation.model, "current": convert_point_to_json(current), "left_out": reporter.omissions}
        print(json.dumps(convert_point_to_json(chosen) | record))
        return
    positive_count, negative_count = len(evaluation.metrics.positive_scores), len(evaluation.metrics.negative_scores)
    print(f"Model {evaluation.model}: {positive_count} positive and {negative_count} negative scans")
    rows = [
        [name, f"{point.threshold:g}", str(point.sensitivity), str(point.specificity)]
        for name, point in (("Current", current), (f"For a sensitivity of {sensitivity:g}", chosen))
    ]
    print(*format_table([["", "Threshold", "Sensitivity", "Specificity"], *rows]), sep="\n")
    # A new positive exceeds the k-th highest of n positives with a probability of k / (n + 1).
    expected_sensitivity = chosen.confusion_matrix.true_positives / (positive_count + 1)
    print(
        "In brackets: 95% intervals. The threshold was chosen on these scans; "
        f"on new patients, expect a sensitivity of about {expected_sensitivity:.2f}.\n"
        f"To use it, put this in the configuration and restart the node:\n\n[model]\nthreshold = {chosen.threshold:g}"
    )
