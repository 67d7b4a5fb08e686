from node.delivery.hold import hold_deliveries, release_deliveries
from tests.node.in_process import make_visit


def test_hold_covers_the_result_that_replaces_a_held_one(stub_node, stub_pacs):
    stub_node.process(make_visit(2024), make_visit(2025))
    with stub_node.database.write() as session:
        assert hold_deliveries(session) == 4
    stub_node.retract(1)
    stub_node.process()
    stub_node.deliver()
    assert not stub_pacs.received_uids
    with stub_node.database.write() as session:
        assert release_deliveries(session) == 2
    stub_node.deliver()
    expected = stub_node.inspect_scan(2, lambda scan: {row.sop_instance_uid for row in scan.current_result.objects})
    assert set(stub_pacs.stored_uids) == expected
