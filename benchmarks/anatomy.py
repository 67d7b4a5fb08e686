"""Measure sites, sides, repeatability, superscans and network time: `python -m benchmarks.anatomy DATA`."""

import time
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from enum import StrEnum
from itertools import combinations, islice, pairwise
from pathlib import Path

import cv2
import numpy as np
import typer

from benchmarks.known_points import KnownPoint, sample_known_points
from pipeline.analyse import Prior, analyse_reviewed_scan, analyse_scan
from pipeline.analysis import Analysis, Change, Finding, Label, LesionClass
from pipeline.comparison.body_size import are_different_bodies
from pipeline.dicom.reading import read_scan
from pipeline.inference.bundle import SHIPPED_BUNDLE
from pipeline.inference.model import Model
from pipeline.scan import Box, Image, Scan, ViewPosition
from pipeline.synthetic.datasets import make_nm_dataset
from tests.added_disease import HostScan
from tests.altered_scans import insert_hot_spot, move_patient, simulate_superscan, split_counts
from training.data.bs80k import read_cases
from training.skeleton.masks import compute_dice_scores, read_masked_cases

_SPOTS_PER_SCAN = 3


class Part(StrEnum):
    DICE = "dice"
    SPOTS = "spots"
    REPEATS = "repeats"
    FLAGS = "flags"
    TIME = "time"


class TimedModel(Model):
    def __init__(self, directory: Path) -> None:
        super().__init__(directory)
        self.seconds: defaultdict[str, float] = defaultdict(float)

    def run(self, network: str, batch: Image) -> Image:
        start = time.process_time()
        output = super().run(network, batch)
        self.seconds[network] += time.process_time() - start
        return output


def measure_inserted_spots(data: Path, model: Model, *, tuning: bool) -> None:
    outcomes = list(_insert_spots(data, model, tuning))
    marked = [(point, finding) for point, finding in outcomes if finding]
    found = [(point, finding) for point, finding in marked if finding.kind is LesionClass.METASTASIS]
    _print_fraction("inserted spots marked as a metastasis", len(found), len(outcomes))
    _print_fraction("  marked in any class", len(marked), len(outcomes))
    _print_fraction(
        "  found, on the right bone", sum(point.site is finding.site for point, finding in found), len(found)
    )
    _print_fraction(
        "  found, on the wrong side",
        sum(finding.side not in (None, point.side) for point, finding in found),
        len(found),
    )
    print(
        "  found by bone:",
        _count_names(point.site for point, _ in found),
        "of",
        _count_names(p.site for p, _ in outcomes),
    )
    print(
        "  confusions:",
        _count_names(f"{p.site} as {finding.site}" for p, finding in found if p.site is not finding.site),
    )


def _insert_spots(data: Path, model: Model, tuning: bool) -> Iterator[tuple[KnownPoint, Finding | None]]:
    rng = np.random.default_rng(0)
    for case, masks in islice(read_masked_cases(data, held_out=not tuning), 70):
        scan = case.read()
        for view in (view for view in scan.views if view.aspect in masks):
            points = list(sample_known_points(view, masks[view.aspect], rng))
            for _ in range(2):
                chosen, altered = _choose_separate_points(points, rng), scan
                for point in chosen:
                    altered = insert_hot_spot(altered, view.aspect, point.centre, rng)
                    points.remove(point)
                analysis = analyse_scan(altered, model)
                yield from ((point, _find_finding(analysis, view.aspect, point.centre)) for point in chosen)


def _choose_separate_points(points: Sequence[KnownPoint], rng: np.random.Generator) -> list[KnownPoint]:
    """A few points whose spots do not run together."""
    while True:
        chosen = [points[index] for index in rng.choice(len(points), _SPOTS_PER_SCAN, replace=False)]
        if all(lower - upper > 20 for upper, lower in pairwise(sorted(point.centre[1] for point in chosen))):
            return chosen


def _find_finding(analysis: Analysis, aspect: ViewPosition, centre: tuple[float, float]) -> Finding | None:
    x, y = centre
    findings = next(view.findings for view in analysis.views if view.aspect is aspect)
    containing = (
        finding
        for finding in findings
        if finding.box.x0 <= x <= finding.box.x1 and finding.box.y0 <= y <= finding.box.y1
    )
    return max(containing, key=lambda finding: finding.score, default=None)


def measure_repeatability(scans: Sequence[Scan], model: Model) -> None:
    rng = np.random.default_rng(0)
    counters: defaultdict[str, Counter[str]] = defaultdict(Counter)
    for scan in scans:
        first, second = split_counts(scan, rng)
        sign = rng.choice([-1, 1])
        tilted = move_patient(second, shift_x=12 * sign, shift_y=rng.choice([-25, 25]), degrees=4 * sign)
        for name, earlier in (("halves", second), ("halves, one shifted and tilted", tilted)):
            analysis = analyse_scan(first, model, prior=Prior(earlier))
            assert analysis.comparison
            counters[name]["involvement within 0.30"] += abs(analysis.comparison.involvement_change_percent or 0) < 0.3
            counters[name]["a new lesion"] += any(lesion.change is Change.NEW for lesion in analysis.lesions)
            counters[name]["a lesion no longer seen"] += bool(analysis.comparison.no_longer_seen)
    for name, counter in counters.items():
        for what, count in counter.items():
            _print_fraction(f"{name}: {what}", count, len(scans))


def measure_new_spots(data: Path, model: Model, *, tuning: bool) -> None:
    """A comparison that never said "new" would repeat perfectly, so this counts the new spots that it calls new."""
    rng = np.random.default_rng(0)
    changes = []
    for case, masks in islice(read_masked_cases(data, held_out=not tuning), 70):
        later, earlier = split_counts(case.read(), rng)
        view = next(view for view in later.views if view.aspect in masks)
        chosen = _choose_separate_points(list(sample_known_points(view, masks[view.aspect], rng)), rng)
        for point in chosen:
            later = insert_hot_spot(later, view.aspect, point.centre, rng)
        analysis = analyse_scan(later, model, prior=Prior(move_patient(earlier, shift_x=12, shift_y=25, degrees=4)))
        found = [_find_finding(analysis, view.aspect, point.centre) for point in chosen]
        numbers = {finding.lesion for finding in found if finding and finding.kind is LesionClass.METASTASIS}
        changes += [lesion.change for lesion in analysis.lesions if lesion.number in numbers]
    _print_fraction("spots added to one half and found: called new", changes.count(Change.NEW), len(changes))


def measure_body_check(scans: Sequence[Scan], model: Model) -> None:
    """Count the priors that are withheld as another body: of other patients, and of the same one after changes."""
    rng = np.random.default_rng(0)
    hosts = [HostScan(scan, model) for scan in scans]
    pairs = list(combinations(hosts, 2))
    _print_fraction(
        "withheld, another patient", sum(are_different_bodies(a.views, b.views) for a, b in pairs), len(pairs)
    )
    withheld_count = 0
    for host in hosts:
        diseased = host.raise_uptake(host.draw_region(rng.uniform(1, 10), rng, is_focal=False), rng.uniform(3, 8), rng)
        later = move_patient(split_counts(diseased, rng)[0], shift_x=12, shift_y=25, degrees=4)
        withheld_count += are_different_bodies(host.views, HostScan(later, model).views)
    _print_fraction(
        "withheld, the same patient with new disease, half the counts and moved", withheld_count, len(hosts)
    )


def measure_flags(scans: Sequence[Scan], model: Model) -> None:
    plain = [analyse_reviewed_scan(scan, model, {}) for scan in scans]
    _print_fraction("superscan flag, unaltered", sum(bool(analysis.superscan) for analysis in plain), len(scans))
    rng = np.random.default_rng(0)
    for contrast in (2, 3, 4):
        fired = sum(
            bool(analyse_reviewed_scan(simulate_superscan(scan, model, contrast, rng), model, {}).superscan)
            for scan in scans
        )
        _print_fraction(f"superscan flag, bone raised {contrast} times", fired, len(scans))
    for words in ("Low counts", "cut off", "bladder", "injection"):
        warned = sum(any(words in warning for warning in analysis.warnings) for analysis in plain)
        _print_fraction(f"warning '{words}', unaltered", warned, len(scans))


def measure_timings(scans: Sequence[Scan], model: TimedModel) -> None:
    analyse_scan(scans[0], model)
    model.seconds.clear()
    for scan in scans:
        analyse_scan(read_scan([make_nm_dataset(scan)], model), model)
    for network, seconds in (*model.seconds.items(), ("all networks", sum(model.seconds.values()))):
        print(f"{network}: {1000 * seconds / len(scans):.1f} core-ms a scan")
    for count in (0, 10, 100, 1000):
        corners = [(80 + 10 * (index % 10), 100 + 6 * (index // 10)) for index in range(count)]
        boxes = {ViewPosition.ANTERIOR: [Label(LesionClass.METASTASIS, Box(x, y, x + 8, y + 8)) for x, y in corners]}
        start = time.process_time()
        for scan in scans[:10]:
            analyse_reviewed_scan(scan, model, boxes)
        print(f"a reviewed scan, {count} lesions: {100 * (time.process_time() - start):.1f} core-ms")


def _print_fraction(what: str, part: int, whole: int) -> None:
    print(f"{what}: {part}/{whole} = {part / max(whole, 1):.1%}")


def _count_names(names: Iterator[str]) -> dict[str, int]:
    return dict(sorted(Counter(map(str, names)).items()))


def main(data: Path, bundle: Path = SHIPPED_BUNDLE, only: Part | None = None, tuning: bool = False) -> None:
    """Measure BUNDLE on held-out patients of DATA, or with --tuning on as many training patients."""
    cv2.setNumThreads(1)
    model = TimedModel(bundle)
    cases = [case for case in read_cases(data) if case.split == ("train" if tuning else "validation")]
    scans = [case.read() for case in cases[:99]]
    print(f"model {model.id}")
    if only in (None, Part.DICE):
        print("Dice:", compute_dice_scores(data, model))
    if only in (None, Part.SPOTS):
        measure_inserted_spots(data, model, tuning=tuning)
    if only in (None, Part.REPEATS):
        measure_repeatability(scans, model)
        measure_body_check(scans, model)
        measure_new_spots(data, model, tuning=tuning)
    if only in (None, Part.FLAGS):
        measure_flags(scans, model)
    if only in (None, Part.TIME):
        measure_timings(scans, model)


if __name__ == "__main__":
    typer.run(main)
