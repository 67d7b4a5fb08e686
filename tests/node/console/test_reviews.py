import operator
from concurrent.futures import ThreadPoolExecutor
from copy import deepcopy

import pytest
from pydicom import dcmread

from node.accounts.audit import Actor
from node.console import drift
from node.review.record import ConflictError, ReviewUpdate, load_snapshot
from node.review.signing import sign_review
from node.review.training_set import load_training_set
from node.storage.database.scans import ScanRow
from pipeline.analysis import Analysis, Change, Label, LesionClass
from pipeline.scan import Box, ViewPosition
from pipeline.synthetic.datasets import make_nm_dataset, make_view_datasets
from pipeline.synthetic.phantom import LUMBAR_SPINE, make_phantom
from tests.console_client import JSON_HEADERS

DRAWN = {"aspect": "anterior", "kind": "metastasis", "box": [168, 515, 178, 525]}


def get_signed_labels(node, scan):
    return next((signed.labels for signed in load_training_set(node.database) if signed.scan_id == scan.id), None)


def with_class(marks, kind):
    return [mark | {"kind": kind} for mark in marks]


def reload_scan(node, scan):
    return next(row for row in node.wait_until_delivered() if row.id == scan.id)


def test_only_signed_review_is_label_and_reaches_signed_only_destination(node, ada, send_scan):
    scan = send_scan()
    state = ada.post_review(scan, "verdicts", ada.open_scan(scan), [DRAWN]).json()["state"]
    assert get_signed_labels(node, scan) is None
    assert not reload_scan(node, scan).deliveries

    assert ada.post_review(scan, "signature", state, [DRAWN]).status_code == 200
    signed = get_signed_labels(node, scan)
    assert Label(LesionClass.METASTASIS, Box(*DRAWN["box"])) in signed[ViewPosition.ANTERIOR]
    assert sum(map(len, signed.values())) == len(state["marks"])
    assert [delivery.state for delivery in reload_scan(node, scan).deliveries] == ["sent"] * 3


def test_amended_review_keeps_signed_labels_until_signed_again(node, ada, ben, root, send_scan):
    scan = send_scan(PatientID="AMENDED")
    ada.post_review(scan, "signature", ada.open_scan(scan))
    first = get_signed_labels(node, scan)
    assert "AMENDED" not in ada.get_text("/")

    state = ben.open_scan(scan)
    benign = with_class(state["marks"], "benign")
    state = ben.post_review(scan, "verdicts", state, benign).json()["state"]
    assert get_signed_labels(node, scan) == first
    assert "Changed since signing" in ada.get_text("/", search="AMENDED")

    ben.post_review(scan, "signature", state, benign)
    assert {label.kind for view in get_signed_labels(node, scan).values() for label in view} == {LesionClass.BENIGN}
    assert "Signed by ben" in ada.get_text(f"/scans/{scan.id}")
    reports = [dcmread(node.database.directory / result.objects[0].file) for result in reload_scan(node, scan).results]
    assert [report.VerificationFlag for report in reports] == ["UNVERIFIED", "VERIFIED", "VERIFIED"]
    named = reports[2].PredecessorDocumentsSequence[0].ReferencedSeriesSequence[0].ReferencedSOPSequence[0]
    assert named.ReferencedSOPInstanceUID == reports[1].SOPInstanceUID
    log = root.get_text("/audit", patient="AMENDED")
    assert all(
        entry in log for entry in ("ada 127.0.0.1 viewed", "ben 127.0.0.1 signed", "benign, proposed as metastasis")
    )


def test_stale_version_is_rejected_and_overwrites_nothing(node, ada, ben, send_scan):
    scan = send_scan()
    ada_state, ben_state = ada.open_scan(scan), ben.open_scan(scan)
    saved_state = ada.post_review(scan, "verdicts", ada_state, [DRAWN]).json()["state"]
    for path in ("verdicts", "signature"):
        response = ben.post_review(scan, path, ben_state, with_class(ben_state["marks"], "benign"))
        assert response.status_code == 409
        assert "changed by ada" in response.json()["error"]
    assert ben.open_scan(scan)["marks"] == saved_state["marks"]


def test_concurrent_signatures_make_one_result(node, ada, ben, send_scan):
    scan = send_scan()
    state = ada.open_scan(scan)
    with ThreadPoolExecutor() as pool:
        statuses = pool.map(lambda reader: reader.post_review(scan, "signature", state).status_code, (ada, ben))
        assert sorted(statuses) == [200, 409]
    assert len(reload_scan(node, scan).results) == 2


def test_sign_review_fails_if_verdict_is_saved_meanwhile(node, ada, send_scan, model):
    scan = send_scan()

    def sign_with(run):
        with node.database.read() as session:
            version = load_snapshot(session, session.get(ScanRow, scan.id)).version
        sign_review(
            node.config,
            node.database,
            scan.id,
            ReviewUpdate(version=version, boxes={}),
            Actor("script"),
            run=run,
        )

    def run_after_verdict(function, *arguments):
        ada.post_review(scan, "verdicts", ada.open_scan(scan), [DRAWN])
        return function(*arguments)

    files = set((node.database.directory / "results").rglob("*.dcm"))
    with pytest.raises(ConflictError):
        sign_with(run_after_verdict)
    assert set((node.database.directory / "results").rglob("*.dcm")) == files
    sign_with(operator.call)
    assert get_signed_labels(node, scan).keys() == set(ViewPosition)


def test_changed_pixels_invalidate_open_page_and_signature(node, ada, send_scan):
    dataset = make_nm_dataset(make_phantom())
    scan = send_scan(dataset)
    ada.post_review(scan, "signature", ada.open_scan(scan), [DRAWN])
    opened_state = ada.open_scan(scan)
    dataset.PixelData = make_nm_dataset(make_phantom(seed=1)).PixelData
    assert send_scan(dataset).id == scan.id

    assert get_signed_labels(node, scan) is None
    assert ada.post_review(scan, "signature", opened_state).status_code == 409
    assert ada.get(opened_state["pixels"], headers=JSON_HEADERS).status_code == 409
    assert "changed after ada signed it" in ada.get_text(f"/scans/{scan.id}")
    state = ada.open_scan(scan)
    assert not any(mark["decided"] for mark in state["marks"])
    assert ada.post_review(scan, "signature", state).status_code == 200


def test_late_view_invalidates_signed_labels(node, ada, send_scan):
    anterior, posterior = make_view_datasets(make_phantom())
    scan = send_scan(anterior)
    ada.post_review(scan, "signature", ada.open_scan(scan))
    assert list(get_signed_labels(node, scan)) == [ViewPosition.ANTERIOR]
    send_scan(posterior)
    assert get_signed_labels(node, scan) is None


def test_corrected_identity_invalidates_open_page_and_signature(node, ada, send_scan):
    dataset = make_nm_dataset(make_phantom())
    scan = send_scan(dataset)
    ada.post_review(scan, "signature", ada.open_scan(scan))
    opened_state, corrected = ada.open_scan(scan), deepcopy(dataset)
    corrected.PatientID = "SOMEONE-ELSE"
    replacement = send_scan(corrected)
    assert "retracted" in ada.post_review(scan, "signature", opened_state).json()["error"]
    assert get_signed_labels(node, scan) is get_signed_labels(node, replacement) is None


def test_excluded_scan_and_superscan_give_no_labels(node, ada, send_scan):
    scan = send_scan()
    ada.post_review(scan, "signature", ada.open_scan(scan), excluded=True)
    assert get_signed_labels(node, scan) is None
    state = ada.open_scan(scan)
    state = ada.post_review(scan, "verdicts", state, state["marks"], excluded=False).json()["state"]
    assert get_signed_labels(node, scan)
    ada.post_review(scan, "signature", state, with_class(state["marks"], "benign"), superscan=True)
    assert get_signed_labels(node, scan) is None
    assert "No suspicious hot spot" not in ada.get_text(f"/scans/{scan.id}")


def test_unassessed_scan_can_only_be_marked_as_seen(node, ada, send_scan):
    scan = send_scan(make_nm_dataset(make_phantom(counts=3e4), PatientID="FEW-COUNTS"))
    for page in (ada.get_text(f"/scans/{scan.id}"), ada.get_text("/", search="FEW-COUNTS").partition("Received")[2]):
        assert "Not assessable" in page
        assert "marked" not in page.partition("Keys")[0]
    assert ada.post_review(scan, "signature", ada.open_scan(scan), [DRAWN]).status_code == 400
    assert ada.post_review(scan, "signature", ada.open_scan(scan)).status_code == 200
    assert "Seen by ada" in ada.get_text("/", search="FEW-COUNTS", show="signed")
    assert get_signed_labels(node, scan) is None
    assert len(reload_scan(node, scan).results) == 1


def test_verdicts_reject_box_outside_image(ada, send_scan):
    scan = send_scan()
    state = ada.open_scan(scan)
    for box in (
        [-1, 0, 5, 5],
        [250, 0, 257, 5],
        [0, 1020, 5, 1025],
        [9, 9, 9, 12],
        [9, 9, 5, 5],
        ["NaN", 0, 5, 5],
        [1, 2],
    ):
        assert ada.post_review(scan, "verdicts", state, [DRAWN | {"box": box}]).status_code == 400
    assert ada.open_scan(scan) == state


def test_comparison_uses_signed_boxes_of_prior(node, ada, send_scan):
    def send_visit(day, seed):
        scan = make_phantom(lesions=[LUMBAR_SPINE], seed=seed)
        return send_scan(make_nm_dataset(scan, PatientID="FOLLOWED", StudyDate=day, AcquisitionDate=day))

    prior = send_visit("20250301", 1)
    ada.post_review(prior, "signature", ada.open_scan(prior), [DRAWN])
    scan = send_visit("20250901", 2)
    analysis = Analysis.from_dict(scan.results[-1].analysis)
    assert analysis.lesions[0].change is Change.PERSISTENT
    assert [lesion.site for lesion in analysis.comparison.no_longer_seen + analysis.comparison.not_marked_now] == [
        "femur"
    ]

    shown = ada.get(f"/scans/{scan.id}/prior").json()
    assert shown["date"] == "2025-03-01"
    assert DRAWN["box"] in [mark["box"] for mark in shown["marks"]]
    assert "2025-03-01: " in ada.get_text(f"/scans/{scan.id}").partition("involvement over time")[2]


def test_drift_counts_lesion_on_both_views_once(node, ada, send_scan):
    attributes = {"StationName": "DRIFTING", "StudyDate": "20240210", "AcquisitionDate": "20240210"}
    scan = send_scan(make_nm_dataset(make_phantom(lesions=[LUMBAR_SPINE]), **attributes))
    send_scan(make_nm_dataset(make_phantom(counts=3e4), **attributes))
    state = ada.open_scan(scan)
    both_views = [DRAWN, DRAWN | {"aspect": "posterior", "box": [78, 515, 88, 525]}]
    ada.post_review(scan, "signature", state, with_class(state["marks"], "benign") + both_views)

    suspicious = sum(lesion["class"] == "metastasis" for lesion in scan.results[0].analysis["lesions"])
    with node.database.read() as session:
        [counts] = [counts for (_, camera), counts in drift.count_by_month(session).items() if "DRIFTING" in camera]
    assert counts == drift.DriftCounts(scans=2, analysed=1, flagged=1, signed=1, rejected=suspicious, added=1)
    assert f'DRIFTING","2","1","1","1","1","{suspicious}","1"' in ada.get("/models/drift.csv").text
