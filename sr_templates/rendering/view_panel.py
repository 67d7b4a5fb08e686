"""One view in the summary image, with its boxes and their numbers."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import cv2
import numpy as np

from pipeline.analysis import LesionClass
from pipeline.preprocessing.transform import AffineTransform, make_scaling, make_translation
from pipeline.scan import Box, View, ViewPosition
from sr_templates.rendering.labels import spread_labels
from sr_templates.rendering.style import CLASS_COLOURS, DARK_GREY, GREY, RgbImage
from sr_templates.rendering.text import BADGE_HEIGHT, BADGE_WIDTH, TextStyle, draw_badge

PANEL_WIDTH = 316
_TITLE_HEIGHT = 34
_MARGIN = 30
_BOX_GAP = 2
"""Between a mark's box and the line that is drawn around it."""
_NEW_LABEL_WIDTH = 28
_BLOCK_SIZE = 8

_LEVELS_PER_WINDOW = 64
"""Entries of the grey scale for each multiple of the white level."""
_GREY_SCALE = (255 * np.exp(-2.0 * (np.arange(256) / _LEVELS_PER_WINDOW) ** 1.1)).astype(np.uint8)
"""Dark on white, and not saturating, so that a lesion stays visible inside a hot spine."""


class PanelMark(NamedTuple):
    """A box in stored pixels, with the text of its badge if it has one."""

    box: Box
    lesion_class: LesionClass
    badge: str | None
    is_new: bool = False


@dataclass(frozen=True, kw_only=True)
class ViewPanel:
    """What one panel shows."""

    title: str
    view: View | None
    """None if the scan has no such view."""
    white_level: float = 1.0
    marks: Sequence[PanelMark] = ()
    sides_known: bool = False


def draw_panels(image: RgbImage, panels: Sequence[ViewPanel]) -> None:
    """Draw `panels` side by side from the left edge of `image`, all at one magnification."""
    body_shape = len(image) - _TITLE_HEIGHT, PANEL_WIDTH - 2 * _MARGIN
    bodies = {panel.view: _find_body(panel.view, panel.white_level) for panel in panels if panel.view}
    scale = min(min(body_shape[0] / body.height, body_shape[1] / body.width) for body in bodies.values())
    for index, panel in enumerate(panels):
        area = image[:, index * PANEL_WIDTH : (index + 1) * PANEL_WIDTH]
        TextStyle(15, GREY, 500).draw_text(area, panel.title, PANEL_WIDTH // 2, _TITLE_HEIGHT // 2 + 2, "centre")
        if not panel.view:
            TextStyle(15, GREY).draw_text(
                area, "This view was not analysed", PANEL_WIDTH // 2, len(area) // 2, "centre"
            )
            continue
        if panel.sides_known:
            _draw_side_letters(area, panel.view.aspect)
        x, y = bodies[panel.view].centre
        fit = make_translation(body_shape[1] / 2, body_shape[0] / 2) @ make_scaling(scale, scale)
        transform = AffineTransform.from_view(panel.view).compose(fit @ make_translation(-x, -y), body_shape)
        area[_TITLE_HEIGHT:, _MARGIN:-_MARGIN] = _render_counts(panel.view, panel.white_level, transform)
        _draw_marks(area[_TITLE_HEIGHT:], panel.marks, transform.compose(make_translation(_MARGIN, 0), body_shape))


def _find_body(view: View, white_level: float) -> Box:
    """Return the bounds of the view without its empty borders, on the canvas of `AffineTransform.from_view`."""
    binned = cv2.resize(view.counts, None, fx=1 / _BLOCK_SIZE, fy=1 / _BLOCK_SIZE, interpolation=cv2.INTER_AREA)
    x, y, width, height = cv2.boundingRect(np.asarray(binned > 0.04 * white_level, np.uint8))
    stored = _BLOCK_SIZE * np.array([x - 1, y - 1, x + width + 1, y + height + 1]) + [view.first_column, 0] * 2
    return AffineTransform.from_view(view).map_box(Box(*stored))


def _draw_side_letters(area: RgbImage, position: ViewPosition) -> None:
    letters = "RL" if position is ViewPosition.ANTERIOR else "LR"
    for letter, x in zip(letters, (_MARGIN + 10, PANEL_WIDTH - _MARGIN - 10), strict=True):
        TextStyle(20, DARK_GREY, 600).draw_text(area, letter, x, _TITLE_HEIGHT // 2 + 2, "centre")


def _render_counts(view: View, white_level: float, transform: AffineTransform) -> RgbImage:
    # Resampling preserves the sum of the counts, so a pixel's count changes with its area.
    gain = _LEVELS_PER_WINDOW * abs(np.linalg.det(transform.matrix)) / white_level
    levels = cv2.convertScaleAbs(cv2.GaussianBlur(transform.resample(view), (3, 3), 0.6), alpha=gain)
    return np.asarray(cv2.cvtColor(cv2.LUT(levels, _GREY_SCALE), cv2.COLOR_GRAY2RGB), np.uint8)


def _draw_marks(area: RgbImage, marks: Sequence[PanelMark], transform: AffineTransform) -> None:
    """Draw the boxes and the badges. The most suspicious marks come first, and are drawn on top."""
    marks = [mark._replace(box=transform.map_box(mark.box)) for mark in reversed(marks)]
    for direction in (-1, 1):
        nearest = [mark for mark in marks if (mark.box.centre[0] > PANEL_WIDTH / 2) == (direction > 0)]
        _draw_badges(area, [mark for mark in nearest if mark.badge], direction)
    for box, lesion_class, badge, _ in marks:
        x0, y0, x1, y1 = map(round, box)
        line_width = 2 if badge and lesion_class is not LesionClass.BENIGN else 1
        for gap in range(_BOX_GAP, _BOX_GAP + line_width):
            cv2.rectangle(area, (x0 - gap - 1, y0 - gap - 1), (x1 + gap, y1 + gap), CLASS_COLOURS[lesion_class])


def _draw_badges(area: RgbImage, marks: Sequence[PanelMark], direction: int) -> None:
    """Draw the badges of `marks` and their leader lines, in the left margin for `direction` -1 and the right for 1."""
    x = PANEL_WIDTH // 2 + direction * (PANEL_WIDTH - _MARGIN) // 2
    rows = spread_labels([mark.box.centre[1] for mark in marks], BADGE_HEIGHT + 1, len(area))
    for (box, lesion_class, badge, is_new), (top, bottom) in zip(marks, rows, strict=True):
        y = round((top + bottom) / 2)
        start = round(box.centre[0] + direction * (box.width / 2 + _BOX_GAP)), round(box.centre[1])
        end_x = x - direction * (BADGE_WIDTH // 2 + (_NEW_LABEL_WIDTH if is_new else 0))
        cv2.line(area, start, (end_x, y), CLASS_COLOURS[lesion_class], 1, cv2.LINE_AA)
        draw_badge(area, badge or "", lesion_class, x, y)
        if is_new:
            TextStyle(12, DARK_GREY, 600).draw_text(area, "new", end_x + direction * _NEW_LABEL_WIDTH // 2, y, "centre")
