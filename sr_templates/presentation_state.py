"""The presentation state (GSPS): boxes on the source's own frames, their labels in the margins, and a window."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from fractions import Fraction

import numpy as np
from highdicom import ModalityLUTTransformation, PresentationLUTTransformation, ReferencedImageSequence, pr
from highdicom.color import CIELabColor
from pydicom import Dataset
from pydicom.pixels.utils import pixel_array

from pipeline.analysis import LesionClass
from pipeline.dicom.attributes import get_text
from pipeline.impression import format_location
from pipeline.scan import Scan, View
from sr_templates.caption import format_caption
from sr_templates.codes import get_conclusion
from sr_templates.context import Mark, ResultContext
from sr_templates.rendering.labels import spread_labels
from sr_templates.rendering.style import CLASS_COLOURS
from sr_templates.rendering.window import compute_white_level
from sr_templates.result import ObjectType
from sr_templates.series import make_result_series_arguments
from sr_templates.source import copy_patient_and_study, correct_references, make_image_stub

_CAPTION_LAYER = "CAPTION"
_GREY_LEVEL = 160
"""Of every layer on a greyscale display. It shows on a saturated lesion and on the background, in either polarity."""
_MARGIN_FRACTION = 0.7
"""The width that is displayed to the right of the frame for the labels, as a fraction of the frame's height.

There is no margin on the left, because dciodvfy rejects a displayed area with a negative corner.
"""
_LABEL_HEIGHT, _LABEL_GAP, _CAPTION_HEIGHT = 0.019, 0.16, 0.08
"""Fractions of the displayed area."""


def build_presentation_states(context: ResultContext, scan: Scan) -> Iterator[Dataset]:
    """Yield a GSPS for each set of sources with the same class, size and polarity. A colour source gets none."""
    groups: dict[tuple[object, ...], list[View]] = defaultdict(list)
    for view in scan.views:
        source = context.sources[view.sop_instance_uid]
        if source.PhotometricInterpretation.startswith("MONOCHROME"):
            groups[source.SOPClassUID, source.Rows, source.Columns, _is_inverse(source)].append(view)
    for views in groups.values():
        yield _build_presentation_state(context, views)


def _build_presentation_state(context: ResultContext, views: Sequence[View]) -> Dataset:
    sources = {view.sop_instance_uid: context.sources[view.sop_instance_uid] for view in views}
    first_source = sources[views[0].sop_instance_uid]
    lut_shape = "INVERSE" if _is_inverse(first_source) else "IDENTITY"
    layers = _build_layers()
    aspect_ratio = Fraction(views[0].spacing_mm[0] / views[0].spacing_mm[1]).limit_denominator(100)
    margin = round(_MARGIN_FRACTION * first_source.Rows * aspect_ratio)
    state = pr.GrayscaleSoftcopyPresentationState(
        referenced_images=[make_image_stub(source) for source in sources.values()],
        content_label="HOT_SPOTS",
        content_description=get_conclusion(context.analysis).meaning,
        graphic_layers=list(layers.values()),
        graphic_annotations=[
            annotation
            for uid, frame in dict.fromkeys((view.sop_instance_uid, view.frame) for view in views)
            for annotation in _build_annotations(context, sources[uid], frame, layers, margin)
        ],
        # highdicom raises on an NM source unless it is given both a modality LUT and a VOI LUT.
        modality_lut_transformation=ModalityLUTTransformation(
            rescale_intercept=0.0, rescale_slope=1.0, rescale_type="US"
        ),
        voi_lut_transformations=[
            _build_voi_transformation(source, [view for view in views if view.sop_instance_uid == uid])
            for uid, source in sources.items()
        ],
        presentation_lut_transformation=PresentationLUTTransformation(lut_shape),
        **make_result_series_arguments(context, ObjectType.GSPS, "marks"),
    )
    state.Laterality = None
    [area] = state.DisplayedAreaSelectionSequence
    area.DisplayedAreaBottomRightHandCorner = [first_source.Columns + margin, first_source.Rows]
    area.PresentationPixelAspectRatio = list(aspect_ratio.as_integer_ratio())
    correct_references(state, context.sources)
    copy_patient_and_study(state, first_source)
    return state


def _is_inverse(source: Dataset) -> bool:
    """Return whether `source` displays its lowest value as white. A GSPS overrides that, so it has to repeat it."""
    return source.PhotometricInterpretation == "MONOCHROME1" or get_text(source, "PresentationLUTShape") == "INVERSE"


def _compute_window(source: Dataset, views: Sequence[View]) -> tuple[float, float]:
    """Return the stored values of zero counts and of the white level. `source` may be rescaled or inverted."""
    view = views[0]
    rows, columns = np.nonzero(view.counts[::8] > 0)
    stored = pixel_array(source, index=view.frame - 1)[::8][rows, columns + view.first_column]
    slope, intercept = np.polyfit(view.counts[::8][rows, columns].astype(float), stored.astype(float), 1)
    return intercept, intercept + slope * max(compute_white_level(view.counts) for view in views)


def _build_voi_transformation(source: Dataset, views: Sequence[View]) -> pr.SoftcopyVOILUTTransformation:
    low, high = sorted(map(round, _compute_window(source, views)))
    # Lists, because highdicom splits an explanation that is a plain string into one value for each letter.
    return pr.SoftcopyVOILUTTransformation(
        window_center=[(low + high + 1) / 2],
        window_width=[high - low + 1.0],
        window_explanation=["Skeleton"],
        referenced_images=ReferencedImageSequence([make_image_stub(source)]),
    )


def _build_layers() -> dict[str, pr.GraphicLayer]:
    """Build the caption's layer and one for each class, by name. The most suspicious class is drawn on top."""
    colours = {_CAPTION_LAYER: (_GREY_LEVEL,) * 3}
    colours |= {lesion_class.name: CLASS_COLOURS[lesion_class] for lesion_class in reversed(LesionClass)}
    layers = {}
    for order, (name, colour) in enumerate(colours.items(), 1):
        layers[name] = pr.GraphicLayer(name, order, display_color=CIELabColor.from_rgb(*colour))
        layers[name].GraphicLayerRecommendedDisplayGrayscaleValue = _GREY_LEVEL * 0x101
    return layers


def _build_annotations(
    context: ResultContext, source: Dataset, frame: int, layers: dict[str, pr.GraphicLayer], margin: int
) -> Iterator[pr.GraphicAnnotation]:
    """Yield the annotations of one frame: one for each class that has marks on it, then the caption."""
    stub = make_image_stub(source)
    marks = [m for m in context.marks if (m.view.sop_instance_uid, m.view.frame) == (source.SOPInstanceUID, frame)]
    anchor_rows = [mark.finding.box.centre[1] / source.Rows for mark in marks]
    label_rows = spread_labels(anchor_rows, _LABEL_HEIGHT, 1 - _CAPTION_HEIGHT)
    label_left = source.Columns / (source.Columns + margin) + _LABEL_GAP
    for lesion_class in LesionClass:
        rows_by_mark = {m: rows for m, rows in zip(marks, label_rows, strict=True) if m.finding.kind is lesion_class}
        if not rows_by_mark:
            continue
        labels = [_build_label(mark, (label_left, top, 1.0, bottom)) for mark, (top, bottom) in rows_by_mark.items()]
        boxes = [_build_box(mark, source) for mark in rows_by_mark]
        annotation = pr.GraphicAnnotation(
            [stub], layers[lesion_class.name], frame, graphic_objects=boxes, text_objects=labels
        )
        # The standard lets a text's anchor and bounding box differ in units, but highdicom's constructors do not.
        for mark, label in zip(rows_by_mark, labels, strict=True):
            label.AnchorPointAnnotationUnits = "PIXEL"
            label.AnchorPoint = [mark.finding.box.x1, mark.finding.box.centre[1]]
            label.AnchorPointVisibility = "Y"
        yield annotation
    yield pr.GraphicAnnotation(
        [stub], layers[_CAPTION_LAYER], frame, text_objects=[_build_caption(context, label_left)]
    )


def _build_box(mark: Mark, source: Dataset) -> pr.GraphicObject:
    x0, y0, x1, y1 = mark.finding.box
    corners = np.clip([(x0, y0), (x1, y0), (x1, y1), (x0, y1), (x0, y0)], 0, (source.Columns, source.Rows))
    return pr.GraphicObject("POLYLINE", corners, "PIXEL", tracking_id=mark.tracking_id, tracking_uid=mark.tracking_uid)


def _build_label(mark: Mark, bounding_box: tuple[float, float, float, float]) -> pr.TextObject:
    text = f"{mark.label}: {format_location(mark.lesion.site, mark.lesion.side, mark.lesion.subsite)}"
    return pr.TextObject(text, "DISPLAY", bounding_box=bounding_box, text_justification="LEFT")


def _build_caption(context: ResultContext, left: float) -> pr.TextObject:
    text = "\r\n".join([*format_caption(context), context.analysis.made_by])
    return pr.TextObject(text, "DISPLAY", bounding_box=(left, 1 - _CAPTION_HEIGHT, 1.0, 1.0), text_justification="LEFT")
