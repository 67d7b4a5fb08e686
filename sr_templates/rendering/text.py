"""Draws text, number badges and rectangles on an RGB image with OpenCV."""

import threading
import unicodedata
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache, lru_cache
from pathlib import Path
from typing import Literal

import cv2
import numpy as np

from pipeline.analysis import LesionClass
from sr_templates.rendering.style import CLASS_COLOURS, DARK_GREY, WHITE, Colour, RgbImage

Alignment = Literal["left", "centre", "right"]

BADGE_WIDTH, BADGE_HEIGHT = 24, 15

_BUILT_IN_FONT = "sans"
"""Part of OpenCV, so that the image is the same on every machine. It has Latin, Cyrillic, Hebrew and Arabic."""
_FALLBACK_FONT_FILES = ("DejaVuSans.ttf", "NotoSansCJK-Regular.ttc", "wqy-microhei.ttc")
_FONT_DIRECTORIES = (Path("/usr/share/fonts"), Path("/usr/local/share/fonts"))
_THREAD_FONTS = threading.local()


@dataclass(frozen=True)
class TextStyle:
    """A font size, colour and weight, and the operations on text in that style."""

    size: int
    colour: Colour = DARK_GREY
    weight: int = 400

    @property
    def line_height(self) -> int:
        return round(1.4 * self.size)

    def measure_width(self, text: str) -> int:
        """Return the width of `text` in pixels."""
        font = _load_font(find_font(text) or _BUILT_IN_FONT)
        return int(cv2.getTextSize((0, 0), text, (0, 0), font, self.size, self.weight)[2])

    def draw_text(self, image: RgbImage, text: str, x: int, y: int, alignment: Alignment = "left") -> None:
        """Draw one line whose capitals are centred on row `y`. A character that no font has is drawn as "?"."""
        if alignment != "left":
            x -= self.measure_width(text) // (2 if alignment == "centre" else 1)
        font = _load_font(find_font(text) or _BUILT_IN_FONT)
        cv2.putText(image, text, (x, y + round(0.37 * self.size)), self.colour, font, self.size, self.weight)

    def draw_lines(self, image: RgbImage, lines: list[str], x: int, top: int) -> int:
        """Draw `lines` from row `top` down, and return the row below them."""
        for index, line in enumerate(lines):
            self.draw_text(image, line, x, top + index * self.line_height + self.line_height // 2)
        return top + len(lines) * self.line_height

    def wrap_text(self, text: str, width: int) -> list[str]:
        """Break `text` at spaces into lines of at most `width` pixels. A longer word is truncated."""
        if self.measure_width(text) <= width:
            return [text]
        lines: list[str] = []
        for word in text.split():
            if lines and self.measure_width(f"{lines[-1]} {word}") <= width:
                lines[-1] += f" {word}"
            else:
                lines.append(self.truncate_text(word, width))
        return lines

    def truncate_text(self, text: str, width: int) -> str:
        """Shorten `text` with an ellipsis until it is at most `width` pixels wide."""
        while (excess := self.measure_width(text) - width) > 0:
            text = text[: -2 - excess // (2 * self.size)] + "…"
        return text


def fill_rectangle(image: RgbImage, x0: int, y0: int, x1: int, y1: int, colour: Colour) -> None:
    """Fill the pixels `[y0:y1, x0:x1]`."""
    cv2.rectangle(image, (x0, y0), (x1 - 1, y1 - 1), colour, cv2.FILLED)


def draw_badge(image: RgbImage, text: str, lesion_class: LesionClass, x: int, y: int) -> None:
    """Draw a lesion's number centred on `x`, `y`. The classes also differ in grey: dark, light and outlined."""
    x0, y0 = x - BADGE_WIDTH // 2, y - BADGE_HEIGHT // 2
    x1, y1 = x0 + BADGE_WIDTH, y0 + BADGE_HEIGHT
    fill_rectangle(image, x0, y0, x1, y1, CLASS_COLOURS[lesion_class])
    if lesion_class is LesionClass.BENIGN:
        fill_rectangle(image, x0 + 1, y0 + 1, x1 - 1, y1 - 1, WHITE)
    style = TextStyle(12, WHITE if lesion_class is LesionClass.METASTASIS else DARK_GREY, 600)
    style.draw_text(image, text, x, y + 1, "centre")


def find_font(text: str) -> str | None:
    """Return the name or path of the first font that has every character of `text`, or None."""
    if not text.isprintable():
        return None
    characters = [character for character in set(text) if not character.isascii()]
    return next((font for font in _iterate_fonts() if all(_has_glyph(font, c) for c in characters)), None)


def normalise_text(text: str) -> str:
    """Compose accents and widen half-width katakana, which fonts draw poorly otherwise."""
    return unicodedata.normalize("NFKC", text)


def _iterate_fonts() -> Iterator[str]:
    yield _BUILT_IN_FONT
    yield from filter(None, map(_find_font_file, _FALLBACK_FONT_FILES))


@cache
def _find_font_file(name: str) -> str | None:
    return next((str(path) for directory in _FONT_DIRECTORIES for path in directory.rglob(name)), None)


def _load_font(font: str) -> cv2.FontFace:
    """Load `font` once for each thread. A `cv2.FontFace` keeps the size of its last use, so it cannot be shared."""
    faces: dict[str, cv2.FontFace] = vars(_THREAD_FONTS)
    if font not in faces:
        faces[font] = cv2.FontFace(font)
    return faces[font]


@lru_cache(4096)
def _has_glyph(font: str, character: str) -> bool:
    """Return whether `font` has `character`. OpenCV has no query for that, but draws a missing one as "?"."""
    patches = np.zeros((2, 24, 24, 3), np.uint8)
    for patch, text in zip(patches, (character, "?"), strict=True):
        cv2.putText(patch, text, (4, 17), WHITE, _load_font(font), 14, 400)
    return not np.array_equal(*patches)
