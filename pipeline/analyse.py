"""The steps from a scan to its analysis."""

from dataclasses import replace

from pipeline.analysis import Analysis, Comparison, Labels, LesionClass, RefusalError, Status
from pipeline.comparison.priors import Prior, compare_scans
from pipeline.impression import format_impression
from pipeline.inference.detector import detect_hot_spots
from pipeline.inference.model import Model
from pipeline.measurement.anatomy import map_anatomy
from pipeline.measurement.burden import measure_burden
from pipeline.measurement.classification import classify_marks
from pipeline.measurement.coverage import Coverage
from pipeline.measurement.intense_uptake import mark_intense_uptake
from pipeline.measurement.lesions import group_marks
from pipeline.measurement.marks import measure_candidates
from pipeline.measurement.measurements import ScanMeasurements
from pipeline.measurement.quality import list_quality_warnings
from pipeline.measurement.reader_marks import replace_candidates, validate_boxes
from pipeline.measurement.superscan import is_superscan
from pipeline.preprocessing.canvas import prepare_views
from pipeline.scan import Scan

__all__ = ["Prior", "analyse_reviewed_scan", "analyse_scan", "measure_scan"]


def analyse_scan(scan: Scan, model: Model, *, prior: Prior | None = None) -> Analysis:
    """Analyse a scan. Raises `RefusalError` if it is not assessable; an unusable prior is only a warning."""
    return _make_analysis(measure_scan(scan, model), model, prior)


def analyse_reviewed_scan(
    scan: Scan, model: Model, boxes: Labels, *, prior: Prior | None = None, superscan: bool | None = None
) -> Analysis:
    """Analyse a scan from a reader's boxes. `superscan` is the reader's verdict, or None to keep the measured one."""
    return _make_analysis(measure_scan(scan, model, boxes, superscan), model, prior)


def measure_scan(
    scan: Scan, model: Model, boxes: Labels | None = None, superscan: bool | None = None
) -> ScanMeasurements:
    """Find, classify and measure a scan's lesions. A reader's `boxes` replace the model's marks and their classes."""
    prepared = prepare_views(scan)
    views = map_anatomy(prepared, model)
    detections = tuple(map(mark_intense_uptake, views, detect_hot_spots(prepared, model)))
    if boxes is not None:
        validate_boxes(scan, boxes)
        detections = tuple(
            map(replace_candidates, prepared, detections, (boxes.get(view.aspect, ()) for view in views))
        )
    marks = [mark for view_marks in map(measure_candidates, views, detections) for mark in view_marks]
    if boxes is None:
        marks = classify_marks(marks, model.thresholds, view_count=len(views))
    lesions = group_marks(scan, [mark for mark in marks if mark.candidate.marked], is_reviewed=boxes is not None)
    superscan = is_superscan(views) if superscan is None else superscan
    coverage = tuple(map(Coverage.from_view, views))
    return ScanMeasurements(
        scan=scan,
        views=views,
        detections=detections,
        coverage=coverage,
        marks=tuple(marks),
        lesions=lesions,
        superscan=superscan,
        burden=measure_burden(lesions, views, superscan=superscan),
        warnings=scan.warnings + list_quality_warnings(coverage, sides_known=scan.sides_known),
    )


def _make_analysis(measurements: ScanMeasurements, model: Model, prior: Prior | None) -> Analysis:
    measurements, comparison = _compare_with_prior(measurements, model, prior) if prior else (measurements, None)
    lesions = tuple(localized.lesion for localized in measurements.lesions)
    analysis = Analysis(
        study_uid=measurements.scan.study_uid,
        status=Status.ANALYSED,
        model=model.id,
        threshold=model.thresholds.metastasis,
        score=measurements.score,
        suspicious=measurements.superscan or any(lesion.kind is LesionClass.METASTASIS for lesion in lesions),
        warnings=measurements.warnings,
        views=measurements.make_view_analyses(),
        lesions=lesions,
        superscan=measurements.superscan,
        burden=measurements.burden,
        comparison=comparison,
    )
    return replace(analysis, impression=format_impression(analysis))


def _compare_with_prior(
    current: ScanMeasurements, model: Model, prior: Prior
) -> tuple[ScanMeasurements, Comparison | None]:
    """Measure the prior again, so that a change of model is never taken for a change in the patient, and compare."""
    try:
        earlier = measure_scan(prior.scan, model, prior.boxes, prior.signed_superscan)
        current, comparison = compare_scans(current, earlier, prior)
    except RefusalError as error:
        warnings, comparison = [f"The prior scan was not compared: {error.reason}."], None
    else:
        warnings = [f"Prior scan: {warning}" for warning in earlier.warnings]
        if earlier.superscan:
            warnings.append("Prior scan: Superscan pattern, so no change in involvement is given.")
    return replace(current, warnings=(*current.warnings, *warnings)), comparison
