from types import SimpleNamespace

from node.console.context import AppContext
from node.console.review_panel import build_review_panel
from node.processing.pool import WorkerUnavailableError
from node.storage.database.scans import ScanRow


def test_signed_double_count_is_shown_corrected_and_can_be_signed_again(node, ada, send_scan):
    scan = send_scan()
    state = ada.open_scan(scan)
    x0, y0, x1, y1 = (mark := state["marks"][0])["box"]
    ada.post_review(scan, "signature", state, [mark | {"box": [x0 - 1, y0 - 1, x1 + 1, y1 + 1]}])
    assert "changes not signed" not in ada.get_text(f"/scans/{scan.id}")
    with node.database.write() as session:
        # Release 0.1.0 reported the model's mark beside the drawn one.
        proposed, signed = session.get_one(ScanRow, scan.id).results
        views = zip(proposed.analysis["views"], signed.analysis["views"], strict=True)
        views = [new | {"findings": new["findings"] + old["findings"][:1]} for old, new in views]
        signed.analysis = signed.analysis | {"views": views}
    assert "changes not signed" in ada.get_text(f"/scans/{scan.id}")
    for expected in (True, False):
        state = ada.open_scan(scan)
        assert ada.post_review(scan, "signature", state, state["marks"]).json()["sent"] is expected


def test_verdict_response_carries_headline_and_impression_of_new_marks(ada, send_scan):
    scan = send_scan()
    state = ada.open_scan(scan)
    marks = [mark | {"kind": "benign"} for mark in state["marks"]]
    drawn = {"aspect": "anterior", "kind": "equivocal", "box": [168.25, 515.049, 178.35, 525], "comment": " <i> "}
    response = ada.post_review(scan, "verdicts", state, [*marks, drawn]).json()
    assert "No suspicious hot spot was marked; 1 equivocal" in response["html"]
    assert "suspicious lesion" not in response["html"]
    assert "<i>" not in response["html"]
    assert [(mark["label"], mark["comment"]) for mark in response["state"]["marks"] if mark["drawn"]] == [("1", "<i>")]
    for invalid in ({"comment": "a\nb"}, {"comment": "x" * 201}, {"site": "ear"}):
        assert ada.post_review(scan, "verdicts", response["state"], [drawn | invalid]).status_code == 400


def test_page_offers_no_signature_without_preview(node, send_scan):
    def fail_task(*_):
        raise WorkerUnavailableError("no analysis worker is available")

    context = AppContext(node.config, node.database, SimpleNamespace(run=fail_task), None, None)
    panel = build_review_panel(context, send_scan().id)
    assert "cannot be signed: no analysis worker is available" in panel.html
    assert not panel.state["signable"]
    assert 'id="sign"' not in panel.html
    assert 'id="impression"' not in panel.html
