"""The summary image as a Secondary Capture, for viewers that draw neither a GSPS nor an SR's outlines."""

from highdicom import ReferencedImageSequence, sc
from pydicom import Dataset

from sr_templates.context import ResultContext
from sr_templates.rendering.style import RgbImage
from sr_templates.result import ObjectType
from sr_templates.series import make_result_series_arguments
from sr_templates.source import copy_patient_and_study, correct_references, make_image_stub


def build_secondary_capture(context: ResultContext, image: RgbImage) -> Dataset:
    """Build the Secondary Capture that holds `image`."""
    capture = sc.SCImage(
        pixel_array=image,
        photometric_interpretation="RGB",
        coordinate_system="PATIENT",
        patient_orientation=("L", "F"),
        study_instance_uid=context.first_source.StudyInstanceUID,
        **make_result_series_arguments(context, ObjectType.SC, "summary"),
    )
    # highdicom requires an orientation, but a viewer's own R and L would be wrong for one of the two views.
    capture.PatientOrientation = []
    capture.Laterality = ""
    capture.ConversionType = "WSD"
    capture.BurnedInAnnotation = "YES"
    capture.SourceImageSequence = list(
        ReferencedImageSequence([make_image_stub(source) for source in context.sources.values()])
    )
    correct_references(capture, context.sources)
    copy_patient_and_study(capture, context.first_source)
    return capture
