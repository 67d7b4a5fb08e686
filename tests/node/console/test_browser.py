"""The scan page in headless Chromium."""

import io
import math
import re
import shutil

import numpy as np
import pytest
from PIL import Image
from playwright.sync_api import expect, sync_playwright

from node.review.training_set import load_training_set
from pipeline.analysis import Analysis, Label, LesionClass
from pipeline.scan import ViewPosition
from pipeline.synthetic.datasets import make_nm_dataset
from pipeline.synthetic.phantom import LEFT_RIB, LUMBAR_SPINE, make_phantom
from tests.console_client import PASSWORD, create_user
from tests.scans import store_mirrored_posterior, store_side_by_side
from tests.servers import TIMEOUT_SECONDS, wait_until

LEFT_RIB_ROW = re.compile(r"Left (\w+ )?rib")

expect.set_options(timeout=1000 * TIMEOUT_SECONDS)


@pytest.fixture(scope="module")
def browser():
    if not (chromium := shutil.which("chromium")):
        pytest.skip("chromium is not installed")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium)


@pytest.fixture(scope="module")
def signed_in_page(browser, node):
    create_user(node, "eve", full_name="Marsh^Eve")
    page = browser.new_page(base_url=node.config.web.url, viewport={"width": 1366, "height": 768})
    page.set_default_timeout(1000 * TIMEOUT_SECONDS)
    page.goto("/")
    page.get_by_label("Name").fill("eve")
    page.get_by_label("Password").fill(PASSWORD)
    page.get_by_role("button", name="Sign in").click()
    expect(page.get_by_role("heading", name="Worklist")).to_be_visible()
    return page


@pytest.fixture
def page(signed_in_page):
    errors = []
    signed_in_page.on("pageerror", lambda error: errors.append(error))
    yield signed_in_page
    assert not errors


def open_scan_page(page, scan):
    page.goto(f"/scans/{scan.id}")
    expect(page.locator("#current canvas")).to_have_count(2)


def sign_scan(page, key="s"):
    page.keyboard.press(key)
    expect(page.locator("#status")).to_contain_text("Signed by eve")


def get_signed_labels(node, scan):
    return next(signed.labels for signed in load_training_set(node.database) if signed.scan_id == scan.id)


def add_marker_pixel(scan, aspect, column, row):
    """Add one hot pixel that a screenshot can locate, in a blank corner."""
    [view] = [view for view in scan.views if view.aspect is aspect]
    view.counts[row - 40 : row + 40, column - 10 : column + 10] = 0
    view.counts[row, column] = 400
    return scan


def locate_marker_pixel(page, aspect, column, row):
    """Zoom in on the marker pixel, and return its viewport position as found in a screenshot."""
    page.keyboard.press("m")
    stage = page.locator(f"#current .{aspect} .stage").bounding_box()
    frame = page.locator(f"#current .{aspect} canvas").bounding_box()
    page.mouse.move(frame["x"] + frame["width"] * column / 256, frame["y"] + frame["height"] * row / 1024)
    page.mouse.wheel(0, -1400)
    expect(page.locator("#zoom")).to_have_text("1131%")
    grey = np.array(Image.open(io.BytesIO(page.screenshot(clip=stage))).convert("L"))
    white = grey == 255
    # The marker is the only dark spot that is surrounded by white.
    rows, columns = np.nonzero(grey < 100)
    for y0, x0 in zip(rows.tolist(), columns.tolist(), strict=True):
        neighbourhood = white[max(y0 - 30, 0) : y0 + 30, max(x0 - 30, 0) : x0 + 30]
        if neighbourhood.shape == (60, 60) and neighbourhood.mean() > 0.88:
            darkness = 255.0 - grey[y0 - 20 : y0 + 21, x0 - 20 : x0 + 21]
            offsets = np.arange(-20, 21) + 0.5
            x, y = (np.average(offsets, weights=darkness.sum(axis)) for axis in (0, 1))
            return stage["x"] + x0 + x, stage["y"] + y0 + y
    raise AssertionError("the marker is not on the screen")


def draw_box_around(page, x, y):
    page.keyboard.press("d")
    page.mouse.move(x + 30, y - 25)
    page.mouse.down()
    page.mouse.move(x - 30, y + 25, steps=2)
    page.mouse.up()


def test_scan_page_rejects_mark_draws_while_zoomed_and_signs(page, node, pacs, send_scan):
    scan = send_scan(
        make_nm_dataset(add_marker_pixel(make_phantom(), ViewPosition.ANTERIOR, 215, 760), PatientID="IN-THE-BROWSER")
    )
    proposed = Analysis.from_dict(scan.results[0].analysis)
    [rib] = [
        lesion.number for lesion in proposed.lesions if (lesion.site, lesion.side) == (LEFT_RIB.site, LEFT_RIB.side)
    ]
    page.goto("/")
    page.get_by_placeholder("Name, patient ID").fill("in-the-browser")
    page.keyboard.press("Enter")
    expect(page.locator("footer")).to_contain_text("1 scan ")
    page.get_by_role("link", name="Phantom, Bone").click()

    page.locator(f'#current .posterior .mark[data-label="{rib}"]').click()
    page.get_by_role("row", name=LEFT_RIB_ROW).get_by_role("button", name="Benign").click()
    draw_box_around(page, *locate_marker_pixel(page, "anterior", 215, 760))
    sign_scan(page)

    labels = get_signed_labels(node, scan)
    *proposed_labels, drawn = labels[ViewPosition.ANTERIOR]
    assert drawn.kind is LesionClass.METASTASIS
    assert drawn.box.centre == pytest.approx((215.5, 760.5), abs=0.3)
    # The drawn box replaces any mark that the model put on the marker pixel.
    assert [proposed_labels, list(labels[ViewPosition.POSTERIOR])] == [
        [
            Label(LesionClass.BENIGN if finding.lesion == rib else finding.kind, finding.box)
            for finding in view.findings
            if math.dist(finding.box.centre, drawn.box.centre) > 2
        ]
        for view in proposed.views
    ]

    node.wait_until_delivered()
    received = {dataset.Modality: dataset for dataset in pacs.read_instances() if dataset.PatientID == "IN-THE-BROWSER"}
    report = received["SR"]
    assert report.VerificationFlag == "VERIFIED"
    [observer] = report.VerifyingObserverSequence
    assert (observer.VerifyingObserverName, observer.VerifyingOrganization) == ("Marsh^Eve", "St Elsewhere")
    [predecessor] = report.PredecessorDocumentsSequence[0].ReferencedSeriesSequence[0].ReferencedSOPSequence
    assert predecessor.ReferencedSOPInstanceUID == scan.results[0].objects[0].sop_instance_uid
    for dataset in (report, received["PR"]):
        shapes = [
            np.reshape(element.value, (-1, 2)) for element in dataset.iterall() if element.keyword == "GraphicData"
        ]
        assert any(np.allclose(shape.mean(0), drawn.box.centre, atol=2) for shape in shapes)


@pytest.mark.parametrize(
    ("store", "stored_column"), [(store_mirrored_posterior, 256 - 40.5), (store_side_by_side, 256 + 40.5)]
)
def test_drawn_box_maps_to_stored_pixels_in_any_layout(page, node, send_scan, store, stored_column):
    scan = send_scan(*store(add_marker_pixel(make_phantom(), ViewPosition.POSTERIOR, 40, 760)))
    open_scan_page(page, scan)
    expect(page.locator("figcaption")).to_have_text(["RanteriorL", "LposteriorR"])
    marks = page.locator("#current .posterior .mark")
    row = page.get_by_role("row", name=LEFT_RIB_ROW).get_attribute("data-row")
    rib = marks.and_(page.locator(f'[data-row="{row}"]')).bounding_box()
    stage = page.locator("#current .posterior .stage").bounding_box()
    assert rib["x"] + rib["width"] < stage["x"] + stage["width"] / 2

    draw_box_around(page, *locate_marker_pixel(page, "posterior", 40, 760))
    sign_scan(page)
    assert get_signed_labels(node, scan)[ViewPosition.POSTERIOR][-1].box.centre == pytest.approx(
        (stored_column, 760.5), abs=0.3
    )


def test_keyboard_classes_draws_and_signs(page, node, send_scan):
    scan = send_scan()
    open_scan_page(page, scan)
    for key in ("e", "d", "v", "Shift+ArrowUp", "Enter"):
        page.keyboard.press(key)
    sign_scan(page)
    labels = get_signed_labels(node, scan)
    first = {
        finding["box"][1]
        for view in scan.results[0].analysis["views"]
        for finding in view["findings"]
        if finding["lesion"] == 1
    }
    assert {label.kind for view in labels.values() for label in view if label.box.y0 in first} == {
        LesionClass.EQUIVOCAL
    }
    column, row = labels[ViewPosition.POSTERIOR][-1].box.centre
    assert column == pytest.approx(128, abs=0.2)
    assert 300 < row < 420

    open_scan_page(page, scan)
    with page.expect_event("dialog") as dialog_event:
        page.once("dialog", lambda dialog: dialog.dismiss())
        page.keyboard.press("n")
    assert "overrules" in dialog_event.value.message
    assert get_signed_labels(node, scan) == labels


def test_first_look_hides_model_result_until_revealed(page, node, send_scan):
    scan = send_scan()
    page.goto("/")
    page.get_by_role("switch").click()
    try:
        expect(page.get_by_role("switch")).to_be_checked()
        open_scan_page(page, scan)
        page.keyboard.press("n")
        expect(page.locator(".mark:visible")).to_have_count(0)
        assert "suspicious" not in page.locator("body").inner_text().lower()
        page.keyboard.press(" ")
        expect(page.locator(".mark").first).to_be_visible()
        assert len(node.get_scans()[-1].results) == 1
        messages = []
        page.once("dialog", lambda dialog: (messages.append(dialog.message), dialog.accept()))
        sign_scan(page, "n")
        assert "overrules" in messages[0]
    finally:
        page.goto("/")
        page.get_by_role("switch").click()
    assert {label.kind for view in get_signed_labels(node, scan).values() for label in view} == {LesionClass.BENIGN}


def test_scan_page_reports_concurrent_change(page, ada, send_scan):
    scan = send_scan()
    open_scan_page(page, scan)
    ada.post_review(scan, "verdicts", ada.open_scan(scan), excluded=True)
    page.keyboard.press("b")
    expect(page.get_by_role("alert")).to_contain_text("changed by ada after you opened it")
    expect(page.locator(".verdict [aria-pressed=true]")).to_have_count(0)


def get_results(node, scan):
    return next(row.results for row in node.get_scans() if row.id == scan.id)


def press_keys(page, *keys):
    for key in keys:
        page.keyboard.press(key)


def test_first_look_counts_lesion_drawn_on_model_mark_once(page, node, send_scan):
    scan = send_scan()
    open_scan_page(page, scan)
    expect(page.locator("tr.selected")).to_be_visible()
    headline = page.locator(".headline h2").inner_text()
    boxes = [mark.bounding_box() for mark in page.locator("#current .anterior .mark.metastasis").all()]
    page.goto("/")
    page.get_by_role("switch").click()
    try:
        expect(page.get_by_role("switch")).to_be_checked()
        open_scan_page(page, scan)
        for box in boxes:
            page.keyboard.press("d")
            page.mouse.click(box["x"] + box["width"] / 2 + 1, box["y"] + box["height"] / 2 + 1)
        expect(page.locator(".mark .label")).to_have_text(["+"] * len(boxes))
        page.keyboard.press(" ")
        sign_scan(page)
        expect(page.locator(".headline h2")).to_have_text(headline)
    finally:
        page.goto("/")
        page.get_by_role("switch").click()
    proposed, signed = (result.analysis for result in get_results(node, scan))
    assert boxes
    assert signed["burden"]["lesions_by_site"] == proposed["burden"]["lesions_by_site"]


def test_keys_queue_behind_save_and_are_discarded_after_next(page, node, send_scan):
    second, first = send_scan(AccessionNumber="QUEUED"), send_scan(AccessionNumber="QUEUED")
    page.goto(f"/scans/{first.id}?search=QUEUED")
    expect(page.locator("tr.selected")).to_be_visible()
    blocked_routes = []
    page.route("**/verdicts", lambda route: blocked_routes.append(route), times=1)
    with page.expect_request("**/verdicts"):
        press_keys(page, "d", "Shift+ArrowLeft", "Shift+ArrowDown", "Enter")
    press_keys(page, "e", "s", "s", "g", "s", "b", "g")
    wait_until(lambda: page.evaluate("true") and blocked_routes)[0].continue_()
    page.wait_for_url(f"**/scans/{second.id}?search=QUEUED")
    expect(page.locator("tr.selected")).to_be_visible()
    assert [result.signed for result in get_results(node, first)] == [False, True]
    assert get_signed_labels(node, first)[ViewPosition.ANTERIOR][-1].kind is LesionClass.EQUIVOCAL
    expect(page.locator("#status")).to_contain_text("Unverified")
    expect(page.locator(".verdict [aria-pressed=true]")).to_have_count(0)


def test_signed_report_equals_displayed_impression_site_and_comment(page, node, pacs, send_scan):
    scan = send_scan(PatientID="DISPLAYED")
    open_scan_page(page, scan)
    count = sum(lesion["class"] == "metastasis" for lesion in scan.results[0].analysis["lesions"])
    expect(page.locator("tr.selected")).to_be_visible()
    page.keyboard.press("b")
    expect(page.locator(".headline h2")).to_contain_text(f"{count - 1} suspicious lesion")
    page.get_by_label("Site").select_option("clavicle")
    page.keyboard.press("t")
    page.keyboard.type("Sign <b> & biopsy\n")
    expect(page.locator("tr.selected")).to_contain_text(
        re.compile(r"clavicle.*Sign <b> & biopsy", re.IGNORECASE | re.DOTALL)
    )
    page.evaluate("addEventListener('copy', (event) => (window.copied = [...event.clipboardData.types]))")
    page.get_by_role("button", name="Copy").click()
    expect(page.locator("#copy")).to_have_text("Copied")
    assert page.evaluate("window.copied") == ["text/plain"]
    displayed = page.locator("#impression").text_content()
    assert f"{count - 1} suspicious lesion" in displayed

    sign_scan(page)
    assert get_results(node, scan)[-1].analysis["impression"] == displayed
    expect(page.locator("#delivery-table .good")).to_have_count(3)
    expect(page.locator("#status")).not_to_contain_text("pending")
    [report] = [item for item in pacs.read_instances() if (item.PatientID, item.Modality) == ("DISPLAYED", "SR")]
    texts = [str(element.value) for element in report.iterall() if element.keyword in ("TextValue", "CodeMeaning")]
    assert "Sign <b> & biopsy" in texts
    assert "clavicle" in map(str.lower, texts)
    page.keyboard.press("s")
    expect(page.get_by_text("nothing was sent")).to_be_visible()


def test_prior_shares_numbering_and_labels_cover_no_mark(page, send_scan):
    def send_visit(day, **options):
        return send_scan(
            make_nm_dataset(make_phantom(**options), PatientID="NUMBERS", StudyDate=day, AcquisitionDate=day)
        )

    send_visit("20250301", lesions=[LUMBAR_SPINE], seed=1)
    open_scan_page(page, send_visit("20250901", seed=2))
    number = page.get_by_role("row", name="lumbar spine").locator(".numeral").inner_text()
    assert number != "1"
    expect(page.locator("#prior .posterior .label")).to_have_text([number])
    expect(page.locator("#current .posterior .label", has_text="1 new")).to_be_visible()
    assert len({stage.bounding_box()["y"] for stage in page.locator(".stage").all()}) == 1
    marks, labels = (
        [item.bounding_box() for item in page.locator(selector).all()] for selector in (".mark", ".label:visible")
    )
    for label in labels:
        for mark in marks:
            axes = ("x", "width"), ("y", "height")
            assert any(label[at] >= mark[at] + mark[size] or mark[at] >= label[at] + label[size] for at, size in axes)


def test_operations_page_refreshes_itself(browser, node, root, send_scan):
    with browser.new_page(base_url=node.config.web.url) as page:
        page.context.add_cookies(
            [{"name": name, "value": value, "url": node.config.web.url} for name, value in root.cookies.items()]
        )
        page.clock.install()
        page.goto("/operations")
        send_scan(AccessionNumber="REFRESHED")
        page.clock.run_for(5000)
        expect(page.get_by_text("REFRESHED")).to_be_visible()
