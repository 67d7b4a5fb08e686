"""What a signature sends, and what later events do to it."""

import operator

import pytest

from node.delivery.retry import retry_scan
from node.review.prior import get_result_prior
from node.review.record import ConflictError
from node.review.signing import sign_review
from node.review.training_set import load_training_set
from node.storage.database.scans import ResultState, ReviewState, ScanState
from pipeline.scan import ViewPosition
from tests.node.in_process import DRAWN, READER, copy_dataset, make_update, make_visit

CURRENT, DRAFT, SUPERSEDED = ResultState.CURRENT, ResultState.DRAFT, ResultState.SUPERSEDED


def list_result_states(node, scan_id):
    return node.inspect_scan(scan_id, lambda scan: [result.state for result in scan.results])


def list_current_uids(node, scan_id):
    return node.inspect_scan(scan_id, lambda scan: [row.sop_instance_uid for row in scan.current_result.objects])


def list_verdicts(node, scan_id):
    return [(mark.aspect, mark.label) for mark in node.load_snapshot(scan_id).marks if mark.reader]


def test_signature_cancels_the_pending_unverified_result(stub_node, stub_pacs):
    stub_node.process(make_visit(2025))
    stub_node.sign(1)
    stub_node.deliver()
    assert stub_pacs.received_uids == list_current_uids(stub_node, 1)


def test_signing_again_makes_a_result_only_after_a_change(stub_node):
    stub_node.process(make_visit(2025))
    assert [stub_node.sign(1), stub_node.sign(1)] == [True, False]
    stub_node.draw(1)
    assert stub_node.sign(1)
    assert list_result_states(stub_node, 1) == [SUPERSEDED, SUPERSEDED, CURRENT]


def test_signature_after_a_promotion_names_the_model_that_made_the_marks(stub_node):
    stub_node.process(make_visit(2025))
    new_model_id = stub_node.promote_new_model()
    stub_node.sign(1)
    unsigned, signed = stub_node.inspect_scan(1, lambda scan: [result.analysis["model"] for result in scan.results])
    assert signed == unsigned != new_model_id


def test_late_prior_makes_the_next_result_and_voids_an_open_page(stub_node):
    stub_node.process(make_visit(2025))
    stub_node.draw(1)
    stale = stub_node.load_snapshot(1)
    stub_node.promote_new_model()
    stub_node.process(make_visit(2024))
    with pytest.raises(ConflictError, match="its prior"):
        stub_node.sign(1, stale)
    assert list_result_states(stub_node, 1) == [SUPERSEDED, CURRENT]
    assert stub_node.inspect_scan(1, lambda scan: scan.current_result.prior_scan_id) == 2
    assert list_verdicts(stub_node, 1) == [(ViewPosition.ANTERIOR, DRAWN)]


def test_signature_uses_the_displayed_prior_while_a_newer_one_is_queued(stub_node):
    stub_node.process(make_visit(2025))
    stub_node.receive(make_visit(2024))
    assert get_result_prior(stub_node.config, stub_node.database, 1) is None
    stub_node.sign(1)
    assert stub_node.inspect_scan(1, lambda scan: scan.current_result.analysis["comparison"]) is None


@pytest.mark.parametrize("late", ["prior", "view"])
def test_late_input_returns_a_signed_scan_to_its_reader_and_withdraws_nothing(stub_node, stub_pacs, late):
    anterior, posterior = make_visit(2025, separate_views=True)
    stub_node.process(anterior)
    stub_node.draw(1)
    stub_node.sign(1)
    signed_uids = list_current_uids(stub_node, 1)
    stub_node.process(make_visit(2024) if late == "prior" else posterior)
    stub_node.deliver()

    assert list_result_states(stub_node, 1) == [SUPERSEDED, CURRENT, DRAFT]
    assert stub_pacs.received_uids[-2:] == signed_uids
    assert len(stub_pacs.received_uids) == (4 if late == "prior" else 2)
    review, reason = stub_node.inspect_scan(1, lambda scan: (scan.review, scan.reopened_reason))
    assert review is (ReviewState.AMENDED if late == "prior" else ReviewState.BEGUN)
    assert "changed after ada signed it" in reason
    assert (ViewPosition.ANTERIOR, DRAWN) in list_verdicts(stub_node, 1)
    assert len(load_training_set(stub_node.database)) == (late == "prior")

    assert stub_node.sign(1)
    assert list_result_states(stub_node, 1) == [SUPERSEDED] * 3 + [CURRENT]
    assert stub_node.inspect_scan(1, lambda scan: (scan.review, scan.reopened_reason)) == (ReviewState.SIGNED, None)


@pytest.mark.parametrize("is_changed", [False, True])
def test_signing_a_prior_queues_the_later_scan_only_if_its_marks_changed(stub_node, is_changed):
    stub_node.process(make_visit(2024), make_visit(2025))
    if is_changed:
        stub_node.draw(1)
    stub_node.sign(1)
    assert stub_node.receive()[1] is (ScanState.QUEUED if is_changed else ScanState.ANALYSED)


def test_boxes_follow_their_pixels_to_a_corrected_identity(stub_node):
    stub_node.process(wrong := make_visit(2025))
    stub_node.draw(1)
    stub_node.process(copy_dataset(wrong, PatientID="RIGHT"))
    assert list_verdicts(stub_node, 2) == [(ViewPosition.ANTERIOR, DRAWN)]
    assert stub_node.load_snapshot(2).signed_by is None


def test_boxes_lapse_only_on_the_view_whose_pixels_changed(stub_node):
    anterior, posterior = make_visit(2025, separate_views=True)
    stub_node.process(anterior, posterior)
    for view in ViewPosition:
        stub_node.draw(1, view=view)
    stub_node.process(copy_dataset(anterior, PixelData=posterior.PixelData))
    assert list_verdicts(stub_node, 1) == [(ViewPosition.POSTERIOR, DRAWN)]


def test_seen_and_boxes_survive_a_retry_that_fails_again(stub_node):
    stub_node.process(make_visit(2025))
    stub_node.draw(1)
    stub_node.change_scan(1, lambda _, scan: scan.enqueue())
    stub_node.crash_count = 1
    assert stub_node.process() == [ScanState.FAILED]
    assert not stub_node.sign(1)
    for should_promote in (False, True):
        if should_promote:
            stub_node.promote_new_model()
        stub_node.change_scan(1, retry_scan)
        stub_node.crash_count = 1
        stub_node.process()
        assert stub_node.load_snapshot(1).signed_by == "ada"
    stub_node.change_scan(1, retry_scan)
    stub_node.process()
    assert stub_node.inspect_scan(1, lambda scan: scan.review) is ReviewState.BEGUN
    assert list_verdicts(stub_node, 1) == [(ViewPosition.ANTERIOR, DRAWN)]


def test_scan_whose_model_is_gone_is_analysed_again_instead_of_signed(stub_node):
    stub_node.process(make_visit(2025))
    stub_node.change_scan(1, lambda _, scan: setattr(scan.current_result, "model_id", "0" * 12))
    with pytest.raises(ConflictError, match="missing or damaged"):
        sign_review(
            stub_node.config, stub_node.database, 1, make_update(stub_node.load_snapshot(1)), READER, run=operator.call
        )
    assert stub_node.receive() == [ScanState.QUEUED]
