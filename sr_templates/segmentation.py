"""The Segmentation: the marks' outlines as binary masks on the source's frames, with a segment for each class."""

from collections.abc import Sequence

import cv2
import numpy as np
from highdicom import (
    AlgorithmIdentificationSequence,
    PixelMeasuresSequence,
    PlaneOrientationSequence,
    PlanePositionSequence,
    seg,
)
from highdicom.color import CIELabColor
from pydicom import Dataset
from pydicom.sr.codedict import codes as standard
from pydicom.uid import generate_uid

from pipeline.analysis import LesionClass
from pipeline.dicom.attributes import get_integer, get_items, get_numbers
from pipeline.dicom.header import MANUFACTURER
from sr_templates import codes
from sr_templates.context import ResultContext
from sr_templates.rendering.style import CLASS_COLOURS, CLASS_NAMES
from sr_templates.result import ObjectType
from sr_templates.series import make_result_series_arguments
from sr_templates.source import copy_patient_and_study, correct_references, make_image_stub

_DEFAULT_ORIENTATION = [1.0, 0.0, 0.0, 0.0, 1.0, 0.0]
_FRACTIONAL_BITS = 4
"""Of the fixed-point coordinates that OpenCV fills a polygon from."""


def can_build_segmentation(context: ResultContext) -> bool:
    """Return whether the result has marks, and OHIF would draw each mask on its own view only.

    OHIF overlays a mask on every image with the same position, which would put a posterior mark on the wrong side of
    the anterior view. It gives views different positions only as the frames of one instance with detector information.
    """
    source = context.first_source
    has_frame_positions = (
        bool(get_items(source, "DetectorInformationSequence")) and "ImagePositionPatient" not in source
    )
    is_single_frame = get_integer(source, "NumberOfFrames") <= 1
    return bool(context.marks) and len(context.sources) == 1 and (is_single_frame or has_frame_positions)


def build_segmentation(context: ResultContext, spacing_mm: tuple[float, float]) -> Dataset:
    """Build the Segmentation of a scan whose pixels have `spacing_mm`. `can_build_segmentation` must hold."""
    source, marks = context.first_source, context.marks
    stub = _make_stub_with_geometry(source, spacing_mm)
    classes = [lesion_class for lesion_class in LesionClass if any(mark.finding.kind is lesion_class for mark in marks)]
    label_map = np.zeros((stub.NumberOfFrames, stub.Rows, stub.Columns), np.uint8)
    # The most suspicious class is drawn last, so that it keeps the pixels where marks overlap.
    for mark in sorted(marks, key=lambda mark: -classes.index(mark.finding.kind)):
        # OpenCV's origin is the centre of the first pixel, and DICOM's is its outer corner.
        polygon = np.round((np.array(mark.finding.outline) - 0.5) * 2**_FRACTIONAL_BITS).astype(np.int32)
        segment_number = classes.index(mark.finding.kind) + 1
        cv2.fillPoly(label_map[mark.view.frame - 1], [polygon], (segment_number,), shift=_FRACTIONAL_BITS)
    segmentation = seg.Segmentation(
        source_images=[stub],
        pixel_array=label_map,
        segmentation_type="BINARY",
        segment_descriptions=[_describe_segment(context, *segment) for segment in enumerate(classes, 1)],
        omit_empty_frames=False,
        content_label="HOT_SPOTS",
        **make_result_series_arguments(context, ObjectType.SEG, "outlines"),
    )
    correct_references(segmentation, context.sources)
    copy_patient_and_study(segmentation, source)
    return segmentation


def _make_stub_with_geometry(source: Dataset, spacing_mm: tuple[float, float]) -> Dataset:
    """Make a stub whose frames are parallel planes 1 mm apart, in a frame of reference that nothing else shares.

    Planar views have no position in the patient, but highdicom and OHIF both require one. OHIF also flips a mask whose
    orientation differs from the one that it assumes for the source, so that one is repeated here.
    """
    stub = make_image_stub(source)
    stub.FrameOfReferenceUID = generate_uid(prefix=None)
    detectors = get_items(source, "DetectorInformationSequence") if stub.NumberOfFrames > 1 else []
    orientations = (get_numbers(dataset, "ImageOrientationPatient") for dataset in (source, *detectors[:1]))
    orientation = next(filter(_is_valid_orientation, orientations), _DEFAULT_ORIENTATION)
    shared = Dataset()
    shared.PlaneOrientationSequence = PlaneOrientationSequence("PATIENT", orientation)
    shared.PixelMeasuresSequence = PixelMeasuresSequence(spacing_mm, slice_thickness=1.0, spacing_between_slices=1.0)
    stub.SharedFunctionalGroupsSequence = [shared]
    stub.PerFrameFunctionalGroupsSequence = [Dataset() for _ in range(stub.NumberOfFrames)]
    normal = np.cross(orientation[:3], orientation[3:])
    for index, frame in enumerate(stub.PerFrameFunctionalGroupsSequence):
        frame.PlanePositionSequence = PlanePositionSequence("PATIENT", (index * normal).tolist())
    return stub


def _is_valid_orientation(cosines: Sequence[float]) -> bool:
    """Return whether `cosines` are two orthogonal unit vectors. Some cameras write zeros."""
    if len(cosines) != 6:
        return False
    axes = np.reshape(cosines, (2, 3))
    return bool(np.allclose(axes @ axes.T, np.eye(2), atol=1e-4))


def _describe_segment(context: ResultContext, number: int, lesion_class: LesionClass) -> seg.SegmentDescription:
    return seg.SegmentDescription(
        segment_number=number,
        segment_label=CLASS_NAMES[lesion_class].capitalize(),
        segmented_property_category=standard.SCT.MorphologicallyAbnormalStructure,
        segmented_property_type=codes.LESION_CLASSES[lesion_class],
        algorithm_type="SEMIAUTOMATIC" if context.signature else "AUTOMATIC",
        algorithm_identification=AlgorithmIdentificationSequence(
            MANUFACTURER, standard.DCM.ArtificialIntelligence, context.analysis.model
        ),
        display_color=CIELabColor.from_rgb(*CLASS_COLOURS[lesion_class]),
    )
