"""Everything that was measured on one scan, still on the canvas, and its views as they are reported."""

from dataclasses import dataclass

from pipeline.analysis import Burden, Finding, Lesion, ViewAnalysis
from pipeline.inference.detector import MIN_SCORE, Detection
from pipeline.measurement.anatomy import Anatomy
from pipeline.measurement.coverage import Coverage
from pipeline.measurement.lesions import LocalizedLesion
from pipeline.measurement.marks import Mark
from pipeline.measurement.superscan import SUPERSCAN_SCORE
from pipeline.preprocessing.stored import map_outline_to_stored
from pipeline.scan import Scan


@dataclass(frozen=True, eq=False, kw_only=True)
class ScanMeasurements:
    """`views`, `detections` and `coverage` each have one entry for a view."""

    scan: Scan
    views: tuple[Anatomy, ...]
    detections: tuple[Detection, ...]
    coverage: tuple[Coverage, ...]
    marks: tuple[Mark, ...]
    """Of every candidate, the faint ones too."""
    lesions: tuple[LocalizedLesion, ...]
    superscan: bool
    burden: Burden
    warnings: tuple[str, ...]

    @property
    def score(self) -> float:
        return max([SUPERSCAN_SCORE * self.superscan, *(mark.score for mark in self.marks)])

    def make_view_analyses(self) -> tuple[ViewAnalysis, ...]:
        return tuple(
            ViewAnalysis(
                aspect=view.aspect,
                sop_instance_uid=stored.sop_instance_uid,
                frame=stored.frame,
                score=self._get_view_score(view, detection),
                findings=tuple(
                    self._make_finding(mark, localized.lesion)
                    for localized in self.lesions
                    for mark in localized.marks
                    if mark.anatomy is view
                ),
                faint=tuple(
                    self._make_finding(mark)
                    for mark in self.marks
                    if mark.anatomy is view and not mark.candidate.marked
                ),
            )
            for stored, view, detection in zip(self.scan.views, self.views, self.detections, strict=True)
        )

    def _get_view_score(self, view: Anatomy, detection: Detection) -> float:
        """Return the highest focal score in the body. Under `MIN_SCORE` there is no candidate, but still a score."""
        scores = (mark.candidate.score for mark in self.marks if mark.anatomy is view)
        return max(SUPERSCAN_SCORE * self.superscan, min(detection.score, MIN_SCORE), *scores)

    def _make_finding(self, mark: Mark, lesion: Lesion | None = None) -> Finding:
        view = mark.anatomy
        own_side = view.get_side(mark.outline.centre, mark.site) if self.scan.sides_known else None
        return Finding(
            lesion=lesion.number if lesion else None,
            kind=mark.candidate.kind,
            score=mark.score,
            focal_score=mark.candidate.score,
            certainty=mark.candidate.certainty,
            box=mark.stored_box,
            site=(lesion or mark).site,
            subsite=(lesion or mark).subsite,
            side=lesion.side if lesion else own_side,
            outline=map_outline_to_stored(view.view, mark.outline.points, within=mark.stored_box) if lesion else (),
        )
