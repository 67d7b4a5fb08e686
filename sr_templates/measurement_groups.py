"""The measurement groups of the structured report: the scan's, each mark's, and each unmarked prior lesion's.

OHIF shows a black viewport if any group lacks coordinates. What it prints depends on which item holds them:

- Beside a group's own region it prints the finding site and the numbers, but neither the finding nor anything nested.
  So a mark's only direct number is named with the mark's label, and the site and the other numbers are nested in it.
- Beside a number's coordinates it prints the group's comments, that number, and those that have no children. So the
  scan's caption is its comments, and its other numbers each reference their source images.
"""

from collections.abc import Iterator, Sequence

import numpy as np
from highdicom import sr
from numpy.typing import NDArray
from pydicom.sr.codedict import codes as standard
from pydicom.sr.coding import Code
from pydicom.uid import generate_uid

from pipeline.analysis import Analysis, Change, Lesion, LesionClass, Status
from pipeline.dicom.attributes import get_integer
from pipeline.dicom.header import MANUFACTURER
from pipeline.impression import format_comment
from sr_templates import codes
from sr_templates.caption import format_caption
from sr_templates.context import Mark, ResultContext
from sr_templates.source import STUB_CLASS

Group = sr.MeasurementsAndQualitativeEvaluations | sr.PlanarROIMeasurementsAndQualitativeEvaluations

_CONTAINS = sr.RelationshipTypeValues.CONTAINS
_HAS_PROPERTIES = sr.RelationshipTypeValues.HAS_PROPERTIES
_HAS_OBS_CONTEXT = sr.RelationshipTypeValues.HAS_OBS_CONTEXT


def build_measurement_groups(context: ResultContext) -> list[Group]:
    """Build all groups, the scan's first. A planar group holds one region, so a lesion has one for each view."""
    comparison = context.analysis.comparison
    prior_lesions = comparison.no_longer_seen + comparison.not_marked_now if comparison else ()
    return [
        _build_scan_group(context),
        *map(_build_mark_group, context.marks),
        *(_build_prior_lesion_group(lesion, context) for lesion in prior_lesions),
    ]


def _build_scan_group(context: ResultContext) -> Group:
    """Build the TID 1501 group with the conclusion, the impression and the burden."""
    analysis = context.analysis
    is_analysed = analysis.status is Status.ANALYSED
    conclusion = codes.get_conclusion(analysis)
    flags = {
        codes.SUPERSCAN: analysis.superscan,
        codes.HIGH_VOLUME: analysis.burden.high_volume if analysis.burden else None,
    }
    frames = dict.fromkeys((view.sop_instance_uid, view.frame) for view in analysis.views)
    group = sr.MeasurementsAndQualitativeEvaluations(
        tracking_identifier=sr.TrackingIdentifier(generate_uid(prefix=None), "Whole-body scan"),
        finding_type=conclusion,
        algorithm_id=sr.AlgorithmIdentification(
            MANUFACTURER,
            analysis.model or "unknown",
            parameters=[f"threshold {analysis.threshold:g}"] if analysis.threshold else None,
        ),
        # A refusal has no number for OHIF to print, and must not look like a scan with nothing marked.
        finding_sites=None if is_analysed else [sr.FindingSite(codes.REFUSED_SITES[analysis.status])],
        measurements=list(_build_scan_measurements(context)) if is_analysed else None,
        qualitative_evaluations=[
            sr.QualitativeEvaluation(name, codes.ANSWERS[flag]) for name, flag in flags.items() if flag is not None
        ],
        source_images=[sr.SourceImageForMeasurementGroup(STUB_CLASS, uid, [frame]) for uid, frame in frames],
    )
    texts = [
        (codes.REASON, analysis.reason),
        (standard.DCM.Impression, analysis.impression or conclusion.meaning),
        *((codes.WARNING, warning) for warning in analysis.warnings),
        *((standard.DCM.Comment, line) for line in format_caption(context)),
    ]
    content = group[0].ContentSequence
    for name, text in texts:
        if text:
            content.append(sr.TextContentItem(name, text, _CONTAINS))
    if comparison := analysis.comparison:
        content.append(sr.UIDRefContentItem(codes.PRIOR_STUDY, comparison.prior_study_uid, _HAS_OBS_CONTEXT))
        if comparison.prior_date:
            content.append(sr.DateContentItem(codes.PRIOR_DATE, comparison.prior_date, _HAS_OBS_CONTEXT))
    if not is_analysed:
        content.append(_build_frame_border(context, _CONTAINS))
    return group


def _build_scan_measurements(context: ResultContext) -> Iterator[sr.Measurement]:
    """Yield the numbers of an analysed scan, the first with the scan's coordinates."""
    analysis = context.analysis
    view_count = sr.Measurement(codes.VIEW_COUNT, len(analysis.views), codes.VIEWS)
    view_count[0].ContentSequence = [_build_frame_border(context, sr.RelationshipTypeValues.INFERRED_FROM)]
    yield view_count
    images = [sr.SourceImageForMeasurement(STUB_CLASS, uid) for uid in context.sources]
    for name, value, unit in _list_scan_values(analysis):
        if value is not None:
            yield sr.Measurement(name, round(value, 2), unit, referenced_images=images)
    for site, count in analysis.burden.lesions_by_site.items() if analysis.burden else ():
        yield sr.Measurement(codes.SITE_COUNT, count, codes.LESIONS, finding_sites=[sr.FindingSite(codes.SITES[site])])


def _list_scan_values(analysis: Analysis) -> Iterator[tuple[Code, float | None, Code]]:
    """Yield the name, value and unit of the score, the burden and the comparison."""
    yield codes.SCORE, analysis.score, codes.SCORE_RANGE
    if burden := analysis.burden:
        yield codes.LESION_COUNT, sum(burden.lesions_by_site.values()), codes.LESIONS
        yield codes.INVOLVEMENT, burden.involvement_percent, codes.PERCENT
        yield codes.EXTENT_GRADE, burden.extent_grade, codes.GRADE_RANGE
    if analysis.comparison:
        suspicious = (lesion for lesion in analysis.lesions if lesion.kind is LesionClass.METASTASIS)
        yield codes.NEW_COUNT, sum(lesion.change is Change.NEW for lesion in suspicious), codes.LESIONS
        yield codes.INVOLVEMENT_CHANGE, analysis.comparison.involvement_change_percent, codes.PERCENT


def _build_mark_group(mark: Mark) -> Group:
    """Build the TID 1410 group of one mark."""
    lesion = mark.lesion
    # A 2D SCOORD has no POLYGON, so the outline is a closed POLYLINE. OHIF puts the label at its first segment.
    outline = np.array(mark.finding.outline)
    outline = np.roll(outline, -outline[:, 0].argmax(), axis=0)
    evaluations = [sr.QualitativeEvaluation(standard.DCM.ImageView, codes.VIEW_POSITIONS[mark.view.aspect])]
    if lesion.change:
        evaluations.append(sr.QualitativeEvaluation(codes.CHANGE, codes.CHANGES[lesion.change]))
    label = sr.Measurement(codes.make_label_code(mark), round(lesion.area_mm2 / 100, 2), codes.SQUARE_CENTIMETRE)
    group = sr.PlanarROIMeasurementsAndQualitativeEvaluations(
        tracking_identifier=sr.TrackingIdentifier(mark.tracking_uid, mark.tracking_id),
        referenced_region=_build_region(np.vstack([outline, outline[:1]]), mark.view.sop_instance_uid, mark.view.frame),
        finding_type=codes.LESION_CLASSES[mark.finding.kind],
        measurements=[label],
        qualitative_evaluations=evaluations,
    )
    label[0].ContentSequence = [_build_finding_site(lesion), *_build_mark_properties(mark)]
    content = group[0].ContentSequence
    if mark.tracking_uid != lesion.tracking_uid:
        content.append(sr.UIDRefContentItem(codes.LESION_UID, lesion.tracking_uid, _HAS_OBS_CONTEXT))
    if lesion.comment:
        content.append(sr.TextContentItem(standard.DCM.Comment, format_comment(lesion.comment), _CONTAINS))
    return group


def _build_mark_properties(mark: Mark) -> Iterator[sr.NumContentItem]:
    lesion = mark.lesion
    properties: Sequence[tuple[Code, float | None, Code]] = (
        (standard.DCM.CertaintyOfFinding, round(100 * mark.finding.certainty), codes.PERCENT),
        (standard.SCT.Area, lesion.area_mm2, codes.SQUARE_MILLIMETRE),
        (codes.UPTAKE_RATIO, lesion.uptake_ratio, codes.RATIO),
        (codes.PRIOR_AREA, lesion.prior_area_mm2, codes.SQUARE_MILLIMETRE),
        (codes.PRIOR_UPTAKE_RATIO, lesion.prior_uptake_ratio, codes.RATIO),
    )
    for name, value, unit in properties:
        if value is not None:
            yield sr.NumContentItem(name, value, unit, relationship_type=_HAS_PROPERTIES)


def _build_prior_lesion_group(lesion: Lesion, context: ResultContext) -> Group:
    """Build the TID 1501 group of a prior lesion. It has no finding, so that no program counts it as marked now."""
    change = sr.QualitativeEvaluation(codes.CHANGE, codes.CHANGES[lesion.change or Change.NOT_COMPARABLE])
    change[0].ContentSequence = [_build_finding_site(lesion)]
    group = sr.MeasurementsAndQualitativeEvaluations(
        tracking_identifier=sr.TrackingIdentifier(lesion.tracking_uid, f"Prior lesion {lesion.number}"),
        qualitative_evaluations=[change],
    )
    group[0].ContentSequence.append(_build_frame_border(context, _CONTAINS))
    return group


def _build_finding_site(lesion: Lesion) -> sr.FindingSite:
    return sr.FindingSite(
        codes.SITES[lesion.site],
        laterality=codes.SIDES[lesion.side] if lesion.side else None,
        topographical_modifier=codes.SUBSITES[lesion.subsite] if lesion.subsite else None,
    )


def _build_frame_border(context: ResultContext, relationship: sr.RelationshipTypeValues) -> sr.ImageRegion:
    """Build the coordinates of a group that is not a mark: the border of the first view's frame."""
    source, views = context.first_source, context.analysis.views
    width, height = (max(1, get_integer(source, keyword)) for keyword in ("Columns", "Rows"))
    # The short first segment puts OHIF's caption beside the head.
    points = [(width, 0), (width, height / 16), (width, height), (0, height), (0, 0), (width, 0)]
    border = _build_region(np.array(points, float), source.SOPInstanceUID, views[0].frame if views else 1)
    # Under the name of an image region, it would make the group a planar region of interest.
    border.ConceptNameCodeSequence = [sr.CodedConcept.from_code(standard.DCM.SourceOfMeasurement)]
    border.RelationshipType = relationship.value
    return border


def _build_region(points: NDArray[np.float64], sop_instance_uid: str, frame: int) -> sr.ImageRegion:
    """Build a polyline on a frame. Orthanc's Stone viewer draws it only if its image is named DCM 111040."""
    image = sr.SourceImageForRegion(STUB_CLASS, sop_instance_uid, [frame])
    image.ConceptNameCodeSequence = [sr.CodedConcept.from_code(standard.DCM.OriginalSource)]
    return sr.ImageRegion("POLYLINE", points, image)
