"""Builds and encodes the DICOM objects of a result."""

from collections.abc import Sequence

from pydicom import Dataset

from pipeline.analysis import Analysis
from pipeline.comparison.priors import Prior
from pipeline.scan import Scan
from sr_templates.context import ResultContext
from sr_templates.presentation_state import build_presentation_states
from sr_templates.rendering.summary import render_summary
from sr_templates.result import BurdenPoint, ObjectType, ResultObject, ResultSettings, Signature
from sr_templates.secondary_capture import build_secondary_capture
from sr_templates.segmentation import build_segmentation, can_build_segmentation
from sr_templates.series import encode_object
from sr_templates.structured_report import build_structured_report


def build_result_objects(
    analysis: Analysis,
    scan: Scan,
    datasets: Sequence[Dataset],
    settings: ResultSettings,
    *,
    prior: Prior | None = None,
    history: Sequence[BurdenPoint] = (),
    signature: Signature | None = None,
    predecessor: Dataset | None = None,
) -> tuple[ResultObject, ...]:
    """Build the SR, GSPS, Secondary Capture and, if `settings` ask for it, Segmentation of an analysed scan.

    `scan` was read from `datasets`. `prior` is the scan that it was compared with, `history` has the burdens of the
    scans before that one, and `predecessor` is the SR of the result that this one supersedes.
    """
    datasets_by_uid = {dataset.SOPInstanceUID: dataset for dataset in datasets}
    sources = {view.sop_instance_uid: datasets_by_uid[view.sop_instance_uid] for view in scan.views}
    context = ResultContext(
        analysis=analysis, sources=sources, settings=settings, signature=signature, predecessor=predecessor
    )
    summary = render_summary(context, scan, prior.scan if prior and analysis.comparison else None, history)
    objects = [
        encode_object(build_structured_report(context), ObjectType.SR),
        *(encode_object(state, ObjectType.GSPS) for state in build_presentation_states(context, scan)),
        encode_object(build_secondary_capture(context, summary), ObjectType.SC),
    ]
    if settings.segmentation and can_build_segmentation(context):
        objects.append(encode_object(build_segmentation(context, scan.views[0].spacing_mm), ObjectType.SEG))
    return tuple(objects)


def build_refusal_report(
    analysis: Analysis, sources: Sequence[Dataset], settings: ResultSettings, predecessor: Dataset | None = None
) -> ResultObject:
    """Build the SR that states why a scan is not assessable or has failed."""
    context = ResultContext(
        analysis=analysis,
        sources={source.SOPInstanceUID: source for source in sources},
        settings=settings,
        signature=None,
        predecessor=predecessor,
    )
    return encode_object(build_structured_report(context), ObjectType.SR)
