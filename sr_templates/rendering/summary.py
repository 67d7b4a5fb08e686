"""The summary image: the patient, the views beside the prior's, the impression, the warnings and the lesions."""

from collections.abc import Iterator, Sequence

import numpy as np

from pipeline.analysis import Analysis, Change, Lesion, LesionClass
from pipeline.dicom.attributes import get_date, get_text
from pipeline.impression import NOT_ASSESSED
from pipeline.scan import Scan, View, ViewPosition
from sr_templates import codes
from sr_templates.context import ResultContext
from sr_templates.rendering.burden_chart import CHART_HEIGHT, draw_burden_chart
from sr_templates.rendering.lesion_table import draw_lesion_table
from sr_templates.rendering.style import CLASS_COLOURS, DARK_GREY, GREY, LIGHT_GREY, WHITE, Colour, RgbImage
from sr_templates.rendering.text import TextStyle, draw_badge, fill_rectangle, find_font, normalise_text
from sr_templates.rendering.view_panel import PANEL_WIDTH, PanelMark, ViewPanel, draw_panels
from sr_templates.rendering.window import compute_white_level, match_white_level
from sr_templates.result import BurdenPoint

_HEIGHT, _HEADER_HEIGHT, _FOOTER_HEIGHT = 920, 58, 34
_REPORT_WIDTH, _FOLLOW_UP_REPORT_WIDTH = 544, 728
_MARGIN = 20
_STATUS_WIDTH = 324
_MAX_HEADER_CHARACTERS = 200
_MAX_IMPRESSION_LINES = 22
_NOT_MARKED_NOW_BADGE = "\N{EN DASH}"

_HEADER_DETAIL_STYLE = TextStyle(13, (190, 197, 208))
_WARNING_BACKGROUND: Colour = (255, 244, 214)
_HEADLINE_COLOURS = {
    codes.SUSPICIOUS: (CLASS_COLOURS[LesionClass.METASTASIS], WHITE),
    codes.ONLY_EQUIVOCAL: (CLASS_COLOURS[LesionClass.EQUIVOCAL], DARK_GREY),
    # Not green, because the absence of a mark does not exclude disease.
    codes.NOTHING_MARKED: (LIGHT_GREY, DARK_GREY),
}
_LEGEND = {
    LesionClass.METASTASIS: "Suspicious for metastasis",
    LesionClass.EQUIVOCAL: "Equivocal",
    LesionClass.BENIGN: "Probably benign",
}


def render_summary(
    context: ResultContext, scan: Scan, prior: Scan | None = None, history: Sequence[BurdenPoint] = ()
) -> RgbImage:
    """Render the summary image. With `prior`, it is wider, and shows that scan and the burden over time."""
    panels_width = PANEL_WIDTH * len(ViewPosition) * (2 if prior else 1)
    image = np.full((_HEIGHT, panels_width + (_FOLLOW_UP_REPORT_WIDTH if prior else _REPORT_WIDTH), 3), 255, np.uint8)
    body = image[_HEADER_HEIGHT:-_FOOTER_HEIGHT]
    _draw_header(image[:_HEADER_HEIGHT], context)
    listed = _draw_report(body[:, panels_width + _MARGIN : -_MARGIN], context, history)
    draw_panels(body[:-4], list(_make_panels(context, scan, prior, {lesion.number for lesion in listed})))
    for x in range(panels_width // 2, panels_width + 1, panels_width // 2):
        fill_rectangle(body, x - 1, 0, x, len(body), LIGHT_GREY)
    _draw_footer(image[-_FOOTER_HEIGHT:], context)
    return image


def _draw_header(area: RgbImage, context: ResultContext) -> None:
    """Draw the patient, the study and the status. A value is left out rather than drawn with substitute characters."""
    source, signature = context.first_source, context.signature
    width = area.shape[1]
    fill_rectangle(area, 0, 0, width, len(area), DARK_GREY)
    spellings = (", ".join(filter(None, group.split("^"))) for group in get_text(source, "PatientName").split("="))
    names = [name for name in map(normalise_text, spellings) if name and find_font(name)]
    # A spelling in ASCII needs no fallback font.
    title = "   ·   ".join(["Whole-body bone scan", *sorted(names, key=lambda name: not name.isascii())[:1]])
    fields = {
        "ID": get_text(source, "PatientID"),
        "Study": str(get_date(source, "StudyDate") or ""),
        "Accession": get_text(source, "AccessionNumber"),
    }
    details = "     ".join(f"{label} {value}" for label, value in fields.items() if value and find_font(value))
    for style, text, y in ((TextStyle(18, WHITE, 500), title, 19), (_HEADER_DETAIL_STYLE, details, 42)):
        style.draw_text(area, style.truncate_text(text[:_MAX_HEADER_CHARACTERS], width - _STATUS_WIDTH - 16), 16, y)
    TextStyle(18, WHITE, 600).draw_text(area, "VERIFIED" if signature else "UNVERIFIED", width - _MARGIN, 19, "right")
    note = f"Signed {signature.time:%Y-%m-%d}" if signature else "Not read by a physician"
    _HEADER_DETAIL_STYLE.draw_text(area, f"{note}  ·  For research use only", width - _MARGIN, 42, "right")


def _draw_report(area: RgbImage, context: ResultContext, history: Sequence[BurdenPoint]) -> Sequence[Lesion]:
    """Draw the column of text, and return the lesions that its table lists."""
    analysis = context.analysis
    top = _draw_warnings(area, analysis.warnings, _draw_impression(area, analysis))
    limits_style = TextStyle(13, GREY)
    bottom = len(area) - limits_style.line_height - 16
    limits_style.draw_lines(area, [NOT_ASSESSED], 0, bottom + 6)
    if (points := _list_burden_points(context, history)) and top + CHART_HEIGHT < bottom:
        draw_burden_chart(area[top : top + CHART_HEIGHT], points)
        top += CHART_HEIGHT
    lesions = list({mark.lesion.number: mark.lesion for mark in context.marks}.values())
    return draw_lesion_table(area[min(top, bottom - 1) : bottom], lesions, has_prior=analysis.comparison is not None)


def _draw_impression(area: RgbImage, analysis: Analysis) -> int:
    """Draw the headline and the impression without its warnings and limits, and return the row below them."""
    conclusion, width = codes.get_conclusion(analysis), area.shape[1]
    background, foreground = _HEADLINE_COLOURS[conclusion]
    fill_rectangle(area, 0, 16, width, 54, background)
    TextStyle(18, foreground, 600).draw_text(area, conclusion.meaning, 12, 35)
    style = TextStyle(14)
    drawn_elsewhere = {f"{conclusion.meaning}.", *analysis.warnings, NOT_ASSESSED}
    paragraphs = [paragraph for paragraph in analysis.impression.splitlines() if paragraph not in drawn_elsewhere]
    lines = [line for paragraph in paragraphs for line in style.wrap_text(paragraph, width)]
    if len(lines) > _MAX_IMPRESSION_LINES:
        lines[_MAX_IMPRESSION_LINES - 1 :] = ["… The structured report has the whole impression."]
    return style.draw_lines(area, lines, 0, 64) + 12


def _draw_warnings(area: RgbImage, warnings: Sequence[str], top: int) -> int:
    """Draw `warnings` from row `top` down, and return the row below them."""
    style = TextStyle(13)
    for warning in warnings:
        lines = style.wrap_text(warning, area.shape[1] - 36)
        bottom = top + len(lines) * style.line_height + 10
        fill_rectangle(area, 0, top, area.shape[1], bottom, _WARNING_BACKGROUND)
        TextStyle(15, DARK_GREY, 700).draw_text(area, "!", 14, top + 14, "centre")
        style.draw_lines(area, lines, 28, top + 5)
        top = bottom + 3
    return top + 9 if warnings else top


def _list_burden_points(context: ResultContext, history: Sequence[BurdenPoint]) -> list[BurdenPoint]:
    """List the chart's points. There are none without a prior, or if a date is unknown or a scan is a superscan."""
    analysis, comparison = context.analysis, context.analysis.comparison
    study_date = get_date(context.first_source, "StudyDate", "AcquisitionDate", "SeriesDate")
    if not (comparison and comparison.prior_date and study_date and analysis.burden):
        return []
    if comparison.prior_involvement_percent is None or study_date <= comparison.prior_date:
        return []
    earlier = [point for point in history if point.study_date < comparison.prior_date]
    return [
        *sorted(earlier, key=lambda point: point.study_date),
        BurdenPoint(comparison.prior_date, comparison.prior_involvement_percent, analysis.model),
        BurdenPoint(study_date, analysis.burden.involvement_percent, analysis.model),
    ]


def _make_panels(context: ResultContext, scan: Scan, prior: Scan | None, listed: set[int]) -> Iterator[ViewPanel]:
    """Yield the panels from left to right, each prior view before the current one.

    A box has its lesion's colour, even if the class differs on this view. Only the `listed` lesions get a badge,
    because a hundred leader lines would hide the body.
    """
    comparison = context.analysis.comparison
    for position in ViewPosition:
        view = _get_view(scan, position)
        if prior and comparison:
            prior_view = _get_view(prior, position)
            badges = {number: str(number) for number in listed} | {None: _NOT_MARKED_NOW_BADGE}
            yield ViewPanel(
                title=f"Prior, {comparison.prior_date or 'undated'}",
                view=prior_view,
                white_level=match_white_level(prior_view.counts, (view or prior_view).counts) if prior_view else 1,
                marks=[
                    PanelMark(mark.box, mark.kind, badges.get(mark.lesion))
                    for mark in comparison.prior_marks
                    if mark.view is position
                ],
                sides_known=prior.sides_known,
            )
        yield ViewPanel(
            title=f"{position.capitalize()}, current" if prior else position.capitalize(),
            view=view,
            white_level=compute_white_level(view.counts) if view else 1,
            marks=[
                PanelMark(
                    mark.finding.box,
                    mark.lesion.kind,
                    str(mark.lesion.number) if mark.lesion.number in listed else None,
                    mark.lesion.change is Change.NEW,
                )
                for mark in context.marks
                if mark.view.aspect is position
            ],
            sides_known=scan.sides_known,
        )


def _get_view(scan: Scan, position: ViewPosition) -> View | None:
    return next((view for view in scan.views if view.aspect is position), None)


def _draw_footer(area: RgbImage, context: ResultContext) -> None:
    """Draw the legend and the model."""
    analysis = context.analysis
    fill_rectangle(area, 0, 0, area.shape[1], 1, LIGHT_GREY)
    classes = {LesionClass.METASTASIS, LesionClass.EQUIVOCAL, *(mark.lesion.kind for mark in context.marks)}
    entries = [("#", lesion_class, text) for lesion_class, text in _LEGEND.items() if lesion_class in classes]
    if analysis.comparison:
        entries.append((_NOT_MARKED_NOW_BADGE, LesionClass.METASTASIS, "Marked on the prior only"))
    style, x, y = TextStyle(13), 28, len(area) // 2
    for badge, lesion_class, text in entries:
        draw_badge(area, badge, lesion_class, x, y)
        style.draw_text(area, text, x + 19, y + 1)
        x += style.measure_width(text) + 54
    note = f"Uptake is relative to normal bone  ·  {analysis.made_by}"
    TextStyle(12, GREY).draw_text(area, note, area.shape[1] - _MARGIN, y + 1, "right")
