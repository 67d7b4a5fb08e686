"""Puts a reader's boxes in place of the detector's candidates."""

from collections.abc import Sequence
from dataclasses import replace

from pipeline.analysis import Label, Labels, LesionClass
from pipeline.inference.detector import Candidate, Detection
from pipeline.preprocessing.canvas import PreparedView
from pipeline.scan import Scan

_SCORES = {LesionClass.METASTASIS: 1.0, LesionClass.EQUIVOCAL: 0.5, LesionClass.BENIGN: 0.0}


def validate_boxes(scan: Scan, boxes: Labels) -> None:
    """Raise ValueError for a box that has no area, or whose centre is on no view of the scan."""
    views = {view.aspect: view for view in scan.views}
    for aspect, labels in boxes.items():
        for box in (label.box for label in labels):
            if aspect not in views:
                raise ValueError(f"the scan has no {aspect} view to draw on")
            if not (box.width > 0 and box.height > 0):
                raise ValueError(f"a box on the {aspect} view has no area: {tuple(box)}")
            if not views[aspect].contains(box):
                raise ValueError(f"a box lies outside the {aspect} view: {tuple(box)}")


def replace_candidates(view: PreparedView, detection: Detection, labels: Sequence[Label]) -> Detection:
    """The segmentation stays, so that a confirmed box keeps the outline that the reader saw."""
    # A box that was drawn twice counts once, in its more severe class.
    unique = {label.box: label for label in sorted(labels, key=lambda label: _SCORES[label.kind])}
    candidates = [
        Candidate(
            box=view.transform.map_box(box),
            score=_SCORES[kind],
            kind=kind,
            certainty=1.0,
            benign=float(kind is LesionClass.BENIGN),
            marked=True,
            site=site,
            comment=comment,
        )
        for kind, box, site, comment in unique.values()
    ]
    candidates.sort(key=lambda candidate: -candidate.score)
    return replace(detection, score=candidates[0].score if candidates else 0.0, candidates=tuple(candidates))
