"""Measures how often real scans are refused or misread, and whether their marks depend on how they are stored.

python -m benchmarks.reading ../shared/bs80k ../shared/paraguay [--variant-patients 99]
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import numpy as np
import typer
from pydicom import Dataset

from pipeline.analyse import analyse_scan
from pipeline.analysis import Analysis, RefusalError
from pipeline.dicom.reading import read_scan
from pipeline.inference.model import Model
from pipeline.scan import Scan, ViewPosition
from pipeline.synthetic.datasets import make_nm_dataset
from tests.scans import VARIANTS, Variant, alter_body, map_counts, mirror_view, replace_views
from training.data import bs80k, paraguay
from training.data.cases import Case
from training.evaluation.scoring import compute_iou
from training.screening.__main__ import is_held_out
from training.screening.bodies import amputate_limb, make_bone_scan, make_other_tracer, raise_arms

MIN_IOU = 0.5
PLAIN = [(ViewPosition.ANTERIOR, False), (ViewPosition.POSTERIOR, False)]

FrameTruths = Sequence[tuple[ViewPosition, bool]]
"""The position of each frame, and whether it is mirrored."""


def classify_reading(stored: Scan, truths: FrameTruths, model: Model) -> str:
    """Read `stored` without view tags, and name the outcome."""
    try:
        scan = read_scan([make_nm_dataset(stored, DetectorInformationSequence=None)], model)
    except RefusalError as error:
        return error.status.value
    if len(scan.views) < len(truths):
        return "view left out"
    if not scan.sides_known:
        return "no side named"
    if any((view.aspect, view.mirrored) != truths[view.frame - 1] for view in scan.views):
        return "wrong side"
    return "size warning" if any("implausible" in warning for warning in scan.warnings) else "correct"


def generate_inputs(scan: Scan, seed: int) -> Iterator[tuple[str, Scan, FrameTruths]]:
    """Yield named rearrangements and alterations of `scan`."""
    anterior, posterior = scan.views
    for name, frames in {
        "both views": [(posterior, False), (anterior, False)],
        "anterior alone": [(anterior, False)],
        "posterior alone": [(posterior, False)],
        "posterior mirrored": [(anterior, False), (posterior, True)],
        "anterior mirrored": [(anterior, True), (posterior, False)],
    }.items():
        stored = replace_views(scan, *(mirror_view(view) if mirrored else view for view, mirrored in frames))
        yield name, stored, [(view.aspect, mirrored) for view, mirrored in frames]
    yield "upside down", map_counts(scan, np.flipud), PLAIN
    yield "inverted", map_counts(scan, lambda counts: counts.max() - counts), PLAIN
    yield "1 mm pixels stated", map_counts(scan, np.copy, spacing_mm=(1, 1)), PLAIN
    alterations: dict[str, Callable] = {
        "synthetic amputation": amputate_limb,
        "synthetic raised arms": raise_arms,
        "synthetic disease": lambda _, body, rng: make_bone_scan(body, rng),
        "synthetic other tracer": lambda _, body, rng: make_other_tracer(body, rng),
    }
    for name, function in alterations.items():
        yield name, alter_body(scan, function, seed), PLAIN


def report_readings(cases: Sequence[Case], model: Model) -> None:
    outcome_counts: dict[str, Counter[str]] = defaultdict(Counter)
    for seed, case in enumerate(cases):
        for name, stored, truths in generate_inputs(case.read(), seed):
            outcome_counts[name][classify_reading(stored, truths, model)] += 1
    for name, counts in outcome_counts.items():
        print(f"{name:40}", dict(counts))


def count_agreeing_marks(plain: Analysis, other: Analysis, variant: Variant) -> Counter[str]:
    """Count the marks for which the other analysis has one of the same class at `MIN_IOU` or more."""
    counts = Counter(marks=sum(len(view.findings) for view in (*plain.views, *other.views)))
    for view, other_view in zip(plain.views, other.views, strict=True):
        for mark in view.findings:
            expected_box = variant.map_box(view.aspect, mark.box)
            for candidate in other_view.findings:
                if candidate.kind is mark.kind and compute_iou(expected_box, [candidate.box])[0] >= MIN_IOU:
                    counts["agreeing"] += 2
                    counts["wrong side"] += None not in (mark.side, candidate.side) and mark.side is not candidate.side
                    break
    return counts


def report_agreement(cases: Sequence[Case], model: Model) -> None:
    def analyse_datasets(datasets: list[Dataset]) -> Analysis:
        return analyse_scan(read_scan(datasets, model), model)

    mark_counts: dict[str, Counter[str]] = defaultdict(Counter)
    for case in cases:
        scan = case.read()
        plain = analyse_datasets([make_nm_dataset(scan)])
        for name, variant in VARIANTS.items():
            mark_counts[name] += count_agreeing_marks(plain, analyse_datasets(variant.store(scan)), variant)
    for name, counts in mark_counts.items():
        fraction = counts["agreeing"] / counts["marks"]
        print(f"{name:40} {fraction:.1%} of {counts['marks']} marks agree; {counts['wrong side']} on the wrong side")


def main(bs80k_directory: Path, paraguay_directory: Path, variant_patients: int = 99) -> None:
    model = Model()
    held_out = list(filter(is_held_out, bs80k.read_cases(bs80k_directory)))
    for name, cases in {"BS-80K": held_out, "Paraguay": paraguay.read_cases(paraguay_directory)}.items():
        print(f"Model {model.id}; {len(cases)} patients of {name} that screening was not trained on, without view tags")
        report_readings(cases, model)
    validation = [case for case in held_out if case.split == "validation"][:variant_patients]
    print(f"{len(validation)} validation patients, compared with the same scan stored plainly")
    report_agreement(validation, model)


if __name__ == "__main__":
    typer.run(main)
