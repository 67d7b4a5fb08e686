import re

from prometheus_client.parser import text_string_to_metric_families

from node.models.registry import ModelRegistry
from node.review.training_set import load_training_set
from node.storage.database.scans import InstanceRow
from pipeline.synthetic.datasets import make_nm_dataset
from pipeline.synthetic.phantom import make_phantom
from tests.console_client import ConsoleClient
from tests.servers import wait_until


def test_health_and_metrics_are_public_and_name_no_patient(node, send_scan):
    scan = send_scan(PatientName="Private^Person", AccessionNumber="ACC-77")
    with ConsoleClient(node) as monitor:
        assert monitor.get("/health").json() == {"status": "ok", "problems": []}
        text = monitor.get("/metrics").text
    values = {
        (s.name, *s.labels.values()): s.value for family in text_string_to_metric_families(text) for s in family.samples
    }
    assert values["bonescan_scans", "analysed"] == sum(row.state == "analysed" for row in node.get_scans())
    assert values["bonescan_deliveries_pending", "pacs"] == 0
    assert values["bonescan_last_scan_timestamp_seconds", "XELERIS"] == scan.received_at.timestamp()
    assert not any(identifier in text for identifier in ("Private", "ACC-77", scan.patient_id, scan.study_uid))


def test_operations_counts_unassigned_instances(node, root):
    node.wait_until_processed()
    assert "not yet read" not in root.get_text("/operations")
    # Nothing wakes the ingest service for this row.
    with node.database.write() as session:
        session.add(row := InstanceRow(file="objects/none.dcm", caller="XELERIS"))
    try:
        assert "Objects received and not yet read: 1" in root.get_text("/operations")
        assert "bonescan_objects_unread 1.0" in root.get("/metrics").text
    finally:
        with node.database.write() as session:
            session.delete(session.get_one(InstanceRow, row.id))


def test_operations_shows_failing_destination_and_retries_resends_and_retracts(node, pacs, root, send_scan):
    scan = send_scan()
    pacs.stop()
    try:
        root.post_review(scan, "signature", root.open_scan(scan))
        assert re.search(r"Signed by root, [^·]* · Delivery pending: 3 objects", root.get_text(f"/scans/{scan.id}"))
        assert "Signed by root · delivery pending" in root.get_text("/", show="signed", search=f"#{scan.id}")
        wait_until(lambda: re.search(r"pacs ⚠ Failing .* 3 just now", root.get_text("/operations")))
    finally:
        pacs.start()
    root.submit_form("/deliveries/retry", destination="pacs")
    [sent] = [row for row in node.wait_until_delivered() if row.id == scan.id]
    assert re.search(r"pacs Up to date .* XELERIS \d{4}-.* PACS None held", root.get_text("/operations"))

    root.submit_form(f"/scans/{scan.id}/resend")
    assert f"Queued 3 objects of scan {scan.id}." in root.get_text("/operations")
    [again] = [row for row in node.wait_until_delivered() if row.id == scan.id]
    assert all(new.sent_at > old.sent_at for new, old in zip(again.deliveries, sent.deliveries, strict=True))

    assert root.submit_form(f"/scans/{scan.id}/retract", reason=" ").status_code == 400
    root.submit_form(f"/scans/{scan.id}/retract", reason="wrong patient")
    page = root.get_text(f"/scans/{scan.id}/retract")
    assert all(row.sop_instance_uid in page for row in sent.results[-1].objects)
    assert scan.id not in [signed.scan_id for signed in load_training_set(node.database)]
    assert root.submit_form(f"/scans/{scan.id}/resend").status_code == 400

    assert "3 result objects had already been delivered, to pacs" in root.get_text(f"/scans/{scan.id}")
    uid = sent.results[-1].objects[0].sop_instance_uid
    assert uid in root.get_text("/operations")
    root.submit_form(f"/scans/{scan.id}/removal")
    assert uid not in root.get_text("/operations")


def test_operations_lists_failure_with_reason_and_retries_it(node, root, send_scan):
    dataset = make_nm_dataset(make_phantom())
    dataset.PixelData = dataset.PixelData[:1000]
    scan = send_scan(dataset)
    assert f"⚠ Failed {scan.reason}" in root.get_text("/operations")
    root.submit_form(f"/scans/{scan.id}/retry")
    [again] = node.wait_until_processed(dataset)
    assert again.input_version > scan.input_version


def test_operations_names_patients_and_rejected_senders(node, root, send_scan):
    send_scan(PatientName="Listed^Lena", PatientID="OPS-1", AccessionNumber="ACC-OPS")
    node.run_storescu(make_nm_dataset(make_phantom()), caller="UNLISTED")
    text = root.get_text("/operations")
    assert "Listed, Lena OPS-1 · ACC-OPS" in text
    assert re.search(r"Rejected senders .* UNLISTED 127.0.0.1 .*node.allowed_callers", text)


def test_resend_explains_why_nothing_is_queued(root, send_scan):
    response = root.submit_form(f"/scans/{send_scan().id}/resend")
    assert "signed" in response.text
    assert response.status_code == 400


def test_health_fails_with_damaged_active_model(node, root):
    path = next(ModelRegistry(node.config.node.data_dir).get_active_directory().glob("*.safetensors"))
    content = path.read_bytes()
    path.write_bytes(content[:-1])
    try:
        response = root.get("/health")
        assert (response.status_code, response.json()["problems"]) == (503, ["the active model is damaged"])
        assert "Damaged" in root.get_text("/models")
    finally:
        path.write_bytes(content)
