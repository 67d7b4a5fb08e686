"""View AUC on validation scans, as other cameras would give them: `python -m benchmarks.robustness ../shared/bs80k`."""

import sys
from dataclasses import replace
from pathlib import Path

import cv2
import numpy as np

from pipeline.inference.model import Model
from tests.altered_scans import move_patient, replace_counts, split_counts
from training.data.bs80k import read_cases
from training.evaluation.metrics import DetectionMetrics
from training.evaluation.scoring import score_case

random = np.random.default_rng(0)


def apply_to_views(change):
    return lambda scan: replace_counts(scan, [np.float32(change(view.counts)) for view in scan.views])


def unclip_counts(counts):
    """What was clipped at 255 becomes a peak of up to twenty times that."""
    return counts * (1 + 19 * cv2.GaussianBlur(np.float32(counts >= 250), (0, 0), 1.5) * (counts >= 200))


def scale_spacing(factor):
    return lambda scan: replace(
        scan, views=tuple(replace(view, spacing_mm=tuple(factor * np.array(view.spacing_mm))) for view in scan.views)
    )


CHANGES = {
    "unaltered": lambda scan: scan,
    "half the counts": lambda scan: split_counts(scan, random)[0],
    # Counts cannot be added to a finished scan, so its noise is smoothed to about what three times as many would have.
    "triple the counts": apply_to_views(lambda counts: random.poisson(3 * cv2.GaussianBlur(counts, (0, 0), 0.6))),
    "more noise, on a background": apply_to_views(lambda counts: random.poisson(counts + 0.3)),
    "blurred by 2.7 mm": apply_to_views(lambda counts: cv2.GaussianBlur(counts, (0, 0), 1.2)),
    "unclipped bladder": apply_to_views(unclip_counts),
    "tilted by 5 degrees": lambda scan: move_patient(scan, shift_x=0, shift_y=0, degrees=5),
    "15% smaller": scale_spacing(0.85),
    "15% larger": scale_spacing(1.15),
}


def main(data):
    model = Model()
    cases = [case for case in read_cases(data) if case.split == "validation"]

    def score_cases(change):
        return [score_case(replace(case, read=lambda case=case: change(case.read())), model) for case in cases]

    for name, change in CHANGES.items():
        print(f"{name}: {DetectionMetrics(score_cases(change)).get_view_auc():.3f}", flush=True)
    alone = [score_cases(lambda scan, view=view: replace(scan, views=(scan.views[view],))) for view in (0, 1)]
    print(f"one view missing: {DetectionMetrics(alone[0] + alone[1]).get_view_auc():.3f}")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
