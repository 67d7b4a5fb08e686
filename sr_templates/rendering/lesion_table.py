"""The summary image's table of lesions."""

from collections.abc import Sequence

from pipeline.analysis import Change, Lesion, LesionClass
from pipeline.impression import format_location, format_size_change
from sr_templates.rendering.style import CLASS_NAMES, DARK_GREY, GREY, LIGHT_GREY, RgbImage
from sr_templates.rendering.text import BADGE_WIDTH, Alignment, TextStyle, draw_badge, fill_rectangle

_ROW_HEIGHT = 20
_COLUMNS: dict[str, tuple[int, Alignment]] = {
    "Site": (32, "left"),
    "Class": (262, "left"),
    "Score": (384, "right"),
    "cm²": (430, "right"),
    "Uptake": (490, "right"),
    "Change": (506, "left"),
}


def draw_lesion_table(area: RgbImage, lesions: Sequence[Lesion], *, has_prior: bool) -> Sequence[Lesion]:
    """Draw as many of `lesions` as `area` holds, the most important first, and return those."""
    capacity = max(0, len(area) // _ROW_HEIGHT - 1)
    listed = lesions
    if len(lesions) > capacity:
        listed = sorted(sorted(lesions, key=_rank_lesion)[: max(0, capacity - 1)], key=lambda lesion: lesion.number)
        note = f"{len(lesions) - len(listed)} more are boxed without a number. The report lists them."
        TextStyle(13, DARK_GREY, 500).draw_text(area, note, 0, len(area) - _ROW_HEIGHT // 2)
    if listed:
        _draw_row(area, TextStyle(12, GREY, 500), [name for name in _COLUMNS if name != "Change" or has_prior], 0)
    for row, lesion in enumerate(listed, 1):
        top = row * _ROW_HEIGHT
        fill_rectangle(area, 0, top, area.shape[1], top + 1, LIGHT_GREY)
        draw_badge(area, str(lesion.number), lesion.kind, BADGE_WIDTH // 2, top + _ROW_HEIGHT // 2)
        colour = GREY if lesion.kind is LesionClass.BENIGN else DARK_GREY
        _draw_row(area, TextStyle(13, colour, 500 if lesion.change is Change.NEW else 400), _format_cells(lesion), top)
    return listed


def _rank_lesion(lesion: Lesion) -> tuple[int, bool, float]:
    """Return the sort key: by class, then the new ones, then by descending total uptake."""
    return list(LesionClass).index(lesion.kind), lesion.change is not Change.NEW, -lesion.area_mm2 * lesion.uptake_ratio


def _format_cells(lesion: Lesion) -> tuple[str, ...]:
    return (
        format_location(lesion.site, lesion.side, lesion.subsite).capitalize(),
        CLASS_NAMES[lesion.kind],
        f"{lesion.score:.2f}",
        f"{lesion.area_mm2 / 100:.1f}",
        f"{lesion.uptake_ratio:.1f}\N{MULTIPLICATION SIGN}",
        format_size_change([lesion]) or lesion.change or "",
    )


def _draw_row(area: RgbImage, style: TextStyle, cells: Sequence[str], top: int) -> None:
    for cell, (x, alignment) in zip(cells, _COLUMNS.values(), strict=False):
        style.draw_text(area, cell, x, top + _ROW_HEIGHT // 2 + 1, alignment)
