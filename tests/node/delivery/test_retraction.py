import pytest

from node.delivery.retraction import confirm_manual_removal, find_manual_removals, format_retraction_report
from node.delivery.retry import resend_result
from node.errors import NodeError
from node.storage.database.scans import DeliveryState, ResultState, ReviewState, ScanState
from tests.faulty_peers import ABORT
from tests.node.in_process import ADMINISTRATOR, DRAWN, copy_dataset, make_visit
from tests.servers import find_free_port

OUT_OF_RESOURCES = 0xA700


def list_object_uids(node, scan_id):
    return node.inspect_scan(scan_id, lambda scan: [row.object.sop_instance_uid for row in scan.deliveries])


def get_report(node, scan_id):
    return "\n".join(
        node.change_scan(scan_id, lambda session, scan: format_retraction_report(session, node.config, scan))
    )


def list_manual_removals(node):
    with node.database.read() as session:
        removals = find_manual_removals(session, node.config)
        return {scan.id: [row.object.sop_instance_uid for row in rows] for scan, rows in removals.items()}


def configure_destination(node, **keys):
    node.restart(destinations=[node.sections["destinations"][0] | keys])


def resend(node, scan_id):
    return node.change_scan(scan_id, lambda session, scan: resend_result(session, node.config, scan))


@pytest.mark.parametrize(("response", "is_listed"), [(ABORT, True), (OUT_OF_RESOURCES, False), ("no server", False)])
def test_report_lists_only_objects_that_may_have_arrived(stub_node, stub_pacs, response, is_listed):
    stub_pacs.get_response = lambda dataset: response
    if response == "no server":
        configure_destination(stub_node, port=find_free_port())
    stub_node.process(make_visit(2025))
    stub_node.deliver()
    stub_node.retract(1)
    uids = list_object_uids(stub_node, 1)
    assert [uid in get_report(stub_node, 1) for uid in uids] == [is_listed] * 2
    assert list_manual_removals(stub_node) == ({1: uids} if is_listed else {})


def test_resend_and_refusal_do_not_hide_an_unanswered_attempt(stub_node, stub_pacs):
    stub_pacs.get_response = lambda dataset: ABORT
    stub_node.process(make_visit(2025))
    stub_node.deliver()
    resend(stub_node, 1)
    stub_pacs.get_response = lambda dataset: OUT_OF_RESOURCES
    stub_node.deliver()
    stub_node.retract(1)
    assert all(uid in get_report(stub_node, 1) for uid in list_object_uids(stub_node, 1))


def test_cancelled_resend_leaves_objects_sent(stub_node):
    stub_node.process(make_visit(2025))
    stub_node.deliver()
    resend(stub_node, 1)
    stub_node.retract(1)
    assert stub_node.inspect_scan(1, lambda scan: {row.state for row in scan.deliveries}) == {DeliveryState.SENT}
    with pytest.raises(NodeError, match="no result that may be sent"):
        resend(stub_node, 1)


def test_resend_says_why_it_queues_nothing(stub_node):
    configure_destination(stub_node, signed_only=True)
    stub_node.process(make_visit(2025))
    with pytest.raises(NodeError, match="it is not signed"):
        resend(stub_node, 1)


def test_retracting_a_prior_cancels_the_comparison_and_keeps_the_boxes(stub_node):
    stub_node.process(make_visit(2024), make_visit(2025))
    stub_node.draw(2)
    stub_node.retract(1)
    assert stub_node.inspect_scan(2, lambda scan: (scan.state, {row.state for row in scan.deliveries})) == (
        ScanState.QUEUED,
        {DeliveryState.CANCELLED},
    )
    stub_node.process()
    assert stub_node.inspect_scan(2, lambda scan: scan.current_result.analysis["comparison"]) is None
    assert DRAWN in [mark.label for mark in stub_node.load_snapshot(2).marks]


def test_retracting_a_prior_withdraws_the_signed_comparison(stub_node, stub_pacs):
    configure_destination(stub_node, objects=["sr", "gsps"])
    stub_node.process(make_visit(2024), make_visit(2025))
    stub_node.deliver()
    delivered = list_object_uids(stub_node, 2)
    stub_node.sign(2)
    signed = set(list_object_uids(stub_node, 2)) - set(delivered)
    stub_node.retract(1)
    with pytest.raises(NodeError, match="no result that may be sent"):
        resend(stub_node, 2)
    stub_node.process()
    resend(stub_node, 2)
    stub_node.deliver()

    assert not signed & set(stub_pacs.received_uids)
    states = stub_node.inspect_scan(2, lambda scan: [result.state for result in scan.results])
    assert states == [ResultState.RETRACTED, ResultState.RETRACTED, ResultState.CURRENT]
    review, reason = stub_node.inspect_scan(2, lambda scan: (scan.review, scan.reopened_reason))
    assert review is ReviewState.AMENDED and "prior was retracted" in reason
    assert "returns to its reader" in get_report(stub_node, 1)
    assert all(f"{uid} (remove it there by hand)" in get_report(stub_node, 1) for uid in delivered)
    assert list_manual_removals(stub_node)[2] == delivered
    assert stub_node.sign(2)


def test_manual_removal_stays_open_until_it_is_confirmed(stub_node):
    configure_destination(stub_node, objects=["sr", "gsps"])
    stub_node.process(wrong := make_visit(2025))
    stub_node.deliver()
    stub_node.process(copy_dataset(wrong, PatientID="RIGHT"))
    stub_node.restart()
    assert list_manual_removals(stub_node) == {1: list_object_uids(stub_node, 1)}
    stub_node.change_scan(
        1, lambda session, scan: confirm_manual_removal(session, stub_node.config, scan, ADMINISTRATOR)
    )
    stub_node.retract(1)
    assert list_manual_removals(stub_node) == {}
    assert stub_node.list_audit_actions(1) == ["retracted", "confirmed removal"]


def test_missing_result_file_blocks_no_rejection_note(stub_node, stub_pacs):
    stub_node.process(make_visit(2025, "P1"), make_visit(2025, "P2"), make_visit(2025, "P3"))
    stub_node.deliver()
    files = stub_node.map_scans(lambda scan: [row.file for row in scan.results[0].objects])
    stub_node.database.directory.remove_files([*files[0], files[1][0]])
    for scan_id in (1, 2, 3):
        stub_node.retract(scan_id)
    stub_node.deliver()
    assert len(stub_pacs.stored_uids) == 6 + 2
    expected = {1: list_object_uids(stub_node, 1), 2: list_object_uids(stub_node, 2)[:1]}
    assert list_manual_removals(stub_node) == expected


def test_cancelled_rejection_note_reopens_the_manual_removal(stub_node, stub_pacs):
    stub_node.process(make_visit(2025))
    stub_node.deliver()
    stub_pacs.get_response = lambda dataset: OUT_OF_RESOURCES
    stub_node.retract(1)
    stub_node.deliver()
    assert list_manual_removals(stub_node) == {}
    configure_destination(stub_node, objects=["sr", "gsps"])
    assert list_manual_removals(stub_node) == {1: list_object_uids(stub_node, 1)}


def test_retraction_for_a_completed_name_by_the_first_release_spares_the_study(stub_node):
    def restore_identity(_, scan):
        [instance] = scan.instances
        instance.header = instance.header | {"patient": instance.header["patient"] | {"name": "DOE^JOHN"}}

    anterior, posterior = make_visit(2025, separate_views=True, PatientName="DOE^JOHN^A")
    stub_node.process(copy_dataset(anterior, PatientName="OTHER"), anterior)
    stub_node.change_scan(1, restore_identity)
    stub_node.retract(1)
    assert stub_node.process(posterior) == [ScanState.RETRACTED, ScanState.ANALYSED]
    stub_node.retract(2)
    assert set(stub_node.process(copy_dataset(posterior, SOPInstanceUID="2.25.1"))) == {ScanState.RETRACTED}
