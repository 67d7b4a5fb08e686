"""The structured report: TID 1500 in a Comprehensive SR."""

from highdicom import sr
from highdicom.coding_schemes import CodingSchemeIdentificationItem
from pydicom import Dataset
from pydicom.sr.codedict import codes as standard
from pydicom.valuerep import DT

from pipeline.dicom.header import MANUFACTURER
from sr_templates import codes
from sr_templates.context import ResultContext
from sr_templates.measurement_groups import build_measurement_groups
from sr_templates.result import ObjectType, Signature
from sr_templates.series import make_result_series_arguments
from sr_templates.source import copy_patient_and_study, correct_references, make_image_stub

_MAX_VALUE_LENGTH = 64
"""Of the value representations PN and LO."""


def build_structured_report(context: ResultContext) -> Dataset:
    """Build the SR of a result. It is VERIFIED and FINAL if `context` has a signature."""
    analysis, signature = context.analysis, context.signature
    content = sr.MeasurementReport(
        observation_context=_build_observation_context(context),
        procedure_reported=codes.PROCEDURE,
        imaging_measurements=build_measurement_groups(context),
    )
    report = sr.ComprehensiveSR(
        evidence=[make_image_stub(source) for source in context.sources.values()],
        content=content,
        is_complete=True,
        is_final=signature is not None,
        is_verified=signature is not None,
        verifying_observer_name=_format_reader_name(signature) if signature else None,
        verifying_organization=_format_single_value(signature.organization or "unknown") if signature else None,
        previous_versions=[context.predecessor] if context.predecessor else None,
        coding_schemes=[CodingSchemeIdentificationItem(codes.PRIVATE_SCHEME, name=f"{MANUFACTURER} concepts")],
        **make_result_series_arguments(context, ObjectType.SR, "report"),
    )
    texts = [analysis.impression, analysis.reason or "", *analysis.warnings]
    texts += [lesion.comment for lesion in analysis.lesions]
    if signature:
        report.VerifyingObserverSequence[0].VerificationDateTime = DT(signature.time)
        texts += [signature.reader, signature.organization]
    correct_references(report, context.sources)
    copy_patient_and_study(report, context.first_source, added_text="".join(texts))
    return report


def _build_observation_context(context: ResultContext) -> sr.ObservationContext:
    """Name the installation, and the reader of a signed result, as the observers."""
    device = sr.DeviceObserverIdentifyingAttributes(context.settings.device_uid, name=MANUFACTURER)
    person = context.signature and sr.PersonObserverIdentifyingAttributes(_format_reader_name(context.signature))
    return sr.ObservationContext(
        observer_person_context=sr.ObserverContext(standard.DCM.Person, person) if person else None,
        observer_device_context=sr.ObserverContext(standard.DCM.Device, device),
    )


def _format_reader_name(signature: Signature) -> str:
    """Format the reader's name as a PN. A trailing caret marks a name of one component as intended."""
    name = _format_single_value(signature.reader)
    return name if "^" in name else f"{name[: _MAX_VALUE_LENGTH - 1]}^"


def _format_single_value(text: str) -> str:
    """Truncate `text` to a valid length, and replace backslashes, which would start a second value."""
    return text.replace("\\", "/")[:_MAX_VALUE_LENGTH]
