"""The summary image."""

from dataclasses import replace
from datetime import date
from functools import cache

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from pipeline.analyse import Prior, analyse_reviewed_scan
from pipeline.analysis import LesionClass
from pipeline.synthetic.phantom import LEFT_FEMUR, LEFT_RIB, make_phantom
from sr_templates.context import ResultContext
from sr_templates.rendering import text
from sr_templates.rendering.style import CLASS_COLOURS
from sr_templates.rendering.summary import render_summary
from sr_templates.rendering.view_panel import PANEL_WIDTH
from sr_templates.result import BurdenPoint, ResultSettings
from tests.reports import find_boxes_in_image, load_shipped_model, make_review
from tests.scans import make_item

VIEWS_AREA = np.s_[58:-40, : 2 * PANEL_WIDTH]
REPORT_AREA = np.s_[58:-40, 2 * PANEL_WIDTH :]


def make_boxes(*lesions):
    return make_review(*((LesionClass.METASTASIS, lesion) for lesion in lesions)).boxes


@cache
def analyse_example():
    scan = make_phantom(lesions=[LEFT_RIB])
    return scan, analyse_reviewed_scan(scan, load_shipped_model(), make_boxes(LEFT_RIB))


def make_context(analysis, name="Doe^Jane"):
    sources = {"1": make_item(PatientName=name, PatientID="7", StudyDate="20270101")}
    return ResultContext(
        analysis=analysis, sources=sources, settings=ResultSettings(), signature=None, predecessor=None
    )


def render_example(*, scan=None, name="Doe^Jane", **changes):
    example_scan, analysis = analyse_example()
    return render_summary(make_context(replace(analysis, **changes), name), scan or example_scan)


def render_without_marks(**changes):
    views = tuple(replace(view, findings=()) for view in analyse_example()[1].views)
    return render_example(lesions=(), views=views, **changes)


def test_summary_draws_nothing_over_a_lesion():
    marked, unmarked = render_example()[VIEWS_AREA], render_without_marks()[VIEWS_AREA]
    boxes = find_boxes_in_image(marked, LesionClass.METASTASIS)
    assert len(boxes) == 2
    for x0, y0, x1, y1 in boxes:
        interior = np.s_[y0 + 3 : y1 - 3, x0 + 3 : x1 - 3]
        assert marked[interior].min() < 80
        assert np.array_equal(marked[interior], unmarked[interior])


def test_summary_draws_a_box_in_its_lesion_colour_when_the_views_differ_in_class():
    anterior, posterior = analyse_example()[1].views
    equivocal = replace(anterior, findings=(replace(anterior.findings[0], kind=LesionClass.EQUIVOCAL),))
    assert np.array_equal(render_example(views=(equivocal, posterior)), render_example())


def test_summary_side_letters_are_mirrored_between_views_and_absent_when_unknown():
    def count_letter_pixels(image):
        columns = (30, PANEL_WIDTH - 50, PANEL_WIDTH + 30, 2 * PANEL_WIDTH - 50)
        return [int((image[64:90, x : x + 20] < 128).sum()) for x in columns]

    anterior_right, anterior_left, posterior_left, posterior_right = count_letter_pixels(render_example())
    # An R has more pixels than an L.
    assert anterior_right == posterior_right > anterior_left == posterior_left > 0
    assert count_letter_pixels(render_example(scan=replace(analyse_example()[0], sides_known=False))) == [0, 0, 0, 0]


def test_summary_keeps_a_lone_posterior_in_the_posterior_panel():
    scan, analysis = analyse_example()
    image = render_example(scan=replace(scan, views=scan.views[1:]), views=analysis.views[1:])
    [box] = find_boxes_in_image(image[VIEWS_AREA], LesionClass.METASTASIS)
    assert 1 < box.centre[0] / PANEL_WIDTH < 1.45


def test_summary_warnings_displace_the_table_but_not_the_views():
    plain, warned = render_example(), render_example(warnings=("Low counts: lesions may be missed.",) * 3)
    assert np.array_equal(plain[VIEWS_AREA], warned[VIEWS_AREA])
    assert not np.array_equal(plain[REPORT_AREA], warned[REPORT_AREA])
    crowded = render_example(warnings=("Bone outside the image was not assessed. " * 3,) * 30)
    assert len(find_boxes_in_image(crowded[VIEWS_AREA], LesionClass.METASTASIS)) == 2


@pytest.mark.parametrize("is_superscan", [True, False])
def test_summary_headline_is_red_for_a_superscan_without_marks(is_superscan):
    report = render_without_marks(superscan=is_superscan, suspicious=is_superscan)[REPORT_AREA]
    assert (report == CLASS_COLOURS[LesionClass.METASTASIS]).all(2).any() == is_superscan


def test_summary_of_a_follow_up_shows_the_prior_in_the_same_window_with_the_same_numbers():
    prior_scan, scan = make_phantom(lesions=[LEFT_FEMUR], counts=3e6), make_phantom(lesions=[LEFT_RIB, LEFT_FEMUR])
    prior = Prior(prior_scan, date(2026, 1, 1), make_boxes(LEFT_FEMUR))
    analysis = analyse_reviewed_scan(scan, load_shipped_model(), make_boxes(LEFT_RIB, LEFT_FEMUR), prior=prior)
    assert [mark.lesion for mark in analysis.comparison.prior_marks] == [2, 2]
    image = render_summary(make_context(analysis), scan, prior_scan)
    panels = np.hsplit(image[58:-40, : 4 * PANEL_WIDTH], 4)
    assert [len(find_boxes_in_image(panel, LesionClass.METASTASIS)) for panel in panels] == [1, 2, 1, 2]
    prior_skull, skull = (np.percentile(panel[50:130, 130:190], 25) for panel in panels[:2])
    assert prior_skull == pytest.approx(skull, abs=10)

    with_history = render_summary(make_context(analysis), scan, prior_scan, [BurdenPoint(date(2025, 1, 1), 2.0, "a")])
    assert np.nonzero((image != with_history).any(2))[1].min() > 4 * PANEL_WIDTH


@pytest.mark.parametrize("name", ["Müller^Jörg", "Łoś^Żaneta", "Иванов^Пётр", "קראוס^דבורה"])
def test_summary_draws_a_name_in_the_built_in_font(name):
    assert text.find_font(name) == "sans"
    assert not np.array_equal(render_example(name=name), render_example(name=""))


@pytest.mark.parametrize(
    ("font_file", "name", "other_name"),
    [
        ("DejaVuSans.ttf", "Παπαδόπουλος^Γιώργος", "Παπαδόπουλος^Γιάννης"),
        ("DejaVuSans.ttf", "Nguyễn^Đặng", "Nguyền^Đặng"),
        ("wqy-microhei.ttc", "山田^太郎", "山田^次郎"),
        ("wqy-microhei.ttc", "=김^민준", "=김^서준"),
    ],
)
def test_summary_draws_a_name_in_a_fallback_font(font_file, name, other_name):
    if not text._find_font_file(font_file):
        pytest.skip(f"{font_file} is not installed")
    assert text.find_font(name) != "sans"
    assert not np.array_equal(render_example(name=name), render_example(name=other_name))
    assert not (render_example(name=name * 30) != render_example(name=""))[:, 870:].any()


def test_summary_uses_another_spelling_or_no_name_when_no_font_has_it(monkeypatch):
    assert np.array_equal(render_example(name="山田^太郎=Yamada^Tarou"), render_example(name="Yamada^Tarou"))
    assert np.array_equal(render_example(name="山田^\N{CUNEIFORM SIGN A}"), render_example(name=""))
    monkeypatch.setattr(text, "_FALLBACK_FONT_FILES", ("not-installed.ttf",))
    assert np.array_equal(render_example(name="山田^太郎"), render_example(name=""))


@settings(derandomize=True, max_examples=15, deadline=None)
@given(st.text(max_size=300) | st.text("W ^=", min_size=100, max_size=300))
def test_summary_keeps_any_name_inside_the_title(name):
    rows, columns = np.nonzero((render_example(name=name) != render_example(name="")).any(2))
    assert rows.max(initial=0) < 36
    assert columns.max(initial=0) < 870
